"""The uniform, log-uniform and improper flat distributions."""

from __future__ import annotations

from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.special import horner
from probgraph.distributions.base.distribution import Distribution, Pair
from probgraph.distributions.base.parameters import Parameter, Requirement, in_order
from probgraph.distributions.constraints import Constraint, interval, positive, real
from probgraph.distributions.numerics.tails import from_smaller, log_ratio


class Flat(Distribution):
    """The improper density that is 1 everywhere."""

    support = real

    def _log_prob(self, x: Node) -> Node:
        return pg.zeros_like(x)


class Uniform(Distribution):
    """p(x) = 1 / (high - low).

    Args:
        low, high: The bounds, with low < high.
    """

    low = Parameter(real, 0.0)
    high = Parameter(real, 1.0)

    @property
    def support(self) -> Constraint:
        return interval(self.low, self.high)

    def _relations(self) -> Iterator[Requirement]:
        yield in_order(self.low, self.high)

    def _log_prob(self, x: Node) -> Node:
        return -pg.log(self.high - self.low)

    def _log_tails(self, x: Node) -> Pair:
        width = self.high - self.low
        return from_smaller(pg.log((x - self.low) / width), pg.log((self.high - x) / width))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        width = self.high - self.low
        return pg.where(lower < upper, self.low + lower * width, self.high - upper * width)

    def _mean(self) -> Node:
        return (self.low + self.high) / 2

    def _variance(self) -> Node:
        return pg.square(self.high - self.low) / 12

    def _entropy(self) -> Node:
        return pg.log(self.high - self.low)

    def _typical_range(self) -> Pair:
        margin = 0.2 * (self.high - self.low)
        return self.low + margin, self.high - margin


class LogUniform(Distribution):
    """p(x) = 1 / (x log(high / low)).

    Args:
        low, high: The bounds of x itself, with 0 < low < high.
    """

    low = Parameter(positive)
    high = Parameter(positive)

    @property
    def support(self) -> Constraint:
        return interval(self.low, self.high)

    def _relations(self) -> Iterator[Requirement]:
        yield in_order(self.low, self.high)

    @property
    def _width(self) -> Node:
        return log_ratio(self.high, self.low)

    def _log_prob(self, x: Node) -> Node:
        return -pg.log(x) - pg.log(self._width)

    def _log_tails(self, x: Node) -> Pair:
        lower, upper = log_ratio(x, self.low), log_ratio(self.high, x)
        return from_smaller(pg.log(lower / self._width), pg.log(upper / self._width))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        up, down = pg.exp(lower * self._width), pg.exp(-upper * self._width)
        return pg.where(lower < upper, self.low * up, self.high * down)

    def _mean(self) -> Node:
        return (self.high - self.low) / self._width

    def _variance(self) -> Node:
        # The squared mean times h coth h - 1, with h half the width.
        h = self._width / 2
        series = h * h * horner(h * h, [1 / 3, -1 / 45, 2 / 945, -1 / 4725, 2 / 93555])
        return pg.square(self._mean()) * pg.where(h < 0.1, series, h / pg.tanh(h) - 1)

    def _entropy(self) -> Node:
        return (pg.log(self.low) + pg.log(self.high)) / 2 + pg.log(self._width)

    def _typical_range(self) -> Pair:
        margin = pg.exp(0.2 * self._width)
        return self.low * margin, self.high / margin
