"""Reading a column of counts. The decimal mark is settled once, by the whole column."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from probgraph.experiments.tables.rows import UNCALCULATED, TableError, quote

MARKS = (".", ",")
_MISSING = {"", "-", "--", "\u2013", "\u2014", ".", "..", "...", "?", "missing", "nan", "none"}
_MISSING |= {"na", "n/a", "n.a.", "#n/a", "<na>", "null", "\\n"}
_BOUND = re.compile(
    r"(?:(<|less than|under)|<=|\u2264|[01] ?(?:[-\u2013]|to)) ?([1-9]\d{0,2})", re.I
)
_WITHHELD = re.compile(r"\*+|\[?[cx]\]?|s|supp(ressed|\.)?|masked|redacted", re.I)
_MAX_LENGTH = 40
_MAX_COUNT = 2**53  # beyond which floats skip whole numbers
_LEAP = 100  # over the other counts, beyond which 2.500 is as likely a fraction as 2500


def _pattern(decimal: str) -> re.Pattern[str]:
    """Groups are of three digits, or of two before the last as in India."""
    group = f"[{',' if decimal == '.' else '.'} '\u2019]"
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}|\d+"
    return re.compile(rf"([-+\u2212]?)({whole})?(?:[{decimal}](\d*))?([eE][-+]?\d{{1,3}})?")


_PATTERNS = {mark: _pattern(mark) for mark in MARKS}


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


@functools.lru_cache(2**14)
def is_number(cell: str) -> bool:
    """Whether the cell holds a number, or a formula that may give one."""
    return cell == UNCALCULATED or any(parse_number(cell, mark) is not None for mark in MARKS)


def is_suppressed(cell: str) -> bool:
    return bool(_BOUND.fullmatch(cell) or _WITHHELD.fullmatch(cell))


def read_numbers(
    rows: Sequence[int],
    cells: Sequence[str],
    decimal: str | None,
    usual: str | None,
    suppressed_below: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The whole number in each cell, and the number that each suppressed one is below, or NaN.

    The cells are in order of place and date. `usual` is the decimal mark that the file's form
    suggests.
    """
    first_rows = dict(zip(reversed(cells), reversed(rows)))
    bounds = {
        x: _bound(row, x, suppressed_below) for x, row in first_rows.items() if is_suppressed(x)
    }
    values = {x: math.nan for x in first_rows if x in bounds or is_missing(x)}
    filled = [x for x in reversed(first_rows) if x not in values]
    if decimal is None and not all(map(str.isdecimal, filled)):
        decimal = _decimal_mark([x for x in cells if x not in values], first_rows, usual)
    for cell in sorted(filled, key=first_rows.__getitem__):
        values[cell] = _whole_number(first_rows[cell], cell, decimal or ".")
    below = [bounds.get(x, math.nan) for x in cells] if bounds else np.full(len(cells), math.nan)
    return np.array([values[x] for x in cells], float), np.array(below, float)


def _bound(row: int, cell: str, suppressed_below: int | None) -> float:
    if match := _BOUND.fullmatch(cell):
        return int(match[2]) + (not match[1])
    if suppressed_below is None:
        raise TableError(
            f"Row {row}: the count {quote(cell)} is not a number, and may be suppressed.",
            "suppressed_below",
            "the least count that the file shows, such as 5",
            guess={"suppressed_below": 5},
        )
    return suppressed_below


def _whole_number(row: int, cell: str, mark: str) -> float:
    if (value := parse_number(cell, mark)) is None:
        fault = "not a number" + f" with {mark!r} as the decimal mark" * is_number(cell)
    elif abs(value) > _MAX_COUNT:
        fault = "too large"
    elif not value.is_integer():
        fault = "fractional, not a whole number"
    else:
        return value + 0.0  # which turns -0 into 0
    raise TableError(f"Row {row}: the count {quote(cell)} is {fault}.")


@functools.lru_cache(2**14)
def parse_number(cell: str, decimal: str) -> float | None:
    """The number in a cell, or None if it holds none with this decimal mark."""
    match = _PATTERNS[decimal].fullmatch(cell) if len(cell) <= _MAX_LENGTH else None
    if match is None or not (match[2] or match[3]):
        return None
    sign, whole, fraction, exponent = match.groups("")
    digits = re.sub(r"\D", "", whole)
    return float(f"{'-' * (sign not in '+')}0{digits}.{fraction}0{exponent}")


def mark_shown(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that is a number with only one of them, if any is."""
    for cell in dict.fromkeys(cells):
        point, comma = (parse_number(cell, mark) for mark in MARKS)
        if (point is None) != (comma is None):
            return "." if comma is None else ","
    return None


def _decimal_mark(cells: Sequence[str], rows: Mapping[str, int], usual: str | None) -> str:
    if shown := mark_shown(cells):
        return shown
    readings = {cell: [parse_number(cell, mark) for mark in MARKS] for cell in dict.fromkeys(cells)}
    # What is left is of the form 1,234, whose mark could be either kind.
    unclear = {cell: x for cell, x in readings.items() if x[0] != x[1]}
    if not unclear:
        return "."
    first = min(unclear, key=rows.__getitem__)
    mark, other = MARKS if "." in first else MARKS[::-1]
    plain = [abs(x[0]) for cell, x in readings.items() if cell not in unclear and x[0] is not None]
    if all(mark in cell for cell in unclear):
        if plain:  # then no format gave every count three decimals
            least = min(abs(x[MARKS.index(other)] or 0) for x in unclear.values())
            # Weekly means such as 5.143, among whole ones, leap about if read as thousands.
            leaps = _roughness(cells, other) - _roughness(cells, mark) > math.log(_LEAP)
            if least <= _LEAP * max(plain) and not leaps and not mark == usual == ".":
                return other
        elif usual and all(cell.endswith("000") for cell in cells) == (usual == mark):
            return usual
    raise TableError(
        f"Row {rows[first]}: the count {quote(first)} is ambiguous, since {mark!r} could mark "
        "thousands or a fraction.",
        "decimal",
        f"{other!r} if it marks thousands, or else {mark!r}",
        guess={"decimal": other},
    )


def _roughness(cells: Sequence[str], decimal: str) -> float:
    """The sum of the steps from each count to the next, on a log scale."""
    logs = [math.log(abs(x)) for cell in cells if (x := parse_number(cell, decimal))]
    return sum(abs(b - a) for a, b in itertools.pairwise(logs))
