import os

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import probgraph as pg
from examples import ebola
from probgraph import distributions as dist
from probgraph import models
from probgraph.inference.results import inference_data
from probgraph.models.epidemics.forecasts import crps
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Latent

DAYS, AHEAD, DRAWS = 28, 21, 600
DATES = pd.date_range("2021-03-01", periods=DAYS + AHEAD)
PRIORS = {"r0": dist.Uniform(1.2, 1.6), "latent_period": 3, "infectious_period": 4}


def as_posterior(model, draws, *others):
    """Draws of the prior, which stand for a fit at a fraction of the cost."""
    names = [x.name for x in variables_of(model, Latent)] + list(others)
    prior = pg.sample_prior(model, draws, seed=1, var_names=names)["prior"]
    arrays = {name: x.values for name, x in prior.data_vars.items()}
    dims = {name: x.dims[2:] for name, x in prior.data_vars.items()}
    return inference_data.to_arviz({"posterior": arrays}, dims=dims, coords=model.coords)


@pytest.fixture(scope="module")
def fit():
    model = models.seir(
        {
            "onsets": models.Counts(pd.Series(5, DATES[:DAYS]), noise="poisson"),
            "removals": models.Counts([20] * 4, dates=DATES[6:DAYS:7], every=7, noise="poisson"),
        },
        population=1e6,
        transmission=models.RandomWalk(),
        priors=PRIORS | {"volatility": 0.05},
        initial_infectious=50,
        steps_per_day=2,
    )
    return model, as_posterior(model, DRAWS, "infectious", "transmission")


@pytest.fixture(scope="module")
def ahead(fit):
    return models.forecast(*fit, AHEAD, seed=2)


def test_a_forecast_keeps_the_fitted_path_and_continues_its_random_walk(fit, ahead):
    for name in "infectious", "transmission":
        np.testing.assert_allclose(ahead[name][..., :DAYS], fit[1]["posterior"][name], rtol=1e-10)
    steps = np.diff(np.log(ahead["transmission"].values[0, :, DAYS - 1 :])) / 0.05
    assert np.abs(steps.T @ steps / DRAWS - np.eye(AHEAD)).max() < 4.5 * (2 / DRAWS) ** 0.5
    assert {way: list(ahead.idata.attrs[way]) for way in ("reused", "extended", "drawn")} == {
        "reused": ["r0"],
        "extended": ["walk"],
        "drawn": ["reported_onsets", "reported_removals"],
    }


@pytest.mark.slow(optimised=False)
def test_a_scenario_scales_transmission_from_its_dates_on(fit, ahead):
    changed = models.forecast(*fit, AHEAD, scenario={DATES[40]: 0, "2021-03-21": 0.5}, seed=2)
    ratio = (changed["transmission"] / ahead["transmission"]).values[0]
    np.testing.assert_allclose(ratio, np.tile(np.repeat([1, 0.5, 0], [20, 20, 9]), (DRAWS, 1)))
    assert (changed["final_size"] < ahead["final_size"]).all()
    assert not changed["infections"][..., 40:].any()


def test_quantiles_are_by_date_and_totals_fall_due_weekly(ahead):
    table = ahead.quantiles()
    assert list(table.index) == list(DATES[DAYS:])
    ordered = np.sort(ahead["reported_onsets"].values[0, :, DAYS:], axis=0)
    expected = ordered[np.ceil(table.columns.to_numpy() * DRAWS).astype(int) - 1]
    np.testing.assert_allclose(table, expected.T)
    assert list(ahead.quantiles("reported_removals").index) == list(DATES[DAYS + 6 :: 7])
    weekly = ahead["removals"].values.reshape(1, DRAWS, -1, 7).sum(-1)
    np.testing.assert_allclose(ahead["expected_removals"], weekly)


def test_a_forecast_also_has_the_parameters(fit, ahead):
    np.testing.assert_array_equal(ahead["r0"], fit[1]["posterior"]["r0"])


def test_scores_match_their_definitions(ahead):
    draws = ahead["reported_onsets"].values[0, :, DAYS:]
    held_out = np.median(draws, axis=0).round()
    held_out[[0, 5]], held_out[7] = np.nan, 5000
    table = ahead.score({"onsets": held_out, "removals": [100, 120]})
    seen, grid = ~np.isnan(held_out), np.arange(max(draws.max(), 5000) + 1)[:, None]
    cdf = np.stack([np.searchsorted(x, grid[:, 0], "right") for x in np.sort(draws.T)], 1) / DRAWS
    integral = ((cdf - (grid >= held_out)) ** 2).sum(0)[seen].mean()
    assert list(table.loc["reported_onsets"]) == pytest.approx([19, integral, 18 / 19, 18 / 19])
    weekly = crps(ahead["reported_removals"].values[0, :, 4:6], np.array([100, 120]))
    assert table.loc["reported_removals", "crps"] == pytest.approx(weekly.mean())
    as_totals = ahead.score({"onsets": models.Counts([0, 7, 15], cumulative=True)})
    assert as_totals.equals(ahead.score({"onsets": [0, 7, 8]}))
    by_date = ahead.score({"onsets": pd.Series(held_out, DATES[DAYS:]).dropna()[::-1]})
    pd.testing.assert_frame_equal(by_date, table.iloc[:1])


def test_the_fan_chart_shows_the_median_and_the_counts(ahead):
    ax = ahead.plot(held_out=[7, 8], ax=Figure().subplots())
    median, fitted, held_out = (line.get_ydata() for line in ax.lines[:3])
    np.testing.assert_allclose(median, np.median(ahead["reported_onsets"].values[0], axis=0))
    assert len(ahead.quantiles(fitted=True)) == len(median)
    assert (np.nansum(fitted), np.nansum(held_out), len(ax.collections)) == (5 * DAYS, 15, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, _: models.forecast(*fit, -1), "days must be"),
        (lambda fit, _: models.forecast(*fit, 3, scenario=-1), "0 or more"),
        (lambda fit, _: models.forecast(*fit, 3, scenario={"2022-01-01": 1}), "not from 2021"),
        (lambda _, x: x.score([1, 2]), "has the series None"),
        (lambda _, x: x.score({"onsets": [1] * 22}), "past 2021-04-18"),
        (lambda _, x: x.score({"onsets": pd.Series(1, DATES)}), "cannot begin before 2021-03-29"),
        (lambda _, x: x.quantiles("peak"), "does not vary by day"),
        (lambda _, x: x.score({"onsets": models.Counts([9], every=7)}), "every=7, but"),
    ],
)
def test_refusals(fit, ahead, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit, ahead)


@pytest.mark.slow(optimised=False)
def test_a_shorter_span_and_a_new_group_reuse_the_fit():
    options = {"kind": "prevalence", "priors": PRIORS, "steps_per_day": 2}
    counts = models.Counts(np.ones((10, 2)), reporting=dist.Beta([2], 2))
    model = models.seir(counts, population={"a": 100, "b": 300}, contacts=np.eye(2), **options)
    idata, groups = as_posterior(model, 5, "expected"), ["b", "c", "a"]
    new = pg.sample_predictive(
        model,
        idata,
        data={"population": [300, 50, 100], "contacts": np.eye(3), "scenario": np.ones((6, 3))}
        | {"initial_infectious": 450 / 400},
        coords={"group": groups, "contact_group": groups, "day": range(1, 7)},
        seed=1,
        var_names="expected",
    )
    old = {"group": ["a", "b"], "day": range(1, 7)}
    got, fitted = (
        x["expected"].sel(old) for x in (new["posterior_predictive"], idata["posterior"])
    )
    np.testing.assert_allclose(got, fitted, rtol=1e-10)
    assert (list(new.attrs["reused"]), list(new.attrs["extended"])) == (
        ["r0", "phi_inv"],
        ["reporting"],
    )


@pytest.mark.slow
def test_groups_keep_their_labels_in_scenarios_charts_and_predictions():
    priors = {"r0": PRIORS["r0"], "infectious_period": [2, 6]}
    options = {"contacts": [[6, 3], [1, 2]], "priors": priors, "start_date": "1666-06-18"}
    model = models.sir(
        np.ones(4), population={"a": 100, "b": 300}, kind="prevalence", steps_per_day=2, **options
    )
    idata = as_posterior(model, 3, "beta")
    beta = idata["posterior"]["beta"].values[0]

    ahead = models.forecast(model, idata, 2, scenario=pd.Series({"b": 0.5, "a": 1.0}), seed=1)
    np.testing.assert_allclose(ahead["transmission"][0, :, -1], beta[:, None] * [1, 0.5])
    assert [x.year for x in ahead.quantiles().index] == [1666, 1666]
    median = ahead.plot("transmission", ax=Figure().subplots()).lines[0].get_ydata()
    np.testing.assert_allclose(median, np.median(beta) * np.repeat([1, 0.75], [4, 2]))

    turned = dict.fromkeys(["group", "contact_group"], ("b", "a"))
    new = pg.sample_predictive(model, idata, coords=turned, var_names="beta")
    np.testing.assert_allclose(new["posterior_predictive"]["beta"][0], beta)


@pytest.mark.long
@pytest.mark.filterwarnings("error::probgraph.SamplingWarning")
@pytest.mark.skipif("EPIDEMICS" not in os.environ, reason="EPIDEMICS does not name the data")
def test_kikwit_converges_and_its_replicates_look_like_the_data():
    model = ebola.build(counts := ebola.read(os.environ["EPIDEMICS"]))
    idata = pg.sample(model, seed=1, progress=False)
    assert pg.summary(idata, ebola.SHOWN)["r_hat"].max() < 1.02
    table = ebola.checks(counts, models.forecast(model, idata, 0, seed=1))
    assert table["observed"].between(table["5%"], table["95%"]).all(), table
