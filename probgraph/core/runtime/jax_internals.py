"""All that we take from JAX's private modules, for which it has no public call.

Each name is looked up at its use. So one that JAX moves breaks only what needs it, and says so.
"""

from __future__ import annotations

import importlib
import operator
from types import CodeType
from typing import Any

import jax
import numpy as np


class MissingInternalError(ImportError):
    """The installed JAX no longer has a private name that we use."""

    def __str__(self) -> str:
        return (
            f"This needs JAX's {self.msg}, which jax {jax.__version__} does not have. Install a "
            "newer probgraph or an older jax."
        )


def has_started() -> bool:
    """Whether JAX has made its backends, and so has read `XLA_FLAGS`."""
    return _find("jax._src.xla_bridge", "backends_are_initialized")()


def coordinator_store() -> Any:
    """The client of the key-value store that joined processes share."""
    return _find("jax._src.distributed", "global_state.client")


def process_count() -> int:
    """`jax.process_count`, without starting a backend."""
    return _find("jax._src.distributed", "global_state.num_processes")


def process_index() -> int:
    """`jax.process_index`, without starting a backend."""
    return _find("jax._src.distributed", "global_state.process_id")


def listen_for_cpu_collectives(host: str) -> None:
    """Make gloo listen on `host`, and not on whatever address the machine's name has."""
    register = _find("jax._src.xla_bridge", "register_backend_factory")
    client = _find("jax._src.xla_bridge", "make_cpu_client")
    collectives = _find("jaxlib._jax", "make_gloo_tcp_collectives")

    def cpu_client() -> Any:
        return client(collectives(coordinator_store(), hostname=host))

    register("cpu", cpu_client, priority=0, fail_quietly=False)


def frames_of(equation: Any) -> list[tuple[CodeType, int]]:
    """The calls that made an equation, innermost first: the code of each, and its offset there."""
    if _attribute(equation, "source_info.traceback") is None:
        return []
    return list(zip(*_attribute(equation, "source_info.traceback.raw_frames")()))


def left_out_of_text(lowered: jax.stages.Lowered) -> list[Any]:
    """What a program's text omits: large captured arrays, the arguments read, and weak types."""
    captured = _attribute(lowered, "_lowering.const_args")
    details = _attribute(lowered, "_lowering.compile_args")
    try:
        read, results = details["kept_var_idx"], details["global_out_avals"]
    except KeyError as error:
        raise MissingInternalError(f"compile_args[{error}]") from error
    return [[*map(np.asarray, captured)], sorted(read), [(x.dtype, x.weak_type) for x in results]]


def _find(module: str, name: str) -> Any:
    try:
        return _attribute(importlib.import_module(module), name)
    except ImportError as error:
        raise MissingInternalError(f"{module}.{name}") from error


def _attribute(owner: Any, name: str) -> Any:
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError as error:
        raise MissingInternalError(name) from error
