"""Where the samplers that are driven from the host put their work."""

from __future__ import annotations

import jax
from jax.sharding import Mesh

from probgraph.core import backend, processes
from probgraph.core.devices import Devices, mesh_of


def mesh_for(devices: Devices | None, calls_host: bool) -> Mesh | None:
    """The devices asked for; or else those of all processes, one accelerator, or None for a CPU."""
    if (devices := processes.or_all(devices)) is None:
        backend.prepare()  # before the question starts the backend
        is_suited = jax.default_backend() != "cpu" and not calls_host
        return mesh_of(jax.local_devices()[:1]) if is_suited else None
    mesh = mesh_of(devices)
    processes.require_same(devices=mesh.size)
    if calls_host:
        other = "call it under this_host_alone()" if processes.are_several() else "omit devices="
        raise ValueError(
            "devices= cannot spread a model that calls Python, as wrap_numpy and printing do. "
            f"Write the function with JAX and use wrap_jax, or {other}."
        )
    return mesh


def is_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")
