"""What is said of a table that cannot be read."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

LONGEST_QUOTE = 40
MOST_LISTED = 8


class TableError(ValueError):
    """A table that cannot be read, or that could be read in more than one way.

    Attributes:
        problem: The cause, with the row if there is one.
        option: The argument of `read_counts` that would settle it, if any.
        choices: What that argument may be set to.
    """

    def __init__(self, problem: str, option: str | None = None, choices: str = "") -> None:
        super().__init__(problem, option, choices)
        self.problem, self.option, self.choices = problem, option, choices

    def __str__(self) -> str:
        return self.naming(prefix="")

    def naming(self, prefix: str) -> str:
        """The message, for a caller that knows the options as `prefix + option`."""
        advice = f" Set {prefix}{self.option} to {self.choices}." if self.option else ""
        return self.problem + advice


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= LONGEST_QUOTE else cell[:LONGEST_QUOTE] + "…")


def either(choices: Iterable[str]) -> str:
    shown = list(islice(choices, MOST_LISTED + 1))
    return " or ".join(shown[:MOST_LISTED] + ["another"] * (len(shown) > MOST_LISTED))
