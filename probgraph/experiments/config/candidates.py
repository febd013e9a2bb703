"""`task.models`: the models that `task=compare` fits."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from probgraph.experiments.config import nodes
from probgraph.experiments.config.custom import CustomConfig
from probgraph.experiments.config.epidemics import SeirConfig, SeirdConfig, SirConfig
from probgraph.experiments.config.errors import ConfigError, explain, flatten_config
from probgraph.experiments.config.formula import FormulaConfig

_SCHEMAS: dict[str, Any] = {
    x.choice: x for x in (SirConfig, SeirConfig, SeirdConfig, FormulaConfig, CustomConfig)
}
_KEY = "task.models"


def expand_models(entries: Any, shared: DictConfig) -> list[dict[str, Any]]:
    """Each entry as its name, its built-in base, and a value for every key of that.

    A key in `shared` goes to each model that has it. If none has, all are left to judge it.
    """
    own = [_as_mapping(x) for x in _plain(entries)]
    names = [str(entry.pop("name")) for entry in own]
    if len(names) < 2 or len({folder_of(name).casefold() for name in names}) < len(names):
        raise ConfigError(_KEY, f"must be two or more models with different names, not {names}.")
    configs = [hydra.compose("config", [f"model={entry.pop('base')}"]) for entry in own]
    settings, found = flatten_config(_plain(shared)), []
    keys = [flatten_config(_plain(config.model)) for config in configs]
    for name, entry, config, its in zip(names, own, configs, keys):
        with naming_model(name):
            schema = OmegaConf.get_type(config.model)
            if schema not in _SCHEMAS.values():
                raise ConfigError(_KEY, f"it must build on one of {', '.join(_SCHEMAS)}.")
            taken = {k: x for k, x in settings.items() if k in its or not any(k in y for y in keys)}
            for key, value in (taken | entry).items():
                OmegaConf.update(config.model, key, value)
            nodes.make_paths_absolute(config.model)
            found.append({"name": name, "base": schema.choice, **_plain(config.model)})  # type: ignore[union-attr]
    return found


def model_of(entry: dict[str, Any]) -> Any:
    """The model's config, from an entry that has been expanded and resolved."""
    return _SCHEMAS[entry["base"]](**{k: x for k, x in entry.items() if k not in ("name", "base")})


def folder_of(name: str) -> str:
    folder = re.sub(r"[^\w+-]", "_", name)
    if "~" in name:  # formulas are long, and may differ only in their signs
        folder = f"{folder[:40]}-{zlib.crc32(name.encode()):08x}"
    return f"models/{folder}"


@contextlib.contextmanager
def naming_model(name: str) -> Iterator[None]:
    """Say which model a message is about."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"For the model {name!r}: {explain(error)}") from error


def _as_mapping(entry: Any) -> dict[str, Any]:
    if isinstance(entry, str) and entry.endswith(".py"):
        entry = {"base": "custom", "path": entry}
    elif isinstance(entry, str):
        entry = {"base": "formula", "formula": entry} if "~" in entry else {"base": entry}
    if not (isinstance(entry, dict) and "base" in entry):
        raise ConfigError(_KEY, f"{entry} is not a model, a Python file or {{base: <model>, ...}}.")
    name = entry.get("formula") or Path(str(entry.get("path") or entry["base"])).stem
    return {"name": name} | entry


def _plain(node: Any) -> Any:
    """The node as plain containers. Any `${key}` stays, to resolve against the run's config."""
    return OmegaConf.to_container(node)
