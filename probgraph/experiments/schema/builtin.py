"""The config files that come with probgraph."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

# `conf/` is inside the package when installed, and beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def values(name: str) -> Any:
    """What one file, such as `model/sir`, sets by itself."""
    return OmegaConf.to_container(OmegaConf.load(FOLDER / f"{name}.yaml"))


def refuse_namesakes(sources: Iterable[Any]) -> None:
    """Hydra searches `--config-dir` last, and would pass over a file named as one of ours."""
    folders = [Path(x.path) for x in sources if x.provider == "command-line"]
    for folder in folders:
        for ours in FOLDER.rglob("*.yaml"):
            theirs = folder / ours.relative_to(FOLDER)
            if theirs.is_file() and theirs.read_bytes() != ours.read_bytes():
                raise ValueError(
                    f"{theirs} has the name of a built-in config, which would be read in its "
                    "place. Give it another name."
                )
