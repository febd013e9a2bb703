"""The posteriors in probgraph, written the obvious way and sampled with no options."""

from __future__ import annotations

from typing import Any

import probgraph as pg
from benchmarks.nuts.posteriors import SIR_MOMENTS, Data
from benchmarks.nuts.worker import CHAINS, DRAWS, Fit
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


def sir(data: Data) -> pg.Model:
    return models.sir(**data)


def fit(posterior: str, data: Data, seed: int) -> Fit:
    idata = pg.sample(
        globals()[posterior](data),
        draws=DRAWS,
        chains=CHAINS,
        seed=seed,
        progress=False,
        var_names=list(SIR_MOMENTS) if posterior == "sir" else None,  # as the peers record
    )
    times = idata["sample_stats"].attrs
    return Fit(idata, float(times["compile_time"]), float(times["sampling_time"]))
