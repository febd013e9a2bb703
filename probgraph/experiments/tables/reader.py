"""`read_counts`: from a file to a series of counts by date."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from datetime import date
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from probgraph.experiments.tables.dates import read_dates
from probgraph.experiments.tables.files import read_grid
from probgraph.experiments.tables.groups import Place, choose_rows, shared_labels
from probgraph.experiments.tables.layout import find_table
from probgraph.experiments.tables.numbers import MARKS, read_numbers
from probgraph.experiments.tables.rows import TableError, quote, refuse_uncalculated
from probgraph.models.epidemics import incidence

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
    place: Place = None,
    cumulative: bool | None = None,
    absent: str | None = None,
    every: int | None = None,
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
        encoding: The encoding of a text file. Unicode, Windows-1252 and Latin-1 are found.
        place: The label of the rows to read, in a file that holds several places or groups. It may
            be written "column=label", or be a list with one for each column. "any" reads all rows.
        cumulative: Whether the column holds running totals, whose differences are then returned.
        absent: What a date with no row means: "zero" or "missing".
        every: The days from one count to the next, for filling in absent dates. The default is the
            longest step that lands on every date.

    Returns:
        Floats in order of date, named after their column, with NaN for an empty cell. A date that
        the file lacks is missing too, and is left out unless `absent` or `cumulative` is given.

    Raises:
        TableError: With the row and the cause.
    """
    import pandas as pd

    _check_options(population, day_first, decimal, every)
    incidence.check_options(cumulative, absent)
    try:
        grid = read_grid(Path(path).expanduser(), sheet, encoding)
        table = find_table(grid.rows, date_column, count_column)
        refuse_uncalculated(table.dates.items())
        dates = read_dates(table.dates, day_first)
        dates = {row: dates[row] for row in choose_rows(table.others, dates, place)}
        _refuse_repeats(dates)
        rows = sorted(dates, key=dates.__getitem__)
        cells = {row: table.counts[row] for row in rows}
        refuse_uncalculated(cells.items())
        counts = np.array([*read_numbers(cells, decimal, grid.usual_decimal, population).values()])
        if np.isnan(counts).all():
            raise TableError(f"The column {quote(table.name)} has no counts.")
        days = np.array([dates[row] for row in rows], "datetime64[D]").astype(int)
        if cumulative is None:
            name = incidence.cumulative_caption_or_name(
                table.name, shared_labels(table.others, rows)
            )
            refuse_running_totals(name, counts)
        # Counts that turn weekly have no absent days to ask about: a model asks for `every`.
        if absent is None and (
            every or cumulative or incidence.first_weekly_day(days, counts) is None
        ):
            _refuse_likely_zero(days, counts, bool(cumulative))
        if cumulative:
            _refuse_fall(rows, counts)
        if cumulative or absent:
            step = math.gcd(incidence.spacing(days), every or 0)
            days, counts = incidence.new_cases(days, counts, step, bool(cumulative), absent)
    except TableError as error:
        problem, *advice = error.args
        raise TableError(f"Cannot read {os.fspath(path)}. {problem}", *advice) from None
    index = pd.DatetimeIndex(days.astype("datetime64[D]").astype("datetime64[s]"), name="date")
    series = pd.Series(counts, index, float, table.name)
    if cumulative is not None:
        series.attrs["cumulative"] = False  # so that `models.Counts` does not ask again
    return series


def _check_options(population: object, day_first: object, decimal: object, every: object) -> None:
    if population is not None and not (isinstance(population, Real) and float(population) > 0):
        raise ValueError(f"population must be a positive number, not {population!r}.")
    if day_first not in (None, True, False):
        raise TypeError(f"day_first must be True or False, not {day_first!r}.")
    if decimal not in (None, *MARKS):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    if every is not None and not (isinstance(every, Integral) and int(every) >= 1):
        raise ValueError(f"every must be a positive number of days, not {every!r}.")


def _refuse_repeats(dates: Mapping[int, date]) -> None:
    first: dict[date, int] = {}
    for row, day in dates.items():
        if first.setdefault(day, row) != row:
            raise TableError(
                f"Row {row}: the date {day} is a duplicate of that in row {first[day]}. "
                "Give one row for each date."
            )


def refuse_running_totals(name: str, values: np.ndarray, is_flow: bool = False) -> None:
    if sign := incidence.sign_of_running_totals(name, values, is_flow):
        raise TableError(
            f"The counts in {quote(name)} look like running totals: they {sign}.",
            "cumulative",
            "true to take their differences, or to false to take them as they are",
        )


def _refuse_likely_zero(days: np.ndarray, values: np.ndarray, cumulative: bool) -> None:
    if (day := incidence.first_likely_zero(days, values, cumulative)) is not None:
        raise TableError(
            f"It has no row for {np.datetime64(day, 'D')}, and its counts are small but never 0, "
            "as when a list of cases is grouped by date. Does an absent date mean zero?",
            "absent",
            "'zero' if it had no cases, or to 'missing' if its count is unknown",
        )


def _refuse_fall(rows: Sequence[int], totals: np.ndarray) -> None:
    if fall := incidence.first_fall(totals):
        before, after = fall
        raise TableError(
            f"Row {rows[after]}: the running total falls to {totals[after]:.0f} from "
            f"{totals[before]:.0f} in row {rows[before]}. Correct or empty the wrong totals."
        )
