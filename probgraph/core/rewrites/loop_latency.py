"""A scalar loop runs as fast as one step can hand its state to the next. This shortens that path."""

from __future__ import annotations

from collections.abc import Iterator

from probgraph.core.graph import dependents
from probgraph.core.loops.op import Loop
from probgraph.core.loops.spec import LoopSpec
from probgraph.core.node import Node, toposort
from probgraph.core.ops.elementwise import add, multiply, subtract
from probgraph.core.rewrites.rule import rule

_Term = tuple[int, Node]  # a sign and a value


@rule(Loop)
def add_state_last(node: Node) -> Node | None:
    """(a * state + x) + y -> (x + y) + a * state, so that a step waits for one operation only.

    Only a product is moved. It is rounded anyway, so the error stays of the same size, and
    compensated sums are left alone.
    """
    spec = LoopSpec.of(node)
    order = toposort(carry.update for carry in spec.carries.values())
    lateness = _lateness(spec, order)
    for total in order:
        if total.type.shape or total.dtype.kind != "f":
            continue
        for (sign, inner), last in _splits(total):
            for (own, product), first in _splits(inner):
                others = max(lateness[first[1]], lateness[last[1]])
                if product.op is multiply and lateness[product] > others:
                    early = _joined((sign * first[0], first[1]), last)
                    direction, reordered = _joined(early, (sign * own, product))
                    new = reordered if direction > 0 else -reordered
                    return spec.substituted({total: new}).build().bundled()
    return None


def _lateness(spec: LoopSpec, order: list[Node]) -> dict[Node, int]:
    """2 for what waits for the last step, 1 for what waits for an earlier one, and otherwise 0."""
    stateful = dependents(order, spec.carries)
    found = {
        x: 0 if carry.update not in stateful else 1 if carry.update in spec.carries else 2
        for x, carry in spec.carries.items()
    }
    for x in order:
        found.setdefault(x, max((found[operand] for operand in x.inputs), default=0))
    return found


def _splits(node: Node) -> Iterator[tuple[_Term, _Term]]:
    """The two terms of a sum or a difference, in both orders."""
    if node.op is add or node.op is subtract:
        a, b = (1, node.inputs[0]), (1 if node.op is add else -1, node.inputs[1])
        yield from [(a, b), (b, a)]


def _joined(first: _Term, second: _Term) -> _Term:
    (m, a), (n, b) = first, second
    return (m, a + b) if m == n else (1, a - b if m > 0 else b - a)
