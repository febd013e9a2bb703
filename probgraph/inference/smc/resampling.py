"""The ops that act on all particles at once: resampling, and tracing one particle's ancestors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from probgraph.core.graph.node import Node
from probgraph.core.graph.types import FLOAT, Type
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.runtime.devices import constrain
from probgraph.inference.traced import put, read

PARENT = np.dtype("int32")
RESAMPLING_THRESHOLD = 0.5  # resample when the effective share of particles is below this


def systematic(weights: jax.Array, u: jax.Array, count: int) -> jax.Array:
    """Systematic resampling: the particles under the points (k + u) / count.

    The weights sum to 1, and are laid end to end.
    Each particle marks the first point at or after its own start, and an unmarked point belongs
    to the last mark before it. That is two passes, with no sort and no search.
    """
    sequential, parallel = (functools.partial(way, count=count) for way in (_sequential, _parallel))
    return lax.platform_dependent(weights, u, cpu=sequential, default=parallel)


def _parallel(weights: jax.Array, u: jax.Array, count: int) -> jax.Array:
    firsts = _first_point(jnp.pad(jnp.cumsum(weights[:-1]), (1, 0)), weights, u, count)
    marks = jnp.zeros(count + 1, PARENT).at[firsts].max(jnp.arange(len(weights), dtype=PARENT))
    return lax.cummax(marks[:count])


def _sequential(weights: jax.Array, u: jax.Array, count: int) -> jax.Array:
    def mark(i: jax.Array, state: Any) -> Any:
        total, marks = state
        weight = read(weights, i)
        return total + weight, put(marks, _first_point(total, weight, u, count), i.astype(PARENT))

    def spread(k: jax.Array, state: Any) -> Any:
        last, parents = state
        last = jnp.maximum(last, read(marks, k))
        return last, put(parents, k, last)

    _, marks = lax.fori_loop(0, len(weights), mark, (0.0, jnp.zeros(count + 1, PARENT)))
    return lax.fori_loop(0, count, spread, (PARENT.type(0), jnp.zeros(count, PARENT)))[1]


def _first_point(start: jax.Array, weight: jax.Array, u: jax.Array, count: int) -> jax.Array:
    """The first point at or after `start`, or `count` for a particle of no weight."""
    first = jnp.where(weight > 0, jnp.clip(jnp.ceil(start * count - u), 0, count), count)
    return first.astype(PARENT)


@dataclass(frozen=True)
class Resample(JaxOp):
    """(log weights, u, *columns) -> (log total, effective number, parents, log weights, *columns).

    The new weights sum to 1. While they are even enough, each particle is its own parent.

    With a `mesh` the particles lie along it, and XLA divides the rest of the step to match. Every
    device sees all the weights, so resampling is that of one device.
    """

    mesh: Mesh | None = None

    def infer(self, *inputs: Node) -> Type:
        weights, _, *columns = (x.type for x in inputs)
        scalar = Type((), FLOAT)
        return Type.tuple_of([scalar, scalar, Type(weights.shape, PARENT), weights, *columns])

    def apply(self, *args: Any) -> Any:
        log_weights, u, *columns = args
        mesh = self.mesh
        log_weights = constrain(constrain(log_weights, mesh, 0), mesh, None)
        count, top = len(log_weights), jnp.max(log_weights)
        is_dead = top == -np.inf
        weights = jnp.exp(log_weights - jnp.where(is_dead, 0, top))
        total = jnp.sum(weights)
        log_total = top + jnp.log(total)
        effective = jnp.where(is_dead, 0, total**2 / jnp.sum(weights**2))
        is_due = (effective < RESAMPLING_THRESHOLD * count) & ~is_dead
        parents, log_weights = lax.cond(
            is_due,
            lambda: (systematic(weights / total, u, count), jnp.full(count, -math.log(count))),
            lambda: (
                jnp.arange(count, dtype=PARENT),
                log_weights - jnp.where(is_dead, 0, log_total),
            ),
        )
        if mesh is None:
            return log_total, effective, parents, log_weights, *_take(columns, parents)
        parents, log_weights = constrain(constrain((parents, log_weights), mesh, None), mesh, 0)
        # States cross between devices only in the steps that resample.
        chosen = lax.cond(
            is_due,
            lambda own: constrain(_take(constrain(own, mesh, None), parents), mesh, 0),
            lambda own: own,
            constrain(columns, mesh, 0),
        )
        return log_total, effective, parents, log_weights, *constrain(chosen, mesh, 0)


@dataclass(frozen=True)
class Lineage(JaxOp):
    """(final log weights, u, parents, *histories) -> the path of one particle, drawn by weight.

    Row t of a history holds the particles before the resampling in row t of `parents`. With a
    `mesh`, the histories stay divided along it.
    """

    mesh: Mesh | None = None

    def infer(self, *inputs: Node) -> Type:
        return Type.tuple_of(x.type.with_shape((x.shape[0], *x.shape[2:])) for x in inputs[3:])

    def apply(self, *args: Any) -> Any:
        log_weights, u, parents, *histories = args

        def entry(history: jax.Array, t: jax.Array, particle: jax.Array) -> jax.Array:
            if self.mesh is None:
                return history[t, particle]
            # An index would make XLA copy the whole history to every device.
            row = constrain(history, self.mesh, 1)[t]
            is_it = lax.broadcasted_iota(PARENT, row.shape, 0) == particle
            return jnp.sum(jnp.where(is_it, row, 0), 0, row.dtype)

        def back(child: jax.Array, t: jax.Array) -> Any:
            parent = entry(parents, t, child)
            return parent, tuple(entry(x, t, parent) for x in histories)

        last = systematic(jnp.exp(constrain(log_weights, self.mesh, None)), u, 1)[0]
        return lax.scan(back, last, jnp.arange(len(parents)), reverse=True)[1]


def _take(columns: Sequence[jax.Array], parents: jax.Array) -> list[jax.Array]:
    places = parents.astype("uint32")  # which spares the test for a negative index
    return [x.at[places].get(mode="promise_in_bounds") for x in columns]
