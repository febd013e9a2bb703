"""Which devices a call uses, and how its arrays are laid out on them.

Throughout, `axis` is the axis to divide among the devices, and None puts a copy on each. The layout
changes where the work is done and never what is computed: XLA partitions the one program and adds
the sums across devices. So it suits any graph, and any length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from probgraph.core.runtime import processes, xla

AXIS = "devices"

Devices = int | Literal["all"] | Sequence[Any]


def mesh_of(devices: Devices) -> Mesh:
    """A mesh with one axis, of the first n of `jax.devices()`, "all" of them, or those listed."""
    xla.prepare()  # since listing the devices starts the backend
    chosen = _select(devices, jax.devices() if processes.are_several() else jax.local_devices())
    hosts = {device.process_index for device in chosen}
    if hosts != {jax.process_index()} and len(hosts) < jax.process_count():
        raise ValueError(
            f"devices={devices!r} leaves out some of the {jax.process_count()} processes. "
            'Use "all", or `with probgraph.this_host_alone():` for work that is not shared.'
        )
    return Mesh(np.array(chosen), (AXIS,), axis_types=(AxisType.Auto,))


def _select(devices: Devices, present: Sequence[Any]) -> Sequence[Any]:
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


def sharding_along(mesh: Mesh, axis: int | None = 0) -> NamedSharding:
    """The layout that divides one axis among the devices, or with None gives each a copy."""
    return NamedSharding(mesh, PartitionSpec(*([] if axis is None else [*[None] * axis, AXIS])))


def padded_count(count: int, mesh: Mesh) -> int:
    """The least multiple of the number of devices that is no less than `count`."""
    return -(-count // mesh.size) * mesh.size


def to_devices(tree: Any, mesh: Mesh, axis: int | None = None) -> Any:
    """Put host arrays on the devices. The length of `axis` must be a multiple of their number.

    Each process must hold the same arrays. Call it in double precision.
    """

    def place(array: Any) -> jax.Array:
        array = np.asarray(array)
        return jax.make_array_from_callback(
            array.shape, sharding_along(mesh, axis), array.__getitem__
        )

    return jax.tree.map(place, tree)


def constrain(tree: Any, mesh: Mesh | None, axis: int | None = None) -> Any:
    """In traced code, ask XLA for this layout of the arrays. The `axis` may have any length."""
    return tree if mesh is None else lax.with_sharding_constraint(tree, sharding_along(mesh, axis))


def to_host(tree: Any) -> Any:
    """NumPy copies of whole arrays. If they span processes, each of those must call this."""

    def fetch(array: Any) -> np.ndarray:
        is_here = not isinstance(array, jax.Array) or array.is_fully_addressable
        if is_here or array.is_fully_replicated:
            return np.asarray(array)
        with xla.double_precision():
            return np.asarray(
                jax.jit(_identity, out_shardings=sharding_along(array.sharding.mesh, None))(array)
            )

    return jax.tree.map(fetch, tree)


def _identity(array: jax.Array) -> jax.Array:
    return array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """An argument that is divided among devices, and padded to a multiple of their number."""

    padded: Any
    length: int = field(metadata={"static": True})
    axis: int = field(metadata={"static": True})


def split(array: Any, mesh: Mesh, axis: int = 0) -> Split:
    """Pad a host array and divide it along `axis`. Call it in double precision."""
    array = np.asarray(array)
    length, widths = array.shape[axis], [(0, 0)] * array.ndim
    widths[axis] = (0, padded_count(length, mesh) - length)
    padded = np.pad(array, widths) if widths[axis][1] else array
    return Split(to_devices(padded, mesh, axis), length, axis)


def unpad(tree: Any) -> Any:
    """In traced code, cut the padding off each `Split`. Nothing moves between devices."""

    def trim(x: Any) -> Any:
        return lax.slice_in_dim(x.padded, 0, x.length, axis=x.axis) if isinstance(x, Split) else x

    return jax.tree.map(trim, tree, is_leaf=lambda x: isinstance(x, Split))


def abstract_argument(x: Any, mesh: Mesh | None, axis: int | None = None) -> Any:
    """The shape, dtype and layout that `place_argument` would give `x`, to compile for."""
    if mesh is None or axis is None or 0 in x.shape:
        sharding = None if mesh is None else sharding_along(mesh, None)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    shape = [padded_count(n, mesh) if i == axis else n for i, n in enumerate(x.shape)]
    padded = jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding_along(mesh, axis))
    return Split(padded, x.shape[axis], axis)


def place_argument(x: Any, mesh: Mesh | None, axis: int | None = None) -> Any:
    """Put an argument on the devices, unless it is there already. Call it in double precision."""
    if mesh is None:
        return jax.device_put(x)
    if axis is not None and x.size:
        return split(x, mesh, axis)
    if isinstance(x, jax.Array) and x.sharding.is_equivalent_to(sharding_along(mesh, None), x.ndim):
        return x
    if is_key(x):
        data = to_devices(jax.random.key_data(x), mesh)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return to_devices(x, mesh)


def on_mesh(function: Callable[..., Any], mesh: Mesh | None) -> Callable[..., Any]:
    """Wrap a function to take arguments from `place_argument`, and be traced on the mesh."""
    if mesh is None:
        return function

    def on_devices(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*unpad(args))

    return on_devices


def is_key(x: Any) -> bool:
    """Whether `x` is a JAX random key, which NumPy can hold only as its `key_data`."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
