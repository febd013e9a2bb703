"""`sample`: from a model to its posterior, in the form that ArviZ takes."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import secrets
import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any

import numpy as np

from probgraph.core.node import ArrayLike
from probgraph.inference import diagnostics, results
from probgraph.inference.mcmc import Settings, run_chains
from probgraph.inference.recording import Recorder
from probgraph.inference.target import Target, target_of
from probgraph.ppl import Model, starts
from probgraph.ppl.density import Density

Init = Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]

MOST_EXTENSION = 100

# What PyMC, NumPyro, Stan and nutpie call our arguments.
_OTHER_SPELLINGS = {
    "draws": ("num_samples", "iter_sampling", "n_samples", "samples"),
    "chains": ("num_chains", "n_chains"),
    "warmup": ("tune", "num_warmup", "iter_warmup", "burn_in", "burnin"),
    "seed": ("random_seed", "rng_key", "key", "rng", "random_state"),
    "progress": ("progressbar", "progress_bar", "show_progress"),
    "init": ("initvals", "init_params", "inits", "start", "init_strategy"),
    "target_accept": ("target_accept_prob", "adapt_delta"),
    "max_tree_depth": ("max_treedepth", "maxdepth"),
    "metric": ("dense_mass", "low_rank_modified_mass_matrix"),
    "threads": ("cores", "parallel_chains", "chain_method"),
    "sampler": ("nuts_sampler", "step"),
    "leapfrog_steps": ("num_steps", "n_steps", "trajectory_length", "path_length", "int_time"),
    "log_likelihood": ("idata_kwargs",),
}


def sample(
    model: Model,
    draws: int = 1000,
    *,
    chains: int = 4,
    seed: int | None = None,
    progress: bool = True,
    warmup: int | None = None,
    init: Init | None = None,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    step_size: float | None = None,
    metric: str = "auto",
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    sampler: str = "nuts",
    leapfrog_steps: int | None = None,
    threads: int | None = None,
    target_ess: float | None = None,
    disable_rules: str | Collection[str] = (),
    **unknown: Any,
) -> Any:
    """Draw from the posterior, by default with the No-U-Turn sampler.

    Draws that should not be trusted raise a `SamplingWarning`. Ctrl-C returns the draws so far.

    Args:
        model: The model. Discrete latents are summed out, and drawn again afterwards.
        draws: Draws kept from each chain.
        chains: The number of chains.
        seed: Fixes every draw, however many threads run. The result records the one used.
        progress: Whether to show a progress bar.
        warmup: Warm-up draws per chain. By default it ends once the tuning has settled.
        init: Starting values for some latents, by name, or a list of these with one per chain.
        target_accept: The mean acceptance rate to aim for; higher means smaller steps.
        max_tree_depth: A draw takes fewer than `2**max_tree_depth` leapfrog steps.
        step_size: A fixed step size, in place of an adapted one.
        metric: The mass matrix: "auto", "diagonal", "low_rank", "dense" or "unit".
        var_names: The latents and deterministics to keep. The default is all of them.
        log_likelihood: Whether to keep each observation's log density, as LOO needs.
        sampler: "nuts", "hmc" for static HMC, or "slice", which needs no gradient.
        leapfrog_steps: For "hmc", the steps of each draw. By default they last a random time.
        threads: The most chains to run at once. The default is one for each core.
        target_ess: Go on past `draws` until every kept scalar has this bulk effective sample
            size, or each chain has taken 100 times `draws`.
        disable_rules: The names of rewrites to switch off, or "all". See `Model.explain`.

    Returns:
        An `xarray.DataTree` under ArviZ 1.x, and an `InferenceData` under ArviZ 0.23.
    """
    _refuse_unknown(unknown)
    if not isinstance(model, Model):
        raise TypeError(f"model must be a probgraph.Model, not {model!r}")
    settings = Settings(
        sampler=sampler,
        draws=draws,
        chains=chains,
        warmup=warmup,
        seed=secrets.randbits(63) if seed is None else seed,
        target_accept=target_accept,
        max_tree_depth=max_tree_depth,
        step_size=step_size,
        leapfrog_steps=leapfrog_steps,
        metric=metric,
        threads=threads,
        progress=progress,
    )
    if target_ess is not None and not (isinstance(target_ess, Real) and 0 < target_ess < math.inf):
        raise ValueError(f"target_ess must be a positive number, not {target_ess!r}")
    began = time.perf_counter()
    density = Density(model, disable_rules)
    if not density.position.size:
        raise ValueError("There is nothing to sample: the model has no continuous latent.")
    given = [model.checked_values(values) for values in _init_by_chain(init, settings.chains)]
    target = _target(density, settings)
    recorder = Recorder(density, var_names, log_likelihood)

    def propose(chain: int, rng: np.random.Generator, attempt: int) -> np.ndarray:
        return starts.propose(density, given[chain], rng, attempt)

    def more(positions: np.ndarray, centring: np.ndarray) -> int:
        if target_ess is None:
            return 0
        so_far, count = (
            recorder.to_arviz(positions, centring, {}, {"seed": settings.seed}),
            positions.shape[1],
        )
        shortfall = target_ess / diagnostics.least_ess(so_far)
        wanted = math.ceil(count * min(1.1 * shortfall, 4)) if shortfall > 1 else count
        return min(wanted, MOST_EXTENSION * draws) - count

    with ThreadPoolExecutor(1, "probgraph-prepare") as pool:
        preload = functools.cache(lambda: [*map(pool.submit, (results.preload, recorder.compile))])

        def finish_preparing() -> None:
            for job in preload():
                job.result()
            times["compile_time"] = time.perf_counter() - began

        times: dict[str, float] = {}
        run = run_chains(
            target,
            settings,
            starts=propose,
            more=more,
            on_compile=preload,
            on_ready=finish_preparing,
        )

    idata = recorder.to_arviz(run.positions, run.coordinates, run.stats, run.info | times)
    if run.info["interrupted"]:
        message = f"Interrupted: each chain has {run.positions.shape[1]} of {draws} draws."
        warnings.warn(message, diagnostics.SamplingWarning, stacklevel=2)
    elif target_ess is not None and not (ess := diagnostics.least_ess(idata)) >= target_ess:
        message = f"After {run.positions.shape[1]} draws the ESS is {ess:.0f}, not {target_ess}."
        warnings.warn(message, diagnostics.SamplingWarning, stacklevel=2)
    diagnostics.warn_about(idata, stacklevel=3)
    return idata


def _target(density: Density, settings: Settings) -> Target:
    try:
        return target_of(density, gradient=settings.uses_gradient)
    except NotImplementedError as error:
        if not settings.uses_gradient:
            raise
        raise NotImplementedError(
            f'sampler="{settings.sampler}" needs a gradient, and this model has none. '
            f'Use sampler="slice", which does not, or supply it: {error}'
        ) from error


def _init_by_chain(init: Init | None, chains: int) -> Sequence[Mapping[str, ArrayLike]]:
    if init is None or isinstance(init, Mapping):
        return [init or {}] * chains
    if not isinstance(init, Sequence) or not all(isinstance(each, Mapping) for each in init):
        raise TypeError(f"init must be a dict of values by name, or a list of such, not {init!r}")
    if len(init) != chains:
        raise ValueError(f"init has {len(init)} starts, but there are {chains} chains")
    return init


def _refuse_unknown(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        ours = [right for right, others in _OTHER_SPELLINGS.items() if name in others]
        ours += difflib.get_close_matches(name, inspect.signature(sample).parameters, n=1)
        hint = f" Use {ours[0]}= instead." if ours else ""
        raise TypeError(f"sample() has no argument {name!r}.{hint}")
