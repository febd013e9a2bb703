"""The posterior's mode, and the normal approximation there."""

from probgraph.inference.modes.estimates import find_map, laplace
from probgraph.inference.modes.search import ModeError

__all__ = ["ModeError", "find_map", "laplace"]
