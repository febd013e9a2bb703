"""The simulate task: parameters from the priors, and data given them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

import probgraph as pg
from probgraph.experiments.config.errors import ConfigError
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.tables import writing
from probgraph.experiments.tasks import plots
from probgraph.experiments.tasks.fit import save_netcdf
from probgraph.experiments.tasks.runs import Run, Stats
from probgraph.inference.results import inference_data
from probgraph.models import Epidemic

if TYPE_CHECKING:
    import xarray as xr


def simulate(experiment: Experiment, run: Run) -> Stats:
    task, data = experiment.task, experiment.observations()
    problem = experiment.problem(data and data.blank(task.days))
    if task.days and not problem.data:
        raise ConfigError("task.days", "only a model that takes `data` has days.")
    run.begin(problem.files, None)  # no observed value plays any part
    problem.print_heading()

    model = problem.model
    idata = pg.sample_prior(model, task.draws, seed=experiment.seed)
    save_netcdf(idata, run.output("simulations.nc"))
    prior, simulated = (
        inference_data.group_arrays(idata, x) for x in ("prior", "prior_predictive")
    )
    scalars = pd.DataFrame({name: x.values[0] for name, x in prior.items() if x.ndim == 2})
    writing.write_csv(scalars.rename_axis("simulation"), run.output("parameters.csv"))
    if not scalars.empty:
        spread = scalars.astype(float).quantile([0.05, 0.5, 0.95])
        print(f"\n{writing.as_text(spread.set_axis(['q5', 'median', 'q95']).T)}\n")

    if isinstance(model, Epidemic) and all(x.ndim == 3 for x in simulated.values()):
        counts = {x.key or "count": x.on_report_days(simulated[x.name]) for x in model.series}
        first = pd.DataFrame({name: x[0, 0].to_series() for name, x in counts.items()})
        first = first.astype("Int64").rename_axis("day" if model.calendar.start is None else "date")
        figure = plots.simulations(problem.title, counts)
    else:
        first, figure = _as_rows(simulated), plots.marginals(problem.title, simulated | prior)
    writing.write_csv(first, run.output("simulated.csv"))
    plots.save(figure, run.output("simulations.png"))
    return {f"mean {name}": float(x.mean()) for name, x in scalars.items()}


def _as_rows(variables: Mapping[str, xr.DataArray]) -> pd.DataFrame:
    """The first draw, with a row for each scalar."""
    rows = [
        row
        for x in variables.values()
        for row in zip(inference_data.labels(x), inference_data.scalars(x))
    ]
    index = pd.Index([label for label, _ in rows], name="variable")
    return pd.DataFrame({"value": [draws[0, 0] for _, draws in rows]}, index)
