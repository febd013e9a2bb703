"""Shortening the path from one step's state to the next, which sets a scalar loop's speed."""

from __future__ import annotations

from collections.abc import Iterator

from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, transform
from probgraph.core.loops.op import Loop
from probgraph.core.loops.spec import LoopSpec
from probgraph.core.primitives.elementwise import add, multiply, subtract
from probgraph.core.rewrites.rule import rule

_Term = tuple[int, Node]  # a sign and a value


@rule(Loop)
def add_state_last(node: Node) -> Node | None:
    """(a * state + x) + y -> (x + y) + a * state, so that a step waits for one operation only.

    Only a product is moved. It is rounded anyway, so the error stays of the same size, and
    compensated sums are left alone.
    """
    spec = LoopSpec.of(node)
    updates = [carry.update for carry in spec.carries.values()]
    stateful = dependents(toposort(updates), spec.carries)
    # 2 waits for the last step, 1 for an earlier one, and 0 for none.
    lateness = {
        x: 0 if carry.update not in stateful else 1 if carry.update in spec.carries else 2
        for x, carry in spec.carries.items()
    }

    def reorder(_: Node, total: Node) -> Node:
        result = _reordered(total, lateness) if total.dtype.kind == "f" else total
        for x in toposort([result], stop=lateness.__contains__):
            lateness.setdefault(x, max((lateness.get(y, 0) for y in x.inputs), default=0))
        return result

    recurrence = toposort(updates)  # each of these may also feed an output
    pairs = zip(recurrence, transform(recurrence, reorder))
    changed = {old: new for old, new in pairs if new is not old}
    return spec.substituted(changed).build().bundled() if changed else None


def _reordered(total: Node, lateness: dict[Node, int]) -> Node:
    for (sign, inner), last in () if total.ndim else _splits(total):
        for (own, product), first in _splits(inner):
            others = max(lateness[first[1]], lateness[last[1]])
            if product.op is multiply and lateness[product] > others:
                early = _joined((sign * first[0], first[1]), last)
                direction, result = _joined(early, (sign * own, product))
                return result if direction > 0 else -result
    return total


def _splits(node: Node) -> Iterator[tuple[_Term, _Term]]:
    """The two terms of a sum or a difference, in both orders."""
    if node.op is add or node.op is subtract:
        a, b = (1, node.inputs[0]), (1 if node.op is add else -1, node.inputs[1])
        yield from [(a, b), (b, a)]


def _joined(first: _Term, second: _Term) -> _Term:
    (m, a), (n, b) = first, second
    return (m, a + b) if m == n else (1, a - b if m > 0 else b - a)
