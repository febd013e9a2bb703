"""The options that say how to read a table, and asking for all that are needed at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeVar

from probgraph.experiments.tables.numbers import MARKS
from probgraph.experiments.tables.rows import TableError
from probgraph.experiments.tables.weeks import SYSTEMS
from probgraph.models.epidemics import incidence

Column = str | int | None  # a name, or a number from 1
Place = str | int | Sequence[str | int] | None
T = TypeVar("T")

ALL = "all"

CHOICES = {
    "absent": incidence.ABSENT,
    "decimal": MARKS,
    "weeks": tuple(SYSTEMS),
    "revisions": ("added", "total"),
    "dated_by": ("end", "start"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `read_table`. `many` is whether the caller can take several series."""

    many: bool
    date_column: Column = None
    count_column: Column = None
    group_column: Column = None
    report_column: Column = None
    population_column: Column = None
    place: Place = None
    day_first: bool | None = None
    weeks: str | None = None
    dated_by: str | None = None
    decimal: str | None = None
    sheet: str | int | None = None
    encoding: str | None = None
    cumulative: bool | None = None
    revisions: str | None = None
    absent: str | None = None
    every: int | None = None
    suppressed_below: int | None = None

    def __post_init__(self) -> None:
        incidence.check_options(self.cumulative, self.absent)
        if self.day_first not in (None, True, False):
            raise TypeError(f"day_first must be True or False, not {self.day_first!r}.")
        for name, choices in CHOICES.items():
            if (x := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {x!r}.")
        for name in "every", "suppressed_below":
            x = getattr(self, name)
            if x is not None and not (isinstance(x, Integral) and int(x) > 0):
                raise ValueError(f"{name} must be a positive whole number, not {x!r}.")

    def replace(self, **changes: Any) -> Options:
        return dataclasses.replace(self, **changes)


def ask_at_once(read: Callable[[Options], T], options: Options, path: object) -> T:
    """The result of `read(options)`, or else one error with every question that the file raises.

    After each question, the file is read again with a guess at the answer. No result is ever made
    from a guess, and a fault that follows one is not reported, since the guess may have caused it.
    """
    errors: list[TableError] = []
    while True:
        try:
            result = read(options)
        except TableError as error:
            if error.option or not errors:
                errors.append(error.with_traceback(None))  # which would keep the table alive
            if error.guess and options != (guessed := options.replace(**error.guess)):
                options = guessed
                continue
        if not errors:
            return result
        problem, *remedies = errors[0].args
        whole = TableError(f"Cannot read {path}. {problem}", *remedies)
        whole.others = errors[1:]
        raise whole from None
