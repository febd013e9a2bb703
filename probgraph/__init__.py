"""Probabilistic modelling and scientific computing on a symbolic graph."""
