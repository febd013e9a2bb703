"""The batched form of each kind of op. The batch axis is always the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from probgraph.core.autodiff.grad import UncheckedGradient
from probgraph.core.batching.driver import Lanes, batch, batch_op
from probgraph.core.control_flow.cond import Cond, choose
from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, Op
from probgraph.core.numpy.linalg import solve_with
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract, contract
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.cumulative import Cumulative
from probgraph.core.primitives.custom_gradient import CustomGradient
from probgraph.core.primitives.foreign import JaxOp, Vmapped
from probgraph.core.primitives.identity import Named, Require, Shard, StopGradient, results
from probgraph.core.primitives.indexing import Index, InRange, Update, array_axes, fill
from probgraph.core.primitives.linalg.matrices import MatrixOp, Solve, SolveTriangular
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction
from probgraph.core.primitives.shapes import (
    BroadcastTo,
    Concatenate,
    Dim,
    Reshape,
    SumTo,
    Transpose,
    broadcast_to,
    expand_dims,
    moveaxis,
    reshape,
    sum_to,
    swapaxes,
)

Inputs = Sequence[Lanes]

_in_a_loop = batch_op.dispatch(object)


def _aligned(x: Lanes, ndim: int) -> Node:
    """An operand that broadcasts as it did, against rows with `ndim` axes."""
    missing = ndim + 1 - x.node.ndim
    return expand_dims(x.node, range(1, missing + 1)) if x.batched and missing else x.node


@batch_op.register(Elementwise | Cast | Named | UncheckedGradient | StopGradient)
def _(op: Op, node: Node, inputs: Inputs, length: Any) -> Lanes:
    return Lanes(op(*(_aligned(x, node.ndim) for x in inputs)))


@batch_op.register(InRange | Require)
def _(op: Op, node: Node, inputs: Inputs, length: Any) -> Lanes:
    return Lanes(op(inputs[0].full(length), *(_aligned(x, node.ndim) for x in inputs[1:])))


@batch_op.register
def _(op: Dim, node: Node, inputs: Inputs, length: Any) -> Lanes:
    return Lanes(Dim(op.axis + 1)(inputs[0].node), False)


@batch_op.register
def _(op: Reduction, node: Node, inputs: Inputs, length: Any) -> Lanes:
    return Lanes(type(op)(tuple(axis + 1 for axis in op.axes))(inputs[0].node))


@batch_op.register(Cumulative | Concatenate | Shard)
def _(op: Any, node: Node, inputs: Inputs, length: Any) -> Lanes:
    return Lanes(dataclasses.replace(op, axis=op.axis + 1)(*(x.full(length) for x in inputs)))


@batch_op.register
def _(op: Transpose, node: Node, inputs: Inputs, length: Any) -> Lanes:
    return Lanes(Transpose((0, *(axis + 1 for axis in op.axes)))(inputs[0].node))


@batch_op.register(Reshape | BroadcastTo | SumTo)
def _(op: Op, node: Node, inputs: Inputs, length: Any) -> Lanes:
    x, row = inputs[0].node, [n.node for n in inputs[1:]]
    if isinstance(op, BroadcastTo):
        return Lanes(broadcast_to(_aligned(inputs[0], node.ndim), (length, *row)))
    if isinstance(op, SumTo):
        x = sum_to(x, (length, *[1] * (x.ndim - 1 - len(row)), *row))
    # A known length stands in for -1, which an empty batch would leave open.
    known = [n if fixed is None else fixed for n, fixed in zip(row, node.type.shape)]
    return Lanes(reshape(x, (length, *known)))


@batch_op.register
def _(op: Contract, node: Node, inputs: Inputs, length: Any) -> Lanes:
    a, b = inputs
    left, right = ["batch"] * a.batched + [*op.left], ["batch"] * b.batched + [*op.right]
    return Lanes(contract(a.node, left, b.node, right, ["batch", *op.out]))


@batch_op.register
def _(op: MatrixOp, node: Node, inputs: Inputs, length: Any) -> Lanes | list[Lanes]:
    if isinstance(op, Solve | SolveTriangular) and node.ndim == 2 and not inputs[0].batched:
        return Lanes(solve_with(op, inputs[0].node, inputs[1].node))
    return _as_lanes(op(*(x.full(length) for x in inputs)))


def _as_lanes(result: Node) -> Lanes | list[Lanes]:
    return list(map(Lanes, results(result))) if result.type.parts else Lanes(result)


@batch_op.register
def _(op: JaxOp, node: Node, inputs: Inputs, length: Any) -> Lanes | list[Lanes]:
    return _as_lanes(Vmapped(op, tuple(x.batched for x in inputs))(*(x.node for x in inputs)))


def _batched_key(
    op: Index | Update, originals: Sequence[Node], operands: Inputs, rows: Any
) -> tuple[tuple[Any, ...], list[int], list[int]]:
    """A key for the whole batch, and the moves of axes that give its result the batch first.

    `rows` is the batch's length, or None if the array that is indexed has no batch axis.
    """
    own = array_axes(fill(op.pattern, originals))
    key = fill(op.pattern, [_aligned(x, len(own)) for x in operands])
    if not any(x.batched for x in operands):
        key = (slice(None), *key)
        return key, [*array_axes(key)], [axis + 1 for axis in own]
    if rows is not None:
        key = (_aligned(Lanes(arange(rows)), len(own)), *key)
    return key, [*array_axes(key)], [0, *(axis + 1 for axis in own)]


@batch_op.register
def _(op: Index, node: Node, inputs: Inputs, length: Any) -> Lanes:
    x, *operands = inputs
    key, found, wanted = _batched_key(op, node.inputs[1:], operands, length if x.batched else None)
    return Lanes(moveaxis(x.node[key], found, wanted))


@batch_op.register
def _(op: Update, node: Node, inputs: Inputs, length: Any) -> Lanes:
    x, value, *operands = inputs
    key, found, wanted = _batched_key(op, node.inputs[2:], operands, length)
    target, rows = x.full(length).at[key], moveaxis(value.full(length), wanted, found)
    return Lanes(target.add(rows) if op.adds else target.set(rows))


def _argument(x: Lanes) -> Lanes:
    return Lanes(placeholder(x.node.type), x.batched)


@batch_op.register
def _(op: CustomGradient, node: Node, inputs: Inputs, length: Any) -> Lanes:
    """The rule runs for each member. An argument that they share gets the sum, by broadcasting."""
    operands = [x.full(length) for x in inputs]
    inner = [placeholder(x.type) for x in (operands[0], *operands)]
    rows = inner[0].shape[0]
    cotangents = batch(op.rule.outputs, dict(zip(op.rule.arguments, map(Lanes, inner))), rows)
    rule = Body(inner, [g.full(rows) for g in cotangents])
    return Lanes(CustomGradient(rule, op.positions)(*operands))


@batch_op.register
def _(op: Cond, node: Node, inputs: Inputs, length: Any) -> list[Lanes]:
    condition, *operands = inputs
    if condition.batched:
        return _in_a_loop(op, node, inputs, length)
    inner = list(map(_argument, operands))
    rows = next(x.node for x in inner if x.batched).shape[0]
    branches = [
        [x.full(rows) for x in batch(body.outputs, dict(zip(body.arguments, inner)), rows)]
        for body in op.bodies
    ]
    arguments = {x.node: outer.node for x, outer in zip(inner, operands)}
    return list(map(Lanes, choose(condition.node, arguments, branches)))


@batch_op.register
def _(op: Loop, node: Node, inputs: Inputs, length: Any) -> list[Lanes]:
    """One loop for the whole batch, unless its members would take different steps."""
    spec = LoopSpec.of(node)
    limits, consts, init, xs = op.split_inputs(inputs)
    xs = [Lanes(swapaxes(x.node, 0, 1)) if x.batched else x for x in xs]
    rows = [
        Lanes(placeholder(x.node.type.with_shape(x.node.type.shape[1:])), x.batched) for x in xs
    ]
    while True:  # a state is batched if its start or its update is
        states, constants = list(map(_argument, init)), list(map(_argument, consts))
        inner = [*constants, *states, *rows]
        size = next((x.node.shape[0] for x in inner if x.batched), length)
        outputs = batch(spec.outputs, dict(zip(spec.arguments[1:], inner)), size)
        updates, ys, flags = op.split_outputs(outputs)
        if all(first.batched >= later.batched for first, later in zip(init, updates)):
            break
        init = [Lanes(x.full(length)) if later.batched else x for x, later in zip(init, updates)]
    if any(x.batched for x in (*limits, *flags)):
        return _in_a_loop(op, node, inputs, length)

    bound, start, stop = (x.node for x in limits)
    finals, stacked, edge = LoopSpec(
        dataclasses.replace(spec.steps, bound=bound, start=start, stop=stop),
        spec.index,
        {x.node: outer.node for x, outer in zip(constants, consts)},
        {
            x.node: Carry(first.node, later.full(size) if x.batched else later.node)
            for x, first, later in zip(states, init, updates)
        },
        {x.node: outer.node for x, outer in zip(rows, xs)},
        [y.node for y in ys],
        next((flag.node for flag in flags), None),
    ).build()
    return [
        *(Lanes(finals[x.node], x.batched) for x in states),
        *(Lanes(swapaxes(h, 0, 1) if y.batched else h, y.batched) for h, y in zip(stacked, ys)),
        Lanes(edge, False),
    ]
