"""Metropolis jumps between modes, which give each its share of a contour however small that was.

Each mode has an ellipsoid, x = centre + y @ axes, for its part of the contour. A point belongs to
the mode in which its |y| is least. It picks a mode in proportion to the ellipsoids' volumes, and
goes to a random y of the same length there. The odds of that choice cancel the Jacobian, so the
jump is accepted if it ends above the contour and belongs to the mode that was picked. This leaves
the uniform distribution unchanged whatever the ellipsoids are: a poor fit only slows the mixing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from probgraph.inference.nested.evidence import log_sum_exp
from probgraph.inference.nested.geometry import Ellipsoid, fit_ellipsoid, wrap
from probgraph.inference.nested.maximize import Peak
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals import slicing
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood, LikelihoodPool

MAX_MODES = 24
NEGLIGIBLE = -12.0  # the log of a mode's mass over the heaviest one's
JUMPS = 2.0  # the accepted jumps to aim for, for each new point
# The depths below a peak at which contours are fitted, in units of `bulk_depth`.
INNER_DEPTHS, OUTER_DEPTHS = (1 / 4, 1 / 64), (3, 9, 36, 216)
_MAX_FIT_ROUNDS, _FEW_DIMENSIONS, _FIRST_REACH = 10, 4, 1e-3


class Contour(NamedTuple):
    """One mode's part of a contour.

    Attributes:
        depth: How far its log likelihood is below the peak.
        shape: The mean and covariance of uniform points within it.
        acceptance: The share of those that stay within it when their y is turned at random.
    """

    depth: float
    shape: Ellipsoid
    acceptance: float


class Mode(NamedTuple):
    """A peak, and its contours by rising depth."""

    peak: Peak
    contours: tuple[Contour, ...]

    @property
    def bulk(self) -> Contour:
        return self.at(self.peak.log_likelihood - bulk_depth(len(self.peak.position)))

    @property
    def log_mass(self) -> float:
        """The evidence in the mode, were it Gaussian."""
        log_volume = self.bulk.shape.log_det + len(self.peak.position) / 2 * math.log(2 * math.pi)
        return self.peak.log_likelihood + log_volume

    def contains(
        self, positions: np.ndarray, levels: np.ndarray, periodic: tuple[bool, ...]
    ) -> np.ndarray:
        """Whether points, of these log likelihoods, lie in or near the bulk."""
        depth, shape, _ = self.bulk
        (distances,) = _distances([shape], positions, periodic)
        return (levels > self.peak.log_likelihood - depth) & (distances < 4 * depth)

    def at(self, level: float) -> Contour:
        """The nearest fitted contour, scaled about the peak by a power of the depth."""
        depth, top = self.peak.log_likelihood - level, self.peak.position
        gaps = np.log([x.depth for x in self.contours]) - math.log(depth)
        nearest = self.contours[np.abs(gaps).argmin()]
        log_dets = [x.shape.log_det for x in self.contours]
        log_det = np.interp(0.0, gaps, log_dets)
        if gaps[0] > 0 and len(gaps) > 1:
            log_det -= gaps[0] * max(log_dets[1] - log_dets[0], 0.0) / (gaps[1] - gaps[0])
        factor = math.exp((log_det - nearest.shape.log_det) / len(top))
        centre = top + factor * (nearest.shape.centre - top)
        return Contour(depth, nearest.shape.scale(factor)._replace(centre=centre), nearest[-1])


def bulk_depth(size: int) -> float:
    """Points that are uniform within this depth of a Gaussian's peak have its covariance."""
    return 1 + size / 2


def jump(
    modes: Sequence[Mode],
    rows: np.ndarray,
    level: float,
    heuristics: Heuristics,
    rng: Generator,
    likelihood: BudgetedLikelihood,
) -> None:
    """Move `rows`, each a position and its log likelihood above `level`, among the modes.

    Jumps keep |y|, so a point's proposals do not depend on which were accepted. They are made side
    by side, and the first that is accepted is as good as the last.
    """
    contours = [mode.at(level) for mode in modes if mode.peak.log_likelihood > level]
    if len(contours) < 2:
        return
    shapes, periodic = [x.shape for x in contours], heuristics.periodic
    log_dets = np.array([x.log_det for x in shapes])
    shares = np.exp(log_dets - log_sum_exp(log_dets))
    acceptance = sum(x.acceptance for x in contours) / len(contours)
    tries = math.ceil(JUMPS / max(acceptance, JUMPS / heuristics.moves))
    distances = _distances(shapes, rows[:, :-1], periodic)
    targets = np.searchsorted(np.cumsum(shares)[:-1], rng.random((tries, len(rows))))
    waiting = np.flatnonzero((targets != distances.argmin(0)).any(0))
    for done in range(0, tries, heuristics.jumps_at_once):
        if not len(waiting):
            break
        picked = targets[done : done + heuristics.jumps_at_once, waiting]
        lengths = np.sqrt(distances[:, waiting].min(0))
        ends, is_valid = _propose(shapes, picked, lengths, heuristics, rng)
        values = np.full(picked.shape, -np.inf)
        values[is_valid] = likelihood.evaluate_all(ends[is_valid])
        has_jumped = (values > level).any(0)
        first = (values > level).argmax(0)[has_jumped], has_jumped
        rows[waiting[has_jumped]] = np.column_stack([ends[first], values[first]])
        waiting = waiting[~has_jumped]


def _propose(
    shapes: Sequence[Ellipsoid],
    targets: np.ndarray,
    lengths: np.ndarray,
    heuristics: Heuristics,
    rng: Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Points with these lengths of y in the target modes, and whether each belongs to its own."""
    size, periodic = heuristics.size, heuristics.periodic
    offsets = _turn(np.broadcast_to(lengths, targets.shape), size, rng)
    for number, shape in enumerate(shapes):
        offsets[targets == number] @= shape.axes
    ends = wrap(np.array([x.centre for x in shapes])[targets] + offsets, periodic, 0.5)
    is_valid = _distances(shapes, ends.reshape(-1, size), periodic).argmin(0) == targets.ravel()
    if any(periodic):  # from over half a turn away, the jump could not be reversed
        is_valid &= (np.abs(offsets[..., periodic]) < 0.5).all(-1).ravel()
    return ends, is_valid.reshape(targets.shape)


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
        or mode.bulk.shape.log_det > heaviest.bulk.shape.log_det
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
        distances = _distances(shapes, positions, heuristics.periodic)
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
            return Contour(depth, shape, 0.0), rows
        rows = walked if is_own is None else np.where(is_own(walked[:, :-1])[:, None], walked, rows)
        earlier.append(peak.position + wrap(rows[:, :-1] - peak.position, periodic))
        before, shape = shape, fit_ellipsoid(points := np.concatenate(earlier[-2:]))
        has_enough = len(earlier) > 1 or size <= _FEW_DIMENSIONS
        if has_enough and abs(shape.log_det - before.log_det) < 0.3 + size / 20:
            break
    turned = _turn(np.sqrt(shape.distances(points)), size, rng)
    values = likelihood.evaluate_all(wrap(shape.centre + turned @ shape.axes, periodic, 0.5))
    return Contour(depth, shape, float(np.mean(values > level))), rows


def _distances(
    shapes: Sequence[Ellipsoid], positions: np.ndarray, periodic: tuple[bool, ...]
) -> np.ndarray:
    """(shapes, positions): the squared length of y, the short way round."""
    centres, inverses = np.array([x.centre for x in shapes]), np.array([x.inverse for x in shapes])
    y = wrap(positions - centres[:, None], periodic) @ inverses
    return np.einsum("kij,kij->ki", y, y)


def _turn(lengths: np.ndarray, size: int, rng: Generator) -> np.ndarray:
    """Vectors of these lengths, in uniform directions."""
    y = rng.standard_normal((*lengths.shape, size))
    return y * (lengths / np.sqrt(np.einsum("...j,...j", y, y)))[..., None]
