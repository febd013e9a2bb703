"""Extreme values and lifetimes: Gumbel and its generalisation, Weibull, Gompertz and Pareto."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.special import gammaln, horner, log1mexp, times_log
from probgraph.distributions.base.distribution import Distribution, Pair
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.constraints import Constraint, interval, nonnegative, positive, real
from probgraph.distributions.continuous.location_scale import LocationScale
from probgraph.distributions.numerics.tails import exprel, from_hazard, hazard, log_ratio

_ZETA = {
    2: math.pi**2 / 6,
    # The rest of each sum, by the Euler-Maclaurin formula about the midpoints.
    **{
        s: sum(n**-s for n in range(1, 201))
        + 200.5 ** (1 - s) / (s - 1)
        - s / 24 * 200.5 ** (-1 - s)
        for s in range(3, 16)
    },
}


class Gumbel(LocationScale):
    """The Gumbel distribution: P(X <= x) = exp(-exp(-z)), with z = (x - loc) / scale.

    Args:
        loc: The mode.
        scale: The standard deviation times √6 / π.
    """

    def _standard_log_prob(self, z: Node) -> Node:
        return -z - pg.exp(-z)

    def _standard_log_tails(self, z: Node) -> Pair:
        return from_hazard(-z)[::-1]

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        return -pg.log(hazard(upper, lower))

    def _standard_moments(self) -> tuple[float, float]:
        return np.euler_gamma, _ZETA[2]

    def _standard_entropy(self) -> float:
        return 1 + np.euler_gamma


class GenExtreme(Distribution):
    """P(X <= x) = exp(-(1 + xi z)^(-1 / xi)), with z = (x - mu) / sigma.

    Args:
        mu: The location.
        sigma: The scale, which is positive.
        xi: The shape, or minus SciPy's c. Above 0 the right tail is heavy, at 0 this is the Gumbel,
            and below 0 there is an upper bound.
    """

    mu = Parameter(real, 0.0)
    sigma = Parameter(positive, 1.0)
    xi = Parameter(real, 0.0)

    @property
    def support(self) -> Constraint:
        edge = self.mu - self.sigma / self.xi
        return interval(
            pg.where(self.xi > 0, edge, -math.inf), pg.where(self.xi < 0, edge, math.inf)
        )

    def _log_intensity(self, x: Node) -> Node:
        """log(-log P(X <= x))."""
        z = (x - self.mu) / self.sigma
        w = self.xi * z
        series = z * horner(-w, [1 / n for n in range(1, 13)])
        return -pg.where(pg.abs(w) < 0.05, series, pg.log1p(pg.maximum(w, -1)) / self.xi)

    def _log_prob(self, x: Node) -> Node:
        t = self._log_intensity(x)
        inside = times_log(1 + self.xi, t) - pg.exp(t) - pg.log(self.sigma)
        return pg.where(t == math.inf, -math.inf, inside)

    def _log_tails(self, x: Node) -> Pair:
        return from_hazard(self._log_intensity(x))[::-1]

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self._from_gumbel(-pg.log(hazard(upper, lower)))

    def _from_gumbel(self, z: Node | float) -> Node:
        return self.mu + self.sigma * z * exprel(self.xi * z)

    def _mean(self) -> Node:
        return pg.where(self.xi < 1, self._from_gumbel(_log_gamma_slope(self.xi)), math.inf)

    def _variance(self) -> Node:
        return pg.where(self.xi < 0.5, pg.square(self.sigma) * _variance(self.xi), math.inf)

    def _entropy(self) -> Node:
        return pg.log(self.sigma) + np.euler_gamma * (1 + self.xi) + 1

    def _typical_range(self) -> Pair:
        return self._from_gumbel(-0.6), self._from_gumbel(1.7)


class Weibull(Distribution):
    """P(X > x) = exp(-(x / scale)^concentration).

    Args:
        scale: The value below which 1 - 1/e of the mass lies.
        concentration: The shape. The hazard rises with x if it is above 1, and falls if below.
    """

    scale = Parameter(positive)
    concentration = Parameter(positive)
    support = nonnegative

    def _log_prob(self, x: Node) -> Node:
        k, z = self.concentration, x / self.scale
        return pg.log(k / self.scale) + times_log(k - 1, pg.log(z)) - z**k

    def _log_tails(self, x: Node) -> Pair:
        return from_hazard(self.concentration * log_ratio(x, self.scale))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self.scale * hazard(lower, upper) ** (1 / self.concentration)

    def _mean(self) -> Node:
        return self.scale * pg.exp(gammaln(1 + 1 / self.concentration))

    def _variance(self) -> Node:
        return pg.square(self.scale / self.concentration) * _variance(-1 / self.concentration)

    def _entropy(self) -> Node:
        k = self.concentration
        return np.euler_gamma * (1 - 1 / k) + pg.log(self.scale / k) + 1

    def _typical_range(self) -> Pair:
        power = 1 / pg.maximum(self.concentration, 0.5)
        return self.scale * 0.2**power, self.scale * 1.7**power


class Rayleigh(Distribution):
    """P(X > x) = exp(-(x / scale)² / 2): the length of a normal vector in the plane.

    Args:
        scale: The mode, and the standard deviation of each entry of that vector.
    """

    scale = Parameter(positive, 1.0)
    support = nonnegative

    def _log_prob(self, x: Node) -> Node:
        return pg.log(x) - 2 * pg.log(self.scale) - pg.square(x / self.scale) / 2

    def _log_tails(self, x: Node) -> Pair:
        return from_hazard(2 * log_ratio(x, self.scale) - math.log(2))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self.scale * pg.sqrt(2 * hazard(lower, upper))

    def _mean(self) -> Node:
        return self.scale * math.sqrt(math.pi / 2)

    def _variance(self) -> Node:
        return pg.square(self.scale) * (2 - math.pi / 2)

    def _entropy(self) -> Node:
        return pg.log(self.scale) + (1 + (np.euler_gamma - math.log(2)) / 2)

    def _typical_range(self) -> Pair:
        return 0.6 * self.scale, 1.9 * self.scale


class Gompertz(Distribution):
    """P(X > x) = exp(-concentration (exp(rate x) - 1)), whose hazard grows exponentially.

    Args:
        concentration: Positive. The hazard at 0 is concentration times rate.
        rate: The growth rate of the hazard, which is positive.
    """

    concentration = Parameter(positive)
    rate = Parameter(positive, 1.0)
    support = nonnegative

    def _log_prob(self, x: Node) -> Node:
        c, t = self.concentration, self.rate * x
        return pg.log(c) + pg.log(self.rate) + t - c * pg.expm1(t)

    def _log_tails(self, x: Node) -> Pair:
        t = self.rate * x
        return from_hazard(pg.log(self.concentration) + t + log1mexp(-t))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self._at_hazard(hazard(lower, upper))

    def _at_hazard(self, total: Node | float) -> Node:
        return pg.log1p(total / self.concentration) / self.rate

    def _expect(self, f: Callable[[Node], Node]) -> Node:
        """The mean of f(rate X), by the trapezoid rule in the log of the cumulative hazard.

        That has the density exp(u - exp(u)), for which steps of 1/4 reach double precision.
        """
        u = np.arange(-45, 4.5, 0.25, dtype=self._dtype)
        t = pg.softplus(u - pg.log(self.concentration)[..., None])
        return pg.sum(f(t) * np.exp(u - np.exp(u)), -1) / 4

    def _mean(self) -> Node:
        return self._expect(lambda t: t) / self.rate

    def _variance(self) -> Node:
        centre = self._expect(lambda t: t)[..., None]
        return self._expect(lambda t: pg.square(t - centre)) / pg.square(self.rate)

    def _entropy(self) -> Node:
        return 1 - pg.log(self.concentration) - pg.log(self.rate) - self._expect(lambda t: t)

    def _typical_range(self) -> Pair:
        return self._at_hazard(0.2), self._at_hazard(1.7)


class Pareto(Distribution):
    """P(X > x) = (scale / x)^alpha, for x >= scale.

    Args:
        scale: The least value, which is positive.
        alpha: The tail index. Only moments of a lower order are finite.
    """

    scale = Parameter(positive)
    alpha = Parameter(positive)

    @property
    def support(self) -> Constraint:
        return interval(self.scale, None)

    def _log_prob(self, x: Node) -> Node:
        return pg.log(self.alpha) - pg.log(x) + self._log_tails(x)[1]

    def _log_tails(self, x: Node) -> Pair:
        log_upper = -self.alpha * log_ratio(x, self.scale)
        return log1mexp(log_upper), log_upper

    def _quantile(self, lower: Node, upper: Node) -> Node:
        root = pg.exp(hazard(lower, upper) / self.alpha / 2)  # whose square alone may overflow
        return self.scale * root * root

    def _mean(self) -> Node:
        return pg.where(self.alpha > 1, self.scale * self.alpha / (self.alpha - 1), math.inf)

    def _variance(self) -> Node:
        finite = pg.square(self._mean()) / (self.alpha * (self.alpha - 2))
        return pg.where(self.alpha > 2, finite, math.inf)

    def _entropy(self) -> Node:
        return pg.log(self.scale / self.alpha) + 1 / self.alpha + 1

    def _typical_range(self) -> Pair:
        power = 1 / pg.maximum(self.alpha, 0.5)
        return self.scale * 1.2**power, self.scale * 5**power


def _log_gamma_slope(xi: Node) -> Node:
    """log Γ(1 - xi) / xi, which is smooth through zero (DLMF 5.7.3)."""
    series = horner(xi, [np.euler_gamma, *(zeta / n for n, zeta in _ZETA.items())])
    return pg.where(pg.abs(xi) < 0.1, series, gammaln(1 - xi) / xi)


def _variance(xi: Node) -> Node:
    """(Γ(1 - 2 xi) - Γ(1 - xi)²) / xi², which is smooth through zero."""
    series = horner(xi, [zeta * (2**n - 2) / n for n, zeta in _ZETA.items()])
    direct = (gammaln(1 - 2 * xi) - 2 * gammaln(1 - xi)) / pg.square(xi)
    gap = pg.where(pg.abs(xi) < 0.08, series, direct)
    return pg.exp(2 * gammaln(1 - xi)) * gap * exprel(gap * pg.square(xi))
