"""Dropout (Srivastava et al. 2014)."""

from __future__ import annotations

from probgraph.core.graph.leaves import constant
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import where
from probgraph.core.primitives.random import Keys, Uniform


def dropout(x: ArrayLike, rate: float, rng: Keys | None) -> Node:
    """Each entry times 0 with the chance `rate`, and otherwise times 1 / (1 - rate).

    Without the `RandomStream` `rng`, as in evaluation, it is `x` itself.
    """
    (x,) = promote(x, inexact=True)
    return dropped(x, rate, dropout_key(rate, rng))


def check_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be at least 0 and below 1, not {rate!r}.")


def dropout_key(rate: float, rng: Keys | None) -> Node | None:
    """A fresh key, or None if nothing is to be dropped."""
    check_rate(rate)
    if rng is not None and not isinstance(rng, Keys):
        raise TypeError(f"rng must be a pg.RandomStream or None, not {rng!r}.")
    return rng._next_key() if rng is not None and rate else None


def dropped(x: Node, rate: float, key: Node | None) -> Node:
    """Dropout by a given key, which drops the same entries each time."""
    if key is None:
        return x
    return x * where(
        Uniform()(key, zeros(x.shape, "float32")) < rate, 0, constant(1 / (1 - rate), x.dtype)
    )
