"""The group `task`, but for training."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from probgraph.experiments.errors import ConfigError, check_at_least, check_choice
from probgraph.models.epidemics.calendar import MOST_DAYS


@dataclass
class Fit:
    """Sample the posterior, then summarise, plot and report it."""

    choice: ClassVar[str] = "fit"

    interval: float

    def __post_init__(self) -> None:
        if not 0 < self.interval < 1:
            raise ConfigError("task.interval", f"must be between 0 and 1, not {self.interval}.")


@dataclass
class Forecast(Fit):
    """Fit, and run the fitted model on."""

    choice = "forecast"

    days: int
    scenario: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_days(self.days)
        factors = self.scenario.values() if isinstance(self.scenario, dict) else [self.scenario]
        if not all(type(x) in (int, float) and 0 <= x < math.inf for x in factors):
            raise ConfigError(
                "task.scenario",
                f"must be a factor of 0 or more, or such factors by date, not {self.scenario}.",
            )


@dataclass
class Compare(Fit):
    """Fit several models to the same data, and rank them."""

    choice = "compare"

    models: list[Any]
    methods: list[str]
    nested: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        for method in self.methods or [None]:  # type: ignore[list-item]
            check_choice("task.methods", method, ("loo", "evidence"))


@dataclass
class Simulate:
    """Draw parameters from the priors, and data given them."""

    choice: ClassVar[str] = "simulate"

    draws: int
    days: int | None

    def __post_init__(self) -> None:
        check_at_least("task.draws", self.draws, 1)
        if self.days is not None:
            _check_days(self.days)


@dataclass
class Calibrate:
    """Check the model's inference on data simulated from it."""

    choice: ClassVar[str] = "calibrate"

    simulations: int
    level: float


def _check_days(days: int) -> None:
    if not 1 <= days <= MOST_DAYS:
        raise ConfigError("task.days", f"must be from 1 to {MOST_DAYS:,}, not {days}.")
