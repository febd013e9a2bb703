"""Reading named columns of numbers and labels from any table, as a regression needs them."""

from __future__ import annotations

import difflib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from probgraph.experiments.tables import layout
from probgraph.experiments.tables.dates import is_date
from probgraph.experiments.tables.files import Sought, clean_cell, read_grid
from probgraph.experiments.tables.numbers import (
    MARKS,
    is_missing,
    is_number,
    mark_shown,
    parse_number,
)
from probgraph.experiments.tables.rows import Row, TableError, either, quote, refuse_uncalculated
from probgraph.models.regression.tables import spelling

if TYPE_CHECKING:
    import pandas as pd

_SAMPLE = 200  # the rows among which the header is sought
# Among labels, "None" is one too, and so is a dash unless the others are numbers.
_NO_LABEL = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"}
_TRUTHS = {"false": 0, "true": 1}
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,14})([.,]0)?")
_NUMBER_AND_SIGN = re.compile(r"[-+(]?[$€£¥<>≤≥]? ?[-+]?\d[\d.,' ]*[$€£¥%]?\)?")
_TOTAL = re.compile(r"((grand )?totale?s?|sum(me)?|gesamt|mean|average):?", re.I)


class Columns(NamedTuple):
    """Part of a table.

    Attributes:
        frame: The columns, under the names that were asked for.
        rows: For each of its rows, the number that the file gives it.
        skipped: The rows under the header that are notes or totals.
    """

    frame: pd.DataFrame
    rows: list[int]
    skipped: list[Row]


def read_columns(
    path: Path,
    names: Sequence[str],
    labels: Collection[str] = (),
    *,
    sheet: str | int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Columns:
    """The named columns of a text table or a workbook. The first row to name them is the header.

    Args:
        labels: The columns that hold labels, however much those look like numbers.
    """
    import pandas as pd

    sought = Sought("those columns", functools.partial(_has_header, names))
    grid = read_grid(path, sheet, encoding, sought)
    header, body, skipped = _split(grid.rows, names)
    places = {name: _place(header, name) for name in names}
    cells = {name: {row.number: row.at(n) for row in body} for name, n in places.items()}
    refuse_uncalculated(pair for column in cells.values() for pair in column.items())
    measured = [name for name in names if name not in labels and _holds_numbers(name, cells[name])]
    shown = {name: mark_shown(cells[name].values()) for name in measured}
    agreed = {*filter(None, shown.values())}
    columns = {}
    for name, column in cells.items():
        if name in measured:
            mark = decimal or shown[name] or (min(agreed) if len(agreed) == 1 else None)
            mark = mark or _usual_mark(name, column, grid.usual_decimal)
            columns[name] = _numbers(name, column, mark)
        else:
            columns[name] = _labels(name, column)
    return Columns(pd.DataFrame(columns), [row.number for row in body], skipped)


# Rows


def _key(name: str) -> str:
    return clean_cell(name).casefold()


def _count_named(names: Sequence[str], row: Row) -> int:
    cells = {cell.casefold() for cell in row.cells}
    return sum(_key(name) in cells for name in names)


def _has_header(names: Sequence[str], rows: Iterable[Row]) -> bool:
    return any(_count_named(names, row) == len(names) for row in itertools.islice(rows, _SAMPLE))


def _place(header: Row, name: str) -> int:
    """The position of a column. Letter case counts only if it tells two columns apart."""
    found = [n for n, cell in enumerate(header.cells) if cell == clean_cell(name)]
    found = found or layout.Names(header.cells, len(header.cells)).matching(_key(name))
    if len(found) > 1:
        raise TableError(f"Several columns are named {name!r}.")
    if not found:
        others = [cell for cell in header.cells if cell]
        others = difflib.get_close_matches(name, others, 1) or others
        raise TableError(
            f"No column is named {name!r}. Did you mean {either(map(quote, others))}? In a "
            "formula, a name with spaces or signs goes in `back quotes`."
        )
    return found[0]


def _split(rows: Sequence[Row], names: Sequence[str]) -> tuple[Row, list[Row], list[Row]]:
    """The header, the rows of data, and the notes and totals among those."""
    if not rows:
        raise TableError("It is empty.")
    header = max(rows[:_SAMPLE], key=functools.partial(_count_named, names))
    if not _count_named(names, header):
        header = max(rows[:_SAMPLE], key=lambda row: len(_filled(row)))
    for name in names:
        _place(header, name)
    below = [row for row in rows if row.number > header.number and row.cells != header.cells]
    body = [row for row in below if not row.cells[0].startswith("# ")]
    openings = Counter(_filled(row)[0] for row in body)
    while body and _is_footer(body[-1], header, openings):
        body.pop()
    if not body:
        raise TableError("It has no rows under its header.")
    header, kept = layout.align_header(header, body), {row.number for row in body}
    width = len(header.cells)
    usual = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    for row in body:
        if any(row.cells[width:]) or (len(row.cells) > max(width, usual) and not row.at(width - 1)):
            raise TableError(
                f"Row {row.number} has {len(row.cells)} cells, but the header has {width}. A cell "
                "with a comma in it needs quotation marks."
            )
    return header, body, [row for row in below if row.number not in kept]


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def _is_footer(row: Row, header: Row, openings: Mapping[str, int]) -> bool:
    """Whether the last row is a note or a total. A label that other rows have too is neither."""
    first, *rest = _filled(row)
    if openings[first] > 1 or is_number(first) or is_missing(first):
        return False
    is_alone = not rest and bool(row.cells[0]) and len(_filled(header)) > 1
    is_note = bool(layout.NOTE.match(first)) and " " in first and not any(map(is_number, rest))
    return is_alone or is_note or bool(_TOTAL.fullmatch(first))


# Cells, each column's by row number


def _first_rows(cells: Mapping[int, str]) -> dict[str, int]:
    """Each distinct cell, in order, and the first row that has it."""
    found: dict[str, int] = {}
    for row, cell in cells.items():
        found.setdefault(cell, row)
    return found


def _holds_numbers(name: str, cells: Mapping[int, str]) -> bool:
    """Whether most of the values are numbers, so that the rest are mistakes and not labels."""
    values = [cell for cell in _first_rows(cells) if not is_missing(cell)]
    count = sum(is_number(x) or bool(_NUMBER_AND_SIGN.fullmatch(x)) for x in values)
    if 2 * len(dates := [x for x in values if not is_number(x) and is_date(x)]) > len(values):
        raise TableError(
            f"The column {name!r} holds dates, such as {quote(dates[0])}. Add a column that counts "
            f"them in some unit, or write C({name}) if each is a label."
        )
    return 2 * count > len(values)


def _usual_mark(name: str, cells: Mapping[int, str], usual: str | None) -> str:
    """The decimal mark where no cell shows it, as any with a mark is of the form 1,234."""
    rows = {cell: row for cell, row in _first_rows(cells).items() if is_number(cell)}
    unclear = [x for x in rows if len({parse_number(x, mark) for mark in MARKS}) > 1]
    # Beside numbers with no decimals at all, the mark may well be one of thousands.
    if not unclear or (usual and all(usual in cell for cell in rows if cell != "0")):
        return usual or "."
    mark, other = MARKS if "." in unclear[0] else MARKS[::-1]
    raise TableError(
        f"Row {rows[unclear[0]]}: {quote(unclear[0])} in the column {name!r} is ambiguous, since "
        f"{mark!r} could mark thousands or a fraction.",
        *("decimal", f"{other!r} if it marks thousands, or else {mark!r}"),
    )


def _numbers(name: str, cells: Mapping[int, str], mark: str) -> list[float]:
    values = {}
    for cell, row in _first_rows(cells).items():
        if (value := math.nan if is_missing(cell) else parse_number(cell, mark)) is None:
            remedy = f". Mend it, or write C({name}) if the column holds labels."
            fault = f" with {mark!r} as the decimal mark." if is_number(cell) else remedy
            raise TableError(
                f"Row {row}: {quote(cell)} in the column {name!r} is not a number{fault}"
            )
        values[cell] = value
    return [values[cell] for cell in cells.values()]


def _labels(name: str, cells: Mapping[int, str]) -> Any:
    """Labels as they are written. Any that are all numbers are put in their order as numbers."""
    import pandas as pd

    rows = {x: row for x, row in _first_rows(cells).items() if x.casefold() not in _NO_LABEL}
    if all(is_number(x) or is_missing(x) for x in rows) and any(map(is_number, rows)):
        rows = {x: row for x, row in rows.items() if x.isalpha() or not is_missing(x)}
    if all(x.casefold() in _TRUTHS for x in rows):
        return [_TRUTHS.get(cell.casefold(), math.nan) for cell in cells.values()]
    if all(map(_INTEGER.fullmatch, rows)):
        whole = {x: int(re.split("[.,]", x)[0]) for x in rows}
        return [whole.get(cell, math.nan) for cell in cells.values()]
    mark, meanings = mark_shown(rows) or ".", dict[float | str, str]()
    for cell, row in rows.items():
        if layout.FAILED_FORMULA.fullmatch(cell):
            raise TableError(f"Row {row}: the column {name!r} has the error {quote(cell)}.")
        if (twin := meanings.setdefault(_meaning(cell, mark), cell)) != cell:
            raise TableError(
                f"Rows {rows[twin]} and {row}: {quote(twin)} and {quote(cell)} in the column "
                f"{name!r} could be one label or two. Spell them alike, or else further apart."
            )
    are_numbers = all(isinstance(x, float) for x in meanings)
    levels = [meanings[x] for x in sorted(meanings)] if are_numbers else sorted(rows)
    return pd.Categorical([cell if cell in rows else None for cell in cells.values()], levels)


def _meaning(label: str, mark: str) -> float | str:
    number = parse_number(label, mark)
    return number if number is not None and abs(number) < 2**53 else spelling(label)
