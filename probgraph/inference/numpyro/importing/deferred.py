"""Deferred calls that build our objects, recorded while their arrays are still JAX's tracers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from probgraph.distributions.base.tree import tree_map


class Deferred(NamedTuple):
    """A call to make once its arrays are nodes. Its arguments may hold other deferred calls."""

    make: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def build(self) -> Any:
        args, kwargs = tree_map((self.args, self.kwargs), Deferred, Deferred.build)
        return self.make(*args, **kwargs)


def defer(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Deferred:
    return Deferred(make, args, kwargs)


@dataclass(frozen=True)
class ArraySlot:
    """Stands for an array that was taken out of a structure."""

    position: int


def extract_arrays(structure: Any) -> tuple[Any, list[jax.Array]]:
    """The structure with a `ArraySlot` in place of each JAX array, and those arrays."""
    arrays: list[jax.Array] = []

    def take(array: jax.Array) -> ArraySlot:
        arrays.append(array)
        return ArraySlot(len(arrays) - 1)

    return tree_map(structure, jax.Array, take), arrays


def slot_positions(structure: Any) -> list[int]:
    found: list[int] = []
    tree_map(structure, ArraySlot, lambda slot: found.append(slot.position))
    return found


def fill_slots(structure: Any, values: Any) -> Any:
    return tree_map(structure, ArraySlot, lambda slot: values[slot.position])


def numpyro_name(value: object) -> str | None:
    """The name of the value's class if NumPyro defines it, and None for a user's subclass."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("numpyro.distributions.") else None
