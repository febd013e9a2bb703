"""Laying a target's data out on devices: a copy for each, or a share of the observations."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax
from jax.sharding import Mesh

from probgraph.core import devices, rows
from probgraph.core.backend import double_precision
from probgraph.core.body import Body
from probgraph.core.graph import rebuild
from probgraph.core.node import Node, Op, toposort
from probgraph.core.types import Type
from probgraph.inference.diagnostics import SamplingWarning
from probgraph.inference.target import Evaluate, Target

FEWEST_ROWS = 32
LARGE = 2**20  # entries, from which a matrix is worth dividing even if it is not tall


def place(target: Target, mesh: Mesh, split: str) -> Target:
    """The target with its data on the mesh.

    With `split="chains"` each device has a copy. With "data", the arrays that have a row for each
    observation are `devices.Split`, and XLA adds up the devices' shares of every sum over rows.
    The centring is always a copy.
    """
    if split not in ("chains", "data"):
        raise ValueError(f'split must be "chains" or "data", not {split!r}.')
    divide = split == "data" and mesh.size > 1
    target = laid_out(target, mesh, divide)
    if divide and not any(isinstance(x, devices.Split) for x in target.data):
        warnings.warn(
            'split="data" found no rows to divide, so every device does all of the work. The '
            "observations are few, were reduced to sufficient statistics, or depend on each "
            'other, as in a series. Use split="chains".',
            SamplingWarning,
            stacklevel=2,
        )
    return target


def laid_out(target: Target, mesh: Mesh, divide: bool) -> Target:
    """The target with copies of its data on the mesh, but for any rows that it can `divide`."""
    axes: dict[int, int] = {}
    if divide and isinstance(target.evaluate, Evaluate):
        body, axes = _divided(target.evaluate.body, mesh)
        target = target._replace(evaluate=Evaluate(body))
    with double_precision():
        data = [
            devices.split(x, mesh, axes[i]) if i in axes else devices.placed(x, mesh)
            for i, x in enumerate(target.data)
        ]
    return target._replace(data=tuple(data))


def _divided(body: Body, mesh: Mesh) -> tuple[Body, dict[int, int]]:
    """The body for divided data, and the axis to divide for each array that has one."""
    order = toposort(body.outputs)
    chosen, layout, gathered = {}, dict[Node, int](), set()
    arrays = list(enumerate(body.arguments[1:]))[1:]  # after the position and the centring
    for i, x in sorted(arrays, key=lambda item: -item[1].size):
        flows = [rows.follow(order, x, axis) for axis, n in enumerate(x.shape) if n >= FEWEST_ROWS]
        fitting = [
            flow
            for flow in flows
            if _is_worthwhile(x, flow)
            and all(layout.get(node, axis) == axis for node, axis in flow.axes.items())
        ]
        if fitting:
            best = min(fitting, key=lambda flow: flow.traffic / x.shape[flow.axes[x]])
            chosen[i] = best.axes[x]
            layout |= best.axes
            gathered |= best.gathered
    return Body(body.arguments, _gathering(body.outputs, gathered, mesh)), chosen


def _is_worthwhile(x: Node, flow: rows.Flow) -> bool:
    """Whether the devices would exchange much less than they hold."""
    is_tall = x.shape[flow.axes[x]] >= 2 * flow.traffic
    return is_tall or x.size >= max(LARGE, 8 * flow.traffic)


def _gathering(outputs: Sequence[Node], at: set[tuple[Node, Node]], mesh: Mesh) -> list[Node]:
    """The graph with rows gathered where they must be. XLA might do it at every step of a loop."""
    new: dict[Node, Node] = {}
    for node in toposort(outputs):
        inputs = [_Gather(mesh)(new[x]) if (node, x) in at else new[x] for x in node.inputs]
        new[node] = rebuild(node, inputs)
    return [new[node] for node in outputs]


@dataclass(frozen=True)
class _Gather(Op):
    """Its operand, whole on every device."""

    mesh: Mesh

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def lower(self, node: Node, *args: Any) -> Any:
        return lax.with_sharding_constraint(args[0], devices.along(self.mesh, None))
