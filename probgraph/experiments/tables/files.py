"""Reading a text file or an xlsx workbook into rows of text cells."""

from __future__ import annotations

import csv
import datetime
import functools
import io
import itertools
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from probgraph.core.runtime.thread_warnings import ignoring_warnings
from probgraph.experiments.tables.dates import is_date
from probgraph.experiments.tables.rows import UNCALCULATED, Row, TableError, either, quote
from probgraph.imports import importing

MAX_BYTES = 50_000_000
MAX_ROWS = 500_000  # 1,000 days of 400 districts are 400,000
MAX_CELLS = 5_000_000
# Latin-1 takes any bytes, so the digits of a file in another Windows code page are still read.
ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1",
)  # fmt: skip

# Each separator, with the decimal mark of the places where it is usual.
_SEPARATORS = {"\t": None, ";": ",", ",": ".", "|": None}
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_SAMPLE = 200  # the rows that settle the separator and the sheet
_END = "\0end"
_UNTIDY = re.compile(r"[^!-&(-<>-~](?:(?<! )|(?<![^|] )|(?![^ |]))")  # all but an inner space


class Grid(NamedTuple):
    rows: list[Row]  # none of them empty
    usual_decimal: str | None


class Sought(NamedTuple):
    """What the table holds, by which its sheet and its separator are told.

    Attributes:
        score: How much of that some rows have, or 0 for none.
    """

    name: str
    score: Callable[[Iterable[Row]], int]


def count_dated(rows: Iterable[Row]) -> int:
    """How many of the first rows have a date and another cell."""
    sample = itertools.islice(rows, _SAMPLE)
    return sum(len(row.cells) > 1 and any(map(is_date, row.cells[:_SAMPLE])) for row in sample)


_DATES = Sought("dates", count_dated)


def read_grid(
    path: Path, sheet: str | int | None, encoding: str | None, sought: Sought = _DATES
) -> Grid:
    """The rows of a workbook or a text file, which is told by its content and not by its name."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TableError(f"It is larger than the limit of {MAX_BYTES // 10**6} MB.")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise TableError("It is an old or a locked Excel file. Save it as xlsx or CSV.")
    if content.startswith(b"PK\x03\x04"):
        return Grid(read_workbook(content, sheet, sought), None)
    if sheet is not None:
        raise TableError(f"It is a text file, so it has no sheet {sheet!r}.")
    text = _decode(content, encoding)
    used = [x for x in _SEPARATORS if x in text] or [","]
    separator = max(used, key=lambda x: _plausibility(text, x, sought))
    return Grid(within_limits(_text_rows(text, separator)), _SEPARATORS[separator])


def find_files(files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The tables in a folder, or the files that match a glob pattern, or those of a list."""
    if not isinstance(files, str | os.PathLike):
        return [Path(x).expanduser() for x in files]
    path = Path(files).expanduser()
    if path.exists():
        found = [x for x in path.glob("*") if x.suffix.lower() in _SUFFIXES] or [path]
    else:  # the folders that exist may have brackets in their names
        folder = next(x for x in path.parents if x.is_dir())
        found = list(folder.glob(str(path.relative_to(folder))))
    # Hidden files include the locks of spreadsheets that are open.
    if not (found := sorted(x for x in found if x.is_file() and x.name[0] not in ".~")):
        raise FileNotFoundError(f"There are no tables at {path}.")
    return found


def _plausibility(text: str, separator: str, sought: Sought) -> tuple[int, int, int]:
    """How much of what is sought a separator gives, how many rows of one width, and its count."""
    sample = list(itertools.islice(_records(text, separator), _SAMPLE))
    widths = Counter(len(row.cells) for row in sample if len(row.cells) > 1)
    return sought.score(sample), max(widths.values(), default=0), text.count(separator)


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


def clean_row(number: int, cells: Sequence[str]) -> Row | None:
    """The row, unless it is empty."""
    if _UNTIDY.search("|".join(cells)):
        cells = [cell if cell.isalnum() else clean_cell(cell) for cell in cells]
    return Row(number, cells) if any(cells) else None


@functools.lru_cache(2**14)
def clean_cell(cell: str) -> str:
    """The cell without stray spaces, invisible marks, or a spreadsheet's text wrappers."""
    text = " ".join(re.sub("[\ufeff\u200b\u200e\u200f\x1a]", "", cell).split())
    text = unicodedata.normalize("NFC", text)
    wrapped = re.fullmatch(r"""="(.*)"|'(.*?)'?""", text)
    return text if wrapped is None else wrapped[1] or wrapped[2] or ""


def within_limits(rows: Iterable[Row]) -> list[Row]:
    kept: list[Row] = []
    cells = 0
    for row in rows:
        kept.append(row)
        cells += len(row.cells)
        if len(kept) > MAX_ROWS or cells > MAX_CELLS:
            raise TableError(f"It is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells.")
    return kept


# Workbooks


MAX_UNPACKED_BYTES = 50_000_000  # a workbook is a zip archive

_TRUE, _FALSE = ("1", "true"), ("0", "false")
_SUM_OF_NUMBERS = re.compile(r"[-+]?\d{1,15}([-+]\d{1,15})*")


def read_workbook(content: bytes, sheet: str | int | None, sought: Sought) -> list[Row]:
    """The rows of the sheet that is named, or else of the one that holds what is sought."""
    with importing:
        from openpyxl.reader.excel import ExcelReader
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                limit = MAX_UNPACKED_BYTES // 10**6
                raise TableError(f"Unpacked, it is larger than the limit of {limit} MB.")
        with ignoring_warnings():  # they concern styles and drawings
            reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True)
            reader.read()
            pages = {page.title: page for page in reader.wb.worksheets}
            for page in pages.values():
                page.reset_dimensions()  # some programs record too few rows
            likely = [name for name, x in pages.items() if sought.score(_rows(x.values))]
            name = _sheet_name(list(pages), likely, sheet, sought.name)
            return within_limits(_rows(pages[name].values, _uncalculated(reader, name)))
    except TableError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise TableError(f"It is not a whole xlsx workbook ({error}).") from error


def _sheet_name(names: list[str], likely: list[str], sheet: str | int | None, what: str) -> str:
    if sheet is None:
        if len(likely) > 1:
            choices, guess = either(map(quote, likely)), {"sheet": likely[0]}
            raise TableError(f"Several sheets hold {what}.", "sheet", choices, guess=guess)
        return (likely or names)[0]
    for name in names:
        if name.strip().casefold() == str(sheet).strip().casefold():
            return name
    if isinstance(sheet, int) and 1 <= sheet <= len(names):
        return names[sheet - 1]
    raise TableError(f"It has no sheet {sheet!r}.", "sheet", either(map(quote, names)))


def _rows(
    values: Iterable[Sequence[object]], uncalculated: Collection[tuple[int, int]] = ()
) -> Iterator[Row]:
    marked = {row for row, _ in uncalculated}
    for number, cells in enumerate(values, 1):
        if number in marked:
            cells = [
                UNCALCULATED if (number, n) in uncalculated else x for n, x in enumerate(cells, 1)
            ]
        if any(x is not None for x in cells) and (row := clean_row(number, [*map(_text, cells)])):
            yield row


def _text(value: object) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()[:10]
    if isinstance(value, float):
        # A fourth decimal keeps 1.234 from looking like a number with a thousands separator.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", f"{value:.15g}")
    return "" if value is None else str(value)


def _uncalculated(reader: Any, name: str) -> set[tuple[int, int]]:
    """The row and column, from 1, of each formula in a sheet whose result is not stored.

    This reads the XML, since openpyxl gives the same None for no result and for empty text, and
    reports `fullCalcOnLoad` as true in a workbook that does not set it.
    """
    with importing:
        from openpyxl.utils import coordinate_to_tuple
    part = next(rel.target for sheet, rel in reader.parser.find_sheets() if sheet.name == name)
    if not re.search(rb"[<:]f[\s/>]", xml := reader.archive.read(part)):
        return set()
    book = ElementTree.fromstring(reader.archive.read(reader.parser.workbook_part_name))
    settings = next((x.attrib for x in book.iterfind("{*}calcPr")), {})
    found, results, row = set(), {}, 0
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        if element.tag.endswith("}row"):
            row, column = int(float(element.get("r", row + 1))), 0
            for cell in element.iterfind("{*}c"):
                column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
                if _lacks_result(cell, settings):
                    found.add((row, column))
                elif cell.find("{*}f") is not None:
                    results[row, column] = cell.findtext("{*}v")
            element.clear()
    # LibreOffice opens and saves a program's workbook without calculating it, zeros and all.
    is_libreoffice = "iterateCount" in settings and "calcId" not in settings
    are_all_zero = len(results) > 1 and set(results.values()) == {"0"}
    return found | set(results) if is_libreoffice and are_all_zero else found


def _lacks_result(cell: ElementTree.Element, settings: Mapping[str, str]) -> bool:
    """Programs that write formulas but cannot calculate them store nothing, or else 0.

    They ask for a calculation on loading, a request that a spreadsheet drops when it saves.
    """
    formula, stored = cell.findtext("{*}f"), cell.findtext("{*}v")
    if formula is None:
        return False
    if not stored:
        is_text = cell.find("{*}is") is not None or (stored == "" and cell.get("t") == "str")
        return not is_text
    is_zero = cell.get("t", "n") in ("n", "str") and not stored.strip("0.")
    if is_zero and _SUM_OF_NUMBERS.fullmatch(terms := formula.replace(" ", "")):
        return sum(map(int, re.findall(r"[-+]?\d+", terms))) != 0
    is_stale = settings.get("calcCompleted") in _FALSE
    return is_stale or (is_zero and settings.get("fullCalcOnLoad") in _TRUE)
