"""Densities derived from the graph that generates a value."""

from probgraph.distributions.derived import entrywise, layout, loops, switches  # noqa: F401  (rules)
from probgraph.distributions.derived.derivation import NotDerivableError
from probgraph.distributions.derived.interface import Derived, logp

__all__ = ["Derived", "NotDerivableError", "logp"]
