"""The `probgraph` command: a Hydra application over `conf/`."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

import probgraph as pg
from probgraph.core.runtime import processes
from probgraph.experiments.cli import hosts, resuming, sweeps
from probgraph.experiments.config import errors, hydra_versions, nodes, schema
from probgraph.experiments.config.arguments import Arguments
from probgraph.experiments.config.inference import SingleConfig
from probgraph.experiments.tasks.runs import RECORD, Run, WorkerRun, migrate

log = logging.getLogger("probgraph")


def main(task: str | None = None) -> None:
    """Run what the command line asks for. A failure prints one message and exits non-zero.

    Args:
        task: The task to run unless the command line names another.
    """
    schema.register()
    show_traceback, typed = os.environ.get(errors.FULL_ERROR) == "1", sys.argv[1:]

    def application(config: DictConfig) -> None:
        is_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
        # A failure is caught here too, since Hydra would add a line of its own to it.
        with (sweeps.record_job if is_sweep else errors.errors_as_messages)(show_traceback):
            _run(config, is_sweep)

    with errors.errors_as_messages(show_traceback):
        if typed == ["info"]:
            from probgraph.experiments.cli.info import describe

            print(describe())
            return
        arguments = Arguments.parse([f"task={task}", *typed] if task else typed)
        arguments, directory = resuming.prepare(arguments)
        sys.argv[1:] = arguments.words
        try:
            with contextlib.chdir(directory), sweeps.finish_if_launcher_fails():
                hydra_versions.run(application, nodes.FOLDER)
        finally:
            sys.argv[1:] = typed


def _run(config: DictConfig, is_sweep: bool) -> None:
    job = HydraConfig.get()
    nodes.refuse_shadowed_configs(job.runtime.config_sources)
    hosts.default_to_all_devices(config)
    migrate(folder := Path(job.runtime.output_dir), config)
    experiment = schema.load(config)
    if is_sweep and not isinstance(experiment.hosts, SingleConfig):
        raise errors.ConfigError("hosts", "a sweep's jobs are spread by hydra/launcher instead.")
    # Imported only now, so that help and mistakes in the config are answered at once.
    name = experiment.task.choice
    task = getattr(importlib.import_module(f"probgraph.experiments.tasks.{name}"), name)
    if not processes.is_leader():
        with hosts.silence_workers():
            task(experiment, WorkerRun(folder, config, []))
        return
    try:
        with Run(folder, config, list(job.overrides.task)) as run, _log_warnings():
            run.results = task(experiment, run)
    except KeyboardInterrupt:
        if (folder / RECORD).exists():
            whole = Path(job.runtime.cwd, job.sweep.dir) if is_sweep else folder
            print(f"To go on: probgraph {shlex.quote(f'resume={whole}')}")
        raise
    print(f"Wrote {', '.join(run.written())} to {folder}")


@contextlib.contextmanager
def _log_warnings() -> Iterator[None]:
    """Send warnings to the terminal and the log as plain sentences, without their source lines."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", pg.SamplingWarning)
        warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
        yield
