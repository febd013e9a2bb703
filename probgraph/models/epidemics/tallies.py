"""How the counts of a stochastic epidemic are tied to its path."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node
from probgraph.models.epidemics.chain_binomial import Chain
from probgraph.models.epidemics.compartments import Values
from probgraph.models.epidemics.counts import Counts
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.observation import observe
from probgraph.models.epidemics.series import Series


@dataclass(frozen=True, eq=False)
class Tally(Counts):
    """`Counts` of individuals, each of whom is counted with the chance `reporting`.

        values[t] ~ Binomial(x[t], reporting)

    So by default they are exact. A deterministic model, whose x is not whole, takes the Poisson
    distribution with the same mean.
    """

    noise: str = field(default="poisson", init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delay is not None or self.weekday:
            raise ValueError("A Tally has no delay and no weekday effect. Use Counts for those.")


def observe_path(model: Epidemic, series: Series, chain: Chain, path: Node, p: Values) -> None:
    """Tie a series to the path row by row, as a filter needs: earlier days are in the state."""
    weights = series.lags.tolist()
    names = [series.of, *(f"{series.of}-{k}" for k in range(1, len(weights)))]
    first, *rest = (w * chain.total(path, name) for w, name in zip(weights, names) if w)
    truth = sum(rest, first)
    if not isinstance(series.counts, Tally):
        observe(model, series._replace(lags=np.ones(1)), truth, p, model.calendar)
        return
    dims = ("day", "group")[: series.daily.ndim]
    reporting = p[series.own("reporting")]
    if reporting.ndim >= len(dims):
        raise ValueError(f"{series.name} is a total over the groups, so it has one reporting.")
    truth = truth if truth.ndim == len(dims) else pg.sum(truth, -1)
    model.deterministic(series.own("expected"), reporting * truth, dims=dims)
    model.observe(series.name, dist.Binomial(truth, reporting), series.daily, dims=dims)
