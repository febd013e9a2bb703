"""The Dormand-Prince 5(4) step (Dormand and Prince 1980)."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from probgraph.core.graph.node import Node
from probgraph.core.primitives.elementwise import add
from probgraph.core.solvers import adaptive
from probgraph.core.solvers.adaptive import Slope
from probgraph.core.solvers.common import Outcome
from probgraph.core.solvers.problem import Problem

# The time and the weights of each stage after the first. The last stage is at the new state.
_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
# The fifth-order weights less the fourth-order ones.
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def step(slope: Slope, y: list[Node], t: Node, h: Node, _: object) -> tuple[list[Node], list[Node]]:
    """One step of dy/dt = slope(y, t): the new state, and an estimate of its error."""
    slopes = [slope(y, t)]

    def change(weights: Sequence[float]) -> list[Node]:
        terms = ([w * k for w, k in zip(weights, ks) if w] for ks in zip(*slopes))
        return [h * functools.reduce(add, each) for each in terms]

    for fraction, weights in _STAGES:
        new = list(map(add, y, change(weights)))
        slopes.append(slope(new, t + fraction * h))
    return new, change(_ERROR)


def solve(problem: Problem) -> Outcome:
    return adaptive.solve(
        problem, step, "Raise it, or use method='kvaerno5' if the problem is stiff"
    )
