"""What the line that made an equation says of an index that is out of range.

A jaxpr does not record whether a mode was asked for: `x.at[i].add(y)` and the same call with
`mode="drop"` trace alike. So the answer is read from the calls that led to the equation.
"""

from __future__ import annotations

import dis
import itertools
import os
from types import CodeType

import numpyro
from jax.lax import GatherScatterMode

from probgraph.core.graph.origin import Origin
from probgraph.core.runtime import jax_internals
from probgraph.inference.bridge.jaxprs.values import JAX_FOLDER, Equation

_NUMPYRO_FOLDER = os.path.dirname(numpyro.__file__) + os.sep
_NUMPYROS_INDEXING = os.path.join(_NUMPYRO_FOLDER, "ops", "indexing.py")  # `Vindex`, for users
# `repeat`, `nonzero`, `unique` and their like work by dropping entries.
_ARRAY_ROUTINES = ("lax_numpy.py", "setops.py")
_KEYWORDS = {"mode", "fill_value"}


def clips(equation: Equation) -> bool:
    """Whether clipping was asked for. JAX picks that mode itself when it batches a slice."""
    within_jax = itertools.takewhile(_is_jaxs, jax_internals.frames_of(equation))
    is_slice = any(code.co_name.endswith("slice") for code, _ in within_jax)
    return equation.params.get("mode") == GatherScatterMode.CLIP and not is_slice


def is_deliberate(equation: Equation) -> bool:
    """Whether the call names a mode, or the index is a library's own and not the model's."""
    frames = jax_internals.frames_of(equation)
    within_jax = [code for code, _ in itertools.takewhile(_is_jaxs, frames)]
    routines = [x.co_name for x in within_jax if x.co_filename.endswith(_ARRAY_ROUTINES)]
    if routines and routines[-1] != "bincount":
        return True
    if (caller := next(itertools.filterfalse(_is_jaxs, frames), None)) is None:
        return False
    file = caller[0].co_filename
    is_numpyros = file.startswith(_NUMPYRO_FOLDER) and file != _NUMPYROS_INDEXING
    return is_numpyros or not _KEYWORDS.isdisjoint(_keywords(*caller))


def place_of(equation: Equation) -> str:
    """The file and line of the call, for a message."""
    for code, offset in itertools.filterfalse(_is_jaxs, jax_internals.frames_of(equation)):
        if not code.co_filename.startswith(_NUMPYRO_FOLDER):
            line = next(line for _, end, line in code.co_lines() if offset < end)
            return str(Origin(code.co_filename, line or code.co_firstlineno))
    return "a line that JAX did not record"


def _is_jaxs(frame: tuple[CodeType, int]) -> bool:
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
