"""Arrays made from a shape or a range, and the triangles of a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node, Op
from probgraph.core.graph.traversal import known_length
from probgraph.core.graph.types import INT, ShapeError, Type
from probgraph.core.primitives.casting import asarray, astype, jax_dtype, promote
from probgraph.core.primitives.elementwise import ceil, where
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import ShapeLike, as_length, broadcast_to


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., length - 1."""

    def infer(self, *inputs: Node) -> Type:
        length = known_length(inputs[0])
        return Type((length and max(length, 0),), INT)

    def lower(self, node: Node, *args: Any) -> Any:
        return lax.iota(jax_dtype(node), node.shape[0])

    def evaluate(self, node: Node, *args: Any) -> Any:
        return np.arange(node.shape[0])

    def size_operands(self, node: Node) -> Sequence[Node]:
        return node.inputs


def arange(
    start: ArrayLike, stop: ArrayLike = None, step: ArrayLike = 1, dtype: DTypeLike | None = None
) -> Node:
    """Evenly spaced values from `start` up to, but without, `stop`."""
    counts_up = stop is None and isinstance(step, int) and step == 1
    start, stop, step = promote(*((0, start) if stop is None else (start, stop)), step)
    if start.ndim or stop.ndim or step.ndim:
        raise ShapeError(f"arange takes scalars, but got {start}, {stop} and {step}.")
    if not counts_up:
        step = require(step, step != 0, "the step of arange cannot be zero")
    if start.type.is_inexact:
        positions = Iota()(as_length(astype(ceil((stop - start) / step), INT)))
        return asarray(start + step * astype(positions, start.dtype), dtype)
    if counts_up:
        return asarray(Iota()(as_length(stop)), dtype)
    return asarray(start + step * Iota()(as_length(-((start - stop) // step))), dtype)


def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """An array with every entry equal to `fill_value`."""
    value = as_node(fill_value)
    return broadcast_to(astype(value, value.dtype if dtype is None else dtype), shape)


def zeros(shape: ShapeLike, dtype: DTypeLike = "float64") -> Node:
    """An array of zeros."""
    return full(shape, 0.0, dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = "float64") -> Node:
    """An array of ones."""
    return full(shape, 1.0, dtype)


def full_like(a: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """`fill_value` in the shape and dtype of `a`."""
    a = as_node(a)
    return full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def zeros_like(a: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """Zeros in the shape and dtype of `a`."""
    return full_like(a, 0, dtype)


def ones_like(a: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """Ones in the shape and dtype of `a`."""
    return full_like(a, 1, dtype)


def eye(N: ArrayLike, M: ArrayLike = None, k: ArrayLike = 0, dtype: DTypeLike = "float64") -> Node:
    """An N by M matrix with ones on the k-th diagonal."""
    return astype(arange(N)[:, None] + k == arange(N if M is None else M), dtype)


def tril(m: ArrayLike, k: ArrayLike = 0) -> Node:
    """Zero the entries above the k-th diagonal of the last two axes."""
    m = as_node(m)
    return where(_diagonal_numbers(m) <= k, m, m.dtype.type(0))


def triu(m: ArrayLike, k: ArrayLike = 0) -> Node:
    """Zero the entries below the k-th diagonal of the last two axes."""
    m = as_node(m)
    return where(_diagonal_numbers(m) >= k, m, m.dtype.type(0))


def _diagonal_numbers(m: Node) -> Node:
    if not m.ndim:
        raise ShapeError(f"A triangle is cut from a matrix, not from {m}.")
    return arange(m.shape[-1]) - arange(m.shape[max(-2, -m.ndim)])[:, None]
