"""A graph as a JAX primitive, so that JAX's transformations use our derivatives and not its own.

JAX cannot transpose a while loop, and would turn a branch that was not taken into NaN. So
differentiating a call gives two more: one for the outputs and for what the backward pass needs
of the forward one, and one that is linear in the tangents and knows its own transpose.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from probgraph.core.autodiff.derivatives import vjp
from probgraph.core.control_flow.batching import batch
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Batched, Node, toposort
from probgraph.core.graph.traversal import dependents, substitute
from probgraph.core.graph.types import Type
from probgraph.core.primitives.casting import jax_dtype
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.shapes import BroadcastTo
from probgraph.core.rewrites.phases import optimise

_MAX_CACHED = 256


@dataclass(frozen=True)
class Call:
    """A body of known shapes, or its transpose in the arguments from position `linear_from` on."""

    body: Body
    linear_from: int | None = None

    def __call__(self, *args: Any) -> list[jax.Array]:
        return _primitive.bind(*args, call=self)

    @functools.cached_property
    def graph(self) -> Body:
        """What the call computes. A transpose is worked out only if forward mode asks for it."""
        if self.linear_from is None:
            return self.body
        count = len(self.body.arguments)
        return _transpose_body(self.body, tuple(i >= self.linear_from for i in range(count)))

    @property
    def results(self) -> Sequence[Node]:
        """Nodes with the types of the results."""
        is_plain = self.linear_from is None
        return self.body.outputs if is_plain else self.body.arguments[self.linear_from :]

    def __repr__(self) -> str:
        return "graph"


def _fresh(nodes: Sequence[Node]) -> list[Node]:
    return [placeholder(Type(x.type.shape, x.dtype)) for x in nodes]


@functools.lru_cache(_MAX_CACHED)
def _transpose_body(body: Body, linear: tuple[bool, ...]) -> Body:
    """(*other arguments, *cotangents) -> the cotangents of the arguments that it is linear in."""
    arguments, cotangents = [placeholder(x.type) for x in body.arguments], _fresh(body.outputs)
    wrt = list(itertools.compress(arguments, linear))
    pulled = vjp(body(*arguments), wrt, cotangents)
    others = [x for x, is_linear in zip(arguments, linear) if not is_linear]
    return Body([*others, *cotangents], substitute(pulled, {x: zeros_like(x) for x in wrt}))


@functools.lru_cache(_MAX_CACHED)
def _linearise(body: Body, active: tuple[bool, ...]) -> tuple[Call, Call]:
    """Calls for (*outputs, *residuals), and for the tangents of the outputs that are floats."""
    arguments = [placeholder(x.type) for x in body.arguments]
    outputs = body(*arguments)
    floats = [y for y in outputs if y.type.is_inexact]
    cotangents = _fresh(floats)
    pulled = vjp(floats, list(itertools.compress(arguments, active)), cotangents)
    joint = optimise([*outputs, *pulled], final=False)
    outputs, pulled = joint[: len(outputs)], joint[len(outputs) :]
    backward = dependents(toposort(pulled), cotangents)
    forward = set(toposort(outputs))

    def is_residual(x: Node) -> bool:
        is_free = x.is_constant or x.type.parts or isinstance(x.op, BroadcastTo)
        return (
            x not in backward
            and not is_free
            and (x in forward or not x.inputs or x.inputs[0].type.parts != ())
        )

    residuals = [x for x in toposort(pulled, stop=is_residual) if is_residual(x)]
    linear = Call(Body([*residuals, *cotangents], pulled), len(residuals))
    return Call(Body(arguments, [*outputs, *residuals])), linear


@functools.lru_cache(_MAX_CACHED)
def _optimise_body(body: Body) -> Body:
    return Body(body.arguments, optimise(body.outputs))


def _lower(*args: Any, call: Call) -> list[jax.Array]:
    return [jnp.asarray(x) for x in _optimise_body(call.graph).lower(*args)]


def _types(*_: Any, call: Call) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, jax_dtype(x)) for x in call.results]


def _jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[list[Any], list[Any]]:
    active = tuple(
        not isinstance(t, ad.Zero) and x.type.is_inexact
        for t, x in zip(tangents, call.graph.arguments)
    )
    forward, linear = _linearise(call.graph, active)
    found = forward(*primals)
    outputs, residuals = found[: len(call.results)], found[len(call.results) :]
    pushed = iter(linear(*residuals, *itertools.compress(tangents, active)))
    return outputs, [
        next(pushed) if x.type.is_inexact else ad.Zero(jax.typeof(y).to_tangent_aval())
        for x, y in zip(call.results, outputs)
    ]


def _transpose(cotangents: Any, *args: Any, call: Call) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, args))
    known = [x for x, is_linear in zip(args, linear) if not is_linear]
    is_expected = call.linear_from == len(known) and not any(linear[: len(known)])
    transposed = call.body if is_expected else _transpose_body(call.graph, linear)
    pulled = iter(Call(transposed)(*known, *map(ad.instantiate_zeros, cotangents)))
    return [next(pulled) if is_linear else None for is_linear in linear]


@functools.lru_cache(_MAX_CACHED)
def _batch_body(
    body: Body, batched: tuple[bool, ...], length: int
) -> tuple[Call, list[int | None]]:
    inputs = [
        Batched(placeholder(x.type.with_shape((length,) * is_batched + x.shape)), is_batched)
        for x, is_batched in zip(body.arguments, batched)
    ]
    found = batch(body.outputs, dict(zip(body.arguments, inputs)), length)
    call = Call(Body([x.node for x in inputs], [y.node for y in found]))
    return call, [0 if y.batched else None for y in found]


def _batch(_: Any, args: Any, axes: Any, *, call: Call) -> tuple[list[Any], list[int | None]]:
    if all(axis is None for axis in axes):
        return call(*args), [None] * len(call.results)
    rows = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes)]
    batched = tuple(axis is not None for axis in axes)
    new, result_axes = _batch_body(call.graph, batched, len(rows[batched.index(True)]))
    return new(*rows), result_axes


_primitive = Primitive("probgraph")
_primitive.multiple_results = True
_primitive.def_impl(jax.jit(_lower, static_argnames="call"))
_primitive.def_abstract_eval(_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_lower, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
