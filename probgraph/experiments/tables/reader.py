"""From files to counts by date: `read_counts` for one series, and `read_table` for many."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from probgraph.experiments.tables.files import Grid, find_files, read_grid
from probgraph.experiments.tables.groups import plain_label
from probgraph.experiments.tables.options import Column, Options, Place, ask_at_once
from probgraph.experiments.tables.populations import read_populations
from probgraph.experiments.tables.records import Records, read_records, refuse_counts
from probgraph.experiments.tables.rows import TableError
from probgraph.experiments.tables.series import check_meaning, count_table
from probgraph.imports import uncollected
from probgraph.models.epidemics import incidence
from probgraph.models.surveillance.table import CountTable

if TYPE_CHECKING:
    import pandas as pd

File = str | os.PathLike[str]
T = TypeVar("T")

_DATED_NAME = re.compile(r"(?<!\d)\d{4}\D?\d\d\D?\d\d")


def read_counts(
    path: File,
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
    weeks: str | None = None,
) -> pd.Series:
    """Read counts by date from a CSV, TSV or xlsx file. Options are needed only if it is ambiguous.

    Args:
        path: The file, of up to 50 MB and 500,000 rows.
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
        weeks: The calendar of numbered weeks: "iso" or "mmwr".

    Returns:
        Floats in order of date, named after their column, with NaN for an empty cell. A date that
        the file lacks is missing too, and is left out unless `absent` or `cumulative` is given.

    Raises:
        TableError: With the row and the cause.
    """
    options = Options(
        many=False, date_column=date_column, count_column=count_column, day_first=day_first,
        decimal=decimal, sheet=sheet, encoding=encoding, place=place, cumulative=cumulative,
        absent=absent, every=every, weeks=weeks,
    )  # fmt: skip
    if population is not None and not (isinstance(population, Real) and float(population) > 0):
        raise ValueError(f"population must be a positive number, not {population!r}.")
    return _read(path, options, lambda grid, x: _series(read_records(grid, x), x, population))


def read_table(
    path: File,
    *,
    count_column: Column = None,
    group_column: Column = None,
    population: float | Mapping[str, float] | pd.Series | File | None = None,
    snapshots: File | Iterable[File] | None = None,
    **options: Any,
) -> CountTable:
    """Read new cases by date and place from a CSV, TSV or xlsx file, as it was published.

    The file may be long or wide, or a reporting triangle. A count such as `<5` is kept as a bound,
    and a negative one corrects earlier counts. See docs/experiments/tables.md.

    Args:
        path: The file, of up to 50 MB, 500,000 rows and 5,000,000 cells.
        count_column: The column of counts, or "all" if each place has a column.
        group_column: The column of places, whose labels stay text.
        population: A number for one place, a mapping by place, or a file with a row for each.
        snapshots: Earlier publications of the file: a folder, a glob pattern or a list. Each is
            dated by its last count, and any that does not end before the file is left out.
        **options: Those of `read_counts`, where `every` is the days that each count totals, and
            `dated_by`, `population_column`, `report_column`, `revisions` and `suppressed_below`.

    Raises:
        TableError: With the row and the cause, or with all the options that are needed.
    """
    given = Options(many=True, count_column=count_column, group_column=group_column, **options)
    table, column = read_publication(path, given, population)
    return (
        table if snapshots is None else add_snapshots(table, find_files(snapshots), given, column)
    )


def read_publication(path: File, options: Options, population: Any) -> tuple[CountTable, str]:
    """The table in one file, and the name of its column of counts."""

    def read(grid: Grid, options: Options) -> tuple[Records, CountTable]:
        return (records := read_records(grid, options)), count_table(records, options)

    records, table = _read(path, options, read)
    names = records.names
    if isinstance(population, str | os.PathLike):
        places = list(table.counts.columns)
        population, other_names = _read(
            population,
            options.replace(sheet=None, encoding=None),
            lambda grid, x: read_populations(grid, places, names, x.population_column),
        )
        names = names or other_names
    table = CountTable.of(dataclasses.replace(table, names=names), population)
    if table.population is not None:
        limits = records.frame["place"].map(table.population).astype(float)
        ask_at_once(lambda _: _refuse_above(records, limits), options, path)
    return table, records.name


def add_snapshots(
    table: CountTable, paths: Sequence[Path], options: Options, column: str
) -> CountTable:
    """The table with the earlier publications in these files, which are read as it was."""
    if table.snapshots:
        raise ValueError("A reporting triangle gives its own snapshots, and can take no others.")
    options = options.replace(
        every=table.every, cumulative=bool(options.cumulative), absent=options.absent or "missing"
    )
    if isinstance(options.count_column, int) and column != "counts":
        options = options.replace(count_column=column)  # columns come and go over the years
    labels = {plain_label(place): place for place in table.counts.columns}

    def read(grid: Grid, options: Options) -> CountTable:
        records = read_records(grid, options)
        places = records.frame["place"].cat  # a spreadsheet may have made 1 of 01
        records.frame["place"] = places.rename_categories(lambda x: labels.get(plain_label(x), x))
        return count_table(records, options)

    found: dict[pd.Timestamp, tuple[Path, CountTable]] = {}
    for path in sorted(paths, key=lambda x: _DATED_NAME.findall(x.name)):
        snapshot = _read(path, options, read)
        last = snapshot.counts.index[-1]
        first_path, first = found.setdefault(last, (path, snapshot))
        are_ordered = all(_DATED_NAME.search(x.name) for x in (first_path, path))
        if last < table.counts.index[-1] and not (
            are_ordered or first.counts.equals(snapshot.counts)
        ):
            raise TableError(
                f"The snapshots {first_path} and {path} both end on {last:%Y-%m-%d}. Leave out the "
                "later one, or put the date of publication in their names, as in 2024-03-31."
            )
    return table.with_snapshots(snapshot for _, snapshot in found.values())


def _read(path: File, options: Options, read: Callable[[Grid, Options], T]) -> T:
    grid = functools.cache(functools.partial(read_grid, Path(path).expanduser()))
    with uncollected():
        return ask_at_once(lambda x: read(grid(x.sheet, x.encoding), x), options, os.fspath(path))


def _series(records: Records, options: Options, population: float | None) -> pd.Series:
    import pandas as pd

    frame, cumulative = records.frame, bool(options.cumulative)
    days, counts = frame["day"].to_numpy(), frame["count"].to_numpy()
    refuse_counts(frame, frame["below"].notna(), "not a number. `read_table` keeps it as a bound")
    refuse_counts(frame, counts < 0, "negative")
    _refuse_above(records, population or math.inf)
    check_meaning(records, options, is_flow=False)
    if cumulative and (fall := incidence.first_fall(counts)):
        (before, after), rows = fall, frame["row"]
        raise TableError(
            f"Row {rows[after]}: the running total falls to {counts[after]:.0f} from "
            f"{counts[before]:.0f} in row {rows[before]}. Correct or empty the wrong totals."
        )
    if cumulative or options.absent:
        step = math.gcd(incidence.spacing(days), options.every or 0)
        days, counts = incidence.new_cases(days, counts, step, cumulative, options.absent)
    index = pd.DatetimeIndex(days.astype("datetime64[D]").astype("datetime64[s]"), name="date")
    series = pd.Series(counts, index, float, records.name, copy=True)
    if options.cumulative is not None:
        series.attrs["cumulative"] = False  # so that `models.Counts` does not ask again
    return series


def _refuse_above(records: Records, populations: Any) -> None:
    limits = np.broadcast_to(populations, len(records.frame))
    are_above = records.frame["count"].to_numpy() > limits
    fault = f"above the population of {limits[are_above.argmax()]:.12g}"
    refuse_counts(records.frame, are_above, fault)
