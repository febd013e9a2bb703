"""From a file's bytes to rows of text cells."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from probgraph.experiments.tables.dates import is_date
from probgraph.experiments.tables.errors import TableError, either, quoted

MOST_BYTES = 20_000_000
MOST_UNPACKED_BYTES = 50_000_000  # of a workbook, which is a zip archive
MOST_ROWS = 100_000  # a century of days is 36,525
MOST_CELLS = 2_000_000

# Each separator, with the decimal mark of the places where it is usual.
_SEPARATORS = {"\t": None, ";": ",", ",": ".", "|": None}
_SAMPLE = 200  # the rows that settle the separator and the sheet
_END = "\0end"


class Row(NamedTuple):
    number: int  # as an editor or a spreadsheet shows it
    cells: Sequence[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Grid(NamedTuple):
    rows: list[Row]  # none of them empty
    usual_decimal: str | None


def read_grid(path: Path, sheet: str | int | None, encoding: str | None) -> Grid:
    """The rows of a workbook or a text file, which is told by its content and not by its name."""
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise TableError(f"It is larger than the limit of {MOST_BYTES // 10**6} MB.")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise TableError("It is an old or a locked Excel file. Save it as xlsx or CSV.")
    if content.startswith(b"PK\x03\x04"):
        return Grid(_workbook_rows(content, sheet), None)
    if sheet is not None:
        raise TableError(f"It is a text file, so it has no sheet {sheet!r}.")
    text = _decoded(content, encoding)
    separator = max(_SEPARATORS, key=lambda x: (_dated_rows(_records(text, x)), text.count(x)))
    return Grid(_limited(_text_rows(text, separator)), _SEPARATORS[separator])


def _decoded(content: bytes, encoding: str | None) -> str:
    """Statistical detectors misjudge files that are nearly all digits, even valid UTF-8."""
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except (UnicodeError, LookupError) as error:
        if encoding:
            raise TableError(f"It is not text in {encoding}: {error}.") from None
        return content.decode("cp1252", "replace")  # digits are the same in every Windows code page


def _records(text: str, separator: str) -> Iterator[Row]:
    """Each record, numbered by its first line, and then one that marks the end."""
    lines = itertools.chain(io.StringIO(text, newline=""), [_END])
    reader, number = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if row := _row(number, cells):
                yield row
            number = reader.line_num + 1
    except csv.Error:  # a cell of over 128 kB
        yield Row(number, [])


def _text_rows(text: str, separator: str) -> Iterator[Row]:
    records = _records(text, separator)
    last = next(records)
    for row in records:
        yield last
        last = row
    if last.cells != [_END]:
        raise TableError(f"Row {last.number} has a quotation mark that is never closed.")


def _workbook_rows(content: bytes, sheet: str | int | None) -> list[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MOST_UNPACKED_BYTES:
                limit = MOST_UNPACKED_BYTES // 10**6
                raise TableError(f"Unpacked, it is larger than the limit of {limit} MB.")
        with warnings.catch_warnings(action="ignore"):  # they concern styles and drawings
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            for page in book.worksheets:
                page.reset_dimensions()  # some programs record too few rows
            pages = {page.title: page for page in book.worksheets}
            dated = [name for name, x in pages.items() if _dated_rows(_sheet_rows(x.values))]
            return _limited(_sheet_rows(pages[_sheet_name(list(pages), dated, sheet)].values))
    except TableError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise TableError(f"It is not a whole xlsx workbook ({error}).") from error


def _sheet_name(names: list[str], dated: list[str], sheet: str | int | None) -> str:
    if sheet is None:
        if len(dated) > 1:
            raise TableError("Several sheets hold dates.", "sheet", either(map(quoted, dated)))
        return (dated or names)[0]
    for name in names:
        if name.strip().casefold() == str(sheet).strip().casefold():
            return name
    if isinstance(sheet, int) and 1 <= sheet <= len(names):
        return names[sheet - 1]
    raise TableError(f"It has no sheet {sheet!r}.", "sheet", either(map(quoted, names)))


def _sheet_rows(values: Iterable[Sequence[object]]) -> Iterator[Row]:
    for number, cells in enumerate(values, 1):
        if any(x is not None for x in cells) and (row := _row(number, [*map(_text_of, cells)])):
            yield row


def _text_of(value: object) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()[:10]
    if isinstance(value, float):
        # A fourth decimal keeps 1.234 from looking like a number with a thousands separator.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", f"{value:.15g}")
    return "" if value is None else str(value)


def _row(number: int, cells: Sequence[str]) -> Row | None:
    cleaned = [cell and _cleaned(cell) for cell in cells]
    return Row(number, cleaned) if any(cleaned) else None


def _cleaned(cell: str) -> str:
    """Without stray spaces, invisible marks, and the wrappers that keep a spreadsheet's text."""
    text = " ".join(re.sub("[\ufeff\u200b\u200e\u200f\x1a]", "", cell).split())
    wrapped = re.fullmatch(r"""="(.*)"|'(.*?)'?""", text)
    return text if wrapped is None else wrapped[1] or wrapped[2] or ""


def _dated_rows(rows: Iterable[Row]) -> int:
    sample = itertools.islice(rows, _SAMPLE)
    return sum(len(row.cells) > 1 and any(map(is_date, row.cells[:_SAMPLE])) for row in sample)


def _limited(rows: Iterable[Row]) -> list[Row]:
    kept: list[Row] = []
    cells = 0
    for row in rows:
        kept.append(row)
        cells += len(row.cells)
        if len(kept) > MOST_ROWS or cells > MOST_CELLS:
            raise TableError(f"It is over the limit of {MOST_ROWS:,} rows or {MOST_CELLS:,} cells.")
    return kept
