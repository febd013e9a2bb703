"""Indices that pick one block of an array, lowered to slices.

A gather or a scatter would do, but is slower, and can stop XLA from making a loop one kernel.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from jax import lax


class Fixed(NamedTuple):
    """A block whose place is known when compiling: a range on each axis."""

    ranges: list[range]

    def read(self, x: Any) -> Any:
        return lax.slice(x, *zip(*((r.start, r[-1] + 1, r.step) for r in self.ranges)))

    def write(self, x: Any, value: Any, adds: bool) -> Any:
        block = lax.reshape(value, list(map(len, self.ranges)))
        padding = [(r.start, n - r[-1] - 1, r.step - 1) for r, n in zip(self.ranges, x.shape)]
        padded = lax.pad(block, np.zeros((), x.dtype), padding)
        if adds:
            return lax.add(x, padded)
        return lax.select(lax.pad(lax.full(block.shape, True), np.False_, padding), padded, x)


class Moving(NamedTuple):
    """A block at computed positions. Out of range, a read gives NaN and a write does nothing."""

    starts: list[Any]
    sizes: list[int]
    inside: Any

    def read(self, x: Any) -> Any:
        block = self._block(x)
        missing = np.nan if np.issubdtype(x.dtype, np.inexact) else 0
        return lax.select(self.inside, block, lax.full_like(block, missing))

    def write(self, x: Any, value: Any, adds: bool) -> Any:
        old, new = self._block(x), lax.reshape(value, self.sizes)
        block = lax.select(self.inside, lax.add(old, new) if adds else new, old)
        return lax.dynamic_update_slice(x, block, self.starts, allow_negative_indices=False)

    def _block(self, x: Any) -> Any:
        return lax.dynamic_slice(x, self.starts, self.sizes, allow_negative_indices=False)


def find(key: tuple[Any, ...], shape: tuple[int, ...]) -> Fixed | Moving | None:
    """The block that the key picks, if it is one, runs forwards, and is not empty."""
    items = [item for item in key if item is not None and item is not Ellipsis]
    if not items or 0 in shape or any(getattr(item, "ndim", 0) for item in items):
        return None
    moving = {axis: i for axis, i in enumerate(items) if not isinstance(i, int | slice)}
    ranges = [
        range(1) if axis in moving else range(n)[i] if isinstance(i, slice) else range(i, i + 1)
        for axis, (i, n) in enumerate(zip(items, shape))
    ]
    if not all(r and r.step > 0 for r in ranges):
        return None
    if not moving:
        return Fixed(ranges)
    if any(r.step > 1 for r in ranges):
        return None
    inside = [(i >= 0) & (i < shape[axis]) for axis, i in moving.items()]
    starts = [moving.get(axis, r.start) for axis, r in enumerate(ranges)]
    return Moving(starts, list(map(len, ranges)), functools.reduce(lax.bitwise_and, inside))
