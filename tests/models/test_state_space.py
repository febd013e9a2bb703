"""Stochastic volatility, the ensemble Kalman filter and Lorenz-96."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.models import lorenz
from probgraph.models.state_space import ensemble_kalman_filter, stochastic_volatility


def test_the_volatility_model_has_the_stated_density():
    returns, shocks = np.array([0.5, np.nan, -2.0, 0.1]), np.array([0.3, -1.0, 0.8, 0.2])
    mu, phi, sigma = -0.4, 0.9, 0.3
    lags = np.abs(np.subtract.outer(range(4), range(4)))
    h = mu + np.linalg.cholesky(sigma**2 / (1 - phi**2) * phi**lags) @ shocks
    expected = (
        stats.norm.logpdf(mu, 0, 10)
        + stats.beta.logpdf(phi, 20, 1.5, -1, 2)
        + stats.expon.logpdf(sigma)
        + stats.norm.logpdf(shocks).sum()
        + np.nansum(stats.norm.logpdf(returns, 0, np.exp(h / 2)))
    )
    m = stochastic_volatility(returns, priors={"sigma": dist.Exponential(1.0)})
    point = {"mu": mu, "phi": phi, "sigma": sigma, "shocks": shocks}
    assert m.log_density(point) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ValueError, match="priors has no 'rho'"):
        stochastic_volatility(returns, priors={"rho": dist.Normal()})


@pytest.mark.slow
def test_volatility_is_recovered_and_forecast():
    rng, h = np.random.default_rng(0), np.zeros(300)
    for t in range(1, len(h)):
        h[t] = 0.95 * h[t - 1] + 0.4 * rng.normal()
    truth, days = np.exp((h - 9) / 2), pd.date_range("2020-01-01", periods=305)
    m = stochastic_volatility(pd.Series(rng.normal(0, truth), days[:300]))
    idata = pg.sample(m, chains=1, seed=1, progress=False, target_accept=0.9)
    low, high = np.quantile(idata["posterior"]["volatility"], [0.025, 0.975], (0, 1))
    assert np.mean((low < truth) & (truth < high)) > 0.85
    assert np.median(high / low) < 4
    future = pg.sample_predictive(m, idata, coords={"time": days}, seed=1)["posterior_predictive"]
    np.testing.assert_allclose(future["volatility"][..., :300], idata["posterior"]["volatility"])
    assert stats.kstest(np.ravel(future["returns"] / future["volatility"]), "norm").pvalue > 1e-3


def test_the_ensemble_filter_is_exact_for_linear_dynamics():
    rng = np.random.default_rng(0)
    ensemble, sensor, y = rng.normal(size=(6, 3)), rng.normal(size=(2, 3)), rng.normal(size=(5, 2))
    y[1, 0] = y[3] = np.nan
    moves, noise = rng.normal(0, 0.6, (3, 3)), np.array([[1.0, 0.3], [0.3, 0.5]])
    ours = ensemble_kalman_filter(
        lambda x: x @ moves.T, ensemble, y, noise, observation_matrix=sensor
    )
    first = moves @ ensemble.mean(0), moves @ np.cov(ensemble.T) @ moves.T
    exact = dist.LinearGaussianStateSpace(moves, np.zeros((3, 3)), sensor, noise, *first, 5)
    (mean, covariance), log_prob = exact.filter(y), exact.log_prob_observed(y, ~np.isnan(y))
    pairs = [
        (ours.mean, mean),
        (ours.spread**2, pg.diagonal(covariance, 0, 1, 2)),
        (pg.cov(ours.ensemble.T), covariance[-1]),
        (ours.log_likelihood, log_prob),
    ]
    for pair in pairs:
        np.testing.assert_allclose(*evaluate(pair, {}), rtol=1e-9)


def ring(t, x):
    return [(x[(i + 1) % len(x)] - x[i - 2]) * x[i - 1] - x[i] + 8 for i in range(len(x))]


def test_lorenz_96_agrees_with_scipy():
    start, times = np.random.default_rng(0).normal(2, 3, 7), 0.05 * np.arange(1, 11)
    exact = integrate.solve_ivp(ring, (0, 0.5), start, t_eval=times, rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(lorenz.simulate(start, 10).eval(), exact.y.T, atol=1e-3)


@pytest.mark.slow
def test_the_filter_tracks_chaos_and_its_likelihood_finds_the_forcing():
    """With half of the variables seen. Without a filter the error would be about 3.6."""
    rng, forcing = np.random.default_rng(0), pg.scalar("forcing")
    truth = lorenz.simulate(8 + rng.normal(size=40), 500).eval()[199:]
    y = np.where(np.arange(40) % 2, np.nan, rng.normal(truth[1:]))
    found = lorenz.assimilate(y, rng.normal(truth[0], 1, (20, 40)), forcing=forcing)
    f = pg.function([forcing], found)
    result = f(8.0)
    error = np.sqrt(np.mean((result.mean - truth[1:])[100:] ** 2))
    assert error < 0.45
    assert 0.7 < np.sqrt(np.mean(result.spread[100:] ** 2)) / error < 1.5
    assert f(7.6).log_likelihood < result.log_likelihood > f(8.4).log_likelihood


def test_the_ensemble_filter_refuses_an_observation_without_noise():
    with pytest.raises(ValueError, match=r"observation_covariance must be .* not singular"):
        ensemble_kalman_filter(lambda x: x, np.eye(3, 2), np.zeros((4, 2)), np.diag([1.0, 0.0]))
