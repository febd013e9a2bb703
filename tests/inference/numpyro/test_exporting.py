import functools
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import Predictive, util
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.numpyro.exporting import variational

sample_with_numpyro = functools.partial(pg.sample, sampler="numpyro")
Y = np.array([0.3, 1.9, 1.2, 0.7])
C = dist.constraints


@pytest.fixture
def double():
    with jax.enable_x64(True):
        yield


def conjugate():
    """The posterior of mu is Normal(sum(Y) / 5, 1 / sqrt(5)), and that of top is its prior."""
    m = pg.Model(coords={"row": list("abcd")})
    mu = m.latent("mu", dist.Normal(0, 1))
    m.latent("top", dist.Uniform(mu, mu + 1))
    m.deterministic("twice", 2 * mu)
    m.observe("y", dist.Normal(mu, 1), Y, dims="row")
    return m


def mixture():
    m = pg.Model()
    mu = m.latent("mu", dist.Normal(0, 1))
    z = m.latent("z", dist.Bernoulli(0.3), shape=4)
    m.deterministic("count", pg.sum(z))
    m.observe("y", dist.Normal(mu * z, 1), Y)
    return m


def log_density(exported, point):
    return float(jax.jit(lambda x: util.log_density(exported, (), {}, x)[0])(point))


def test_sites_have_the_models_names_densities_and_supports(double):
    m = conjugate()
    shares = m.latent("shares", dist.Dirichlet(np.ones(3)))
    cuts = m.latent("cuts", dist.Beta(2, 2), shape=2, support=C.ordered_vector)
    m.observe("holed", dist.Poisson(1 + cuts[0]), [1, np.nan, 3])
    m.factor("pull", -shares[0])
    point = {
        "mu": 0.2,
        "top": 0.5,
        "shares": np.array([0.2, 0.3, 0.5]),
        "cuts": np.array([0.1, 0.6]),
    }
    exported = pg.to_numpyro(m)
    assert log_density(exported, point) == pytest.approx(m.log_density(point), abs=1e-10)
    assert log_density(exported, point | {"top": 1.3}) == -np.inf

    @jax.jit
    def there_and_back(point):
        free = util.unconstrain_fn(exported, (), {}, point)
        pointwise = util.log_likelihood(exported, point, batch_ndims=0)
        return util.constrain_fn(exported, (), {}, free, return_deterministic=True), pointwise

    back, pointwise = there_and_back(point)
    for name, value in (point | {"twice": 0.4}).items():
        np.testing.assert_allclose(back[name], value)
    np.testing.assert_allclose(pointwise["y"], stats.norm(0.2).logpdf(Y))
    np.testing.assert_allclose(pointwise["holed"], stats.poisson(1.1).logpmf([1, 0, 3]) * [1, 0, 1])
    changed = handlers.condition(exported, {"y": Y + 1})
    gain = stats.norm(0.2).logpdf(Y + 1).sum() - stats.norm(0.2).logpdf(Y).sum()
    assert log_density(changed, point) == pytest.approx(m.log_density(point) + gain)


def test_discrete_latents_are_summed_out_unless_asked(double):
    m, z = mixture(), np.array([0, 1, 1, 0])
    both = stats.norm([[0], [0.5]]).logpdf(Y) + np.log([[0.7], [0.3]])
    expected = stats.norm.logpdf(0.5) + special.logsumexp(both, 0).sum()
    assert log_density(pg.to_numpyro(m), {"mu": 0.5}) == pytest.approx(expected)
    point = {"mu": 0.5, "z": z}
    assert log_density(pg.to_numpyro(m, sum_out=False), point) == pytest.approx(
        m.log_density(point)
    )


def test_a_discrete_site_keeps_its_restriction(double):
    m = pg.Model()
    m.latent("k", dist.Poisson(2.0), shape=2, support=C.integer_interval(1, 3))
    exported = pg.to_numpyro(m, sum_out=False)
    for k in [1, 3], [0, 2], [2, 4]:
        point = {"k": np.array(k)}
        assert log_density(exported, point) == pytest.approx(m.log_density(point))


def test_predictive_draws_in_single_precision():
    predictive = Predictive(pg.to_numpyro(conjugate()), num_samples=4000)
    drawn = jax.jit(lambda key: predictive(key, observed=False))(jax.random.key(0))
    assert drawn["y"].shape == (4000, 4)
    assert stats.kstest(np.asarray(drawn["y"][:, 0]), stats.norm(0, 2**0.5).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_numpyros_nuts_gives_our_result_and_warnings():
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        idata = sample_with_numpyro(conjugate(), 730, seed=1, progress=False, log_likelihood=True)
    table, posterior = pg.summary(idata), idata["posterior"]
    assert abs(table["mean"]["mu"] - Y.sum() / 5) < 4 * table["mcse_mean"]["mu"]
    assert abs(table["mean"]["top"] - Y.sum() / 5 - 0.5) < 4 * table["mcse_mean"]["top"]
    assert abs(table["sd"]["mu"] - 5**-0.5) < 4 * table["mcse_sd"]["mu"]
    np.testing.assert_allclose(posterior["twice"], 2 * posterior["mu"])
    assert idata["log_likelihood"]["y"].sizes == {"chain": 4, "draw": 730, "row": 4}
    assert not jax.config.jax_enable_x64
    with pytest.warns(pg.SamplingWarning, match="effective sample size|R-hat is high"):
        short = sample_with_numpyro(mixture(), 30, chains=2, warmup=20, seed=1, progress=False)
    np.testing.assert_array_equal(
        short["posterior"]["count"], short["posterior"]["z"].values.sum(-1)
    )


@pytest.mark.parametrize(
    "option", [{"target_ess": 10}, {"metric": "low_rank"}, {"checkpoint": "a"}]
)
def test_options_that_numpyro_lacks_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.* has no meaning"):
        sample_with_numpyro(conjugate(), **option)


@pytest.mark.slow
def test_a_variational_fit_finds_a_normal_posterior_and_its_evidence():
    m = pg.Model()
    x = m.latent("x", dist.Normal(0, 10), shape=2)
    design = np.array([[1, 101.0], [1, 101.5], [1, 102.0], [1, 102.5]])  # nearly collinear
    m.observe("y", dist.Normal(design @ x, 0.1), Y + 20)
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(2) / 100)
    mean, sd = covariance @ design.T @ (Y + 20) / 0.01, np.sqrt(np.diag(covariance))
    marginal = stats.multivariate_normal(cov=100 * design @ design.T + 0.01 * np.eye(4))
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        idata = pg.fit_variational(m, guide="multivariate_normal", seed=1, progress=False)
    draws = idata["posterior"]["x"].values[0]
    assert np.abs((draws.mean(0) - mean) / sd).max() < 0.15
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.1)
    assert idata["posterior"].attrs["elbo"] == pytest.approx(marginal.logpdf(Y + 20), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "guide",
    [
        "normal",
        *(pytest.param(x, marks=pytest.mark.long) for x in ("multivariate_normal", "low_rank")),
    ],
)
def test_a_variational_fit_does_not_depend_on_units(guide):
    m, units, origins = pg.Model(), np.array([1e-6, 1, 1e5, 1e7]), np.array([0, 1e6, 0, 0])
    mu = m.latent("mu", dist.Normal(origins, 10 * units))
    m.observe("y", dist.Normal(mu, units), origins + np.outer([2, 3, 4, 3], units))
    idata = pg.fit_variational(m, guide=guide, seed=1, progress=False)
    draws = (idata["posterior"]["mu"].values[0] - origins) / units
    np.testing.assert_allclose(draws.mean(0), 2.9925, atol=0.04)  # 5 errors of 4,000 draws
    np.testing.assert_allclose(draws.std(0), 0.4994, atol=0.03)


@pytest.mark.parametrize("start", [-3e-3, 9e-4, 2e-3, 5e-3])
def test_the_rough_fit_converges_from_an_exponentially_steep_start(start):
    """A count of 1,000 at the rate exp(b x), for x = 90,000, has b x = log Gamma(1000)."""

    def potential(b):
        return np.exp(9e4 * b[:, 0]) - 9e7 * b[:, 0], 9e4 * np.exp(9e4 * b) - 9e7

    noise = variational.fixed_draws(np.random.default_rng(0), 1)
    mean, sd = variational.location_and_scale(potential, np.array([start]), noise)
    assert 9e4 * mean.item() == pytest.approx(special.digamma(1000), abs=0.003)
    assert 9e4 * sd.item() == pytest.approx(1000**-0.5, rel=0.1)


@pytest.mark.slow
def test_a_variational_fit_warns_of_nan_and_of_too_few_steps():
    m = conjugate()
    m.factor("undefined", pg.log(m["mu"] - 0.5))
    with pytest.warns(pg.SamplingWarning) as caught:
        idata = pg.fit_variational(m, max_steps=300, seed=1, init={"mu": 0.8}, progress=False)
    texts = " ".join(str(each.message) for each in caught)
    assert "NaN or infinite" in texts
    assert "has not converged after 300 steps" in texts
    gap = idata["posterior"]["top"] - idata["posterior"]["mu"]
    assert ((gap > 0) & (gap < 1)).all()


@pytest.mark.parametrize("option", [{"guide": "flow"}, {"max_steps": 0}, {"learning_rate": -1}])
def test_bad_variational_options_are_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        pg.fit_variational(conjugate(), **option)


@pytest.mark.slow
def test_numpyro_is_imported_late_and_no_setting_changes():
    script = """
import sys, jax, probgraph as pg
assert "numpyro" not in sys.modules
before = dict(jax.config.values)
pg.to_numpyro(pg.Model())
assert {name: jax.config.values[name] for name in before} == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
