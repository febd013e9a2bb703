"""Giving a graph a leading batch axis, node by node."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from probgraph.core.control_flow.loop import INDEX, LoopSpec, Steps
from probgraph.core.graph.leaves import as_node, placeholder
from probgraph.core.graph.node import ArrayLike, Node, Op, toposort
from probgraph.core.graph.origin import attributed_to
from probgraph.core.graph.traversal import rebuild
from probgraph.core.graph.types import ShapeError, shapes_agree
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.identity import Output, results
from probgraph.core.primitives.shapes import broadcast_shapes, broadcast_to, reshape


class Lanes(NamedTuple):
    """A value across a batch: a row for each member if `batched`, and otherwise one for all."""

    node: Node
    batched: bool = True

    def full(self, length: Any) -> Node:
        """The value with a row for each member, in either case."""
        return self.node if self.batched else broadcast_to(self.node, (length, *self.node.shape))


@functools.singledispatch
def batch_op(op: Op, node: Node, inputs: Sequence[Lanes], length: Any) -> Any:
    """The `Lanes` of a node, or a list of them, given those of its inputs.

    An op with no rule of its own runs in a loop over the batch.
    """
    inner = [placeholder(x.type) for x in node.inputs]
    one = op(*inner)
    consts, xs = (
        {x: i.node for x, i in zip(inner, inputs) if i.batched is b} for b in (False, True)
    )
    ys = results(one) if one.type.parts else [one]
    rows = LoopSpec(Steps.counting(length), placeholder(INDEX), consts, {}, xs, ys).build().ys
    return list(map(Lanes, rows)) if one.type.parts else Lanes(rows[0])


def has_batch_rule(op: Op) -> bool:
    """Whether the batched form of an op is certain to hold no loop."""
    has_own = batch_op.dispatch(type(op)) is not batch_op.dispatch(object)
    return (has_own or isinstance(op, Output)) and not op.bodies


def batch(outputs: Sequence[Node], given: Mapping[Node, Lanes], length: Any) -> list[Lanes]:
    """The outputs across a batch of `length` members, given some of their ancestors."""
    found: dict[Node, Any] = dict(given)
    for node in toposort(outputs, stop=given.__contains__):
        if node in given:
            continue
        inputs = [found[x] for x in node.inputs]
        if isinstance(node.op, Output) and isinstance(inputs[0], list):
            found[node] = inputs[0][node.op.position]
        elif not any(x.batched for x in inputs):
            found[node] = Lanes(rebuild(node, [x.node for x in inputs]), False)
        elif any(found[x].batched for x in node.op.size_operands(node)):
            raise ShapeError(
                f"The size of {node.op.label} would differ across the batch.\n"
                f"  Built at {node.origin}"
            )
        else:
            with attributed_to(node.origin):
                found[node] = batch_op(node.op, node, inputs, length)
    return [found[node] for node in outputs]


def vectorize(outputs: Any, replace: Mapping[Node, ArrayLike]) -> Any:
    """The outputs for whole batches of values of some nodes.

    Args:
        outputs: A node, or a tuple, list or dict of them.
        replace: For each node, its values, with any number of extra leading axes. These axes
            broadcast against each other, and each result has them in front.
    """
    if not isinstance(replace, Mapping) or not all(isinstance(x, Node) for x in replace):
        raise TypeError(f"replace must be a dict from nodes to their batches, not {replace!r}.")
    leaves, structure = jax.tree.flatten(outputs)
    values = {x: _batch_for(x, as_node(value)) for x, value in replace.items()}
    splits = {x: value.ndim - x.ndim for x, value in values.items()}
    shape = broadcast_shapes(*(values[x].shape[:extra] for x, extra in splits.items()))
    length = math.prod(shape)
    given = {x: Lanes(value, False) for x, value in values.items()}
    for x, extra in splits.items():
        if extra:
            row = values[x].shape[extra:]
            given[x] = Lanes(reshape(broadcast_to(values[x], shape + row), (length, *row)))
    rows = [lanes.full(length) for lanes in batch([as_node(x) for x in leaves], given, length)]
    return jax.tree.unflatten(structure, [reshape(x, shape + x.shape[1:]) for x in rows])


def _batch_for(x: Node, value: Node) -> Node:
    if value.ndim < x.ndim or not shapes_agree(
        value.type.shape[value.ndim - x.ndim :], x.type.shape
    ):
        raise ShapeError(f"A batch of {x} must end in its shape, but is {value.type}.")
    if (value + x.dtype.type(0)).dtype != x.dtype:
        raise TypeError(f"A batch of {x} cannot be {value.type}. Convert it with astype.")
    return astype(value, x.dtype)
