"""The days from an event to its report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import distributions as dist
from probgraph.core.graph.traversal import known_value

Delay = ArrayLike | Mapping[int, float] | dist.Distribution | None

LONGEST_DELAY, NEGLECTED_TAIL = 365, 1e-4
TIMES_OF_DAY = (np.arange(24) + 0.5) / 24


def delay_chances(delay: Delay) -> np.ndarray:
    """The chances that a report is dated 0, 1, 2, ... days after its event."""
    if isinstance(delay, dist.Distribution):
        return _in_whole_days(delay)
    listed: Any = _listed(delay) if hasattr(delay, "items") else delay
    chances = np.asarray([1.0] if delay is None else listed, float)
    if chances.ndim != 1 or (chances < 0).any() or not abs(chances.sum() - 1) < 1e-6:
        raise ValueError(
            f"delay must be the chances of 0, 1, 2, ... days, which sum to 1, not {delay!r}."
        )
    return chances


def _in_whole_days(delay: dist.Distribution) -> np.ndarray:
    """An event falls at a uniform time u of its day, so a delay with the distribution function F
    ends within k days with the chance E F(k + 1 - u). That keeps the delay's mean.
    """
    times = np.arange(LONGEST_DELAY + 1)[:, None] - TIMES_OF_DAY
    is_single = not delay.batch_shape and not delay.event_shape
    log_cdf = known_value(delay.log_cdf(times)) if is_single else None
    if log_cdf is None:
        raise ValueError("delay must be a single distribution, with known parameters.")
    within = np.exp(log_cdf).mean(axis=1)
    if within[0] > 0 or not within[-1] > 1 - NEGLECTED_TAIL:
        raise ValueError(f"delay must lie from 0 to {LONGEST_DELAY} days.")
    chances = np.diff(within[: np.argmax(within > 1 - NEGLECTED_TAIL) + 1])
    return chances / chances.sum()


def _listed(by_days: Any) -> np.ndarray:
    """From a mapping or a pandas Series, such as `value_counts` gives, in any order."""
    chances, days = np.zeros(LONGEST_DELAY + 1), range(LONGEST_DELAY + 1)
    for day, chance in by_days.items():
        if day not in days:
            raise ValueError(f"delay must be by whole days from 0 to {days[-1]}, not {day!r}.")
        chances[int(day)] += chance
    return np.trim_zeros(chances, "b")
