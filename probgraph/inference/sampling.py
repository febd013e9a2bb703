"""`sample`: from a model to its posterior, in the form that ArviZ takes."""

from __future__ import annotations

import dataclasses
import functools
import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.node import Node
from probgraph.inference import arguments, diagnostics, results, stopping
from probgraph.inference.arguments import Init
from probgraph.inference.mcmc import Chains, Settings, run_chains
from probgraph.inference.mcmc.settings import SAMPLERS
from probgraph.inference.recording import Recorder
from probgraph.inference.target import Target, target_of
from probgraph.ppl import Model, starts
from probgraph.ppl.density import Density

if TYPE_CHECKING:
    from probgraph.inference.archive import PathLike
    from probgraph.inference.checkpoints import Checkpoint

_SAMPLERS = (*SAMPLERS, "numpyro")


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
    checkpoint: PathLike | None = None,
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
        sampler: "nuts", "hmc" for static HMC, "slice", which needs no gradient, or "numpyro"
            for a second opinion from its NUTS.
        leapfrog_steps: For "hmc", the steps of each draw. By default they last a random time.
        threads: The most chains to run at once. The default is one for each core.
        target_ess: Go on past `draws` until every kept scalar has this bulk effective sample
            size, or each chain has taken 100 times `draws`.
        disable_rules: The names of rewrites to switch off, or "all". See `Model.explain`.
        checkpoint: A file that keeps the run as it goes. If it exists, the run goes on from it to
            the draws of an unbroken one, and more `draws` extend a run that has finished.

    Returns:
        An `xarray.DataTree` under ArviZ 1.x, and an `InferenceData` under ArviZ 0.23.

    Raises:
        CheckpointError: The checkpoint is damaged, in use, or from another model, data or settings.
        MemoryError: The result would not fit. This is raised before sampling.
    """
    arguments.refuse_unknown(sample, unknown, arguments.MCMC_SPELLINGS)
    if not isinstance(model, Model):
        raise TypeError(f"model must be a probgraph.Model, not {model!r}")
    options: dict[str, Any] = {
        "draws": draws,
        "chains": chains,
        "warmup": warmup,
        "seed": seed,
        "target_accept": target_accept,
        "max_tree_depth": max_tree_depth,
        "step_size": step_size,
        "leapfrog_steps": leapfrog_steps,
        "metric": metric,
        "threads": threads,
        "progress": progress,
    }
    if sampler not in _SAMPLERS:
        raise ValueError(f"sampler must be one of {str(_SAMPLERS)[1:-1]}, not {sampler!r}")
    if sampler == "numpyro":
        from probgraph.inference.bridge import sample_with_numpyro

        return sample_with_numpyro(
            model,
            **options,
            init=init,
            var_names=var_names,
            log_likelihood=log_likelihood,
            target_ess=target_ess,
            disable_rules=disable_rules,
            checkpoint=checkpoint,
        )
    settings = Settings(sampler=sampler, **options)
    stopping.check_target(target_ess)
    began = time.perf_counter()
    density = Density(model, disable_rules)
    if not density.position.size:
        raise ValueError("There is nothing to sample: the model has no continuous latent.")
    recorder = Recorder(density, var_names, log_likelihood)
    recorder.require_memory(settings.chains, settings.draws, _tuning_bytes(density, settings))
    given = [model.checked_values(x) for x in arguments.init_by_chain(init, settings.chains)]
    target = _target(density, settings)

    fixed = settings.fixed()
    fixed.update(init=arguments.by_name(given), disable_rules=arguments.listed(disable_rules))
    with arguments.opened(checkpoint, model, **fixed) as (seed, kept):
        settings = dataclasses.replace(settings, seed=seed)
        more = (
            stopping.EssTarget(target_ess, settings.draws, recorder, seed) if target_ess else None
        )
        run, ready = _run(density, target, settings, given, recorder, more, kept)

    info = run.info | {"compile_time": ready - began}
    idata = recorder.to_arviz(run.positions, run.coordinates, run.stats, info)
    count = run.positions.shape[1]
    if run.info["interrupted"]:
        message = f"Interrupted: each chain has {count} of {draws} draws."
        warnings.warn(message, diagnostics.SamplingWarning, stacklevel=2)
    elif more is not None and (message := more.shortfall(count)):
        warnings.warn(message, diagnostics.SamplingWarning, stacklevel=2)
    diagnostics.warn_about(idata, stacklevel=3)
    return idata


def _run(
    density: Density,
    target: Target,
    settings: Settings,
    given: Sequence[Mapping[Node, np.ndarray]],
    recorder: Recorder,
    more: stopping.EssTarget | None,
    checkpoint: Checkpoint | None,
) -> tuple[Chains, float]:
    """The chains, and the time at which all was compiled."""
    ready = 0.0
    with ThreadPoolExecutor(1, "probgraph-prepare") as pool:

        @functools.cache
        def preload() -> list[Future[Any]]:
            return [pool.submit(results.preload), pool.submit(recorder.compile)]

        def finish_preparing() -> None:
            nonlocal ready
            for job in preload():
                job.result()
            ready = time.perf_counter()

        run = run_chains(
            target,
            settings,
            starts=lambda chain, rng, attempt: starts.propose(density, given[chain], rng, attempt),
            more=more,
            checkpoint=checkpoint,
            on_compile=preload,
            on_ready=finish_preparing,
        )
    return run, ready


def _tuning_bytes(density: Density, settings: Settings) -> int:
    """Warm-up holds windows of draws and gradients, and fits a dense metric from many matrices."""
    size, window = density.position.size, min(50, settings.warmup or 50)
    return 8 * size * (4 * settings.chains * window + 8 * size * (settings.metric == "dense"))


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
