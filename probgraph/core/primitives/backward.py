"""The backward pass, with cotangents that mask out the branches that were not taken.

In `where(x > 0, sqrt(x), 0)` the cotangent of `sqrt` is zero at x = -4, but zero times its
derivative there is NaN. So the condition travels back with the cotangent, and is applied after
each multiplication. Testing the cotangent for zero instead would give wrong second derivatives.
An entry is live if it belongs to a branch that was taken, and dead otherwise.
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
    """A masked cotangent.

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
        """The masked cotangent for a node, whose mask is that of `masked` if a rule applied it."""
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
        """The same cotangent, dead wherever `live` does not hold."""
        if live is None:
            return self
        both = live if self.live is None or self.live is live else live & self.live
        return Cotangent(self.value, both, zeroed and self.zeroed)


Cotangents = list[Cotangent | None]


def as_cotangents(nodes: Sequence[Node | None]) -> Cotangents:
    """The masked cotangents for what a derivative rule returned."""
    return [None if g is None else Cotangent.of(g) for g in nodes]


def cotangent_placeholder(type: Type, has_mask: bool) -> Cotangent:
    """Placeholders for a cotangent that enters a body."""
    live = placeholder(Type(type.shape, BOOL)) if has_mask else None
    return Cotangent(placeholder(Type(type.shape, type.dtype)), live)


def live_entries(g: Cotangent | None, like: Node) -> Node:
    """The mask of a cotangent in the full shape of `like`. With None, no entry is live."""
    if g is None or g.live is None:
        return full(like.shape, g is not None)
    return broadcast_to(g.live, like.shape)


def sum_cotangents(cotangents: Sequence[Cotangent]) -> Cotangent:
    """The sum of cotangents. An entry is live if it is live in any of them."""
    by_mask: dict[Node | None, Cotangent] = {}
    for g in cotangents:
        if (other := by_mask.get(g.live)) is not None:
            g = Cotangent(other.value + g.value, g.live, other.zeroed and g.zeroed)
        by_mask[g.live] = g
    if len(by_mask) == 1:
        return next(iter(by_mask.values()))
    value = functools.reduce(add, (g.node for g in by_mask.values()))
    masks = [live for live in by_mask if live is not None]
    if None in by_mask or any(m.op is logical_not and m.inputs[0] in by_mask for m in masks):
        return Cotangent(value)
    return Cotangent(value, _any_of(masks))


def _any_of(masks: Sequence[Node]) -> Node:
    """The union of masks, in one canonical form, so that equal masks are one node."""
    found = toposort(masks, stop=lambda mask: mask.op is not logical_or)
    parts = [mask for mask in found if mask.op is not logical_or]
    union = functools.reduce(logical_or, sorted(parts, key=lambda mask: mask.serial))
    # Two negations hide a long union, or each step of a long chain would write it out again.
    return union if len(parts) < 8 else logical_not(logical_not(union))


@functools.singledispatch
def pull_back(op: Op, node: Node, g: Any, wanted: Sequence[bool]) -> Cotangents:
    """The masked cotangents of the inputs of `node`, given that of its result, or a list of them.

    By default this applies the op's `vjp` and moves the mask along. An op that must read the mask
    itself, such as a loop, registers its own form.
    """
    if isinstance(g, list):
        parts = [None if part is None else part.node for part in g]
        return _within(op.vjp(node, parts, wanted), any_live(g))
    if g.live is None or g.live.ndim == 0:
        zeroed = g.zeroed and op.moves_entries
        return _within(op.vjp(node, g.value, wanted), g.live, zeroed)
    if not op.moves_entries:
        return _within(op.vjp(node, g.node, wanted), any_live([g]))
    # The mask moves just as the entries do.
    reached = op.vjp(node, astype(broadcast_to(g.live, node.shape), node.dtype), wanted)
    return [
        None if value is None or count is None else Cotangent(value, count != 0)
        for value, count in zip(op.vjp(node, g.node, wanted), reached)
    ]


def any_live(cotangents: Sequence[Cotangent | None]) -> Node | None:
    """Whether any entry of the cotangents is live, or None if that is certain."""
    masks = [g.live for g in cotangents if g is not None]
    if any(live is None for live in masks):
        return None
    return functools.reduce(logical_or, map(reductions.any, masks))


def _within(nodes: Sequence[Node | None], live: Node | None, zeroed: bool = False) -> Cotangents:
    return [g and g.within(live, zeroed) for g in as_cotangents(nodes)]


@pull_back.register(Identity)
@pull_back.register(Cast)
def _(op: Op, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    return _within(op.vjp(node, g.value, wanted), g.live, g.zeroed)


@pull_back.register
def _(op: CustomGradient, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    """A user's rule may mix entries, so it gets a zeroed cotangent and no mask."""
    return [g, *_within(op.vjp(node, g.node, wanted)[1:], any_live([g]))]


@pull_back.register
def _(op: Elementwise, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    zeroed = g.zeroed and op in (add, subtract, negative)
    cotangents = _within(op.vjp(node, g.value, wanted), g.live, zeroed)
    return [
        _unbroadcast(part, x) if part and may_be_broadcast(x, node) else part
        for part, x in zip(cotangents, node.inputs)
    ]


def _unbroadcast(g: Cotangent, x: Node) -> Cotangent:
    if g.live is None or g.live.ndim == 0:
        return Cotangent(sum_to(g.value, x.shape), g.live, g.zeroed)
    live = sum_to(broadcast_to(g.live, g.value.shape), x.shape)
    return Cotangent(sum_to(g.node, x.shape), live)


@pull_back.register
def _(op: reductions.Reduction, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    live = g.live
    if live is not None and live.ndim:
        live = expand_dims(broadcast_to(live, node.shape), op.axes)
    return _within(op.vjp(node, g.value, wanted), live, g.zeroed and type(op) is reductions.Sum)


@pull_back.register
def _(op: Contract, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Cotangents:
    if g.live is None or g.live.ndim == 0:
        return _within(op.vjp(node, g.value, wanted), g.live)
    # A row that feeds dead entries alone may hold NaN, which must not reach the other operand.
    live = broadcast_to(g.live, node.shape)
    masks = [_project(live, op.out, labels) for labels in (op.left, op.right)]
    guarded = op(*map(masked, masks, node.inputs))
    cotangents = as_cotangents(op.vjp(guarded, g.node, wanted))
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
) -> Cotangents:
    """The cotangent into each of `wrt`, or None where nothing arrives.

    Args:
        seeds: Nodes, and the cotangents that start from them.
        wrt: The nodes whose cotangents are wanted.
        blocked: Nodes that pass nothing on to their inputs.
        settled: Nodes that take their seed, and nothing from the nodes that use them.
    """
    order = toposort([node for node, _ in seeds], stop=blocked.__contains__)
    active = active_nodes(order, wrt)
    arriving: defaultdict[Node, list[Cotangent]] = defaultdict(list)
    parts: dict[Node, Cotangents] = {}  # for the ops with several results
    found: dict[Node, Any] = {}
    for node, g in seeds:
        arriving[node].append(g)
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
                empty: Cotangents = [None] * len(source.type.parts)
                parts.setdefault(source, empty)[node.op.position] = found[node]
                continue
            cotangents = pull_back(node.op, node, found[node], wanted)
        for x, needed, part in zip(node.inputs, wanted, cotangents):
            if needed and part is not None:
                arriving[x].append(part)
    return [found.get(x) for x in wrt]
