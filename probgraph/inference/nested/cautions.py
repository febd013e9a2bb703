"""Errors and warnings, in plain words, about an evidence that should not be trusted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probgraph.core.graph.traversal import evaluate
from probgraph.inference.nested import checks, shrinkage
from probgraph.inference.nested.checks import Disagreement
from probgraph.inference.nested.outcome import Outcome
from probgraph.ppl.unit_cube.cube import CubeLikelihood

_FEW_FLOATS, _EDGE_MASS = 16, 0.01
_UNLIKELY_RANKS = 1e-4
_STAND_IN = -1e9
_REASONS = {
    "max_calls": "it reached max_calls",
    "max_seconds": "it reached max_seconds",
    "interrupted": "it was interrupted",
}


def about_run(outcome: Outcome, likelihood: CubeLikelihood) -> list[str]:
    """What is wrong with a result, and what to try. A healthy one gives an empty list.

    Raises:
        ValueError: If no amount of sampling could give this model's evidence.
    """
    if outcome.stopped == "converged":  # otherwise the weight may be all on one point
        _require_allowed_point(outcome)
        _require_resolution(outcome, likelihood)
    return [
        *_about_stop(outcome),
        *about_disagreement(outcome.disagreement),
        *_about_nans(outcome, likelihood),
        *_about_ranks(outcome),
        *outcome.concerns,
    ]


def about_disagreement(found: Disagreement) -> Iterator[str]:
    if found.is_significant:
        order = np.argsort(found.log_evidence)
        ends = [f"{found.log_evidence[i]:.2f} ± {found.error[i]:.2f}" for i in order[[0, -1]]]
        yield (
            f"The {len(order)} independent runs disagree beyond their errors: their log evidences "
            f"range from {ends[0]} to {ends[1]}. Some have probably lost a mode, and the true "
            "value may be above them all. Raise live_points."
        )


def _about_stop(outcome: Outcome) -> Iterator[str]:
    if outcome.stopped != "converged":
        yield (
            f"Nested sampling stopped early, after {outcome.calls:,} calls of the likelihood, as "
            f"{_REASONS[outcome.stopped]}. If the live points had not yet reached the bulk of the "
            "posterior, the log evidence is too low by more than its error."
        )


def _about_nans(outcome: Outcome, likelihood: CubeLikelihood) -> Iterator[str]:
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


def _require_allowed_point(outcome: Outcome) -> None:
    """A number such as -1e30 often stands for minus infinity, which would have been refused."""
    values = outcome.points.log_likelihood
    if values[-1] <= _STAND_IN and values[-1] == values[values > -np.inf][0]:
        raise ValueError(
            f"The log likelihood was {values[-1]:.3g} at best, in all {outcome.calls:,} calls. If "
            "that stands for minus infinity, no allowed point was found. Narrow the priors to "
            "where the likelihood is positive."
        )


def _require_resolution(outcome: Outcome, likelihood: CubeLikelihood) -> None:
    u, weights = outcome.points.position, np.exp(shrinkage.integrate(outcome.points).log_weight)
    heaviest = u[np.argmax(weights)]
    is_crowded = weights @ (np.abs(u - heaviest) < _FEW_FLOATS * np.spacing(heaviest)) > 0.5
    is_pressed = weights @ (1 - u < _FEW_FLOATS * np.spacing(0.5)) > _EDGE_MASS
    if names := [name for name, bad in zip(likelihood.owners, is_crowded | is_pressed) if bad]:
        raise ValueError(
            f"The posterior of {names[0]!r} is too narrow beside its prior, or too far into the "
            "prior's upper tail, for the floats of the unit cube to resolve, so its evidence "
            "cannot be found. Give it a prior that is nearer the data."
        )


def _about_ranks(outcome: Outcome) -> Iterator[str]:
    """An importance estimate that passed its own check does not rest on the ranks."""
    is_plain = outcome.importance is None or not outcome.importance.passed
    if is_plain and (p := checks.insertion_p_value(outcome.points)) < _UNLIKELY_RANKS:
        yield (
            f"New points do not rank uniformly among the live ones (p = {p:.1g}), so they were not "
            "drawn evenly from within their contours, and the evidence may be biased. Raise "
            "live_points."
        )
