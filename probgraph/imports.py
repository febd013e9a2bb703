"""Importing large packages at their first use: quickly, and safely from several threads."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

# Hold this around an import in a function. Python locks one module at a time, so two threads that
# enter a package by different modules can each be handed the other's half-run one. Never take it
# at the top of a module, whose own lock the holder may be waiting for.
importing = threading.RLock()


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the cycle collector, which spends a quarter of an import on objects that all live."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # file them as old, without looking at each
            gc.freeze()
            gc.unfreeze()
        gc.enable()
