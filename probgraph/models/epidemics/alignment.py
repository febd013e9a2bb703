"""The rows of `Counts`, checked and aligned with the days of a calendar."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import indexes_of
from probgraph.models.epidemics import incidence
from probgraph.models.epidemics.calendar import DAY, MAX_DAYS, Calendar, Day, as_date
from probgraph.models.epidemics.counts import Counts
from probgraph.ppl.checks import about, as_numbers
from probgraph.ppl.labels.dimensions import are_same_set


def naming_series(key: str | None) -> contextlib.AbstractContextManager[None]:
    """Start the errors raised in this block with the series' name, if it has one."""
    return contextlib.nullcontext() if key is None else about(f"series {key!r}")


def calendar_of(series: Sequence[Counts], start_date: Day | None) -> Calendar:
    """The days from `start_date`, or else from the first that is counted, to the last counted."""
    start = None if start_date is None else as_date(start_date)
    firsts = [
        dates.min() - DAY * (_span(x) - 1)
        for x in series
        if (dates := _dates(x)) is not None and dates.dtype.kind == "M"
    ]
    if start is None and firsts:
        if len(firsts) < len(series):
            raise ValueError("counts has series with dates and without, which need start_date=.")
        start = min(firsts)
    days = 1 + max(int(positions(x, start).max()) for x in series)
    if days > MAX_DAYS:
        raise ValueError(f"counts spans {days:,} days, and the limit is {MAX_DAYS:,}.")
    return Calendar(days, start)


def resolve_period(counts: Counts, is_incidence: bool) -> Counts:
    """A copy with `every` set. It refuses counts that may be either weekly totals or daily."""
    labels, dates, rows = _labels(counts), _dates(counts), len(_rows(counts))
    if dates is not None and len(dates) != rows:
        raise ValueError(f"counts has {rows} rows, but {len(dates)} dates.")
    if not is_incidence:
        if _span(counts) > 1:
            raise ValueError(
                "counts are prevalence, which has no totals over days. For new cases, pass "
                "kind='incidence'."
            )
        return replace(counts, every=1)
    periods = [x for x in labels or () if hasattr(x, "start_time")]
    lengths = {int((as_date(x) - as_date(x.start_time)) / DAY) + 1 for x in periods}
    lengths = lengths if counts.every is None else lengths | {counts.every}
    if len(lengths) > 1:
        raise ValueError(
            f"counts must all total the same number of days, but their periods and every= "
            f"give {sorted(lengths)}."
        )
    if not lengths and dates is not None and rows > 1:
        gap = np.diff(np.sort(dates)).astype(int).min()
        if gap > 1:
            raise ValueError(
                f"counts are {gap} or more days apart. Give them as Counts(..., every={gap}) "
                f"if each totals the {gap} days up to its date, or every=1 if it is one day's."
            )
    return replace(counts, every=min(lengths, default=1))


def sort_by_day(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """The day on which each row ends, and the rows, sorted by day. Dates are days since 1970."""
    dates, rows = _dates(counts), _rows(counts)
    days = positions(counts, None) if dates is None else dates.astype(int)
    return np.sort(days), rows[np.argsort(days)]


def day_label(counts: Counts, day: int) -> Any:
    """The date or the number of a day that `sort_by_day` gives."""
    dates = _dates(counts)
    return day + 1 if dates is None else np.array(day).astype(dates.dtype)[()]


def as_new_cases(counts: Counts) -> Counts:
    """A copy with running totals differenced and absent dates filled in, as its options ask."""
    if not (counts.cumulative or counts.absent == "zero"):
        return counts
    days, rows = sort_by_day(counts)
    if counts.cumulative and (fall := incidence.first_fall(rows)):
        before, after = (day_label(counts, days[row]) for row in fall)
        raise ValueError(
            f"counts are running totals, but fall between the days {before} and {after}. Correct "
            "the totals that are wrong, or make them NaN."
        )
    step = math.gcd(incidence.spacing(days), _span(counts))
    values: Any
    days, values = incidence.new_cases(days, rows, step, bool(counts.cumulative), counts.absent)
    if (columns := getattr(counts.values, "columns", None)) is not None:
        import pandas as pd

        values = pd.DataFrame(values, columns=columns)
    dates = _dates(counts)
    return replace(
        counts, values=values, dates=None if dates is None else [*days.astype(dates.dtype)]
    )


def _dates(counts: Counts) -> np.ndarray | None:
    """The date of each row, or the number of its day, if the rows have either."""
    if (labels := _labels(counts)) is None:
        return None
    is_numbered = all(isinstance(label, Integral) for label in labels)
    dates = np.array(labels if is_numbered else [as_date(label) for label in labels])
    unique, repeats = np.unique(dates, return_counts=True)
    if (repeats > 1).any():
        raise ValueError(f"counts has the date {unique[repeats.argmax()]} more than once.")
    return dates if dates.dtype.kind == "M" else dates.astype(int)


def _labels(counts: Counts) -> list[Any] | None:
    index, own = (next(iter(indexes_of(x)), None) for x in (counts.values, counts.dates))
    if index is not None and own is not None and not index.equals(own) and are_same_set(index, own):
        raise ValueError("counts and its dates are in different orders. Take both from one table.")
    if counts.dates is not None or index is None:
        return None if counts.dates is None else list(counts.dates)
    if index.dtype.kind not in "iuf":
        return list(index)
    # Evenly spaced numbers with no name are what is left of a larger table's rows.
    steps = set(np.diff(index.to_numpy(float)).tolist())
    if len(steps) > 1 or (index.name is not None and not steps <= {1, _span(counts)}):
        raise ValueError(
            "counts has an index of numbers that skip or are out of order. Pass the rows' days "
            "as Counts(..., dates=), or use .to_numpy() if no day is left out."
        )
    return None


def positions(counts: Counts, start: np.datetime64 | None, first: int = 0) -> np.ndarray:
    """The day on which each row ends. Rows with no dates begin on the day `first`."""
    if (dates := _dates(counts)) is None:
        return first + _span(counts) * np.arange(1, len(_rows(counts)) + 1) - 1
    is_numbered = dates.dtype.kind != "M"
    if start is None and not is_numbered:
        raise ValueError("counts has dates, but the model has none.")
    origin: Any = 1 if is_numbered else start
    ends = (dates - origin).astype(int)
    if ends.min() + 1 - _span(counts) < first:
        day = Calendar(0, None if is_numbered else start).name(first)
        raise ValueError(f"counts cannot begin before {day}, but they do.")
    if (odd := (ends - ends.min()) % _span(counts)).any():
        raise ValueError(
            f"counts are totals of {_span(counts)} days, so their dates must be multiples of that "
            f"apart. {dates.min()} and {dates[odd.argmax()]} are not."
        )
    return ends


def _rows(counts: Counts, groups: Any = None) -> np.ndarray:
    """The values as floats, with a table's columns in the order of `groups`."""
    values: Any = counts.values
    if groups is not None and hasattr(values, "columns"):
        if set(values.columns) != set(groups):
            raise ValueError(
                f"counts has the columns {list(values.columns)}, "
                f"but the groups are {groups.tolist()}."
            )
        values = values[list(groups)]
    if isinstance(values, list | tuple) and (cells := np.array(values)).dtype == object:
        values = np.where(np.equal(cells, np.array(None)), np.nan, cells)
    try:
        array = as_numbers(values).astype(float)
    except TypeError as error:
        raise TypeError(f"counts must be numbers. {error}") from None
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"counts must be one number for each day, not of shape {array.shape}.")
    return array


def align_with_calendar(
    counts: Counts, calendar: Calendar, population: np.ndarray, groups: Any, first: int = 0
) -> np.ndarray:
    """The counts with a row for each day of the calendar, and NaN where there is none."""
    rows, ends = _rows(counts, groups), positions(counts, calendar.start, first)
    if rows.shape[1:] not in ((), population.shape):
        each = "" if groups is None else f", or a row with one for each of {len(groups)} groups"
        raise ValueError(
            f"counts must be one number for each day{each}, not of shape {rows.shape}."
        )
    if ends.max() >= calendar.days:
        raise ValueError(f"counts cannot go on past {calendar.name(calendar.days - 1)}.")
    most = np.broadcast_to(population if rows.ndim == 2 else population.sum(), rows.shape)
    valid = np.isnan(rows) | ((rows >= 0) & (rows <= most) & (rows == np.round(rows)))
    if not valid.all():
        at = tuple(np.argwhere(~valid)[0])
        raise ValueError(
            f"counts must be whole numbers from 0 to the population of {most[at]:.12g}, "
            f"but {calendar.name(ends[at[0]])} has {rows[at]:.12g}."
        )
    if np.isnan(rows).all():
        raise ValueError("counts are all missing.")
    daily = np.full((calendar.days, *rows.shape[1:]), np.nan)
    daily[ends] = rows
    return daily if np.isnan(daily).any() else daily.astype(np.int64)


def _span(counts: Counts) -> int:
    return counts.every or 1
