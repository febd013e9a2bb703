"""Choosing the size of each step from an estimate of its error.

A step never passes an output time, so the outputs need no interpolation and the forcing may jump
there. The step sizes are constants to a derivative, which is thus that of the steps taken.
"""

from __future__ import annotations

from collections.abc import Callable

from probgraph.core.leaves import constant
from probgraph.core.loops.spec import Steps
from probgraph.core.loops.tracing import trace
from probgraph.core.node import Node
from probgraph.core.ops import reductions
from probgraph.core.ops.creation import zeros
from probgraph.core.ops.elementwise import abs, clip, isnan, maximum, minimum, sign, where
from probgraph.core.ops.identity import stop_gradient
from probgraph.core.ops.shapes import as_length
from probgraph.core.solvers.problem import Problem
from probgraph.core.solvers.states import Check, Outcome
from probgraph.core.thresholds import threshold
from probgraph.core.types import INT

Slope = Callable[[list[Node], Node], list[Node]]
# (slope, y, t, h) -> the new state, and an estimate of its error that goes with h^5
Step = Callable[[Slope, list[Node], Node, Node], tuple[list[Node], list[Node]]]

_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0
_FIRST_FRACTION = 1e-4  # of the whole span; the controller mends it in a few steps either way


def solve(problem: Problem, step: Step, advice: str) -> Outcome:
    """Try steps until the last time is reached, in one loop that stores every attempt.

    `advice` ends the message about running out of steps.
    """
    times, intervals = problem.times, problem.times.shape[0] - 1
    resolution = threshold(lambda limits: 4 * limits.eps, times.dtype)

    def attempt(count: Node, states: list[Node], _: object) -> tuple[list[Node], list[Node], Node]:
        t, size, i, _, rows, *y = states
        target, forcing = times[i + 1], [x[i] for x in problem.forcing]
        allowed = minimum(size, abs(target - times[i]) / problem.substeps)
        lands = abs(target - t) <= 1.01 * allowed  # a sliver is not worth a step of its own
        end = where(lands, target, stop_gradient(t + sign(target - t) * allowed))
        new, errors = step(lambda y, t: problem.slope(y, t, forcing), y, t, end - t)

        error = _squared_error(problem, y, new, errors)
        accepted, arrived = error <= 1, lands & (error <= 1)
        proposed = abs(end - t) * _growth(error)
        # A step that was cut short to land says little about the next.
        size = stop_gradient(where(arrived, maximum(size, proposed), proposed))
        is_stuck = ~arrived & ~(size > resolution * abs(t))
        t, *y = (where(accepted, a, b) for a, b in zip([end, *new], [t, *y]))
        following = [t, size, i + arrived, is_stuck, rows.at[i].set(count), *y]
        return following, y, is_stuck | (i + arrived == intervals)

    size = maximum(_FIRST_FRACTION * abs(times[-1] - times[0]), 100 * resolution * abs(times[0]))
    rows = zeros(intervals, INT)  # which attempt reached each time
    first = [times[0], stop_gradient(size), constant(0, INT), constant(False), rows, *problem.start]
    bound = as_length(problem.max_steps + intervals * problem.substeps)
    steps = Steps(bound, as_length(0), where(intervals > 0, bound, 0))
    ran = trace(attempt, steps, first, [], ["state"] * len(first)).build()
    _, _, reached, is_stuck, rows, *_ = ran.finals.values()
    stuck = (
        "the solver could not get past t[{}]: its step shrank to nothing, since the solution "
        "blows up or func is not finite"
    )
    tired = "the solver had reached only t[{}] after max_steps, which is {}. " + advice
    checks = [
        Check(~is_stuck, stuck, (reached,)),
        Check(reached == intervals, tired, (reached, problem.max_steps)),
    ]
    return Outcome([history[rows] for history in ran.ys], ran.edge, checks)


def _squared_error(problem: Problem, y: list[Node], new: list[Node], errors: list[Node]) -> Node:
    """The mean square of the errors, each as a multiple of its tolerance."""
    # So that no error is within no tolerance.
    tiny = threshold(lambda limits: limits.tiny, problem.times.dtype)
    total = sum(
        reductions.sum(
            (abs(error) / (problem.atol + tiny + problem.rtol * maximum(abs(a), abs(b)))) ** 2
        )
        for a, b, error in zip(y, new, errors)
    )
    return stop_gradient(total / sum(x.size for x in y))


def _growth(squared_error: Node) -> Node:
    """The factor on a step that would just meet the tolerance, as the error goes with h^5."""
    factor = clip(_SAFETY * squared_error**-0.1, _LEAST_FACTOR, _MOST_FACTOR)
    return where(isnan(squared_error), _LEAST_FACTOR, factor)
