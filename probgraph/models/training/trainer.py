"""The training loop."""

from __future__ import annotations

import json
import math
import os
import secrets
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any

import jax
import numpy as np

from probgraph.core.runtime import processes
from probgraph.core.runtime.archive import PathLike
from probgraph.core.runtime.arguments import require_count
from probgraph.core.runtime.devices import Devices, mesh_of
from probgraph.inference.checkpoint import CheckpointError
from probgraph.inference.progress import progress_bar
from probgraph.models.training import checkpoints
from probgraph.models.training.checkpoints import TrainingState
from probgraph.models.training.data import Batches, as_arrays, broadcast_tree, named_leaves
from probgraph.models.training.history import (
    History,
    Metrics,
    MetricTable,
    MetricTables,
    pooled_mean,
)
from probgraph.models.training.objective import LossFunction
from probgraph.models.training.steps import Steps

# Each use of randomness has its own branch of the seed, and within it one for each step or batch.
_DATA, _TRAINING, _EVALUATION, _PARAMS = range(4)


class Trainer:
    """Minimises a loss that is written on the graph, with an Optax optimiser.

    The loss's graph is built at once, so wrong shapes are found before anything is compiled.

    Args:
        loss: `(params, batch, context) -> scalar, Loss or TokenLoss`, called on nodes. See
            `Context`.
        params: The initial values of what is trained: float arrays, in nested dicts or tuples.
            Or a function from a seed to those, such as `network.init`.
        optimizer: An Optax optimiser, such as `optax.adam(1e-3)`.
        batches: `(rng, step) -> batch`, where `rng` is a NumPy generator for that step alone,
            and a batch is arrays in nested dicts or tuples. It must keep no state of its own.
            Without it, the batch is None.
        state: The initial values of what changes without being trained. See `Loss.state`.
        evaluation: The batches of an evaluation round, as a list.
        checkpoint: A file that `run` saves to. If it exists, the trainer resumes from it.
        about: Facts that JSON can hold, such as a vocabulary. A checkpoint stores them, and one
            with other facts is refused.
        seed: Fixes every batch and draw. None takes the checkpoint's, or else fresh entropy.
        devices: A count, "all" or a list of JAX devices to divide each batch among. Each holds a
            copy of all else, and the run is that of one device, up to rounding. Among several
            processes the default is "all", and each process must make the same calls.
        batch_axis: The axis that runs over a batch's examples, such as 1 if time comes first. It
            may be nested as the batch is, with None for an array that has no such axis.

    Attributes:
        interrupted: Whether Ctrl-C ended the last `run`.

    Raises:
        CheckpointError: The checkpoint is damaged, or is that of another run.
    """

    def __init__(
        self,
        loss: LossFunction,
        params: Any,
        optimizer: Any,
        batches: Batches | None = None,
        *,
        state: Any = None,
        evaluation: Iterable[Any] = (),
        checkpoint: PathLike | None = None,
        about: Mapping[str, Any] | None = None,
        seed: int | None = None,
        devices: Devices | None = None,
        batch_axis: Any = 0,
    ) -> None:
        _check_arguments(optimizer, batches, seed)
        _check_evaluation(evaluation)
        devices = processes.default_devices(devices)
        mesh = None if devices is None else mesh_of(devices)
        entropy = processes.broadcast(secrets.randbits(63) if seed is None else int(seed))
        if callable(params):
            params = params(int(_branch(entropy, _PARAMS, 0).generate_state(1)[0]))
        params, state = jax.tree.map(np.array, (_trainable(params), as_arrays(state, "state")))
        params, state = broadcast_tree(params, "params"), broadcast_tree(state, "state")
        self._batches, self._evaluation, self._checkpoint = batches, list(evaluation), checkpoint
        self._about = json.loads(json.dumps(dict(about or {})))
        self._steps = Steps(loss, optimizer, params, state, mesh, batch_axis)
        self._at = TrainingState(entropy, 0, params, state, None)
        self._tables, self.interrupted = MetricTables(MetricTable(), MetricTable()), False

        self._steps.check(first := self._batch(), training=True)
        for batch in self._evaluation[:1]:
            self._steps.check(batch, training=False)
        self._at = self._at._replace(optimizer=self._steps.initial_optimizer_state(params))
        if processes.are_several():
            processes.require_same(
                seed=seed,
                about=self._about,
                checkpoint=checkpoint is not None,
                first_batch=_checksum(first),
                evaluation=_checksum(self._evaluation),
            )
        if checkpoint is not None and processes.broadcast(os.path.exists(checkpoint)):
            self._at, self._tables = checkpoints.load(checkpoint, self._at, seed, self._about)
        self._at = self._steps.on_devices(self._at)

    @property
    def params(self) -> Any:
        """A copy of the present params, as NumPy arrays."""
        return jax.tree.map(np.array, self._at.params)

    @property
    def state(self) -> Any:
        """A copy of the present non-trainable state, as NumPy arrays."""
        return jax.tree.map(np.array, self._at.state)

    @property
    def history(self) -> History:
        """The metrics so far."""
        return History(self._tables)

    @property
    def step(self) -> int:
        """The number of steps taken."""
        return self._at.step

    @property
    def seed(self) -> int:
        """The seed that repeats this run."""
        return self._at.seed

    def run(
        self,
        steps: int,
        *,
        evaluate_every: int = 100,
        checkpoint_every: int = 1000,
        until: Callable[[dict[str, float]], bool] | None = None,
        progress: bool = True,
    ) -> History:
        """Train until `steps` have been taken in all, counting those of earlier runs.

        Ctrl-C returns early with a warning, and a later call goes on as if it had not come.
        However the run ends, the checkpoint holds its last good step. Among several processes,
        Ctrl-C is raised.

        Args:
            steps: The step to stop at.
            evaluate_every: The steps between evaluation rounds. The last step has one too.
            checkpoint_every: The steps between checkpoints.
            until: Given the metrics of an evaluation round, whether to stop there.
            progress: Whether to show a progress bar.

        Raises:
            NonFiniteError: A loss, a gradient or a new parameter is NaN or infinite, or the state
                has become NaN.
        """
        require_count("steps", steps)
        require_count("evaluate_every", evaluate_every)
        require_count("checkpoint_every", checkpoint_every)
        if until is not None and not self._evaluation:
            raise ValueError("until= needs evaluation rounds. Give the trainer evaluation=.")
        processes.require_same(
            steps=steps, evaluate_every=evaluate_every, checkpoint_every=checkpoint_every
        )
        self.interrupted = False
        self._save()  # a path that cannot be written fails before any work is done
        bar = progress_bar(
            desc="Training", total=steps, initial=self.step, unit=" steps", disable=not progress
        )
        ended = False
        try:
            while True:
                is_last = self.step >= steps
                if self._evaluation and (is_last or self.step % evaluate_every == 0):
                    metrics = self._evaluate_once()
                    bar.set_postfix(metrics, refresh=False)
                    is_last |= until is not None and processes.broadcast(bool(until(metrics)))
                if is_last:
                    break
                self._advance()
                if not self._evaluation:
                    bar.set_postfix(self._tables.training.at(self.step), refresh=False)
                bar.update()
                if self.step % checkpoint_every == 0 and self.step < steps:
                    self._save()
            ended = True
        except KeyboardInterrupt:
            self.interrupted = True
            if processes.are_several():  # the others may be at another step, so none can go on
                raise
        finally:
            self._tables.training.forget_after(self.step)
            bar.close()
            if ended:
                self._save()
            elif self._checkpoint is not None:  # without waiting for processes that may be gone
                checkpoints.save(self._checkpoint, self._at, self._tables, self._about)
        if self.interrupted:
            warnings.warn(f"Training was interrupted after step {self.step}.", stacklevel=2)
        return self.history

    def evaluate(self, batches: Iterable[Any] | None = None) -> dict[str, float]:
        """The loss and each metric over these batches, or the trainer's own, by their weights."""
        _check_evaluation(batches)
        found = self._measure(self._evaluation if batches is None else batches)
        return {name: mean for name, (mean, _) in found.items()}

    def save(self, path: PathLike) -> None:
        """Write a checkpoint, atomically. A file that is not a checkpoint is never replaced."""
        with processes.shared_errors(CheckpointError, OSError):
            checkpoints.save(path, self._at, self._tables, self._about)

    def _advance(self) -> None:
        moved, metrics = self._steps.train(self._at, self._batch(), self._key(_TRAINING, self.step))
        self._tables.training.record(moved.step, metrics)
        self._at = moved

    def _evaluate_once(self) -> dict[str, float]:
        """The round at this step, which an earlier run may have made."""
        if not self._tables.evaluation.at(self.step):
            metrics = self._measure(self._evaluation)
            self._tables.evaluation.record(self.step, metrics)
            loss, weight = metrics.get("loss", (0.0, 0.0))
            if weight and not math.isfinite(loss):
                warnings.warn(f"The evaluation loss at step {self.step} is {loss}.", stacklevel=3)
        return self._tables.evaluation.at(self.step)

    def _measure(self, batches: Iterable[Any]) -> Metrics:
        # Every round makes the same draws, so that rounds differ by the params alone.
        keyed = ((batch, self._key(_EVALUATION, number)) for number, batch in enumerate(batches))
        found = self._steps.measure(self._at, keyed)
        if not found:
            raise ValueError("There are no batches to evaluate.")
        names = dict.fromkeys(name for each in found for name in each)
        return {name: pooled_mean([each[name] for each in found if name in each]) for name in names}

    def _save(self) -> None:
        if self._checkpoint is not None:
            self.save(self._checkpoint)

    def _key(self, use: int, number: int) -> np.ndarray:
        return _branch(self.seed, use, number).generate_state(2)

    def _batch(self) -> Any:
        if self._batches is None:
            return None
        return self._batches(np.random.default_rng(_branch(self.seed, _DATA, self.step)), self.step)


def _branch(seed: int, use: int, number: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(use, number))


def _checksum(batch: Any) -> int:
    arrays = jax.tree.leaves(as_arrays(batch, "batch"))
    return zlib.crc32(repr([(x.shape, zlib.crc32(x.tobytes())) for x in arrays]).encode())


def _check_arguments(optimizer: Any, batches: Any, seed: Any) -> None:
    if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
        raise ValueError(f"seed must be None or a whole number of at least 0, not {seed!r}.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"The optimizer must be like optax.adam(1e-3), not {optimizer!r}.")
    if batches is not None and not callable(batches):
        raise TypeError(
            "batches must be a function (rng, step) -> batch, so that a run can resume at any "
            f"step, not a {type(batches).__name__}. For arrays, use epochs(data, batch_size)."
        )


def _check_evaluation(batches: Any) -> None:
    """Refuse a single batch, whose arrays or rows would each be taken for one."""
    if isinstance(batches, Mapping | np.ndarray | jax.Array) or (
        isinstance(batches, tuple) and batches
    ):
        raise TypeError(
            f"An evaluation takes a list of batches, not a {type(batches).__name__}. For "
            "arrays, use in_batches(data, batch_size)."
        )


def _trainable(params: Any) -> Any:
    params = as_arrays(params, "params")
    if not (leaves := named_leaves(params, "params")):
        raise ValueError("There are no params to train.")
    for name, x in leaves.items():
        if x.dtype.kind != "f":
            raise TypeError(f"{name} is {x.dtype}, but only floats train. Put it in state=.")
        if not np.isfinite(x).all():
            raise ValueError(f"{name} starts with values that are not finite.")
    return params
