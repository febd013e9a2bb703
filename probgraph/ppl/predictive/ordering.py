"""Where new steps stand in time, for a model in which each step follows from those before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph.ppl import dimensions
from probgraph.ppl.predictive.entries import UnknownError

MAX_SKIPPED_STEPS = 1_000_000
_ROUNDING = 1e-6  # of a step, by which two times may differ and be the same


def is_clock(times: Any) -> bool:
    """Whether they are numbers or dates that only rise, or only fall."""
    if times.ndim != 1 or len(times) < 2 or times.dtype.kind not in "iufmM":
        return False
    return bool((times[1:] > times[:-1]).all() or (times[1:] < times[:-1]).all())


def among_times(fitted: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The position of each time among the fitted ones, but for rounding, or -1."""
    import pandas as pd

    tolerance = _ROUNDING * np.abs(np.diff(fitted)).min()
    return pd.Index(fitted, float).get_indexer(times, "nearest", tolerance=tolerance)


def are_later(fitted: Any, times: Any) -> bool:
    """Whether all of the times come after the last fitted one."""
    fitted, times = dimensions.comparable(fitted, times)
    return bool((times > fitted[-1] if fitted[1] > fitted[0] else times < fitted[-1]).all())


def offsets(fitted: Any, times: Any, skips: bool) -> np.ndarray:
    """For each later time, how many steps lie between it and the last fitted one.

    Args:
        fitted: A clock.
        times: Distinct times after its end.
        skips: Whether a time that an even clock leaves out is a step too.
    """
    import pandas as pd

    fitted, times = dimensions.comparable(fitted, times)
    is_rising = fitted[1] > fitted[0]
    if not (skips and len(times)):
        return times.argsort()[:: 1 if is_rising else -1].argsort()
    if fitted.dtype.kind == "M" and len(fitted) > 2 and (step := pd.infer_freq(fitted)):
        end = times.max() if is_rising else times.min()
        _require_near(abs((end - fitted[-1]) / (fitted[-1] - fitted[0])) * len(fitted))
        steps = pd.date_range(fitted[-1], end, freq=step).get_indexer(times).astype(float)
        steps[steps < 0] = 0.5
    else:
        step = (fitted[-1] - fitted[0]) / (len(fitted) - 1)
        if np.abs(np.asarray((fitted[1:] - fitted[:-1]) / step) - 1).max() > _ROUNDING:
            return offsets(fitted, times, skips=False)
        steps = np.asarray((times - fitted[-1]) / step)
        _require_near(steps.max())
    if (is_off := np.abs(steps - steps.round()) > _ROUNDING * steps).any():
        raise UnknownError(
            f"The fitted steps are {step} apart, and {times[is_off][0]} is not a whole number of "
            "them after the last. The model has no step there."
        )
    return steps.round().astype(int) - 1


def _require_near(steps: float) -> None:
    if steps > MAX_SKIPPED_STEPS:
        raise UnknownError(
            f"The new steps reach {steps:,.0f} steps past the fitted ones, and each would have to "
            f"be drawn. The limit is {MAX_SKIPPED_STEPS:,}."
        )
