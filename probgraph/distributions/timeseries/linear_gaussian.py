"""Linear-Gaussian state-space models, with the states summed out by the Kalman filter."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.casting import threshold
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.linalg.roots import SemidefiniteRoot
from probgraph.core.primitives.random import Keys
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair, Shape
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.constraints import real, real_matrix
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.triangular import (
    cholesky,
    diagonal,
    gram,
    identity_like,
    sandwich,
    solve,
    times,
)
from probgraph.distributions.timeseries import kalman
from probgraph.distributions.timeseries import kalman as smoother
from probgraph.distributions.timeseries.base import StateSpace, without_gaps
from probgraph.distributions.timeseries.kalman import Moments, System, Update

# The axes of each parameter: z is the length of a state, and y that of an observation.
_AXES = {
    "transition_matrix": "zz",
    "transition_covariance": "zz",
    "observation_matrix": "yz",
    "observation_covariance": "yy",
    "initial_mean": "z",
    "initial_covariance": "zz",
    "transition_offset": "z",
    "observation_offset": "y",
}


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
    _ranks = {name: len(axes) for name, axes in _AXES.items()}  # noqa: RUF012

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
        for name in _AXES:
            self._parameter(name)  # which checks its shape
        return self.num_steps, self.observation_matrix.shape[-2]

    def _parameter(self, name: str) -> Node:
        lengths = dict(zip("yz", self.observation_matrix.shape[-2:]))
        x, own = self.parameters[name], tuple(lengths[axis] for axis in _AXES[name])
        x = x if x.ndim else pg.broadcast_to(x, own)
        x = pg.astype(self._check_shape(name, x, x.shape, own), self._dtype)
        return (x + x.mT) / 2 if name.endswith("covariance") else x

    # The states, given a series in which NaN marks a gap

    def filter(self, value: ArrayLike) -> Moments:
        """The `mean` (..., num_steps, n) and the `covariance` of z[t], given y[0], ..., y[t]."""
        return self._by_series(self._updates(*self._with_gaps(*without_gaps(value))).state)

    def smooth(self, value: ArrayLike) -> Moments:
        """The `mean` (..., num_steps, n) and the `covariance` of z[t], given all of y."""
        return self._by_series(self._smooth(*self._with_gaps(*without_gaps(value)))[0])

    def _by_series(self, states: Moments) -> Moments:
        mean, covariance = map(self._if_valid, states)
        return Moments(pg.moveaxis(mean, 0, -2), pg.moveaxis(covariance, 0, -3))

    # The recursions

    def _over_time(self, step: Any, start: Any, rows: Any, reverse: bool = False) -> Any:
        given = {name: self._parameter(name) for name in _AXES if not name.startswith("initial")}
        varying = {
            name: pg.moveaxis(given[name], -1 - self._ranks[name], 0) for name in self.time_varying
        }
        fixed = {name: x for name, x in given.items() if name not in varying}
        for part in "transition", "observation":
            group = fixed if f"{part}_covariance" in fixed else varying
            group[f"{part}_root"] = SemidefiniteRoot()(group[f"{part}_covariance"])

        def one_step(carry: Any, row: Any) -> Any:
            return step(carry, System(**fixed | row[0]), row[1])

        return pg.loop(one_step, start, (varying, rows), self.num_steps, reverse)

    @property
    def _first_root(self) -> Node:
        return SemidefiniteRoot()(self._parameter("initial_covariance"))

    def _first(self, batch: Shape) -> Moments:
        mean, covariance = map(self._parameter, ("initial_mean", "initial_covariance"))
        size = self.observation_matrix.shape[-1]
        return Moments(
            pg.broadcast_to(mean, (*batch, size)), pg.broadcast_to(covariance, (*batch, size, size))
        )

    def _forward(self, x: Node, observed: Node, linked: bool = False) -> tuple[kalman.Update, Node]:
        first = Moments(*(pg.astype(a, x.dtype) for a in self._first(self._batch_of(x))))
        root = pg.broadcast_to(pg.astype(self._first_root, x.dtype), first.covariance.shape)
        rows = (pg.moveaxis(a, -2, 0) for a in (x, observed))
        return kalman.forward(self._over_time, first, root, *rows, linked=linked)

    def _updates(self, x: Node, observed: Node, linked: bool = False) -> kalman.Update:
        """The filter's steps, which are an error if they condition on something certain."""
        updates, _ = self._forward(x, observed, linked)
        message = (
            "in LinearGaussianStateSpace, an observation has a variance of zero given the earlier "
            "ones: mark it as missing, or add to observation_covariance"
        )
        is_valid = ~pg.any(updates.is_degenerate)
        state = Moments(*(require(a, is_valid, message) for a in updates.state))
        return updates._replace(state=state, root=require(updates.root, is_valid, message))

    def _smooth(self, x: Node, observed: Node) -> tuple[Moments, Node]:
        return smoother.backward(self._over_time, self._updates(x, observed, linked=True))

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        return self._forward(x, observed)[1]

    def _score_and_precision(self, x: Node, observed: np.ndarray) -> Pair:
        """From the smoothing errors and their variances (de Jong 1989)."""

        def step(later: Pair, system: System, current: Update) -> tuple[Pair, Pair]:
            back, whitening = (
                system.transition_matrix.mT,
                solve(current.factor, identity_like(current.factor)),
            )
            score, information = times(back, later[0]), sandwich(back, later[1])
            errors = times(whitening.mT, current.whitened) - times(current.gain.mT, score)
            precision = diagonal(gram(whitening.mT) + sandwich(current.gain.mT, information))
            kept = identity_like(information) - current.gain @ current.design
            information = gram((whitening @ current.design).mT) + sandwich(kept.mT, information)
            return (score + times(current.design.mT, errors), information), (-errors, precision)

        updates = self._updates(*self._with_gaps(x, observed))
        last = tuple(pg.zeros(a.shape[1:]) for a in updates.state)
        _, (score, precision) = self._over_time(step, last, updates, reverse=True)
        return pg.moveaxis(score, 0, -2), pg.moveaxis(precision, 0, -2)

    # Draws and moments

    def _simulate(self, rng: Keys, batch: Shape) -> Pair:
        """A path of states, and its observations."""

        def draw(mean: Node, root: Node) -> Node:
            return mean + times(root, variates.normal(rng, (*batch, root.shape[-1]), self._dtype))

        def step(z: Node, system: System, _: None) -> tuple[Node, Pair]:
            known = Moments(z, pg.zeros((z.shape[-1],) * 2, z.dtype))
            seen, later = kalman.observation(known, system), kalman.predict(known, system)
            y = draw(seen.mean, system.observation_root)
            return draw(later.mean, system.transition_root), (z, y)

        start = draw(self._first(batch).mean, self._first_root)
        _, (states, series) = self._over_time(step, start, None)
        return pg.moveaxis(states, 0, -2), pg.moveaxis(series, 0, -2)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._simulate(rng, shape)[1]

    def _draw_conditional(self, rng: Keys, x: Node, observed: Node) -> list[Node]:
        """States and observations given x: an unconditional draw, shifted by smoothed means."""
        free = self._simulate(rng, self._batch_of(x))
        states, expected = self._smooth(pg.stack([x, free[1]]), pg.stack([observed] * 2))
        shifts = (means[:, 0] - means[:, 1] for means in (states.mean, expected))
        return [draw + pg.moveaxis(shift, 0, -2) for draw, shift in zip(free, shifts)]

    def _sample_states(self, rng: Keys, x: Node, observed: Node) -> Node:
        return self._draw_conditional(rng, x, observed)[0]

    def _complete(self, rng: Keys, x: Node, observed: Node) -> Node:
        return self._draw_conditional(rng, x, observed)[1]

    def _marginals(self) -> Moments:
        def step(state: Moments, system: System, _: None) -> tuple[Moments, Moments]:
            return kalman.predict(state, system), kalman.observation(state, system)

        return self._over_time(step, self._first(self.batch_shape), None)[1]

    def _mean(self) -> Node:
        return pg.moveaxis(self._marginals().mean, 0, -2)

    def _variance(self) -> Node:
        return pg.moveaxis(diagonal(self._marginals().covariance), 0, -2)
