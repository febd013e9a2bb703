"""Following one axis of an array through a graph, to see what dividing it among devices costs."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.traversal import known_length, rebuild
from probgraph.core.graph.types import Type
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.cumulative import Cumulative
from probgraph.core.primitives.identity import Identity, Output
from probgraph.core.primitives.indexing import Index, InRange, Update, array_axes, fill, known_range
from probgraph.core.primitives.linalg import small_matrices
from probgraph.core.primitives.linalg.matrices import Solve, SolveTriangular
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, SumTo, Transpose
from probgraph.core.runtime import devices


class Fate(enum.Enum):
    """What an op does with rows that its result does not keep."""

    COMBINED = enum.auto()  # each device reduces its own, and they exchange the results
    GATHERED = enum.auto()  # it needs them all in one place


class Flow(NamedTuple):
    """Where the rows of an array go.

    Attributes:
        source: That array.
        axes: The nodes that have those rows, each with the axis that holds them.
        gathered: The pairs (reader, operand) at which they must be brought together.
        scattered: The updates that add them up by group, each with their axis in its value.
        traffic: How many entries the devices exchange, scalars aside.
    """

    source: Node
    axes: dict[Node, int]
    gathered: set[tuple[Node, Node]]
    scattered: dict[Node, int]
    traffic: int

    @property
    def length(self) -> int:
        return self.source.shape[self.axes[self.source]]


def follow(order: Sequence[Node], source: Node, axis: int) -> Flow:
    """The flow of one axis of `source` through a sorted graph."""
    return _follow(order, {source: axis})


def _follow(order: Sequence[Node], sources: Mapping[Node, int]) -> Flow:
    axes, gathered, scattered, exchanged = dict(sources), set(), {}, set()
    loops: dict[Node, dict[int, int]] = {}
    traffic = 0
    for node in order:
        held = {position: axes[x] for position, x in enumerate(node.inputs) if x in axes}
        if held and isinstance(node.op, Loop) and (found := _through_loop(node, held)):
            loops[node], traffic = found[0], traffic + found[1]
            continue
        if isinstance(node.op, Output) and node.op.position in loops.get(node.inputs[0], {}):
            axes[node] = loops[node.inputs[0]][node.op.position]
        for position, axis in held.items():
            x, fate = node.inputs[position], _fate(node, position, axis)
            if fate is Fate.COMBINED:
                exchanged.add(node)
                if isinstance(node.op, Update):
                    last = x.ndim if position == 1 else array_axes(_key(node)).stop
                    scattered[node] = last - x.ndim + axis
            elif fate is Fate.GATHERED or axes.setdefault(node, fate) != fate:
                gathered.add((node, x))
                exchanged.add(x)
    traffic += sum(x.size for x in exchanged if x.size > 1)
    return Flow(next(iter(sources)), axes, gathered, scattered, traffic)


def _through_loop(loop: Node, held: Mapping[int, int]) -> tuple[dict[int, int], int] | None:
    """For a loop whose steps keep the rows apart, their axis in each result, and its traffic.

    `held` gives their axis in the inputs that have them, by position.
    """
    op, order = loop.op, toposort(loop.op.body.outputs)
    arguments = *loop.inputs[:2], *op.body.arguments  # level with the inputs
    _, _, states, items = op.split_inputs(arguments)
    updates, ys, _ = op.split_outputs(op.body.outputs)
    inside = {arguments[i]: axis - (arguments[i] in set(items)) for i, axis in held.items()}
    if min(inside.values()) < 0:  # a row for each step
        return None
    while True:
        flow = _follow(order, inside)
        reached = {x: flow.axes[y] for x, y in zip(states, updates) if y in flow.axes}
        is_turned = any(inside.get(x, axis) != axis for x, axis in reached.items())
        if flow.gathered or flow.scattered or is_turned:
            return None
        if reached.keys() <= inside.keys():
            break
        inside |= reached
    results = {i: inside[x] for i, x in enumerate(states) if x in inside}
    results |= {i: flow.axes[y] + 1 for i, y in enumerate(ys, len(states)) if y in flow.axes}
    return results, flow.traffic * (known_length(loop.inputs[0]) or 1)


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
    if isinstance(op, Solve | SolveTriangular):
        is_batch = axis < x.ndim - 2 and small_matrices.is_small(node.inputs[0])
        return axis if is_batch or (position, axis) == (1, x.ndim - 1) else Fate.GATHERED
    return Fate.GATHERED


def _key(node: Node) -> tuple[object, ...]:
    return fill(node.op.pattern, node.inputs[1 + isinstance(node.op, Update) :])


def _indexed(node: Node, position: int, axis: int) -> int | Fate:
    writes, key = isinstance(node.op, Update), _key(node)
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


def partitioned(outputs: Sequence[Node], flows: Sequence[Flow], mesh: Mesh) -> list[Node]:
    """The same values, written so that XLA moves no more of the rows than the flows say."""
    gathered = {pair for flow in flows for pair in flow.gathered}
    scattered = {node: axis for flow in flows for node, axis in flow.scattered.items()}
    axes = {node: axis for flow in flows for node, axis in flow.axes.items()}
    new: dict[Node, Node] = {}
    for node in toposort(outputs):
        inputs = [_Gather(mesh)(new[x]) if (node, x) in gathered else new[x] for x in node.inputs]
        if node in scattered:
            inputs[1:] = _evened(node, inputs[1:], scattered[node], mesh)
        if isinstance(node.op, Solve | SolveTriangular) and axes.get(node) == node.ndim - 1:
            wide = _Pad(node.ndim - 1, devices.padded_count(node.shape[-1], mesh))(inputs[1])
            new[node] = _ByColumns(node.op, mesh, node.type)(inputs[0], wide)
        else:
            new[node] = rebuild(node, inputs)
    return [new[node] for node in outputs]


def _evened(update: Node, inputs: Sequence[Node], axis: int, mesh: Mesh) -> list[Node]:
    """An update's value and positions, with zeros added. XLA would gather uneven positions."""
    value, *positions = inputs
    rows, back = value.shape[axis], array_axes(_key(update)).stop - axis
    length = devices.padded_count(rows, mesh)
    return [_Pad(axis, length)(value)] + [
        _Pad(x.ndim - back, length)(x) if x.ndim >= back and x.shape[-back] == rows else x
        for x in positions
    ]


@dataclass(frozen=True)
class _Pad(Op):
    """Zeros at the end of an axis, as the one primitive that XLA keeps local to each device."""

    axis: int
    length: int
    foldable = False

    def infer(self, *inputs: Node) -> Type:
        shape = inputs[0].shape
        return inputs[0].type.with_shape(
            (*shape[: self.axis], self.length, *shape[self.axis + 1 :])
        )

    def lower(self, node: Node, *args: Any) -> Any:
        widths = [(0, after - before, 0) for before, after in zip(args[0].shape, node.shape)]
        return lax.pad(args[0], np.zeros((), args[0].dtype), widths)


@dataclass(frozen=True)
class _ByColumns(Op):
    """A solve in which each device takes its own padded columns. XLA would gather them."""

    solve: Solve | SolveTriangular
    mesh: Mesh
    type: Type
    foldable = False

    def infer(self, *inputs: Node) -> Type:
        return self.type

    def lower(self, node: Node, *args: Any) -> Any:
        whole, own = (devices.along(self.mesh, axis).spec for axis in (None, node.ndim - 1))
        solve = jax.shard_map(
            self.solve.apply, mesh=self.mesh, in_specs=(whole, own), out_specs=own, check_vma=False
        )
        return lax.slice_in_dim(solve(*args), 0, node.shape[-1], axis=-1)


@dataclass(frozen=True)
class _Gather(Op):
    """Its operand, whole on every device. Left alone, XLA may gather it at each step of a loop."""

    mesh: Mesh

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def lower(self, node: Node, *args: Any) -> Any:
        return devices.held(args[0], self.mesh)
