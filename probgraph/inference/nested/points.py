"""The record of nested sampling: where each point was, and the contours of its birth and death.

Live counts follow from the two contours alone (Higson et al. 2019), so deletion in batches, merged
runs, added live points and the last live points are all one calculation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The birth contour of a point drawn from where L > 0. Minus infinity means from the whole prior.
ABOVE_ZERO = float(np.finfo(float).min)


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
    joined = Points(*map(np.concatenate, zip(*parts)))
    return joined.take(np.argsort(joined.log_likelihood, kind="stable"))


def merge(records: Sequence[Points]) -> Points:
    """Independent records of one problem as one, with their runs numbered in turn."""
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
