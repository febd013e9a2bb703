"""Sums of components, against statsmodels and on the Mauna Loa record."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import to_arviz
from probgraph.models.state_space import (
    Autoregression,
    Level,
    Regression,
    Season,
    Trend,
    decompose,
    structural,
)
from probgraph.models.state_space.steps import on_even_steps
from tests.blocks import ROOT, blocks, run_by

RNG = np.random.default_rng(0)
MONTHS = pd.period_range("2020-01", periods=36, freq="M", name="month")
X = pd.DataFrame({"rain": RNG.normal(5, 1, 36)}, MONTHS)
Y = pd.Series(50 + RNG.normal(size=36).cumsum() + 2 * X["rain"], name="sales")[:30]
SCALES = {"noise_scale": 0.4, "level_scale": 0.3, "trend_scale": 0.05, "season_scale": 0.1}


def reference(y, seasons, values, exog=None):
    """The same model in statsmodels, with the default starts, smoothed at these values."""
    from statsmodels.tsa.statespace.initialization import Initialization
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    seen, partial = y[~np.isnan(y)], values.get("ar_partial", [])
    model = UnobservedComponents(
        y,
        "lltrend",
        freq_seasonal=[{"period": period, "harmonics": n} for period, n in seasons],
        autoregressive=len(partial),
        exog=exog,
        loglikelihood_burn=0,
    )
    size = model.k_states - len(partial)
    spreads = np.full(size, 2 * np.abs(seen - seen.mean()).max())
    spreads[1] = 2 * np.sqrt(np.mean(np.diff(seen) ** 2))
    start = Initialization(model.k_states)
    start.set((0, size), "known", seen.mean() * np.eye(size)[0], np.diag(spreads**2))
    parameters = [values[name] ** 2 for name in values if name.endswith("_scale")]
    if partial:
        start.set((size, model.k_states), "stationary")
        parameters += [partial[0] * (1 - partial[1]), partial[1]]
    model.ssm.initialization, model.ssm.tolerance = start, 0
    return model.smooth(parameters + values.get("regression_coefficients", []))


def log_likelihood(y, components, values):
    return structural(y, components, priors=values).log_density({})


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e-40, 1e40])
def test_the_likelihood_is_that_of_statsmodels_in_any_unit(unit):
    values = SCALES | {"long_scale": 0.02, "ar_scale": 0.5}
    values |= {"ar_partial": [0.6, -0.3], "regression_coefficients": [1.7]}
    y, x = Y.where(np.arange(30) != 7), X[:30].to_numpy()
    exact = reference(y.to_numpy(), [(4, 2), (10.5, 2)], values, x - x.mean()).llf
    seasons = Season(4, name="season") + Season(10.5, 2, "long")
    parts = Level() + Trend() + seasons + Autoregression(2) + Regression(X[::-1])
    scaled = {k: v if k == "ar_partial" else unit * np.array(v) for k, v in values.items()}
    found = log_likelihood(unit * y.dropna().sample(frac=1, random_state=0), parts, scaled)
    assert found + 29 * np.log(unit) == pytest.approx(exact, rel=1e-10)


@pytest.mark.slow(optimised=False)
def test_forecasts_and_components_have_the_moments_of_statsmodels():
    y, values, draws = (
        Y.where(np.arange(30) != 7),
        SCALES | {"regression_coefficients": [1.7]},
        4000,
    )
    m = structural(y, Level() + Trend() + Season(4) + Regression(X))
    fit = to_arviz(
        {"posterior": {k: np.full((1, draws, *np.shape(v)), v) for k, v in values.items()}}
    )
    x = X.to_numpy() - X[:30].to_numpy().mean()
    exact = reference(np.append(y, [np.nan] * 6), [(4, 2)], values, x)

    def check(found, mean, variance):
        assert np.abs((found[0].mean("draw") - mean) / np.sqrt(variance / draws)).max() < 4.5
        assert np.abs(found[0].var("draw") / variance - 1).max() < 4.5 * np.sqrt(2 / draws)

    sales = pg.sample_predictive(m, fit, data=X[30:], seed=1)["posterior_predictive"]["sales"]
    assert sales.indexes["time"].equals(MONTHS[30:].to_timestamp())
    check(sales, exact.forecasts[0, 30:], exact.forecasts_error_cov[0, 0, 30:])
    parts = decompose(m, fit, data=X.assign(sales=[*y, *np.zeros(6)]), seed=1)
    assert parts.indexes["time"].equals(MONTHS.to_timestamp())
    check(parts["level"] + parts["trend"], exact.level.smoothed, exact.level.smoothed_cov)
    check(parts["trend_slope"], exact.trend.smoothed, exact.trend.smoothed_cov)
    waves = np.array([0, 0, 1, 0, 1, 0])
    variance = np.einsum("i,ijt,j", waves, exact.smoothed_state_cov, waves)
    check(parts["season"], waves @ exact.smoothed_state, variance)
    np.testing.assert_allclose(parts["regression"][0, 0], 1.7 * x[:, 0], atol=1e-12)
    # The paths are whole: the first forecast step follows from the last fitted one.
    check(parts["trend_slope"].diff("time")[..., 29], 0, SCALES["trend_scale"] ** 2)


@pytest.fixture
def co2():
    if "CO2" not in os.environ:
        pytest.skip("CO2 does not name the folder of mauna_loa.csv")
    return pd.read_csv(Path(os.environ["CO2"], "mauna_loa.csv"), index_col="month")["ppm"]


@pytest.mark.slow
def test_mauna_loa_has_the_likelihood_of_statsmodels(co2):
    values = dict(zip(SCALES, [0.15, 0.15, 0.004, 0.004]))
    exact = reference(co2.to_numpy(), [(12, 6)], values).llf
    found = log_likelihood(co2, Level() + Trend() + Season(12), values)
    assert found == pytest.approx(exact, rel=1e-9)


@pytest.mark.long
def test_held_out_years_of_mauna_loa_are_forecast(co2):
    past, held_out = co2[:-60], co2[-60:]
    m = structural(past, Level() + Trend() + Season(12))
    fit = pg.sample(m, 400, chains=2, seed=1, progress=False)
    ahead = pg.sample_predictive(m, fit, coords={"time": pd.to_datetime(held_out.index)}, seed=1)
    draws = ahead["posterior_predictive"]["ppm"].to_numpy().reshape(-1, 60)
    low, high = np.quantile(draws, [0.025, 0.975], 0)
    # The baseline repeats the last year, with its rise.
    last, rise = past[-12:].to_numpy(), past[-12:].mean() - past[-24:-12].mean()
    baseline = (last + rise * np.arange(1, 6)[:, None]).ravel()
    errors = [np.sqrt(np.mean((x - held_out) ** 2)) for x in (draws.mean(0), baseline)]
    covered = held_out.between(low, high).mean()
    print(f"RMSE {errors[0]:.2f} ppm, baseline {errors[1]:.2f}; 95% band covers {covered:.0%}")
    assert errors[0] < 0.1 * (held_out.iloc[-1] - past.iloc[-1])
    assert covered >= 0.9


@pytest.mark.long
def test_the_manuals_example_recovers_the_effect_of_its_predictor():
    first, *_ = blocks(ROOT / "docs" / "models" / "state-space.md")
    exec(first.code + run_by(__file__), names := {})
    effect = names["idata"]["posterior"]["regression_coefficients"]
    assert abs(effect.mean() + 5) < 4 * effect.std() < 1
    assert np.std(names["fitted"].mean(["chain", "draw"])[:150] - names["sales"].to_numpy()) < 1
    assert names["ahead"].indexes["time"].equals(names["weeks"][150:])


@pytest.mark.long
def test_a_fit_does_not_depend_on_the_units():
    def summary(unit):
        m = structural(unit * (Y + 1e6), Level() + Regression(X / unit))
        names = ["level_scale", "noise_scale", "regression_coefficients"]
        found = pg.summary(pg.sample(m, chains=2, seed=1, progress=False, var_names=names))
        powers = np.where(found.index.str.startswith("regression"), 2, 1)
        return found[["mean", "mcse_mean"]].to_numpy().T / unit**powers

    (small, first), (large, second) = summary(1e-15), summary(1e15)
    assert np.all(np.abs(small - large) < 4 * np.hypot(first, second))


def dates(freq, start="2023-01-01", **options):
    return pd.date_range(start, periods=40, freq=freq, **options)


GRIDS = {
    **{freq: dates(freq) for freq in ["MS", "ME", "BME", "QS-FEB", "YE", "W-WED", "28D", "15min"]},
    "mid-month": dates(pd.DateOffset(months=1), "2023-01-15"),
    "days as the clocks change": dates("D", "2023-03-10", tz="Europe/Berlin"),
    "hours as the clocks change": dates("h", "2023-10-28 12:00", tz="Europe/Berlin"),
    "years": pd.Index(range(1980, 2020)),
    "fractions": pd.Index(2000 + np.arange(40) / 12),
}


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_skipped_and_unsorted_times_are_put_on_their_steps(grid):
    kept = np.random.default_rng(0).permutation(np.delete(np.arange(40), [1, 2, 20]))
    found = on_even_steps(pd.Series(kept, grid[kept]), None)
    np.testing.assert_array_equal(found, np.where(np.isin(range(40), kept), range(40), np.nan))
    assert (found.index[kept] == grid[kept]).all()


def test_periods_text_and_stated_steps_are_read():
    for index in MONTHS, MONTHS.astype(str), pd.Index(MONTHS.to_timestamp().date):
        found = on_even_steps(pd.Series(1.0, index.delete(3)), None)
        assert found.index.equals(MONTHS.to_timestamp())
    weekdays = pd.Series(1.0, dates("B").delete(3))
    assert [len(on_even_steps(weekdays, freq)) for freq in "BD"] == [40, 54]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (dates("D").insert(0, dates("D")[5]), "2023-01-06 00:00:00 more than once"),
        (dates("D").insert(0, pd.NaT), "missing time"),
        (dates("B").delete(3), "leave out weekends"),
        (dates("W").insert(0, pd.Timestamp("2023-01-09")), "2023-01-09 00:00:00 is not a whole"),
        (dates("s").insert(0, pd.Timestamp("1970-01-01")), "the limit is"),
        (["01/02/2023", "01/03/2023", "01/04/2023"], "give the format"),
        ([202311, 202312, 202401], "look like dates"),
        ([2, 0, 1], "row numbers"),
        ([0.0, 1.0, 2.0, 3.5], "3.5 is not a whole"),
    ],
)
def test_doubtful_times_are_refused(index, message):
    with pytest.raises(ValueError, match=message):
        structural(pd.Series(np.arange(len(index)), index), Level())


@pytest.mark.parametrize(
    ("components", "priors", "message"),
    [
        (Level(), {"trend_scale": 1}, "The names are level_start, level_scale, noise_scale"),
        (Level(), {"level_scale": dist.Normal(0, 1)}, "must lie within"),
        (Level(), {"level_scale": -1}, "must lie within"),
        (Level(), {"level_start": dist.Cauchy(0, 1)}, "must be a scalar Normal"),
        (Season(4) + Season(4), {}, "Two components are called 'season_4'"),
        (Season(4) + Season(4, name="other"), {}, "in another season too"),
        (Regression(X[1:]), {}, "'rain'.* no finite value at 2020-01-01"),
        (Regression(X * 0), {}, "does not vary"),
        (Regression(X.to_timestamp().resample("D").ffill()), {}, "between two steps"),
    ],
)
def test_bad_components_and_priors_are_refused(components, priors, message):
    with pytest.raises(ValueError, match=message):
        structural(Y, components, priors=priors)


def test_seasons_share_no_wave_and_get_an_intercept():
    m = structural(Y, Season(3) + Season(6))
    assert list(m) == ["season_3_scale", "season_6_scale", "noise_scale", "sales"]
    assert {k: x.sum() for k, x in m.loadings.items()} == {
        "intercept": 1,
        "season_3": 1,
        "season_6": 2,
    }


@pytest.mark.long
@pytest.mark.parametrize("name", ["mid-month", "days as the clocks change", "years"])
def test_a_forecast_that_skips_steps_counts_them(name):
    grid = GRIDS[name]
    m = structural(pd.Series(np.arange(10.0), grid[:10]), Trend(), priors={"trend_scale": 0})
    fit = to_arviz({"posterior": {"noise_scale": np.full((1, 2), 1e-3)}})
    found = pg.sample_predictive(m, fit, coords={"time": grid[[39, 12]]}, seed=1)
    np.testing.assert_allclose(found["posterior_predictive"]["y"][0, 0], [39, 12], atol=0.05)
