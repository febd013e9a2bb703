"""The von Mises distribution of an angle."""

from __future__ import annotations

import math

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives import random
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import horner
from probgraph.core.special.expansions import LOG_DROP
from probgraph.core.special.stirling import LOG_SQRT_2PI
from probgraph.distributions.base import quantiles
from probgraph.distributions.base.distribution import Distribution, Pair, Shape
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.constraints import interval, nonnegative, real
from probgraph.distributions.numerics.tails import from_smaller, integral

# 1 - I₁(κ) / I₀(κ) = sum of c[n] / κ^(n + 1), where the difference would cancel.
_SERIES = (1 / 2, 1 / 8, 1 / 8, 25 / 128, 13 / 32, 1073 / 1024, 103 / 32, 375733 / 32768)
_LARGE = 60


class VonMises(Distribution):
    """p(x) = exp(κ cos(x - loc)) / (2π I₀(κ)) on [-π, π], with κ the concentration.

    The distribution function counts from -π. As in NumPyro, the mean and variance are circular:
    the angle `loc`, and 1 - E[cos(x - loc)].

    Args:
        loc: The mean direction, in radians.
        concentration: κ >= 0. At 0 the angle is uniform.
    """

    loc = Parameter(real)
    concentration = Parameter(nonnegative)
    support = interval(-math.pi, math.pi)

    @property
    def _log_peak(self) -> Node:
        k = self.concentration
        series = horner(1 / k, [c / n for n, c in enumerate(_SERIES[1:], 1)]) / k
        # I₀ is even, so the derivative of its scaled form jumps at zero.
        small = pg.where(k == 0, -k, pg.log(pg.special.i0e(k)))
        return pg.where(
            k > _LARGE, 0.5 * pg.log(k) - LOG_SQRT_2PI - series, -small - 2 * LOG_SQRT_2PI
        )

    def _log_prob(self, x: Node) -> Node:
        return self._log_peak - 2 * self.concentration * pg.square(pg.sin((x - self.loc) / 2))

    def _log_tails(self, x: Node) -> Pair:
        end = pg.full_like(x, math.pi)
        return from_smaller(self._log_arc(-end, x), self._log_arc(x, end))

    def _log_arc(self, start: Node, stop: Node) -> Node:
        """The log mass of an arc, in four pieces that each fall away from a mode."""
        start, stop, k, loc = (
            x[..., None] for x in (start, stop, self.concentration, self._mean())
        )
        turns, side = (np.array(x, start.dtype) for x in ([-1, 0, 0, 1], [1, -1, 1, -1]))
        mode = loc + 2 * math.pi * turns
        opposite = loc + math.pi * (2 * turns + side)
        top, bottom = pg.clip(mode, start, stop), pg.clip(opposite, start, stop)
        angle = (top - mode) * side
        width = pg.minimum(side * (bottom - top), pg.stop_gradient(_reach(angle, k)))

        def height(t: Node) -> Node:
            return pg.exp(-2 * k[..., None] * pg.sin(t / 2) * pg.sin(angle[..., None] + t / 2))

        levels = -2 * k * pg.square(pg.sin(angle / 2))
        highest = pg.stop_gradient(pg.max(levels, -1))
        area = pg.sum(integral(height, width) * pg.exp(levels - highest[..., None]), -1)
        return self._log_peak + highest + pg.log(area)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        k = pg.full(shape, pg.stop_gradient(self.concentration), self._dtype)
        offset = random.VonMisesNoise()(rng.next_key(), k)
        return wrap_angle(
            self.loc + quantiles.reparameterise(offset, VonMises(0, self.concentration))
        )

    def _mean(self) -> Node:
        return wrap_angle(self.loc)

    def _variance(self) -> Node:
        k = self.concentration
        return pg.where(
            k > _LARGE, horner(1 / k, _SERIES) / k, 1 - pg.special.i1e(k) / pg.special.i0e(k)
        )

    def _entropy(self) -> Node:
        return self.concentration * self._variance() - self._log_peak

    def _typical_range(self) -> Pair:
        spread = 2 / pg.sqrt(1 + 4 * self.concentration)
        centre = pg.clip(self._mean(), 1.1 * spread - math.pi, math.pi - 1.1 * spread)
        return centre - spread, centre + spread


def wrap_angle(angle: Node) -> Node:
    """The same angle, between -π and π."""
    turned = (angle + math.pi) % (2 * math.pi) - math.pi
    return pg.where(pg.abs(angle) <= math.pi, angle, turned)


def _reach(angle: Node, k: Node) -> Node:
    """How far beyond `angle` from the mode the log density falls by `DROP`, if it ever does."""
    angle = pg.clip(angle, 0, math.pi)
    goal, slope = pg.square(pg.sin(angle / 2)) + LOG_DROP / (2 * k), k * pg.sin(angle)
    exact = pg.where(goal < 1, 2 * pg.arcsin(pg.sqrt(goal)) - angle, math.inf)
    return pg.where(slope * pg.sin(angle) > 1e4, LOG_DROP / slope, exact)  # there, `exact` cancels
