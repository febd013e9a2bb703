"""From what happened on each day to what was reported."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node
from probgraph.models.epidemics.calendar import Calendar
from probgraph.models.epidemics.chain_binomial import Chain
from probgraph.models.epidemics.compartments import Values
from probgraph.models.epidemics.counts import Counts
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.series import Series
from probgraph.ppl import Model


def observe(model: Model, series: Series, truth: Node, p: Values, calendar: Calendar) -> None:
    """Tie a series to `truth`, which has a row for each day, by the equation of `Counts`."""
    counts, daily = series.counts, series.daily
    dims = ("day", "group")[: daily.ndim]
    mean = p[series.own("reporting")] * truth
    mean = _lagged(mean if mean.ndim == daily.ndim else pg.sum(mean, -1), series.lags)
    if counts.weekday:
        effect = _weekday_effect(model, series, calendar, pg.arange(mean.shape[0]))
        mean *= effect if daily.ndim == 1 else effect[:, None]
    model.deterministic(series.own("expected"), mean, dims=dims)

    noise: dist.Distribution
    if counts.noise == "poisson":
        noise = dist.Poisson(mean)
    elif (phi_inv := p[series.own("phi_inv")]).ndim < daily.ndim:
        noise = dist.NegativeBinomial2(mean, 1 / phi_inv)
    else:
        raise ValueError(f"{series.name} is a total over the groups, so it has one phi_inv.")
    model.observe(series.name, noise, daily, dims=dims)


def _lagged(x: Node, kernel: np.ndarray) -> Node:
    """sum_k kernel[k] x[t - k] along the first axis, with zeros before the first row."""
    if len(kernel) == 1:
        return x
    padded = pg.concatenate([pg.zeros((len(kernel) - 1, *x.shape[1:])), x])
    windows = padded[pg.arange(x.shape[0])[:, None] + np.arange(len(kernel))]
    return pg.sum(pg.moveaxis(windows, 1, -1) * kernel[::-1], -1)


def _weekday_effect(model: Model, series: Series, calendar: Calendar, day: Node) -> Node:
    """Seven times each day's share of its week, so that the effects average 1."""
    given = series.counts.weekday
    prior = given if isinstance(given, dist.Distribution) else dist.Dirichlet(np.full(7, 5.0))
    if prior.batch_shape + prior.event_shape != (7,) or prior.support != dist.Dirichlet.support:
        raise ValueError("weekday must be a prior of seven shares that sum to 1, as Dirichlet is.")
    shares = model.latent(series.own("weekday_share"), prior, dims="weekday")
    monday = np.datetime64("2001-01-01")
    first = 0 if calendar.start is None else int((calendar.start - monday).astype(int)) % 7
    return 7 * shares[(first + day) % 7]


# MERGED """How the counts of a stochastic epidemic are tied to its path."""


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
