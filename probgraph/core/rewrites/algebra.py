"""Rules that remove work. None assumes that a value is finite, so x * 0 and x - x stay."""

from __future__ import annotations

import numpy as np

from probgraph.core.control_flow.cond import Cond
from probgraph.core.graph.leaves import Constant
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract, contract
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.custom_gradient import CustomGradient
from probgraph.core.primitives.elementwise import (
    GUARD,
    MASK,
    SELECT,
    add,
    divide,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    negative,
    power,
    sqrt,
    square,
    subtract,
)
from probgraph.core.primitives.identity import Annotation, Bundle, RequireForGradient, StopGradient
from probgraph.core.primitives.indexing import Index, Span, Update, fill, known_range
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import BroadcastTo, Reshape, broadcast_to, reshape
from probgraph.core.rewrites.rule import (
    as_slice,
    before_broadcast,
    both_orders,
    number,
    operand,
    rule,
    strip_labels,
)

# Folding may make a constant this large out of smaller ones, and no larger.
_MAX_FOLDED_SIZE = 2**16
_MAX_UNROLLED_POWER = 8


@rule(Op)
def fold_constants(node: Node) -> Node | None:
    """exp(0.0) -> 1.0, computed on the host."""
    if not node.is_constant or not node.inputs or node.type.parts or not node.type.is_static:
        return None
    if isinstance(node.op, Reshape) and number(node.inputs[0]) is not None:
        return broadcast_to(node.inputs[0], node.shape)  # other rules know a number as a scalar
    stored = sum(x.size for x in node.inputs if isinstance(x.op, Constant))
    if isinstance(node.op, BroadcastTo) or node.size > max(stored, _MAX_FOLDED_SIZE):
        return None
    value = np.asarray(known_value(node))
    if node.ndim == 0 and node.dtype.kind == "f" and any(x.ndim for x in toposort([node])):
        # A statistic of data stays an array, which compiled code can take as an argument.
        return reshape(Constant(value[None], node.type.weak)(), ())
    return Constant(value, node.type.weak)()


@rule(Annotation)
def drop_labels(node: Node) -> Node:
    """x.named("y") -> x."""
    return node.inputs[0]


@rule(StopGradient)
def drop_stop_gradient(node: Node) -> Node:
    """stop_gradient(x) -> x, once nothing more will be differentiated."""
    return node.inputs[0]


@rule(Elementwise, Cast)
def broadcast_late(node: Node) -> Node | None:
    """f(broadcast_to(x, shape), y) -> broadcast_to(f(x, y), shape)."""
    if not node.type.is_static or not any(isinstance(x.op, BroadcastTo) for x in node.inputs):
        return None
    return broadcast_to(node.op(*map(before_broadcast, node.inputs)), node.shape)


@rule(BroadcastTo, Reshape)
def merge_shape_changes(node: Node) -> Node | None:
    """reshape(reshape(x, a), b) -> reshape(x, b), and likewise for broadcasts."""
    x, *lengths = node.inputs
    if not x.type.is_static:  # the inner change may yet turn out not to fit
        return None
    if x.op == node.op:
        return node.op(x.inputs[0], *lengths)
    if isinstance(x.op, BroadcastTo) and x.inputs[0].ndim == 0 and node.type.is_static:
        return broadcast_to(x.inputs[0], node.shape)
    return None


@rule(Index)
def merge_slices(node: Node) -> Node | None:
    """x[2:][:3] -> x[2:5]; a slice that takes everything -> x."""
    (x, *_), outer = node.inputs, _ranges(node)
    if outer is None:
        return None
    if all(picked == range(n) for picked, n in zip(outer, x.shape)):
        return x
    if (inner := _ranges(x)) is None:
        return None
    return x.inputs[0][tuple(as_slice(a[as_slice(b)]) for a, b in zip(inner, outer))]


def _ranges(node: Node) -> list[range] | None:
    """The positions along each axis, if the node is made by known slices and is not empty."""
    if not isinstance(node.op, Index) or not all(isinstance(i, Span) for i in node.op.pattern):
        return None
    x, *operands = node.inputs
    ranges = list(map(known_range, fill(node.op.pattern, operands), x.type.shape))
    return list(filter(None, ranges)) if all(ranges) else None


@rule(multiply, power)
def small_powers(node: Node) -> Node | None:
    """x * x -> square(x); x ** 3 -> x * square(x); x ** -1 -> 1 / x; x ** 0.5 -> sqrt(x)."""
    x, y = node.inputs
    if node.op is multiply:
        return square(x) if strip_labels(x) is strip_labels(y) and x.dtype != bool else None
    if (n := number(y)) is None or x.dtype == bool:
        return None
    if n in (0.5, -1) and x.type.is_inexact:
        return sqrt(x) if n == 0.5 else 1 / x
    if n not in range(1, _MAX_UNROLLED_POWER + 1):
        return None
    half, odd = divmod(int(n.real), 2)
    return x if not half else x * square(x**half) if odd else square(x**half)


@rule(add, subtract, multiply, divide)
def neutral_element(node: Node) -> Node | None:
    """x + 0 -> x; x * 1 -> x; x * -1 -> -x; 0 - x -> -x."""
    a, b = node.inputs
    scales = node.op in (multiply, divide)
    for x, other in [(a, b), (b, a)] if node.op in (add, multiply) else [(a, b)]:
        if number(other) == (1 if scales else 0):
            return x
        if scales and number(other) == -1:
            return -x
    return -b if node.op is subtract and number(a) == 0 else None


@rule(negative, logical_not)
def double_negation(node: Node) -> Node | None:
    """-(-x) -> x."""
    return operand(node.inputs[0], node.op)


@rule(SELECT, MASK, GUARD, logical_and, logical_or)
def known_condition(node: Node) -> Node | None:
    """where(True, x, y) -> x; True & x -> x. The condition may be an array of equal entries."""
    if not node.type.is_static:
        return None
    if node.op in (SELECT, MASK, GUARD):
        condition, x, *other = node.inputs
        if (taken := _uniform_truth(condition)) is None:
            return None
        return broadcast_to(x if taken else other[0] if other else zeros_like(x), node.shape)
    for condition, x in both_orders(node, node.op):
        if (truth := _uniform_truth(condition)) is not None:
            return broadcast_to(x if truth == (node.op is logical_and) else truth, node.shape)
    return None


def _uniform_truth(node: Node) -> bool | None:
    if not isinstance(node.op, Constant):
        return None
    return True if node.op.value.all() else None if node.op.value.any() else False


@rule(Sum)
def sum_into_product(node: Node) -> Node | None:
    """sum(a[t, i] b[t, j], over t) -> one matrix product, with no array of all the terms."""
    (x,) = node.inputs
    if not isinstance(x.op, Contract):
        return None
    summed = {x.op.out[axis] for axis in node.op.axes}
    if not summed <= set(x.op.left) & set(x.op.right):
        return None
    out = [label for label in x.op.out if label not in summed]
    return contract(x.inputs[0], x.op.left, x.inputs[1], x.op.right, out)


@rule(Cond)
def known_branch(node: Node) -> Node | None:
    """cond(True, f, g) -> f()."""
    if (taken := known_value(node.inputs[0])) is None:
        return None
    return Bundle()(*(node.op.if_true if taken else node.op.if_false)(*node.inputs[1:]))


@rule(CustomGradient, RequireForGradient)
def drop_custom_gradient(node: Node) -> Node:
    """A value with its own derivative -> the value, once nothing more will be differentiated."""
    return node.inputs[0]


@rule(add)
def add_in_place(node: Node) -> Node | None:
    """x + zeros.at[i].add(y) -> x.at[i].add(y), which costs the size of y and not of x."""
    for x, update in both_orders(node, add):
        if isinstance(update.op, Update) and x.type.is_static and x.type.shape == update.type.shape:
            base, *rest = update.inputs
            if update.op.adds and isinstance(base.op, BroadcastTo) and number(base.inputs[0]) == 0:
                return update.op(x, *rest)
    return None
