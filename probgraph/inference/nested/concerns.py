"""Signs that the runs went wrong together, which comparing them cannot show."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from probgraph.inference.nested import geometry, shrinkage
from probgraph.inference.nested.climb import Peak
from probgraph.inference.nested.importance import MOST_APART, MOST_MISSED
from probgraph.inference.nested.outcome import ImportanceEstimate
from probgraph.inference.nested.points import Points
from probgraph.inference.nested.run import Run
from probgraph.inference.nested.tactics import Tactics


def about_peak(peak: Peak, runs: Sequence[Run], tactics: Tactics) -> Iterator[str]:
    """A peak among the last live points is too small to matter, by the rule for stopping."""
    gap = peak.log_likelihood - max(run.best for run in runs)
    if gap > 5 + tactics.size / 2 and not any(_surrounds(run, peak, tactics) for run in runs):
        yield (
            f"A climb found a log likelihood {gap:.3g} above that of any live point, and away "
            "from them all, so a mode may have been lost. Use more live points."
        )


def about_importance(
    found: ImportanceEstimate | None, points: Points, error: float
) -> Iterator[str]:
    """A proposal that misses something errs low, so an estimate that is too high means more."""
    if found is None:
        return
    plain = shrinkage.integrate(points).log_evidence
    if found.lost > MOST_MISSED:
        lacking = "though the evidence includes it" if found.passed else "and so does the evidence"
        yield (
            f"Every run lost a narrow mode that holds about {found.lost:.0%} of the posterior. "
            f"The samples lack it, {lacking}. Use many more live points, or narrower priors."
        )
    elif not found.passed and found.log_evidence - plain > MOST_APART * math.hypot(
        found.error, error
    ):
        yield (
            f"The importance stage found a log evidence of {found.log_evidence:.3f} ± "
            f"{found.error:.3f}, well above the plain {plain:.3f} ± {error:.3f} that is reported. "
            "The runs may have lost a mode. Use more live points."
        )


def _surrounds(run: Run, peak: Peak, tactics: Tactics) -> bool:
    if run.best == -np.inf:
        return False
    seam = geometry.seam_of(run.live.position, tactics.periodic)
    live, top = (geometry.turned(x, -seam) for x in (run.live.position, peak.position[None]))
    shape = geometry.shape_of(live)
    return bool(shape.distances(top)[0] <= 2 * shape.distances(live).max())
