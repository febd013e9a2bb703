"""Deterministic compartment models of reported counts."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.node import Node
from probgraph.models.epidemics.calendar import Calendar, Day
from probgraph.models.epidemics.compartments import SEIR, SEIRD, SIR, Compartments, Values
from probgraph.models.epidemics.counts import Counts, calendar_of
from probgraph.models.epidemics.deterministic import integrate
from probgraph.models.epidemics.observation import Series, observe
from probgraph.models.epidemics.population import Population, initial_priors, initial_sizes
from probgraph.models.epidemics.priors import SEIR_PRIORS, Prior, Priors, around, declare
from probgraph.models.epidemics.reproduction import reproduction_number
from probgraph.models.epidemics.transmission import Transmission
from probgraph.ppl import Model

Reported = ArrayLike | Counts | Mapping[str, ArrayLike | Counts]
Stages = Mapping[str, int]

# SEIR needs more, since a plausible latent period may be as short as a few hours.
SIR_STEPS, SEIR_STEPS = 8, 16
KINDS = ("prevalence", "incidence")
DEFAULT_PRIORS: Priors = {**SEIR_PRIORS, "fatality": dist.Beta(1.0, 1.0)}
# A rate per day that may be given a prior in place of a parameter in natural units.
RATES = {"r0": "beta", "infectious_period": "gamma"}


class Epidemic(Model):
    """A `Model` that also knows its days, its population and its series, which a forecast needs."""

    def __init__(self, calendar: Calendar, population: Population, series: list[Series]) -> None:
        weekly = {"weekday": calendar.weekdays} if any(x.counts.weekday for x in series) else {}
        super().__init__({"day": calendar.labels, **population.coords, **weekly})
        self.calendar, self.population, self.series = calendar, population, series

    def solve(self, *problem: Any, **options: Any) -> dict[str, Node]:
        """`integrate`, whose failures a fit rejects and a simulation refines."""
        self._path = integrate(*problem, **options)
        self._refined = functools.cache(lambda: integrate(*problem, **options, refine=True))
        return self._path

    def simulation_forms(self) -> dict[Node, Node]:
        return {node: self._refined()[name] for name, node in self._path.items()}


def sir(
    counts: Reported,
    *,
    population: Any,
    priors: Priors | None = None,
    stages: Stages | None = None,
    steps_per_day: int = SIR_STEPS,
    **options: Any,
) -> Epidemic:
    """The SIR model of an outbreak in a closed population of size N.

        dS/dt = -beta S I / N,   dI/dt = beta S I / N - gamma I,   dR/dt = gamma I

    The default priors are N(2, 1) for `beta` and N(0.4, 0.5) for `gamma`, both cut at zero. One for
    `r0` replaces the first, and one for `infectious_period` the second. The flows are `infections`
    and `removals`. `stages` gives compartments Erlang stages; the rest is as in `epidemic`.
    """
    rates = {
        "r0": dist.TruncatedNormal(2.0, 1.0, low=0.0),
        "infectious_period": dist.TruncatedNormal(0.4, 0.5, low=0.0),
    }
    given = dict(priors or {})
    priors = {RATES[name]: prior for name, prior in rates.items() if name not in given} | given
    options |= {"population": population, "priors": priors, "steps_per_day": steps_per_day}
    return epidemic(SIR.with_stages(**stages or {}), counts, **options)


def seir(
    counts: Reported, *, population: Any, stages: Stages | None = None, **options: Any
) -> Epidemic:
    """The SEIR model: `sir`, with a latent period between infection and infectiousness.

        dS/dt = -beta S I / N,                     dE/dt = beta S I / N - E / latent_period
        dI/dt = E / latent_period - gamma I,       dR/dt = gamma I

    The flows are `infections`, `onsets` and `removals`. `stages` gives compartments Erlang stages,
    as in {"exposed": 2}. The other arguments and the default priors are those of `epidemic`.
    """
    return epidemic(SEIR.with_stages(**stages or {}), counts, population=population, **options)


def seird(
    counts: Reported, *, population: Any, stages: Stages | None = None, **options: Any
) -> Epidemic:
    """`seir`, where the fraction `fatality` of removals are `deaths`, and the rest `recoveries`."""
    return epidemic(SEIRD.with_stages(**stages or {}), counts, population=population, **options)


def epidemic(
    compartments: Compartments,
    counts: Reported,
    *,
    population: Any,
    kind: str | None = None,
    priors: Priors | None = None,
    transmission: Transmission | None = None,
    contacts: ArrayLike | None = None,
    start_date: Day | None = None,
    initial_infectious: Prior | str | None = None,
    steps_per_day: int = SEIR_STEPS,
) -> Epidemic:
    """A deterministic model of counts, from any compartments.

    It records `beta` and `r0` at the start; by `day` each compartment and flow, the `transmission`
    rate, the effective reproduction number `r_t` and the `expected` counts; and over the modelled
    days the `peak` number infectious, its `peak_day`, and `final_size`, the number of infections.

    Args:
        compartments: The compartments and flows.
        counts: A count for each day, a `Counts` that also says how they were reported, or several
            of either by the name of what they count, as in {"onsets": ..., "deaths": ...}.
        population: Its size, or the size of each group, as a sequence or by label.
        kind: What counts that have no name are: the number infectious ("prevalence", the
            default), or the number who became so on each day ("incidence").
        priors: By name, a distribution for a parameter or a number that fixes it. The defaults suit
            influenza: log-normal for `r0` (median 3, log-sd 0.75), `latent_period` (1.5 days, 0.5)
            and `infectious_period` (2.5 days, 0.5), uniform for `fatality`, and Exponential(rate 5)
            for `phi_inv`. `beta` may stand in for `r0`, and `gamma` for `infectious_period`.
            `initial_{compartment}` sets a size at t = 0.
        transmission: `Changes`, `Decay` or `RandomWalk`. The default is constant.
        contacts: With groups, how often one member of group i meets members of group j.
        start_date: The first modelled day, on which counts that have no dates begin.
        initial_infectious: A number, a prior, or "estimate", for a log-uniform prior from 0.1 to a
            quarter of the population. The default is "estimate" if incidence is counted, else 1.
        steps_per_day: Runge-Kutta steps. They suffice for rates up to about that many per day.
            A fit rejects faster ones, which shows as divergences. A simulation takes shorter steps.
    """
    if not isinstance(compartments, Compartments) or not compartments.infections:
        raise TypeError("compartments must be Compartments with an Infection among their rates.")
    if not isinstance(transmission, Transmission | None):
        raise TypeError(f"transmission must be such as RandomWalk(), not {transmission!r}.")
    transmission, people = transmission or Transmission(), Population.checked(population, contacts)
    model = _with_counts(compartments, counts, kind, people, start_date)
    p = _parameters(model, compartments, transmission, dict(priors or {}), initial_infectious)
    dims = ("day", "group")[: 1 + people.sizes.ndim]

    # Ones, until a scenario replaces them. Their number is the number of days.
    scale = model.data("scenario", np.ones((model.calendar.days, *people.sizes.shape)), dims=dims)
    factor = transmission.factor(model, p, model.calendar, pg.arange(scale.shape[0]))
    beta = p["beta"] * (scale * (factor if scale.ndim == 1 else factor[:, None]))
    model.deterministic("transmission", beta, dims=dims)

    initial = initial_sizes(model, compartments, p)
    options: dict[str, Any] = {"daily": {"beta": beta}, "steps_per_day": steps_per_day}
    path = model.solve(compartments, initial, p, scale.shape[0], **options)
    for name, values in path.items():
        model.deterministic(name, values, dims=dims)
    _record_outcomes(model, compartments, p, beta, initial, path)
    for series in model.series:
        observe(model, series, path[series.of], p, model.calendar)
    return model


def _with_counts(
    compartments: Compartments, counts: Any, kind: str | None, people: Population, start: Day | None
) -> Epidemic:
    """A model that has its days and its series, and as yet no variables."""
    if kind not in (None, *KINDS):
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}.")
    named = by_name(counts, people)
    calendar, series = calendar_of(list(named.values()), start), []
    for key, each in named.items():
        of = each.of or key or _counted(compartments, kind)
        is_flow = of in compartments.flows
        if not is_flow and of not in compartments.names:
            known = ", ".join([*compartments.names, *compartments.flows])
            raise ValueError(f"counts cannot be of {of!r}. The compartments and flows are {known}.")
        if kind not in (None, KINDS[is_flow]):
            raise ValueError(f"kind is {kind!r}, but counts of {of!r} are {KINDS[is_flow]}.")
        if each.every > 1 and not is_flow:
            raise ValueError(f"counts of {of!r} are prevalence, which has no totals over days.")
        daily = each.by_day(calendar, people.sizes, people.groups)
        series.append(Series(key, each, of, daily, int(each.positions(calendar.start).max())))
    return Epidemic(calendar, people, series)


def by_name(counts: Any, people: Population) -> dict[str | None, Counts]:
    """Each series by its name. Without groups, a table's columns are series."""
    is_several = isinstance(counts, Mapping) or (hasattr(counts, "columns") and not people.coords)
    named = dict(counts.items()) if is_several else {None: counts}
    if not named:
        raise ValueError("counts has no series.")
    return {key: x if isinstance(x, Counts) else Counts(x) for key, x in named.items()}


def _counted(compartments: Compartments, kind: str | None) -> str:
    """The infectious compartment, or for incidence the flow into it."""
    names = infectious = compartments.infectious
    if kind == "incidence":
        flows = compartments.flows.items()
        names = [k for k, x in flows if x.target in infectious and x.source not in infectious]
    if len(names) != 1:
        raise ValueError(f"counts could be of any of {names}. Say which, as in {{name: counts}}.")
    return names[0]


def _parameters(
    model: Epidemic,
    compartments: Compartments,
    transmission: Transmission,
    priors: dict[str, Prior],
    initial_infectious: Prior | str | None,
) -> dict[str, Node]:
    """Declare every parameter, and derive the rates from the natural units or the reverse."""
    people, seed = model.population, f"initial_{compartments.infectious[0]}"
    estimated = any(x.of in compartments.flows for x in model.series)
    if isinstance(initial_infectious, str) and initial_infectious == "estimate":
        estimated = True
    elif initial_infectious is not None:
        if seed in priors:
            raise ValueError(f"initial_infectious is given twice: also as priors[{seed!r}].")
        priors[seed] = initial_infectious

    read = [x for x in compartments.parameters(people.sizes.shape) if x not in people.values]
    defaults: dict[str, Prior] = {}
    for name in ["r0", *(x for x in read if x != "beta")]:
        if (rate := RATES.get(name)) in priors and (name == "r0" or rate not in read):
            if name in priors:
                raise ValueError(f"priors has both {name!r} and {rate!r}, which fix each other.")
            name = rate
        if name not in priors and name not in DEFAULT_PRIORS:
            raise ValueError(f"priors needs {name!r}, which a rate reads and which has no default.")
        defaults[name] = DEFAULT_PRIORS.get(name, around(1.0, 1.0))
    for part in transmission, *model.series:
        defaults |= part.priors
    defaults |= initial_priors(compartments, people, priors, estimated)
    p = people.declare(model) | declare(model, defaults, priors)

    def derive(name: str, value: Node) -> None:
        p[name] = model.deterministic(name, value, dims=("group",)[: value.ndim])

    def r0(beta: Any, values: Values) -> Node:
        sizes = dict.fromkeys(compartments.names, 0.0 * values["population"])
        sizes[compartments.infections[0].source] = values["population"]
        return reproduction_number(compartments, sizes, {**values, "beta": beta})

    if "infectious_period" in read and "gamma" not in read:
        known, other = ("gamma", "infectious_period")[:: 1 if "gamma" in p else -1]
        derive(other, 1 / p[known])
    if "beta" in p:
        derive("r0", r0(p["beta"], p))
    elif p["r0"].ndim:
        raise ValueError("priors['r0'] must be over single numbers. For each group, give 'beta'.")
    else:
        # The fitted contacts fix beta, so that other contacts in a prediction give another R.
        derive("beta", p["r0"] / r0(1.0, p | people.values))
    return p


def _record_outcomes(
    model: Model, compartments: Compartments, p: Values, beta: Node, initial: Values, path: Values
) -> None:
    def on_day(_: None, day: tuple[Values, Node, Node]) -> tuple[None, Node]:
        sizes, beta, t = day
        return None, reproduction_number(compartments, sizes, {**p, "beta": beta}, t)

    sizes = {name: path[name] for name in compartments.names}
    _, r_t = pg.loop(on_day, None, (sizes, beta, pg.arange(beta.shape[0]) + 1.0))
    model.deterministic("r_t", r_t, dims="day")

    infectious = sum(path[name] for name in compartments.infectious)
    infectious = infectious if beta.ndim == 1 else pg.sum(infectious, -1)
    model.deterministic("peak", pg.max(infectious))
    model.deterministic("peak_day", pg.argmax(infectious) + 1)
    cases = [path[name] for name, flow in compartments.flows.items() if flow.weights]
    cases += [initial[name] for name in compartments.infected if name in initial]
    model.deterministic("final_size", sum(map(pg.sum, cases)))
