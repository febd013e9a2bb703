"""Where a value is of no account, since a `where` further on takes its other branch.

JAX computes both branches, so `jnp.where(t < len(y), y[t], 0)` reads past the end on purpose.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import BOOL, INT
from probgraph.inference.bridge.jaxprs.primitives import ENTRYWISE
from probgraph.inference.bridge.jaxprs.values import Equation, is_jaxs_own

# Each is a scalar, or has the variable's shape. An entry matters only where all of them hold.
Guards = frozenset[Node]


def selectors(equations: Sequence[Equation], unknown: Iterable[Any]) -> list[Any]:
    """The variables that choose between branches, less those that depend on `unknown` ones."""
    varying = set(map(id, unknown))
    for equation in equations:
        if not varying.isdisjoint(map(id, equation.invars)):
            varying.update(map(id, equation.outvars))
    return [x.invars[0] for x in equations if _selects(x) and id(x.invars[0]) not in varying]


def guards_of(
    equations: Sequence[Equation], outputs: Sequence[Any], nodes: Mapping[int, Node]
) -> list[Guards]:
    """For the results of each equation. `nodes` has the graph of each selector, by its id."""
    of_variable = dict.fromkeys(map(id, outputs), Guards())
    found = []
    for equation in reversed(equations):
        own = [of_variable[id(var)] for var in equation.outvars if id(var) in of_variable]
        found.append(later := own[0].intersection(*own))
        for position, var in enumerate(equation.invars):
            guards = {*later}
            if position and _selects(equation) and id(equation.invars[0]) in nodes:
                guards.add(_is_taken(equation, nodes[id(equation.invars[0])], position))
            kept = Guards(y for x in guards if (y := _for_operand(x, equation, var)) is not None)
            of_variable[id(var)] = kept & of_variable.get(id(var), kept)
    return found[::-1]


def _selects(equation: Equation) -> bool:
    name, params = equation.primitive.name, equation.params
    is_where = name == "jit" and params["name"] == "_where" and is_jaxs_own(params["jaxpr"])
    return is_where or name == "select_n"


def _is_taken(equation: Equation, which: Node, position: int) -> Node:
    if equation.primitive.name == "select_n":
        taken = pg.equal(pg.astype(which, INT), position - 1)
    else:
        taken = pg.equal(pg.astype(which, BOOL), position == 1)
    return pg.broadcast_to(taken, equation.outvars[0].aval.shape) if taken.ndim else taken


def _for_operand(guard: Node, equation: Equation, var: Any) -> Node | None:
    """A guard of the result as one of an operand, if their entries correspond."""
    if not guard.ndim:
        return guard
    name = equation.primitive.name
    keeps_order = name in ENTRYWISE or name == "squeeze" or _selects(equation)
    return (
        pg.reshape(guard, var.aval.shape) if keeps_order and var.aval.size == guard.size else None
    )
