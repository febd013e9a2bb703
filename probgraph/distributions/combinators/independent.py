"""Batch axes counted as part of the event."""

from __future__ import annotations

from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.random import Keys
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    Shape,
    draw_from,
    log_prob_inside,
    typical_range,
)
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.constraints import Constraint, last_axes


class Independent(Combinator):
    """`base_dist` with its last batch axes made event axes, over which `log_prob` sums.

    Args:
        base_dist: Any distribution.
        reinterpreted_batch_ndims: How many of its batch axes join the event.
    """

    def __init__(self, base_dist: Distribution, reinterpreted_batch_ndims: int) -> None:
        self.base_dist = self._checked(base_dist, "base_dist")
        if not 0 <= reinterpreted_batch_ndims <= len(base_dist.batch_shape):
            raise ShapeError(
                f"{base_dist!r} has {len(base_dist.batch_shape)} batch axes, "
                f"so {reinterpreted_batch_ndims} cannot join its event."
            )
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        super().__init__()

    @property
    def _split(self) -> int:
        return len(self.base_dist.batch_shape) - self.reinterpreted_batch_ndims

    def _batch_shapes(self) -> Iterator[Shape]:
        yield self.base_dist.batch_shape[: self._split]

    def _event_shape(self) -> Shape:
        return self.base_dist.batch_shape[self._split :] + self.base_dist.event_shape

    @property
    def support(self) -> Constraint:
        return constraints.independent(self.base_dist.support, self.reinterpreted_batch_ndims)

    def _sum_event_axes(self, terms: Node) -> Node:
        return pg.sum(terms, last_axes(self.reinterpreted_batch_ndims))

    def _log_prob(self, x: Node) -> Node:
        return self._sum_event_axes(log_prob_inside(self.base_dist, x))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return draw_from(self.base_dist, rng, shape + self.base_dist.batch_shape[self._split :])

    def _mean(self) -> Node:
        return self.base_dist.mean

    def _variance(self) -> Node:
        return self.base_dist.variance

    def _entropy(self) -> Node:
        return self._sum_event_axes(self.base_dist.entropy())

    def _log_tails(self, x: Node) -> Pair:
        return self.base_dist.log_cdf(x), self.base_dist.log_sf(x)

    def _typical_range(self) -> Pair | None:
        return typical_range(self.base_dist)


def unwrap_independent(distribution: Distribution) -> Distribution:
    """The same distribution with the smallest events."""
    return (
        unwrap_independent(distribution.base_dist)
        if isinstance(distribution, Independent)
        else distribution
    )
