"""Counts of new cases by date and place, with what is known about how they were reported."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.imports import importing

if TYPE_CHECKING:
    import pandas as pd

# The name of a column of a reporting triangle: 3, "d3", "delay_3", "value_3w" or "value_>10w".
DELAY = re.compile(r"(?:[^\W\d]|[ .])*(?P<over>>=?)?\s*(?P<delay>\d+)\s*[^\W\d]*(?P<plus>\+)?")
DAY = np.timedelta64(1, "D")
_SPIKE_WINDOW = 7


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
        published: (date, place): the counts before their negative corrections were applied, if
            they had any. `counts` is never negative.
        snapshots_below: The `below` of each snapshot that has suppressed counts.
        full_length: The number of dates in the table that `as_of` cut this one from, or else 0. A
            model that pads its counts to this length needs one compilation for a whole backtest.
    """

    counts: pd.DataFrame
    every: int
    below: pd.DataFrame | None = None
    population: pd.Series | None = None
    snapshots: Mapping[pd.Timestamp, pd.DataFrame] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    published: pd.DataFrame | None = None
    snapshots_below: Mapping[pd.Timestamp, pd.DataFrame] = field(default_factory=dict)
    full_length: int = 0

    @classmethod
    def of(
        cls, counts: Any, population: Any = None, *, every: int | None = None, below: Any = None
    ) -> CountTable:
        """A checked table, in which a date that `counts` lacks is missing.

        A negative count corrects earlier ones, as `apply_corrections` describes.

        Args:
            counts: A `CountTable`, a Series by date, or a DataFrame with a column for each place.
            population: A number if there is one place, or else a mapping or Series by place.
            every: The days that each count totals. By default the dates show it.
            below: In the form of `counts`, the number that each suppressed count is less than.
        """
        table = counts
        if not isinstance(table, CountTable):
            frame, every = _regular_frame(counts, every)
            if below is not None:
                below = _regular_frame(below, every)[0].reindex_like(frame).where(frame.isna())
                below = below if below.notna().any(axis=None) else None
            published = frame if (frame < 0).any(axis=None) else None
            table = cls(apply_corrections(frame), every, below, published=published)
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
        totals = cells.fillna(0).cumsum(axis=1).where(cells.notna()).to_numpy()
        dates, places = _dates_of(frame.index), cells.index.get_level_values(1)
        filled = cells.dropna(axis=1, how="all").notna().to_numpy()
        if (has_hole := (filled[:, 1:] > filled[:, :-1]).any(axis=1)).any():
            raise ValueError(
                f"The triangle has an empty cell before a filled one on {dates[has_hole][0].date()}"
                ". Write 0 if nothing was added then, or leave out the row if that is unknown."
            )
        every = _spacing(dates.unique().sort_values(), None)
        reports = (
            {"date": dates, "place": places, "reported": dates + DAY * every * n, "count": counts}
            for n, counts in enumerate(totals.T)
        )
        table = cls.from_reports(pd.concat(map(pd.DataFrame, reports)), every=every)
        return cls.of(table, population)

    @classmethod
    def from_reports(
        cls, reports: pd.DataFrame, *, every: int | None = None, absent_is_zero: bool = False
    ) -> CountTable:
        """The table as it stood when its last date was new, with a snapshot for each earlier date.

        Each snapshot is taken as long after its last date as the table is, so that their newest
        counts are equally incomplete. Reports from a period or more after that are left out.

        Args:
            reports: The whole `count` of a `date` and `place`, as known on the date `reported`.
            every: As for `of`.
            absent_is_zero: Whether a count that is yet to be reported is 0, and not missing.
        """
        dated = {name: _dates_of(reports.set_index(name).index) for name in ("date", "reported")}
        reports = (
            reports.assign(**dated).dropna(subset="count").sort_values("reported", kind="stable")
        )
        first = reports.drop_duplicates(["date", "place"])
        like, every = _regular_frame(
            first.pivot(index="date", columns="place", values="count"), every
        )
        first_reported = first.groupby("date")["reported"].min()
        now = min(reports["reported"].max(), first_reported.iloc[-1] + DAY * (every - 1))
        lag = now - like.index[-1]
        rows = like.index.get_indexer(reports["date"])
        columns = like.columns.get_indexer(reports["place"].astype(str))
        as_of = (reports["reported"] - lag).to_numpy()
        cells = np.ravel_multi_index((rows, columns), like.shape)
        blank = like.mask(like.notna()).fillna(0 if absent_is_zero else np.nan)
        load = partial(_known_at, blank, as_of, cells, reports["count"].to_numpy())
        dates = first_reported.index[first_reported - lag <= first_reported.index][:-1]
        return cls(load(like.index[-1]), every, snapshots=_Snapshots(dates, load))

    def with_snapshots(self, publications: Iterable[CountTable]) -> CountTable:
        """The table with these snapshots, but for any that does not end before it does."""
        dates, snapshots, below = self.counts.index, {}, {}
        for table in sorted(publications, key=lambda x: x.counts.index[-1]):
            if not dates[0] <= (last := table.counts.index[-1]) < dates[-1]:
                continue
            shares_places = table.counts.columns.isin(self.counts.columns).any()
            if last not in dates or table.every != self.every or not shares_places:
                raise ValueError(
                    f"The snapshot that ends on {last:%Y-%m-%d} does not have the table's places, "
                    "or its periods."
                )
            snapshots[last] = table.counts.reindex_like(self.counts.loc[:last])
            if table.below is not None:
                below[last] = table.below.reindex_like(snapshots[last])
        return replace(self, snapshots=snapshots, snapshots_below=below)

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
        source = min((day for day in self.snapshots if day >= date), default=None)
        if source is None:
            counts = self.counts if self.published is None else self.published
            below = self.below
        else:
            counts, below = self.snapshots[source], self.snapshots_below.get(source)
        earlier = [day for day in self.snapshots if day < date == source]
        return replace(
            self.of(counts.loc[:date], every=self.every, below=below),
            population=self.population,
            names=self.names,
            snapshots=_Snapshots(earlier, self.snapshots.__getitem__),
            snapshots_below={day: x for day, x in self.snapshots_below.items() if day in earlier},
            full_length=max(self.full_length, len(dates)),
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
        parts = {
            name: getattr(self, name) for name in ("counts", "below", "population", "published")
        }
        return replace(
            self,
            **{name: x[chosen] for name, x in parts.items() if x is not None},
            snapshots=_Snapshots(self.snapshots, partial(_columns_at, self.snapshots, chosen)),
            snapshots_below={day: x[chosen] for day, x in self.snapshots_below.items()},
            names={label: self.names[label] for label in chosen if label in self.names},
        )


def apply_corrections(counts: pd.DataFrame) -> pd.DataFrame:
    """Take the cases that each negative count withdraws from the earlier counts of its place.

    If they are most of a spike nearby, as when a batch was entered twice or a running total was
    mistyped, the two dates share what is left of it. Otherwise the date's own count is unknown and
    becomes missing, and all earlier counts are reduced in proportion. Either way the total is kept.
    A fall by over half of all earlier cases is a restart of a running total, or concerns cases from
    before the table, so it changes no other count.
    """
    values = counts.to_numpy(copy=True)
    if not (values < 0).any():
        return counts
    for column in values.T:
        start = 0
        for row in np.flatnonzero(column < 0).tolist():
            withdrawn, column[row] = -column[row], np.nan
            known = start + np.flatnonzero(column[start:row] > 0)
            later = row + np.flatnonzero(column[row:] > 0)
            near = np.r_[known[-_SPIKE_WINDOW:], later[:_SPIKE_WINDOW]]
            near = near[np.argsort(-column[near])]
            total = column[known].sum()
            if near.size and _is_spike(column[near], withdrawn):
                left = column[near[0]] - withdrawn
                column[[near[0], row]] = left - left // 2, left // 2
            elif withdrawn <= total / 2:
                kept = np.round(np.cumsum(column[known]) * (1 - withdrawn / total))
                column[known] = np.diff(kept, prepend=0)
            else:
                start = row
    return type(counts)(values, counts.index, counts.columns)


def _is_spike(descending: np.ndarray, withdrawn: float) -> bool:
    """Whether the largest count is mostly what was withdrawn, and at least twice the next."""
    return bool(max(descending[1:2], default=0) <= descending[0] / 2 < withdrawn <= descending[0])


def _regular_frame(counts: Any, every: int | None) -> tuple[pd.DataFrame, int]:
    """Floats by date and place with a row for every period, and the days in a period."""
    with importing:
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
    for labels in (pd.Index(dates.date), places):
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


def _known_at(
    blank: pd.DataFrame,
    as_of: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
    date: pd.Timestamp,
) -> pd.DataFrame:
    """Fill in each of the `cells` with the last of its `counts` that is `as_of` the date."""
    known = np.searchsorted(as_of, date.to_datetime64(), "right")
    latest = np.full(blank.size, -1)
    np.maximum.at(latest, cells[:known], np.arange(known))
    latest = latest.reshape(blank.shape)
    values = np.where(latest >= 0, counts[latest], blank)
    return apply_corrections(type(blank)(values, blank.index, blank.columns).loc[:date])
