"""The default forecaster on FluSight's tasks, from the hub's files as they were first published."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from probgraph.models import CountForecast, CountTable, backtest, forecast_counts

BASELINE, PUBLISHED = "FluSight-baseline", ["FluSight-ensemble", "UMass-flusion"]
WEEK, STEPS = pd.Timedelta(days=7), 4
# Large and small, from every region: CA, GA, TX, NY, IL, WA, CO, MN, ME and NM.
TEN_STATES = ["06", "13", "48", "36", "17", "53", "08", "27", "23", "35"]

View = Callable[[CountTable], CountTable]  # what the forecaster is shown of all that was known


def with_snapshots(table: CountTable) -> CountTable:
    return table


def newest_file(table: CountTable) -> CountTable:
    return replace(table, snapshots={})


def this_season(table: CountTable) -> CountTable:
    """The newest file, from the last 1 October on."""
    last = table.counts.index[-1]
    start = pd.Timestamp(last.year - (last.month < 10), 10, 1)
    return replace(table, counts=table.counts.loc[start:], snapshots={})


def read_counts(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, dtype={"location": str}, parse_dates=["date"])
    return rows.pivot(index="date", columns="location", values="value").asfreq(WEEK)


def read_history(folder: Path) -> CountTable:
    """The final counts, with every published file as a snapshot."""
    final = read_counts(folder / "final.csv")
    files = [read_counts(path) for path in sorted((folder / "as_published").glob("*.csv"))]
    snapshots = {x.index[-1]: x.reindex_like(final).loc[: x.index[-1]] for x in files}
    places = pd.read_csv(folder / "locations.csv", dtype={"location": str}, index_col="location")
    return replace(CountTable.of(final, places["population"]), snapshots=snapshots)


def read_tasks(folder: Path) -> pd.DataFrame:
    """The published scores, by `origin`, `place` and `horizon` as a backtest has them."""
    tasks = pd.read_csv(
        folder / "published_wis.csv", dtype={"location": str}, parse_dates=["reference_date"]
    )
    year = tasks["reference_date"].dt.year - (tasks["reference_date"].dt.month < 8)
    return tasks.assign(
        origin=tasks["reference_date"] - WEEK,
        place=tasks["location"],
        horizon=tasks["horizon"] + 1,
        season=[f"{start}/{(start + 1) % 100}" for start in year],
    )


def scores(history: CountTable, tasks: pd.DataFrame, view: View) -> pd.DataFrame:
    """The tasks in the places of `history`, with the columns of `Backtest.scores`."""

    def forecaster(table: CountTable, steps: int, *, seed: int) -> CountForecast:
        return forecast_counts(view(table), steps, seed=seed)

    tasks = tasks[tasks["place"].isin(history.counts.columns)]
    origins = list(tasks["origin"].unique())
    result = backtest(forecaster, history, STEPS, dates=origins, truth=history.counts)
    scored = tasks.merge(result.scores, on=["origin", "place", "horizon"])
    if not result.uses_snapshots or len(scored) < len(tasks):
        raise ValueError("Every task needs a published file to fit and a final count to score.")
    return scored


def cells(scored: pd.DataFrame, column: str = "wis") -> list[str]:
    """By season, the relative WIS on the tasks that `column` has. Then ours has its coverage."""
    seasons = scored.dropna(subset=column).groupby("season")
    figures = [seasons[column].sum() / seasons[BASELINE].sum()]
    if column == "wis":
        figures += [seasons[name].mean() for name in ("covered_50", "covered_90")]
    return [", ".join(f"{x:.3f}" for x in by_season) for by_season in figures]
