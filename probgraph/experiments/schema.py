"""The type of every config key. The values are in `conf/`."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, cast

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

import probgraph as pg
from probgraph import models
from probgraph.experiments.errors import ConfigError, unknown_key
from probgraph.experiments.learners import Cartpole, Characters, Train
from probgraph.experiments.priors import parse_prior


@dataclass
class Counts:
    """The number of people who are infectious on each of a run of days."""

    title: str
    label: str
    population: int
    start_date: str | None
    counts: list[int]

    def __post_init__(self) -> None:
        with _blaming("data.start_date"):
            self.dates()

    def dates(self) -> list[datetime.date] | None:
        if self.start_date is None:
            return None
        try:
            first = datetime.datetime.strptime(self.start_date, "%Y-%m-%d").date()
        except ValueError:
            raise ValueError(f"{self.start_date!r} is not a date such as 1978-01-22.") from None
        return [first + datetime.timedelta(days) for days in range(len(self.counts))]


@dataclass
class Epidemic:
    """The arguments of one of the epidemic models."""

    name: ClassVar[str]
    factory: ClassVar[Callable[..., pg.Model]]

    priors: dict[str, str]
    initial_infectious: float
    steps_per_day: int

    def build(self, data: Counts) -> pg.Model:
        priors = {}
        for name, text in self.priors.items():
            with _blaming(f"model.priors.{name}"):
                priors[name] = parse_prior(text)
        keys = {f"priors[{name!r}]": f"model.priors.{name}" for name in priors}
        with _blaming_arguments(keys | _keys_of("model", self) | _keys_of("data", data)):
            return type(self).factory(
                data.counts,
                population=data.population,
                priors=priors,
                initial_infectious=self.initial_infectious,
                steps_per_day=self.steps_per_day,
            )


@dataclass
class Sir(Epidemic):
    name = "SIR"
    factory = models.sir


@dataclass
class Seir(Epidemic):
    name = "SEIR"
    factory = models.seir


@dataclass
class Nuts:
    """The arguments of `pg.sample`."""

    draws: int
    chains: int
    warmup: int | None
    target_accept: float
    max_tree_depth: int
    progress: bool

    def run(self, model: pg.Model, seed: int) -> Any:
        with _blaming_arguments(_keys_of("inference", self) | {"seed": "seed"}):
            return pg.sample(model, seed=seed, **dataclasses.asdict(self))


@dataclass
class Nested:
    """The arguments of `pg.nested_sample`."""

    live_points: int | None
    runs: int
    target_error: float | None
    target_ess: float | None
    max_calls: int | None
    max_seconds: float | None
    importance: bool
    progress: bool

    def run(self, model: pg.Model, seed: int) -> pg.NestedResult:
        with _blaming_arguments(_keys_of("inference", self) | {"seed": "seed"}):
            return pg.nested_sample(model, seed=seed, **dataclasses.asdict(self))


@dataclass
class Fit:
    """Sample the posterior, then summarise and plot it."""

    interval: float

    def __post_init__(self) -> None:
        if not 0 < self.interval < 1:
            raise ConfigError("task.interval", f"must be between 0 and 1, not {self.interval}.")


@dataclass(kw_only=True)
class Experiment:
    """A whole config. Each group's choice brings its own type."""

    task: Any
    model: Any
    data: Any = None
    inference: Any = None
    seed: int

    def __post_init__(self) -> None:
        is_fit = isinstance(self.task, Fit)
        if isinstance(self.model, Cartpole | Characters) == is_fit:
            raise ConfigError("model", f"this one needs task={'train' if is_fit else 'fit'}.")
        for group in "data", "inference":
            if (getattr(self, group) is None) == is_fit:
                raise ConfigError(group, "task=fit needs it, and task=train takes none.")


def register() -> None:
    """Offer each type to the files in `conf/`, as `<name>_schema`."""
    for schema in Experiment, Fit, Sir, Seir, Counts, Nuts, Nested, Train, Cartpole, Characters:
        ConfigStore.instance().store(f"{schema.__name__.lower()}_schema", schema)


def load(config: DictConfig) -> Experiment:
    """The config as checked Python objects."""
    _check_keys(config)
    return cast(Experiment, OmegaConf.to_object(config))


def _check_keys(config: DictConfig, prefix: str = "") -> None:
    """Refuse keys that were added with `+` or removed with `~`, which the types let through."""
    schema = OmegaConf.get_type(config)
    if not dataclasses.is_dataclass(schema):
        return
    expected = [prefix + field.name for field in dataclasses.fields(schema)]
    found = {f"{prefix}{name!s}": value for name, value in config.items_ex(resolve=False)}
    for key, value in found.items():
        if key not in expected:
            raise ValueError(unknown_key(key, expected))
        if isinstance(value, DictConfig):
            _check_keys(value, f"{key}.")
    for key in expected:
        if key not in found:
            raise ConfigError(key, "it cannot be removed.")


def _keys_of(group: str, config: Any) -> dict[str, str]:
    return {field.name: f"{group}.{field.name}" for field in dataclasses.fields(config)}


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ConfigError(key, error) from error


@contextmanager
def _blaming_arguments(keys: dict[str, str]) -> Iterator[None]:
    """Name the config key in the library's own checks, whose messages start with the argument."""
    try:
        yield
    except (TypeError, ValueError) as error:
        argument, _, problem = str(error).partition(" ")
        if argument in keys:
            raise ConfigError(keys[argument], problem) from error
        raise
