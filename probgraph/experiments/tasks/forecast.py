"""The forecast task: fit, forecast, score a few past forecasts, and give a verdict on them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import pandas as pd
import xarray as xr

from probgraph import models
from probgraph.experiments.config.errors import ConfigError, blame_key
from probgraph.experiments.config.forecasters import ForecasterConfig
from probgraph.experiments.config.problems import Observations, Problem
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.report import describe_outlook, judge_skill, write_report
from probgraph.experiments.tables import writing
from probgraph.experiments.tasks import forecast_tables
from probgraph.experiments.tasks.backtest import begin_forecaster, short_backtest
from probgraph.experiments.tasks.fit import ModelFit, save_netcdf
from probgraph.experiments.tasks.forecast_tables import QUANTILES
from probgraph.experiments.tasks.refits import ModelForecaster, NoForecastError
from probgraph.experiments.tasks.runs import Run, Stats, leader_only
from probgraph.models import Backtest, CountForecast, CountTable, Epidemic

_MAX_ROWS = 40


def forecast(experiment: Experiment, run: Run) -> Stats:
    if isinstance(experiment.model, ForecasterConfig):
        return _forecast_table(experiment, run)
    problem = experiment.problem()
    prepare = _prepare_epidemic if problem.is_epidemic else _prepare_own_model
    finish = prepare(experiment, problem)
    run.begin(problem.files, problem.data_hash())
    fitting = ModelFit(experiment, problem, run)
    fitting.sample()
    return (finish(fitting) or {}) | fitting.stats


# The forecasters of a whole table


def _forecast_table(experiment: Experiment, run: Run) -> Stats:
    config, seed = experiment.model, experiment.seed
    data, table = begin_forecaster(experiment, run)
    steps, fit = _steps(experiment, data, table), None
    if config.use_inference:
        fit = functools.partial(
            experiment.inference.posterior, seed=seed, checkpoint=run.checkpoint()
        )
    ahead = config.forecast(table, steps, seed=seed, fit=fit)
    if ahead.idata is not None:
        save_netcdf(ahead.idata, run.output("posterior.nc"))
    stats = _write_counts(ahead, experiment, data, run)
    record, skill = short_backtest(experiment, None, table, steps, run)
    if experiment.report:
        print("Writing the report, which report=false skips", flush=True)
        verdict = write_report(
            ahead.model,
            ahead.idata,
            run.output("report.html"),
            title=data.title,
            facts={"Model": config.name} | data.facts(),
            forecast=ahead,
            backtest=record,
            seed=seed,
        )
        print(f"{verdict}\n", flush=True)
    else:
        _print_skill(record)
    return stats | skill


# Epidemics, which also have scenarios, groups and several series


def _prepare_epidemic(
    experiment: Experiment, problem: Problem
) -> Callable[[ModelFit], Stats | None]:
    """Check the scenario's dates before the fit, so that a mistyped one shows at once."""
    model, task = problem.model, experiment.task
    assert isinstance(model, Epidemic)
    every, calendar = max(series.every for series in model.series), model.calendar
    days = max(every * -(-task.days // every), problem.held_out_days())  # whole totals
    for day in task.scenario if isinstance(task.scenario, dict) else ():
        with blame_key("task.scenario"):
            if not 0 <= calendar.position(day) < calendar.days + days:
                last = calendar.name(calendar.days + days - 1)
                raise ValueError(f"{day} is not from {calendar.name(0)} to {last}.")
    return functools.partial(_forecast_epidemic, model=model, days=days)


@leader_only
def _forecast_epidemic(fitting: ModelFit, model: Epidemic, days: int) -> Stats:
    experiment, problem, run = fitting.experiment, fitting.problem, fitting.run
    task = experiment.task
    ahead = models.forecast(
        model, fitting.idata, days, scenario=task.scenario, seed=experiment.seed
    )
    save_netcdf(ahead.idata, run.output("forecast.nc"))
    tables = {x.name: ahead.quantiles(x.name, list(QUANTILES)) for x in model.series}
    table = pd.concat(tables, names=["series"]).rename(columns=QUANTILES).rename_axis(columns=None)
    _write_quantiles(table, run)
    stats = {"forecast_final_size": float(ahead["final_size"].median())}
    if held_out := problem.held_out():
        stats |= _write_scores(ahead.score(held_out), run)
    try:
        forecaster = ModelForecaster.of(experiment, problem)
    except NoForecastError as error:
        print(f"No backtest was made, and no hub.csv. {error}\n", flush=True)
        record = None
    else:
        steps = days // forecaster.table.every
        counts = forecaster.counts_in(ahead.idata, model, steps, forecaster.data)
        _write_hub_and_nowcast(counts, experiment, forecaster.data, run)
        record, skill = short_backtest(experiment, forecaster, counts.table, steps, run)
        stats |= skill
    scenario = {} if task.scenario == 1 else {"Scenario": f"transmission times {task.scenario}"}
    fitting.write_plots_and_report(ahead, record, **scenario)
    if not experiment.report:
        _print_skill(record)
    return stats


# Any other model of a user's


def _prepare_own_model(
    experiment: Experiment, problem: Problem
) -> Callable[[ModelFit], Stats | None]:
    """Check before the fit that the model can be given later dates."""
    if experiment.task.scenario != 1:
        raise ConfigError("task.scenario", "only an epidemic model has a transmission to scale.")
    forecaster = ModelForecaster.of(experiment, problem)
    steps = _steps(experiment, forecaster.data, forecaster.table)
    forecaster.new_inputs(problem.model, steps, forecaster.data)
    return functools.partial(_forecast_own_model, forecaster=forecaster, steps=steps)


@leader_only
def _forecast_own_model(fitting: ModelFit, forecaster: ModelForecaster, steps: int) -> Stats:
    experiment, run = fitting.experiment, fitting.run
    ahead = forecaster.predict(fitting.problem.model, fitting.idata, steps, forecaster.data)
    if experiment.drop_incomplete and forecaster.data.table:
        ahead = dataclasses.replace(
            ahead, nowcast=models.nowcast(ahead.table, seed=experiment.seed)
        )
    stats = _write_counts(ahead, experiment, forecaster.data, run)
    record, skill = short_backtest(experiment, forecaster, ahead.table, steps, run)
    fitting.write_plots_and_report(ahead, record)
    if not experiment.report:
        _print_skill(record)
    return stats | skill


# What is written and printed


def _steps(experiment: Experiment, data: Observations, table: CountTable) -> int:
    """The periods to forecast, which reach to the last held-out count."""
    ends = [x.index[-1] for x in data.held_out.values()]
    days = max([experiment.task.days, *((end - table.counts.index[-1]).days for end in ends)])
    return int(-(-days // table.every))


def _write_counts(
    ahead: CountForecast, experiment: Experiment, data: Observations, run: Run
) -> Stats:
    """Write all that a forecast holds, and score any held-out counts."""
    arrays = {"counts": ahead.draws, "nowcast": ahead.nowcast, "r_t": ahead.r_t}
    groups = {k: x.to_dataset(name=k) for k, x in arrays.items() if x is not None}
    save_netcdf(xr.DataTree.from_dict(groups), run.output("forecast.nc"))
    _write_quantiles(forecast_tables.quantiles(ahead.draws), run)
    _write_hub_and_nowcast(ahead, experiment, data, run)
    if ahead.r_t is not None:
        writing.write_csv(forecast_tables.quantiles(ahead.r_t), run.output("r_t.csv"))
    if ahead.growth_rate is not None:
        writing.write_csv(forecast_tables.trend(ahead), run.output("trend.csv"))
    print(f"{describe_outlook(ahead)}\n", flush=True)
    if "counts" not in data.held_out:
        return {}
    later = data.held_out_table or CountTable.of(data.held_out["counts"], every=data.every)
    return _write_scores(forecast_tables.scores(ahead, later), run)


def _write_quantiles(table: pd.DataFrame, run: Run) -> None:
    writing.write_csv(table, run.output("forecast.csv"))
    rest = len(table) - _MAX_ROWS
    more = f"\n{rest} more rows are in forecast.csv" if rest > 0 else ""
    print(f"\n{writing.as_text(table[:_MAX_ROWS])}{more}\n", flush=True)


def _write_hub_and_nowcast(
    ahead: CountForecast, experiment: Experiment, data: Observations, run: Run
) -> None:
    table = ahead.table
    period = {1: "day", 7: "wk"}.get(table.every, f"{table.every} day")
    kind = "inc" if data.kind == "incidence" else "prev"
    rows = forecast_tables.hub(ahead, experiment.task.target or f"{period} {kind} {data.label}")
    writing.write_csv(rows, run.output("hub.csv"), index=False)
    draws = ahead.nowcast
    if draws is None and table.snapshots:
        draws = models.nowcast(table, seed=experiment.seed)
    if draws is not None:
        nowcast = forecast_tables.quantiles(draws)
        nowcast.insert(0, "reported", table.counts.unstack().reindex(nowcast.index))
        writing.write_csv(nowcast, run.output("nowcast.csv"))


def _write_scores(scores: pd.DataFrame, run: Run) -> Stats:
    writing.write_csv(scores.rename_axis("series"), run.output("scores.csv"))
    print(f"On the held-out days:\n{writing.as_text(scores)}\n", flush=True)
    return {name: float(x) for name, x in scores.iloc[0].drop("n").items()}


def _print_skill(record: Backtest | None) -> None:
    print(f"{judge_skill(record)}\n", flush=True)
