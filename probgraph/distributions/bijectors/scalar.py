"""Bijectors that act entry by entry."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.casting import promote
from probgraph.core.ops.special_functions import log1mexp, logit, softplus
from probgraph.core.ops.stirling import times_log
from probgraph.distributions import constraints
from probgraph.distributions.bijectors.bijector import Bijector
from probgraph.distributions.bounds import choose, ends
from probgraph.distributions.distribution import Pair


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
        capped, uncapped = choose(has_lower, between, below), choose(has_lower, above, free)
        return choose(has_upper, capped, uncapped)

    def _forward(self, x: Node) -> Pair:
        lower, upper, width = self._lower, self._upper, self._upper - self._lower
        share, log_slope = Sigmoid()._forward(x)
        y = self._by_kind(x, lower + pg.exp(x), upper - pg.exp(-x), lower + width * share)
        return y, self._by_kind(pg.zeros((), x.dtype), x, -x, pg.log(width) + log_slope)

    def _inverse(self, y: Node) -> Node:
        above, below = pg.log(y - self._lower), -pg.log(self._upper - y)
        return self._by_kind(y, above, below, above + below)
