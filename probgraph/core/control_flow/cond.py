"""`cond`: a choice between two graphs, of which only one is computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from probgraph.core.graph.body import Body, Scope, batched_arguments
from probgraph.core.graph.leaves import as_node, placeholder
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Node, Op, intern
from probgraph.core.graph.traversal import evaluate, substitute
from probgraph.core.graph.types import BOOL, ShapeError, Type, promote_types, shapes_agree
from probgraph.core.primitives.backward import (
    Cotangent,
    Cotangents,
    backprop,
    cotangent_placeholder,
    live_entries,
    pull_back,
)
from probgraph.core.primitives.casting import Cast, astype
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.identity import results


@dataclass(frozen=True)
class Cond(Op):
    """The inputs are a boolean scalar, and then the arguments that both bodies take."""

    if_true: Body
    if_false: Body
    foldable = False

    def __call__(self, *inputs: Node) -> Node:
        operands = inputs[1:]
        types, by_position = [x.type for x in operands], dict(enumerate(operands))
        bodies = [body.specialise(types, by_position) for body in self.bodies]
        return intern(self.with_bodies(bodies), inputs)

    def infer(self, *inputs: Node) -> Type:
        parts = []
        for a, b in zip(self.if_true.outputs, self.if_false.outputs):
            if not shapes_agree(a.type.shape, b.type.shape):
                raise ShapeError(f"one branch gives {a.type}, and the other {b.type}")
            shape = (n if m is None else m for m, n in zip(a.type.shape, b.type.shape))
            parts.append(a.type.with_shape(shape))
        return Type.tuple_of(parts)

    def lower(self, node: Node, *args: Any) -> Any:
        return lax.cond(args[0], *(functools.partial(b.lower, *args[1:]) for b in self.bodies))

    def evaluate(self, node: Node, *args: Any) -> Any:
        body = self.if_true if args[0] else self.if_false
        return evaluate(body.outputs, dict(zip(body.arguments, args[1:])))

    def size_operands(self, node: Node) -> Sequence[Node]:
        return [node.inputs[1 + i] for body in self.bodies for i in body.size_positions]

    @property
    def bodies(self) -> Sequence[Body]:
        return [self.if_true, self.if_false]

    def with_bodies(self, bodies: Sequence[Body]) -> Op:
        return Cond(*bodies)

    def batch(
        self, node: Node, inputs: Sequence[Batched], batch: BatchContext
    ) -> list[Batched] | None:
        condition, *operands = inputs
        if condition.batched:
            return None
        inner = batched_arguments(operands)
        rows = next(x.node for x in inner if x.batched).shape[0]
        branches = [
            [
                x.full(rows)
                for x in batch.graph(body.outputs, dict(zip(body.arguments, inner)), rows)
            ]
            for body in self.bodies
        ]
        arguments = {x.node: outer.node for x, outer in zip(inner, operands)}
        return list(map(Batched, choose(condition.node, arguments, branches)))


def choose(
    condition: Node, arguments: dict[Node, Node], branches: Sequence[Sequence[Node]]
) -> list[Node]:
    """The outputs of the first branch or the second. `arguments` gives their leaves' values."""
    op = Cond(*(Body(list(arguments), outputs) for outputs in branches))
    return results(op(condition, *arguments.values()))


def cond(
    pred: ArrayLike, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if the scalar `pred` holds, and otherwise `false_fun(*operands)`.

    Unlike `where`, it computes only the branch that is taken. The two return a node, or a tuple,
    list or dict of nodes, alike in structure and shapes. They may use any node from outside.
    """
    condition = astype(pred, BOOL)
    if condition.ndim:
        raise ShapeError(f"cond needs a scalar condition, not {condition}. Use where for arrays.")
    if not callable(true_fun) or not callable(false_fun):
        raise TypeError("The branches of cond are functions, such as lambda: x + 1.")
    leaves, structure = jax.tree.flatten(operands)
    values = [as_node(x) for x in leaves]
    scope = Scope()
    arguments = {scope.argument(x.type, x.name): x for x in values}
    given = jax.tree.unflatten(structure, arguments)
    (first, shape), (second, other) = (jax.tree.flatten(f(*given)) for f in (true_fun, false_fun))
    if shape != other:  # type: ignore[operator]
        raise TypeError(f"One branch of cond returns {shape}, and the other {other}.")
    if not first:
        raise TypeError("The branches of cond must return at least one value.")
    branches = list(zip(*map(_promote_pair, map(as_node, first), map(as_node, second))))
    stand_ins = scope.stand_ins([*branches[0], *branches[1]])
    arguments |= {new: old for old, new in stand_ins.items()}
    closed = [substitute(outputs, stand_ins) for outputs in branches]
    return jax.tree.unflatten(shape, choose(condition, arguments, closed))


def _promote_pair(a: Node, b: Node) -> tuple[Node, Node]:
    cast = Cast(*promote_types((a.dtype, a.type.weak), (b.dtype, b.type.weak)))
    return cast(a), cast(b)


@pull_back.register
def _cond_pullback(op: Cond, node: Node, gs: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    """The derivative is another choice. An operand is masked in a branch that does not use it."""
    condition, *operands = node.inputs
    inner = [placeholder(x.type) for x in operands]
    arguments = dict(zip(inner, operands))
    seeds: dict[int, Cotangent] = {}
    for i, (g, part) in enumerate(zip(gs, results(node))):
        if g is not None:
            seed = seeds[i] = cotangent_placeholder(part.type, g.live is not None)
            arguments[seed.value] = g.node
            if seed.live is not None:
                arguments[seed.live] = live_entries(g, part)

    wrt = [x for x, needed in zip(inner, wanted[1:]) if needed]
    found = [
        backprop([(outputs[i], seed) for i, seed in seeds.items()], wrt)
        for outputs in (body(*inner) for body in op.bodies)
    ]
    pairs = {x: pair for x, *pair in zip(wrt, *found) if any(pair)}
    if not pairs:
        return []
    masked = [x for x, pair in pairs.items() if any(f is None or f.live is not None for f in pair)]
    branches = [
        [zeros_like(x) if (g := pair[side]) is None else g.node for x, pair in pairs.items()]
        + [live_entries(pairs[x][side], x) for x in masked]
        for side in (0, 1)
    ]
    chosen = choose(condition, arguments, branches)
    values, masks = dict(zip(pairs, chosen)), dict(zip(masked, chosen[len(pairs) :]))
    return [None, *(Cotangent(values[x], masks.get(x)) if x in pairs else None for x in inner)]
