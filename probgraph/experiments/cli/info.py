"""`probgraph info`: what is installed, and what it can run on."""

from __future__ import annotations

import collections
import os
import platform

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.core.runtime import cache, devices, xla
from probgraph.experiments.tasks import runs
from probgraph.inference.hardware import available_cores

_OPTIONAL = (
    "numpyro", "jax-cuda12-plugin", "jax-cuda13-plugin", "hydra-joblib-launcher",
    "hydra-submitit-launcher",
)  # fmt: skip
_VARIABLES = ("XLA_FLAGS", "JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "CUDA_VISIBLE_DEVICES")


def describe() -> str:
    """Lines of a name and a value."""
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    xla.prepare()
    kinds = collections.Counter(f"{x.device_kind} ({x.platform})" for x in jax.devices())
    facts = {
        **{name: version or "not installed" for name, version in runs.versions().items()},
        **{name: version for name, version in runs.versions(_OPTIONAL).items() if version},
        "system": f"{platform.system()} {platform.machine()}, {available_cores()} cores",
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "fast CPU path": _fast_path(),
        "compile cache": cache.folder() or "off",
        **variables,
    }
    width = max(map(len, facts))
    return "\n".join(f"{name:{width}}  {value}" for name, value in facts.items())


def _fast_path() -> str:
    """Whether a loop, compiled as a sampler's is, leaves XLA's runtime nothing to step through."""
    try:
        cpu = jax.devices("cpu")[:1]
    except RuntimeError:
        return "unused: JAX_PLATFORMS leaves out the CPU"
    with xla.double_precision():
        start = devices.to_devices(np.ones(1000), devices.mesh_of(cpu))
    text = xla.compile_function(_loop, start, one_kernel=True).as_text() or ""
    if "xla_cpu_small_call" in text and " while(" not in text.partition("\nENTRY")[2]:
        return "on: a loop compiles to one kernel"
    return "off: loops run step by step, which slows small models. Check XLA_FLAGS, or upgrade JAX"


def _loop(start: jax.Array) -> jax.Array:
    return jax.lax.while_loop(lambda x: x[0] < 1e6, lambda x: x + jnp.sum(jnp.log1p(x)), start)
