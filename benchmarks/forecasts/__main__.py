"""The tables of docs/benchmarks/forecasts.md.

FLUSIGHT=folder RESPINOW=folder python -m benchmarks.forecasts [--parts ...] [--every 3]
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.forecasts import flusight, nowcasts, timing
from benchmarks.markdown import table

ALL_LOCATIONS = {
    "file": ("All locations, the newest file alone", flusight.newest_file),
    "snapshots": ("All locations, with the earlier files", flusight.with_snapshots),
}
ONE_STATE = {
    "state": ("One state alone, all its history", flusight.newest_file),
    "season": ("One state alone, this season only", flusight.this_season),
}
PARTS = [*ALL_LOCATIONS, *ONE_STATE, "nowcast", "time"]


def folder_of(variable: str) -> Path:
    if not os.environ.get(variable):
        raise SystemExit(f"Set {variable} to the data's folder: see docs/benchmarks/forecasts.md.")
    return Path(os.environ[variable])


def flusight_rows(folder: Path, parts: list[str], every: int) -> Iterator[list[str]]:
    history, tasks = flusight.read_history(folder), flusight.read_tasks(folder)
    tasks = tasks[tasks["origin"].isin(sorted(tasks["origin"].unique())[::every])]
    for part in parts:
        if part in ALL_LOCATIONS:
            label, view = ALL_LOCATIONS[part]
            scored = flusight.scores(history, tasks, view)
        else:
            label, view = ONE_STATE[part]
            states = (history.select(state) for state in flusight.TEN_STATES)
            scored = pd.concat(flusight.scores(state, tasks, view) for state in states)
        yield [label, *flusight.cells(scored)]
    for name in flusight.PUBLISHED:
        yield [name, *flusight.cells(tasks, name), "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--every", type=int, default=1, help="score one forecast date in so many")
    options = parser.parse_args()
    parts = options.parts
    respinow = folder_of("RESPINOW") if "nowcast" in parts else None
    if backtests := [part for part in parts if part in ALL_LOCATIONS | ONE_STATE]:
        header = ["2023/24, 2024/25", "Relative WIS", "50% coverage", "90% coverage"]
        rows = flusight_rows(folder_of("FLUSIGHT"), backtests, options.every)
        print(table(header, rows), end="\n\n")
    if respinow:
        header = ["Nowcast", "Mean WIS", "50% coverage", "95% coverage"]
        print(table(header, nowcasts.rows(respinow)), end="\n\n")
    if "time" in parts:
        seconds, megabytes = timing.measure(folder_of("FLUSIGHT"))
        row = ["One date, all locations, from cold", f"{seconds:.1f}", f"{megabytes:.0f}"]
        print(table(["Forecast", "Seconds", "Peak MB"], [row]))


if __name__ == "__main__":
    main()
