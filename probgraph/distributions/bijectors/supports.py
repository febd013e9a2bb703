"""Bijectors and sets: the standard map onto each, and what a monotone map does to bounds."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.casting import threshold
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair
from probgraph.distributions.bijectors.base import Bijector, Chain, Identity, Independent
from probgraph.distributions.bijectors.elementwise import Affine, Exp, Interval, Sigmoid
from probgraph.distributions.bijectors.multivariate import (
    CorrCholesky,
    CorrelationFromCholesky,
    CovarianceFromCholesky,
    LowerCholesky,
    Ordered,
    PositiveOrdered,
    StickBreaking,
    ZeroSum,
)
from probgraph.distributions.constraints import Bounds, Constraint, ends, static_where

_FIXED: dict[Constraint, Bijector] = {
    constraints.ordered_vector: Ordered(),
    constraints.positive_ordered_vector: PositiveOrdered(),
    constraints.simplex: StickBreaking(),
    constraints.lower_cholesky: LowerCholesky(),
    constraints.corr_cholesky: CorrCholesky(),
    constraints.positive_definite: Chain([LowerCholesky(), CovarianceFromCholesky()]),
    constraints.nonsingular_positive_definite: Chain([LowerCholesky(), CovarianceFromCholesky()]),
    constraints.corr_matrix: Chain([CorrCholesky(), CorrelationFromCholesky()]),
}


def biject_to(constraint: Constraint) -> Bijector:
    """A bijector from unconstrained real numbers onto the set, which may bring its own."""
    if constraint.is_discrete:
        raise ValueError(f"No smooth map leads onto a discrete set ({constraint}).")
    if isinstance(constraint, constraints.Independent):
        return Independent(biject_to(constraint.base), constraint.ndim)
    if isinstance(constraint, constraints.Interval):
        return _onto_interval(*constraint.bounds)
    if isinstance(constraint, constraints.ZeroSum):
        return ZeroSum(constraint.event_dim)
    if isinstance(own := getattr(constraint, "bijector", None), Bijector):
        return own
    if constraint not in _FIXED:
        raise NotImplementedError(f"No bijector is known that gives {constraint}.")
    return _FIXED[constraint]


def _onto_interval(lower: Node | None, upper: Node | None) -> Bijector:
    if lower is None and upper is None:
        return Identity()
    if _equals(lower, 0) and upper is None:
        return Exp()
    return Sigmoid() if _equals(lower, 0) and _equals(upper, 1) else Interval(lower, upper)


def _equals(bound: Node | None, number: float) -> bool:
    return bound is not None and not bound.ndim and bool(known_value(bound) == number)


def increases(bijector: Bijector) -> Node:
    """Whether the map is increasing, for each entry."""
    if isinstance(bijector, Affine):
        return bijector.scale > 0
    inside = biject_to(bijector.domain).forward
    return bijector.forward(inside(0.5)) > bijector.forward(inside(-0.5))


def covers(bijector: Bijector, bounds: Bounds) -> Node:
    """Whether its domain takes in everything between the bounds."""
    (low, high), (first, last) = ends(bounds), bijector.domain.bounds
    holds = pg.constant(True) if first is None else pg.all(low >= first)
    return holds if last is None else holds & pg.all(high <= last)


def image(bijector: Bijector, bounds: Bounds) -> Bounds:
    """The bounds of the output, given those of the input."""
    low, high = bounds
    if low is None and high is None:
        return bijector.codomain.bounds
    rising, limits = increases(bijector), ends(bijector.codomain.bounds)

    def end(if_rising: Node | None, if_falling: Node | None, limit: Node) -> Node:
        both = (limit if x is None else bijector.forward(x) for x in (if_rising, if_falling))
        return static_where(rising, *both)

    return constraints.interval(end(low, high, limits[0]), end(high, low, limits[1])).bounds


def in_image(bijector: Bijector, y: Node) -> Node:
    """Whether y is within the bounds of the codomain. NaN is not."""
    low, high = ends(bijector.codomain.bounds)
    return (y >= low) & (y <= high)


def carry_tails(bijector: Bijector, y: Node, tails: Pair) -> Pair:
    """The log tails to either side of y, from those to either side of its preimage."""
    rising, (low, high) = increases(bijector), bijector.codomain.bounds
    below, above = static_where(rising, *tails), static_where(rising, *tails[::-1])
    if low is not None:
        below, above = pg.where(y < low, -math.inf, below), pg.where(y < low, 0, above)
    if high is not None:
        below, above = pg.where(y > high, 0, below), pg.where(y > high, -math.inf, above)
    return below, above


def preimage(bijector: Bijector, y: Node) -> Node:
    """The inverse at y. If y was built as the image of a node, it is exactly that node."""
    if bijector.domain is constraints.real and y.inputs and y.inputs[0].type.is_inexact:
        x = y.inputs[0]
        if x.type.shape == y.type.shape and bijector.forward(x) is y:
            return x
    return bijector.inverse(y)


def snap(x: Node, y: Node, image_of_nearest: Node) -> Node:
    """x, the preimage of y, rounded to a whole number where only rounding error separates them."""
    slack = threshold(lambda limits: 64 * limits.eps, y.dtype)
    nearest = pg.rint(x)
    is_close = (pg.abs(x - nearest) <= slack) | (
        pg.abs(image_of_nearest - y) <= slack / 8 * pg.abs(y)
    )
    return pg.where(is_close, nearest, x)
