"""What a user may ask of nested sampling."""

from __future__ import annotations

from dataclasses import dataclass

from probgraph.core.runtime.devices import Devices
from probgraph.inference.options import flag, integer, positive, settle

FEWEST_PER_RUN = 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `nested_sample` that the engine reads, checked when they are made."""

    live_points: int | None = None
    runs: int = 4
    target_error: float | None = None
    target_ess: float | None = None
    max_calls: int | None = None
    max_seconds: float | None = None
    importance: bool = True
    seed: int | None = None
    threads: int | None = None
    devices: Devices | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("runs", "live_points", "threads"):
            settle(self, name, integer)
        fewest = FEWEST_PER_RUN * self.runs
        settle(self, "max_calls", integer, fewest)
        settle(self, "seed", integer, 0)
        for name in ("target_error", "target_ess", "max_seconds"):
            settle(self, name, positive)
        for name in ("importance", "progress"):
            settle(self, name, flag)
        if self.live_points is not None and self.live_points < fewest:
            raise ValueError(
                f"live_points must be at least {fewest}, which is {FEWEST_PER_RUN} for each of "
                f"the {self.runs} runs, not {self.live_points}"
            )
