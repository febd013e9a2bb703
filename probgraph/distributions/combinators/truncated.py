"""A distribution given that its value lies in an interval."""

from __future__ import annotations

import math
from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.distributions import constraints
from probgraph.distributions.base.atoms import (
    WithAtoms,
    is_continuous,
    log_between,
    log_from,
)
from probgraph.distributions.base.distribution import Distribution, Pair, typical_range
from probgraph.distributions.base.parameters import Parameter, Requirement
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.constraints import Bounds, Constraint, ends, extended_real, overlap
from probgraph.distributions.numerics.tails import from_smaller


class TruncatedDistribution(Combinator):
    """p(x) = p_base(x) / P(low <= X <= high).

    The mass comes from the smaller log tail, so the interval may lie arbitrarily far out.

    Args:
        base_dist: A univariate distribution with a log CDF.
        low, high: The bounds, which are included. Either may be None or infinite.
    """

    low = Parameter(extended_real, None)
    high = Parameter(extended_real, None)

    def __init__(
        self, base_dist: Distribution, low: ArrayLike = None, high: ArrayLike = None
    ) -> None:
        self.base_dist = self._checked(base_dist, "base_dist", univariate=True)
        super().__init__(low, high)

    @property
    def _limits(self) -> Bounds:
        low, high = self.parameters.get("low"), self.parameters.get("high")
        if not self.base_dist.support.is_discrete:
            return low, high
        return None if low is None else pg.ceil(low), None if high is None else pg.floor(high)

    @property
    def support(self) -> Constraint:
        whole = self.base_dist.support
        bounds = overlap(whole.bounds, self._limits)
        if whole.is_discrete:
            return constraints.integer_interval(*bounds)
        inside = constraints.interval(*bounds)
        return WithAtoms(inside, whole.is_atom) if isinstance(whole, WithAtoms) else inside

    def _relations(self) -> Iterator[Requirement]:
        low, high = ends(overlap(self.base_dist.support.bounds, self._limits))
        rule = "the bounds must leave some of the base's support"
        holds = low < high if is_continuous(self.base_dist.support) else low <= high
        yield Requirement(holds, rule, {"the lower end": low, "the upper end": high})

    def _log_mass(self, low: Node | None, high: Node | None, closed: bool = True) -> Node:
        """log P(low <= X <= high) under the base, without `low` itself unless it is `closed`."""
        base = self.base_dist
        if low is None:
            return self._zero if high is None else base.log_cdf(high)
        if high is None:
            return log_from(base, low) if closed else base.log_sf(low)
        return log_between(base, low, high, closed)

    def _log_prob(self, x: Node) -> Node:
        mass = self._log_mass(*self._limits)
        return pg.where(mass == -math.inf, -math.inf, self.base_dist.log_prob(x) - mass)

    def _log_tails(self, x: Node) -> Pair:
        (low, high), (first, last) = self._limits, ends(self._limits)
        total = self._log_mass(low, high)
        below, above = self._log_mass(low, x) - total, self._log_mass(x, high, closed=False) - total
        below, above = from_smaller(below, above)
        return (
            pg.where(x < first, -math.inf, pg.where(x >= last, 0, below)),
            pg.where(x < first, 0, pg.where(x >= last, -math.inf, above)),
        )

    def _typical_range(self) -> Pair | None:
        if (bulk := typical_range(self.base_dist)) is None:
            return None
        (low, high), width = ends(self.support.bounds), bulk[1] - bulk[0]
        start = pg.maximum(low, pg.minimum(bulk[0], high - width))
        stop = pg.minimum(high, start + width)
        return 0.82 * start + 0.18 * stop, 0.18 * start + 0.82 * stop


def log_interval_mass(distribution: TruncatedDistribution) -> Node:
    """log P(low <= X <= high) under the base."""
    return distribution._log_mass(*distribution._limits)
