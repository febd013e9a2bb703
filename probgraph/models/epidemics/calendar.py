"""The days of an epidemic, labelled by dates or numbered from 1."""

from __future__ import annotations

import datetime
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

# A date, as ISO text or any date object, or the number of a day, the first being 1.
Day = str | datetime.date | np.datetime64 | int

DAY = np.timedelta64(1, "D")
MAX_DAYS = 36_525  # a century: a longer span is a mistyped date
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def as_date(value: Any) -> np.datetime64:
    """The calendar day of a date or a time, in its own time zone. A pandas period's is its last."""
    try:
        value = getattr(value, "end_time", value)
        if isinstance(value, str):
            value = datetime.datetime.fromisoformat(value)
        if isinstance(value, datetime.datetime):
            value = value.date()
        if isinstance(value, datetime.date | np.datetime64):
            date = np.datetime64(value).astype("datetime64[D]")
            if not np.isnat(date):
                return date
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{value!r} is not a date, such as '1995-05-09'.")


class Calendar(NamedTuple):
    """Consecutive days. The one at position k lasts from t = k to t = k + 1.

    Attributes:
        days: How many there are.
        start: The date of the first, or None if they are only numbered.
    """

    days: int
    start: np.datetime64 | None = None

    @property
    def labels(self) -> np.ndarray:
        """The dates, or the numbers from 1."""
        if self.start is None:
            return np.arange(1, self.days + 1)
        # Nanoseconds are what xarray and NetCDF know best, but they wrap round outside these years.
        unit = "ns" if np.datetime64("1678") <= self.start < np.datetime64("2060") else "s"
        return (self.start + DAY * np.arange(self.days)).astype(f"datetime64[{unit}]")

    @property
    def weekdays(self) -> list[str] | list[int]:
        """The weekdays from Monday, or without dates the numbers of the first seven days."""
        return [*range(1, 8)] if self.start is None else [*WEEKDAYS]

    def extend(self, days: int) -> Calendar:
        return self._replace(days=self.days + days)

    def name(self, position: int) -> str:
        """A day, as a message calls it."""
        return f"day {position + 1}" if self.start is None else str(self.start + DAY * position)

    def position(self, day: Day) -> int:
        """How many days after the first this one is. It may lie outside the calendar."""
        if isinstance(day, Integral):
            return int(day) - 1
        date = as_date(day)
        if self.start is None:
            raise ValueError(
                f"The counts have no dates, so {date} cannot be placed. Pass start_date=, or give "
                "the number of the day."
            )
        return int((date - self.start).astype(int))
