"""Reading a column of dates. The order of day and month is settled once, by the whole column."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

from probgraph.experiments.tables.rows import TableError, quote
from probgraph.experiments.tables.weeks import is_week, last_days

_MAX_LENGTH = 60
_FIRST = {"dmy": "day", "mdy": "month"}
_PIVOT = 69  # as in POSIX: 69 is 1969, and 68 is 2068
# In English, German, French, Spanish, Portuguese, Italian and Dutch, without accents.
_MONTHS = (
    "january januar janner janvier enero janeiro gennaio januari",
    "february februar fevrier febrero fevereiro febbraio februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maio maggio mei",
    "june juni juin junio junho giugno",
    "july juli juillet julio julho luglio",
    "august aout agosto augustus",
    "september septembre septiembre setembro settembre",
    "october oktober octobre octubre outubro ottobre",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dezembro dicembre",
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b"
_TIME = r"(?:t|,? |:)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?[a-z]{0,4} ?(?:[+-][\d:]{2,5})?$"
_PADDING = re.compile(
    rf"{_TIME}|\(?\b{_WEEKDAY}\)?|(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|de)\b|[年月日]"
)
_FIELD = r"(\d{1,2}|\d{4}|[a-z]{3,10})"
_GAP = r"(?:[-/., ]+|(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d))"
_THREE_FIELDS = re.compile(_GAP.join([_FIELD] * 3))
_COMPACT = re.compile(r"((?:19|20)\d\d)(0\d|1[0-2])([0-3]\d)")


class _Spelling(NamedTuple):
    """A cell's fields as written, and their order if the cell shows it: "ymd", "dmy" or "mdy"."""

    fields: tuple[str, ...]
    order: str | None

    def read(self, order: str) -> date | None:
        field = dict(zip(self.order or order, self.fields))
        year = int(field["y"])
        if len(field["y"]) == 2:
            year += 1900 if year >= _PIVOT else 2000
        try:
            return date(year, int(field["m"]), int(field["d"])) if year >= 1000 else None
        except ValueError:
            return None


@functools.lru_cache(2**14)
def is_date(cell: str) -> bool:
    """Whether the cell is spelled like a date or a week, even one that does not exist."""
    return is_week(cell) or _spelling(cell) is not None


def read_dates(
    cells: Mapping[int, str], name: str, day_first: bool | None, weeks: str | None
) -> dict[int, date]:
    """The date in each row of the column that has this name. That of a week is its last day."""
    first_rows = {cell: row for row, cell in reversed(list(cells.items()))}
    distinct = {row: cells[row] for row in sorted(first_rows.values())}
    dates = last_days({row: x for row, x in distinct.items() if is_week(x)}, name, weeks)
    dates |= _read_days({row: x for row, x in distinct.items() if row not in dates}, day_first)
    return {row: dates[first_rows[cell]] for row, cell in cells.items()}


def _read_days(cells: Mapping[int, str], day_first: bool | None) -> dict[int, date]:
    spellings = {}
    for row, cell in cells.items():
        if (spelling := _spelling(cell)) is None:
            problem = (
                f"{quote(cell)} is not a date such as 2024-03-31" if cell else "it has no date"
            )
            raise TableError(f"Row {row}: {problem}.")
        spellings[row] = spelling
    order = _order(spellings, cells) if day_first is None else "dmy" if day_first else "mdy"
    dates = {}
    for row, spelling in spellings.items():
        if (found := spelling.read(order)) is None:
            how = "" if spelling.order else f", with the {_FIRST[order]} first"
            raise TableError(f"Row {row}: there is no such date as {quote(cells[row])}{how}.")
        dates[row] = found
    if day_first is None:
        _refuse_years_first(spellings, dates, cells)
    _refuse_half_converted(spellings, dates, cells)
    return dates


@functools.lru_cache(2**14)
def _spelling(cell: str) -> _Spelling | None:
    if not 5 <= len(cell) <= _MAX_LENGTH:
        return None
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", cell.casefold()))
    text = _PADDING.sub(" ", re.sub("[\u2010-\u2015\u2212]", "-", plain)).strip(" ,.")
    if not (match := _COMPACT.fullmatch(text) or _THREE_FIELDS.fullmatch(text)):
        return None
    fields = list(match.groups())
    named = [place for place, field in enumerate(fields) if field.isalpha()]
    if named not in ([], [0], [1]) or (named and not (month := month_named(fields[named[0]]))):
        return None
    order = "ymd" if len(fields[0]) == 4 and fields[0].isdigit() else None
    if named:
        fields[named[0]], order = str(month), order or ("mdy", "dmy")[named[0]]
    return _Spelling(tuple(fields), order)


def month_named(word: str) -> int | None:
    """The month that this word names or abbreviates."""
    months = [n for n, names in enumerate(_MONTHS, 1) if f" {word}" in f" {names}"]
    return months[0] if len(months) == 1 else None


def _order(spellings: Mapping[int, _Spelling], cells: Mapping[int, str]) -> str:
    """The order that the rows show, by a number too large for a month."""
    shown: dict[str, int] = {}
    differing = {}
    for row, spelling in spellings.items():
        readings = {order: found for order in _FIRST if (found := spelling.read(order))}
        if len(readings) == 1:
            shown.setdefault(next(iter(readings)), row)
        elif len(set(readings.values())) == 2:
            differing[row] = readings
    if len(shown) == 2:
        day, month = shown["dmy"], shown["mdy"]
        raise TableError(
            f"Row {day} has the day first, in {quote(cells[day])}, but row {month} has the month "
            f"first, in {quote(cells[month])}. Write every date in one way."
        )
    if differing and not shown:
        row = min(differing)
        one, other = (f"{x.day} {x:%B}" for x in differing[row].values())
        raise TableError(
            f"Row {row}: the date {quote(cells[row])} is ambiguous. It could be {one} or {other}, "
            "and no row shows the order of day and month.",
            "day_first",
            "true or false",
            guess={"day_first": True},
        )
    return next(iter(shown), "dmy")


def _refuse_years_first(
    spellings: Mapping[int, _Spelling], dates: Mapping[int, date], cells: Mapping[int, str]
) -> None:
    """24-03-05, 24-03-06, ... are more likely days of 2024 than one day in each of many years."""
    short = [row for row, x in spellings.items() if x.order != "ymd" and len(x.fields[2]) == 2]
    others = [x for row in short if (x := _Spelling(spellings[row].fields, "ymd").read("ymd"))]
    read = [dates[row] for row in short]
    if len(others) == len(short) > 1 and max(others) - min(others) < (max(read) - min(read)) / 30:
        raise TableError(
            f"Row {short[0]}: the date {quote(cells[short[0]])} is ambiguous, since it may begin "
            "with the year. Write years with four digits."
        )


def _refuse_half_converted(
    spellings: Mapping[int, _Spelling], dates: Mapping[int, date], cells: Mapping[int, str]
) -> None:
    """A spreadsheet that expects the other order swaps days up to 12, and leaves the rest."""
    left = [row for row, x in spellings.items() if x.order is None]
    converted = [row for row, x in spellings.items() if x.order is not None]
    if not left or any((dates[row].day > 12) != (x.order is None) for row, x in spellings.items()):
        return
    swapped = dict(dates) | {
        row: dates[row].replace(month=dates[row].day, day=dates[row].month) for row in converted
    }
    if max(swapped.values()) - min(swapped.values()) < max(dates.values()) - min(dates.values()):
        raise TableError(
            f"Row {converted[0]} has {quote(cells[converted[0]])} and row {left[0]} has "
            f"{quote(cells[left[0]])}. A spreadsheet seems to have swapped day and month in the "
            "dates that it could. Write every date in one way."
        )
