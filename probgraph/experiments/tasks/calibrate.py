"""The calibrate task: simulation-based calibration of the model and its sampler."""

from __future__ import annotations

import dataclasses
from typing import Any

import pandas as pd

import probgraph as pg
from probgraph.experiments.config import nodes
from probgraph.experiments.config.errors import ConfigError, blame_arguments
from probgraph.experiments.config.inference import InferenceConfig
from probgraph.experiments.config.nodes import keys_of
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.tables import writing
from probgraph.experiments.tasks import plots
from probgraph.experiments.tasks.runs import Run, Stats
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Latent

_VECTORIZED_KEYS = "chain_method", "devices", "split", "dtype", "superchains"


def calibrate(experiment: Experiment, run: Run) -> Stats:
    problem, task = experiment.problem(), experiment.task
    options = dataclasses.asdict(task) | _sampler_options(experiment.inference)
    run.begin(problem.files, problem.data_hash())
    problem.print_heading()
    names = [x.name for x in variables_of(problem.model, Latent) if not _is_path(x)]
    with blame_arguments(keys_of("task", task) | keys_of("inference", experiment.inference)):
        found = pg.calibrate(
            problem.model, seed=experiment.seed, var_names=names or None, **options
        )

    fitted = [k for k in range(found.simulations) if k not in found.failures]
    ranks = pd.DataFrame(found.ranks, pd.Index(fitted, name="simulation"))
    writing.write_csv(ranks, run.output("ranks.csv"))
    plots.save(found.plot(), run.output("calibration.png"))
    print(f"\n{found}\n", flush=True)
    if found.simulations < task.simulations:
        raise KeyboardInterrupt
    counts = {"failures": len(found.failures), "doubts": len(found.doubts)}
    return {"verdict": found.verdict, "p_value": float(found.p_value), **counts}


def _sampler_options(inference: InferenceConfig) -> dict[str, Any]:
    options, usual = (
        dataclasses.asdict(inference),
        nodes.builtin_values(f"inference/{inference.choice}"),
    )
    options.pop("log_likelihood", None)  # it is always ranked
    vectorized = [x for x in _VECTORIZED_KEYS if x in options and options.pop(x) != usual[x]]
    if options.get("sampler") == "chees":
        vectorized.append("sampler")
    if vectorized:
        key = f"inference.{vectorized[0]}"
        raise ConfigError(key, "task=calibrate runs its short fits on threads.")
    return options


def _is_path(latent: Latent) -> bool:
    """Whether a latent is a path, whose many entries would leave the test little power."""
    return isinstance(latent.distribution, pg.MarkovProcess)
