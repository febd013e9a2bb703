"""Whole fits of models with Gaussian effects, against quadrature."""

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments, faults
from probgraph import distributions as dist

GROUP = np.arange(30) % 6
TAU = np.linspace(0, 8, 801)[1:] - 0.005


def grouped(likelihood, y):
    m = pg.Model()
    u = m.latent("u", dist.Normal(0, m.latent("tau", dist.HalfNormal(1))), shape=6)
    m.observe("y", likelihood(u[GROUP]), y)
    return m


def moments(weights, first, second):
    mean = weights @ first
    return Moments(mean, np.sqrt(weights @ second - mean**2))


def by_quadrature(log_likelihood):
    """The moments of tau and u, from a grid over tau and, for each group, over u / tau."""
    z = np.linspace(-7, 7, 1401)
    u = TAU[:, None] * z
    logs = [log_likelihood(u, k == GROUP) + stats.norm.logpdf(z) for k in range(6)]
    weights = special.softmax(sum(special.logsumexp(x, 1) for x in logs) + stats.norm.logpdf(TAU))
    found = {"tau": moments(weights, TAU, TAU**2)}
    for k, given in enumerate(special.softmax(logs, axis=2)):
        found[f"u[{k + 1}]"] = moments(weights, (given * u).sum(1), (given * u**2).sum(1))
    return found


def draws_of(idata):
    return {name: x.values for name, x in idata["posterior"].data_vars.items()}


RNG = np.random.default_rng(0)
NORMAL, COUNTS = RNG.normal(0.4 * (GROUP - 2), 1), RNG.poisson(np.exp(GROUP - 3.0))
SEPARATED = (GROUP > 2).astype(int)  # no Gaussian approximates these groups' likelihoods
CASES = {
    "normal": (
        lambda u: dist.Normal(u, 1),
        NORMAL,
        lambda u, rows: -sum((y - u) ** 2 for y in NORMAL[rows]) / 2,
    ),
    "poisson": (
        lambda u: dist.Poisson(pg.exp(u)),
        COUNTS,
        lambda u, rows: COUNTS[rows].sum() * u - rows.sum() * np.exp(u),
    ),
    "separated": (
        lambda u: dist.Bernoulli(logits=3 * u),
        SEPARATED,
        lambda u, rows: rows.sum() * special.log_expit((2 * SEPARATED[rows][0] - 1) * 3 * u),
    ),
}


@pytest.mark.slow(optimised=False)
@pytest.mark.long_for("poisson-threads", "separated-vectorized", "normal-vectorized")
@pytest.mark.parametrize("method", ["threads", "vectorized"])
@pytest.mark.parametrize("name", CASES)
def test_a_fit_matches_quadrature(name, method):
    likelihood, y, log_likelihood = CASES[name]
    model = grouped(likelihood, y)
    assert ("Integrated out" if name == "normal" else "Whitened") in model.explain()
    idata = pg.sample(model, seed=1, progress=False, chain_method=method, init={"u": np.ones(6)})
    assert not faults(draws_of(idata), by_quadrature(log_likelihood))


@pytest.mark.slow(optimised=False)
@pytest.mark.filterwarnings("ignore::probgraph.SamplingWarning")
def test_a_posterior_that_loses_the_digits_is_fitted_as_written(tmp_path):
    """With noise of 1e-8, the mean's precision is lost beside that of each group."""
    m, means = pg.Model(), np.array([-1.0, 0.3, 0.5, 1.2, 2.0, 0.1])
    mu, tau = m.latent("mu", dist.Normal(0, 3)), m.latent("tau", dist.LogNormal(0, 0.1))
    u = m.latent("u", dist.Normal(mu, tau), shape=6)
    y = means[GROUP] + 1e-8 * np.random.default_rng(0).normal(size=30)
    m.observe("y", dist.Normal(u[GROUP], m.latent("sigma", dist.LogNormal(0, 10))), y)
    assert "Integrated out" in m.explain()
    options = {"seed": 1, "progress": False, "checkpoint": tmp_path / "run.npz"}
    found = draws_of(pg.sample(m, **options))
    written = draws_of(
        pg.sample(m, seed=1, progress=False, disable_rules=["integrate_effects", "whiten_effects"])
    )
    np.testing.assert_equal(found, written)
    np.testing.assert_equal(draws_of(pg.sample(m, **options)), written)
    assert found["mu"].mean() == pytest.approx(means.mean() * 54 / 55, abs=4 * 0.41 / 20)
