"""The fit task: sample a posterior, and leave the results in the run folder."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path

import probgraph as pg
from probgraph.experiments.schema import Experiment

log = logging.getLogger("probgraph")


def fit(experiment: Experiment, folder: Path) -> None:
    """Write `posterior.nc`, `summary.csv` and `fit.png`, and print the parameters' summary."""
    model = experiment.model.build(experiment.data)
    print(f"{experiment.model.name} model: {experiment.data.title}", flush=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pg.SamplingWarning)
        idata = experiment.inference.run(model, experiment.seed)
    idata.to_netcdf(str(folder / "posterior.nc"), engine="h5netcdf")

    # Imported only now, so that help and mistakes in the config are answered at once.
    from probgraph.experiments.plots import plot_fit
    from probgraph.inference.results import summary

    table = summary(idata)
    table.to_csv(folder / "summary.csv", index_label="variable")
    scalars = table[~table.index.str.endswith("]")]
    print(f"\n{scalars.to_string(float_format=_format)}\n", flush=True)

    for warning in caught:
        log.warning("%s", warning.message)
    if idata["sample_stats"]["diverging"].any():
        log.warning(
            "Rates too fast for model.steps_per_day=%d are rejected, and count as divergences. "
            "If a higher inference.target_accept does not remove them, take more steps.",
            experiment.model.steps_per_day,
        )

    plot_fit(idata, experiment).savefig(folder / "fit.png")
    print(f"Wrote posterior.nc, summary.csv and fit.png to {folder}")


def _format(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3f}"
