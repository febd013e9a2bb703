"""Rules that give fixed shapes to arrays whose length or place is found at run time.

An op on a padded history is restated on its buffer, and a moving slice such as x[t : t + 3] becomes
an index of fixed size. These are always on, since XLA could not compile the graph without them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probgraph.core.control_flow.cumulative import Cumulative
from probgraph.core.control_flow.loop import Loop, LoopSpec, Results
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.sizes import Dim, Padded
from probgraph.core.graph.traversal import known_length
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.creation import Iota, arange
from probgraph.core.primitives.elementwise import (
    add,
    clip,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    subtract,
    where,
)
from probgraph.core.primitives.identity import (
    Identity,
    Named,
    Output,
    Require,
    Shard,
    StopGradient,
    require,
)
from probgraph.core.primitives.indexing import Index, Update, array_axes, fill
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import (
    BroadcastTo,
    Concatenate,
    Reshape,
    as_length,
    expand_dims,
)
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.rule import rule

# A sum of products: the coefficient of each, by its factors in their order of creation.
_Polynomial = Counter[tuple[Node, ...]]


@dataclass(frozen=True)
class AtMost(Identity):
    """(a length that is found while running, the rows of the buffer that holds it) -> length."""


@rule(Op)
def honour_length(node: Node) -> Node | None:
    """sum(history) -> sum(where(t < length, buffer, 0)), and so on."""
    lengths = [x.inputs[1] for x in node.inputs if isinstance(x.op, Padded)]
    if not lengths:
        return None if node.type.is_static else _sized_by_history(node)
    inputs = [x.inputs[0] if isinstance(x.op, Padded) else x for x in node.inputs]
    return _on_buffers(node.op, node, inputs, lengths[0])


def _sized_by_history(node: Node) -> Node | None:
    """arange(n), ones(n), x[:n] or a scan of n steps as padded, if n is a history's length."""
    op = node.op
    if isinstance(op, Iota) and (rows := _capacity(node.inputs[0])) is not None:
        return Padded()(op(rows), AtMost()(as_length(maximum(node.inputs[0], 0)), rows))
    if isinstance(op, BroadcastTo) and node.ndim:
        x, length, *rest = node.inputs
        if not _spans_rows(x, node) and (rows := _capacity(length)) is not None:
            return Padded()(op(x, rows, *rest), length)
    if isinstance(op, Index) and any(_capacity(n) is not None for n in op.size_operands(node)):
        return _on_buffers(op, node, list(node.inputs), as_length(node.inputs[0].shape[0]))
    return _on_loop(node) if isinstance(op, Loop) else None


def _capacity(n: Node) -> Node | None:
    """The most that `n` can be, if it follows from the length of a history."""
    for x in toposort([n], stop=lambda x: "capacity" in x.facts or not _is_built_on_lengths(x)):
        if "capacity" not in x.facts:
            x.facts["capacity"] = _capacity_from_operands(x)
    return n.facts["capacity"]


def _is_built_on_lengths(n: Node) -> bool:
    return isinstance(n.op, Cast | Require) or n.op in (add, subtract, minimum)


def _capacity_from_operands(n: Node) -> Node | None:
    if isinstance(n.op, AtMost):
        return n.inputs[1]
    if isinstance(n.op, Output) and isinstance((loop := n.inputs[0]).op, Loop):
        return loop.inputs[0] if n.op.position == len(loop.type.parts) - 1 else None
    if not _is_built_on_lengths(n):
        return None
    first, last = n.inputs[0].facts["capacity"], n.inputs[-1].facts["capacity"]
    if isinstance(n.op, Cast | Require):
        return first
    if n.op is minimum:
        return last if first is None else first
    if first is None or (n.op is subtract and last is not None):
        return None
    return as_length(maximum(n.op(first, n.inputs[1] if last is None else last), 0))


def _spans_rows(x: Node, result: Node) -> bool:
    return x.ndim == result.ndim and x.type.shape[0] != 1


def _resize(x: Node, rows: Any) -> Node:
    """`x` with that many rows. What the new ones hold does not matter."""
    if as_length(x.shape[0]) is as_length(rows):
        return x
    return x[minimum(arange(rows), x.shape[0] - 1)]


def _pad_like(x: Node, history: Node) -> Node:
    """Pad an array that has as many rows as a history to the size of that history's buffer."""
    buffer, length = history.inputs
    own, count = x.inputs if isinstance(x.op, Padded) else (x, as_length(x.shape[0]))
    own = _resize(own, buffer.shape[0])
    message = "a history of {} steps meets an array of {} rows"
    return own if count is length else require(own, count == length, message, length, count)


def resolve_padding(outputs: Sequence[Node]) -> list[Node]:
    """The graph after `honour_length` alone."""
    return rewrite(outputs, [Phase("padding", (honour_length,))])


@functools.singledispatch
def _on_buffers(op: Op, node: Node, inputs: list[Node], length: Node) -> Node | None:
    return None


@_on_buffers.register
def _(op: Dim, node: Node, inputs: list[Node], length: Node) -> Node:
    return op(*inputs) if op.axis else length


@_on_buffers.register(Elementwise | Cast | Named | StopGradient | Shard | Cumulative)
def _(op: Op, node: Node, inputs: list[Node], length: Node) -> Node | None:
    histories = [x for x in node.inputs if isinstance(x.op, Padded)]
    if any(x.ndim < node.ndim for x in histories):
        return None
    inputs = [_pad_like(x, histories[0]) if _spans_rows(x, node) else x for x in node.inputs]
    if op is power and not node.type.is_inexact and _spans_rows(inputs[1], node):
        inputs[1] = _fill_padding(
            inputs[1], length, 0
        )  # a negative exponent in the padding is no error
    return Padded()(op(*inputs), length)


@_on_buffers.register
def _(op: Require, node: Node, inputs: list[Node], length: Node) -> Node | None:
    return None if node.inputs[1].ndim else Padded()(op(*inputs), length)


@_on_buffers.register
def _(op: Concatenate, node: Node, inputs: list[Node], length: Node) -> Node:
    if op.axis:
        history = next(x for x in node.inputs if isinstance(x.op, Padded))
        return Padded()(op(*(_pad_like(x, history) for x in node.inputs)), length)
    joined = op(*inputs)
    capacity = as_length(joined.shape[0])
    rows = sources = arange(capacity)
    end = as_length(0)
    for x, buffer in zip(node.inputs, inputs):  # each later row skips this buffer's padding
        count = x.inputs[1] if isinstance(x.op, Padded) else x.shape[0]
        end = end + count
        sources = sources + where(rows >= end, buffer.shape[0] - count, 0)
    return Padded()(joined[minimum(sources, capacity - 1)], AtMost()(as_length(end), capacity))


@_on_buffers.register
def _(op: Loop, node: Node, inputs: list[Node], length: Node) -> Node | None:
    return _on_loop(node)


def _on_loop(node: Node) -> Node | None:
    """A loop over a history runs over its buffer, and stops at its length."""
    spec = LoopSpec.of(node)
    if (rows := _capacity(count := spec.steps.bound)) is None:
        return None
    xs = {
        x: outer.inputs[0] if isinstance(outer.op, Padded) else outer
        for x, outer in spec.xs.items()
    }
    xs = {x: _resize(outer, rows) for x, outer in xs.items()}
    steps = dataclasses.replace(spec.steps, bound=rows)
    finals, ys, edge = spec.replace(steps=steps, xs=xs).build()
    return Results(finals, [Padded()(y, count) for y in ys], edge).as_node()


@_on_buffers.register
def _(op: Padded, node: Node, inputs: list[Node], length: Node) -> Node:
    return op(*inputs)


@_on_buffers.register(Reshape | BroadcastTo)
def _(op: Op, node: Node, inputs: list[Node], length: Node) -> Node | None:
    buffer, *shape = inputs
    if not shape or shape[0] is not length or (op == BroadcastTo() and node.ndim > buffer.ndim):
        return None
    return Padded()(op(buffer, as_length(buffer.shape[0]), *shape[1:]), length)


@_on_buffers.register
def _(op: Contract, node: Node, inputs: list[Node], length: Node) -> Node | None:
    sides = list(zip(node.inputs, (op.left, op.right)))
    history, rows = next((x, labels[0]) for x, labels in sides if isinstance(x.op, Padded))
    if any(labels[0] != rows for x, labels in sides if isinstance(x.op, Padded) or rows in labels):
        return None
    inputs = [_pad_like(x, history) if rows in labels else x for x, labels in sides]
    if rows not in op.out:
        return op(*(_fill_padding(x, length, 0) for x in inputs))
    return Padded()(op(*inputs), length) if op.out[0] == rows else None


@_on_buffers.register
def _(op: reductions.Reduction, node: Node, inputs: list[Node], length: Node) -> Node:
    (buffer,) = inputs
    if 0 not in op.axes:
        return Padded()(op(buffer), length)
    if op.identity is not None:
        return op(_fill_padding(buffer, length, op.identity))
    is_min = isinstance(op, reductions.Min | reductions.Argmin)
    result = op(_fill_padding(buffer, length, _extreme(buffer.dtype, highest=is_min)))
    return require(result, length > 0, f"{op.label} of an empty history has nothing to choose")


@_on_buffers.register
def _(op: Index, node: Node, inputs: list[Node], length: Node) -> Node | None:
    buffer, *operands = inputs
    key = fill(op.pattern, operands)
    if any(isinstance(x.op, Padded) for x in node.inputs[1:]):
        return None
    is_history = isinstance(node.inputs[0].op, Padded)
    if isinstance(key[0], Node):  # its positions were already set against the true length
        return op(*inputs) if is_history else None
    if not isinstance(key[0], slice) or 0 in array_axes(key):
        return None
    if key[0].start is key[0].stop is key[0].step is None:
        return Padded()(op(*inputs), length) if is_history else None
    step = 1 if key[0].step is None else key[0].step
    if (stride := known_length(as_length(step))) is None:
        return None
    start, count = _slice_of(key[0], stride, length)
    rows = clip(start + stride * arange(buffer.shape[0]), 0, buffer.shape[0] - 1)
    count = AtMost()(as_length(count), as_length(buffer.shape[0]))
    return Padded()(buffer[rows], count)[(slice(None), *key[1:])]


def _slice_of(span: slice, step: int, length: Node) -> tuple[Node, Node]:
    """The first position and the number of entries of `range(length)[span]`."""
    first, last = (0, length) if step > 0 else (length - 1, -1)
    low, high = (first, last) if step > 0 else (last, first)
    start, stop = (
        as_length(
            default if bound is None else clip(where(bound < 0, bound + length, bound), low, high)
        )
        for bound, default in ((span.start, first), (span.stop, last))
    )
    return start, maximum(-((start - stop) // step), 0)


def _fill_padding(buffer: Node, length: Node, value: float) -> Node:
    ran = expand_dims(arange(buffer.shape[0]) < length, range(1, buffer.ndim))
    return where(ran, buffer, buffer.dtype.type(value))


def _extreme(dtype: np.dtype, highest: bool) -> float:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if dtype.kind == "b" else math.inf if highest else -math.inf


@rule(Index, Update)
def slide_window(node: Node) -> Node | None:
    """x[t : t + n] -> x[t + arange(n)], whose size does not depend on t. It must fit in x."""
    x, skipped = node.inputs[0], 1 + isinstance(node.op, Update)
    key = list(fill(node.op.pattern, node.inputs[skipped:]))
    places = [i for i, item in enumerate(key) if item is not None and item is not Ellipsis]
    for axis, place in enumerate(places):
        if (width := _fixed_width(span := key[place])) is None:
            continue
        fits = (span.start >= 0) & (span.stop >= 0) & (span.stop <= x.shape[axis])
        message = "the moving slice {}:{} must lie within its axis"
        rows = clip(span.start + arange(width), 0, x.shape[axis] - 1)
        window, key[place] = (*[slice(None)] * axis, rows), slice(None)
        if isinstance(node.op, Index):
            result = x[window][tuple(key)]
        else:
            target = x[window].at[tuple(key)]
            result = (target.add if node.op.adds else target.set)(node.inputs[1])
        result = require(result, fits, message, span.start, span.stop)
        return result if isinstance(node.op, Index) else x.at[window].set(result)
    return None


def resolve_windows(outputs: Sequence[Node]) -> list[Node]:
    """The graph after `slide_window` alone."""
    return rewrite(outputs, [Phase("windows", (slide_window,))])


def _fixed_width(span: object) -> Node | None:
    """stop - start, if it is free of some variable that the bounds have."""
    if not isinstance(span, slice) or span.step is not None:
        return None
    if not isinstance(span.start, Node) or not isinstance(span.stop, Node):
        return None
    if not (moving := _variables(span.start)):
        return None
    terms = _expand(span.stop)
    terms.subtract(_expand(span.start))
    width = as_length(0)
    for factors, coefficient in terms.items():
        if coefficient:
            width = width + math.prod(factors, start=as_length(coefficient))
    return maximum(width, 0) if moving - _variables(width) else None


def _expand(node: Node) -> _Polynomial:
    found: dict[Node, _Polynomial] = {}
    for x in toposort([node], stop=lambda x: not _is_arithmetic(x)):
        if x.is_constant and x.dtype.kind in "iu" and not x.ndim:
            found[x] = Counter({(): known_length(x) or 0})
        elif not _is_arithmetic(x):
            found[x] = Counter({(x,): 1})
        else:
            found[x] = _combine(x, found[x.inputs[0]], found[x.inputs[-1]])
    return found[node]


def _is_arithmetic(node: Node) -> bool:
    is_known_op = node.op in (add, subtract, multiply, negative) or isinstance(
        node.op, Cast | Named
    )
    return is_known_op and all(x.dtype.kind == "i" for x in (node, *node.inputs))


def _combine(node: Node, first: _Polynomial, last: _Polynomial) -> _Polynomial:
    total: _Polynomial = Counter()
    if node.op is multiply:
        for (a, m), (b, n) in itertools.product(first.items(), last.items()):
            total[tuple(sorted(a + b, key=lambda x: x.serial))] += m * n
        return total
    if node.op is not negative:
        total.update(first)
    if node.op is add:
        total.update(last)
    elif node.op in (subtract, negative):
        total.subtract(last)
    return total


def _variables(node: Node) -> set[Node]:
    """The leaves whose values, and not just their shapes, a scalar depends on."""
    order = toposort([node], stop=lambda x: isinstance(x.op, Dim))
    return {x for x in order if not x.inputs and not x.is_constant}
