"""The skew normal, with tails that stay exact on its thin side."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.gaussian import erfcx, log_ndtr
from probgraph.core.ops.noise import Keys
from probgraph.core.ops.quadrature import reach
from probgraph.core.ops.special_functions import (
    erf,
    log1mexp,
)
from probgraph.core.ops.stirling import (
    LOG_SQRT_2PI,
)
from probgraph.distributions import variates
from probgraph.distributions.constraints import (
    positive,
    real,
)
from probgraph.distributions.distribution import Distribution, Pair, Parameter, Shape
from probgraph.distributions.tails import (
    from_smaller,
    integral,
)


class SkewNormal(Distribution):
    """p(x) = 2 φ(z) Φ(alpha z) / sigma, with z = (x - mu) / sigma."""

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

    area = integral(height, reach(pg.stop_gradient(start)))
    return pg.log(area) - pg.log(stretch) - 0.5 * pg.square(start) - LOG_SQRT_2PI
