"""Compiling with XLA: scoped float64, the settings that make a loop one kernel, and caching."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from probgraph.core.runtime import cache, jax_internals
from probgraph.core.runtime.hoisting import HoistedConstants

T = TypeVar("T")

_MAX_EXECUTABLES = 48  # in memory
_MAX_CAPTURED_BYTES = (
    2**23
)  # a program that holds more is not cached, so that its data can be freed
_MIN_COMPILE_SECONDS = 0.03  # a program that compiles faster is not stored on disk
_LOOP_THRESHOLD = "xla_cpu_small_while_loop_byte_threshold"

# Without this, XLA hands large reductions to a library, and the loop around them is split up.
ONE_KERNEL_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
# Summing by a tree stores every summand first, which costs a third of the time to compile and run.
# Only float32 needs it for accuracy.
_DISABLED_PASSES = "xla_disable_hlo_passes"
PLAIN_SUM_OPTIONS = {_DISABLED_PASSES: "tree_reduction_rewriter"}
# One operation that is shared among threads splits up the loop around it. It pays only if large.
_PARALLEL_PASS, _MIN_PARALLEL_SIZE = "cpu-parallel-task-assigner", 2**20

_is_serial = ContextVar("is_serial", default=False)


def double_precision() -> AbstractContextManager[Any]:
    """Turn on float64 for a block, in the calling thread alone."""
    return jax.enable_x64(True)


def is_serial() -> bool:
    """Whether the program being traced is for one CPU thread, and will not be vectorized."""
    return _is_serial.get()


@functools.cache
def prepare() -> None:
    """Make the process-wide settings, once, and never over the user's own."""
    flags = os.environ.get("XLA_FLAGS", "")
    needs_flag = jax.__version_info__ < (0, 12) and "xla_backend_extra_options" not in flags
    with contextlib.suppress(jax_internals.MissingInternalError):  # the flag affects speed alone
        if needs_flag and not jax_internals.has_started():
            flag = f"--xla_backend_extra_options={_LOOP_THRESHOLD}={10**9}"
            os.environ["XLA_FLAGS"] = f"{flags} {flag}"


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """A float64 array that XLA on a CPU reads in place, since it starts at a multiple of 64."""
    size = math.prod(shape)
    padded = np.zeros(size + 8)
    start = -padded.ctypes.data % 64 // padded.itemsize
    return padded[start : start + size].reshape(shape)


class Executable:
    """A compiled function, with the constants that were hoisted out of it."""

    def __init__(self, compiled: jax.stages.Compiled, constants: dict[str, jax.Array]) -> None:
        self._compiled, self._constants = compiled, constants
        self.as_text = compiled.as_text
        self.cost_analysis, self.memory_analysis = compiled.cost_analysis, compiled.memory_analysis

    def __call__(self, *args: Any) -> Any:
        return self._compiled(*args, self._constants)


def compile_function(
    function: Callable[..., Any],
    *example_args: Any,
    one_kernel: bool = False,
    serial: bool = False,
    donate: int | tuple[int, ...] = (),
    on_compile: Callable[[], object] | None = None,
) -> Executable:
    """Compile `function` for arguments like `example_args`. Call it under `double_precision`.

    With `one_kernel`, loops become a single piece of single-threaded machine code where XLA can
    do so, which suits small models. `serial` adds that the function is one chain's and holds no
    `jax.vmap`, so that ops may take the forms that suit one thread. `on_compile` is called once
    tracing is over: XLA then works without the GIL, which leaves Python free for other threads.
    The results may overwrite the arguments at the positions in `donate`. The program runs on the
    devices of its arguments.

    A `functools.partial` with hashable arguments finds an equal one in memory, and a function of
    our own code alone is kept on disk too. Any other is traced, and sought in memory by its trace.
    """
    prepare()
    with double_precision():
        examples = jax.tree.map(_abstract_value, example_args)
        leaves, structure = jax.tree.flatten(examples)
        mesh = next((x.sharding.mesh for x in leaves if x.sharding is not None), None)
        devices = (default_device(),) if mesh is None else tuple(mesh.devices.flat)
        is_cpu = devices[0].platform == "cpu"
        options = _one_kernel_options(leaves, serial) if one_kernel and is_cpu else {}
        context = structure, *leaves, donate, serial, *options.items(), devices, cache.settings()
        compilation = _Compilation(examples, donate, options, mesh, devices, context, on_compile)
        token = _is_serial.set(serial and is_cpu)
        try:
            return _from_memory(
                _function_key(function), context, lambda: compilation.executable(function)
            )
        finally:
            _is_serial.reset(token)


@dataclass
class _Slot:
    program: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@functools.lru_cache(_MAX_EXECUTABLES)
def _in_memory(key: Hashable, context: Hashable) -> _Slot:
    return _Slot()


def _from_memory(key: Hashable | None, context: Hashable, make: Callable[[], T]) -> T:
    """The cached result of `make` for this key. Threads that ask together call it once."""
    slot = _Slot() if key is None else _in_memory(key, context)
    with slot.lock:
        if slot.program is None:
            slot.program = make()
        return slot.program


def _function_key(function: Callable[..., Any]) -> Hashable | None:
    """The key of a function in memory. A closure has none, as it would keep its data alive."""
    if not isinstance(function, functools.partial):
        return None
    key = function.func, function.args, *function.keywords.items()
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _trace_key(lowered: jax.stages.Lowered) -> Hashable | None:
    """The key of a traced program in memory, or None if it cannot be told from others."""
    text = lowered.as_text()
    if "callback" in text:  # the text does not say which function it calls
        return None
    try:
        captured: list[np.ndarray] = []
        rest = cache.fingerprint(jax_internals.left_out_of_text(lowered), captured)
    except (jax_internals.MissingInternalError, TypeError):  # a random key is no NumPy array
        return None
    if len(text) + sum(x.nbytes for x in captured) > _MAX_CAPTURED_BYTES:
        return None
    return rest and (hashlib.sha256(text.encode()).digest(), rest, lowered.out_tree)


@dataclass
class _Compilation:
    """One compilation. `context` is all that the machine code depends on, besides the function."""

    examples: tuple[Any, ...]
    donate: int | tuple[int, ...]
    options: dict[str, str]
    mesh: Mesh | None
    devices: tuple[Any, ...]
    context: Hashable
    on_compile: Callable[[], object] | None

    def executable(self, function: Callable[..., Any]) -> Executable:
        arrays: list[np.ndarray] = []
        name = cache.fingerprint(function, arrays)
        lengths = {n for x in jax.tree.leaves(self.examples) for n in x.shape}
        hoisted = HoistedConstants(arrays if name else [], lengths)
        with jax.ensure_compile_time_eval():
            constants = jax.tree.map(self._to_devices, hoisted.vectors)
        examples = *self.examples, jax.tree.map(_abstract_value, constants)
        return Executable(self._load_or_compile(function, name, hoisted, examples), constants)

    def _to_devices(self, vector: np.ndarray) -> jax.Array:
        if self.mesh is None:
            return jax.device_put(vector)
        copies = NamedSharding(self.mesh, PartitionSpec())
        return jax.make_array_from_callback(vector.shape, copies, vector.__getitem__)

    def _load_or_compile(
        self,
        function: Callable[..., Any],
        name: str | None,
        hoisted: HoistedConstants,
        examples: Any,
    ) -> jax.stages.Compiled:
        """Load the function by its fingerprint, which needs no tracing, or compile and store it."""
        in_tree = jax.tree.structure((examples, {}))
        entry = cache.entry_for(name, str(self.context))
        if (compiled := cache.load(entry, self.devices, in_tree)) is not None:
            return compiled
        with hoisted.lowering(function) as program:
            lowered = jax.jit(program, donate_argnums=self.donate).lower(*examples)
        if self.on_compile is not None:
            self.on_compile()
        if name is None:
            compiled_now = functools.partial(_compile, lowered, self.options)
            return _from_memory(_trace_key(lowered), self.context, compiled_now)
        text = lowered.as_text() if entry is not None else ""
        if not hoisted.is_complete or "callback" in text:  # data, or addresses of this process
            entry = None
        elif "custom_call" in text:  # it is lowering that loads the library behind one
            entry = cache.entry_for(name, f"lowered {self.context}")
            if (compiled := cache.load(entry, self.devices, in_tree)) is not None:
                return compiled
        began = time.perf_counter()
        compiled = _compile(lowered, self.options)
        if entry is not None and time.perf_counter() - began > _MIN_COMPILE_SECONDS:
            cache.store(entry, compiled)
        return compiled


def _abstract_value(array: Any) -> jax.ShapeDtypeStruct:
    """An array's type without its memory layout, which can break `lax.cond` if it is kept."""
    kind, sharding = jax.typeof(array), getattr(array, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def default_device() -> Any:
    """Where a program runs whose arguments name no devices. `jax.default_device` can choose it."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _one_kernel_options(leaves: list[Any], serial: bool) -> dict[str, str]:
    passes = [] if any(x.dtype == np.float32 for x in leaves) else [*PLAIN_SUM_OPTIONS.values()]
    if serial and all(x.size < _MIN_PARALLEL_SIZE for x in leaves):
        passes.append(_PARALLEL_PASS)
    if not passes or _DISABLED_PASSES in os.environ.get("XLA_FLAGS", ""):
        return ONE_KERNEL_OPTIONS
    return ONE_KERNEL_OPTIONS | {_DISABLED_PASSES: ",".join(passes)}


def _compile(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    try:
        return lowered.compile(compiler_options=dict(options))
    except jax.errors.JaxRuntimeError as error:
        # Options come and go between versions; ours affect speed alone.
        known = {name: value for name, value in options.items() if name not in str(error)}
        if "No such compile option" not in str(error) or known == options:
            raise
    return _compile(lowered, known)
