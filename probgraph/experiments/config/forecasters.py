"""The forecasters of surveillance counts in the group `model`, and which model is the default."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from probgraph import models
from probgraph.experiments.config.epidemics import parse_prior
from probgraph.experiments.config.errors import ConfigError, blame_arguments, blame_key
from probgraph.experiments.config.nodes import keys_of
from probgraph.experiments.config.problems import Observations

ASK_GENERATION_TIME = (
    "Set model.generation_time to the days from one infection to the next, as in "
    '"model.generation_time={mean:3,sd:1.5}". R follows from it, and counts cannot show it.'
)


def default_model(task: str | None, data: str | None) -> str:
    """The choice of `model` if none is named, given the built-in choices of `task` and `data`."""
    return "pooled" if task in ("forecast", "backtest") and data == "csv" else "seir"


@dataclass
class ForecasterConfig:
    """A model that forecasts a whole table of new cases, and has its own way to be fitted."""

    choice: ClassVar[str]
    name: ClassVar[str]

    use_inference: bool

    def forecast(
        self, table: models.CountTable, steps: int, **options: Any
    ) -> models.CountForecast:
        raise NotImplementedError

    def table_of(self, data: Observations | None) -> models.CountTable:
        """The table to forecast, unless the data are for another model."""
        model = f"model={self.choice}"
        if data is None:
            raise ConfigError("data", f"{model} needs counts, such as data=csv.")
        if data.kind != "incidence":
            raise ConfigError(
                "data.kind", f"{model} forecasts new cases. For prevalence, add model=seir."
            )
        if data.deaths is not None:
            raise ConfigError("data.deaths_column", "only model=seird has deaths.")
        if data.table is None:
            raise ConfigError("data", f"{model} needs counts with dates. Or add model=seir.")
        return data.table


@dataclass
class PooledConfig(ForecasterConfig):
    choice, name = "pooled", "Pooled regression"

    def forecast(
        self, table: models.CountTable, steps: int, **options: Any
    ) -> models.CountForecast:
        return models.forecast_counts(table, steps, **options)


@dataclass
class RenewalConfig(ForecasterConfig):
    choice, name = "renewal", "Renewal model"

    generation_time: Any
    delay: Any

    def forecast(
        self, table: models.CountTable, steps: int, **options: Any
    ) -> models.CountForecast:
        for name, days in ("generation_time", self.generation_time), ("delay", self.delay):
            with blame_key(f"model.{name}"):
                options[name] = parse_prior(days) if isinstance(days, str) else days
        with blame_arguments(keys_of("model", self)):
            return models.forecast_renewal(table, steps, **options)
