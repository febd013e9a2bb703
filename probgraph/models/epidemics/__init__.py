"""Epidemics: compartments declared once, then solved or simulated, observed and forecast."""

from probgraph.models.epidemics.outbreaks import SEIR_STEPS, SIR_STEPS, seir, sir

__all__ = ["SEIR_STEPS", "SIR_STEPS", "seir", "sir"]
