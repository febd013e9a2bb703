"""From what happened on each day to what was reported."""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node
from probgraph.models.epidemics.calendar import Calendar
from probgraph.models.epidemics.compartments import Values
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
