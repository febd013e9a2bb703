"""How we drive XLA: scoped precision, and the settings that make a loop one CPU kernel."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge  # no public call says whether the backend has started
from jax.sharding import NamedSharding

import probgraph.core.cache as cache
from probgraph.core.fingerprint import fingerprint

_WORTH_KEEPING_SECONDS = 0.03
_LOOP_THRESHOLD = "xla_cpu_small_while_loop_byte_threshold"

# Without this, XLA hands large reductions to a library, and the loop around them is split up.
_ONE_KERNEL_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
# Summing by a tree stores every summand first, which costs a third of the time to compile and run.
# Only float32 needs it for accuracy.
_PLAIN_SUMS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}


def double_precision() -> AbstractContextManager[Any]:
    """Turn on float64 for a block, in the calling thread alone."""
    return jax.enable_x64(True)


@functools.cache
def prepare() -> None:
    """Make the process-wide settings, once, and never over the user's own."""
    flags = os.environ.get("XLA_FLAGS", "")
    needs_flag = jax.__version_info__ < (0, 12) and "xla_backend_extra_options" not in flags
    if needs_flag and not xla_bridge.backends_are_initialized():
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_extra_options={_LOOP_THRESHOLD}={10**9}"


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """A float64 array that XLA on a CPU reads in place, since it starts at a multiple of 64."""
    size = math.prod(shape)
    room = np.zeros(size + 8)
    start = -room.ctypes.data % 64 // room.itemsize
    return room[start : start + size].reshape(shape)


def compile_function(
    function: Callable[..., Any],
    *example_args: Any,
    one_kernel: bool = False,
    donate: int | tuple[int, ...] = (),
    on_compile: Callable[[], object] | None = None,
) -> jax.stages.Compiled:
    """Compile `function` for arguments like `example_args`. Call it under `double_precision`.

    With `one_kernel`, loops become a single piece of single-threaded machine code where XLA can
    do so, which suits small models. `on_compile` is called once tracing is over: XLA then works
    without the GIL, which leaves Python free for other threads. The results may overwrite the
    arguments at the positions in `donate`. The program runs on the devices of its arguments.
    """
    prepare()
    with double_precision():
        example_args = jax.tree.map(_outline, example_args)
        devices = _devices_of(example_args)
        options = _one_kernel_options(example_args, devices) if one_kernel else {}
        entry = _entry_without_tracing(function, example_args, donate, options, devices)
        in_tree = jax.tree.structure((example_args, {}))
        if (compiled := cache.load(entry, devices, in_tree)) is not None:
            return compiled
        lowered = jax.jit(function, donate_argnums=donate).lower(*example_args)
        if on_compile is not None:
            on_compile()
        text = lowered.as_text() if cache.folder() else ""
        # It is lowering that loads the library behind a custom call, so that cannot be skipped.
        if entry is None or "custom_call" in text:
            # The text leaves out unused arguments, whose types an executable still checks.
            context = options, jax.tree.leaves(example_args), devices
            entry = _entry_of_traced(lowered, text, context)
            if (compiled := cache.load(entry, devices, in_tree, lowered.out_tree)) is not None:
                return compiled
        began = time.perf_counter()
        compiled = _compile(lowered, options)
        if entry is not None and time.perf_counter() - began > _WORTH_KEEPING_SECONDS:
            cache.store(entry, compiled)
        return compiled


def _outline(array: Any) -> jax.ShapeDtypeStruct:
    """An array from a cached executable has a layout in its type, which can break `lax.cond`."""
    kind, sharding = jax.typeof(array), getattr(array, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _devices_of(outlines: Any) -> list[Any]:
    meshes = [x.sharding.mesh for x in jax.tree.leaves(outlines) if x.sharding is not None]
    return list(meshes[0].devices.flat) if meshes else [default_device()]


def default_device() -> Any:
    """Where a program runs whose arguments name no devices. `jax.default_device` can choose it."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _one_kernel_options(example_args: Any, devices: list[Any]) -> dict[str, str]:
    if devices[0].platform != "cpu":
        return {}
    is_single = any(x.dtype == np.float32 for x in jax.tree.leaves(example_args))
    is_users = "xla_disable_hlo_passes" in os.environ.get("XLA_FLAGS", "")
    return _ONE_KERNEL_OPTIONS | ({} if is_single or is_users else _PLAIN_SUMS)


def _entry_without_tracing(
    function: Callable[..., Any], example_args: Any, *options: object
) -> Path | None:
    """Tracing takes longer than loading, so our own functions are known by their fingerprint."""
    if cache.folder() is None or (name := fingerprint(function)) is None:
        return None
    leaves, structure = jax.tree.flatten(example_args)
    return cache.entry_for(f"{name}{structure}{leaves}", options)


def _entry_of_traced(lowered: jax.stages.Lowered, text: str, options: object) -> Path | None:
    """The text leaves out the larger arrays that a function closes over, but the entry has them.

    It also leaves out unused arguments, so it does not say which of the given ones it reads.
    Nor does it say which results have weak types.
    """
    if not text or "callback" in text:  # a call of Python holds addresses of this process
        return None
    try:
        captured = fingerprint([*map(np.asarray, lowered._lowering.const_args)])
        details = lowered._lowering.compile_args  # type: ignore[attr-defined]
        read = sorted(details["kept_var_idx"])
        results = [(x.dtype, x.weak_type) for x in details["global_out_avals"]]
    except (AttributeError, KeyError, TypeError):  # no public call lists these; a key is no array
        return None
    program = f"{lowered.in_tree}{lowered.out_tree}{captured}{read}{results}{text}"
    return None if captured is None else cache.entry_for(program, options)


def _compile(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    try:
        return lowered.compile(compiler_options=dict(options))
    except jax.errors.JaxRuntimeError as error:
        # Options come and go between versions; ours affect speed alone.
        known = {name: value for name, value in options.items() if name not in str(error)}
        if "No such compile option" not in str(error) or known == options:
            raise
    return _compile(lowered, known)
