"""Invertible maps with their Jacobians, and the standard map onto each constraint."""

from probgraph.distributions.bijectors.bijector import (
    Bijector,
    Chain,
    Identity,
    Independent,
    Invert,
)
from probgraph.distributions.bijectors.scalar import Exp, Interval, Sigmoid, Softplus
from probgraph.distributions.bijectors.standard import biject_to
from probgraph.distributions.bijectors.vector import Ordered, PositiveOrdered, StickBreaking

__all__ = [
    "Bijector",
    "Chain",
    "Exp",
    "Identity",
    "Independent",
    "Interval",
    "Invert",
    "Ordered",
    "PositiveOrdered",
    "Sigmoid",
    "Softplus",
    "StickBreaking",
    "biject_to",
]
