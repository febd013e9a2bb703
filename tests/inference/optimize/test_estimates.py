"""`find_map` and `laplace`, against closed forms."""

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.optimize.estimates import log_prior_mass
from probgraph.ppl.density.joint import CENTRING, Density

COUNTS = np.array([3, 1, 4, 1, 5])


def one(prior, factor=None, **options):
    m = pg.Model()
    x = m.latent("x", prior, **options)
    if factor is not None:
        m.factor("f", factor(x))
    return m


def poisson():
    m = pg.Model()
    rate = m.latent("rate", dist.Gamma(2, 1))
    m.deterministic("wait", 1 / rate)
    m.observe("counts", dist.Poisson(rate), COUNTS)
    return m


def regression():
    """Nearly collinear columns of very different sizes, and the exact posterior."""
    rng, units = np.random.default_rng(0), np.array([1e-3, 1, 1e4])
    x = (10 + rng.normal(size=(40, 3))) * units
    y = rng.normal(x @ (1 / units))
    m = pg.Model()
    m.observe("y", dist.Normal(x @ m.latent("beta", dist.Normal(0, 5 / units)), 1), y)
    covariance = np.linalg.inv(x.T @ x + np.diag(units**2 / 25))
    marginal = stats.multivariate_normal(cov=np.eye(40) + (25 * x / units**2) @ x.T)
    return m, covariance @ x.T @ y, covariance, marginal.logpdf(y)


def separated():
    m = pg.Model()
    beta = m.latent("beta", dist.Flat(), shape=2)
    m.observe("y", dist.Bernoulli(logits=beta[0] + beta[1] * np.arange(4.0)), [0, 0, 1, 1])
    return m


def funnel():
    m = pg.Model()
    mu, tau = m.latent("mu", dist.Normal(0, 5)), m.latent("tau", dist.HalfNormal(5))
    m.observe("y", dist.Normal(m.latent("theta", dist.Normal(mu, tau), shape=4), 10), [9, 2, -3, 7])
    return m


def test_the_mode_has_no_jacobian():
    mode = pg.find_map(poisson(), var_names=["rate", "wait"])
    np.testing.assert_allclose([mode["rate"], mode["wait"]], [15 / 6, 6 / 15], rtol=1e-7)
    mode = pg.find_map(one(dist.Dirichlet(np.array([2.0, 3.0, 6.0]))))
    np.testing.assert_allclose(mode["x"], [1 / 8, 2 / 8, 5 / 8], rtol=1e-7)


def test_the_mode_is_found_whatever_the_scales():
    m, mean, *_ = regression()
    np.testing.assert_allclose(pg.find_map(m)["beta"], mean, rtol=1e-7)


@pytest.mark.parametrize(
    ("size", "gradient"), [(3, False), pytest.param(1001, True, marks=pytest.mark.slow)]
)
def test_a_search_with_no_hessian_does_not_depend_on_units(size, gradient):
    units = np.logspace(-6, 7, size)
    m = one(dist.Normal(0, 10 * units), lambda x: dist.Normal(x, units / 2).log_prob(3 * units))
    found = pg.find_map(m, gradient=gradient, starts=1)["x"]
    np.testing.assert_allclose(found / units, 12 / 4.01, atol=1e-3)


@pytest.mark.parametrize(("prior", "edge"), [(dist.Exponential(2), 0), (dist.Beta(4, 1), 1)])
def test_a_mode_may_lie_on_a_bound(prior, edge):
    assert pg.find_map(one(prior))["x"] == pytest.approx(edge, abs=1e-6)


def test_a_large_mode_is_not_taken_for_an_overflow():
    assert pg.find_map(one(dist.Gumbel(-2000, 0.1)))["x"] == pytest.approx(-2000, abs=1e-5)


def test_the_highest_of_several_modes_is_kept():
    m = one(dist.Flat(), lambda x: 0.1 * x - 50 * (x**2 - 0.04) ** 2)
    low, _, high = np.sort(np.roots([-200, 0, 8, 0.1]))
    assert pg.find_map(m, init={"x": -0.21})["x"] == pytest.approx(low)
    assert pg.find_map(m, starts=20)["x"] == pytest.approx(high)


def test_a_search_without_gradients_finds_a_kink():
    m = one(dist.Normal(0, 1), pg.wrap_numpy(lambda x: -5 * np.abs(x - [0.3, 9]).sum()), shape=2)
    with pytest.raises(NotImplementedError, match="gradient=False"):
        pg.find_map(m)
    np.testing.assert_allclose(pg.find_map(m, gradient=False, starts=1)["x"], [0.3, 5], atol=1e-3)


@pytest.mark.slow_for("options2")
@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (separated, {}, "no .*finite mode.*'beta'"),
        (funnel, {}, "without bound"),
        pytest.param(
            lambda: one(dist.Gamma(0.5, 1)), {}, "no finite mode.*'x'", marks=pytest.mark.long
        ),
        (lambda: one(dist.Gamma(0.5, 1)), {"gradient": False}, "no finite mode.*'x'"),
        (lambda: one(dist.Flat(), lambda x: -(pg.sum(x) ** 2), shape=2), {}, "no single.*'x'"),
        (lambda: regression()[0], {"max_steps": 2}, "did not converge in 2"),
    ],
)
def test_no_mode_is_claimed_where_none_was_found(build, options, message):
    with pytest.raises(pg.ModeError, match=message):
        pg.find_map(build(), **options)


def test_laplace_is_exact_for_a_linear_gaussian_model():
    m, mean, covariance, log_evidence = regression()
    idata = pg.laplace(m, 20_000, seed=1, log_likelihood=True)
    assert idata.attrs["log_evidence"] == pytest.approx(log_evidence, abs=1e-8)
    assert idata["log_likelihood"]["y"].shape == (1, 20_000, 40)
    draws = idata["posterior"]["beta"].values[0]
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    error = len(draws) ** -0.5
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=4 * error)
    np.testing.assert_allclose(np.cov(white), np.eye(3), atol=4 * 2**0.5 * error)


def test_laplace_works_in_free_coordinates_with_their_jacobian():
    # In u = log rate, the log joint density is 16 u - 6 exp(u) - sum log(count!).
    idata = pg.laplace(poisson(), seed=1)
    peak = 16 * np.log(16 / 6) - 16 - special.gammaln(COUNTS + 1).sum()
    assert idata.attrs["log_evidence"] == pytest.approx(peak + np.log(2 * np.pi / 16) / 2)
    logs = np.log(idata["posterior"]["rate"].values.ravel())
    assert stats.kstest(logs, stats.norm(np.log(16 / 6), 1 / 4).cdf).pvalue > 1e-3


def test_the_evidence_is_that_of_normalised_priors():
    positive, ordered = dist.constraints.positive, dist.constraints.ordered_vector
    m = one(dist.Normal(0, 2), support=positive)
    m.latent("pair", dist.Normal(0, 1), shape=(2, 3), support=ordered)
    m.latent("u", dist.Flat(), support=dist.constraints.interval(0, 5))
    m.observe("y", dist.Normal(m.latent("k", dist.Binomial(2, 0.5), support=positive), 1), 1.0)
    density = Density(m, [CENTRING])
    found = log_prior_mass(density, np.linspace(-1, 1, density.position.size))
    assert found == pytest.approx(np.log(1 / 2 / 6**2 * 5 * 3 / 4))

    priors = [one(dist.Normal(0, 2), support=positive), one(dist.HalfNormal(2))]
    cut, half = (pg.laplace(x, 10, seed=1).attrs["log_evidence"] for x in priors)
    assert cut == pytest.approx(half)


def test_an_improper_prior_gives_draws_but_no_evidence():
    attrs = pg.laplace(one(dist.Flat(), lambda x: -(x**2)), 10, seed=1).attrs
    assert "log_evidence" not in attrs
    assert "'x'" in attrs["no_evidence"]
    assert "improper" in attrs["no_evidence"]


def test_laplace_refuses_a_mode_with_no_curvature():
    with pytest.raises(pg.ModeError, match=r"not negative definite.*'x'"):
        pg.laplace(one(dist.Flat(), lambda x: -(x**4)), seed=1)


@pytest.mark.parametrize("options", [{"starts": 0}, {"seed": 1.5}, {"init": [1]}])
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        pg.find_map(poisson(), **options)
