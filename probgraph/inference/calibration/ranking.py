"""From one fit's draws to the ranks of the true values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from probgraph.inference.results import convergence, display
from probgraph.inference.results.diagnostics import least_ess

Arrays = Mapping[str, np.ndarray]

FIRST_THINNING, MOST_THINNING = 5, 100
TIE = 1e-12  # values that are relatively this close differ by rounding alone


class Posterior(NamedTuple):
    """Draws by name, each of shape (chain, draw, ...), and any reasons to doubt them."""

    draws: Arrays
    doubts: tuple[str, ...] = ()


def ranked(
    truth: Arrays, fit: Callable[[int], Posterior], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The rank of each true scalar among `count` nearly independent draws, and any doubts.

    `fit(length)` runs chains of that length. It is run again, for longer, until every scalar has
    an effective sample size of `count` (Talts et al. 2018, algorithm 2).
    """
    length, longest = FIRST_THINNING * count, MOST_THINNING * count
    while True:
        draws, doubts = fit(length)
        table = np.concatenate([display.scalars(draws[name]) for name in truth]).astype(float)
        if np.isnan(table).any():
            raise ValueError("some draws are NaN")
        # It is NaN if every draw is the same, which the ranks will show if it is wrong.
        ess = least_ess(np.moveaxis(table, 0, -1), convergence.lesser_ess)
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
