"""The ready-made models of reported counts: SIR, SEIR and any other compartments."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.chain_binomial import Chain
from probgraph.models.epidemics.compartments import SEIR, SEIRD, SIR, Compartments, Values
from probgraph.models.epidemics.deterministic import integrate
from probgraph.models.epidemics.guide import GuidedProposal
from probgraph.models.epidemics.model import Epidemic, declare_inputs, record_outputs
from probgraph.models.epidemics.observation import Reported, observe, observe_path
from probgraph.models.epidemics.population import Population
from probgraph.models.epidemics.priors import Prior, Priors
from probgraph.models.epidemics.transmission import Transmission

Stages = Mapping[str, int]

# SEIR needs more, since a plausible latent period may be as short as a few hours.
SIR_STEPS, SEIR_STEPS = 8, 16


class _Deterministic(Epidemic):
    def solve(self, *problem: Any, **options: Any) -> dict[str, Node]:
        """`integrate`, which may take far more steps in a simulation than in a fit."""
        solution = functools.partial(integrate, self.compartments, *problem, **options)
        self._path, self._refined = solution(), functools.cache(lambda: solution(refine=True))
        return self._path

    def _simulation_forms(self) -> dict[Node, Node]:
        return {node: self._refined()[name] for name, node in self._path.items()}


def sir(
    counts: Reported, *, population: Any, stages: Stages | None = None, **options: Any
) -> Epidemic:
    """The SIR model of an outbreak in a closed population of size N.

        dS/dt = -beta S I / N,   dI/dt = beta S I / N - gamma I,   dR/dt = gamma I

    The default priors are N(2, 1) for `beta` and N(0.4, 0.5) for `gamma`, both cut at zero. One for
    `r0` replaces the first, and one for `infectious_period` the second. With groups, where `beta`
    depends on the scale of the contacts, `r0` has its usual default. The flows are `infections`
    and `removals`. `stages` gives compartments Erlang stages, and `steps_per_day` is 8 by default.
    The other arguments are those of `epidemic`.
    """
    priors = dict(options.get("priors") or {})
    if "r0" not in priors and options.get("contacts") is None:
        priors.setdefault("beta", dist.TruncatedNormal(2.0, 1.0, low=0.0))
    if "infectious_period" not in priors:
        priors.setdefault("gamma", dist.TruncatedNormal(0.4, 0.5, low=0.0))
    options = {"steps_per_day": SIR_STEPS} | options | {"priors": priors}
    return epidemic(SIR.with_stages(**stages or {}), counts, population=population, **options)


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
        kind: What counts that have no name are: the number infectious ("prevalence"), or the
            number who became so on each day ("incidence"). There is no default, since a wrong
            guess gives a wrong fit that looks right.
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
        steps_per_day: The fewest Runge-Kutta steps in a day. One that is too long for the rates is
            divided, so this sets only the speed.
    """
    people = Population.parse(population, contacts)
    model = _Deterministic(compartments, counts, kind, people, start_date)
    p, beta, initial = declare_inputs(model, transmission, priors, initial_infectious)
    path = model.solve(initial, p, beta.shape[0], daily={"beta": beta}, steps_per_day=steps_per_day)
    record_outputs(model, path, p, beta, initial)
    for series in model.series:
        observe(model, series, path[series.of], p, model.calendar)
    return model


# Stochastic models, which `particle_mcmc` fits


class _Stochastic(Epidemic):
    """An epidemic whose state remembers as many earlier days as its counts reach back to."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, in_daily_steps=True)
        reaches = sorted((len(x.lags) - 1, x.of) for x in self.series)
        self.chain = Chain(self.compartments, {name: days for days, name in reaches if days})
        self._add_dimension("entry", np.array(self.chain.entries))


def stochastic_seir(
    counts: Reported, *, population: Any, stages: Stages | None = None, **options: Any
) -> Epidemic:
    """`seir` with whole people. On each day, from the sizes at its start,

        infections ~ Binomial(S, 1 - exp(-beta I / N))
        onsets     ~ Binomial(E, 1 - exp(-1 / latent_period))
        removals   ~ Binomial(I, 1 - exp(-1 / infectious_period))

    The other arguments are those of `stochastic_epidemic`.
    """
    compartments = SEIR.with_stages(**stages or {})
    return stochastic_epidemic(compartments, counts, population=population, **options)


def stochastic_epidemic(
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
) -> Epidemic:
    """`epidemic`, with the steps of `chain_binomial` in place of differential equations.

    It has the same arguments, priors and outputs, and one more latent: `state`, the whole path. Fit
    it with `particle_mcmc`. Counts that are exact, or only thinned, are given as a `Tally`. Stays
    last whole days, and `r0` and `r_t` allow for that: in SEIR, r0 = beta / (1 - exp(-gamma)).
    """
    people = Population.parse(population, contacts)
    if (people.sizes % 1).any():
        raise ValueError(f"population must be a whole number of people, not {population!r}.")
    model = _Stochastic(compartments, counts, kind, people, start_date)
    p, beta, initial = declare_inputs(model, transmission, priors, initial_infectious)
    chain, inputs = model.chain, (pg.arange(beta.shape[0]), {"beta": beta})
    process = chain.process(
        initial, p, inputs, GuidedProposal(model, chain, p, initial, inputs).guide
    )
    state = model.latent("state", process, dims=("day", "entry", *model.dims[1:]))
    path = {name: chain.total(state, name) for name in [*compartments.names, *compartments.flows]}
    record_outputs(model, path, p, beta, _drawn_start(compartments, path))
    for series in model.series:
        observe_path(model, series, chain, state, p, model.calendar)
    return model


def _drawn_start(compartments: Compartments, path: Values) -> dict[str, Node]:
    """The initial sizes as they were rounded: the first day's, with its moves undone."""
    sizes = {name: path[name][0] for name in compartments.names}
    for name, (source, target, _) in compartments.flows.items():
        sizes[source] += path[name][0]
        sizes[target] -= path[name][0]
    return sizes
