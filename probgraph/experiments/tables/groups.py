"""Choosing the rows of one place, or other group, from a table that holds several."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import date

from probgraph.experiments.tables.dates import is_date, month_named
from probgraph.experiments.tables.layout import HEADINGS, Labels
from probgraph.experiments.tables.numbers import is_missing, is_number
from probgraph.experiments.tables.rows import UNCALCULATED, TableError, either, quote
from probgraph.models.epidemics.incidence import normalize_name

Place = str | int | Sequence[str | int] | None

ANY = "any"

# The names of columns that hold places, even as numbers, and of those that only describe a row.
_PLACE = re.compile(
    r"\b(place|location|loc|geo|regione?|state|country|county|province|district|area|city|town|site"
    r"|ward|facility|group|municipality|zip|postcode|plz|fips|iso|(bundes)?land|(land)?kreis|ort"
    r"|(hospital|school)(?= (id|code)))\b"
)
_REMARK = re.compile(
    r"note|comment|remark|bemerk|status|source|quelle|url|flag|quality|method|\bby\b|holiday"
    r"|phase|period|wave|stage|season|quarter|\bday|day\b|\bdow\b|week|woche|month|year|time"
    r"|weather|lockdown|intervention|measure|policy|level|trend|activity|intensity|alert|dominant"
)
_REMARKS = re.compile(
    r"yes|no|y|n|true|false|ok|final|provisional|preliminary|revised|estimated|week(day|end)"
    r"|(very )?(low|high)|minimal|moderate|medium|(in|de)creasing|stable|(in)?complete"
    r"|[\d.,<>+ -]+ ?%|\d{4}[-/ ]?[wq]?\d\d?|(w|q|week|kw) ?\d\d?"
)


def choose_rows(columns: Sequence[Labels], dates: Mapping[int, date], place: Place) -> list[int]:
    """The rows of the place that is named. They must not be those of several places."""
    rows, is_checked = list(dates), True
    columns = [
        _fill_merged_cells(x, dates)
        for x in columns
        if _is_place(x) or len(x.cells) >= len(rows) / 2
    ]
    given = [] if place is None else [place] if isinstance(place, str | int) else list(place)
    for text in map(str, given):
        found = _matching(columns, rows, text)
        if text.casefold() == ANY and not found:
            is_checked = False
        elif len({tuple(x) for x in found.values()}) == 1:
            rows = next(iter(found.values()))
        elif found:
            choices = either(quote(f"{name}={text}") for name in found)
            raise TableError(f"Several columns hold {text!r}.", "place", choices)
        else:
            known = [x for x in columns if _is_place(x) or _is_grouping(x, rows, dates)]
            choices = either(quote(value) for x in known for value in _values(x, rows))
            raise TableError(f"No row is of {text!r}.", "place", choices or "a cell's text")
    for column in columns if is_checked else ():
        if _is_grouping(column, rows, dates):
            values = [quote(x) for x in _values(column, rows)]
            where = HEADINGS if column.name == HEADINGS else f"the column {quote(column.name)}"
            choices = f"a list that adds {either(values)}" if given else either(values)
            if len({dates[row] for row in rows}) == len(rows):
                choices += f", or to {ANY!r} if the rows are one series"
            problem = f"Going by {where}, it holds the series of {len(values)} places or groups."
            raise TableError(problem, "place", choices)
    return rows


def shared_labels(columns: Sequence[Labels], rows: Collection[int]) -> list[str]:
    """The labels that all these rows share, such as their title or the name of their measure."""
    labels = ({column.cells.get(row, "") for row in rows} for column in columns)
    return [x.pop() for x in labels if len(x) == 1]


def _matching(columns: Sequence[Labels], rows: list[int], text: str) -> dict[str, list[int]]:
    """By column, the rows with this text. As `column=text` it is sought in one column."""
    found, key = {}, " ".join(text.casefold().split())
    for name, cells in columns:
        wanted = _plain(key.removeprefix(f"{name.casefold()}="))
        if matches := [row for row in rows if _plain(cells[row]) == wanted]:
            found[name] = matches
    # A code such as 13 may also turn up in a column of other counts.
    return {x.name: found[x.name] for x in columns if x.name in found and _is_place(x)} or found


def _plain(cell: str) -> str:
    return cell.lstrip("0") or "0" if cell.isdecimal() else cell.casefold()


def _is_place(column: Labels) -> bool:
    words = normalize_name(column.name)
    rest, count = _PLACE.subn("", words)
    return count > 0 and set(rest.split()) <= {"id", "code", "name"}


def _is_grouping(column: Labels, rows: Collection[int], dates: Mapping[int, date]) -> bool:
    """Whether the column divides these rows into series, rather than saying more of each."""
    values = _values(column, rows)
    if len(values) < 2 or _is_single_typo(column, rows):
        return False
    if column.name == HEADINGS:  # those of months, and notes, divide one series into stretches
        return _overlap(column, rows, dates)
    is_repeated = len(values) <= len(rows) / 2
    if _is_place(column):
        return is_repeated or not any(map(is_number, values))
    has_gaps = any(is_missing(column.cells[row]) for row in rows)
    words = normalize_name(column.name)
    if has_gaps or not is_repeated or (_REMARK.search(words) and not _PLACE.search(words)):
        return False
    by_weekday = {(_plain(column.cells[row]), dates[row].weekday()) for row in rows}
    is_weekday = len(values) == len(by_weekday) == len({day for _, day in by_weekday}) >= 5
    return not (is_weekday or all(map(_is_remark, values)))


def _is_single_typo(column: Labels, rows: Collection[int]) -> bool:
    """Whether all rows have one label, though in a single row it has stray text around it."""
    (usual, count), (odd, _), *_ = Counter(_plain(column.cells[x]) for x in rows).most_common()
    return count == len(rows) - 1 > 1 and usual in odd and not is_number(odd)


def _is_remark(cell: str) -> bool:
    text = cell.casefold()
    is_month = len(word := text.rstrip(" .-0123456789")) >= 3 and month_named(word)
    return bool(is_number(cell) or is_date(cell) or is_month or _REMARKS.fullmatch(text))


def _overlap(column: Labels, rows: Collection[int], dates: Mapping[int, date]) -> bool:
    """Whether, in order of date, the rows come back to a label that they had left."""
    labels = [column.cells[row] for row in sorted(rows, key=dates.__getitem__)]
    return sum(a != b for a, b in itertools.pairwise(labels)) >= len(set(labels))


def _values(column: Labels, rows: Collection[int]) -> list[str]:
    """The distinct labels, whatever their letter case."""
    cells = [column.cells[row] for row in rows]
    # A country's own rows have no province. A single empty cell is more likely an oversight.
    ignored = {UNCALCULATED} if _is_place(column) and cells.count("") > 1 else {UNCALCULATED, ""}
    return list({_plain(x): x for x in cells if x not in ignored}.values())


def _fill_merged_cells(column: Labels, dates: Mapping[int, date]) -> Labels:
    """The column with a cell for every row, where a merged cell fills only its first.

    Cells are taken to be merged unless a place is written out on two successive dates.
    """
    following = dict(itertools.pairwise(sorted(set(dates.values()))))
    written = {(cell, dates[row]) for row, cell in column.cells.items()}
    is_written_out = any((cell, following.get(day)) in written for cell, day in written)
    is_merged, cells, last = _is_place(column) and not is_written_out, {}, ""
    for row in dates:
        cells[row] = last = column.cells.get(row, last if is_merged else "")
    return column._replace(cells=cells)
