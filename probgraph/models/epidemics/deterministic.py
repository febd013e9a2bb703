"""The differential equations of a declaration."""

from __future__ import annotations

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.solvers import runge_kutta
from probgraph.core.solvers.states import every
from probgraph.models.epidemics import stages
from probgraph.models.epidemics.compartments import Compartments, Values

State = dict[str, Node]
# (state, today's parameters, t, h, tolerance) -> (next state, each flow's total, is it good)
Step = Callable[..., tuple[State, State, Node]]

REFINED_TOLERANCE, MOST_TRIES = 1e-5, 100_000  # the tries are for each day


def integrate(
    compartments: Compartments,
    initial: Values,
    parameters: Values,
    days: ArrayLike,
    *,
    daily: Values | None = None,
    steps_per_day: int = 8,
    refine: bool = False,
) -> State:
    """Each compartment's size at the end of each day, and each flow's total during it.

    A flow takes rate * y[source] from dy[source]/dt and adds it to dy[target]/dt, so the population
    is conserved to rounding. Steps are classical Runge-Kutta. If one is inaccurate or leaves
    anything negative, the whole result is NaN, so that a sampler rejects the point.

    Args:
        compartments: The compartments and flows.
        initial: Sizes at t = 0, each a number or one for each group. The others are empty.
        parameters: What the rates read, by name.
        days: How many days to solve for.
        daily: Further parameters, each with a row for every day.
        steps_per_day: They suffice for rates up to about that many per day.
        refine: Where they do not, solve again with steps that adapt. That has no gradient.

    Returns:
        Arrays of shape (days,) or (days, groups), by the name of the compartment or flow.
    """
    if not (isinstance(steps_per_day, Integral) and steps_per_day >= 1):
        raise ValueError(f"steps_per_day must be a positive integer, not {steps_per_day!r}.")
    start = stages.start(compartments, initial)
    step = functools.partial(_step, compartments, {k: pg.asarray(x) for k, x in parameters.items()})
    rows = {name: pg.asarray(x) for name, x in (daily or {}).items()}

    solution = _fixed(step, start, rows, days, int(steps_per_day))
    if refine:
        fixed = solution
        solution = pg.cond(fixed[2], lambda: fixed, lambda: _adaptive(step, start, rows, days))
    states, totals, trusted = solution
    path = stages.sizes(compartments, states) | {name: totals[name] for name in compartments.flows}
    return {name: pg.where(trusted, x, np.nan) for name, x in path.items()}


def _step(
    compartments: Compartments, p: Values, state: State, today: Values, t: Any, h: Any, tol: float
) -> tuple[State, State, Node]:
    def slope(y: State, t: Node) -> State:
        change: dict[Any, Any] = dict.fromkeys(state, 0.0)
        for flow, source, target, rate in stages.moves(compartments, y, {**p, **today}, t):
            change[flow] = moving = rate * y[source]
            change[source] -= moving
            change[target] += moving
        return {name: change[name] for name in y}

    # Each step counts its flows from zero, since differences of running totals would lose the
    # small ones. Its error is judged on the sizes alone. The two calls share all their nodes.
    _, errors = runge_kutta.step(slope, state, t, h)
    accurate = every([pg.all(errors[name] <= tol * (1 + pg.abs(x))) for name, x in state.items()])
    counters = dict.fromkeys(compartments.flows, pg.zeros_like(next(iter(state.values()))))
    after, _ = runge_kutta.step(slope, state | counters, t, h)
    state, totals = ({name: after[name] for name in names} for names in (state, counters))
    return state, totals, accurate & _never_negative(after)


def _fixed(step: Step, start: State, rows: State, days: Any, n: int) -> tuple[State, State, Node]:
    """n equal steps a day, in one flat loop, whose gradient repeats no step."""

    def advance(carry: tuple[State, Node], row: tuple[State, Node]) -> tuple[Any, Any]:
        state, totals, good = step(carry[0], *row, 1 / n, runge_kutta.TOLERANCE)
        return (state, carry[1] & good), (state, totals)

    each = {name: pg.repeat(x, n, axis=0) for name, x in rows.items()}, pg.arange(days * n) / n
    (_, trusted), (states, totals) = pg.loop(advance, (start, _never_negative(start)), each)
    ends = {name: x[n - 1 :: n] for name, x in states.items()}
    sums = {name: pg.sum(pg.reshape(x, (days, n, *x.shape[1:])), 1) for name, x in totals.items()}
    return ends, sums, trusted


def _adaptive(step: Step, start: State, rows: State, days: Any) -> tuple[State, State, Node]:
    """A step that fails is tried again at half the length, and one that holds is lengthened."""

    def one_day(carry: tuple[State, Node], row: tuple[State, Node]) -> tuple[Any, Any]:
        (state, trusted), (today, day) = carry, row

        def attempt(progress: tuple[Any, ...]) -> tuple[Any, ...]:
            state, totals, left, h, tries = progress
            h = pg.minimum(h, left)
            new, moved, good = step(state, today, day + 1 - left, h, REFINED_TOLERANCE)
            state = {name: pg.where(good, new[name], x) for name, x in state.items()}
            totals = {name: pg.where(good, x + moved[name], x) for name, x in totals.items()}
            return state, totals, left - good * h, h * pg.where(good, 1.2, 0.5), tries + 1

        def goes_on(progress: tuple[Any, ...]) -> Node:
            *_, left, h, tries = progress
            return trusted & (left > 0) & (h > 0) & (tries < MOST_TRIES)

        totals = jax.tree.map(pg.zeros_like, step(state, today, day, 0.0, 0.0)[1])
        state, totals, left, *_ = pg.while_loop(goes_on, attempt, (state, totals, 1.0, 1.0, 0))
        return (state, trusted & (left == 0)), (state, totals)

    (_, trusted), path = pg.loop(one_day, (start, _never_negative(start)), (rows, pg.arange(days)))
    return *path, trusted


def _never_negative(state: State) -> Node:
    return every([pg.all(x >= 0) for x in state.values()])
