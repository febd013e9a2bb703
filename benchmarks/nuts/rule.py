"""The rule for a right fit."""

from __future__ import annotations

import runpy
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.processes import ROOT

Draws = Mapping[str, np.ndarray]  # each of shape (chain, draw, ...)

MAX_R_HAT = 1.02
BLOCK = 32  # scalars at a time, which bounds the working memory

# Every sampler gets the same quick diagnostics. Importing the package would charge JAX to nutpie.
_diagnose = runpy.run_path(str(ROOT / "probgraph/inference/results/convergence.py"))["diagnose"]


class Moments(NamedTuple):
    """A scalar's posterior mean and standard deviation, with their Monte Carlo errors."""

    mean: float
    sd: float
    mcse_mean: float = 0.0
    mcse_sd: float = 0.0


def faults(draws: Draws, expected: Mapping[str, Moments]) -> list[str]:
    """Why a fit is wrong, or nothing if it is right.

    Every scalar needs an R-hat below 1.02, and a mean and standard deviation within 4 combined
    Monte Carlo errors of the reference: 5 above 50 scalars, and 6 above 1,000, so that a right
    sampler seldom fails however many there are. NaN fails each of these.
    """
    found = []
    limit = 4 + (len(expected) > 50) + (len(expected) > 1000)
    columns = scalars(draws)
    columns = {name: columns[name] for name in expected}
    r_hats, estimates = diagnose(columns)["r_hat"], all_moments(columns)
    for (name, right), r_hat in zip(expected.items(), r_hats):
        if not r_hat < MAX_R_HAT:
            found.append(f"{name} has R-hat {r_hat:.3f}")
        ours = estimates[name]
        for statistic in "mean", "sd":
            value, target = getattr(ours, statistic), getattr(right, statistic)
            error = np.hypot(*(getattr(each, f"mcse_{statistic}") for each in (ours, right)))
            if not abs(value - target) <= limit * error:
                found.append(f"{name} has {statistic} {value:.4g}, not {target:.4g} ± {error:.2g}")
    return found


def scalars(draws: Draws) -> dict[str, np.ndarray]:
    """Each scalar's draws, under 1-based names such as `theta[1]`, as in posteriordb."""
    columns = {}
    for name, values in draws.items():
        for index in np.ndindex(values.shape[2:]):
            suffix = f"[{','.join(str(i + 1) for i in index)}]" if index else ""
            columns[name + suffix] = values[(..., *index)]
    return columns


def diagnose(columns: Draws) -> dict[str, np.ndarray]:
    """The `ess_bulk`, `ess_tail` and `r_hat` of each scalar. One with a NaN gets NaN."""
    parts = []
    for x in _blocks(columns):
        has_nan = np.isnan(x).any(axis=(1, 2))
        parts.append({key: np.where(has_nan, np.nan, each) for key, each in _diagnose(x).items()})
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def moments(draws: np.ndarray) -> Moments:
    """The moments of draws of shape (chain, draw)."""
    return all_moments({"x": draws})["x"]


def all_moments(columns: Draws) -> dict[str, Moments]:
    """The moments of each scalar. The errors are ArviZ's, which is too slow for thousands."""
    rows = []
    for x in _blocks(columns):
        mean, sd = x.mean(axis=(1, 2)), x.std(axis=(1, 2), ddof=1)
        squares = (x - mean[:, None, None]) ** 2
        mcse_variance = squares.std(axis=(1, 2)) / np.sqrt(_ess_of_mean(squares))
        rows += zip(mean, sd, sd / np.sqrt(_ess_of_mean(x)), mcse_variance / (2 * sd))
    return {name: Moments(*row) for name, row in zip(columns, rows)}


def _blocks(columns: Draws) -> Iterator[np.ndarray]:
    values = list(columns.values())
    for start in range(0, len(values), BLOCK):
        yield np.array(values[start : start + BLOCK], dtype=float)


def _ess_of_mean(x: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence over the half-chains of (scalar, chain, draw)."""
    n = x.shape[2] // 2
    x = np.concatenate([x[..., :n], x[..., -n:]], axis=1)
    means, size = x.mean(axis=2), x[0].size
    spectrum = np.fft.rfft(x - means[..., None], 2 * n)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = np.fft.irfft(power)[:, : 2 * ((n - 1) // 2)] / n
    within = covariance[:, :1]
    pooled = within + means.var(axis=1, ddof=1, keepdims=True)
    correlation = 1 - (within * n / (n - 1) - covariance) / pooled
    correlation[:, 0] = 1
    pairs = (correlation[:, ::2] + correlation[:, 1::2])[:, :-1]
    kept = np.logical_and.accumulate(pairs > 0, axis=1)
    last = correlation[np.arange(len(x)), 2 * kept.sum(axis=1)].clip(0)
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * kept).sum(axis=1) - 1 + last
    return size / np.maximum(time, 1 / np.log10(size))
