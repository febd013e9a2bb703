"""Reading a column of counts. The decimal mark is settled once, by the whole column."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping

from probgraph.experiments.tables.rows import UNCALCULATED, TableError, quote

MARKS = (".", ",")
_MISSING = {"", "-", "--", "\u2013", "\u2014", ".", "..", "...", "?", "missing", "nan", "none"}
_MISSING |= {"na", "n/a", "n.a.", "#n/a", "<na>", "null", "\\n"}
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


def is_number(cell: str) -> bool:
    """Whether the cell holds a number, or a formula that may give one."""
    return cell == UNCALCULATED or any(_value(cell, mark) is not None for mark in MARKS)


def read_numbers(
    cells: Mapping[int, str], decimal: str | None, usual: str | None, population: float | None
) -> dict[int, float]:
    """The count in each row, or NaN.

    The rows are in order of date. `usual` is the decimal mark that the file's form suggests.
    """
    filled = {row: cell for row, cell in cells.items() if not is_missing(cell)}
    mark = decimal or _decimal_mark(filled, usual)
    counts = dict.fromkeys(cells, math.nan)
    for row, cell in filled.items():
        if (value := _value(cell, mark)) is None:
            how = f" with {mark!r} as the decimal mark" if is_number(cell) else ""
            raise TableError(f"Row {row}: the count {quote(cell)} is not a number{how}.")
        if fault := _fault(value, population):
            raise TableError(f"Row {row}: the count {quote(cell)} is {fault}.")
        counts[row] = abs(value)  # of -0
    return counts


def _value(cell: str, decimal: str) -> float | None:
    match = _PATTERNS[decimal].fullmatch(cell) if len(cell) <= _MAX_LENGTH else None
    if match is None or not (match[2] or match[3]):
        return None
    sign, whole, fraction, exponent = match.groups("")
    digits = re.sub(r"\D", "", whole)
    return float(f"{'-' * (sign not in '+')}0{digits}.{fraction}0{exponent}")


def _fault(value: float, population: float | None) -> str | None:
    if value < 0:
        return "negative"
    if value > _MAX_COUNT:
        return "too large"
    if not value.is_integer():
        return "fractional, not a whole number"
    if population is not None and value > population:
        return f"above the population of {population:.12g}"
    return None


def _decimal_mark(cells: Mapping[int, str], usual: str | None) -> str:
    readings = {row: [_value(cell, mark) for mark in MARKS] for row, cell in cells.items()}
    for point, comma in readings.values():
        if (point is None) != (comma is None):
            return "." if comma is None else ","
    # What is left is of the form 1,234, whose mark could be either kind.
    unclear = {row: x for row, x in readings.items() if x[0] != x[1]}
    if not unclear:
        return "."
    first = min(unclear)
    mark, other = MARKS if "." in cells[first] else MARKS[::-1]
    plain = [abs(x[0]) for row, x in readings.items() if row not in unclear and x[0] is not None]
    if all(mark in cells[row] for row in unclear):
        if plain:  # then no format gave every count three decimals
            least = min(abs(x[MARKS.index(other)] or 0) for x in unclear.values())
            # Weekly means such as 5.143, among whole ones, leap about if read as thousands.
            leaps = _roughness(cells, other) - _roughness(cells, mark) > math.log(_LEAP)
            if least <= _LEAP * max(plain) and not leaps and not mark == usual == ".":
                return other
        elif usual and all(cell.endswith("000") for cell in cells.values()) == (usual == mark):
            return usual
    raise TableError(
        f"Row {first}: the count {quote(cells[first])} is ambiguous, since {mark!r} could mark "
        "thousands or a fraction.",
        "decimal",
        f"{other!r} if it marks thousands, or else {mark!r}",
    )


def _roughness(cells: Mapping[int, str], decimal: str) -> float:
    """The sum of the steps from each count to the next, on a log scale."""
    logs = [math.log(abs(x)) for cell in cells.values() if (x := _value(cell, decimal))]
    return sum(abs(b - a) for a, b in itertools.pairwise(logs))
