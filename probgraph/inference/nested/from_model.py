"""`nested_sample`: from a model to a likelihood on the unit cube, and from points to a result."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import scalar
from probgraph.core.runtime import callbacks, processes, xla
from probgraph.core.runtime.devices import Devices
from probgraph.inference import memory, options
from probgraph.inference.nested import diagnostics, evidence
from probgraph.inference.nested.components import select_component
from probgraph.inference.nested.problem import CubeProblem, Data, NestedSettings
from probgraph.inference.nested.result.nested_result import NestedResult
from probgraph.inference.nested.result.variables import Arrays, ModelLayout, StoredValues
from probgraph.inference.nested.sampler import live_points_for, run_nested
from probgraph.inference.options import Names
from probgraph.inference.results.diagnostics import warn
from probgraph.inference.results.recording import Recorder, select_variables
from probgraph.inference.run import open_run
from probgraph.ppl import Model
from probgraph.ppl.density.gaussian.policy import INTEGRATE, Policy
from probgraph.ppl.spec import variables
from probgraph.ppl.spec.model_spec import constant_data, outcomes, variables_of
from probgraph.ppl.unit_cube.cube import CubeLikelihood

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import PathLike

_PROBES, _PROBED_ENTRIES = 16, 8
_EFFECTS = Policy(min_size=8)  # every dimension of the cube is dear
_INACCURATE = (
    "Integrating the Gaussian effects out loses too many digits in this posterior, so the run in "
    f"the checkpoint is of no use. Start a new one with disable_rules={INTEGRATE!r}."
)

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
        importance: Whether to refine the evidence by a last, checked stage of importance sampling.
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
    settings = NestedSettings(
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
    processes.require_same(target_error=target_error, target_ess=target_ess, max_calls=max_calls)
    with (
        open_run(
            checkpoint,
            model,
            settings.seed,
            sampler="nested",
            live_points=settings.live_points,
            runs=settings.runs,
            importance=settings.importance,
            periodic=options.sort_names(periodic),
            disable_rules=options.sort_names(disable_rules),
        ) as (seed, kept),
        callbacks.original_errors(),
    ):
        settings = dataclasses.replace(settings, seed=seed)
        disabled = [*options.sort_names(disable_rules), *(kept.unused_rules if kept else [])]
        for rules in disabled, [*disabled, INTEGRATE]:
            likelihood = CubeLikelihood(model, rules, _EFFECTS)
            if kept is not None:
                kept.set_density(likelihood)
            problem = problem_of(likelihood, options.sort_names(periodic))
            _require_memory(model, names, problem, settings)
            outcome = run_nested(problem, settings, checkpoint=kept)
            if _is_accurate(outcome, likelihood):
                break
            if kept is not None:
                raise ValueError(_INACCURATE)
    texts = diagnostics.warnings_for(outcome, likelihood)
    warn(*texts)
    values = ModelValues(likelihood, problem, outcome.points.position, names, var_names, seed)
    return NestedResult(outcome, layout_of(model, problem), values, [seed], texts)


def _is_accurate(outcome: diagnostics.NestedOutcome, likelihood: CubeLikelihood) -> bool:
    """Whether rounding spared any integrated effects. A run that was cut short has its warning."""
    if not likelihood.integrated or outcome.stopped != "converged":
        return True
    masses = np.cumsum(np.exp(evidence.integrate(outcome.points).log_weight))
    drawn = np.searchsorted(masses, masses[-1] * np.linspace(0.01, 0.99, 99))
    return likelihood.keeps_its_digits(outcome.points.position[drawn], np.zeros(0))


@dataclass(frozen=True)
class _Evaluate:
    """Equal for equal graphs, so that another run of the same model finds its kernel compiled."""

    body: Body

    def __call__(self, position: jax.Array, data: Data) -> jax.Array:
        return jax.numpy.asarray(self.body.lower(position[: self.body.arguments[0].size], *data)[0])


def problem_of(likelihood: CubeLikelihood, periodic: Collection[str] = ()) -> CubeProblem:
    """The model as the sampler sees it. One with nothing in the cube gets one unused coordinate."""
    if unknown := [name for name in periodic if name not in likelihood.owners]:
        names = ", ".join(dict.fromkeys(likelihood.owners))
        raise ValueError(
            f"periodic takes names from among the latents {names}, not {unknown[0]!r}."
        )
    flags = [own or name in periodic for own, name in zip(likelihood.periodic, likelihood.owners)]
    (total,), selector = likelihood.value(), scalar("component")
    value, components = select_component(total, likelihood.position, selector)
    program = Program([likelihood.position, selector], [value], 0)
    return CubeProblem(
        size=max(likelihood.position.size, 1),
        log_likelihood=_Evaluate(program.body),
        data=(np.zeros(()), *program.constants),
        periodic=tuple(flags) if any(flags) else (),
        is_costly=program.calls_host,
        components=components,
    )


def layout_of(model: Model, problem: CubeProblem) -> ModelLayout:
    return ModelLayout(
        {x.name: x.value for x in outcomes(model)},
        constant_data(model),
        {x.name: x.dims for x in variables_of(model, variables.Variable)},
        dict(model.coords),
        problem.periodic or (False,) * problem.size,
    )


def kept_names(model: Model, var_names: Names | None) -> list[str]:
    kept = select_variables(
        variables_of(model, variables.Latent, variables.Deterministic), var_names
    )
    return list(dict.fromkeys(x.name for x in kept))


class ModelValues:
    """The `Values` of a run, from the model as it was then. They are compiled on first use."""

    def __init__(
        self,
        likelihood: CubeLikelihood,
        problem: CubeProblem,
        positions: np.ndarray,
        names: list[str],
        var_names: Names | None,
        seed: int,
    ) -> None:
        self._names = names
        self._recorder = Recorder(likelihood, var_names, log_likelihood=False)
        self._problem, self._positions, self._seed = problem, positions, seed
        self._size = likelihood.position.size
        self._summed = sum(x.value.size for x in likelihood.summed)

    @functools.cached_property
    def samples(self) -> Arrays:
        return self._record(self._positions[:, : self._size], self._seed)

    @functools.cached_property
    def signature(self) -> np.ndarray:
        problem = self._problem
        # Multiples of square roots fill the cube evenly, and are the same under any NumPy.
        probes = np.outer(np.arange(1, _PROBES + 1), np.sqrt(np.arange(problem.size) + np.pi)) % 1
        run = xla.compile_function(problem.log_likelihood, probes[0], problem.data)
        with xla.double_precision(), callbacks.original_errors():
            parts = [np.array([run(probe, problem.data) for probe in probes], float)]
        medians = np.full((_PROBES, self._summed), 0.5)  # for the summed latents, whatever the seed
        for values in self._record(np.hstack([probes[:, : self._size], medians]), 0).values():
            parts.append(values.reshape(_PROBES, -1)[:, :_PROBED_ENTRIES].ravel())
        return np.concatenate(parts)

    def _record(self, rows: np.ndarray, seed: int) -> Arrays:
        """The variables. Summed latents are drawn again, unless the rows end in their quantiles."""
        if not self._names:
            return {}
        with callbacks.original_errors():
            chains = self._recorder.posterior(rows[None], np.zeros(0), seed)
        return {name: chain for name, (chain,) in zip(self._names, chains)}

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredValues, (self.samples, self.signature)


def _require_memory(
    model: Model, names: list[str], problem: CubeProblem, settings: NestedSettings
) -> None:
    """Refuse a run whose shortest possible form would not fit in memory."""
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
