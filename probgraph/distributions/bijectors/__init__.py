"""Invertible maps with their Jacobians, and the standard map onto each constraint."""

from probgraph.distributions.bijectors.base import Bijector, Chain, Identity, Independent, Invert
from probgraph.distributions.bijectors.matrix import (
    CorrCholesky,
    CorrelationFromCholesky,
    CovarianceFromCholesky,
    LowerCholesky,
)
from probgraph.distributions.bijectors.scalar import (
    Affine,
    Exp,
    Interval,
    Power,
    RationalQuadraticSpline,
    Sigmoid,
    Softplus,
    Tanh,
)
from probgraph.distributions.bijectors.supports import biject_to
from probgraph.distributions.bijectors.vector import (
    LowerCholeskyAffine,
    Ordered,
    Permute,
    PositiveOrdered,
    StickBreaking,
    ZeroSum,
)

__all__ = [
    "Affine",
    "Bijector",
    "Chain",
    "CorrCholesky",
    "CorrelationFromCholesky",
    "CovarianceFromCholesky",
    "Exp",
    "Identity",
    "Independent",
    "Interval",
    "Invert",
    "LowerCholesky",
    "LowerCholeskyAffine",
    "Ordered",
    "Permute",
    "PositiveOrdered",
    "Power",
    "RationalQuadraticSpline",
    "Sigmoid",
    "Softplus",
    "StickBreaking",
    "Tanh",
    "ZeroSum",
    "biject_to",
]
