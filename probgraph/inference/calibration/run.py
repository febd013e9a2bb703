"""`calibrate`: simulate, fit, and rank the truth among the draws, many times over."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from probgraph.core.runtime.thread_warnings import ignoring_warnings
from probgraph.inference.calibration.refitting import (
    Arrays,
    FitDraws,
    McmcRefitter,
    ParticleRefitter,
    RefittableModel,
    compile_prior,
    doubts_from,
)
from probgraph.inference.calibration.result import Calibration
from probgraph.inference.options import Names, flag, integer, positive, resolve_seed, select_names
from probgraph.inference.progress import progress_bar
from probgraph.inference.results import convergence, diagnostics, inference_data
from probgraph.inference.results import inference_data as inference_data_module
from probgraph.inference.results.diagnostics import SamplingWarning, min_ess
from probgraph.inference.smc import MarkovProcess
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Latent, Variable

Simulate = Callable[[np.random.Generator], tuple[Arrays, Any]]

FIRST_THINNING, MAX_THINNING = 5, 100
TIE = 1e-12  # values that are relatively this close differ by rounding alone

# What an unlucky simulation can raise. Any other error is a mistake, and ends the run.
_FAILURES = (ArithmeticError, RuntimeError, ValueError)
_MAX_INITIAL_FAILURES = 20  # if this many fail before any works, the set-up is at fault


def calibrate(
    model: Model | None = None,
    simulations: int = 200,
    *,
    draws: int = 63,
    seed: int | None = None,
    progress: bool = True,
    var_names: Names | None = None,
    level: float = 0.01,
    simulate: Model | Simulate | None = None,
    fit: Callable[..., Any] | None = None,
    **options: Any,
) -> Calibration:
    """Check a model and its inference by simulation-based calibration (Talts et al. 2018).

    Draw latents from the prior and data given them, and fit those data. If the fit is exact, the
    rank of each true value among independent draws is uniform. So is that of the log likelihood,
    which also shows a fit that ignores the data (Modrák et al. 2023). Only the first fit compiles.
    Ctrl-C returns the simulations so far.

    Args:
        model: The model. Only the shapes and the gaps of its observed data matter. It may be left
            out if `simulate` is a function and `fit` is given.
        simulations: How many data sets to fit.
        draws: How many draws each true value is ranked among. Chains are made long enough for
            this effective sample size, and then thinned.
        seed: Fixes every simulation and fit. The result records the one used.
        progress: Whether to show a progress bar.
        var_names: The latents and deterministics to rank. The default is every latent.
        level: The greatest probability that exact inference fails the test.
        simulate: Where the truth and the data come from, in place of the model's own prior:
            another model, or `simulate(rng) -> (truth, data)` for a NumPy generator. The truth is
            a dict by name, and so are the data if there is a model.
        fit: `fit(problem, draws=, seed=)`, in place of `sample`. The problem is the model with
            the simulated data, or the data if there is no model. It returns a result with a
            posterior, or a dict of arrays of shape (chain, draw, ...).
        **options: Passed on to `fit`. Without one, they are `sample`'s, or `particle_mcmc`'s for
            a model with a `MarkovProcess`, and `chains` is 1.

    Returns:
        The ranks, and a verdict on whether they are uniform.
    """
    simulations, draws = integer("simulations", simulations, 2), integer("draws", draws, 2)
    level, seed = positive("level", level, below=1), resolve_seed(seed)
    flag("progress", progress)
    generators = np.random.default_rng(seed).spawn(simulations)
    trial = _Trial(model, simulate, fit, var_names, options)

    rows: list[np.ndarray] = []
    failures: dict[int, str] = {}
    doubts: dict[int, str] = {}
    try:
        bar = progress_bar(iterable=generators, desc="Calibrating", disable=not progress)
        for number, rng in enumerate(bar):
            try:
                ranks, reasons = trial.run(draws, rng)
            except _FAILURES as error:
                failures[number] = f"{type(error).__name__}: {error}"
                if len(failures) == number + 1 == min(_MAX_INITIAL_FAILURES, simulations):
                    raise ValueError(f"Every simulation failed. The last: {error}") from error
                continue
            rows.append(ranks)
            doubts |= {number: " and ".join(reasons)} if reasons else {}
    except KeyboardInterrupt:
        if not rows:
            raise
        diagnostics.warn(
            f"Interrupted after {len(rows) + len(failures)} of {simulations} simulations."
        )
    done = len(rows) + len(failures)
    if failures:
        diagnostics.warn(
            f"{len(failures)} of {done} simulations failed. The result's `failures` says why."
        )
    by_name = dict(zip(trial.labels, np.transpose(rows), strict=True))
    return Calibration(by_name, draws, done, failures, doubts, level, seed)


class _Trial:
    """One simulation and its fit.

    Attributes:
        labels: The name of each scalar that is ranked, once a trial has run.
    """

    def __init__(
        self,
        model: Model | None,
        simulate: Model | Simulate | None,
        fit: Callable[..., Any] | None,
        var_names: Names | None,
        options: dict[str, Any],
    ) -> None:
        if not isinstance(model, Model) and not (model is None and callable(simulate) and fit):
            raise TypeError(
                f"model must be a probgraph.Model, not {model!r}, unless simulate= and fit= are "
                "both functions."
            )
        priors = [] if model is None else [x.distribution for x in variables_of(model, Latent)]
        sampler = (
            ParticleRefitter if any(isinstance(x, MarkovProcess) for x in priors) else McmcRefitter
        )
        if fit is None and (unknown := options.keys() - set(sampler.options)):
            raise TypeError(
                f"calibrate() has no argument {min(unknown)!r}. It passes on {sampler.options}."
            )
        source = model if simulate is None else simulate
        self._simulate: Any = compile_prior(source) if isinstance(source, Model) else source
        self._model = None if model is None else RefittableModel(model, var_names)
        self._fit, self._options = fit, options
        self._sampler = sampler(self._model, **options) if self._model and not fit else None
        self._names = var_names if model is None else None
        self.labels: list[str] = []

    def run(self, draws: int, rng: np.random.Generator) -> tuple[np.ndarray, tuple[str, ...]]:
        simulated = self._simulate(rng)
        if not (isinstance(simulated, tuple) and len(simulated) == 2):
            raise TypeError(f"simulate must return a pair (truth, data), not {simulated!r}.")
        (truth, data), model = simulated, self._model
        if model is not None:
            latents, data = model.conform(truth, data)
            found = model.quantities({name: x[None, None] for name, x in latents.items()}, data)
            truth = {name: x[0, 0] for name, x in found.items()}
        truth = {name: np.asarray(truth[name]) for name in select_names(self._names, truth)}
        self.labels = self.labels or [x for name in truth for x in self._labels(name, truth[name])]

        def fit(length: int) -> FitDraws:
            found, doubts = self._posterior(data, length, int(rng.integers(2**32)))
            found = found if model is None else model.quantities(found, data)
            _check_shapes(found, truth)
            return FitDraws(found, doubts)

        return rank_truth(truth, fit, draws, rng)

    def _posterior(self, data: Any, draws: int, seed: int) -> FitDraws:
        if self._sampler is not None:
            return self._sampler(data, draws, seed)
        assert self._fit is not None
        problem = data if self._model is None else self._model.with_data(data)
        # Mixing is judged here, by how many draws the ranks need.
        with ignoring_warnings(SamplingWarning):
            found = self._fit(problem, draws=draws, seed=seed, **self._options)
        if not hasattr(found, "attrs"):
            return FitDraws({name: np.asarray(x) for name, x in found.items()})
        if found.attrs.get("interrupted"):
            raise KeyboardInterrupt
        posterior = inference_data.group_arrays(found, "posterior")
        arrays = {
            name: x.transpose(*inference_data.SAMPLE_DIMS, ...) for name, x in posterior.items()
        }
        doubts = doubts_from(inference_data.group_arrays(found, "sample_stats"))
        return FitDraws({name: x.to_numpy() for name, x in arrays.items()}, doubts)

    def _labels(self, name: str, value: np.ndarray) -> list[str]:
        axes: list[Any] = [range(n) for n in value.shape]
        if self._model is not None:
            model = self._model.original
            dims = next((x.dims for x in variables_of(model, Variable) if x.name == name), ())
            axes = [model.coords[dim] if dim else axis for dim, axis in zip(dims, axes)]
        return inference_data_module.entry_labels(name, axes)


def rank_truth(
    truth: Arrays, fit: Callable[[int], FitDraws], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The rank of each true scalar among `count` nearly independent draws, and any doubts.

    `fit(length)` runs chains of that length. It is run again, for longer, until every scalar has
    an effective sample size of `count` (Talts et al. 2018, algorithm 2).
    """
    length, longest = FIRST_THINNING * count, MAX_THINNING * count
    while True:
        draws, doubts = fit(length)
        table = np.concatenate(
            [inference_data_module.as_scalars(draws[name]) for name in truth]
        ).astype(float)
        if np.isnan(table).any():
            raise ValueError("some draws are NaN")
        # It is NaN if every draw is the same, which the ranks will show if it is wrong.
        ess = min_ess(np.moveaxis(table, 0, -1), convergence.min_bulk_tail_ess)
        if not ess < count or length == longest:
            break
        length = min(math.ceil(1.5 * length * count / ess), longest)
    if ess < count:
        doubts += (f"its effective sample size stayed below {count}",)

    rows = table.reshape(len(table), -1)
    kept = rows[:, (np.arange(count) + 1) * rows.shape[1] // count - 1]
    true = np.concatenate([np.ravel(x) for x in truth.values()]).astype(float)[:, None]
    if np.isnan(true).any():
        raise ValueError("a true value is NaN")
    tied = np.isclose(kept, true, rtol=TIE, atol=0)
    return np.sum((kept < true) & ~tied, 1) + rng.integers(tied.sum(1) + 1), doubts


def _check_shapes(draws: Mapping[str, np.ndarray], truth: Arrays) -> None:
    for name, true in truth.items():
        shape = draws[name].shape if name in draws else None
        if shape is None or len(shape) < 2 or shape[2:] != true.shape or shape[1] < 4:
            raise TypeError(
                f"fit must return {name!r} in the shape (chain, draw, *{true.shape}), with at "
                f"least 4 draws, but gives {shape}."
            )
