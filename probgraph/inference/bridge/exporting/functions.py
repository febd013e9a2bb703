"""A model's graphs as JAX functions of the values of its sites."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables
from probgraph.core.primitives.casting import jax_dtype
from probgraph.core.primitives.random import KeyState

Values = Mapping[Node, Any]  # by the leaf that stands for each site


class SiteFunction:
    """Bound graphs, computed from those values that they need."""

    def __init__(self, *outputs: Node) -> None:
        self.leaves = [x for x in free_variables(outputs) if not isinstance(x.op, KeyState)]
        self._function = pg.to_jax(self.leaves, list(outputs))

    def __call__(self, values: Values, key: jax.Array | None = None) -> list[jax.Array]:
        arrays = (jnp.asarray(values[x]).astype(jax_dtype(x)) for x in self.leaves)
        return self._function(*arrays, key=key)

    def of(self, leaf: Node, values: Values) -> Callable[[Any], jax.Array]:
        """Its one output as a function of one leaf, whose value may have more axes in front."""

        def function(x: Any) -> jax.Array:
            if jnp.ndim(x) > leaf.ndim:
                return jax.vmap(function)(x)
            return self({**values, leaf: jnp.broadcast_to(x, leaf.shape)})[0]

        return function


def over_keys(draw: Callable[[jax.Array], jax.Array], key: jax.Array, shape: Sequence[int]) -> Any:
    """Independent draws, with `shape` in front."""
    if not shape:
        return draw(key)
    return jax.vmap(lambda own: over_keys(draw, own, shape[1:]))(jax.random.split(key, shape[0]))
