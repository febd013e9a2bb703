"""Gaps in observed data."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Latent, Observed

NAN = np.nan
COVARIANCE = np.array([[1, 0.8, 0.3], [0.8, 2, 0.5], [0.3, 0.5, 1]])


def with_mean(family, y, **options):
    m = pg.Model()
    m.observe("y", family(m.latent("mu", dist.Flat())), y, **options)
    return m


def walk(mu):
    return dist.Derived(lambda rng: pg.cumsum(rng.normal(mu, size=4)))


def test_independent_entries_are_dropped():
    m = with_mean(dist.Normal, [1, NAN, 3])
    assert m.log_density({"mu": 0.5}) == pytest.approx(-5.0878770664093, rel=1e-13)
    total, mu = bind(m, [pg.sum(variables_of(m, Observed)[0].log_prob), m["mu"]])
    assert evaluate([pg.grad(total, mu)], {mu: np.array(0.5)})[0] == pytest.approx(3)


CASES = {
    "counts": (
        lambda mu: dist.Binomial(np.array([9, 1, 5]), mu),
        [7, NAN, 2],
        stats.binom.logpmf([7, 2], [9, 5], 0.5).sum(),
    ),
    "nothing left": (dist.Normal, [NAN, NAN], 0),
    "a lone gap": (dist.Normal, NAN, 0),
    "masked": (dist.Normal, np.ma.array([1, 2], mask=[0, 1]), stats.norm.logpdf(0.5)),
    "within Independent": (
        lambda mu: dist.Independent(dist.Poisson(mu * np.ones(2)), 1),
        [[1, NAN], [NAN, NAN], [0, 2]],
        stats.poisson.logpmf([1, 0, 2], 0.5).sum(),
    ),
    "a whole event": (
        lambda mu: dist.Dirichlet(mu + np.arange(2)),
        [[NAN, NAN], [0.3, 0.7]],
        stats.beta.logpdf(0.3, 0.5, 1.5),
    ),
    "Gaussian": (
        lambda mu: dist.MultivariateNormal(mu * np.ones(3), COVARIANCE),
        [[1, NAN, 2], [NAN, NAN, NAN], [NAN, 0, NAN]],
        stats.multivariate_normal.logpdf([1, 2], [0.5, 0.5], COVARIANCE[::2, ::2])
        + stats.norm.logpdf(0, 0.5, np.sqrt(2)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gaps_are_summed_out(name):
    family, y, expected = CASES[name]
    assert with_mean(family, y).log_density({"mu": 0.5}) == pytest.approx(expected)


def test_other_continuous_gaps_become_latents():
    m = with_mean(walk, [1, NAN, 3, NAN])
    assert [(x.name, x.shape) for x in variables_of(m, Latent)] == [("mu", ()), ("y_missing", (2,))]
    expected = stats.norm.logpdf([1, 0.5, 1.5, -1], 0.5).sum()
    assert m.log_density({"mu": 0.5, "y_missing": [1.5, 2]}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "y"),
    [(dist.Multinomial(3, [0.5, 0.5]), [1, NAN]), (dist.Dirichlet(np.ones(3)), [0.2, NAN, NAN])],
)
def test_gaps_that_cannot_be_summed_out_or_latent_are_refused(family, y):
    m = pg.Model()
    with pytest.raises(ValueError, match=rf"Observed 'y'.* index \[1\].* {type(family).__name__}"):
        m.observe("y", family, y)
    assert not list(m)


def test_a_gap_does_not_hide_a_value_outside_the_support():
    with pytest.raises(ValueError, match=r"-1\.0 at index 2 is outside"):
        with_mean(dist.Poisson, [1, NAN, -1])


def test_data_with_gaps_cannot_be_a_predictor():
    m = with_mean(dist.Normal, [1, NAN, 3])
    with pytest.raises(
        ValueError, match="Observed 'z': It depends on observed 'y', which has gaps"
    ):
        m.observe("z", dist.Normal(m["y"]), [1, 2, 3])


@pytest.mark.slow
def test_the_log_likelihood_has_no_gaps():
    import arviz

    y = np.random.default_rng(0).normal(size=30)
    y[[1, 7]] = NAN
    m = pg.Model(coords={"row": np.arange(100, 130)})
    m.observe("y", dist.Normal(m.latent("mu", dist.Normal())), y, dims="row")
    idata = pg.sample(m, 500, chains=2, seed=1, progress=False, log_likelihood=True)
    pointwise, present = idata["log_likelihood"]["y"], ~np.isnan(y)
    np.testing.assert_array_equal(pointwise["y_observed"], np.arange(100, 130)[present])
    mu = idata["posterior"]["mu"].to_numpy()
    np.testing.assert_allclose(pointwise, stats.norm.logpdf(y[present], mu[..., None]))
    # The exact leave-one-out density, given the 27 other values.
    exact = stats.norm.logpdf(y[present], (np.nansum(y) - y[present]) / 28, np.sqrt(29 / 28)).sum()
    loo = arviz.loo(idata)
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.3)


@pytest.mark.slow
def test_a_latent_gap_is_sampled_and_predicted():
    m = pg.Model()
    m.observe("y", walk(0.0), [100, NAN, 103, 104])
    idata = pg.sample(m, 1000, chains=2, seed=1, progress=False)
    gap = idata["posterior"]["y_missing"].to_numpy()[..., 0]
    assert gap.mean() == pytest.approx(101.5, abs=4 * np.sqrt(0.5 / 500))
    predicted = pg.sample_predictive(m, idata, seed=1)["posterior_predictive"]["y"]
    np.testing.assert_array_equal(predicted[..., 1], gap)


def test_a_gap_in_an_autoregression_with_a_heavy_tailed_start_is_a_latent():
    m = pg.Model()
    m.observe("y", dist.AR([0.5], steps=2, init_dist=dist.Cauchy()), [1.0, np.nan, 2.0])
    expected = stats.cauchy.logpdf(1) + stats.norm.logpdf([0.4, 2], [0.5, 0.2]).sum()
    assert m.log_density({"y_missing": 0.4}) == pytest.approx(expected)
