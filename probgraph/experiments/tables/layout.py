"""Finding the table among a file's rows: its header, its two columns and the rows of data."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from probgraph.experiments.tables.dates import is_date
from probgraph.experiments.tables.numbers import is_missing, is_number
from probgraph.experiments.tables.rows import Row, TableError, either, quote, refuse_uncalculated

Column = str | int | None  # a name, or a number from 1

HEADINGS = "the headings between its rows"

_SAMPLE = 200  # the rows that settle where the dates are
_NOT_A_COUNT = re.compile(r"id|index|row|day|(epi ?)?week|month|year|population|unnamed: 0")
_NUMBER = re.compile(r"#|no\.?")  # of the row, or of cases
_FAILED_FORMULA = re.compile(r"#(#+|n/a|[a-z/0]+[!?])", re.I)  # as a spreadsheet shows one
_NOTE = re.compile(r"[#*]|((grand )?totale?s?|sum(me)?|gesamt|sources?|notes?)\b|\D+:", re.I)


class Labels(NamedTuple):
    """A column that holds neither the dates nor the counts, without its empty cells."""

    name: str
    cells: dict[int, str]


class Table(NamedTuple):
    """The text of the columns, by row number."""

    name: str
    dates: dict[int, str]
    counts: dict[int, str]
    others: list[Labels]


def find_table(rows: Sequence[Row], date_column: Column, count_column: Column) -> Table:
    """Titles, notes and totals are left out, but never a row that may hold a day's count."""
    if not rows:
        raise TableError("It is empty.")
    header, body = _split(rows)
    dated = [row for row in body if any(map(is_date, row.cells))]
    header = header and _align_header(header, dated)
    _refuse_extra_cells(header, dated)
    names = _Names(header.cells if header else [], max(len(row.cells) for row in dated))
    when = names.choose(date_column, "date", _date_columns(dated))
    what = names.choose(count_column, "count", _count_columns(dated, names, when))
    if when == what:
        raise TableError(f"The column {names.label(when)} cannot hold both dates and counts.")
    data = [row for row in body if not _is_note_or_total(row, header, when, what)]
    filled: dict[int, dict[int, str]] = defaultdict(dict)
    for row in data:
        for n, cell in enumerate(row.cells):
            if cell and n not in (when, what):
                filled[n][row.number] = cell
    others = [Labels(names.at(n) or str(n + 1), filled[n]) for n in sorted(filled)]
    return Table(
        names.at(what) or "counts",
        {row.number: row.at(when) for row in data},
        {row.number: row.at(what) for row in data},
        [*others, _headings(rows, data)],
    )


def _headings(rows: Sequence[Row], data: Sequence[Row]) -> Labels:
    """For each row of data, the last line above it that has a single cell."""
    numbers, found, heading = {row.number for row in data}, {}, ""
    for row in rows:
        if row.number in numbers:
            found[row.number] = heading
        elif len(filled := [x for x in row.cells if x]) == 1:
            heading = filled[0]
    return Labels(HEADINGS, found)


class _Names(NamedTuple):
    """The header's cells, if there is one, over this many columns."""

    cells: Sequence[str]
    width: int

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def label(self, column: int) -> str:
        name = self.at(column)
        return quote(name) if len(self.matching(name)) == 1 else str(column + 1)

    def matching(self, name: str) -> list[int]:
        key = " ".join(name.casefold().split())
        return [n for n, cell in enumerate(self.cells) if cell and cell.casefold() == key]

    def choose(self, given: Column, kind: str, candidates: Sequence[int]) -> int:
        found = candidates if given is None else self.matching(str(given))
        if not found and str(given).isdecimal() and 1 <= int(str(given)) <= self.width:
            found = [int(str(given)) - 1]
        if len(found) == 1:
            return found[0]
        if given is None:
            problem = f"{'Several columns could hold' if found else 'No column holds'} the {kind}s."
        else:
            problem = f"{'Several columns are' if found else 'No column is'} named {given!r}."
        choices = found or candidates or range(self.width)
        raise TableError(problem, f"{kind}_column", either(map(self.label, choices)))


def _split(rows: Sequence[Row]) -> tuple[Row | None, Sequence[Row]]:
    """The header is the wordiest row above the first date with a number, or the last of such."""
    columns = _date_columns(rows)
    dated = (n for n, row in enumerate(rows) if any(is_date(row.at(c)) for c in columns))
    numbered = (n for n in dated if any(is_number(x) and not is_date(x) for x in rows[n].cells))
    if not columns:
        refuse_uncalculated((row.number, cell) for row in rows for cell in row.cells)
        raise TableError(
            "No cell holds a date, such as 2024-03-31. Dates must have a year, and cells must be "
            "separated by commas, semicolons or tabs. "
            f"Row {rows[:2][-1].number} begins with {quote(rows[:2][-1].cells[0])}."
        )
    if (first := next(numbered, None)) is None:
        raise TableError("No row has both a date and a count. Dates must run down a column.")
    width = len(rows[first].cells)

    def words(place: int) -> tuple[int, int]:
        cells = rows[place].cells[:width]
        is_data = any(map(is_date, cells)) or any(rows[place].at(c)[:1].isdigit() for c in columns)
        return 0 if is_data else sum(not (is_missing(x) or is_number(x)) for x in cells), place

    count, place = max(map(words, range(first)), default=(0, 0))
    if not count:
        return None, rows
    # Without a header, a title is the wordiest row.
    is_title = width > 1 and bool(rows[place].at(0)) and not any(rows[place].cells[1:])
    return None if is_title else rows[place], rows[place + 1 :]


def _align_header(header: Row, rows: Sequence[Row]) -> Row:
    """R's `write.table` gives the row numbers no cell in the header, which shifts every name."""
    first = header.at(0).casefold()
    is_named = not first or _NOT_A_COUNT.fullmatch(first) or _NUMBER.fullmatch(first)
    is_short = all(len(row.cells) == len(header.cells) + 1 for row in rows)
    if is_short and any(row.cells[-1] for row in rows) and all(x.at(0).isdecimal() for x in rows):
        when = _date_columns(rows)[0]
        is_left = "dat" in header.at(when - 1).casefold() if when else False
        if is_left or (_counts_rows(rows, 0) and not is_named):
            return Row(header.number, ["", *header.cells])
    return header


def _counts_rows(rows: Sequence[Row], column: int) -> bool:
    """Whether the column has consecutive numbers, in any order."""
    cells = (row.at(column) for row in rows)
    numbers = {int(x) for x in cells if x.isdecimal() and len(x) < 10}
    return len(numbers) == len(rows) == max(numbers) - min(numbers) + 1


def _date_columns(rows: Sequence[Row]) -> list[int]:
    sample = [*rows[:_SAMPLE], *rows[_SAMPLE:][-_SAMPLE:]]
    dates = Counter(n for row in sample for n, cell in enumerate(row.cells) if is_date(cell))
    return sorted(n for n, count in dates.items() if 2 * count > max(dates.values()))


def _count_columns(rows: Sequence[Row], names: _Names, when: int) -> list[int]:
    """The columns with a number, but for dates, row numbers and the parts of a date."""
    found: set[int] = set()
    for row in rows:
        found.update(n for n, cell in enumerate(row.cells) if n not in found and is_number(cell))
    found -= {when, *_date_columns(rows)}
    if len(found) > 1 and names.cells and not names.at(0):
        found.discard(0)  # the row numbers that pandas and R write
    found -= {
        n for n in found if _NUMBER.fullmatch(names.at(n).casefold()) and _counts_rows(rows, n)
    }
    return sorted(n for n in found if not _NOT_A_COUNT.fullmatch(names.at(n).casefold()))


def _refuse_extra_cells(header: Row | None, rows: Sequence[Row]) -> None:
    """An unquoted 1,234 among commas is two cells, of which the first would pass for the count."""
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    width = len(header.cells) if header else usual
    for row in rows:
        extra = row.cells[width:]
        if any(map(is_number, extra)) or (
            len(row.cells) > max(width, usual) and any(re.fullmatch(r"\d{3}", x) for x in row.cells)
        ):
            raise TableError(
                f"Row {row.number} has {len(row.cells)} cells, but the table has {width} columns. "
                "A number with a comma in it needs quotation marks."
            )


def _is_note_or_total(row: Row, header: Row | None, when: int, what: int) -> bool:
    """Whether the row is a note, a total or the header again."""
    label = row.at(when)
    if is_date(label) or label[:1].isdigit():
        return False
    is_note = bool(_NOTE.match(label or next(filter(None, row.cells))))
    if _FAILED_FORMULA.fullmatch(label) or is_date(label.lstrip("* ")):
        is_note = False
    return is_note or not is_number(row.at(what)) or (header is not None and row[1] == header[1])
