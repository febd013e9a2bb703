"""HostsCallback the processes of a run on several hosts, as the config group `hosts` asks."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from typing import Any

import hydra
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from probgraph.core.runtime import processes
from probgraph.experiments.config import errors, hydra_versions, nodes, schema
from probgraph.experiments.config.arguments import Arguments, literal_override


class HostsCallback(Callback):
    """Joins the other processes before Hydra makes a folder or a log, so workers make none."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with errors.exit_on_error():  # Hydra would make an error a warning
            _join(config)
        if not processes.is_leader():
            with read_write(own := config.hydra):
                own.run.dir, own.output_subdir = os.curdir, None
                own.job_logging = {"version": 1, "root": {"level": "CRITICAL"}}


def join_early(arguments: Arguments) -> None:
    """Join as the command line says, before the leader alone reads the config of a run."""
    overrides = [x for x in arguments.overrides if x.lstrip("+~").startswith(("hosts=", "hosts."))]
    if not overrides:
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    if folder := parser.parse_known_args(arguments.flags)[0].config_dir:
        quoted = literal_override("", f"file://{os.path.abspath(folder)}").removeprefix("=")
        overrides.append(f"hydra.searchpath=[{quoted}]")
    with hydra_versions.initialize(nodes.FOLDER):
        config = hydra.compose("config", overrides)
    _join(config)


def _join(config: DictConfig) -> None:
    """Join as `hosts` says. A config of the wrong form is left for `schema.load` to explain."""
    if OmegaConf.get_type(config, "hosts") in schema.HOSTS and not processes.are_joined():
        nodes.check_keys(config.hosts, "hosts.")
        chosen: Any = OmegaConf.to_object(config.hosts)
        chosen.join()


def default_to_all_devices(config: DictConfig) -> None:
    """Among several processes, save devices=all, so that one resumes by the same method."""
    for key in ("inference.devices", "task.devices", "task.nested.devices"):
        if processes.are_several() and OmegaConf.select(config, key, default="absent") is None:
            OmegaConf.update(config, key, "all")


@contextlib.contextmanager
def silence_workers() -> Iterator[None]:
    """Drop the workers' output and warnings, which repeat the leader's."""
    with contextlib.ExitStack() as stack:
        if not processes.is_leader():
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield
