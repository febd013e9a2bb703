"""The variables that every epidemic model has: what drives its path, and what follows from it."""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.models.epidemics import parameters, structure
from probgraph.models.epidemics.compartments import Values
from probgraph.models.epidemics.model import Epidemic, reproduction_of
from probgraph.models.epidemics.population import initial_sizes
from probgraph.models.epidemics.priors import Prior, Priors
from probgraph.models.epidemics.transmission import Transmission, daily_factor


def declare(
    model: Epidemic,
    transmission: Transmission | None,
    priors: Priors | None,
    initial_infectious: Prior | str | None,
) -> tuple[Values, Node, Values]:
    """Declare what drives it: the parameters, beta on each day, and the initial sizes."""
    if not isinstance(transmission, Transmission | None):
        raise TypeError(f"transmission must be such as RandomWalk(), not {transmission!r}.")
    transmission = transmission or Transmission()
    p = parameters.declare(model, transmission, priors or {}, initial_infectious)
    # Ones, until a scenario replaces them. Their number is the number of days.
    ones = np.ones((model.calendar.days, *model.population.sizes.shape))
    scale = model.data("scenario", ones, dims=model.dims)
    factor = daily_factor(transmission, model, p, model.calendar, pg.arange(scale.shape[0]))
    beta = p["beta"] * (scale * (factor if scale.ndim == 1 else factor[:, None]))
    model.deterministic("transmission", beta, dims=model.dims)
    return p, beta, initial_sizes(model, model.compartments, p)


def record(model: Epidemic, path: Values, p: Values, beta: Node, initial: Values) -> None:
    """Record each compartment and flow, and the outcomes that follow from them."""
    for name, values in path.items():
        model.deterministic(name, values, dims=model.dims)

    def on_day(_: None, day: tuple[Values, Node, Node]) -> tuple[None, Node]:
        sizes, beta, t = day
        return None, reproduction_of(model, sizes, {**p, "beta": beta}, t)

    sizes = {name: path[name] for name in model.compartments.names}
    _, r_t = pg.loop(on_day, None, (sizes, beta, pg.arange(beta.shape[0]) + 1.0))
    model.deterministic("r_t", r_t, dims="day")

    infectious = sum(path[name] for name in structure.infectious(model.compartments))
    infectious = infectious if beta.ndim == 1 else pg.sum(infectious, -1)
    model.deterministic("peak", pg.max(infectious))
    model.deterministic("peak_day", pg.argmax(infectious) + 1)
    cases = [path[name] for name in structure.new_cases(model.compartments)]
    cases += [initial[name] for name in structure.infected(model.compartments) if name in initial]
    model.deterministic("final_size", sum(map(pg.sum, cases)))
