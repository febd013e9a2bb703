"""The files that say what made a run, read and written."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from probgraph.core.runtime.archive import written_atomically
from probgraph.experiments.arguments import uninterpolated

RECORD, CONFIG, VERSION = "run.json", "config.yaml", 1

_PACKAGES = (
    "probgraph", "jax", "jaxlib", "numpy", "scipy", "arviz", "xarray", "pandas", "optax",
    "hydra-core",
)  # fmt: skip


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The record and the resolved config in a run folder."""
    record = read_json(folder / RECORD, "status", "choices", "files", "data_hash", "versions")
    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(folder / CONFIG), resolve=True)
        config["seed"]
    except Exception as error:  # YAML and OmegaConf share no base class for theirs
        raise ValueError(f"{folder / CONFIG} is damaged or missing.") from error
    return record, config


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """A record that has these keys, in any format up to this release's."""
    try:
        record = json.loads(path.read_bytes())
        is_later = record["format"] > VERSION
        if not is_later and not record.keys() >= set(keys):
            raise KeyError(keys)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged.") from error
    if is_later:
        raise ValueError(f"{path} was written by a later probgraph. Upgrade probgraph.")
    return record


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with written_atomically(path) as file:
        file.write((json.dumps(record, indent=2) + "\n").encode())


def as_literal(config: Any) -> Any:
    """Plain containers whose text OmegaConf will take as it stands."""
    if isinstance(config, dict):
        return {key: as_literal(value) for key, value in config.items()}
    if isinstance(config, list):
        return [as_literal(value) for value in config]
    return uninterpolated(config) if isinstance(config, str) else config


def file_hash(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def versions(packages: Sequence[str] = _PACKAGES) -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()} | dict.fromkeys(packages)
    for name in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a bare checkout
            found[name] = importlib.metadata.version(name)
    return found
