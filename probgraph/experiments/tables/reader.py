"""`read_counts`: from a file to a series of counts by date."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from datetime import date
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from probgraph.experiments.tables.dates import read_dates
from probgraph.experiments.tables.errors import TableError, quoted
from probgraph.experiments.tables.grids import read_grid
from probgraph.experiments.tables.layout import find_table
from probgraph.experiments.tables.numbers import MARKS, read_numbers

if TYPE_CHECKING:
    import pandas as pd


def read_counts(
    path: str | os.PathLike[str],
    *,
    date_column: str | int | None = None,
    count_column: str | int | None = None,
    population: float | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
) -> pd.Series:
    """Read counts by date from a CSV, TSV or xlsx file. Options are needed only if it is ambiguous.

    Args:
        path: The file, of up to 20 MB and 100,000 rows.
        date_column: The column of dates: its name in any letter case, or its number from 1.
        count_column: Likewise, the column of counts.
        population: The most that a count may be.
        day_first: Whether 01/02/2024 is in February.
        decimal: The decimal mark, "." or ",". The other then separates thousands.
        sheet: The sheet of a workbook: its name, or its number from 1.
        encoding: The encoding of a text file. The default is Unicode, or else Windows-1252.

    Returns:
        Floats in order of date, named after their column, with NaN for an empty cell. A date that
        the file lacks is left out, which `models.Counts` takes as missing too.

    Raises:
        TableError: With the row and the cause.
    """
    import pandas as pd

    _check_options(population, day_first, decimal)
    try:
        grid = read_grid(Path(path).expanduser(), sheet, encoding)
        table = find_table(grid.rows, date_column, count_column)
        dates = read_dates(table.dates, day_first)
        _refuse_repeats(dates)
        dates = dict(sorted(dates.items(), key=lambda item: item[1]))
        cells = {row: table.counts[row] for row in dates}
        counts = read_numbers(cells, decimal, grid.usual_decimal, population)
        index = pd.DatetimeIndex(pd.Series(dates.values(), dtype="datetime64[s]"), name="date")
        series = pd.Series(counts.values(), index, float, table.name)
        if series.isna().all():
            raise TableError(f"The column {quoted(table.name)} has no counts.")
    except TableError as error:
        problem, *advice = error.args
        raise TableError(f"Cannot read {os.fspath(path)}. {problem}", *advice) from None
    _warn_of_running_totals(series)
    return series


def _check_options(population: object, day_first: object, decimal: object) -> None:
    if population is not None and not (isinstance(population, Real) and float(population) > 0):
        raise ValueError(f"population must be a positive number, not {population!r}.")
    if day_first not in (None, True, False):
        raise TypeError(f"day_first must be True or False, not {day_first!r}.")
    if decimal not in (None, *MARKS):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")


def _refuse_repeats(dates: Mapping[int, date]) -> None:
    first: dict[date, int] = {}
    for row, day in dates.items():
        if first.setdefault(day, row) != row:
            raise TableError(
                f"Row {row}: the date {day} is a duplicate of that in row {first[day]}. "
                "Give one row for each date."
            )


def _warn_of_running_totals(series: pd.Series) -> None:
    """A correction makes even a running total fall, so "cumulative" needs no other sign."""
    name = str(series.name)
    rises = series.count() > 3 and series.dropna().is_monotonic_increasing
    if re.search(r"[ck]umul|\bcum[\W_]", name, re.I) or (rises and "total" in name.casefold()):
        warnings.warn(
            f"The column {quoted(name)} may be a running total. "
            "The epidemic models take each day's own count.",
            stacklevel=3,
        )
