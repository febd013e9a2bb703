"""Probabilistic modelling and scientific computing on a symbolic graph, compiled through JAX."""

from probgraph.core import *  # noqa: F403

__version__ = "0.1.0"
