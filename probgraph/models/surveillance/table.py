"""Counts of new cases by date and place, with what is known about how they were reported."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# The name of a column of a reporting triangle: 3, "d3", "delay_3", "value_3w" or "value_>10w".
DELAY = re.compile(r"(?:[^\W\d]|[ .])*(?P<over>>=?)?\s*(?P<delay>\d+)\s*[^\W\d]*(?P<plus>\+)?")


@dataclass(frozen=True, eq=False)
class CountTable:
    """New cases by date and place, as one publication gave them.

    Make one with `CountTable.of`, `CountTable.from_triangle` or `probgraph.read_table`.

    Attributes:
        counts: (date, place), with NaN where a count is missing or suppressed. The dates are
            `every` days apart, and each is the last day of its period. Places are text.
        every: The days that each count totals.
        below: (date, place). A suppressed count is less than this; elsewhere it is NaN.
        population: (place,), if it is known.
        snapshots: Earlier publications of `counts`, by the last date that each one covers, oldest
            first. Each has the rows of `counts` up to that date, and all its columns.
        names: A readable name for each place whose label is a code.
    """

    counts: pd.DataFrame
    every: int
    below: pd.DataFrame | None = None
    population: pd.Series | None = None
    snapshots: Mapping[pd.Timestamp, pd.DataFrame] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, counts: Any, population: Any = None, *, every: int | None = None) -> CountTable:
        """A checked table, in which a date that `counts` lacks is missing.

        Args:
            counts: A `CountTable`, a Series by date, or a DataFrame with a column for each place.
            population: A number if there is one place, or else a mapping or Series by place.
            every: The days that each count totals. By default the dates show it.
        """
        table = counts if isinstance(counts, CountTable) else cls(*_regular_frame(counts, every))
        if population is None:
            return table
        return replace(table, population=_population_by_place(population, table.counts))

    @classmethod
    def from_triangle(
        cls,
        frame: pd.DataFrame,
        population: Any = None,
        *,
        group_column: str | None = None,
        max_delay: int | None = None,
    ) -> CountTable:
        """The table as it stood at the last date of a reporting triangle, with a snapshot per date.

        Args:
            frame: A row for each date and place. The dates are its index or its column "date". The
                columns named after delays (0, 1, … or "value_0w", "value_1w", …) hold what was
                added to the count that many periods after its first report. An open-ended one, such
                as "value_>10w", is left out, since it does not say when its cases became known.
            population: As for `of`.
            group_column: The column of places, if there are several.
            max_delay: The longest delay to count, in periods.
        """
        import pandas as pd

        if isinstance(frame.index, pd.MultiIndex):
            group_column = group_column or str(frame.index.names[1] or "level_1")
            frame = frame.reset_index(1)
        if "date" in frame.columns:
            frame = frame.set_index("date")
        columns = delay_columns(name for name in frame.columns if name != group_column)
        columns = columns[: None if max_delay is None else max_delay + 1]
        if not columns:
            raise ValueError(
                "A reporting triangle needs a column for each delay, named like 0, 1, 2 or "
                f"value_0w, value_1w. The columns are {list(frame.columns)}."
            )
        places = frame[group_column].astype(str) if group_column else ["count"] * len(frame)
        cells = frame[columns].set_index(pd.Index(places), append=True).astype(float)
        if cells.index.has_duplicates:
            raise ValueError(
                f"The triangle has several rows for {cells.index[cells.index.duplicated()][0][0]}. "
                "Set group_column to the column that tells them apart."
            )
        totals = cells.fillna(0).cumsum(axis=1).where(cells.notna().cummax(axis=1))
        by_delay = [_regular_frame(totals[name].unstack(), None) for name in columns]
        first, every = by_delay[0]
        load = partial(_triangle_at, first, np.stack([known for known, _ in by_delay]))
        table = cls(load(first.index[-1]), every, snapshots=_Snapshots(first.index[:-1], load))
        return cls.of(table, population)

    def as_of(self, date: Any) -> CountTable:
        """The table as it was known when `date` was the last count.

        That is the snapshot of that date, with only the earlier ones. If there is none, it is the
        first publication that covers the date, cut there and with no snapshots.
        """
        import pandas as pd

        dates = self.counts.index
        if not dates[0] <= pd.Timestamp(date):
            raise ValueError(f"The counts start on {dates[0]:%Y-%m-%d}, which is after {date}.")
        date = dates[dates <= pd.Timestamp(date)][-1]
        if date == dates[-1]:
            return self
        published = min((day for day in self.snapshots if day >= date), default=None)
        counts = (self.counts if published is None else self.snapshots[published]).loc[:date]
        earlier = [day for day in self.snapshots if day < date == published]
        return replace(
            self,
            counts=counts,
            below=None if self.below is None else self.below.loc[:date].where(counts.isna()),
            snapshots=_Snapshots(earlier, self.snapshots.__getitem__),
        )

    def select(self, places: str | Iterable[str]) -> CountTable:
        """The table of one place or of several, each given by its label or its name."""
        labels = {name: label for label, name in self.names.items()}
        labels |= {label: label for label in self.counts.columns}
        wanted = [places] if isinstance(places, str) else list(places)
        if unknown := [place for place in wanted if place not in labels]:
            known = ", ".join(map(repr, self.counts.columns[:8]))
            raise ValueError(f"The table has no place {unknown[0]!r}. Its places include {known}.")
        if not wanted:
            raise ValueError("Select at least one place.")
        chosen = list(dict.fromkeys(labels[place] for place in wanted))
        return replace(
            self,
            counts=self.counts[chosen],
            below=None if self.below is None else self.below[chosen],
            population=None if self.population is None else self.population[chosen],
            snapshots=_Snapshots(self.snapshots, partial(_columns_at, self.snapshots, chosen)),
            names={label: self.names[label] for label in chosen if label in self.names},
        )


def _regular_frame(counts: Any, every: int | None) -> tuple[pd.DataFrame, int]:
    """Floats by date and place with a row for every period, and the days in a period."""
    import pandas as pd

    if isinstance(counts, pd.Series):
        counts = counts.to_frame("count" if counts.name is None else counts.name)
    if not isinstance(counts, pd.DataFrame):
        raise TypeError(
            "The counts must be a CountTable, or a pandas Series or DataFrame indexed by date, "
            f"not {type(counts).__name__}."
        )
    if counts.empty:
        raise ValueError("The table has no counts.")
    dates = _dates_of(counts.index)
    places = pd.Index([str(place) for place in counts.columns], name="place")
    for labels in (dates.strftime("%Y-%m-%d"), places):
        if labels.has_duplicates:
            raise ValueError(
                f"The counts have {labels[labels.duplicated()][0]} twice. Give one row for each "
                "date and one column for each place."
            )
    try:
        values = counts.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Each column must hold the counts of one place: {error}.") from None
    frame = pd.DataFrame(values, dates, places).sort_index()
    if np.isinf(values).any():
        raise ValueError("The counts must be finite, with NaN for one that is missing.")
    every = _spacing(frame.index, every)
    grid = pd.date_range(frame.index[0], frame.index[-1], freq=f"{every}D", name="date", unit="s")
    return frame.reindex(grid), every


def _dates_of(index: pd.Index) -> pd.DatetimeIndex:
    import pandas as pd

    if isinstance(index, pd.PeriodIndex):
        index = index.end_time
    if index.inferred_type not in ("datetime64", "datetime", "date", "string") or index.hasnans:
        raise ValueError("The counts must be indexed by their dates, with none missing.")
    return pd.to_datetime(index, format="ISO8601").tz_localize(None).normalize().as_unit("s")


def _spacing(dates: pd.DatetimeIndex, every: int | None) -> int:
    gaps = np.diff(dates.to_numpy("datetime64[D]")).astype(int)
    if every is None:
        if not gaps.size:
            raise ValueError("One date does not show how many days a count totals. Give `every`.")
        every = int(np.median(gaps) if np.median(gaps) in gaps else gaps.min())
    if (uneven := np.flatnonzero(gaps % every)).size:
        before, after = dates[uneven[0]], dates[uneven[0] + 1]
        raise ValueError(
            f"The counts are {every} days apart, but {after:%Y-%m-%d} follows {before:%Y-%m-%d}. "
            "Give counts that each total the same number of days."
        )
    return every


def _population_by_place(population: Any, counts: pd.DataFrame) -> pd.Series:
    import pandas as pd

    places = counts.columns
    if not hasattr(population, "items"):
        if len(places) > 1:
            raise ValueError(
                f"There are {len(places)} places but one population. Give one for each, or none."
            )
        population = {places[0]: population}
    given = {str(place): size for place, size in population.items()}
    sizes = pd.Series([given.get(place) for place in places], places, float, "population")
    if len(lacking := places[~(np.isfinite(sizes) & (sizes > 0))]):
        more = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
        raise ValueError(f"There is no positive population for the place {lacking[0]!r}{more}.")
    return sizes


# Snapshots


def delay_columns(names: Iterable[Any]) -> list[Any]:
    """The names of a reporting triangle's columns in order of delay, or none if it is not one."""
    found = [(DELAY.fullmatch(str(name)), name) for name in names]
    closed = [(int(m["delay"]), name) for m, name in found if m and not (m["over"] or m["plus"])]
    closed.sort(key=lambda pair: pair[0])
    delays = [delay for delay, _ in closed]
    in_sequence = len(delays) > 1 and delays[0] <= 1 and set(np.diff(delays)) == {1}
    return [name for _, name in closed] if in_sequence else []


class _Snapshots(Mapping["pd.Timestamp", "pd.DataFrame"]):
    """Snapshots made on demand, since together they grow with the square of the dates."""

    def __init__(
        self, dates: Iterable[pd.Timestamp], load: Callable[[pd.Timestamp], pd.DataFrame]
    ) -> None:
        self._dates, self._load = dict.fromkeys(sorted(dates)), load

    def __getitem__(self, date: pd.Timestamp) -> pd.DataFrame:
        if date not in self._dates:
            raise KeyError(date)
        return self._load(date)

    def __contains__(self, date: object) -> bool:
        return date in self._dates

    def __iter__(self) -> Iterator[pd.Timestamp]:
        return iter(self._dates)

    def __len__(self) -> int:
        return len(self._dates)


def _columns_at(
    snapshots: Mapping[pd.Timestamp, pd.DataFrame], places: list[str], date: pd.Timestamp
) -> pd.DataFrame:
    return snapshots[date].reindex(columns=places)


def _triangle_at(like: pd.DataFrame, totals: np.ndarray, date: pd.Timestamp) -> pd.DataFrame:
    """What was known at `date`, of running `totals` by (delay, date, place)."""
    import pandas as pd

    rows = np.arange(like.index.get_loc(date) + 1)
    delays = np.minimum(rows[::-1], len(totals) - 1)
    return pd.DataFrame(totals[delays, rows], like.index[rows], like.columns)
