"""Finding the table among a file's rows: its header, its columns and the rows of data."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from probgraph.experiments.tables.dates import is_date
from probgraph.experiments.tables.numbers import is_missing, is_number, is_suppressed
from probgraph.experiments.tables.options import ALL, Column, Options
from probgraph.experiments.tables.rows import Row, TableError, either, quote, refuse_uncalculated
from probgraph.experiments.tables.weeks import WEEK_NAME, YEAR_NAME, is_week
from probgraph.models.epidemics.incidence import normalize_name
from probgraph.models.surveillance.table import delay_columns

HEADINGS = "the headings between its rows"

_SAMPLE = 200  # the rows that settle where the dates are
_NOT_A_COUNT = re.compile(r"id|index|row|day|(epi ?)?week|month|year|population|unnamed: 0")
_NUMBER = re.compile(r"#|no\.?|x")  # of the row, or of cases
_LIKELY_COUNT = re.compile(r"value|count\b|cases", re.I)
_DELAY = re.compile(r"((value|delay|lag|d)[ _.]?)?0+ ?[wd]?", re.I)  # a triangle's first column
_REPORTED = re.compile(r"report|as.?of|issue|version|publi|release|snapshot|vintage", re.I)
FAILED_FORMULA = re.compile(r"#(#+|n/a|[a-z/0]+[!?])", re.I)  # as a spreadsheet shows one
NOTE = re.compile(r"[#*]|((grand )?totale?s?|sum(me)?|gesamt|sources?|notes?)\b|\D+:", re.I)


class Labels(NamedTuple):
    """A column's name, and its text by row number."""

    name: str
    cells: dict[int, str]


class Table(NamedTuple):
    """The text of the columns, by row number.

    Attributes:
        counts: By name, one column of counts, or one for each place, or one for each delay.
        has_delays: Whether those columns are the delays of a reporting triangle.
        group: The column of places, if the options name one.
        reported: The column of the dates on which the counts were reported, likewise.
    """

    dates: Labels
    counts: dict[str, dict[int, str]]
    has_delays: bool
    group: Labels | None
    reported: Labels | None
    others: list[Labels]


def find_table(rows: Sequence[Row], options: Options) -> Table:
    """Titles, notes and totals are left out, but never a row that may hold a day's count."""
    if not rows:
        raise TableError("It is empty.")
    header, body = _split(rows)
    dated = [row for row in body if any(map(is_date, row.cells))]
    header = header and align_header(header, dated)
    _refuse_extra_cells(header, dated)
    names = Names(header.cells if header else [], max(len(row.cells) for row in dated))
    group, reported = (
        None if given is None else names.choose(given, kind, [])
        for given, kind in ((options.group_column, "group"), (options.report_column, "report"))
    )
    when = _choose_dates(dated, names, options, reported)
    whats, has_delays = _choose_counts(dated, names, options, {when, group, reported})
    if when in whats:
        raise TableError(f"The column {names.label(when)} cannot hold both dates and counts.")
    data = [row for row in body if not _is_note_or_total(row, header, when, whats[0])]
    numbers = [row.number for row in data]
    padded = ([*row.cells, *[""] * (names.width - len(row.cells))] for row in data)
    columns = [
        Labels(names.at(n) or str(n + 1), dict(zip(numbers, cells)))
        for n, cells in enumerate(zip(*padded))
    ]
    counts = {names.at(n) or "counts": columns[n].cells for n in whats}
    if len(counts) < len(whats):
        raise TableError("Each column of counts needs a name of its own.")
    others = [x for n, x in enumerate(columns) if n not in (when, reported, *whats)]
    return Table(
        columns[when],
        counts,
        has_delays,
        None if group is None else columns[group],
        None if reported is None else columns[reported],
        [*others, _headings(rows, data)],
    )


def _choose_dates(rows: Sequence[Row], names: Names, options: Options, reported: int | None) -> int:
    found = [n for n in _date_columns(rows) if n != reported]
    found = [n for n in found if not is_week(rows[0].at(n))] or found
    reports = [n for n in found if _REPORTED.search(names.at(n))]
    if options.many and options.date_column is None and len(found) == 2 and len(reports) == 1:
        raise TableError(
            "Several columns could hold the dates.",
            *("date_column", either(map(names.label, found))),
            *("report_column", f"{names.label(reports[0])} if it says when a count was reported"),
            guess={"report_column": reports[0] + 1},
        )
    return names.choose(options.date_column, "date", found)


def _choose_counts(
    rows: Sequence[Row], names: Names, options: Options, taken: set[int | None]
) -> tuple[list[int], bool]:
    """The columns of counts, and whether they are the delays of a reporting triangle."""
    given = options.count_column
    if given is not None and len(named := names.matching(str(given))) == 1:
        return named, False
    found = [n for n in _count_columns(rows, names) if n not in taken]
    if options.many and given == ALL:
        suppressed = {n for row in rows for n, x in enumerate(row.cells) if is_suppressed(x)}
        # "ID" is Idaho, unless it numbers the rows.
        idaho = {n for n in names.matching("id") if n > 0 and not _counts_rows(rows, n)}
        if places := sorted({*found, *suppressed, *idaho} - taken):
            return places, False
    delays = delay_columns(names.cells)
    if options.many and given is None and delays and _DELAY.fullmatch(delays[0]):
        return [names.cells.index(name) for name in delays], True
    found.sort(key=lambda n: not _LIKELY_COUNT.search(names.at(n)))
    wide = f", or to {ALL!r} if each is a place" * (options.many and options.group_column is None)
    return [names.choose(given, "count", found, wide)], False


def _headings(rows: Sequence[Row], data: Sequence[Row]) -> Labels:
    """For each row of data, the last line above it that has a single cell."""
    numbers, found, heading = {row.number for row in data}, {}, ""
    for row in rows:
        if row.number in numbers:
            found[row.number] = heading
        elif len(filled := [x for x in row.cells if x]) == 1:
            heading = filled[0]
    return Labels(HEADINGS, found)


class Names(NamedTuple):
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

    def choose(self, given: Column, kind: str, candidates: Sequence[int], also: str = "") -> int:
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
        option, labels = f"{kind}_column", either(map(self.label, choices))
        guess = {option: choices[0] + 1} if found or candidates else None
        raise TableError(problem, option, labels + also * (len(found) > 1), guess=guess)


def _split(rows: Sequence[Row]) -> tuple[Row | None, Sequence[Row]]:
    """The header is the wordiest row above the first date with a number, or the last of such."""
    columns = _date_columns(rows)
    dated = (n for n, row in enumerate(rows) if any(is_date(row.at(c)) for c in columns))
    numbered = (n for n in dated if any(is_number(x) and not is_date(x) for x in rows[n].cells))
    if not columns:
        refuse_uncalculated((row.number, cell) for row in rows for cell in row.cells)
        raise TableError(
            "No cell holds a date, such as 2024-03-31. Dates must have a year, and cells must be "
            "separated by commas, semicolons or tabs. Name the column if its dates are numbers. "
            f"Row {rows[:2][-1].number} begins with {quote(rows[:2][-1].cells[0])}."
        )
    if (first := next(numbered, None)) is None:
        raise TableError("No row has both a date and a count.")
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


def align_header(header: Row, rows: Sequence[Row]) -> Row:
    """R's `write.table` gives the row numbers no cell in the header, which shifts every name."""
    first = header.at(0).casefold()
    is_named = not first or _NOT_A_COUNT.fullmatch(first) or _NUMBER.fullmatch(first)
    is_short = all(len(row.cells) == len(header.cells) + 1 for row in rows)
    if is_short and any(row.cells[-1] for row in rows) and all(x.at(0).isdecimal() for x in rows):
        when = min(_date_columns(rows), default=0)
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


def _count_columns(rows: Sequence[Row], names: Names) -> list[int]:
    """The columns with a number, but for dates, row numbers and the parts of a date."""
    found = {n for n in range(names.width) if any(is_number(row.at(n)) for row in rows)}
    found -= set(_date_columns(rows))
    if any(is_week(cell) for cell in rows[0].cells):
        words = {n: normalize_name(names.at(n)) for n in found}
        found -= {
            n for n in found if YEAR_NAME.fullmatch(words[n]) or WEEK_NAME.fullmatch(words[n])
        }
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
        if extra and (
            any(map(is_number, extra))
            or (
                len(row.cells) > max(width, usual)
                and any(re.fullmatch(r"\d{3}", x) for x in row.cells)
            )
        ):
            raise TableError(
                f"Row {row.number} has {len(row.cells)} cells, but the table has {width} columns. "
                "A number with a comma in it needs quotation marks."
            )


def _is_note_or_total(row: Row, header: Row | None, when: int, what: int) -> bool:
    """Whether the row is a note, a total or the header again."""
    label = row.at(when)
    if is_date(label):
        return label[0].isalpha() and is_week(label) and sum(map(bool, row.cells)) == 1  # a heading
    if label[:1].isdigit():  # a row of totals may add up the weeks' numbers too
        return label.isdecimal() and bool(NOTE.match(next(filter(None, row.cells))))
    is_note = bool(NOTE.match(label or next(filter(None, row.cells))))
    if FAILED_FORMULA.fullmatch(label) or is_date(label.lstrip("* ")):
        is_note = False
    return is_note or not is_number(row.at(what)) or (header is not None and row[1] == header[1])
