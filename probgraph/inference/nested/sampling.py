"""`nested_sample`: from a model to its evidence."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from probgraph.core.runtime import callbacks, processes
from probgraph.core.runtime.devices import Devices
from probgraph.inference import memory, options, seeds
from probgraph.inference.nested import cautions
from probgraph.inference.nested.driver import live_points_for, run_nested
from probgraph.inference.nested.from_model import ModelValues, kept_names, layout_of, problem_of
from probgraph.inference.nested.problem import Problem
from probgraph.inference.nested.result import NestedResult
from probgraph.inference.nested.settings import Settings
from probgraph.inference.options import Names
from probgraph.inference.results import diagnostics
from probgraph.ppl import Model
from probgraph.ppl.spec import variables
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.unit_cube.cube import CubeLikelihood

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import PathLike

_POINTS_PER_LIVE_POINT = 4  # the fewest that a run can end with
_COPIES = 4  # of their positions, while they are merged and sorted

# What dynesty, jaxns, nautilus, UltraNest, MultiNest and `sample` call our arguments.
_SPELLINGS = {
    "live_points": ("nlive", "nlive_init", "n_live", "num_live_points", "min_num_live_points"),
    "runs": ("chains", "num_chains"),
    "target_error": ("dlogz", "dlogz_init", "dlogZ", "evidence_tolerance", "f_live", "frac_remain"),
    "target_ess": ("n_effective", "n_eff", "min_ess", "ess", "draws", "num_samples"),
    "max_calls": ("maxcall", "max_ncalls", "n_like_max", "maxiter", "max_iter", "max_samples"),
    "max_seconds": ("timeout", "time_limit"),
    "importance": ("importance_nested_sampling",),
    "periodic": ("wrapped_params",),
    "seed": ("random_seed", "rng_key", "key", "rng", "random_state", "rstate"),
    "progress": ("print_progress", "verbose", "show_status", "progressbar", "progress_bar"),
    "threads": ("pool", "queue_size", "cores", "n_jobs"),
    "checkpoint": ("resume", "filepath", "log_dir", "outputfiles_basename"),
}


@options.entry_point(_SPELLINGS)
def nested_sample(
    model: Model,
    *,
    seed: int | None = None,
    progress: bool = True,
    live_points: int | None = None,
    runs: int = 4,
    target_error: float | None = None,
    target_ess: float | None = None,
    max_calls: int | None = None,
    max_seconds: float | None = None,
    importance: bool = True,
    periodic: str | Collection[str] = (),
    var_names: Names | None = None,
    threads: int | None = None,
    devices: Devices | None = None,
    disable_rules: str | Collection[str] = (),
    checkpoint: PathLike | None = None,
) -> NestedResult:
    """The evidence of a model, log ∫ p(data | x) p(x) dx, with its error and the posterior.

    A result that should not be trusted raises a `SamplingWarning`. Ctrl-C returns what there is.

    Args:
        model: The model. Its latents are the prior, which must be proper, and its observations
            and factors are the likelihood.
        seed: Fixes every point, however many threads run. The result records the one used.
        progress: Whether to show a progress bar.
        live_points: Live points in all, shared among the runs. The default follows the dimension.
        runs: The number of independent runs, which are compared and then merged.
        target_error: Go on until the error of the log evidence is no more than this.
        target_ess: Go on until the weighted points have at least this effective sample size.
        max_calls: Stop rather than call the likelihood more often than this.
        max_seconds: Stop after about this long.
        importance: Whether to sharpen the evidence with a last, checked importance stage.
        periodic: The latents whose two bounds are the same point, such as a uniform phase.
        var_names: The latents and deterministics to keep. The default is all of them.
        threads: The most runs to advance at once. The default is one for each core.
        devices: A count, "all" or a list of devices, among which each batch of new points is
            divided and vectorised. The default is one accelerator, or else the CPU's threads.
        disable_rules: The names of rewrites to switch off, or "all". See `Model.explain`.
        checkpoint: A file that keeps the run as it goes. If it exists, the run goes on from it to
            the result of an unbroken one. A stricter target or a larger budget extends a run that
            has finished. Budgets count all the work in the file.

    Returns:
        The evidence, the weighted points, and the checks of the run.

    Raises:
        CheckpointError: The checkpoint is damaged, in use, or from another model, data or settings.
        MemoryError: The points would not fit. This is raised before sampling.
    """
    settings = Settings(
        live_points=live_points,
        runs=runs,
        target_error=target_error,
        target_ess=target_ess,
        max_calls=max_calls,
        max_seconds=max_seconds,
        importance=importance,
        seed=seed,
        threads=threads,
        devices=devices,
        progress=progress,
    )
    names = kept_names(model, var_names)  # a wrong name is refused now, and not after the run
    likelihood = CubeLikelihood(model, disable_rules)
    problem = problem_of(likelihood, options.listed(periodic))
    _require_memory(model, names, problem, settings)
    processes.require_same(target_error=target_error, target_ess=target_ess, max_calls=max_calls)
    with (
        seeds.opened(
            checkpoint,
            model,
            settings.seed,
            sampler="nested",
            live_points=settings.live_points,
            runs=settings.runs,
            importance=settings.importance,
            periodic=options.listed(periodic),
            disable_rules=options.listed(disable_rules),
        ) as (seed, kept),
        callbacks.original_errors(),
    ):
        outcome = run_nested(problem, dataclasses.replace(settings, seed=seed), checkpoint=kept)
    texts = cautions.about_run(outcome, likelihood)
    diagnostics.warn(*texts)
    values = ModelValues(likelihood, problem, outcome.points.position, var_names, seed)
    return NestedResult(outcome, layout_of(model, problem), values, [seed], texts)


def _require_memory(model: Model, names: list[str], problem: Problem, settings: Settings) -> None:
    """How long a run will be is not known before it, so this refuses only what cannot fit."""
    live_points = live_points_for(problem, settings)
    points = min(_POINTS_PER_LIVE_POINT * live_points, settings.max_calls or math.inf)
    kept = sum(
        math.prod(x.shape) for x in variables_of(model, variables.Variable) if x.name in names
    )
    memory.require(
        8 * (points * kept + _COPIES * max(points, live_points) * (problem.size + 3)),
        f"The shortest run with {live_points:,} live points",
        f"Each point keeps {kept:,} numbers. Use fewer live_points, or keep less with var_names.",
    )
