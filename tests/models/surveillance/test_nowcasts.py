"""Nowcasts, against simulated counts whose final values are known."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.forecasts import nowcasts, outbreaks
from probgraph.models import CountTable, incomplete_counts, nowcast, reporting_delays


def series(counts, every=1):
    dates = pd.date_range(end="2024-03-03", periods=len(counts), freq=f"{every}D")
    return pd.Series(counts, dates, float)


def cases(r, seed=0):
    return outbreaks.daily_cases(r, 2800, np.random.default_rng(seed), delay=[1.0], noise=0.06)


@pytest.mark.parametrize("shares", [(0.86, 0.67, 0.38), (1, 0, 0)])
def test_a_sudden_fall_in_one_snapshot_is_filled_in(shares):
    final = cases(np.full(60, 1.1))
    first = final.copy()
    first.iloc[-3:] = (final.iloc[-3:] * shares).astype(int)
    draws = nowcast(first, seed=0)[:, -3:, 0]
    np.testing.assert_allclose(draws.median("draw"), final.iloc[-3:], rtol=0.2)
    flagged = incomplete_counts(first).iloc[:, 0]
    assert flagged.iloc[-2:].all()
    assert not flagged.iloc[:-4].any()


def test_an_unfinished_week_is_filled_in():
    assert nowcast(series([1000] * 12 + [300], 7), seed=0)[:, -1].median() == pytest.approx(
        1000, 0.1
    )


@pytest.mark.parametrize(
    "counts",
    [
        cases(np.full(60, 1.1)),
        cases(np.repeat([1.1, 0.7], [46, 14])),
        series([1, 3, 9, 20, 41, 60, 44, 25, 11, 4, 2, 1]),
        series([100, 150, 300, 500, 700, 650, 800, 1100, 1400, 1346, 1232, 657, 437, 394], 7),
        series([0] * 40),
    ],
    ids=["growth", "decline", "short outbreak", "weekly decline", "zeros"],
)
def test_complete_counts_are_left_alone(counts):
    assert not incomplete_counts(counts).any(axis=None)


def test_gaps_stay_and_a_vague_trend_fills_in_nothing_absurd():
    draws = nowcast(series([np.nan] * 25 + [6], 7), seed=0)
    assert draws[:, :-1].isnull().all()
    assert draws[:, -1].median() == 6
    assert draws[:, -1].quantile(0.95) < 60


def test_delays_cannot_be_learned_from_one_snapshot():
    with pytest.raises(ValueError, match="snapshots or a reporting triangle"):
        reporting_delays(series([1, 2, 3]))


def geometric(hazard):
    return list(1 - (1 - hazard) ** np.arange(1, 4))


def weekly_table(shares_of, rng):
    """Twelve places' counts as known in their last week, and as they end."""
    mean = 2000 * np.exp(np.sin(np.arange(30)[:, None] / 5 + np.arange(12)))
    final, frames = rng.poisson(mean * rng.lognormal(0, 0.15, mean.shape)), []
    for place, counts in enumerate(final.T):
        known = [shares_of(week, place) for week in range(30)] * rng.lognormal(0, 0.01, (30, 3))
        totals = np.column_stack([np.round(counts[:, None] * known), counts])
        frame = pd.DataFrame(np.diff(totals, prepend=0), series(counts, 7).index)
        frames.append(frame.assign(place=f"{place:02}"))
    return CountTable.from_triangle(pd.concat(frames), group_column="place"), final


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(
    ("shares_of", "skipped"),
    [
        (lambda week, place: geometric(0.6 + 0.02 * place), []),
        (lambda week, place: [0.6 + 0.02 * place, 0.9, 0.97], []),
        (lambda week, place: geometric(0.55 if week < 22 else 0.75), []),
        (lambda week, place: [0.55 if week < 22 else 0.75, 0.9, 0.97], []),
        (lambda week, place: [0.7, 0.9, 0.97], [1, 2, 5, 6, 7, 11, 13]),
        (lambda week, place: [1.2, 1.05, 1.01], []),
    ],
    ids=["places", "places' first week", "change", "first week's change", "gaps", "corrections"],
)
def test_snapshots_show_what_is_still_to_come(shares_of, skipped):
    table, final = weekly_table(shares_of, np.random.default_rng(0))
    kept = [date for back, date in enumerate(list(table.snapshots)[::-1], 1) if back not in skipped]
    draws = nowcast(replace(table, snapshots={d: table.snapshots[d] for d in kept}), seed=0)
    low, median, high = draws[:, -3:].quantile([0.05, 0.5, 0.95], "draw").to_numpy()
    assert np.abs(median / final[-3:] - 1).mean(1).max() < 0.05  # the newest are 20% to 40% out
    assert np.mean((low <= final[-3:]) & (final[-3:] <= high)) > 0.75  # 0.9, less 3 sd of 36 cells


@pytest.mark.slow(optimised=False)
def test_few_snapshots_and_many_share_one_program(compiled):
    table, _ = weekly_table(lambda week, place: geometric(0.6), np.random.default_rng(0))
    nowcast(table, seed=0)
    compiled.clear()
    for date in table.counts.index[[2, 9]]:
        nowcast(table.as_of(date), seed=0)
    assert not compiled


@pytest.mark.slow(optimised=False)
def test_daily_nowcasts_know_that_little_is_reported_at_weekends():
    rng, final = np.random.default_rng(0), cases(np.full(70, 1.0))
    hazards = [[0.5, 0.5, 0.5, 0.5, 0.5, 0.15, 0.15][day % 7] for day in range(21)]
    rows = []
    for date, count in final.items():
        hazard = np.append(hazards[date.weekday() :][:12], 1)
        rows.append(rng.multinomial(count, hazard * np.cumprod([1, *(1 - hazard[:-1])])))
    table = CountTable.from_triangle(pd.DataFrame(rows, final.index))
    for today in final.index[[-4, -1]]:  # a Thursday and a Sunday
        median = nowcast(table.as_of(today), seed=0)[:, -4:, 0].median("draw")
        np.testing.assert_allclose(median, final[:today].iloc[-4:], rtol=0.15)


@pytest.mark.long
@pytest.mark.skipif("RESPINOW" not in os.environ, reason="RESPINOW does not name its folder")
def test_nowcasts_score_as_well_as_the_best_that_respinow_published():
    found = nowcasts.scores(Path(os.environ["RESPINOW"])).mean(numeric_only=True, skipna=False)
    assert found.wis < found[nowcasts.PUBLISHED].min()
    assert 0.9 < found.covered_95 < 0.99
