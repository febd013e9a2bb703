"""What nested sampling found: the evidence, the weighted points, and what follows from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.runtime.archive import PathLike
from probgraph.imports import importing
from probgraph.inference import options
from probgraph.inference.nested import diagnostics, evidence
from probgraph.inference.nested.diagnostics import NestedOutcome
from probgraph.inference.nested.evidence import Estimate, live_counts
from probgraph.inference.nested.importance.estimate import MAX_Z_SCORE, ImportanceEstimate
from probgraph.inference.nested.result import storage, variables
from probgraph.inference.nested.result.modes import PosteriorMode, mode_labels
from probgraph.inference.nested.result.storage import Parts
from probgraph.inference.nested.result.variables import (
    Arrays,
    ModelLayout,
    StoredValues,
    Values,
    scalar_columns,
)
from probgraph.inference.options import Names
from probgraph.inference.results import inference_data as results
from probgraph.inference.results.diagnostics import warn

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class NestedResult:
    """The result of `nested_sample`. Arrays have a row for each point, by rising likelihood.

    It comes from `nested_sample`, `merge` or `load`, and is not built directly.

    Attributes:
        log_evidence: log Z: the importance estimate if that passed its check, else the plain one.
        log_evidence_error: Its standard error.
        importance: The importance stage's estimate and check, or None if there was none.
        disagreement: Each run's own plain estimate, and the test of their scatter.
        information: H, the divergence of the posterior from the prior, in nats.
        ess: Kish's effective sample size of the weights.
        n_calls: Evaluations of the likelihood.
        n_nans: How many of them gave NaN, which was taken as a likelihood of zero.
        efficiency: Points for each call.
        stopped: "converged", "max_calls", "max_seconds" or "interrupted".
        warnings: The text of each warning that was raised.
        seeds: The seed, or one for each result that was merged.
        log_likelihood: log L of each point.
        birth_contour: The log L that it was drawn above. Minus infinity is the whole prior.
        log_volume: The log of the prior mass above it.
        live_count: How many points were alive as it died.
        weights: Its share of the posterior.
        run: The independent run that it belongs to.
    """

    def __init__(
        self,
        outcome: NestedOutcome,
        layout: ModelLayout,
        values: Values,
        seeds: Sequence[int],
        warnings: Sequence[str],
    ) -> None:
        self._outcome, self._layout, self._values = outcome, layout, values
        self._points = points = outcome.points
        integral = evidence.integrate(points)
        self.log_evidence = float(outcome.log_evidence)
        self.log_evidence_error = float(outcome.error)
        self.importance, self.disagreement = outcome.importance, outcome.disagreement
        self.information, self.ess = integral.information, integral.ess
        self.n_calls, self.n_nans = int(outcome.calls), int(outcome.nans)
        self.efficiency = len(points.run) / self.n_calls
        self.stopped, self.warnings, self.seeds = outcome.stopped, tuple(warnings), tuple(seeds)
        self.log_likelihood, self.birth_contour = points.log_likelihood, points.birth
        self.log_volume, self.weights = integral.log_volume, np.exp(integral.log_weight)
        self.live_count, self.run = live_counts(points), points.run

    def __repr__(self) -> str:
        nans = f" ({self.n_nans:,} NaN)" if self.n_nans else ""
        return (
            f"<NestedResult: log evidence {self.log_evidence:.4f} ± {self.log_evidence_error:.4f}, "
            f"ESS {self.ess:,.0f}, {self.n_calls:,} calls{nans}, {self.stopped}>"
        )

    def __str__(self) -> str:
        plain, stage = self.plain_log_evidence, "none"
        if (found := self.importance) is not None:
            used = f"used (Pareto k {found.pareto_k:.2f})"
            stage = used if found.passed else f"not used, as {found.failure}"
        rows = {
            "log evidence": f"{self.log_evidence:.4f} ± {self.log_evidence_error:.4f}",
            "plain estimate": f"{plain.value:.4f} ± {plain.error:.4f}",
            "importance stage": stage,
            "information": f"{self.information:.2f} ± {self.information_error:.2f} nats",
            "ESS": f"{self.ess:,.0f} ± {self.ess_error:,.0f} of {len(self.weights):,} points",
            "calls": f"{self.n_calls:,}, of which {self.n_nans:,} gave NaN",
            "efficiency": f"{self.efficiency:.1%}",
            "agreement of runs": f"p = {self.disagreement.p_value:.2g}",
            "insertion ranks": f"p = {self.insertion_p_value:.2g}",
            "stopped": self.stopped,
        }
        return "\n".join(f"{name:<18} {text}" for name, text in rows.items())

    @property
    def samples(self) -> Mapping[str, np.ndarray]:
        """Each latent and deterministic at each point. They are not draws: mind the `weights`."""
        return self._values.samples

    @property
    def plain_log_evidence(self) -> Estimate:
        """The estimate from the shrinkage of the contours alone."""
        value = evidence.integrate(self._points).log_evidence
        return Estimate(value, evidence.evidence_error(self._points))

    @property
    def information_error(self) -> float:
        """The standard error of `information`, from simulated shrinkages."""
        return float(self._scatter[0])

    @property
    def ess_error(self) -> float:
        """The standard error of `ess`, from simulated shrinkages."""
        return float(self._scatter[1])

    @functools.cached_property
    def _scatter(self) -> np.ndarray:
        found = evidence.simulate(self._points, evidence.SIMULATIONS, np.random.default_rng(0))
        return np.std([(x.information, x.ess) for x in found], axis=0, ddof=1)

    @functools.cached_property
    def insertion_ranks(self) -> np.ndarray:
        """Each new point's rank among the live ones, from 0 to 1. They should be uniform."""
        return diagnostics.insertion_ranks(self._points)

    @functools.cached_property
    def insertion_p_value(self) -> float:
        """The p-value of a Kolmogorov-Smirnov test that the `insertion_ranks` are uniform."""
        return diagnostics.insertion_p_value(self._points)

    def expectation(self, function: str | Callable[[Arrays], Any]) -> Estimate:
        """The posterior mean of a variable or a function, and its error.

        A function takes `samples` and gives an array with a row for each point, as in
        `lambda s: s["theta"][:, 0] > s["mu"]`.
        """
        if isinstance(function, str) and function not in self.samples:
            raise ValueError(f"The result has no {function!r}. It has {', '.join(self.samples)}.")
        with np.errstate(all="ignore"):  # points of no weight may be anywhere
            found = (
                self.samples[function] if isinstance(function, str) else function({**self.samples})
            )
        values = np.asarray(found)
        if values.dtype.kind not in "biuf" or values.shape[:1] != self.weights.shape:
            raise ValueError(
                f"The function must give real numbers with a row for each of the "
                f"{len(self.weights)} points, not {values.dtype} of shape {values.shape}."
            )
        if not np.isfinite(values[self.weights > 0]).all():
            raise ValueError("The function is not finite at some points that have weight.")
        return evidence.expectation(self._points, values)

    def modes(self) -> list[PosteriorMode]:
        """The separate peaks of the posterior with their masses, the heaviest first."""
        labels = mode_labels(self._points, self.weights, self._layout.periodic)
        members = labels[:, None] == np.arange(labels.max() + 1)
        masses, errors = evidence.expectation(self._points, members)
        found = []
        for k in np.argsort(-masses):
            top = np.flatnonzero(members[:, k])[-1]
            peak = {name: x[top] for name, x in self.samples.items()}
            level = float(self.log_likelihood[top])
            found.append(
                PosteriorMode(float(masses[k]), float(errors[k]), level, peak, members[:, k])
            )
        return found

    def summary(self, var_names: Names | None = None) -> pd.DataFrame:
        """A row for each scalar: its weighted mean, spread and quantiles, and the mean's error.

        Here and in the plots, a uniform periodic variable whose posterior lies across its bounds
        is shown in one piece, which reaches beyond one of them.
        """
        import pandas as pd

        columns, weights = self._shown(var_names), self.weights
        table = np.array([*columns.values()]).reshape(len(columns), len(weights))
        table = np.where(weights > 0, table, 0.0)
        mean, error = evidence.expectation(self._points, table.T)
        sd = np.sqrt((table - mean[:, None]) ** 2 @ weights)
        levels = results.TAIL, 0.5, 1 - results.TAIL
        cuts = np.reshape([evidence.quantiles(x, weights, levels) for x in table], (-1, 3))
        names = ["mean", "sd", "q5", "median", "q95", "mcse_mean"]
        return pd.DataFrame(np.column_stack([mean, sd, cuts, error]), list(columns), names)

    def to_arviz(self, draws: int | None = None, *, seed: int | None = None) -> Any:
        """Equally weighted draws as one chain, in the form that `sample` returns.

        Args:
            draws: How many to resample. The default is `ess`; more will repeat points.
            seed: Fixes which. The default is the seed of the run.
        """
        count = max(round(self.ess), 1) if draws is None else options.integer("draws", draws)
        rng = np.random.default_rng(
            self.seeds if seed is None else options.integer("seed", seed, 0)
        )
        chosen = rng.permutation(evidence.systematic_resample(self.weights, count, rng))[None]
        layout = self._layout
        groups = {
            "posterior": {name: x[chosen] for name, x in self.samples.items()},
            "sample_stats": {"total_log_likelihood": self.log_likelihood[chosen]},
            "observed_data": {name: x.copy() for name, x in layout.observed.items()},
            "constant_data": {name: x.copy() for name, x in layout.data.items()},
        }
        kept = "log_evidence", "log_evidence_error", "information", "ess", "n_calls", "stopped"
        attrs = {"sampler": "nested", "seed": self.seeds[0]} | {x: getattr(self, x) for x in kept}
        return results.to_arviz(groups, dims=layout.dims, coords=layout.coords, attrs=attrs)

    def merge(self, *others: NestedResult) -> NestedResult:
        """This and other results for the same model, from other seeds, as one."""
        for other in others:
            if not isinstance(other, NestedResult):
                raise TypeError(f"merge takes results of nested_sample, not {other!r}")
        return NestedResult(*merge_parts([x._parts for x in (self, *others)])) if others else self

    def save(self, path: PathLike) -> None:
        """Write the whole result to one file, which `load` reads without the model."""
        storage.save(path, self._parts)

    @classmethod
    def load(cls, path: PathLike) -> NestedResult:
        """Read what `save` wrote, in this release or any earlier one.

        Raises:
            ArchiveError: The file is damaged, holds something else, or is of a later format.
        """
        return cls(*storage.load(path))

    def write_dead_birth(self, root: PathLike, var_names: Names | None = None) -> Path:
        """Write the table that `anesthetic.read_chains(root)` reads, and give its path."""
        return storage.write_dead_birth(root, self._columns(var_names), self._points)

    def plot_run(self, *, figure: Figure | None = None) -> Figure:
        """Live points, likelihood, posterior weight and evidence against the log prior volume."""
        return _plots().run(self, figure)

    def plot_trace(self, var_names: Names | None = None, *, figure: Figure | None = None) -> Figure:
        """Each scalar as the contours shrink, and beside it its posterior."""
        return _plots().trace(self, self._shown(var_names), figure)

    def plot_corner(
        self, var_names: Names | None = None, *, figure: Figure | None = None
    ) -> Figure:
        """The posterior of each scalar and of each pair."""
        return _plots().corner(self, self._shown(var_names), figure)

    def _columns(self, var_names: Names | None) -> Arrays:
        return scalar_columns(self._values.samples, self._layout, var_names)

    def _shown(self, var_names: Names | None) -> Arrays:
        turns = self._points.position[:, np.flatnonzero(self._layout.periodic)]
        return variables.unwrap_phases(self._columns(var_names), turns, self.weights)

    @property
    def _parts(self) -> Parts:
        return Parts(self._outcome, self._layout, self._values, self.seeds, self.warnings)


def scored_data(result: NestedResult) -> np.ndarray | None:
    """The sorted values whose density the evidence is, or None if the model observes nothing."""
    layout = result._layout
    if not layout.observed:
        return None
    imputed = [x for k, x in layout.data.items() if k in layout.dims and np.isnan(x).any()]
    return np.sort(np.concatenate([x[~np.isnan(x)] for x in (*layout.observed.values(), *imputed)]))


def _plots() -> Any:
    with importing:
        from probgraph.inference.nested.result import plots
    return plots


def merge_parts(results: Sequence[Parts]) -> Parts:
    """Independent results for one model, as one result."""
    first = results[0]
    for other in results[1:]:
        if reason := _difference(first, other):
            raise ValueError(f"Only runs of one model can be merged, but {reason}.")
    seeds = [seed for each in results for seed in each.seeds]
    if repeated := [seed for seed in seeds if seeds.count(seed) > 1]:
        raise ValueError(f"Two of the results have the seed {repeated[0]}, so are not independent.")

    outcomes = [each.outcome for each in results]
    outcome = _pool_outcomes(outcomes)
    order = np.argsort(np.concatenate([x.points.log_likelihood for x in outcomes]), kind="stable")
    samples = {
        name: np.concatenate([each.values.samples[name] for each in results])[order]
        for name in first.values.samples
    }
    new = list(diagnostics.disagreement_warnings(outcome.disagreement))
    if outcome.importance is not None and not outcome.importance.passed:
        new.append(f"The merged evidence is the plain estimate, as {outcome.importance.failure}.")
    warn(*new)
    texts = list(dict.fromkeys([*(text for each in results for text in each.warnings), *new]))
    return Parts(outcome, first.layout, StoredValues(samples, first.values.signature), seeds, texts)


def _difference(a: Parts, b: Parts) -> str:
    """How the models differ, as a clause. Empty if nothing shows that they do."""
    shapes = [{name: x.shape[1:] for name, x in each.values.samples.items()} for each in (a, b)]
    if list(shapes[0].items()) != list(shapes[1].items()):
        return f"one has the variables {shapes[0]} and another {shapes[1]}"
    if len(a.layout.periodic) != len(b.layout.periodic):
        return (
            "their priors differ in dimension, as they do if only one run has its Gaussian effects "
            "integrated out. disable_rules='integrate_effects' keeps them in"
        )
    ours, theirs = (each.layout.observed | each.layout.data for each in (a, b))
    for name in sorted((ours | theirs).keys() & (a.layout.dims | b.layout.dims).keys()):
        if not np.array_equal(ours.get(name, ()), theirs.get(name, ()), equal_nan=True):
            return f"their data {name!r} differ"
    if not np.allclose(a.values.signature, b.values.signature, 1e-7, 1e-9, equal_nan=True):
        return "their priors or likelihoods differ"
    return ""


def _pool_outcomes(outcomes: Sequence[NestedOutcome]) -> NestedOutcome:
    record = evidence.merge([x.points for x in outcomes])
    agreement = diagnostics.disagreement(record)
    plain = evidence.integrate(record).log_evidence
    error = diagnostics.plain_error(record, agreement)
    stages = [x.importance for x in outcomes if x.importance is not None and x.importance.passed]
    stage = _pool_importance(stages, plain, error) if stages else None
    if stage is not None and agreement.is_significant and len(stages) < len(outcomes):
        stage = stage._replace(failure="the runs disagree, and only some have an importance stage")
    estimate = (plain, error) if stage is None or not stage.passed else stage[:2]
    stops = [x.stopped for x in outcomes if x.stopped != "converged"]
    return NestedOutcome(
        points=record,
        log_evidence=estimate[0],
        error=estimate[1],
        importance=stage,
        calls=sum(x.calls for x in outcomes),
        nans=sum(x.nans for x in outcomes),
        nan_position=None,
        stopped=stops[0] if stops else "converged",
        disagreement=agreement,
        diagnostics=(),
        live_points=sum(x.live_points for x in outcomes),
        seconds=sum(x.seconds for x in outcomes),
    )


def _pool_importance(
    stages: Sequence[ImportanceEstimate], plain: float, error: float
) -> ImportanceEstimate:
    """Their mean by inverse variance, checked against each of them and the plain estimate."""
    values = np.array([x.log_evidence for x in stages] + [plain])
    errors = np.maximum([x.error for x in stages] + [error], 1e-9)
    precision = errors[:-1] ** -2
    mean, spread = np.average(values[:-1], weights=precision), precision.sum() ** -0.5
    agree = (np.abs(values - mean) <= MAX_Z_SCORE * np.hypot(errors, spread)).all()
    return ImportanceEstimate(
        log_evidence=float(mean),
        error=float(spread),
        pareto_k=max(x.pareto_k for x in stages),
        ess=sum(x.ess for x in stages),
        draws=sum(x.draws for x in stages),
        failure="" if agree else "the importance estimates disagree with it or with each other",
        lost=max(x.lost for x in stages),
    )
