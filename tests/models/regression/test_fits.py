"""Fits of models from formulas recover what made their data, and work with the rest."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import special

import probgraph as pg
from probgraph import distributions as dist
from probgraph.models import glm

pytestmark = pytest.mark.long
N = 400


def simulated():
    rng = np.random.default_rng(0)
    t = pd.DataFrame({"x": rng.normal(size=N), "n": 7, "g": rng.integers(0, 12, N)})
    eta = 0.5 + 0.8 * t.x
    life, p = np.exp(eta) * rng.weibull(2, N), special.expit(eta)
    seen = rng.lognormal(eta, 0.5)
    return t.assign(
        student=eta + np.exp(0.3 * t.x) * rng.standard_t(4, N),
        bernoulli=np.where(rng.normal(eta) > 0, "Yes", "No"),
        binomial=rng.binomial(7, p),
        poisson=rng.poisson(7 * np.exp(eta)),
        negative_binomial=rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
        gamma=rng.gamma(2, np.exp(eta) / 2),
        beta=rng.beta(9 * p, 9 - 9 * p),
        ordinal=1 + np.searchsorted([-1, 0.5, 2], rng.logistic(eta)),
        weibull=np.minimum(life, 2),
        event=life < 2,
        lognormal=np.clip(np.floor(seen), 1, 4),
        kind=np.select([seen < 1, seen > 4], ["left", "right"], "interval"),
    )


CASES = {
    "student": ("student", {"scale": "~ x"}, {"b_sigma_x": 0.3, "sigma_Intercept": 0}),
    "bernoulli": ("bernoulli", {"link": "probit"}, {}),
    "binomial": ("binomial | trials(n)", {}, {}),
    "poisson": ("poisson", {}, {"Intercept": 0.5 + np.log(7)}),
    "negative_binomial": ("negative_binomial", {}, {"shape": 2}),
    "gamma": ("gamma", {}, {"shape": 2}),
    "beta": ("beta", {}, {"phi": 9}),
    "ordinal": ("ordinal", {}, {"cutpoints": [-1.5, 0, 1.5]}),
    "weibull": ("Surv(weibull, event)", {}, {"shape": 2}),
    "lognormal": ("lognormal | cens(kind, lognormal + 1)", {}, {"sigma": 0.5}),
}


def assert_recovered(idata, truth):
    for name, value in truth.items():
        draws = np.concatenate(idata["posterior"][name].to_numpy())
        assert (abs(draws.mean(0) - value) < 4 * draws.std(0)).all(), name


@pytest.mark.parametrize("family", CASES)
def test_each_family_recovers_its_parameters(family):
    left, options, truth = CASES[family]
    table = simulated()
    table.loc[::50, family] = np.nan
    m = glm(f"{left} ~ x", table, family, **options)
    idata = pg.sample(m, 500, chains=2, seed=1, progress=False, log_likelihood=True)
    assert_recovered(
        idata, {"b_x": 0.8} | ({} if family == "ordinal" else {"Intercept": 0.5}) | truth
    )
    assert f"{family}_mean" not in idata["posterior"]
    assert az.loo(idata, pointwise=True).pareto_k.max() < 0.7


def test_a_product_of_predictors_in_huge_uncentred_units_matches_least_squares():
    rng = np.random.default_rng(0)
    t = pd.DataFrame({"x": 1.7e9 + 1e7 * rng.normal(size=N), "on": rng.integers(0, 2, N)})
    t["y"] = 1e8 + 1e-2 * (t.x - 1.7e9) * (1 + t.on) + 1e5 * rng.normal(size=N)
    slopes = [np.polyfit(x.x - 1.7e9, x.y, 1)[0] for _, x in t.groupby("on")]
    idata = pg.sample(glm("y ~ x * on", t), 500, chains=2, seed=1, progress=False)
    found = pg.summary(idata).loc["b_x:on"]
    assert abs(found["mean"] - (slopes[1] - slopes[0])) < 0.25 * found["sd"]


def test_a_smooth_covers_its_curve_and_grows_unsure_beyond_the_data():
    rng = np.random.default_rng(0)
    t = pd.DataFrame({"t": rng.uniform(0, 10, 200)})
    m = glm("y ~ s(t, upper=15)", t.assign(y=rng.normal(np.sin(2 * t.t), 0.3)))
    idata, grid = pg.sample(m, 500, chains=2, seed=1, progress=False), np.linspace(0, 15, 61)
    found = pg.sample_predictive(m, idata, data={"t": grid}, var_names=["y_mean"], seed=1)
    curves = np.concatenate(found["posterior_predictive"]["y_mean"].to_numpy())
    assert (abs(curves.mean(0) - np.sin(2 * grid)) < 4 * curves.std(0)).all()
    assert np.median(curves.std(0)[grid < 10]) < 0.12


def test_a_checkpoint_and_a_stored_fit_serve_a_model_that_is_built_again(tmp_path):
    def model():
        return glm("gamma ~ s(x, k=4) + I(x^2 / 2) + (1 | g)", simulated().head(60), "gamma")

    options = {"chains": 1, "seed": 1, "progress": False, "checkpoint": tmp_path / "run.npz"}
    first, again = (pg.sample(model(), 100, **options) for _ in range(2))
    np.testing.assert_array_equal(first["posterior"]["r_g"], again["posterior"]["r_g"])
    first.to_netcdf(tmp_path / "fit.nc")
    new = {"x": [0.0, 1.0], "g": [3, 99]}
    found = [
        pg.sample_predictive(model(), x, data=new, seed=1)["posterior_predictive"]["gamma"]
        for x in (first, az.from_netcdf(tmp_path / "fit.nc"))
    ]
    np.testing.assert_array_equal(*found)


def test_an_ordinal_mixed_model_is_calibrated():
    priors = {"sd": dist.HalfNormal(1), "cutpoints": dist.Normal(0, 2), "b": dist.Normal(0, 1)}
    m = glm("ordinal ~ x + (1 | g)", simulated().head(40), "ordinal", priors=priors)
    assert pg.calibrate(m, simulations=30, seed=1, progress=False).passed
