"""The hard posteriors in probgraph, written the obvious way."""

from __future__ import annotations

import numpy as np

import probgraph as pg
from benchmarks.nuts.files import Data
from benchmarks.nuts.hard.data import ELECTION_FACTORS
from probgraph import distributions as dist


def insteval(data: Data) -> pg.Model:
    m = pg.Model()
    mean = data["X"] @ m.latent("b", dist.Normal(0, 5), shape=2)
    for name in "s", "d", "dept":
        sd = m.latent(f"sd_{name}", dist.HalfNormal(1))
        z = m.latent(f"z_{name}", dist.Normal(0, 1), shape=data[f"n_{name}"])
        mean = mean + sd * z[data[name]]
    sigma = m.latent("sigma", dist.HalfNormal(1))
    m.observe("y", dist.Normal(mean, sigma), data["y"])
    return m


def radon_slopes(data: Data) -> pg.Model:
    m = pg.Model()
    effects = []
    for name in "alpha", "beta":
        mu = m.latent(f"mu_{name}", dist.Normal(0, 10))
        sigma = m.latent(f"sigma_{name}", dist.HalfNormal(1))
        effects.append(m.latent(name, dist.Normal(mu, sigma), shape=data["n_county"]))
    alpha, beta = effects
    sigma_y = m.latent("sigma_y", dist.HalfNormal(1))
    mean = alpha[data["county"]] + beta[data["county"]] * data["floor_measure"]
    m.observe("y", dist.Normal(mean, sigma_y), data["y"])
    return m


def pilots(data: Data) -> pg.Model:
    m = pg.Model()
    effects = []
    for name, levels in ("a", data["n_group"]), ("b", data["n_scenario"]):
        mu = m.latent(f"mu_{name}", dist.Normal(0, 1))
        sigma = m.latent(f"sigma_{name}", dist.Uniform(0, 100))
        effects.append(m.latent(name, dist.Normal(10 * mu, sigma), shape=levels))
    a, b = effects
    sigma_y = m.latent("sigma_y", dist.Uniform(0, 100))
    m.observe("y", dist.Normal(a[data["group"]] + b[data["scenario"]], sigma_y), data["y"])
    return m


def uk_drivers(data: Data) -> pg.Model:
    m = pg.Model()
    sd1, sd2, sd3 = (m.latent(f"sd{k}", dist.HalfNormal(0.1)) for k in (1, 2, 3))
    level0 = m.latent("level0", dist.Normal(7, 2))
    season0 = m.latent("season0", dist.Normal(0, 0.5), shape=12)
    z_level = m.latent("z_level", dist.Normal(0, 1), shape=len(data["y"]))
    z_season = m.latent("z_season", dist.Normal(0, 1), shape=(data["n_year"], 12))
    b = m.latent("b", dist.Normal(0, 1), shape=2)
    level = level0 + pg.cumsum(sd1 * z_level)
    season = season0 + pg.cumsum(sd2 * z_season, axis=0)
    m.observe("y", dist.Normal(level + season.reshape(-1) + data["X"] @ b, sd3), data["y"])
    return m


def election88(data: Data) -> pg.Model:
    m = pg.Model()
    logits = data["X"] @ m.latent("b", dist.Normal(0, 100), shape=5)
    for name in ELECTION_FACTORS:
        sd = m.latent(f"sd_{name}", dist.Uniform(0, 100))
        effect = m.latent(f"a_{name}", dist.Normal(0, sd), shape=data[f"n_{name}"])
        logits = logits + effect[data[name]]
    m.observe("y", dist.Bernoulli(logits=logits), data["y"])
    return m


def verbagg(data: Data) -> pg.Model:
    m = pg.Model()
    logits = data["X"] @ m.latent("b", dist.Normal(0, 5), shape=data["X"].shape[1])
    for name in "id", "item":
        sd = m.latent(f"sd_{name}", dist.HalfNormal(2))
        z = m.latent(f"z_{name}", dist.Normal(0, 1), shape=data[f"n_{name}"])
        logits = logits + sd * z[data[name]]
    m.observe("y", dist.Bernoulli(logits=logits), data["y"])
    return m


def lsat(data: Data) -> pg.Model:
    m = pg.Model()
    theta = m.latent("theta", dist.Normal(0, 1), shape=data["n_pupil"])
    alpha = m.latent("alpha", dist.Normal(0, 100), shape=data["n_item"])
    beta = m.latent("beta", dist.HalfNormal(100))
    m.observe("y", dist.Bernoulli(logits=beta * theta[:, None] - alpha), data["y"])
    return m


def nyc_bym2(data: Data) -> pg.Model:
    m = pg.Model()
    beta0 = m.latent("beta0", dist.Normal(0, 1))
    sigma = m.latent("sigma", dist.HalfNormal(1))
    rho = m.latent("rho", dist.Beta(0.5, 0.5))
    theta = m.latent("theta", dist.Normal(0, 1), shape=data["N"])
    phi = m.latent("phi", dist.Flat(), shape=data["N"])
    m.factor("icar", -0.5 * pg.sum((phi[data["node1"]] - phi[data["node2"]]) ** 2))
    m.factor("sum_to_zero", dist.Normal(0, 0.001 * data["N"]).log_prob(pg.sum(phi)))
    mixed = pg.sqrt(1 - rho) * theta + pg.sqrt(rho / data["scaling_factor"]) * phi
    m.observe("y", dist.Poisson(data["E"] * pg.exp(beta0 + sigma * mixed)), data["y"])
    return m


def accel_gp(data: Data) -> pg.Model:
    m = pg.Model()
    curves = []
    for k, location, scale in (1, -13, 36), (2, 0, 10):
        frequencies = data[f"frequencies{k}"]
        intercept = m.latent(f"i{k}", dist.StudentT(3, location, scale))
        sd = m.latent(f"sd{k}", dist.StudentT(3, 0, 36), support=dist.constraints.positive)
        length = m.latent(f"l{k}", dist.InverseGamma(1.124909, 0.0177))
        z = m.latent(f"z{k}", dist.Normal(0, 1), shape=len(frequencies))
        spectrum = pg.sqrt(np.sqrt(2 * np.pi) * length) * pg.exp(-(length**2) * frequencies**2 / 4)
        curves.append(intercept + data[f"basis{k}"] @ (sd * spectrum * z))
    m.observe("y", dist.Normal(curves[0], pg.exp(curves[1])), data["y"])
    return m


def ovarian(data: Data) -> pg.Model:
    m = pg.Model()
    beta0 = m.latent("beta0", dist.Normal(0, 5))
    z = m.latent("z", dist.Normal(0, 1), shape=data["X"].shape[1])
    local = m.latent("l", dist.HalfCauchy(1), shape=data["X"].shape[1])
    tau = m.latent("tau", dist.HalfCauchy(2 * data["scale_global"]))
    c2 = 4 * m.latent("slab", dist.InverseGamma(50, 50))
    beta = z * tau * pg.sqrt(c2 * local**2 / (c2 + tau**2 * local**2))
    m.observe("y", dist.Bernoulli(logits=beta0 + data["X"] @ beta), data["y"])
    return m
