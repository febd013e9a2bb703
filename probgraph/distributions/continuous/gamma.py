"""The gamma distribution and its relatives: exponential, chi-square and inverse gamma."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import (
    digamma,
    gammaln,
    times_log,
)
from probgraph.core.special.incomplete import log_gamma_quantile, log_gamma_tails
from probgraph.core.special.stirling import gamma_entropy, log_gamma_density
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, as_float
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.constraints import nonnegative, positive
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import known_moderate
from probgraph.distributions.numerics.tails import from_hazard, hazard


class Exponential(Distribution):
    """p(x) = rate exp(-rate x).

    Args:
        rate: One over the mean.
    """

    rate = Parameter(positive, 1.0)
    support = nonnegative

    def _log_prob(self, x: Node) -> Node:
        return pg.log(self.rate) - self.rate * x

    def _log_tails(self, x: Node) -> Pair:
        return from_hazard(pg.log(self.rate) + pg.log(x))[0], -self.rate * x

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return hazard(lower, upper) / self.rate

    def _mean(self) -> Node:
        return 1 / self.rate

    def _variance(self) -> Node:
        return pg.square(1 / self.rate)

    def _entropy(self) -> Node:
        return 1 - pg.log(self.rate)

    def _typical_range(self) -> Pair:
        return 0.25 / self.rate, 1.6 / self.rate


class Gamma(Distribution):
    """p(x) = rate^a x^(a - 1) exp(-rate x) / Γ(a), with a the concentration.

    Args:
        concentration: The shape, which is positive.
        rate: One over the scale. The mean is concentration / rate.
    """

    concentration = Parameter(positive)
    rate = Parameter(positive, 1.0)
    support = nonnegative

    def _log_prob(self, x: Node) -> Node:
        a, rate = self.concentration, self.rate
        if not known_moderate(a, x, rate):
            return log_gamma_density(a, pg.log(rate), pg.log(x), rate * x - a)
        return times_log(a - 1, pg.log(x)) - rate * x + (a * pg.log(rate) - gammaln(a))

    def _log_tails(self, x: Node) -> Pair:
        return log_gamma_tails(self.concentration, self.rate * x, pg.log(self.rate) + pg.log(x))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return pg.exp(log_gamma_quantile(self.concentration, lower, upper) - pg.log(self.rate))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        # As one exponential, its logarithm is exact even where the draw rounds to 0.
        log_standard = variates.log_gamma(rng, self.concentration, shape, self._dtype)
        return pg.exp(log_standard - pg.log(self.rate))

    def _mean(self) -> Node:
        return self.concentration / self.rate

    def _variance(self) -> Node:
        return self._mean() / self.rate

    def _entropy(self) -> Node:
        return gamma_entropy(self.concentration) - pg.log(self.rate)

    def _typical_range(self) -> Pair:
        # Below a = 1 the true quartiles soon underflow, so the range stays around the mean.
        spread = pg.exp(pg.maximum(self.concentration, 1) ** -0.5)
        mean = self.concentration / self.rate
        return mean / spread, mean * pg.sqrt(spread)


class Chi2(Gamma):
    """The sum of `df` squared standard normals: Gamma(df / 2, 1 / 2).

    Args:
        df: The degrees of freedom, which are positive and need not be whole.
    """

    df = Parameter(positive)

    @property
    def concentration(self) -> Node:  # type: ignore[override]
        return self.df / 2

    @property
    def rate(self) -> Node:  # type: ignore[override]
        return as_float(0.5)


class InverseGamma(Distribution):
    """1 / y, for y ~ Gamma(concentration, rate).

    Args:
        concentration: The shape, which is positive.
        rate: The rate of y, which SciPy calls the scale.
    """

    concentration = Parameter(positive)
    rate = Parameter(positive, 1.0)
    support = positive

    def _log_prob(self, x: Node) -> Node:
        a, rate, log_x = self.concentration, self.rate, pg.log(x)
        if not known_moderate(a, x, rate):
            return log_gamma_density(a, pg.log(rate), -log_x, rate / x - a) - 2 * log_x
        return -(a + 1) * log_x - rate / x + (a * pg.log(rate) - gammaln(a))

    def _log_tails(self, x: Node) -> Pair:
        log_y = pg.log(self.rate) - pg.log(x)
        return log_gamma_tails(self.concentration, self.rate / x, log_y)[::-1]

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return pg.exp(pg.log(self.rate) - log_gamma_quantile(self.concentration, upper, lower))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        log_standard = variates.log_gamma(rng, self.concentration, shape, self._dtype)
        return pg.exp(pg.log(self.rate) - log_standard)

    def _mean(self) -> Node:
        return pg.where(self.concentration > 1, self.rate / (self.concentration - 1), math.inf)

    def _variance(self) -> Node:
        finite = pg.square(self._mean()) / (self.concentration - 2)
        return pg.where(self.concentration > 2, finite, math.inf)

    def _entropy(self) -> Node:
        a = self.concentration
        return gamma_entropy(a) - 2 * digamma(a) + pg.log(self.rate)

    def _typical_range(self) -> Pair:
        low, high = Gamma(self.concentration, self.rate)._typical_range()
        return 1 / high, 1 / low
