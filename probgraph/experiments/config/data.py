"""The group `data`: counts that are in the config, or in a user's table."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from probgraph.experiments.config import nodes
from probgraph.experiments.config.errors import ConfigError, blame_key, check_at_least, check_choice
from probgraph.experiments.config.problems import Observations, day_label, one_day
from probgraph.models.epidemics import incidence
from probgraph.models.epidemics.calendar import DAY, MAX_DAYS, as_date

if TYPE_CHECKING:
    import pandas as pd

_FACTS = ("kind", "population", "start_date", "initial_infectious")
_READ_OPTIONS = (
    "date_column", "count_column", "population", "day_first", "decimal", "sheet", "encoding",
    "place", "cumulative", "absent", "every",
)  # fmt: skip


@dataclass
class DataConfig:
    """What the counts mean, wherever they come from."""

    choice: ClassVar[str]

    title: str | None
    label: str | None
    population: int | None
    kind: str | None
    every: int | None
    held_out: int
    cumulative: bool | None
    from_start: bool | None

    def __post_init__(self) -> None:
        if self.kind is None:
            raise ValueError(
                "Set data.kind to incidence if the counts are new cases, or to prevalence if they "
                "are the number infectious at the time. The numbers cannot show which, and a wrong "
                "guess gives a wrong fit that looks right."
            )
        check_choice("data.kind", self.kind, ("incidence", "prevalence"))
        check_at_least("data.population", self.population, 1)
        check_at_least("data.every", self.every, 1)
        check_at_least("data.held_out", self.held_out, 0)
        if self.cumulative and self.kind != "incidence":
            raise ConfigError("data.kind", "the differences of running totals are incidence.")

    def _observations(self, series: dict[str, pd.Series], **rest: Any) -> Observations:
        """Put `counts`, and any `deaths`, on their regular days, and set the last days apart."""
        totals = [name for name in series if name == "deaths" or self.kind == "incidence"]
        every = self.every or 1
        if every > 1 and not totals:
            raise ConfigError(
                "data.every", "prevalence has no totals over days. Leave it out: gaps are fine."
            )
        series = {name: x.dropna() for name, x in series.items()}
        if any(x.empty for x in series.values()):
            raise ValueError("The counts are all missing.")
        for name in totals if self.every is None else ():
            _require_daily(series[name])
        last = max(x.index[-1] for x in series.values())
        end = last - min(self.held_out, MAX_DAYS) * one_day(series["counts"])
        fitted, later = {}, {}
        for name, values in series.items():
            regular = _fill_days(values, every if name in totals else 1)
            if not (before := regular.loc[:end]).count():
                raise ConfigError("data.held_out", f"{self.held_out} days leave nothing to fit.")
            # Counts without dates are placed by their order, so their last gaps must stay.
            fitted[name] = before
            before.attrs["cumulative"] = False  # settled here, where a message can name the key
            if len(before) < len(regular):
                later[name] = regular.iloc[len(before) :]
        rest |= {"population": self.population, "kind": self.kind, "every": every}
        return Observations(**fitted, held_out=later, from_start=bool(self.from_start), **rest)


@dataclass
class CountsConfig(DataConfig):
    """Counts that are written in the config, one for each day or for each `every` days."""

    choice = "boarding_school"

    start_date: str | None
    initial_infectious: float | None
    counts: list[int | None]

    def load(self) -> Observations:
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
        example = nodes.builtin_values("data/boarding_school")
        is_own = self.counts != example["counts"][: len(self.counts)]
        kept = {key: x for key, x in example.items() if is_own and getattr(self, key, None) == x}
        return self._observations(
            {"counts": counts},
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
    """Counts by date in a file, with the arguments of `read_counts`."""

    choice = "csv"
    paths: ClassVar[tuple[str, ...]] = ("path",)

    path: str | None
    dated_by: str
    date_column: int | str | None
    count_column: int | str | None
    deaths_column: int | str | None
    day_first: bool | None
    decimal: str | None
    sheet: int | str | None
    encoding: str | None
    place: Any
    absent: str | None
    deaths_cumulative: bool | None

    def __post_init__(self) -> None:
        if self.path is None:
            raise ValueError("Set data.path to the file that has the counts.")
        super().__post_init__()
        check_choice("data.dated_by", self.dated_by, ("end", "start"))
        if self.absent is not None:
            check_choice("data.absent", self.absent, incidence.ABSENT)
        if self.deaths_column is not None and self.count_column in (None, self.deaths_column):
            raise ConfigError("data.count_column", "must name another column than the deaths'.")

    def load(self) -> Observations:
        series = {"counts": self._read(self.kind == "incidence")}
        if self.deaths_column is not None:
            keys = {"count_column": "deaths_column"}
            if self.deaths_cumulative is not None or not self.cumulative:
                keys["cumulative"] = "deaths_cumulative"
            series["deaths"] = self._read(True, **keys)
        path, column = Path(str(self.path)), str(series["counts"].name)
        label = self.label or column
        for name, values in series.items():
            is_incidence = name == "deaths" or self.kind == "incidence"
            if is_incidence and self.every is None and self.absent is None:
                _refuse_turning_weekly(values)
            if is_incidence and self.dated_by == "start":
                values.index += ((self.every or 1) - 1) * one_day(values)
        names = {"title": self.title or path.name, "label": label, "column": column}
        return self._observations(series, files={"data.path": path}, **names)

    def _read(self, is_incidence: bool, **keys: str) -> pd.Series:
        """Read one column. `keys` maps options of `read_counts` to config keys of other names."""
        from probgraph.experiments.tables import TableError, read_counts
        from probgraph.experiments.tables.reader import refuse_running_totals
        from probgraph.experiments.tables.rows import format_error

        options = {name: getattr(self, keys.get(name, name)) for name in _READ_OPTIONS}
        if not is_incidence:  # no list of cases gives prevalence, so its absent dates are no zeros
            options |= {"absent": self.absent or "missing", "every": 1}
        try:
            series = read_counts(str(self.path), **options)
            if is_incidence and options["cumulative"] is None:
                refuse_running_totals(str(series.name), series.to_numpy(), is_flow=True)
        except TableError as error:
            option = keys.get(str(error.option), error.option)
            raise ValueError(format_error(error, f"data.{option}")) from error
        except OSError as error:
            raise ConfigError("data.path", error) from error
        return series


def _require_daily(totals: pd.Series) -> None:
    """Refuse counts that are days apart: weekly totals look like daily counts with gaps."""
    gaps = np.diff(totals.index) / one_day(totals)
    if len(gaps) and (usual := int(np.sort(gaps)[(len(gaps) - 1) // 2])) > 1:
        raise ValueError(
            f"The counts are mostly {usual} days apart. Set data.every={usual} if each is the "
            f"total of {usual} days, or data.every=1 if each is one day's and the rest are missing."
        )


def _refuse_turning_weekly(totals: pd.Series) -> None:
    days = totals.index.to_numpy("datetime64[D]").astype(int)
    if (day := incidence.first_weekly_day(days, totals.to_numpy())) is not None:
        raise ValueError(
            f"From {np.datetime64(day, 'D')} the counts are a week apart, and others are daily. If "
            "they are weekly totals, add up the daily ones too and set data.every=7. Set "
            "data.every=1 if each is one day's and the rest are missing."
        )


def _fill_days(series: pd.Series, step: int) -> pd.Series:
    """A row for every `step` days, with NaN where there is no count."""
    first, day = series.index[0], one_day(series)
    days = np.asarray((series.index - first) // day)
    if days[-1] >= MAX_DAYS:
        span = f"{day_label(first)} to {day_label(series.index[-1])}"
        raise ValueError(f"The counts run from {span}, and the limit is {MAX_DAYS:,} days.")
    if (odd := days % step).any():
        raise ConfigError(
            "data.every",
            f"totals of {step} days must be dated multiples of that apart, and {day_label(first)} "
            f"and {day_label(series.index[odd.nonzero()[0][0]])} are not.",
        )
    return series.reindex(series.index.values[0] + np.arange(0, days[-1] + 1, step) * day)
