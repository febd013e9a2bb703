"""Nested records, arrays and generators as JSON beside a table of arrays, and back.

A file never names a class. The reader says what it expects, and annotations give the rest.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_ARRAY, _GENERATOR = "$array", "$generator"

_fields_of: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def flattened(tree: object) -> tuple[Any, dict[str, np.ndarray]]:
    """What JSON can hold of `tree`, and the arrays to which that refers, each of them once."""
    names: dict[int, str] = {}
    arrays: dict[str, np.ndarray] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            name = names.setdefault(id(value), str(len(names)))
            # BLAS rounds by the order in memory, which a file keeps only if it has no gaps.
            arrays[name] = value if value.flags.forc else value.copy("K")
            return {_ARRAY: name}
        if isinstance(value, np.random.Generator):
            seed: Any = value.bit_generator.seed_seq
            return {_GENERATOR: plain(value.bit_generator.state), "seed": plain(seed.state)}
        if _is_record(type(value)):
            return {name: plain(getattr(value, name)) for name in _fields_of(type(value))}
        if isinstance(value, Mapping):
            return {name: plain(x) for name, x in value.items()}
        if isinstance(value, list | tuple):
            return [plain(x) for x in value]
        return value.item() if isinstance(value, np.generic) else value

    return plain(tree), arrays


def joined(plain: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `flattened`, but with dicts for records and lists for tuples."""
    if isinstance(plain, list):
        return [joined(x, arrays) for x in plain]
    if not isinstance(plain, dict):
        return plain
    if _ARRAY in plain:
        return arrays[plain[_ARRAY]]
    if _GENERATOR in plain:
        bits = np.random.PCG64(np.random.SeedSequence(**plain["seed"]))
        bits.state = plain[_GENERATOR]
        return np.random.Generator(bits)
    return {name: joined(x, arrays) for name, x in plain.items()}


def typed(kind: Any, tree: Any) -> Any:
    """The result of `joined` as a `kind`. A field that the file lacks takes its default."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if tree is None else typed(parts[0], tree)
    if origin in (list, tuple):
        return origin(typed(parts[0], x) for x in tree)
    if origin is dict:
        return {name: typed(parts[1], x) for name, x in tree.items()}
    if _is_record(kind):
        fields = _fields_of(kind).items()
        return kind(**{name: typed(own, tree[name]) for name, own in fields if name in tree})
    return tree


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields") or dataclasses.is_dataclass(kind)
