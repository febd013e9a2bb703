"""`odeint`: ordinary differential equations, with SciPy's order of arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probgraph.core.graph.leaves import as_node, constant, placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import INT, ShapeError
from probgraph.core.numpy.mathematics import diff
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.elementwise import isfinite
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import concatenate
from probgraph.core.runtime.arguments import check_choice, require_count
from probgraph.core.solvers import adaptive, common, fixed_steps, runge_kutta, stiff
from probgraph.core.solvers.common import Check, Outcome, State
from probgraph.core.solvers.problem import Problem, VectorField

# Each method, with its default rtol.
_METHODS = {
    "dopri5": (adaptive.solve, 1e-6),
    "rk4": (fixed_steps.solve, runge_kutta.TOLERANCE),
    "kvaerno5": (stiff.solve, 1e-6),
}


def odeint(
    func: Callable[..., State],
    y0: State,
    t: ArrayLike,
    args: tuple[Any, ...] = (),
    *,
    method: str = "dopri5",
    forcing: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    substeps: int = 1,
    max_steps: int = 4096,
    full_output: bool = False,
) -> Any:
    """The solution of dy/dt = func(y, t, *args) at the times `t`, where y = y0 at t[0].

    It is differentiable in `y0`, in `t`, and in any node that `func` uses. Where `func` jumps, in
    time or in the state, a step ends at the jump, and derivatives follow it as it moves. A solve
    that fails is a `ValueError` under `function`, and NaN in a sampler, which rejects the point.

    Args:
        func: Builds dy/dt, in the structure of `y0`. It may use any node from outside.
        y0: A node, or a tuple, list or dict of them. Separate scalars are faster than a vector.
        t: The times, in increasing or decreasing order.
        args: Further arguments for `func`.
        method: "dopri5" is adaptive, "rk4" takes fixed steps, and "kvaerno5" is for stiff
            problems and needs Diffrax.
        forcing: Arrays whose row i holds from t[i] to t[i + 1]. If they are given, the call is
            `func(y, t, row, *args)`.
        rtol: Each step's estimated error must be within `atol + rtol * abs(y)`. The default is
            1e-6. For "rk4", whose equal steps fail if they miss it, the default is 3e-3.
        atol: By default it follows the scale of each entry, so that units do not matter.
        substeps: The fewest steps from each time to the next. "rk4" takes just so many, unless
            `func` has jumps or pulses.
        max_steps: The most steps that an adaptive method may try beyond those.
        full_output: Return `(y, info)` with the nodes `info.success` and `info.steps`. A failure
            then gives NaN and no error.

    Returns:
        The state, with a leading axis of times on each part. The first row is `y0`.
    """
    check_choice("method", method, _METHODS)
    common.require_args(args)
    require_count("substeps", substeps)
    require_count("max_steps", max_steps)
    solve, default = _METHODS[method]
    start, structure = common.flatten_start(y0, "y0")
    times, in_order = _check_times(t, np.finfo(start[0].dtype).dtype)
    inputs, layout = jax.tree.flatten(forcing)

    def slope(y: list[Node], time: Node, rows: list[Node]) -> list[Node]:
        row = () if forcing is None else (jax.tree.unflatten(layout, rows),)
        result = func(jax.tree.unflatten(structure, y), time, *row, *args)
        return common.flatten_like(result, structure, y)

    inputs = [_check_forcing(as_node(x), times.shape[0] - 1) for x in inputs]
    limits = *common.tolerances(rtol, atol, default), int(substeps), int(max_steps)
    rows = [placeholder(x.type.with_shape(x.type.shape[1:])) for x in inputs]
    field = VectorField(slope, start, times[0], rows)
    if times.type.shape == (1,):
        solve = _no_steps
    later, steps, checks = solve(Problem(field, start, times, inputs, *limits))
    paths = [field.solution(concatenate([x[None], rest])) for x, rest in zip(start, later)]
    outcome = Outcome(paths, steps, [in_order, *checks])
    y = jax.tree.unflatten(structure, outcome.checked_values(raises=not full_output))
    return (y, outcome.info) if full_output else y


def _no_steps(problem: Problem) -> Outcome:
    """The solution when there is no time but the first."""
    return Outcome([x[None][:0] for x in problem.start], constant(0, INT), [])


def _check_times(t: ArrayLike, dtype: np.dtype) -> tuple[Node, Check]:
    """The times, and the check of their order, which is made at once if they are known."""
    times = astype(t, dtype)
    if times.ndim != 1 or times.type.shape == (0,):
        raise ShapeError(f"t must be a vector that starts with the time of y0, not {times}.")
    gaps = diff(times)
    holds = reductions.all(isfinite(times)) & (
        reductions.all(gaps >= 0) | reductions.all(gaps <= 0)
    )
    message = "the times of odeint must be finite, and in increasing or decreasing order"
    if known_value(holds) is not None:
        require(times, holds, message)
    return times, Check(holds, message)


def _check_forcing(x: Node, count: Any) -> Node:
    if not x.ndim:
        raise ShapeError(
            f"Each array of forcing needs a row for each interval, but one is {x}. A list is "
            "taken as several arrays: make a list of numbers an array."
        )
    message = "forcing needs a row for each of the {} intervals between the times, but has {}"
    return require(x, x.shape[0] == count, message, count, x.shape[0])
