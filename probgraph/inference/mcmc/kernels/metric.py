"""The metric, as a linear map x = A z under which the posterior is nearly a unit sphere.

    A = diag(scale) (I + U' diag(stretch - 1) U),   with orthonormal rows U.

The inverse mass matrix is A A'. No rows make it diagonal, and `size` rows make it dense.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from probgraph.core.primitives.contraction import serial_matvec
from probgraph.inference.traced import read

MATRIX_SIZE = 32  # up to this size, multiplying by A itself is cheaper than by its factors
MAX_DENSE_SIZE = 512  # the largest size at which a dense metric is chosen unasked
MAX_LOW_RANK = 64  # the most directions in a low-rank metric


class Metric(NamedTuple):
    """The map A, on the host. Its methods act on the last axis of their argument."""

    scale: np.ndarray  # (size,)
    directions: np.ndarray  # (rank, size)
    stretch: np.ndarray  # (rank,)

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> Metric:
        return cls(scale, np.empty((0, len(scale))), np.empty(0))

    @property
    def rank(self) -> int:
        return len(self.stretch)

    @property
    def log_det(self) -> float:
        """log |det A|."""
        return float(np.log(self.scale).sum() + np.log(self.stretch).sum())

    @property
    def form(self) -> str:
        if self.rank == 0:
            return "unit" if np.all(self.scale == 1) else "diagonal"
        return "dense" if self.rank == len(self.scale) else "low_rank"

    def colour(self, z: np.ndarray) -> np.ndarray:
        """A z."""
        return self.scale * self._stretch(z, 1)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `colour`."""
        return self._stretch(x / self.scale, -1)

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """A' g: the gradient with respect to z."""
        return self._stretch(self.scale * gradient, 1)

    def colour_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """The inverse of `whiten_gradient`."""
        return self._stretch(gradient, -1) / self.scale

    def distance(self, other: Metric) -> float:
        """The largest factor by which the two differ, along the axes and directions of either."""
        if self is other:
            return 1.0
        ratios = [self.scale / other.scale]
        for one, two in ((self, other), (other, self)):
            if one.rank:
                ratios.append(np.linalg.norm(two.whiten(one.colour(one.directions)), axis=1))
        all_ratios = np.concatenate(ratios)
        return float(max(all_ratios.max(), 1 / all_ratios.min()))

    def _stretch(self, v: np.ndarray, power: int) -> np.ndarray:
        if self.rank == 0:
            return v
        return v + (v @ self.directions.T * (self.stretch**power - 1)) @ self.directions


class DrawsAndGradients(NamedTuple):
    """Positions, and the gradients of the log density there, as arrays of one shape."""

    positions: np.ndarray
    gradients: np.ndarray

    def take(self, index: slice | np.ndarray) -> DrawsAndGradients:
        """Index both along their first axis."""
        return DrawsAndGradients(self.positions[index], self.gradients[index])

    def whiten(self, metric: Metric) -> DrawsAndGradients:
        return DrawsAndGradients(
            metric.whiten(self.positions), metric.whiten_gradient(self.gradients)
        )

    def project(self, directions: np.ndarray) -> DrawsAndGradients:
        """The components along some orthonormal rows."""
        return DrawsAndGradients(self.positions @ directions.T, self.gradients @ directions.T)


def max_rank(size: int, form: str) -> int:
    """The most directions that a metric may have. A kernel is compiled with space for all."""
    if form in ("unit", "diagonal"):
        return 0
    if form == "dense" or (form == "auto" and size <= MAX_DENSE_SIZE):
        return size
    return min(size, MAX_LOW_RANK)


def pack(metric: Metric, capacity: int) -> np.ndarray:
    """Lay a metric out for `multiply`, in a shape that depends on its size and `capacity` alone."""
    size = len(metric.scale)
    if size <= MATRIX_SIZE:
        return metric.colour(np.eye(size))  # A', whose rows are the columns of A
    # The scale and the rank, then each direction and its stretch - 1.
    rows = np.zeros((capacity + 1, size + 1))
    rows[0] = np.append(metric.scale, metric.rank)
    rows[1 : metric.rank + 1] = np.column_stack([metric.directions, metric.stretch - 1])
    return rows


def multiply(packed: jax.Array, v: jax.Array, *, transpose: bool = False) -> jax.Array:
    """A v or A' v inside the kernel, at a cost that follows the rank in use."""
    if len(v) <= MATRIX_SIZE:
        return serial_matvec(packed, v, transpose=not transpose)

    def row(index: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        values = read(packed, index)
        return lax.slice(values, (0,), v.shape), lax.index_in_dim(values, -1, keepdims=False)

    def stretch_along(index: jax.Array, w: jax.Array) -> jax.Array:
        direction, extra = row(index + 1)
        return w + extra * lax.dot(direction, w) * direction

    def stretched(w: jax.Array) -> jax.Array:
        return lax.fori_loop(0, rank.astype(int), stretch_along, w) if len(packed) > 1 else w

    scale, rank = row(0)
    return stretched(scale * v) if transpose else scale * stretched(v)
