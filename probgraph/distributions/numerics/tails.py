"""Helpers that compute both log tails of a distribution, keeping every digit of the smaller."""

from __future__ import annotations

import math
from collections.abc import Callable

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.special import horner, log1mexp, log_ndtr
from probgraph.core.special.expansions import POINTS, WEIGHTS
from probgraph.core.special.stirling import LOG_SQRT_2PI

Pair = tuple[Node, Node]

_NEGLIGIBLE = -40.0  # the log of a number that rounding loses beside 1


def from_smaller(log_lower: Node, log_upper: Node) -> Pair:
    """Both log tails, from estimates of which only the one below a half need be right."""
    is_lower = (log_lower < log_upper) | (pg.isnan(log_upper) & (log_lower < 0))
    smaller = pg.where(is_lower, log_lower, log_upper)
    larger = log1mexp(smaller)
    return pg.where(is_lower, smaller, larger), pg.where(is_lower, larger, smaller)


def from_hazard(log_hazard: Node) -> Pair:
    """Both log tails, from the log of the cumulative hazard H = -log P(X > x)."""
    log_upper = -pg.exp(log_hazard)
    return pg.where(log_hazard < _NEGLIGIBLE, log_hazard, log1mexp(log_upper)), log_upper


def log_hazard(log_lower: Node) -> Node:
    """The inverse of `from_hazard`, from the log of the lower tail."""
    return pg.where(log_lower < _NEGLIGIBLE, log_lower, pg.log(-log1mexp(log_lower)))


def hazard(lower: Node, upper: Node) -> Node:
    """-log(upper), from whichever of two masses that add up to 1 is the exact one."""
    return -pg.where(lower < upper, pg.log1p(-lower), pg.log(upper))


def log_ratio(x: Node, y: Node) -> Node:
    """log(x / y), for positive numbers that may be very close or very far apart."""
    return pg.where(pg.abs(x - y) < 0.5 * y, pg.log1p((x - y) / y), pg.log(x) - pg.log(y))


def exprel(x: Node) -> Node:
    """(exp(x) - 1) / x, which is smooth through zero."""
    series = horner(x, [1 / math.factorial(n) for n in range(1, 12)])
    return pg.where(pg.abs(x) < 0.1, series, pg.expm1(x) / x)


def integral(f: Callable[[Node], Node], width: Node) -> Node:
    """∫ f(t) dt from 0 to `width`, by a fixed rule. `f` gets the points along a new last axis."""
    points, weights = (x.astype(width.dtype) for x in (POINTS, WEIGHTS))
    return width * pg.sum(f(width[..., None] * points) * weights, -1)


def reverse_cumsum(x: Node) -> Node:
    """For each entry along the last axis, the sum of it and all later ones."""
    return pg.flip(pg.cumsum(pg.flip(x, -1), -1), -1)


def log_normal_mass(loc: Node, low: Node, high: Node) -> Node:
    """log P(low < X < high) for X ~ Normal(loc, 1). One of the ends may be infinite."""
    is_right = loc - low < high - loc  # then it is mirrored, so that both tails are small
    near = pg.where(is_right, loc - low, high - loc)
    far = pg.where(is_right, loc - high, low - loc)
    outer = log_ndtr(near)
    wide = outer + pg.where(pg.isinf(far), 0, log1mexp(log_ndtr(far) - outer))
    middle = near - (high - low) / 2
    is_narrow, log_width = effective_width(high - low, middle)
    return pg.where(is_narrow, log_width - 0.5 * pg.square(middle) - LOG_SQRT_2PI, wide)


def effective_width(width: Node, middle: Node) -> Pair:
    """Whether an interval is narrow, and if so log(mass / φ(middle)), by the Taylor series of φ."""
    w2, s2 = pg.square(width), pg.square(width * middle)
    series = (s2 - w2) / 24 + (s2 * (s2 - 6 * w2) + 3 * pg.square(w2)) / 1920
    return w2 + s2 < 1e-3, pg.log(width) + pg.log1p(series)
