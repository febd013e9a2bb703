"""Families on an interval."""

from __future__ import annotations

from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.stirling import log_beta, log_beta_density, times_log
from probgraph.distributions.constraints import Constraint, interval, positive, real, unit_interval
from probgraph.distributions.distribution import Distribution, Pair, Parameter
from probgraph.distributions.precision import known_moderate
from probgraph.distributions.validity import Requirement


def in_order(low: Node, high: Node) -> Requirement:
    return Requirement(low < high, "low must be below high", {"low": low, "high": high})


class Uniform(Distribution):
    """p(x) = 1 / (high - low)."""

    low = Parameter(real, 0.0)
    high = Parameter(real, 1.0)

    @property
    def support(self) -> Constraint:
        return interval(self.low, self.high)

    def _relations(self) -> Iterator[Requirement]:
        yield in_order(self.low, self.high)

    def _log_prob(self, x: Node) -> Node:
        return -pg.log(self.high - self.low)

    def _mean(self) -> Node:
        return (self.low + self.high) / 2

    def _variance(self) -> Node:
        return pg.square(self.high - self.low) / 12

    def _entropy(self) -> Node:
        return pg.log(self.high - self.low)

    def _log_tails(self, x: Node) -> Pair:
        width = self.high - self.low
        return pg.log((x - self.low) / width), pg.log((self.high - x) / width)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        width = self.high - self.low
        return pg.where(lower < upper, self.low + lower * width, self.high - upper * width)

    def _typical_range(self) -> Pair:
        margin = 0.2 * (self.high - self.low)
        return self.low + margin, self.high - margin


class Beta(Distribution):
    """p(x) = x^(a - 1) (1 - x)^(b - 1) / B(a, b), with a = concentration1, b = concentration0."""

    concentration1 = Parameter(positive)
    concentration0 = Parameter(positive)
    support = unit_interval

    def _log_prob(self, x: Node) -> Node:
        a, b, log_p, log_q = self.concentration1, self.concentration0, pg.log(x), pg.log1p(-x)
        if known_moderate(pg.minimum(a, b), x):
            return times_log(a - 1, log_p) + times_log(b - 1, log_q) - log_beta(a, b)
        return log_beta_density(a, b, log_p, log_q, b * x - a * (1 - x))

    def _typical_range(self) -> Pair:
        a, b = self.concentration1, self.concentration0
        centre, spread = pg.log(a / b), pg.minimum(pg.sqrt(1 / a + 1 / b), 1.5)
        return pg.sigmoid(centre - spread), pg.sigmoid(centre + spread)
