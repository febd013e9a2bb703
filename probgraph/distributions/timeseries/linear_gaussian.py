"""Linear-Gaussian state-space models, with the states summed out by the Kalman filter."""

from __future__ import annotations

from collections.abc import Collection
from types import ModuleType
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.casting import threshold
from probgraph.core.primitives.random import Keys
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair, Shape
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.constraints import real, real_matrix, real_vector
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.triangular import cholesky, diagonal, identity_like, times
from probgraph.distributions.timeseries import kalman, scalar_kalman
from probgraph.distributions.timeseries.base import StateSpace, without_gaps
from probgraph.distributions.timeseries.kalman import AXES, Moments, Parameters, System
from probgraph.distributions.timeseries.transitions import possible_entries


def _is_semidefinite(x: Node) -> Node:
    """Whether x is symmetric, and positive definite once its diagonal is raised by a rounding."""
    size = pg.sqrt(diagonal(x))
    slack = constraints.tolerance(x) * size[..., None] * size[..., None, :]
    relative = threshold(lambda limits: 256 * limits.eps, x.dtype)
    least = threshold(lambda limits: float(limits.tiny) ** 0.5, x.dtype)
    factor = cholesky(x + identity_like(x) * (relative * diagonal(x) + least)[..., None])
    return pg.all(pg.abs(x - x.mT) <= slack, (-2, -1)) & pg.all(diagonal(factor) > 0, -1)


_covariance = constraints.Described("a symmetric positive semidefinite matrix", _is_semidefinite, 2)


class LinearGaussianStateSpace(StateSpace):
    """A series of vectors y, each a noisy linear view of a hidden vector z.

        z[0] ~ N(initial_mean, initial_covariance)
        z[t + 1] ~ N(transition_matrix z[t] + transition_offset, transition_covariance)
        y[t] ~ N(observation_matrix z[t] + observation_offset, observation_covariance)

    A value has the shape (num_steps, m), and any of its entries may be missing. The covariances
    may be singular. If that makes an observation certain given the earlier ones, the log density
    is -inf, and asking for the states is an error. A mean or an offset may be one number for all
    entries.

    Args:
        transition_matrix, transition_covariance: Of shape (..., n, n), for states of n entries.
        observation_matrix: Of shape (..., m, n).
        observation_covariance: Of shape (..., m, m).
        initial_mean, initial_covariance: Of shapes (..., n) and (..., n, n).
        num_steps: The length of the series.
        transition_offset, observation_offset: Of shapes (..., n) and (..., m).
        time_varying: The parameters that have an axis of `num_steps` before their own axes. The
            last step's transition is not used.
    """

    transition_matrix = Parameter(real_matrix)
    transition_covariance = Parameter(_covariance)
    observation_matrix = Parameter(real_matrix)
    observation_covariance = Parameter(_covariance)
    initial_mean = Parameter(real)
    initial_covariance = Parameter(_covariance)
    transition_offset = Parameter(real)
    observation_offset = Parameter(real)
    support = real_matrix
    _ranks = kalman.RANKS

    def __init__(
        self,
        transition_matrix: ArrayLike,
        transition_covariance: ArrayLike,
        observation_matrix: ArrayLike,
        observation_covariance: ArrayLike,
        initial_mean: ArrayLike,
        initial_covariance: ArrayLike,
        num_steps: Any,
        *,
        transition_offset: ArrayLike = 0.0,
        observation_offset: ArrayLike = 0.0,
        time_varying: str | Collection[str] = (),
    ) -> None:
        self._set_time(num_steps, time_varying)
        super().__init__(
            transition_matrix,
            transition_covariance,
            observation_matrix,
            observation_covariance,
            initial_mean,
            initial_covariance,
            transition_offset,
            observation_offset,
        )

    def _event_shape(self) -> Shape:
        for name in AXES:
            self._parameter(name)  # which checks its shape
        return self.num_steps, self.observation_matrix.shape[-2]

    def _parameter(self, name: str) -> Node:
        lengths = dict(zip("yz", self.observation_matrix.shape[-2:]))
        x, own = self.parameters[name], tuple(lengths[axis] for axis in AXES[name])
        x = x if x.ndim else pg.broadcast_to(x, own)
        x = pg.astype(self._check_shape(name, x, x.shape, own), self._dtype)
        return (x + x.mT) / 2 if name.endswith("covariance") else x

    # The states, given a series in which NaN marks a gap

    def filter(self, value: ArrayLike) -> Moments:
        """The `mean` (..., num_steps, n) and the `covariance` of z[t], given y[0], ..., y[t]."""
        given = self._by_step(*self._with_gaps(*without_gaps(value)))
        return self._by_series(kalman.checked_updates(self._all_steps, *given).state)

    def smooth(self, value: ArrayLike) -> Moments:
        """The `mean` (..., num_steps, n) and the `covariance` of z[t], given all of y."""
        given = self._by_step(*self._with_gaps(*without_gaps(value)))
        return self._by_series(kalman.smooth(self._all_steps, *given)[0])

    def _by_series(self, states: Moments) -> Moments:
        mean, covariance = map(self._if_valid, states)
        return Moments(pg.moveaxis(mean, 0, -2), pg.moveaxis(covariance, 0, -3))

    # The recursions

    @property
    def _all_steps(self) -> Parameters:
        arrays = {name: self._parameter(name) for name in AXES}
        entries = possible_entries(arrays["transition_matrix"])
        return Parameters(arrays, self.time_varying, self.num_steps, entries)

    @property
    def _recursions(self) -> ModuleType:
        return scalar_kalman if self.observation_matrix.type.shape[-2] == 1 else kalman

    def _by_step(self, *values: Node) -> list[Node]:
        """Values as the recursions take them, of shape (num_steps, ..., m)."""
        return [pg.moveaxis(x, -2, 0) for x in values]

    def _from_steps(self, steps: Node) -> Node:
        return pg.moveaxis(steps, 0, -2)

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        return self._recursions.log_prob(self._all_steps, *self._by_step(x, observed))

    def _score_and_precision(self, x: Node, observed: np.ndarray) -> Pair:
        given = self._by_step(*self._with_gaps(x, observed))
        score, precision = self._recursions.score_and_precision(self._all_steps, *given)
        return self._from_steps(score), self._from_steps(precision)

    # Draws and moments

    def _simulate(self, rng: Keys, batch: Shape) -> Pair:
        """A path of states, and its observations, with time as their first axis."""
        parameters, (m, n) = self._all_steps, self.observation_matrix.shape[-2:]
        # Each draw adds much to the time to compile, so there is one for all the noise.
        noise = variates.normal(rng, (self.num_steps + 1, *batch, m + n), self._dtype)

        def step(z: Node, system: System, own: Node) -> tuple[Node, Pair]:
            known = Moments(z, pg.zeros((z.shape[-1],) * 2, z.dtype))
            seen, later = kalman.observation(known, system), kalman.predict(known, system)
            size = system.observation_root.shape[-1]
            y = seen.mean + times(system.observation_root, own[..., :size])
            return later.mean + times(system.transition_root, own[..., size:]), (z, y)

        first, root = parameters.first(self.batch_shape, self._dtype)
        start = first.mean + times(root, noise[0, ..., m:])
        return parameters.over_time(step, start, noise[1:])[1]

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._from_steps(self._simulate(rng, shape)[1])

    def _draw_conditional(self, rng: Keys, x: Node, observed: Node) -> list[Node]:
        """States and observations given x: a free draw, shifted (Durbin and Koopman 2002)."""
        free, (y, mask) = self._simulate(rng, self._batch_of(x)), self._by_step(x, observed)
        shifts = self._recursions.smoothed_means(self._all_steps.without_means(), y - free[1], mask)
        return [draw + shift for draw, shift in zip(free, shifts)]

    def _sample_states(self, rng: Keys, x: Node, observed: Node) -> Node:
        return pg.moveaxis(self._draw_conditional(rng, x, observed)[0], 0, -2)

    def _complete(self, rng: Keys, x: Node, observed: Node) -> Node:
        return self._from_steps(self._draw_conditional(rng, x, observed)[1])

    def _marginals(self) -> Moments:
        def step(state: Moments, system: System, _: None) -> tuple[Moments, Moments]:
            return kalman.predict(state, system), kalman.observation(state, system)

        parameters = self._all_steps
        first, _ = parameters.first(self.batch_shape, self._dtype)
        return parameters.over_time(step, first, None)[1]

    def _mean(self) -> Node:
        return self._from_steps(self._marginals().mean)

    def _variance(self) -> Node:
        return self._from_steps(diagonal(self._marginals().covariance))


class ScalarStateSpace(LinearGaussianStateSpace):
    """A `LinearGaussianStateSpace` with m = 1, whose values have the shape (num_steps,)."""

    support = real_vector

    def _event_shape(self) -> Shape:
        return super()._event_shape()[:1]

    def _by_step(self, *values: Node) -> list[Node]:
        return super()._by_step(*(x[..., None] for x in values))

    def _from_steps(self, steps: Node) -> Node:
        return super()._from_steps(steps)[..., 0]
