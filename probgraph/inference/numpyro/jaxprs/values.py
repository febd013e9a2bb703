"""JAX's values and equations as nodes, and the op for an equation that is not translated."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.body import every_node
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import evaluate, known_length
from probgraph.core.graph.types import Type
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.rewrites.algebra import fold_constants

Equation = Any  # a JaxprEqn

MAX_HOST_STEPS = 50_000  # ops in loops, beyond which compiling is quicker than NumPy
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def inner_jaxpr(closed: Any) -> Any:
    """The variables and equations of a jaxpr, which before jax 0.11 were in an object within it."""
    return closed if hasattr(closed, "outvars") else closed.jaxpr


def is_jax_builtin(closed: Any) -> bool:
    """Whether the jaxpr comes from a function that JAX itself defines."""
    source = inner_jaxpr(closed).debug_info.func_src_info or ""
    return source.partition(" at ")[2].startswith(JAX_FOLDER)


def is_key(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def type_of(aval: Any) -> Type:
    """The type of a JAX value. A random key is held as its raw integers."""
    aval = jax.eval_shape(jax.random.key_data, aval) if is_key(aval) else aval
    return Type(tuple(aval.shape), np.dtype(aval.dtype))


def as_operand(value: Any, aval: Any) -> Node:
    """A node of exactly that dtype, for a node or for a constant of JAX's."""
    dtype = type_of(aval).dtype
    if isinstance(value, Node):
        return pg.astype(value, dtype)
    if is_key(aval):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return pg.constant(np.asarray(value, dtype))


def fold_if_constant(node: Node) -> Node:
    """Evaluate a node of constants now, so that later steps can tell which entries it picks."""
    found = fold_constants.apply(node)
    return node if found is None else found


def compute(outputs: Sequence[Node], values: Mapping[Node, np.ndarray]) -> list[np.ndarray]:
    """Evaluate graphs with NumPy, or compile them if they hold long loops."""
    steps = sum(
        (known_length(x.inputs[0]) or 0) * len(toposort(x.op.body.outputs))
        for x in every_node(outputs)
        if isinstance(x.op, Loop)
    )
    if steps <= MAX_HOST_STEPS:
        return evaluate(outputs, values)
    return pg.function(list(values), list(outputs), on_unused_input="ignore")(*values.values())


@dataclass(frozen=True, eq=False)
class Opaque(JaxOp):
    """One equation, which JAX computes and differentiates by its own rules.

    It has a fixed `type`, by which a model knows not to widen its operands.
    """

    equation: Equation
    type: Type

    @property
    def label(self) -> str:
        return f"JAX's {self.equation.params.get('name') or self.equation.primitive.name}"

    def infer(self, *inputs: Node) -> Type:
        return self.type

    def apply(self, *args: Any) -> Any:
        equation, primitive = self.equation, self.equation.primitive
        operands = [
            jax.random.wrap_key_data(x) if is_key(var.aval) else jnp.asarray(x)
            for x, var in zip(args, equation.invars)
        ]
        with equation.ctx.manager:
            found = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        found = found if primitive.multiple_results else [found]
        return [jax.random.key_data(y) if is_key(jax.typeof(y)) else jnp.asarray(y) for y in found]
