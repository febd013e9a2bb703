"""What is said of a table that cannot be read."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

LONGEST_QUOTE = 40
MOST_LISTED = 8


class TableError(ValueError):
    """A table that cannot be read, or that could be read in more than one way.

    Attributes:
        option: The argument of `read_counts` that would settle it, if any.
    """

    def __init__(self, problem: str, option: str | None = None, choices: str = "") -> None:
        super().__init__(problem, option, choices)
        self.option = option

    def __str__(self) -> str:
        return worded(self)


def worded(error: TableError, key: str | None = None) -> str:
    """The message, for a caller that may know the option as `key`."""
    problem, option, choices = error.args
    return f"{problem} Set {key or option} to {choices}." if option else str(problem)


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= LONGEST_QUOTE else cell[:LONGEST_QUOTE] + "…")


def either(choices: Iterable[str]) -> str:
    shown = list(islice(choices, MOST_LISTED + 1))
    return " or ".join(shown[:MOST_LISTED] + ["another"] * (len(shown) > MOST_LISTED))
