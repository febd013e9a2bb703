"""What a config becomes for a task to work on: the observations, and a model of them."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import probgraph as pg
from probgraph.models import Epidemic
from probgraph.models.surveillance.table import CountTable
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Observed

if TYPE_CHECKING:
    import pandas as pd

_AUXILIARY = re.compile(r"[zL]_|(\w+_)?(Intercept|cutpoints)_centred($|\[)")


@dataclass(frozen=True, kw_only=True)
class Observations:
    """Counts as a model gets them. A user's own function receives this as `data`.

    Attributes:
        counts: A value for each date or numbered day, or for one in `every`. NaN is missing.
            Several places have a column each.
        deaths: New deaths in the same form, if they were counted.
        population: Its size, if that was given and there is one place.
        kind: "incidence" or "prevalence".
        every: The days that each count of new cases or deaths totals, ending on its date.
        initial_infectious: The number on the day before the first count, if that is known.
        from_start: Whether nothing happened before the first modelled day.
        title: What the data are.
        label: What is counted.
        files: Where they were read from, by config key.
        column: The name of the table's column that was read, if they are from a table.
        inherited: The keys that still have the default data's values, though the counts are others.
        held_out: The later days of `counts` and `deaths`, which are not fitted.
        table: The fitted counts with their places, bounds and snapshots, if they are new cases by
            date.
        held_out_table: Its later dates, if any are held out.
    """

    counts: pd.Series
    deaths: pd.Series | None = None
    population: int | None
    kind: str
    every: int
    initial_infectious: float | None = None
    from_start: bool = False
    title: str
    label: str
    files: dict[str, Path] = field(default_factory=dict)
    column: str | None = None
    inherited: dict[str, Any] = field(default_factory=dict)
    held_out: dict[str, pd.Series] = field(default_factory=dict)
    table: CountTable | None = None
    held_out_table: CountTable | None = None

    def require_one_series(self, model: str) -> None:
        """Refuse what a model of one series of exact counts would get wrong."""
        if self.table is None:
            return
        if len(places := self.table.counts.columns) > 1:
            raise ValueError(
                f"{model} fits one place, and the data have {len(places)}. Set data.place to one, "
                f"such as {places[0]!r}, or forecast them all with model=pooled."
            )
        if self.table.below is not None:
            bounds = self.table.below.iloc[:, 0].dropna()
            raise ValueError(
                f"{model} cannot take suppressed counts, such as <{bounds.iloc[0]:.0f} on "
                f"{day_label(bounds.index[0])}, and leaving them out would bias it upwards. "
                "Forecast them with model=pooled."
            )

    def blank(self, days: int | None) -> Observations:
        """Zeros without gaps from the same start, for a simulation to replace."""
        import pandas as pd

        def zeros(series: pd.Series, step: int) -> pd.Series:
            first, unit = series.index[0], one_day(series)
            span = days or (series.index[-1] - first) // unit + step
            return pd.Series(0.0, [first + k * step * unit for k in range(-(-span // step))])

        counts = zeros(self.counts, self.every if self.kind == "incidence" else 1)
        deaths = None if self.deaths is None else zeros(self.deaths, self.every)
        blanked: dict[str, Any] = {"held_out": {}, "table": None, "held_out_table": None}
        return dataclasses.replace(self, counts=counts, deaths=deaths, **blanked)

    def facts(self) -> dict[str, str]:
        """What the report states of them."""
        period = "each day" if self.every == 1 else f"in the {self.every} days up to each date"
        meaning = f"new cases {period}" if self.kind == "incidence" else "the number infectious"
        facts = {"Data": self.title, "Kind of counts": f"{self.kind}: {meaning}"}
        table = self.table
        counts = self.counts if table is None or table.below is None else table.counts
        first, last = (day_label(day) for day in counts.index[[0, -1]])
        suppressed = 0 if table is None or table.below is None else _count(table.below)
        missing = counts.size - _count(counts) - suppressed
        facts["Span"] = f"{_count(counts)} counts from {first} to {last}, with {missing} missing"
        facts["Span"] += f" and {suppressed} suppressed" * bool(suppressed)
        if self.column is not None:
            facts["Span"] += f", in the column {self.column!r}"
        if self.population is not None:
            facts["Population"] = f"{self.population:,}"
        if table is not None and len(table.counts.columns) > 1:
            facts["Places"] = str(len(table.counts.columns))
        if table is not None and table.snapshots:
            facts["Earlier publications"] = str(len(table.snapshots))
        if table is not None and table.published is not None:
            falls = table.published.where(table.published < 0)
            facts["Corrections"] = (
                f"{_count(falls)} of the counts fell below zero, by {-falls.sum().sum():,.0f} in "
                "all. Those cases are taken from other dates, unless a total started afresh."
            )
        if later := self.held_out:
            facts["Held out"] = f"{sum(map(_count, later.values()))} later counts"
        return facts


def _count(values: pd.Series | pd.DataFrame) -> int:
    return int(np.sum(values.count()))


def hash_values(arrays: list[np.ndarray]) -> str | None:
    """SHA-256 of observed values in order, less the gaps, as little-endian doubles."""
    values = [np.asarray(x, "<f8").ravel() for x in arrays]
    present = b"".join(x[~np.isnan(x)].tobytes() for x in values)
    return hashlib.sha256(present).hexdigest() if values else None


def is_auxiliary(model: pg.Model, name: str) -> bool:
    """Whether a variable of a formula's model only serves to sample those that a reader wants."""
    return model.read_table is not None and bool(_AUXILIARY.match(name))


def one_day(series: pd.Series) -> Any:
    """One day, in the units of the index."""
    return np.timedelta64(1, "D") if series.index.dtype.kind == "M" else 1


def day_label(day: Any) -> str:
    return f"{day:%Y-%m-%d}" if hasattr(day, "date") else f"day {day}"


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model of some data.

    Attributes:
        name: What to call the model.
        data: The counts that it was given, if it took any.
        files: The files that it was made from, by what each is for.
        facts: What the report states of it.
        notes: What the user should know before trusting a fit.
    """

    model: pg.Model
    name: str
    data: Observations | None
    files: dict[str, Path]
    facts: dict[str, str]
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.name}: {self.data.title}" if self.data else self.name

    @property
    def is_epidemic(self) -> bool:
        return isinstance(self.model, Epidemic)

    def data_hash(self) -> str | None:
        return hash_values([x.value for x in variables_of(self.model, Observed)])

    def held_out(self) -> dict[Any, pd.Series]:
        """The later counts by the key of their series. The first series is that of the cases."""
        if not (self.data and isinstance(self.model, Epidemic)):
            return {}
        first, *others = (series.key for series in self.model.series)
        keys = {"counts": first} | {key: key for key in others}
        return {keys[name]: x for name, x in self.data.held_out.items() if name in keys}

    def held_out_days(self) -> int:
        """How far past the fitted days the held-out counts reach."""
        assert isinstance(self.model, Epidemic)
        calendar = self.model.calendar
        ends = [calendar.position(x.index[-1]) + 1 for x in self.held_out().values()]
        return max([calendar.days, *ends]) - calendar.days

    def print_heading(self) -> None:
        title = "\n".join(filter(None, [self.title, self.model.description]))
        print_heading(title, self.data, self.notes)


def print_heading(title: str, data: Observations | None, notes: Iterable[str]) -> None:
    """Say what is fitted, how its counts were read, and what to beware of."""
    facts = data.facts() if data else {}
    read = [f"{facts['Span']}; {facts['Kind of counts']}"] if facts else []
    read += [f"Corrections: {facts['Corrections']}"] if "Corrections" in facts else []
    print(title, *read, *(f"Note: {note}" for note in notes), sep="\n", flush=True)
