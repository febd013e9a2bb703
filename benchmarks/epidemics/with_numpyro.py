"""The model in NumPyro, with a whole chain compiled ahead, and three ways to write the walk."""

from __future__ import annotations

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS, init_to_value
from numpyro.infer.util import potential_energy

from benchmarks.epidemics import problem
from benchmarks.nuts.posteriors import runge_kutta_step
from benchmarks.nuts.with_numpyro import set_up
from probgraph.core.runtime.xla import ONE_KERNEL_OPTIONS, PLAIN_SUM_OPTIONS

BLOCK, CENTRED_MODES = 20, 2
XLA_OPTIONS = ONE_KERNEL_OPTIONS | PLAIN_SUM_OPTIONS  # they speed up NumPyro's gradient too
# Orthonormal rows of rising degree, the first of which is positive.
_Q, _R = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, BLOCK), BLOCK - 1))
POLYNOMIALS = (_Q * np.sign(np.diag(_R))).T


def walk(form: str, volatility: Any, count: int) -> Any:
    """`count` steps: non-centred, centred, or in the modes that probgraph uses."""
    if form == "non-centred":
        return volatility * numpyro.sample("z", dist.Normal(0, 1).expand([count]))
    if form == "centred":
        levels = numpyro.sample("z", dist.GaussianRandomWalk(volatility, count))
        return jnp.diff(levels, prepend=0.0)
    scale = jnp.where(np.arange(BLOCK) < CENTRED_MODES, volatility, 1.0)
    modes = numpyro.sample("z", dist.Normal(0, scale).expand([-(-count // BLOCK), BLOCK]))
    return ((modes * (volatility / scale)) @ POLYNOMIALS).ravel()[:count]


def start(form: str, count: int) -> dict[str, Any]:
    """Where probgraph's chains begin: at the priors' middles, with R falling to 1 in a block."""
    values = {name: median for name, (median, _) in problem.LOG_NORMALS.items()}
    volatility, fall = 0.07, -np.log(values["r0"])
    steps, modes = np.zeros(count), np.zeros((-(-count // BLOCK), BLOCK))
    steps[:BLOCK], modes[0, 0] = fall / BLOCK, fall / BLOCK**0.5
    z = {"non-centred": steps / volatility, "centred": np.cumsum(steps), "modes": modes}[form]
    return values | {"volatility": volatility, "phi_inv": 0.15, "z": z}


def model(counts: np.ndarray, form: str) -> None:
    r0, latent, infectious, seed = (
        numpyro.sample(name, dist.LogNormal(np.log(median), spread))
        for name, (median, spread) in problem.LOG_NORMALS.items()
    )
    volatility = numpyro.sample("volatility", dist.HalfNormal(problem.VOLATILITY_SCALE))
    phi_inv = numpyro.sample("phi_inv", dist.Exponential(problem.PHI_INV_RATE))
    r = r0 * jnp.exp(jnp.cumsum(jnp.append(0.0, walk(form, volatility, len(counts) - 1))))
    n, rho, gamma = problem.STEPS_PER_DAY, 1 / latent, 1 / infectious

    def step(state: Any, contact: Any) -> tuple[Any, Any]:
        def slope(s: Any, e: Any, i: Any, _: Any) -> tuple[Any, ...]:
            infections, onsets = contact * i * s, rho * e
            return -infections, infections - onsets, onsets - gamma * i, onsets

        s, e, i, onsets = runge_kutta_step(slope, (*state, 0.0), 1 / n)
        return (s, e, i), (s, onsets)

    start = (problem.POPULATION - 2 * seed, seed, seed)
    contacts = jnp.repeat(r * gamma / problem.POPULATION, n)
    _, (s, onsets) = jax.lax.scan(step, start, contacts)
    numpyro.deterministic("r_t", r * s[n - 1 :: n] / problem.POPULATION)
    mean = onsets.reshape(-1, n).sum(1)
    numpyro.sample("counts", dist.NegativeBinomial2(mean, 1 / phi_inv), obs=counts)


def fit(
    counts: np.ndarray, chains: int, draws: int, seed: int, form: str, metric: str, warmup: int
) -> dict[str, Any]:
    set_up()
    init = init_to_value(values=start(form, len(counts) - 1))

    def chain(seed: jax.Array) -> tuple[Any, Any]:
        kernel = NUTS(model, dense_mass=metric == "dense", init_strategy=init)
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        mcmc.run(jax.random.key(seed), counts, form, extra_fields=("diverging", "num_steps"))
        return mcmc.get_samples(), mcmc.get_extra_fields()

    seeds = chains * seed + np.arange(chains)
    started = time.perf_counter()
    program = jax.pmap(chain).lower(seeds).compile(XLA_OPTIONS)
    compiled = time.perf_counter()
    posterior, stats = jax.device_get(program(seeds))
    return {
        "draws": {name: posterior[name] for name in problem.KEPT},
        "compile_time": compiled - started,
        "sampling_time": time.perf_counter() - compiled,
        "steps": float(stats["num_steps"].mean()),
        "divergences": int(stats["diverging"].sum()),
    }


def gradient_cost(days: int) -> tuple[float, int]:
    set_up()
    free = {name: x if name == "z" else np.log(x) for name, x in start("modes", days - 1).items()}
    position, named = ravel_pytree(free)
    return problem.gradient_cost(
        jax.grad(lambda x, counts: potential_energy(model, (counts, "modes"), {}, named(x))),
        lambda f, *arguments: jax.jit(f).lower(*arguments).compile(XLA_OPTIONS),
        position,
        problem.simulate(days),
    )
