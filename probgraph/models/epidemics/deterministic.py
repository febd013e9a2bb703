"""Solving the ordinary differential equations of a compartment model."""

from __future__ import annotations

import math
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.graph.leaves import placeholder
from probgraph.core.solvers import adaptive, refinement, runge_kutta
from probgraph.core.solvers.common import every, largest
from probgraph.core.solvers.problem import Point, Problem, VectorField
from probgraph.models.checks import ArrayLike
from probgraph.models.epidemics.compartments import Compartments, Values, flow_rates

State = dict[str, Node]

# The error allowed in a step, relative to 1 + size. With SHORT_STEPS or more in a day, growth is
# well resolved and the error is in transients that die out, so an undivided step is allowed more.
TOLERANCE, SHORT_STEPS = 1e-4, 4
# The most steps in a day. A fit has fewer, since warm-up visits absurd rates and must not linger.
MAX_STEPS, MAX_SIMULATED_STEPS = 2**10, 2**17
_ADAPTIVE_RTOL = 1e-7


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
    is conserved to rounding. Steps are classical Runge-Kutta, and one that is inaccurate or leaves
    anything negative is divided until it holds. Rates that jump are followed as in `pg.odeint`.
    The result is NaN if a rate is negative, or too fast for 1,024 steps a day.

    Args:
        compartments: The compartments and flows.
        initial: Sizes at t = 0, each a number or one for each group. The others are empty.
        parameters: What the rates read, by name.
        days: How many days to solve for.
        daily: Further parameters, each with a row for every day.
        steps_per_day: The fewest steps in a day.
        refine: Allow 131,072 steps a day, as a simulation from a wide prior may need.

    Returns:
        Arrays of shape (days,) or (days, groups), by the name of the compartment or flow.
    """
    if not (isinstance(steps_per_day, Integral) and steps_per_day >= 1):
        raise ValueError(f"steps_per_day must be a positive integer, not {steps_per_day!r}.")
    start = initial_stages(compartments, initial)
    fixed = {name: pg.asarray(x) for name, x in parameters.items()}
    rows = {name: pg.asarray(x) for name, x in (daily or {}).items()}
    # Each flow has a counter beside the sizes.
    names = [*start, *compartments.flows]
    counters = [pg.zeros_like(next(iter(start.values())))] * len(compartments.flows)

    def derivative(y: list[Node], t: Node, today: list[Node]) -> list[Node]:
        state, p = dict(zip(start, y)), fixed | dict(zip(rows, today))
        change: dict[Any, Any] = dict.fromkeys(start, 0.0)
        for flow, source, target, rate in stage_moves(compartments, state, p, t):
            change[flow] = moving = rate * state[source]
            change[source] -= moving
            change[target] += moving
        return [pg.broadcast_to(change[name], x.shape) for name, x in zip(names, y)]

    today = [placeholder(x.type.with_shape(x.type.shape[1:])) for x in rows.values()]
    field = VectorField(derivative, [*start.values(), *counters], pg.zeros(()), today)
    problem = field, [*start.values()], counters, [*rows.values()], days
    most = MAX_SIMULATED_STEPS if refine else MAX_STEPS
    if field.has_events:
        found, trusted = _between_events(*problem, most)
    else:
        found, trusted = _in_equal_steps(*problem, int(steps_per_day), most)
    solution = dict(zip(names, found))
    path = compartment_sizes(compartments, solution) | {k: solution[k] for k in compartments.flows}
    return {name: field.solution(x) * pg.where(trusted, 1.0, np.nan) for name, x in path.items()}


def _in_equal_steps(
    field: VectorField,
    start: list[Node],
    counters: list[Node],
    rows: list[Node],
    days: Any,
    n: int,
    max_steps: int,
) -> tuple[list[Node], Node]:
    """n steps a day in one flat loop, each divided as far as it needs."""
    size = len(start)
    max_parts = 2 ** max(math.ceil(math.log2(max_steps / n)), 1)
    first_tolerance = runge_kutta.TOLERANCE if n >= SHORT_STEPS else TOLERANCE

    def advance(carry: tuple[list[Node], Node], row: tuple[list[Node], Node]) -> tuple[Any, Any]:
        (state, trusted), (today, t) = carry, row

        def derivative(y: list[Node], t: Node) -> list[Node]:
            return field.slope(Point(y, t, [*today, *field.parameters], []))

        def part(y: list[Node], k: Node, parts: Node) -> tuple[list[Node], Node]:
            h = 1 / n / parts
            new, errors = runge_kutta.step(derivative, y, t + k * h, h, field.reads_time)
            tolerance = pg.where(parts == 1, first_tolerance, TOLERANCE)
            sizes = map(pg.maximum, y[:size], new)
            accurate = [pg.all(error <= tolerance * (1 + x)) for error, x in zip(errors, sizes)]
            return new, every(accurate) & _never_negative(new)

        # Each step counts its flows from zero: differences of running totals lose the small ones.
        new, trusted = refinement.refine(part, [*state, *counters], trusted, max_parts)
        return (new[:size], trusted), new

    each = [pg.repeat(x, n, axis=0) for x in rows], pg.arange(days * n) / n
    (_, trusted), path = pg.loop(advance, (start, _never_negative(start)), each)
    totals = [pg.sum(pg.reshape(x, (days, n, *x.shape[1:])), 1) for x in path[size:]]
    return [*(x[n - 1 :: n] for x in path[:size]), *totals], trusted


def _between_events(
    field: VectorField,
    start: list[Node],
    counters: list[Node],
    rows: list[Node],
    days: Any,
    max_steps: int,
) -> tuple[list[Node], Node]:
    """Adaptive steps, for rates that jump within a day or come in pulses."""
    times, spare = pg.astype(pg.arange(days + 1), float), 4096 + days * max_steps // 16
    problem = Problem(field, [*start, *counters], times, rows, _ADAPTIVE_RTOL, None, 1, spare)
    outcome = adaptive.solve(problem)
    sizes, totals = outcome.values[: len(start)], outcome.values[len(start) :]
    path = [
        *sizes,
        *(pg.diff(pg.concatenate([x[None], y]), axis=0) for x, y in zip(counters, totals)),
    ]
    # An entry that dies out may end below zero by the solver's error, but not by more.
    slack = _ADAPTIVE_RTOL * largest(start)
    trusted = outcome.info.success & _never_negative([*start, *(x + slack for x in path)])
    return [pg.where(x < 0, 0, x) for x in path], trusted


def _never_negative(state: list[Node]) -> Node:
    return every([pg.all(x >= 0) for x in state])


# The solvers' state, which has an entry for each Erlang stage of each compartment


class Move(NamedTuple):
    """A flow between stages. `flow` names the declared one, and is None within a compartment."""

    flow: str | None
    source: str
    target: str
    rate: Any


def stages_of(compartments: Compartments, name: str) -> list[str]:
    """The entries of the state that make up a compartment, first to last."""
    count = compartments.stages.get(name, 1)
    return [name] if count == 1 else [f"{name}[{k}]" for k in range(count)]


def initial_stages(compartments: Compartments, initial: Values) -> dict[str, Node]:
    """Floats of one shape, with these sizes in the first stages and 0 everywhere else."""
    if unknown := initial.keys() - compartments.names:
        raise ValueError(f"There is no compartment {min(unknown)!r}, only {compartments.names}.")
    state = {stage: 0 for name in compartments.names for stage in stages_of(compartments, name)}
    state |= {stages_of(compartments, name)[0]: size for name, size in initial.items()}
    return dict(zip(state, pg.broadcast_arrays(*(pg.asarray(x, float) for x in state.values()))))


def compartment_sizes(compartments: Compartments, state: Values) -> dict[str, Any]:
    """Each compartment's size, summed over its stages."""
    parts = {name: [state[x] for x in stages_of(compartments, name)] for name in compartments.names}
    return {name: sum(rest, first) for name, (first, *rest) in parts.items()}


def stage_moves(compartments: Compartments, state: Values, p: Values, t: Any) -> list[Move]:
    """Every move between stages, with its rate for one member. Moves may share a source."""
    rates = flow_rates(compartments, compartment_sizes(compartments, state), p, t)
    found, flows = [], compartments.flows
    for name in compartments.names:
        stages = stages_of(compartments, name)
        exits = {k: len(stages) * rates[k] for k, x in flows.items() if x.source == name}
        found += [Move(None, a, b, sum(exits.values())) for a, b in pairwise(stages)]
        for k, rate in exits.items():
            found.append(Move(k, stages[-1], stages_of(compartments, flows[k].target)[0], rate))
    return found
