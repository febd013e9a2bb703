"""The compiled work on one batch: a step of the optimiser, or a measurement."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.core import backend, callbacks
from probgraph.models.training.checkpoints import Position
from probgraph.models.training.objective import LossFunction, Objective
from probgraph.models.training.trees import as_arrays, named_leaves

Metrics = dict[str, tuple[float, float]]  # (mean, weight)

_SHAPES_KEPT = 64


class NonFiniteError(FloatingPointError):
    """A step gave NaN or an infinity. It was not taken, so the trainer is as it was before it."""


class Steps:
    """Executables for a loss and an optimiser, made when a batch of a new shape comes."""

    def __init__(self, loss: LossFunction, optimizer: Any, params: Any, state: Any) -> None:
        self._loss, self._optimizer = loss, optimizer
        self._params, self._state = jax.tree.map(_type, (params, state))
        self._objective = functools.lru_cache(_SHAPES_KEPT)(self._build)
        self._executable = functools.lru_cache(_SHAPES_KEPT)(self._compile)

    def check(self, batch: Any, training: bool) -> None:
        """Build the graph for a batch, which finds wrong shapes and compiles nothing."""
        self._objective(training, *_signature(as_arrays(batch, "batch")))

    def initial_optimizer_state(self, params: Any) -> Any:
        with backend.double_precision():
            return backend.compile_function(self._optimizer.init, params)(params)

    def train(self, at: Position, batch: Any, key: np.ndarray) -> tuple[Position, Metrics]:
        """The position after a step, and the metrics of the batch before it."""
        metrics, (params, state, optimizer, finite) = self._run(True, at, batch, key)
        if not (math.isfinite(metrics["loss"][0]) and np.asarray(finite).all()):
            raise NonFiniteError(
                f"Step {at.step + 1} was not taken, since {self._blame(metrics, finite)}. Look "
                "for NaN in the batch, or lower the learning rate, or clip the gradients."
            )
        return Position(at.seed, at.step + 1, params, state, optimizer), metrics

    def measure(self, at: Position, batch: Any, key: np.ndarray) -> Metrics:
        return self._run(False, at, batch, key)[0]

    def _run(self, training: bool, at: Position, batch: Any, key: Any) -> tuple[Metrics, Any]:
        batch = as_arrays(batch, "batch")
        with backend.double_precision(), callbacks.original_errors():
            run = self._executable(training, *_signature(batch))
            return run(at.params, at.state, at.optimizer, batch, np.int64(at.step), key)

    def _build(self, training: bool, structure: Any, *types: Any) -> Objective:
        batch = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*each) for each in types])
        return Objective(self._loss, self._params, self._state, batch, training)

    def _compile(self, training: bool, structure: Any, *types: Any) -> Callable[..., Any]:
        objective = self._objective(training, structure, *types)
        constants, names = jax.device_put(objective.constants), []

        def work(params: Any, state: Any, optimizer: Any, *others: Any) -> Any:
            outcome, record = objective(params, state, *others)
            metrics, moved = outcome.metrics, None
            if training:
                params, optimizer = self._update(params, optimizer, outcome)
                squares = jnp.stack(
                    [_sum_of_squares(x) for x in jax.tree.leaves(outcome.gradients)]
                )
                metrics |= {"gradient_norm": (jnp.sqrt(squares.sum()), 1.0)}
                are_finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(params)]
                finite = jnp.append(jnp.isfinite(squares), jnp.stack(are_finite))
                moved = params, outcome.state, optimizer, finite
            names[:] = metrics
            return jnp.array(list(metrics.values())), record, moved

        compiled: Any = None

        def run(*args: Any) -> tuple[Metrics, Any]:
            nonlocal compiled
            if compiled is None:
                compiled = backend.compile_function(work, *args, constants)
            pairs, record, moved = compiled(*args, constants)
            objective.checks.raise_for(record)
            rows = np.asarray(pairs).tolist()
            return {name: (x if n else math.nan, n) for name, (x, n) in zip(names, rows)}, moved

        return run

    def _update(self, params: Any, optimizer: Any, outcome: Any) -> tuple[Any, Any]:
        import optax

        update = optax.with_extra_args_support(self._optimizer).update
        changes, new = update(
            outcome.gradients, optimizer, params, value=outcome.metrics["loss"][0]
        )
        new = jax.tree.map(
            lambda x, old: x if x.dtype == old.dtype else x.astype(old.dtype), new, optimizer
        )
        return optax.apply_updates(params, changes), new

    def _blame(self, metrics: Metrics, finite: Any) -> str:
        if not math.isfinite(loss := metrics["loss"][0]):
            return f"its loss is {loss}"
        names = named_leaves(self._params, "params")
        labels = [f"the {what} of {name}" for what in ("gradient", "new value") for name in names]
        return f"{labels[np.argmin(np.asarray(finite))]} is not finite"


def _type(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _signature(batch: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(batch)
    return structure, *((x.shape, x.dtype) for x in leaves)


def _sum_of_squares(x: Any) -> Any:
    return jnp.sum(jnp.square(x))
