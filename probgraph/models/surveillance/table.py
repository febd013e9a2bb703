"""Counts of new cases by date and place, with what is known about how they were reported."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class CountTable:
    """New cases by date and place, as one publication gave them.

    Attributes:
        counts: (date, place), with NaN where a count is missing or suppressed. The dates are
            `every` days apart, and each is the last day of its period. Places are text.
        every: The days that each count totals.
        below: (date, place). A suppressed count is less than this; elsewhere it is NaN.
        population: (place,), if it is known.
        snapshots: Earlier publications of `counts`, by the last date that each one covers.
    """

    counts: pd.DataFrame
    every: int
    below: pd.DataFrame | None = None
    population: pd.Series | None = None
    snapshots: Mapping[pd.Timestamp, pd.DataFrame] = field(default_factory=dict)
