"""The points of nested sampling, and the evidence and the expectations that follow from them.

Each point has the contours (likelihood thresholds) of its birth and its death. Live counts follow
from those alone (Higson et al. 2019), so deletion in batches, merged runs, added live points and
the last live points are all one calculation.

A death among K live points shrinks the prior volume X by a factor t ~ Beta(K, 1), so that log t has
mean -1/K and variance 1/K^2 (Skilling 2006). Point i stands for the volume X[i-1] - X[i], and the
last for all that is left. Tied points share their volume equally.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# The birth contour of a point drawn from where L > 0. Minus infinity means from the whole prior.
ABOVE_ZERO = float(np.finfo(float).min)
SIMULATIONS = 200
_MAX_SCATTER_RATIO = (
    2.0  # runs that scatter this much more than the simulated error says set the error
)


class Points(NamedTuple):
    """Points in order of rising likelihood.

    Attributes:
        position: (n, size), in the unit cube.
        log_likelihood: (n,). Minus infinity where a draw of the prior had L = 0 or NaN.
        birth: (n,). The point was drawn from the prior strictly above this log likelihood, or, if
            it is minus infinity, from the whole prior.
        run: (n,). Which independent run it belongs to, from 0.
    """

    position: np.ndarray
    log_likelihood: np.ndarray
    birth: np.ndarray
    run: np.ndarray

    def take(self, which: np.ndarray | slice) -> Points:
        return Points(*(column[which] for column in self))

    @property
    def runs(self) -> int:
        return int(self.run.max(initial=-1)) + 1


def join(parts: Sequence[Points]) -> Points:
    """All the points in order, each keeping the number of its run."""
    together = Points(*map(np.concatenate, zip(*parts)))
    return together.take(np.argsort(together.log_likelihood, kind="stable"))


def merge(records: Sequence[Points]) -> Points:
    """The points of independent results for one problem, with their runs numbered in turn."""
    firsts = np.cumsum([0, *(points.runs for points in records)])
    return join([points._replace(run=points.run + n) for points, n in zip(records, firsts)])


def split(points: Points) -> list[Points]:
    """The points of each run."""
    return [points.take(points.run == run) for run in np.unique(points.run)]


def live_counts(points: Points) -> np.ndarray:
    """How many points were alive as each died, itself included.

    Tied points die one by one with no births between them (Fowlie et al., arXiv 2010.13884).
    """
    births = np.sort(points.birth)
    born = np.searchsorted(births, np.maximum(points.log_likelihood, ABOVE_ZERO))
    return born - np.arange(len(births))


class Integral(NamedTuple):
    """The evidence under one sequence of shrinkages.

    Attributes:
        log_evidence: log Z.
        log_volume: (n,). log X, the prior mass above each point.
        log_weight: (n,). The log of each point's share of the posterior.
        information: H, the divergence of the posterior from the prior, in nats.
        ess: Kish's effective sample size, 1 / sum(weight^2).
    """

    log_evidence: float
    log_volume: np.ndarray
    log_weight: np.ndarray
    information: float
    ess: float


def integrate(points: Points) -> Integral:
    """The integral with each log t at its mean."""
    return _integral(points.log_likelihood, -1 / live_counts(points))


def simulate(points: Points, count: int, rng: np.random.Generator) -> Iterator[Integral]:
    """Integrals under `count` random sequences of shrinkages. Their scatter is the error."""
    live = live_counts(points)
    for _ in range(count):
        yield _integral(points.log_likelihood, -rng.standard_exponential(len(live)) / live)


def evidence_error(points: Points) -> float:
    """The standard deviation of log Z over shrinkages, to first order and with no simulation."""
    return float(np.sqrt(np.sum(variance_shares(points))))


def variance_shares(points: Points) -> np.ndarray:
    """What each death adds to Var log Z: (d log Z / d log t[i])^2 / K[i]^2.

    The derivative is (the evidence of the points after i, less L[i] X[i]) / Z.
    """
    found = integrate(points)
    later = 1 - np.cumsum(np.exp(found.log_weight))
    floor = np.exp(points.log_likelihood - found.log_evidence + found.log_volume)
    derivative = np.where(points.log_likelihood < points.log_likelihood[-1], later - floor, 0.0)
    return (derivative / live_counts(points)) ** 2


def log_sum_exp(values: np.ndarray) -> float:
    top = np.max(values, initial=-np.inf)
    return float(top + np.log(np.sum(np.exp(values - top)))) if np.isfinite(top) else float(top)


def log_widths(log_likelihood: np.ndarray, log_volume: np.ndarray) -> np.ndarray:
    """The log of the prior mass that each point stands for. The masses add up to one."""
    firsts = np.flatnonzero(np.r_[True, log_likelihood[1:] != log_likelihood[:-1]])
    tied = np.diff(firsts, append=len(log_likelihood))
    outer = np.r_[0.0, log_volume][firsts]
    shells = outer + np.log(-np.expm1(np.diff(outer, append=-np.inf)))
    return np.repeat(shells - np.log(tied), tied)


def _integral(log_likelihood: np.ndarray, log_shrinkage: np.ndarray) -> Integral:
    if not len(log_likelihood) or log_likelihood[-1] == -np.inf:
        raise ValueError("no point has a likelihood above zero, so there is no posterior")
    log_volume = np.cumsum(log_shrinkage)
    top = float(log_likelihood[-1])
    relative = log_likelihood - top  # or a huge log likelihood would round the widths away
    log_mass = relative + log_widths(log_likelihood, log_volume)
    total = log_sum_exp(log_mass)
    weight = np.exp(log_mass - total)
    information = max(float(weight @ np.where(weight > 0, relative - total, 0.0)), 0.0)
    ess = float(1 / np.sum(weight**2))
    return Integral(top + total, log_volume, log_mass - total, information, ess)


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
    weights = np.exp(integrate(points).log_weight)
    # A value may be undefined where the likelihood is zero.
    rows = np.where(weights[:, None] > 0, values.reshape(len(values), -1), 0.0)
    mean = weights @ rows
    error = np.std([each @ (rows - mean) for each in _simulated_weights(points)], axis=0, ddof=1)
    by_run = [
        np.exp(integrate(points.take(own)).log_weight) @ rows[own]
        for own in (points.run == run for run in range(points.runs))
        if (points.log_likelihood[own] > -np.inf).any()
    ]
    if len(by_run) > 1:
        scatter = np.std(by_run, axis=0, ddof=1) / np.sqrt(len(by_run))
        error = np.where(scatter > _MAX_SCATTER_RATIO * error, scatter, error)
    shape = values.shape[1:]
    return Estimate(*(x.reshape(shape) if shape else float(x[0]) for x in (mean, error)))


def quantiles(values: np.ndarray, weights: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """The least values with these shares of the weight at or below them."""
    kept = weights > 0
    return np.quantile(values[kept], levels, weights=weights[kept], method="inverted_cdf")


def systematic_resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The indices of equally weighted draws, by systematic resampling, in rising order."""
    ends = np.cumsum(weights)
    marks = (rng.random() + np.arange(count)) / count * ends[-1]
    return np.searchsorted(ends[:-1], marks, side="right")


def _simulated_weights(points: Points) -> Iterator[np.ndarray]:
    """Weights under random shrinkages, with a Bayesian bootstrap among tied points."""
    rng = np.random.default_rng(0)
    _, level, tied = np.unique(points.log_likelihood, return_inverse=True, return_counts=True)
    for integral in simulate(points, SIMULATIONS, rng):
        weights = np.exp(integral.log_weight)
        if len(tied) < len(level):
            shares = rng.standard_exponential(len(level))
            weights *= shares * (tied / np.bincount(level, shares))[level]
        yield weights
