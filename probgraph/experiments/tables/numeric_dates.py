"""Dates that look like any other number: Excel's serial dates, 202405, or a year and a week."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta
from functools import partial

import numpy as np

from probgraph.experiments.tables.files import count_dated
from probgraph.experiments.tables.options import Options
from probgraph.experiments.tables.rows import Row
from probgraph.experiments.tables.weeks import WEEK_NAME, YEAR_NAME
from probgraph.models.epidemics.incidence import normalize_name

Reader = Callable[[Row, int], str | None]  # gives a cell's date as text, if it has one

_MAX_TITLE_ROWS = 30
_SAMPLE = 50
_EXCEL_EPOCH = date(1899, 12, 30)
_DATE_NAME = re.compile(r"date|datum|fecha|\b(data|day|tag|jour|onset|week|woche)\b")
_SERIAL = re.compile(r"([2-6]\d)[,. ]?(\d{3})(?:[.,]\d+)?")  # 1954 to 2091
_YEAR_WEEK = re.compile(r"((?:19|20)\d\d)[-/_ ]?(\d\d|(?<=\D)\d)(?:[.,]0+)?")
_YEAR_AND_WEEK = re.compile(r"((?:19|20)\d\d)(?:[.,]0+)? (?:k?w ?|week )?(\d\d?)(?:[.,]0+)?", re.I)


def spell_out_dates(rows: list[Row], options: Options) -> list[Row]:
    """The rows with such dates written out, if `date_column` names them or there are no others.

    Only the header tells these numbers from counts, unless `date_column` is a column's number.
    """
    given, last = options.date_column, rows[-_SAMPLE:]
    if not rows or (given is None and 2 * count_dated(last) > len(last)):
        return rows
    if dated := _serials_across(rows[0]):
        return [dated, *rows[1:]]
    for start, header in enumerate(rows[:_MAX_TITLE_ROWS]):
        sample = rows[start + 1 : start + _SAMPLE]
        for column, read in _readings(header, rows, options):
            if 2 * sum(bool(read(row, column)) for row in sample) > len(sample):
                return [_with_cell(row, column, read(row, column)) for row in rows]
    return rows


def _readings(header: Row, rows: Sequence[Row], options: Options) -> Iterator[tuple[int, Reader]]:
    """Each column that may hold dates if this row is the header, with a way to read them."""
    given = options.date_column
    names = [normalize_name(cell) for cell in header.cells]
    years = [n for n, name in enumerate(names) if YEAR_NAME.fullmatch(name)]
    for column, name in enumerate(names):
        is_chosen = given is not None
        if is_chosen and normalize_name(str(given)) not in (name, str(column + 1)):
            continue
        if is_chosen or _DATE_NAME.search(name):
            yield column, _serial_date
        are_weeks = is_chosen and (options.weeks or _passes_december(rows, column))
        if are_weeks or WEEK_NAME.fullmatch(name):
            yield column, _year_week
            yield from ((column, partial(_year_and_week, year)) for year in years)


def _serials_across(header: Row) -> Row | None:
    """The header with its dates written out, if it has those of successive days or weeks."""
    dates = {n: x for n in range(len(header.cells)) if (x := _serial_date(header, n))}
    steps = np.diff(np.array([*dates.values()], "datetime64[D]")).astype(int)
    if len(steps) < 2 or set(steps) not in ({1}, {7}):
        return None
    return Row(header.number, [dates.get(n, cell) for n, cell in enumerate(header.cells)])


def _passes_december(rows: Sequence[Row], column: int) -> bool:
    """Whether numbers such as 202405 cannot be months."""
    sample = rows[:: 1 + len(rows) // _SAMPLE]
    return any((x := _YEAR_WEEK.fullmatch(row.at(column))) and int(x[2]) > 12 for row in sample)


def _serial_date(row: Row, column: int) -> str | None:
    match = _SERIAL.fullmatch(row.at(column))
    return match and (_EXCEL_EPOCH + timedelta(int(match[1] + match[2]))).isoformat()


def _year_week(row: Row, column: int) -> str | None:
    match = _YEAR_WEEK.fullmatch(row.at(column))
    return match and f"{match[1]} week {match[2]}"


def _year_and_week(year_column: int, row: Row, column: int) -> str | None:
    match = _YEAR_AND_WEEK.fullmatch(f"{row.at(year_column)} {row.at(column)}")
    return match and f"{match[1]} week {match[2]}"


def _with_cell(row: Row, column: int, cell: str | None) -> Row:
    return Row(row.number, [*row.cells[:column], cell, *row.cells[column + 1 :]]) if cell else row
