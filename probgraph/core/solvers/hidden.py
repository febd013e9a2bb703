"""Jumps inside a wrapped JAX function or a while loop, where no mode can be put for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import make_jaxpr

from probgraph.core.graph.body import every_node
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents
from probgraph.core.loops.spec import LoopSpec
from probgraph.core.primitives.foreign import needed
from probgraph.imports import importing

# What a value follows. One that is computed from several follows the last of them in this order.
NOTHING, TIME, STATE = range(3)

_JUMPS = {"lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round", "rem"}
_JUMPS |= {"argmax", "argmin"}
# JAX's functions that compare only to choose between formulas that meet.
_CONTINUOUS = {"_interp", "_ndtr", "expm", "_solve", "solve", "inv", "det", "hypot", "elu", "selu"}
_CONTINUOUS |= {"leaky_relu", "sinc"}


def in_wrapped(node: Node, follows: Sequence[int]) -> set[int]:
    """What the jumps of a wrapped function follow, given what its operands do."""
    traced = node.op.outline(node.inputs, lambda f, *xs: make_jaxpr(f)(*xs))
    return set(_in_jaxpr(traced, follows))


def _in_jaxpr(jaxpr: Any, arguments: Sequence[int]) -> Iterator[int]:
    with importing:
        from jax.extend.core import Literal, jaxprs_in_params  # which is slow to import

    # The operands that a branch or a loop does not take come first.
    follows = dict(zip(reversed(jaxpr.invars), reversed(arguments)))
    for equation in needed(jaxpr.eqns, jaxpr.outvars):
        own = [NOTHING if isinstance(x, Literal) else follows.get(x, 0) for x in equation.invars]
        name, level = equation.primitive.name, max(own, default=NOTHING)
        follows |= dict.fromkeys(equation.outvars, level)
        if _is_jump(equation):
            yield level
        if name in ("scan", "while"):  # a carry comes to follow whatever the loop reads
            own = [level] * len(own)
        # Error control deals with a kink in the state, and a custom rule vouches for a derivative.
        is_continuous = name.startswith("custom_") or equation.params.get("name") in _CONTINUOUS
        for inner in jaxprs_in_params(equation.params):
            yield from (x for x in _in_jaxpr(inner, own) if x == TIME or not is_continuous)


def _is_jump(equation: Any) -> bool:
    if not equation.invars or not jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
        return False
    if equation.primitive.name == "convert_element_type":
        return not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)
    return equation.primitive.name in _JUMPS


def in_while_loop(node: Node, follows: Sequence[int], jumps: Callable[[Node], bool]) -> set[int]:
    """What the jumps of a loop with a stop flag follow, given what its operands do."""
    spec, levels = LoopSpec.of(node), dict(zip(node.inputs, follows))
    anywhere, on_state = (
        _moving_jumps(spec, {x for x in levels if levels[x] >= least}, jumps)
        for least in (TIME, STATE)
    )
    return {STATE if x in on_state else TIME for x in anywhere}


def _moving_jumps(spec: LoopSpec, sources: set[Node], jumps: Callable[[Node], bool]) -> set[Node]:
    """The jumps in a loop's numbers that move with some of its operands.

    The stop is one too, unless it watches an iteration that reads them: that has converged.
    """
    assert spec.until is not None
    reads = [x for x, outer in (spec.consts | spec.xs).items() if outer in sources]
    starts = [x for x, carry in spec.carries.items() if carry.init in sources]
    moving, driven = _reached(spec, [*reads, *starts]), _reached(spec, reads)
    numbers = [carry.update for x, carry in spec.carries.items() if x.dtype != bool] + spec.ys
    flags = [spec.carries[x].update for x in toposort(numbers) if x in spec.carries]
    found = {
        x
        for x in moving.intersection(toposort([*numbers, *flags]))
        if jumps(x) or any(any(map(jumps, every_node(body.outputs))) for body in x.op.bodies)
    }
    watched = set(toposort([spec.until])) & driven
    converges = any(x.type.is_inexact and x in watched for x in spec.carries)
    return found | {spec.until} if spec.until in moving and not converges else found


def _reached(spec: LoopSpec, arguments: Sequence[Node]) -> set[Node]:
    """The nodes of a loop's body that depend on these arguments, at this step or an earlier one."""
    found = dependents(toposort(spec.outputs), arguments)
    more = [x for x, carry in spec.carries.items() if carry.update in found and x not in found]
    return _reached(spec, [*arguments, *more]) if more else found
