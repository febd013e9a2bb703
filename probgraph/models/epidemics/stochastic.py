"""Stochastic compartment models of reported counts, which `particle_mcmc` fits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.models.epidemics import outbreaks
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.chain_binomial import Chain, chain_binomial, chain_binomial_log_prob
from probgraph.models.epidemics.compartments import SEIR, Compartments
from probgraph.models.epidemics.outbreaks import Epidemic, Reported, Stages
from probgraph.models.epidemics.population import Population, initial_sizes
from probgraph.models.epidemics.priors import Prior, Priors
from probgraph.models.epidemics.steering import Steering
from probgraph.models.epidemics.tallies import Tally, lag_weights, observe_path
from probgraph.models.epidemics.transmission import Transmission

__all__ = [
    "Tally",
    "chain_binomial",
    "chain_binomial_log_prob",
    "stochastic_epidemic",
    "stochastic_seir",
]


class _Stochastic(Epidemic):
    """An epidemic whose state remembers as many earlier days as its counts reach back to."""

    def __init__(self, empty: Epidemic, compartments: Compartments) -> None:
        super().__init__(empty.calendar, empty.population, empty.series)
        reaches = sorted((len(lag_weights(x)) - 1, x.of) for x in self.series)
        self.chain = Chain(compartments, {name: days for days, name in reaches if days})
        self._coords["entry"] = np.array(self.chain.entries)

    def simulation_forms(self) -> dict[Node, Node]:
        return {}  # no solver can fail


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
    it with `particle_mcmc`. Counts that are exact, or only thinned, are given as a `Tally`.
    """
    if not isinstance(compartments, Compartments) or not compartments.infections:
        raise TypeError("compartments must be Compartments with an Infection among their rates.")
    if not isinstance(transmission, Transmission | None):
        raise TypeError(f"transmission must be such as RandomWalk(), not {transmission!r}.")
    transmission, people = transmission or Transmission(), Population.checked(population, contacts)
    if (people.sizes % 1).any():
        raise ValueError(f"population must be a whole number of people, not {population!r}.")
    model = _Stochastic(
        outbreaks._with_counts(compartments, counts, kind, people, start_date), compartments
    )
    p = outbreaks._parameters(
        model, compartments, transmission, dict(priors or {}), initial_infectious
    )
    dims = ("day", "group")[: 1 + people.sizes.ndim]

    scale = model.data("scenario", np.ones((model.calendar.days, *people.sizes.shape)), dims=dims)
    factor = transmission.factor(model, p, model.calendar, pg.arange(scale.shape[0]))
    beta = p["beta"] * (scale * (factor if scale.ndim == 1 else factor[:, None]))
    model.deterministic("transmission", beta, dims=dims)
    initial = initial_sizes(model, compartments, p)

    chain, inputs = model.chain, (pg.arange(beta.shape[0]), {"beta": beta})
    process = chain.process(initial, p, inputs, Steering(model, chain, p, initial, inputs).guide)
    state = model.latent("state", process, dims=("day", "entry", *dims[1:]))
    path = {name: chain.total(state, name) for name in [*compartments.names, *compartments.flows]}
    for name, values in path.items():
        model.deterministic(name, values, dims=dims)
    outbreaks._record_outcomes(model, compartments, p, beta, initial, path)
    for series in model.series:
        observe_path(model, series, chain, state, p, model.calendar)
    return model
