"""The devices, cores and BLAS threads that a sampler uses."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from probgraph.core.runtime import processes, xla
from probgraph.core.runtime.devices import Devices, mesh_of


def mesh_for(devices: Devices | None, calls_host: bool) -> Mesh | None:
    """The devices asked for; or else those of all processes, one accelerator, or None for a CPU."""
    if (devices := processes.default_devices(devices)) is None:
        return default_mesh() if is_accelerated() and not calls_host else None
    mesh = mesh_of(devices)
    processes.require_same(devices=mesh.size)
    if calls_host:
        other = "call it under this_host_alone()" if processes.are_several() else "omit devices="
        raise ValueError(
            "devices= cannot spread a model that calls Python, as wrap_numpy and printing do. "
            f"Write the function with JAX and use wrap_jax, or {other}."
        )
    return mesh


def is_accelerated() -> bool:
    xla.prepare()  # before the question starts the backend
    return jax.default_backend() != "cpu"


def default_mesh() -> Mesh:
    """The one device on which JAX would run a program."""
    xla.prepare()
    return mesh_of([xla.default_device()])


def is_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_lock = threading.Lock()
_limits: list[Any] = []  # one for each open block, on any thread. The first knows the user's own.


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """BLAS's threads slow a fit tenfold on a busy machine, and their number alters its rounding.

    The limit is the whole process's, so it is lifted when the last of all blocks ends.
    """
    with _lock:
        _limits.append(None if _limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if (first := _limits.pop()) is not None:
                first.restore_original_limits()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
