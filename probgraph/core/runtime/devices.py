"""Which devices a call uses, and how arrays are laid out on them.

A `Split` array changes where the work is done and never what is computed: XLA partitions the one
program and adds the sums across devices. So it suits any graph, and any length.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from probgraph.core.runtime import processes, xla

AXIS = "devices"

Devices = int | Literal["all"] | Sequence[Any]


def mesh_of(devices: Devices) -> Mesh:
    """A line of devices: the first so many of `jax.devices()`, "all" of them, or those listed."""
    xla.prepare()  # before the question starts the backend
    chosen = _chosen(devices, jax.devices() if processes.are_several() else jax.local_devices())
    hosts = {device.process_index for device in chosen}
    if hosts != {jax.process_index()} and len(hosts) < jax.process_count():
        raise ValueError(
            f"devices={devices!r} leaves out some of the {jax.process_count()} processes. "
            'Use "all", or `with probgraph.this_host_alone():` for work that is not shared.'
        )
    return Mesh(np.array(chosen), (AXIS,), axis_types=(AxisType.Auto,))


def _chosen(devices: Devices, present: Sequence[Any]) -> Sequence[Any]:
    if isinstance(devices, str) and devices == "all":
        return present
    if isinstance(devices, Integral) and not isinstance(devices, bool):
        if 1 <= (count := int(devices)) <= len(present):
            return present[:count]
        hint = f" Set JAX_NUM_CPU_DEVICES={count} before Python starts, to divide the CPU."
        raise ValueError(
            f"devices must be from 1 to {len(present)}, the number that JAX has, not {count}."
            + hint * (count > 1 and present[0].platform == "cpu")
        )
    if not isinstance(devices, list | tuple) or not all(isinstance(x, jax.Device) for x in devices):
        raise TypeError(f'devices must be a count, "all" or a list of devices, not {devices!r}.')
    if len(set(devices)) < len(devices) or len({x.platform for x in devices}) != 1:
        raise ValueError(f"devices must be distinct, of one kind, and at least one: {devices!r}.")
    return devices


def along(mesh: Mesh, axis: int | None = 0) -> NamedSharding:
    """The layout that divides one axis among the devices, or with None gives each a copy."""
    return NamedSharding(mesh, PartitionSpec(*([] if axis is None else [*[None] * axis, AXIS])))


def padded_count(count: int, mesh: Mesh) -> int:
    """The least multiple of the number of devices that is no less than `count`."""
    return -(-count // mesh.size) * mesh.size


def placed(tree: Any, mesh: Mesh, axis: int | None = None) -> Any:
    """Host arrays on the devices, as copies or divided along an `axis` that they divide.

    Each process must hold the same arrays. Call it in double precision.
    """

    def place(array: Any) -> jax.Array:
        array = np.asarray(array)
        return jax.make_array_from_callback(array.shape, along(mesh, axis), array.__getitem__)

    return jax.tree.map(place, tree)


def held(tree: Any, mesh: Mesh | None, axis: int | None = None) -> Any:
    """In traced code, what `placed` is on the host. The devices need not divide the `axis`."""
    return tree if mesh is None else lax.with_sharding_constraint(tree, along(mesh, axis))


def to_host(tree: Any) -> Any:
    """NumPy copies of whole arrays. If they span processes, each of those must call this."""

    def fetch(array: Any) -> np.ndarray:
        is_here = not isinstance(array, jax.Array) or array.is_fully_addressable
        if is_here or array.is_fully_replicated:
            return np.asarray(array)
        with xla.double_precision():
            return np.asarray(jax.jit(_same, out_shardings=along(array.sharding.mesh, None))(array))

    return jax.tree.map(fetch, tree)


def _same(array: jax.Array) -> jax.Array:
    return array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """An argument that is divided among devices, padded to a length that they divide."""

    padded: Any
    length: int = field(metadata={"static": True})
    axis: int = field(metadata={"static": True})


def split(array: Any, mesh: Mesh, axis: int = 0) -> Split:
    """A host array, divided along `axis`. Call it in double precision."""
    array = np.asarray(array)
    length, widths = array.shape[axis], [(0, 0)] * array.ndim
    widths[axis] = (0, padded_count(length, mesh) - length)
    padded = np.pad(array, widths) if widths[axis][1] else array
    return Split(placed(padded, mesh, axis), length, axis)


def unpadded(tree: Any) -> Any:
    """In traced code, the array that each `Split` stands for. Its parts stay where they are."""

    def trim(x: Any) -> Any:
        return lax.slice_in_dim(x.padded, 0, x.length, axis=x.axis) if isinstance(x, Split) else x

    return jax.tree.map(trim, tree, is_leaf=lambda x: isinstance(x, Split))
