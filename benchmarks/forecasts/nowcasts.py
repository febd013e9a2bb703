"""Nowcasts of Germany's severe respiratory admissions, beside those that RESPINOW published.

python -m benchmarks.forecasts.nowcasts     # with RESPINOW naming the folder of the data
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import pandas as pd

from probgraph.models import CountTable, nowcast, weighted_interval_score

LEVELS = np.array([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975])
PUBLISHED = ["KIT-epinowcast", "KIT-simple_nowcast", "RIVM-GAM"]
MAX_DELAY = 4  # weeks: the hub scores the count that is known by then


def scores(folder: Path) -> pd.DataFrame:
    """The published tasks, with our `wis`, `covered_50` and `covered_95` on each."""
    triangle = pd.read_csv(folder / "sari_triangle.csv").drop(columns=["year", "week"])
    table = CountTable.from_triangle(triangle, group_column="age_group", max_delay=MAX_DELAY)
    tasks = pd.read_csv(
        folder / "published_wis.csv", parse_dates=["forecast_date", "target_end_date"]
    )
    for today, asked in tasks.groupby("forecast_date"):
        quantiles = nowcast(table.as_of(today), seed=0).quantile(LEVELS, "draw", skipna=False)
        for row, date, place in asked[["target_end_date", "age_group"]].itertuples():
            q, y = quantiles.sel(date=date, place=place).to_numpy(), table.counts.at[date, place]
            tasks.loc[row, "wis"] = weighted_interval_score(q, y, LEVELS)
            tasks.loc[row, "covered_50"] = float(q[2] <= y <= q[-3])
            tasks.loc[row, "covered_95"] = float(q[0] <= y <= q[-1])
    return tasks


def rows(folder: Path) -> list[list[str]]:
    """Each method's name, mean WIS, and the coverage of its 50% and 95% intervals."""
    mean = scores(folder).mean(numeric_only=True, skipna=False)
    ours = ["probgraph", f"{mean.wis:.0f}", f"{mean.covered_50:.2f}", f"{mean.covered_95:.2f}"]
    return [ours, *([name, f"{mean[name]:.0f}", "", ""] for name in PUBLISHED)]


if __name__ == "__main__":
    for cells in rows(Path(os.environ["RESPINOW"])):
        print(*cells, sep="\t")
