"""Bijectors that act entry by entry."""

from __future__ import annotations

import math
from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError, common_length
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.special import log1mexp, logit, softplus, times_log
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair
from probgraph.distributions.bijectors.base import Bijector
from probgraph.distributions.constraints import ends, static_where


class Exp(Bijector):
    """y = exp(x)."""

    codomain = constraints.positive

    def _forward(self, x: Node) -> Pair:
        return pg.exp(x), x

    def _inverse(self, y: Node) -> Node:
        return pg.log(y)


class Softplus(Bijector):
    """y = log(1 + exp(x))."""

    codomain = constraints.positive

    def _forward(self, x: Node) -> Pair:
        return softplus(x), -softplus(-x)

    def _inverse(self, y: Node) -> Node:
        return y + log1mexp(-y)


class Sigmoid(Bijector):
    """y = 1 / (1 + exp(-x))."""

    codomain = constraints.unit_interval

    def _forward(self, x: Node) -> Pair:
        return pg.sigmoid(x), -softplus(x) - softplus(-x)

    def _inverse(self, y: Node) -> Node:
        return logit(y)


class Tanh(Bijector):
    """y = tanh(x)."""

    codomain = constraints.interval(-1.0, 1.0)

    def _forward(self, x: Node) -> Pair:
        return pg.tanh(x), math.log(4) - softplus(2 * x) - softplus(-2 * x)

    def _inverse(self, y: Node) -> Node:
        return pg.arctanh(y)


class Affine(Bijector):
    """y = loc + scale x. The scale may be negative."""

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.loc = self._parameter("loc", loc, constraints.real)
        self.scale = self._parameter("scale", scale, constraints.nonzero)
        self.parameter_shape = pg.broadcast_shapes(self.loc.shape, self.scale.shape)

    def _forward(self, x: Node) -> Pair:
        return self.loc + self.scale * x, pg.log(pg.abs(promote(self.scale, x)[0]))

    def _inverse(self, y: Node) -> Node:
        return (y - self.loc) / self.scale


class Power(Bijector):
    """y = x^exponent, for positive x. The exponent may be negative."""

    domain = codomain = constraints.positive

    def __init__(self, exponent: ArrayLike) -> None:
        self.exponent = self._parameter("exponent", exponent, constraints.nonzero)
        self.parameter_shape = self.exponent.shape

    def _forward(self, x: Node) -> Pair:
        log_slope = pg.log(pg.abs(self.exponent)) + times_log(self.exponent - 1, pg.log(x))
        return x**self.exponent, log_slope

    def _inverse(self, y: Node) -> Node:
        return y ** (1 / self.exponent)


class Interval(Bijector):
    """Onto an interval: by a sigmoid between two bounds, and by exp away from a single one.

    A bound may be None or a node, and any of its entries may be infinite.
    """

    def __init__(self, lower_bound: ArrayLike = None, upper_bound: ArrayLike = None) -> None:
        self.codomain = constraints.interval(lower_bound, upper_bound)
        self._lower, self._upper = ends(self.codomain.bounds)
        self.parameter_shape = pg.broadcast_shapes(self._lower.shape, self._upper.shape)

    def _by_kind(self, free: Node, above: Node, below: Node, between: Node) -> Node:
        """For each entry, the result that suits which of its bounds are finite."""
        has_lower, has_upper = pg.isfinite(self._lower), pg.isfinite(self._upper)
        capped, uncapped = (
            static_where(has_lower, between, below),
            static_where(has_lower, above, free),
        )
        return static_where(has_upper, capped, uncapped)

    def _forward(self, x: Node) -> Pair:
        lower, upper, width = self._lower, self._upper, self._upper - self._lower
        share, log_slope = Sigmoid()._forward(x)
        y = self._by_kind(x, lower + pg.exp(x), upper - pg.exp(-x), lower + width * share)
        return y, self._by_kind(pg.zeros((), x.dtype), x, -x, pg.log(width) + log_slope)

    def _inverse(self, y: Node) -> Node:
        above, below = pg.log(y - self._lower), -pg.log(self._upper - y)
        return self._by_kind(y, above, below, above + below)


class _Bin(NamedTuple):
    """The piece of the spline that each point lies in, or is nearest to."""

    left: Node
    width: Node
    bottom: Node
    height: Node
    left_slope: Node
    right_slope: Node


class RationalQuadraticSpline(Bijector):
    """The increasing curve through given knots with given slopes, straight beyond the end knots.

    A share t of the way across a bin with mean slope s and end slopes a and b, it has risen by
    the share (s t² + a t (1 - t)) / (s + (a + b - 2 s) t (1 - t)) of the bin's height.

    Args:
        x_knots: Increasing positions along the last axis. Earlier axes broadcast with the input.
        y_knots: The increasing values there.
        slopes: The positive derivatives there.
    """

    def __init__(self, x_knots: ArrayLike, y_knots: ArrayLike, slopes: ArrayLike) -> None:
        knots = (
            self._parameter("x_knots", x_knots, constraints.ordered_vector),
            self._parameter("y_knots", y_knots, constraints.ordered_vector),
            self._parameter("slopes", slopes, constraints.independent(constraints.positive, 1)),
        )
        count = common_length([x.type.shape[-1] for x in knots], "the knots and their slopes")
        if count is not None and count < 2:
            raise ShapeError(f"A spline needs at least two knots, not {count}.")
        self.x_knots, self.y_knots, self.slopes = knots
        self.parameter_shape = pg.broadcast_shapes(*(x.shape[:-1] for x in knots))

    def _forward(self, x: Node) -> Pair:
        inside = _within(x, self.x_knots)
        left, width, bottom, height, a, b = self._bin(inside, self.x_knots)
        s, t = height / width, (inside - left) / width
        mixed = t * (1 - t)
        divisor = s + (a + b - 2 * s) * mixed
        y = bottom + height * (s * pg.square(t) + a * mixed) / divisor
        slope = pg.square(s / divisor) * (b * pg.square(t) + 2 * s * mixed + a * pg.square(1 - t))
        return y + pg.where(x < inside, a, b) * (x - inside), pg.log(slope)

    def _inverse(self, y: Node) -> Node:
        inside = _within(y, self.y_knots)
        left, width, bottom, height, a, b = self._bin(inside, self.y_knots)
        s, r = height / width, (inside - bottom) / height
        # The odds u of t solve s (1 - r) u² + p u = s r. Each sign of p has its stable root.
        p = a * (1 - r) - b * r
        root = pg.sqrt(pg.square(p) + 4 * pg.square(s) * r * (1 - r))
        t = pg.where(
            p > 0, 2 * s * r / (2 * s * r + root + p), (root - p) / (root - p + 2 * s * (1 - r))
        )
        return left + width * t + (y - inside) / pg.where(y < inside, a, b)

    def _bin(self, point: Node, knots: Node) -> _Bin:
        number = pg.sum(point[..., None] >= knots[..., 1:-1], -1, keepdims=True)
        chosen = number == pg.arange(knots.shape[-1] - 1)

        def pick(values: Node) -> Node:
            return pg.sum(pg.where(chosen, values, 0), -1)

        x, y, d = self.x_knots, self.y_knots, self.slopes
        parts = x[..., :-1], pg.diff(x), y[..., :-1], pg.diff(y), d[..., :-1], d[..., 1:]
        return _Bin(*map(pick, parts))


def _within(point: Node, knots: Node) -> Node:
    """`clip` to the end knots, with the whole gradient going to a point that lies on one."""
    first, last = knots[..., 0], knots[..., -1]
    return pg.where(point < first, first, pg.where(point > last, last, point))
