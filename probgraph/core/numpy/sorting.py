"""Sorting, searching, and what is made of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import (
    INT,
    Axes,
    ShapeError,
    Type,
    common_length,
    normalise_axes,
    normalise_axis,
)
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import ceil, floor, isnan, where
from probgraph.core.primitives.foreign import JaxOp, NumpyOp
from probgraph.core.primitives.identity import require, results
from probgraph.core.primitives.shapes import as_length, expand_dims, moveaxis, ravel, reshape
from probgraph.core.runtime.arguments import check_choice


@dataclass(frozen=True)
class Sort(NumpyOp):
    axis: int

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def compute(self, xp: Any, *args: Any) -> Any:
        return getattr(xp, self.label)(args[0], self.axis, stable=True)


class Argsort(Sort):
    def infer(self, *inputs: Node) -> Type:
        return Type(inputs[0].type.shape, INT)


@dataclass(frozen=True)
class Searchsorted(NumpyOp):
    side: str

    def infer(self, *inputs: Node) -> Type:
        if inputs[0].ndim != 1:
            raise ShapeError("the sorted array must be a vector")
        return Type(inputs[1].type.shape, INT)

    def compute(self, xp: Any, *args: Any) -> Any:
        return xp.searchsorted(*args, self.side).astype(int)


@dataclass(frozen=True)
class Interp(NumpyOp):
    def infer(self, *inputs: Node) -> Type:
        x, knots, values = inputs
        if knots.ndim != 1 or values.ndim != 1:
            raise ShapeError("xp and fp must be vectors")
        if common_length(knots.type.shape + values.type.shape, "xp and fp") == 0:
            raise ShapeError("there must be at least one point")
        return Type(x.type.shape, x.dtype)

    def compute(self, xp: Any, *args: Any) -> Any:
        return xp.interp(*args)


@dataclass(frozen=True)
class TopK(JaxOp):
    """(x, a vector of length k) -> the values and the positions."""

    def infer(self, *inputs: Node) -> Type:
        (*batch, length), (k,) = (x.type.shape for x in inputs)
        if k is not None and length is not None and k > length:
            raise ShapeError(f"there are no {k} largest among {length} entries")
        return Type.tuple_of([inputs[0].type.with_shape((*batch, k)), Type((*batch, k), INT)])

    def apply(self, *args: Any) -> Any:
        values, positions = lax.top_k(args[0], len(args[1]))
        return values, positions.astype(int)


def _sorted_by(op: type[Sort], a: ArrayLike, axis: int | None) -> Node:
    a = ravel(a) if axis is None else as_node(a)
    return op(normalise_axis(axis or 0, a.ndim))(a)


def sort(a: ArrayLike, axis: int | None = -1) -> Node:
    """The entries in increasing order along an axis, with NaN last."""
    return _sorted_by(Sort, a, axis)


def argsort(a: ArrayLike, axis: int | None = -1) -> Node:
    """The positions that would sort an axis. Ties keep their order."""
    return _sorted_by(Argsort, a, axis)


def top_k(operand: ArrayLike, k: ArrayLike, axis: int = -1) -> tuple[Node, Node]:
    """The `k` largest entries along an axis, largest first, and their positions."""
    values, positions = results(TopK()(moveaxis(operand, axis, -1), zeros(k, bool)))
    return moveaxis(values, -1, axis), moveaxis(positions, -1, axis)


def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left") -> Node:
    """Where each of `v` would go in the sorted vector `a`."""
    check_choice("side", side, ("left", "right"))
    return Searchsorted(side)(*promote(a, v))


def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: ArrayLike = None, right: ArrayLike = None
) -> Node:
    """The broken line through the points (xp, fp), at `x`. Beyond its ends it is flat."""
    x, xp, fp = promote(x, xp, fp, inexact=True)
    y = Interp()(x, xp, fp)
    y = require(y, ~reductions.any(xp[1:] < xp[:-1]), "the xp of interp must be increasing")
    y = y if left is None else where(x < xp[0], left, y)
    return y if right is None else where(x > xp[-1], right, y)


def quantile(a: ArrayLike, q: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """Quantiles, by linear interpolation between sorted entries. The axes of `q` come first."""
    (a,), q = promote(a, inexact=True), as_node(q)
    q = require(q, reductions.all((q >= 0) & (q <= 1)), "a quantile must be from 0 to 1")
    axes = normalise_axes(axis, a.ndim)
    moved = moveaxis(a, axes, range(len(axes)))
    count, rest = math.prod(moved.shape[: len(axes)]), moved.shape[len(axes) :]
    count = require(as_length(count), count > 0, "a quantile needs at least one entry")
    rows = sort(reshape(moved, (count, *rest)), 0)
    place = q * (rows.shape[0] - 1)
    below, above = (rows[astype(whole(place), INT)] for whole in (floor, ceil))
    share = astype(place - floor(place), a.dtype)[(..., *[None] * (rows.ndim - 1))]
    between = where(share == 0, below, (1 - share) * below + share * above)
    result = where(isnan(rows[-1]), np.nan, between)
    return expand_dims(result, [q.ndim + i for i in axes]) if keepdims else result


def median(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The middle entry over the given axes, or the mean of the middle two."""
    return quantile(a, 0.5, axis, keepdims=keepdims)
