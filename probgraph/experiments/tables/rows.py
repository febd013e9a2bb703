"""Rows of text cells, which is what a text file and a workbook both become."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from probgraph.experiments.tables.dates import is_date
from probgraph.experiments.tables.errors import TableError

MAX_ROWS = 100_000  # a century of days is 36,525
MAX_CELLS = 2_000_000
UNCALCULATED = "\0="  # stands for a formula whose result the workbook does not hold

_SAMPLE = 200  # the rows that settle the separator and the sheet


class Row(NamedTuple):
    number: int  # as an editor or a spreadsheet shows it
    cells: Sequence[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def clean_row(number: int, cells: Sequence[str]) -> Row | None:
    """The row, unless it is empty."""
    cleaned = [cell and _clean(cell) for cell in cells]
    return Row(number, cleaned) if any(cleaned) else None


def _clean(cell: str) -> str:
    """The cell without stray spaces, invisible marks, or a spreadsheet's text wrappers."""
    text = " ".join(re.sub("[\ufeff\u200b\u200e\u200f\x1a]", "", cell).split())
    wrapped = re.fullmatch(r"""="(.*)"|'(.*?)'?""", text)
    return text if wrapped is None else wrapped[1] or wrapped[2] or ""


def count_dated(rows: Iterable[Row]) -> int:
    """How many of the first rows have a date and another cell."""
    sample = itertools.islice(rows, _SAMPLE)
    return sum(len(row.cells) > 1 and any(map(is_date, row.cells[:_SAMPLE])) for row in sample)


def within_limits(rows: Iterable[Row]) -> list[Row]:
    kept: list[Row] = []
    cells = 0
    for row in rows:
        kept.append(row)
        cells += len(row.cells)
        if len(kept) > MAX_ROWS or cells > MAX_CELLS:
            raise TableError(f"It is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells.")
    return kept


def refuse_uncalculated(cells: Iterable[tuple[int, str]]) -> None:
    """Refuse a formula that has no stored result, among pairs of a row number and a cell."""
    for row, cell in cells:
        if cell == UNCALCULATED:
            raise TableError(
                f"Row {row} has a formula that was never calculated, so the workbook does not hold "
                "its result. Open it in a spreadsheet, recalculate all formulas (in LibreOffice by "
                "Ctrl+Shift+F9) and save it, or write values in place of formulas."
            )
