"""`model=custom`: a user's own model, from their Python file."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import probgraph as pg
from probgraph.experiments.config import notes
from probgraph.experiments.config.errors import ConfigError, suggestion, unknown_key
from probgraph.experiments.config.problems import Observations, Problem

_MODULE = "probgraph_custom_model"


@dataclass
class CustomConfig:
    choice: ClassVar[str] = "custom"
    paths: ClassVar[tuple[str, ...]] = ("path", "directory")
    open: ClassVar[tuple[str, ...]] = ("args",)

    path: str | None
    function: str
    args: dict[str, Any]
    directory: str

    def __post_init__(self) -> None:
        if self.path is None:
            raise ValueError("Set model.path to the Python file that makes the model.")

    def build(self, data: Observations | None) -> Problem:
        path = Path(str(self.path))
        if not path.is_file():
            raise ConfigError("model.path", f"there is no file {path}.")
        # A run may outlive its first working directory, if the file needs nothing in it.
        directory = self.directory if Path(self.directory).is_dir() else "."
        with contextlib.chdir(directory), _neighbours_importable(path) as files:
            model, data = self._call(_execute(path), path, data)
            named = {name: x for name, x in self.args.items() if isinstance(x, str)}
            for name, text in named.items():
                with contextlib.suppress(OSError, ValueError):  # most text is no file's name
                    if Path(text).is_file():
                        files[f"model.args.{name}"] = Path(text).absolute()
        facts = {"Model file": path.name}
        facts |= {f"Argument {name}": str(value) for name, value in self.args.items()}
        files = {"model.path": path, **files, **(data.files if data else {})}
        found = [*notes.about_incomplete(data)] if data else []
        if data and data.table and data.table.below is not None:
            found.append(
                "Suppressed counts are NaN in data.counts. Unless the model reads their bounds "
                "from data.table.below, it leaves out the smallest counts and is biased upwards."
            )
        return Problem(
            model=model, name=path.stem, data=data, files=files, facts=facts, notes=found
        )

    def _call(
        self, names: dict[str, Any], path: Path, data: Observations | None
    ) -> tuple[pg.Model, Observations | None]:
        """The model, and the data if it took them."""
        if self.function not in names:
            own = [k for k, x in names.items() if inspect.isfunction(x) or isinstance(x, pg.Model)]
            hint = suggestion(self.function, own)
            raise ConfigError("model.function", f"{path} has no {self.function!r}.{hint}")
        found = names[self.function]
        arguments = self._arguments(found if callable(found) else lambda: None, data)
        if callable(found):
            with _users_errors(path):
                found = found(**arguments)
        if not isinstance(found, pg.Model):
            what = type(found).__name__
            raise ValueError(
                f"{self.function!r} in {path} must give a probgraph.Model, not {what}."
            )
        return found, data if arguments.get("data") is data else None

    def _arguments(self, function: Any, data: Observations | None) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters
        named = {
            k: x for k, x in parameters.items() if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
        }
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        for name in self.args:
            if name not in named and not takes_any:
                keys = [f"model.args.{each}" for each in named if each != "data"]
                raise ValueError(unknown_key(f"model.args.{name}", keys))
        arguments = ({"data": data} if data and "data" in named else {}) | self.args
        for name, parameter in named.items():
            if name not in arguments and parameter.default is parameter.empty:
                key = "data, as by data=csv" if name == "data" else f"model.args.{name}"
                raise ValueError(f"{self.function}() takes {name!r}. Set {key}.")
        return arguments


def _execute(path: Path) -> dict[str, Any]:
    """The file's names. It is read afresh, since cached bytecode can miss a quick edit."""
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    with _users_errors(path):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return vars(module)


@contextlib.contextmanager
def _neighbours_importable(path: Path) -> Iterator[dict[str, Path]]:
    """Let the file import those beside it, as a script can, and collect the ones that it does.

    They are forgotten afterwards, since the next job of a sweep may have others of the same names.
    """
    files: dict[str, Path] = {}
    folder, before = path.parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield files
    finally:
        sys.path.remove(str(folder))
        for name in sorted(sys.modules.keys() - before):
            top, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
            homes = folder / top, folder / f"{top}.py"
            if top not in before and file and any(map(Path(file).is_relative_to, homes)):
                files[f"module {name}"] = Path(file)
                del sys.modules[name]


@contextlib.contextmanager
def _users_errors(path: Path) -> Iterator[None]:
    """Say at which line of the user's file an error arose, in place of a traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {x.lineno}" for x in frames if x.filename == str(path)]
        where = lines[-1] if lines else ""  # a SyntaxError gives its own
        raise ValueError(f"In {path}{where}: {type(error).__name__}: {error}") from error
