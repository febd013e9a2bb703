"""Following one axis of an array through a graph, to see what dividing it among devices costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import Collective, Node, Op, toposort
from probgraph.core.graph.traversal import known_length, rebuild
from probgraph.core.graph.types import Type
from probgraph.core.primitives.identity import Output
from probgraph.core.primitives.indexing import Update, array_axes, fill
from probgraph.core.primitives.linalg.matrices import LinearSolve
from probgraph.core.runtime import devices


class Sharding(NamedTuple):
    """What follows in a graph from dividing one axis of an array, its rows, among devices.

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


def propagate(order: Sequence[Node], source: Node, axis: int) -> Sharding:
    """Follow one axis of `source` through a sorted graph."""
    return _propagate(order, {source: axis})


def _propagate(order: Sequence[Node], sources: Mapping[Node, int]) -> Sharding:
    axes, gathered, scattered, exchanged = dict(sources), set(), {}, set()
    loops: dict[Node, dict[int, int]] = {}
    traffic = 0
    for node in order:
        divided = {position: axes[x] for position, x in enumerate(node.inputs) if x in axes}
        if divided and isinstance(node.op, Loop) and (found := _through_loop(node, divided)):
            loops[node], traffic = found[0], traffic + found[1]
            continue
        if isinstance(node.op, Output) and node.op.position in loops.get(node.inputs[0], {}):
            axes[node] = loops[node.inputs[0]][node.op.position]
        for position, axis in divided.items():
            x, kept = node.inputs[position], node.op.shard_axis(node, position, axis)
            if kept is Collective.ALL_REDUCE:
                exchanged.add(node)
                if isinstance(node.op, Update):
                    last = x.ndim if position == 1 else array_axes(_key(node)).stop
                    scattered[node] = last - x.ndim + axis
            elif kept is Collective.ALL_GATHER or axes.setdefault(node, kept) != kept:
                gathered.add((node, x))
                exchanged.add(x)
    traffic += sum(x.size for x in exchanged if x.size > 1)
    return Sharding(next(iter(sources)), axes, gathered, scattered, traffic)


def _through_loop(loop: Node, divided: Mapping[int, int]) -> tuple[dict[int, int], int] | None:
    """For a loop whose steps keep the rows apart, their axis in each result, and its traffic.

    `divided` gives their axis in the inputs that have them, by position.
    """
    op, order = loop.op, toposort(loop.op.body.outputs)
    arguments = *loop.inputs[:2], *op.body.arguments  # aligned with the inputs
    _, _, states, items = op.split_inputs(arguments)
    updates, ys, _ = op.split_outputs(op.body.outputs)
    inside = {arguments[i]: axis - (arguments[i] in set(items)) for i, axis in divided.items()}
    if min(inside.values()) < 0:  # a row for each step
        return None
    while True:
        sharding = _propagate(order, inside)
        reached = {x: sharding.axes[y] for x, y in zip(states, updates) if y in sharding.axes}
        is_turned = any(inside.get(x, axis) != axis for x, axis in reached.items())
        if sharding.gathered or sharding.scattered or is_turned:
            return None
        if reached.keys() <= inside.keys():
            break
        inside |= reached
    results = {i: inside[x] for i, x in enumerate(states) if x in inside}
    results |= {
        i: sharding.axes[y] + 1 for i, y in enumerate(ys, len(states)) if y in sharding.axes
    }
    return results, sharding.traffic * (known_length(loop.inputs[0]) or 1)


def _key(node: Node) -> tuple[object, ...]:
    return fill(node.op.pattern, node.inputs[1 + isinstance(node.op, Update) :])


def partition(outputs: Sequence[Node], shardings: Sequence[Sharding], mesh: Mesh) -> list[Node]:
    """The same values, written so that XLA moves no more of the rows than `shardings` say."""
    gathered = {pair for sharding in shardings for pair in sharding.gathered}
    scattered = {node: axis for sharding in shardings for node, axis in sharding.scattered.items()}
    axes = {node: axis for sharding in shardings for node, axis in sharding.axes.items()}
    new: dict[Node, Node] = {}
    for node in toposort(outputs):
        inputs = [_Gather(mesh)(new[x]) if (node, x) in gathered else new[x] for x in node.inputs]
        if node in scattered:
            inputs[1:] = _pad_update(node, inputs[1:], scattered[node], mesh)
        if isinstance(node.op, LinearSolve) and axes.get(node) == node.ndim - 1:
            wide = _Pad(node.ndim - 1, devices.padded_count(node.shape[-1], mesh))(inputs[1])
            new[node] = _ByColumns(node.op, mesh, node.type)(inputs[0], wide)
        else:
            new[node] = rebuild(node, inputs)
    return [new[node] for node in outputs]


def _pad_update(update: Node, inputs: Sequence[Node], axis: int, mesh: Mesh) -> list[Node]:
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

    solve: LinearSolve
    mesh: Mesh
    type: Type
    foldable = False

    def infer(self, *inputs: Node) -> Type:
        return self.type

    def lower(self, node: Node, *args: Any) -> Any:
        whole, own = (
            devices.sharding_along(self.mesh, axis).spec for axis in (None, node.ndim - 1)
        )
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
        return devices.constrain(args[0], self.mesh)
