"""SEIR with a random walk in transmission, beside NumPyro."""
