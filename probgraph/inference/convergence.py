"""R-hat and effective sample size, for the checks that every fit makes.

They are those of Vehtari et al. (2021), and are tested to equal ArviZ's, whose import alone takes
longer than a small fit. Arrays have shape (scalar, chain, draw), with at least 4 draws. This file
needs nothing but NumPy, so that the benchmark can give it to other samplers too.
"""

from __future__ import annotations

import functools
from statistics import NormalDist

import numpy as np

TAILS = (0.05, 0.95)


def diagnose(draws: np.ndarray) -> dict[str, np.ndarray]:
    """The bulk ESS, tail ESS and rank-normalised split R-hat of each scalar."""
    halves = _halves(draws)
    low, high = np.quantile(draws, TAILS, (1, 2), keepdims=True)
    scores = _normal_scores(halves)
    folded = _normal_scores(np.abs(halves - np.median(halves, (1, 2), keepdims=True)))
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "ess_bulk": _ess(scores),
            "ess_tail": np.minimum(_ess(halves <= low), _ess(halves <= high)),
            "r_hat": np.fmax(_r_hat(scores), _r_hat(folded)),
        }


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """That part of `diagnose` alone."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return _ess(_normal_scores(_halves(draws)))


def lesser_ess(draws: np.ndarray) -> np.ndarray:
    """The smaller of the bulk and the tail ESS."""
    found = diagnose(draws)
    return np.fmin(found["ess_bulk"], found["ess_tail"])


def nested_r_hat(draws: np.ndarray, superchains: int) -> np.ndarray:
    """The rank-normalised nested R-hat of Margossian et al. (2024), for chains of any length.

    Consecutive chains form superchains. Its square is 1 + B / W, where B is the variance of their
    means, and W the variance within them: between their chains, and along those.
    """
    count, chains, length = draws.shape
    parts = 2 if length >= 4 else 1
    kept = _halves(draws) if parts == 2 else draws

    def ratio(x: np.ndarray) -> np.ndarray:
        x = _normal_scores(x).reshape(count, parts, superchains, chains // superchains, -1)
        x = x.swapaxes(1, 2).reshape(count, superchains, -1, x.shape[-1])
        means = x.mean(axis=3)
        within = _variance(means) + _variance(x).mean(axis=2)
        return _variance(means.mean(axis=2)) / within.mean(axis=1)

    folded = np.abs(kept - np.median(kept, (1, 2), keepdims=True))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(1 + np.fmax(ratio(kept), ratio(folded)))


def _variance(x: np.ndarray) -> np.ndarray:
    """Along the last axis, and 0 for a single value."""
    return x.var(axis=-1, ddof=min(x.shape[-1] - 1, 1))


def _halves(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(x: np.ndarray) -> np.ndarray:
    """Blom's normal quantile of each draw's rank, with ties given their mean rank."""
    rows = x.reshape(len(x), -1)
    size = rows.shape[1]
    order = rows.argsort(axis=1)
    tied = np.diff(np.take_along_axis(rows, order, 1), axis=1) == 0
    edge, places = np.zeros((len(x), 1), bool), np.arange(size)
    first = np.maximum.accumulate(np.where(np.hstack([edge, tied]), 0, places), axis=1)
    last = np.minimum.accumulate(np.where(np.hstack([tied, edge]), size, places)[:, ::-1], axis=1)
    scores = np.empty(rows.shape)
    np.put_along_axis(scores, order, _score_table(size)[first + last[:, ::-1]], 1)
    return scores.reshape(x.shape)


@functools.lru_cache(1)
def _score_table(size: int) -> np.ndarray:
    """The score of each rank from 1 to `size`, in steps of a half."""
    ranks = 1 + np.arange(2 * size - 1) / 2
    return np.array([*map(NormalDist().inv_cdf, ((ranks - 3 / 8) / (size + 1 / 4)).tolist())])


def _variances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance within chains, and that of the posterior as all the chains estimate it."""
    within = x.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (1 - 1 / x.shape[2]) + x.mean(axis=2).var(axis=1, ddof=1)


def _r_hat(x: np.ndarray) -> np.ndarray:
    within, pooled = _variances(x)
    return np.sqrt(pooled / within)


def _ess(x: np.ndarray) -> np.ndarray:
    """Draws over the autocorrelation time, summed by Geyer's initial monotone sequence."""
    count, chains, length = x.shape
    spectrum = np.fft.rfft(x - x.mean(axis=2, keepdims=True), 2 * length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = np.fft.irfft(power)[:, : 2 * max((length - 1) // 2, 1)] / length
    within, pooled = _variances(x)
    correlation = 1 - (within[:, None] - covariance) / pooled[:, None]
    correlation[:, 0] = 1
    pairs = correlation[:, ::2] + correlation[:, 1::2]
    kept = np.logical_and.accumulate(pairs[:, :-1] > 0, axis=1)
    total = (np.minimum.accumulate(pairs[:, :-1], axis=1) * kept).sum(axis=1)
    next_even = correlation[np.arange(count), 2 * kept.sum(axis=1)]
    time = 2 * total - 1 + np.maximum(next_even, 0)
    time = np.where(pooled > 0, np.maximum(time, 1 / np.log10(chains * length)), 1)
    return chains * length / time
