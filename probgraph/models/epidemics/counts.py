"""A series of counts as it was reported, checked and placed on the calendar."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph.distributions import Distribution
from probgraph.models.epidemics.calendar import DAY, Calendar, Day, as_date
from probgraph.models.epidemics.delays import Delay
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
        dates: The date of each row, or the number of its day, in any order. A day that is left out
            is missing. The default is the index of a pandas object, if that holds dates or periods.
        of: The compartment (prevalence) or the flow (incidence) that is counted.
        reporting: The fraction that is counted: a number, or a prior such as `Beta(8, 2)`.
        delay: The days from an event to its report: the chances of 0, 1, 2, ... days, in order or
            by day, or a distribution with known parameters. Nothing happened before the first
            modelled day.
        weekday: Whether each weekday takes its own share of a week's reports. The prior of the
            seven shares is Dirichlet(5, ..., 5), unless another is given here.
        every: The days that each count totals, ending on its date. Weekly totals have 7. The
            default is the length of a pandas period, or 1. Incidence on scattered days must say.
        noise: "negative_binomial", with variance mean + phi_inv mean^2, or "poisson".
    """

    values: ArrayLike
    _: KW_ONLY
    dates: Sequence[Day] | None = None
    of: str | None = None
    reporting: Prior = 1.0
    delay: Delay = None
    weekday: bool | Distribution = False
    every: int | None = None
    noise: str = "negative_binomial"

    def __post_init__(self) -> None:
        if self.noise not in NOISES:
            raise ValueError(f"noise must be one of {NOISES}, not {self.noise!r}.")
        if not (self.every is None or (isinstance(self.every, Integral) and self.every >= 1)):
            raise ValueError(f"every must be a positive number of days, not {self.every!r}.")
        if not isinstance(self.weekday, bool | Distribution):
            raise TypeError(f"weekday must be True, False or a prior, not {self.weekday!r}.")
        if self.weekday and self.span > 1:
            raise ValueError(f"weekday effects need daily counts, not totals of {self.every} days.")
        if hasattr(self.values, "indexes"):  # an xarray, whose labels count as pandas' do
            object.__setattr__(self, "values", self.values.to_pandas())  # type: ignore[union-attr]

    @property
    def span(self) -> int:
        """The days in each count, once that is `settled`."""
        return self.every or 1

    def settled(self, is_incidence: bool) -> Counts:
        """The same with a number for `every`. A week's total must not pass for one day's count."""
        labels, dates, rows = self._labels(), self.dated(), len(self.rows())
        if dates is not None and len(dates) != rows:
            raise ValueError(f"counts has {rows} rows, but {len(dates)} dates.")
        if not is_incidence:
            if self.span > 1:
                raise ValueError(
                    "counts are prevalence, which has no totals over days. For new cases, pass "
                    "kind='incidence'."
                )
            return replace(self, every=1)
        periods = [x for x in labels or () if hasattr(x, "start_time")]
        lengths = {int((as_date(x) - as_date(x.start_time)) / DAY) + 1 for x in periods}
        lengths = lengths if self.every is None else lengths | {self.every}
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
        return replace(self, every=min(lengths, default=1))

    def dated(self) -> np.ndarray | None:
        """The date of each row, or the number of its day, if the rows have either."""
        if (labels := self._labels()) is None:
            return None
        is_numbered = all(isinstance(label, Integral) for label in labels)
        dates = np.array(labels if is_numbered else [as_date(label) for label in labels])
        unique, repeats = np.unique(dates, return_counts=True)
        if (repeats > 1).any():
            raise ValueError(f"counts has the date {unique[repeats.argmax()]} more than once.")
        return dates if dates.dtype.kind == "M" else dates.astype(int)

    def _labels(self) -> list[Any] | None:
        index: Any = getattr(self.values, "index", None)
        if self.dates is not None or not hasattr(index, "dtype"):
            return None if self.dates is None else list(self.dates)
        if index.dtype.kind not in "iuf":
            return list(index)
        # Evenly spaced numbers with no name are what is left of a larger table's rows.
        steps = set(np.diff(index.to_numpy(float)).tolist())
        if len(steps) > 1 or (index.name is not None and not steps <= {1, self.span}):
            raise ValueError(
                "counts has an index of numbers that skip or are out of order. Pass the rows' days "
                "as Counts(..., dates=), or use .to_numpy() if no day is left out."
            )
        return None

    def positions(self, start: np.datetime64 | None, first: int = 0) -> np.ndarray:
        """The day on which each row ends. Rows with no dates begin on the day `first`."""
        if (dates := self.dated()) is None:
            return first + self.span * np.arange(1, len(self.rows()) + 1) - 1
        is_numbered = dates.dtype.kind != "M"
        if start is None and not is_numbered:
            raise ValueError("counts has dates, but the model has none.")
        origin: Any = 1 if is_numbered else start
        positions = (dates - origin).astype(int)
        if positions.min() + 1 - self.span < first:
            day = Calendar(0, None if is_numbered else start).name(first)
            raise ValueError(f"counts cannot begin before {day}, but they do.")
        if (odd := (positions - positions.min()) % self.span).any():
            raise ValueError(
                f"counts are totals of {self.span} days, so their dates must be multiples of that "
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
    firsts = [
        dates.min() - DAY * (x.span - 1)
        for x in series
        if (dates := x.dated()) is not None and dates.dtype.kind == "M"
    ]
    if start is None and firsts:
        if len(firsts) < len(series):
            raise ValueError("counts has series with dates and without, which need start_date=.")
        start = min(firsts)
    days = 1 + max(int(x.positions(start).max()) for x in series)
    if days > MOST_DAYS:
        raise ValueError(f"counts spans {days:,} days, and the limit is {MOST_DAYS:,}.")
    return Calendar(days, start)
