"""The posteriors in probgraph, written the obvious way and sampled with no options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import probgraph as pg
from benchmarks.nuts.hard import with_probgraph as hard
from benchmarks.nuts.posteriors import LOTKA_STEPS, SIR_MOMENTS, Data
from benchmarks.nuts.worker import CHAINS, DRAWS, Cost, Fit
from probgraph import distributions as dist
from probgraph import models


def eight_schools(data: Data) -> pg.Model:
    m = pg.Model()
    mu = m.latent("mu", dist.Normal(0, 5))
    tau = m.latent("tau", dist.HalfCauchy(5))
    z = m.latent("z", dist.Normal(0, 1), shape=data["J"])
    theta = m.deterministic("theta", mu + tau * z)
    m.observe("y", dist.Normal(theta, data["sigma"]), data["y"])
    return m


def kidiq(data: Data) -> pg.Model:
    m = pg.Model()
    beta = m.latent("beta", dist.Flat(), shape=4)
    sigma = m.latent("sigma", dist.HalfCauchy(2.5))
    school, iq = data["mom_hs"], data["mom_iq"]
    mean = beta[0] + beta[1] * school + beta[2] * iq + beta[3] * school * iq
    m.observe("kid_score", dist.Normal(mean, sigma), data["kid_score"])
    return m


def diamonds(data: Data) -> pg.Model:
    m = pg.Model()
    x = data["X"][:, 1:] - data["X"][:, 1:].mean(axis=0)
    b = m.latent("b", dist.Normal(0, 1), shape=x.shape[1])
    intercept = m.latent("Intercept", dist.StudentT(3, 8, 10))
    sigma = m.latent("sigma", dist.StudentT(3, 0, 10), support=dist.constraints.positive)
    m.observe("Y", dist.Normal(intercept + x @ b, sigma), data["Y"])
    return m


def radon(data: Data) -> pg.Model:
    m = pg.Model()
    sigma_alpha = m.latent("sigma_alpha", dist.HalfNormal(1))
    sigma_y = m.latent("sigma_y", dist.HalfNormal(1))
    mu_alpha = m.latent("mu_alpha", dist.Normal(0, 10))
    beta = m.latent("beta", dist.Normal(0, 10), shape=2)
    alpha = mu_alpha + sigma_alpha * m.latent("z", dist.Normal(0, 1), shape=data["J"])
    slopes = beta[0] * data["log_uppm"] + beta[1] * data["floor_measure"]
    mean = alpha[data["county_idx"] - 1] + slopes
    m.observe("log_radon", dist.Normal(mean, sigma_y), data["log_radon"])
    return m


def irt(data: Data) -> pg.Model:
    m = pg.Model()
    sigma_theta = m.latent("sigma_theta", dist.HalfCauchy(2))
    sigma_a = m.latent("sigma_a", dist.HalfCauchy(2))
    sigma_b = m.latent("sigma_b", dist.HalfCauchy(2))
    mu_b = m.latent("mu_b", dist.Normal(0, 5))
    theta = m.latent("theta", dist.Normal(0, sigma_theta), shape=data["J"])
    a = m.latent("a", dist.LogNormal(0, sigma_a), shape=data["I"])
    b = m.latent("b", dist.Normal(mu_b, sigma_b), shape=data["I"])
    m.observe("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), data["y"])
    return m


def garch(data: Data) -> pg.Model:
    m = pg.Model()
    mu = m.latent("mu", dist.Flat())
    alpha0 = m.latent("alpha0", dist.Flat(), support=dist.constraints.positive)
    alpha1 = m.latent("alpha1", dist.Beta(1, 2))  # with beta1, flat on the triangle
    beta1 = m.latent("beta1", dist.Uniform(0, 1 - alpha1))

    def step(variance: Any, y: Any) -> tuple[Any, Any]:
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    _, variance = pg.loop(step, data["sigma1"] ** 2, data["y"])
    m.observe("y", dist.Normal(mu, pg.sqrt(variance)), data["y"])
    return m


def arma(data: Data) -> pg.Model:
    m = pg.Model()
    mu = m.latent("mu", dist.Normal(0, 10))
    phi = m.latent("phi", dist.Normal(0, 2))
    theta = m.latent("theta", dist.Normal(0, 2))
    sigma = m.latent("sigma", dist.HalfCauchy(2.5))

    def step(last: Any, y: Any) -> tuple[Any, Any]:
        last_y, last_error = last
        forecast = mu + phi * last_y + theta * last_error
        return (y, y - forecast), forecast

    _, forecast = pg.loop(step, (mu, 0.0), data["y"])
    m.observe("y", dist.Normal(forecast, sigma), data["y"])
    return m


def hmm(data: Data) -> pg.Model:
    m = pg.Model()
    simplex, ordered = dist.constraints.simplex, dist.constraints.positive_ordered_vector
    rows = [m.latent(name, dist.Flat(), shape=2, support=simplex) for name in ("theta1", "theta2")]
    mu = m.latent("mu", dist.Normal([3, 10], 1), support=ordered)
    log_moves = pg.log(pg.stack(rows))
    log_emissions = dist.Normal(mu, 1).log_prob(data["y"][:, None])

    def step(forward: Any, log_emission: Any) -> tuple[Any, None]:
        return pg.logsumexp(forward[:, None] + log_moves, 0) + log_emission, None

    forward, _ = pg.loop(step, log_emissions[0], log_emissions[1:])
    m.factor("y", pg.logsumexp(forward))
    return m


def gauss_mix(data: Data) -> pg.Model:
    m = pg.Model()
    mu = m.latent("mu", dist.Normal(0, 2), shape=2, support=dist.constraints.ordered_vector)
    sigma = m.latent("sigma", dist.HalfNormal(2), shape=2)
    theta = m.latent("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(data["y"]) for k in (0, 1))
    m.factor("y", pg.logaddexp(pg.log(theta) + first, pg.log(1 - theta) + second))
    return m


def gp_pois(data: Data) -> pg.Model:
    m = pg.Model()
    rho = m.latent("rho", dist.Gamma(25, 4))
    alpha = m.latent("alpha", dist.HalfNormal(2))
    z = m.latent("z", dist.Normal(0, 1), shape=data["N"])
    gaps = data["x"][:, None] - data["x"]
    covariance = alpha**2 * pg.exp(-(gaps**2) / (2 * rho**2)) + 1e-10 * pg.eye(data["N"])
    f = m.deterministic("f", pg.linalg.cholesky(covariance) @ z)
    m.observe("k", dist.Poisson(pg.exp(f)), data["k"])
    return m


def lotka(data: Data) -> pg.Model:
    m = pg.Model()
    centres, spreads = [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]
    theta = m.latent("theta", dist.TruncatedNormal(centres, spreads, low=0))
    z_init = m.latent("z_init", dist.LogNormal(pg.log(10), 1), shape=2)
    sigma = m.latent("sigma", dist.LogNormal(-1, 1), shape=2)

    def derivative(y: Any, t: Any) -> Any:
        u, v = y
        return (theta[0] - theta[1] * v) * u, (theta[3] * u - theta[2]) * v

    start, years = (z_init[0], z_init[1]), pg.arange(data["N"] + 1)
    path = pg.odeint(derivative, start, years, method="rk4", substeps=LOTKA_STEPS)
    m.observe("y_init", dist.LogNormal(pg.log(z_init), sigma), data["y_init"])
    z = pg.stack(path, 1)[1:]
    m.observe("y", dist.LogNormal(pg.log(z), sigma), data["y"])
    return m


def sir(data: Data) -> pg.Model:
    return models.sir(**data, kind="prevalence")


def model_of(posterior: str) -> Callable[[Data], pg.Model]:
    return globals().get(posterior) or getattr(hard, posterior)


def fit(posterior: str, data: Data, seed: int) -> Fit:
    idata = pg.sample(
        model_of(posterior)(data),
        draws=DRAWS,
        chains=CHAINS,
        seed=seed,
        progress=False,
        var_names=list(SIR_MOMENTS) if posterior == "sir" else None,  # as the peers record
    )
    times = idata["sample_stats"].attrs
    return Fit(idata, lambda: Cost(float(times["compile_time"]), float(times["sampling_time"])))
