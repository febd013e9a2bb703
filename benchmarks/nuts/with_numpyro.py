"""The posteriors in NumPyro, at the fastest set-up that we have found for it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_uniform, init_to_value

from benchmarks.nuts.hard import with_numpyro as hard
from benchmarks.nuts.posteriors import LOTKA_STEPS, PEER_STARTS, Data, Draws, runge_kutta_step
from benchmarks.nuts.worker import CHAINS, DRAWS, WARMUP, Cost, Fit, to_arviz

STATS = ("diverging", "num_steps")


def eight_schools(data: Data) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([data["J"]]))
    theta = numpyro.deterministic("theta", mu + tau * z)
    numpyro.sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def kidiq(data: Data) -> None:
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (4,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    school, iq = data["mom_hs"], data["mom_iq"]
    mean = beta[0] + beta[1] * school + beta[2] * iq + beta[3] * school * iq
    numpyro.sample("kid_score", dist.Normal(mean, sigma), obs=data["kid_score"])


def diamonds(data: Data) -> None:
    x = data["X"][:, 1:] - data["X"][:, 1:].mean(axis=0)
    b = numpyro.sample("b", dist.Normal(0, 1).expand([x.shape[1]]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    numpyro.sample("Y", dist.Normal(intercept + x @ b, sigma), obs=data["Y"])


def radon(data: Data) -> None:
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]))
    alpha = mu_alpha + sigma_alpha * numpyro.sample("z", dist.Normal(0, 1).expand([data["J"]]))
    slopes = beta[0] * data["log_uppm"] + beta[1] * data["floor_measure"]
    mean = alpha[data["county_idx"] - 1] + slopes
    numpyro.sample("log_radon", dist.Normal(mean, sigma_y), obs=data["log_radon"])


def irt(data: Data) -> None:
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
    theta = numpyro.sample("theta", dist.Normal(0, sigma_theta).expand([data["J"]]))
    a = numpyro.sample("a", dist.LogNormal(0, sigma_a).expand([data["I"]]))
    b = numpyro.sample("b", dist.Normal(mu_b, sigma_b).expand([data["I"]]))
    numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=data["y"])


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


def hmm(data: Data) -> None:
    rows = [numpyro.sample(name, dist.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")]
    ordered = dist.constraints.positive_ordered_vector
    mu = numpyro.sample("mu", dist.ImproperUniform(ordered, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(np.array([3, 10]), 1).log_prob(mu))
    log_moves = jnp.log(jnp.stack(rows))
    log_emissions = dist.Normal(mu, 1).log_prob(data["y"][:, None])

    def step(forward: Any, log_emission: Any) -> tuple[Any, None]:
        return jax.nn.logsumexp(forward[:, None] + log_moves, 0) + log_emission, None

    forward, _ = jax.lax.scan(step, log_emissions[0], log_emissions[1:])
    numpyro.factor("y", jax.nn.logsumexp(forward))


def gauss_mix(data: Data) -> None:
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(data["y"]) for k in (0, 1))
    numpyro.factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log(1 - theta) + second))


def gp_pois(data: Data) -> None:
    rho = numpyro.sample("rho", dist.Gamma(25, 4))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([data["N"]]))
    gaps = data["x"][:, None] - data["x"]
    covariance = alpha**2 * jnp.exp(-(gaps**2) / (2 * rho**2)) + 1e-10 * np.eye(data["N"])
    f = numpyro.deterministic("f", jnp.linalg.cholesky(covariance) @ z)
    numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=data["k"])


def lotka(data: Data) -> None:
    centres, spreads = np.array([[1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]])
    theta = numpyro.sample("theta", dist.TruncatedNormal(centres, spreads, low=0.0))
    z_init = numpyro.sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))

    def derivative(u: Any, v: Any) -> tuple[Any, Any]:
        return (theta[0] - theta[1] * v) * u, (theta[3] * u - theta[2]) * v

    z = jnp.stack(_solve(derivative, (z_init[0], z_init[1]), data["N"], LOTKA_STEPS), 1)
    numpyro.sample("y_init", dist.LogNormal(jnp.log(z_init), sigma), obs=data["y_init"])
    numpyro.sample("y", dist.LogNormal(jnp.log(z), sigma), obs=data["y"])


def sir(data: Data) -> None:
    beta = numpyro.sample("beta", dist.TruncatedNormal(2.0, 1.0, low=0.0))
    gamma = numpyro.sample("gamma", dist.TruncatedNormal(0.4, 0.5, low=0.0))
    phi_inv = numpyro.sample("phi_inv", dist.Exponential(5.0))
    numpyro.deterministic("r0", beta / gamma)
    contact = beta / data["population"]

    def derivative(s: Any, i: Any) -> tuple[Any, Any]:
        infections = contact * i * s
        return -infections, infections - gamma * i

    start = (data["population"] - 1.0, 1.0)
    _, infected = _solve(derivative, start, len(data["counts"]), data["steps_per_day"])
    numpyro.sample("counts", dist.NegativeBinomial2(infected, 1 / phi_inv), obs=data["counts"])


def _solve(derivative: Callable[..., Any], start: Any, periods: int, steps: int) -> list[Any]:
    """Each state at times 1 to `periods`, with `steps` steps from one to the next."""

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = runge_kutta_step(derivative, state, 1 / steps)
        return state, state

    _, paths = jax.lax.scan(step, start, length=periods * steps)
    return [path[steps - 1 :: steps] for path in paths]


def model_of(posterior: str) -> Callable[[Data], None]:
    return globals().get(posterior) or getattr(hard, posterior)


def fit(
    posterior: str,
    data: Data,
    seed: int,
    dense_mass: bool,
    ahead: bool = True,
    chains: int = CHAINS,
    on_compiled: Callable[[], None] = lambda: None,
) -> Fit:
    """With `ahead`, NumPyro at its fastest; without, as its documentation shows it."""
    set_up()
    start = {name: np.array(x) for name, x in PEER_STARTS.get(posterior, {}).items()}
    # Starts that are drawn from the priors take seconds longer to compile.
    strategy = init_to_value(values=start) if start else init_to_uniform(radius=0.5)
    kernel = functools.partial(
        NUTS, model_of(posterior), dense_mass=dense_mass, init_strategy=strategy
    )
    if ahead:
        return _fit_compiled_ahead(kernel, data, seed, chains, DRAWS, on_compiled)
    return _fit_as_documented(kernel, data, seed, chains)


def long_run(posterior: str, data: Data, draws: int, **options: Any) -> Draws:
    """Draws to stand as the reference, from a seed that no timed run is given by default."""
    set_up()
    # A start from a Cauchy prior can be so far out that its chain never returns.
    strategy = init_to_uniform(radius=0.5)
    kernel = functools.partial(NUTS, model_of(posterior), init_strategy=strategy, **options)
    return _fit_compiled_ahead(kernel, data, 10**6, CHAINS, draws, lambda: None).draws


def set_up() -> None:
    if jax.__version_info__ < (0, 12):  # the setting that probgraph makes for itself
        threshold = f"xla_cpu_small_while_loop_byte_threshold={10**9}"
        os.environ["XLA_FLAGS"] = f"--xla_backend_extra_options={threshold}"
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    numpyro.enable_validation(False)


def _fit_compiled_ahead(
    kernel: Callable[[], NUTS],
    data: Data,
    seed: int,
    chains: int,
    draws: int,
    on_compiled: Callable[[], None],
) -> Fit:
    """One program for the whole of a chain, on a host device each.

    Compiling it ahead keeps compilation, and NumPyro's Python, out of the sampling time.
    """

    def chain(seed: jax.Array) -> tuple[Any, Any]:
        mcmc = MCMC(kernel(), num_warmup=WARMUP, num_samples=draws, progress_bar=False)
        mcmc.run(jax.random.key(seed), data, extra_fields=STATS)
        return mcmc.get_samples(), mcmc.get_extra_fields()

    seeds = CHAINS * seed + np.arange(chains)
    started = time.perf_counter()
    program = jax.pmap(chain).lower(seeds).compile()
    on_compiled()
    compiled = time.perf_counter()
    results = jax.device_get(program(seeds))
    cost = Cost(compiled - started, time.perf_counter() - compiled)
    return Fit(_to_arviz(*results), lambda: cost)


def _fit_as_documented(kernel: Callable[[], NUTS], data: Data, seed: int, chains: int) -> Fit:
    mcmc = MCMC(
        kernel(),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=chains,
        chain_method="parallel",
        progress_bar=False,
    )

    def run() -> tuple[Any, float]:
        started = time.perf_counter()
        mcmc.run(jax.random.key(seed), data, extra_fields=STATS)
        results = mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields(group_by_chain=True)
        return jax.device_get(results), time.perf_counter() - started

    def cost() -> Cost:
        """`MCMC.run` compiles and samples in one call, so only a second call tells them apart.

        That call still traces the model, and finds the machine code in JAX's cache.
        """
        _, second = run()
        return Cost(first - second, second)

    results, first = run()
    return Fit(_to_arviz(*results), cost)


def _to_arviz(posterior: Any, stats: Any) -> Any:
    return to_arviz(posterior, stats["diverging"], stats["num_steps"])
