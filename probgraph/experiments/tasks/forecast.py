"""The forecast task: fit, forecast under a scenario, and score any held-out days."""

from __future__ import annotations

import pandas as pd

from probgraph import models
from probgraph.experiments.config.errors import ConfigError, blame_key
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.tables import writing
from probgraph.experiments.tasks.fit import ModelFit, save_netcdf
from probgraph.experiments.tasks.runs import Run, Stats, leader_only
from probgraph.models import Epidemic

_QUANTILES = {0.05: "q5", 0.25: "q25", 0.5: "median", 0.75: "q75", 0.95: "q95"}


def forecast(experiment: Experiment, run: Run) -> Stats:
    problem, task = experiment.problem(), experiment.task
    model = problem.model
    if not isinstance(model, Epidemic):
        raise ConfigError("model", "task=forecast needs one from probgraph.models.epidemic.")
    every = max(series.every for series in model.series)
    days = max(every * -(-task.days // every), problem.held_out_days())  # whole totals
    _check_dates(task.scenario, model, days)
    run.begin(problem.files, problem.data_hash())
    fitting = ModelFit(experiment, problem, run)
    fitting.sample()
    return _write_forecast(fitting, model, days) or {}


@leader_only
def _write_forecast(fitting: ModelFit, model: Epidemic, days: int) -> Stats:
    experiment, problem, run = fitting.experiment, fitting.problem, fitting.run
    task = experiment.task
    ahead = models.forecast(
        model, fitting.idata, days, scenario=task.scenario, seed=experiment.seed
    )
    save_netcdf(ahead.idata, run.output("forecast.nc"))
    tables = {x.name: ahead.quantiles(x.name, list(_QUANTILES)) for x in model.series}
    table = pd.concat(tables, names=["series"]).rename(columns=_QUANTILES).rename_axis(columns=None)
    writing.write_csv(table, run.output("forecast.csv"))
    print(f"{writing.as_text(table)}\n", flush=True)
    stats = {"forecast_final_size": float(ahead["final_size"].median())}
    if held_out := problem.held_out():
        scores = ahead.score(held_out).rename_axis("series")
        writing.write_csv(scores, run.output("scores.csv"))
        print(f"On the held-out days:\n{writing.as_text(scores)}\n", flush=True)
        stats |= {name: float(x) for name, x in scores.iloc[0].drop("n").items()}
    scenario = {} if task.scenario == 1 else {"Scenario": f"transmission times {task.scenario}"}
    fitting.write_plots_and_report(ahead, **scenario)
    return stats | fitting.stats


def _check_dates(scenario: object, model: Epidemic, days: int) -> None:
    """Check the scenario's dates before the fit, so that a mistyped one shows at once."""
    calendar = model.calendar
    for day in scenario if isinstance(scenario, dict) else ():
        with blame_key("task.scenario"):
            if not 0 <= calendar.position(day) < calendar.days + days:
                last = calendar.name(calendar.days + days - 1)
                raise ValueError(f"{day} is not from {calendar.name(0)} to {last}.")
