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
from probgraph.inference.nested.geometry import Shape
from probgraph.inference.nested.problem import Tactics

MARGIN = 2.0  # in volume
SMALL_SAMPLE = 30.0  # an ellipsoid on this many points gets that margin again
_TRIAL_DRAWS = 256


class Region(NamedTuple):
    """The part of the cube that lies in any of some ellipsoids; with none, the whole cube.

    Attributes:
        ellipsoids: Each maps the unit ball.
        seam: Where their frame opens the periodic coordinates.
        log_volume: The sum of the ellipsoids' volumes.
        kept: The share of that sum which the region takes up.
    """

    ellipsoids: tuple[Shape, ...]
    seam: np.ndarray
    log_volume: float = 0.0
    kept: float = 1.0


def whole_cube(size: int) -> Region:
    return Region((), np.zeros(size))


def fit(
    points: np.ndarray, log_volume: float, tactics: Tactics, rng: np.random.Generator
) -> Region:
    """A region round `points`, which are uniform in a contour of about this volume."""
    seam, log_cell = geometry.seam_of(points, tactics.periodic), log_volume - math.log(len(points))
    ellipsoids = _cover(geometry.turned(points, -seam), log_cell, tactics.cuts_anywhere)
    region = Region(tuple(ellipsoids), seam, _log_volume(ellipsoids))
    return region._replace(kept=(len(draw(region, _TRIAL_DRAWS, rng)) + 0.1) / _TRIAL_DRAWS)


def draw(region: Region, tries: int, rng: np.random.Generator) -> np.ndarray:
    """Independent uniform points, about `region.kept` of them for each try."""
    size = len(region.seam)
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
    return geometry.turned(points, region.seam)


def fewest_points(size: int) -> int:
    """How many it takes to fit an ellipsoid."""
    return 2 * size + 5


def _cover(points: np.ndarray, log_cell: float, anywhere: bool) -> list[Shape]:
    """One ellipsoid, or those of two halves if they are much smaller. A point fills a cell."""
    n, size = points.shape
    whole, excess = _ellipsoid(points, log_cell)
    if n <= fewest_points(size):
        return [whole]
    side = geometry.cut_at_gap(points)
    if side is None and anywhere and excess > 1:
        side = geometry.cut_in_two(points, fewest_points(size))
    if side is None:
        return [whole]
    fewer, more = sorted((points[side], points[~side]), key=len)
    if len(more) < fewest_points(size):
        return [whole]
    parts = _cover(more, log_cell, anywhere)
    if len(fewer) < fewest_points(size):
        parts += _copies(max(parts, key=lambda each: each.log_det), fewer)
    else:
        parts += _cover(fewer, log_cell, anywhere)
    return parts if _log_volume(parts) < _log_volume([whole]) - math.log(1.5) else [whole]


def _ellipsoid(points: np.ndarray, log_cell: float) -> tuple[Shape, float]:
    """The enlarged ellipsoid, and the log of how far it exceeded its points' cells before that."""
    n, size = points.shape
    shape = geometry.shape_of(points)
    farthest = max(shape.distances(points).max(), 1.0)
    left_out = farthest * n / max(n - 1 - farthest, 0.1)
    shape = shape.scaled(math.sqrt(left_out))
    excess = _log_volume([shape]) - log_cell - math.log(n)
    log_margin = math.log(MARGIN * (1 + SMALL_SAMPLE / n)) + max(-excess, 0.0)
    return shape.scaled(math.exp(log_margin / size)), excess


def _copies(model: Shape, points: np.ndarray) -> list[Shape]:
    """Points too few for a shape of their own borrow their neighbours' largest."""
    copies = []
    while len(points):
        copies.append(model._replace(centre=points[0]))
        points = points[copies[-1].distances(points) > 0.25]
    return copies


def _log_volume(ellipsoids: list[Shape]) -> float:
    half = len(ellipsoids[0].centre) / 2
    log_ball = half * math.log(math.pi) - math.lgamma(half + 1)
    return log_ball + float(np.logaddexp.reduce([each.log_det for each in ellipsoids]))
