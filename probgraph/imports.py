"""Importing large packages quickly, since that is most of the time that a small fit takes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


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
