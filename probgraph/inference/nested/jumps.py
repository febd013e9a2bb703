"""Metropolis jumps between modes, which give each its share of a contour however small that was.

Each mode has an ellipsoid, x = centre + y @ axes, for its part of the contour. A point belongs to
the mode in which its |y| is least. It picks a mode in proportion to the ellipsoids' volumes, and
goes to a random y of the same length there. The odds of that choice cancel the Jacobian, so the
jump is accepted if it ends above the contour and belongs to the mode that was picked. This leaves
the uniform distribution unchanged whatever the ellipsoids are: a poor fit only slows the mixing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from probgraph.inference.nested.evidence import log_sum_exp
from probgraph.inference.nested.geometry import Ellipsoid, wrap
from probgraph.inference.nested.maximize import Peak
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood

JUMPS = 2.0  # the accepted jumps to aim for, for each new point
_MIN_SHARE = 1e-5  # of a contour; a mode with less does not set the number of tries


class Contour(NamedTuple):
    """One mode's part of a contour.

    Attributes:
        depth: How far its log likelihood is below the peak.
        shape: An ellipsoid, whose points with |y|^2 < d + 2 are about that part.
        overlap: The share of either that lies in the other.
        log_volume: The log of its prior mass.
    """

    depth: float
    shape: Ellipsoid
    overlap: float
    log_volume: float


class Mode(NamedTuple):
    """A peak, and its contours by rising depth."""

    peak: Peak
    contours: tuple[Contour, ...]

    @property
    def bulk(self) -> Contour:
        return min(self.contours, key=lambda x: abs(x.depth - bulk_depth(len(self.peak.position))))

    @property
    def log_mass(self) -> float:
        """The evidence in the mode, were it a Gaussian whose bulk has the same volume."""
        depth = self.bulk.depth
        log_ratio = math.lgamma(depth) - (depth - 1) * math.log(depth)
        return self.peak.log_likelihood + self.bulk.log_volume + log_ratio

    def contains(
        self, positions: np.ndarray, levels: np.ndarray, periodic: tuple[bool, ...]
    ) -> np.ndarray:
        """Whether points, of these log likelihoods, lie in or near the bulk."""
        depth, shape, *_ = self.bulk
        is_within = levels > self.peak.log_likelihood - depth
        is_within[is_within] = distances_to([shape], positions[is_within], periodic)[0] < 5 * depth
        return is_within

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
        return nearest._replace(shape=nearest.shape.scale(factor)._replace(centre=centre))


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
    overlap = min(x.overlap for x, share in zip(contours, shares) if share > _MIN_SHARE)
    tries = math.ceil(JUMPS / max(overlap, JUMPS / heuristics.moves))
    distances = distances_to(shapes, rows[:, :-1], periodic)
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
    offsets = random_vectors(np.broadcast_to(lengths, targets.shape), size, rng)
    for number, shape in enumerate(shapes):
        offsets[targets == number] @= shape.axes
    ends = wrap(np.array([x.centre for x in shapes])[targets] + offsets, periodic, 0.5)
    is_valid = distances_to(shapes, ends.reshape(-1, size), periodic).argmin(0) == targets.ravel()
    if any(periodic):  # from over half a turn away, the jump could not be reversed
        is_valid &= (np.abs(offsets[..., periodic]) < 0.5).all(-1).ravel()
    return ends, is_valid.reshape(targets.shape)


def distances_to(
    shapes: Sequence[Ellipsoid], positions: np.ndarray, periodic: tuple[bool, ...]
) -> np.ndarray:
    """(shapes, positions): the squared length of y, the short way round."""
    centres, inverses = np.array([x.centre for x in shapes]), np.array([x.inverse for x in shapes])
    y = wrap(positions - centres[:, None], periodic) @ inverses
    return np.einsum("kij,kij->ki", y, y)


def random_vectors(lengths: np.ndarray, size: int, rng: Generator) -> np.ndarray:
    """Vectors of these lengths, in uniform directions."""
    y = rng.standard_normal((*lengths.shape, size))
    return y * (lengths / np.sqrt(np.einsum("...j,...j", y, y)))[..., None]
