"""The compiled work on one batch: a step of the optimiser, or a measurement."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from probgraph.core.runtime import callbacks, devices, xla
from probgraph.core.runtime.devices import constrain
from probgraph.imports import importing
from probgraph.models.training.checkpoints import TrainingState
from probgraph.models.training.data import as_arrays, batch_axes, named_leaves
from probgraph.models.training.history import Metrics
from probgraph.models.training.objective import BatchResult, LossFunction, Objective

_SHAPES_KEPT = 64


class NonFiniteError(FloatingPointError):
    """A step gave NaN or an infinity. It was not taken, so the trainer is as it was before it."""


class Steps:
    """A loss and an optimiser, compiled when a batch of a new shape comes."""

    def __init__(
        self,
        loss: LossFunction,
        optimizer: Any,
        params: Any,
        state: Any,
        mesh: Mesh | None,
        batch_axis: Any,
    ) -> None:
        self._loss, self._optimizer = loss, optimizer
        self._mesh, self._batch_axis = mesh, batch_axis
        self._params, self._state = jax.tree.map(_type, (params, state))
        self._version = functools.lru_cache(_SHAPES_KEPT)(self._build)

    def check(self, batch: Any, training: bool) -> None:
        """Build the graph for a batch, which finds wrong shapes and compiles nothing."""
        self._version_for(as_arrays(batch, "batch"), training)

    def initial_optimizer_state(self, params: Any) -> Any:
        with xla.double_precision():
            return xla.compile_function(self._optimizer.init, params)(params)

    def on_devices(self, at: TrainingState) -> TrainingState:
        """A copy on the devices, so that no step or measurement has to fetch it from the host."""
        with xla.double_precision():
            trees = jax.tree.map(lambda x: devices.place_argument(x, self._mesh), at[2:])
        return TrainingState(at.seed, at.step, *trees)

    def train(
        self, at: TrainingState, batch: Any, key: np.ndarray
    ) -> tuple[TrainingState, Metrics]:
        """The training state after a step, and the metrics of the batch before it."""
        batch = as_arrays(batch, "batch")
        metrics, (*moved, finite) = self._version_for(batch, True)(at, batch, key)
        if not (math.isfinite(loss := metrics["loss"][0]) and np.asarray(finite).all()):
            cause = self._describe_nonfinite(loss, finite)
            raise NonFiniteError(
                f"Step {at.step + 1} was not taken, since {cause}. Look for "
                "NaN in the batch, or lower the learning rate, or clip the gradients."
            )
        return TrainingState(at.seed, at.step + 1, *moved), _check_weights(metrics)

    def measure(
        self, at: TrainingState, batches: Iterable[tuple[Any, np.ndarray]]
    ) -> list[Metrics]:
        """The metrics of each batch of an evaluation round. Each comes with its random key."""
        found, first = [], None
        for batch, key in batches:
            batch = as_arrays(batch, "batch")
            version = self._version_for(batch, False)
            first = first or version.rows
            _require_proportional(first, version.rows)
            found.append(_check_weights(version(at, batch, key)[0]))
        return found

    def _version_for(self, batch: Any, training: bool) -> _CompiledStep:
        leaves, structure = jax.tree.flatten(batch)
        return self._version(training, structure, *((x.shape, x.dtype) for x in leaves))

    def _build(self, training: bool, structure: Any, *types: Any) -> _CompiledStep:
        batch = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*each) for each in types])
        axes = batch_axes(batch, self._batch_axis)
        objective = Objective(self._loss, self._params, self._state, batch, axes, training)
        return _CompiledStep(objective, self._optimizer, self._mesh, axes)

    def _describe_nonfinite(self, loss: float, finite: Any) -> str:
        if not math.isfinite(loss):
            return f"its loss is {loss}"
        names = named_leaves(self._params, "params")
        labels = [
            f"{what} of {name}" for what in ("gradient's norm", "new value") for name in names
        ]
        labels += [f"new value of {name}" for name in named_leaves(self._state, "state")]
        return f"the {labels[np.argmin(np.asarray(finite))]} is not finite"


class _CompiledStep:
    """The executable for one objective. No argument is donated, so a failed step costs nothing."""

    def __init__(
        self, objective: Objective, optimizer: Any, mesh: Mesh | None, axes: Sequence[int | None]
    ) -> None:
        self._objective, self._optimizer = objective, optimizer
        self._mesh, self._axes, self.rows = mesh, axes, objective.rows
        self._names = [*objective.names, *["gradient_norm"] * objective.training]
        self._compiled: tuple[xla.Executable, Any] | None = None

    def __call__(self, at: TrainingState, batch: Any, key: np.ndarray) -> tuple[Metrics, Any]:
        args: Any = batch, at.optimizer, at.params, at.state, np.int64(at.step), key
        with xla.double_precision(), callbacks.original_errors():
            if self._compiled is None:
                constants = [
                    devices.place_argument(x, self._mesh) for x in self._objective.constants
                ]
                # Not the arrays: those of a cached executable have a layout, which `cond` refuses.
                types = self._each(devices.abstract_argument, *args, constants)
                work = devices.on_mesh(self._work, self._mesh)
                self._compiled = xla.compile_function(work, *types), constants
            executable, constants = self._compiled
            if self._mesh is not None:
                args = self._each(devices.place_argument, *args)
            pairs, failure, moved = executable(*args, constants)
            self._objective.checks.raise_for(np.asarray(failure).tolist())
            return dict(zip(self._names, map(tuple, np.asarray(pairs).tolist()))), moved

    def _each(self, change: Callable[..., Any], batch: Any, *others: Any) -> tuple[Any, ...]:
        """The arguments with `change(array, mesh, axis)` for each. Only the batch is divided."""
        leaves, structure = jax.tree.flatten(batch)
        divided = [change(x, self._mesh, axis) for x, axis in zip(leaves, self._axes)]
        copies = jax.tree.map(lambda x: change(x, self._mesh), others)
        return jax.tree.unflatten(structure, divided), *copies

    def _work(self, batch: Any, optimizer_state: Any, params: Any, state: Any, *others: Any) -> Any:
        outcome, failure = self._objective(params, state, batch, *others)
        pairs, moved = [outcome.metrics[name] for name in self._objective.names], None
        if self._objective.training:
            params, optimizer_state = self._update(params, optimizer_state, outcome)
            squares = jnp.stack([_sum_of_squares(x) for x in jax.tree.leaves(outcome.gradients)])
            pairs.append((jnp.sqrt(squares.sum()), 1.0))
            sound = [jnp.isfinite(x).all() for x in jax.tree.leaves(params)]
            sound += jax.tree.leaves(jax.tree.map(_has_no_new_nan, outcome.state, state))
            finite = jnp.append(jnp.isfinite(squares), jnp.stack(sound))
            moved = params, outcome.state, optimizer_state, finite
        return constrain((jnp.array(pairs), jnp.array(failure), moved), self._mesh)

    def _update(self, params: Any, old: Any, outcome: BatchResult) -> tuple[Any, Any]:
        with importing:
            import optax
        update = optax.with_extra_args_support(self._optimizer).update
        changes, new = update(outcome.gradients, old, params, value=outcome.metrics["loss"][0])
        # With float64 on, some of Optax's arithmetic widens its state.
        new = jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.astype(y.dtype), new, old)
        return optax.apply_updates(params, changes), new


def _has_no_new_nan(new: Any, old: Any) -> Any:
    """A state may hold infinities, as a running minimum does, or start as NaN for "not yet"."""
    return ~jnp.any(jnp.isnan(new) & ~jnp.isnan(old))


def _require_proportional(first: dict[str, int], other: dict[str, int]) -> None:
    """A round's mean must not depend on which array's rows weigh its batches."""
    ratios = {other[name] / first[name] for name in first.keys() & other.keys() if first[name]}
    if len(ratios) > 1:
        raise ValueError(
            f"Two evaluation batches have the rows {first} and {other}, so it is not clear how to "
            "weigh them. Return Loss(value, weight) to say what the loss is a mean of."
        )


def _check_weights(metrics: Metrics) -> Metrics:
    for name, (_, weight) in metrics.items():
        if not 0 <= weight < math.inf:
            raise ValueError(f"The weight of the {name} must be finite and at least 0: {weight}.")
    return metrics


def _type(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _sum_of_squares(x: Any) -> Any:
    return jnp.sum(jnp.square(x.astype(jnp.promote_types(x.dtype, np.float32))))
