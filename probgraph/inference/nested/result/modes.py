"""The separate modes of the posterior, found from the points alone.

Points are joined to their neighbours from the highest likelihood down. Two clusters that meet stay
apart if the lower peak rises well above the saddle between them (persistence-based clustering:
Chazal, Guibas, Oudot and Skraba 2013). So a ring or a curved ridge is one mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph.imports import importing
from probgraph.inference.nested.evidence import Points

NEIGHBOURS = 16
PROMINENCE = 2.5  # in log L, of a peak above the saddle that leads to a higher one
_LEFT_OUT = 1e-3  # the share of the posterior, in its lightest points, that is not searched
_MAX_POINTS, _METRIC_POINTS, _METRIC_ROUNDS = 4000, 1000, 6


class PosteriorMode(NamedTuple):
    """One peak of the posterior.

    Attributes:
        mass: Its share of the posterior.
        mass_error: The standard error of that.
        log_likelihood: The highest found in it.
        peak: The variables at that point, by name.
        members: For each of the result's points, whether it belongs to this mode.
    """

    mass: float
    mass_error: float
    log_likelihood: float
    peak: dict[str, np.ndarray]
    members: np.ndarray


def mode_labels(points: Points, weights: np.ndarray, periodic: Sequence[bool]) -> np.ndarray:
    """The number of each point's mode, from 0."""
    with importing:
        from scipy.spatial import KDTree
    rng, by_weight = np.random.default_rng(0), np.argsort(weights)
    heavy = rng.permutation(by_weight[np.cumsum(weights[by_weight]) > _LEFT_OUT])[:_MAX_POINTS]
    if len(heavy) <= 2 * NEIGHBOURS + points.position.shape[1]:
        return np.zeros(len(weights), int)
    x = _unwrap(points.position, weights, periodic)
    x = (x - x[heavy[0]]) @ _local_metric(x[heavy[:_METRIC_POINTS]])
    tree = KDTree(x[heavy])
    _, neighbours = tree.query(x[heavy], NEIGHBOURS + 1)
    clusters = _cluster_by_persistence(points.log_likelihood[heavy], neighbours)
    if not clusters.any():
        return np.zeros(len(weights), int)
    labels = clusters[tree.query(x, eps=1.0)[1]]
    labels[heavy] = clusters
    return labels


def _unwrap(position: np.ndarray, weights: np.ndarray, periodic: Sequence[bool]) -> np.ndarray:
    """Each periodic coordinate, cut open where the posterior has least mass."""
    x = position.copy()
    for i in np.flatnonzero(periodic):
        masses, edges = np.histogram(x[:, i], 32, (0, 1), weights=weights)
        x[:, i] = (x[:, i] - edges[np.argmin(masses)] - 1 / 64) % 1
    return x


def _local_metric(x: np.ndarray) -> np.ndarray:
    """A linear map under which the steps between neighbours are round.

    The covariance of the whole sample would squeeze the very directions in which modes lie apart.
    """
    with importing:
        from scipy.spatial import KDTree
    total, steps = np.eye(x.shape[1]), x - x.mean(axis=0)
    for _ in range(_METRIC_ROUNDS):
        _, sizes, axes = np.linalg.svd(steps, full_matrices=False)
        total = total @ axes.T * (sizes[0] / np.maximum(sizes, 1e-12 * sizes[0]))
        y = (x - x[0]) @ total
        near = KDTree(y).query(y, 5)[1][:, 1:]
        steps = (y[near] - y[:, None]).reshape(-1, x.shape[1])
        # As directions, so that the sparse outskirts count no more than the core.
        steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), np.finfo(float).tiny)
    return total


def _cluster_by_persistence(level: np.ndarray, near: np.ndarray) -> np.ndarray:
    """The number of each point's cluster. `near` lists each point's neighbours, nearest first."""
    links = [list(row) for row in near.tolist()]
    for i, row in enumerate(near.tolist()):
        for j in row:
            links[j].append(i)
    parent: dict[int, int] = {}  # leads from each point that was reached to the top of its cluster
    size: dict[int, int] = {}

    def top(i: int) -> int:
        while parent[i] != i:
            parent[i] = parent[parent[i]]
            i = parent[i]
        return i

    for i in np.argsort(-level, kind="stable").tolist():
        tops = list(dict.fromkeys(top(j) for j in links[i] if j in parent))
        highest = max(tops, key=level.__getitem__, default=i)
        parent[i] = tops[0] if tops else i
        size[parent[i]] = size.get(parent[i], 0) + 1
        for other in tops:
            is_slight = level[other] - level[i] < PROMINENCE or size[other] < NEIGHBOURS / 2
            if other != highest and is_slight:
                parent[other] = highest
                size[highest] += size[other]
    return np.unique([top(i) for i in range(len(level))], return_inverse=True)[1]
