"""Volumes, weights and evidence, from the order in which points died.

A death among K live points shrinks the prior volume X by a factor t ~ Beta(K, 1), so that log t has
mean -1/K and variance 1/K^2 (Skilling 2006). Point i stands for the volume X[i-1] - X[i], and the
last for all that is left. Tied points share their volume equally.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested.points import Points, live_counts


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
    slope = np.where(points.log_likelihood < points.log_likelihood[-1], later - floor, 0.0)
    return (slope / live_counts(points)) ** 2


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
    height = log_likelihood - top  # or a huge log likelihood would round the widths away
    log_mass = height + log_widths(log_likelihood, log_volume)
    total = log_sum_exp(log_mass)
    weight = np.exp(log_mass - total)
    information = max(float(weight @ np.where(weight > 0, height - total, 0.0)), 0.0)
    ess = float(1 / np.sum(weight**2))
    return Integral(top + total, log_volume, log_mass - total, information, ess)
