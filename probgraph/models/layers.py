"""The layers that networks are built from.

A layer is a frozen dataclass of sizes. `init(seed)` makes its parameters, a nested dict of float32
NumPy arrays, and calling it with those, as arrays or as nodes, builds a graph.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.nn.layers import dropout
from probgraph.models.checks import (
    ArrayLike,
    as_indices,
    check_sizes,
    require_features,
    require_last_axes,
)

__all__ = ["Dense", "Embedding", "LayerNorm", "dropout"]

Params = dict[str, Any]
# A network hands one generator to its layers in turn, so that each gets its own numbers.
Seed = int | np.random.Generator | None


@dataclass(frozen=True)
class Dense:
    """x @ weight + bias, along the last axis. The weights start as Normal(0, gain² / inputs)."""

    inputs: int
    outputs: int
    _: KW_ONLY
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_sizes(self, "inputs", "outputs")

    def init(self, seed: Seed = None) -> Params:
        """New parameters, as float32 arrays. With no seed they differ at each call."""
        weight = normal(seed, (self.inputs, self.outputs), self.gain / math.sqrt(self.inputs))
        return {"weight": weight, "bias": np.zeros(self.outputs, np.float32)}

    def __call__(self, params: Params, x: ArrayLike) -> Node:
        """(..., inputs) -> (..., outputs)."""
        weight = parameter(params, "weight", (self.inputs, self.outputs))
        return require_features(x, self.inputs, self) @ weight + parameter(
            params, "bias", (self.outputs,)
        )


@dataclass(frozen=True)
class LayerNorm:
    """scale (x - mean) / sqrt(variance + epsilon) + bias, along the last axis."""

    width: int
    _: KW_ONLY
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_sizes(self, "width")

    def init(self, seed: Seed = None) -> Params:
        """A scale of 1 and a bias of 0, whatever the seed."""
        return {"scale": np.ones(self.width, np.float32), "bias": np.zeros(self.width, np.float32)}

    def __call__(self, params: Params, x: ArrayLike) -> Node:
        """(..., width), in and out."""
        scale, bias = (parameter(params, name, (self.width,)) for name in ("scale", "bias"))
        return pg.nn.layer_norm(
            require_features(x, self.width, self), scale, bias, epsilon=self.epsilon
        )


@dataclass(frozen=True)
class Embedding:
    """A vector for each id from 0 to `count` - 1. The entries start as Normal(0, scale²)."""

    count: int
    width: int
    _: KW_ONLY
    scale: float = 0.02

    def __post_init__(self) -> None:
        check_sizes(self, "count", "width")

    def init(self, seed: Seed = None) -> Params:
        """New parameters, as float32 arrays. With no seed they differ at each call."""
        return {"table": normal(seed, (self.count, self.width), self.scale)}

    def __call__(self, params: Params, ids: ArrayLike) -> Node:
        """(...) -> (..., width). An id out of range is an error."""
        return self.table(params)[as_indices(ids, self.count, "token id")]

    def table(self, params: Params) -> Node:
        """All the vectors, (count, width)."""
        return parameter(params, "table", (self.count, self.width))


def normal(seed: Seed, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Initial weights in float32, drawn from Normal(0, scale²)."""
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
    return pg.broadcast_to(require_last_axes(x, shape, rule), shape)
