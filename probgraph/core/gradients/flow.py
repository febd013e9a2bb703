"""Cotangents that remember which of their entries belong to a branch that was taken.

In `where(x > 0, sqrt(x), 0)` the cotangent of `sqrt` is zero at x = -4, but zero times its
derivative there is NaN. So the condition travels back with the cotangent, and is applied after
each multiplication. Testing the cotangent for zero instead would give wrong second derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from probgraph.core.leaves import placeholder
from probgraph.core.node import Node, toposort
from probgraph.core.ops.creation import full
from probgraph.core.ops.elementwise import MASK, add, logical_not, logical_or, masked
from probgraph.core.ops.shapes import broadcast_to, may_be_broadcast
from probgraph.core.types import BOOL, Type


@dataclass(frozen=True, eq=False)
class Flow:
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
    def of(cls, g: Node) -> Flow:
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

    def within(self, live: Node | None, zeroed: bool = False) -> Flow:
        """The same flow, dead wherever `live` does not hold."""
        if live is None:
            return self
        both = live if self.live is None or self.live is live else live & self.live
        return Flow(self.value, both, zeroed and self.zeroed)


def flows_of(cotangents: Sequence[Node | None]) -> list[Flow | None]:
    """The flows for what a derivative rule returned."""
    return [None if g is None else Flow.of(g) for g in cotangents]


def fresh_flow(type: Type, has_mask: bool) -> Flow:
    """Placeholders for a flow that enters a body."""
    live = placeholder(Type(type.shape, BOOL)) if has_mask else None
    return Flow(placeholder(Type(type.shape, type.dtype)), live)


def live_entries(flow: Flow | None, like: Node) -> Node:
    """The mask of a flow, or of no flow at all, in the full shape of `like`."""
    if flow is None or flow.live is None:
        return full(like.shape, flow is not None)
    return broadcast_to(flow.live, like.shape)


def total(flows: Sequence[Flow]) -> Flow:
    """The sum of flows. An entry is live if it is live in any of them."""
    by_mask: dict[Node | None, Flow] = {}
    for flow in flows:
        if (other := by_mask.get(flow.live)) is not None:
            flow = Flow(other.value + flow.value, flow.live, other.zeroed and flow.zeroed)
        by_mask[flow.live] = flow
    if len(by_mask) == 1:
        return next(iter(by_mask.values()))
    value = functools.reduce(add, (flow.node for flow in by_mask.values()))
    masks = [live for live in by_mask if live is not None]
    if None in by_mask or any(m.op is logical_not and m.inputs[0] in by_mask for m in masks):
        return Flow(value)
    return Flow(value, _any_of(masks))


def _any_of(masks: Sequence[Node]) -> Node:
    """Their union, spelled one way, so that flows with equal masks are added before masking."""
    found = toposort(masks, stop=lambda mask: mask.op is not logical_or)
    parts = [mask for mask in found if mask.op is not logical_or]
    union = functools.reduce(logical_or, sorted(parts, key=lambda mask: mask.serial))
    # A long union is sealed, or each step of a long chain would spell all of it out again.
    return union if len(parts) < 8 else logical_not(logical_not(union))
