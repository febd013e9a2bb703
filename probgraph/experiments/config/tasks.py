"""The group `task`: the keys of each task, and of the networks that `task=train` takes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from probgraph.experiments.config.errors import ConfigError, check_at_least, check_choice
from probgraph.models.epidemics.calendar import MAX_DAYS


@dataclass
class FitConfig:
    """Sample the posterior, then summarise, plot and report it."""

    choice: ClassVar[str] = "fit"

    interval: float

    def __post_init__(self) -> None:
        if not 0 < self.interval < 1:
            raise ConfigError("task.interval", f"must be between 0 and 1, not {self.interval}.")


@dataclass
class ForecastConfig(FitConfig):
    """Fit, and run the fitted model on."""

    choice = "forecast"

    days: int
    scenario: Any
    backtests: int
    target: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_days(self.days)
        check_at_least("task.backtests", self.backtests, 0)
        factors = self.scenario.values() if isinstance(self.scenario, dict) else [self.scenario]
        if not all(type(x) in (int, float) and 0 <= x < math.inf for x in factors):
            raise ConfigError(
                "task.scenario",
                f"must be a factor of 0 or more, or such factors by date, not {self.scenario}.",
            )


@dataclass
class BacktestConfig:
    """Forecast from past dates, and score those forecasts beside a flat baseline."""

    choice: ClassVar[str] = "backtest"

    days: int
    dates: Any

    def __post_init__(self) -> None:
        _check_days(self.days)
        is_list = isinstance(self.dates, list) and all(isinstance(x, str) for x in self.dates)
        if not (is_list or type(self.dates) is int):
            raise ConfigError("task.dates", "must be a number, or dates such as [2025-01-04].")


@dataclass
class CompareConfig(FitConfig):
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
class SimulateConfig:
    """Draw parameters from the priors, and data given them."""

    choice: ClassVar[str] = "simulate"

    draws: int
    days: int | None

    def __post_init__(self) -> None:
        check_at_least("task.draws", self.draws, 1)
        if self.days is not None:
            _check_days(self.days)


@dataclass
class CalibrateConfig:
    """Check the model's inference on data simulated from it."""

    choice: ClassVar[str] = "calibrate"

    simulations: int
    level: float


def _check_days(days: int) -> None:
    if not 1 <= days <= MAX_DAYS:
        raise ConfigError("task.days", f"must be from 1 to {MAX_DAYS:,}, not {days}.")


# Training, and the networks in the group `model`


@dataclass
class TrainConfig:
    """Train a network, then record and plot its history."""

    choice: ClassVar[str] = "train"

    steps: int
    learning_rate: float
    evaluate_every: int
    checkpoint_every: int
    devices: int | str | None
    progress: bool

    def __post_init__(self) -> None:
        _check_numbers("task", self, positive=["learning_rate"])


@dataclass
class CartpoleConfig:
    """The arguments of an actor-learner on the cart-pole."""

    choice: ClassVar[str] = "cartpole"

    goal: float
    frames: int
    width: int
    actors: int
    unroll: int
    lag: int
    discount: float
    reward_scale: float
    entropy_cost: float

    def __post_init__(self) -> None:
        _check_numbers("model", self, positive=["reward_scale"], shares=["discount"])


@dataclass
class CharactersConfig:
    """The arguments of a character-level language model, and its text."""

    choice: ClassVar[str] = "characters"
    paths: ClassVar[tuple[str, ...]] = ("path",)

    path: str | None
    held_out: float
    most_held_out: int
    patience: int
    context: int
    batch_size: int
    width: int
    heads: int
    layers: int
    dropout: float

    def __post_init__(self) -> None:
        _check_numbers("model", self, positive=["held_out"], shares=["held_out", "dropout"])
        if self.width % self.heads:
            raise ConfigError("model.heads", f"must divide model.width, which is {self.width}.")


def _check_numbers(
    group: str, config: Any, positive: Sequence[str], shares: Sequence[str] = ()
) -> None:
    """Every integer is a count, and every float is finite and at least 0. A share is below 1."""
    for name, value in dataclasses.asdict(config).items():
        if type(value) is int and value < 1:
            raise ConfigError(f"{group}.{name}", f"must be at least 1, not {value}.")
        if type(value) is float:
            least = "above 0" if name in positive else "at least 0"
            limit, most = (1, "below 1") if name in shares else (math.inf, "finite")
            if not 0 <= value < limit or (value == 0 and name in positive):
                raise ConfigError(f"{group}.{name}", f"must be {least} and {most}, not {value}.")
