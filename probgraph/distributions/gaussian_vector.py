"""The base of normal distributions over vectors, any of whose entries may be missing."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.casting import promote
from probgraph.core.ops.noise import Keys
from probgraph.core.ops.stirling import LOG_SQRT_2PI
from probgraph.distributions import constraints
from probgraph.distributions.distribution import Distribution, Pair
from probgraph.distributions.triangles import identity_like

NORMAL_ENTROPY = 0.5 + LOG_SQRT_2PI


def standard_log_prob(z: Node) -> Node:
    """The log density of each entry under the standard normal."""
    return -0.5 * pg.square(z) - LOG_SQRT_2PI


def seen_part(covariance: Node, observed: Node) -> Node:
    """The covariance, with each missing entry made independent and of variance 1."""
    both = observed[..., None] & observed[..., None, :]
    return pg.where(both, covariance, identity_like(covariance))


class GaussianVector(Distribution):
    """A family defines `_log_prob_observed`, and `_regression` or else `_completed`.

    Those see zeros in the gaps, and a mask of the value's shape.
    """

    support = constraints.real_vector

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        raise self._lacks("marginal densities")

    def _regression(self, residual: Node, observed: Node) -> Node:
        """The mean of X - E[X], given that its observed entries equal `residual`."""
        raise self._lacks("conditional means")

    def _completed(self, rng: Keys, x: Node, observed: Node) -> Node:
        """Matheron's rule: a free draw, moved by the regression on how far it misses the data."""
        free = self._sample(rng, pg.broadcast_shapes(self.batch_shape, x.shape[:-1]))
        return free + self._regression(pg.where(observed, x - free, 0), observed)

    def log_prob_observed(self, value: ArrayLike, observed: ArrayLike) -> Node:
        """The log density of the entries where `observed` holds, with the rest integrated out.

        The other entries are not read, so they may be NaN.
        """
        x, mask = self._with_gaps(value, observed)
        result = pg.where(pg.any(pg.isinf(x), -1), -math.inf, self._log_prob_observed(x, mask))
        shape = pg.broadcast_shapes(self.batch_shape, x.shape[:-1])
        return pg.broadcast_to(self._guarded(result, -math.inf), shape)

    def sample_missing(self, rng: Keys, value: ArrayLike, observed: ArrayLike) -> Node:
        """`value`, with the entries that are not `observed` drawn given those that are."""
        x, mask = self._with_gaps(value, observed)
        return self._if_valid(pg.where(mask, x, self._completed(rng, x, mask)))

    def _with_gaps(self, value: ArrayLike, observed: ArrayLike) -> Pair:
        (x, _), mask = promote(self._as_value(value), self._zero), pg.asarray(observed)
        if mask.dtype != bool:
            raise TypeError(f"observed must be an array of booleans, not of {mask.dtype}.")
        x = pg.where(mask, x, 0)
        return x, pg.broadcast_to(mask, x.shape)
