"""The fit task: sample a posterior, and leave the results in the run folder."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import probgraph as pg
from probgraph.experiments.schema import Experiment, Nested

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("probgraph")

_TOO_FAST = "Rates too fast for model.steps_per_day=%d are rejected, and count as "


def fit(experiment: Experiment, folder: Path) -> None:
    """Write `posterior.nc`, `summary.csv` and `fit.png`, and print the parameters' summary."""
    model = experiment.model.build(experiment.data)
    print(f"{experiment.model.name} model: {experiment.data.title}", flush=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pg.SamplingWarning)
        result = experiment.inference.run(model, experiment.seed)
    texts = [str(warning.message) for warning in caught]
    report: Callable[..., list[str]]
    report = _report_evidence if isinstance(experiment.inference, Nested) else _report_chains
    *names, last = report(result, texts, experiment, folder)
    print(f"Wrote {', '.join(names)} and {last} to {folder}")


def _report_chains(idata: Any, texts: list[str], experiment: Experiment, folder: Path) -> list[str]:
    if idata["sample_stats"]["diverging"].any():
        texts.append(
            _TOO_FAST % experiment.model.steps_per_day + "divergences. "
            "If a higher inference.target_accept does not remove them, take more steps."
        )
    idata.to_netcdf(str(folder / "posterior.nc"), engine="h5netcdf")
    return ["posterior.nc", *_report(idata, pg.summary(idata), texts, experiment, folder)]


def _report_evidence(
    result: pg.NestedResult, texts: list[str], experiment: Experiment, folder: Path
) -> list[str]:
    result.save(folder / "nested.npz")
    print(f"\n{result}", flush=True)
    if result.n_nans and result.warnings:
        texts.append(
            _TOO_FAST % experiment.model.steps_per_day + "NaN. "
            "If the posterior comes near them, take more steps."
        )
    idata = result.to_arviz()
    idata.to_netcdf(str(folder / "posterior.nc"), engine="h5netcdf")
    names = _report(idata, result.summary(), texts, experiment, folder)

    from matplotlib.figure import Figure

    result.plot_run(figure=Figure(dpi=150)).savefig(folder / "run.png")
    parameters = list(experiment.model.priors)
    result.plot_corner(parameters, figure=Figure(dpi=150)).savefig(folder / "corner.png")
    return ["nested.npz", "posterior.nc", *names, "run.png", "corner.png"]


def _report(
    idata: Any, table: pd.DataFrame, texts: list[str], experiment: Experiment, folder: Path
) -> list[str]:
    """What every kind of inference leaves. Each of these functions gives the files it wrote."""
    table.to_csv(folder / "summary.csv", index_label="variable")
    scalars = table[~table.index.str.endswith("]")]
    print(f"\n{scalars.to_string(float_format=_format)}\n", flush=True)
    for text in texts:
        log.warning("%s", text)

    # Imported only now, so that help and mistakes in the config are answered at once.
    from probgraph.experiments.plots import plot_fit

    plot_fit(idata, experiment).savefig(folder / "fit.png")
    return ["summary.csv", "fit.png"]


def _format(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3f}"
