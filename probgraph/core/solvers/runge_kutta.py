"""The classical Runge-Kutta method, in fixed steps that know when they are too long."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from probgraph.core.loops.tracing import loop
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops import reductions
from probgraph.core.ops.arranging import diff, repeat
from probgraph.core.ops.assorted import append
from probgraph.core.ops.casting import asarray
from probgraph.core.ops.creation import arange, zeros
from probgraph.core.ops.elementwise import abs, maximum, minimum
from probgraph.core.ops.identity import stop_gradient
from probgraph.core.ops.shapes import ravel
from probgraph.core.solvers.problem import Problem
from probgraph.core.solvers.states import Check, Outcome, State
from probgraph.core.types import INT

# The estimate is of lower order than the step, so the true error is usually far below this.
TOLERANCE = 3e-3


def step(
    slope: Callable[[State, Any], State], y: State, t: ArrayLike, h: ArrayLike
) -> tuple[State, State]:
    """One fourth-order step of dy/dt = slope(y, t): the new state, and the size of its error.

        k1 = f(y),  k2 = f(y + h k1 / 2),  k3 = f(y + h k2 / 2),  k4 = f(y + h k3)
        y' = y + h (k1 + 2 k2 + 2 k3 + k4) / 6

    With f(y') in place of k4 the step has order three, so h (k4 - f(y')) / 6 estimates the error.
    The state is a node or a pytree of them.
    """

    def ahead(time: ArrayLike, k: State) -> State:
        return jax.tree.map(lambda y, k: y + time * k, y, k)

    k1 = slope(y, t)
    k2 = slope(ahead(h / 2, k1), t + h / 2)
    k3 = slope(ahead(h / 2, k2), t + h / 2)
    k4 = slope(ahead(h, k3), t + h)
    new = ahead(h / 6, jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, k1, k2, k3, k4))
    return new, jax.tree.map(lambda k4, k5: abs(h / 6 * (k4 - k5)), k4, slope(new, t + h))


def solve(problem: Problem) -> Outcome:
    """Take `substeps` equal steps from each time to the next, all in one flat loop."""
    times, n = problem.times, problem.substeps
    widths = diff(times) / n
    starts = ravel(times[:-1, None] + widths[:, None] * arange(n, dtype=times.dtype))

    def advance(carry: tuple[list[Node], Node], row: Any) -> tuple[Any, list[Node]]:
        (y, worst), (t, h, forcing) = carry, row
        new, errors = step(lambda y, t: problem.slope(y, t, forcing), y, t, h)
        excess = (error - problem.rtol * abs(x) for error, x in zip(errors, y))
        return (new, _largest([worst, *excess])), new

    rows = starts, repeat(widths, n), [repeat(x, n, axis=0) for x in problem.forcing]
    (_, worst), path = loop(advance, (problem.start, zeros((), times.dtype)), rows)
    ends = [y[n - 1 :: n] for y in path]
    # An atol that exceeds the whole solution, as in small units, would let any error pass.
    scale = _largest(abs(x) for x in (*problem.start, *ends))
    trusted = worst <= minimum(problem.atol, max(problem.rtol, TOLERANCE) * scale)
    message = (
        "a step of odeint was unstable or inaccurate, or func is not finite. Raise substeps, "
        "which is {}, or use method='dopri5'"
    )
    checks = [Check(trusted, message, (n,))]
    return Outcome(ends, asarray(starts.shape[0], INT), checks)


def _largest(arrays: Iterable[Node]) -> Node:
    """The largest entry of any of them, or NaN if any is. An empty array counts as 0."""
    each = (reductions.max(append(x, zeros(1, x.dtype))) if x.ndim else x for x in arrays)
    return stop_gradient(functools.reduce(maximum, each))
