"""Jacobians, Hessians and their products with vectors, all built on the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from probgraph.core.autodiff.grad import grad, pull_cotangents
from probgraph.core.control_flow.batching import vectorize
from probgraph.core.graph.leaves import as_node, placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.sizes import Padded
from probgraph.core.graph.traversal import substitute
from probgraph.core.graph.types import ShapeError, Type, shapes_agree
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.creation import arange, eye, zeros, zeros_like
from probgraph.core.primitives.elementwise import sin
from probgraph.core.primitives.shapes import reshape
from probgraph.core.rewrites.dynamic_shapes import resolve_padding


def vjp(outputs: Any, wrt: Any, cotangents: Any) -> Any:
    """u' J: the cotangents u of the outputs, pulled back to `wrt`.

    Each argument is a node, or a tuple, list or dict of them. The result is shaped like `wrt`.
    """
    variables, structure = jax.tree.flatten(wrt)
    found = pull_cotangents(_pair_with_values(outputs, cotangents, "cotangent"), variables)
    return jax.tree.unflatten(structure, _or_zeros(found, variables))


def jvp(outputs: Any, wrt: Any, tangents: Any) -> Any:
    """J v: the change in the outputs as `wrt` moves along the tangents v.

    u' J is linear in u, and pulling v back through that gives J v.
    """
    leaves, structure = jax.tree.flatten(outputs)
    histories = [_as_buffer(as_node(y)) for y in leaves]
    nodes = [y for y, _ in histories]
    pairs = _pair_with_values(wrt, tangents, "tangent")
    variables, directions = [x for x, _ in pairs], [v for _, v in pairs]
    probes = {y: _probe(y) for y in nodes if y.type.is_inexact}
    pulled = pull_cotangents(list(probes.items()), variables)
    seeds = [(g, v) for g, v in zip(pulled, directions) if g is not None]
    pushed = _or_zeros(pull_cotangents(seeds, list(probes.values())), list(probes))
    found = dict(zip(probes, substitute(pushed, {u: _probe_value(y) for y, u in probes.items()})))
    changes = [trim(found[y] if y in found else zeros(y.shape)) for y, trim in histories]
    return jax.tree.unflatten(structure, changes)


def jacobian(
    expression: Any,
    wrt: Any,
    consider_constant: Sequence[Node] | None = None,
    disconnected_inputs: Any = "raise",
) -> Any:
    """d expression / d x, of shape `expression.shape + x.shape`, for each x of `wrt`."""
    y, trim = _as_buffer(as_node(expression))
    if y.dtype.kind == "c":
        raise TypeError(f"jacobian needs a real expression, not {y}. Stack its two parts.")
    probe = _probe(y)
    rows = grad(None, wrt, consider_constant, disconnected_inputs, known_grads={y: probe})
    basis = reshape(eye(y.size, dtype=y.dtype), y.shape + y.shape)
    return jax.tree.map(trim, vectorize(rows, {probe: basis}))


def hessian(
    cost: Any,
    wrt: Any,
    consider_constant: Sequence[Node] | None = None,
    disconnected_inputs: Any = "raise",
) -> Any:
    """The second derivatives of a scalar, of shape `x.shape + x.shape`, for each x of `wrt`."""
    gradients = grad(cost, wrt, consider_constant, disconnected_inputs)
    return jax.tree.map(lambda g, x: jacobian(g, x, consider_constant, "ignore"), gradients, wrt)


def hessian_vector_product(cost: Any, wrt: Any, p: Any) -> Any:
    """H p, at the cost of a few gradients. With several `wrt`, H has their cross terms too."""
    return vjp(grad(cost, wrt), wrt, p)


def _as_buffer(y: Node) -> tuple[Node, Callable[[Node], Node]]:
    """A padded history's buffer, and what cuts an array to its length. Others stay as they are."""
    (resolved,) = resolve_padding([y])
    if not isinstance(resolved.op, Padded):
        return y, lambda x: x
    buffer, length = resolved.inputs
    return buffer, lambda x: Padded()(x, length)


def _pair_with_values(nodes: Any, values: Any, role: str) -> list[tuple[Node, Node]]:
    """Each node with its value, which must have its shape."""
    structure: Any
    leaves, structure = jax.tree.flatten(nodes)
    if isinstance(nodes, list | tuple) and isinstance(values, list | tuple):
        values = type(nodes)(values)
    try:
        given = structure.flatten_up_to(values)
    except ValueError as error:
        raise TypeError(f"The {role}s must be nested as {nodes} is. {error}") from None
    pairs = list(zip(map(as_node, leaves), map(as_node, given)))
    for x, value in pairs:
        if not shapes_agree(x.type.shape, value.type.shape):
            raise ShapeError(f"The {role} of {x} must have its shape, but is {value}.")
    return pairs


def _probe(y: Node) -> Node:
    return placeholder(Type(y.type.shape, y.dtype))


def _probe_value(y: Node) -> Node:
    """A value for a probe, with no symmetry by which the checks that read it could pass."""
    return reshape(sin(astype(arange(y.size) + 1, y.dtype)), y.shape)


def _or_zeros(found: Sequence[Node | None], like: Sequence[Node]) -> list[Node]:
    return [zeros_like(x) if g is None else g for g, x in zip(found, like)]
