"""The classical Runge-Kutta method, in fixed steps that know when they are too long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from probgraph.core.loops.tracing import loop
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops import reductions
from probgraph.core.ops.arranging import diff, repeat
from probgraph.core.ops.casting import asarray
from probgraph.core.ops.creation import arange
from probgraph.core.ops.elementwise import abs
from probgraph.core.ops.shapes import ravel
from probgraph.core.solvers.problem import Problem
from probgraph.core.solvers.states import Check, Outcome, State, every
from probgraph.core.types import INT

# The estimate is of lower order than the step, so the true error is usually far below this.
TOLERANCE = 3e-3


def step(
    slope: Callable[[State, Any], State],
    y: State,
    t: ArrayLike,
    h: ArrayLike,
    rtol: float = TOLERANCE,
    atol: float = TOLERANCE,
) -> tuple[State, Node]:
    """One fourth-order step of dy/dt = slope(y, t), and whether it was accurate.

        k1 = f(y),  k2 = f(y + h k1 / 2),  k3 = f(y + h k2 / 2),  k4 = f(y + h k3)
        y' = y + h (k1 + 2 k2 + 2 k3 + k4) / 6

    With f(y') in place of k4 the step has order three, so h (k4 - f(y')) / 6 estimates the error.
    It must be within atol + rtol |y| for every entry. The state is a node or a pytree of them.
    """

    def ahead(time: ArrayLike, k: State) -> State:
        return jax.tree.map(lambda y, k: y + time * k, y, k)

    def is_close(y: Node, k4: Node, k5: Node) -> Node:
        return reductions.all(abs(h / 6 * (k4 - k5)) <= atol + rtol * abs(y))

    k1 = slope(y, t)
    k2 = slope(ahead(h / 2, k1), t + h / 2)
    k3 = slope(ahead(h / 2, k2), t + h / 2)
    k4 = slope(ahead(h, k3), t + h)
    new = ahead(h / 6, jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, k1, k2, k3, k4))
    return new, every(jax.tree.leaves(jax.tree.map(is_close, y, k4, slope(new, t + h))))


def solve(problem: Problem) -> Outcome:
    """Take `substeps` equal steps from each time to the next, all in one flat loop."""
    times, n = problem.times, problem.substeps
    widths = diff(times) / n
    starts = ravel(times[:-1, None] + widths[:, None] * arange(n, dtype=times.dtype))

    def advance(carry: tuple[list[Node], Node], row: Any) -> tuple[Any, list[Node]]:
        (y, trusted), (t, h, forcing) = carry, row
        y, accurate = step(
            lambda y, t: problem.slope(y, t, forcing), y, t, h, problem.rtol, problem.atol
        )
        return (y, trusted & accurate), y

    rows = starts, repeat(widths, n), [repeat(x, n, axis=0) for x in problem.forcing]
    (_, trusted), path = loop(advance, (problem.start, True), rows)
    message = (
        "a step of odeint was unstable or inaccurate, or func is not finite. Raise substeps, "
        "which is {}, or use method='dopri5'"
    )
    checks = [Check(trusted, message, (n,))]
    return Outcome([y[n - 1 :: n] for y in path], asarray(starts.shape[0], INT), checks)
