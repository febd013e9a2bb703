"""Fixed Runge-Kutta steps that give NaN, not wrong numbers, once a step is too long."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from probgraph import core
from probgraph.core.node import ArrayLike, Node

# Separate scalars stay in registers under XLA, where one vector would go through memory.
State = dict[str, Node]
Derivative = Callable[[State], Mapping[str, ArrayLike]]

# The most that one step's error estimate may be, as a fraction of 1 + |y|. The estimate is of
# lower order than the step, so the true error is usually far smaller.
TOLERANCE = 3e-3


def step(derivative: Derivative, y: State, h: float) -> tuple[State, Node]:
    """One classical fourth-order step of dy/dt = f(y), and whether it was accurate.

        k1 = f(y),  k2 = f(y + h k1 / 2),  k3 = f(y + h k2 / 2),  k4 = f(y + h k3)
        y' = y + h (k1 + 2 k2 + 2 k3 + k4) / 6

    With f(y') in place of k4 the step has order three, so h (k4 - f(y')) / 6 estimates the error.
    """

    def ahead(time: float, slope: Mapping[str, ArrayLike]) -> State:
        return {name: y[name] + time * slope[name] for name in y}

    k1 = derivative(y)
    k2 = derivative(ahead(h / 2, k1))
    k3 = derivative(ahead(h / 2, k2))
    k4 = derivative(ahead(h, k3))
    new = ahead(h / 6, {name: k1[name] + 2 * (k2[name] + k3[name]) + k4[name] for name in y})

    k5 = derivative(new)
    accurate = core.constant(True)
    for name in y:
        accurate &= core.abs(k4[name] - k5[name]) <= 6 * TOLERANCE / h * (1 + core.abs(y[name]))
    return new, accurate


def solve(
    derivative: Derivative, initial: Mapping[str, ArrayLike], *, days: int, steps_per_day: int
) -> State:
    """The solution of dy/dt = f(y) at t = 1, ..., days, each variable with a leading time axis.

    If any step is unstable or inaccurate the whole solution is NaN, so that a sampler rejects
    the point.
    """

    def advance(carry: tuple[State, Node], _: None) -> tuple[tuple[State, Node], State]:
        y, trusted = carry
        y, accurate = step(derivative, y, 1 / steps_per_day)
        return (y, trusted & accurate), y

    start = {name: core.asarray(value, "float64") for name, value in initial.items()}
    (_, trusted), path = core.loop(advance, (start, True), None, length=days * steps_per_day)
    day_ends = slice(steps_per_day - 1, None, steps_per_day)
    return {name: core.where(trusted, path[name][day_ends], np.nan) for name in initial}
