"""Random numbers for a process, and for a cloud of its particles.

A filter is little else than draws, and on a CPU JAX's Threefry costs more than all the rest. So
the same samplers are fed from SplitMix64 (Steele, Lea and Flood 2014), which takes two
multiplications for each number.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from probgraph.core.batching.driver import Lanes, batch_op
from probgraph.core.leaves import as_node, placeholder
from probgraph.core.loops.enclosing import enclosing_steps
from probgraph.core.node import Node
from probgraph.core.ops.foreign import JaxOp
from probgraph.core.ops.noise import Binomial, FoldIn, Noise
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.rule import rule
from probgraph.core.types import Type
from probgraph.distributions.streams import RandomStream
from probgraph.inference.particles.binomial import binomial
from probgraph.inference.splitmix import STRIDE, mix

KEY = Type((2,), np.dtype("uint32"))

_U64 = np.uint64
_BASES = np.array([0x915F77F5, 0x2C9277B5], KEY.dtype)  # odd, so that a fold loses nothing
_FOLD_SALTS, _SPLIT_SALTS = (STRIDE * np.arange(1, 5, dtype=_U64)).reshape(2, 2)


class KeyedStream(RandomStream):
    """A stream that has no state: its draws are functions of the node `key`."""

    def __init__(self, key: Node | None = None) -> None:
        self.key, self._count = placeholder(KEY, "key") if key is None else key, 0

    def _next_key(self) -> Node:
        self._count += 1
        return functools.reduce(FoldIn(), [as_node(self._count), *enclosing_steps()], self.key)


def _counter(shape: Sequence[int]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=_U64).reshape(shape)


def _bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    start = mix((key[0].astype(_U64) << _U64(32)) | key[1].astype(_U64))
    return (mix(start + STRIDE * _counter(shape)) >> _U64(64 - width)).astype(f"uint{width}")


def _fold(key: Any, number: Any, salts: np.ndarray = _FOLD_SALTS) -> jax.Array:
    """A key is a polynomial in the hashes of all the numbers that were folded into it.

    Each word is worked out by itself, so XLA computes only the keys that a draw reads.
    """
    return key * _BASES + mix(jnp.asarray(number, _U64)[..., None] + salts).astype(KEY.dtype)


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold(_BASES, seed),
    split=lambda key, shape: _fold(key, _counter(shape), _SPLIT_SALTS),
    random_bits=_bits,
    fold_in=_fold,
    name="probgraph_splitmix64",
)


@dataclass(frozen=True)
class QuickFold(JaxOp):
    def infer(self, *inputs: Node) -> Type:
        return KEY

    def apply(self, *args: Any) -> Any:
        return _fold(*args)


@dataclass(frozen=True)
class QuickNoise(JaxOp):
    """The draw `op`, made from SplitMix64."""

    op: Noise

    def infer(self, *inputs: Node) -> Type:
        return self.op.infer(*inputs)

    def apply(self, *args: Any) -> Any:
        if not jax.config.read("jax_enable_x64"):
            raise TypeError("A MarkovProcess draws in 64 bits. Turn on jax_enable_x64.")
        draw = binomial if type(self.op) is Binomial else self.op.draw
        return draw(jax.random.wrap_key_data(args[0], impl=_SPLITMIX), *args[1:])


@batch_op.register
def _(op: QuickNoise, node: Node, inputs: Sequence[Lanes], length: Any) -> Lanes:
    """The entries of a draw are independent, so the first particle's key serves them all."""
    key, *operands = inputs
    return Lanes(op(key.full(length)[0], *(x.full(length) for x in operands)))


@rule(FoldIn, Noise)
def _quicken(node: Node) -> Node:
    return (QuickFold() if isinstance(node.op, FoldIn) else QuickNoise(node.op))(*node.inputs)


def quickened(outputs: Sequence[Node]) -> list[Node]:
    """The graphs with SplitMix64 behind every draw."""
    return rewrite(outputs, [Phase("quick noise", (_quicken,))])
