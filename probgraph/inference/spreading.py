"""Where the samplers that are driven from the host put their work."""

from __future__ import annotations

import os

import jax
from jax.sharding import Mesh

from probgraph.core import backend, processes
from probgraph.core.devices import Devices, mesh_of


def mesh_for(devices: Devices | None, calls_host: bool) -> Mesh | None:
    """The devices asked for; or else those of all processes, one accelerator, or None for a CPU."""
    if (devices := processes.or_all(devices)) is None:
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
    backend.prepare()  # before the question starts the backend
    return jax.default_backend() != "cpu"


def default_mesh() -> Mesh:
    """The one device on which JAX would run a program."""
    backend.prepare()
    return mesh_of([backend.default_device()])


def is_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
