"""What a calibration found: ranks, a verdict and a plot."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from probgraph.imports import importing
from probgraph.inference.options import Names
from probgraph.inference.results import display
from probgraph.inference.results.display import make_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS, MAX_LINES = 12, 5
TESTS = 2  # for each quantity: of the ranks, and of the folded ranks


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `calibrate`. Printing it gives the verdict and its reasons.

    Attributes:
        ranks: For each scalar quantity, the rank of its true value in each fit that worked.
        draws: How many draws each true value was ranked among.
        simulations: How many simulations were run, the failed ones included.
        failures: Why a simulation has no ranks, by its number.
        doubts: Why a fit that has ranks may be poor, by the simulation's number.
        level: The greatest probability that exact inference fails the test.
        seed: The seed that repeats the run.
    """

    ranks: dict[str, np.ndarray]
    draws: int
    simulations: int
    failures: dict[int, str]
    doubts: dict[int, str]
    level: float
    seed: int

    @functools.cached_property
    def p_values(self) -> dict[str, float]:
        """For each quantity by itself, the probability of ranks as far from uniform as these."""
        return {name: self._uniformity.p_value(ranks) for name, ranks in self.ranks.items()}

    @property
    def p_value(self) -> float:
        """The same for all the quantities together, by Bonferroni's bound."""
        return min(len(self.ranks) * min(self.p_values.values()), 1.0)

    @property
    def verdict(self) -> str:
        """Either "failed", or "inconclusive" if some simulations have no ranks, or "passed"."""
        if self.p_value <= self.level:
            return "failed"
        return "inconclusive" if self.failures else "passed"

    @property
    def passed(self) -> bool:
        """Whether the verdict is "passed"."""
        return self.verdict == "passed"

    def __repr__(self) -> str:
        lines = [
            f"Calibration {self.verdict}: p = {self.p_value:.2g} at level {self.level:g}, for "
            f"{len(self.ranks)} quantities in {self._count} fits of {self.draws} draws."
        ]
        for name in self._worst_first()[:MAX_LINES]:
            if (p := len(self.ranks) * self.p_values[name]) <= self.level:
                lines.append(
                    f"  {name}: {_describe_bias(self.ranks[name], self.draws)} (p = {p:.2g})"
                )
        lines += self._count_reasons(self.failures, "failed, and have no ranks")
        lines += self._count_reasons(self.doubts, "are in doubt")
        return "\n".join(lines)

    def plot(self, var_names: Names | None = None, *, figure: Figure | None = None) -> Figure:
        """The ranks' distribution function less the uniform one, with the band that it may be in.

        Args:
            var_names: Some variables, or keys of `ranks`. The default is the twelve least uniform.
            figure: A matplotlib figure to draw on. The default is a new one.
        """
        names = self._worst_first()[:MAX_PANELS] if var_names is None else self._keys(var_names)
        columns = min(len(names), 3)
        rows = math.ceil(len(names) / columns)
        figure = make_figure(figure, 3.2 * columns + 0.5, 2.3 * rows + 0.6)
        uniform = np.arange(1, self.draws + 1) / (self.draws + 1)
        band = self._uniformity.plain.band(self.level / (TESTS * len(self.ranks)))
        for i, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, i)
            totals = np.cumsum(np.bincount(self.ranks[name], minlength=self.draws + 1))[:-1]
            p = min(len(self.ranks) * self.p_values[name], 1.0)
            axes.fill_between(uniform, *(band / self._count - uniform), color="0.88")
            axes.plot(uniform, totals / self._count - uniform, "C3" if p <= self.level else "C0")
            axes.set_title(f"{name}   p = {p:.2g}", fontsize="medium", parse_math=False)
            axes.set_xlim(0, 1)
        figure.supxlabel("Rank of the true value, as a fraction")
        figure.supylabel("ECDF less uniform")
        return figure

    @property
    def _count(self) -> int:
        return self.simulations - len(self.failures)

    @functools.cached_property
    def _uniformity(self) -> Uniformity:
        return Uniformity(self.draws, self._count)

    def _keys(self, var_names: Names) -> list[str]:
        """The keys of `ranks` that are named, or are entries of a variable that is."""
        variables: dict[str, list[str]] = {}
        for key in self.ranks:
            variables.setdefault(key.partition("[")[0], []).append(key)
        return [variables[name][i] for name, i in display.select_entries(var_names, variables)]

    def _worst_first(self) -> list[str]:
        return sorted(self.ranks, key=self.p_values.__getitem__)

    def _count_reasons(self, reasons: dict[int, str], what: str) -> Iterator[str]:
        if reasons:
            yield f"{len(reasons)} of {self.simulations} simulations {what}:"
        for reason, count in Counter(reasons.values()).most_common(MAX_LINES):
            yield f"  {count} times: {reason.splitlines()[0]}"


def _describe_bias(ranks: np.ndarray, draws: int) -> str:
    """Say how the posterior errs, by whichever of the ranks' location and spread is worse."""
    offsets, uniform = ranks - draws / 2, np.arange(draws + 1) - draws / 2
    shift = offsets.mean() / uniform.std()
    spread = (np.abs(offsets).mean() - np.abs(uniform).mean()) / (np.abs(uniform).std() or 1)
    # Ranks that crowd at one end are spread widely too, by up to the square of their shift.
    if abs(shift) + shift**2 > abs(spread):
        return f"the posterior is too {'low' if shift > 0 else 'high'}"
    return f"the posterior is too {'narrow' if spread > 0 else 'wide'}"


class EcdfTest:
    """The test that `count` values fell in ordered cells with these `probabilities`."""

    def __init__(self, probabilities: np.ndarray, count: int) -> None:
        with importing:
            from scipy import stats
        self._count, totals = count, np.arange(count + 1)
        below = np.cumsum(probabilities)[:-1, None]
        null = stats.binom(count, below)
        self._tails = np.minimum(null.cdf(totals), null.sf(totals - 1))  # (threshold, total)
        # Independent Poisson counts, given their sum, are multinomial.
        self._arrivals = stats.poisson.pmf(totals, count * probabilities[:, None])
        self._remainders = stats.poisson.pmf(count - totals, count * (1 - below))
        self._probability_of_sum = stats.poisson.pmf(count, count)

    def p_value(self, cells: np.ndarray) -> float:
        totals = np.cumsum(np.bincount(cells, minlength=len(self._arrivals)))[:-1]
        return self._tail_p_value(self._tails[np.arange(len(totals)), totals].min(initial=1))

    def band(self, level: float) -> np.ndarray:
        """The least and the most values up to each threshold that give a p-value above `level`."""
        candidates = np.unique(self._tails[self._tails <= level])
        low, high = 0, len(candidates)
        while low < high:
            middle = (low + high) // 2
            is_rejected = self._tail_p_value(candidates[middle]) <= level
            low, high = (middle + 1, high) if is_rejected else (low, middle)
        allowed = self._tails > (candidates[low - 1] if low else 0)
        return np.array([allowed.argmax(1), self._count - allowed[:, ::-1].argmax(1)])

    def _tail_p_value(self, tail: float) -> float:
        """The probability that the count at some threshold has a tail probability this small."""
        extreme = self._tails <= tail * (1 + 1e-9)  # mirrored counts differ by rounding
        # Each path is counted where it first leaves the band, so a tiny sum keeps its digits.
        paths, probability = np.ones(1), 0.0
        for arrivals, leaves, rest in zip(self._arrivals, extreme, self._remainders):
            paths = np.convolve(paths, np.trim_zeros(arrivals, "b"))[: self._count + 1]
            probability += (paths * leaves[: len(paths)]) @ rest[: len(paths)]
            paths = paths * ~leaves[: len(paths)]
        return min(float(probability / self._probability_of_sum), 1.0)


class Uniformity:
    """An exact test that `count` ranks are uniform on 0, ..., `draws`.

    The number of ranks up to k is binomial. The statistic is the smallest tail probability of those
    counts over all k, and the p-value is the probability that uniform ranks would give one as small
    (Säilynoja, Bürkner and Vehtari 2022). The same is done for each rank's distance from the nearer
    end, which shows a wrong width sooner.
    """

    def __init__(self, draws: int, count: int) -> None:
        self._draws, ranks = draws, np.arange(draws + 1)
        self.plain = EcdfTest(np.full(draws + 1, 1 / (draws + 1)), count)
        self._folded = EcdfTest(np.bincount(self._fold(ranks)) / (draws + 1), count)

    def p_value(self, ranks: np.ndarray) -> float:
        """Both tests, joined by Bonferroni's bound."""
        least = min(self.plain.p_value(ranks), self._folded.p_value(self._fold(ranks)))
        return min(TESTS * least, 1.0)

    def _fold(self, ranks: np.ndarray) -> np.ndarray:
        return np.minimum(ranks, self._draws - ranks)
