"""Refusing a switch on time inside a wrapped JAX function, where no mode can be put for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from probgraph.core.backend import double_precision
from probgraph.core.node import Node

_JUMPS = {"lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round", "rem"}
# What a value follows. One that is computed from several follows the last of them in this order.
NOTHING, TIME, STATE = range(3)


def refuse_switch_on_time(node: Node, follows: Sequence[int]) -> None:
    """Raise if a wrapped function compares or rounds an operand that follows the time alone."""
    if TIME not in follows or not all(x.type.is_static for x in node.inputs):
        return
    examples = [jax.ShapeDtypeStruct(x.type.shape, x.dtype) for x in node.inputs]
    with double_precision():
        traced = jax.make_jaxpr(node.op.apply)(*examples)
    if _jumps_in_time(traced, follows):
        raise ValueError(
            f"{node.op.label} compares or rounds the time, and odeint cannot step to a jump inside "
            "wrap_jax. Compute that part with probgraph, as in t > 8 or pg.interp(t, ...), and "
            f"pass it in.\n  Built at {node.origin}"
        )


def _jumps_in_time(jaxpr: Any, arguments: Sequence[int]) -> bool:
    # The operands that a branch or a loop does not take come first.
    follows = dict(zip(reversed(jaxpr.invars), reversed(arguments)))
    for equation in jaxpr.eqns:
        own = [NOTHING if isinstance(x, Literal) else follows.get(x, 0) for x in equation.invars]
        follows |= dict.fromkeys(equation.outvars, max(own, default=NOTHING))
        if max(own, default=NOTHING) == TIME and _is_jump(equation):
            return True
        if any(_jumps_in_time(inner, own) for inner in jaxprs_in_params(equation.params)):
            return True
    return False


def _is_jump(equation: Any) -> bool:
    if equation.primitive.name == "convert_element_type":
        before, after = (x[0].aval.dtype.kind for x in (equation.invars, equation.outvars))
        return before == "f" and after in "biu"
    return equation.primitive.name in _JUMPS
