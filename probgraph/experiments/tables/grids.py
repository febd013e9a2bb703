"""From a file's bytes to rows of text cells."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from probgraph.experiments.tables.errors import TableError
from probgraph.experiments.tables.rows import Row, clean_row, count_dated, within_limits
from probgraph.experiments.tables.workbooks import read_workbook

MAX_BYTES = 20_000_000
# Latin-1 takes any bytes, so the digits of a file in another Windows code page are still read.
ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1",
)  # fmt: skip

# Each separator, with the decimal mark of the places where it is usual.
_SEPARATORS = {"\t": None, ";": ",", ",": ".", "|": None}
_END = "\0end"


class Grid(NamedTuple):
    rows: list[Row]  # none of them empty
    usual_decimal: str | None


def read_grid(path: Path, sheet: str | int | None, encoding: str | None) -> Grid:
    """The rows of a workbook or a text file, which is told by its content and not by its name."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TableError(f"It is larger than the limit of {MAX_BYTES // 10**6} MB.")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise TableError("It is an old or a locked Excel file. Save it as xlsx or CSV.")
    if content.startswith(b"PK\x03\x04"):
        return Grid(read_workbook(content, sheet), None)
    if sheet is not None:
        raise TableError(f"It is a text file, so it has no sheet {sheet!r}.")
    text = _decode(content, encoding)
    separator = max(_SEPARATORS, key=lambda x: (count_dated(_records(text, x)), text.count(x)))
    return Grid(within_limits(_text_rows(text, separator)), _SEPARATORS[separator])


def _decode(content: bytes, encoding: str | None) -> str:
    import chardet

    name = (
        encoding
        or chardet.detect(content, max_bytes=MAX_BYTES, include_encodings=ENCODINGS)["encoding"]
    )
    if name is None:
        raise TableError("It does not seem to be text.", "encoding", "its encoding if it is")
    try:
        return content.decode(name)
    except (UnicodeError, LookupError) as error:
        raise TableError(f"It is not text in {name}: {error}.", "encoding", "another") from None


def _records(text: str, separator: str) -> Iterator[Row]:
    """Each record, numbered by its first line, and then one that marks the end."""
    lines = itertools.chain(io.StringIO(text, newline=""), [_END])
    reader, number = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if row := clean_row(number, cells):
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
