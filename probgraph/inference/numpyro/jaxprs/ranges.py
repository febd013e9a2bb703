"""Finding the indices of a jaxpr that are out of range, which JAX would silently clamp or drop.

Two kinds are allowed. The first has an explicit mode. A jaxpr does not record that, since
`x.at[i].add(y)` traces alike with `mode="drop"`, so it is read from the calls that led to the
equation. The second is guarded: JAX computes both branches of `jnp.where(t < len(y), y[t], 0)`,
and so reads past the end on purpose.
"""

from __future__ import annotations

import dis
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import numpyro
from jax.extend.core import jaxprs_in_params
from jax.lax import GatherScatterMode

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.origin import Origin
from probgraph.core.graph.traversal import free_variables
from probgraph.core.graph.types import BOOL, INT
from probgraph.core.primitives.foreign import live_equations
from probgraph.core.runtime import jax_internals
from probgraph.inference.numpyro.jaxprs import translation
from probgraph.inference.numpyro.jaxprs.primitives import ENTRYWISE
from probgraph.inference.numpyro.jaxprs.translation import Jaxpr, Translator
from probgraph.inference.numpyro.jaxprs.values import (
    JAX_FOLDER,
    Equation,
    compute,
    inner_jaxpr,
    is_jax_builtin,
    type_of,
)

_NUMPYRO_FOLDER = os.path.dirname(numpyro.__file__) + os.sep
_NUMPYRO_INDEXING = os.path.join(_NUMPYRO_FOLDER, "ops", "indexing.py")  # `Vindex`, for users
# `repeat`, `nonzero`, `unique` and their like work by dropping entries.
_ARRAY_ROUTINES = ("lax_numpy.py", "setops.py")
_KEYWORDS = {"mode", "fill_value"}

# The conditions under which a variable's entry is used. Each is a scalar or has its shape.
Guards = frozenset[Node]


class IndexRange(NamedTuple):
    """The positions at which one equation indexes one axis.

    Attributes:
        site: The equation that stands for the model's own call.
        length: That of the axis.
        nodes: The first and the last position, and then the conditions under which they matter.
            All have one shape, which starts with an axis for each scan that the equation is in.
    """

    site: Equation
    length: int
    nodes: Sequence[Node]

    def only_if(self, *conditions: Node) -> IndexRange:
        spread = [pg.broadcast_to(x, self.nodes[0].shape) for x in conditions]
        return self._replace(nodes=[*self.nodes, *spread])


def index_ranges(
    closed: Jaxpr, args: Sequence[Node], site: Equation | None = None
) -> list[IndexRange]:
    """The range of every index at any depth, except those with an explicit mode."""
    jaxpr = inner_jaxpr(closed)
    equations = live_equations(jaxpr.eqns, jaxpr.outvars)
    unchecked = {i: x for i, x in enumerate(equations) if _needs_check(x, site)}
    if not unchecked:
        return []
    unknown = [var for var, x in zip(jaxpr.invars, args) if x.type.is_inexact and not x.is_constant]
    variables = selectors(equations, unknown)
    variables += [var for equation in unchecked.values() for var in _index_operands(equation)]
    nodes = dict(zip(map(id, variables), Translator().values(closed, args, variables)))
    guards = guards_of(equations, jaxpr.outvars, nodes)
    return [
        found.only_if(*(x for x in guards[i] if not x.ndim))
        for i, equation in unchecked.items()
        for found in _ranges(
            equation, [nodes[id(x)] for x in _index_operands(equation)], guards[i], site
        )
    ]


def require_in_range(ranges: Sequence[IndexRange], values: Mapping[Node, np.ndarray]) -> None:
    """Raise for any index that follows from data and `values`, and is out of range.

    A branch counts as taken unless they show otherwise.
    """

    def is_known(node: Node) -> bool:
        return all(x in values for x in free_variables([node]))

    for site, length, nodes in ranges:
        if not is_known(nodes[0]):
            continue
        first, last, *conditions = compute(list(filter(is_known, nodes)), values)
        is_taken = np.all([np.ones(first.shape, bool), *conditions], 0)
        if outside := [*last[is_taken & (last >= length)], *first[is_taken & (first < 0)]]:
            which = f"The index {outside[0]}" if outside[0] >= length else "A negative index"
            raise IndexError(
                f"{which} is out of range for an axis of length {length}, so JAX would take "
                "another entry or leave it out. Do the indices count from 1? If this is meant, "
                'write the mode in the call: x.at[i].get(mode="clip"), or mode="drop" for an '
                f"update or a segment_sum.\n  Indexed at {call_location(site)}"
            )


def _is_indexing(equation: Equation) -> bool:
    name = equation.primitive.name
    return name in ("gather", "dynamic_slice", "dynamic_update_slice") or name.startswith("scatter")


def _needs_check(equation: Equation, site: Equation | None) -> bool:
    """Whether it is, or holds, an index that is to be checked."""
    if not _is_indexing(equation):
        site = _calling_equation(equation, site)
        inner = (x for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns)
        return any(_needs_check(x, site) for x in inner)
    is_asked_for = clips(equation) or is_intentional(site or equation)
    return not is_asked_for and all(var.aval.size for var in equation.invars)


def _calling_equation(equation: Equation, site: Equation | None) -> Equation | None:
    """The equation that knows the caller: JAX traces its own jitted functions only once."""
    is_library = equation.primitive.name == "jit" and is_jax_builtin(equation.params["jaxpr"])
    return site or (equation if is_library else None)


def _index_operands(equation: Equation) -> Sequence[Any]:
    """The operands on which its indices can depend."""
    if not _is_indexing(equation):
        return equation.invars
    first = 2 if equation.primitive.name == "dynamic_update_slice" else 1
    return equation.invars[first : None if "slice" in equation.primitive.name else 2]


def _ranges(
    equation: Equation, args: list[Node], guards: Guards, site: Equation | None
) -> Iterator[IndexRange]:
    name, params = equation.primitive.name, equation.params
    if _is_indexing(equation):
        shape = equation.invars[0].aval.shape
        within = params["dimension_numbers"].offset_dims if name == "gather" else None
        is_read = [pg.any(x, within) for x in guards if x.ndim]  # for each window, or for all
        for axis, (starts, size) in _windows(equation, args).items():
            starts = pg.astype(starts, INT)
            first, last = (starts, starts) if is_read else (starts.min(), starts.max())
            found = IndexRange(site or equation, shape[axis], [first, last + size - 1])
            yield found.only_if(*is_read)
    elif name == "scan":
        yield from _in_scan(equation, args, site) if params["length"] else ()
    elif name == "cond":
        chosen = pg.clip(args[0], 0, len(params["branches"]) - 1)
        for i, branch in enumerate(params["branches"]):
            for found in index_ranges(branch, args[1:], site):
                yield found.only_if(pg.equal(chosen, i))
    elif name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = [placeholder(x.type) for x in args[second:]]
        yield from index_ranges(params["cond_jaxpr"], [*args[:first], *state], site)
        yield from index_ranges(params["body_jaxpr"], [*args[first:second], *state], site)
    else:
        called = [params[key] for key in ("jaxpr", "call_jaxpr") if key in params]
        for closed in called:
            own = [placeholder(type_of(var.aval)) for var in inner_jaxpr(closed).invars]
            is_call = [x.shape for x in own] == [x.shape for x in args]
            yield from index_ranges(
                closed, args if is_call else own, _calling_equation(equation, site)
            )


def _windows(equation: Equation, indices: list[Node]) -> dict[int, tuple[Node, int]]:
    """For each axis that is indexed, where the windows start and how long they are."""
    name, params = equation.primitive.name, equation.params
    if "slice" in name:
        sizes = params.get("slice_sizes") or equation.invars[1].aval.shape if indices else ()
        return dict(enumerate(zip(indices, sizes)))
    d = params["dimension_numbers"]
    if name == "gather":
        axes, lengths = d.start_index_map, dict(enumerate(params["slice_sizes"]))
    else:
        dropped = {*d.inserted_window_dims, *d.operand_batching_dims}
        wide = [axis for axis in range(equation.invars[0].aval.ndim) if axis not in dropped]
        shape = equation.invars[2].aval.shape
        axes = d.scatter_dims_to_operand_dims
        lengths = {axis: shape[place] for axis, place in zip(wide, d.update_window_dims)}
    return {axis: (indices[0][..., i], lengths.get(axis, 1)) for i, axis in enumerate(axes)}


def _in_scan(equation: Equation, args: list[Node], site: Equation | None) -> list[IndexRange]:
    """The ranges at every step, as further outputs of the scan."""
    closed, count = equation.params["jaxpr"], len(translation.operands(equation, args)[1])
    inner: list[IndexRange] = []

    def body(values: Sequence[Node]) -> list[Node]:
        inner.extend(index_ranges(closed, values, site))
        carries = Translator()(closed, values, wanted=range(count))
        return [*carries, *(x for found in inner for x in found.nodes)]

    stacked = iter(translation.simplify_scan(body, equation, *args)[count:])
    return [found._replace(nodes=[next(stacked) for _ in found.nodes]) for found in inner]


def clips(equation: Equation) -> bool:
    """Whether clipping was asked for. JAX picks that mode itself when it batches a slice."""
    within_jax = itertools.takewhile(_is_jax_frame, jax_internals.frames_of(equation))
    is_slice = any(code.co_name.endswith("slice") for code, _ in within_jax)
    return equation.params.get("mode") == GatherScatterMode.CLIP and not is_slice


def is_intentional(equation: Equation) -> bool:
    """Whether the call names a mode, or the index is a library's own and not the model's."""
    frames = jax_internals.frames_of(equation)
    within_jax = [code for code, _ in itertools.takewhile(_is_jax_frame, frames)]
    routines = [x.co_name for x in within_jax if x.co_filename.endswith(_ARRAY_ROUTINES)]
    if routines and routines[-1] != "bincount":
        return True
    if (caller := next(itertools.filterfalse(_is_jax_frame, frames), None)) is None:
        return False
    file = caller[0].co_filename
    is_numpyros = file.startswith(_NUMPYRO_FOLDER) and file != _NUMPYRO_INDEXING
    return is_numpyros or not _KEYWORDS.isdisjoint(_keywords(*caller))


def call_location(equation: Equation) -> str:
    """The file and line of the call, for a message."""
    for code, offset in itertools.filterfalse(_is_jax_frame, jax_internals.frames_of(equation)):
        if not code.co_filename.startswith(_NUMPYRO_FOLDER):
            line = next(line for _, end, line in code.co_lines() if offset < end)
            return str(Origin(code.co_filename, line or code.co_firstlineno))
    return "a line that JAX did not record"


def _is_jax_frame(frame: tuple[CodeType, int]) -> bool:
    return frame[0].co_filename.startswith(JAX_FOLDER)


def _keywords(code: CodeType, offset: int) -> tuple[str, ...]:
    """The keywords of the call at a bytecode offset, which are a constant loaded just before it."""
    steps = [x for x in dis.get_instructions(code) if x.offset <= offset]
    for step in reversed(steps):
        if "CALL" not in step.opname and step.opname != "EXTENDED_ARG":
            is_constant = step is not steps[-1] and step.opcode in dis.hasconst
            names = code.co_consts[step.arg or 0] if is_constant else ()
            return names if isinstance(names, tuple) else ()
    return ()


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
    """The guards of each equation's results. `nodes` has the graph of each selector, by its id."""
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
    is_where = name == "jit" and params["name"] == "_where" and is_jax_builtin(params["jaxpr"])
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
