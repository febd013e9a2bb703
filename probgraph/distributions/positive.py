"""Families on the positive half line."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.incomplete import log_gamma_quantile, log_gamma_tails
from probgraph.core.ops.noise import Keys
from probgraph.core.ops.stirling import log_gamma_density, times_log
from probgraph.distributions import variates
from probgraph.distributions.constraints import nonnegative, positive, real
from probgraph.distributions.distribution import Distribution, Pair, Parameter, Shape
from probgraph.distributions.precision import known_moderate
from probgraph.distributions.unbounded import Cauchy, LocationScale, Normal


class Folded(Distribution):
    """The base of families |y|, for y symmetric about zero."""

    scale = Parameter(positive, 1.0)
    support = nonnegative

    @property
    def _unfolded(self) -> LocationScale:
        raise NotImplementedError

    def _log_prob(self, x: Node) -> Node:
        return self._unfolded._standard_log_prob(x / self.scale) + (
            math.log(2) - pg.log(self.scale)
        )

    def _typical_range(self) -> Pair:
        return 0.3 * self.scale, 1.5 * self.scale


class HalfNormal(Folded):
    """The absolute value of Normal(0, scale)."""

    _unfolded = Normal()


class HalfCauchy(Folded):
    """The absolute value of Cauchy(0, scale)."""

    _unfolded = Cauchy()


class LogNormal(Distribution):
    """exp(y), for y ~ Normal(loc, scale)."""

    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)
    support = positive

    def _log_prob(self, x: Node) -> Node:
        return Normal(self.loc, self.scale)._log_prob(pg.log(x)) - pg.log(x)

    def _typical_range(self) -> Pair:
        return pg.exp(self.loc - self.scale), pg.exp(self.loc + self.scale)


class Exponential(Distribution):
    """p(x) = rate exp(-rate x)."""

    rate = Parameter(positive, 1.0)
    support = nonnegative

    def _log_prob(self, x: Node) -> Node:
        return pg.log(self.rate) - self.rate * x

    def _typical_range(self) -> Pair:
        return 0.25 / self.rate, 1.6 / self.rate


class Gamma(Distribution):
    """p(x) = rate^a x^(a - 1) exp(-rate x) / Γ(a), with a the concentration."""

    concentration = Parameter(positive)
    rate = Parameter(positive, 1.0)
    support = nonnegative

    def _log_prob(self, x: Node) -> Node:
        a, rate = self.concentration, self.rate
        if not known_moderate(a, x, rate):
            return log_gamma_density(a, pg.log(rate), pg.log(x), rate * x - a)
        return times_log(a - 1, pg.log(x)) - rate * x + (a * pg.log(rate) - pg.special.gammaln(a))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return pg.exp(variates.log_gamma(rng, self.concentration, shape, self._dtype)) / self.rate

    def _mean(self) -> Node:
        return self.concentration / self.rate

    def _variance(self) -> Node:
        return self.concentration / pg.square(self.rate)

    def _log_tails(self, x: Node) -> Pair:
        return log_gamma_tails(self.concentration, self.rate * x)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return pg.exp(log_gamma_quantile(self.concentration, lower, upper)) / self.rate

    def _typical_range(self) -> Pair:
        # Below a = 1 the true quartiles soon underflow, so the range stays around the mean.
        spread = pg.exp(pg.maximum(self.concentration, 1) ** -0.5)
        mean = self.concentration / self.rate
        return mean / spread, mean * pg.sqrt(spread)
