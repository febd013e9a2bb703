"""Keeping NumPy's linear algebra to one thread."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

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
