"""Recasting a float64 graph, with the loops and functions in it, to compute in float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Constant, placeholder
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.origin import attributed_to
from probgraph.core.graph.traversal import users
from probgraph.core.graph.types import Type
from probgraph.core.primitives import elementwise as ops
from probgraph.core.primitives.casting import Cast, Threshold, astype
from probgraph.core.primitives.foreign import Wrapped

_LIMITS = np.finfo(np.float32)
_NARROWER = {
    np.dtype("float64"): np.dtype("float32"),
    np.dtype("complex128"): np.dtype("complex64"),
}
# A number that only these ops read is a bound or a stand-in, as in maximum(p, 1e-300).
_BOUNDING = {ops.maximum, ops.minimum, ops.SELECT, ops.GUARD}
_BOUNDING |= {ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal, ops.not_equal}


class RangeError(ValueError):
    """A model that is to run in float32 has a number too large or too small for it."""


def with_single_thresholds(outputs: Sequence[Node]) -> list[Node]:
    """The graph with the tolerances and switch points of float32, and its dtypes as they were."""
    new: dict[Node, Node] = {}
    for node in toposort(outputs):
        if isinstance(node.op, Threshold):
            new[node] = Constant(np.asarray(node.op.single, node.dtype), node.type.weak)()
        elif node.inputs:
            op = _with_fields(node.op, _with_thresholds_inside)
            with attributed_to(node.origin):
                new[node] = op(*(new[x] for x in node.inputs))
        else:
            new[node] = node
    return [new[node] for node in outputs]


def _with_thresholds_inside(field: Any) -> Any:
    is_body = isinstance(field, Body)
    return Body(field.arguments, with_single_thresholds(field.outputs)) if is_body else field


def in_single(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """New inputs and outputs, between which every float is a float32.

    Raises:
        RangeError: A constant would overflow or vanish.
    """
    new = {x: placeholder(_narrow(x.type), x.name) for x in inputs}
    order = toposort(outputs)
    readers = users(order)
    for node in order:
        if isinstance(node.op, Constant):
            new[node] = _round_constant(node, readers[node])
        elif node not in new:
            with attributed_to(node.origin):
                found = _with_fields(node.op, _narrow)(*(new[x] for x in node.inputs))
                dtype = _narrow(node.dtype)
                new[node] = found if found.dtype == dtype else astype(found, dtype)
    return [new[x] for x in inputs], [new[node] for node in outputs]


def _with_fields(op: Op, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to the op and to each of its fields, including those of nested ops."""
    if not dataclasses.is_dataclass(op):
        return op
    changes = {}
    for field in dataclasses.fields(op):
        old = getattr(op, field.name)
        new = _with_fields(old, change) if isinstance(old, Op) else change(old)
        if new is not old:
            changes[field.name] = new
    return change(dataclasses.replace(op, **changes) if changes else op)


def _narrow(x: Any) -> Any:
    """A dtype, a type, a body or an op, in single precision. Anything else is left as it is."""
    if isinstance(x, np.dtype):
        return _NARROWER.get(x, x)
    if isinstance(x, Type):  # a weak float would give way to nothing narrower anyway
        weak = x.weak and not x.is_inexact
        return Type(x.shape, _narrow(x.dtype), weak, tuple(map(_narrow, x.parts)))
    if isinstance(x, Body):
        return Body(*in_single(x.arguments, x.outputs))
    if isinstance(x, Cast) and x.dtype.kind in "fc":
        return Cast(x.dtype)
    if isinstance(x, Wrapped):
        return Wrapped(_Without64Bits(x.function), x.arguments)
    return x


@dataclasses.dataclass(frozen=True)
class _Without64Bits:
    """A user's JAX function as JAX runs it by default, which rounds the arrays it closes over."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def narrow(x: Any) -> Any:
            is_long = isinstance(x, jax.Array) and x.dtype == np.int64
            return x.astype(np.int32) if is_long else x

        args, kwargs = jax.tree.map(narrow, (args, kwargs))
        with jax.enable_x64(False):
            return jax.tree.map(jax.numpy.asarray, self.function(*args, **kwargs))


def _round_constant(node: Node, readers: Sequence[Node]) -> Node:
    value, dtype = node.op.value, _narrow(node.dtype)
    if dtype == node.dtype:
        return node
    if isinstance(node.op, Threshold):
        return Constant(np.asarray(node.op.single, dtype))()
    largest = np.max(np.abs(value), initial=0, where=np.isfinite(value))
    # Entries that vanish beside a larger one, as in the tails of a kernel, are no loss.
    if largest > _LIMITS.max or 0 < largest < _LIMITS.tiny:
        allowed = _BOUNDING | ({ops.add, ops.subtract} if largest < 1 else set())
        misuse = [x for x in readers if x.op not in allowed]
        if misuse or not readers or value.size > 1:
            reader = (*misuse, *readers, node)[0]
            raise RangeError(
                f"float32 holds sizes from {_LIMITS.tiny:.1e} to {_LIMITS.max:.1e}, but the "
                f"{reader.op.label} built at {reader.origin} needs {largest:.3g}. "
                "Rescale the data, or use float64."
            )
        value = np.sign(value) * np.clip(largest, _LIMITS.tiny, _LIMITS.max)
    with np.errstate(under="ignore"):
        return Constant(np.asarray(value, dtype))()
