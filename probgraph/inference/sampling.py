"""`sample`: from a model to its posterior, in the form that ArviZ takes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.graph.node import Node
from probgraph.core.runtime import processes
from probgraph.core.runtime.devices import Devices
from probgraph.imports import importing
from probgraph.inference import options
from probgraph.inference.mcmc.backends.layout import Layout, layout_of
from probgraph.inference.mcmc.samplers import compile_sampler
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.options import Init, Names
from probgraph.inference.results import diagnostics, inference_data
from probgraph.inference.results.recording import Recorder
from probgraph.inference.run import EssTarget, Sampler, open_run, run_chains
from probgraph.inference.target import LostDigitsError, Target, require_continuous, target_of
from probgraph.ppl import Model
from probgraph.ppl.density import starts
from probgraph.ppl.density.gaussian import policy
from probgraph.ppl.density.gaussian.policy import Policy
from probgraph.ppl.density.joint import Density
from probgraph.ppl.spec.model_spec import checked_values

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from probgraph.core.runtime.archive import PathLike

_LONG_CHAINS, _SHORT_CHAINS = (4, 1000), (256, 100)  # how many, and their draws
_MAX_VECTORIZED_LOOP = 64  # each step of a loop costs an accelerator several launches


@options.entry_point()
def sample(
    model: Model,
    draws: int | None = None,
    *,
    chains: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    warmup: int | None = None,
    init: Init | None = None,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    step_size: float | None = None,
    metric: str = "auto",
    mode_starts: int | None = None,
    var_names: Names | None = None,
    log_likelihood: bool = False,
    sampler: str = "nuts",
    leapfrog_steps: int | None = None,
    threads: int | None = None,
    chain_method: str = "auto",
    devices: Devices | None = None,
    split: str = "chains",
    dtype: DTypeLike = "float64",
    superchains: int | None = None,
    target_ess: float | None = None,
    disable_rules: str | Collection[str] = (),
    checkpoint: PathLike | None = None,
) -> Any:
    """Draw from the posterior, by default with the No-U-Turn sampler.

    Draws that should not be trusted raise a `SamplingWarning`. Ctrl-C returns the draws so far.

    Args:
        model: The model. Discrete latents are summed out, and drawn again afterwards.
        draws: Draws kept from each chain. The default is 1,000, or 100 for "chees".
        chains: The number of chains. The default is 4, or 256 for "chees".
        seed: Fixes every draw, however many threads run. The result records the one used.
        progress: Whether to show a progress bar.
        warmup: Warm-up draws per chain. By default it ends once the tuning has settled.
        init: Starting values for some latents, by name, or a list of these with one per chain
            (or per superchain, if there are any).
        target_accept: The mean acceptance rate to aim for; higher means smaller steps.
        max_tree_depth: A draw takes fewer than `2**max_tree_depth` leapfrog steps, before any
            are halved.
        step_size: A fixed step size, in place of an adapted one.
        metric: The mass matrix: "auto", "diagonal", "low_rank", "dense" or "unit".
        mode_starts: How many dispersed points to climb from in search of other modes. The default
            is 64. With 0, only the modes that the chains start in are weighed.
        var_names: The latents and deterministics to keep. The default is all of them.
        log_likelihood: Whether to keep each observation's log density, as LOO needs.
        sampler: "nuts", "hmc" for static HMC, "chees" for hundreds of short chains, "slice",
            which needs no gradient, "tempering" for modes that no start reaches and for the
            evidence, or "numpyro" for a second opinion from its NUTS.
        leapfrog_steps: For "hmc", the steps of each draw. By default they last a random time.
        threads: The most chains to run at once. The default is one for each core.
        chain_method: "threads", or "vectorized" for one program that runs them all.
            "auto" vectorizes on an accelerator, among several processes, and for an option that
            needs it: "chees", float32, `devices` or `superchains`.
        devices: How many of JAX's devices to use, "all", or a list of them.
        split: What the devices divide: the "chains", or the rows of the "data".
        dtype: "float64", or "float32" for the chains' state and the density.
        superchains: The number of groups of consecutive chains that share a start. R-hat is then
            nested. For "chees" the default is about the square root of `chains`.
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
    usual_chains, usual_draws = _SHORT_CHAINS if sampler == "chees" else _LONG_CHAINS
    settings = Settings(
        sampler=sampler,
        draws=usual_draws if draws is None else draws,
        chains=usual_chains if chains is None else chains,
        warmup=warmup,
        seed=seed,
        target_accept=target_accept,
        max_tree_depth=max_tree_depth,
        step_size=step_size,
        leapfrog_steps=leapfrog_steps,
        metric=metric,
        mode_starts=mode_starts,
        threads=threads,
        progress=progress,
    )
    layout = layout_of(
        sampler,
        settings.chains,
        threads=threads,
        chain_method=chain_method,
        devices=devices,
        split=split,
        dtype=dtype,
        superchains=superchains,
    )
    if target_ess is not None:
        options.positive("target_ess", target_ess)
    if sampler == "numpyro":
        with importing:
            from probgraph.inference.numpyro import sample_with_numpyro
        ours = {"target_ess": target_ess, "disable_rules": disable_rules, "checkpoint": checkpoint}
        if used := [name for name, value in ours.items() if value]:
            raise ValueError(f"{used[0]} has no meaning for sampler='numpyro'")
        return sample_with_numpyro(model, settings, init, var_names, log_likelihood)
    processes.require_same(
        draws=settings.draws,
        target_ess=target_ess,
        split=split,
        devices=layout and layout.mesh.size,
    )
    began = time.perf_counter()
    given = _check_init(model, init, settings, layout)
    fixed = settings.fixed() | (layout.fixed(settings) if layout else {})
    fixed.update(init=options.init_by_name(given), disable_rules=options.sort_names(disable_rules))
    with open_run(checkpoint, model, **fixed) as (seed, stored):
        settings = dataclasses.replace(settings, seed=seed)
        disabled = [*fixed["disable_rules"], *(stored.unused_rules if stored else [])]
        while True:
            density = _density(model, settings, layout, disabled)
            require_continuous(density)
            if stored is not None:
                stored.set_density(density)
            recorder = Recorder(density, var_names, log_likelihood)
            recorder.require_memory(
                settings.chains,
                settings.draws,
                _tuning_bytes(density, settings),
                vectorized=bool(layout),
            )
            extend = EssTarget(target_ess, settings.draws, recorder, seed) if target_ess else None
            compiled = _compile(density, settings, layout, given, recorder, stored is not None)
            compile_time = time.perf_counter() - began
            with contextlib.suppress(LostDigitsError):
                run = run_chains(
                    compiled, settings.draws, progress=progress, checkpoint=stored, extend=extend
                )
                if processes.broadcast(density.keeps_its_digits(run.positions, run.centring)):
                    break
                if run.info["interrupted"]:
                    raise KeyboardInterrupt
            disabled += policy.RULES  # only the posterior could show that they do not suit it
            if stored is not None:
                stored.start_again()

    del compiled  # its buffers need not outlast the run
    info = run.info | {"compile_time": compile_time}
    idata = recorder.to_arviz(run.positions, run.centring, run.stats, info)
    if extend and not run.info["interrupted"]:
        diagnostics.warn(*extend.describe_shortfall(run.positions.shape[1]))
    if layout is not None and layout.dtype == "float32":
        with importing:
            from probgraph.inference.rounding import rounding_warning
        mesh = layout.mesh if layout.split == "data" else None
        if doubt := rounding_warning(density, run.positions, run.centring, mesh):
            diagnostics.warn(doubt)
    sizes = {block.latent.name: block.free.size for block in density.blocks}
    diagnostics.warn_about(idata, settings.draws, run.positions, sizes)
    return idata


def _check_init(
    model: Model, init: Init | None, settings: Settings, layout: Layout | None
) -> list[dict[Node, np.ndarray]]:
    """The checked `init` of each chain, or of each superchain if there are any."""
    groups = layout.superchains if layout else None
    counted = (groups, "superchains") if groups else (settings.chains, "chains")
    inits = options.init_by_chain(init, *counted)
    if inits is init:
        return [checked_values(model, each) for each in inits]
    return [checked_values(model, inits[0])] * len(inits)


def _density(
    model: Model, settings: Settings, layout: Layout | None, disable_rules: list[str]
) -> Density:
    if settings.sampler != "tempering":
        if not settings.uses_gradient or settings.metric == "unit":  # these learn no coordinates
            disable_rules = [*disable_rules, policy.WHITEN]
        return Density(model, disable_rules, effects=_policy(layout))
    with importing:
        from probgraph.inference.tempering.path import PathDensity
    return PathDensity(model, disable_rules)


def _policy(layout: Layout | None) -> Policy | None:
    """What Gaussian effects may cost. Their normal equations need float64, and all of the rows."""
    if layout is None:
        return Policy()
    is_possible = layout.dtype == "float64" and layout.split != "data"
    return Policy(max_steps=_MAX_VECTORIZED_LOOP) if is_possible else None


def _compile(
    density: Density,
    settings: Settings,
    layout: Layout | None,
    given: Sequence[Mapping[Node, np.ndarray]],
    recorder: Recorder,
    has_checkpoint: bool,
) -> Sampler:
    """The sampler, on threads or vectorized.

    XLA does not hold the GIL, so while it compiles another thread imports ArviZ and compiles the
    recorder. That ends before sampling, where every call of the kernel would queue for the GIL.
    """

    def propose_start(chain: int, rng: np.random.Generator, attempt: int) -> np.ndarray:
        return starts.propose(density, given[chain], rng, attempt)

    with ThreadPoolExecutor(1, "probgraph-prepare") as pool:

        @functools.cache
        def prepare() -> list[Future[Any]]:
            return [pool.submit(inference_data.preload), pool.submit(recorder.compile)]

        sampler: Sampler
        if settings.sampler == "tempering":
            with importing:
                from probgraph.inference.tempering.sampler import TemperingSampler
            target = _target(density, settings)
            sampler = TemperingSampler(density, target, settings, propose_start, prepare)  # type: ignore[arg-type]
        elif layout is None:
            sampler = compile_sampler(_target(density, settings), settings, propose_start, prepare)
        else:
            with importing:
                from probgraph.inference.mcmc.vectorized_sampler import VectorizedSampler
                from probgraph.inference.placement import place

            def on_devices(dtype: str) -> Target:
                return place(_target(density, settings, dtype), layout.mesh, layout.split)

            exact = on_devices("float64") if has_checkpoint and layout.dtype != "float64" else None
            target = on_devices(layout.dtype)
            sampler = VectorizedSampler(target, settings, layout, propose_start, exact, prepare)
        for job in prepare():
            job.result()
    return sampler


def _tuning_bytes(density: Density, settings: Settings) -> int:
    """Warm-up holds windows of draws and gradients, and fits a dense metric from many matrices."""
    size, window = density.position.size, min(50, settings.warmup or 50)
    return 8 * size * (4 * settings.chains * window + 8 * size * (settings.metric == "dense"))


def _target(density: Density, settings: Settings, dtype: str = "float64") -> Target:
    try:
        return target_of(density, gradient=settings.uses_gradient, dtype=dtype)
    except NotImplementedError as error:
        if not settings.uses_gradient:
            raise
        raise NotImplementedError(
            f'sampler="{settings.sampler}" needs a gradient, and this model has none. '
            f'Use sampler="slice", which does not, or supply it: {error}'
        ) from error
