"""The posteriors in NumPyro, at the fastest set-up that we have found for it."""

from __future__ import annotations

import os
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

from benchmarks.nuts.posteriors import Data
from benchmarks.nuts.worker import CHAINS, DRAWS, Fit

WARMUP = 500


def eight_schools(data: Data) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([data["J"]]))
    theta = numpyro.deterministic("theta", mu + tau * z)
    numpyro.sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def garch(data: Data) -> None:
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    alpha0 = numpyro.sample("alpha0", dist.ImproperUniform(dist.constraints.positive, (), ()))
    alpha1 = numpyro.sample("alpha1", dist.Beta(1, 2))  # with beta1, flat on the triangle
    beta1 = numpyro.sample("beta1", dist.Uniform(0, 1 - alpha1))

    def step(variance: Any, y: Any) -> tuple[Any, Any]:
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    _, variance = jax.lax.scan(step, data["sigma1"] ** 2, data["y"])
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=data["y"])


def arma(data: Data) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    phi = numpyro.sample("phi", dist.Normal(0, 2))
    theta = numpyro.sample("theta", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))

    def step(last: Any, y: Any) -> tuple[Any, Any]:
        last_y, last_error = last
        forecast = mu + phi * last_y + theta * last_error
        return (y, y - forecast), forecast

    _, forecast = jax.lax.scan(step, (mu, 0.0), data["y"])
    numpyro.sample("y", dist.Normal(forecast, sigma), obs=data["y"])


def sir(data: Data) -> None:
    beta = numpyro.sample("beta", dist.TruncatedNormal(2.0, 1.0, low=0.0))
    gamma = numpyro.sample("gamma", dist.TruncatedNormal(0.4, 0.5, low=0.0))
    phi_inv = numpyro.sample("phi_inv", dist.Exponential(5.0))
    numpyro.deterministic("r0", beta / gamma)
    population, steps = data["population"], data["steps_per_day"]
    h, contact = 1 / steps, beta / population

    def derivative(s: Any, i: Any) -> tuple[Any, Any]:
        infections = contact * i * s
        return -infections, infections - gamma * i

    def step(state: Any, _: None) -> tuple[Any, Any]:
        s, i = state
        s1, i1 = derivative(s, i)
        s2, i2 = derivative(s + h / 2 * s1, i + h / 2 * i1)
        s3, i3 = derivative(s + h / 2 * s2, i + h / 2 * i2)
        s4, i4 = derivative(s + h * s3, i + h * i3)
        s, i = s + h / 6 * (s1 + 2 * (s2 + s3) + s4), i + h / 6 * (i1 + 2 * (i2 + i3) + i4)
        return (s, i), i

    _, path = jax.lax.scan(step, (population - 1.0, 1.0), length=len(data["counts"]) * steps)
    noise = dist.NegativeBinomial2(path[steps - 1 :: steps], 1 / phi_inv)
    numpyro.sample("counts", noise, obs=data["counts"])


def fit(posterior: str, data: Data, seed: int, dense_mass: bool) -> Fit:
    if jax.__version_info__ < (0, 12):  # the setting that probgraph makes for itself
        threshold = f"xla_cpu_small_while_loop_byte_threshold={10**9}"
        os.environ["XLA_FLAGS"] = f"--xla_backend_extra_options={threshold}"
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    numpyro.enable_validation(False)

    def chain(seed: jax.Array) -> tuple[Any, Any]:
        kernel = NUTS(globals()[posterior], dense_mass=dense_mass, init_strategy=init_to_median)
        mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
        mcmc.run(jax.random.key(seed), data)
        return mcmc.get_samples(), mcmc.get_extra_fields()

    # One program for the whole of a chain, on a host device each. Compiling it ahead keeps
    # compilation, and NumPyro's Python, out of the sampling time.
    seeds = CHAINS * seed + np.arange(CHAINS)
    started = time.perf_counter()
    program = jax.pmap(chain).lower(seeds).compile()
    compiled = time.perf_counter()
    posterior_draws, stats = jax.device_get(program(seeds))
    sampled = time.perf_counter()
    return Fit(_to_arviz(posterior_draws, stats), compiled - started, sampled - compiled)


def _to_arviz(posterior: Any, stats: Any) -> Any:
    """Built from the arrays, since `from_numpyro` would run the model again."""
    try:
        from arviz_base import from_dict
    except ModuleNotFoundError:  # ArviZ 0.23
        import arviz

        return arviz.from_dict(posterior=posterior, sample_stats=stats)
    return from_dict({"posterior": posterior, "sample_stats": stats})
