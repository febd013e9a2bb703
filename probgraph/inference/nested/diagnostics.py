"""The outcome of nested sampling, the tests of it, and the warnings and errors that they raise.

The tests ask whether new points are uniform within their contour, and whether the runs agree.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probgraph.core.graph.traversal import evaluate
from probgraph.inference.nested import evidence, geometry
from probgraph.inference.nested.evidence import Points, split
from probgraph.inference.nested.importance.estimate import (
    MAX_MISSED_MASS,
    MAX_Z_SCORE,
    ImportanceEstimate,
)
from probgraph.inference.nested.jumps import Mode
from probgraph.inference.nested.maximize import Peak
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.runs import NestedRun
from probgraph.ppl.unit_cube.cube import CubeLikelihood

SIGNIFICANCE = 0.003  # about three standard deviations
WIDEN_BELOW_P = 0.05  # below this p-value, the runs' scatter widens the plain error
_BLOCK = 128
_FEW_FLOATS, _EDGE_MASS = 16, 0.01
_UNLIKELY_RANKS = 1e-4
_MAX_STAND_IN = -1e9
_MIN_HELD = 0.03  # the bulk holds about half of a mode, whose measured mass is rough
_REASONS = {
    "max_calls": "it reached max_calls",
    "max_seconds": "it reached max_seconds",
    "interrupted": "it was interrupted",
}


class Disagreement(NamedTuple):
    """The plain estimates of the independent runs, side by side.

    Attributes:
        log_evidence: (runs,).
        error: (runs,).
        ratio: Their scatter over their errors: the root of chi-squared per degree of freedom.
        p_value: The probability of a scatter so large if the errors are right. 1 for a single run.
    """

    log_evidence: np.ndarray
    error: np.ndarray
    ratio: float
    p_value: float

    @property
    def is_significant(self) -> bool:
        """Whether the scatter is beyond chance, which raises a warning."""
        return self.p_value < SIGNIFICANCE


class NestedOutcome(NamedTuple):
    """The result of all the runs.

    Attributes:
        points: Their merged record, which gives the plain estimate and the posterior.
        log_evidence: The importance estimate if that passed its check, and otherwise the plain one.
        error: Its standard error. The plain one is widened if the runs disagree.
        importance: None if that stage was turned off, not needed or not reached.
        calls: Evaluations of the likelihood, by every stage.
        nans: How many of them gave NaN. Each was taken as L = 0.
        nan_position: A point of the cube that gave NaN, if any did.
        stopped: "converged", "max_calls", "max_seconds" or "interrupted".
        disagreement: The runs' own estimates, and the test of their scatter.
        diagnostics: The text of each warning that the other fields do not imply, such as one of a
            peak that the live points never reached.
        live_points: How many the runs began with, in all.
        seconds: The time taken, compilation included.
    """

    points: Points
    log_evidence: float
    error: float
    importance: ImportanceEstimate | None
    calls: int
    nans: int
    nan_position: np.ndarray | None
    stopped: str
    disagreement: Disagreement
    diagnostics: tuple[str, ...]
    live_points: int
    seconds: float


def disagreement(points: Points) -> Disagreement:
    """Compare the runs that found a likelihood above zero."""
    runs = [run for run in split(points) if run.log_likelihood[-1] > -np.inf]
    values = np.array([evidence.integrate(run).log_evidence for run in runs])
    errors = np.array([evidence.evidence_error(run) for run in runs])
    if len(runs) < 2:
        return Disagreement(values, errors, 0.0, 1.0)
    # A run that saw only one plateau claims no error, but it cannot resolve less than one point.
    precision = 1 / (errors**2 + np.array([len(run.birth) for run in runs]) ** -2.0)
    chi_squared = float(precision @ (values - np.average(values, weights=precision)) ** 2)
    freedom = len(runs) - 1
    ratio = math.sqrt(chi_squared / freedom)
    return Disagreement(values, errors, ratio, _chi_squared_tail(chi_squared, freedom))


def plain_error(points: Points, found: Disagreement) -> float:
    """The error of the plain estimate, widened if the runs scatter more than it allows."""
    return evidence.evidence_error(points) * (found.ratio if found.p_value < WIDEN_BELOW_P else 1.0)


def insertion_ranks(points: Points) -> np.ndarray:
    """Each new point's rank among the live points of its run, as a fraction, in order of birth.

    If the sampler is right they are independent and uniform on (0, 1) (Fowlie et al., arXiv
    2006.03371). Points born together are inserted in a random order, ties are broken at random,
    and each rank is spread over its cell. Draws of the whole prior are left out.
    """
    rng, ranks, births = np.random.default_rng(0), [np.empty(0)], [np.empty(0)]
    for run in split(points):
        order = np.argsort(np.lexsort((rng.random(len(run.birth)), run.log_likelihood)))
        for contour in np.unique(run.birth[run.birth > -np.inf]):
            live = np.sort(order[(run.birth < contour) & (run.log_likelihood > contour)])
            new = rng.permutation(order[run.birth == contour])
            cells = len(live) + 1 + np.arange(len(new))
            ranks.append((_ranks_in_turn(live, new) + rng.random(len(new))) / cells)
            births.append(np.full(len(new), contour))
    return np.concatenate(ranks)[np.argsort(np.concatenate(births), kind="stable")]


def insertion_p_value(points: Points) -> float:
    """The Kolmogorov-Smirnov test of the insertion ranks, with Stephens' (1970) correction."""
    ranks = np.sort(insertion_ranks(points))
    if not (n := len(ranks)):
        return 1.0
    gap = np.max(np.abs(ranks - (np.arange(n) + 0.5) / n)) + 0.5 / n
    scaled, k = gap * (math.sqrt(n) + 0.12 + 0.11 / math.sqrt(n)), np.arange(1, 101)
    tail = 2 * np.sum((-1.0) ** (k - 1) * np.exp(-2 * (k * scaled) ** 2))
    return 1.0 if scaled < 0.1 else float(np.clip(tail, 0, 1))


def _ranks_in_turn(live: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each of `new`, how many of the sorted `live` and of the earlier `new` are below it."""
    ranks = []
    for block in np.split(new, range(_BLOCK, len(new), _BLOCK)):
        within = np.tril(block[:, None] > block).sum(1)
        ranks.append(np.searchsorted(live, block) + within)
        live = np.sort(np.concatenate([live, block]), kind="stable")
    return np.concatenate(ranks)


def _chi_squared_tail(value: float, freedom: int) -> float:
    """Q(freedom / 2, value / 2), by its finite series, since SciPy is slow to import."""
    if (half := value / 2) == 0:
        return 1.0
    powers = np.arange(freedom % 2 / 2, freedom / 2)
    terms = sum(math.exp(a * math.log(half) - half - math.lgamma(a + 1)) for a in powers)
    return min(1.0, terms + freedom % 2 * math.erfc(math.sqrt(half)))


def warnings_for(outcome: NestedOutcome, likelihood: CubeLikelihood) -> list[str]:
    """The text of each warning about an outcome, with its remedy. A healthy one has none.

    Raises:
        ValueError: If no amount of sampling could give this model's evidence.
    """
    if outcome.stopped == "converged":  # otherwise the weight may be all on one point
        _require_allowed_point(outcome)
        _require_resolution(outcome, likelihood)
    return [
        *_stop_warnings(outcome),
        *disagreement_warnings(outcome.disagreement),
        *_nan_warnings(outcome, likelihood),
        *_rank_warnings(outcome),
        *outcome.diagnostics,
    ]


def disagreement_warnings(found: Disagreement) -> Iterator[str]:
    if found.is_significant:
        order = np.argsort(found.log_evidence)
        ends = [f"{found.log_evidence[i]:.2f} ± {found.error[i]:.2f}" for i in order[[0, -1]]]
        yield (
            f"The {len(order)} independent runs disagree beyond their errors: their log evidences "
            f"range from {ends[0]} to {ends[1]}. Some have probably lost a mode, and the true "
            "value may be above them all. Raise live_points."
        )


def peak_warnings(peak: Peak, runs: Sequence[NestedRun], heuristics: Heuristics) -> Iterator[str]:
    """Warn of a high peak away from the live points. One among them is too small to matter."""
    gap = peak.log_likelihood - max(run.best for run in runs)
    if gap > 5 + heuristics.size / 2 and not any(_surrounds(run, peak, heuristics) for run in runs):
        yield (
            f"A climb found a log likelihood {gap:.3g} above that of any live point, and away "
            "from them all, so a mode may have been lost. Use more live points."
        )


def mode_warnings(
    modes: Sequence[Mode], runs: Sequence[NestedRun], heuristics: Heuristics
) -> Iterator[str]:
    """Warn of modes whose bulk has far less weight than the search measured."""
    if not modes:
        return
    points = evidence.join([part for run in runs for part in (*run.dead, run.live)])
    found, lost = evidence.integrate(points), -math.inf
    rows = points.position, points.log_likelihood
    for mode in modes:
        held = evidence.log_sum_exp(found.log_weight[mode.contains(*rows, heuristics.periodic)])
        if found.log_evidence + held < mode.log_mass + math.log(_MIN_HELD):
            lost = np.logaddexp(lost, mode.log_mass)
    if (share := math.exp(lost - np.logaddexp(lost, found.log_evidence))) > MAX_MISSED_MASS / 2:
        yield (
            f"The live points barely reached a mode that holds roughly {share:.0%} of the "
            "posterior, so the evidence and the samples lack it. Use more live points, or "
            "narrower priors."
        )


def importance_warnings(
    found: ImportanceEstimate | None, points: Points, error: float
) -> Iterator[str]:
    """Warn of missed modes. A poor proposal errs low, so a high estimate is a sign of one."""
    if found is None:
        return
    plain = evidence.integrate(points).log_evidence
    if not found.passed and found.log_evidence - plain > MAX_Z_SCORE * math.hypot(
        found.error, error
    ):
        yield (
            f"The importance stage found a log evidence of {found.log_evidence:.3f} ± "
            f"{found.error:.3f}, well above the plain {plain:.3f} ± {error:.3f} that is reported. "
            "The runs may have lost a mode. Use more live points."
        )


def _surrounds(run: NestedRun, peak: Peak, heuristics: Heuristics) -> bool:
    if run.best == -np.inf:
        return False
    offset = geometry.periodic_offset_of(run.live.position, heuristics.periodic)
    live, top = (geometry.rotate(x, -offset) for x in (run.live.position, peak.position[None]))
    shape = geometry.fit_ellipsoid(live)
    return bool(shape.distances(top)[0] <= 2 * shape.distances(live).max())


def _stop_warnings(outcome: NestedOutcome) -> Iterator[str]:
    if outcome.stopped != "converged":
        yield (
            f"Nested sampling stopped early, after {outcome.calls:,} calls of the likelihood, as "
            f"{_REASONS[outcome.stopped]}. If the live points had not yet reached the bulk of the "
            "posterior, the log evidence is too low by more than its error."
        )


def _nan_warnings(outcome: NestedOutcome, likelihood: CubeLikelihood) -> Iterator[str]:
    if not outcome.nans:
        return
    example = ""
    if outcome.nan_position is not None and likelihood.blocks:
        at = {likelihood.position: outcome.nan_position}
        values = evaluate(likelihood.at_position([x.value for x in likelihood.blocks]), at)
        texts = [
            f"{block.latent.name}={np.array2string(x, precision=4, threshold=6, separator=', ')}"
            for block, x in zip(likelihood.blocks[:8], values)
        ]
        example = f", such as at {', '.join(texts)}{', ...' * (len(values) > len(texts))}"
    yield (
        f"The likelihood was NaN in {outcome.nans:,} of {outcome.calls:,} calls{example}. It was "
        "taken as zero there, so the evidence is right only if those points deserve no weight."
    )


def _require_allowed_point(outcome: NestedOutcome) -> None:
    """Refuse a likelihood that was always one number such as -1e30, meant as minus infinity."""
    values = outcome.points.log_likelihood
    if values[-1] <= _MAX_STAND_IN and values[-1] == values[values > -np.inf][0]:
        raise ValueError(
            f"The log likelihood was {values[-1]:.3g} at best, in all {outcome.calls:,} calls. If "
            "that stands for minus infinity, no allowed point was found. Narrow the priors to "
            "where the likelihood is positive."
        )


def _require_resolution(outcome: NestedOutcome, likelihood: CubeLikelihood) -> None:
    u, weights = outcome.points.position, np.exp(evidence.integrate(outcome.points).log_weight)
    heaviest = u[np.argmax(weights)]
    is_crowded = weights @ (np.abs(u - heaviest) < _FEW_FLOATS * np.spacing(heaviest)) > 0.5
    is_pressed = weights @ (1 - u < _FEW_FLOATS * np.spacing(0.5)) > _EDGE_MASS
    if names := [name for name, bad in zip(likelihood.owners, is_crowded | is_pressed) if bad]:
        raise ValueError(
            f"The posterior of {names[0]!r} is too narrow beside its prior, or too far into the "
            "prior's upper tail, for the floats of the unit cube to resolve, so its evidence "
            "cannot be found. Give it a prior that is nearer the data."
        )


def _rank_warnings(outcome: NestedOutcome) -> Iterator[str]:
    """Warn of a failed insertion test, unless the evidence is from importance sampling."""
    is_plain = outcome.importance is None or not outcome.importance.passed
    if is_plain and (p := insertion_p_value(outcome.points)) < _UNLIKELY_RANKS:
        yield (
            f"New points do not rank uniformly among the live ones (p = {p:.1g}), so they were not "
            "drawn evenly from within their contours, and the evidence may be biased. Raise "
            "live_points."
        )
