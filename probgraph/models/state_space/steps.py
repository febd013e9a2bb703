"""Putting a series on even steps of time, with a gap at each step that it skips."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

MAX_STEPS = 1_000_000
_DAYS_IN_MONTH = 365.25 / 12
_ROUNDING = 1e-6  # the share of a step by which a number may miss it


def on_even_steps(series: Any, freq: Any) -> Any:
    """A pandas Series in the order of time, with NaN at the skipped steps."""
    if freq is None and hasattr(series.index, "to_timestamp"):
        series = in_order(series, "the series", keep_periods=True)
        return series.reindex(_periods(series.index)).to_timestamp()
    series = in_order(series, "the series")
    if series.index.dtype.kind == "M":
        return series.reindex(_dates(series.index, freq or series.index.freq))
    return series.reindex(_numbers(series.index, freq))


def in_order(table: Any, what: str, keep_periods: bool = False) -> Any:
    """A Series or a DataFrame, sorted by an index of distinct dates or numbers."""
    import pandas as pd

    index = table.index
    if isinstance(index, pd.PeriodIndex):
        index = index if keep_periods else index.to_timestamp()
    elif index.dtype.kind not in "iufM":
        try:
            index = pd.to_datetime(index, format="ISO8601")
        except (TypeError, ValueError):
            raise ValueError(
                f"The index of {what} must be dates, periods or numbers, but it starts with "
                f"{index[0]!r}. Convert it with pd.to_datetime, and give the format."
            ) from None
    if index.hasnans:
        raise ValueError(f"The index of {what} has a missing time. Fill it in, or drop that row.")
    if not index.is_unique:
        raise ValueError(
            f"The index of {what} has {index[index.duplicated()][0]} more than once. Keep one "
            "row for each time, as with .groupby(level=0).mean()."
        )
    if index.dtype.kind in "iu" and index.min() == 0 and not index.is_monotonic_increasing:
        raise ValueError(
            f"The index of {what} looks like row numbers, but they are out of order. If they are "
            "the times, use .sort_index(). If the rows are in order, use .reset_index(drop=True)."
        )
    return table.set_axis(index).sort_index()


def _periods(periods: Any) -> Any:
    import pandas as pd

    _require_few((periods[-1] - periods[0]).n / periods.freq.n)
    grid = pd.period_range(periods[0], periods[-1], freq=periods.freq)
    return _first_that_fits(periods, [grid], periods.freqstr)


def _numbers(times: Any, freq: Any) -> Any:
    import pandas as pd

    if times.dtype.kind in "iu" and re.fullmatch(r"(19|20)\d\d(\d\d){1,2}", str(times[0])):
        raise ValueError(
            f"The index has numbers such as {times[0]}, which look like dates and would jump at "
            "the end of a year. Convert them with pd.to_datetime, or subtract the first."
        )
    if freq is not None and not (isinstance(freq, int | float) and freq > 0):
        raise ValueError(f"The index has numbers, so freq must be a positive number, not {freq!r}.")
    values = times.to_numpy()
    step = freq or np.sort(np.diff(values))[(len(values) - 2) // 2]
    places = (values - values[0]) / step
    _require_few(places[-1])
    if (is_off := np.abs(places - places.round()) > _ROUNDING * places).any():
        raise _uneven(times[is_off][0], step)
    grid = values[0] + step * np.arange(round(places[-1]) + 1)
    grid[places.round().astype(int)] = values
    return pd.Index(grid)


def _dates(dates: Any, freq: Any) -> Any:
    import pandas as pd

    if freq is not None:
        offset = pd.tseries.frequencies.to_offset(freq)
        step = (dates[0] + 2 * offset) - (dates[0] + offset)
        offsets = [offset]
    else:
        step = pd.Series(dates[1:] - dates[:-1]).mode()[0]
        offsets = list(_likely_offsets(dates, step))
    _require_few((dates[-1] - dates[0]) / step)
    grids = (pd.date_range(dates[0], dates[-1], freq=x, unit=dates.unit) for x in offsets)
    return _first_that_fits(dates, grids, freq or step)


def _likely_offsets(dates: Any, step: Any) -> Iterator[Any]:
    """The calendars that dates may follow, if most are `step` apart."""
    import pandas as pd

    days, clock = step / pd.Timedelta(days=1), dates.tz_localize(None)
    if days > 27:
        months = round(days / _DAYS_IN_MONTH)
        yield from (f"{months}{anchor}" for anchor in ("MS", "ME", "BMS", "BME"))
        yield pd.DateOffset(months=months)
    if days < 0.9 or len(set(clock.time)) > 1:
        yield step
        return
    if round(days) == 1 and dates.dayofweek.max() < 5 and (np.diff(dates.dayofweek) < 0).any():
        raise ValueError(
            'The dates leave out weekends. Pass freq="B" if Monday is one step after Friday, so '
            'that a week has 5 steps, or freq="D" if the weekends are gaps, and it has 7.'
        )
    yield f"{round(days)}D"  # by the clock, which may change with the season


def _first_that_fits(times: Any, grids: Any, step: Any) -> Any:
    strays = []
    for grid in grids:
        if (off := times[~times.isin(grid)]).empty:
            return grid
        strays.append(off)
    raise _uneven(min(strays, key=len)[0], step)


def _uneven(time: Any, step: Any) -> ValueError:
    return ValueError(
        f"The steps of the series are {step} long, but {time} is not a whole number of them after "
        "the first. Correct it, resample the series, or give the length of a step in freq=."
    )


def _require_few(steps: float) -> None:
    if steps > MAX_STEPS:
        raise ValueError(
            f"The series spans {steps:,.0f} steps, and the limit is {MAX_STEPS:,}. Look for a "
            "stray time, or resample it."
        )
