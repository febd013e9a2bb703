"""Ops that read a shape or rearrange entries. Lengths are operands, so they may be symbolic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import lax

from probgraph.core.graph.leaves import as_node, constant
from probgraph.core.graph.node import (
    ArrayLike,
    BatchContext,
    Batched,
    Collective,
    Node,
    Op,
    PortableOp,
    broadcast_axis,
    intern,
)
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import known_length
from probgraph.core.graph.types import (
    INT,
    Shape,
    ShapeError,
    Type,
    broadcast_types,
    common_length,
    normalise_axes,
    normalise_axis,
)
from probgraph.core.primitives.casting import Cast, promote
from probgraph.core.primitives.elementwise import where
from probgraph.core.primitives.pointwise import broadcast_value

# One length or a sequence of them, each an int or an integer scalar node.
ShapeLike = Any


class ToShape(Op):
    """The base of ops that take an array, and then the lengths of their result."""

    moves_entries = True

    def __call__(self, *inputs: Node) -> Node:
        x, *lengths = inputs
        unchanged = len(lengths) == x.ndim and all(
            new is Dim(axis)(x) or (old is not None and known_length(new) == old)
            for axis, (old, new) in enumerate(zip(x.type.shape, lengths))
        )
        return x if unchanged else intern(self, inputs)

    def infer(self, *inputs: Node) -> Type:
        x, *lengths = inputs
        return x.type.with_shape(self.check(x.type.shape, tuple(map(known_length, lengths))))

    def check(self, old: Shape, new: Shape) -> Shape:
        """The result's shape, given the one that was asked for."""
        raise NotImplementedError

    def size_operands(self, node: Node) -> Sequence[Node]:
        return node.inputs[1:]


@dataclass(frozen=True)
class Reshape(ToShape):
    def check(self, old: Shape, new: Shape) -> Shape:
        error = ShapeError(f"an array of shape {old} cannot take the shape {new}")
        if new.count(-1) > 1 or any(n is not None and n < -1 for n in new):
            raise error
        if None in old + new:
            return tuple(None if n == -1 else n for n in new)
        size, rest = (math.prod(n for n in s if n is not None and n >= 0) for s in (old, new))
        if size != rest if -1 not in new else (rest == 0 or size % rest):
            raise error
        return tuple(size // rest if n == -1 else n for n in new)

    def lower(self, node: Node, *args: Any) -> Any:
        return lax.reshape(args[0], node.shape)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0].reshape(node.shape)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [reshape(g, node.inputs[0].shape)]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return _reshape_rows(inputs[0].node, node, inputs[1:], batch)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        x = node.inputs[position]
        place = math.prod(x.shape[:axis]), x.shape[axis]
        places = [(math.prod(node.shape[:i]), length) for i, length in enumerate(node.shape)]
        return places.index(place) if place in places else Collective.ALL_GATHER


@dataclass(frozen=True)
class BroadcastTo(ToShape):
    def check(self, old: Shape, new: Shape) -> Shape:
        if any(n is not None and n < 0 for n in new):
            raise ShapeError(f"a length cannot be negative, but the shape is {new}")
        pairs = zip(reversed(old), reversed(new))
        if len(old) > len(new) or any(n is not None and m not in (None, 1, n) for m, n in pairs):
            raise ShapeError(f"shape {old} does not broadcast to {new}")
        return new

    def lower(self, node: Node, *args: Any) -> Any:
        return broadcast_value(args[0], node.shape)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return np.broadcast_to(args[0], node.shape)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [sum_to(g, node.inputs[0].shape)]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        x, *lengths = inputs
        return broadcast_to(x.aligned(node.ndim), (batch.length, *(n.node for n in lengths)))

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return broadcast_axis(node, position, axis)


@dataclass(frozen=True)
class SumTo(ToShape, PortableOp):
    """The transpose of broadcasting. Which axes it sums may be known only at call time."""

    def check(self, old: Shape, new: Shape) -> Shape:
        BroadcastTo().check(new, old)
        return new

    @staticmethod
    def axes(node: Node) -> tuple[int, ...]:
        old = node.inputs[0].shape
        new = (None,) * (len(old) - node.ndim) + node.shape
        return tuple(axis for axis, (m, n) in enumerate(zip(old, new)) if m != n)

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        total = xp.any if node.dtype == bool else xp.sum
        return total(args[0], self.axes(node)).astype(args[0].dtype).reshape(node.shape)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [broadcast_to(g, node.inputs[0].shape)]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        x, row = inputs[0].node, [n.node for n in inputs[1:]]
        summed = sum_to(x, (batch.length, *[1] * (x.ndim - 1 - len(row)), *row))
        return _reshape_rows(summed, node, inputs[1:], batch)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return broadcast_axis(node, position, axis)


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]
    moves_entries = True

    def infer(self, *inputs: Node) -> Type:
        (x,) = inputs
        if len(self.axes) != x.ndim:
            raise ShapeError(f"axes {self.axes} are not an ordering of {x.ndim} axes")
        return x.type.with_shape(x.type.shape[axis] for axis in self.axes)

    def lower(self, node: Node, *args: Any) -> Any:
        return lax.transpose(args[0], self.axes)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0].transpose(self.axes)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [transpose(g, np.argsort(self.axes).tolist())]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return Transpose((0, *(axis + 1 for axis in self.axes)))(inputs[0].node)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return self.axes.index(axis)


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int
    moves_entries = True

    def infer(self, *inputs: Node) -> Type:
        if len({x.ndim for x in inputs}) > 1:
            raise ShapeError("the arrays must have the same number of axes")
        shape = [
            (None if None in lengths else sum(lengths))
            if axis == self.axis
            else common_length(lengths, f"the arrays' axes {axis}")
            for axis, lengths in enumerate(zip(*(x.type.shape for x in inputs)))
        ]
        return Type(tuple(shape), inputs[0].dtype, all(x.type.weak for x in inputs))

    def lower(self, node: Node, *args: Any) -> Any:
        return lax.concatenate(args, self.axis)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return np.concatenate(args, self.axis)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        edges = itertools.accumulate((x.shape[self.axis] for x in node.inputs), initial=0)
        return [
            g[(slice(None),) * self.axis + (slice(start, stop),)] if needed else None
            for (start, stop), needed in zip(itertools.pairwise(edges), wanted)
        ]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return Concatenate(self.axis + 1)(*(x.full(batch.length) for x in inputs))

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return Collective.ALL_GATHER if axis == self.axis else axis


def _reshape_rows(x: Node, like: Node, lengths: Sequence[Batched], batch: BatchContext) -> Node:
    # A known length stands in for -1, which an empty batch would leave open.
    row = [n.node if known is None else known for n, known in zip(lengths, like.type.shape)]
    return reshape(x, (batch.length, *row))


def as_length(length: Any) -> Node:
    """An int or an integer scalar node, as a size operand."""
    node = as_node(length)
    if node.ndim or node.dtype.kind not in "iu":
        raise TypeError(f"A length must be a whole number, not {length!r}.")
    return Cast(INT, weak=True)(node)


def as_lengths(shape: ShapeLike) -> list[Node]:
    """A shape as a list of size operands."""
    is_sequence = isinstance(shape, Sequence) or getattr(shape, "ndim", 0) > 0
    return [as_length(n) for n in (shape if is_sequence else [shape])]


def shape(a: ArrayLike) -> tuple[Any, ...]:
    """For each axis its length: an int if it is known, and otherwise a scalar node."""
    a = as_node(a)
    return tuple(Dim(axis)(a) if n is None else n for axis, n in enumerate(a.type.shape))


def reshape(a: ArrayLike, shape: ShapeLike) -> Node:
    """The same entries in another shape, in which one length may be -1."""
    return Reshape()(as_node(a), *as_lengths(shape))


def ravel(a: ArrayLike) -> Node:
    """All the entries as a vector."""
    a = as_node(a)
    return a if a.ndim == 1 else reshape(a, a.size)


def expand_dims(a: ArrayLike, axis: int | Sequence[int]) -> Node:
    """Insert axes of length one."""
    a = as_node(a)
    ndim = a.ndim + np.size(axis)
    new, old = normalise_axes(axis, ndim), iter(a.shape)
    return reshape(a, [1 if i in new else next(old) for i in range(ndim)])


def broadcast_to(array: ArrayLike, shape: ShapeLike) -> Node:
    """Repeat an array to fill a shape."""
    return BroadcastTo()(as_node(array), *as_lengths(shape))


def sum_to(array: Node, shape: ShapeLike) -> Node:
    """Sum the axes along which an array of `shape` would be broadcast. Booleans give `any`."""
    return SumTo()(array, *as_lengths(shape))


def may_be_broadcast(x: Node, node: Node) -> bool:
    """Whether the elementwise `node` could have a larger shape than its operand `x`."""
    if x.type.shape != node.type.shape:
        return True
    unknown = [axis - x.ndim for axis, n in enumerate(x.type.shape) if n is None]
    others = [other.type.shape for other in node.inputs if other is not x]
    return any(len(shape) >= -axis and shape[axis] != 1 for axis in unknown for shape in others)


def broadcast_shapes(*shapes: ShapeLike) -> tuple[Any, ...]:
    """The shape to which these shapes broadcast."""
    operands = [as_lengths(shape) for shape in shapes]
    static = broadcast_types(*(tuple(map(known_length, lengths)) for lengths in operands))
    result: list[Any] = list(static)
    for axis in range(-len(static), 0):
        if static[axis] is None:
            lengths = dict.fromkeys(s[axis] for s in operands if len(s) >= -axis)
            result[axis], *others = (n for n in lengths if not n.is_constant)
            for other in others:
                result[axis] = where(result[axis] == 1, other, result[axis])
    return tuple(result)


def broadcast_arrays(*args: ArrayLike) -> list[Node]:
    """The arrays, each broadcast to their common shape."""
    common = broadcast_shapes(*map(shape, args))
    return [broadcast_to(x, common) for x in args]


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Node:
    """Reorder the axes; by default, reverse them."""
    a = as_node(a)
    order = tuple(reversed(range(a.ndim))) if axes is None else normalise_axes(axes, a.ndim)
    return a if order == tuple(range(a.ndim)) else Transpose(order)(a)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Node:
    """Exchange two axes."""
    a = as_node(a)
    i, j = normalise_axis(axis1, a.ndim), normalise_axis(axis2, a.ndim)
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


def moveaxis(a: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Node:
    """Move axes to new places, keeping the order of the others."""
    a = as_node(a)
    sources, places = normalise_axes(source, a.ndim), normalise_axes(destination, a.ndim)
    if len(sources) != len(places):
        raise ShapeError(f"Axes {source} need as many destinations, but got {destination}.")
    moved = dict(zip(places, sources))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[i] if i in moved else next(others) for i in range(a.ndim)])


def concatenate(arrays: Sequence[ArrayLike], axis: int | None = 0) -> Node:
    """Join arrays along an axis that they have. With `axis=None` they are flattened first."""
    if len(arrays) == 0:
        raise ValueError("There must be at least one array to join.")
    nodes = promote(*(arrays if axis is not None else map(ravel, arrays)))
    op = Concatenate(normalise_axis(axis or 0, nodes[0].ndim))
    return op(*nodes) if len(nodes) > 1 else nodes[0]


def stack(arrays: Sequence[ArrayLike], axis: int = 0) -> Node:
    """Join arrays of one shape along a new axis."""
    return concatenate([expand_dims(x, axis) for x in arrays], axis)


@as_node.register(list | tuple)
def _list_as_node(value: Sequence[Any]) -> Node:
    """A list is stacked if it holds nodes, or pandas objects whose labels must be kept."""
    is_plain = not any(isinstance(x, Node) or hasattr(x, "iloc") for x in jax.tree.leaves(value))
    return constant(value) if is_plain else stack(value)
