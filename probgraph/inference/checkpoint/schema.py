"""Tables that map a sampler's Python records to the keys of a file, and back.

A file names no class and no field. Its keys are those of the tables, which are documented in
docs/inference/checkpoints.md, so a field can be renamed by changing only its row.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_ARRAY, _GENERATOR = "$array", "$generator"


class Schema:
    """How a value is stored. This base class stores numbers, text and arrays as they are."""

    def encode(self, value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else value

    def decode(self, stored: Any) -> Any:
        return stored


class Record(Schema):
    """A class's fields under fixed keys. Reading raises `KeyError` if any key is missing.

    Args:
        kind: A named tuple, a dataclass, or `dict` for some fields of either.
        keys: `key="field"`, or `key=("field", schema)` for a field that holds more records.
            Every field must have a key, so that none takes its default unseen.
    """

    def __init__(self, kind: Callable[..., Any], /, **keys: str | tuple[str, Schema]) -> None:
        self._kind = kind
        self.keys = {key: (x, Schema()) if isinstance(x, str) else x for key, x in keys.items()}
        if kind is not dict:
            fields = {field for field, _ in self.keys.values()}
            if unmatched := fields ^ set(inspect.signature(kind).parameters):
                raise TypeError(f"The schema of {kind} and its fields differ in {unmatched}.")

    def encode(self, value: Any) -> dict[str, Any]:
        read: Any = operator.getitem if isinstance(value, Mapping) else getattr
        return {key: part.encode(read(value, field)) for key, (field, part) in self.keys.items()}

    def decode(self, stored: Any) -> Any:
        fields = {field: part.decode(stored[key]) for key, (field, part) in self.keys.items()}
        return self._kind(**fields)


class Many(Schema):
    """A sequence of values of one schema, which is read into `collection`."""

    def __init__(self, item: Schema, collection: type = tuple) -> None:
        self.item, self._collection = item, collection

    def encode(self, value: Any) -> list[Any]:
        return [self.item.encode(x) for x in value]

    def decode(self, stored: Any) -> Any:
        return self._collection(self.item.decode(x) for x in stored)


class Nullable(Schema):
    """A value of one schema, or None."""

    def __init__(self, item: Schema) -> None:
        self.item = item

    def encode(self, value: Any) -> Any:
        return None if value is None else self.item.encode(value)

    def decode(self, stored: Any) -> Any:
        return None if stored is None else self.item.decode(stored)


def split_arrays(tree: object) -> tuple[Any, dict[str, np.ndarray]]:
    """Split an encoded tree into JSON and the arrays that it refers to, each stored once."""
    names: dict[int, str] = {}
    arrays: dict[str, np.ndarray] = {}

    def to_json(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            name = names.setdefault(id(value), str(len(names)))
            # BLAS rounds by the order in memory, which a file keeps only if it has no gaps.
            arrays[name] = value if value.flags.forc else value.copy("K")
            return {_ARRAY: name}
        if isinstance(value, np.random.Generator):
            seed: Any = value.bit_generator.seed_seq
            return {_GENERATOR: to_json(value.bit_generator.state), "seed": to_json(seed.state)}
        if isinstance(value, Mapping):
            return {name: to_json(x) for name, x in value.items()}
        if hasattr(value, "_fields"):
            raise TypeError(f"{type(value)} has no schema, and would be stored by position.")
        if isinstance(value, list | tuple):
            return [to_json(x) for x in value]
        return value.item() if isinstance(value, np.generic) else value

    return to_json(tree), arrays


def join_arrays(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `split_arrays`, but with lists for tuples."""
    if isinstance(tree, list):
        return [join_arrays(x, arrays) for x in tree]
    if not isinstance(tree, dict):
        return tree
    if _ARRAY in tree:
        return arrays[tree[_ARRAY]]
    if _GENERATOR in tree:
        bits = np.random.PCG64(np.random.SeedSequence(**tree["seed"]))
        bits.state = tree[_GENERATOR]
        return np.random.Generator(bits)
    return {name: join_arrays(x, arrays) for name, x in tree.items()}
