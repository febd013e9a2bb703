"""What a user may ask of nested sampling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from probgraph.core.devices import Devices
from probgraph.inference import mcmc

FEWEST_PER_RUN = 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of nested sampling, checked when they are made.

    Attributes:
        live_points: Live points in all, shared among the runs. `None` chooses by the dimension.
        runs: The number of independent runs, which are compared and then merged.
        target_error: Go on until the error of the log evidence is no more than this.
        target_ess: Go on until the weighted points have at least this effective sample size.
        max_calls: Stop rather than call the likelihood more often than this.
        max_seconds: Stop after about this long, compilation included.
        importance: Whether to finish with the importance stage.
        seed: Fixes every point. `None` takes fresh entropy.
        threads: The most runs to advance at once. `None` uses every available core.
        devices: Where to vectorise the walks. `None` does so only on an accelerator.
        progress: Whether to show a progress bar.
    """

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
        own: Any = self  # the checks of `pg.sample` need only the attributes
        mcmc.Settings._check_integer(own, "runs", 1)
        fewest = FEWEST_PER_RUN * self.runs
        for name, least in (("live_points", 1), ("max_calls", fewest), ("seed", 0), ("threads", 1)):
            if getattr(self, name) is not None:
                mcmc.Settings._check_integer(own, name, least)
        for name in ("target_error", "target_ess", "max_seconds"):
            if getattr(self, name) is not None:
                mcmc.Settings._check_positive(own, name, below=math.inf)
        for name in ("importance", "progress"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.live_points is not None and self.live_points < fewest:
            raise ValueError(
                f"live_points must be at least {fewest}, which is {FEWEST_PER_RUN} for each of "
                f"the {self.runs} runs, not {self.live_points}"
            )
