import os
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.forecasts import flusight
from probgraph import models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder():
    if not os.environ.get("FLUSIGHT"):
        pytest.skip("FLUSIGHT does not name the folder of FluSight's data")
    return Path(os.environ["FLUSIGHT"])


@pytest.fixture(scope="module")
def georgia(folder):
    return flusight.read_history(folder).select("13")


def test_a_task_is_fitted_as_published_and_scored_as_revised(folder, georgia):
    origin, seen = pd.Timestamp("2025-03-01"), []

    def view(table):
        seen.append(flusight.this_season(table))
        return seen[-1]

    tasks = flusight.read_tasks(folder)
    scored = flusight.scores(georgia, tasks[tasks["origin"] == origin], view)
    assert seen[0].counts.index[0] == pd.Timestamp("2024-10-05")
    assert list(seen[0].counts["13"][-3:]) == [657, 437, 394]
    assert list(scored["observed"]) == [396, 365, 235, 190]
    ratio = scored["wis"].sum() / scored["FluSight-baseline"].sum()
    assert flusight.cells(scored)[0] == f"{ratio:.3f}"


@pytest.mark.parametrize(("date", "truth"), [("2025-02-01", 437), ("2025-03-01", 190)])
def test_one_season_of_one_state_is_not_extrapolated(georgia, date, truth):
    table = flusight.this_season(georgia.as_of(date))
    draws = models.forecast_counts(table, 4, seed=0).draws[:, -1, 0]
    low, median, high = draws.quantile([0.05, 0.5, 0.95]).to_numpy()
    assert low < truth < high
    assert median < 1.5 * table.counts["13"].iloc[-1]
