"""The calls that Hydra 1.3 and its later releases want made in different ways."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

_IS_1_3 = hydra.__version__.startswith("1.3.")
# 1.3 behaves as 1.1 did unless it is given this, and 1.5 refuses it.
_BASE: dict[str, Any] = {"version_base": "1.3"} if _IS_1_3 else {}
# From 1.4 on, a config may name only the classes that the application lists.
_CALLBACKS = [
    "probgraph.experiments.cli.hosts.HostsCallback",
    "probgraph.experiments.cli.sweeps.SweepCallback",
]


def run(application: Callable[[DictConfig], None], folder: Path) -> None:
    """Run the application on `config.yaml` in the folder, as `sys.argv` asks."""
    options = _BASE if _IS_1_3 else {"execution_whitelist": _CALLBACKS}
    with lazy_help_allowed():
        hydra.main(str(folder), "config", **options)(application)()


def initialize(folder: Path) -> contextlib.AbstractContextManager[None]:
    """A block in which `hydra.compose` reads the configs in the folder."""
    return hydra.initialize_config_dir(str(folder), **_BASE)


def store(name: str, node: Any) -> None:
    """Offer a config under this name, in place of any earlier one."""
    options: dict[str, Any] = {} if _IS_1_3 else {"replace": True}
    ConfigStore.instance().store(name, node, **options)


@contextlib.contextmanager
def lazy_help_allowed() -> Iterator[None]:
    """From Python 3.14 argparse wants each help to be text, and one of Hydra 1.3's is not."""
    if not _IS_1_3 or sys.version_info < (3, 14):
        yield
        return
    from unittest import mock

    with mock.patch.object(argparse.ArgumentParser, "_check_help", create=True):
        yield
