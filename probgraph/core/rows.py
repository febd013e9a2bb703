"""Following one axis of an array through a graph, to see what dividing it among devices costs."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from probgraph.core.node import Node
from probgraph.core.ops import small_matrices
from probgraph.core.ops.casting import Cast
from probgraph.core.ops.contraction import Contract
from probgraph.core.ops.cumulative import Cumulative
from probgraph.core.ops.identity import Identity
from probgraph.core.ops.indexing import Index, InRange, Update, array_axes, fill, known_range
from probgraph.core.ops.matrices import Solve, SolveTriangular
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.reductions import Reduction
from probgraph.core.ops.shapes import BroadcastTo, Concatenate, Reshape, SumTo, Transpose


class Fate(enum.Enum):
    """What an op does with rows that its result does not keep."""

    COMBINED = enum.auto()  # each device reduces its own, and they exchange the results
    GATHERED = enum.auto()  # it needs them all in one place


class Flow(NamedTuple):
    """Where the rows of an array go.

    Attributes:
        axes: The nodes that have those rows, each with the axis that holds them.
        gathered: The pairs (reader, operand) at which they must be brought together.
        traffic: How many entries the devices exchange, scalars aside.
    """

    axes: dict[Node, int]
    gathered: set[tuple[Node, Node]]
    traffic: int


def follow(order: Sequence[Node], source: Node, axis: int) -> Flow:
    """The flow of one axis of `source` through a sorted graph."""
    axes, gathered, exchanged = {source: axis}, set(), set()
    for node in order:
        for position, x in enumerate(node.inputs):
            if x not in axes:
                continue
            fate = _fate(node, position, axes[x])
            if fate is Fate.COMBINED:
                exchanged.add(node)
            elif fate is Fate.GATHERED or axes.setdefault(node, fate) != fate:
                gathered.add((node, x))
                exchanged.add(x)
    return Flow(axes, gathered, sum(x.size for x in exchanged if x.size > 1))


def _fate(node: Node, position: int, axis: int) -> int | Fate:
    """The axis of the result that an axis of an operand becomes, if any."""
    op, x = node.op, node.inputs[position]
    if isinstance(op, Elementwise | Cast | InRange | BroadcastTo | SumTo):
        kept = axis + node.ndim - x.ndim
        return kept if kept >= 0 and node.shape[kept] == x.shape[axis] else Fate.COMBINED
    if isinstance(op, Identity):
        return axis if position == 0 else Fate.COMBINED
    if isinstance(op, Reduction):
        return Fate.COMBINED if axis in op.axes else axis - sum(i < axis for i in op.axes)
    if isinstance(op, Contract):
        label = (op.left, op.right)[position][axis]
        return op.out.index(label) if label in op.out else Fate.COMBINED
    if isinstance(op, Transpose):
        return op.axes.index(axis)
    if isinstance(op, Concatenate | Cumulative) and op.axis != axis:
        return axis
    if isinstance(op, Reshape):
        place = math.prod(x.shape[:axis]), x.shape[axis]
        places = [(math.prod(node.shape[:i]), length) for i, length in enumerate(node.shape)]
        return places.index(place) if place in places else Fate.GATHERED
    if isinstance(op, Index | Update):
        return _indexed(node, position, axis)
    if isinstance(op, Solve | SolveTriangular) and small_matrices.is_small(node.inputs[0]):
        return axis if axis < x.ndim - 2 or (position, axis) == (1, x.ndim - 1) else Fate.GATHERED
    return Fate.GATHERED


def _indexed(node: Node, position: int, axis: int) -> int | Fate:
    writes = isinstance(node.op, Update)
    key = fill(node.op.pattern, node.inputs[1 + writes :])
    arrays, whole = array_axes(key), _whole_axes(key, node.inputs[0].shape)
    if position == 0:
        return (axis if writes else whole[axis]) if axis in whole else Fate.GATHERED
    if not writes:
        return arrays.stop - node.inputs[position].ndim + axis
    if position == 1 and axis not in arrays:
        return next((own for own, picked in whole.items() if picked == axis), Fate.GATHERED)
    return Fate.COMBINED if node.op.adds else Fate.GATHERED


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
