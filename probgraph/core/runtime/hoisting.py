"""Passing a graph's constants to its executable as arguments, so that the code holds no data.

A constant may be a column of data, or a statistic of one, at any depth of loops. While a function
is traced, each is read from one more argument, which has a vector for each dtype. Only a scalar
that is round, or is the length of an axis, stays in the code, where XLA can simplify with it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

ROUND_DIGITS = 2

_current: ContextVar[HoistedConstants | None] = ContextVar("hoisted constants", default=None)


def traced_constant(value: np.ndarray) -> Any:
    """A graph's constant as a lowering must use it: read from the extra argument, if any."""
    hoisted = _current.get()
    return value if hoisted is None else hoisted.read(value)


class HoistedConstants:
    """The constants of one function, whose arguments have axes of these `lengths`.

    Attributes:
        vectors: The constants end to end, by the name of their dtype.
    """

    def __init__(self, arrays: Iterable[np.ndarray], lengths: Iterable[int]) -> None:
        self._bounds = {n + shift for n in lengths for shift in (-1, 0, 1)}  # of loops
        distinct = {_key(x): x for x in arrays if not self._stays_in_code(x)}
        self._starts: dict[Hashable, int] = {}
        self.vectors: dict[str, np.ndarray] = {}
        for name in {x.dtype.name for x in distinct.values()}:
            group = {key: x.ravel() for key, x in distinct.items() if x.dtype.name == name}
            self._starts.update(zip(group, np.cumsum([0, *map(len, group.values())]).tolist()))
            self.vectors[name] = np.concatenate(list(group.values()))
        self._traced: dict[str, jax.Array] | None = None
        self._unread, self._has_missed = set(distinct), False

    @property
    def is_complete(self) -> bool:
        """Whether, in `lowering`, every constant was read from the vectors and in no other way."""
        return not (self._unread or self._has_missed)

    @contextlib.contextmanager
    def lowering(self, function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        """A block in which to lower `function`, which then takes the vectors last."""

        def program(*args: Any) -> Any:
            self._traced = args[-1]
            try:
                return function(*args[:-1])
            finally:
                self._traced = None

        token = _current.set(self)
        try:
            yield program
        finally:
            _current.reset(token)

    def read(self, value: np.ndarray) -> Any:
        if self._stays_in_code(value):
            return value
        start = self._starts.get(key := _key(value))
        if start is None or self._traced is None:
            self._has_missed = True
            return value
        self._unread.discard(key)
        entries = jax.lax.slice(self._traced[value.dtype.name], (start,), (start + value.size,))
        return jax.lax.reshape(entries, value.shape)

    def _stays_in_code(self, value: np.ndarray) -> bool:
        if value.ndim:
            return not value.size
        number = value.item()
        is_length = isinstance(number, int) and number in self._bounds
        return is_length or all(_is_round(part) for part in (value.real, value.imag))


def _is_round(value: np.ndarray) -> bool:
    rounded = float(f"{float(value):.{ROUND_DIGITS}g}")
    with np.errstate(over="ignore"):
        return bool(np.isnan(rounded) or rounded == value)


def _key(value: np.ndarray) -> Hashable:
    return value.dtype, value.shape, value.tobytes()
