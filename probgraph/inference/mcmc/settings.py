"""What a user may ask of a run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

SAMPLERS = ("nuts", "hmc", "chees", "slice")
METRICS = ("auto", "diagonal", "low_rank", "dense", "unit")
_FREE = ("draws", "threads", "progress")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of a run, checked when they are made.

    Attributes:
        sampler: The method.
        draws: Draws kept from each chain.
        chains: The number of chains.
        warmup: Warm-up draws per chain. `None` stops once metric and step size have settled.
        seed: Fixes every draw. `None` takes fresh entropy.
        target_accept: The mean acceptance rate to aim for; higher means smaller steps.
        max_tree_depth: A draw takes fewer than `2**max_tree_depth` leapfrog steps.
        step_size: A number fixes the step, which is then neither adapted nor jittered.
        leapfrog_steps: The steps in a draw of static HMC. `None` takes a random number.
        metric: The form of the mass matrix. `"auto"` chooses it from the warm-up.
        threads: The most chains to run at once. `None` uses every available core.
        progress: Whether to show a progress bar.
    """

    sampler: str = "nuts"
    draws: int = 1000
    chains: int = 4
    warmup: int | None = None
    seed: int | None = None
    target_accept: float = 0.8
    max_tree_depth: int = 10
    step_size: float | None = None
    leapfrog_steps: int | None = None
    metric: str = "auto"
    threads: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        self._check_integer("draws", 1)
        self._check_integer("chains", 1)
        self._check_integer("max_tree_depth", 1, 30)
        for name, least in (("warmup", 0), ("seed", 0), ("threads", 1)):
            if getattr(self, name) is not None:
                self._check_integer(name, least)
        self._check_positive("target_accept", below=1)
        if self.step_size is not None:
            self._check_positive("step_size", below=math.inf)
        if self.leapfrog_steps is not None:
            self._check_integer("leapfrog_steps", 1, 2**self.max_tree_depth - 1)
        check_choice("metric", self.metric, METRICS)
        check_choice("sampler", self.sampler, SAMPLERS)
        self._refuse_unused()
        if self.progress not in (True, False):
            raise TypeError(f"progress must be True or False, not {self.progress!r}")

    @property
    def uses_gradient(self) -> bool:
        return self.sampler != "slice"

    def fixed(self) -> dict[str, Any]:
        """The options that decide each draw, which a resumed run may not change."""
        return {name: x for name, x in vars(self).items() if name not in _FREE}

    def _refuse_unused(self) -> None:
        unused = [] if self.sampler == "hmc" else ["leapfrog_steps"]
        unused += [] if self.uses_gradient else ["target_accept", "max_tree_depth", "step_size"]
        for name in unused:
            if getattr(self, name) != getattr(Settings, name):
                raise ValueError(f"{name} has no meaning for sampler={self.sampler!r}")
        if self.metric == "low_rank" and not self.uses_gradient:
            raise ValueError("metric='low_rank' needs gradients, which sampler='slice' lacks")

    def _check_integer(self, name: str, least: int, most: float = math.inf) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if not least <= int(value) <= most:
            span = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"{name} must be {span}, not {value}")
        object.__setattr__(self, name, int(value))

    def _check_positive(self, name: str, below: float) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        if not 0 < float(value) < below:
            span = "positive and finite" if below == math.inf else f"above 0 and below {below}"
            raise ValueError(f"{name} must be {span}, not {value}")
        object.__setattr__(self, name, float(value))
