"""Ops that pass a value on unchanged: labels, checks, printing, sharding and tuples of results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.core.graph.body import enclosing_steps
from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import (
    ArrayLike,
    BatchContext,
    Batched,
    Collective,
    Failure,
    Node,
    Op,
    intern,
)
from probgraph.core.graph.origin import current_origin
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import ShapeError, Type, normalise_axis
from probgraph.core.primitives.shapes import broadcast_arrays
from probgraph.core.runtime import callbacks, devices


class Identity(Op):
    """The base of ops whose result is their first input."""

    moves_entries = True

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def lower(self, node: Node, *args: Any) -> Any:
        return args[0]

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0]

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [g]

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return axis if position == 0 else Collective.ALL_REDUCE


class Annotation(Identity):
    """The base of ops that only label a value. Compiling drops them."""


@dataclass(frozen=True)
class Named(Annotation):
    name: str

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(inputs[0].node)


@dataclass(frozen=True)
class StopGradient(Identity):
    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return []

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(inputs[0].node)


@dataclass(frozen=True)
class Require(Identity):
    """(x, condition, *details) -> x. It is checked as soon as the condition is known."""

    message: str

    def __call__(self, *inputs: Node) -> Node:
        x, condition, *details = inputs
        if (holds := known_value(condition)) is None or (holds.ndim and not holds.all()):
            return intern(self, inputs)
        if not holds.all():
            text = self.message.format(*map(known_value, details))
            raise ValueError(f"{text[0].upper()}{text[1:]}.\n  Built at {current_origin()}")
        return x

    def failure(self, node: Node) -> Failure:
        condition, *details = broadcast_arrays(*node.inputs[1:])
        return Failure(~condition, ValueError, self.message, tuple(details))

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [self(g, *node.inputs[1:])]  # a gradient alone must fail too

    def lower(self, node: Node, *args: Any) -> Any:
        """Where no error can be raised, as in a sampler, a float becomes NaN."""
        x, holds = args[:2]
        if not node.type.is_inexact:
            return x
        if jax.__version_info__ < (0, 12) and x.dtype != np.float64:
            # There a CPU's float32 exp makes a number of a NaN that LLVM knows to be constant.
            holds = holds | jnp.isnan(x)
        return jnp.where(holds, x, np.nan)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return np.where(args[1], args[0], np.nan) if node.type.is_inexact else args[0]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(inputs[0].full(batch.length), *(x.aligned(node.ndim) for x in inputs[1:]))


@dataclass(frozen=True)
class RequireAccuracy(Require):
    """A check that a finite derivative is accurate, which a Metropolis step does not need."""


@dataclass(frozen=True)
class RequireForGradient(Identity):
    """(x, condition) -> x, whose derivative is put through `check` with that condition."""

    check: Require

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [self.check(g, node.inputs[1])]


@dataclass(frozen=True)
class Bundle(Op):
    """Several nodes as the results of one. A rewrite puts it for an op with several results."""

    def infer(self, *inputs: Node) -> Type:
        return Type.tuple_of(x.type for x in inputs)


@dataclass(frozen=True)
class Output(Op):
    """One result of an op that has several."""

    position: int

    def __call__(self, *inputs: Node) -> Node:
        (x,) = inputs
        return x.inputs[self.position] if isinstance(x.op, Bundle) else intern(self, inputs)

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type.parts[self.position]

    def lower(self, node: Node, *args: Any) -> Any:
        return args[0][self.position]

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0][self.position]


def results(node: Node) -> list[Node]:
    """All the results of an op that has several."""
    return [Output(i)(node) for i in range(len(node.type.parts))]


def require(x: Node, condition: ArrayLike, message: str, *details: ArrayLike) -> Node:
    """`x`, or a ValueError unless the scalar `condition` holds. `details` fill in the message."""
    return Require(message)(x, as_node(condition), *map(as_node, details))


def require_lengths(x: Node, condition: ArrayLike, message: str, *lengths: ArrayLike) -> Node:
    """`require` for a condition on lengths, which is a ShapeError if they are known already."""
    if condition is False:
        text = message.format(*lengths)
        raise ShapeError(f"{text[0].upper()}{text[1:]}.\n  Built at {current_origin()}")
    return require(x, condition, message, *lengths)


def stop_gradient(x: ArrayLike) -> Node:
    """`x`, treated as a constant by every derivative."""
    return StopGradient()(as_node(x))


@dataclass(frozen=True)
class Shard(Identity):
    axis: int
    foldable = False  # a constant, such as an empty cache, may be worth dividing too

    def lower(self, node: Node, *args: Any) -> Any:
        return devices.constrain(args[0], enclosing_mesh(), self.axis) if node.size else args[0]

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [self(g)]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return Shard(self.axis + 1)(inputs[0].node)


def shard(x: ArrayLike, axis: int = 0) -> Node:
    """`x`, with `axis` divided among the `devices=` of the function or trainer that computes it.

    The work on either side of it is divided likewise, and so is its gradient. The devices need not
    divide the length. Without `devices=` it does nothing.
    """
    x = as_node(x)
    return Shard(normalise_axis(axis, x.ndim))(x)


def enclosing_mesh() -> Any:
    """In traced code, the several devices over which XLA is to partition it, or else None."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if devices.AXIS in mesh.auto_axes and mesh.size > 1 else None


@dataclass(frozen=True)
class Print(Identity):
    """(x, the step of each loop around it) -> x."""

    message: str
    foldable = False
    repeatable = False
    calls_host = True

    def lower(self, node: Node, *args: Any) -> Any:
        callbacks.run_on_host(self._show, *args)
        return args[0]

    def _show(self, value: np.ndarray, *steps: np.ndarray) -> None:
        place = f" (step {', '.join(map(str, steps))})" if steps else ""
        print(f"{self.message}{place}: {value}", flush=True)


def debug_print(x: ArrayLike, message: str | None = None) -> Node:
    """`x`, printed each time that it is computed. Inside a loop the step is printed too."""
    x = as_node(x)
    return Print(message or x.name or "value")(x, *enclosing_steps())
