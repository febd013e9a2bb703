"""Symmetric location-scale families (Cauchy, Laplace, logistic, t), and their folded forms."""

from __future__ import annotations

import math

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import log1mexp, log1p_square, log_expit
from probgraph.core.special.incomplete import log_beta_tails, logit_beta_quantile
from probgraph.core.special.stirling import LOG_SQRT_2PI, digamma_excess, log_rising_ratio
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, as_float
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.constraints import nonnegative, positive, real
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.tails import from_smaller


class LocationScale(Distribution):
    """The base of families x = loc + scale z, which describe only the standard variable z."""

    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)
    support = real

    def _standard_log_prob(self, z: Node) -> Node:
        raise NotImplementedError

    def _standard_log_tails(self, z: Node) -> Pair:
        raise NotImplementedError

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        raise NotImplementedError

    def _standard_sample(self, rng: Keys, shape: Shape, dtype: np.dtype) -> Node:
        u = variates.uniform(rng, shape, dtype)
        return self._standard_quantile(u, 1 - u)

    def _standard_moments(self) -> tuple[Node | float, Node | float]:
        """The mean and the variance."""
        raise NotImplementedError

    def _standard_entropy(self) -> Node | float:
        raise NotImplementedError

    def _log_prob(self, x: Node) -> Node:
        return self._standard_log_prob((x - self.loc) / self.scale) - pg.log(self.scale)

    def _log_tails(self, x: Node) -> Pair:
        return self._standard_log_tails((x - self.loc) / self.scale)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self.loc + self.scale * self._standard_quantile(lower, upper)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self.loc + self.scale * self._standard_sample(rng, shape, self._dtype)

    def _mean(self) -> Node:
        return self.loc + self.scale * self._standard_moments()[0]

    def _variance(self) -> Node:
        return pg.square(self.scale) * self._standard_moments()[1]

    def _entropy(self) -> Node:
        return self._standard_entropy() + pg.log(self.scale)

    def _typical_range(self) -> Pair:
        return self.loc - self.scale, self.loc + self.scale


class Cauchy(LocationScale):
    """The Cauchy distribution: p(z) = 1 / (π (1 + z²)), with z = (x - loc) / scale.

    Args:
        loc: The median.
        scale: Half of the interquartile range.
    """

    def _standard_log_prob(self, z: Node) -> Node:
        return -math.log(math.pi) - log1p_square(z)

    def _standard_log_tails(self, z: Node) -> Pair:
        size = _size(z)
        angle = pg.where(size > 1, pg.arctan(1 / size), math.pi / 2 - pg.arctan(size))
        return _symmetric_tails(z, pg.log(angle / math.pi))

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        mass = smaller_mass(lower, upper)
        far, near = 1 / pg.tan(math.pi * mass), pg.tan(math.pi * (0.5 - mass))
        return with_side(lower, upper, pg.where(mass < 0.25, far, near))

    def _standard_moments(self) -> tuple[float, float]:
        return math.nan, math.nan

    def _standard_entropy(self) -> float:
        return math.log(4 * math.pi)


class Laplace(LocationScale):
    """The double exponential: p(z) = exp(-|z|) / 2, with z = (x - loc) / scale.

    Args:
        loc: The mean.
        scale: The mean absolute deviation.
    """

    def _standard_log_prob(self, z: Node) -> Node:
        return -pg.abs(z) - math.log(2)

    def _standard_log_tails(self, z: Node) -> Pair:
        return _symmetric_tails(z, -_size(z) - math.log(2))

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        return with_side(lower, upper, -pg.log(2 * smaller_mass(lower, upper)))

    def _standard_moments(self) -> tuple[float, float]:
        return 0.0, 2.0

    def _standard_entropy(self) -> float:
        return 1 + math.log(2)


class Logistic(LocationScale):
    """The logistic distribution: p(z) = sigmoid(z) sigmoid(-z), with z = (x - loc) / scale.

    Args:
        loc: The mean.
        scale: The standard deviation times √3 / π.
    """

    def _standard_log_prob(self, z: Node) -> Node:
        return -_size(z) - 2 * pg.softplus(-_size(z))

    def _standard_log_tails(self, z: Node) -> Pair:
        return log_expit(z), log_expit(-z)

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        return with_side(lower, upper, -pg.special.logit(smaller_mass(lower, upper)))

    def _standard_moments(self) -> tuple[float, float]:
        return 0.0, math.pi**2 / 3

    def _standard_entropy(self) -> float:
        return 2.0


class StudentT(LocationScale):
    """Student's t: p(z) ∝ (1 + z² / df)^(-(df + 1) / 2), with z = (x - loc) / scale.

    Args:
        df: The degrees of freedom, which are positive.
        loc: The median.
        scale: The scale, which tends to the standard deviation as `df` grows.
    """

    df = Parameter(positive)
    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)

    @property
    def _log_peak(self) -> Node:
        return log_rising_ratio(self.df / 2, 0.5) - LOG_SQRT_2PI

    def _standard_log_prob(self, z: Node) -> Node:
        return self._log_peak - (self.df + 1) / 2 * log1p_square(z / pg.sqrt(self.df))

    def _folded_log_tails(self, size: Node) -> Pair:
        """The log tails of |z|, from z² / (df + z²) ~ Beta(1/2, df / 2)."""
        w = size / pg.sqrt(self.df)
        log_p = pg.where(w < 1, 2 * pg.log(w) - log1p_square(w), -log1p_square(1 / w))
        log_q = -log1p_square(w)
        return log_beta_tails(
            as_float(0.5), self.df / 2, pg.exp(log_p), pg.exp(log_q), (log_p, log_q)
        )

    def _folded_quantile(self, lower: Node, upper: Node) -> Node:
        logit = logit_beta_quantile(as_float(0.5), self.df / 2, lower, upper)
        return pg.sqrt(self.df) * pg.exp(logit / 2)

    # The beta variable has a kink at z = 0, so there a Taylor series gives the gradient.

    def _standard_log_tails(self, z: Node) -> Pair:
        size, bend = _size(z), pg.square(z) * (1 + 1 / self.df) / 6
        central = pg.log(0.5 - pg.exp(self._log_peak) * size * (1 - bend))
        outer = self._folded_log_tails(size)[1] - math.log(2)
        return _symmetric_tails(z, pg.where(bend < 1e-7, central, outer))

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        beyond = 2 * smaller_mass(lower, upper)
        linear = (1 - beyond) / 2 * pg.exp(-self._log_peak)
        bend = pg.square(linear) * (1 + 1 / self.df) / 6
        size = pg.where(bend < 1e-7, linear * (1 + bend), self._folded_quantile(1 - beyond, beyond))
        return with_side(lower, upper, size)

    def _standard_sample(self, rng: Keys, shape: Shape, dtype: np.dtype) -> Node:
        log_precision = variates.log_gamma(rng, self.df / 2, shape, dtype) - pg.log(self.df / 2)
        return variates.normal(rng, shape, dtype) * pg.exp(-log_precision / 2)

    def _standard_moments(self) -> Pair:
        variance = pg.where(self.df > 2, self.df / (self.df - 2), math.inf)
        return pg.where(self.df > 1, 0.0, math.nan), pg.where(self.df > 1, variance, math.nan)

    def _standard_entropy(self) -> Node:
        half = self.df / 2
        step = pg.log1p(1 / self.df) + digamma_excess(half + 0.5) - digamma_excess(half)
        return (half + 0.5) * step - self._log_peak


class Folded(Distribution):
    """The base of families scale |z|, for a standard variable z that is symmetric about zero."""

    support = nonnegative

    @property
    def _scale(self) -> Node:
        return self.parameters["scale"]

    @property
    def _unfolded(self) -> LocationScale:
        raise NotImplementedError

    def _log_prob(self, x: Node) -> Node:
        return self._unfolded._standard_log_prob(x / self._scale) + (
            math.log(2) - pg.log(self._scale)
        )

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._scale * pg.abs(self._unfolded._standard_sample(rng, shape, self._dtype))

    def _entropy(self) -> Node:
        return self._unfolded._standard_entropy() + pg.log(self._scale / 2)

    def _typical_range(self) -> Pair:
        return 0.3 * self._scale, 1.5 * self._scale


class HalfCauchy(Folded):
    """The absolute value of Cauchy(0, scale).

    Args:
        scale: The median.
    """

    scale = Parameter(positive, 1.0)
    _unfolded = Cauchy()

    def _log_tails(self, x: Node) -> Pair:
        lower, upper = (pg.arctan(z) * (2 / math.pi) for z in (x / self.scale, self.scale / x))
        return from_smaller(pg.log(lower), pg.log(upper))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        near, far = pg.tan(math.pi / 2 * lower), 1 / pg.tan(math.pi / 2 * upper)
        return self.scale * pg.where(lower < upper, near, far)

    def _mean(self) -> Node:
        return as_float(math.inf)

    _variance = _mean


class HalfStudentT(Folded):
    """The absolute value of StudentT(nu, 0, sigma).

    Args:
        nu: The degrees of freedom, which are positive.
        sigma: The scale of the t distribution.
    """

    nu = Parameter(positive)
    sigma = Parameter(positive, 1.0)

    @property
    def _scale(self) -> Node:
        return self.sigma

    @property
    def _unfolded(self) -> StudentT:
        return StudentT(self.nu)

    def _log_tails(self, x: Node) -> Pair:
        return self._unfolded._folded_log_tails(x / self.sigma)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self.sigma * self._unfolded._folded_quantile(lower, upper)

    def _mean(self) -> Node:
        finite = 2 * self.sigma * pg.exp(self._unfolded._log_peak) * (self.nu / (self.nu - 1))
        return pg.where(self.nu > 1, finite, math.inf)

    def _variance(self) -> Node:
        finite = pg.square(self.sigma) * (self.nu / (self.nu - 2)) - pg.square(self._mean())
        return pg.where(self.nu > 2, finite, math.inf)


# Unlike `abs` and `minimum`, these take one side at a tie, so gradients at the median are right.


def _size(z: Node) -> Node:
    return pg.where(z < 0, -z, z)


def smaller_mass(lower: Node, upper: Node) -> Node:
    """The smaller of two masses."""
    return pg.where(lower < upper, lower, upper)


def with_side(lower: Node, upper: Node, size: Node) -> Node:
    """A quantile of a symmetric variable, from its absolute value and the masses on either side."""
    return pg.where(lower < upper, -size, size)


def _symmetric_tails(z: Node, log_beyond: Node) -> Pair:
    """Both log tails of a symmetric variable, from the one that lies beyond |z|."""
    log_within = log1mexp(log_beyond)
    return pg.where(z < 0, log_beyond, log_within), pg.where(z < 0, log_within, log_beyond)
