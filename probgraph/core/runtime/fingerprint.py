"""A name for a function that is the same in every process, found without tracing it.

It digests the function's pickle together with this package's source. So a function has one only
if all of its code is the package's own, since a user's may change under the same name.
"""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import types
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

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
