"""A `Model` as a NumPyro model, and the fits that NumPyro makes of it."""
