"""Ops that sort, search and interpolate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jax import lax

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import (
    INT,
    ShapeError,
    Type,
    common_length,
    normalise_axis,
)
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.foreign import JaxOp, NumpyOp
from probgraph.core.primitives.identity import results
from probgraph.core.primitives.shapes import moveaxis, ravel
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
