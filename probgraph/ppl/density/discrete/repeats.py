"""Computing each distinct entry of a table once.

A chain's table repeats a few formulas at every step, such as the log of one transition
probability. Two entries are the same if they apply the same op to the same entries.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value, transform
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.indexing import Index, InRange, array_axes
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.ppl.labels.signatures import index_items, index_key

MAX_COMPARED = 2**22  # entries of an array, beyond which the search costs too much
MAX_ROW = 2**12  # entries among which one lookup or reduction chooses, likewise
MIN_REPEATS = 4  # of each entry on average, below which looking them up saves nothing
_MOVES = (Reshape, BroadcastTo, Transpose, Index)


class _Lookup(NamedTuple):
    """An array as entries[positions], where `entries` is a vector."""

    entries: Node
    positions: np.ndarray

    def take(self, positions: np.ndarray) -> Node:
        is_all = np.array_equal(positions, np.arange(self.entries.size))
        return self.entries if is_all else self.entries[positions]


def without_repeats(outputs: Sequence[Node]) -> list[Node]:
    """Equal graphs, which compute the distinct entries of each array and look the others up."""
    lookups: dict[Node, _Lookup] = {}

    def lookup(x: Node) -> _Lookup:
        if x not in lookups:
            entries, positions = pg.ravel(x), np.arange(x.size)
            if (value := known_value(x)) is not None:
                kinds = np.unique(value.ravel(), return_inverse=True)[1]
                first, positions = _distinct([kinds, np.signbit(value.real).ravel()])  # -0 is not 0
                entries = entries[first]
            lookups[x] = _Lookup(entries, positions.reshape(x.shape))
        return lookups[x]

    def change(old: Node, node: Node) -> Node:
        arrays = node, *node.inputs
        if node.is_constant or any(x.type.parts or not x.type.is_static for x in arrays):
            return node
        if not node.ndim or not all(0 < x.size <= MAX_COMPARED for x in arrays):
            return node
        if not (found := _as_lookup(node, lookup)) or found.entries.size * MIN_REPEATS > node.size:
            return node
        if node is not old or not isinstance(node.op, _MOVES):  # else it may be a cheap broadcast
            node = found.take(found.positions)
        lookups[node] = found
        return node

    return transform(outputs, change)


def _as_lookup(node: Node, lookup: Callable[[Node], _Lookup]) -> _Lookup | None:
    """The node's distinct entries, from those of its operands, if its op is understood."""
    op, inputs = node.op, node.inputs
    if isinstance(op, _MOVES):
        if not all(x.is_constant for x in inputs[1:]):
            return _indexed(node, lookup) if isinstance(op, Index) else None
        entries, positions = lookup(inputs[0])
        return _Lookup(entries, op.evaluate(node, positions, *map(known_value, inputs[1:])))
    if isinstance(op, Concatenate):
        parts = [lookup(x) for x in inputs]
        starts = np.cumsum([0, *(x.entries.size for x in parts)])
        positions = np.concatenate(
            [x.positions + start for x, start in zip(parts, starts)], op.axis
        )
        return _Lookup(pg.concatenate([x.entries for x in parts]), positions)
    if isinstance(op, Elementwise | Cast | InRange):
        arrays = {x: lookup(x) for x in inputs if x.ndim}
        columns = [np.broadcast_to(x.positions, node.shape).ravel() for x in arrays.values()]
        first, positions = _distinct(columns)
        taken = {x: arrays[x].take(column[first]) for x, column in zip(arrays, columns)}
        return _Lookup(op(*(taken.get(x, x) for x in inputs)), positions.reshape(node.shape))
    if isinstance(op, Reduction) and inputs[0].size <= MAX_ROW * node.size:
        source = lookup(inputs[0])
        rows = np.moveaxis(source.positions, op.axes, range(len(op.axes))).reshape(-1, node.size)
        first, positions = _distinct(list(rows))
        return _Lookup(
            dataclasses.replace(op, axes=(0,))(source.take(rows[:, first])),
            positions.reshape(node.shape),
        )
    return None


def _indexed(node: Node, lookup: Callable[[Node], _Lookup]) -> _Lookup | None:
    """The same for source[positions], where an entry is known by its positions and their row."""
    source, *operands = node.inputs
    items = dict(enumerate(index_items(node)))
    keys = {axis: x for axis, x in items.items() if isinstance(x, Node) and not x.is_constant}
    lengths = [source.shape[axis] for axis in keys]
    if len(keys) != sum(not x.is_constant for x in operands) or math.prod(lengths) > MAX_ROW:
        return None
    rows = np.moveaxis(lookup(source).positions, list(keys), range(len(keys)))
    first, kinds = _distinct(list(rows.reshape(math.prod(lengths), -1)))
    table = lookup(source).take(rows.reshape(*lengths, -1)[..., first])
    kinds = kinds.reshape([1 if axis in keys else n for axis, n in enumerate(source.shape)])
    starts = [known_value(x) if x.is_constant else np.zeros(x.shape, int) for x in operands]
    after = (1,) * (node.ndim - array_axes(index_key(node)).stop)
    spread = [lookup(x).positions.reshape(x.shape + after) for x in keys.values()]
    spread.append(node.op.evaluate(node, kinds, *starts))
    columns = [np.broadcast_to(x, node.shape).ravel() for x in spread]
    first, positions = _distinct(columns)
    taken = [lookup(x).take(column[first]) for x, column in zip(keys.values(), columns)]
    return _Lookup(table[*taken, columns[-1][first]], positions.reshape(node.shape))


def _distinct(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """One row of each kind in a table of positions, and the kind of every row."""
    kinds = np.zeros(len(columns[0]), int)
    for column in columns:
        keys = kinds * (column.max() + 1) + column
        if keys.max() < 4 * len(keys):  # counting is quicker than sorting
            kinds = np.cumsum(np.bincount(keys) > 0)[keys] - 1
        else:
            kinds = np.unique(keys, return_inverse=True)[1]
    example = np.empty(kinds.max() + 1, int)
    example[kinds] = np.arange(len(kinds))
    return example, kinds
