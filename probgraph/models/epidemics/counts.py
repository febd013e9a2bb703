"""A series of counts as it was reported, checked and placed on the calendar."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph.distributions import Distribution
from probgraph.models.epidemics.calendar import DAY, Calendar, Day, as_date
from probgraph.models.epidemics.priors import Prior
from probgraph.ppl.checks import as_numbers

NOISES = ("negative_binomial", "poisson")
MOST_DAYS = 36_525  # a century: a longer span is a mistyped date


@dataclass(frozen=True, eq=False)
class Counts:
    """A series of counts, and how they were reported. With x what is counted, their mean is

        mean[t] = reporting * weekday[t] * sum_k delay[k] * x[t - k]

    Attributes:
        values: A count for each day, or a row with one for each group. NaN or None is missing.
        dates: The date of each row, in any order. A date that is left out is missing. The default
            is the index of a pandas object, if that holds dates.
        of: The compartment (prevalence) or the flow (incidence) that is counted.
        reporting: The fraction that is counted: a number, or a prior such as `Beta(8, 2)`.
        delay: The days from an event to its report: the chances of 0, 1, 2, ... days, or a
            distribution with known parameters. Nothing happened before the first modelled day.
        weekday: Whether each weekday takes its own share of a week's reports. The prior of the
            seven shares is Dirichlet(5, ..., 5), unless another is given here.
        every: The days that each count totals, ending on its date. Weekly totals have 7.
        noise: "negative_binomial", with variance mean + phi_inv mean^2, or "poisson".
    """

    values: ArrayLike
    _: KW_ONLY
    dates: Sequence[Day] | None = None
    of: str | None = None
    reporting: Prior = 1.0
    delay: ArrayLike | Distribution | None = None
    weekday: bool | Distribution = False
    every: int = 1
    noise: str = "negative_binomial"

    def __post_init__(self) -> None:
        if self.noise not in NOISES:
            raise ValueError(f"noise must be one of {NOISES}, not {self.noise!r}.")
        if not (isinstance(self.every, Integral) and self.every >= 1):
            raise ValueError(f"every must be a positive number of days, not {self.every!r}.")
        if not isinstance(self.weekday, bool | Distribution):
            raise TypeError(f"weekday must be True, False or a prior, not {self.weekday!r}.")
        if self.weekday and self.every > 1:
            raise ValueError(f"weekday effects need daily counts, not totals of {self.every} days.")

    def dated(self) -> np.ndarray | None:
        """The date of each row, if the rows have dates."""
        labels = self.dates
        if labels is None:
            index = getattr(self.values, "index", None)
            if not hasattr(index, "dtype") or index.dtype.kind in "iuf":  # type: ignore[union-attr]
                return None
            labels = index.end_time if hasattr(index, "end_time") else index  # type: ignore[union-attr]
        dates = np.array([as_date(label) for label in labels], "datetime64[D]")
        unique, repeats = np.unique(dates, return_counts=True)
        if (repeats > 1).any():
            raise ValueError(f"counts has the date {unique[repeats.argmax()]} more than once.")
        return dates

    def positions(self, start: np.datetime64 | None, first: int = 0) -> np.ndarray:
        """The day on which each row ends. Rows with no dates begin on the day `first`."""
        rows, dates = len(self.rows()), self.dated()
        if dates is None:
            return first + self.every * np.arange(1, rows + 1) - 1
        if len(dates) != rows:
            raise ValueError(f"counts has {rows} rows, but {len(dates)} dates.")
        if start is None:
            raise ValueError("counts has dates, but the model has none.")
        positions = (dates - start).astype(int)
        if positions.min() + 1 - self.every < first:
            raise ValueError(f"counts cannot begin before {start + DAY * first}, but they do.")
        if (odd := (positions - positions.min()) % self.every).any():
            raise ValueError(
                f"counts are totals of {self.every} days, so their dates must be multiples of that "
                f"apart. {dates.min()} and {dates[odd.argmax()]} are not."
            )
        return positions

    def rows(self, groups: Any = None) -> np.ndarray:
        """The values as floats, with a table's columns in the order of `groups`."""
        values: Any = self.values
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

    def by_day(
        self, calendar: Calendar, population: np.ndarray, groups: Any, first: int = 0
    ) -> np.ndarray:
        """The counts with a row for each day of the calendar, and NaN where there is none."""
        rows, positions = self.rows(groups), self.positions(calendar.start, first)
        if rows.shape[1:] not in ((), population.shape):
            each = "" if groups is None else f", or a row with one for each of {len(groups)} groups"
            raise ValueError(
                f"counts must be one number for each day{each}, not of shape {rows.shape}."
            )
        if positions.max() >= calendar.days:
            raise ValueError(f"counts cannot go on past {calendar.name(calendar.days - 1)}.")
        most = np.broadcast_to(population if rows.ndim == 2 else population.sum(), rows.shape)
        valid = np.isnan(rows) | ((rows >= 0) & (rows <= most) & (rows == np.round(rows)))
        if not valid.all():
            at = tuple(np.argwhere(~valid)[0])
            raise ValueError(
                f"counts must be whole numbers from 0 to the population of {most[at]:.12g}, "
                f"but {calendar.name(positions[at[0]])} has {rows[at]:.12g}."
            )
        if np.isnan(rows).all():
            raise ValueError("counts are all missing.")
        daily = np.full((calendar.days, *rows.shape[1:]), np.nan)
        daily[positions] = rows
        return daily if np.isnan(daily).any() else daily.astype(np.int64)


def calendar_of(series: Sequence[Counts], start_date: Day | None) -> Calendar:
    """The days from `start_date`, or else from the first that is counted, to the last counted."""
    start = None if start_date is None else as_date(start_date)
    dated = [(x.dated(), x.every) for x in series if len(x.rows())]
    firsts = [dates.min() - DAY * (every - 1) for dates, every in dated if dates is not None]
    if start is None and firsts:
        if len(firsts) < len(series):
            raise ValueError("counts has series with dates and without, which need start_date=.")
        start = min(firsts)
    days = 1 + max(int(x.positions(start).max()) for x in series)
    if days > MOST_DAYS:
        raise ValueError(f"counts spans {days:,} days, and the limit is {MOST_DAYS:,}.")
    return Calendar(days, start)
