"""`Epidemic`, and the variables that both deterministic and stochastic epidemics declare."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.checks import override_priors
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.compartments import (
    Compartments,
    Values,
    case_flows,
    infected_compartments,
    infection_flows,
    infectious_compartments,
    parameters_read,
    reproduction_number,
)
from probgraph.models.epidemics.observation import MAX_EARLY_COUNTS, Reported, align_series
from probgraph.models.epidemics.population import Population, initial_priors, initial_sizes
from probgraph.models.epidemics.priors import (
    Prior,
    Priors,
    declare_parameter,
    in_group_order,
    log_normal,
)
from probgraph.models.epidemics.transmission import Transmission, daily_factor, transmission_priors
from probgraph.ppl import Model


class Epidemic(Model):
    """A `Model` that also knows its compartments, days, population and series of counts.

    It is what `sir`, `seir`, `seird`, `epidemic` and their stochastic forms return.

    Attributes:
        compartments: Its compartments and flows.
    """

    def __init__(
        self,
        compartments: Compartments,
        counts: Reported,
        kind: str | None,
        population: Population,
        start_date: Day | None,
        *,
        in_daily_steps: bool = False,
    ) -> None:
        if not isinstance(compartments, Compartments) or not infection_flows(compartments):
            raise TypeError("compartments must be Compartments with an Infection among its rates.")
        self.compartments, self.population = compartments, population
        self.in_daily_steps = in_daily_steps
        self.calendar, self.series = align_series(
            compartments, counts, kind, population, start_date
        )
        has_weekdays = any(x.counts.weekday for x in self.series)
        weekly = {"weekday": self.calendar.weekdays} if has_weekdays else {}
        super().__init__({"day": self.calendar.labels, **population.coords, **weekly})
        self.dims = ("day", "group")[: 1 + population.sizes.ndim]

    def _system_dims(self) -> tuple[str, ...]:
        return "day", "group", "contact_group"


def _reproduction_number(model: Epidemic, sizes: Values, p: Values, t: Any = 0.0) -> Node:
    """The reproduction number, for the model's kind of step."""
    return reproduction_number(model.compartments, sizes, p, t, in_daily_steps=model.in_daily_steps)


# The parameters: those with a prior, and those that follow from them


DEFAULT_PRIORS: Priors = {
    "r0": log_normal(3.0, 0.75),
    "latent_period": log_normal(1.5, 0.5),
    "infectious_period": log_normal(2.5, 0.5),
    "fatality": dist.Beta(1.0, 1.0),
}
# A rate per day that may be given a prior in place of a parameter in natural units.
RATES = {"r0": "beta", "infectious_period": "gamma"}


def _declare_parameters(
    model: Epidemic,
    transmission: Transmission,
    priors: Priors,
    initial_infectious: Prior | str | None,
) -> tuple[dict[str, Node], dict[str, Node]]:
    """Declare each parameter, and derive the others. Return them all, and the initial sizes."""
    people = model.population
    read = [
        x for x in parameters_read(model.compartments, people.sizes.shape) if x not in people.values
    ]
    priors, estimated = _with_first_cases(model, priors, initial_infectious)
    defaults = _rate_priors(read, priors)
    for own in transmission_priors(transmission), *(x.priors for x in model.series):
        defaults |= own
    defaults |= initial_priors(model.compartments, people, priors, estimated)

    p, fractions = (
        people.declare(model),
        ["fatality", *(x.variable_name("reporting") for x in model.series)],
    )
    data = {"population": people.sizes}
    for name, prior in override_priors(defaults, priors).items():
        p[name] = declare_parameter(model, name, prior, fraction=name in fractions)
        if not isinstance(prior, dist.Distribution):
            data[name] = np.asarray(in_group_order(prior, people.groups, name), float)
        if p[name].ndim and name in ("r0", *transmission_priors(transmission)):
            instead = " For each group, give 'beta'." if name == "r0" else ""
            raise ValueError(f"priors[{name!r}] must be over single numbers.{instead}")
    initial = initial_sizes(model.compartments, p, data)

    def derive(name: str, value: Node) -> None:
        p[name] = model.deterministic(name, value, dims=("group",)[: value.ndim])

    if "infectious_period" in read and "gamma" not in read:
        known, other = ("gamma", "infectious_period")[:: 1 if "gamma" in p else -1]
        derive(other, 1 / p[known])
    if "beta" in p:
        derive("r0", _r0(model, p["beta"], p))
        return p, initial
    # The fitted contacts fix beta, so that other contacts in a prediction give another R. Beside
    # rates that differ by group they are data, and so follow the groups' labels as those do.
    differ = any(p[name].ndim for name in read if name != "beta")
    fitted = people.declare(model, "fitted_") if differ else people.values
    derive("beta", p["r0"] / _r0(model, 1.0, p | fitted))
    return p, initial


def _r0(model: Epidemic, beta: Any, p: Values) -> Node:
    sizes = dict.fromkeys(model.compartments.names, 0.0 * p["population"])
    sizes[infection_flows(model.compartments)[0].source] = p["population"]
    return _reproduction_number(model, sizes, {**p, "beta": beta})


def _rate_priors(read: list[str], given: Priors) -> dict[str, Prior]:
    """A prior for each name that the rates read, under the name that the user chose for it."""
    found = {}
    for name in ["r0", *(x for x in read if x != "beta")]:
        if (rate := RATES.get(name, "")) in given and (name == "r0" or rate not in read):
            if name in given:
                raise ValueError(f"priors has both {name!r} and {rate!r}, which fix each other.")
            name = rate
        if name not in given and name not in DEFAULT_PRIORS:
            raise ValueError(f"priors needs {name!r}, which a rate reads and which has no default.")
        found[name] = given[name] if name in given else DEFAULT_PRIORS[name]
    return found


def _with_first_cases(
    model: Epidemic, priors: Priors, initial_infectious: Prior | str | None
) -> tuple[Priors, bool]:
    """The priors with that of the first cases, and whether those are by default estimated."""
    seed = f"initial_{infectious_compartments(model.compartments)[0]}"
    if initial_infectious is None:
        return priors, any(
            x.of in model.compartments.flows or np.nansum(x.daily[0]) > MAX_EARLY_COUNTS
            for x in model.series
        )
    if seed in priors:
        raise ValueError(f"initial_infectious is given twice: also as priors[{seed!r}].")
    if isinstance(initial_infectious, str) and initial_infectious == "estimate":
        return priors, True
    return {**priors, seed: initial_infectious}, False


# The variables that drive the path, and those that follow from it


def declare_inputs(
    model: Epidemic,
    transmission: Transmission | None,
    priors: Priors | None,
    initial_infectious: Prior | str | None,
) -> tuple[Values, Node, Values]:
    """Declare what drives the path: the parameters, beta on each day, and the initial sizes."""
    if not isinstance(transmission, Transmission | None):
        raise TypeError(f"transmission must be such as RandomWalk(), not {transmission!r}.")
    transmission = transmission or Transmission()
    p, initial = _declare_parameters(model, transmission, priors or {}, initial_infectious)
    # Ones, until a scenario replaces them. Their number is the number of days.
    ones = np.ones((model.calendar.days, *model.population.sizes.shape))
    scale = model.data("scenario", ones, dims=model.dims)
    factor = daily_factor(transmission, model, p, model.calendar, pg.arange(scale.shape[0]))
    beta = p["beta"] * (scale * (factor if scale.ndim == 1 else factor[:, None]))
    model.deterministic("transmission", beta, dims=model.dims)
    return p, beta, initial


def record_outputs(model: Epidemic, path: Values, p: Values, beta: Node, initial: Values) -> None:
    """Record each compartment and flow, and the outcomes that follow from them."""
    for name, values in path.items():
        model.deterministic(name, values, dims=model.dims)

    def on_day(_: None, day: tuple[Values, Node, Node]) -> tuple[None, Node]:
        sizes, beta, t = day
        return None, _reproduction_number(model, sizes, {**p, "beta": beta}, t)

    sizes = {name: path[name] for name in model.compartments.names}
    _, r_t = pg.loop(on_day, None, (sizes, beta, pg.arange(beta.shape[0]) + 1.0))
    model.deterministic("r_t", r_t, dims="day")

    infectious = sum(path[name] for name in infectious_compartments(model.compartments))
    infectious = infectious if beta.ndim == 1 else pg.sum(infectious, -1)
    model.deterministic("peak", pg.max(infectious))
    model.deterministic("peak_day", pg.argmax(infectious) + 1)
    cases = [path[name] for name in case_flows(model.compartments)]
    cases += [
        initial[name] for name in infected_compartments(model.compartments) if name in initial
    ]
    model.deterministic("final_size", sum(map(pg.sum, cases)))
