"""The search for the peaks of the likelihood, before the live points contract.

A narrow mode holds too little of a contour to keep any live point, but its basin is far larger.
The likelihood is maximized from a few draws of the prior, and from the peak of each component that
it is known to mix. Then many probes of the prior each take one step towards the nearest peak. Those
that go downhill may lie in another basin. If a valley parts one from every peak (the hill-valley
test of Ursem 1999), the likelihood is maximized from there too.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from probgraph.inference.nested.evidence import Points
from probgraph.inference.nested.geometry import wrap
from probgraph.inference.nested.maximize import Peak, maximize
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood, LikelihoodPool
from probgraph.inference.nested.runs import LOG_ZERO

MAX_ROUNDS, MAX_COMPONENTS = 5, 32
MIN_VALLEY_DEPTH = 0.01  # in log likelihood
# The sides of the centred cubes that probes fill. In many dimensions a draw of the whole cube is
# far from every other point, so smaller cubes reach more basins, save those at the faces.
PROBED_SIDES = (1.0, 1.0, 0.8, 0.6)
_WAYPOINTS = np.array([0.0, 0.02, 0.25, 0.5, 0.75])  # fractions of the path to a peak
_SPREAD = 0.02  # in logit coordinates; a long first step would leave the basin
_MIN_GAIN, _BLOCK = 1e-4, 4096


def find_peaks(
    draws: Points,
    probes: int,
    heuristics: Heuristics,
    pool: LikelihoodPool,
    rng: np.random.Generator,
) -> list[Peak]:
    """Peaks that valleys part from one another, the highest first.

    Args:
        draws: Points of the prior, by rising likelihood. The first ascents start from some of them.
        probes: How many more to test.
    """
    rows = np.column_stack([draws.position, draws.log_likelihood])[draws.log_likelihood > LOG_ZERO]
    if not len(rows):
        return []
    best, rows = rows[-1:], rng.permutation(rows[:-1])
    first, rows = np.split(rows, [heuristics.ascents])
    numbers = (1 + rng.permutation(pool.kernel.components))[:MAX_COMPONENTS].tolist()
    ascend = functools.partial(_maximize_component, np.concatenate([best, first])[:, :-1])
    starts = np.concatenate([best, first, *pool.map(ascend, numbers)])
    (peaks,) = pool.map(functools.partial(_add_peaks, heuristics, []), [starts])
    probe = functools.partial(_probe, heuristics, peaks, probes // len(PROBED_SIDES))
    downhill = pool.map(probe, list(zip(PROBED_SIDES, rng.spawn(len(PROBED_SIDES)))))
    (peaks,) = pool.map(
        functools.partial(_ascend, heuristics, peaks, rows), [np.concatenate(downhill)]
    )
    return sorted(peaks, key=lambda peak: -peak.log_likelihood)


def _maximize_component(
    positions: np.ndarray, number: int, likelihood: BudgetedLikelihood
) -> np.ndarray:
    """A row for the peak of one component of a mixture, unless the likelihood is zero there.

    The ascent may be very long. So while it gains, it starts again away from the faces of the cube,
    where the gradient in logit coordinates vanishes.
    """
    likelihood.select_component(number)
    peak = Peak(-math.inf, positions[likelihood.evaluate_all(positions).argmax()])
    for _ in range(MAX_ROUNDS):
        start = np.clip(peak.position, _SPREAD, 1 - _SPREAD)
        if (value := float(likelihood.evaluate_all(start))) == -math.inf:
            break
        (end,) = maximize([Peak(value, start)], np.full(len(start), _SPREAD), likelihood, _MIN_GAIN)
        if end.log_likelihood < peak.log_likelihood + MIN_VALLEY_DEPTH:
            break
        peak = end
    likelihood.select_component(0)
    rows = np.array([[*peak.position, likelihood.evaluate_all(peak.position)]])
    return rows[rows[:, -1] > LOG_ZERO]


def _probe(
    heuristics: Heuristics,
    peaks: Sequence[Peak],
    count: int,
    task: tuple[float, np.random.Generator],
    likelihood: BudgetedLikelihood,
) -> np.ndarray:
    """The most promising probes that fall on a step towards the nearest peak.

    A row is a position, its log likelihood, and the fall as a share of the rise to that peak.
    """
    (side, rng), (tops, centres) = task, map(np.array, zip(*peaks))
    kept = np.empty((0, heuristics.size + 2))
    for done in range(0, count, _BLOCK):
        x = rng.uniform(
            0.5 - side / 2, 0.5 + side / 2, (min(_BLOCK, count - done), heuristics.size)
        )
        nearest = np.argmax(x @ centres.T - np.sum(centres**2, 1) / 2, 1)
        stepped = _along(x, centres[nearest], _WAYPOINTS[1], heuristics)
        here, there = likelihood.evaluate_all(x), likelihood.evaluate_all(stepped)
        if likelihood.is_cut_short:
            break
        i = np.flatnonzero((here > LOG_ZERO) & (there < here - MIN_VALLEY_DEPTH))
        fall = here[i] - np.maximum(there[i], LOG_ZERO)
        share = fall / (fall + np.maximum(tops[nearest[i]] - here[i], 0.0))
        kept = np.concatenate([kept, np.column_stack([x[i], here[i], share])])
        kept = _most_promising(kept, count // 64 + 16)
    return kept


def _most_promising(probes: np.ndarray, count: int) -> np.ndarray:
    """The highest probes and those with the steepest falls, in turn."""
    ranks = np.argsort(np.argsort(-probes[:, -2:], axis=0), axis=0).min(1)
    return probes[np.argsort(ranks, kind="stable")[:count]]


def _ascend(
    heuristics: Heuristics,
    peaks: list[Peak],
    draws: np.ndarray,
    probes: np.ndarray,
    likelihood: BudgetedLikelihood,
) -> list[Peak]:
    """Maximize in rounds from the probes that no peak explains.

    Where there are several peaks, more draws of the prior are tried too. It ends when a round finds
    no peak of a new height, since a ridge or a symmetry could give new positions without end.
    """
    new, count = peaks, heuristics.ascents
    for _ in range(MAX_ROUNDS):
        for peak in new:
            probes = probes[_is_behind_valley(probes[:, :-2], peak, heuristics, likelihood)]
        chosen, probes = np.split(_most_promising(probes, len(probes)), [count])
        drawn, draws = np.split(draws, [count if len(peaks) > 1 else 0])
        if not len(starts := np.concatenate([chosen[:, :-1], drawn])):
            break
        heights = np.array([peak.log_likelihood for peak in peaks])
        peaks = _add_peaks(heuristics, peaks, starts, likelihood)
        new = peaks[len(heights) :]
        if all(np.abs(peak.log_likelihood - heights).min() < MIN_VALLEY_DEPTH for peak in new):
            break
    return peaks


def _add_peaks(
    heuristics: Heuristics, known: list[Peak], rows: np.ndarray, likelihood: BudgetedLikelihood
) -> list[Peak]:
    """The `known` peaks, and then the new ones that ascents from these rows reach."""
    starts = [Peak(row[-1], row[:-1]) for row in rows]
    ends = maximize(starts, np.full(heuristics.size, _SPREAD), likelihood, _MIN_GAIN)
    values, positions = map(np.array, zip(*ends))
    left, peaks = np.argsort(-values, kind="stable"), list(known)
    for number in itertools.count():
        if not len(left):
            break
        if number == len(peaks):
            peaks.append(ends[left[0]])
            left = left[1:]
        is_higher = values[left] > peaks[number].log_likelihood + 1
        is_apart = _is_behind_valley(positions[left], peaks[number], heuristics, likelihood)
        left = left[is_higher | is_apart]
    return peaks


def _is_behind_valley(
    positions: np.ndarray, peak: Peak, heuristics: Heuristics, likelihood: BudgetedLikelihood
) -> np.ndarray:
    """Whether the likelihood dips on the straight path from each position to the peak."""
    fractions = np.r_[_WAYPOINTS, 1 - _WAYPOINTS[1]][:, None, None]
    values = likelihood.evaluate_all(_along(positions, peak.position, fractions, heuristics))
    rims = np.minimum(np.maximum.accumulate(values), peak.log_likelihood)
    return (values < rims - MIN_VALLEY_DEPTH).any(0)


def _along(
    starts: np.ndarray, ends: np.ndarray, fraction: np.ndarray, heuristics: Heuristics
) -> np.ndarray:
    """The points that lie this fraction of the shortest way from the starts to the ends."""
    periodic = heuristics.periodic
    return wrap(starts + fraction * wrap(ends - starts, periodic), periodic, 0.5)
