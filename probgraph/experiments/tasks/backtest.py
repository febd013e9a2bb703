"""The backtest task: forecast from past dates, and score that beside a flat baseline."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import pandas as pd

from probgraph import models
from probgraph.experiments.config import notes
from probgraph.experiments.config.errors import blame_arguments
from probgraph.experiments.config.forecasters import ForecasterConfig
from probgraph.experiments.config.problems import Observations, hash_values, print_heading
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.report import judge_skill
from probgraph.experiments.tables import writing
from probgraph.experiments.tasks.refits import ModelForecaster
from probgraph.experiments.tasks.runs import Run, Stats
from probgraph.models import Backtest, CountTable
from probgraph.models.surveillance.backtest import Forecaster, choose_origins


def backtest(experiment: Experiment, run: Run) -> Stats:
    forecaster: Forecaster
    if isinstance(experiment.model, ForecasterConfig):
        table = begin_forecaster(experiment, run)[1]
        forecaster = _own_forecaster(experiment)
    else:
        problem = experiment.problem()
        forecaster = ModelForecaster.of(experiment, problem)
        table = forecaster.table
        run.begin(problem.files, problem.data_hash())
        problem.print_heading()
    steps = -(-experiment.task.days // table.every)
    with blame_arguments({"dates": "task.dates"}):
        result = _score(experiment, forecaster, table, steps, experiment.task.dates)
    stats = _write(result, run)
    for by in "horizon", "place":
        if len(part := result.summary(by)) > 1:
            print(f"By {by}:\n{writing.as_text(part)}\n")
    verdict = judge_skill(result, subject="model")
    print(f"{writing.as_text(result.summary())}\n\n{verdict}\n", flush=True)
    return stats


def begin_forecaster(experiment: Experiment, run: Run) -> tuple[Observations, CountTable]:
    """Read the data of a model that forecasts a whole table, and record the run's inputs."""
    data = experiment.observations()
    table = experiment.model.table_of(data)
    assert data is not None
    run.begin(data.files, hash_values([table.counts.to_numpy()]))
    remarks = list(notes.about_table(data))
    if not experiment.model.use_inference and not experiment.inference.is_default():
        remarks.append("This model reads the keys of inference only with model.use_inference=true.")
    print_heading(f"{experiment.model.name}: {data.title}", data, remarks)
    return data, table


def short_backtest(
    experiment: Experiment,
    forecaster: ModelForecaster | None,
    table: CountTable,
    steps: int,
    run: Run,
) -> tuple[Backtest | None, Stats]:
    """The few past forecasts that go with a forecast, from short chains.

    If they cannot be made, it says why, and the forecast stands as untested.
    """
    if not (dates := experiment.task.backtests):
        return None, {}
    experiment = dataclasses.replace(experiment, inference=experiment.inference.shortened())
    refit = dataclasses.replace(forecaster, experiment=experiment) if forecaster else None
    try:
        with warnings.catch_warnings(action="ignore"):  # short chains would always give some
            result = _score(experiment, refit or _own_forecaster(experiment), table, steps, dates)
    except (ValueError, FloatingPointError) as error:
        print(f"No backtest was made. {error}\n", flush=True)
        return None, {}
    return result, _write(result, run)


def _own_forecaster(experiment: Experiment) -> Forecaster:
    fit = functools.partial(experiment.inference.posterior, seed=experiment.seed)
    return functools.partial(
        experiment.model.forecast, fit=fit if experiment.model.use_inference else None
    )


def _score(
    experiment: Experiment, forecaster: Forecaster, table: CountTable, steps: int, dates: Any
) -> Backtest:
    if origins := choose_origins(table, steps, dates):
        listed = ", ".join(f"{origin:%Y-%m-%d}" for origin in origins)
        print(f"Backtest: forecasting from {listed}", flush=True)
    is_final = experiment.data.kind == "prevalence" or not experiment.drop_incomplete
    truth = table.counts if is_final else None
    return models.backtest(forecaster, table, steps, dates=dates, truth=truth, seed=experiment.seed)


def _write(result: Backtest, run: Run) -> Stats:
    writing.write_csv(result.scores, run.output("backtest.csv"), index=False)
    parts = {by or "all": result.summary(by) for by in (None, "horizon", "place")}
    writing.write_csv(pd.concat(parts, names=["by", "group"]), run.output("skill.csv"))
    names = "relative_wis", "coverage_50", "coverage_90"
    return {f"backtest_{name}": getattr(result, name) for name in names}
