"""Hydra's config nodes: their types and keys, and the built-in files that give their values.

A config class lists in `paths` its keys that name files, and in `open` its mappings that take any
key.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf

from probgraph.experiments.config.arguments import escape_interpolation
from probgraph.experiments.config.errors import ConfigError, unknown_key


def open_mapping() -> DictConfig:
    """A mapping to which an override can add a key without a `+`."""
    return DictConfig({}, flags={"struct": False})


def typed_node(schema: Any) -> DictConfig:
    node: DictConfig = OmegaConf.structured(schema)
    for key in getattr(schema, "open", ()):
        node[key] = {}
        OmegaConf.set_struct(node[key], False)
    return node


def make_paths_absolute(node: Any) -> None:
    """Make the node's paths absolute, so that the saved config holds in any directory."""
    for key in getattr(OmegaConf.get_type(node), "paths", ()):
        if isinstance(node[key], str):
            node[key] = escape_interpolation(to_absolute_path(os.path.expanduser(node[key])))


def keys_of(group: str, config: Any) -> dict[str, str]:
    return {field.name: f"{group}.{field.name}" for field in dataclasses.fields(config)}


def check_keys(config: DictConfig, prefix: str = "") -> None:
    """Refuse keys that were added with `+` or removed with `~`, which the types let through."""
    schema = OmegaConf.get_type(config)
    if not dataclasses.is_dataclass(schema):
        return
    expected = [prefix + field.name for field in dataclasses.fields(schema)]
    found = {f"{prefix}{name!s}": value for name, value in config.items_ex(resolve=False)}
    for key, value in found.items():
        if key not in expected:
            raise ValueError(unknown_key(key, expected))
        if isinstance(value, DictConfig):
            check_keys(value, f"{key}.")
    for key in expected:
        if key not in found:
            raise ConfigError(key, "it cannot be removed.")


# The built-in config files


# `conf/` is inside the package when installed, and beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def builtin_values(name: str) -> Any:
    """What one file, such as `model/sir`, sets by itself."""
    return OmegaConf.to_container(OmegaConf.load(FOLDER / f"{name}.yaml"))


def refuse_shadowed_configs(sources: Iterable[Any]) -> None:
    """Refuse a file in `--config-dir` named like a built-in one, which Hydra would prefer."""
    folders = [Path(x.path) for x in sources if x.provider == "command-line"]
    for folder in folders:
        for ours in FOLDER.rglob("*.yaml"):
            theirs = folder / ours.relative_to(FOLDER)
            if theirs.is_file() and theirs.read_bytes() != ours.read_bytes():
                raise ValueError(
                    f"{theirs} has the name of a built-in config, which would be read in its "
                    "place. Give it another name."
                )
