"""The proposal of the importance stage: Student t components in logit or probit coordinates.

There the cube has no faces and the posterior's tails are at most exponential. So with one
component as wide as the prior, the weights are bounded if the likelihood is.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import geometry
from probgraph.inference.nested.geometry import Ellipsoid, Link

MAX_COMPONENTS = 32
EM_STEPS = 3
WIDE_SHARE, PRIOR_SHARE = 0.02, 0.005  # of the draws, for the two defensive components
ADDED_SHARE = 0.03
_DEFENSIVE = 2  # the number of those, which come first
_BLOCK = 4096  # points whose densities are worked out together, within the cache


class StudentTMixture(NamedTuple):
    """A mixture of Student t distributions on the line, as a density on the cube.

    Attributes:
        shapes: The location and scale of each component.
        shares: Their weights.
        periodic_offset: Where each periodic coordinate is cut open.
        link: The map of each coordinate to the line, where the components lie.
    """

    shapes: tuple[Ellipsoid, ...]
    shares: np.ndarray
    periodic_offset: np.ndarray
    link: Link

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points of the cube, grouped by component."""
        size, freedom = len(self.periodic_offset), _degrees_of_freedom(len(self.periodic_offset))
        noise = rng.standard_normal((count, size))
        noise *= np.sqrt(freedom / rng.chisquare(freedom, count))[:, None]
        groups = np.split(noise, np.cumsum(rng.multinomial(count, self.shares))[:-1])
        z = np.concatenate([s.centre + y @ s.axes for s, y in zip(self.shapes, groups)])
        return geometry.rotate(self.link.to_cube(z), self.periodic_offset)

    def log_density(self, positions: np.ndarray) -> np.ndarray:
        blocks = np.split(positions, range(_BLOCK, len(positions), _BLOCK))
        return np.concatenate([self._log_density(block) for block in blocks])

    def nearest_components(self, positions: np.ndarray) -> np.ndarray:
        """The fitted component that is most likely to have drawn each point."""
        terms, _ = _log_terms(self.shapes, self.shares, self._on_line(positions))
        return terms[_DEFENSIVE:].argmax(0) + _DEFENSIVE

    def component(self, index: int) -> StudentTMixture:
        return self._replace(shapes=(self.shapes[index],), shares=np.ones(1))

    def fit_ellipsoid(self, positions: np.ndarray) -> Ellipsoid:
        return geometry.fit_ellipsoid(self._on_line(positions))

    def with_components(
        self, shapes: Sequence[Ellipsoid], share: float = ADDED_SHARE
    ) -> StudentTMixture:
        """The mixture with a few more components, each with `share` beside 1 for the old ones."""
        shares = np.r_[self.shares, np.full(len(shapes), share)]
        return self._replace(shapes=(*self.shapes, *shapes), shares=shares / shares.sum())

    def _on_line(self, positions: np.ndarray) -> np.ndarray:
        return self.link.to_line(geometry.rotate(positions, -self.periodic_offset))

    def _log_density(self, positions: np.ndarray) -> np.ndarray:
        z = self._on_line(positions)
        terms, _ = _log_terms(self.shapes, self.shares, z)
        top = terms.max(0)
        return top + np.log(np.exp(terms - top).sum(0)) - self.link.log_jacobian(z).sum(1)


def fit(
    positions: np.ndarray, levels: np.ndarray, periodic: tuple[bool, ...], link: Link
) -> StudentTMixture:
    """Fit a mixture by EM, with as many components as the size of the sample supports.

    Args:
        positions: (n, size), equally weighted.
        levels: (n,). Their log likelihoods, which tell apart modes that share a centre.
        periodic: Which coordinates wrap round.
        link: The coordinates to fit in.
    """
    (n, size), offset = positions.shape, geometry.periodic_offset_of(positions, periodic)
    z = link.to_line(geometry.rotate(positions, -offset))
    parameters = (size + 1) * (size + 2) // 2
    groups = _groups(z, levels, int(np.clip(n / (3 * parameters), 1, MAX_COMPONENTS)))
    shapes = [geometry.fit_ellipsoid(z[group]) for group in groups]
    shares = np.array([len(group) for group in groups]) / n
    for _ in range(EM_STEPS if len(shapes) > 1 else 0):
        shapes, shares = _em_step(shapes, shares, z)
    wide = geometry.fit_ellipsoid(z).scale(1 + 1 / math.sqrt(size))
    prior = geometry.from_covariance(np.zeros(size), link.variance * np.eye(size))
    shares = np.r_[WIDE_SHARE, PRIOR_SHARE, shares * (1 - WIDE_SHARE - PRIOR_SHARE)]
    return StudentTMixture((wide, prior, *shapes), shares, offset, link)


def _degrees_of_freedom(size: int) -> float:
    """More in more dimensions, where heavy tails waste more draws."""
    return 5 + size / 3


def _log_terms(
    shapes: Sequence[Ellipsoid], shares: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By component and point: the log of share times density, and 1 + distance^2 / freedom."""
    size = z.shape[1]
    freedom = _degrees_of_freedom(size)
    power = (freedom + size) / 2
    scale = math.lgamma(power) - math.lgamma(freedom / 2) - size / 2 * math.log(freedom * math.pi)
    log_scales = scale + np.log(shares) - np.array([shape.log_det for shape in shapes])
    distances = 1 + np.array([shape.distances(z) for shape in shapes]) / freedom
    return log_scales[:, None] - power * np.log(distances), distances


def _groups(z: np.ndarray, levels: np.ndarray, limit: int) -> list[np.ndarray]:
    """Divide the rows into groups, each time by the cut that most reduces their volumes."""
    min_count, serial = 2 * z.shape[1] + 5, itertools.count()

    def spread(rows: np.ndarray) -> float:
        return len(rows) * geometry.fit_ellipsoid(z[rows]).log_det

    def best_cut(rows: np.ndarray) -> tuple[float, int, list[np.ndarray]]:
        """The change in spread from the best cut, and the parts that it leaves."""
        sides = (geometry.cut_in_two(x, min_count) for x in (z[rows], levels[rows, None]))
        cuts = [[rows[side], rows[~side]] for side in sides if side is not None]
        if not cuts:
            return math.inf, next(serial), [rows]
        spreads = [sum(map(spread, parts)) for parts in cuts]
        return min(spreads) - spread(rows), next(serial), cuts[int(np.argmin(spreads))]

    heap = [best_cut(np.arange(len(z)))]
    while len(heap) < limit and heap[0][0] < math.inf:
        for part in heapq.heappop(heap)[2]:
            heapq.heappush(heap, best_cut(part))
    return [np.concatenate(parts) for _, _, parts in heap]


def _em_step(
    shapes: list[Ellipsoid], shares: np.ndarray, z: np.ndarray
) -> tuple[list[Ellipsoid], np.ndarray]:
    """A step of EM. A component's old shape counts as a few points, so none collapses."""
    terms, distances = _log_terms(shapes, shares, z)
    responsibilities = np.exp(terms - terms.max(0))
    responsibilities /= responsibilities.sum(0)
    prior_count, moved = z.shape[1] + 2.0, []
    weights = responsibilities / distances * (1 + z.shape[1] / _degrees_of_freedom(z.shape[1]))
    for shape, weight in zip(shapes, weights):
        rows = np.flatnonzero(weight > 0.002)
        offsets, total = z[rows] - shape.centre, weight[rows].sum() + prior_count
        shift = weight[rows] @ offsets / total
        scatter = (offsets.T * weight[rows]) @ offsets + prior_count * shape.axes.T @ shape.axes
        covariance = scatter / total - np.outer(shift, shift)
        moved.append(geometry.from_covariance(shape.centre + shift, covariance))
    totals = responsibilities.sum(1) + 1
    return moved, totals / totals.sum()
