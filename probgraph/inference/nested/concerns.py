"""Signs that the runs went wrong together, which comparing them cannot show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from probgraph.inference.nested import geometry
from probgraph.inference.nested.climb import Peak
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


def _surrounds(run: Run, peak: Peak, tactics: Tactics) -> bool:
    if run.best == -np.inf:
        return False
    seam = geometry.seam_of(run.live.position, tactics.periodic)
    live, top = (geometry.turned(x, -seam) for x in (run.live.position, peak.position[None]))
    shape = geometry.shape_of(live)
    return bool(shape.distances(top)[0] <= 2 * shape.distances(live).max())
