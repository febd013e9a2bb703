"""Running sums and products, and `prod`. The derivative of a running product is a loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from numpy.typing import DTypeLike

from probgraph.core.control_flow.tracing import loop
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Collective, Node, PortableOp
from probgraph.core.graph.types import Axes, Type, normalise_axis
from probgraph.core.primitives.creation import ones, zeros
from probgraph.core.primitives.indexing import flip
from probgraph.core.primitives.reductions import Reduction, as_sum_dtype
from probgraph.core.primitives.shapes import concatenate, moveaxis, ravel, reshape


@dataclass(frozen=True)
class Cumulative(PortableOp):
    """The base of ops that accumulate along one axis."""

    axis: int

    @classmethod
    def along(cls, a: Node, axis: int | None) -> Node:
        """Apply the op with NumPy's arguments."""
        return cls(0)(ravel(a)) if axis is None else cls(normalise_axis(axis, a.ndim))(a)

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        return getattr(xp, self.label)(args[0], self.axis, args[0].dtype)

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return type(self)(self.axis + 1)(inputs[0].node)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return Collective.ALL_GATHER if axis == self.axis else axis


class Cumsum(Cumulative):
    moves_entries = True

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [flip(self(flip(g, self.axis)), self.axis)]


class Cumprod(Cumulative):
    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        # With r[i] = g[i] + x[i+1] r[i+1], the cotangent is r[i] times the product before i.
        # Nothing is divided, so zeros do no harm.
        def step(later: Node, entry: tuple[Node, Node]) -> tuple[Node, Node]:
            r = entry[1] + later
            return entry[0] * r, r

        x, g = moveaxis(node.inputs[0], self.axis, 0), moveaxis(g, self.axis, 0)
        _, r = loop(step, zeros(x.shape[1:], x.dtype), (x, g), reverse=True)
        return [moveaxis(r * _product_before(x), 0, self.axis)]


class Prod(Reduction, PortableOp):
    identity = 1

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        return xp.prod(args[0], self.axes, args[0].dtype)

    def input_cotangent(self, g: Node, y: Node, x: Node) -> Node:
        front = range(len(self.axes))
        moved = moveaxis(x, self.axes, front)
        count = math.prod(moved.shape[: len(front)])
        flat = reshape(moved, (count, *moved.shape[len(front) :]))
        others = _product_before(flat) * flip(_product_before(flip(flat, 0)), 0)
        return g * moveaxis(reshape(others, moved.shape), front, self.axes)


def _product_before(x: Node) -> Node:
    return concatenate([ones((1, *x.shape[1:]), x.dtype), cumprod(x, 0)])[:-1]


def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Node:
    """The running sum along an axis, or of the flattened array."""
    return Cumsum.along(as_sum_dtype(a, dtype), axis)


def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Node:
    """The running product along an axis, or of the flattened array."""
    return Cumprod.along(as_sum_dtype(a, dtype), axis)


def prod(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The product over the given axes, or over all."""
    return Prod.over(as_sum_dtype(a, dtype), axis, keepdims)
