"""The command among several processes: all sample or train, and the leader does the rest."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import hydra
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from probgraph.core.runtime import processes
from probgraph.experiments.config import errors, hydra_versions, nodes, schema
from probgraph.experiments.config import nodes as builtin
from probgraph.experiments.config.arguments import Arguments, setting

P = ParamSpec("P")
T = TypeVar("T")


class Joining(Callback):
    """Meets the other processes before Hydra makes a folder or a log, so that workers make none."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with errors.ending():  # Hydra would make an error a warning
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
        quoted = setting("", f"file://{os.path.abspath(folder)}").removeprefix("=")
        overrides.append(f"hydra.searchpath=[{quoted}]")
    with hydra_versions.initialize(builtin.FOLDER):
        config = hydra.compose("config", overrides)
    _join(config)


def _join(config: DictConfig) -> None:
    """A config of the wrong form is left for `schema.load` to explain."""
    if OmegaConf.get_type(config, "hosts") in schema.HOSTS and not processes.are_joined():
        nodes.check_keys(config.hosts, "hosts.")
        chosen: Any = OmegaConf.to_object(config.hosts)
        chosen.join()


def spell_out_devices(config: DictConfig) -> None:
    """Save the default of several processes, so that a lone one goes on by the same method."""
    for key in ("inference.devices", "task.devices", "task.nested.devices"):
        if processes.are_several() and OmegaConf.select(config, key, default="absent") is None:
            OmegaConf.update(config, key, "all")


@contextlib.contextmanager
def workers_silent() -> Iterator[None]:
    """The leader prints the same, and gets the same warnings."""
    with contextlib.ExitStack() as stack:
        if not processes.is_leader():
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def leaders_work(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make the workers skip a function, in which the leader then waits for none of them."""

    @functools.wraps(function)
    def alone(*args: P.args, **kwargs: P.kwargs) -> T | None:
        if not processes.is_leader():
            return None
        with processes.this_host_alone():
            return function(*args, **kwargs)

    return alone
