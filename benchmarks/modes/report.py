"""Judging each run against the exact masses and evidence, and tables of how often each erred."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.markdown import table
from benchmarks.modes.family import SIZES, Problem, mixture
from benchmarks.modes.samplers import SAMPLERS
from benchmarks.nested.runs import Run

MIN_MASS = 1e-4  # a mode with less is unseen; one draw of 4,000 is more
MAX_ERRORS = 4


class Verdict(NamedTuple):
    """How one run did."""

    size: int
    has_unseen: bool
    is_wrong: bool  # in some seen mode's weight among those seen, by over 4 Monte Carlo errors
    warned: bool
    distance: float  # the share of the posterior that is in the wrong mode
    evidence_miss: float  # in quoted errors, or NaN


def judge(run: Run, problem: Problem) -> Verdict:
    masses, errors = np.array(run["masses"]), np.array(run["errors"])
    seen = masses >= MIN_MASS
    expected = problem.weights[seen] / problem.weights[seen].sum()
    misses = np.abs(masses[seen] / masses[seen].sum() - expected)
    miss = abs(run.get("log_evidence", np.nan) - problem.log_evidence)
    return Verdict(
        problem.size,
        not seen.all(),
        bool(seen.sum() > 1 and not np.all(misses <= MAX_ERRORS * errors[seen])),
        run["warned"],
        float(np.abs(masses - problem.weights).sum() / 2),
        miss / run.get("error", 1.0),
    )


def report(runs: Sequence[Run]) -> str:
    """The shares of each sampler's finished runs, and its unseen modes by dimension."""
    problems = {seed: mixture(seed) for seed in {run["seed"] for run in runs}}
    overall, by_size = [], []
    for sampler in SAMPLERS:
        if own := [run for run in runs if run["sampler"] == sampler]:
            verdicts = [judge(run, problems[run["seed"]]) for run in own if "capped" not in run]
            overall.append([sampler, f"{len(verdicts)} of {len(own)}", *_shares(verdicts)])
            unseen = [[x.has_unseen for x in verdicts if x.size == size] for size in SIZES]
            by_size.append([sampler, *(f"{sum(x)} of {len(x)}" if x else "" for x in unseen)])
    header = [
        "Sampler", "Finished", "A mode unseen", "Wrong weights", "Wrong and silent", "Warned",
        "Mass misplaced", "Evidence off",
    ]  # fmt: skip
    sizes = ["A mode unseen, by dimension", *map(str, SIZES)]
    return f"{table(header, overall)}\n\n{table(sizes, by_size)}"


def _shares(verdicts: Sequence[Verdict]) -> list[str]:
    columns = (
        [x.has_unseen for x in verdicts],
        [x.is_wrong for x in verdicts],
        [x.is_wrong and not x.warned for x in verdicts],
        [x.warned for x in verdicts],
        [x.distance for x in verdicts],
        [x.evidence_miss > MAX_ERRORS for x in verdicts if not np.isnan(x.evidence_miss)],
    )
    return [f"{np.mean(column):.0%}" if column else "" for column in columns]
