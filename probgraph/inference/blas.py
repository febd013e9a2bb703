"""Keeping NumPy's linear algebra to one thread."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any


def serial_blas() -> AbstractContextManager[Any]:
    """BLAS's threads slow a fit tenfold on a busy machine, and their number alters its rounding."""
    return _blas().limit(limits=1)


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
