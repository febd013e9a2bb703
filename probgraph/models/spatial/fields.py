"""Gaussian Markov random fields on a map, with densities that are sums of squares over its edges.

W holds the weights of neighbours, and the diagonal D their sum for each area.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.checks import ArrayLike
from probgraph.models.spatial.precision import Factorisation, eigenvalues


class IntrinsicField(dist.Distribution):
    """A scaled ICAR field, plus an independent level for each connected component of the map.

        log p(u) = -½ Σ_edges s w (u[i] - u[j])² - ½ Σ_components (Σ u)² / size + constant

    The levels make it proper, and `centre` takes them out again, which leaves exactly the ICAR
    field that sums to zero in each component. An island is all level, and keeps it: N(0, 1).

    Args:
        weights: W.
        scaled: If false, u is multiplied by √s, so that its field has the precision D - W.

    Attributes:
        scaling: For each area, its component's s. That is the geometric mean of the variances
            under (D - W)⁺ (Sørbye and Rue 2014), or 1 for an island (Freni-Sterrantino et al.
            2018).
    """

    support = dist.constraints.real_vector

    def __init__(self, weights: sparse.csr_array, scaled: bool = True) -> None:
        self._edges, degrees = sparse.triu(weights, format="coo"), weights.sum(1)
        self._component = component = connected_components(weights)[1].astype(int)
        _, roots, self._sizes = np.unique(component, return_index=True, return_counts=True)
        self._joined, size = np.flatnonzero(degrees), self._sizes[component]
        # Tying one area of each component to zero gives a generalised inverse G of D - W. With P
        # as the centring, (D - W)⁺ = P G P, and its determinant follows by the matrix-tree theorem.
        ties = np.where(degrees[roots] > 0, degrees[roots], 1)
        diagonal = degrees + np.bincount(roots, ties, len(degrees))
        self._tied = sparse.diags_array(diagonal) - weights
        factors = Factorisation(self._tied)
        row_means = factors.solve(1 / size)
        variances = factors.variances() - 2 * row_means + self._means(row_means)
        self.scaling = np.exp(self._means(np.log(np.where(degrees, variances, 1))))
        log_det = factors.log_pivots.sum() + np.log(self._sizes / ties).sum()
        log_det += (self._sizes - 1) @ np.log(self.scaling[roots])
        self._unit = np.ones(len(degrees)) if scaled else np.sqrt(self.scaling)
        self._log_height = log_det / 2 - np.log(math.sqrt(2 * math.pi) * self._unit).sum()
        self._level_scales = np.sqrt(self._sizes) * self._unit[roots]
        super().__init__()

    def centre(self, u: Node) -> Node:
        """The field, less the mean of each component that is not an island."""
        if len(self._sizes) == 1:
            return u - pg.mean(u)
        return u.at[self._joined].add(-self._levels(u, self._joined))

    def _event_shape(self) -> tuple[int]:
        return (len(self._component),)

    def _log_prob(self, x: Node) -> Node:
        i, j = self._edges.row.astype(int), self._edges.col.astype(int)
        steps = (
            np.sqrt(self._edges.data * self.scaling[i]) / self._unit[i] * (x[..., i] - x[..., j])
        )
        levels = self._sums(x) / self._level_scales
        return self._log_height - (pg.sum(pg.square(steps), -1) + pg.sum(pg.square(levels), -1)) / 2

    def _sample(self, rng: Any, shape: tuple[Any, ...]) -> Node:
        noise, white = (dist.Normal(0, 1).sample(rng, shape + self.event_shape) for _ in range(2))
        tied = _on_host(functools.partial(_correlate, self._tied), noise) / np.sqrt(self.scaling)
        return (tied + self._levels(white - tied)) * self._unit

    def _means(self, x: np.ndarray) -> np.ndarray:
        return (np.bincount(self._component, x) / self._sizes)[self._component]

    def _sums(self, x: Node) -> Node:
        if len(self._sizes) == 1:
            return pg.sum(x, -1, keepdims=True)
        return pg.zeros((*x.shape[:-1], len(self._sizes))).at[..., self._component].add(x)

    def _levels(self, x: Node, areas: Any = ...) -> Node:
        return (self._sums(x) / self._sizes)[..., self._component[areas]]


class ProperField(dist.Distribution):
    """The CAR field N(0, (D - rho W)⁻¹), for -1 < rho < 1. An island is N(0, 1).

    Its log determinant is Σ log D + Σ log(1 - rho λ), over the eigenvalues λ of D⁻¹ W.
    """

    rho = dist.Parameter(dist.constraints.interval(-1, 1))
    support = dist.constraints.real_vector

    def __init__(self, weights: sparse.csr_array, rho: ArrayLike) -> None:
        self._weights, degrees = weights, weights.sum(1)
        self._islands, self._degrees = np.flatnonzero(degrees == 0), np.where(degrees, degrees, 1)
        root = sparse.diags_array(self._degrees**-0.5)
        self._eigenvalues = eigenvalues(sparse.csr_array(root @ weights @ root)).clip(-1, 1)
        super().__init__(rho)

    def _event_shape(self) -> tuple[int]:
        return (len(self._degrees),)

    def _log_prob(self, x: Node) -> Node:
        edges = sparse.triu(self._weights, format="coo")
        a, b = (np.sqrt(edges.data / 2) * x[..., end.astype(int)] for end in (edges.row, edges.col))
        squares = (1 + self.rho) * pg.sum(pg.square(a - b), -1)
        squares += (1 - self.rho) * pg.sum(pg.square(a + b), -1)
        if len(self._islands):
            squares += pg.sum(pg.square(x[..., self._islands]), -1)
        log_det = pg.sum(pg.log1p(-self.rho * self._eigenvalues))
        return (np.log(self._degrees / (2 * math.pi)).sum() + log_det - squares) / 2

    def _sample(self, rng: Any, shape: tuple[Any, ...]) -> Node:
        noise = dist.Normal(0, 1).sample(rng, shape + self.event_shape)
        return _on_host(self._correlate, noise, self.rho)

    def _correlate(self, noise: np.ndarray, rho: np.ndarray) -> np.ndarray:
        return _correlate(sparse.diags_array(self._degrees) - float(rho) * self._weights, noise)


def _correlate(precision: sparse.sparray, noise: np.ndarray) -> np.ndarray:
    return Factorisation(precision).correlate(noise)


def _on_host(function: Any, noise: Node, *parameters: Node) -> Node:
    return pg.wrap_numpy(function, noise.shape, thread_safe=True)(noise, *parameters)
