"""Functions with a derivative of the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from probgraph.core.graph.body import Body, Scope
from probgraph.core.graph.leaves import as_node, placeholder
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Node
from probgraph.core.graph.traversal import substitute
from probgraph.core.graph.types import ShapeError, shapes_agree
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.identity import Identity, stop_gradient
from probgraph.core.primitives.shapes import broadcast_to, sum_to

# (cotangent, result, *arguments) -> a cotangent or None for each argument
VjpRule = Callable[..., Any]


@dataclass(frozen=True)
class CustomGradient(Identity):
    """(value, *arguments, *what the rule captures) -> value.

    Attributes:
        rule: (cotangent, value, *arguments, *captured) -> the cotangents at `positions`.
    """

    rule: Body
    positions: tuple[int, ...]
    moves_entries = False

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        found = dict(zip(self.positions, self.rule(g, node, *node.inputs[1:])))
        # What the function captures, unlike its arguments, is differentiated as usual.
        return [g, *map(found.get, range(len(node.inputs) - 1))]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        """The rule runs for each member. A shared argument gets the sum, by broadcasting."""
        operands = [x.full(batch.length) for x in inputs]
        inner = [placeholder(x.type) for x in (operands[0], *operands)]
        rows, given = inner[0].shape[0], dict(zip(self.rule.arguments, map(Batched, inner)))
        rule = Body(inner, [g.full(rows) for g in batch.graph(self.rule.outputs, given, rows)])
        return CustomGradient(rule, self.positions)(*operands)


def with_gradient(value: Node, arguments: Sequence[Node], vjp: VjpRule) -> Node:
    """`value`, with `vjp` as its derivative in the arguments."""
    scope = Scope()
    inner = [scope.argument(x.type, x.name) for x in (value, value, *arguments)]
    returned = vjp(*inner)
    cotangents = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(cotangents) != len(arguments):
        raise ValueError(
            f"The vjp must return a cotangent or None for each of the {len(arguments)} "
            f"arguments, but returned {len(cotangents)}."
        )
    given = {
        i: _cotangent_for(x, as_node(g))
        for i, (x, g) in enumerate(zip(inner[2:], cotangents))
        if g is not None and x.type.is_inexact
    }
    stand_ins = scope.stand_ins(list(given.values()))
    rule = Body([*inner, *stand_ins.values()], substitute(list(given.values()), stand_ins))
    return CustomGradient(rule, tuple(given))(value, *arguments, *stand_ins)


def custom_gradient(function: Callable[..., ArrayLike], vjp: VjpRule) -> Callable[..., Node]:
    """`function`, with `vjp` in place of the derivative that its graph would give.

    Args:
        function: Builds one node from its arguments.
        vjp: `vjp(g, y, *arguments)` builds, from the cotangent `g` of the result `y`, the
            cotangent of each argument, or None for zero.
    """

    @functools.wraps(function)
    def wrapped(*arguments: ArrayLike) -> Node:
        nodes = [as_node(x) for x in arguments]
        return with_gradient(as_node(function(*map(stop_gradient, nodes))), nodes, vjp)

    return wrapped


def _cotangent_for(x: Node, g: Node) -> Node:
    """`g` in the type of `x`. It is summed over any axes along which `x` was broadcast."""
    if g.ndim == 0:
        return broadcast_to(astype(g, x.dtype), x.shape)
    if g.ndim < x.ndim or not shapes_agree(
        x.type.shape,
        tuple(1 if n == 1 else m for m, n in zip(g.type.shape[-x.ndim :], x.type.shape)),
    ):
        raise ShapeError(f"The vjp gives {g.type} as the cotangent of {x}.")
    return sum_to(astype(g, x.dtype), x.shape)
