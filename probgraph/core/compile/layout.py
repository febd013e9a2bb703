"""The arguments and results of a call that XLA partitions over devices.

Throughout, an `axis` is the one to divide, and None stands for a copy on each device.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from probgraph.core.graph.types import ShapeError
from probgraph.core.runtime import devices


def checked_axis(axis: Any, ndim: int, name: object) -> int:
    """An axis to divide, counted from the front."""
    if not isinstance(axis, Integral) or isinstance(axis, bool):
        raise TypeError(f"The axis to split {name} along must be a whole number, not {axis!r}.")
    if not -ndim <= int(axis) < ndim:
        raise ShapeError(f"There is no axis {axis} to split {name} along: it has {ndim} axes.")
    return int(axis) % ndim


def outline(x: Any, mesh: Mesh | None, axis: int | None = None) -> Any:
    """What to compile for, if the argument is to be an array like `x` that is `laid_out`."""
    if mesh is None or axis is None or 0 in x.shape:
        sharding = None if mesh is None else devices.along(mesh, None)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    shape = [devices.padded_count(n, mesh) if i == axis else n for i, n in enumerate(x.shape)]
    padded = jax.ShapeDtypeStruct(shape, x.dtype, sharding=devices.along(mesh, axis))
    return devices.Split(padded, x.shape[axis], axis)


def laid_out(x: Any, mesh: Mesh | None, axis: int | None = None) -> Any:
    """An array on the devices, where it may be already. Call it in double precision."""
    if mesh is None:
        return jax.device_put(x)
    if axis is not None and x.size:
        return devices.split(x, mesh, axis)
    if isinstance(x, jax.Array) and x.sharding.is_equivalent_to(devices.along(mesh, None), x.ndim):
        return x
    if is_key(x):
        words = devices.placed(jax.random.key_data(x), mesh)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
    return devices.placed(x, mesh)


def partitioned(function: Callable[..., Any], mesh: Mesh | None) -> Callable[..., Any]:
    """A function to trace, which takes `laid_out` arguments and heeds `shard`."""
    if mesh is None:
        return function

    def on_devices(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*devices.unpadded(args))

    return on_devices


def is_key(x: Any) -> bool:
    """Whether it is a JAX random key, which NumPy can take only as its words."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
