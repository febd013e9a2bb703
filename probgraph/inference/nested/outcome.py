"""What nested sampling hands back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probgraph.inference.nested.checks import Disagreement
from probgraph.inference.nested.points import Points


class ImportanceEstimate(NamedTuple):
    """The estimate from fresh draws of a frozen proposal, and its check.

    Attributes:
        log_evidence: The log of the mean weight.
        error: Its standard error.
        pareto_k: The shape of the weights' tail. Above 0.5 their variance is in doubt.
        ess: Kish's effective sample size of the weights.
        draws: How many draws it rests on.
        failure: Why the check failed, as a clause. Empty if it passed.
        lost: About what share of the posterior lies in modes that it found and the runs did not.
    """

    log_evidence: float
    error: float
    pareto_k: float
    ess: float
    draws: int
    failure: str
    lost: float = 0.0

    @property
    def passed(self) -> bool:
        """Whether the check passed, so that this is the estimate that a result reports."""
        return not self.failure


class Outcome(NamedTuple):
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
        concerns: Sentences to warn with, about anything other than `nans`, `stopped`,
            `disagreement` and `importance`: such as a peak that the live points never reached.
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
    concerns: tuple[str, ...]
    live_points: int
    seconds: float
