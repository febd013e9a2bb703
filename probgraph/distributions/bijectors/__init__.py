"""Invertible maps with their Jacobians, and the standard map onto each constraint."""

from probgraph.distributions.bijectors.base import Bijector, Chain, Identity, Independent, Invert
from probgraph.distributions.bijectors.elementwise import (
    Affine,
    Exp,
    Interval,
    Power,
    RationalQuadraticSpline,
    Sigmoid,
    Softplus,
    Tanh,
)
from probgraph.distributions.bijectors.multivariate import (
    CorrCholesky,
    CorrelationFromCholesky,
    CovarianceFromCholesky,
    LowerCholesky,
    LowerCholeskyAffine,
    Ordered,
    Permute,
    PositiveOrdered,
    StickBreaking,
    ZeroSum,
)
from probgraph.distributions.bijectors.supports import biject_to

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
