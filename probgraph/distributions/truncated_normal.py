"""The truncated normal, which stays exact however far out or narrow its interval is."""

from __future__ import annotations

import math
from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.gaussian import erfcx, ndtr
from probgraph.core.ops.stirling import LOG_SQRT_2PI
from probgraph.distributions.bounded import in_order
from probgraph.distributions.constraints import Constraint, extended_real, interval, positive, real
from probgraph.distributions.distribution import Distribution, Pair, Parameter, as_float
from probgraph.distributions.validity import Requirement


class TruncatedNormal(Distribution):
    """Normal(loc, scale), given that it lies between `low` and `high`.

    The density and the interval's mass are both measured against the density at the mode, so the
    factor exp(-z² / 2) that they share, which may be vanishingly small, is never computed.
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
        # A narrow interval is integrated by the Taylor series about its middle.
        width, middle = (high - low) / scale, near + (high - low) / scale / 2
        w2, s2 = pg.square(width), pg.square(width * middle)
        series = (s2 - w2) / 24 + (s2 * (s2 - 6 * w2) + 3 * pg.square(w2)) / 1920
        offset = pg.where(near > 0, width / 2, middle)
        narrow = pg.log(width) + pg.log1p(series) - offset * (middle - offset / 2)
        return pg.where(w2 + s2 < 1e-3, narrow, wide)

    def _mode(self, low: Node | None, high: Node | None) -> Node:
        mode = self.loc if low is None else pg.where(low > self.loc, low, self.loc)
        return mode if high is None else pg.where(high < self.loc, high, mode)

    def _log_prob(self, x: Node) -> Node:
        bounds = self.support.bounds
        normaliser = self._log_mass(*bounds) + pg.log(self.scale)
        return self._log_drop(x, self._mode(*bounds)) - normaliser

    def _typical_range(self) -> Pair:
        mode = self._mode(*self.support.bounds)
        reach = 1.6 * self.scale / (1 + pg.abs(mode - self.loc) / self.scale)
        low, high = self._limits
        low, high = pg.maximum(low, mode - reach), pg.minimum(high, mode + reach)
        return 0.82 * low + 0.18 * high, 0.18 * low + 0.82 * high


def _scaled_tail(z: Node) -> Node:
    """P(Z > z) exp(z² / 2), for a standard normal Z."""
    return 0.5 * erfcx(z * math.sqrt(0.5))
