"""The options of an MCMC run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from probgraph.inference.options import check_field, choice, flag, integer, positive

SAMPLERS = ("nuts", "hmc", "chees", "slice", "tempering", "numpyro")
METRICS = ("auto", "diagonal", "low_rank", "dense", "unit")
_MAY_CHANGE_ON_RESUME = ("draws", "threads", "progress")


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
        max_tree_depth: A draw takes fewer than `2**max_tree_depth` steps, before any are halved.
        step_size: A number fixes the step, which is then not adapted, jittered or halved.
        leapfrog_steps: The steps in a draw of static HMC. `None` takes a random number.
        metric: The form of the mass matrix. `"auto"` chooses it from the warm-up.
        mode_starts: The points from which to look for other modes. `None` is 64, or fewer for a
            very large model.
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
    mode_starts: int | None = None
    threads: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_field(self, "sampler", choice, SAMPLERS)
        check_field(self, "metric", choice, METRICS)
        for name in ("draws", "chains", "threads"):
            check_field(self, name, integer)
        for name in ("warmup", "seed", "mode_starts"):
            check_field(self, name, integer, 0)
        check_field(self, "max_tree_depth", integer, 1, 30)
        check_field(self, "leapfrog_steps", integer, 1, 2**self.max_tree_depth - 1)
        check_field(self, "target_accept", positive, 1)
        check_field(self, "step_size", positive)
        check_field(self, "progress", flag)
        self._refuse_unused()

    @property
    def uses_gradient(self) -> bool:
        return self.sampler != "slice"

    def fixed(self) -> dict[str, Any]:
        """The options that decide each draw, which a resumed run may not change."""
        return {name: x for name, x in vars(self).items() if name not in _MAY_CHANGE_ON_RESUME}

    def _refuse_unused(self) -> None:
        unused = [] if self.sampler == "hmc" else ["leapfrog_steps"]
        unused += [] if self.uses_gradient else ["target_accept", "max_tree_depth", "step_size"]
        unused += ["step_size"] if self.sampler == "tempering" else []  # each rung has its own
        unused += ["mode_starts"] if self.sampler in ("slice", "numpyro") else []
        for name in unused:
            if getattr(self, name) != getattr(Settings, name):
                raise ValueError(f"{name} has no meaning for sampler={self.sampler!r}")
        if self.metric == "low_rank" and not self.uses_gradient:
            raise ValueError("metric='low_rank' needs gradients, which sampler='slice' lacks")
