"""R-hat and effective sample size, for the checks that every fit makes.

They are those of Vehtari et al. (2021), and are tested to equal ArviZ's, whose import alone takes
longer than a small fit. Arrays have shape (scalar, chain, draw), with at least 4 draws. This file
needs nothing but NumPy, so that the benchmark can give it to other samplers too.
"""

from __future__ import annotations

import functools
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

TAILS = (0.05, 0.95)
LAGS = (6, 12, 24)  # even numbers of lags to try before a Fourier transform, which costs more


def diagnose(draws: np.ndarray) -> dict[str, np.ndarray]:
    """The bulk ESS, tail ESS and rank-normalised split R-hat of each scalar."""
    halves = _halves(draws)
    ranking = _Ranking.of(halves)
    # The halves of an odd number of draws lack the middle one.
    ordered = np.sort(draws.reshape(len(draws), -1)) if draws.shape[2] % 2 else ranking.values
    low, high = (ordered[:, int(tail * (ordered.shape[1] - 1)), None, None] for tail in TAILS)
    scores, folded = _normal_scores(ranking), _normal_scores(ranking.folded(halves))
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "ess_bulk": _ess(scores),
            "ess_tail": np.minimum(_ess(halves <= low), _ess(halves <= high)),
            "r_hat": np.fmax(_r_hat(scores), _r_hat(folded)),
        }


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """The bulk ESS of each scalar."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return _ess(_normal_scores(_Ranking.of(_halves(draws))))


def folded_ess(draws: np.ndarray) -> np.ndarray:
    """The ESS of the distances from the median, whose R-hat `diagnose` also reads."""
    halves = _halves(draws)
    with np.errstate(divide="ignore", invalid="ignore"):
        return _ess(_normal_scores(_Ranking.of(halves).folded(halves)))


def min_bulk_tail_ess(draws: np.ndarray) -> np.ndarray:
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
    ranking = _Ranking.of(kept)

    def ratio(ranking: _Ranking) -> np.ndarray:
        x = _normal_scores(ranking).reshape(count, parts, superchains, chains // superchains, -1)
        x = x.swapaxes(1, 2).reshape(count, superchains, -1, x.shape[-1])
        means = x.mean(axis=3)
        within = _variance(means) + _variance(x).mean(axis=2)
        return _variance(means.mean(axis=2)) / within.mean(axis=1)

    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(1 + np.fmax(ratio(ranking), ratio(ranking.folded(kept))))


def _variance(x: np.ndarray) -> np.ndarray:
    """Along the last axis, and 0 for a single value."""
    return x.var(axis=-1, ddof=min(x.shape[-1] - 1, 1))


def _halves(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


class _Ranking(NamedTuple):
    """Each scalar's draws in ascending order, and their flat indices in an array of `shape`."""

    values: np.ndarray
    indices: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, x: np.ndarray) -> _Ranking:
        """Rank by `sort`, which is twice as quick as `argsort`, with indices in the last bits.

        Floats that are not negative have the order of their bits.
        """
        rows = x.reshape(len(x), -1).astype(float, copy=False)
        count, size = rows.shape
        mask = 2 ** (size - 1).bit_length() - 1
        order = (rows - rows.min(axis=1, keepdims=True)).view(np.int64)
        order &= ~mask
        order |= np.arange(size)
        order.sort()
        order &= mask
        order += size * np.arange(count)[:, None]
        values = rows.take(order)
        for i in np.flatnonzero((values[:, 1:] < values[:, :-1]).any(axis=1)):  # near ties
            resorted = values[i].argsort(kind="stable")
            values[i], order[i] = values[i, resorted], order[i, resorted]
        return cls(values, order, x.shape)

    def folded(self, x: np.ndarray) -> _Ranking:
        """The ranking of the distances from the median, for the `x` that this ranks."""
        size = self.values.shape[1]
        median = (self.values[:, (size - 1) // 2] + self.values[:, size // 2]) / 2
        return self.of(np.abs(x - median[:, None, None]))


def _normal_scores(ranking: _Ranking) -> np.ndarray:
    """Blom's normal quantile of each draw's rank, with ties given their mean rank."""
    ordered = ranking.values
    count, size = ordered.shape
    table = _score_table(size)
    by_rank = np.tile(table[::2], count)

    is_tied = np.zeros(ordered.shape, bool)  # with the next in order
    np.equal(ordered[:, :-1], ordered[:, 1:], out=is_tied[:, :-1])
    if len(tied := np.flatnonzero(is_tied)):
        starts = np.flatnonzero(np.diff(tied, prepend=-2) > 1)
        first, lengths = tied[starts], np.diff(starts, append=len(tied))
        shared = table[2 * (first % size) + lengths]
        by_rank[tied], by_rank[first + lengths] = np.repeat(shared, lengths), shared
    scores = np.empty(ordered.size)
    scores[ranking.indices.ravel()] = by_rank
    return scores.reshape(ranking.shape)


@functools.lru_cache(1)
def _score_table(size: int) -> np.ndarray:
    """The score of each rank from 1 to `size`, in steps of a half."""
    ranks = 1 + np.arange(2 * size - 1) / 2
    return np.array([*map(NormalDist().inv_cdf, ((ranks - 3 / 8) / (size + 1 / 4)).tolist())])


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centred chains, the variance within them, and the posterior's as they all estimate it."""
    _, chains, length = x.shape
    means = x.mean(axis=2, keepdims=True)
    centred = x - means
    within = _lag_product(centred, 0) / (chains * (length - 1))
    return centred, within, within * (1 - 1 / length) + means.var(axis=(1, 2), ddof=1)


def _lag_product(x: np.ndarray, lag: int) -> np.ndarray:
    """The sum of x[t] x[t + lag] over all chains."""
    return np.vecdot(x[..., lag:], x[..., : x.shape[2] - lag]).sum(axis=1)


def _r_hat(x: np.ndarray) -> np.ndarray:
    _, within, pooled = _moments(x)
    return np.sqrt(pooled / within)


def _ess(x: np.ndarray) -> np.ndarray:
    """Draws over the autocorrelation time.

    Most sums end within a few lags, so all the lags are computed only for the scalars that need
    them.
    """
    _, chains, length = x.shape
    centred, within, pooled = _moments(x)
    lags = 2 * max((length - 1) // 2, 1)

    time, rows = np.empty(len(x)), np.arange(len(x))  # the rows are those whose sums go on
    products = np.empty((len(x), 0))
    for count in *(n for n in LAGS if n < lags), lags:
        if count > LAGS[-1]:
            spectrum = np.fft.rfft(centred, 2 * length)
            products = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(axis=1))[:, :lags]
        else:
            more = [_lag_product(centred, lag) for lag in range(products.shape[1], count)]
            products = np.column_stack([products, *more])
        shortfall = within[rows, None] - products / (chains * length)
        time[rows], has_ended = _geyer_sum(1 - shortfall / pooled[rows, None])
        if has_ended.all():
            break
        rows, centred, products = rows[~has_ended], centred[~has_ended], products[~has_ended]
    time = np.where(pooled > 0, np.maximum(time, 1 / np.log10(chains * length)), 1)
    return chains * length / time


def _geyer_sum(correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The autocorrelation time by the initial monotone sequence, and whether that has ended."""
    correlation[:, 0] = 1
    pairs = correlation[:, ::2] + correlation[:, 1::2]
    kept = np.logical_and.accumulate(pairs[:, :-1] > 0, axis=1)
    total = (np.minimum.accumulate(pairs[:, :-1], axis=1) * kept).sum(axis=1)
    next_even = correlation[np.arange(len(pairs)), 2 * kept.sum(axis=1)]
    return 2 * total - 1 + np.maximum(next_even, 0), ~(pairs > 0).all(axis=1)
