"""`compute_log_prior`, and ArviZ's prior sensitivity on top of it."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import is_legacy, to_arviz


def test_log_prior_matches_scipy():
    m = pg.Model(coords={"group": ["a", "b", "c"]})
    mu, tau = m.latent("mu", dist.Flat()), m.latent("tau", dist.HalfNormal(2))
    theta = m.latent("theta", dist.Normal(mu, tau), dims="group")
    m.latent("shares", dist.Dirichlet([1.0, 2.0, 3.0]), dims="group")
    m.latent("on", dist.Bernoulli(0.2), dims="group")
    m.latent("rate", dist.Normal(1, 2), support=dist.constraints.positive)
    m.factor("penalty", -(mu**2))
    m.observe("y", dist.Normal(theta + m.impute("x", dist.Normal(), [0, np.nan, 1]), 1), [1, 2, 3])
    rng, size = np.random.default_rng(0), (2, 5)
    x = {name: rng.exponential(size=size) for name in ("mu", "tau", "rate")}
    x |= {"theta": rng.normal(size=(*size, 3)), "on": rng.integers(2, size=(*size, 3))}
    x |= {"shares": rng.dirichlet(np.ones(3), size), "x_missing": np.zeros((*size, 1))}
    idata = to_arviz({"posterior": x}, coords={"draw": range(0, 10, 2)})
    expected = {
        "mu": np.zeros(size),
        "tau": stats.halfnorm(scale=2).logpdf(x["tau"]),
        "theta": stats.norm(x["mu"][..., None], x["tau"][..., None]).logpdf(x["theta"]),
        "shares": np.apply_along_axis(stats.dirichlet([1, 2, 3]).logpdf, -1, x["shares"]),
        "on": stats.bernoulli(0.2).logpmf(x["on"]),
        "rate": stats.norm(1, 2).logpdf(x["rate"]),
    }
    assert pg.compute_log_prior(m, idata) is idata
    found = idata["log_prior"]
    assert list(found.data_vars) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, strict=True)
    assert list(found["theta"]["group"]) == ["a", "b", "c"]
    assert list(found["draw"]) == [0, 2, 4, 6, 8]

    found = pg.compute_log_prior(m, idata, var_names="penalty")["log_prior"]
    assert list(found.data_vars) == ["penalty"]
    np.testing.assert_allclose(found["penalty"], -(x["mu"] ** 2))
    with pytest.raises(ValueError, match="var_names must be"):
        pg.compute_log_prior(m, idata, var_names="x_missing")


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
@pytest.mark.parametrize("order", [1, -1])
def test_sensitivity_scales_the_likelihood_and_not_the_terms_of_loo(order):
    s, y = np.random.default_rng(0).gamma(9, 0.2, (2, 200)), np.array([0.0, 1.0, 3.0, 2.0])
    m, idata = pg.Model(), to_arviz({"posterior": {"s": s}})
    m.observe("y", dist.MultivariateNormal(m.latent("s", dist.HalfNormal(1)), np.eye(4) + 1), y)
    for compute in [pg.compute_log_likelihood, pg.compute_log_prior][::order]:
        compute(m, idata)
    pg.compute_log_prior(m, idata)  # a second call does not count the remainder twice
    joint = stats.multivariate_normal(y, np.eye(4) + 1).logpdf(s[..., None] * np.ones(4))
    by_hand = to_arviz({"posterior": {"s": s}, "log_likelihood": {"y": joint[..., None]}})
    ours, right = (
        az.psens(x, component="likelihood") if is_legacy() else az.psense(x, group="likelihood")
        for x in (idata, by_hand)
    )
    assert float(ours["s"]) == pytest.approx(float(right["s"]), rel=1e-6)
    assert az.loo(idata, var_name="y", pointwise=True).pareto_k.shape == (4,)


def test_prior_sensitivity_of_a_conjugate_model():
    """A Gamma(a, b) prior to the power t is Gamma(t (a - 1) + 1, t b), so the weights are known."""
    a, b, y = 8.0, 4.0, np.array([6, 4, 7])
    m = pg.Model()
    m.observe("y", dist.Poisson(m.latent("rate", dist.Gamma(a, b))), y)
    exact = stats.gamma(a + y.sum(), scale=1 / (b + len(y)))
    rate = np.random.default_rng(0).permutation(exact.ppf((np.arange(4000) + 0.5) / 4000))
    idata = to_arviz({"posterior": {"rate": rate.reshape(4, -1)}})
    pg.compute_log_prior(m, pg.compute_log_likelihood(m, idata))

    weights = np.exp(idata["log_prior"]["rate"].to_numpy().ravel())  # for t = 2
    doubled = (2 * (a - 1) + 1 + y.sum()) / (2 * b + len(y))
    assert np.average(rate, weights=weights) == pytest.approx(doubled, rel=1e-4)

    by_hand = idata.copy()
    draws = idata["posterior"]["rate"]
    by_hand["log_prior"]["rate"] = (a - 1) * xr.apply_ufunc(np.log, draws) - b * draws
    sensitivity = az.psens if is_legacy() else az.psense
    ours, right = (float(sensitivity(x)["rate"]) for x in (idata, by_hand))
    assert ours == pytest.approx(right, rel=1e-6)
    assert ours > 0.05
    if not is_legacy():
        assert "conflict" in az.psense_summary(idata).loc["rate", "diagnosis"]
