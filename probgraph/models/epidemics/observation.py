"""From what happened on each day to what was reported."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.models.epidemics.calendar import Calendar
from probgraph.models.epidemics.compartments import Values
from probgraph.models.epidemics.counts import Counts
from probgraph.models.epidemics.priors import Priors, parameter
from probgraph.ppl import Model

LONGEST_DELAY, NEGLECTED_TAIL = 365, 1e-4
TIMES_OF_DAY = (np.arange(24) + 0.5) / 24


class Series(NamedTuple):
    """One of a model's series of counts.

    Attributes:
        key: The name that it was given under, or None if it is the only one and has none.
        counts: How it was reported.
        of: The compartment or flow that it counts.
        daily: Its values, with a row for each fitted day.
        last: The position of the day on which its last row ends.
    """

    key: str | None
    counts: Counts
    of: str
    daily: np.ndarray
    last: int

    @property
    def name(self) -> str:
        """The name of its observed variable."""
        return "counts" if self.key is None else f"reported_{self.key}"

    def own(self, name: str) -> str:
        """The name of a variable of which each series has its own."""
        return name if self.key is None else f"{name}_{self.key}"

    @property
    def priors(self) -> Priors:
        has_dispersion = self.counts.noise == "negative_binomial"
        return {self.own("phi_inv"): dist.Exponential(5.0)} if has_dispersion else {}


def observe(model: Model, series: Series, truth: Node, p: Values, calendar: Calendar) -> None:
    """Tie a series to `truth`, which has a row for each day, by the equation of `Counts`."""
    counts, daily = series.counts, series.daily
    dims = ("day", "group")[: daily.ndim]
    kernel = np.convolve(delay_chances(counts.delay), np.ones(counts.every))
    if (daily[: np.flatnonzero(kernel)[0]] > 0).any():
        raise ValueError(
            f"{series.name} begins before the shortest delay has passed. Pass an earlier "
            "start_date=, or put missing days first."
        )
    reporting = parameter(model, series.own("reporting"), counts.reporting, fraction=True)
    mean = reporting * truth
    mean = _lagged(mean if mean.ndim == daily.ndim else pg.sum(mean, -1), kernel)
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


def delay_chances(delay: ArrayLike | dist.Distribution | None) -> np.ndarray:
    """The chances that a report is dated 0, 1, 2, ... days after its event.

    An event falls at a uniform time u of its day, so a delay with the distribution function F
    ends within k days with the chance E F(k + 1 - u). That keeps the delay's mean.
    """
    if isinstance(delay, dist.Distribution):
        times = np.arange(LONGEST_DELAY + 1)[:, None] - TIMES_OF_DAY
        is_single = not delay.batch_shape and not delay.event_shape
        log_cdf = known_value(delay.log_cdf(times)) if is_single else None
        if log_cdf is None:
            raise ValueError("delay must be a single distribution, with known parameters.")
        within = np.exp(log_cdf).mean(axis=1)
        if within[0] > 0 or not within[-1] > 1 - NEGLECTED_TAIL:
            raise ValueError(f"delay must lie from 0 to {LONGEST_DELAY} days.")
        chances = np.diff(within[: np.argmax(within > 1 - NEGLECTED_TAIL) + 1])
        return chances / chances.sum()
    chances = np.asarray([1.0] if delay is None else delay, float)
    if chances.ndim != 1 or (chances < 0).any() or not abs(chances.sum() - 1) < 1e-6:
        raise ValueError(
            f"delay must be the chances of 0, 1, 2, ... days, which sum to 1, not {delay!r}."
        )
    return chances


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
    first = 0 if calendar.start is None else calendar.start.item().weekday()
    return 7 * shares[(first + day) % 7]
