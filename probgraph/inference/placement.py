"""Laying a target's data out on devices: a copy for each, or a share of the observations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from probgraph.core.compile import sharding
from probgraph.core.graph.body import Body
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents
from probgraph.core.primitives.shapes import BroadcastTo
from probgraph.core.runtime import devices
from probgraph.core.runtime.xla import double_precision
from probgraph.inference import options
from probgraph.inference.results import diagnostics
from probgraph.inference.target import Evaluate, Target, TargetData

MIN_ROWS = 32
LARGE_MATRIX = 2**20  # entries, from which a matrix is worth dividing even if it is not tall


def place(target: Target, mesh: Mesh, split: str) -> Target:
    """The target with its data on the mesh.

    With `split="chains"` each device has a copy. With "data", the arrays that have a row for each
    observation are `devices.Split`, and XLA adds up the devices' shares of every sum over rows.
    The centring is always a copy.
    """
    options.choice("split", split, ("chains", "data"))
    divide = split == "data" and mesh.size > 1
    placed = distribute_data(target, mesh, divide)
    if divide and (message := _describe_shortfall(target.data.arrays, placed.data.arrays)):
        diagnostics.warn(message)
    return placed


def _describe_shortfall(arrays: Sequence[np.ndarray], placed: Sequence[Any]) -> str | None:
    """A message if less than half of the data is divided."""
    divided = sum(x.size for x, own in zip(arrays, placed) if isinstance(own, devices.Split))
    share = divided / max(sum(x.size for x in arrays), 1)
    if share >= 0.5:
        return None
    found = f"rows to divide in only {share:.0%} of the data" if divided else "no rows to divide"
    return (
        f'split="data" found {found}, so every device does {"most" if divided else "all"} of the '
        "work. The observations are few, were reduced to sufficient statistics, depend on each "
        'other as in a series, or pass through a wrapped function. Use split="chains".'
    )


def distribute_data(target: Target, mesh: Mesh, divide: bool) -> Target:
    """The target with copies of its data on the mesh, but for any rows that it can `divide`."""
    axes: dict[int, int] = {}
    if divide and isinstance(target.evaluate, Evaluate):
        body, axes = _shard_body(target.evaluate.body, mesh)
        target = target._replace(evaluate=Evaluate(body))
    with double_precision():
        arrays = tuple(
            devices.split(x, mesh, axes[i]) if i in axes else devices.to_devices(x, mesh)
            for i, x in enumerate(target.data.arrays)
        )
        return target._replace(
            data=TargetData(devices.to_devices(target.data.centring, mesh), arrays)
        )


def _shard_body(body: Body, mesh: Mesh) -> tuple[Body, dict[int, int]]:
    """The body for divided data, and the axis to divide for each array that has one."""
    order = toposort(body.outputs)
    position, _, *arrays = body.arguments
    flows = [
        sharding.propagate(order, x, axis)
        for x in arrays
        for axis, length in enumerate(x.shape)
        if length >= MIN_ROWS
    ]
    unknown = {x for x in dependents(order, [position]) if not isinstance(x.op, BroadcastTo)}
    # Leaving one array whole may spoil the case for those whose rows meet its own.
    while len(kept := _select_worthwhile(flows, unknown)) < len(flows):
        flows = kept
    chosen = _select_compatible(flows)
    axes = {flow.source: flow.axes[flow.source] for flow in chosen}
    partitioned = Body(body.arguments, sharding.partition(body.outputs, chosen, mesh))
    return partitioned, {i: axes[x] for i, x in enumerate(arrays) if x in axes}


def _select_worthwhile(
    flows: Sequence[sharding.Sharding], unknown: set[Node]
) -> list[sharding.Sharding]:
    """The flows for which the devices would exchange much less than they hold."""
    # An unknown for each row, such as the state of a series, has a gradient for each row too.
    whole = unknown.difference(*(flow.axes for flow in flows))

    def pays(flow: sharding.Sharding) -> bool:
        met = {
            x for node in flow.axes for x in node.inputs if x in whole and flow.length in x.shape
        }
        traffic = max(flow.traffic, sum(x.size for x in met))
        return flow.length >= 2 * traffic or flow.source.size >= max(LARGE_MATRIX, 8 * traffic)

    return list(filter(pays, flows))


def _select_compatible(flows: Sequence[sharding.Sharding]) -> list[sharding.Sharding]:
    """Flows that divide no array along two axes, with those of the largest arrays first."""
    chosen, layout = [], dict[Node, int]()
    for flow in sorted(flows, key=lambda x: (-x.source.size, x.traffic / x.length)):
        if all(layout.get(node, axis) == axis for node, axis in flow.axes.items()):
            chosen.append(flow)
            layout |= flow.axes
    return chosen
