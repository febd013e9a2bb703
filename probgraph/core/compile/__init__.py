"""From graphs to JAX programs and compiled functions."""
