"""Families on an interval."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import digamma, horner, log1mexp, times_log
from probgraph.core.special.incomplete import log_beta_tails, logit_beta_quantile
from probgraph.core.special.stirling import gamma_entropy, log_beta, log_beta_density
from probgraph.distributions.base.distribution import Distribution, Pair, Parameter, Shape
from probgraph.distributions.base.requirements import Requirement
from probgraph.distributions.constraints import Constraint, interval, positive, real, unit_interval
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import known_moderate
from probgraph.distributions.numerics.tails import (
    from_hazard,
    from_smaller,
    hazard,
    log_hazard,
    log_ratio,
)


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
    """p(x) = 1 / (x log(high / low))."""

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

    def _log_tails(self, x: Node) -> Pair:
        return log_beta_tails(self.concentration1, self.concentration0, x, 1 - x)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        logit = logit_beta_quantile(self.concentration1, self.concentration0, lower, upper)
        return pg.sigmoid(logit)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return pg.sigmoid(
            variates.logit_beta(rng, self.concentration1, self.concentration0, shape, self._dtype)
        )

    def _mean(self) -> Node:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    def _variance(self) -> Node:
        total = self.concentration1 + self.concentration0
        return self._mean() * (self.concentration0 / total) / (total + 1)

    def _entropy(self) -> Node:
        a, b = self.concentration1, self.concentration0
        return gamma_entropy(a) + gamma_entropy(b) - gamma_entropy(a + b) - digamma(a + b)

    def _typical_range(self) -> Pair:
        a, b = self.concentration1, self.concentration0
        centre, spread = pg.log(a / b), pg.minimum(pg.sqrt(1 / a + 1 / b), 1.5)
        return pg.sigmoid(centre - spread), pg.sigmoid(centre + spread)


class Kumaraswamy(Distribution):
    """P(X > x) = (1 - x^a)^b, with a = concentration1 and b = concentration0."""

    concentration1 = Parameter(positive)
    concentration0 = Parameter(positive)
    support = unit_interval

    def _log_prob(self, x: Node) -> Node:
        a, b, log_x = self.concentration1, self.concentration0, pg.log(x)
        log_rest = pg.where(x == 0, pg.log1p(-(x**a)), log1mexp(a * log_x))
        return pg.log(a * b) + times_log(a - 1, log_x) + times_log(b - 1, log_rest)

    def _log_tails(self, x: Node) -> Pair:
        return from_hazard(
            pg.log(self.concentration0) + log_hazard(self.concentration1 * pg.log(x))
        )

    def _quantile(self, lower: Node, upper: Node) -> Node:
        log_power, _ = from_hazard(pg.log(hazard(lower, upper)) - pg.log(self.concentration0))
        return pg.exp(log_power / self.concentration1)

    def _log_moment(self, order: int) -> Node:
        b = self.concentration0
        return pg.log(b) + log_beta(1 + order / self.concentration1, b)

    def _mean(self) -> Node:
        return pg.exp(self._log_moment(1))

    def _variance(self) -> Node:
        return pg.square(self._mean()) * pg.expm1(self._log_moment(2) - 2 * self._log_moment(1))

    def _entropy(self) -> Node:
        a, b = self.concentration1, self.concentration0
        return 1 - 1 / b + (1 - 1 / a) * (digamma(b + 1) + np.euler_gamma) - pg.log(a * b)

    def _typical_range(self) -> Pair:
        # Below 1/2 the true quartiles soon round to an end of the interval.
        a, b = (pg.maximum(x, 0.5) for x in (self.concentration1, self.concentration0))
        return (-pg.expm1(-0.2 / b)) ** (1 / a), (-pg.expm1(-1.7 / b)) ** (1 / a)
