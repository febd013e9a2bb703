"""`TableError`, and helpers that word its messages."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

MAX_QUOTE = 40
MAX_LISTED = 8


class TableError(ValueError):
    """A table that cannot be read, or that could be read in more than one way.

    Attributes:
        option: The argument of `read_counts` that would settle it, if any.
    """

    def __init__(self, problem: str, option: str | None = None, choices: str = "") -> None:
        super().__init__(problem, option, choices)
        self.option = option

    def __str__(self) -> str:
        return format_error(self)


def format_error(error: TableError, key: str | None = None) -> str:
    """The message, for a caller that may know the option as `key`."""
    problem, option, choices = error.args
    return f"{problem} Set {key or option} to {choices}." if option else str(problem)


def quote(cell: str) -> str:
    return repr(cell if len(cell) <= MAX_QUOTE else cell[:MAX_QUOTE] + "…")


def either(choices: Iterable[str]) -> str:
    shown = list(islice(choices, MAX_LISTED + 1))
    return " or ".join(shown[:MAX_LISTED] + ["another"] * (len(shown) > MAX_LISTED))
