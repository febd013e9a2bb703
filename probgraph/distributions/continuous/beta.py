"""The beta and Kumaraswamy distributions on the unit interval."""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import digamma, log1mexp, times_log
from probgraph.core.special.incomplete import log_beta_tails, logit_beta_quantile
from probgraph.core.special.stirling import gamma_entropy, log_beta, log_beta_density
from probgraph.distributions.base.distribution import Distribution, Pair, Shape
from probgraph.distributions.base.parameters import MeanParameter, Parameter
from probgraph.distributions.constraints import open_unit_interval, positive, unit_interval
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import known_moderate
from probgraph.distributions.numerics.tails import (
    from_hazard,
    hazard,
    log_hazard,
)


class Beta(Distribution):
    """p(x) = x^(a - 1) (1 - x)^(b - 1) / B(a, b), with a = concentration1, b = concentration0.

    Args:
        concentration1: a > 0. A larger one moves mass towards 1.
        concentration0: b > 0. A larger one moves mass towards 0.
    """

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


class BetaProportion(Beta):
    """Beta(mean concentration, (1 - mean) concentration), as in a beta regression.

    Args:
        mean: The mean, strictly between 0 and 1.
        concentration: Positive. The variance is mean (1 - mean) / (concentration + 1).
    """

    mean = MeanParameter(open_unit_interval)
    concentration = Parameter(positive)

    @property
    def concentration1(self) -> Node:  # type: ignore[override]
        return self.parameters["mean"] * self.concentration

    @property
    def concentration0(self) -> Node:  # type: ignore[override]
        return (1 - self.parameters["mean"]) * self.concentration


class Kumaraswamy(Distribution):
    """P(X > x) = (1 - x^a)^b, with a = concentration1 and b = concentration0.

    Args:
        concentration1: a > 0. A larger one moves mass towards 1.
        concentration0: b > 0. A larger one moves mass towards 0.
    """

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
