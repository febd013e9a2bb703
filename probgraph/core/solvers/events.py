"""Finding where a switch changes, and crossing it with the right derivative.

A step is taken with its modes held, and ends just past the first change. At the start of the next,
the point is moved along the solution by a time whose value is zero, but whose derivative is that of
the time of the event, -dg / (dg/dt) for the gap g. The step that follows takes that time back under
the new modes, which adds the jump in the sensitivity, (f_before - f_after) times that derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from probgraph.core.autodiff.derivatives import jvp
from probgraph.core.control_flow.cond import cond
from probgraph.core.control_flow.tracing import while_loop
from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import Node
from probgraph.core.numpy.manipulation import append
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, threshold
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import abs, isfinite, sign, where
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.shapes import ravel, reshape
from probgraph.core.solvers import runge_kutta
from probgraph.core.solvers.common import any_true
from probgraph.core.solvers.problem import Point, Problem

_MAX_TURNS = 8  # of a gap within one step; error control keeps it to one or two


class Events:
    """The switches and breakpoints of a problem. If it has none, they add nothing to a step."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._field = problem, problem.field
        self._span = stop_gradient(problem.times[-1] - problem.times[0])
        self._eps = threshold(lambda limits: limits.eps, problem.times.dtype)

    def resolution(self, t: Node) -> Node:
        """The shortest time that can be resolved near `t`."""
        return stop_gradient(4 * self._eps * (abs(t) + self._eps * abs(self._span)))

    def modes(self, point: Point) -> list[Node]:
        """The modes that hold just after a point. The point's own modes are ignored."""
        point = self._just_after(point)._replace(modes=[])
        for switch in self._field.switches:
            point.modes.extend(map(stop_gradient, self._field.at([switch.value], point)))
        return point.modes

    def cross(self, point: Point) -> tuple[Point, Node]:
        """Cross one switch that changes at the point. Also returns whether another is still due.

        Switches that coincide are crossed one by one, since each has its own derivative.
        """
        if not self._field.switches:
            return point, constant(False)

        def is_due(point: Point) -> Node:
            return any_true(self._stale(self._just_after(point))) & (
                point.t != self._problem.times[-1]
            )

        t, y, modes = cond(
            is_due(point), lambda: self._cross(point), lambda: (point.t, point.y, point.modes)
        )
        point = point._replace(y=y, t=t, modes=modes)
        return point, is_due(point)

    def next_in_time(self, point: Point, end: Node) -> Node:
        """`end`, or the first time before it at which a function of time jumps or turns."""
        field = self._field
        values = [x.value for x in field.switches if not x.on_state] + field.breakpoints
        if not values:
            return end
        point = self._just_after(point)
        before = field.at(values, point)

        def has_changed(t: Node) -> Node:
            return any_true(map(_differs, field.at(values, point._replace(t=t)), before))

        found = self._bisect(has_changed, point.t, end)
        return where((end - found) * sign(self._span) > self.resolution(end), found, end)

    def next_in_state(self, point: Point, new: Point) -> Node:
        """The time of `new`, or the first in the step to it at which a switch on the state is due.

        The search goes from one turn of the gaps to the next, along a cubic through the step, so
        that it finds a level that is crossed and crossed back.
        """
        field, h = self._field, where(new.t == point.t, 1, new.t - point.t)
        means = [(b - a) / h for a, b in zip(point.y, new.y)]
        ends = point.y, field.slope(point), means, field.slope(new)

        def read(t: Node) -> tuple[Node, list[Node]]:
            y, slopes = zip(*(runge_kutta.cubic(*x, h, (t - point.t) / h) for x in zip(*ends)))
            here = point._replace(y=list(y), t=t)
            pairs = zip(self._stale(here), self._rates(here, slopes), field.switches)
            stale, rising = zip(*((due, rate > 0) for due, rate, x in pairs if x.on_state))
            return any_true(stale), list(rising)

        def to_next_turn(state: Any) -> Any:
            t, _, turns = state
            _, before = read(t)

            def has_changed(t: Node) -> Node:
                is_due, rising = read(t)
                return is_due | (any_true(map(_differs, rising, before)) & (turns < _MAX_TURNS))

            t = self._bisect(has_changed, t, new.t)
            return t, read(t)[0], turns + 1

        def should_continue(state: Any) -> Node:
            t, is_due, turns = state
            return ~is_due & ((new.t - t) * self._span > 0) & (turns <= _MAX_TURNS)

        first = self._just_after(point).t, False, 0
        t, is_due, _ = while_loop(should_continue, to_next_turn, first)
        return stop_gradient(where(is_due, t, new.t))

    def _just_after(self, point: Point) -> Point:
        return point._replace(t=point.t + sign(self._span) * self.resolution(point.t))

    def _stale(self, point: Point) -> list[Node]:
        """For each switch, the entries of its mode that are out of date."""
        values = self._field.at([switch.value for switch in self._field.switches], point)
        return list(map(_differs, values, point.modes))

    def _bisect(self, has_changed: Callable[[Node], Node], start: Node, end: Node) -> Node:
        """The earliest time at which a condition holds, by bisection, or `end` if it does not."""

        def halve(bracket: Any) -> Any:
            middle = (bracket[0] + bracket[1]) / 2
            is_past = has_changed(middle)
            return where(is_past, bracket[0], middle), where(is_past, middle, bracket[1])

        def is_wide(bracket: Any) -> Node:
            return (bracket[1] - bracket[0]) * sign(self._span) > self.resolution(bracket[1]) / 4

        bracket = where(has_changed(end), start, end), end
        return stop_gradient(while_loop(is_wide, halve, bracket)[1])

    def _rates(self, point: Point, slopes: Sequence[Node]) -> list[Node]:
        """How fast each gap changes, as the state moves along `slopes`."""
        rates, directions = self._rate_graphs
        return self._field.at(rates, point, dict(zip(directions, slopes)))

    @functools.cached_property
    def _rate_graphs(self) -> tuple[list[Node], list[Node]]:
        y, t, *_ = self._field.arguments
        directions = [placeholder(x.type) for x in y]
        gaps = [switch.gap for switch in self._field.switches]
        return jvp(gaps, [*y, t], [*directions, 1.0]), directions

    def _cross(self, point: Point) -> tuple[Node, list[Node], list[Node]]:
        """Change one entry of the last mode that is stale, and the later modes that follow it."""
        field, ahead = self._field, self._just_after(point)
        chosen: list[Node] = []
        for stale in reversed(self._stale(ahead)):
            chosen.insert(0, _first_entry(stale) & ~any_true(chosen))
        modes: list[Node] = []
        for i, (switch, old) in enumerate(zip(field.switches, point.modes)):
            (value,) = field.at([switch.value], ahead._replace(modes=[*modes, old]))
            modes.append(stop_gradient(where(chosen[i] | any_true(chosen[:i]), value, old)))

        def of_chosen(arrays: Sequence[Node]) -> Node:
            total = sum(reductions.sum(where(own, x, 0)) for own, x in zip(chosen, arrays))
            return astype(total, point.t.dtype)

        def slope(point: Point) -> list[Node]:
            return [where(isfinite(x), x, 0) for x in field.slope(point)]

        def delay(point: Point) -> Node:
            gap = of_chosen(field.at([x.gap for x in field.switches], self._just_after(point)))
            is_regular = isfinite(gap) & isfinite(rate) & (rate != 0)
            return where(is_regular, (stop_gradient(gap) - gap) / rate, 0)

        def advance(point: Point, h: Node, slopes: list[Node]) -> Point:
            return point._replace(y=[y + h * k for y, k in zip(point.y, slopes)], t=point.t + h)

        # Heun's step and one more correction make second derivatives right too.
        slopes = slope(point)
        rate = stop_gradient(of_chosen(self._rates(ahead, slopes)))
        h = delay(point)
        point = advance(
            point, h, [(a + b) / 2 for a, b in zip(slopes, slope(advance(point, h, slopes)))]
        )
        point = advance(point, delay(point), slopes)
        return point.t, point.y, modes


def _differs(value: Node, mode: Node) -> Node:
    return (value != mode) & (value == value)  # NaN is left for the step to fail on


def _first_entry(mask: Node) -> Node:
    """The mask with only its first true entry."""
    if not mask.ndim:
        return mask
    first = reductions.argmax(append(ravel(mask), True))
    return reshape(arange(mask.size) == first, mask.shape)
