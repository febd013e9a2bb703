"""The geometry of points in the unit cube: ellipsoids, clusters, and maps to the real line."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probgraph.imports import importing

_MIN_EIGENVALUE = 1e-15  # the least eigenvalue of a correlation matrix that is not rounding
_CLEAR_GAP = 20.0  # within one mode, a gap scores about 1.5 times a standard exponential
Map = Callable[[np.ndarray], np.ndarray]


class Ellipsoid(NamedTuple):
    """The image of the unit ball under the affine map x = centre + y @ axes.

    Attributes:
        centre: (size,).
        axes: (size, size). Its rows lie as near to the coordinate axes as correlation lets them.
        inverse: The inverse of `axes`.
        log_det: The log determinant of `axes`.
    """

    centre: np.ndarray
    axes: np.ndarray
    inverse: np.ndarray
    log_det: float

    def distances(self, points: np.ndarray) -> np.ndarray:
        """The squared length of each point's y."""
        whitened = (points - self.centre) @ self.inverse
        return np.einsum("ij,ij->i", whitened, whitened)

    def scale(self, factor: float) -> Ellipsoid:
        log_det = self.log_det + len(self.centre) * np.log(factor)
        return Ellipsoid(self.centre, self.axes * factor, self.inverse / factor, log_det)


def fit_ellipsoid(points: np.ndarray) -> Ellipsoid:
    """The points' mean and covariance, as an ellipsoid. It is diagonal if they are too few."""
    centre = points.mean(0)
    offsets = points - centre
    covariance = offsets.T @ offsets / len(points)
    is_few = len(points) < points.shape[1] + 3
    return from_covariance(centre, np.diag(np.diag(covariance)) if is_few else covariance)


def from_covariance(centre: np.ndarray, covariance: np.ndarray) -> Ellipsoid:
    spread = np.maximum(np.sqrt(np.diag(covariance)), 1e-16 * np.abs(centre) + 1e-150)
    correlation = covariance / spread / spread[:, None]
    np.fill_diagonal(correlation, 1.0)
    variances, vectors = np.linalg.eigh(correlation)
    roots = np.sqrt(np.maximum(variances, _MIN_EIGENVALUE))
    axes, inverse = (vectors * roots) @ vectors.T, (vectors / roots) @ vectors.T
    return Ellipsoid(centre, axes * spread, inverse / spread[:, None], np.log(roots * spread).sum())


def periodic_offset_of(points: np.ndarray, periodic: tuple[bool, ...]) -> np.ndarray:
    """Where to cut open each periodic coordinate: in the widest gap. Others get 0."""
    offset = np.zeros(points.shape[1])
    for axis in np.flatnonzero(periodic):
        values = np.sort(points[:, axis])
        gaps = np.diff(values, append=values[0] + 1)
        offset[axis] = (values[gaps.argmax()] + gaps.max() / 2) % 1
    return offset


def rotate(points: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Shift points of the cube along their periodic coordinates, wrapping round."""
    return np.where(by == 0, points, (points + by) % 1) if by.any() else points


def wrap(points: np.ndarray, periodic: tuple[bool, ...], centre: float = 0.0) -> np.ndarray:
    """Bring each periodic coordinate to within half a turn of `centre`."""
    return points - np.round(points - centre) * periodic if any(periodic) else points


def standard_scores(points: np.ndarray) -> np.ndarray:
    """(size, n): each coordinate with mean 0 and variance 1."""
    n, rows = len(points), np.ascontiguousarray(points.T)
    rows = rows - rows.sum(1, keepdims=True) / n
    return rows / np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows) / n), 1e-150)[:, None]


def cut_at_gap(points: np.ndarray) -> np.ndarray | None:
    """A mask of the points on one side of a clear gap, if there is one."""
    projections, ordered, balance = _projections(points)
    gaps = np.diff(ordered) * balance
    return _side(projections, ordered, gaps) if gaps.max() > _CLEAR_GAP else None


def cut_in_two(points: np.ndarray, min_count: int) -> np.ndarray | None:
    """A mask for the cut that explains most variance (Otsu 1979), or None if too few are left."""
    if len(points) < 2 * min_count:
        return None
    projections, ordered, balance = _projections(points)
    merit = -np.cumsum(ordered[:, :-1], 1) / balance * (np.diff(ordered) > 0)
    merit[:, : min_count - 1] = merit[:, len(points) - min_count :] = 0
    return _side(projections, ordered, merit) if merit.max() > 0 else None


def clusters(points: np.ndarray, min_count: int) -> list[np.ndarray]:
    """Divide the points at clear gaps. A group of under `min_count` is not cut further."""
    found, waiting = [], [points]
    while waiting:
        group = waiting.pop()
        if len(group) >= min_count and (side := cut_at_gap(group)) is not None:
            waiting += [group[side], group[~side]]
        else:
            found.append(group)
    return found


def _projections(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Standard scores along each coordinate and the two main axes, by row, and the same sorted.

    The third array holds sqrt(left * right) for the counts on either side of each place to cut.
    """
    n, scores = len(points), standard_scores(points)
    variances, vectors = np.linalg.eigh(scores @ scores.T / n)
    principal = (vectors[:, -2:] / np.sqrt(np.maximum(variances[-2:], _MIN_EIGENVALUE))).T @ scores
    projections, left = np.concatenate([scores, principal]), np.arange(1.0, n)
    return projections, np.sort(projections), np.sqrt(left * (n - left))


def _side(projections: np.ndarray, ordered: np.ndarray, merit: np.ndarray) -> np.ndarray:
    view, place = divmod(int(merit.argmax()), merit.shape[1])
    return projections[view] <= ordered[view, place]


class Link(NamedTuple):
    """A map z(u) from the unit interval to the line, its inverse, log du/dz, and about Var z.

    Under normal priors, a likelihood that ties parameters together makes a ridge that is straight
    in probit coordinates and curved in the cube. Under uniform priors it is the other way round.
    """

    to_line: Map
    to_cube: Map
    log_jacobian: Map
    variance: float


def _inside(positions: np.ndarray) -> np.ndarray:
    return np.clip(positions, np.finfo(float).tiny, 1 - 2.0**-53)


def _logit(positions: np.ndarray) -> np.ndarray:
    inside = _inside(positions)
    return np.log(inside / (1 - inside))


def _logistic(z: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-z))


def _probit(positions: np.ndarray) -> np.ndarray:
    with importing:
        from scipy.special import ndtri
    return ndtri(_inside(positions))


def _normal_cdf(z: np.ndarray) -> np.ndarray:
    with importing:
        from scipy.special import ndtr
    return ndtr(z)


LOGIT = Link(_logit, _logistic, lambda z: -np.abs(z) - 2 * np.log(1 + np.exp(-np.abs(z))), 2.5)
PROBIT = Link(_probit, _normal_cdf, lambda z: -(z**2 + math.log(2 * math.pi)) / 2, 1.0)


def probit_gain(positions: np.ndarray) -> float:
    """How much better one Gaussian fits the points in probit coordinates, in nats for each."""
    z = PROBIT.to_line(positions)
    in_probit = fit_ellipsoid(z).log_det + PROBIT.log_jacobian(z).sum(1).mean()
    return fit_ellipsoid(positions).log_det - in_probit
