"""The search for other modes: climbs from many dispersed points, and the peaks that are new."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.modes import climbing
from probgraph.inference.mcmc.modes.climbing import Evaluate

STARTS, MIN_STARTS = 64, 16
SCREENED = 8  # points for each start
MAX_ENTRIES = 2**21  # of the points that are held at once
FIRST_STEPS, TOLERANCE = 20, 1e-3
LATER_SHARE = 1 / 8  # of the climbs go on, the most promising of those that have not ended
MAX_HESSIAN_ROWS = 2048  # in all
LAPLACE_ERROR = 6.0  # in a log mass, beside 1/2 for each coordinate
NEAR, FAR = 3, 100  # the reach of the starts around a known mode, in its standard deviations
ARRIVED, SAME_POINT = 2.0, 0.2  # likewise


def find_peaks(
    evaluate: Evaluate,
    disperse: Callable[[np.random.Generator, int], np.ndarray],
    anchors: np.ndarray,
    shape: Metric,
    min_log_mass: float,
    count: int | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """The peaks that may belong to other modes than the known ones, the most promising first.

    Args:
        evaluate: The log density.
        disperse: Gives so many points from all over the prior.
        anchors: (mode, size): a high point of each known mode.
        shape: That of the first of them. The climbs are in the coordinates that it whitens.
        min_log_mass: A mode with less is of no account.
        count: The number of climbs. None is 64, or fewer for a very large model.
        rng: For the starts.
    """
    home, size = anchors[0], anchors.shape[1]
    count = count or int(np.clip(MAX_ENTRIES // size, MIN_STARTS, STARTS))
    tops, _ = evaluate(anchors)
    later_steps = min(6 * size, 200 if size <= 100 else 80)  # beyond, most are dear and in vain
    # Most points follow the prior. A flat one says nothing, so the rest surround the mode.
    total = int(np.clip(MAX_ENTRIES // size, count, SCREENED * count))
    reach = np.exp(rng.uniform(math.log(NEAR), math.log(FAR), (total // 4, 1)))
    around = home + shape.colour(reach * rng.normal(size=(len(reach), size)))
    points = rng.permutation(np.concatenate([disperse(rng, total - len(around)), around]))
    points = points[np.isfinite(points).all(axis=1)]
    # Below this, a peak would have too little mass even if it were as wide as the points' spread.
    floor = min_log_mass - np.log(2.5 * (np.ptp(points, axis=0) + shape.scale)).sum()

    def distance(x: np.ndarray) -> np.ndarray:
        return np.linalg.norm(shape.whiten(x - home), axis=1)

    def has_arrived(x: np.ndarray, lp: np.ndarray) -> np.ndarray:
        return distance(x) ** 2 < ARRIVED**2 + size * (np.abs(lp - tops[0]) < ARRIVED)

    def climb(starts: np.ndarray, steps: int, may_arrive: bool = False) -> climbing.Peaks:
        first, stop = 1 + distance(starts) / 20, has_arrived if may_arrive else None
        return climbing.climb(evaluate, starts, shape, steps, TOLERANCE, first, stop)

    def select_new(peaks: climbing.Peaks) -> climbing.Peaks:
        # The more coordinates there are, the more an unfinished climb may yet gain.
        hope = np.where(peaks.is_converged, 0, size * (10 + size))
        rows = np.flatnonzero((peaks.lp + hope > floor) & (distance(peaks.positions) >= ARRIVED))
        rows = rows[np.argsort(-(peaks.lp + size * peaks.log_widths)[rows], kind="stable")]
        rows = rows[_are_distinct(shape.whiten(peaks.positions[rows]))]
        for anchor, top in zip(anchors, tops):
            is_spike = peaks.lp[rows] > top + size / 2 + 5  # within a mode, so behind no valley
            rows = rows[
                is_spike | climbing.are_across_valley(evaluate, anchor, peaks.positions[rows])
            ]
        return peaks.take(rows)

    with np.errstate(all="ignore"):
        starts = _screen(evaluate, points, anchors, shape, tops[0] - climbing.ABSURD_DROP, count)
        peaks = select_new(climb(starts, FIRST_STEPS, may_arrive=True))
        if len(
            unfinished := peaks.positions[~peaks.is_converged][: math.ceil(LATER_SHARE * count)]
        ):
            peaks = climbing.Peaks(*map(np.concatenate, zip(peaks, climb(unfinished, later_steps))))
            # One that has still not ended is mostly in a funnel's neck, which has no top.
            peaks = select_new(peaks.take(peaks.is_converged))
    limit, kept = min_log_mass - LAPLACE_ERROR - size / 2, MAX_HESSIAN_ROWS // size
    masses = [
        _laplace_log_mass(evaluate, peaks.take(i), shape) for i in range(len(peaks.lp))[:kept]
    ]
    return np.delete(peaks.positions, np.flatnonzero(np.less(masses, limit)), axis=0)


def _laplace_log_mass(evaluate: Evaluate, peak: climbing.Peaks, shape: Metric) -> float:
    """The mass of the normal with one peak's height and curvature, or inf if there is none."""
    size, step = len(peak.positions), 0.01 * np.exp(min(float(peak.log_widths), 0))
    offsets = shape.colour(step * np.eye(size + 1, size, -1))
    gradients = shape.whiten_gradient(evaluate(peak.positions + offsets)[1])
    falls = (gradients[0] - gradients[1:]) / step
    try:
        log_det = np.log(np.diag(np.linalg.cholesky((falls + falls.T) / 2))).sum()
    except np.linalg.LinAlgError:
        return math.inf
    return float(peak.lp + shape.log_det - log_det + size / 2 * math.log(2 * math.pi))


def _screen(
    evaluate: Evaluate,
    points: np.ndarray,
    anchors: np.ndarray,
    shape: Metric,
    floor: float,
    count: int,
) -> np.ndarray:
    """Choose `count` starts above `floor`: half by chance, and half for where their gradients lead.

    A point whose gradient is least in line with any known mode is likeliest to be in a small basin.
    """
    lp, gradients = evaluate(points)
    for _ in range(climbing.MAX_FAILURES):
        if np.sum(lp > floor) >= min(count, len(lp)):
            break
        rows = np.flatnonzero(lp <= floor)[:count]
        points[rows] = anchors[0] + (points[rows] - anchors[0]) / 4
        lp[rows], gradients[rows] = evaluate(points[rows])
    points, uphill = points[lp > floor], _unit(shape.whiten_gradient(gradients[lp > floor]))
    cosines = [np.sum(uphill * _unit(shape.whiten(anchor - points)), axis=1) for anchor in anchors]
    scores = np.nan_to_num(np.max(cosines, axis=0), nan=-1.0)  # no gradient leads nowhere
    scores[: count // 2] = -np.inf
    return points[np.argsort(scores, kind="stable")[:count]]


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _are_distinct(z: np.ndarray) -> np.ndarray:
    """Whether each row is apart from every row before it."""
    is_distinct = np.ones(len(z), bool)
    for i in range(len(z)):
        if is_distinct[i]:
            is_distinct[i + 1 :] &= np.linalg.norm(z[i + 1 :] - z[i], axis=1) > SAME_POINT
    return is_distinct
