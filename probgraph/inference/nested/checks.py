"""Two tests of a record: are new points uniform within their contour, and do the runs agree?"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import shrinkage
from probgraph.inference.nested.points import Points, split

SIGNIFICANCE = 0.003  # about three standard deviations
DOUBTFUL = 0.05  # below this p-value, the runs' scatter widens the plain error
_BLOCK = 128


class Disagreement(NamedTuple):
    """The plain estimates of the independent runs, side by side.

    Attributes:
        log_evidence: (runs,).
        error: (runs,).
        ratio: Their scatter over their errors: the root of chi-squared per degree of freedom.
        p_value: The chance of a scatter so large if the errors are right. 1 for a single run.
    """

    log_evidence: np.ndarray
    error: np.ndarray
    ratio: float
    p_value: float

    @property
    def is_significant(self) -> bool:
        """Whether the scatter is beyond chance, which raises a warning."""
        return self.p_value < SIGNIFICANCE


def widening(found: Disagreement) -> float:
    """The factor for the error of the runs' joint estimate."""
    return found.ratio if found.p_value < DOUBTFUL else 1.0


def disagreement(points: Points) -> Disagreement:
    """Compare the runs that found a likelihood above zero."""
    runs = [run for run in split(points) if run.log_likelihood[-1] > -np.inf]
    values = np.array([shrinkage.integrate(run).log_evidence for run in runs])
    errors = np.array([shrinkage.evidence_error(run) for run in runs])
    if len(runs) < 2:
        return Disagreement(values, errors, 0.0, 1.0)
    # A run that saw only one plateau claims no error, but it cannot resolve less than one point.
    precision = 1 / (errors**2 + np.array([len(run.birth) for run in runs]) ** -2.0)
    chi_squared = float(precision @ (values - np.average(values, weights=precision)) ** 2)
    freedom = len(runs) - 1
    ratio = math.sqrt(chi_squared / freedom)
    return Disagreement(values, errors, ratio, _chi_squared_tail(chi_squared, freedom))


def insertion_ranks(points: Points) -> np.ndarray:
    """Each new point's rank among the live points of its run, as a fraction, in order of birth.

    If the sampler is right they are independent and uniform on (0, 1) (Fowlie et al., arXiv
    2006.03371). Points born together are inserted in a random order, ties are broken at random,
    and each rank is spread over its cell. Draws of the whole prior are left out.
    """
    rng, ranks, births = np.random.default_rng(0), [np.empty(0)], [np.empty(0)]
    for run in split(points):
        height = np.argsort(np.lexsort((rng.random(len(run.birth)), run.log_likelihood)))
        for contour in np.unique(run.birth[run.birth > -np.inf]):
            live = np.sort(height[(run.birth < contour) & (run.log_likelihood > contour)])
            new = rng.permutation(height[run.birth == contour])
            cells = len(live) + 1 + np.arange(len(new))
            ranks.append((_ranks_in_turn(live, new) + rng.random(len(new))) / cells)
            births.append(np.full(len(new), contour))
    return np.concatenate(ranks)[np.argsort(np.concatenate(births), kind="stable")]


def insertion_p_value(points: Points) -> float:
    """The Kolmogorov-Smirnov test of the insertion ranks, with Stephens' (1970) correction."""
    ranks = np.sort(insertion_ranks(points))
    if not (n := len(ranks)):
        return 1.0
    gap = np.max(np.abs(ranks - (np.arange(n) + 0.5) / n)) + 0.5 / n
    scaled, k = gap * (math.sqrt(n) + 0.12 + 0.11 / math.sqrt(n)), np.arange(1, 101)
    tail = 2 * np.sum((-1.0) ** (k - 1) * np.exp(-2 * (k * scaled) ** 2))
    return 1.0 if scaled < 0.1 else float(np.clip(tail, 0, 1))


def _ranks_in_turn(live: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each of `new`, how many of the sorted `live` and of the earlier `new` are below it."""
    ranks = []
    for block in np.split(new, range(_BLOCK, len(new), _BLOCK)):
        within = np.tril(block[:, None] > block).sum(1)
        ranks.append(np.searchsorted(live, block) + within)
        live = np.sort(np.concatenate([live, block]), kind="stable")
    return np.concatenate(ranks)


def _chi_squared_tail(value: float, freedom: int) -> float:
    """Q(freedom / 2, value / 2), by its finite series, since SciPy is slow to import."""
    if (half := value / 2) == 0:
        return 1.0
    powers = np.arange(freedom % 2 / 2, freedom / 2)
    terms = sum(math.exp(a * math.log(half) - half - math.lgamma(a + 1)) for a in powers)
    return min(1.0, terms + freedom % 2 * math.erfc(math.sqrt(half)))
