"""Explicit Runge-Kutta steps, each with an estimate of its error."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.elementwise import abs, add, maximum
from probgraph.core.solvers.common import State

# The default rtol of the classical step. Its error estimate is of lower order than the step, so
# the true error is usually far below this.
TOLERANCE = 3e-3
# An irrational fraction of the step, so that a periodic slope cannot look constant at every sample.
_OFF_GRID = (3 - 3**0.5) / 6

Slope = Callable[[list[Node], Node], list[Node]]

# The time and the weights of each stage after the first (Dormand and Prince 1980). The last stage
# is at the new state.
_DOPRI_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
# The fifth-order weights less the fourth-order ones.
_DOPRI_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def step(
    slope: Callable[[State, Any], State], y: State, t: ArrayLike, h: ArrayLike, reads_time: bool
) -> tuple[State, State]:
    """One classical fourth-order step of dy/dt = slope(y, t): the new state, and its error.

        k1 = f(y),  k2 = f(y + h k1 / 2),  k3 = f(y + h k2 / 2),  k4 = f(y + h k3)
        y' = y + h (k1 + 2 k2 + 2 k3 + k4) / 6

    With f(y') in place of k4 the step has order three, so h (k4 - f(y')) / 6 estimates the error.
    Both are taken at t + h, so that misses how the slope changes with time. If it `reads_time`, the
    estimate is at least h times the residual of the equation for a cubic through the step, at a
    time inside it. The state is a node or a pytree of them.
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


def dormand_prince_step(
    slope: Slope, y: list[Node], t: Node, h: Node, atols: object
) -> tuple[list[Node], list[Node]]:
    """One Dormand-Prince 5(4) step of dy/dt = slope(y, t): the new state, and its error."""
    slopes = [slope(y, t)]

    def change(weights: Sequence[float]) -> list[Node]:
        terms = ([w * k for w, k in zip(weights, ks) if w] for ks in zip(*slopes))
        return [h * functools.reduce(add, each) for each in terms]

    for fraction, weights in _DOPRI_STAGES:
        new = list(map(add, y, change(weights)))
        slopes.append(slope(new, t + fraction * h))
    return new, change(_DOPRI_ERROR)


def cubic(y: Node, first: Node, mean: Node, last: Node, h: Any, s: Any) -> tuple[Node, Node]:
    """Hermite's cubic and its slope, a fraction `s` into a step from `y` with these slopes."""
    square, cube = 3 * mean - 2 * first - last, first + last - 2 * mean
    return y + h * s * (first + s * (square + s * cube)), first + s * (2 * square + 3 * s * cube)
