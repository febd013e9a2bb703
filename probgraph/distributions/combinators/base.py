"""The base class of combinators, which checks their parts and finds quantiles by bisection."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.casting import promote, threshold
from probgraph.distributions.base.atoms import atoms_of
from probgraph.distributions.base.distribution import (
    Distribution,
    as_float,
    support_ends,
)
from probgraph.distributions.base.quantiles import bisect


class Combinator(Distribution):
    """A distribution built on the public methods of its parts, so its tails hold everywhere."""

    base_dist: Distribution  # its one part, unless it defines `_parts`

    def _parts(self) -> dict[str, Any]:
        return {"base_dist": self.base_dist}

    def _checked(self, part: object, name: str, univariate: bool = False) -> Distribution:
        family = type(self).__name__
        if not isinstance(part, Distribution):
            raise TypeError(f"In {family}, {name} must be a distribution, not {part!r}.")
        if univariate and part.event_dim:
            raise ValueError(f"In {family}, {name} must be univariate, and {part!r} is not.")
        return part

    def _tail(
        self, inside: Callable[[Node], Node], value: ArrayLike, before: float, after: float
    ) -> Node:
        if self.event_dim:
            raise self._lacks("a distribution function, as it is not univariate")
        x, _ = promote(as_float(value), self._zero)
        return self._entrywise(pg.where(pg.isnan(x), math.nan, inside(x)))

    def _quantile(self, lower: Node, upper: Node) -> Node:
        """By bisection on the log tails, which works however little mass a part has there."""
        on_left, is_discrete = lower <= upper, self.support.is_discrete
        shape = pg.broadcast_shapes(self.batch_shape, lower.shape)
        dtype = promote(lower, self._zero)[0].dtype
        # A step's own height must count as reached, although it went through exp and log.
        slack = threshold(lambda limits: 32 * limits.eps * is_discrete, dtype)

        def reaches(x: Node) -> Node:
            from_left = self.log_cdf(x) >= pg.log(lower) * (1 + slack)
            return pg.where(on_left, from_left, self.log_sf(x) <= pg.log(upper) * (1 - slack))

        low, high = (pg.full(shape, end, dtype) for end in support_ends(self))
        high = pg.where(reaches(low), low, high)
        x = pg.stop_gradient(bisect(reaches, low, high, is_discrete))
        if is_discrete:
            return x
        # This step is zero in value, and carries the gradient from the implicit function theorem.
        excess = pg.where(on_left, self.cdf(x) - lower, upper - pg.exp(self.log_sf(x)))
        step = (excess - pg.stop_gradient(excess)) * pg.stop_gradient(pg.exp(-self.log_prob(x)))
        return x - pg.where(pg.isfinite(step) & ~atoms_of(self.support, x), step, 0)
