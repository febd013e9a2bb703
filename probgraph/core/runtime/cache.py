"""Compiled executables kept on disk between processes, and the fingerprints that name them.

An entry is machine code, so the folder is used only if nobody else can write to it. Whatever goes
wrong with the cache costs a compilation and nothing more. JAX's own cache is not used, because its
settings are the whole process's and it never replaces a damaged entry.

A fingerprint names a function alike in every process, without tracing it. It digests the function's
pickle together with this package's source. So a function has one only if all of its code is the
package's own: a user's may change under the same name, and may close over data.

No entry holds data. Only functions with a fingerprint are stored, with their constants hoisted.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import pickle
import platform
import re
import tempfile
import time
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from probgraph.core.runtime import processes

FOLDER_VARIABLE = "PROBGRAPH_CACHE"
MAX_BYTES = 2**28
_SUFFIX = ".kernel"
_UNSAFE_ENTRY = re.compile(r"([0-9a-f]{64}|tmp\w{8})\.xla")  # the first format, which may hold data
_DIGEST_BYTES = 32


def folder() -> Path | None:
    """Where entries are kept, or None if the cache is off or has no private place."""
    chosen = os.environ.get(FOLDER_VARIABLE)
    if processes.are_joined():  # their executables name each other's devices
        return None
    if chosen == "off" or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return None
    try:
        path = Path(chosen or _default_folder()).expanduser()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError):  # a read-only home, or none at all
        return None
    is_private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return path if is_private else None


def _default_folder() -> str:
    import platformdirs  # without `importing`, which ArviZ's import may hold for seconds

    return platformdirs.user_cache_dir("probgraph", appauthor=False)


def settings() -> str:
    """All settings of JAX and XLA in force, since many change what a program compiles to."""
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    while True:
        with contextlib.suppress(RuntimeError):  # an import on another thread added a setting
            return f"{sorted(jax.config.values.items())}{flags}"


def entry_for(fingerprint: str | None, context: str) -> Path | None:
    """The file for a function, named after everything that its machine code depends on."""
    if (path := folder()) is None:
        return None
    _delete_unsafe_entries(path)
    if fingerprint is None:
        return None
    devices = jax.devices()
    versions = jax.__version__, jaxlib.version.__version__, np.__version__
    machine = _processor(), devices[0].client.platform_version, [x.device_kind for x in devices]
    key = f"{versions}{machine}{context}{fingerprint}"
    return path / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


def _delete_unsafe_entries(path: Path) -> None:
    with contextlib.suppress(OSError):
        for name in filter(_UNSAFE_ENTRY.fullmatch, os.listdir(path)):
            (path / name).unlink(missing_ok=True)


def load(entry: Path | None, devices: Sequence[Any], in_tree: object) -> jax.stages.Compiled | None:
    """The entry's executable, or None if it is missing, damaged, or not for the pytree `in_tree`.

    An entry's name includes only the text of that pytree, which two classes of one name share.
    """
    if entry is None:
        return None
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    with contextlib.suppress(OSError):
        os.utime(entry, (now := time.time(), now))  # the file system's own clock is coarser
    try:
        executable, inputs, outputs = pickle.loads(payload)
        if inputs != in_tree:
            return None
        return serialize_executable.deserialize_and_load(
            executable, inputs, outputs, devices[0].client, list(devices)
        )
    except Exception:  # unpickling can raise anything
        return None


def store(entry: Path, compiled: jax.stages.Compiled) -> None:
    """Write an entry atomically, and delete the least recently used beyond the limit."""
    with contextlib.suppress(Exception):  # a full disk, say, or a container that cannot be pickled
        payload = pickle.dumps(serialize_executable.serialize(compiled))
        if len(payload) > MAX_BYTES / 2:  # it would push out the rest
            return
        # It has the suffix too, so that one left by a crash is deleted in its turn.
        with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=_SUFFIX, delete=False) as file:
            file.write(hashlib.sha256(payload).digest() + payload)
        os.replace(file.name, entry)
        entries = {path: path.stat() for path in entry.parent.glob(f"*{_SUFFIX}")}
        total = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            total += entries[path].st_size
            if total > MAX_BYTES:
                path.unlink(missing_ok=True)


@functools.cache
def _processor() -> str:
    """The instruction set, since a home folder may be shared between different machines."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


_PLAIN_CLASSES = (functools.partial, slice, range)


def _digest_of_source() -> bytes:
    files = sorted(filter(Path.is_file, Path(__file__).parents[2].rglob("*.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest() if files else b""


# Read on import, so that it describes the code that runs even if the package is then upgraded.
_SOURCE = _digest_of_source()


def fingerprint(value: object, arrays: list[np.ndarray] | None = None) -> str | None:
    """A digest that differs if `value` may act differently, or None if that cannot be told.

    Every array that `value` holds is added to `arrays`.
    """
    file = io.BytesIO()
    try:
        _OwnCodePickler(file, [] if arrays is None else arrays).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return hashlib.sha256(_SOURCE + file.getvalue()).hexdigest() if _SOURCE else None


class _OwnCodePickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, arrays: list[np.ndarray]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._arrays = arrays
        self.fast = True  # no memo, which would record which equal objects are the same one

    def persistent_id(self, value: Any) -> Any:
        """Stand-ins for what would pickle through foreign code, or with needless detail."""
        if isinstance(value, np.dtype):
            return (value.str, value.name)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            if isinstance(value, np.ndarray):
                self._arrays.append(value)
            return (value.dtype, value.shape, value.tobytes())
        if isinstance(value, Mesh):
            return (repr(value.abstract_mesh), value.device_ids.tolist())
        essence = getattr(type(value), "essence", None)
        return None if essence is None else (type(value), essence(value))

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        owner = value if is_code else type(value)
        # An instance that is pickled by name says where it was defined, as a function does.
        modules = owner.__module__, getattr(value, "__module__", None)
        is_own = all(str(name).partition(".")[0] == "probgraph" for name in modules)
        if not (is_own or owner in _PLAIN_CLASSES or owner is types.EllipsisType):
            raise pickle.PicklingError
        return NotImplemented
