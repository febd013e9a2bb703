"""The Lorenz-96 model: n variables on a ring, which are chaotic at the forcing F = 8.

dx[i]/dt = (x[i + 1] - x[i - 2]) x[i - 1] - x[i] + F
"""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.checks import ArrayLike
from probgraph.models.state_space import EnsembleResult, ensemble_kalman_filter

__all__ = ["assimilate", "simulate", "tendency"]

_MAX_STEP = 0.0125  # of the Runge-Kutta method; enough for a forcing of up to about 16


def tendency(x: ArrayLike, t: ArrayLike = 0.0, forcing: ArrayLike = 8.0) -> Node:
    """dx/dt, with the ring along the last axis. It has the arguments that `pg.odeint` gives."""
    return (pg.roll(x, -1, -1) - pg.roll(x, 2, -1)) * pg.roll(x, 1, -1) - x + forcing


def simulate(
    start: ArrayLike, steps: int, *, forcing: ArrayLike = 8.0, interval: float = 0.05
) -> Node:
    """The state after each of `steps` intervals, of shape (steps, *start.shape)."""
    if not 0 < interval < np.inf:
        raise ValueError(f"interval must be a positive number, not {interval!r}.")
    times, substeps = interval * pg.arange(steps + 1), int(np.ceil(interval / _MAX_STEP))
    path = pg.odeint(
        tendency, pg.asarray(start), times, (forcing,), method="rk4", substeps=substeps
    )
    return path[1:]


def assimilate(
    observations: ArrayLike,
    ensemble: ArrayLike,
    *,
    noise: ArrayLike = 1.0,
    forcing: ArrayLike = 8.0,
    interval: float = 0.05,
    inflation: ArrayLike = 1.02,
    radius: float | None = 5.0,
) -> EnsembleResult:
    """Track the state from noisy observations, by the ensemble Kalman filter.

    Args:
        observations: Of shape (time, n), with NaN wherever a variable was not observed.
        ensemble: Of shape (member, n): guesses at the state one interval before the first.
        noise: The standard deviation of an observation.
        forcing: F.
        interval: The time between observations.
        inflation: A factor on the ensemble's deviations at each time.
        radius: Covariances fall off like a normal curve with this standard deviation, in places
            along the ring. None leaves them as they are, which needs more members.
    """
    size = pg.asarray(ensemble).shape[-1]
    # The distance is the chord, since along the arc the weights would not be a covariance.
    chords = size / np.pi * pg.sin(np.pi / size * (pg.arange(size)[:, None] - pg.arange(size)))
    return ensemble_kalman_filter(
        lambda x: simulate(x, 1, forcing=forcing, interval=interval)[0],
        ensemble,
        observations,
        pg.square(noise) * pg.eye(size),
        inflation=inflation,
        localization=1.0 if radius is None else pg.exp(-0.5 * (chords / radius) ** 2),
    )
