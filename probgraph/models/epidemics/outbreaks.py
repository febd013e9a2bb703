"""Compartment models of reported counts: what all of them share, and the deterministic ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.node import Node
from probgraph.models.epidemics import parameters
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.compartments import SEIR, SEIRD, SIR, Compartments, Values
from probgraph.models.epidemics.deterministic import integrate
from probgraph.models.epidemics.observation import observe
from probgraph.models.epidemics.population import Population, initial_sizes
from probgraph.models.epidemics.priors import Prior, Priors
from probgraph.models.epidemics.reproduction import reproduction_number
from probgraph.models.epidemics.series import Reported, placed
from probgraph.models.epidemics.transmission import Transmission
from probgraph.ppl import Model

Stages = Mapping[str, int]

# SEIR needs more, since a plausible latent period may be as short as a few hours.
SIR_STEPS, SEIR_STEPS = 8, 16


class Epidemic(Model):
    """A `Model` that also knows its compartments, days, population and series of counts."""

    in_daily_steps = False

    def __init__(
        self,
        compartments: Compartments,
        counts: Reported,
        kind: str | None,
        population: Population,
        start_date: Day | None,
    ) -> None:
        if not isinstance(compartments, Compartments) or not compartments.infections:
            raise TypeError("compartments must be Compartments with an Infection among its rates.")
        self.compartments, self.population = compartments, population
        self.calendar, self.series = placed(compartments, counts, kind, population, start_date)
        has_weekdays = any(x.counts.weekday for x in self.series)
        weekly = {"weekday": self.calendar.weekdays} if has_weekdays else {}
        super().__init__({"day": self.calendar.labels, **population.coords, **weekly})
        self.dims = ("day", "group")[: 1 + population.sizes.ndim]

    # For building it

    def declare(
        self,
        transmission: Transmission | None,
        priors: Priors | None,
        initial_infectious: Prior | str | None,
    ) -> tuple[Values, Node, Values]:
        """Declare what drives it: the parameters, beta on each day, and the initial sizes."""
        if not isinstance(transmission, Transmission | None):
            raise TypeError(f"transmission must be such as RandomWalk(), not {transmission!r}.")
        transmission = transmission or Transmission()
        p = parameters.declare(self, transmission, priors or {}, initial_infectious)
        # Ones, until a scenario replaces them. Their number is the number of days.
        ones = np.ones((self.calendar.days, *self.population.sizes.shape))
        scale = self.data("scenario", ones, dims=self.dims)
        factor = transmission.factor(self, p, self.calendar, pg.arange(scale.shape[0]))
        beta = p["beta"] * (scale * (factor if scale.ndim == 1 else factor[:, None]))
        self.deterministic("transmission", beta, dims=self.dims)
        return p, beta, initial_sizes(self, self.compartments, p)

    def record(self, path: Values, p: Values, beta: Node, initial: Values) -> None:
        """Record each compartment and flow, and the outcomes that follow from them."""
        for name, values in path.items():
            self.deterministic(name, values, dims=self.dims)

        def on_day(_: None, day: tuple[Values, Node, Node]) -> tuple[None, Node]:
            sizes, beta, t = day
            return None, self.reproduction_number(sizes, {**p, "beta": beta}, t)

        sizes = {name: path[name] for name in self.compartments.names}
        _, r_t = pg.loop(on_day, None, (sizes, beta, pg.arange(beta.shape[0]) + 1.0))
        self.deterministic("r_t", r_t, dims="day")

        infectious = sum(path[name] for name in self.compartments.infectious)
        infectious = infectious if beta.ndim == 1 else pg.sum(infectious, -1)
        self.deterministic("peak", pg.max(infectious))
        self.deterministic("peak_day", pg.argmax(infectious) + 1)
        cases = [path[name] for name in self.compartments.new_cases]
        cases += [initial[name] for name in self.compartments.infected if name in initial]
        self.deterministic("final_size", sum(map(pg.sum, cases)))

    def reproduction_number(self, y: Values, p: Values, t: Any = 0.0) -> Node:
        return reproduction_number(self.compartments, y, p, t, in_daily_steps=self.in_daily_steps)


class _Deterministic(Epidemic):
    def solve(self, *problem: Any, **options: Any) -> dict[str, Node]:
        """`integrate`, whose failures a fit rejects and a simulation refines."""
        solution = functools.partial(integrate, self.compartments, *problem, **options)
        self._path, self._refined = solution(), functools.cache(lambda: solution(refine=True))
        return self._path

    def _simulation_forms(self) -> dict[Node, Node]:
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
    `r0` replaces the first, and one for `infectious_period` the second. With groups, where `beta`
    depends on the scale of the contacts, `r0` has its usual default. The flows are `infections`
    and `removals`. `stages` gives compartments Erlang stages; the rest is as in `epidemic`.
    """
    priors = dict(priors or {})
    if "r0" not in priors and options.get("contacts") is None:
        priors.setdefault("beta", dist.TruncatedNormal(2.0, 1.0, low=0.0))
    if "infectious_period" not in priors:
        priors.setdefault("gamma", dist.TruncatedNormal(0.4, 0.5, low=0.0))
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
            quarter of the population. That is the default if incidence is counted, or more than
            10 on the first day. Otherwise it is 1.
        steps_per_day: Runge-Kutta steps. They suffice for rates up to about that many per day.
            A fit rejects faster ones, which shows as divergences. A simulation takes shorter steps.
    """
    people = Population.checked(population, contacts)
    model = _Deterministic(compartments, counts, kind, people, start_date)
    p, beta, initial = model.declare(transmission, priors, initial_infectious)
    path = model.solve(initial, p, beta.shape[0], daily={"beta": beta}, steps_per_day=steps_per_day)
    model.record(path, p, beta, initial)
    for series in model.series:
        observe(model, series, path[series.of], p, model.calendar)
    return model
