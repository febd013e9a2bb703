"""The renewal model, against outbreaks that NumPy simulates from a known R(t)."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.forecasts import outbreaks
from benchmarks.forecasts.outbreaks import GENERATION, daily_cases
from probgraph import core as pg
from probgraph.core.graph.traversal import evaluate
from probgraph.models import CountTable, forecast_renewal, renewal
from probgraph.models.surveillance.infections import lagged_sums
from probgraph.models.surveillance.renewals import _padded
from probgraph.ppl.spec.model_spec import bind, outcomes

WEEKS = pd.date_range("2024-01-06", periods=6, freq="7D")


def forecast(counts, steps=7):
    result = forecast_renewal(counts, steps, generation_time=GENERATION, seed=0)
    assert not result.idata["sample_stats"]["diverging"].any()
    return result


@pytest.mark.parametrize(("lags", "every"), [(1, 1), (5, 1), (7, 7), (10, 7)])
def test_lagged_sums_are_a_convolution(lags, every):
    rng = np.random.default_rng(0)
    x, weights = rng.random((2, 60)), rng.random(lags)
    (found,) = evaluate([lagged_sums(pg.constant(x), weights, 6, every)], {})
    exact = [np.convolve(row, weights)[59 - 5 * every : 60 : every] for row in x]
    np.testing.assert_allclose(found, exact)


def test_what_cannot_be_fitted_is_refused():
    counts = pd.DataFrame({"A": [1, 2, 3, 4, 5, 6], "B": np.nan}, WEEKS)
    with pytest.raises(ValueError, match=r"needs generation_time.*dist\.Gamma.*probabilities"):
        forecast_renewal(counts, 2)
    with pytest.raises(ValueError, match="'B' has no counts"):
        renewal(counts, GENERATION)
    with pytest.raises(ValueError, match="whole counts"):
        renewal(counts["A"] / 2, GENERATION)


@pytest.mark.slow(optimised=False)
def test_the_newest_counts_falling_suddenly_is_not_a_fall_in_transmission():
    rng = np.random.default_rng(0)
    counts = daily_cases(np.full(60, 1.1), 2800, rng, delay=[1.0], noise=0.06)
    counts.iloc[-3:] = [4690, 3528, 1417]  # later revised to 5449, 5305 and 3693
    result = forecast(counts)
    low, median, high = result.r_t[:, -1, 0].quantile([0.05, 0.5, 0.95])
    assert 1 < median < 1.2
    assert low < 1.1 < high
    assert result.draws.sum("date").median() > counts.iloc[-14:-7].sum()


@pytest.mark.slow(optimised=False)
def test_a_sustained_decline_is_seen_and_forecast():
    rng = np.random.default_rng(0)
    counts = daily_cases(np.repeat([1.1, 0.7], [46, 21]), 2800, rng, delay=[1.0], noise=0.06)
    result = forecast(counts.iloc[:-7])
    low, high = result.r_t[:, -1, 0].quantile([0.05, 0.95])
    assert low < 0.7 < high < 0.9
    assert result.growth_rate.quantile(0.95) < 0
    low, high = result.draws.sum(("date", "place")).quantile([0.05, 0.95])
    assert low < counts.iloc[-7:].sum() < high < counts.iloc[-14:-7].sum()
    assert (result.draws["date"] == counts.index[-7:]).all()


@pytest.mark.slow(optimised=False)
def test_weekly_places_with_gaps_and_suppressed_counts(compiled):
    rng, truth = np.random.default_rng(0), {"falls": 0.8, "rises": 1.2}
    daily = {name: daily_cases(np.full(112, r), 3, rng) for name, r in truth.items()}
    counts = pd.DataFrame(daily).resample("W").sum().astype(float)
    counts.iloc[[4, 10], 1] = np.nan, -3
    hidden = counts.ge(0) & counts.lt(5)
    table = replace(CountTable.of(counts.mask(hidden)), below=hidden.where(hidden) * 5.0)
    result = forecast(table, 2)
    np.testing.assert_allclose(result.r_t[:, 3:-5].median(("draw", "date")), [0.8, 1.2], atol=0.04)
    (observed,) = outcomes(result.model)  # gaps and padding are missing, and not zeros
    assert np.isfinite(observed.value).sum() == table.counts.count().sum()

    # Each suppressed cell adds the log probability of a count below 5, and is not dropped.
    posterior = result.idata["posterior"].isel(chain=0, draw=0)
    names = ["excess_volatility", "noise", "level", "shape", "nowcast_error"]
    point = {name: posterior[name].to_numpy() for name in names}
    mean = posterior["expected"].to_numpy()[-len(counts) :][hidden]
    size = np.broadcast_to(point["noise"] ** -2, hidden.shape)[hidden]
    term, *latents = bind(result.model, [result.model[name] for name in ["suppressed", *names]])
    (found,) = evaluate([term], dict(zip(latents, point.values())))
    assert hidden.sum(axis=None) > 4
    assert found == pytest.approx(stats.nbinom(size, size / (size + mean)).logcdf(4).sum(), 1e-4)

    compiled.clear()
    forecast(table.as_of(counts.index[-4]), 2)  # with fewer counts, and fewer suppressed
    assert not compiled


def test_a_table_and_its_past_are_padded_alike():
    table = CountTable.of(pd.Series(1, pd.date_range("2024-01-06", periods=33, freq="7D")))
    assert len(_padded(table.as_of("2024-03-02")).counts) == len(_padded(table).counts) == 64


@pytest.mark.long
@pytest.mark.parametrize(("every", "snapshots"), [(1, True), (1, False), (7, True)])
def test_intervals_cover_the_true_r_under_right_truncation(every, snapshots):
    found = outbreaks.coverage(40, every=every, snapshots=snapshots)
    for shares in (found.overall, found.last_week):
        assert abs(shares.mean() - 0.9) < 3 * max(shares.sem(), 0.02)
    assert not found.divergences.any()
