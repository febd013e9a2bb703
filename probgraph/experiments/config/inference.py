"""The groups `inference` and `hosts`: the arguments of each sampler, and of `join_hosts`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import probgraph as pg
from probgraph.experiments.config.errors import ConfigError, blame_arguments
from probgraph.experiments.config.nodes import builtin_values, keys_of


@dataclass
class InferenceConfig:
    choice: ClassVar[str]
    function: ClassVar[str]  # by name, since a sampler is imported at its first use

    def run(
        self, model: pg.Model, seed: int, checkpoint: Path | None, group: str = "inference"
    ) -> Any:
        """Sample. `group` is where these keys are in the config."""
        sampler, options = getattr(pg, self.function), dataclasses.asdict(self)
        with blame_arguments(keys_of(group, self)):
            return sampler(model, seed=seed, checkpoint=checkpoint, **options)

    def posterior(self, model: pg.Model, seed: int, checkpoint: Path | None = None) -> Any:
        """Sample for ArviZ, with no pointwise terms. Ctrl-C ends the task."""
        off = {key: False for key in ("log_likelihood", "progress") if hasattr(self, key)}
        result = dataclasses.replace(self, **off).run(model, seed, checkpoint)
        is_nested = self.choice == "nested"
        if result.stopped == "interrupted" if is_nested else result.attrs.get("interrupted"):
            raise KeyboardInterrupt
        return result.to_arviz() if is_nested else result

    def shortened(self) -> InferenceConfig:
        """The same with few and short chains, which do for the quantiles of a past forecast."""
        own = dataclasses.asdict(self)
        is_grouped = own.get("sampler") == "chees" or own.get("superchains") or own.get("devices")
        most = {"draws": 150} | ({} if is_grouped else {"chains": 2})
        return dataclasses.replace(self, **{k: min(own[k], most[k]) for k in most.keys() & own})

    def is_default(self) -> bool:
        default = builtin_values("inference/nuts")
        own = dataclasses.asdict(self) | {"progress": default["progress"]}
        return own.items() <= default.items()


@dataclass
class NutsConfig(InferenceConfig):
    choice, function = "nuts", "sample"

    sampler: str
    draws: int
    chains: int
    warmup: int | None
    target_accept: float
    max_tree_depth: int
    metric: str
    log_likelihood: bool
    threads: int | None
    chain_method: str
    devices: int | str | None
    split: str
    dtype: str
    superchains: int | None
    progress: bool


@dataclass
class NestedConfig(InferenceConfig):
    choice, function = "nested", "nested_sample"

    live_points: int | None
    runs: int
    target_error: float | None
    target_ess: float | None
    max_calls: int | None
    max_seconds: float | None
    importance: bool
    threads: int | None
    devices: int | str | None
    progress: bool


@dataclass
class ParticlesConfig(InferenceConfig):
    choice, function = "particles", "particle_mcmc"

    draws: int
    chains: int
    warmup: int | None
    particles: int | None
    thin: int | None
    threads: int | None
    devices: int | str | None
    progress: bool


# The group `hosts`, which is no part of a run's saved config


@dataclass
class SingleConfig:
    """One process."""

    choice: ClassVar[str] = "single"

    def join(self) -> None:
        pass


@dataclass
class SlurmConfig:
    """The tasks of a step of `srun`."""

    choice: ClassVar[str] = "slurm"

    coordinator: str | None
    listen: str | None
    local_devices: list[int] | None
    timeout: float
    join_timeout: float

    def join(self) -> None:
        with blame_arguments(keys_of("hosts", self)):
            pg.join_hosts(**dataclasses.asdict(self))


@dataclass
class ManualConfig(SlurmConfig):
    """Processes that are each told their place."""

    choice = "manual"

    processes: int
    index: int | None

    def __post_init__(self) -> None:
        if self.index is None:
            raise ConfigError("hosts.index", "give each process its own, counting from 0.")
