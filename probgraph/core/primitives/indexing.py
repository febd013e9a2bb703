"""NumPy's indexing, and updates at an index. An index out of range is never clamped."""

from __future__ import annotations

import enum
import functools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.leaves import as_node, constant
from probgraph.core.graph.node import (
    ArrayLike,
    BatchContext,
    Batched,
    Collective,
    Failure,
    Node,
    Op,
    PortableOp,
    broadcast_axis,
)
from probgraph.core.graph.traversal import known_length, known_value, rebuild, transform
from probgraph.core.graph.types import (
    INT,
    Axes,
    Shape,
    Type,
    broadcast_types,
    normalise_axes,
    shapes_agree,
)
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import arange, full_like, zeros_like
from probgraph.core.primitives.elementwise import masked, where
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import (
    as_length,
    broadcast_to,
    expand_dims,
    moveaxis,
    reshape,
)
from probgraph.core.runtime.hoisting import traced_constant
from probgraph.core.runtime.xla import is_serial

_OUT_OF_RANGE = "index {} is out of range for an axis of length {}"
_MASK_MISFITS = "a mask of length {} indexes an axis of length {}"
_COPIES, _MIN_REPEATS = 4, 16  # see `_sum_by_position`


class Slot(enum.Enum):
    """In an index pattern, the place of the next operand."""

    OPERAND = enum.auto()


class Span(NamedTuple):
    """A slice in an index pattern. Each bound is None, an int or an operand."""

    start: int | Slot | None
    stop: int | Slot | None
    step: int | Slot | None


# Each entry is a Span, an operand with positions, None for a new axis, or an empty Ellipsis.
Pattern = tuple[Any, ...]


def fill(pattern: Pattern, operands: Sequence[Any]) -> tuple[Any, ...]:
    """The Python index that a pattern stands for."""
    remaining = iter(operands)

    def entry(item: Any) -> Any:
        if isinstance(item, Span):
            return slice(*map(entry, item))
        return next(remaining) if item is Slot.OPERAND else item

    return tuple(map(entry, pattern))


@dataclass(frozen=True)
class InRange(PortableOp):
    """Positions counted from the front, checked against an axis length as soon as both are known.

    A position that is out of range stays so.
    """

    label = "indexing"

    def infer(self, *inputs: Node) -> Type:
        length = None if inputs[1].ndim else known_length(inputs[1])  # in a batch they may differ
        if length is not None and (positions := known_value(inputs[0])) is not None:
            self.check(positions, length)
        return Type(inputs[0].type.shape, INT)

    @staticmethod
    def check(positions: np.ndarray, length: int) -> None:
        outside = positions[(positions < -length) | (positions >= length)]
        if outside.size:
            raise IndexError(_OUT_OF_RANGE.format(outside[0], length))

    def failure(self, node: Node) -> Failure | None:
        positions, length = node.inputs
        if node.is_constant and not length.ndim:
            return None
        outside = (positions >= length) | (positions < -length)
        return Failure(outside, IndexError, _OUT_OF_RANGE, (positions, length))

    def compute(self, xp: Any, node: Node, *args: Any) -> Any:
        positions, length = args
        return xp.where((positions < 0) & (positions >= -length), positions + length, positions)

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(inputs[0].full(batch.length), *(x.aligned(node.ndim) for x in inputs[1:]))

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return broadcast_axis(node, position, axis)


@dataclass(frozen=True)
class Checked(PortableOp):
    """Constant positions, which were checked on the host, after they have become an argument."""

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def compute(self, xp: Any, node: Node, *args: Any) -> Any:
        return args[0]

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return axis


@dataclass(frozen=True)
class Nonzero(Op):
    """The positions of a mask's true entries, one row per axis. The mask sets the size."""

    def infer(self, *inputs: Node) -> Type:
        mask, *lengths = inputs
        indexed = tuple(map(known_length, lengths))
        if not shapes_agree(mask.type.shape, indexed):
            raise IndexError(f"a mask of shape {mask.type.shape} indexes axes of shape {indexed}")
        value = known_value(mask)
        return Type((mask.ndim, None if value is None else int(value.sum())), INT)

    def lower(self, node: Node, *args: Any) -> Any:
        return traced_constant(np.asarray(known_value(node)))

    def evaluate(self, node: Node, *args: Any) -> Any:
        return np.nonzero(args[0])

    def size_operands(self, node: Node) -> Sequence[Node]:
        return node.inputs[:1]


@dataclass(frozen=True)
class Index(Op):
    """`x[key]`. The inputs are `x` and the operands of the pattern."""

    pattern: Pattern
    moves_entries = True

    def infer(self, *inputs: Node) -> Type:
        x, *operands = inputs
        return x.type.with_shape(_indexed_shape(x.type.shape, fill(self.pattern, operands)))

    def lower(self, node: Node, *args: Any) -> Any:
        key = static_key(self.pattern, node.inputs[1:], args[1:])
        if (window := find_window(key, args[0].shape)) is not None:
            return lax.reshape(window.read(args[0]), node.shape)
        if not args[0].size:  # any position is out of range, which JAX refuses to trace
            return lax.full(node.shape, 0, args[0].dtype)
        return jnp.asarray(args[0]).at[key].get(**_access(node.inputs[1:]))

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0][fill(self.pattern, args[1:])]

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        x, *operands = node.inputs
        return [Update(self.pattern, adds=True)(zeros_like(x), g, *operands)]

    def size_operands(self, node: Node) -> Sequence[Node]:
        return _bounds(fill(self.pattern, node.inputs[1:]))

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        x, *operands = inputs
        rows = batch.length if x.batched else None
        key, found, wanted = _batch_key(self.pattern, node.inputs[1:], operands, rows)
        return moveaxis(x.node[key], found, wanted)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        key = fill(self.pattern, node.inputs[1:])
        if position == 0:
            return _whole_axes(key, node.inputs[0].shape).get(axis, Collective.ALL_GATHER)
        return array_axes(key).stop - node.inputs[position].ndim + axis


@dataclass(frozen=True)
class Update(Op):
    """A copy of `x` with `x[key]` set to, or increased by, a value of the same shape."""

    pattern: Pattern
    adds: bool
    moves_entries = True

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def lower(self, node: Node, *args: Any) -> Any:
        x, value, *operands = args
        key = static_key(self.pattern, node.inputs[2:], operands)
        if (window := find_window(key, x.shape)) is not None and x.dtype != bool:
            return window.write(x, value, self.adds)
        if not x.size:
            return x
        is_crowded = x.ndim == value.ndim == len(key) == 1 and len(value) >= _MIN_REPEATS * len(x)
        if self.adds and is_crowded and x.dtype.kind == "f" and is_serial():
            return x + _sum_by_position(key[0], value, len(x))
        target = jnp.asarray(x).at[key]
        add = target.max if x.dtype == bool else target.add  # booleans add as in NumPy, by "or"
        return (add if self.adds else target.set)(value, **_access(node.inputs[2:]))

    def evaluate(self, node: Node, *args: Any) -> Any:
        result, key = args[0].copy(), fill(self.pattern, args[2:])
        if self.adds:
            np.add.at(result, key, args[1])
        else:
            result[key] = args[1]
        return result

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        _, value, *operands = node.inputs
        picked = Index(self.pattern)(g, *operands)
        if self.adds:
            return [g, picked]
        if any(x.ndim for x in operands):  # of several writes to one place, one survives
            writers = reshape(arange(value.size), value.shape)
            survivors = self(full_like(g, -1, INT), writers, *operands)
            picked = masked(Index(self.pattern)(survivors, *operands) == writers, picked)
        return [self(g, zeros_like(value), *operands), picked]

    def size_operands(self, node: Node) -> Sequence[Node]:
        return _bounds(fill(self.pattern, node.inputs[2:]))

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        x, value, *operands = inputs
        key, found, wanted = _batch_key(self.pattern, node.inputs[2:], operands, batch.length)
        target, rows = (
            x.full(batch.length).at[key],
            moveaxis(value.full(batch.length), wanted, found),
        )
        return target.add(rows) if self.adds else target.set(rows)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        key, gather = fill(self.pattern, node.inputs[2:]), Collective.ALL_GATHER
        whole = _whole_axes(key, node.shape)
        if position == 0:
            return axis if axis in whole else gather
        if position == 1 and axis not in array_axes(key):
            return next((own for own, picked in whole.items() if picked == axis), gather)
        return Collective.ALL_REDUCE if self.adds else gather


def _batch_key(
    pattern: Pattern, originals: Sequence[Node], operands: Sequence[Batched], rows: Any
) -> tuple[tuple[Any, ...], list[int], list[int]]:
    """A key for the whole batch, and the moves of axes that give its result the batch first.

    `rows` is the batch's length, or None if the array that is indexed has no batch axis.
    """
    own = array_axes(fill(pattern, originals))
    key = fill(pattern, [x.aligned(len(own)) for x in operands])
    if not any(x.batched for x in operands):
        key = (slice(None), *key)
        return key, [*array_axes(key)], [axis + 1 for axis in own]
    if rows is not None:
        key = (Batched(arange(rows)).aligned(len(own)), *key)
    return key, [*array_axes(key)], [0, *(axis + 1 for axis in own)]


def _whole_axes(key: tuple[object, ...], shape: Sequence[int]) -> dict[int, int]:
    """For each axis of x that `x[key]` takes whole, the axis that it becomes."""
    arrays, own = array_axes(key), iter(range(len(shape)))
    picked = (i for i in range(len(key) + len(arrays)) if i not in arrays)
    whole = {}
    for item in key:
        if isinstance(item, slice):
            before, after = next(own), next(picked)
            if known_range(item, shape[before]) == range(shape[before]):
                whole[before] = after
        elif item is not Ellipsis:
            next(picked if item is None else own)
    return whole


def _bounds(key: tuple[Any, ...]) -> list[Node]:
    spans = [(item.start, item.stop, item.step) for item in key if isinstance(item, slice)]
    return [bound for span in spans for bound in span if isinstance(bound, Node)]


def known_range(span: slice, length: int | None) -> range | None:
    """The positions that a slice picks from an axis, if they are known."""
    if length is None or not all(bound.is_constant for bound in _bounds((span,))):
        return None
    bounds = span.start, span.stop, span.step
    return range(length)[slice(*(known_length(n) if isinstance(n, Node) else n for n in bounds))]


def array_axes(key: tuple[Any, ...]) -> range:
    """The axes of `x[key]` that come from the key's arrays of positions.

    As in NumPy, they go to the front unless the arrays stand side by side.
    """
    places = [i for i, item in enumerate(key) if isinstance(item, Node)]
    if not places:
        return range(0)
    apart = places[-1] - places[0] >= len(places)
    first = 0 if apart else sum(item is not Ellipsis for item in key[: places[0]])
    return range(first, first + max(key[i].ndim for i in places))


def _indexed_shape(shape: Shape, key: tuple[Any, ...]) -> Shape:
    lengths = iter(shape)
    kept: list[int | None] = []
    for item in key:
        if item is None:
            kept.append(1)
        elif isinstance(item, slice):
            picked = known_range(item, next(lengths))
            kept.append(None if picked is None else len(picked))
        elif isinstance(item, Node):
            next(lengths)
    arrays = broadcast_types(*(item.type.shape for item in key if isinstance(item, Node)))
    first = array_axes(key).start
    return (*kept[:first], *arrays, *kept[first:])


def static_key(pattern: Pattern, operands: Sequence[Node], args: Sequence[Any]) -> tuple[Any, ...]:
    """The index with its constant scalars as ints, and `args` for the other operands."""
    pairs = zip(operands, args)
    return fill(pattern, [known_length(x) if x.is_constant and not x.ndim else a for x, a in pairs])


def _access(operands: Sequence[Node]) -> dict[str, Any]:
    """Constant positions were checked on the host; with others, a bad read gives NaN."""
    is_checked = all(x.is_constant or isinstance(x.op, Checked) for x in operands)
    return {"mode": "promise_in_bounds" if is_checked else "fill", "wrap_negative_indices": False}


def mark_checked(outputs: Sequence[Node], constants: Container[Node]) -> list[Node]:
    """Wrap these constants in `Checked` where they are positions, so that no read needs a mask."""

    def mark(_: Node, node: Node) -> Node:
        if not isinstance(node.op, Index | Update):
            return node
        first = 1 if isinstance(node.op, Index) else 2
        positions = [Checked()(x) if x in constants else x for x in node.inputs[first:]]
        return rebuild(node, [*node.inputs[:first], *positions])

    return transform(outputs, mark)


def _sum_by_position(positions: Any, values: Any, length: int) -> Any:
    """The sum of the values at each position. One that is out of range is dropped.

    Rows of a table are often sorted by group, and each addition would wait for the one before it.
    So successive rows go to different copies of the sum.
    """
    copy = lax.iota(int, len(positions)) & (_COPIES - 1)
    places = lax.clamp(-1, positions.astype(int), length) * _COPIES + copy
    sums = jnp.zeros(length * _COPIES, values.dtype).at[places]
    return sums.add(values, mode="drop", wrap_negative_indices=False).reshape(length, -1).sum(1)


def as_positions(item: Any) -> Node:
    node = constant(item, INT) if isinstance(item, list) and not item else as_node(item)
    if node.type.is_inexact or (node.dtype == bool and not node.ndim):
        raise IndexError(f"An index must be integers, a slice or a boolean array, not {node}.")
    return node


def _parse(x: Node, key: Any) -> tuple[Pattern, list[Node]]:
    """Split a Python index into a pattern that covers every axis, and its operands."""
    items = [
        item if item is None or item is Ellipsis or isinstance(item, slice) else as_positions(item)
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    ellipses = sum(item is Ellipsis for item in items)
    used = sum(isinstance(item, slice) for item in items) + sum(
        item.ndim if item.dtype == bool else 1 for item in items if isinstance(item, Node)
    )
    if used > x.ndim or ellipses > 1:
        raise IndexError(f"Too many indices for {x}.")
    operands: list[Node] = []
    lengths = map(as_length, x.shape)

    def bound(value: Any) -> int | Slot | None:
        if value is None:
            return None
        if (length := known_length(node := as_length(value))) is not None:
            return length
        operands.append(node)
        return Slot.OPERAND

    def entries(item: Any) -> Iterator[Any]:
        if item is None or (item is Ellipsis and used == x.ndim):
            yield item
        elif item is Ellipsis:
            for _ in range(x.ndim - used):
                yield from entries(slice(None))
        elif isinstance(item, slice):
            next(lengths)
            yield Span(bound(item.start), bound(item.stop), bound(item.step))
        elif item.dtype == bool:
            operands.extend(Nonzero()(item, *(next(lengths) for _ in range(item.ndim))))
            yield from [Slot.OPERAND] * item.ndim
        else:
            operands.append(InRange()(astype(item, INT), next(lengths)))
            yield Slot.OPERAND

    if not ellipses and used < x.ndim:
        items.append(Ellipsis)
    return tuple(entry for item in items for entry in entries(item)), operands


def index(x: Node, key: Any) -> Node:
    """`x[key]`, with NumPy's basic and advanced indexing."""
    pattern, operands = _parse(x, key)
    if all(item is Ellipsis or item == Span(None, None, None) for item in pattern):
        return x
    return Index(pattern)(x, *operands)


class Updater:
    """`x.at[key]`, which offers copies of `x` that are changed at `key`."""

    def __init__(self, x: Node, key: Any = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> Updater:
        return Updater(self._x, key)

    def set(self, value: ArrayLike) -> Node:
        """A copy with `value` at the key."""
        return self._update(value, adds=False)

    def add(self, value: ArrayLike) -> Node:
        """A copy with `value` added at the key. Repeated positions add up."""
        return self._update(value, adds=True)

    def _update(self, value: ArrayLike, adds: bool) -> Node:
        # Promote both, since casting the value to the array's dtype could lose part of it.
        (x, value), key = promote(self._x, value), self._key
        if isinstance(key, Node) and key.dtype == bool and not value.ndim:
            Nonzero()(key, *map(as_length, x.shape[: key.ndim]))  # checks the known lengths
            for own, length in zip(key.shape, x.shape):  # `where` would stretch a length of one
                key = require(key, own == length, _MASK_MISFITS, own, length)
            mask = expand_dims(key, range(key.ndim, x.ndim))
            return where(mask, x + value if adds else value, x)
        pattern, operands = _parse(x, key)
        value = broadcast_to(value, Index(pattern)(x, *operands).shape)
        return Update(pattern, adds)(x, value, *operands)


def flip(m: ArrayLike, axis: Axes = None) -> Node:
    """Reverse the order of entries along the given axes, or along all."""
    m = as_node(m)
    axes = normalise_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else None) for i in range(m.ndim))]


class FixedWindow(NamedTuple):
    """A block whose place is known when compiling: a range on each axis."""

    ranges: list[range]

    def read(self, x: Any) -> Any:
        return lax.slice(x, *zip(*((r.start, r[-1] + 1, r.step) for r in self.ranges)))

    def write(self, x: Any, value: Any, adds: bool) -> Any:
        block = lax.reshape(value, list(map(len, self.ranges)))
        padding = [(r.start, n - r[-1] - 1, r.step - 1) for r, n in zip(self.ranges, x.shape)]
        padded = lax.pad(block, np.zeros((), x.dtype), padding)
        if adds:
            return lax.add(x, padded)
        return lax.select(lax.pad(lax.full(block.shape, True), np.False_, padding), padded, x)


class MovingWindow(NamedTuple):
    """A block at computed positions. Out of range, a read gives NaN and a write does nothing."""

    starts: list[Any]
    sizes: list[int]
    inside: Any

    def read(self, x: Any) -> Any:
        block = self._block(x)
        missing = np.nan if np.issubdtype(x.dtype, np.inexact) else 0
        return lax.select(self.inside, block, lax.full_like(block, missing))

    def write(self, x: Any, value: Any, adds: bool) -> Any:
        old, new = self._block(x), lax.reshape(value, self.sizes)
        block = lax.select(self.inside, lax.add(old, new) if adds else new, old)
        return lax.dynamic_update_slice(x, block, self.starts, allow_negative_indices=False)

    def _block(self, x: Any) -> Any:
        return lax.dynamic_slice(x, self.starts, self.sizes, allow_negative_indices=False)


def find_window(key: tuple[Any, ...], shape: tuple[int, ...]) -> FixedWindow | MovingWindow | None:
    """The one block that the key picks, if it runs forwards and is not empty.

    A block is lowered to slices. A gather or a scatter would do, but is slower, and can stop XLA
    from making a loop one kernel.
    """
    items = [item for item in key if item is not None and item is not Ellipsis]
    if not items or 0 in shape or any(getattr(item, "ndim", 0) for item in items):
        return None
    moving = {axis: i for axis, i in enumerate(items) if not isinstance(i, int | slice)}
    ranges = [
        range(1) if axis in moving else range(n)[i] if isinstance(i, slice) else range(i, i + 1)
        for axis, (i, n) in enumerate(zip(items, shape))
    ]
    if not all(r and r.step > 0 for r in ranges):
        return None
    if not moving:
        return FixedWindow(ranges)
    if any(r.step > 1 for r in ranges):
        return None
    inside = [(i >= 0) & (i < shape[axis]) for axis, i in moving.items()]
    starts = [moving.get(axis, r.start) for axis, r in enumerate(ranges)]
    return MovingWindow(starts, list(map(len, ranges)), functools.reduce(lax.bitwise_and, inside))
