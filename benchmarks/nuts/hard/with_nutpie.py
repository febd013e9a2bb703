"""The hard posteriors in PyMC."""

from __future__ import annotations

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from benchmarks.nuts.files import Data
from benchmarks.nuts.hard.data import ELECTION_FACTORS


def insteval(data: Data) -> None:
    mean = data["X"] @ pm.Normal("b", 0, 5, shape=2)
    for name in "s", "d", "dept":
        sd = pm.HalfNormal(f"sd_{name}", 1)
        z = pm.Normal(f"z_{name}", 0, 1, shape=data[f"n_{name}"])
        mean = mean + sd * z[data[name]]
    sigma = pm.HalfNormal("sigma", 1)
    pm.Normal("y", mean, sigma, observed=data["y"])


def radon_slopes(data: Data) -> None:
    effects = []
    for name in "alpha", "beta":
        mu = pm.Normal(f"mu_{name}", 0, 10)
        sigma = pm.HalfNormal(f"sigma_{name}", 1)
        effects.append(pm.Normal(name, mu, sigma, shape=data["n_county"]))
    alpha, beta = effects
    sigma_y = pm.HalfNormal("sigma_y", 1)
    mean = alpha[data["county"]] + beta[data["county"]] * data["floor_measure"]
    pm.Normal("y", mean, sigma_y, observed=data["y"])


def pilots(data: Data) -> None:
    effects = []
    for name, levels in ("a", data["n_group"]), ("b", data["n_scenario"]):
        mu = pm.Normal(f"mu_{name}", 0, 1)
        sigma = pm.Uniform(f"sigma_{name}", 0, 100)
        effects.append(pm.Normal(name, 10 * mu, sigma, shape=levels))
    a, b = effects
    sigma_y = pm.Uniform("sigma_y", 0, 100)
    pm.Normal("y", a[data["group"]] + b[data["scenario"]], sigma_y, observed=data["y"])


def uk_drivers(data: Data) -> None:
    sd1, sd2, sd3 = (pm.HalfNormal(f"sd{k}", 0.1) for k in (1, 2, 3))
    level0 = pm.Normal("level0", 7, 2)
    season0 = pm.Normal("season0", 0, 0.5, shape=12)
    z_level = pm.Normal("z_level", 0, 1, shape=len(data["y"]))
    z_season = pm.Normal("z_season", 0, 1, shape=(data["n_year"], 12))
    b = pm.Normal("b", 0, 1, shape=2)
    level = level0 + pt.cumsum(sd1 * z_level)
    season = season0 + pt.cumsum(sd2 * z_season, axis=0)
    pm.Normal("y", level + season.ravel() + data["X"] @ b, sd3, observed=data["y"])


def election88(data: Data) -> None:
    logits = data["X"] @ pm.Normal("b", 0, 100, shape=5)
    for name in ELECTION_FACTORS:
        sd = pm.Uniform(f"sd_{name}", 0, 100)
        effect = pm.Normal(f"a_{name}", 0, sd, shape=data[f"n_{name}"])
        logits = logits + effect[data[name]]
    pm.Bernoulli("y", logit_p=logits, observed=data["y"])


def verbagg(data: Data) -> None:
    logits = data["X"] @ pm.Normal("b", 0, 5, shape=data["X"].shape[1])
    for name in "id", "item":
        sd = pm.HalfNormal(f"sd_{name}", 2)
        z = pm.Normal(f"z_{name}", 0, 1, shape=data[f"n_{name}"])
        logits = logits + sd * z[data[name]]
    pm.Bernoulli("y", logit_p=logits, observed=data["y"])


def lsat(data: Data) -> None:
    theta = pm.Normal("theta", 0, 1, shape=data["n_pupil"])
    alpha = pm.Normal("alpha", 0, 100, shape=data["n_item"])
    beta = pm.HalfNormal("beta", 100)
    pm.Bernoulli("y", logit_p=beta * theta[:, None] - alpha, observed=data["y"])


def nyc_bym2(data: Data) -> None:
    beta0 = pm.Normal("beta0", 0, 1)
    sigma = pm.HalfNormal("sigma", 1)
    rho = pm.Beta("rho", 0.5, 0.5)
    theta = pm.Normal("theta", 0, 1, shape=data["N"])
    phi = pm.Flat("phi", shape=data["N"])
    pm.Potential("icar", -0.5 * pt.sum((phi[data["node1"]] - phi[data["node2"]]) ** 2))
    pm.Potential("sum_to_zero", pm.logp(pm.Normal.dist(0, 0.001 * data["N"]), pt.sum(phi)))
    mixed = pt.sqrt(1 - rho) * theta + pt.sqrt(rho / data["scaling_factor"]) * phi
    pm.Poisson("y", data["E"] * pt.exp(beta0 + sigma * mixed), observed=data["y"])


def accel_gp(data: Data) -> None:
    curves = []
    for k, location, scale in (1, -13, 36), (2, 0, 10):
        frequencies = data[f"frequencies{k}"]
        intercept = pm.StudentT(f"i{k}", nu=3, mu=location, sigma=scale)
        sd = pm.HalfStudentT(f"sd{k}", nu=3, sigma=36)
        length = pm.InverseGamma(f"l{k}", 1.124909, 0.0177)
        z = pm.Normal(f"z{k}", 0, 1, shape=len(frequencies))
        decay = pt.exp(-(length**2) * frequencies**2 / 4)
        spectrum = pt.sqrt(np.sqrt(2 * np.pi) * length) * decay
        curves.append(intercept + data[f"basis{k}"] @ (sd * spectrum * z))
    pm.Normal("y", curves[0], pt.exp(curves[1]), observed=data["y"])


def ovarian(data: Data) -> None:
    beta0 = pm.Normal("beta0", 0, 5)
    z = pm.Normal("z", 0, 1, shape=data["X"].shape[1])
    local = pm.HalfCauchy("l", 1, shape=data["X"].shape[1])
    tau = pm.HalfCauchy("tau", 2 * data["scale_global"])
    c2 = 4 * pm.InverseGamma("slab", 50, 50)
    beta = z * tau * pt.sqrt(c2 * local**2 / (c2 + tau**2 * local**2))
    pm.Bernoulli("y", logit_p=beta0 + data["X"] @ beta, observed=data["y"])
