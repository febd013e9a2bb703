"""What every step of the reader shares: rows of text cells, and the error that refuses a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

UNCALCULATED = "\0="  # stands for a formula whose result the workbook does not hold


class Row(NamedTuple):
    number: int  # as an editor or a spreadsheet shows it
    cells: Sequence[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def refuse_uncalculated(cells: Iterable[tuple[int, str]]) -> None:
    """Refuse a formula that has no stored result, among pairs of a row number and a cell."""
    for row, cell in cells:
        if cell == UNCALCULATED:
            raise TableError(
                f"Row {row} has a formula that was never calculated, so the workbook does not hold "
                "its result. Open it in a spreadsheet, recalculate all formulas (in LibreOffice by "
                "Ctrl+Shift+F9) and save it, or write values in place of formulas."
            )


# Errors


MAX_QUOTE = 40
MAX_LISTED = 8


class TableError(ValueError):
    """A table that cannot be read, or that could be read in more than one way.

    After the problem come an option that would settle it and its choices, and any other such pair.

    Attributes:
        option: The argument of `read_counts` or `read_table` that would settle it, if any.
        guess: Options with which to read on, only in order to find what else must be asked.
        others: What else must be asked.
    """

    def __init__(
        self, problem: str, *remedies: str, guess: Mapping[str, object] | None = None
    ) -> None:
        super().__init__(problem, *remedies)
        self.option = remedies[0] if remedies else None
        self.guess = guess
        self.others: list[TableError] = []

    def __str__(self) -> str:
        return format_error(self)


def format_error(error: TableError, key: Callable[[str], str] = str) -> str:
    """The message, for a caller that knows each option as `key(option)`."""
    problem, *remedies = error.args
    settings = [f"{key(name)} to {choices}" for name, choices in zip(remedies[::2], remedies[1::2])]
    advice = [f"Set {', or set '.join(settings)}."] if settings else []
    return " ".join([problem, *advice, *(format_error(other, key) for other in error.others)])


def quote(cell: str) -> str:
    return repr(cell if len(cell) <= MAX_QUOTE else cell[:MAX_QUOTE] + "…")


def either(choices: Iterable[str]) -> str:
    shown = list(islice(choices, MAX_LISTED + 1))
    return " or ".join(shown[:MAX_LISTED] + ["another"] * (len(shown) > MAX_LISTED))
