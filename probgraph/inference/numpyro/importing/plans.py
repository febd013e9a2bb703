"""How to build one of our objects, written down while its arrays are still JAX's tracers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from probgraph.distributions.base.tree import mapped


class Plan(NamedTuple):
    """A call to make once its arrays are nodes. Its arguments may hold other plans."""

    make: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def build(self) -> Any:
        args, kwargs = mapped((self.args, self.kwargs), Plan, Plan.build)
        return self.make(*args, **kwargs)


def plan(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    return Plan(make, args, kwargs)


@dataclass(frozen=True)
class Slot:
    """Stands for an array that was taken out of a structure."""

    position: int


def emptied(structure: Any) -> tuple[Any, list[jax.Array]]:
    """The structure with a slot for each of JAX's arrays, and those arrays."""
    arrays: list[jax.Array] = []

    def take(array: jax.Array) -> Slot:
        arrays.append(array)
        return Slot(len(arrays) - 1)

    return mapped(structure, jax.Array, take), arrays


def positions(structure: Any) -> list[int]:
    found: list[int] = []
    mapped(structure, Slot, lambda slot: found.append(slot.position))
    return found


def filled(structure: Any, values: Any) -> Any:
    return mapped(structure, Slot, lambda slot: values[slot.position])


def numpyro_name(value: object) -> str | None:
    """The name of its class if that is NumPyro's own. A subclass may mean something else."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("numpyro.distributions.") else None
