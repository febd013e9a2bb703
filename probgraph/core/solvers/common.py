"""What the solvers share: states that are pytrees, tolerances, rounding error, and failure."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph.core.graph.body import Body, Scope
from probgraph.core.graph.leaves import as_node, constant
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, substitute
from probgraph.core.graph.types import ShapeError, shapes_agree
from probgraph.core.numpy.manipulation import append
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import (
    MASK,
    SELECT,
    abs,
    add,
    divide,
    isfinite,
    logical_and,
    logical_or,
    maximum,
    multiply,
    negative,
    subtract,
    where,
)
from probgraph.core.primitives.identity import Annotation, Identity, require, stop_gradient
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import broadcast_to

# A node, or a tuple, list or dict of states.
State = Any


@dataclass(frozen=True)
class Approximate(Annotation):
    """The solution of a differential equation, whose last digits depend on the release."""


class SolverInfo(NamedTuple):
    """How a solve went: whether it converged, and the steps that it tried. Both are nodes."""

    success: Node
    steps: Node


class Check(NamedTuple):
    """What must hold of a solve. The message has `{}` for each detail, which is an integer."""

    holds: Node
    message: str
    details: tuple[Any, ...] = ()


class Outcome(NamedTuple):
    """A solver's values, which mean nothing unless every check holds."""

    values: list[Node]
    steps: Node
    checks: list[Check]

    def checked_values(self, raises: bool) -> list[Node]:
        """The values, checked. A failure is an error if `raises` is true, and otherwise NaN."""
        if not raises:
            return [x * where(self.info.success, 1.0, np.nan) for x in self.values]
        values = self.values
        for holds, message, details in self.checks:
            values = [require(x, holds, message, *details) for x in values]
        return values

    @property
    def info(self) -> SolverInfo:
        return SolverInfo(every([check.holds for check in self.checks]), self.steps)


def every(conditions: Sequence[Node]) -> Node:
    """The conjunction of the conditions."""
    return functools.reduce(logical_and, conditions, constant(True))


def all_true(arrays: Iterable[Node]) -> Node:
    """Whether every entry of every array is true."""
    return every([reductions.all(x) for x in arrays])


def any_true(arrays: Iterable[Node]) -> Node:
    """Whether some entry of some array is true."""
    return functools.reduce(logical_or, map(reductions.any, arrays), constant(False))


def largest(arrays: Iterable[Node]) -> Node:
    """The largest entry of all the arrays, or NaN if one is. An empty array counts as 0."""
    each = (reductions.max(append(x, zeros(1, x.dtype))) if x.ndim else x for x in arrays)
    return stop_gradient(functools.reduce(maximum, each))


def flatten_start(start: State, name: str) -> tuple[list[Node], Any]:
    """The leaves of an initial state in their common floating dtype, and its structure."""
    leaves, structure = jax.tree.flatten(start)
    if not leaves:
        raise ValueError(f"{name} must hold at least one number, not {start!r}.")
    return [astype(x, x.dtype) for x in promote(*leaves, inexact=True)], structure


def flatten_like(result: State, structure: Any, parts: Sequence[Node]) -> list[Node]:
    """The leaves of what a user's function returned, which must match the state's `parts`."""
    like = jax.tree.unflatten(structure, parts)
    if type(like) in (list, tuple) and isinstance(result, list | tuple):
        result = type(like)(result)
    try:
        found = [as_node(x) for x in structure.flatten_up_to(result)]
    except (TypeError, ValueError) as error:
        raise TypeError(f"The state is {like}, but func returns {result}.") from error
    for x, part in zip(found, parts):
        if x.ndim and not shapes_agree(x.type.shape, part.type.shape):
            raise ShapeError(f"The state holds {part.type}, but func returns {x.type} for it.")
        if promote(x, part)[0].dtype != part.dtype:
            raise TypeError(f"The state is {part.dtype}, but func returns {x.dtype}. Convert one.")
    return [broadcast_to(astype(x, part.dtype), part.shape) for x, part in zip(found, parts)]


def trace_body(
    function: Callable[[list[Node]], list[Node]], examples: Sequence[Node]
) -> tuple[Body, list[Node]]:
    """Trace `function` into a body, and list the outer nodes that it takes as further arguments."""
    scope = Scope()
    arguments = [scope.argument(x.type) for x in examples]
    outputs = function(arguments)
    stand_ins = scope.stand_ins(outputs)
    return Body([*arguments, *stand_ins.values()], substitute(outputs, stand_ins)), [*stand_ins]


def require_args(args: Any) -> None:
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as (rate,), not {args!r}.")


def tolerances(rtol: Any, atol: Any, default: float) -> tuple[float, float | None]:
    """The tolerances that a user gave, checked. `default` is that of `rtol`."""
    rtol = default if rtol is None else rtol
    given = [rtol] if atol is None else [rtol, atol]
    if not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in given):
        raise ValueError(f"rtol and atol must be numbers, none negative, not {rtol!r}, {atol!r}.")
    if not rtol and not atol:
        raise ValueError("With an rtol of zero, give an atol above zero.")
    return float(rtol), None if atol is None else float(atol)


def magnitudes(outputs: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
    """The size that each output would have if no terms cancelled, such as |a| + |b| for a - b.

    Rounding the sources, and what is computed from them, changes it by about eps times this.
    """
    order = toposort(outputs)
    varying = dependents(order, sources)
    found: dict[Node, Node] = {}
    for node in order:
        if node.type.is_inexact and not node.type.parts:
            is_computed = node in varying and node.inputs
            found[node] = _magnitude(node, found, varying) if is_computed else abs(node)
    return [where(isfinite(found[x]), found[x], 0) for x in outputs]


def _magnitude(node: Node, found: dict[Node, Node], varying: set[Node]) -> Node:
    op, sizes = node.op, [found.get(x, x) for x in node.inputs]
    if op is negative or isinstance(op, Identity):
        return sizes[0]
    if op is add or op is subtract:
        return add(*sizes)
    if op is divide:
        return sizes[0] / abs(node.inputs[1])
    is_linear = op.moves_entries or isinstance(op, Contract | reductions.Sum)
    if op in (multiply, SELECT, MASK) or (is_linear and node.dtype.kind == "f"):
        return abs(op(*sizes)) if is_linear else op(*sizes)
    if not isinstance(op, Elementwise):
        return broadcast_to(largest([abs(node)]), node.shape)
    terms = [
        abs(partial(astype(found[x], node.dtype), node, *node.inputs))
        for partial, x in zip(op.partials, node.inputs)
        if partial and x in varying and x in found
    ]
    return functools.reduce(add, terms, abs(node))
