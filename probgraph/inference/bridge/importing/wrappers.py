"""Distributions that widen or weight another, as NumPyro's `expand`, `mask` and `scale` do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.random import Keys
from probgraph.distributions import Distribution
from probgraph.distributions.base.distribution import Pair, Shape, log_prob_inside, typical_range
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.constraints import Constraint
from probgraph.distributions.unit_cube import Cube, from_cube, mapping


class Expanded(Combinator):
    """Independent copies of `base_dist`, in a batch of the given shape."""

    def __init__(self, base_dist: Distribution, shape: Shape) -> None:
        self.base_dist, self.shape = base_dist, tuple(shape)
        super().__init__()

    def _parts(self) -> dict[str, Any]:
        return {"base_dist": self.base_dist}

    def _batch_shapes(self) -> Iterator[Shape]:
        yield from (self.base_dist.batch_shape, self.shape)

    def _event_shape(self) -> Shape:
        return self.base_dist.event_shape

    @property
    def support(self) -> Constraint:
        return self.base_dist.support

    def _log_prob(self, x: Node) -> Node:
        return log_prob_inside(self.base_dist, x)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self.base_dist._draw(rng, shape)

    def _log_tails(self, x: Node) -> Pair:
        return self.base_dist.log_cdf(x), self.base_dist.log_sf(x)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self.base_dist._checked_quantile(lower, upper)

    def _typical_range(self) -> Pair | None:
        return typical_range(self.base_dist)


def expanded(base: Distribution, shape: Shape) -> Distribution:
    is_whole = pg.broadcast_shapes(base.batch_shape, shape) == base.batch_shape
    return base if is_whole else Expanded(base, shape)


class Weighted(Expanded):
    """The log density of `base_dist` times `weights`, or 0 where they are 0. Draws ignore them."""

    def __init__(self, base_dist: Distribution, weights: Node) -> None:
        self.weights = weights
        super().__init__(base_dist, weights.shape)

    def log_prob(self, value: ArrayLike) -> Node:
        return self._weighted(self.base_dist.log_prob(value))

    def _log_prob(self, x: Node) -> Node:
        return self._weighted(log_prob_inside(self.base_dist, x))

    def _weighted(self, terms: Node) -> Node:
        return pg.where(self.weights != 0, self.weights * terms, 0)


def not_normalised() -> ValueError:
    return ValueError(
        "Its prior is masked, scaled or improper, so it is not normalised and the model has no "
        "evidence. Give it a proper prior, and keep masks and scales to the observed sites."
    )


@mapping.register
def _(distribution: Expanded, cube: Cube, shape: Shape) -> Node:
    if isinstance(distribution, Weighted):
        raise not_normalised()
    return from_cube(distribution.base_dist, cube, shape)
