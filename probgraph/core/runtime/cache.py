"""Compiled executables, kept on disk between processes.

An entry is machine code, so the folder is used only if nobody else can write to it. Whatever goes
wrong with the cache costs a compilation and nothing more. JAX's own cache is not used, because its
settings are the whole process's and it never replaces a damaged entry.

No entry holds data. Only functions with a fingerprint are stored, since other code may close over
anything, and only with their constants hoisted.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable

import probgraph.core.runtime.processes as processes

FOLDER_VARIABLE = "PROBGRAPH_CACHE"
MOST_BYTES = 2**28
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
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = Path(chosen).expanduser() if chosen else base / "probgraph"
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError):  # a read-only home, or none at all
        return None
    is_private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return path if is_private else None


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
    """The entry's executable, if its arguments are nested in this way.

    An entry's name has only the text of that, which two classes of one name share.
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
        if len(payload) > MOST_BYTES / 2:  # it would push out the rest
            return
        # It has the suffix too, so that one left by a crash is deleted in its turn.
        with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=_SUFFIX, delete=False) as file:
            file.write(hashlib.sha256(payload).digest() + payload)
        os.replace(file.name, entry)
        entries = {path: path.stat() for path in entry.parent.glob(f"*{_SUFFIX}")}
        total = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            total += entries[path].st_size
            if total > MOST_BYTES:
                path.unlink(missing_ok=True)


@functools.cache
def _processor() -> str:
    """The instruction set, since a home folder may be shared between different machines."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()} {platform.processor()} {platform.node()}"
