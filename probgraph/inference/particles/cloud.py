"""The ops on a whole cloud of particles: resampling it, and following one line of descent."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.node import Node
from probgraph.core.ops.foreign import JaxOp
from probgraph.core.types import FLOAT, Type

PARENT = np.dtype("int32")
LEAST_SHARE = 0.5  # of the particles, below which their effective number calls for resampling


def systematic(weights: jax.Array, u: jax.Array, count: int) -> jax.Array:
    """The particles under the points (k + u) / count, with weights that sum to 1 laid end to end.

    Each particle marks the first point at or after its own start, and an unmarked point belongs
    to the last mark before it. That is two passes, with no sort and no search.
    """

    def mark(i: jax.Array, state: Any) -> Any:
        total, marks = state
        weight = _at(weights, i)
        first = jnp.where(weight > 0, jnp.clip(jnp.ceil(total * count - u), 0, count), count)
        return total + weight, _put(marks, first.astype(PARENT), i.astype(PARENT))

    def spread(k: jax.Array, state: Any) -> Any:
        last, parents = state
        last = jnp.maximum(last, _at(marks, k))
        return last, _put(parents, k, last)

    _, marks = lax.fori_loop(0, len(weights), mark, (0.0, jnp.zeros(count + 1, PARENT)))
    return lax.fori_loop(0, count, spread, (PARENT.type(0), jnp.zeros(count, PARENT)))[1]


@dataclass(frozen=True)
class Resample(JaxOp):
    """(log weights, u, *columns) -> (log total, effective number, parents, log weights, *columns).

    The new weights sum to 1. While they are even enough, each particle is its own parent.
    """

    def infer(self, *inputs: Node) -> Type:
        weights, _, *columns = (x.type for x in inputs)
        scalar = Type((), FLOAT)
        return Type.tuple_of([scalar, scalar, Type(weights.shape, PARENT), weights, *columns])

    def apply(self, *args: Any) -> Any:
        log_weights, u, *columns = args
        count, top = len(log_weights), jnp.max(log_weights)
        is_dead = top == -np.inf
        weights = jnp.exp(log_weights - jnp.where(is_dead, 0, top))
        total = jnp.sum(weights)
        log_total = top + jnp.log(total)
        effective = jnp.where(is_dead, 0, total**2 / jnp.sum(weights**2))
        parents, log_weights = lax.cond(
            (effective < LEAST_SHARE * count) & ~is_dead,
            lambda: (systematic(weights / total, u, count), jnp.full(count, -math.log(count))),
            lambda: (
                jnp.arange(count, dtype=PARENT),
                log_weights - jnp.where(is_dead, 0, log_total),
            ),
        )
        places = parents.astype("uint32")  # which spares the test for a negative index
        chosen = (x.at[places].get(mode="promise_in_bounds") for x in columns)
        return log_total, effective, parents, log_weights, *chosen


@dataclass(frozen=True)
class Lineage(JaxOp):
    """(final log weights, u, parents, *histories) -> the path of one particle, drawn by weight.

    Row t of a history holds the particles before the resampling in row t of `parents`.
    """

    def infer(self, *inputs: Node) -> Type:
        return Type.tuple_of(x.type.with_shape((x.shape[0], *x.shape[2:])) for x in inputs[3:])

    def apply(self, *args: Any) -> Any:
        log_weights, u, parents, *histories = args

        def back(child: jax.Array, t: jax.Array) -> Any:
            parent = parents[t, child]
            return parent, tuple(x[t, parent] for x in histories)

        last = systematic(jnp.exp(log_weights), u, 1)[0]
        return lax.scan(back, last, jnp.arange(len(parents)), reverse=True)[1]


def _at(x: jax.Array, i: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False)


def _put(x: jax.Array, i: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, value, i, 0, allow_negative_indices=False)
