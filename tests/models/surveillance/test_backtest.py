"""Backtests: the score, the flat baseline, and what each refit may see."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from probgraph import models
from probgraph.models.surveillance.backtest import HUB_LEVELS
from probgraph.models.surveillance.table import CountTable

WEEKS = pd.date_range("2024-01-06", periods=20, freq="7D")


def table_of(**places):
    return CountTable(pd.DataFrame(places, WEEKS[: len(places["a"])], dtype=float), 7)


def test_wis_equals_its_definition_by_intervals():
    rng = np.random.default_rng(0)
    q, y = np.sort(rng.normal(size=(23, 50)), axis=0), rng.normal(0, 2, 50)
    total = np.abs(y - q[11]) / 2
    for k, alpha in enumerate(2 * np.array(HUB_LEVELS[:11])):
        low, high = q[k], q[-1 - k]
        miss = np.maximum(low - y, 0) + np.maximum(y - high, 0)
        total += alpha / 2 * (high - low + 2 / alpha * miss)
    np.testing.assert_allclose(models.weighted_interval_score(q, y), total / 11.5)
    with pytest.raises(ValueError, match="a row for each of 23 levels"):
        models.weighted_interval_score(q.T, y)


def test_baseline_repeats_the_last_count_with_the_spread_of_past_changes():
    table = table_of(a=[100, 110, 100, 110], b=[50, 53, 50, np.nan], c=[np.nan] * 4)
    draws = models.flat_baseline(table, 2).draws
    np.testing.assert_array_equal(draws["date"], WEEKS[4:6])
    assert set(draws.sel(place="a")[:, 0].values) == {100, 120}
    assert set(draws.sel(place="b")[:, 0].values) == {44, 50, 56}  # two steps from the last count
    np.testing.assert_array_equal(draws.median("draw"), [[110, 50, np.nan]] * 2)


def test_baseline_of_daily_counts_repeats_each_weekday_only_if_they_differ():
    days = pd.date_range("2024-01-01", periods=24)
    counts = pd.DataFrame(
        {"weekly": np.resize([700.0, 0, 0, 0, 0, 0, 0], 24), "rising": range(24)}, days
    )
    medians = models.flat_baseline(CountTable(counts, 1), 12).draws.median("draw")
    assert medians.sel(place="weekly").values.tolist() == [0, 0, 0, 0, 700, 0, 0, 0, 0, 0, 0, 700]
    assert (medians.sel(place="rising") == 23).all()


def test_each_refit_sees_only_the_past_and_is_scored_on_what_followed():
    table, seen = table_of(a=np.arange(20) * 10, b=[5] * 19 + [np.nan]), []

    def trend(known, steps, *, seed):
        seen.append(known.counts.index[-1])
        flat = models.flat_baseline(known, steps)
        line = known.counts.to_numpy()[-1] + np.outer(np.arange(1, steps + 1), [10, 0])
        return dataclasses.replace(flat, draws=0 * flat.draws + line)

    result = models.backtest(trend, table, 4, dates=3)
    assert seen == list(WEEKS[[13, 15, 17]])
    assert result.summary("horizon")["forecasts"].tolist() == [6, 5, 4, 3]
    assert (result.relative_wis, result.coverage_50, result.uses_snapshots) == (0, 1, False)
    assert result.summary("place")["relative_wis"].tolist() == [0, 1]
    assert models.backtest(models.flat_baseline, table, 4).relative_wis == 1


def test_snapshots_are_fitted_and_the_revised_counts_scored():
    table = table_of(a=[100] * 20)
    snapshots = {day: table.counts[:day] / 2 for day in WEEKS[[9, 12]]}
    table = dataclasses.replace(table, snapshots=snapshots)
    result = models.backtest(models.flat_baseline, table, 1, truth=table.counts)
    assert result.uses_snapshots
    assert result.scores["origin"].tolist() == list(snapshots)
    assert result.scores[["median", "observed", "wis"]].to_numpy().tolist() == [[50, 100, 50]] * 2


def test_what_cannot_be_scored_is_refused():
    def blank(known, steps, *, seed):
        flat = models.flat_baseline(known, steps)
        return dataclasses.replace(flat, draws=flat.draws * np.nan)

    with pytest.raises(ValueError, match="too short for a backtest"):
        models.backtest(models.flat_baseline, table_of(a=[3, 1, 4, 1, 5, 9, 2]), 2)
    with pytest.raises(ValueError, match="2024-03-01 is not"):
        models.backtest(models.flat_baseline, table_of(a=[1] * 20), 2, dates=["2024-03-01"])
    with pytest.raises(ValueError, match="no finite value for a"):
        models.backtest(blank, table_of(a=[1] * 20), 2)


@pytest.mark.slow
@pytest.mark.skipif("FLUSIGHT" not in os.environ, reason="FLUSIGHT does not name the hub's data")
def test_baseline_scores_as_the_published_one():
    folder = Path(os.environ["FLUSIGHT"])

    def read(path):
        rows = pd.read_csv(path, dtype={"location": str}, parse_dates=["date"])
        return rows.pivot(index="date", columns="location", values="value").asfreq("7D")

    final = read(folder / "final.csv")
    published = pd.read_csv(folder / "published_wis.csv", dtype={"location": str})
    own = theirs = 0
    for path in sorted(folder.glob("as_published/*.csv"))[::3]:
        counts = read(path)
        origin = counts.index[-1]
        scores = models.backtest(
            models.flat_baseline, CountTable(counts, 7), 4, dates=[origin], truth=final
        ).scores
        tasks = published[published["reference_date"] == f"{origin + pd.Timedelta(days=7):%F}"]
        tasks = tasks.assign(place=tasks["location"], horizon=tasks["horizon"] + 1).merge(scores)
        own, theirs = own + tasks["wis"].sum(), theirs + tasks["FluSight-baseline"].sum()
    assert own == pytest.approx(theirs, rel=0.03)
