"""Numbered weeks, such as 2024-KW05, in the calendars of ISO 8601 and of the CDC's MMWR."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import date, timedelta

from probgraph.experiments.tables.rows import TableError, quote
from probgraph.models.epidemics.incidence import normalize_name

# The weekday on which a week starts, from 0 for Monday. In both, week 1 has the 4th of January.
SYSTEMS = {"iso": 0, "mmwr": 6}

# The names of columns, as `normalize_name` gives them.
_PREFIX = r"(?:(?:iso|mmwr|epi(?:demiological)?|current|calendar|report(?:ing)?|melde|kalender) ?)*"
_YEAR = r"(?:year|yr|jahr|ann[ée]e|a[ñn]o|anno|jaar)"
YEAR_NAME = re.compile(_PREFIX + _YEAR)
WEEK_NAME = re.compile(
    rf"{_PREFIX}(?:{_YEAR} ?)?{_PREFIX}(?:week|wk|kw|woche|semaine|semana|settimana)"
    r"(?: ?(?:number|num|no|nr|of year|iso))?"
)

_WORD = r"(?P<word>w|wk|week|[kce]w|woche|s|se|semaine|semana)[ ._-]*"
_YEAR_FIRST = re.compile(rf"(?P<year>\d{{4}})[-/ _.,]*{_WORD}(?P<week>\d\d?)(?:-?(?P<day>[1-7]))?")
_WEEK_FIRST = re.compile(rf"{_WORD}(?P<week>\d\d?)[-/, ]+(?:of )?(?P<year>\d{{4}})")
_ISO_SPELLING = re.compile(r"\d{4}-?w\d\d.*|.*(kw|woche).*")


def is_week(cell: str) -> bool:
    return _match(cell) is not None


def last_days(cells: Mapping[int, str], name: str, system: str | None) -> dict[int, date]:
    """The last day of the week in each row of the column `name`, or the weekday that it gives."""
    if not cells:
        return {}
    system = system or _system(cells, name)
    days = {}
    for row, cell in cells.items():
        if (day := _day(cell, system)) is None:
            raise TableError(f"Row {row}: there is no {system.upper()} week {quote(cell)}.")
        days[row] = day
    return days


def _match(cell: str) -> re.Match[str] | None:
    text = cell.casefold().replace("\u2013", "-")
    return _YEAR_FIRST.fullmatch(text) or _WEEK_FIRST.fullmatch(text)


def _day(cell: str, system: str) -> date | None:
    match = _match(cell)
    assert match is not None
    year, week = int(match["year"]), int(match["week"])
    if not 1000 <= year < 9999:
        return None
    fourth = date(year, 1, 4)
    start = fourth + timedelta(7 * (week - 1) - (fourth.weekday() - SYSTEMS[system]) % 7)
    is_real = (start + timedelta(3)).year == year  # a week is in the year of its middle day
    return start + timedelta(int(match.groupdict().get("day") or 7) - 1) if is_real else None


def _system(cells: Mapping[int, str], name: str) -> str:
    """The calendar that the column's name shows, or else a week 53, or else the spelling."""
    words = normalize_name(name)
    if "mmwr" in words:
        return "mmwr"
    if re.search(r"\biso|\bkw\b|woche", words):
        return "iso"
    possible = [x for x in SYSTEMS if all(_day(cell, x) for cell in cells.values())]
    if len(possible) < 2:
        return (possible or ["iso"])[0]
    if all(_ISO_SPELLING.fullmatch(cell.casefold()) for cell in cells.values()):
        return "iso"
    raise TableError(
        "Its weeks are numbered, and nothing shows in which calendar.",
        "weeks",
        "'iso' if they end on Sunday, as in Europe, or to 'mmwr' if on Saturday, as in America",
        guess={"weeks": "iso"},
    )
