"""The trainer's checkpoint file, from which a run resumes exactly."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph.core.runtime import archive, processes
from probgraph.core.runtime.archive import ArchiveError, PathLike
from probgraph.core.runtime.devices import is_key
from probgraph.inference.checkpoint import CheckpointError
from probgraph.models.training.data import as_arrays, first_difference, named_leaves
from probgraph.models.training.history import MetricTable, MetricTables

_KIND, _VERSION = "training checkpoint", 1


class TrainingState(NamedTuple):
    """All that the next step depends on. It is replaced whole, so Ctrl-C cannot split it."""

    seed: int
    step: int
    params: Any
    state: Any
    optimizer: Any


def save(
    path: PathLike, position: TrainingState, tables: MetricTables, about: Mapping[str, Any]
) -> None:
    """Write a checkpoint, which may replace only another. Only the leading process writes."""
    if not processes.is_leader():
        return
    with _as_checkpoint_errors():
        archive.check_replaceable(path, kind=_KIND, version=_VERSION)
    arrays: dict[str, np.ndarray] = {}
    for root, tree in _trees(position).items():
        arrays |= _to_arrays(tree, root)
    for split, table in {"training": tables.training, "evaluation": tables.evaluation}.items():
        arrays |= {f"{split}/{name}": x for name, x in table.to_arrays().items()}
    metadata = {"seed": position.seed, "step": position.step, "about": about}
    archive.save(path, arrays, kind=_KIND, version=_VERSION, metadata=metadata)


def load(
    path: PathLike, like: TrainingState, seed: int | None, about: Mapping[str, Any]
) -> tuple[TrainingState, MetricTables]:
    """Read a checkpoint of a run with the same arrays as `like`, `about`, and `seed` if given.

    Of several processes, the leader reads it and hands it on.
    """
    arrays: dict[str, np.ndarray] = {}
    metadata: dict[str, Any] = {}
    with processes.shared_errors(CheckpointError, OSError), _as_checkpoint_errors():
        if processes.is_leader():
            arrays, metadata, _ = archive.load(path, kind=_KIND, version=_VERSION)
    if processes.are_several():
        arrays, metadata = processes.broadcast_arrays(arrays), processes.broadcast(metadata)
    try:
        saved = {**metadata["about"], "seed": int(metadata["seed"])}
        step = int(metadata["step"])
        training, evaluation = (MetricTable(_within(arrays, x)) for x in ("training", "evaluation"))
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is a damaged {_KIND}: {error!r}") from error
    wanted = json.loads(json.dumps(about)) | {"seed": saved["seed"] if seed is None else seed}
    for name in saved | wanted:
        if saved.get(name) != wanted.get(name):
            raise CheckpointError(
                f"{path} belongs to another run: its {name} is {saved.get(name)!r}, "
                f"not {wanted.get(name)!r}."
            )
    params, state, optimizer = (
        _from_arrays(path, arrays, x, key) for key, x in _trees(like).items()
    )
    position = TrainingState(saved["seed"], step, params=params, state=state, optimizer=optimizer)
    return position, MetricTables(training=training, evaluation=evaluation)


def load_params(path: PathLike, like: Any) -> Any:
    """The params in a checkpoint, as NumPy arrays. `like` has their form: `network.init(0)`."""
    with _as_checkpoint_errors():
        arrays = archive.load(path, kind=_KIND, version=_VERSION).arrays
    return _from_arrays(path, arrays, as_arrays(like, "params"), "params")


def _trees(position: TrainingState) -> dict[str, Any]:
    """The trees of arrays, under the keys that they have in the file."""
    return {"params": position.params, "state": position.state, "optimizer": position.optimizer}


@contextlib.contextmanager
def _as_checkpoint_errors() -> Iterator[None]:
    try:
        yield
    except ArchiveError as error:
        raise CheckpointError(str(error)) from error


def _to_arrays(tree: Any, root: str) -> dict[str, np.ndarray]:
    """Some optimisers hold a random key, which is stored as its words."""
    return {
        name: np.asarray(jax.random.key_data(x) if is_key(x) else x)
        for name, x in named_leaves(tree, root).items()
    }


def _within(arrays: Mapping[str, np.ndarray], root: str) -> dict[str, np.ndarray]:
    start = f"{root}/"
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def _from_arrays(path: PathLike, arrays: Mapping[str, np.ndarray], like: Any, root: str) -> Any:
    found: dict[str, Any] = {
        name: x for name, x in arrays.items() if name.partition("/")[0] == root
    }
    if difference := first_difference(found, _to_arrays(like, root)):
        raise CheckpointError(f"{path} belongs to another model or optimizer: in it, {difference}.")
    leaves = [
        jax.random.wrap_key_data(found[name], impl=jax.random.key_impl(x))
        if is_key(x)
        else found[name]
        for name, x in named_leaves(like, root).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
