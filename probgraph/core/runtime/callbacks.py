"""Calling Python from compiled code.

XLA makes the call on a thread of its own, where our scoped float64 is off and JAX would narrow
every array. So arrays cross in both directions as raw bytes, except on a CPU, where a function can
be handed XLA's own buffers. That is also many times quicker, as no JAX array is made.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

_failures: deque[BaseException] = deque(maxlen=16)  # XLA passes on only their text


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Raise what a `compute_on_host` function raised, even Ctrl-C, in place of XLA's report."""
    try:
        yield
    except Exception as report:
        if (failure := failure_behind(report)) is not None:
            raise failure from failure.__cause__
        raise


def failure_behind(report: Exception) -> BaseException | None:
    """What a `compute_on_host` function raised, if this is XLA's report of that."""
    return next((failure for failure in list(_failures) if _tag(failure) in str(report)), None)


def _tag(failure: BaseException) -> str:
    return f"(exception {id(failure):#x})"


def compute_on_host(
    function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: np.dtype, *args: Any
) -> jax.Array:
    """`function(*args)`, which has no side effects and returns an array of this type."""

    def compute(*arrays: np.ndarray) -> np.ndarray:
        try:
            return function(*arrays).astype(dtype)
        except BaseException as failure:
            _failures.append(failure)
            raise RuntimeError(f"{type(failure).__name__}: {failure} {_tag(failure)}") from failure

    def in_place(_: Any, result: Any, *buffers: Any) -> None:
        np.asarray(result)[...] = compute(*(np.asarray(x).copy() for x in buffers))

    # With several devices, each would make this call, where `pure_callback` makes it once.
    if (
        jax.default_backend() == "cpu"
        and not _is_partitioned(args)
        and (wrap := _buffer_callback()) is not None
    ):
        return wrap(in_place, jax.ShapeDtypeStruct(shape, dtype), vmap_method="sequential")(*args)

    decode = _decoder(args)

    def on_bytes(*raw: Any) -> np.ndarray:
        return np.ravel(compute(*decode(raw))).view(np.uint8)

    size = jax.ShapeDtypeStruct((int(np.prod(shape)) * dtype.itemsize,), np.uint8)
    raw = jax.pure_callback(on_bytes, size, *map(_to_bytes, args), vmap_method="sequential")
    return raw.view(dtype).reshape(shape)


def _buffer_callback() -> Any:
    """JAX's callback on XLA's own memory. It is experimental, so it may go."""
    try:
        from jax.experimental.buffer_callback import buffer_callback
    except ImportError:
        return None
    return buffer_callback


def run_on_host(action: Callable[..., None], *args: Any) -> None:
    """Call `action(*args)` for its effect, in the order of the program."""
    decode = _decoder(args)

    def act(*raw: Any) -> None:
        action(*decode(raw))

    if _is_partitioned(args):  # JAX can keep only this kind in order across devices
        io_callback(act, None, *map(_to_bytes, args), ordered=True)
    else:
        jax.debug.callback(act, *map(_to_bytes, args), ordered=True)


def _is_partitioned(args: Sequence[Any]) -> bool:
    """Whether XLA is to partition the program that is being traced."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in args)]
    return any(mesh.auto_axes and mesh.size > 1 for mesh in meshes)


def _to_bytes(x: Any) -> jax.Array:
    flat = jnp.ravel(x)
    return lax.convert_element_type(flat, np.uint8) if x.dtype == bool else flat.view(np.uint8)


def _decoder(args: Sequence[Any]) -> Callable[[Sequence[Any]], list[np.ndarray]]:
    types = [(x.dtype, x.shape) for x in args]
    return lambda raw: [
        np.array(x).view(dtype).reshape(shape) for x, (dtype, shape) in zip(raw, types)
    ]
