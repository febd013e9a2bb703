"""The normal distribution and its relatives: half, log, skew and truncated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import (
    erf,
    erfcx,
    erfinv,
    log1mexp,
    log_ndtr,
    ndtr,
    ndtri,
    ndtri_exp,
)
from probgraph.core.special.expansions import integration_width
from probgraph.core.special.stirling import LOG_SQRT_2PI
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, as_float
from probgraph.distributions.base.parameters import Parameter, Requirement, in_order
from probgraph.distributions.constraints import Constraint, extended_real, interval, positive, real
from probgraph.distributions.continuous.location_scale import (
    Folded,
    LocationScale,
    smaller_mass,
    with_side,
)
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.tails import effective_width, from_smaller, integral

NORMAL_ENTROPY = 0.5 + LOG_SQRT_2PI


def standard_log_prob(z: Node) -> Node:
    """The log density of each entry under the standard normal."""
    return -0.5 * pg.square(z) - LOG_SQRT_2PI


class Normal(LocationScale):
    """The normal distribution: p(z) = exp(-z² / 2) / √(2π), with z = (x - loc) / scale.

    Args:
        loc: The mean.
        scale: The standard deviation.
    """

    def _standard_log_prob(self, z: Node) -> Node:
        return standard_log_prob(z)

    def _standard_log_tails(self, z: Node) -> Pair:
        return log_ndtr(z), log_ndtr(-z)

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        return with_side(lower, upper, -ndtri(smaller_mass(lower, upper)))

    def _standard_sample(self, rng: Keys, shape: Shape, dtype: np.dtype) -> Node:
        return variates.normal(rng, shape, dtype)

    def _standard_moments(self) -> tuple[float, float]:
        return 0.0, 1.0

    def _standard_entropy(self) -> float:
        return NORMAL_ENTROPY


def normal_at(x: Node, score: Node, precision: Node) -> Normal:
    """The normal distribution that has this score at x."""
    return Normal(x + score / precision, 1 / pg.sqrt(precision))


class HalfNormal(Folded):
    """The absolute value of Normal(0, scale).

    Args:
        scale: The standard deviation of the normal.
    """

    scale = Parameter(positive, 1.0)
    _unfolded = Normal()

    def _log_tails(self, x: Node) -> Pair:
        z = x / self.scale
        return from_smaller(pg.log(erf(z * math.sqrt(0.5))), math.log(2) + log_ndtr(-z))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self.scale * pg.where(lower < upper, math.sqrt(2) * erfinv(lower), -ndtri(upper / 2))

    def _mean(self) -> Node:
        return self.scale * math.sqrt(2 / math.pi)

    def _variance(self) -> Node:
        return pg.square(self.scale) * (1 - 2 / math.pi)


class LogNormal(Distribution):
    """exp(y), for y ~ Normal(loc, scale).

    Args:
        loc: The mean of the logarithm.
        scale: The standard deviation of the logarithm.
    """

    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)
    support = positive

    @property
    def _of_log(self) -> Normal:
        return Normal(self.loc, self.scale)

    def _log_prob(self, x: Node) -> Node:
        return self._of_log._log_prob(pg.log(x)) - pg.log(x)

    def _log_tails(self, x: Node) -> Pair:
        return self._of_log._log_tails(pg.log(x))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return pg.exp(self._of_log._quantile(lower, upper))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return pg.exp(self.loc + self.scale * variates.normal(rng, shape, self._dtype))

    def _mean(self) -> Node:
        return pg.exp(self.loc + pg.square(self.scale) / 2)

    def _variance(self) -> Node:
        return pg.expm1(pg.square(self.scale)) * pg.square(self._mean())

    def _entropy(self) -> Node:
        return self._of_log._entropy() + self.loc

    def _typical_range(self) -> Pair:
        return pg.exp(self.loc - self.scale), pg.exp(self.loc + self.scale)


class SkewNormal(Distribution):
    """p(x) = 2 φ(z) Φ(alpha z) / sigma, with z = (x - mu) / sigma.

    Args:
        mu: The location, which is the mean only if `alpha` is 0.
        sigma: The scale, which is positive.
        alpha: The slant. A positive one lengthens the right tail.
    """

    mu = Parameter(real, 0.0)
    sigma = Parameter(positive, 1.0)
    alpha = Parameter(real, 1.0)
    support = real

    def _log_prob(self, x: Node) -> Node:
        z = (x - self.mu) / self.sigma
        return (
            log_ndtr(self.alpha * z) - 0.5 * pg.square(z) + (pg.log(2 / self.sigma) - LOG_SQRT_2PI)
        )

    def _log_tails(self, x: Node) -> Pair:
        z = (x - self.mu) / self.sigma
        is_left = z < 0
        size, skew = pg.where(is_left, -z, z), pg.where(is_left, self.alpha, -self.alpha)
        thin = _log_thin_tail(size, pg.where(skew < 0, -skew, skew))
        # The two tails beyond |z| add up to those of a normal, and so does the mass between.
        both = math.log(2) + log_ndtr(-size)
        thick = both + log1mexp(thin - both)
        beyond = pg.where(skew < 0, thick, thin)
        rest = erf(size * math.sqrt(0.5)) + pg.exp(pg.where(skew < 0, thin, thick))
        beyond, within = from_smaller(beyond, pg.log(rest))
        return pg.where(is_left, beyond, within), pg.where(is_left, within, beyond)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        folded, plain = (variates.normal(rng, shape, self._dtype) for _ in range(2))
        return self.mu + self.sigma * (self.alpha * pg.abs(folded) + plain) / pg.hypot(
            1, self.alpha
        )

    @property
    def _shift(self) -> Node:
        return math.sqrt(2 / math.pi) * self.alpha / pg.hypot(1, self.alpha)

    def _mean(self) -> Node:
        return self.mu + self.sigma * self._shift

    def _variance(self) -> Node:
        return pg.square(self.sigma) * (1 - pg.square(self._shift))

    def _typical_range(self) -> Pair:
        spread = pg.sqrt(self._variance())
        return self._mean() - spread, self._mean() + spread


def _log_thin_tail(z: Node, alpha: Node) -> Node:
    """log ∫ 2 φ(t) Φ(-alpha t) dt over t > z, for z and alpha that are not negative.

    In u = t √(1 + alpha²), the integrand is exp(-u² / 2) times a factor that varies slowly.
    """
    stretch = pg.hypot(1, alpha)
    start, lean = z * stretch, alpha / stretch * math.sqrt(0.5)

    def height(t: Node) -> Node:
        u = start[..., None]
        return pg.exp(-t * (u + t / 2)) * erfcx(lean[..., None] * (u + t))

    area = integral(height, integration_width(pg.stop_gradient(start)))
    return pg.log(area) - pg.log(stretch) - 0.5 * pg.square(start) - LOG_SQRT_2PI


class TruncatedNormal(Distribution):
    """Normal(loc, scale), given that it lies between `low` and `high`.

    The density and the interval's mass are both measured against the density at the mode, so the
    factor exp(-z² / 2) that they share, which may be vanishingly small, is never computed.

    Args:
        loc, scale: The mean and the standard deviation before truncation.
        low, high: The bounds. Either may be None or infinite.
    """

    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)
    low = Parameter(extended_real, None, keyword_only=True)
    high = Parameter(extended_real, None, keyword_only=True)

    @property
    def support(self) -> Constraint:
        return interval(self.low, self.high)

    def _relations(self) -> Iterator[Requirement]:
        yield in_order(*self._limits)

    @property
    def _limits(self) -> Pair:
        get = self.parameters.get
        return as_float(get("low", -math.inf)), as_float(get("high", math.inf))

    def _log_drop(self, x: Node, start: Node) -> Node:
        """log φ(x) - log φ(start), with φ the density before truncation."""
        step = (x - start) / self.scale
        return -step * (0.5 * step + (start - self.loc) / self.scale)

    def _log_mass(self, low: Node | None, high: Node | None) -> Node:
        """log ∫ exp(log_drop(x, mode)) dx / scale over an interval, with the interval's mode."""
        loc, scale = self.loc, self.scale
        if low is None and high is None:
            return as_float(LOG_SQRT_2PI)
        if high is None or low is None:
            bound = high if low is None else low
            assert bound is not None
            z = (loc - bound if low is None else bound - loc) / scale
            mass = pg.where(z > 0, _scaled_tail(z), ndtr(-z))
            return pg.log(pg.where(pg.isinf(bound), 1, mass)) + LOG_SQRT_2PI
        # Mirror the interval so that its far end is on the right.
        mirror = loc - low > high - loc
        first, last = pg.where(mirror, high, low), pg.where(mirror, low, high)
        near = pg.where(mirror, loc - first, first - loc) / scale
        mode = pg.where(near > 0, first, loc)
        beyond = _scaled_tail(pg.abs(last - loc) / scale) * pg.exp(self._log_drop(last, mode))
        onward = pg.where(pg.isinf(first), 1, pg.where(near > 0, _scaled_tail(near), ndtr(-near)))
        wide = pg.log(onward - pg.where(pg.isinf(last), 0, beyond)) + LOG_SQRT_2PI
        width, middle = (high - low) / scale, near + (high - low) / scale / 2
        is_narrow, log_width = effective_width(width, middle)
        offset = pg.where(near > 0, width / 2, middle)
        return pg.where(is_narrow, log_width - offset * (middle - offset / 2), wide)

    def _mode(self, low: Node | None, high: Node | None) -> Node:
        mode = self.loc if low is None else pg.where(low > self.loc, low, self.loc)
        return mode if high is None else pg.where(high < self.loc, high, mode)

    def _log_prob(self, x: Node) -> Node:
        bounds = self.support.bounds
        normaliser = self._log_mass(*bounds) + pg.log(self.scale)
        return self._log_drop(x, self._mode(*bounds)) - normaliser

    def _log_tails(self, x: Node) -> Pair:
        low, high = self.support.bounds
        mode, whole = self._mode(low, high), self._log_mass(low, high)
        lower, upper = (
            self._log_mass(*part) + self._log_drop(self._mode(*part), mode) - whole
            for part in ((low, x), (x, high))
        )
        return from_smaller(lower, upper)

    def _quantile_guess(self, lower: Node, upper: Node) -> Node:
        """The textbook formula, which loses digits only in a narrow or a far interval."""
        a, b = ((x - self.loc) / self.scale for x in self._limits)
        below, above = (
            pg.logaddexp(pg.log(upper) + log_ndtr(side * a), pg.log(lower) + log_ndtr(side * b))
            for side in (1, -1)
        )
        size = ndtri_exp(pg.minimum(below, above))
        return self.loc + self.scale * pg.where(below < above, size, -size)

    def _expect(self, f: Callable[[Node], Node]) -> Node:
        """The mean of f((x - mode) / scale), by quadrature: the closed forms cancel far out."""
        (low, high), mode = self._limits, self._mode(*self.support.bounds)
        slope = (mode - self.loc) / self.scale
        furthest = integration_width(pg.abs(pg.stop_gradient(slope)))
        start = pg.maximum((low - mode) / self.scale, -furthest)
        width = pg.minimum((high - mode) / self.scale, furthest) - start

        def weighted(g: Callable[[Node], Node]) -> Node:
            def height(t: Node) -> Node:
                t = start[..., None] + t
                return pg.exp(-t * (t / 2 + slope[..., None])) * g(t)

            return integral(height, width)

        return weighted(f) / weighted(pg.ones_like)

    def _mean(self) -> Node:
        return self._mode(*self.support.bounds) + self.scale * self._expect(lambda t: t)

    def _variance(self) -> Node:
        centre = self._expect(lambda t: t)[..., None]
        return pg.square(self.scale) * self._expect(lambda t: pg.square(t - centre))

    def _entropy(self) -> Node:
        mode = self._mode(*self.support.bounds)
        slope = ((mode - self.loc) / self.scale)[..., None]
        return self._expect(lambda t: t * (t / 2 + slope)) - self._log_prob(mode)

    def _typical_range(self) -> Pair:
        mode = self._mode(*self.support.bounds)
        spread = 1.6 * self.scale / (1 + pg.abs(mode - self.loc) / self.scale)
        low, high = self._limits
        low, high = pg.maximum(low, mode - spread), pg.minimum(high, mode + spread)
        return 0.82 * low + 0.18 * high, 0.18 * low + 0.82 * high


def _scaled_tail(z: Node) -> Node:
    """P(Z > z) exp(z² / 2), for a standard normal Z."""
    return 0.5 * erfcx(z * math.sqrt(0.5))
