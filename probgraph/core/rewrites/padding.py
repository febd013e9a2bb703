"""Ops on a padded history, restated on its buffer. This is no optimisation, and is always on."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from probgraph.core.graph import known_length
from probgraph.core.loops.padded import Padded
from probgraph.core.node import Node, Op
from probgraph.core.ops import reductions
from probgraph.core.ops.casting import Cast
from probgraph.core.ops.contraction import Contract
from probgraph.core.ops.creation import arange
from probgraph.core.ops.cumulative import Cumulative
from probgraph.core.ops.elementwise import clip, maximum, where
from probgraph.core.ops.identity import Named, StopGradient, require
from probgraph.core.ops.indexing import Index, array_axes, fill
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.shapes import BroadcastTo, Dim, Reshape, as_length, expand_dims
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.rule import rule


@rule(Op)
def honour_length(node: Node) -> Node | None:
    """sum(history) -> sum(where(t < length, buffer, 0)), and so on."""
    lengths = {x.inputs[1] for x in node.inputs if isinstance(x.op, Padded)}
    if len(lengths) != 1:
        return None
    inputs = [x.inputs[0] if isinstance(x.op, Padded) else x for x in node.inputs]
    return _on_buffers(node.op, node, inputs, lengths.pop())


def resolve_padding(outputs: Sequence[Node]) -> list[Node]:
    return rewrite(outputs, [Phase("padding", (honour_length,))])


@functools.singledispatch
def _on_buffers(op: Op, node: Node, inputs: list[Node], length: Node) -> Node | None:
    return None


@_on_buffers.register
def _(op: Dim, node: Node, inputs: list[Node], length: Node) -> Node:
    return op(*inputs) if op.axis else length


@_on_buffers.register(Elementwise | Cast | Named | StopGradient | Cumulative)
def _(op: Op, node: Node, inputs: list[Node], length: Node) -> Node | None:
    for x in node.inputs:
        spans_rows = x.ndim == node.ndim and x.type.shape[0] != 1
        if spans_rows != isinstance(x.op, Padded):
            return None
    return Padded()(op(*inputs), length)


@_on_buffers.register(Reshape | BroadcastTo)
def _(op: Op, node: Node, inputs: list[Node], length: Node) -> Node | None:
    buffer, *shape = inputs
    if not shape or shape[0] is not length or (op == BroadcastTo() and node.ndim > buffer.ndim):
        return None
    return Padded()(op(buffer, as_length(buffer.shape[0]), *shape[1:]), length)


@_on_buffers.register
def _(op: Contract, node: Node, inputs: list[Node], length: Node) -> Node | None:
    sides = list(zip(node.inputs, (op.left, op.right)))
    rows = next(labels[0] for x, labels in sides if isinstance(x.op, Padded))
    if any(
        labels[0] != rows if isinstance(x.op, Padded) else rows in labels for x, labels in sides
    ):
        return None
    if rows not in op.out:
        return op(*(_filled(x, length, 0) for x in inputs))
    return Padded()(op(*inputs), length) if op.out[0] == rows else None


@_on_buffers.register
def _(op: reductions.Reduction, node: Node, inputs: list[Node], length: Node) -> Node:
    (buffer,) = inputs
    if 0 not in op.axes:
        return Padded()(op(buffer), length)
    if op.identity is not None:
        return op(_filled(buffer, length, op.identity))
    is_min = isinstance(op, reductions.Min | reductions.Argmin)
    result = op(_filled(buffer, length, _extreme(buffer.dtype, highest=is_min)))
    return require(result, length > 0, f"{op.label} of an empty history has nothing to choose")


@_on_buffers.register
def _(op: Index, node: Node, inputs: list[Node], length: Node) -> Node | None:
    buffer, *operands = inputs
    key = fill(op.pattern, operands)
    if not isinstance(node.inputs[0].op, Padded):
        return None
    if isinstance(key[0], Node):  # its positions were already set against the true length
        return op(*inputs)
    if not isinstance(key[0], slice) or 0 in array_axes(key):
        return None
    if key[0].start is key[0].stop is key[0].step is None:
        return Padded()(op(*inputs), length)
    step = 1 if key[0].step is None else key[0].step
    if (stride := known_length(as_length(step))) is None:
        return None
    start, count = _slice_of(key[0], stride, length)
    rows = clip(start + stride * arange(buffer.shape[0]), 0, buffer.shape[0] - 1)
    return Padded()(buffer[rows], as_length(count))[(slice(None), *key[1:])]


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


def _filled(buffer: Node, length: Node, value: float) -> Node:
    ran = expand_dims(arange(buffer.shape[0]) < length, range(1, buffer.ndim))
    return where(ran, buffer, buffer.dtype.type(value))


def _extreme(dtype: np.dtype, highest: bool) -> float:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if dtype.kind == "b" else math.inf if highest else -math.inf
