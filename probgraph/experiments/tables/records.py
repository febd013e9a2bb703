"""From a table in any layout to one record for each count: its row, place, day and value."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probgraph.experiments.tables import groups
from probgraph.experiments.tables.dates import is_date, read_dates
from probgraph.experiments.tables.files import Grid
from probgraph.experiments.tables.layout import Labels, Names, Table, find_table
from probgraph.experiments.tables.numbers import is_number, is_suppressed, read_numbers
from probgraph.experiments.tables.numeric_dates import spell_out_dates
from probgraph.experiments.tables.options import Options
from probgraph.experiments.tables.rows import (
    UNCALCULATED,
    Row,
    TableError,
    quote,
    refuse_uncalculated,
)
from probgraph.imports import importing

if TYPE_CHECKING:
    import pandas as pd

_MAX_TITLE_ROWS = 30
_MIN_DATES_ACROSS = 3
_EPOCH = date(1970, 1, 1).toordinal()


class Records(NamedTuple):
    """The counts of a table, as they are written.

    Attributes:
        frame: In order of place and day: `row`, `place`, `day` (from 1970), `cell`, `count` and
            `below`. A reporting triangle also has `delay` (in periods) or `reported` (a day).
        name: The name of the column of counts.
        captions: The titles and labels that all the counts share.
        names: A readable name for each place, if there is a column of them.
        date_name: The name of the column of dates.
    """

    frame: pd.DataFrame
    name: str
    captions: list[str]
    names: dict[str, str]
    date_name: str = ""


def read_records(grid: Grid, options: Options) -> Records:
    rows = spell_out_dates(grid.rows, options)
    if (start := _header_of_dates(rows)) is None:
        records = _row_per_date(find_table(rows, options), options)
    else:
        records = _row_per_place(rows[:start], rows[start], rows[start + 1 :], options)
    frame = records.frame
    keys = [x for x in ("place", "day", "delay", "reported") if x in frame]
    frame = frame.sort_values(keys, kind="stable", ignore_index=True)
    _refuse_repeats(frame, keys, options.many and len(keys) == 2)
    if len(keys) == 2:
        _refuse_stale_year(records.frame)
    numbers, cells = frame["row"].tolist(), frame["cell"].tolist()
    if UNCALCULATED in cells:
        refuse_uncalculated(zip(numbers, cells))
    frame["count"], frame["below"] = read_numbers(
        numbers, cells, options.decimal, grid.usual_decimal, options.suppressed_below
    )
    if frame["count"].isna().all():
        raise TableError(f"The column {quote(records.name)} has no counts.")
    return records._replace(frame=frame)


def refuse_counts(frame: pd.DataFrame, are_wrong: Any, fault: str) -> None:
    """Refuse the first of these records, if there is one."""
    for row, cell in frame.loc[are_wrong, ["row", "cell"]].head(1).to_numpy():
        raise TableError(f"Row {row}: the count {quote(cell)} is {fault}.")


def _row_per_date(table: Table, options: Options) -> Records:
    """A long table, or one with a column for each place or for each delay."""
    dates = _dates(table.dates, options)
    columns, rows = groups.label_columns(table.others, dates), list(dates)
    group = table.group and groups.fill_merged_cells(table.group, dates)
    titles = list(table.counts)
    is_wide = len(titles) > 1 and not table.has_delays
    place = options.place
    if is_wide:
        if group:
            raise TableError("Its places are its columns, so it needs no column of places.")
        header = Labels("place", dict(enumerate(titles)))
        chosen, place = groups.split_filters(header, place)
        titles = [titles[n] for n in groups.filter_rows([header], [*header.cells], chosen)]
    named = group and groups.find_names(columns, group, rows)
    rows = groups.filter_rows(columns, rows, place, [x.name for x in (group, named) if x])
    if group is None:
        groups.require_one_series(columns, rows, dates, place, options.many and not is_wide)
        group = None if is_wide else groups.find_sole_place(columns, rows)
    name = titles[0] if len(table.counts) == 1 else "counts"
    places = _labels(group, rows) if group else [name] * len(rows)
    cells = [table.counts[title][row] for title in titles for row in rows]
    frame = _frame(
        cells,
        row=np.tile(rows, len(titles)),
        day=np.tile(_days(dates[row] for row in rows), len(titles)),
        place=[title for title in titles for _ in rows] if is_wide else places * len(titles),
    )
    if table.has_delays:
        frame["delay"] = np.repeat(range(len(titles)), len(rows))
    elif table.reported:
        reported = _dates(table.reported, options)
        frame["reported"] = np.tile(_days(reported[row] for row in rows), len(titles))
    repeated = frame.drop(columns=["row", "cell"]).duplicated().to_numpy()
    if table.group and repeated.any():
        own = [row for row, place in zip(rows, places) if place == places[repeated.argmax()]]
        groups.require_one_series(columns, own, dates, options.place, False)
    named = named or (group and groups.find_names(columns, group, rows))
    names = {place: named.cells[row] for place, row in zip(places, rows)} if named else {}
    captions = groups.shared_labels(table.others, rows)
    return Records(frame, name, captions, names, table.dates.name)


def _labels(group: Labels, rows: list[int]) -> list[str]:
    """The place of each row, as it is most often spelled."""
    spellings: dict[str, str] = {}
    cells = [group.cells[row] for row in rows]
    if "" in cells:
        raise TableError(
            f"Row {rows[cells.index('')]} has no place in the column {quote(group.name)}.",
            "place",
            f"{quote(group.name + '!=')} to leave such rows out",
        )
    common = Counter(cells).most_common()
    labels = {x: spellings.setdefault(groups.plain_label(x), x) for x, _ in common}
    return [labels[cell] for cell in cells]


def _header_of_dates(rows: Sequence[Row]) -> int | None:
    """The position of the header, if the dates run across it."""
    for start, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        dated = [n for n, cell in enumerate(row.cells) if is_date(cell)]
        if len(dated) >= _MIN_DATES_ACROSS:
            below = [x.at(n) for x in rows[start + 1 : start + 6] for n in dated]
            dates, numbers = sum(map(is_date, below)), sum(map(is_number, below))
            return start if numbers > 2 * dates else None
    return None


def _row_per_place(
    titles: Sequence[Row], header: Row, body: Sequence[Row], options: Options
) -> Records:
    """A table with a column for each date, as Johns Hopkins published them."""
    dated = {n: cell for n, cell in enumerate(header.cells) if is_date(cell)}
    for n in range(min(dated), max(dated)):
        dated.setdefault(n, header.at(n))  # so that a mistyped date is refused
    try:
        dates = _dates(Labels("", {n + 1: dated[n] for n in sorted(dated)}), options)
    except TableError as error:
        problem = re.sub(
            r"\b[Rr]ow\b", lambda x: "Column" if x[0] == "Row" else "column", error.args[0]
        )
        raise TableError(problem, *error.args[1:], guess=error.guess) from None
    span = range(min(dated), max(dated) + 1)
    data = {
        row.number: row
        for row in body
        if any(is_number(row.at(n)) or is_suppressed(row.at(n)) for n in span)
    }
    for row in data.values():
        if any(row.cells[len(header.cells) :]):
            raise TableError(f"Row {row.number} has more cells than the header.")
    columns = {
        n: Labels(name or str(n + 1), {number: row.at(n) for number, row in data.items()})
        for n, name in enumerate(header.cells)
        if n not in span
    }
    if options.group_column is None:
        group = _joined_labels([*columns.values()], [*data])
    else:
        names = Names([x if n in columns else "" for n, x in enumerate(header.cells)], span[0])
        group = columns[names.choose(options.group_column, "group", [*columns])]
    labels = [*{x.name: x for x in (*columns.values(), group)}.values()]
    rows = groups.filter_rows(labels, [*data], options.place)
    places = _labels(group, rows)
    if len(set(places)) < len(rows) or (len(rows) > 1 and not options.many):
        same_day = dict.fromkeys(rows, date.min)
        groups.require_one_series(labels, rows, same_day, options.place, False)
        raise TableError("It has several rows for one series.", "place", "the labels of one")
    frame = _frame(
        [data[row].at(n) for row in rows for n in span],
        row=np.repeat(rows, len(span)),
        day=np.tile(_days(dates.values()), len(rows)),
        place=[place for place in places for _ in span],
    )
    named = groups.find_names(labels, group, rows)
    names_by_place = {place: named.cells[row] for place, row in zip(places, rows)} if named else {}
    captions = [cell for row in titles for cell in row.cells] + groups.shared_labels(labels, rows)
    return Records(frame, "counts", captions, names_by_place)


def _joined_labels(columns: Sequence[Labels], rows: list[int]) -> Labels:
    """The first column that tells the rows apart, or else all that hold text, joined."""
    texts = [x for x in columns if not any(map(is_number, x.cells.values()))]
    for column in [*texts, *filter(groups.is_place, columns), *columns[: not texts]]:
        if len(set(column.cells.values()) - {""}) == len(rows):
            return column
    joined = {row: ", ".join(filter(None, (x.cells[row] for x in texts))) for row in rows}
    return Labels("place", {row: label or "counts" for row, label in joined.items()})


def _dates(column: Labels, options: Options) -> Mapping[int, date]:
    refuse_uncalculated(column.cells.items())
    return read_dates(column.cells, column.name, options.day_first, options.weeks)


def _days(dates: Iterable[date]) -> np.ndarray:
    return np.array([day.toordinal() for day in dates]) - _EPOCH


def _frame(cells: list[str], place: list[str], **columns: np.ndarray) -> pd.DataFrame:
    with importing:
        import pandas as pd

    places = pd.Categorical(pd.Series(place, dtype=object))
    return pd.DataFrame({**columns, "place": places, "cell": pd.Series(cells, dtype=object)})


def _refuse_stale_year(frame: pd.DataFrame) -> None:
    """Refuse dates that run on from December to a January with the same year.

    Weeks that are listed by season have that, and so do dates to which a spreadsheet gave a year.
    In order of date, the newest counts would pass for the oldest.
    """
    for rows in frame, frame[::-1]:
        steps = rows.groupby("place", observed=True)["day"].diff()
        is_wrap = steps.between(-365, -351)
        # Among rows in no order, some go from December to January by chance.
        in_order = (is_wrap | ~(steps <= 0)).groupby(rows["place"], observed=True).transform("all")
        runs_on = steps.groupby(rows["place"], observed=True).shift().between(1, 14)
        for row, day in rows.loc[in_order & runs_on & is_wrap, ["row", "day"]].to_numpy():
            if (first := date.fromordinal(_EPOCH + day)).month == 1:
                raise TableError(
                    f"Near row {row}, the dates run on from December {first.year} to January "
                    f"{first.year}. Give each date or week its own year, and not the season's. "
                    "If the years are right, sort the rows by date."
                )


def _refuse_repeats(frame: pd.DataFrame, keys: list[str], may_be_reports: bool) -> None:
    for n in np.flatnonzero(frame.duplicated(keys))[:1]:
        first, again = frame["row"].iloc[[n - 1, n]]
        day = np.datetime64(int(frame["day"].iloc[n]), "D")
        raise TableError(
            f"Row {again}: the date {day} is a duplicate of that in row {first}. "
            "Give one row for each date.",
            *("report_column", "the column that dates each report, if there is one")
            * may_be_reports,
        )
