"""Taking a flow back through one node: the op's own `vjp`, and what becomes of the mask."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from probgraph.core.gradients.custom import CustomGradient
from probgraph.core.gradients.flow import Flow, flows_of
from probgraph.core.node import Node, Op
from probgraph.core.ops import reductions
from probgraph.core.ops.casting import Cast, astype
from probgraph.core.ops.contraction import Contract, Labels
from probgraph.core.ops.elementwise import add, logical_or, masked, negative, subtract
from probgraph.core.ops.identity import Identity
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.shapes import broadcast_to, expand_dims, may_be_broadcast, sum_to, transpose

Flows = list[Flow | None]


@functools.singledispatch
def pull_back(op: Op, node: Node, flow: Any, wanted: Sequence[bool]) -> Flows:
    """The flows into the inputs of `node`. For an op with several results, `flow` is a list."""
    if isinstance(flow, list):
        cotangents = [None if part is None else part.node for part in flow]
        return _within(op.vjp(node, cotangents, wanted), any_live(flow))
    if flow.live is None or flow.live.ndim == 0:
        zeroed = flow.zeroed and op.moves_entries
        return _within(op.vjp(node, flow.value, wanted), flow.live, zeroed)
    if not op.moves_entries:
        return _within(op.vjp(node, flow.node, wanted), any_live([flow]))
    # The mask moves just as the entries do.
    reached = op.vjp(node, astype(broadcast_to(flow.live, node.shape), node.dtype), wanted)
    return [
        None if g is None or count is None else Flow(g, count != 0)
        for g, count in zip(op.vjp(node, flow.node, wanted), reached)
    ]


def any_live(flows: Sequence[Flow | None]) -> Node | None:
    """Whether any entry of the flows is live, or None if that is certain."""
    masks = [flow.live for flow in flows if flow is not None]
    if any(live is None for live in masks):
        return None
    return functools.reduce(logical_or, map(reductions.any, masks))


def _within(cotangents: Sequence[Node | None], live: Node | None, zeroed: bool = False) -> Flows:
    return [flow and flow.within(live, zeroed) for flow in flows_of(cotangents)]


@pull_back.register(Identity)
@pull_back.register(Cast)
def _(op: Op, node: Node, flow: Flow, wanted: Sequence[bool]) -> Flows:
    return _within(op.vjp(node, flow.value, wanted), flow.live, flow.zeroed)


@pull_back.register
def _(op: CustomGradient, node: Node, flow: Flow, wanted: Sequence[bool]) -> Flows:
    """A user's rule may mix entries, so it gets a zeroed cotangent and no mask."""
    return [flow, *_within(op.vjp(node, flow.node, wanted)[1:], any_live([flow]))]


@pull_back.register
def _(op: Elementwise, node: Node, flow: Flow, wanted: Sequence[bool]) -> Flows:
    zeroed = flow.zeroed and op in (add, subtract, negative)
    flows = _within(op.vjp(node, flow.value, wanted), flow.live, zeroed)
    return [
        _unbroadcast(part, x) if part and may_be_broadcast(x, node) else part
        for part, x in zip(flows, node.inputs)
    ]


def _unbroadcast(flow: Flow, x: Node) -> Flow:
    if flow.live is None or flow.live.ndim == 0:
        return Flow(sum_to(flow.value, x.shape), flow.live, flow.zeroed)
    live = sum_to(broadcast_to(flow.live, flow.value.shape), x.shape)
    return Flow(sum_to(flow.node, x.shape), live)


@pull_back.register
def _(op: reductions.Reduction, node: Node, flow: Flow, wanted: Sequence[bool]) -> Flows:
    live = flow.live
    if live is not None and live.ndim:
        live = expand_dims(broadcast_to(live, node.shape), op.axes)
    return _within(
        op.vjp(node, flow.value, wanted), live, flow.zeroed and type(op) is reductions.Sum
    )


@pull_back.register
def _(op: Contract, node: Node, flow: Flow, wanted: Sequence[bool]) -> Flows:
    if flow.live is None or flow.live.ndim == 0:
        return _within(op.vjp(node, flow.value, wanted), flow.live)
    # A row that feeds dead entries alone may hold NaN, which must not reach the other operand.
    live = broadcast_to(flow.live, node.shape)
    masks = [_project(live, op.out, labels) for labels in (op.left, op.right)]
    guarded = op(*map(masked, masks, node.inputs))
    cotangents = flows_of(op.vjp(guarded, flow.node, wanted))
    return [part and part.within(mask) for part, mask in zip(cotangents, masks)]


def _project(live: Node, labels: Labels, onto: Labels) -> Node:
    """Which entries of an operand with the axes `onto` feed some live entry."""
    kept = [label for label in labels if label in onto]
    live = reductions.any(live, [i for i, label in enumerate(labels) if label not in onto])
    live = transpose(live, [kept.index(label) for label in onto if label in kept])
    return expand_dims(live, [i for i, label in enumerate(onto) if label not in kept])
