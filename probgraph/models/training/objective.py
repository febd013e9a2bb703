"""What a loss function is given and returns, and its graph as a function that JAX can trace."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.compile.checks import Checks
from probgraph.core.compile.program import Program
from probgraph.core.graph.traversal import free_variables
from probgraph.core.primitives.random import KeyState
from probgraph.core.rewrites.dynamic_shapes import resolve_windows
from probgraph.core.rewrites.phases import optimise, stabilise
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import ArrayLike, as_scalar
from probgraph.models.training.data import first_difference, named_leaves


@dataclass(frozen=True)
class Context:
    """The third argument of a loss function.

    Attributes:
        rng: A stream whose draws follow from the trainer's seed and the step alone.
        training: False in an evaluation round, where dropout should be off.
        state: The non-trainable state, as nodes.
        step: The number of steps taken so far, as an integer node.
    """

    rng: RandomStream
    training: bool
    state: Any
    step: Node


@dataclass(frozen=True, eq=False)
class Loss:
    """What a loss function returns, if a scalar alone is not enough.

    Attributes:
        value: The scalar to minimise, a mean over the batch. An evaluation that has metrics
            alone may give None.
        weight: How many things it is the mean of, such as the tokens that are not padding. By
            default, the length of the batch's first array along its `batch_axis`.
        metrics: More scalars to record, by name. Each is a mean with the same weight, or a pair
            (mean, weight).
        state: The next non-trainable state. None keeps it. Evaluation never changes it.
    """

    value: ArrayLike
    weight: ArrayLike = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    state: Any = None


LossFunction = Callable[[Any, Any, Context], Any]


class BatchResult(NamedTuple):
    """The results for one batch. Evaluation has neither gradients nor a state."""

    metrics: dict[str, tuple[Any, Any]]  # (mean, weight), with the loss under "loss"
    gradients: Any = None
    state: Any = None


class Objective:
    """A loss function's graph, built and checked for arguments of these shapes.

    Attributes:
        rows: If the loss states no weight, the rows of each array. The first is then the weight.
    """

    def __init__(
        self,
        loss: LossFunction,
        params: Any,
        state: Any,
        batch: Any,
        axes: Sequence[int | None],
        training: bool,
    ) -> None:
        params, state = _inputs(params, "params"), _inputs(state, "state")
        batch, step = _inputs(batch, "batch"), pg.scalar("step", "int64")
        rng = RandomStream(0)
        (stream,) = free_variables([rng.next_key()])
        found = _as_loss(loss(params, batch, Context(rng, training, state, step)))
        self.rows = _rows(batch, axes) if found.weight is None else {}
        weight = next(iter(self.rows.values()), 1) if found.weight is None else found.weight
        outcome = BatchResult(_metrics(found, weight, training))
        self.training, self.names = training, list(outcome.metrics)
        if training:
            gradients = _gradients(pg.asarray(found.value), params)
            outcome = BatchResult(outcome.metrics, gradients, _next_state(found.state, state))

        results, self._structure = jax.tree.flatten(outcome)
        inputs = jax.tree.leaves((params, state, batch, step, stream))
        _refuse_other_inputs(results, set(inputs))
        self._count, self.checks = len(results), Checks()
        results, record = self.checks.watch(stabilise(resolve_windows(results)))
        self._program = Program(inputs, optimise([*results, *(record or ())]))
        self.constants = self._program.constants

    def __call__(
        self, params: Any, state: Any, batch: Any, step: Any, key: Any, constants: Sequence[Any]
    ) -> tuple[BatchResult, list[Any]]:
        """The outcome, and the values for `checks.raise_for`. `key` is two 32-bit words."""
        stream = jnp.append(key, jnp.uint32(0))  # its count of calls: the key is new for each
        found = self._program(jax.tree.leaves((params, state, batch, step, stream)), constants)
        return jax.tree.unflatten(self._structure, found[: self._count]), found[self._count :]


def _inputs(tree: Any, root: str) -> Any:
    nodes = [pg.tensor(name, x.shape, x.dtype) for name, x in named_leaves(tree, root).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), nodes)


def _as_loss(found: Any) -> Loss:
    if isinstance(found, Loss):
        return found
    if isinstance(found, Node):
        return Loss(found)
    if hasattr(found, "mean") and hasattr(found, "weight"):  # such as a `TokenLoss`
        return Loss(found.mean, found.weight)
    raise TypeError(f"The loss function must return a node or a Loss, not {found!r}.")


def _rows(batch: Any, axes: Sequence[int | None]) -> dict[str, int]:
    leaves = named_leaves(batch, "batch").items()
    return {name: x.shape[axis] for (name, x), axis in zip(leaves, axes) if axis is not None}


def _metrics(loss: Loss, usual: ArrayLike, training: bool) -> dict[str, tuple[Node, Node]]:
    if taken := {"loss", "gradient_norm", "step", "split"} & loss.metrics.keys():
        raise ValueError(f"The trainer records {taken.pop()!r} itself. Rename that metric.")
    own = {} if loss.value is None else {"loss": loss.value}
    if not own and (training or not loss.metrics):
        raise ValueError("A Loss needs a value, unless it is an evaluation's and has metrics.")
    metrics = {}
    for name, metric in {**own, **loss.metrics}.items():
        mean, weight = metric if isinstance(metric, tuple) else (metric, usual)
        metrics[name] = _scalar(mean, f"The {name}"), _scalar(weight, f"The weight of the {name}")
    return metrics


def _scalar(value: ArrayLike, role: str) -> Node:
    return pg.astype(as_scalar(value, role), "float64")


def _gradients(value: Node, params: Any) -> Any:
    leaves, structure = jax.tree.flatten(params)
    used = set(free_variables([value]))
    if unused := [str(x.name) for x in leaves if x not in used]:
        message = f"The loss does not depend on {', '.join(unused)}"
        if len(unused) == len(leaves):
            raise ValueError(f"{message}, so there is nothing to train.")
        warnings.warn(f"{message}.", stacklevel=2)
    return jax.tree.unflatten(structure, pg.grad(value, leaves, disconnected_inputs="ignore"))


def _next_state(new: Any, old: Any) -> Any:
    if new is None:
        return old
    found = {name: pg.asarray(x) for name, x in named_leaves(new, "state").items()}
    expected = named_leaves(old, "state")
    if difference := first_difference(found, expected):
        raise TypeError(f"A step must keep the form of the state, but after it {difference}.")
    return jax.tree.unflatten(jax.tree.structure(old), [found[name] for name in expected])


def _refuse_other_inputs(results: Sequence[Node], inputs: set[Node]) -> None:
    """Refuse whatever a checkpoint could not restore."""
    for x in free_variables(results):
        if isinstance(x.op, KeyState) and x not in inputs:
            raise ValueError("The loss draws from a stream of its own. Draw from context.rng.")
        if x not in inputs:
            raise pg.MissingInputError(
                f"The loss depends on {x}, which a checkpoint could not restore. Put it in the "
                f"params, the state or the batch.\n  Made at {x.origin}"
            )
