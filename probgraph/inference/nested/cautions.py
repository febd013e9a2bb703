"""Warnings, in plain words, about an evidence that should not be trusted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probgraph.core.graph import evaluate
from probgraph.inference.nested import shrinkage
from probgraph.inference.nested.checks import Disagreement
from probgraph.inference.nested.outcome import Outcome
from probgraph.ppl.cube import CubeLikelihood

# Floats below 1 are 1e-16 apart, so the cube cannot follow a posterior far beyond this.
_EDGE, _EDGE_MASS = 1 - 1e-14, 0.01
_REASONS = {
    "max_calls": "it reached max_calls",
    "max_seconds": "it reached max_seconds",
    "interrupted": "it was interrupted",
}


def about_run(outcome: Outcome, likelihood: CubeLikelihood) -> list[str]:
    """What is wrong with a result, and what to try. A healthy one gives an empty list."""
    return [
        *_about_stop(outcome),
        *about_disagreement(outcome.disagreement),
        *_about_nans(outcome, likelihood),
        *_about_edge(outcome, likelihood),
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


def _about_edge(outcome: Outcome, likelihood: CubeLikelihood) -> Iterator[str]:
    weights = np.exp(shrinkage.integrate(outcome.points).log_weight)
    masses = weights @ (outcome.points.position > _EDGE)
    if names := [name for name, mass in zip(likelihood.owners, masses) if mass > _EDGE_MASS]:
        yield (
            f"The posterior of {names[0]!r} lies in the top 1e-14 of its prior, further out than "
            "the unit cube can resolve, so the evidence is probably too low. Widen that prior."
        )
