"""Nonlinear state-space models: stochastic volatility, and the ensemble Kalman filter."""

from __future__ import annotations
from collections.abc import Callable
from typing import Any
from typing import NamedTuple
import numpy as np
from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import ArrayLike
from probgraph.core.graph.node import Node
from probgraph.core.primitives.identity import require
from probgraph.distributions.base.distribution import as_float
from probgraph.distributions.constraints import nonsingular_positive_definite
from probgraph.distributions.multivariate.normal import seen_part
from probgraph.distributions.timeseries.base import without_gaps
from probgraph.distributions.timeseries.kalman import innovation_log_prob
from probgraph.models.checks import Priors
from probgraph.ppl import Model
from probgraph.models.checks import override_priors

__all__ = ["EnsembleResult", "ensemble_kalman_filter", "stochastic_volatility"]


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
    ensemble, noise = as_float(ensemble), as_float(observation_covariance)
    series, seen = without_gaps(as_float(observations))
    if ensemble.ndim != 2 or series.ndim != 2 or noise.ndim != 2:
        raise pg.ShapeError(
            "ensemble, observations and observation_covariance must be matrices, but they are "
            f"{ensemble.type}, {series.type} and {noise.type}."
        )
    members, size = ensemble.shape
    full = pg.eye(size) if observation_matrix is None else as_float(observation_matrix)
    ensemble = require(ensemble, members > 1, "an ensemble needs at least 2 members")
    for length in (full.shape[0], *noise.shape):
        message = "each observation has {} entries, but its matrix or covariance is for {}"
        series = require(series, series.shape[1] == length, message, series.shape[1], length)
    is_valid = nonsingular_positive_definite.contains(noise)
    noise = require(
        noise,
        is_valid,
        f"in the filter, observation_covariance must be {nonsingular_positive_definite}",
    )

    def step(states: Node, row: tuple[Node, Node]) -> tuple[Node, Any]:
        (y, observed), forecast = row, advance(states)
        mean = pg.mean(forecast, 0)
        deviations = inflation * (forecast - mean).T
        sensor, own = pg.where(observed[:, None], full, 0), seen_part(noise, observed)
        cross = (localization * (deviations @ deviations.T) / (members - 1)) @ sensor.T
        factor = pg.linalg.cholesky(sensor @ cross + own)
        half_gain, whitened = (
            _lower_solve(factor, cross.T).T,
            _lower_solve(factor, y - sensor @ mean),
        )
        mean += half_gain @ whitened
        deviations -= half_gain @ _lower_solve(
            factor + pg.linalg.cholesky(own), sensor @ deviations
        )
        spread = pg.std(deviations, 1, ddof=1)
        return mean + deviations.T, (mean, spread, innovation_log_prob(factor, whitened, observed))

    last, (mean, spread, log_probs) = pg.loop(step, ensemble, (series, seen))
    return EnsembleResult(mean, spread, last, pg.sum(log_probs))


def _lower_solve(factor: Node, b: Node) -> Node:
    return pg.linalg.solve_triangular(factor, b, lower=True)


# MERGED """Stochastic volatility."""


def stochastic_volatility(returns: ArrayLike, *, priors: Priors | None = None) -> Model:
    """Returns whose log variance h is a stationary autoregression (Kim, Shephard and Chib 1998).

        h[0] = mu + sigma shocks[0] / sqrt(1 - phi²)
        h[t] = mu + phi (h[t - 1] - mu) + sigma shocks[t],     shocks[t] ~ N(0, 1)
        returns[t] ~ N(0, volatility[t]²),                     volatility = exp(h / 2)

    To forecast, give `sample_predictive` more labels along `time`.

    Args:
        returns: A series with its mean taken off, in which NaN marks a gap. A pandas index
            becomes the labels along `time`.
        priors: Replacements, by name, for `mu` ~ N(0, 10), `phi` ~ 2 Beta(20, 1.5) - 1 and
            `sigma` ~ HalfNormal(1).
    """
    if np.ndim(returns) != 1 or not len(returns):
        raise ValueError(f"returns must be one series, not of shape {np.shape(returns)}.")
    m = Model(coords={"time": returns.index if hasattr(returns, "iloc") else range(len(returns))})
    defaults = {
        "mu": dist.Normal(0.0, 10.0),
        "phi": dist.TransformedDistribution(dist.Beta(20.0, 1.5), dist.bijectors.Affine(-1.0, 2.0)),
        "sigma": dist.HalfNormal(1.0),
    }
    mu, phi, sigma = (m.latent(*x, shape=()) for x in override_priors(defaults, priors).items())
    # The shocks are the unknowns, since one return says too little of h to centre on it.
    shocks = m.latent("shocks", dist.Normal(0.0, 1.0), dims="time")
    shocks = shocks.at[0].set(shocks[0] / pg.sqrt(1 - phi**2))
    _, deviation = pg.loop(lambda x, shock: (phi * x + shock,) * 2, 0.0, shocks)
    volatility = m.deterministic("volatility", pg.exp((mu + sigma * deviation) / 2), dims="time")
    m.observe("returns", dist.Normal(0.0, volatility), returns, dims="time")
    return m
