"""Choosing the size of each step from an estimate of its error.

A step never passes an output time or an event, so the outputs need no interpolation and the slope
may jump there. The step sizes are constants to a derivative, which is thus that of the steps taken.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from probgraph.core.control_flow.cond import cond
from probgraph.core.control_flow.loop import Steps
from probgraph.core.control_flow.tracing import trace
from probgraph.core.graph.leaves import constant
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import INT
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, threshold
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import abs, clip, isnan, maximum, minimum, sign, where
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.shapes import as_length
from probgraph.core.solvers.common import Check, Outcome, largest
from probgraph.core.solvers.events import Events
from probgraph.core.solvers.problem import Point, Problem
from probgraph.core.solvers.runge_kutta import Slope, dormand_prince_step
from probgraph.core.solvers.sensitivity import REST_FRACTION, Sensitivity

# (slope, y, t, h, the absolute tolerances) -> the new state, and an estimate of its error
Step = Callable[[Slope, list[Node], Node, Node, list[Node]], tuple[list[Node], list[Node]]]

_SAFETY, _MIN_FACTOR, _MAX_FACTOR = 0.9, 0.2, 10.0
_FIRST_FRACTION = 1e-4  # of the whole span; the controller corrects it within a few steps
_MIN_RELATIVE_SIZE = (
    1e-30  # an entry keeps its relative accuracy down to this fraction of its start
)
_MARGIN = 1e-3  # the share of rtol that is given to terms that cancel, and to passing an event
_INSTANT = 1e-9  # a step below this fraction of an interval counts as no time at all


class _State(NamedTuple):
    """The state of the solver's loop, between one attempt at a step and the next."""

    y: list[Node]
    t: Node
    modes: list[Node]
    size: Node  # of the next step
    event_distance: Node  # to a switch on the state that an attempt overshot, or infinity
    interval: Node  # t is between times[interval] and the next time
    modes_interval: Node  # the interval under whose forcing the modes were found
    rows: Node  # which attempt reached each time
    is_stuck: Node
    peaks: list[Node]  # the largest that each entry has been
    tangent: list[Node]  # the solution of the sensitivity equation
    tangent_peaks: list[Node]
    tracks_tangent: Node


def solve(
    problem: Problem,
    step: Step = dormand_prince_step,
    advice: str = "Raise it, or use method='kvaerno5' if the problem is stiff",
    first: float = _FIRST_FRACTION,
) -> Outcome:
    """Try steps until the last time is reached, in one loop that stores every attempt.

    `advice` ends the message about running out of steps. `first` is the first step's share of the
    whole span.
    """
    times, intervals = problem.times, problem.times.shape[0] - 1
    stepper = _Stepper(problem, step)
    start = stepper.start(first)
    leaves, structure = jax.tree.flatten(start)

    def attempt(count: Node, states: list[Node], _: object) -> tuple[list[Node], list[Node], Node]:
        state = stepper.attempt(jax.tree.unflatten(structure, states), count)
        return jax.tree.leaves(state), state.y, state.is_stuck | (state.interval == intervals)

    bound = as_length(
        problem.max_steps + intervals * problem.substeps + _jump_count(problem, start)
    )
    steps = Steps(bound, as_length(0), where(intervals > 0, bound, 0))
    ran = trace(attempt, steps, leaves, [], ["state"] * len(leaves)).build()
    last: _State = jax.tree.unflatten(structure, ran.finals.values())
    stuck = (
        "the solver could not get past t[{}]: its step shrank to nothing, since the solution "
        "blows up or func is not finite"
    )
    out_of_steps = "the solver had reached only t[{}] after max_steps, which is {}. " + advice
    if problem.atol is None:
        out_of_steps += ". With an atol, no steps go to a solution that has decayed below it"
    if any(switch.on_state for switch in problem.field.switches):
        out_of_steps += (
            ". If both sides of a switch in func push the state towards it, smooth the switch"
        )
    checks = [
        Check(~last.is_stuck, stuck, (last.interval,)),
        Check(
            last.interval == times.shape[0] - 1, out_of_steps, (last.interval, problem.max_steps)
        ),
    ]
    return Outcome([history[last.rows] for history in ran.ys], ran.edge, checks)


def _jump_count(problem: Problem, start: _State) -> Node | int:
    """The extra steps to allow for the known jumps, such as one for each entry of a table."""
    if not problem.field.switches:
        return 0
    count = as_length(sum(switch.knots for switch in problem.field.switches))
    return problem.field.at([count], Point(start.y, start.t, problem.inputs(0), start.modes))[0]


class _Stepper:
    """One attempt at a step: where it ends, whether it is accepted, and the next step size."""

    def __init__(self, problem: Problem, step: Step) -> None:
        self._problem, self._field, self._step = problem, problem.field, step
        self._events, self._sensitivity = Events(problem), Sensitivity(problem)
        self._eps = threshold(lambda limits: limits.eps, problem.times.dtype)
        self._tiny = threshold(lambda limits: limits.tiny, problem.times.dtype)

    def start(self, fraction: float) -> _State:
        problem, times, zero = self._problem, self._problem.times, constant(0, INT)
        size = maximum(fraction * abs(times[-1] - times[0]), 400 * self._eps * abs(times[0]))
        modes = []
        if self._field.switches:
            modes = self._events.modes(Point(problem.start, times[0], problem.inputs(0), []))
        tangent = (
            [stop_gradient(x) for x in self._sensitivity.start()]
            if self._sensitivity.exists
            else []
        )
        return _State(
            y=problem.start,
            t=times[0],
            modes=modes,
            size=stop_gradient(size),
            event_distance=astype(float("inf"), times.dtype),
            interval=zero,
            modes_interval=zero,
            rows=zeros(times.shape[0] - 1, INT),
            is_stuck=constant(False),
            peaks=[stop_gradient(abs(x)) for x in problem.start],
            tangent=tangent,
            tangent_peaks=[abs(x) for x in tangent],
            tracks_tangent=constant(False),
        )

    def attempt(self, state: _State, count: Node) -> _State:
        problem, field, events, i = self._problem, self._field, self._events, state.interval
        point, waits = self._cross_switch(state)
        t, target = point.t, problem.times[i + 1]
        width = stop_gradient(abs(target - problem.times[i]))
        allowed = minimum(state.size, width / problem.substeps)
        lands = abs(target - t) <= 1.01 * allowed  # stretch the step rather than leave a tiny one
        free = end = where(lands, target, stop_gradient(t + sign(target - t) * allowed))
        if field.has_events:
            short = stop_gradient(t + sign(target - t) * state.event_distance)
            end = events.next_in_time(point, where(state.event_distance < abs(end - t), short, end))
            end = where(waits, t, end)
            lands &= (end == free) & ~waits
        h = end - t

        def slope(y: list[Node], t: Node) -> list[Node]:
            return field.slope(point._replace(y=y, t=t))

        atols = self._absolute_tolerances(point, state.peaks, h, width)
        new, errors = self._step(slope, point.y, t, h, atols)
        error = self._squared_error(point.y, new, errors, atols)
        advanced = state
        if self._sensitivity.exists:
            advanced, error = self._advance_sensitivity(state, point, new, h, atols, error)
        accepted, event_distance = error <= 1, state.event_distance
        proposed = abs(h) * _step_factor(error)
        # A step that was cut short to land says little about the next.
        is_cut = accepted & (lands | (end != free)) if field.has_events else accepted & lands
        size = stop_gradient(where(is_cut, maximum(state.size, proposed), proposed))
        if any(switch.on_state for switch in field.switches):
            event = events.next_in_state(point, point._replace(y=new, t=end))
            slack = minimum(_MARGIN * problem.rtol, _INSTANT) * allowed + 4 * events.resolution(end)
            overshoots = accepted & (abs(end - event) > slack)
            event_distance = stop_gradient(
                where(overshoots, abs(event - t) + slack / 2, float("inf"))
            )
            accepted &= ~overshoots

        def if_accepted(new: Any, old: Any) -> Any:
            return jax.tree.map(lambda a, b: where(accepted, a, b), new, old)

        y = if_accepted(new, point.y)
        return _State(
            y=y,
            t=if_accepted(end, t),
            modes=point.modes,
            size=size,
            event_distance=event_distance,
            interval=i + (accepted & lands),
            modes_interval=where(waits, state.modes_interval, i),
            rows=state.rows.at[i].set(count),
            is_stuck=~is_cut & ~(size > 4 * self._eps * abs(t)),
            peaks=[maximum(peak, stop_gradient(abs(x))) for peak, x in zip(state.peaks, y)],
            tangent=if_accepted(advanced.tangent, state.tangent),
            tangent_peaks=if_accepted(advanced.tangent_peaks, state.tangent_peaks),
            tracks_tangent=advanced.tracks_tangent,
        )

    def _cross_switch(self, state: _State) -> tuple[Point, Node]:
        """Where the step starts, and whether it must wait for another switch at the same time."""
        problem = self._problem
        point = Point(state.y, state.t, problem.inputs(state.modes_interval), state.modes)
        point, waits = self._events.cross(point)
        point = point._replace(inputs=problem.inputs(state.interval))
        if problem.forcing:  # a mode that changes with the forcing does so at no time of its own
            stays = waits | (state.modes_interval == state.interval)
            pairs = zip(point.modes, self._events.modes(point))
            point = point._replace(modes=[where(stays, *pair) for pair in pairs])
        return point, waits

    def _absolute_tolerances(
        self, point: Point, peaks: list[Node], h: Node, width: Node
    ) -> list[Node]:
        """The absolute tolerance of each entry.

        By default it is next to nothing, so that the error is relative. But a slope whose terms
        cancel is known only as well as they are, and an entry that leaves zero has no scale yet.
        """
        problem, h = self._problem, stop_gradient(abs(h))
        if problem.atol is not None:
            return [astype(problem.atol + self._tiny, h.dtype) for _ in peaks]
        overall = largest(map(abs, problem.start))
        overall = where(overall > 0, overall, _MIN_RELATIVE_SIZE)
        is_instant = h <= _INSTANT * width + 100 * self._eps * abs(point.t)
        atols = []
        for start, peak, size in zip(problem.start, peaks, self._field.magnitude(point)):
            least = _MIN_RELATIVE_SIZE * where(start == 0, overall, abs(start)) + self._tiny
            rounding = 10 * self._eps * h * size
            cancelled = _MARGIN * problem.rtol * minimum(h * size, peak) + rounding
            atols.append(stop_gradient(where(is_instant & (peak == 0), 1e30, least + cancelled)))
        return atols

    def _squared_error(
        self, y: list[Node], new: list[Node], errors: list[Node], atols: list[Node]
    ) -> Node:
        """The mean square of the errors, each as a multiple of its tolerance."""
        rtol = self._problem.rtol
        total = sum(
            reductions.sum((abs(error) / (atol + rtol * maximum(abs(a), abs(b)))) ** 2)
            for a, b, error, atol in zip(y, new, errors, atols)
        )
        return stop_gradient(total / sum(x.size for x in y))

    def _advance_sensitivity(
        self, state: _State, point: Point, new: list[Node], h: Node, atols: list[Node], error: Node
    ) -> tuple[_State, Node]:
        """Advance the sensitivity if it is needed. Returns the state, and the larger error."""
        size, rtol = len(new), max(self._problem.rtol, _INSTANT)
        # Unless func changes with time, a solution that comes to rest later has already found
        # steps that suit its derivative.
        field, is_first = self._field, point.t == self._problem.times[0]
        can_change = bool(field.reads_time or field.switches or self._problem.forcing)
        rests = self._sensitivity.is_at_rest(
            point, new, h, where(is_first, REST_FRACTION, REST_FRACTION**2)
        )
        starts = (is_first & self._sensitivity.has_zero_parameter()) | (
            (is_first | can_change) & rests & (h != 0)
        )
        tracks_tangent = state.tracks_tangent | starts
        point, h = jax.tree.map(stop_gradient, (point, h))

        def slope(both: list[Node], t: Node) -> list[Node]:
            here = point._replace(y=both[:size], t=t)
            return [*self._field.slope(here), *self._sensitivity.slope(here, both[size:])]

        def advance() -> tuple[list[Node], Node]:
            own = [_MARGIN * rtol * peak + self._tiny for peak in state.tangent_peaks]
            both, errors = self._step(slope, [*point.y, *state.tangent], point.t, h, [*atols, *own])
            return both[size:], self._squared_error(state.tangent, both[size:], errors[size:], own)

        tangent, own = cond(tracks_tangent, advance, lambda: (state.tangent, 0 * h))
        tangent = [stop_gradient(x) for x in tangent]
        peaks = [maximum(peak, abs(x)) for peak, x in zip(state.tangent_peaks, tangent)]
        # A sensitivity that is not finite, as that of sqrt(y) at zero, is dropped.
        tracks_tangent &= ~(isnan(own) & (error <= 1))
        state = state._replace(tangent=tangent, tangent_peaks=peaks, tracks_tangent=tracks_tangent)
        return state, stop_gradient(where(own > error, own, error))


def _step_factor(squared_error: Node) -> Node:
    """The factor by which to scale a step to just meet the tolerance, if its error is c h^5."""
    factor = clip(_SAFETY * squared_error**-0.1, _MIN_FACTOR, _MAX_FACTOR)
    return where(isnan(squared_error), _MIN_FACTOR, factor)


"""x"""
