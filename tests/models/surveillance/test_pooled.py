import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import probgraph as pg
from probgraph import models
from probgraph.models.surveillance import pooled
from probgraph.models.surveillance.features import PREDICTORS, features_of
from probgraph.models.surveillance.trends import filter_trend, weekday_effects


def table_of(counts, every=7):
    dates = pd.date_range("2021-03-06", periods=len(counts), freq=f"{every}D")
    return models.CountTable.of(pd.DataFrame(counts, dates), every=every)


def suppressed(table, limit=5):
    low = table.counts < limit
    return replace(table, counts=table.counts.mask(low), below=(low * limit).where(low))


def waves(rng, dates, sizes):
    """Negative binomial counts whose growth rate wanders, partly in step, with no season."""
    growth, level, rates = 0, 0, []
    for _ in range(dates):
        growth = 0.85 * growth - 0.02 * level + 0.06 * (rng.normal() + rng.normal(size=len(sizes)))
        level = level + growth
        rates.append(sizes * np.exp(level))
    return rng.poisson(rates * rng.gamma(100, 0.01, np.shape(rates)))


def test_trend_finds_the_level_and_growth_across_a_gap():
    counts = np.round(1000 * np.exp(0.1 * np.arange(20)))
    level = np.log(counts[-1])
    counts[[0, 15, 18]] = np.nan
    trend = filter_trend(table_of(counts), np.ones((20, 1)), 0.2)
    assert np.isnan(trend.level[0])
    assert np.isfinite(trend.level[1:]).all()
    assert trend.level[-1, 0] == pytest.approx(level, abs=0.01)
    assert 0.07 < trend.growth[-1, 0] < 0.1  # damped a little


def test_suppressed_counts_pull_the_level_down_where_gaps_do_not():
    table = suppressed(table_of([40] * 10 + [2] * 6))
    assert features_of(table, 1).level[-1, 0] < 5
    assert features_of(replace(table, below=None), 1).level[-1, 0] == pytest.approx(40, rel=0.05)


def test_weekday_effects_are_found_for_each_place_and_not_made_up():
    truth = np.array([[0, 0, 3, 1, 1, 1, 1], [0.5, 0.5, 1.2, 1.2, 1.2, 1.2, 1.2]]).T
    rates = 2000 * np.exp(0.01 * np.arange(70))[:, None] * np.tile(truth, (10, 1))
    found = weekday_effects(table_of(np.random.default_rng(0).poisson(rates), 1), 7)
    np.testing.assert_allclose(found[-7:], truth, atol=0.08)
    working_days = np.random.default_rng(0).poisson(rates) * np.where(rates > 0, 1, np.nan)
    found = weekday_effects(table_of(working_days[:, 0], 1), 7)[-5:, 0]
    np.testing.assert_allclose(found / found[-1], truth[2:, 0], rtol=0.08)
    assert (weekday_effects(table_of([1, 3, 8, 26, 76, 225, 298], 1), 7) == 1).all()


def test_one_season_has_no_seasonal_predictors():
    columns = np.isin(PREDICTORS, ["height", "depletion", "drift", "cos", "sin"])
    assert not features_of(table_of(np.arange(35)), 1).predictors[..., columns].any()
    assert features_of(table_of(np.arange(90)), 1).predictors[..., columns].any((0, 1)).all()


def test_likelihood_is_the_weighted_logistic_mass_of_each_interval():
    table = suppressed(table_of([9, 2, 7, np.nan, 30, 12]))
    table.counts.iloc[-1] = 0
    model, features = models.pooled_regression(table, 2), features_of(table, 2)
    prior = pooled._prior_centres(table, np.array([1, 2]))
    intervals = {1: (-np.inf, 4.5), 2: (6.5, 7.5), 4: (29.5, 30.5), 5: (-np.inf, 0.5)}

    def by_hand(coefficient, noise):
        total = stats.lognorm([0.25, 0.5, 0.5], scale=prior["noise"]).logpdf(noise).sum()
        for origin, lead in itertools.product([0, 1, 2, 4], [1, 2]):
            if origin + lead in intervals:
                m, x, s2 = (array[origin, 0] for array in features[:3])
                sd = np.sqrt(noise[lead - 1] ** 2 @ [1 / m, 1, s2])
                law = stats.logistic(x @ coefficient[lead - 1], sd * np.sqrt(3) / np.pi)
                edges = [
                    y if np.isinf(y) else (((y + 1) / (m + 1)) ** 0.15 - 1) * (m + 1) / (0.15 * m)
                    for y in intervals[origin + lead]
                ]
                total += np.log(np.diff(law.cdf(edges))[0]) / lead
        return total

    other = prior | {"noise": prior["noise"] * [2, 0.5, 3]}
    change = model.log_density(other) - model.log_density(prior)
    assert change == pytest.approx(by_hand(**other) - by_hand(**prior), rel=1e-9)


def test_doubling_time_is_negative_for_halving():
    rates = xr.DataArray(np.log([[2, 0.5]]) / 7, dims=("draw", "place"))
    forecast = models.CountForecast(table_of([1, 2]), xr.DataArray(), growth_rate=rates)
    np.testing.assert_allclose(forecast.doubling_time, [[7, -7]])


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="steps must be a positive whole number"):
        models.forecast_counts(table_of([1, 2]), 0)
    with pytest.raises(ValueError, match="no counts"):
        models.forecast_counts(replace(table_of([1]), counts=table_of([1]).counts * np.nan), 4)


@pytest.mark.slow(optimised=False)
def test_short_series_are_damped_and_share_one_program(compiled):
    def last_quantiles(table):
        draws = models.forecast_counts(table, 4, seed=0).draws.to_numpy()
        assert (draws >= 0).all()
        assert (draws == np.round(draws)).all()
        return np.quantile(draws[:, -1, 0], [0.05, 0.5, 0.95])

    doubling = table_of([10, 20, 40, 80, 160, 320])
    assert 320 < last_quantiles(doubling)[1] < 320 * 2**4 / 3
    compiled.clear()
    assert last_quantiles(models.CountTable.of(doubling, 900))[2] == 900
    assert (last_quantiles(table_of([0] * 30)) <= [0, 0, 3]).all()
    assert last_quantiles(suppressed(table_of([2] * 25 + [6])))[2] < 40
    assert not compiled
    assert last_quantiles(table_of([5]))[2] < 100
    steady = np.random.default_rng(0).poisson(1000, 10)
    low, _, high = last_quantiles(table_of(steady))
    assert 750 < low < 1000 < high < 1300  # the prior alone has a factor of 2 either way
    assert last_quantiles(table_of([*steady, 1300, 1700]))[1] > 2000  # and an onset ends the calm
    rare = models.forecast_counts(table_of(np.random.default_rng(0).poisson(0.2, 150)), 4, seed=0)
    assert 0.25 < (rare.growth_rate > 0).mean() < 0.75
    assert last_quantiles(table_of([1000] * 12 + [300]))[1] > 800  # late reports, not a fall
    fresh, stale = (last_quantiles(table_of([100] * 10 + [np.nan] * gap)) for gap in (0, 6))
    assert stale[0] < fresh[0] < 100 < fresh[2] < stale[2]


@pytest.mark.slow
def test_intervals_cover_simulated_waves_and_beat_the_baseline():
    table = table_of(waves(np.random.default_rng(0), 150, np.geomspace(3, 3000, 12)))
    origins = table.counts.index[60:146:12]
    result = models.backtest(models.forecast_counts, table, 4, dates=origins)
    # The 384 scores are worth about 50 independent ones, so these are two standard errors.
    assert result.coverage_50 == pytest.approx(0.5, abs=0.14)
    assert result.coverage_90 == pytest.approx(0.9, abs=0.085)
    assert result.relative_wis < 1


@pytest.mark.slow(optimised=False)
def test_daily_paths_keep_their_weekdays_and_hang_together():
    week = np.array([0, 0, 3, 1, 1, 1, 1])
    counts = np.random.default_rng(0).poisson(np.tile(week, 9)[:, None] * [500, 800, 0])
    table = table_of(counts, 1)
    table.counts["2"] = np.nan
    with pytest.warns(UserWarning, match=r"no counts.*'2'"):
        draws = models.forecast_counts(table, 14, seed=0).draws.to_numpy()
    np.testing.assert_allclose(np.median(draws[:, :7, 0], 0), 500 * week, rtol=0.08)
    assert stats.spearmanr(draws[:, 12, 0], draws[:, 13, 0])[0] > 0.5
    assert stats.spearmanr(draws[:, 13, 0], draws[:, 13, 1])[0] > 0.1


@pytest.mark.slow
def test_laplace_gives_the_forecast_of_nuts_on_a_short_series():
    table = table_of([12, 20, 18, 35, 60, 71, 130, 150, 210, 190])
    nuts, laplace = (
        models.forecast_counts(table, 4, seed=0, draws=8000, fit=fit).draws.to_numpy()[..., 0]
        for fit in (lambda model: pg.sample(model, chains=2, seed=0), None)
    )
    for level in 0.05, 0.25, 0.5, 0.75, 0.95:
        below = (nuts <= np.quantile(laplace, level, axis=0)).mean(0)
        np.testing.assert_allclose(below, level, atol=0.025)
