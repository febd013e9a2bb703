"""The posterior's mode, and the normal approximation there."""

from probgraph.inference.optimize.estimates import find_map, laplace
from probgraph.inference.optimize.search import ModeError

__all__ = ["ModeError", "find_map", "laplace"]
