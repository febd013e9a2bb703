"""Families on the whole real line."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.noise import Keys
from probgraph.core.ops.special_functions import log1p_square
from probgraph.core.ops.stirling import LOG_SQRT_2PI, log_rising_ratio
from probgraph.distributions import variates
from probgraph.distributions.constraints import positive, real
from probgraph.distributions.distribution import Distribution, Pair, Parameter, Shape


class Flat(Distribution):
    """The improper density that is 1 everywhere."""

    support = real

    def _log_prob(self, x: Node) -> Node:
        return pg.zeros_like(x)


class LocationScale(Distribution):
    """The base of families x = loc + scale z, which describe only the standard variable z."""

    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)
    support = real

    def _standard_log_prob(self, z: Node) -> Node:
        raise NotImplementedError

    def _log_prob(self, x: Node) -> Node:
        return self._standard_log_prob((x - self.loc) / self.scale) - pg.log(self.scale)

    def _typical_range(self) -> Pair:
        return self.loc - self.scale, self.loc + self.scale


class Normal(LocationScale):
    """p(z) = exp(-z² / 2) / √(2π)."""

    def _standard_log_prob(self, z: Node) -> Node:
        return -0.5 * pg.square(z) - LOG_SQRT_2PI

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self.loc + self.scale * variates.normal(rng, shape, self._dtype)

    def _mean(self) -> Node:
        return self.loc

    def _variance(self) -> Node:
        return pg.square(self.scale)

    def _entropy(self) -> Node:
        return 0.5 + LOG_SQRT_2PI + pg.log(self.scale)

    def _log_tails(self, x: Node) -> Pair:
        z = (x - self.loc) / self.scale
        return pg.special.log_ndtr(z), pg.special.log_ndtr(-z)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        z = pg.where(lower < upper, pg.special.ndtri(lower), -pg.special.ndtri(upper))
        return self.loc + self.scale * z


class Cauchy(LocationScale):
    """p(z) = 1 / (π (1 + z²))."""

    def _standard_log_prob(self, z: Node) -> Node:
        return -math.log(math.pi) - log1p_square(z)


class StudentT(LocationScale):
    """p(z) ∝ (1 + z² / df)^(-(df + 1) / 2)."""

    df = Parameter(positive)
    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)

    def _standard_log_prob(self, z: Node) -> Node:
        at_zero = log_rising_ratio(self.df / 2, 0.5) - LOG_SQRT_2PI
        return at_zero - (self.df + 1) / 2 * log1p_square(z / pg.sqrt(self.df))
