"""A run's checkpoint file: locking it, refusing one of another run, and saving to it."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from probgraph.core.runtime import archive, processes
from probgraph.core.runtime.archive import ArchiveError, PathLike
from probgraph.imports import importing
from probgraph.inference import options
from probgraph.inference.checkpoint import identity
from probgraph.inference.checkpoint.identity import Origin, Probe
from probgraph.inference.checkpoint.migrations import migrate
from probgraph.inference.checkpoint.schema import Record, Schema, join_arrays, split_arrays
from probgraph.ppl import Model
from probgraph.ppl.density.joint import RULES, Density

Evaluate = Callable[[np.ndarray, np.ndarray], np.ndarray]

KIND, VERSION = "sampler checkpoint", 4

# The pause between writes is a share of the time so far, within these bounds.
MIN_PAUSE, MAX_PAUSE, PAUSE_SHARE = 1.0, 60.0, 0.1
# It is also this many times the last write, so that a file that grows costs a fixed share.
PAUSE_PER_WRITE = 50.0

_ADVICE = "The file is unchanged. To start afresh, delete it or choose another path."
_OTHER_COORDINATES = "another model, whose latents have other coordinates"
_NO_CENTRING = np.zeros(0)
_FROM_POSTERIOR = ("tuned", "draws", "last")  # the probes that a sampler takes in the posterior
_ORIGIN = Record(Origin, software="software", host="host")
_PROBE = Record(Probe, points="points", centring="centring", values="values")


class CheckpointError(ArchiveError):
    """A checkpoint is damaged, is in use, or belongs to another model, data or settings."""


class Checkpoint:
    """The file of a run. Entering locks and reads it, and leaving writes it, however that comes.

    A sampler builds its density without the `unused_rules` and passes it to `set_density`. It then
    calls `verify` and `load_state`. From then on it calls `set_state` whenever it has a new state,
    and `maybe_save` as often as it likes.

    Among several processes only the leader touches the file, and it hands what it read to the
    others. All must enter and `verify`. Saving waits for no one, so the state must be whole on
    the leader's host.

    Args:
        path: The file.
        model: What is sampled.
        settings: All that the draws depend on, as JSON can hold it or as arrays. A `seed` of None
            stands for the file's, or for a fresh one.
    """

    def __init__(self, path: PathLike, model: Model, settings: Mapping[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        self._path = Path(os.path.realpath(Path(path).expanduser()))
        self._model, self._origin = identity.describe(model), Origin.here()
        self._solves_equations = identity.solves_equations(model)
        self._settings = identity.to_json(settings)
        self._probes: dict[str, Probe] = {}
        self._stored: Any = None
        self._schema = Schema()
        self._rules = list(RULES)
        self._coordinates: list[dict[str, Any]] | None = None
        self._is_writer = processes.is_leader()
        self._state: Callable[[], object] | None = None
        self._began, self._due, self._is_failing = time.perf_counter(), 0.0, False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            with processes.shared_errors(CheckpointError):
                is_locked = self._is_writer and self._take_lock(stack)
                arrays, header, version = self._read() if self._is_writer else ({}, None, VERSION)
            header, version = processes.broadcast((header, version))
            if header is not None:
                self._parse(processes.broadcast_arrays(arrays), header, version)
            if is_locked:
                archive.discard_drafts(self._path)
            if self._settings["seed"] is None:
                self._settings["seed"] = processes.broadcast(options.resolve_seed(None))
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            try:
                self._write()
            except KeyboardInterrupt:  # impatience should not cost the draws in memory
                _warn(f"Interrupted while writing {self._path}, which may hold an earlier state.")
            self._state = None

    @property
    def seed(self) -> int:
        return int(self._settings["seed"])

    @property
    def unused_rules(self) -> list[str]:
        """The rewrites that the stored run did without, such as those of a later release."""
        return [name for name in RULES if name not in self._rules]

    def set_density(self, density: Density) -> None:
        """Record the density's rules and coordinates, and refuse a file that has others."""
        coordinates = [{"latent": x.latent.name, "size": x.free.size} for x in density.blocks]
        with processes.shared_errors(CheckpointError):
            if self._coordinates not in (None, coordinates):
                self._refuse(_OTHER_COORDINATES)
        self._rules = [name for name in RULES if name not in density.disabled]
        self._coordinates = coordinates

    def start_again(self) -> None:
        """Forget the run so far, so that another density can take its place."""
        self._probes, self._coordinates, self._state = {}, None, None

    def verify(self, evaluate: Evaluate, size: int, *, centred: int = 0, repeats: int = 0) -> None:
        """Refuse the file unless the model computes what it did when the file was written.

        Args:
            evaluate: `(points, centring) -> values`, by the sampler's own compiled code. Each
                point has a row, which begins with a log density.
            size: The length of a point.
            centred: The length of a centring.
            repeats: How many of the last columns are simulated estimates of one number.
        """
        self._evaluate, is_exact = evaluate, True
        for name, (points, centring, then) in self._probes.items():
            if (points.shape[1], len(centring)) != (size, centred):
                self._refuse(_OTHER_COORDINATES)
            now = evaluate(points, centring)
            is_exact &= bool(identity.agree(then, now, identity.ROUNDING).all())
            agrees = self._agreement(then, now, repeats)
            if name in _FROM_POSTERIOR:
                agrees &= identity.agree_in_the_bulk(then[:, 0], now[:, 0])
            elif self._has_other_solver:  # far from the posterior it may be finer, or not give up
                has_draws = any(x in self._probes for x in _FROM_POSTERIOR)
                agrees |= has_draws | ~np.isfinite(then[:, 0])
            with processes.shared_errors(CheckpointError):  # tolerances differ between hosts
                if not agrees.all():
                    contrast = _describe_difference(then, now, int(agrees.argmin()))
                    self._refuse(
                        f"another model or other data: at one point {contrast}. "
                        "A prior, a likelihood, a constant or a wrapped function has changed"
                    )
            self._probes[name] = Probe(points, centring, now)
        if not is_exact:
            _warn(
                f"{self._path} comes from another machine or release, where the model gave "
                "slightly different numbers. New draws will not be those of an unbroken run."
            )

    def add_probe(self, name: str, points: np.ndarray, centring: np.ndarray = _NO_CENTRING) -> None:
        """Record what the model computes at a few of these points, once for each name.

        The "starts" may be round numbers, at which models agree, so they get neighbours.
        """
        if name not in self._probes:
            few = (
                identity.with_neighbours(points)
                if name == "starts"
                else identity.choose_probe_points(points)
            )
            self._probes[name] = Probe(few, centring, self._evaluate(few, centring))

    def load_state(self, schema: Schema) -> Any:
        """The file's state, or None for a new run. Later states are saved by the same `schema`."""
        stored, self._stored, self._schema = self._stored, None, schema
        with self._parsing():
            return None if stored is None else schema.decode(stored)

    def set_state(self, state: Callable[[], object]) -> None:
        """Save `state()` from now on. Whenever it is called, a run must be able to go on there."""
        self._state = state
        self.maybe_save()

    def maybe_save(self) -> None:
        """Write the state if the pause since the last write is over."""
        if time.perf_counter() >= self._due:
            self._write()

    def _take_lock(self, stack: contextlib.ExitStack) -> bool:
        """Lock the file until `stack` closes. False where locks cannot be had."""
        with importing:
            import filelock

        marker = self._path.with_name(f".{self._path.name}.lock")
        try:
            stack.enter_context(filelock.FileLock(marker, timeout=0))
        except filelock.Timeout:
            raise CheckpointError(f"{self._path} is in use by another run.") from None
        except (OSError, NotImplementedError):
            return False
        stack.callback(_remove, marker)
        return True

    def _read(self) -> tuple[dict[str, np.ndarray], dict[str, Any] | None, int]:
        path = self._path
        if not os.path.exists(path):
            return {}, None, VERSION
        if not path.is_file():
            raise CheckpointError(f"{path} is not a regular file, so it cannot be a checkpoint.")
        with self._parsing():
            return archive.load(path, kind=KIND, version=VERSION)

    def _parse(self, arrays: Mapping[str, np.ndarray], header: Any, version: int) -> None:
        with self._parsing():
            contents = migrate(join_arrays(header, arrays), version)
            self._compare(contents["settings"], contents["model"])
            self._rules, self._coordinates = list(contents["rules"]), contents["coordinates"]
            self._stored_origin = _ORIGIN.decode(contents["origin"])
            self._probes = {name: _PROBE.decode(x) for name, x in contents["probes"].items()}
            self._stored = contents["state"]
        self._due = time.perf_counter() + MIN_PAUSE

    def _compare(self, settings: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        if self._settings["seed"] is None:
            self._settings["seed"] = settings["seed"]
        if (sampler := settings["sampler"]) != self._settings["sampler"]:
            self._refuse(f"a run of {sampler!r}, and this is one of {self._settings['sampler']!r}")
        for change in identity.changes(model, self._model):
            self._refuse(change)
        for name, now in self._settings.items():
            if (then := settings[name]) != now:
                how = "has changed" if name == "init" else f"was {then!r}, and is now {now!r}"
                self._refuse(f"other settings: {name} {how}")

    def _agreement(self, then: np.ndarray, now: np.ndarray, repeats: int) -> np.ndarray:
        if self._stored_origin == self._origin:
            return identity.agree(then, now, identity.ROUNDING)
        if repeats and self._stored_origin.software != self._origin.software:
            return identity.agree_within_noise(then, now, repeats)
        tolerance = identity.SOLVER_DRIFT if self._has_other_solver else identity.DRIFT
        return identity.agree(then, now, tolerance)

    @property
    def _has_other_solver(self) -> bool:
        return self._solves_equations and self._stored_origin.software != self._origin.software

    def _contents(self, state: object) -> dict[str, Any]:
        return {
            "settings": self._settings,
            "model": self._model,
            "rules": self._rules,
            "coordinates": self._coordinates,
            "origin": _ORIGIN.encode(self._origin),
            "probes": {name: _PROBE.encode(x) for name, x in self._probes.items()},
            "state": self._schema.encode(state),
        }

    def _write(self) -> None:
        if self._state is None or not self._is_writer:
            return
        began = time.perf_counter()
        try:
            header, arrays = split_arrays(self._contents(self._state()))
            archive.save(self._path, arrays, kind=KIND, version=VERSION, metadata=header)
            self._is_failing = False
        except (OSError, MemoryError) as error:
            was_failing, self._is_failing = self._is_failing, True
            if not was_failing:
                _warn(
                    f"The checkpoint {self._path} cannot be written: {error!r}. The draws in "
                    "memory are safe, and so is any earlier state in the file."
                )
        now = time.perf_counter()
        pause = min(max(PAUSE_SHARE * (now - self._began), MIN_PAUSE), MAX_PAUSE)
        self._due = now + max(pause, PAUSE_PER_WRITE * (now - began))

    def _refuse(self, source: str) -> NoReturn:
        raise CheckpointError(f"{self._path} was made from {source}. {_ADVICE}")

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except ArchiveError as error:
            raise CheckpointError(f"{str(error).rstrip('.')}. {_ADVICE}") from error
        except OSError as error:
            raise CheckpointError(f"{self._path} cannot be read: {error!r}. {_ADVICE}") from error
        except KeyError as error:
            lack = f"it lacks the key {error}"
            raise CheckpointError(f"{self._path} is damaged: {lack}. {_ADVICE}") from error
        except (TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{self._path} is damaged: {error!r}. {_ADVICE}") from error


def _remove(marker: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot remove a file that is open
        marker.unlink()


def _describe_difference(then: np.ndarray, now: np.ndarray, row: int) -> str:
    old, new = then[row, 0], now[row, 0]
    if np.isclose(old, new, identity.ROUNDING, 0, equal_nan=True):
        return "its gradient or its filter gives other numbers"
    return f"a log density was {old:.13g}, and is now {new:.13g}"


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)
