"""`probgraph resume=<folder>`: the command line that resumes a run or a sweep."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from probgraph.core.runtime import processes
from probgraph.experiments.cli import hosts, sweeps
from probgraph.experiments.config import hydra_versions
from probgraph.experiments.config.arguments import Arguments, literal_override
from probgraph.experiments.config.errors import ConfigError
from probgraph.experiments.config.forecasters import default_model
from probgraph.experiments.tasks import runs

_PRIMARY = "resumed_run"


def prepare(arguments: Arguments) -> tuple[Arguments, Path]:
    """What to give Hydra, and the working directory to give it in."""
    settings = arguments.settings()
    if settings.get("resume", "None") == "None":
        return arguments, Path.cwd()
    folder = Path(settings["resume"]).expanduser().resolve()
    if moved := [key for key in settings if key in ("hydra.run.dir", "hydra.sweep.dir")]:
        raise ConfigError(
            moved[0], "a run goes on in its own folder. Copy that to keep it as it is."
        )
    given = [x for x in arguments.overrides if not x.startswith("resume=")]
    arguments = Arguments([*given, literal_override("resume", folder)], arguments.flags)
    if (folder / sweeps.RECORD).exists():
        return _sweep(folder, arguments)
    hosts.join_early(arguments)
    saved = processes.broadcast(_saved(folder) if processes.is_leader() else None)
    if {"--multirun", "-m"} & set(arguments.flags):
        raise ConfigError("resume", "one run cannot go on as a sweep. Leave out --multirun.")
    return _run(folder, arguments, settings, *saved), Path.cwd()


def _saved(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not (folder / runs.RECORD).exists():
        raise ConfigError("resume", f"{folder} is not a run folder: it has no {runs.RECORD}.")
    return runs.read_run(folder)


def _run(
    folder: Path,
    arguments: Arguments,
    settings: dict[str, str],
    record: dict[str, Any],
    config: dict[str, Any],
) -> Arguments:
    """The arguments that resume one run, without any of the user's config files.

    The saved config overrides the built-in one, which supplies any key that is newer than it.
    """
    for key, value in settings.items():
        group, _, name = key.partition(".")
        if not name and record["choices"].get(group, value) != value:
            del config[group]  # its keys belong to another choice
        elif isinstance(config.get(group), dict):
            config[group].pop(name, None)  # so that a new mapping is not merged with the old one
    chosen = [{f"override {group}": choice} for group, choice in record["choices"].items()]
    node = {"defaults": ["config", *chosen, "_self_"], **runs.as_literal(config)}
    hydra_versions.store(_PRIMARY, node)
    own = [literal_override("hydra.run.dir", folder), "hydra.output_subdir=null"]
    return Arguments([*arguments.overrides, *own], [*arguments.flags, "--config-name", _PRIMARY])


def _sweep(folder: Path, arguments: Arguments) -> tuple[Arguments, Path]:
    """The same command again, in which each job finds its own checkpoint, or else starts."""
    record = runs.read_json(folder / sweeps.RECORD, "arguments", "directory")
    first, directory = Arguments.parse(record["arguments"]), Path(record["directory"])
    if not directory.is_dir():
        raise ConfigError("resume", f"the sweep needs {directory}. Resume its jobs one by one.")
    overrides = [
        *_former_default(folder, first),
        *first.overrides,
        *arguments.overrides,
        literal_override("hydra.sweep.dir", folder),
    ]
    return Arguments(overrides, [*first.flags, *arguments.flags]), directory


def _former_default(folder: Path, arguments: Arguments) -> list[str]:
    """The override that keeps SEIR for a stored sweep whose forecasts had it by default."""
    for path in [] if "model" in arguments.settings() else folder.rglob(".hydra/hydra.yaml"):
        named, record = OmegaConf.load(path).hydra.runtime.choices, path.parents[1] / runs.RECORD
        built_on = runs.read_json(record, "choices")["choices"] if record.exists() else named
        if named.model == "seir" != default_model(built_on["task"], built_on["data"]):
            return ["model=seir"]
    return []
