"""The Kalman filter and smoother (Durbin and Koopman 2012, chapter 4). Time is the first axis.

No covariance of a state is ever inverted, so any of them may be singular.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.distributions.gaussian_vector import standard_log_prob
from probgraph.distributions.triangles import (
    cholesky,
    identity_like,
    log_diagonal_sum,
    solve,
    solve_vector,
    times,
)


class Moments(NamedTuple):
    """The mean and the covariance of a normal vector."""

    mean: Node
    covariance: Node


class System(NamedTuple):
    """What holds at one step: z' ~ N(F z + b, Q) and y ~ N(H z + d, R)."""

    transition_matrix: Node
    transition_offset: Node
    transition_covariance: Node
    observation_matrix: Node
    observation_offset: Node
    observation_covariance: Node


class Update(NamedTuple):
    """What an observation tells. v is its error of prediction, whose covariance is S.

    Attributes:
        state: The state, given this observation and the earlier ones.
        gain: K = P H' S⁻¹.
        surprise: S⁻¹ v.
        sensor: H, with zero rows for the entries that are missing.
        information: H' S⁻¹ H.
    """

    state: Moments
    gain: Node
    surprise: Node
    sensor: Node
    information: Node


# Like `pg.loop`, but it calls step(carry, the system at t, rows[t]).
OverTime = Callable[..., tuple[Any, Any]]


def seen_part(covariance: Node, observed: Node) -> Node:
    """The covariance, with each missing entry made independent and of variance 1."""
    both = observed[..., None] & observed[..., None, :]
    return pg.where(both, covariance, identity_like(covariance))


def innovation_log_prob(factor: Node, whitened: Node, observed: Node) -> Node:
    """log N(v; 0, L L') over the observed entries, given L and L⁻¹ v."""
    return pg.sum(pg.where(observed, standard_log_prob(whitened), 0), -1) - log_diagonal_sum(factor)


def update(prior: Moments, system: System, y: Node, observed: Node) -> tuple[Update, Node]:
    """Condition a state on the observed entries of y, and give their log density."""
    sensor = pg.where(observed[..., None], system.observation_matrix, 0)
    noise = seen_part(system.observation_covariance, observed)
    error = pg.where(observed, y - system.observation_offset, 0) - times(sensor, prior.mean)
    factor = cholesky(_sandwich(sensor, prior.covariance) + noise)
    whitened, scaled = solve_vector(factor, error), solve(factor, sensor)
    gain = prior.covariance @ solve(factor, scaled, transposed=True).mT
    # Joseph's form is a sum of two covariances. P - K S K' cancels when the prior is vague.
    kept = identity_like(prior.covariance) - gain @ sensor
    covariance = _sandwich(kept, prior.covariance) + _sandwich(gain, noise)
    state = Moments(prior.mean + times(gain, error), (covariance + covariance.mT) / 2)
    surprise = solve_vector(factor, whitened, transposed=True)
    told = Update(state, gain, surprise, sensor, scaled.mT @ scaled)
    return told, innovation_log_prob(factor, whitened, observed)


def predict(state: Moments, system: System) -> Moments:
    """The next state."""
    return Moments(
        times(system.transition_matrix, state.mean) + system.transition_offset,
        _sandwich(system.transition_matrix, state.covariance) + system.transition_covariance,
    )


def observation(state: Moments, system: System) -> Moments:
    """The observation of a state."""
    return Moments(
        times(system.observation_matrix, state.mean) + system.observation_offset,
        _sandwich(system.observation_matrix, state.covariance) + system.observation_covariance,
    )


def forward(over_time: OverTime, first: Moments, y: Node, observed: Node) -> tuple[Update, Node]:
    """Each step's update, and the log density of the series."""

    def step(prior: Moments, system: System, row: tuple[Node, Node]) -> tuple[Moments, Any]:
        told, log_prob = update(prior, system, *row)
        return predict(told.state, system), (told, log_prob)

    _, (updates, log_probs) = over_time(step, first, (y, observed))
    return updates, pg.sum(log_probs, 0)


def backward(over_time: OverTime, updates: Update) -> tuple[Moments, Node]:
    """Each state given the whole series, and the mean of each observation, missing or not.

    The carry is the slope r and the curvature N of the later observations' log density, in the
    predicted mean of the next state.
    """

    def step(later: tuple[Node, Node], system: System, told: Update) -> tuple[Any, Any]:
        (mean, covariance), gain, surprise, sensor, information = told
        back = system.transition_matrix.mT
        slope, curvature = times(back, later[0]), _sandwich(back, later[1])
        state = Moments(
            mean + times(covariance, slope), covariance - _sandwich(covariance, curvature)
        )
        pull = surprise - times(gain.mT, slope)  # the mean of the observation's noise is R times it
        expected = observation(state, system).mean + times(system.observation_covariance, pull)
        kept = identity_like(covariance) - gain @ sensor
        earlier = slope + times(sensor.mT, pull), information + _sandwich(kept.mT, curvature)
        return earlier, (state, expected)

    start = tuple(pg.zeros(x.shape[1:], x.dtype) for x in updates.state)
    return over_time(step, start, updates, reverse=True)[1]


def _sandwich(outer: Node, inner: Node) -> Node:
    return outer @ inner @ outer.mT
