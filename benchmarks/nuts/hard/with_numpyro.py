"""The hard posteriors in NumPyro."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.nuts.files import Data
from benchmarks.nuts.hard.data import ELECTION_FACTORS


def insteval(data: Data) -> None:
    mean = data["X"] @ numpyro.sample("b", dist.Normal(0, 5).expand([2]))
    for name in "s", "d", "dept":
        sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(1))
        z = numpyro.sample(f"z_{name}", dist.Normal(0, 1).expand([data[f"n_{name}"]]))
        mean = mean + sd * z[data[name]]
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(mean, sigma), obs=data["y"])


def radon_slopes(data: Data) -> None:
    effects = []
    for name in "alpha", "beta":
        mu = numpyro.sample(f"mu_{name}", dist.Normal(0, 10))
        sigma = numpyro.sample(f"sigma_{name}", dist.HalfNormal(1))
        effects.append(numpyro.sample(name, dist.Normal(mu, sigma).expand([data["n_county"]])))
    alpha, beta = effects
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    mean = alpha[data["county"]] + beta[data["county"]] * data["floor_measure"]
    numpyro.sample("y", dist.Normal(mean, sigma_y), obs=data["y"])


def pilots(data: Data) -> None:
    effects = []
    for name, levels in ("a", data["n_group"]), ("b", data["n_scenario"]):
        mu = numpyro.sample(f"mu_{name}", dist.Normal(0, 1))
        sigma = numpyro.sample(f"sigma_{name}", dist.Uniform(0, 100))
        effects.append(numpyro.sample(name, dist.Normal(10 * mu, sigma).expand([levels])))
    a, b = effects
    sigma_y = numpyro.sample("sigma_y", dist.Uniform(0, 100))
    numpyro.sample("y", dist.Normal(a[data["group"]] + b[data["scenario"]], sigma_y), obs=data["y"])


def uk_drivers(data: Data) -> None:
    sd1, sd2, sd3 = (numpyro.sample(f"sd{k}", dist.HalfNormal(0.1)) for k in (1, 2, 3))
    level0 = numpyro.sample("level0", dist.Normal(7, 2))
    season0 = numpyro.sample("season0", dist.Normal(0, 0.5).expand([12]))
    z_level = numpyro.sample("z_level", dist.Normal(0, 1).expand([len(data["y"])]))
    z_season = numpyro.sample("z_season", dist.Normal(0, 1).expand([data["n_year"], 12]))
    b = numpyro.sample("b", dist.Normal(0, 1).expand([2]))
    level = level0 + jnp.cumsum(sd1 * z_level)
    season = season0 + jnp.cumsum(sd2 * z_season, axis=0)
    numpyro.sample("y", dist.Normal(level + season.reshape(-1) + data["X"] @ b, sd3), obs=data["y"])


def election88(data: Data) -> None:
    logits = data["X"] @ numpyro.sample("b", dist.Normal(0, 100).expand([5]))
    for name in ELECTION_FACTORS:
        sd = numpyro.sample(f"sd_{name}", dist.Uniform(0, 100))
        effect = numpyro.sample(f"a_{name}", dist.Normal(0, sd).expand([data[f"n_{name}"]]))
        logits = logits + effect[data[name]]
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=data["y"])


def verbagg(data: Data) -> None:
    logits = data["X"] @ numpyro.sample("b", dist.Normal(0, 5).expand([data["X"].shape[1]]))
    for name in "id", "item":
        sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(2))
        z = numpyro.sample(f"z_{name}", dist.Normal(0, 1).expand([data[f"n_{name}"]]))
        logits = logits + sd * z[data[name]]
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=data["y"])


def lsat(data: Data) -> None:
    theta = numpyro.sample("theta", dist.Normal(0, 1).expand([data["n_pupil"]]))
    alpha = numpyro.sample("alpha", dist.Normal(0, 100).expand([data["n_item"]]))
    beta = numpyro.sample("beta", dist.HalfNormal(100))
    numpyro.sample("y", dist.Bernoulli(logits=beta * theta[:, None] - alpha), obs=data["y"])


def nyc_bym2(data: Data) -> None:
    beta0 = numpyro.sample("beta0", dist.Normal(0, 1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    rho = numpyro.sample("rho", dist.Beta(0.5, 0.5))
    theta = numpyro.sample("theta", dist.Normal(0, 1).expand([data["N"]]))
    phi = numpyro.sample("phi", dist.ImproperUniform(dist.constraints.real, (), (data["N"],)))
    numpyro.factor("icar", -0.5 * jnp.sum((phi[data["node1"]] - phi[data["node2"]]) ** 2))
    numpyro.factor("sum_to_zero", dist.Normal(0, 0.001 * data["N"]).log_prob(jnp.sum(phi)))
    mixed = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / data["scaling_factor"]) * phi
    numpyro.sample("y", dist.Poisson(data["E"] * jnp.exp(beta0 + sigma * mixed)), obs=data["y"])


def accel_gp(data: Data) -> None:
    curves = []
    for k, location, scale in (1, -13, 36), (2, 0, 10):
        frequencies = data[f"frequencies{k}"]
        intercept = numpyro.sample(f"i{k}", dist.StudentT(3, location, scale))
        sd = numpyro.sample(f"sd{k}", dist.FoldedDistribution(dist.StudentT(3, 0, 36)))
        length = numpyro.sample(f"l{k}", dist.InverseGamma(1.124909, 0.0177))
        z = numpyro.sample(f"z{k}", dist.Normal(0, 1).expand([len(frequencies)]))
        decay = jnp.exp(-(length**2) * frequencies**2 / 4)
        spectrum = jnp.sqrt(np.sqrt(2 * np.pi) * length) * decay
        curves.append(intercept + data[f"basis{k}"] @ (sd * spectrum * z))
    numpyro.sample("y", dist.Normal(curves[0], jnp.exp(curves[1])), obs=data["y"])


def ovarian(data: Data) -> None:
    beta0 = numpyro.sample("beta0", dist.Normal(0, 5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([data["X"].shape[1]]))
    local = numpyro.sample("l", dist.HalfCauchy(1).expand([data["X"].shape[1]]))
    tau = numpyro.sample("tau", dist.HalfCauchy(2 * data["scale_global"]))
    c2 = 4 * numpyro.sample("slab", dist.InverseGamma(50, 50))
    beta = z * tau * jnp.sqrt(c2 * local**2 / (c2 + tau**2 * local**2))
    numpyro.sample("y", dist.Bernoulli(logits=beta0 + data["X"] @ beta), obs=data["y"])
