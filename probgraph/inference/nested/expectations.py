"""Posterior averages over weighted points, and how far they may be off."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.inference.nested import shrinkage
from probgraph.inference.nested.points import Points

SIMULATIONS = 200
_WIDER = 2.0  # runs that scatter this much more than the simulated error says set the error


class Estimate(NamedTuple):
    """A quantity that is known up to Monte Carlo error.

    Attributes:
        value: A number or an array.
        error: The standard error of each entry.
    """

    value: Any
    error: Any


def expectation(points: Points, values: np.ndarray) -> Estimate:
    """The posterior mean of `values`, which has a row for each point.

    The error is the scatter over simulated shrinkages. That cannot see a sampler's own faults, such
    as mass that drifts between modes, so it gives way to a clearly larger scatter of the runs.
    """
    weights = np.exp(shrinkage.integrate(points).log_weight)
    # A value may be undefined where the likelihood is zero.
    rows = np.where(weights[:, None] > 0, values.reshape(len(values), -1), 0.0)
    mean = weights @ rows
    error = np.std([each @ (rows - mean) for each in _simulated_weights(points)], axis=0, ddof=1)
    by_run = [
        np.exp(shrinkage.integrate(points.take(own)).log_weight) @ rows[own]
        for own in (points.run == run for run in range(points.runs))
        if (points.log_likelihood[own] > -np.inf).any()
    ]
    if len(by_run) > 1:
        scatter = np.std(by_run, axis=0, ddof=1) / np.sqrt(len(by_run))
        error = np.where(scatter > _WIDER * error, scatter, error)
    shape = values.shape[1:]
    return Estimate(*(x.reshape(shape) if shape else float(x[0]) for x in (mean, error)))


def quantiles(values: np.ndarray, weights: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """The least values with these shares of the weight at or below them."""
    kept = weights > 0
    return np.quantile(values[kept], levels, weights=weights[kept], method="inverted_cdf")


def resampled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The indices of equally weighted draws, by systematic resampling, in rising order."""
    ends = np.cumsum(weights)
    marks = (rng.random() + np.arange(count)) / count * ends[-1]
    return np.searchsorted(ends[:-1], marks, side="right")


def _simulated_weights(points: Points) -> Iterator[np.ndarray]:
    """The points of a plateau share its weight at random: a Bayesian bootstrap within it."""
    rng = np.random.default_rng(0)
    _, level, tied = np.unique(points.log_likelihood, return_inverse=True, return_counts=True)
    for integral in shrinkage.simulate(points, SIMULATIONS, rng):
        weights = np.exp(integral.log_weight)
        if len(tied) < len(level):
            shares = rng.standard_exponential(len(level))
            weights *= shares * (tied / np.bincount(level, shares))[level]
        yield weights
