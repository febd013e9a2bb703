"""The method "rk4": equal Runge-Kutta steps, which fail if they are too long."""

from __future__ import annotations

from typing import Any

from probgraph.core.control_flow.loop import Steps
from probgraph.core.control_flow.tracing import loop, run_loop
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import INT
from probgraph.core.numpy.manipulation import repeat
from probgraph.core.numpy.mathematics import diff
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import asarray, astype
from probgraph.core.primitives.creation import arange, zeros_like
from probgraph.core.primitives.elementwise import abs, maximum, minimum, where
from probgraph.core.primitives.identity import RequireAccuracy, RequireForGradient, stop_gradient
from probgraph.core.primitives.shapes import as_length, ravel
from probgraph.core.solvers import adaptive, runge_kutta
from probgraph.core.solvers.common import Check, Outcome, all_true, any_true, largest
from probgraph.core.solvers.problem import Point, Problem
from probgraph.core.solvers.runge_kutta import TOLERANCE
from probgraph.core.solvers.sensitivity import Sensitivity

_NEGLIGIBLE = 1e-9  # as a fraction of the smallest start, for an entry that starts at zero


def solve(problem: Problem) -> Outcome:
    """Take `substeps` equal steps from each time to the next, all in one flat loop."""
    field, times, n = problem.field, problem.times, problem.substeps
    if field.has_events:
        return _between_events(problem)
    widths = diff(times) / n
    starts = ravel(times[:-1, None] + widths[:, None] * arange(n, dtype=times.dtype))

    def advance(carry: tuple[list[Node], ...], row: Any) -> tuple[Any, list[Node]]:
        (y, worst, peaks), (t, h, forcing) = carry, row

        def slope(y: list[Node], t: Node) -> list[Node]:
            return field.slope(Point(y, t, [*forcing, *field.parameters], []))

        new, errors = runge_kutta.step(slope, y, t, h, field.reads_time)
        excess = (stop_gradient(error - problem.rtol * abs(x)) for error, x in zip(errors, y))
        sizes = (stop_gradient(abs(x)) for x in new)
        return (new, list(map(maximum, worst, excess)), list(map(maximum, peaks, sizes))), new

    rows = starts, repeat(widths, n), [repeat(x, n, axis=0) for x in problem.forcing]
    zero = [zeros_like(abs(x)) for x in problem.start]
    (_, worst, peaks), path = loop(advance, (problem.start, zero, zero), rows)
    ends = [y[n - 1 :: n] for y in path]
    atols = _absolute_tolerances(problem, peaks, widths)
    is_accurate = all_true(a <= b for a, b in zip(worst, atols))
    advice = f"Raise substeps, which is {n}, or use method='dopri5'"

    def check_gradient(resolved: Node, fault: str) -> list[Node]:
        check = RequireForGradient(RequireAccuracy(f"{fault}. {advice}"))
        return [check(y, resolved) for y in ends]

    if (sensitivity := Sensitivity(problem)).exists:
        # On dy/dt = a y, the estimate of a step's relative error is (a h)^4 / 72.
        ends = check_gradient(
            sensitivity.resolves_rest(ends, 72 * max(problem.rtol, TOLERANCE)),
            "the solution of odeint is at rest, but its derivative moves too fast for a step",
        )
        if field.reads_time:
            ends = check_gradient(
                _resolves_zero_parameters(problem, sensitivity, [*rows[:2], *rows[2]]),
                "a term of odeint whose coefficient is zero varies too fast for a derivative",
            )
    message = f"a step of odeint was unstable or inaccurate, or func is not finite. {advice}"
    return Outcome(ends, asarray(starts.shape[0], INT), [Check(is_accurate, message)])


def _absolute_tolerances(problem: Problem, peaks: list[Node], widths: Node) -> list[Node]:
    """The absolute tolerance of each entry, capped by the solution's size so that it can fail.

    An entry's scale is its start, or its peak after that. If its terms cancel, as when it lingers
    near zero among larger ones, it is at least what they would add in the first step.
    """
    share, start = max(problem.rtol, TOLERANCE), problem.start
    if problem.atol is not None:
        return [minimum(problem.atol, share * largest([*map(abs, start), *peaks]))] * len(start)
    # Sums of one row at most, since there may turn out to be no interval.
    h, *forcing = (astype(reductions.sum(x[:1], 0), x.dtype) for x in (widths, *problem.forcing))
    inputs = [*forcing, *problem.field.parameters]
    sizes = problem.field.magnitude(Point(start, problem.times[0], inputs, []))
    inverse = largest(where(x == 0, 0, 1 / abs(x)) for x in start)
    least = where(inverse > 0, _NEGLIGIBLE / share / inverse, 0)
    scales = [
        maximum(maximum(where(x == 0, least, abs(x)), abs(h) * size), peak)
        for x, size, peak in zip(start, sizes, peaks)
    ]
    return [share * x + where(inverse > 0, 0, _NEGLIGIBLE) * largest(scales) for x in scales]


def _resolves_zero_parameters(problem: Problem, sensitivity: Sensitivity, rows: list[Node]) -> Node:
    """Whether the steps suit the derivative in the parameters that are zero, if any are."""
    field, size = problem.field, len(problem.start)

    def advance(_: Node, states: list[Node], row: list[Node]) -> tuple[Any, Any, None]:
        both, worst, peaks = states[: 2 * size], states[2 * size : -size], states[-size:]
        t, h, *forcing = row

        def slope(both: list[Node], t: Node) -> list[Node]:
            point = Point(both[:size], t, [*forcing, *field.parameters], [])
            return [*field.slope(point), *sensitivity.slope(point, both[size:], lambda x: x == 0)]

        new, errors = runge_kutta.step(slope, both, t, h, reads_time=True)
        peaks = list(map(maximum, peaks, map(abs, new[size:])))
        return [*new, *map(maximum, worst, errors[size:]), *peaks], [], None

    count, zero = as_length(rows[0].shape[0]), [zeros_like(abs(x)) for x in problem.start]
    steps = Steps(count, as_length(0), where(sensitivity.has_zero_parameter(), count, 0))
    last = run_loop(
        advance, steps, [*problem.start, *map(zeros_like, problem.start), *zero, *zero], rows
    )
    worst, peaks = last[2 * size : -size], last[-size:]
    share, least = max(problem.rtol, TOLERANCE), _NEGLIGIBLE * largest(peaks)
    return ~any_true(a > share * b + least for a, b in zip(worst, peaks))


def _between_events(problem: Problem) -> Outcome:
    """Solve a problem with events by adaptive steps, no longer than the equal ones would be."""

    def step(slope: runge_kutta.Slope, y: list[Node], t: Node, h: Node, _: object) -> Any:
        return runge_kutta.step(slope, y, t, h, problem.field.reads_time)

    # Adaptive steps use up their whole tolerance, while fixed ones stay far within it. So the
    # tolerance is tightened, which may take four steps in place of one.
    spare = 4 * problem.substeps * problem.times.shape[0]
    rtol = min(problem.rtol, TOLERANCE**2)
    problem = problem._replace(rtol=rtol, max_steps=problem.max_steps + spare)
    return adaptive.solve(problem, step, "Raise it, or use method='dopri5'", first=1.0)
