"""A run folder: the record of what made its results, and the checks that let a run resume."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from omegaconf import DictConfig, OmegaConf

from probgraph.core.runtime import processes
from probgraph.core.runtime.archive import write_atomically
from probgraph.experiments.config import schema
from probgraph.experiments.config.arguments import escape_interpolation
from probgraph.experiments.config.errors import ConfigError, explain, flatten_config

RECORD, CONFIG, VERSION = "run.json", "config.yaml", 1

_PACKAGES = (
    "probgraph", "jax", "jaxlib", "numpy", "scipy", "arviz", "xarray", "pandas", "optax",
    "hydra-core",
)  # fmt: skip

log = logging.getLogger("probgraph")

P = ParamSpec("P")
T = TypeVar("T")
Stats = dict[str, Any]  # what a task found, as plain values by name

# The keys in which the processes of a run may differ.
_PER_HOST = ("resume", "*.progress", "*.threads", "*.path", "*.directory", "data.snapshots")
# The keys that a run can go on under new values of. A file may move, since its hash is checked.
_FREE = (
    *_PER_HOST, "report", "data.title", "data.label", "inference.draws", "inference.log_likelihood",
    "*.devices", "inference.split", "inference.chain_method",
    "*.target_error", "*.target_ess", "*.max_calls", "*.max_seconds",
    "task.interval", "task.days", "task.scenario*", "task.methods", "task.draws",
    "task.backtests", "task.target", "task.dates",
    "task.simulations", "task.level", "task.steps", "task.evaluate_every", "task.checkpoint_every",
    "model.goal", "model.patience",
)  # fmt: skip
_OPEN_KEY = re.compile(r"(model\.|task\.models\.\d+\.)(args|priors)\.")  # these take any name
# How the data of a run were read if its config is older than these keys.
_FORMER_DATA_DEFAULTS = {
    "place": "any", "cumulative": False, "deaths_cumulative": False, "absent": "missing",
    "from_start": True,
}  # fmt: skip
_ON_ONE_FIT = {"fit", "forecast"}


class Run:
    """A task's use of its folder. Leaving the `with` block records how the task ended.

    Attributes:
        folder: Where the results go.
        results: The statistics to record, which a sweep's table shows.
    """

    def __init__(self, folder: Path, config: DictConfig, overrides: list[str]) -> None:
        self.folder, self.results = folder, Stats()
        self._config = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
        del self._config["hosts"]  # a run can go on with any
        self._choices, self._overrides = schema.choices(config), overrides
        keys = self._choices | flatten_config(self._config)
        processes.require_same(**{k: x for k, x in keys.items() if not _is_among(k, _PER_HOST)})
        self._record: dict[str, Any] = {}
        self._outputs: list[Path] = []
        self._earlier = self._find_earlier(config.resume)
        self._began = time.perf_counter()
        if self._earlier:
            self._check_config(*self._earlier)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._record:
            return
        self._record["seconds"] = round(time.perf_counter() - self._began, 3)
        stale = [x for x in self._record["outputs"] if x not in self.written()]
        self._record["outputs"] = [*self.written(), *stale]
        if error is None:
            if stale := [x for x in stale if (self.folder / x).exists()]:
                log.warning("Left from before, and not brought up to date: %s", ", ".join(stale))
            results = {name: _storable(x) for name, x in self.results.items()}
            self._save(self._record | {"status": "finished", "results": results}, self._config)
            return
        with contextlib.suppress(OSError):  # a full disk must not hide the first error
            if isinstance(error, KeyboardInterrupt):
                self._save(self._record | {"status": "interrupted"}, self._config)
            elif self._earlier and not self._outputs:
                self._save(*self._earlier)  # so that a refused value is not the next default
            else:
                ending = {"status": "failed", "error": explain(error)}
                self._save(self._record | ending, self._config)

    def begin(self, files: Mapping[str, Path], data_hash: str | None) -> None:
        """Record the inputs, once they are known to be those of any run that is here already.

        Args:
            files: Each file that was read, by what it is for.
            data_hash: A digest of the data themselves, or None if there are none.
        """
        record = {
            "format": VERSION,
            "status": "running",
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "overrides": self._overrides,
            "choices": self._choices,
            "seed": self._config["seed"],
            "data_hash": data_hash,
            "files": {role: {"path": str(x), "sha256": file_hash(x)} for role, x in files.items()},
            "versions": versions(),
            "processes": processes.count(),
            "earlier": [],
            "outputs": self._earlier[0].get("outputs", []) if self._earlier else [],
        }
        if self._earlier:
            old = self._earlier[0]
            self._check_inputs(old, record)
            last = {key: old[key] for key in ("started", "overrides", "versions")}
            record["earlier"] = [*old["earlier"], last]
            print(f"Going on with the run in {self.folder}", flush=True)
        self._save(record, self._config)
        self._record = record

    def output(self, name: str) -> Path:
        """The path of a result that is about to be written."""
        self._outputs.append(path := self.folder / name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def checkpoint(self, name: str = "checkpoint.npz") -> Path | None:
        """Where a sampler or a trainer keeps its state, unless checkpoints are off."""
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return path if self._config["checkpoint"] else None

    def written(self) -> list[str]:
        """The results' files, and the folders of those that lie deeper."""
        return list(dict.fromkeys(x.relative_to(self.folder).parts[0] for x in self._outputs))

    def _find_earlier(self, resume: str | None) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if resume is not None and not self.folder.is_relative_to(resume):
            raise ConfigError("resume", "it belongs on the command line.")
        if (self.folder / CONFIG).exists() and not (self.folder / RECORD).exists():
            raise ValueError(f"{self.folder} has a {CONFIG} of its own. Use another folder.")
        return _existing_run(self.folder, resume)

    def _check_config(self, record: dict[str, Any], config: dict[str, Any]) -> None:
        old, new = (
            record["choices"] | flatten_config(config),
            self._choices | flatten_config(self._config),
        )
        if {old["task"], new["task"]} <= _ON_ONE_FIT:
            del old["task"]
        # Any other key that is new came with a later release, or with a further model to compare.
        for key in sorted(new.keys() - old.keys()):
            found = _OPEN_KEY.match(key)
            is_shared = new["task"] == "compare" and key.startswith("model.")
            if is_shared or (found and any(x.startswith(found[1]) for x in old)):
                old[key] = None
        for key, value in old.items():
            if value != new.get(key) and not _is_among(key, _FREE):
                raise self._refusal(f"its '{key}' is {value}, not {new.get(key)}")

    def _check_inputs(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        for role, file in new["files"].items():
            if file["sha256"] != old["files"].get(role, file)["sha256"]:
                raise self._refusal(f"{file['path']} has changed since it began")
        if old["data_hash"] != new["data_hash"]:
            raise self._refusal("the data that the model observes have changed since it began")
        if others := [
            x for x, version in new["versions"].items() if old["versions"].get(x) != version
        ]:
            log.warning("Other versions of %s made this run so far.", ", ".join(others))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The run in {self.folder} cannot go on, as {reason}. Undo that, or start a new run "
            "in another folder."
        )

    def _save(self, record: dict[str, Any], config: dict[str, Any]) -> None:
        # A kill between the two must not leave a config with no record, which looks like a user's.
        text = OmegaConf.to_yaml(as_literal(config | {"resume": None}))
        write_json(self.folder / RECORD, record)
        with write_atomically(self.folder / CONFIG) as file:
            file.write(text.encode())


class WorkerRun(Run):
    """The run as a process other than the leader has it, with no file read or written."""

    def begin(self, files: Mapping[str, Path], data_hash: str | None) -> None:
        pass

    def output(self, name: str) -> Path:
        return self.folder / name

    def checkpoint(self, name: str = "checkpoint.npz") -> Path | None:
        return self.folder / name if self._config["checkpoint"] else None

    def _find_earlier(self, resume: str | None) -> None:
        return None


def leader_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make the workers skip a function, in which the leader then waits for none of them."""

    @functools.wraps(function)
    def alone(*args: P.args, **kwargs: P.kwargs) -> T | None:
        if not processes.is_leader():
            return None
        with processes.this_host_alone():
            return function(*args, **kwargs)

    return alone


def migrate(folder: Path, config: DictConfig) -> None:
    """Let a run that is older than the checks on data go on with the data that it began with."""
    saved = _existing_run(folder, config.resume) if processes.is_leader() else None
    whole = processes.broadcast(saved and saved[1])
    if whole and "drop_incomplete" not in whole and "drop_incomplete" in config:
        config.drop_incomplete = False
    old = whole and whole.get("data")
    if not old or "cumulative" in old or not isinstance(config.get("data"), DictConfig):
        return
    for key, value in _FORMER_DATA_DEFAULTS.items():
        if key in config.data and config.data[key] is None:
            config.data[key] = value
    if "path" in old and processes.is_leader():
        log.warning(
            "This run began before tables were checked for running totals, absent zeros and "
            "several places, and reads its table as it did then. A new run makes those checks."
        )


def _existing_run(folder: Path, resume: str | None) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The record and config of a run that is in the folder already, unless it got nowhere."""
    if not (folder / RECORD).exists():
        return None
    record, config = read_run(folder)
    draws = (x for name in ("checkpoint*.npz", "posterior.nc") for x in folder.rglob(name))
    has_work = record["status"] == "finished" or any(draws)
    return (record, config) if resume is not None or has_work else None


def _is_among(key: str, patterns: Sequence[str]) -> bool:
    return not _OPEN_KEY.match(key) and any(fnmatch.fnmatchcase(key, x) for x in patterns)


def _storable(figure: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return None if isinstance(figure, float) and not math.isfinite(figure) else figure


# The folder's files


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
    with write_atomically(path) as file:
        file.write((json.dumps(record, indent=2) + "\n").encode())


def as_literal(config: Any) -> Any:
    """Plain containers whose text OmegaConf will take as it stands."""
    if isinstance(config, dict):
        return {key: as_literal(value) for key, value in config.items()}
    if isinstance(config, list):
        return [as_literal(value) for value in config]
    return escape_interpolation(config) if isinstance(config, str) else config


def file_hash(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def versions(packages: Sequence[str] = _PACKAGES) -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()} | dict.fromkeys(packages)
    for name in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a bare checkout
            found[name] = importlib.metadata.version(name)
    return found
