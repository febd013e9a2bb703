"""The ensemble Kalman filter, for a large state with nonlinear dynamics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.checks import ArrayLike, as_floats


class EnsembleResult(NamedTuple):
    """What the ensemble Kalman filter gives, as nodes.

    Attributes:
        mean: (time, n): the ensemble's mean, once each observation is taken in.
        spread: (time, n): its standard deviation then.
        ensemble: (member, n): the members at the last time, from which to forecast.
        log_likelihood: The sum of the observations' log densities under their normal forecasts.
    """

    mean: Node
    spread: Node
    ensemble: Node
    log_likelihood: Node


def ensemble_kalman_filter(
    advance: Callable[[Node], Node],
    ensemble: ArrayLike,
    observations: ArrayLike,
    observation_covariance: ArrayLike,
    *,
    observation_matrix: ArrayLike | None = None,
    inflation: ArrayLike = 1.0,
    localization: ArrayLike = 1.0,
) -> EnsembleResult:
    """The square-root ensemble Kalman filter (Whitaker and Hamill 2002), for y ~ N(H x, R).

    At each time the members advance. With m their mean, A their inflated deviations from it, and
    P their localised covariance, let L L' = H P H' + R. Then

        m <- m + P H' (L L')⁻¹ (y - H m),        A <- A - P H' L'⁻¹ (L + chol R)⁻¹ H A

    Nothing is drawn, so the result is differentiable, and it is exact for linear dynamics.

    Args:
        advance: Moves members of shape (member, n) on to the next observation.
        ensemble: The members, one step before the first observation.
        observations: Of shape (time, m), in which NaN marks a gap.
        observation_covariance: R, which must not be singular.
        observation_matrix: H, of shape (m, n). The default observes every variable.
        inflation: A factor on the deviations, which makes up for a small ensemble's low spread.
        localization: Weights of shape (n, n) on P, which damp spurious distant correlations.
    """
    (ensemble,), (noise,) = as_floats(ensemble), as_floats(observation_covariance)
    series, seen = _fill_gaps(*as_floats(observations))
    if ensemble.ndim != 2 or series.ndim != 2 or noise.ndim != 2:
        raise pg.ShapeError(
            "ensemble, observations and observation_covariance must be matrices, but they are "
            f"{ensemble.type}, {series.type} and {noise.type}."
        )
    members, size = ensemble.shape
    full = pg.eye(size) if observation_matrix is None else as_floats(observation_matrix)[0]
    ensemble = pg.require(ensemble, members > 1, "an ensemble needs at least 2 members")
    for length in (full.shape[0], *noise.shape):
        message = "each observation has {} entries, but its matrix or covariance is for {}"
        series = pg.require(series, series.shape[1] == length, message, series.shape[1], length)
    valid = dist.constraints.nonsingular_positive_definite
    message = f"in the filter, observation_covariance must be {valid}"
    noise = pg.require(noise, valid.contains(noise), message)
    solve = functools.partial(pg.linalg.solve_triangular, lower=True)

    def step(states: Node, row: tuple[Node, Node]) -> tuple[Node, Any]:
        (y, observed), forecast = row, advance(states)
        mean = pg.mean(forecast, 0)
        deviations = inflation * (forecast - mean).T
        # A gap is an observation of nothing, with its own noise of variance 1.
        sensor = pg.where(observed[:, None], full, 0)
        own = pg.where(observed[:, None] & observed, noise, pg.eye(y.shape[0], dtype=noise.dtype))
        cross = (localization * (deviations @ deviations.T) / (members - 1)) @ sensor.T
        factor = pg.linalg.cholesky(sensor @ cross + own)
        half_gain, whitened = solve(factor, cross.T).T, solve(factor, y - sensor @ mean)
        mean += half_gain @ whitened
        deviations -= half_gain @ solve(factor + pg.linalg.cholesky(own), sensor @ deviations)
        log_probs = -(whitened**2 + math.log(2 * math.pi)) / 2 - pg.log(pg.diagonal(factor))
        log_prob = pg.sum(pg.where(observed, log_probs, 0))
        return mean + deviations.T, (mean, pg.std(deviations, 1, ddof=1), log_prob)

    last, (mean, spread, log_probs) = pg.loop(step, ensemble, (series, seen))
    return EnsembleResult(mean, spread, last, pg.sum(log_probs))


def _fill_gaps(series: Node) -> list[Node]:
    """The series with zeros for its NaNs, and which entries were observed."""
    pair = [pg.where(pg.isnan(series), 0, series), ~pg.isnan(series)]
    # A model refuses a constant that holds NaN, so that one must not stay in the graph.
    return [x if (value := pg.known_value(x)) is None else pg.constant(value) for x in pair]
