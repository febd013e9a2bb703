"""An exact test that ranks are uniform on 0, ..., L (Säilynoja, Bürkner and Vehtari 2022).

The number of ranks up to k is binomial. The statistic is the smallest tail probability of those
counts over all k, and the p-value is the chance that uniform ranks would give one as small. The
same is done for each rank's distance from the nearer end, which shows a wrong width sooner.
"""

from __future__ import annotations

import numpy as np

from probgraph.imports import importing

TESTS = 2  # for each quantity: of the ranks, and of the folded ranks


class CountingTest:
    """The test that `count` values fell in ordered cells with these `chances`."""

    def __init__(self, chances: np.ndarray, count: int) -> None:
        with importing:
            from scipy import stats
        self._count, totals = count, np.arange(count + 1)
        below = np.cumsum(chances)[:-1, None]
        null = stats.binom(count, below)
        self._tails = np.minimum(null.cdf(totals), null.sf(totals - 1))  # (threshold, total)
        # Independent Poisson counts, given their sum, are multinomial.
        self._arrivals = stats.poisson.pmf(totals, count * chances[:, None])
        self._remainders = stats.poisson.pmf(count - totals, count * (1 - below))
        self._chance_of_sum = stats.poisson.pmf(count, count)

    def p_value(self, cells: np.ndarray) -> float:
        totals = np.cumsum(np.bincount(cells, minlength=len(self._arrivals)))[:-1]
        return self._chance_of_tail(self._tails[np.arange(len(totals)), totals].min(initial=1))

    def band(self, level: float) -> np.ndarray:
        """The least and the most values up to each threshold that give a p-value above `level`."""
        candidates = np.unique(self._tails[self._tails <= level])
        low, high = 0, len(candidates)
        while low < high:
            middle = (low + high) // 2
            is_rejected = self._chance_of_tail(candidates[middle]) <= level
            low, high = (middle + 1, high) if is_rejected else (low, middle)
        allowed = self._tails > (candidates[low - 1] if low else 0)
        return np.array([allowed.argmax(1), self._count - allowed[:, ::-1].argmax(1)])

    def _chance_of_tail(self, tail: float) -> float:
        """The chance that the count at some threshold has a tail probability this small."""
        extreme = self._tails <= tail * (1 + 1e-9)  # mirrored counts differ by rounding
        # Each path is counted where it first leaves the band, so a tiny chance keeps its digits.
        paths, chance = np.ones(1), 0.0
        for arrivals, leaves, rest in zip(self._arrivals, extreme, self._remainders):
            paths = np.convolve(paths, np.trim_zeros(arrivals, "b"))[: self._count + 1]
            chance += (paths * leaves[: len(paths)]) @ rest[: len(paths)]
            paths = paths * ~leaves[: len(paths)]
        return min(float(chance / self._chance_of_sum), 1.0)


class Uniformity:
    """The tests of `count` ranks, each among `draws` draws."""

    def __init__(self, draws: int, count: int) -> None:
        self._draws, ranks = draws, np.arange(draws + 1)
        self.plain = CountingTest(np.full(draws + 1, 1 / (draws + 1)), count)
        self._folded = CountingTest(np.bincount(self._fold(ranks)) / (draws + 1), count)

    def p_value(self, ranks: np.ndarray) -> float:
        """Both tests, joined by Bonferroni's bound."""
        least = min(self.plain.p_value(ranks), self._folded.p_value(self._fold(ranks)))
        return min(TESTS * least, 1.0)

    def _fold(self, ranks: np.ndarray) -> np.ndarray:
        return np.minimum(ranks, self._draws - ranks)
