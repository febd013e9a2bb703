"""Probabilistic models: their variables, and the joint density that samplers work on."""

from probgraph.ppl.density.marginalisation import NotSummableError
from probgraph.ppl.model import Model

__all__ = ["Model", "NotSummableError"]
