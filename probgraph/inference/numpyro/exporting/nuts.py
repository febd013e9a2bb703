"""`sample(model, sampler="numpyro")`: NumPyro's NUTS, with its own transforms and warm-up."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from numpyro.infer import NUTS

from probgraph.core.runtime import xla
from probgraph.inference import options
from probgraph.inference.hardware import available_cores
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.numpyro.exporting.posterior import ExportedPosterior
from probgraph.inference.options import Init, Names, init_by_chain
from probgraph.inference.progress import progress_bar
from probgraph.inference.results import diagnostics
from probgraph.ppl import Model

WARMUP = 1000
CHUNK = 50  # draws from one call of compiled code, between which Ctrl-C takes effect

Columns = dict[str, np.ndarray]


def sample_with_numpyro(
    model: Model,
    settings: Settings,
    init: Init | None,
    var_names: Names | None,
    log_likelihood: bool,
) -> Any:
    """Fit a model with NumPyro's NUTS, and give the result and the warnings of `sample`.

    The warm-up is 1,000 draws by default, and the metric "auto" is diagonal.
    """
    if settings.metric == "low_rank":
        raise ValueError("metric='low_rank' has no meaning for sampler='numpyro'")
    warmup = WARMUP if settings.warmup is None else settings.warmup
    settings = dataclasses.replace(
        settings,
        seed=options.resolve_seed(settings.seed),
        warmup=warmup,
        metric="diagonal" if settings.metric == "auto" else settings.metric,
    )
    began = time.perf_counter()
    with xla.double_precision():
        posterior = ExportedPosterior(model, var_names, log_likelihood)
        posterior.recorder.require_memory(settings.chains, settings.draws)
        advance, states = _compile_chains(posterior, settings, init)
    ready = time.perf_counter()
    stats = _run(advance, states, settings, warmup)
    rows = stats.pop("rows")
    attrs = {
        "sampler": "numpyro",
        "seed": settings.seed,
        "compile_time": ready - began,
        "sampling_time": time.perf_counter() - ready,
        "warmup_draws": settings.warmup,
        "target_accept": settings.target_accept,
        "max_tree_depth": settings.max_tree_depth,
        "metric": settings.metric,
        "interrupted": rows.shape[1] < settings.draws,
    }
    stats["tree_depth"] = np.frexp(stats["n_steps"])[1].astype(np.int64)
    stats["reached_max_treedepth"] = stats["n_steps"] == 2**settings.max_tree_depth - 1
    idata = posterior.to_arviz(rows, stats, attrs)
    sizes = {name: math.prod(shape) for name, shape in posterior.shapes.items()}
    diagnostics.warn_about(idata, settings.draws, rows, sizes)
    return idata


def _compile_chains(
    posterior: ExportedPosterior, settings: Settings, init: Init | None
) -> tuple[Callable[[Any], Any], list[Any]]:
    """The compiled function `state -> (state, chunk of draws)`, and each chain's initial state."""
    kernel = NUTS(
        potential_fn=posterior.potential,
        step_size=settings.step_size or 1.0,
        adapt_step_size=settings.step_size is None,
        adapt_mass_matrix=settings.metric != "unit",
        dense_mass=settings.metric == "dense",
        target_accept_prob=settings.target_accept,
        max_tree_depth=settings.max_tree_depth,
    )
    states = []
    sequences = np.random.SeedSequence(settings.seed).spawn(settings.chains)
    for rng, given in zip(
        map(np.random.default_rng, sequences), init_by_chain(init, settings.chains)
    ):
        key = jax.random.PRNGKey(int(rng.integers(2**63)))
        states.append(kernel.init(key, settings.warmup, posterior.start(given, rng)))

    def step(state: Any, _: None) -> tuple[Any, dict[str, Any]]:
        state = kernel.sample(state, (), {})
        return state, {
            "rows": posterior.row(state.z),
            "lp": -state.potential_energy,
            "energy": state.energy,
            "acceptance_rate": state.accept_prob,
            "step_size": state.adapt_state.step_size,
            "n_steps": state.num_steps,
            "diverging": state.diverging,
        }

    def advance(state: Any) -> Any:
        return jax.lax.scan(step, state, length=CHUNK)

    return xla.compile_function(advance, states[0], one_kernel=True), states


def _run(
    advance: Callable[[Any], Any], states: Sequence[Any], settings: Settings, warmup: int
) -> Columns:
    """Arrays of shape (chain, draw, ...), which Ctrl-C leaves shorter than was asked for."""

    def chunk(state: Any) -> tuple[Any, Columns]:
        with xla.double_precision():
            state, columns = advance(state)
            return state, jax.device_get(columns)

    total, kept = warmup + settings.draws, []
    with (
        ThreadPoolExecutor(settings.threads or available_cores(), "probgraph-numpyro") as pool,
        progress_bar(
            total=total, desc="NumPyro", unit=" draws", disable=not settings.progress
        ) as bar,
    ):
        try:
            for done in range(0, total, CHUNK):
                states, found = zip(*pool.map(chunk, states))
                if done + CHUNK > warmup:
                    span = slice(max(warmup - done, 0), total - done)
                    kept.append(
                        {name: np.stack([x[name][span] for x in found]) for name in found[0]}
                    )
                bar.update(min(CHUNK, total - done))
        except KeyboardInterrupt:
            if not kept:
                raise
    return {name: np.concatenate([each[name] for each in kept], 1) for name in kept[0]}
