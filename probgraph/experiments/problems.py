"""What the config's model becomes, for a task to work on."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import probgraph as pg
from probgraph.experiments.observations import Observations
from probgraph.models.epidemics.model import Epidemic
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Observed

if TYPE_CHECKING:
    import pandas as pd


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
        """SHA-256 of the observed values in order, less the gaps, as little-endian doubles."""
        values = [np.asarray(x.value, "<f8").ravel() for x in variables_of(self.model, Observed)]
        present = b"".join(x[~np.isnan(x)].tobytes() for x in values)
        return hashlib.sha256(present).hexdigest() if values else None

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

    def introduce(self) -> None:
        facts = self.data.facts() if self.data else {}
        read = [f"{facts['Span']}; {facts['Kind of counts']}"] if facts else []
        print(self.title, *read, *(f"Note: {note}" for note in self.notes), sep="\n", flush=True)
