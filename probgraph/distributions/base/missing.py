"""What a distribution can do with a value of which some entries are missing (its gaps)."""

from __future__ import annotations

import math
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.random import Keys
from probgraph.distributions.base.distribution import Distribution, Pair, where_valid
from probgraph.distributions.constraints import last_axes


@runtime_checkable
class SamplesMissing(Protocol):
    """A distribution that can draw the missing entries of a value, given the others."""

    def sample_missing(self, rng: Keys, value: ArrayLike, observed: ArrayLike) -> Node:
        """`value`, with the entries that are not `observed` drawn given those that are."""


class Marginalisable(Distribution):
    """The base of families that can integrate missing entries out, as well as draw them.

    A family defines `_log_prob_observed` and `_complete`. They are given a value with zeros in its
    gaps, and a mask of the same shape.
    """

    @property
    def _has_marginals(self) -> bool:
        """False if, with these parameters, it cannot integrate entries out after all."""
        return True

    @property
    def _gap_rank(self) -> int:
        """How many trailing axes of a value can be missing only as a whole."""
        return 0

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        raise self._lacks("marginal densities")

    def _complete(self, rng: Keys, x: Node, observed: Node) -> Node:
        """A draw of the missing entries given the others. Only its missing entries are read."""
        raise NotImplementedError

    def _score_and_precision(self, x: Node, observed: np.ndarray) -> Pair | None:
        return None

    def log_prob_observed(self, value: ArrayLike, observed: ArrayLike) -> Node:
        """The log density of the entries where `observed` holds, with the rest integrated out.

        The other entries are not read, so they may be NaN.
        """
        x, mask = self._with_gaps(value, observed)
        is_infinite = pg.any(pg.isinf(x), last_axes(self.event_dim))
        result = pg.where(is_infinite, -math.inf, self._log_prob_observed(x, mask))
        shape = pg.broadcast_shapes(self.batch_shape, x.shape[: x.ndim - self.event_dim])
        return pg.broadcast_to(where_valid(self, result, -math.inf), shape)

    def sample_missing(self, rng: Keys, value: ArrayLike, observed: ArrayLike) -> Node:
        """`value`, with the entries that are not `observed` drawn given those that are."""
        x, mask = self._with_gaps(value, observed)
        return self._if_valid(pg.where(mask, x, self._complete(rng, x, mask)))

    def _with_gaps(self, value: ArrayLike, observed: ArrayLike) -> Pair:
        """The value with zeros in its gaps, and the mask broadcast to its shape."""
        (x, _), mask = promote(self._as_value(value), self._zero), pg.asarray(observed)
        if mask.dtype != bool:
            raise TypeError(f"observed must be an array of booleans, not of {mask.dtype}.")
        x = pg.where(mask, x, 0)
        return x, pg.broadcast_to(mask, x.shape)


def has_marginals(distribution: Distribution) -> TypeGuard[Marginalisable]:
    """Whether its `log_prob_observed` can score part of a value."""
    return isinstance(distribution, Marginalisable) and distribution._has_marginals


def gap_rank(distribution: Distribution) -> int:
    """How many trailing axes of a value must be missing as a whole to be integrated out."""
    return distribution._gap_rank if has_marginals(distribution) else distribution.event_dim


def score_and_precision(distribution: Distribution, x: Node, observed: np.ndarray) -> Pair | None:
    """∇ log p(x) and the diagonal of the precision matrix, with the gaps integrated out.

    The result is None unless the distribution is a normal one over vectors or series.
    """
    return distribution._score_and_precision(x, observed) if has_marginals(distribution) else None
