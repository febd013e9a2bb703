"""The type of every config key. The values are in `conf/`.

Each type's `choice` names the built-in file that has a value for every one of its keys.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from probgraph import models
from probgraph.experiments.config import (
    candidates,
    epidemics,
    forecasters,
    hydra_versions,
    inference,
    nodes,
    tasks,
)
from probgraph.experiments.config.custom import CustomConfig
from probgraph.experiments.config.data import CountsConfig, CsvConfig
from probgraph.experiments.config.errors import ConfigError, check_at_least
from probgraph.experiments.config.formula import FormulaConfig
from probgraph.experiments.config.problems import Observations, Problem

GROUPS: dict[str, tuple[Any, ...]] = {
    "task": (
        tasks.FitConfig,
        tasks.CompareConfig,
        tasks.ForecastConfig,
        tasks.BacktestConfig,
        tasks.SimulateConfig,
        tasks.CalibrateConfig,
        tasks.TrainConfig,
    ),
    "model": (
        epidemics.SirConfig,
        epidemics.SeirConfig,
        epidemics.SeirdConfig,
        forecasters.PooledConfig,
        forecasters.RenewalConfig,
        FormulaConfig,
        CustomConfig,
        tasks.CartpoleConfig,
        tasks.CharactersConfig,
    ),
    "data": (CsvConfig, CountsConfig),
    "inference": (inference.NutsConfig, inference.NestedConfig, inference.ParticlesConfig),
}
HOSTS = inference.SingleConfig, inference.ManualConfig, inference.SlurmConfig
_OPTIONAL = "data", "inference"
# The kinds of inference that each task can use. The others use none.
_INFERENCE: dict[type, tuple[Any, ...]] = {
    tasks.FitConfig: GROUPS["inference"],
    tasks.ForecastConfig: GROUPS["inference"],
    tasks.BacktestConfig: GROUPS["inference"],
    tasks.CompareConfig: (inference.NutsConfig,),
    tasks.CalibrateConfig: (inference.NutsConfig, inference.ParticlesConfig),
}


@dataclass(kw_only=True)
class Experiment:
    """A whole config. Each group's choice brings its own type."""

    task: Any
    model: Any
    data: Any = None
    inference: Any = None
    hosts: Any
    seed: int
    checkpoint: bool
    report: bool
    drop_incomplete: bool
    resume: str | None

    def __post_init__(self) -> None:
        check_at_least("seed", self.seed, 0)
        task, trains = f"task={self.task.choice}", isinstance(self.task, tasks.TrainConfig)
        if isinstance(self.model, tasks.CartpoleConfig | tasks.CharactersConfig) != trains:
            raise ConfigError("model", f"this one needs task={'fit' if trains else 'train'}.")
        if trains and self.data is not None:
            raise ConfigError("data", f"{task} takes none.")
        if isinstance(self.model, forecasters.ForecasterConfig):
            self._check_forecaster()
        if isinstance(self.model, FormulaConfig) and self.task.choice in ("forecast", "backtest"):
            raise ConfigError("model", f"{task} needs a model of counts by date, not a formula.")
        is_local = self.task.choice in ("simulate", "calibrate", "backtest")
        if is_local and not isinstance(self.hosts, inference.SingleConfig):
            raise ConfigError("hosts", f"{task} runs in one process.")
        usable = _INFERENCE.get(type(self.task), ())
        if not isinstance(self.inference, usable or type(None)):
            wanted = " or ".join(x.choice for x in usable) or "none"
            raise ConfigError("inference", f"{task} takes {wanted}.")
        if isinstance(self.model, epidemics.EpidemicConfig) and self.inference is not None:
            self.model.check_inference(type(self.inference))

    def _check_forecaster(self) -> None:
        model = f"model={self.model.choice}"
        if self.task.choice not in ("forecast", "backtest"):
            raise ConfigError("model", f"{model} needs task=forecast or task=backtest.")
        if getattr(self.task, "scenario", 1) != 1:
            raise ConfigError("task.scenario", f"{model} takes none. Add model=seir.")
        if not isinstance(self.hosts, inference.SingleConfig):
            raise ConfigError("hosts", f"{model} runs in one process.")

    def _missing(self) -> list[str]:
        """Requests for what the model needs, which join those about the data in one message."""
        if isinstance(self.model, epidemics.EpidemicConfig) and self.data.population is None:
            return [epidemics.ASK_POPULATION]
        if isinstance(self.model, forecasters.RenewalConfig) and self.model.generation_time is None:
            return [forecasters.ASK_GENERATION_TIME]
        return []

    def observations(self) -> Observations | None:
        """The counts by date, unless every model is a formula, which reads its own columns."""
        is_comparison = isinstance(self.task, tasks.CompareConfig)
        kinds = {x["base"] for x in self.task.models} if is_comparison else {self.model.choice}
        if self.data is None or kinds == {FormulaConfig.choice}:
            return None
        data: Observations = self.data.load(self._missing())
        is_fitted = self.task.choice not in ("simulate", "calibrate")
        has_nowcast = isinstance(self.model, forecasters.ForecasterConfig)
        return self.without_incomplete(data) if is_fitted and not has_nowcast else data

    def without_incomplete(self, data: Observations) -> Observations:
        """The data for a model that takes its counts as final. Their `table` stays as it is."""
        if not (self.drop_incomplete and data.kind == "incidence" and data.table):
            return data
        flags = models.incomplete_counts(data.table).reindex(data.counts.index, fill_value=False)
        counts = data.counts.mask(flags.to_numpy().reshape(data.counts.shape))
        counts.attrs = data.counts.attrs
        return dataclasses.replace(data, counts=counts)

    def problem(self, data: Observations | None = None) -> Problem:
        """The model of these data, or else of the config's."""
        problem = self.build(self.model, data or self.observations())
        self.check_data_used([problem])
        return problem

    def build(self, model: Any, data: Observations | None) -> Problem:
        """What the config of a model makes of these counts, or a formula's of the table."""
        problem: Problem = model.build(self.data if isinstance(model, FormulaConfig) else data)
        return problem

    def check_data_used(self, problems: Iterable[Problem]) -> None:
        if isinstance(self.data, CsvConfig) and not any("data.path" in x.files for x in problems):
            raise ConfigError("data", "the model's function has no argument `data` to take them.")


def register() -> None:
    """Offer each type to the files in `conf/`, as `<name>_schema`."""
    for schema in Experiment, *HOSTS, *(x for schemas in GROUPS.values() for x in schemas):
        name = schema.__name__.removesuffix("Config").lower()
        hydra_versions.store(f"{name}_schema", nodes.typed_node(schema))
    hydra_versions.store("shared_settings", nodes.open_mapping())
    OmegaConf.register_new_resolver("default_model", _default_model, replace=True)


def _default_model(task: str | None, data: str | None) -> str:
    """A task or data of the user's own has the default of the built-in one that it builds on."""
    named = {"task": task, "data": data}
    if any(x and not (nodes.FOLDER / group / f"{x}.yaml").is_file() for group, x in named.items()):
        overrides = [f"{group}={x}" for group, x in named.items() if x]
        with contextlib.suppress(HydraException):  # the composition under way reports it
            named = choices(hydra.compose("config", [*overrides, "model=seir"]))
    return forecasters.default_model(named["task"], named["data"])


def load(config: DictConfig) -> Experiment:
    """Complete the config in place, so that it needs no other file, and give it as objects."""
    if OmegaConf.get_type(config) is not Experiment:
        raise ValueError("A whole config of your own must start with 'defaults: [config, _self_]'.")
    nodes.check_keys(config)
    is_comparison = OmegaConf.get_type(config, "task") is tasks.CompareConfig
    for group, schemas in (GROUPS | {"hosts": HOSTS}).items():
        found = OmegaConf.get_type(config, group)
        if group == "model" and is_comparison:
            if found is not dict:
                raise ConfigError("model", "task=compare takes task.models=[...] in its place.")
        elif found not in schemas and (config[group] is not None or group not in _OPTIONAL):
            example = f"'defaults: [{schemas[0].choice}, _self_]'"
            raise ConfigError(group, f"its file must build on one of ours, as by {example}.")
        nodes.make_paths_absolute(config[group])
    if is_comparison:
        config.task.models = candidates.expand_models(config.task.models, config.model)
    return cast(Experiment, OmegaConf.to_object(config))


def choices(config: DictConfig) -> dict[str, str | None]:
    """For each group, the built-in file of the type that it has."""
    return {x: getattr(OmegaConf.get_type(config, x), "choice", None) for x in GROUPS}
