"""Cotangents that remember which of their entries belong to a branch that was taken.

In `where(x > 0, sqrt(x), 0)` the cotangent of `sqrt` is zero at x = -4, but zero times its
derivative there is NaN. So the condition travels back with the cotangent, and is applied after
each multiplication. Testing the cotangent for zero instead would give wrong second derivatives.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.origin import attributed_to
from probgraph.core.graph.types import BOOL, Type
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Cast, astype
from probgraph.core.primitives.contraction import Contract, Labels
from probgraph.core.primitives.creation import full
from probgraph.core.primitives.custom_gradient import CustomGradient
from probgraph.core.primitives.elementwise import (
    MASK,
    add,
    logical_not,
    logical_or,
    masked,
    negative,
    subtract,
)
from probgraph.core.primitives.identity import Identity, Output, StopGradient
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import (
    broadcast_to,
    expand_dims,
    may_be_broadcast,
    sum_to,
    transpose,
)


@dataclass(frozen=True, eq=False)
class Cotangent:
    """A cotangent.

    Attributes:
        value: The cotangent where `live` holds.
        live: Booleans that broadcast to the value's shape, or None if every entry is live.
        zeroed: Whether the value is known to be zero elsewhere, so that no mask is needed.
    """

    value: Node
    live: Node | None = None
    zeroed: bool = True

    @classmethod
    def of(cls, g: Node) -> Cotangent:
        """The flow for a node, which has dead entries if a derivative rule `masked` it."""
        if g.op is not MASK:
            return cls(g)
        live, value = g.inputs
        return cls(
            broadcast_to(value, g.shape) if may_be_broadcast(value, g) else value, live, False
        )

    @property
    def node(self) -> Node:
        """The cotangent with zeros in its dead entries."""
        return self.value if self.live is None or self.zeroed else masked(self.live, self.value)

    def within(self, live: Node | None, zeroed: bool = False) -> Cotangent:
        """The same flow, dead wherever `live` does not hold."""
        if live is None:
            return self
        both = live if self.live is None or self.live is live else live & self.live
        return Cotangent(self.value, both, zeroed and self.zeroed)


def as_cotangents(cotangents: Sequence[Node | None]) -> list[Cotangent | None]:
    """The flows for what a derivative rule returned."""
    return [None if g is None else Cotangent.of(g) for g in cotangents]


def cotangent_placeholder(type: Type, has_mask: bool) -> Cotangent:
    """Placeholders for a flow that enters a body."""
    live = placeholder(Type(type.shape, BOOL)) if has_mask else None
    return Cotangent(placeholder(Type(type.shape, type.dtype)), live)


def live_entries(flow: Cotangent | None, like: Node) -> Node:
    """The mask of a flow, or of no flow at all, in the full shape of `like`."""
    if flow is None or flow.live is None:
        return full(like.shape, flow is not None)
    return broadcast_to(flow.live, like.shape)


def sum_cotangents(flows: Sequence[Cotangent]) -> Cotangent:
    """The sum of flows. An entry is live if it is live in any of them."""
    by_mask: dict[Node | None, Cotangent] = {}
    for flow in flows:
        if (other := by_mask.get(flow.live)) is not None:
            flow = Cotangent(other.value + flow.value, flow.live, other.zeroed and flow.zeroed)
        by_mask[flow.live] = flow
    if len(by_mask) == 1:
        return next(iter(by_mask.values()))
    value = functools.reduce(add, (flow.node for flow in by_mask.values()))
    masks = [live for live in by_mask if live is not None]
    if None in by_mask or any(m.op is logical_not and m.inputs[0] in by_mask for m in masks):
        return Cotangent(value)
    return Cotangent(value, _any_of(masks))


def _any_of(masks: Sequence[Node]) -> Node:
    """Their union, spelled one way, so that flows with equal masks are added before masking."""
    found = toposort(masks, stop=lambda mask: mask.op is not logical_or)
    parts = [mask for mask in found if mask.op is not logical_or]
    union = functools.reduce(logical_or, sorted(parts, key=lambda mask: mask.serial))
    # A long union is sealed, or each step of a long chain would spell all of it out again.
    return union if len(parts) < 8 else logical_not(logical_not(union))


Cotangents = list[Cotangent | None]


@functools.singledispatch
def pull_back(op: Op, node: Node, flow: Any, wanted: Sequence[bool]) -> Cotangents:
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
        None if g is None or count is None else Cotangent(g, count != 0)
        for g, count in zip(op.vjp(node, flow.node, wanted), reached)
    ]


def any_live(flows: Sequence[Cotangent | None]) -> Node | None:
    """Whether any entry of the flows is live, or None if that is certain."""
    masks = [flow.live for flow in flows if flow is not None]
    if any(live is None for live in masks):
        return None
    return functools.reduce(logical_or, map(reductions.any, masks))


def _within(
    cotangents: Sequence[Node | None], live: Node | None, zeroed: bool = False
) -> Cotangents:
    return [flow and flow.within(live, zeroed) for flow in as_cotangents(cotangents)]


@pull_back.register(Identity)
@pull_back.register(Cast)
def _(op: Op, node: Node, flow: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    return _within(op.vjp(node, flow.value, wanted), flow.live, flow.zeroed)


@pull_back.register
def _(op: CustomGradient, node: Node, flow: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    """A user's rule may mix entries, so it gets a zeroed cotangent and no mask."""
    return [flow, *_within(op.vjp(node, flow.node, wanted)[1:], any_live([flow]))]


@pull_back.register
def _(op: Elementwise, node: Node, flow: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    zeroed = flow.zeroed and op in (add, subtract, negative)
    flows = _within(op.vjp(node, flow.value, wanted), flow.live, zeroed)
    return [
        _unbroadcast(part, x) if part and may_be_broadcast(x, node) else part
        for part, x in zip(flows, node.inputs)
    ]


def _unbroadcast(flow: Cotangent, x: Node) -> Cotangent:
    if flow.live is None or flow.live.ndim == 0:
        return Cotangent(sum_to(flow.value, x.shape), flow.live, flow.zeroed)
    live = sum_to(broadcast_to(flow.live, flow.value.shape), x.shape)
    return Cotangent(sum_to(flow.node, x.shape), live)


@pull_back.register
def _(op: reductions.Reduction, node: Node, flow: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    live = flow.live
    if live is not None and live.ndim:
        live = expand_dims(broadcast_to(live, node.shape), op.axes)
    return _within(
        op.vjp(node, flow.value, wanted), live, flow.zeroed and type(op) is reductions.Sum
    )


@pull_back.register
def _(op: Contract, node: Node, flow: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    if flow.live is None or flow.live.ndim == 0:
        return _within(op.vjp(node, flow.value, wanted), flow.live)
    # A row that feeds dead entries alone may hold NaN, which must not reach the other operand.
    live = broadcast_to(flow.live, node.shape)
    masks = [_project(live, op.out, labels) for labels in (op.left, op.right)]
    guarded = op(*map(masked, masks, node.inputs))
    cotangents = as_cotangents(op.vjp(guarded, flow.node, wanted))
    return [part and part.within(mask) for part, mask in zip(cotangents, masks)]


def _project(live: Node, labels: Labels, onto: Labels) -> Node:
    """Which entries of an operand with the axes `onto` feed some live entry."""
    kept = [label for label in labels if label in onto]
    live = reductions.any(live, [i for i, label in enumerate(labels) if label not in onto])
    live = transpose(live, [kept.index(label) for label in onto if label in kept])
    return expand_dims(live, [i for i, label in enumerate(onto) if label not in kept])


def active_nodes(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The nodes of a sorted graph that can pass a gradient back to the sources."""
    active = {x for x in sources if x.type.is_inexact}
    for node in order:
        passes = node.type.is_inexact and not isinstance(node.op, StopGradient)
        if passes and not active.isdisjoint(node.inputs):
            active.add(node)
    return active


def backprop(
    seeds: Sequence[tuple[Node, Cotangent]],
    wrt: Sequence[Node],
    blocked: Set[Node] = frozenset(),
    settled: Set[Node] = frozenset(),
) -> list[Cotangent | None]:
    """The flow into each of `wrt`, or None where nothing arrives.

    Args:
        seeds: Nodes, and the flows that start from them.
        wrt: The nodes whose flows are wanted.
        blocked: Nodes that pass nothing on to their inputs.
        settled: Nodes that take their seed, and nothing from the nodes that use them.
    """
    order = toposort([node for node, _ in seeds], stop=blocked.__contains__)
    active = active_nodes(order, wrt)
    arriving: defaultdict[Node, list[Cotangent]] = defaultdict(list)
    parts: dict[Node, list[Cotangent | None]] = {}  # for the ops with several results
    found: dict[Node, Any] = {}
    for node, flow in seeds:
        arriving[node].append(flow)
    for node in reversed(order):
        if node not in active or (node not in arriving and node not in parts):
            continue
        with attributed_to(node.origin):
            found[node] = parts.pop(node) if node in parts else sum_cotangents(arriving.pop(node))
            wanted = [x in active and x not in settled for x in node.inputs]
            if node in blocked or not any(wanted):
                continue
            if isinstance(node.op, Output):
                (source,) = node.inputs
                empty: list[Cotangent | None] = [None] * len(source.type.parts)
                parts.setdefault(source, empty)[node.op.position] = found[node]
                continue
            flows = pull_back(node.op, node, found[node], wanted)
        for x, needed, part in zip(node.inputs, wanted, flows):
            if needed and part is not None:
                arriving[x].append(part)
    return [found.get(x) for x in wrt]
