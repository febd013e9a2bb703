"""The layers that networks are built from.

A layer is a frozen dataclass of sizes. `init(seed)` makes its parameters, a nested dict of float32
NumPy arrays, and calling it with those, as arrays or as nodes, builds a graph.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.nn.dropout import dropout
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.arranging import checked_labels
from probgraph.core.ops.identity import require
from probgraph.core.types import shapes_agree

__all__ = ["Dense", "Embedding", "LayerNorm", "dropout"]

Params = dict[str, Any]
# A network hands one generator to its layers in turn, so that each gets its own numbers.
Seed = int | np.random.Generator | None


@dataclass(frozen=True)
class Dense:
    """x @ weight + bias, along the last axis. The weights start as Normal(0, gain² / inputs)."""

    inputs: int
    outputs: int
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_sizes(self, "inputs", "outputs")

    def init(self, seed: Seed = None) -> Params:
        weight = normal(seed, (self.inputs, self.outputs), self.gain / math.sqrt(self.inputs))
        return {"weight": weight, "bias": np.zeros(self.outputs, np.float32)}

    def __call__(self, params: Params, x: ArrayLike) -> Node:
        weight = parameter(params, "weight", (self.inputs, self.outputs))
        return features(x, self.inputs, self) @ weight + parameter(params, "bias", (self.outputs,))


@dataclass(frozen=True)
class LayerNorm:
    """scale (x - mean) / sqrt(variance + epsilon) + bias, along the last axis."""

    width: int
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_sizes(self, "width")

    def init(self, seed: Seed = None) -> Params:
        return {"scale": np.ones(self.width, np.float32), "bias": np.zeros(self.width, np.float32)}

    def __call__(self, params: Params, x: ArrayLike) -> Node:
        scale, bias = (parameter(params, name, (self.width,)) for name in ("scale", "bias"))
        return pg.nn.layer_norm(features(x, self.width, self), scale, bias, epsilon=self.epsilon)


@dataclass(frozen=True)
class Embedding:
    """A vector for each id from 0 to `count` - 1. The entries start as Normal(0, scale²)."""

    count: int
    width: int
    scale: float = 0.02

    def __post_init__(self) -> None:
        check_sizes(self, "count", "width")

    def init(self, seed: Seed = None) -> Params:
        return {"table": normal(seed, (self.count, self.width), self.scale)}

    def __call__(self, params: Params, ids: ArrayLike) -> Node:
        return self.table(params)[checked_ids(ids, self.count, "token id")]

    def table(self, params: Params) -> Node:
        """All the vectors, (count, width)."""
        return parameter(params, "table", (self.count, self.width))


def normal(seed: Seed, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Starting weights."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def init_parts(parts: Mapping[str, Any], seed: Seed) -> Params:
    """The parameters of several layers, under their names."""
    generator = np.random.default_rng(seed)
    return {name: part.init(generator) for name, part in parts.items()}


def parameter(params: Params, name: str, shape: tuple[int, ...]) -> Node:
    """A parameter as a node whose lengths are known, even if it is a shared variable."""
    if name not in params:
        raise ValueError(f"The parameter {name!r} is missing from {list(params)}.")
    x = pg.asarray(params[name])
    rule = f"The parameter {name!r} must have the shape {shape}"
    if x.ndim != len(shape):
        raise pg.ShapeError(f"{rule}, but got {x}.")
    return pg.broadcast_to(ending_in(x, shape, rule), shape)


def features(x: ArrayLike, width: int, layer: object) -> Node:
    """`x`, whose last axis must have the length `width`."""
    return ending_in(x, (width,), f"{layer} needs a last axis of length {width}")


def ending_in(x: ArrayLike, shape: tuple[int, ...], rule: str) -> Node:
    """`x`, whose last axes must have this shape. Open lengths are compared at the call."""
    x = pg.asarray(x)
    if not shapes_agree(x.type.shape[-len(shape) :], shape):
        raise pg.ShapeError(f"{rule}, but got {x}.")
    for axis, (found, wanted) in enumerate(zip(x.shape[-len(shape) :], shape), -len(shape)):
        x = require(x, found == wanted, f"{rule}, but axis {axis} has the length {{}}", found)
    return x


def checked_ids(ids: ArrayLike, count: ArrayLike, noun: str) -> Node:
    """Integers from 0 to `count` - 1.

    Where no error can be raised, any other becomes `count`, which reads NaN from a table. A
    negative one would count from its end.
    """
    ids = checked_labels(ids, count, noun)
    return pg.where((ids >= 0) & (ids < count), ids, count)


def check_names(params: Params, names: Collection[str], layer: object) -> None:
    if not isinstance(params, Mapping) or params.keys() != set(names):
        found = list(params) if isinstance(params, Mapping) else f"a {type(params).__name__}"
        kind = type(layer).__name__
        raise ValueError(f"This {kind} needs the parameters {list(names)}, but got {found}.")


def check_sizes(layer: object, *names: str, optional: Sequence[str] = ()) -> None:
    """Refuse a field that is not a positive whole number. The `optional` ones may be None."""
    for name in [*names, *(name for name in optional if getattr(layer, name) is not None)]:
        check_count(getattr(layer, name), f"In {type(layer).__name__}, {name}")


def check_count(count: object, name: str) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
        raise ValueError(f"{name} must be a positive whole number, not {count!r}.")
