"""What a forecast says of each place, in one form whichever model made it, and in plain words."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from probgraph.experiments.report import words
from probgraph.models import Forecast
from probgraph.models.surveillance.result import CountForecast

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
SURE, LIKELY = 0.9, 0.75  # the chances at which a trend is stated, and stated as probable
TRENDS = ("rising", "probably rising", "no clear trend", "probably falling", "falling")
MAX_DOUBLING = 70  # days: no trend lasts long enough for a slower doubling to mean anything
ALL_GROUPS = "All groups"
NEGLIGIBLE, NOTICEABLE = 0.02, 0.05  # as shares of a count


@dataclass(frozen=True, eq=False)
class Outlook:
    """One place's counts and forecast.

    Attributes:
        dates: Those of the counts and then of the forecast, as dates or as numbers of days.
        counts: (past,), with NaN where there is none.
        below: (past,): what a suppressed count is less than, and elsewhere NaN.
        draws: (draw, step).
        growth_rate: (draw,), per day. It is NaN if it cannot be told.
        nowcast: (draw, date): the last few counts, once they are complete.
        r_t: (draw, date), on the dates `r_dates`.
    """

    place: str
    name: str
    dates: np.ndarray
    every: int
    counts: np.ndarray
    below: np.ndarray
    draws: np.ndarray
    growth_rate: np.ndarray
    nowcast: np.ndarray | None = None
    r_t: np.ndarray | None = None
    r_dates: np.ndarray | None = None

    @cached_property
    def quantiles(self) -> np.ndarray:
        """(level, step), as in `LEVELS`."""
        return count_quantiles(self.draws)

    @cached_property
    def completed(self) -> np.ndarray:
        """(level, date): the nowcast, from the first count that it changes noticeably."""
        if self.nowcast is None or not self.nowcast.size:
            return np.empty((len(LEVELS), 0))
        found, reported = count_quantiles(self.nowcast), self.counts[-self.nowcast.shape[1] :]
        may_change = abs(found[2] - reported) > NOTICEABLE * reported
        return found[:, np.logical_or.accumulate(may_change)]

    @property
    def latest(self) -> int:
        """The position of the last count, exact or suppressed, or -1 if there is none."""
        return int(np.flatnonzero(~np.isnan(np.fmin(self.counts, self.below))).max(initial=-1))

    @cached_property
    def trend(self) -> str:
        """One of `TRENDS`."""
        up, down = np.mean(self.growth_rate > 0), np.mean(self.growth_rate < 0)
        if self._has_too_few or max(up, down) < LIKELY:
            return "no clear trend"
        return "probably " * bool(max(up, down) < SURE) + ("rising" if up > down else "falling")

    @property
    def direction(self) -> int:
        """1 if counts are probably rising, -1 if they are probably falling, and otherwise 0."""
        return int(np.sign(TRENDS.index("no clear trend") - TRENDS.index(self.trend)))

    @property
    def headline(self) -> str:
        return f"Counts are {self.trend}" if self.direction else "Counts show no clear trend"

    def about_trend(self) -> str:
        """The chance of the trend, its pace, and whether the forecast departs from it."""
        if self._has_too_few:
            return "There are too few recent counts to tell a trend."
        if not self.direction:
            chance = words.chance(self.growth_rate > 0)
            return f"The model puts the chance that they are rising at {chance}."
        rates = self.direction * self.growth_rate
        verb, pace = ("rising", "double") if self.direction > 0 else ("falling", "halve")
        text = f"The model puts the chance that they are {verb} at {words.chance(rates > 0)}."
        slow, usual, fast = np.quantile(rates, [0.05, 0.5, 0.95])
        least = math.log(2) / MAX_DOUBLING
        if usual < least:
            percent = 100 * abs(np.expm1(7 * self.direction * usual))
            text += f" The change is slow: about {percent:.1g}% a week."
        elif np.mean(rates > 0) >= SURE:
            days = [words.rounded(math.log(2) / max(x, least), 2) for x in (usual, fast, slow)]
            upper = days[2] if slow > least else f"over {MAX_DOUBLING}"
            text += f" At this pace they {pace} in about {days[0]} days"
            text += f" (likely {days[1]} to {upper})."
        if self.direction * (change := self._latest_change()) < -NOTICEABLE:
            text += f" That would be a turn: they last {'rose' if change > 0 else 'fell'}"
            text += f" by {abs(change):.0%} in {words.duration(self._week * self.every)}."
        weekly = self.quantiles[2, :: self._week]
        if self.direction * (weekly[0] - weekly[-1]) > NEGLIGIBLE * weekly[0]:
            text += " The forecast expects this trend to turn."
        return text

    def about_r(self) -> str:
        """The current reproduction number, or nothing if the model has none."""
        if self.r_t is None:
            return ""
        now = self.r_t[:, -1]
        low, middle, high = np.quantile(now, [0.05, 0.5, 0.95])
        text = (
            f"Each infected person now infects about {middle:.2f} others (likely {low:.2f} to "
            f"{high:.2f}). This number is called R, and the chance that it is above 1, so that "
            f"infections grow, is {words.chance(now > 1)}."
        )
        if self.direction * (middle - 1) < 0:
            text += " Counts follow infections with a delay, so they turn later than R does."
        return text

    @property
    def _week(self) -> int:
        """The periods that make a week, or just over."""
        return math.ceil(7 / self.every)

    @property
    def _has_too_few(self) -> bool:
        """Whether no trend can be told. A model would give one even to a run of zeros."""
        is_over = (self.counts[-3 * self._week :] == 0).all() and not self.quantiles[2].any()
        return bool(is_over or np.isnan(self.growth_rate).any())

    def _latest_change(self) -> float:
        """The last week's counts, once complete, over those of the week before, less 1."""
        whole = len(self.counts) - self.completed.shape[1]
        counts = np.append(self.counts[:whole], self.completed[2])[-2 * self._week :]
        before, after = counts[: self._week].sum(), counts[self._week :].sum()
        return float(after / before - 1) if len(counts) == 2 * self._week and before else math.nan


def count_quantiles(draws: np.ndarray) -> np.ndarray:
    """The `LEVELS` over the first axis. Each is a value that was drawn, and so a count."""
    return np.asarray(np.quantile(draws, LEVELS, axis=0, method="inverted_cdf"), float)


def outlooks_of(forecast: Forecast | CountForecast) -> list[Outlook]:
    """Each place's outlook. An epidemic that is not forecast up to its next count has none."""
    return _of_epidemic(forecast) if isinstance(forecast, Forecast) else _of_table(forecast)


def find_total(outlooks: Sequence[Outlook]) -> Outlook | None:
    """The only place, or the one whose counts are usually the sum of all the others'."""
    if len(outlooks) <= 1 or outlooks[0].place == ALL_GROUPS:
        return next(iter(outlooks), None)
    counts = np.array([x.counts for x in outlooks])
    if (counts > 0).any(axis=1).sum() < 3:
        return None  # of two places that are alike, neither is the total
    own = counts[largest := int(np.nansum(counts, axis=1).argmax())]
    own, rest = own[own > 0], np.nansum(counts, axis=0)[own > 0] - own[own > 0]
    is_total = own.size and np.mean(abs(rest - own) <= NEGLIGIBLE * own) > 0.5
    return outlooks[largest] if is_total else None


def about_places(outlooks: Sequence[Outlook]) -> str:
    """How many of the places have each trend, or nothing if there are none."""
    names = {1: "are probably rising", -1: "are probably falling", 0: "show no clear trend"}
    tally = Counter(names[x.direction] for x in outlooks)
    parts = [f"{name} in {tally[name]:,}" for name in names.values() if tally[name]]
    if len(parts) == 1:
        return f"Counts {next(iter(tally))} in each of the {len(outlooks):,} places."
    return f"Of {len(outlooks):,} places, counts {words.join(parts)}." if parts else ""


def describe_outlook(forecast: Forecast | CountForecast) -> str:
    """The trend, the current R and any late counts, as a forecast's report opens with them."""
    outlooks = outlooks_of(forecast)
    total, texts = find_total(outlooks), []
    if total is not None:
        where = f"{total.name}: " * (len(outlooks) > 1)
        texts += [f"{where}{total.headline}.", total.about_trend(), total.about_r()]
    texts.append(about_places([x for x in outlooks if x is not total]))
    if late := sum(x.completed.size > 0 for x in outlooks):
        where = f" in {words.pluralize(late, 'place')}" * (len(outlooks) > 1)
        texts.append(f"The newest counts look incomplete{where}, and the forecast allows for that.")
    return " ".join(filter(None, texts))


def _of_table(forecast: CountForecast) -> list[Outlook]:
    table, found = forecast.table, []
    past, places = table.counts.index.to_numpy("datetime64[D]"), list(table.counts.columns)

    def by_place(draws: Any) -> Any:
        if draws is None:
            return [None] * len(places)
        return draws.sel(place=places).transpose("place", "draw", ...).to_numpy()

    nowcast, r_t = forecast.nowcast, forecast.r_t
    if nowcast is not None and nowcast.sizes["date"]:
        index = table.counts.index
        nowcast = nowcast.reindex(date=index[index >= nowcast.indexes["date"][0]].to_numpy())
    dates = np.concatenate([past, forecast.draws["date"].to_numpy().astype(past.dtype)])
    r_dates = None if r_t is None else r_t["date"].to_numpy().astype(past.dtype)
    arrays = map(by_place, (forecast.draws, forecast.growth_rate, nowcast, r_t))
    limits = table.counts * np.nan if table.below is None else table.below
    for place, draws, rate, completed, r in zip(places, *arrays):
        counts, below = (x[place].to_numpy(float) for x in (table.counts, limits))
        if rate is None:
            lag = min(7 if table.every == 1 else 1, len(counts))
            recent = np.tile(counts[-lag:], (len(draws), 1))
            if completed is not None and (n := min(lag, completed.shape[1])):
                recent[:, -n:] = completed[np.arange(len(draws)) % len(completed), -n:]
            rate = _growth_rate(recent + 0.5, draws + 0.5, table.every)
        known = dates, table.every, counts, below, draws, rate, completed, r, r_dates
        found.append(Outlook(place, str(table.names.get(place, place)), *known))
    return found


def _of_epidemic(forecast: Forecast) -> list[Outlook]:
    """The first series of counts. Its groups are drawn together, so their sum is right too."""
    model, series = forecast.model, forecast.model.series[0]
    days, labels = model.calendar.days, forecast[series.name]["day"].to_numpy()
    past = int((labels <= model.calendar.labels[-1]).sum())
    if past == len(labels):
        return []
    groups = [str(x) for x in model.coords["group"]] if series.daily.ndim > 1 else []

    def by_group(values: np.ndarray) -> np.ndarray:
        """(..., day, group) as (group, ..., day), with the total first."""
        if not groups:
            return values[None]
        return np.concatenate([values.sum(axis=-1)[None], np.moveaxis(values, -1, 0)])

    def drawn(name: str) -> np.ndarray:
        return np.concatenate(forecast[name].to_numpy())

    def as_days(x: np.ndarray) -> np.ndarray:
        return x.astype("datetime64[D]") if x.dtype.kind == "M" else x

    names = [ALL_GROUPS, *groups]
    counts = by_group(series.daily[series.last % series.every :: series.every].astype(float))
    draws, means = (by_group(drawn(x)) for x in (series.name, series.variable_name("expected")))
    lag, found = min(7 if series.counts.weekday else 1, past), []
    for name, own, paths, mean in zip(names, counts, draws, means + np.finfo(float).tiny):
        rate = _growth_rate(mean[:, past - lag : past], mean[:, past:], series.every)
        known = as_days(labels), series.every, own, own * np.nan, paths[:, past:], rate
        found.append(Outlook(name, name, *known))
    r_t, r_dates = drawn("r_t")[:, :days], as_days(model.calendar.labels)
    return [replace(found[0], r_t=r_t, r_dates=r_dates), *found[1:]]


def _growth_rate(recent: np.ndarray, ahead: np.ndarray, every: int) -> np.ndarray:
    """The rate per day from (draw, date) of `recent` values to as many of those that follow.

    With a week of daily values, each day is compared with the same weekday.
    """
    lag, width = recent.shape[1], min(recent.shape[1], ahead.shape[1])
    known = np.flatnonzero(~np.isnan(recent[0, :width]))
    if not known.size:
        return np.full(len(recent), np.nan)
    before, after = (np.log(x[:, known].sum(axis=1)) for x in (recent, ahead))
    return np.asarray((after - before) / (lag * every))
