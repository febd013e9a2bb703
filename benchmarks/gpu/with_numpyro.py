"""The problems in NumPyro, whose whole vectorised run is compiled ahead as one program."""

from __future__ import annotations

import time
from typing import Any

import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_uniform

from benchmarks.gpu.problems import KEPT, Size
from benchmarks.nuts.posteriors import Data, Draws
from benchmarks.nuts.worker import WARMUP, Cost


def logistic(x: jax.Array, y: jax.Array) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand(x.shape[1:]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def hierarchical(y: jax.Array, sigma: jax.Array) -> None:
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(2))
    z = numpyro.sample("z", dist.Normal(0, 1).expand(y.shape))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("theta", mu + tau * z), sigma), obs=y)


def fit(
    problem: str, data: Data, size: Size, dtype: str, seed: int, warmup: int = WARMUP, **tuning: Any
) -> tuple[Draws, Cost]:
    numpyro.enable_x64(dtype == "float64")
    numpyro.enable_validation(False)
    # As ours are. A GPU's default keeps 10 bits of each float32 factor.
    jax.config.update("jax_default_matmul_precision", "highest")

    def run(key: jax.Array, data: Data) -> Any:
        start = init_to_uniform(radius=0.5)
        mcmc = MCMC(
            NUTS(globals()[problem], init_strategy=start, **tuning),
            num_warmup=warmup,
            num_samples=size.draws,
            num_chains=size.chains,
            chain_method="vectorized",
            progress_bar=False,
        )
        mcmc.run(key, **data)
        return {name: mcmc.get_samples(group_by_chain=True)[name] for name in KEPT[problem]}

    started = time.perf_counter()
    arguments = jax.block_until_ready((jax.random.key(seed), jax.device_put(data)))
    program = jax.jit(run).lower(*arguments).compile()
    compiled = time.perf_counter()
    draws = jax.device_get(program(*arguments))
    return draws, Cost(compiled - started, time.perf_counter() - compiled)
