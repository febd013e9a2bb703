"""Live points added to finished runs, between the contours where they help (Higson et al. 2019)."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import run as runs
from probgraph.inference.nested import shrinkage
from probgraph.inference.nested.crew import Meter
from probgraph.inference.nested.points import ABOVE_ZERO, Points, join, live_counts
from probgraph.inference.nested.regions import fewest_points
from probgraph.inference.nested.run import Run
from probgraph.inference.nested.tactics import Tactics

NEGLECTED = 0.02  # of the variance, at either end of the stretch
NEAR_THE_PRIOR = -2.0  # a stretch that begins above this log volume starts afresh


class Stretch(NamedTuple):
    """Where to add live points, and how many.

    Attributes:
        contour: They are born above this log likelihood,
        log_volume: which encloses this much of the prior.
        last_contour: They are refilled until they are past this one,
        last_log_volume: which encloses this much.
        live_points: How many there are already, on average over what matters.
    """

    contour: float
    log_volume: float
    last_contour: float
    last_log_volume: float
    live_points: float

    def is_covered_by(self, branch: Run) -> bool:
        is_astray = branch.log_volume < self.last_log_volume - 5  # in a lower mode
        return branch.is_level or is_astray or branch.contour >= self.last_contour


def stretch_of(points: Points, variances: np.ndarray) -> Stretch:
    """The contours between which nearly all of a variance arises, given each point's part in it."""
    values, log_volume = points.log_likelihood, shrinkage.integrate(points).log_volume
    shares = variances / variances.sum()
    first, last = np.searchsorted(np.cumsum(shares), [NEGLECTED, 1 - NEGLECTED])
    below = np.searchsorted(values, values[first]) - 1  # below a whole plateau
    end = max(values[last], ABOVE_ZERO), log_volume[last], shares @ live_counts(points)
    if below < 0 or log_volume[below] > NEAR_THE_PRIOR:
        return Stretch(-np.inf, 0.0, *end)
    return Stretch(max(values[below], ABOVE_ZERO), log_volume[below], *end)


def sprout(tactics: Tactics, points: Points, stretch: Stretch, fresh: Run, meter: Meter) -> Run:
    """`fresh`, moved to the start of the stretch by way of the points that its run had there."""
    own = points.take(points.run == fresh.number)
    contour = stretch.contour
    parents = own.take((own.birth <= contour) & (own.log_likelihood > contour))
    if contour == -math.inf or len(parents.birth) < fewest_points(tactics.size):
        return fresh
    host = fresh._replace(
        live=parents, contour=contour, log_volume=stretch.log_volume, guides=parents.position
    )
    host = runs.refitted(tactics, host)
    host, new = runs.newborn(tactics, host, fresh.refill, meter)
    return host._replace(live=join([new]))
