"""Batching: giving a graph a leading axis, node by node, with the rule of each op."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from probgraph.core.control_flow.loop import INDEX, LoopSpec, Steps
from probgraph.core.graph.leaves import as_node, placeholder
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Node, Op, toposort
from probgraph.core.graph.origin import attributed_to
from probgraph.core.graph.traversal import rebuild
from probgraph.core.graph.types import ShapeError, shapes_agree
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.identity import Output, results
from probgraph.core.primitives.shapes import broadcast_shapes, broadcast_to, reshape


def has_batch_rule(op: Op) -> bool:
    """Whether the batched form of an op is certain to hold no loop."""
    return (type(op).batch is not Op.batch or isinstance(op, Output)) and not op.bodies


def batch(outputs: Sequence[Node], given: Mapping[Node, Batched], length: Any) -> list[Batched]:
    """The outputs across a batch of `length` members, given some of their ancestors."""
    found: dict[Node, Any] = dict(given)
    for node in toposort(outputs, stop=given.__contains__):
        if node in given:
            continue
        inputs = [found[x] for x in node.inputs]
        if isinstance(node.op, Output) and isinstance(inputs[0], list):
            found[node] = inputs[0][node.op.position]
        elif not any(x.batched for x in inputs):
            found[node] = Batched(rebuild(node, [x.node for x in inputs]), False)
        elif any(found[x].batched for x in node.op.size_operands(node)):
            raise ShapeError(
                f"The size of {node.op.label} would differ across the batch.\n"
                f"  Built at {node.origin}"
            )
        else:
            with attributed_to(node.origin):
                found[node] = _batch_node(node, inputs, length)
    return [found[node] for node in outputs]


def _batch_node(node: Node, inputs: Sequence[Batched], length: Any) -> Batched | list[Batched]:
    """Apply the op's batching rule, or without one, run the op in a loop over the batch."""
    found = node.op.batch(node, inputs, BatchContext(length, batch))
    if isinstance(found, Node):
        return list(map(Batched, results(found))) if found.type.parts else Batched(found)
    if found is not None:
        return found
    inner = [placeholder(x.type) for x in node.inputs]
    one = node.op(*inner)
    consts, xs = (
        {x: i.node for x, i in zip(inner, inputs) if i.batched is b} for b in (False, True)
    )
    ys = results(one) if one.type.parts else [one]
    rows = LoopSpec(Steps.counting(length), placeholder(INDEX), consts, {}, xs, ys).build().ys
    return list(map(Batched, rows)) if one.type.parts else Batched(rows[0])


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
    given = {x: Batched(value, False) for x, value in values.items()}
    for x, extra in splits.items():
        if extra:
            row = values[x].shape[extra:]
            given[x] = Batched(reshape(broadcast_to(values[x], shape + row), (length, *row)))
    rows = [x.full(length) for x in batch([as_node(x) for x in leaves], given, length)]
    return jax.tree.unflatten(structure, [reshape(x, shape + x.shape[1:]) for x in rows])


def _batch_for(x: Node, value: Node) -> Node:
    if value.ndim < x.ndim or not shapes_agree(
        value.type.shape[value.ndim - x.ndim :], x.type.shape
    ):
        raise ShapeError(f"A batch of {x} must end in its shape, but is {value.type}.")
    if (value + x.dtype.type(0)).dtype != x.dtype:
        raise TypeError(f"A batch of {x} cannot be {value.type}. Convert it with astype.")
    return astype(value, x.dtype)
