"""Stochastic compartment models of reported counts, which `particle_mcmc` fits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.models.epidemics import variables
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.chain_binomial import Chain
from probgraph.models.epidemics.compartments import SEIR, Compartments, Values
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.outbreaks import Stages
from probgraph.models.epidemics.population import Population
from probgraph.models.epidemics.priors import Prior, Priors
from probgraph.models.epidemics.series import Reported
from probgraph.models.epidemics.steering import Steering
from probgraph.models.epidemics.tallies import observe_path
from probgraph.models.epidemics.transmission import Transmission


class _Stochastic(Epidemic):
    """An epidemic whose state remembers as many earlier days as its counts reach back to."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, in_daily_steps=True)
        reaches = sorted((len(x.lags) - 1, x.of) for x in self.series)
        self.chain = Chain(self.compartments, {name: days for days, name in reaches if days})
        self._coords["entry"] = np.array(self.chain.entries)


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
    people = Population.checked(population, contacts)
    if (people.sizes % 1).any():
        raise ValueError(f"population must be a whole number of people, not {population!r}.")
    model = _Stochastic(compartments, counts, kind, people, start_date)
    p, beta, initial = variables.declare(model, transmission, priors, initial_infectious)
    chain, inputs = model.chain, (pg.arange(beta.shape[0]), {"beta": beta})
    process = chain.process(initial, p, inputs, Steering(model, chain, p, initial, inputs).guide)
    state = model.latent("state", process, dims=("day", "entry", *model.dims[1:]))
    path = {name: chain.total(state, name) for name in [*compartments.names, *compartments.flows]}
    variables.record(model, path, p, beta, _drawn_start(compartments, path))
    for series in model.series:
        observe_path(model, series, chain, state, p)
    return model


def _drawn_start(compartments: Compartments, path: Values) -> dict[str, Node]:
    """The initial sizes as they were rounded: the first day's, with its moves undone."""
    sizes = {name: path[name][0] for name in compartments.names}
    for name, (source, target, _) in compartments.flows.items():
        sizes[source] += path[name][0]
        sizes[target] -= path[name][0]
    return sizes
