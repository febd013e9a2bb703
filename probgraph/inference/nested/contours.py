"""Measuring the contours of each mode, by walkers that spread out from its peak."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from probgraph.inference.nested.geometry import Ellipsoid, fit_ellipsoid, wrap
from probgraph.inference.nested.jumps import Contour, Mode, bulk_depth, distances_to, random_vectors
from probgraph.inference.nested.maximize import Peak
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals import slicing
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood, LikelihoodPool

MAX_MODES = 24
NEGLIGIBLE = -12.0  # the log of a mode's mass over the heaviest one's
# The depths below a peak at which contours are fitted, in units of `bulk_depth`.
INNER_DEPTHS, OUTER_DEPTHS = (1 / 4, 1 / 64), (3, 9, 36, 216)
_MAX_FIT_ROUNDS = 10
_FEW_DIMENSIONS = 4  # up to this, one round's walkers are enough for a fit
_FIRST_REACH = 1e-3
_QUANTILES = np.array([0.03, 0.1, 0.3, 0.6, 0.85])  # of the walkers, in the balls that are tried
_MIN_SCALE = 0.75  # or the ellipsoid of a thin shell would shrink into its hollow


def fit_modes(
    peaks: Sequence[Peak],
    floor: float,
    heuristics: Heuristics,
    pool: LikelihoodPool,
    rng: Generator,
) -> tuple[Mode, ...]:
    """The modes to jump between, with contours down to `floor`. `peaks` has the highest first.

    A peak within the bulk of a higher one, as on a ridge, is no mode of its own. One that has no
    mass is left out, unless it is so wide that the live points may gather there.
    """
    (bulks,) = pool.map(functools.partial(_fit_bulks, heuristics, peaks), [rng])
    heaviest = max((mode for mode, _ in bulks), key=lambda mode: mode.log_mass)
    bulks = [
        (mode, rows)
        for mode, rows in bulks
        if mode.log_mass > heaviest.log_mass + NEGLIGIBLE
        or mode.bulk.log_volume > heaviest.bulk.log_volume
    ]
    fit = functools.partial(_fit_contours, heuristics, bulks, floor)
    return tuple(pool.map(fit, list(enumerate(rng.spawn(len(bulks))))))


def _fit_bulks(
    heuristics: Heuristics, peaks: Sequence[Peak], rng: Generator, likelihood: BudgetedLikelihood
) -> list[tuple[Mode, np.ndarray]]:
    """Modes that have only the contour of their bulk, and the walkers in each."""
    (levels, positions), size = map(np.array, zip(*peaks)), heuristics.size
    bulks: list[tuple[Mode, np.ndarray]] = []
    is_known = np.zeros(len(peaks), bool)
    for number, peak in enumerate(peaks):
        if is_known[number] or len(bulks) == MAX_MODES:
            continue
        rows = np.tile([*peak.position, peak.log_likelihood], (heuristics.walkers, 1))
        guess = fit_ellipsoid(_FIRST_REACH * rng.standard_normal((len(rows), size)))
        bulk, rows = _fit_contour(peak, bulk_depth(size), rows, guess, heuristics, rng, likelihood)
        bulks.append((mode := Mode(peak, (bulk,)), rows))
        is_known |= mode.contains(positions, levels, heuristics.periodic)
    return bulks


def _fit_contours(
    heuristics: Heuristics,
    bulks: Sequence[tuple[Mode, np.ndarray]],
    floor: float,
    task: tuple[int, Generator],
    likelihood: BudgetedLikelihood,
) -> Mode:
    """Fit one mode's contours, from its bulk inwards and then outwards."""
    number, rng = task
    (peak, (bulk,)), rows = bulks[number]
    tops = np.array([mode.peak.log_likelihood for mode, _ in bulks])
    shapes = [mode.contours[0].shape for mode, _ in bulks]

    def is_own(positions: np.ndarray) -> np.ndarray:
        distances = distances_to(shapes, positions, heuristics.periodic)
        return np.argmax(tops[:, None] - distances / 2, 0) == number

    def fit(factor: float, starts: np.ndarray, near: Contour) -> tuple[Contour, np.ndarray]:
        depth = factor * bulk.depth
        guess = near.shape.scale(math.sqrt(depth / near.depth))
        return _fit_contour(peak, depth, starts, guess, heuristics, rng, likelihood, is_own)

    contours, at_peak = [bulk], np.tile([*peak.position, peak.log_likelihood], (len(rows), 1))
    for factor in INNER_DEPTHS:
        contours.insert(0, fit(factor, at_peak, contours[0])[0])
    for factor in OUTER_DEPTHS:
        if peak.log_likelihood - contours[-1].depth > floor:
            contour, rows = fit(factor, rows, contours[-1])
            contours.append(contour)
    return Mode(peak, tuple(contours))


def _fit_contour(
    peak: Peak,
    depth: float,
    rows: np.ndarray,
    shape: Ellipsoid,
    heuristics: Heuristics,
    rng: Generator,
    likelihood: BudgetedLikelihood,
    is_own: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[Contour, np.ndarray]:
    """Walk along the axes of the latest fit until its volume settles. Also gives the walkers."""
    level, periodic, size = peak.log_likelihood - depth, heuristics.periodic, heuristics.size
    earlier: list[np.ndarray] = []
    for _ in range(_MAX_FIT_ROUNDS):
        moves = slicing.SliceProposal(heuristics.moves // 3, directions=slicing.sweeps(shape, rng))
        walked = moves.walk(rows.copy(), level, rng, likelihood)
        if len(walked) < len(rows):
            return Contour(depth, shape, 0.0, 0.0), rows
        rows = walked if is_own is None else np.where(is_own(walked[:, :-1])[:, None], walked, rows)
        earlier.append(peak.position + wrap(rows[:, :-1] - peak.position, periodic))
        before, shape = shape, fit_ellipsoid(points := np.concatenate(earlier[-2:]))
        has_enough = len(earlier) > 1 or size <= _FEW_DIMENSIONS
        if has_enough and abs(shape.log_det - before.log_det) < 0.3 + size / 20:
            break
    return _match_volume(peak, depth, points, heuristics, rng, likelihood), rows


def _match_volume(
    peak: Peak,
    depth: float,
    points: np.ndarray,
    heuristics: Heuristics,
    rng: Generator,
    likelihood: BudgetedLikelihood,
) -> Contour:
    """The contour that these points fill, with their ellipsoid shrunk towards its volume.

    In many dimensions the ellipsoid of a skewed contour is thousands of times too large, and few
    jumps would be accepted. If a share q of the points lie in a ball, and a share f of the ball in
    the contour, the contour has f / q of the ball's volume.
    """
    (count, size), shape = points.shape, fit_ellipsoid(points)
    radii = np.sqrt(np.sort(shape.distances(points))[(_QUANTILES * count).astype(int)]) + 1e-150
    y = random_vectors(
        radii[:, None] * rng.random((len(radii), count // 2)) ** (1 / size), size, rng
    )
    values = likelihood.evaluate_all(wrap(shape.centre + y @ shape.axes, heuristics.periodic, 0.5))
    fills = np.maximum(np.mean(values > peak.log_likelihood - depth, 1), 1 / count)
    best = np.argmax(overlaps := np.minimum(fills, _QUANTILES))
    radius = radii[best] * (fills[best] / _QUANTILES[best]) ** (1 / size)
    log_ball = size * math.log(radius * math.sqrt(math.pi)) - math.lgamma(1 + size / 2)
    matched = shape.scale(max(radius / math.sqrt(size + 2), _MIN_SCALE))
    return Contour(depth, matched, overlaps[best], shape.log_det + log_ball)
