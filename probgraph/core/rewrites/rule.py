"""What a rewrite rule is, and helpers for matching patterns in a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from probgraph.core.graph.leaves import Constant
from probgraph.core.graph.node import Node, Op
from probgraph.core.primitives.elementwise import add
from probgraph.core.primitives.identity import Named
from probgraph.core.primitives.shapes import BroadcastTo


@dataclass(frozen=True)
class Rule:
    """A function from a node to an equal one, or to None if it does not apply.

    Attributes:
        targets: The ops, or classes of ops, that it is tried on.
    """

    name: str
    targets: tuple[Op | type[Op], ...]
    apply: Callable[[Node], Node | None]

    def is_for(self, op: Op) -> bool:
        return any(isinstance(op, t) if isinstance(t, type) else op is t for t in self.targets)


@dataclass(frozen=True)
class GraphRule:
    """A function from a graph's outputs to replacements, for rules that look at a node's users.

    A replacement must not contain the node that it replaces.
    """

    name: str
    apply: Callable[[Sequence[Node]], Mapping[Node, Node]]


def rule(*targets: Op | type[Op]) -> Callable[[Callable[[Node], Node | None]], Rule]:
    """Make a function a rule of the same name."""
    return lambda function: Rule(function.__name__, targets, function)


def graph_rule(function: Callable[[Sequence[Node]], Mapping[Node, Node]]) -> GraphRule:
    """Make a function a graph rule of the same name."""
    return GraphRule(function.__name__, function)


def strip_labels(node: Node) -> Node:
    """The node without the labels that `named` puts on it."""
    while isinstance(node.op, Named):
        (node,) = node.inputs
    return node


def operand(node: Node, op: Op) -> Node | None:
    """x, if the node is op(x)."""
    node = strip_labels(node)
    return node.inputs[0] if node.op is op else None


def both_orders(node: Node, op: Op) -> Iterator[tuple[Node, Node]]:
    """(a, b) and (b, a), if the node is op(a, b)."""
    node = strip_labels(node)
    if node.op is op:
        a, b = node.inputs
        yield from [(a, b), (b, a)]


def addends(node: Node, is_sum: Callable[[Node], bool] = lambda x: x.op is add) -> list[Node]:
    """The operands, from left to right, of the node and of all the sums nested in it."""
    found, stack = [], [node]
    while stack:
        if is_sum(x := stack.pop()):
            stack.extend(reversed(x.inputs))
        else:
            found.append(x)
    return found


def number(node: Node) -> complex | None:
    """The value of a scalar constant."""
    op = strip_labels(node).op
    return op.value.item() if isinstance(op, Constant) and node.ndim == 0 else None


def before_broadcast(node: Node) -> Node:
    """x, if the node is broadcast_to(x, shape), and otherwise the node itself."""
    return node.inputs[0] if isinstance(node.op, BroadcastTo) else node


def as_slice(rows: range) -> slice:
    """The slice that picks these positions, none of which is negative."""
    return slice(rows.start, rows.stop if rows.stop >= 0 else None, rows.step)


def one_plus(node: Node) -> Node | None:
    """x, if the node is 1 + x."""
    return next((x for one, x in both_orders(node, add) if number(one) == 1), None)
