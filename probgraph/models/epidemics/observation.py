"""The observation model: what each series counts, on which days, and with what likelihood."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.epidemics import alignment, incidence
from probgraph.models.epidemics.calendar import Calendar, Day
from probgraph.models.epidemics.chain_binomial import Chain
from probgraph.models.epidemics.compartments import Compartments, Values, infectious_compartments
from probgraph.models.epidemics.counts import Counts, Tally, delay_probabilities
from probgraph.models.epidemics.population import Population
from probgraph.models.epidemics.priors import Priors
from probgraph.ppl import Model

if TYPE_CHECKING:
    import xarray as xr

Reported = ArrayLike | Counts | Mapping[str, ArrayLike | Counts]

KINDS = ("prevalence", "incidence")
MAX_EARLY_COUNTS = 10  # more early counts than this do not come from an outbreak's first case


class Series(NamedTuple):
    """One of a model's series of counts.

    Attributes:
        key: The name that it was given under, or None if it is the only one and has none.
        counts: How it was reported.
        of: The compartment or flow that it counts.
        daily: Its values, with a row for each fitted day.
        last: The position of the day on which its last row ends.
        lags: The weight in a count of what happened 0, 1, 2, ... days before it.
    """

    key: str | None
    counts: Counts
    of: str
    daily: np.ndarray
    last: int
    lags: np.ndarray

    @property
    def name(self) -> str:
        """The name of its observed variable."""
        return "counts" if self.key is None else f"reported_{self.key}"

    @property
    def every(self) -> int:
        """The days that each count totals."""
        return self.counts.every or 1

    def on_report_days(self, daily: xr.DataArray) -> xr.DataArray:
        """The model has a running total on every day, of which one in `every` is reported."""
        return daily.isel(day=slice(self.last % self.every, None, self.every))

    def variable_name(self, name: str) -> str:
        """The name of a variable of which each series has its own."""
        return name if self.key is None else f"{name}_{self.key}"

    @property
    def priors(self) -> Priors:
        has_dispersion = self.counts.noise == "negative_binomial"
        dispersion = (
            {self.variable_name("phi_inv"): dist.Exponential(5.0)} if has_dispersion else {}
        )
        return dispersion | {self.variable_name("reporting"): self.counts.reporting}


def series_by_name(counts: Any, people: Population) -> dict[str | None, Counts]:
    """Each series by its name. Without groups, a table's columns are series."""
    is_several = isinstance(counts, Mapping) or (hasattr(counts, "columns") and not people.coords)
    named = dict(counts.items()) if is_several else {None: counts}
    if not named:
        raise ValueError("counts has no series.")
    return {key: x if isinstance(x, Counts) else Counts(x) for key, x in named.items()}


def align_series(
    compartments: Compartments, counts: Any, kind: str | None, people: Population, start: Day | None
) -> tuple[Calendar, list[Series]]:
    """The days that the counts span, and each series on them."""
    if kind not in (None, *KINDS):
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}.")
    named, counted, series = series_by_name(counts, people), {}, []
    for key, each in named.items():
        counted[key] = _counted_name(compartments, each.of or key, kind)
        with alignment.naming_series(key):
            named[key] = _convert_counts(each, compartments, counted[key])
    calendar = alignment.calendar_of(list(named.values()), start)
    for key, each in named.items():
        with alignment.naming_series(key):
            daily = alignment.align_with_calendar(each, calendar, people.sizes, people.groups)
            lags = np.convolve(delay_probabilities(each.delay), np.ones(each.every or 1))
        last = int(alignment.positions(each, calendar.start).max())
        series.append(Series(key, each, counted[key], daily, last, lags))
        _check_first_days(series[-1], calendar)
    return calendar, series


def _counted_name(compartments: Compartments, of: str | None, kind: str | None) -> str:
    """What a series counts. If it does not say, the infectious or else the flow into them."""
    if of is None:
        if kind is None:
            raise ValueError(
                "Pass kind='incidence' if the counts are new cases, or kind='prevalence' if they "
                "are the number infectious at the time. The numbers cannot show which."
            )
        names = infectious = infectious_compartments(compartments)
        if kind == "incidence":
            flows = compartments.flows.items()
            names = [k for k, x in flows if x.target in infectious and x.source not in infectious]
        if len(names) != 1:
            raise ValueError(
                f"counts could be of any of {names}. Say which, as in {{name: counts}}."
            )
        return names[0]
    is_flow = of in compartments.flows
    if not is_flow and of not in compartments.names:
        known = ", ".join([*compartments.names, *compartments.flows])
        raise ValueError(f"counts cannot be of {of!r}. The compartments and flows are {known}.")
    if kind not in (None, KINDS[is_flow]):
        raise ValueError(f"kind is {kind!r}, but counts of {of!r} are {KINDS[is_flow]}.")
    return of


def _convert_counts(given: Counts, compartments: Compartments, of: str) -> Counts:
    """The counts as sizes of the compartment or totals of the flow, unless that is in doubt."""
    is_flow = of in compartments.flows
    if given.cumulative and not is_flow:
        raise ValueError("counts are running totals, whose differences need kind='incidence'.")
    counts = alignment.resolve_period(given, is_flow)
    if is_flow or any(flow.source == of for flow in compartments.flows.values()):
        _refuse_running_totals(counts, is_flow)  # a compartment that nobody leaves is rightly one
    if is_flow and counts.absent != "zero":
        _refuse_unclear_gaps(counts, may_be_weekly=given.every is None and not given.cumulative)
    return alignment.as_new_cases(counts)


def _refuse_running_totals(counts: Counts, is_flow: bool) -> None:
    # `read_counts` marks a series whose meaning has been stated.
    if counts.cumulative is not None or "cumulative" in getattr(counts.values, "attrs", ()):
        return
    name, (_, rows) = getattr(counts.values, "name", ""), alignment.sort_by_day(counts)
    if sign := incidence.sign_of_running_totals(name, rows, is_flow):
        raise ValueError(
            f"counts look like running totals: they {sign}. Give them as Counts(..., "
            "cumulative=True) to fit their differences, or cumulative=False to fit them unchanged."
        )


def _refuse_unclear_gaps(counts: Counts, may_be_weekly: bool) -> None:
    days, rows = alignment.sort_by_day(counts)
    if may_be_weekly and (day := incidence.first_weekly_day(days, rows)) is not None:
        raise ValueError(
            f"counts are a week apart from the day {alignment.day_label(counts, day)}, and "
            "others are daily. If they are weekly totals, add up the daily ones too and give them "
            "as Counts(..., every=7). Give every=1 if each is one day's."
        )
    day = (
        None if counts.absent else incidence.first_likely_zero(days, rows, bool(counts.cumulative))
    )
    if day is not None:
        label = alignment.day_label(counts, day)
        raise ValueError(
            f"counts are small but never 0, and lack the day {label}, as when a list of cases is "
            "grouped by date. Does an absent date mean zero? Give them as "
            "Counts(..., absent='zero') if it had no cases, or else absent='missing'."
        )


def _check_first_days(series: Series, calendar: Calendar) -> None:
    """Nothing happens before the first day, so under a delay its reports can only trickle in."""
    arrived = np.cumsum(series.lags)[: calendar.days] / series.lags.sum()
    first = np.nan_to_num(series.daily[: len(arrived)])
    advice = "Pass dated counts and an earlier start_date=, or put missing days first."
    if first[arrived == 0].any():
        raise ValueError(f"{series.name} begins before the shortest delay has passed. {advice}")
    if (early := first[arrived < 0.5].sum()) > MAX_EARLY_COUNTS and not series.counts.from_start:
        raise ValueError(
            f"{series.name} has {early:.0f} reports by {calendar.name(np.sum(arrived < 0.5) - 1)}, "
            "when under its delay most reports are of events before the first modelled day. The "
            f"model has none of those, so its fit would be biased. {advice} If nothing did happen "
            "earlier, say so by from_start=True."
        )


# The observation model


def observe(model: Model, series: Series, truth: Node, p: Values, calendar: Calendar) -> None:
    """Tie a series to `truth`, which has a row for each day, by the equation of `Counts`."""
    counts, daily = series.counts, series.daily
    dims = ("day", "group")[: daily.ndim]
    mean = p[series.variable_name("reporting")] * truth
    mean = _convolve_lags(mean if mean.ndim == daily.ndim else pg.sum(mean, -1), series.lags)
    if counts.weekday:
        effect = _weekday_effect(model, series, calendar, pg.arange(mean.shape[0]))
        mean *= effect if daily.ndim == 1 else effect[:, None]
    model.deterministic(series.variable_name("expected"), mean, dims=dims)

    noise: dist.Distribution
    if counts.noise == "poisson":
        noise = dist.Poisson(mean)
    elif (phi_inv := p[series.variable_name("phi_inv")]).ndim < daily.ndim:
        noise = dist.NegativeBinomial2(mean, 1 / phi_inv)
    else:
        raise ValueError(f"{series.name} is a total over the groups, so it has one phi_inv.")
    model.observe(series.name, noise, daily, dims=dims)


def _convolve_lags(x: Node, kernel: np.ndarray) -> Node:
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
    shares = model.latent(series.variable_name("weekday_share"), prior, dims="weekday")
    monday = np.datetime64("2001-01-01")
    first = 0 if calendar.start is None else int((calendar.start - monday).astype(int)) % 7
    return 7 * shares[(first + day) % 7]


def observe_path(
    model: Model, series: Series, chain: Chain, path: Node, p: Values, calendar: Calendar
) -> None:
    """Tie a series to the path row by row, as a filter needs: earlier days are in the state."""
    weights = series.lags.tolist()
    names = [series.of, *(f"{series.of}-{k}" for k in range(1, len(weights)))]
    first, *rest = (w * chain.total(path, name) for w, name in zip(weights, names) if w)
    truth = sum(rest, first)
    if not isinstance(series.counts, Tally):
        observe(model, series._replace(lags=np.ones(1)), truth, p, calendar)
        return
    dims = ("day", "group")[: series.daily.ndim]
    reporting = p[series.variable_name("reporting")]
    if reporting.ndim >= len(dims):
        raise ValueError(f"{series.name} is a total over the groups, so it has one reporting.")
    truth = truth if truth.ndim == len(dims) else pg.sum(truth, -1)
    model.deterministic(series.variable_name("expected"), reporting * truth, dims=dims)
    model.observe(series.name, dist.Binomial(truth, reporting), series.daily, dims=dims)
