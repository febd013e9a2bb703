"""Keeping a file to one run at a time, by a lock that the system frees when its process dies."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_ATTEMPTS = 8

# A POSIX lock is not inherited by a worker that outlives its run, but it does not bar threads.
_held: set[Path] = set()
_guard = threading.Lock()


class BusyError(Exception):
    """Another run holds the lock."""


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Hold the lock of `path`. Gives False where none can be had, as in a read-only folder."""
    marker = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as stack:
        with _guard:
            if path in _held:
                raise BusyError
            _held.add(path)
        stack.callback(_held.discard, path)
        if (descriptor := _acquired(marker)) is not None:
            stack.callback(_release, marker, descriptor)
        yield descriptor is not None


def _acquired(marker: Path) -> int | None:
    if sys.platform == "win32":
        return None
    import fcntl

    for _ in range(_ATTEMPTS):
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(marker, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return None
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise BusyError from None
            return None
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # its last holder removed it between the opening and the locking
    return None


def _release(marker: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        marker.unlink()
    os.close(descriptor)
