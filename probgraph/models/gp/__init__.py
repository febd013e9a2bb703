"""Gaussian processes: kernels, and latent functions that are exact or lie in a basis."""

from probgraph.models.gp.kernels import (
    Constant,
    ExpQuad,
    Kernel,
    Linear,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    White,
)
from probgraph.models.gp.processes import exact, hilbert

__all__ = [
    "Constant",
    "ExpQuad",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "RationalQuadratic",
    "White",
    "exact",
    "hilbert",
]
