"""A union of ellipsoids that holds the live points' contour, and uniform draws from it.

The scheme is that of MultiNest (Feroz et al. 2009). Each ellipsoid is sized so that it would have
held any of its points had that point been left out of the fit, and is then enlarged.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import geometry
from probgraph.inference.nested.evidence import log_sum_exp
from probgraph.inference.nested.geometry import Ellipsoid
from probgraph.inference.nested.problem import Heuristics

MARGIN = 2.0  # in volume
SMALL_SAMPLE = 30.0  # an ellipsoid on this many points gets that margin again
_TRIAL_DRAWS = 256


class Region(NamedTuple):
    """The part of the cube that lies in any of some ellipsoids; with none, the whole cube.

    Attributes:
        ellipsoids: Each maps the unit ball.
        periodic_offset: Where each periodic coordinate is cut open.
        log_volume: The log of the sum of the ellipsoids' volumes.
        volume_fraction: The share of that sum which the region takes up.
    """

    ellipsoids: tuple[Ellipsoid, ...]
    periodic_offset: np.ndarray
    log_volume: float = 0.0
    volume_fraction: float = 1.0


def whole_cube(size: int) -> Region:
    return Region((), np.zeros(size))


def fit(
    points: np.ndarray, log_volume: float, heuristics: Heuristics, rng: np.random.Generator
) -> Region:
    """A region round `points`, which are uniform in a contour of about this volume."""
    offset = geometry.periodic_offset_of(points, heuristics.periodic)
    log_cell = log_volume - math.log(len(points))
    ellipsoids = _cover(geometry.rotate(points, -offset), log_cell, heuristics.cuts_anywhere)
    region = Region(tuple(ellipsoids), offset, _log_volume(ellipsoids))
    accepted = len(draw(region, _TRIAL_DRAWS, rng))
    return region._replace(volume_fraction=(accepted + 0.1) / _TRIAL_DRAWS)


def draw(region: Region, tries: int, rng: np.random.Generator) -> np.ndarray:
    """Independent uniform points, about `region.volume_fraction` of them for each try."""
    size = len(region.periodic_offset)
    if not region.ellipsoids:
        return rng.random((tries, size))
    points = rng.standard_normal((tries, size))
    lengths = np.sqrt(np.einsum("ij,ij->i", points, points))
    points *= (rng.random(tries) ** (1 / size) / lengths)[:, None]
    log_dets = np.array([each.log_det for each in region.ellipsoids])
    counts = rng.multinomial(tries, np.exp(log_dets - log_sum_exp(log_dets)))
    balls = np.split(points, np.cumsum(counts)[:-1])
    points = np.concatenate([e.centre + y @ e.axes for e, y in zip(region.ellipsoids, balls)])
    points = points[(np.abs(points - 0.5) <= 0.5).all(1)]
    if len(region.ellipsoids) > 1:
        overlaps = sum(each.distances(points) <= 1 for each in region.ellipsoids)
        # Shuffled, since a budget may leave only the first of them evaluated.
        points = points[rng.permutation(np.flatnonzero(rng.random(len(points)) * overlaps < 1))]
    return geometry.rotate(points, region.periodic_offset)


def min_points(size: int) -> int:
    """The fewest points to which an ellipsoid is fitted."""
    return 2 * size + 5


def _cover(points: np.ndarray, log_cell: float, anywhere: bool) -> list[Ellipsoid]:
    """One ellipsoid, or those of two halves if much smaller. `log_cell` is the volume per point."""
    n, size = points.shape
    whole, excess = _ellipsoid(points, log_cell)
    if n <= min_points(size):
        return [whole]
    side = geometry.cut_at_gap(points)
    if side is None and anywhere and excess > 1:
        side = geometry.cut_in_two(points, min_points(size))
    if side is None:
        return [whole]
    fewer, more = sorted((points[side], points[~side]), key=len)
    if len(more) < min_points(size):
        return [whole]
    parts = _cover(more, log_cell, anywhere)
    if len(fewer) < min_points(size):
        parts += _copies(max(parts, key=lambda each: each.log_det), fewer)
    else:
        parts += _cover(fewer, log_cell, anywhere)
    return parts if _log_volume(parts) < _log_volume([whole]) - math.log(1.5) else [whole]


def _ellipsoid(points: np.ndarray, log_cell: float) -> tuple[Ellipsoid, float]:
    """The enlarged ellipsoid, and its log volume before that, less the points' expected one."""
    n, size = points.shape
    shape = geometry.fit_ellipsoid(points)
    farthest = max(shape.distances(points).max(), 1.0)
    left_out = farthest * n / max(n - 1 - farthest, 0.1)
    shape = shape.scale(math.sqrt(left_out))
    excess = _log_volume([shape]) - log_cell - math.log(n)
    log_margin = math.log(MARGIN * (1 + SMALL_SAMPLE / n)) + max(-excess, 0.0)
    return shape.scale(math.exp(log_margin / size)), excess


def _copies(model: Ellipsoid, points: np.ndarray) -> list[Ellipsoid]:
    """Cover points that are too few for a shape of their own with copies of `model`."""
    copies = []
    while len(points):
        copies.append(model._replace(centre=points[0]))
        points = points[copies[-1].distances(points) > 0.25]
    return copies


def _log_volume(ellipsoids: list[Ellipsoid]) -> float:
    half = len(ellipsoids[0].centre) / 2
    log_ball = half * math.log(math.pi) - math.lgamma(half + 1)
    return log_ball + float(np.logaddexp.reduce([each.log_det for each in ellipsoids]))
