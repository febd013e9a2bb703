"""One step of the classical Runge-Kutta method, which knows when it is too long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.elementwise import abs, maximum
from probgraph.core.solvers.common import State

# The estimate is of lower order than the step, so the true error is usually far below this.
TOLERANCE = 3e-3
# An irrational fraction of the step, with which no period of the slope keeps time.
_OFF_GRID = (3 - 3**0.5) / 6


def step(
    slope: Callable[[State, Any], State], y: State, t: ArrayLike, h: ArrayLike, reads_time: bool
) -> tuple[State, State]:
    """One fourth-order step of dy/dt = slope(y, t): the new state, and the size of its error.

        k1 = f(y),  k2 = f(y + h k1 / 2),  k3 = f(y + h k2 / 2),  k4 = f(y + h k3)
        y' = y + h (k1 + 2 k2 + 2 k3 + k4) / 6

    With f(y') in place of k4 the step has order three, so h (k4 - f(y')) / 6 estimates the error.
    Both are taken at one time. So if the slope `reads_time`, the estimate is at least h times the
    amount by which a cubic through the step fails the equation at another.
    The state is a node or a pytree of them.
    """

    def ahead(time: ArrayLike, k: State) -> State:
        return jax.tree.map(lambda y, k: y + time * k, y, k)

    k1 = slope(y, t)
    k2 = slope(ahead(h / 2, k1), t + h / 2)
    k3 = slope(ahead(h / 2, k2), t + h / 2)
    k4 = slope(ahead(h, k3), t + h)
    total = jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, k1, k2, k3, k4)
    new = ahead(h / 6, total)
    k5 = slope(new, t + h)
    error = jax.tree.map(lambda k4, k5: abs(h / 6 * (k4 - k5)), k4, k5)
    if not reads_time:
        return new, error

    def between(part: int) -> State:
        return jax.tree.map(
            lambda y, a, total, b: cubic(y, a, total / 6, b, h, _OFF_GRID)[part], y, k1, total, k5
        )

    found = slope(between(0), t + _OFF_GRID * h)
    return new, jax.tree.map(lambda e, a, b: maximum(e, abs(h * (a - b))), error, found, between(1))


def cubic(y: Node, first: Node, mean: Node, last: Node, h: Any, s: Any) -> tuple[Node, Node]:
    """Hermite's cubic and its slope, a fraction `s` into a step from `y` with these slopes."""
    square, cube = 3 * mean - 2 * first - last, first + last - 2 * mean
    return y + h * s * (first + s * (square + s * cube)), first + s * (2 * square + 3 * s * cube)
