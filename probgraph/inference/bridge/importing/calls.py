"""A NumPyro function with its arguments, which a fit records and a prediction compares."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from probgraph.inference.bridge.importing.sites import own_name
from probgraph.inference.bridge.importing.tracing import Program

Arrays = dict[str, np.ndarray]


class Call:
    """A function and what it is called with.

    Attributes:
        arrays: A copy of each array of numbers and each int among the arguments, also within a
            dict or a table, under a name such as `argument.x`.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        while isinstance(function, functools.partial):
            args, kwargs = (*function.args, *args), function.keywords | kwargs
            function = function.func
        self._function, self._count = function, len(args)
        inner = function
        while not inspect.isroutine(inner) and callable(getattr(inner, "fn", None)):
            inner = inner.fn  # type: ignore[attr-defined]  # a handler passes its arguments on
        declared = inspect.signature(inner).parameters.values()
        names = [x.name for x in declared if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self._arguments = dict(zip([*names, *range(len(args))], args)) | kwargs
        self.arrays: Arrays = {}
        _replaced(self._arguments, "argument", self.arrays.setdefault)

    def program(self, arrays: Arrays | None = None, start: int = 0) -> Program:
        """The call, with some other arrays. A table's text repeats, from the row `start`."""
        given = self._arguments
        if arrays:
            given = _replaced(given, "argument", (self.arrays | arrays).get, start)
        items = list(given.items())
        args = [x for _, x in items[: self._count]]
        return functools.partial(self._function, *args, **dict(items[self._count :]))


def _replaced(x: Any, name: str, change: Callable[[str, Any], Any], start: int = 0) -> Any:
    """A copy in which each array is `change(its name, the array)`, in the form that it had."""
    if isinstance(x, Mapping | pd.DataFrame):
        new = {k: _replaced(y, own_name(f"{name}.{k}"), change, start) for k, y in x.items()}
        if isinstance(x, Mapping):
            return new
        count = next((len(y) for y in new.values() if _is_numeric(y)), len(x))
        rows = (np.arange(count) - start) % max(len(x), 1)
        columns = {k: y if _is_numeric(y) else y.iloc[rows] for k, y in new.items()}
        return pd.DataFrame({k: y.array for k, y in columns.items()})
    if isinstance(x, numbers.Integral) and not isinstance(x, bool):
        return int(change(name, np.array(x)))
    if not _is_numeric(x):
        return x
    forms: dict[Any, Any] = {jax.Array: jax.device_put, pd.Series: pd.Series, list: list}
    form = next((make for kind, make in forms.items() if isinstance(x, kind)), np.asarray)
    return form(change(name, np.array(x)))


def _is_numeric(x: Any) -> bool:
    if isinstance(x, list):
        return all(isinstance(entry, numbers.Real) for entry in x)
    is_array = isinstance(x, np.ndarray | jax.Array | pd.Series)
    return is_array and isinstance(x.dtype, np.dtype) and x.dtype.kind in "biuf" and x.ndim > 0
