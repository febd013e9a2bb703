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
from probgraph.inference.nested.geometry import Link, Shape

MOST_COMPONENTS = 32
EM_STEPS = 3
WIDE_SHARE, PRIOR_SHARE = 0.02, 0.005  # of the draws, for the two defensive components
JOINED_SHARE = 0.03
_DEFENSIVE = 2  # they come first
_BLOCK = 4096  # points whose densities are worked out together, within the cache


class Mixture(NamedTuple):
    """A density on the cube.

    Attributes:
        shapes: The location and scale of each component.
        shares: Their weights.
        seam: Where the periodic coordinates are opened.
        link: The map of each coordinate to the line, where the components lie.
    """

    shapes: tuple[Shape, ...]
    shares: np.ndarray
    seam: np.ndarray
    link: Link

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points of the cube, grouped by component."""
        size, freedom = len(self.seam), _freedom(len(self.seam))
        noise = rng.standard_normal((count, size))
        noise *= np.sqrt(freedom / rng.chisquare(freedom, count))[:, None]
        groups = np.split(noise, np.cumsum(rng.multinomial(count, self.shares))[:-1])
        z = np.concatenate([s.centre + y @ s.axes for s, y in zip(self.shapes, groups)])
        return geometry.turned(self.link.to_cube(z), self.seam)

    def log_density(self, positions: np.ndarray) -> np.ndarray:
        blocks = np.split(positions, range(_BLOCK, len(positions), _BLOCK))
        return np.concatenate([self._log_density(block) for block in blocks])

    def owners(self, positions: np.ndarray) -> np.ndarray:
        """The fitted component that is most likely to have drawn each point."""
        terms, _ = _log_terms(self.shapes, self.shares, self._on_line(positions))
        return terms[_DEFENSIVE:].argmax(0) + _DEFENSIVE

    def part(self, index: int) -> Mixture:
        return self._replace(shapes=(self.shapes[index],), shares=np.ones(1))

    def shape_of(self, positions: np.ndarray) -> Shape:
        return geometry.shape_of(self._on_line(positions))

    def joined(self, shapes: Sequence[Shape], share: float = JOINED_SHARE) -> Mixture:
        """The mixture with a few more components, each with `share` beside 1 for the old ones."""
        shares = np.r_[self.shares, np.full(len(shapes), share)]
        return self._replace(shapes=(*self.shapes, *shapes), shares=shares / shares.sum())

    def _on_line(self, positions: np.ndarray) -> np.ndarray:
        return self.link.to_line(geometry.turned(positions, -self.seam))

    def _log_density(self, positions: np.ndarray) -> np.ndarray:
        z = self._on_line(positions)
        terms, _ = _log_terms(self.shapes, self.shares, z)
        top = terms.max(0)
        return top + np.log(np.exp(terms - top).sum(0)) - self.link.log_slope(z).sum(1)


def fit(
    positions: np.ndarray, levels: np.ndarray, periodic: tuple[bool, ...], link: Link
) -> Mixture:
    """A mixture over a sample, with as many components as the sample can pay for.

    Args:
        positions: (n, size), equally weighted.
        levels: (n,). Their log likelihoods, which tell apart modes that share a centre.
        periodic: Which coordinates wrap round.
        link: The coordinates to fit in.
    """
    (n, size), seam = positions.shape, geometry.seam_of(positions, periodic)
    z = link.to_line(geometry.turned(positions, -seam))
    parameters = (size + 1) * (size + 2) // 2
    groups = _groups(z, levels, int(np.clip(n / (3 * parameters), 1, MOST_COMPONENTS)))
    shapes = [geometry.shape_of(z[group]) for group in groups]
    shares = np.array([len(group) for group in groups]) / n
    for _ in range(EM_STEPS if len(shapes) > 1 else 0):
        shapes, shares = _improved(shapes, shares, z)
    wide = geometry.shape_of(z).scaled(1 + 1 / math.sqrt(size))
    prior = geometry.shape_from(np.zeros(size), link.variance * np.eye(size))
    shares = np.r_[WIDE_SHARE, PRIOR_SHARE, shares * (1 - WIDE_SHARE - PRIOR_SHARE)]
    return Mixture((wide, prior, *shapes), shares, seam, link)


def _freedom(size: int) -> float:
    """Heavy tails waste more draws in more dimensions."""
    return 5 + size / 3


def _log_terms(
    shapes: Sequence[Shape], shares: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By component and point: the log of share times density, and 1 + distance^2 / freedom."""
    size = z.shape[1]
    freedom = _freedom(size)
    power = (freedom + size) / 2
    scale = math.lgamma(power) - math.lgamma(freedom / 2) - size / 2 * math.log(freedom * math.pi)
    heights = scale + np.log(shares) - np.array([shape.log_det for shape in shapes])
    remoteness = 1 + np.array([shape.distances(z) for shape in shapes]) / freedom
    return heights[:, None] - power * np.log(remoteness), remoteness


def _groups(z: np.ndarray, levels: np.ndarray, most: int) -> list[np.ndarray]:
    """Rows in groups, made by cutting whichever group that shrinks most, again and again."""
    fewest, serial = 2 * z.shape[1] + 5, itertools.count()

    def spread(rows: np.ndarray) -> float:
        return len(rows) * geometry.shape_of(z[rows]).log_det

    def offer(rows: np.ndarray) -> tuple[float, int, list[np.ndarray]]:
        """The change in spread from the best cut, and the parts that it leaves."""
        sides = (geometry.cut_in_two(x, fewest) for x in (z[rows], levels[rows, None]))
        cuts = [[rows[side], rows[~side]] for side in sides if side is not None]
        if not cuts:
            return math.inf, next(serial), [rows]
        spreads = [sum(map(spread, parts)) for parts in cuts]
        return min(spreads) - spread(rows), next(serial), cuts[int(np.argmin(spreads))]

    offers = [offer(np.arange(len(z)))]
    while len(offers) < most and offers[0][0] < math.inf:
        for part in heapq.heappop(offers)[2]:
            heapq.heappush(offers, offer(part))
    return [np.concatenate(parts) for _, _, parts in offers]


def _improved(
    shapes: list[Shape], shares: np.ndarray, z: np.ndarray
) -> tuple[list[Shape], np.ndarray]:
    """A step of EM. A component's old shape counts as a few points, so none collapses."""
    terms, remoteness = _log_terms(shapes, shares, z)
    claims = np.exp(terms - terms.max(0))
    claims /= claims.sum(0)
    inertia, moved = z.shape[1] + 2.0, []
    pulls = claims / remoteness * (1 + z.shape[1] / _freedom(z.shape[1]))
    for shape, claim in zip(shapes, pulls):
        rows = np.flatnonzero(claim > 0.002)
        offsets, total = z[rows] - shape.centre, claim[rows].sum() + inertia
        shift = claim[rows] @ offsets / total
        scatter = (offsets.T * claim[rows]) @ offsets + inertia * shape.axes.T @ shape.axes
        covariance = scatter / total - np.outer(shift, shift)
        moved.append(geometry.shape_from(shape.centre + shift, covariance))
    totals = claims.sum(1) + 1
    return moved, totals / totals.sum()
