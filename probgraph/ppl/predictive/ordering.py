"""Where new steps stand in time, for a model in which each step follows from those before it."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from probgraph.ppl import dimensions
from probgraph.ppl.predictive.entries import Entries, UnknownError

MAX_SKIPPED_STEPS = 1_000_000
HOW_TO_SAY = (
    "Give labels in coords=, or the fitted entries followed by every new one. For the fitted "
    "entries under other values, use pg.do."
)
_ROUNDING = 1e-6  # of a step, by which two times may differ and be the same


def is_monotone(times: Any) -> bool:
    """Whether they are numbers or dates that only rise, or only fall."""
    if times.ndim != 1 or len(times) < 2 or times.dtype.kind not in "iufmM":
        return False
    return bool((times[1:] > times[:-1]).all() or (times[1:] < times[:-1]).all())


def as_dates(labels: Any) -> Any:
    """The labels as dates, if they are text such as 2024-03-01."""
    import pandas as pd

    if labels.dtype.kind in "iufmMb":
        return labels
    try:
        return pd.to_datetime(pd.Index(labels), format="ISO8601")
    except (ValueError, TypeError):
        return labels


class Clock(NamedTuple):
    """The times of the fitted steps and of the asked ones, as pandas indexes."""

    fitted: Any
    asked: Any

    @classmethod
    def of(cls, fitted: Any, asked: Any) -> Clock | None:
        """None unless the fitted values are in order, and the asked ones are distinct and alike."""
        if not is_monotone(fitted):
            return None
        fitted, asked = dimensions.comparable(fitted, asked)
        kinds = {fitted.dtype.kind, asked.dtype.kind}
        return (
            cls(fitted, asked)
            if asked.is_unique and (len(kinds) == 1 or kinds <= set("iuf"))
            else None
        )

    @property
    def _direction(self) -> int:
        return 1 if self.fitted[1] > self.fitted[0] else -1

    @property
    def is_even(self) -> bool:
        """Whether the fitted steps are all alike. Numbers such as 202312 are dates, and jump."""
        fitted = self.fitted
        if fitted.dtype.kind in "iu" and re.fullmatch(r"(19|20)\d\d(\d\d){1,2}", str(fitted[0])):
            return False
        shares = np.asarray((fitted[1:] - fitted[:-1]) / (fitted[1] - fitted[0]))
        return bool(np.abs(shares - 1).max() <= _ROUNDING)

    def goes_on(self, places: np.ndarray) -> bool:
        """Whether the new steps are the next ones of an even clock, with none left out."""
        steps = (self.asked[places < 0] - self.fitted[-1]) / (self.fitted[1] - self.fitted[0])
        return self.is_even and np.allclose(np.sort(steps), np.arange(len(steps)) + 1, _ROUNDING)

    def positions(self) -> np.ndarray:
        """The position of each asked number among the fitted ones, but for rounding, or -1."""
        tolerance = _ROUNDING * np.abs(np.diff(self.fitted)).min()
        return self.fitted.astype(float).get_indexer(self.asked, "nearest", tolerance=tolerance)

    def are_later(self, places: np.ndarray) -> bool:
        """Whether all of the new steps come after the last fitted one."""
        new, last = self.asked[places < 0], self.fitted[-1]
        return bool((new > last if self._direction > 0 else new < last).all())

    def joined(self, places: np.ndarray, is_read: bool, may_insert: bool) -> Entries:
        """The fitted steps and the new ones, in the order of time.

        Args:
            places: The fitted position of each asked step, or -1.
            is_read: Whether the model reads the times. A long interval is then one step.
            may_insert: Whether nothing was fitted at each step, as for the times of an ODE.
        """
        new, count = self.asked[places < 0], len(self.fitted)
        if self.are_later(places):
            steps = None if is_read or new.empty else self._steps_to(new)
            ranks = new.argsort()[:: self._direction].argsort()
            return Entries.joined(places, count, ranks if steps is None else steps - 1)
        first = new.min() if self._direction > 0 else new.max()
        if not may_insert or (first < self.fitted[0]) == (self._direction > 0):
            raise UnknownError(
                "Each step of the model follows from those before it, so new steps must come after "
                f"the last fitted one, {self.fitted[-1]}, and {first} does not. {HOW_TO_SAY}"
            )
        if places[0] == 0 and is_monotone(self.asked):  # another grid from the same start
            return Entries(places, places, is_whole=True)
        appended = Entries.joined(places, count)
        order = self.fitted.append(new).argsort()[:: self._direction]
        chosen = np.arange(len(order)) if appended.chosen is None else appended.chosen
        return Entries(places, appended.working[order], order.argsort()[chosen])

    def _steps_to(self, times: Any) -> np.ndarray | None:
        """How many steps after the last fitted one each time is. None if the steps are uneven."""
        import pandas as pd

        fitted = self.fitted
        step = (fitted[-1] - fitted[0]) / (len(fitted) - 1)
        steps = np.asarray((times - fitted[-1]) / step)
        calendar = pd.infer_freq(fitted) if fitted.dtype.kind == "M" and len(fitted) > 2 else None
        if not (calendar or self.is_even):
            return None
        if steps.max() > MAX_SKIPPED_STEPS:
            raise UnknownError(
                f"The new steps reach {steps.max():,.0f} steps past the fitted ones, and each "
                f"would have to be drawn. The limit is {MAX_SKIPPED_STEPS:,}."
            )
        if calendar:  # such as months, or working days
            steps = pd.date_range(fitted[-1], times[steps.argmax()], freq=calendar).get_indexer(
                times
            )
        if (is_off := (steps < 0.5) | (np.abs(steps - steps.round()) > _ROUNDING * steps)).any():
            raise UnknownError(
                f"The fitted steps are {calendar or step} apart, and {times[is_off][0]} is not a "
                "whole number of them after the last. The model has no step there."
            )
        return steps.round().astype(int)
