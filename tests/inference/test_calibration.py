"""Simulation-based calibration of NUTS (Talts et al. 2018).

Parameters and data are simulated with NumPy. The rank of a true value among independent draws from
the exact posterior is then uniform, for each parameter and for any function of them and the data.
"""

import warnings

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core import backend

FITS, KEPT, THINNING = 150, 19, 10
FALSE_ALARM_RATE = 0.001
X = np.random.default_rng(0).normal(size=(20, 2))
ERRORS = np.array([0.2, 0.5, 1.0, 1.0, 2.0, 4.0])


def regression(rng):
    truth = {"beta": rng.normal(size=2), "sigma": rng.lognormal(0, 0.5)}
    y = rng.normal(X @ truth["beta"], truth["sigma"])
    m = pg.Model()
    beta = m.latent("beta", dist.Normal(0, 1), shape=2)
    m.observe("y", dist.Normal(X @ beta, m.latent("sigma", dist.LogNormal(0, 0.5))), y)
    return m, truth, lambda beta, sigma: stats.norm.logpdf(y, X @ beta, sigma).sum()


def logistic(rng):
    truth = {"beta": rng.normal(0, 2, size=2)}
    y = rng.binomial(1, special.expit(X @ truth["beta"]))
    m = pg.Model()
    m.observe("y", dist.Bernoulli(logits=X @ m.latent("beta", dist.Normal(0, 2), shape=2)), y)
    return m, truth, lambda beta: special.log_expit((2 * y - 1) * (X @ beta)).sum()


def hierarchical(rng):
    """Written centred. The best centring differs between groups, and from fit to fit."""
    mu, tau = rng.normal(0, 2), abs(rng.normal())
    truth = {"mu": mu, "tau": tau, "theta": rng.normal(mu, tau, len(ERRORS))}
    y = rng.normal(truth["theta"], ERRORS)
    m = pg.Model()
    prior = dist.Normal(m.latent("mu", dist.Normal(0, 2)), m.latent("tau", dist.HalfNormal(1)))
    m.observe("y", dist.Normal(m.latent("theta", prior, shape=len(ERRORS)), ERRORS), y)
    return m, truth, lambda mu, tau, theta: stats.norm.logpdf(y, theta, ERRORS).sum()


def one_fit(simulate, rng):
    """The true quantities, then a row of them for each kept draw."""
    model, truth, log_likelihood = simulate(rng)
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        seed = int(rng.integers(2**32))
        idata = pg.sample(model, KEPT * THINNING, chains=1, seed=seed, progress=False)
    kept = {name: idata["posterior"][name].values[0, THINNING - 1 :: THINNING] for name in truth}
    points = [truth, *({name: x[i] for name, x in kept.items()} for i in range(KEPT))]
    return np.array([np.hstack([*point.values(), log_likelihood(**point)]) for point in points])


def p_value(truths, draws):
    """For truths (fit, 1, quantity) and draws (fit, draw, quantity).

    The number of ranks up to k is exactly binomial, and so is the number within k of either end,
    which shows a wrong width. Bonferroni's bound joins all these two-sided tests.
    """
    ranks, k = np.sum(draws < truths, axis=1), np.arange(KEPT)[:, None, None]
    ends = k[: KEPT // 2]
    events = np.concatenate([ranks <= k, np.minimum(ranks, KEPT - ranks) <= ends])
    chances = np.concatenate([k + 1, 2 * (ends + 1)])[:, 0] / (KEPT + 1)
    counts, null = events.sum(axis=1), stats.binom(len(ranks), chances)
    return 2 * np.minimum(null.cdf(counts), null.sf(counts - 1)).min() * counts.size


@pytest.mark.slow
@pytest.mark.parametrize("simulate", [regression, logistic, hierarchical])
def test_ranks_are_uniform_and_new_data_compile_nothing(simulate, monkeypatch):
    rng = np.random.default_rng(1)
    assert ("Centring is chosen" in simulate(rng)[0].explain()) == (simulate is hierarchical)
    first = one_fit(simulate, rng)
    monkeypatch.setattr(backend, "compile_function", lambda *_, **__: pytest.fail("recompiled"))
    fits = np.array([first, *(one_fit(simulate, rng) for _ in range(FITS - 1))])
    truths, draws = fits[:, :1], fits[:, 1:]
    assert p_value(truths, draws) > FALSE_ALARM_RATE

    # The same test notices a posterior that is shifted, or too narrow.
    mean, sd = draws.mean(axis=1, keepdims=True), draws.std(axis=1, keepdims=True)
    assert p_value(truths, draws + 0.6 * sd) < FALSE_ALARM_RATE
    assert p_value(truths, (draws + mean) / 2) < FALSE_ALARM_RATE
