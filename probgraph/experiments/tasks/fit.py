"""The fit task: sample a posterior, then summarise, plot and report it."""

from __future__ import annotations

import dataclasses
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import probgraph as pg
from probgraph import models
from probgraph.core.runtime.archive import write_atomically
from probgraph.experiments.config import notes
from probgraph.experiments.config.problems import Problem, is_auxiliary
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.tables import writing
from probgraph.experiments.tasks import comparison
from probgraph.experiments.tasks.runs import Run, Stats, leader_only
from probgraph.inference.results import inference_data
from probgraph.models import Epidemic
from probgraph.ppl.spec.model_spec import outcomes, variables_of
from probgraph.ppl.spec.variables import Deterministic, Latent

log = logging.getLogger("probgraph")

_MAX_ROWS, _MAX_MEANS, _MAX_IN_CORNER = 30, 20, 8
_MAX_DIAGNOSED = 30
# Beyond this many pointwise terms, LOO takes only some of the draws, but no fewer than these.
_MAX_TERMS, _MIN_LOO_DRAWS = 50_000_000, 400


def fit(experiment: Experiment, run: Run) -> Stats:
    problem = experiment.problem()
    run.begin(problem.files, problem.data_hash())
    fitting = ModelFit(experiment, problem, run)
    fitting.sample()
    fitting.write_plots_and_report()
    return fitting.stats


@dataclass
class ModelFit:
    """One model's fit, whose files are written as soon as each is known.

    Attributes:
        within: The subfolder of the run that they go in.
        result: What the sampler returned.
        idata: The same for ArviZ.
        stats: What has been found so far.
    """

    experiment: Experiment
    problem: Problem
    run: Run
    within: str = "."

    def __post_init__(self) -> None:
        self.result: Any = None
        self.idata: Any = None
        self.stats: Stats = {}
        self.problem.print_heading()

    def sample(self) -> None:
        """Run the config's inference, and write `posterior.nc` and `summary.csv`."""
        experiment = self.experiment
        if experiment.inference.choice == "nested":
            self.find_evidence(experiment.inference, "inference")
            return
        checkpoint = self.run.checkpoint(f"{self.within}/checkpoint.npz")
        config, step = experiment.inference, self._loo_step()
        if step > 1:
            config = dataclasses.replace(config, log_likelihood=False)
        self._keep_chains(config.run(self.problem.model, experiment.seed, checkpoint), step)

    def _loo_step(self) -> int:
        """How far apart the draws for LOO must be for their terms to fit in memory."""
        config = self.experiment.inference
        if not getattr(config, "log_likelihood", False):
            return 1
        rows = sum(math.prod(x.shape) for x in outcomes(self.problem.model))
        draws = config.chains * config.draws
        return min(math.ceil(rows * draws / _MAX_TERMS), draws // _MIN_LOO_DRAWS)

    @leader_only
    def _keep_chains(self, idata: Any, loo_step: int) -> None:
        self.result = self.idata = idata
        save_netcdf(idata, self.output("posterior.nc"))
        if idata.attrs.get("interrupted"):
            raise KeyboardInterrupt
        table = self._summarise(summary(self.problem.model, idata))
        self.stats |= {"r_hat": table["r_hat"].max(), "ess_bulk": table["ess_bulk"].min()}
        if (
            diverging := inference_data.group_arrays(idata, "sample_stats").get("diverging")
        ) is not None:
            self.stats["divergences"] = int(diverging.sum())
        if "log_evidence_error" in idata.attrs:
            self.stats |= {x: idata.attrs[x] for x in ("log_evidence", "log_evidence_error")}
        if loo_step > 1:
            print(f"LOO takes one draw in {loo_step}, to save memory.\n", flush=True)
            fewer = idata.isel(draw=slice(None, None, loo_step))
            self._cross_validate(pg.compute_log_likelihood(self.problem.model, fewer))
        elif inference_data.group_arrays(idata, "log_likelihood"):
            self._cross_validate(idata)

    def find_evidence(self, nested: Any, group: str) -> None:
        """Run nested sampling, whose posterior is the fit's unless that has one already."""
        checkpoint = self.run.checkpoint(f"{self.within}/checkpoint-nested.npz")
        self._keep_nested(nested.run(self.problem.model, self.experiment.seed, checkpoint, group))

    @leader_only
    def _keep_nested(self, result: Any) -> None:
        result.save(self.output(comparison.NESTED_FILE))
        if result.stopped == "interrupted":
            raise KeyboardInterrupt
        print(f"\n{result}", flush=True)
        self.stats |= {x: getattr(result, x) for x in ("log_evidence", "log_evidence_error")}
        if self.result is None:
            self.result, self.idata = result, result.to_arviz()
            save_netcdf(self.idata, self.output("posterior.nc"))
            self._summarise(result.summary())

        from probgraph.experiments.tasks import plots

        plots.save(result.plot_run(), self.output("run.png"))
        if names := [x.name for x in variables_of(self.problem.model, Latent) if not x.shape]:
            plots.save(result.plot_corner(names[:_MAX_IN_CORNER]), self.output("corner.png"))

    @leader_only
    def write_plots_and_report(
        self,
        ahead: models.Forecast | models.CountForecast | None = None,
        backtest: models.Backtest | None = None,
        **facts: str,
    ) -> None:
        """Write `fit.png` and `report.html`. Held-out days are shown even with no forecast."""
        from probgraph.experiments.report.simulations import replicate_counts
        from probgraph.experiments.tasks import plots

        experiment, problem, model = self.experiment, self.problem, self.problem.model
        if isinstance(model, Epidemic) and not isinstance(ahead, models.CountForecast):
            if ahead is None and (days := problem.held_out_days()):
                ahead = models.forecast(model, self.idata, days, seed=experiment.seed)
            shown = ahead or replicate_counts(model, self.idata, experiment.seed)
            figure = plots.outbreak(problem, shown, experiment.task.interval)
        else:
            drawn = inference_data.group_arrays(self.idata, "posterior")
            wanted = {name: x for name, x in drawn.items() if not is_auxiliary(model, name)}
            figure = plots.marginals(problem.title, wanted)
        plots.save(figure, self.output("fit.png"))
        if not experiment.report:
            return

        from probgraph.experiments.report import write_report

        print("Checking the fit and writing its report, which report=false skips", flush=True)
        facts = (problem.data.facts() if problem.data else {}) | problem.facts | facts
        facts |= {f"Note {k}": note for k, note in enumerate(problem.notes, 1)}
        options: dict[str, Any] = {"title": problem.title, "facts": facts, "seed": experiment.seed}
        path = self.output("report.html")
        verdict = write_report(
            model, self.result, path, forecast=ahead, backtest=backtest, **options
        )
        print(f"{verdict}\n", flush=True)

    def output(self, name: str) -> Path:
        return self.run.output(f"{self.within}/{name}")

    def _summarise(self, table: pd.DataFrame) -> pd.DataFrame:
        """Save the summary, and print its first rows: scalars first, and no daily values."""
        writing.write_csv(table.rename_axis("variable"), self.output("summary.csv"))
        is_scalar = table.index.isin(list(self.problem.model))
        scalars = table[is_scalar]
        shown = scalars if self.problem.is_epidemic else pd.concat([scalars, table[~is_scalar]])
        shown = shown[[not is_auxiliary(self.problem.model, label) for label in shown.index]]
        rest = len(shown) - _MAX_ROWS
        more = f"\n{rest} more rows are in summary.csv" if rest > 0 else ""
        print(f"\n{writing.as_text(shown[:_MAX_ROWS])}{more}\n", flush=True)
        if self.problem.is_epidemic:
            for note in notes.about_peak(inference_data.group_arrays(self.idata, "posterior")):
                print(f"Note: {note}\n", flush=True)
        self.stats |= {f"mean {k}": x for k, x in shown["mean"][:_MAX_MEANS].items()}
        return table

    def _cross_validate(self, idata: Any) -> None:
        try:
            points, stats = comparison.loo(idata)
        except ValueError as error:  # such as too few draws, which must not cost the rest
            log.warning("LOO could not be computed: %s", error)
            return
        writing.write_csv(points, self.output(comparison.LOO_FILE))
        self.stats |= stats


def summary(model: pg.Model, idata: Any) -> pd.DataFrame:
    """`pg.summary`, without diagnostics for long deterministics such as a year's compartments.

    Their diagnostics would take longer than the sampling, and its warnings cover them already.
    """
    posterior, tables = inference_data.group_arrays(idata, "posterior"), []
    long = {
        x.name for x in variables_of(model, Deterministic) if math.prod(x.shape) > _MAX_DIAGNOSED
    }
    for name in (name for name in posterior if name in long):
        draws = inference_data.scalars(posterior[name])
        draws = draws.reshape(len(draws), -1)
        with np.errstate(invalid="ignore"):
            cuts = np.quantile(draws, [inference_data.TAIL, 0.5, 1 - inference_data.TAIL], axis=1)
            columns = np.column_stack([draws.mean(axis=1), draws.std(axis=1, ddof=1), *cuts])
        tables.append(pd.DataFrame(columns, inference_data.labels(posterior[name])))
    full = pg.summary(idata, [name for name in posterior if name not in long])
    return pd.concat([full, *(x.set_axis(full.columns[:5], axis=1) for x in tables)])


def save_netcdf(idata: Any, path: Path) -> None:
    with write_atomically(path) as file:
        idata.to_netcdf(file.name, engine="h5netcdf")
