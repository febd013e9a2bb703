"""The group `hosts`: the arguments of `join_hosts`. They are no part of a run's saved config."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import probgraph as pg
from probgraph.experiments.errors import ConfigError, blaming_arguments
from probgraph.experiments.schema.nodes import keys_of


@dataclass
class Single:
    """One process."""

    choice: ClassVar[str] = "single"

    def join(self) -> None:
        pass


@dataclass
class Slurm:
    """The tasks of a step of `srun`."""

    choice: ClassVar[str] = "slurm"

    coordinator: str | None
    listen: str | None
    local_devices: list[int] | None
    timeout: float
    join_timeout: float

    def join(self) -> None:
        with blaming_arguments(keys_of("hosts", self)):
            pg.join_hosts(**dataclasses.asdict(self))


@dataclass
class Manual(Slurm):
    """Processes that are each told their place."""

    choice = "manual"

    processes: int
    index: int | None

    def __post_init__(self) -> None:
        if self.index is None:
            raise ConfigError("hosts.index", "give each process its own, counting from 0.")
