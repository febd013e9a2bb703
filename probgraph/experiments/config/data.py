"""The group `data`: counts that are in the config, or in a user's table."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from probgraph.experiments.config import nodes
from probgraph.experiments.config.errors import ConfigError, blame_key, check_at_least, check_choice
from probgraph.experiments.config.problems import Observations, day_label, one_day
from probgraph.experiments.tables import reader
from probgraph.experiments.tables.files import find_files
from probgraph.experiments.tables.options import CHOICES, Options
from probgraph.experiments.tables.rows import TableError, format_error
from probgraph.models.epidemics import incidence
from probgraph.models.epidemics.calendar import DAY, MAX_DAYS, as_date
from probgraph.models.surveillance.table import CountTable

if TYPE_CHECKING:
    import pandas as pd

_FACTS = ("kind", "population", "start_date", "initial_infectious")
_SERIES_OPTIONS = (
    "date_column", "count_column", "day_first", "decimal", "sheet", "encoding", "place",
    "cumulative", "weeks",
)  # fmt: skip
_ASK_KIND = (
    "Set data.kind to incidence if the counts are new cases, or to prevalence if they are the "
    "number infectious at the time. The numbers cannot show which, and a wrong guess gives a wrong "
    "fit that looks right."
)


@dataclass
class DataConfig:
    """What the counts mean, wherever they come from."""

    choice: ClassVar[str]

    title: str | None
    label: str | None
    population: Any
    kind: str | None
    every: int | None
    held_out: int
    cumulative: bool | None
    from_start: bool | None

    def __post_init__(self) -> None:
        if self.kind is not None:
            check_choice("data.kind", self.kind, ("incidence", "prevalence"))
        if not isinstance(self.population, str):
            check_at_least("data.population", self.population, 1)
        check_at_least("data.every", self.every, 1)
        check_at_least("data.held_out", self.held_out, 0)
        if self.cumulative and self.kind == "prevalence":
            raise ConfigError("data.kind", "the differences of running totals are incidence.")

    def load(self, missing: Sequence[str] = ()) -> Observations:
        """The data, or else one message that asks for all that they and the model lack.

        Args:
            missing: A request for each key that the model needs and that is not set.
        """
        requests = [*[_ASK_KIND] * (self.kind is None), *missing]
        try:
            data = self._load()
        except ValueError as error:
            if not requests:
                raise
            requests.append(str(error))
        if requests:
            raise ValueError(" ".join(requests))
        return data

    def _load(self) -> Observations:
        raise NotImplementedError

    def _observations(
        self, series: dict[str, pd.Series], table: CountTable | None = None, **rest: Any
    ) -> Observations:
        """Put `counts`, and any `deaths`, on their regular days, and set the last days apart."""
        totals = [name for name in series if name == "deaths" or self.kind != "prevalence"]
        every = rest.setdefault("every", self.every or 1)
        if every > 1 and not totals:
            raise ConfigError(
                "data.every", "prevalence has no totals over days. Leave it out: gaps are fine."
            )
        series = {name: x.dropna(how="all") for name, x in series.items()}
        if any(x.empty for x in series.values()):
            raise ValueError("The counts are all missing.")
        last = max(x.index[-1] for x in [*series.values(), *([table.counts] if table else [])])
        end = last - min(self.held_out, MAX_DAYS) * one_day(series["counts"])
        fitted, later = {}, {}
        for name, values in series.items():
            regular = _fill_days(values, every if name in totals else 1)
            if not (before := regular.loc[:end]).notna().any(axis=None):
                raise ConfigError("data.held_out", f"{self.held_out} days leave nothing to fit.")
            # Counts without dates are placed by their order, so their last gaps must stay.
            fitted[name] = before
            before.attrs["cumulative"] = False  # settled here, where a message can name the key
            if len(before) < len(regular):
                later[name] = regular.iloc[len(before) :]
        if table is not None:
            rest["table"] = known = table.as_of(end)
            if len(after := table.counts.iloc[len(known.counts) :]):
                rest["held_out_table"] = CountTable.of(after, every=every, below=table.below)
                fitted["counts"] = fitted["counts"].copy()  # without later revisions
                values = known.counts.reindex(fitted["counts"].index).to_numpy()
                fitted["counts"].iloc[:] = values.reshape(fitted["counts"].shape)
        rest = {"population": self.population, "kind": self.kind} | rest
        return Observations(**fitted, held_out=later, from_start=bool(self.from_start), **rest)


@dataclass
class CountsConfig(DataConfig):
    """Counts that are written in the config, one for each day or for each `every` days."""

    choice = "boarding_school"

    population: int | None
    start_date: str | None
    initial_infectious: float | None
    counts: list[int | None]

    def _load(self) -> Observations:
        import pandas as pd

        step = self.every or 1
        days: Any = step * np.arange(1, len(self.counts) + 1)
        if self.start_date is not None:
            with blame_key("data.start_date"):
                days = pd.DatetimeIndex(as_date(self.start_date) + DAY * (days - step))
        counts = pd.Series(np.array(self.counts, float), days)
        if counts.empty or counts.iloc[:1].isna().any():
            raise ConfigError("data.counts", "must begin with a count.")
        counts = self._new_cases(counts)
        table = None
        if self.kind == "incidence" and self.every is None:
            _require_daily(counts.dropna())
        if self.kind == "incidence" and self.start_date is not None:
            table = CountTable.of(
                counts.loc[: counts.last_valid_index()], self.population, every=step
            )
        example = nodes.builtin_values("data/boarding_school")
        is_own = self.counts != example["counts"][: len(self.counts)]
        kept = {key: x for key, x in example.items() if is_own and getattr(self, key, None) == x}
        return self._observations(
            {"counts": counts},
            table,
            title=self.title if self.title and "title" not in kept else "counts",
            label=self.label if self.label and "label" not in kept else "Count",
            # The fit of running totals may begin a day later than the one that this is for.
            initial_infectious=None if np.isnan(counts.iloc[0]) else self.initial_infectious,
            inherited={key: kept[key] for key in _FACTS if key in kept},
        )

    def _new_cases(self, counts: pd.Series) -> pd.Series:
        """The differences of running totals, and any other counts as they are."""
        values = counts.to_numpy()
        sign = incidence.sign_of_running_totals("", values, self.kind == "incidence")
        if self.cumulative is None and sign:
            raise ValueError(
                f"The counts look like running totals: they {sign}. Set data.cumulative to true to "
                "take their differences, or to false to take them as they are."
            )
        if not self.cumulative:
            return counts
        if fall := incidence.first_fall(values):
            day = day_label(counts.index[fall.after])
            raise ConfigError("data.counts", f"running totals cannot fall, as they do on {day}.")
        counts = counts.copy()
        counts[:] = incidence.new_cases(np.arange(len(values)), values, 1, True, None)[1]
        return counts


@dataclass
class CsvConfig(DataConfig):
    """Counts by date in a file, with the arguments of `read_table`."""

    choice = "csv"
    paths: ClassVar[tuple[str, ...]] = ("path", "population", "snapshots")

    population: int | str | None
    path: str | None
    snapshots: str | None
    dated_by: str | None
    date_column: int | str | None
    count_column: int | str | None
    group_column: int | str | None
    report_column: int | str | None
    population_column: int | str | None
    deaths_column: int | str | None
    day_first: bool | None
    weeks: str | None
    decimal: str | None
    sheet: int | str | None
    encoding: str | None
    place: Any
    absent: str | None
    revisions: str | None
    suppressed_below: int | None
    deaths_cumulative: bool | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("data.suppressed_below", self.suppressed_below, 1)
        for key, choices in CHOICES.items():
            if getattr(self, key) is not None:
                check_choice(f"data.{key}", getattr(self, key), choices)
        if self.deaths_column is not None and self.count_column in (None, self.deaths_column):
            raise ConfigError("data.count_column", "must name another column than the deaths'.")
        for key in "group_column", "report_column", "snapshots":
            if self.kind == "prevalence" and getattr(self, key) is not None:
                raise ConfigError(f"data.{key}", "it is for new cases, with data.kind=incidence.")
        if self.kind == "prevalence" and isinstance(self.population, str):
            raise ConfigError("data.population", "must be a number for prevalence.")

    def _load(self) -> Observations:
        if self.path is None:
            raise ValueError("Set data.path to the file that has the counts.")
        files = {"data.path": Path(self.path)}
        if isinstance(self.population, str):
            files["data.population"] = Path(self.population)
        for key, path in files.items():
            with blame_key(key):
                path.open("rb").close()
        rest: dict[str, Any] = {"title": self.title or Path(self.path).name, "files": files}
        if self.kind == "prevalence":
            series = {"counts": self._prevalence()}
            column = str(series["counts"].name)
        else:
            table, column = self._table(files)
            series = {"counts": table.counts.squeeze(axis=1).copy()}
            sizes = [] if table.population is None else table.population.tolist()
            population = int(sizes[0]) if len(sizes) == 1 else None
            rest |= {"table": table, "every": table.every, "population": population}
            if len(table.counts.columns) == 1:
                series["counts"].name = column
        if self.deaths_column is not None:
            deaths = self._deaths(rest.get("every", self.every))
            series["deaths"], rest["every"] = deaths.counts.iloc[:, 0].copy(), deaths.every
        return self._observations(series, label=self.label or column, column=column, **rest)

    def _table(self, files: dict[str, Path]) -> tuple[CountTable, str]:
        """The table and the name of its column of counts. The snapshots are added to `files`."""
        options = self._options(many=True)
        with _as_keys():
            table, column = reader.read_publication(str(self.path), options, self.population)
            if self.snapshots is None:
                return table, column
            with blame_key("data.snapshots"):
                paths = [x for x in find_files(self.snapshots) if x not in files.values()]
            files |= {f"data.snapshots: {x.parent.name}/{x.name}": x for x in paths}
            return reader.add_snapshots(table, paths, options, column), column

    def _prevalence(self) -> pd.Series:
        options = {name: getattr(self, name) for name in _SERIES_OPTIONS}
        # No list of cases gives prevalence, so its absent dates are no zeros.
        options |= {"absent": self.absent or "missing", "every": 1, "population": self.population}
        with _as_keys():
            return reader.read_counts(str(self.path), **options)

    def _deaths(self, every: int | None) -> CountTable:
        keys = {"count_column": "deaths_column"}
        if self.deaths_cumulative is not None or not self.cumulative:
            keys["cumulative"] = "deaths_cumulative"
        options = self._options(many=False, **keys).replace(
            every=every if every != 1 else self.every
        )
        with _as_keys(**keys):
            table, _ = reader.read_publication(str(self.path), options, None)
        if len(table.counts.columns) > 1 or table.below is not None:
            raise ConfigError("data.deaths_column", "must be of one place, with none suppressed.")
        return table

    def _options(self, many: bool, **keys: str) -> Options:
        """`keys` maps the reader's options to config keys of other names."""
        names = (x.name for x in dataclasses.fields(Options) if x.name != "many")
        return Options(many=many, **{name: getattr(self, keys.get(name, name)) for name in names})


@contextmanager
def _as_keys(**keys: str) -> Iterator[None]:
    """Name the config's keys in the reader's questions, in place of its options."""
    try:
        yield
    except TableError as error:
        raise ValueError(format_error(error, lambda x: f"data.{keys.get(x, x)}")) from error


def _require_daily(totals: pd.Series) -> None:
    """Refuse counts that are days apart: weekly totals look like daily counts with gaps."""
    gaps = np.diff(totals.index) / one_day(totals)
    if len(gaps) and (usual := int(np.sort(gaps)[(len(gaps) - 1) // 2])) > 1:
        raise ValueError(
            f"The counts are mostly {usual} days apart. Set data.every={usual} if each is the "
            f"total of {usual} days, or data.every=1 if each is one day's and the rest are missing."
        )


def _fill_days(series: pd.Series, step: int) -> pd.Series:
    """A row for every `step` days, with NaN where there is no count."""
    first, day = series.index[0], one_day(series)
    days = np.asarray((series.index - first) // day)
    if days[-1] >= MAX_DAYS:
        span = f"{day_label(first)} to {day_label(series.index[-1])}"
        raise ValueError(f"The counts run from {span}, and the limit is {MAX_DAYS:,} days.")
    return series.reindex(series.index.values[0] + np.arange(0, days[-1] + 1, step) * day)
