"""Random numbers for a Markov process and its particle filter.

A filter spends most of its time on draws, and on a CPU JAX's Threefry costs more than all the rest.
So the same samplers are fed from SplitMix64 (Steele, Lea and Flood 2014), which takes two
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
from jax import lax
from jax.extend.random import define_prng_impl

from probgraph.core.graph.body import enclosing_steps
from probgraph.core.graph.leaves import as_node, placeholder
from probgraph.core.graph.node import BatchContext, Batched, Node
from probgraph.core.graph.types import Type
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.primitives.random import BinomialNoise, FoldIn, Noise
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.rule import rule
from probgraph.distributions.streams import RandomStream
from probgraph.inference.traced import STRIDE, mix

KEY = Type((2,), np.dtype("uint32"))

_U64 = np.uint64
_BASES = np.array([0x915F77F5, 0x2C9277B5], KEY.dtype)  # odd, so that a fold loses nothing
_FOLD_SALTS, _SPLIT_SALTS = (STRIDE * np.arange(1, 5, dtype=_U64)).reshape(2, 2)


class KeyedStream(RandomStream):
    """A stream that has no state: its draws are functions of the node `key`."""

    def __init__(self, key: Node | None = None) -> None:
        self.key, self._count = placeholder(KEY, "key") if key is None else key, 0

    def next_key(self) -> Node:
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
class SplitMixFold(JaxOp):
    def infer(self, *inputs: Node) -> Type:
        return KEY

    def apply(self, *args: Any) -> Any:
        return _fold(*args)


@dataclass(frozen=True)
class SplitMixNoise(JaxOp):
    """The draw `op`, made from SplitMix64."""

    op: Noise

    def infer(self, *inputs: Node) -> Type:
        return self.op.infer(*inputs)

    def apply(self, *args: Any) -> Any:
        if not jax.config.read("jax_enable_x64"):
            raise TypeError("A MarkovProcess draws in 64 bits. Turn on jax_enable_x64.")
        draw = binomial if type(self.op) is BinomialNoise else self.op.draw
        return draw(jax.random.wrap_key_data(args[0], impl=_SPLITMIX), *args[1:])

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        """The entries of a draw are independent, so the first particle's key serves them all."""
        key, *operands = inputs
        return self(key.full(batch.length)[0], *(x.full(batch.length) for x in operands))


@rule(FoldIn, Noise)
def _to_splitmix(node: Node) -> Node:
    return (SplitMixFold() if isinstance(node.op, FoldIn) else SplitMixNoise(node.op))(*node.inputs)


def use_splitmix(outputs: Sequence[Node]) -> list[Node]:
    """The graphs with SplitMix64 behind every draw."""
    return rewrite(outputs, [Phase("splitmix", (_to_splitmix,))])


_MAX_INVERSION_MEAN = 40  # of the successes, or failures, up to which inversion is quicker
_UNROLLED = 4
_MAX_TRIALS = 2.0**63


def binomial(key: jax.Array, trials: jax.Array, p: jax.Array) -> jax.Array:
    """Exact binomial draws, as integers. An invalid entry gives -1.

    It needs float64. In return it is faster than the general sampler, to run and to compile.
    """
    n = trials.astype(float)
    valid = (n >= 0) & (n < _MAX_TRIALS) & (p >= 0) & (p <= 1)
    rare = jnp.where(valid, jnp.minimum(p, 1 - p), 0)
    is_large = n * rare > _MAX_INVERSION_MEAN
    count = _by_inversion(jax.random.uniform(key, n.shape), jnp.where(is_large, 0, n), rare)
    count = _by_rejection(key, n, rare, jnp.where(is_large, -1, count)).astype(int)
    return jnp.where(valid, jnp.where(p > 0.5, trials.astype(int) - count, count), -1)


def _by_inversion(u: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    """Count the values of the distribution function that are at most u.

    Every entry is at the same k, so a step needs no division and no branch.
    """

    def steps(state: Any) -> Any:
        k, mass, left, count = state
        for _ in range(_UNROLLED):
            count += left >= 0
            mass *= (n - k) * odds * (1 / (k + 1))
            k, left = k + 1, left - mass
        return k, mass, left, count

    odds, first = p / (1 - p), jnp.exp(n * jnp.log1p(-p))
    start = 0.0, first, u - first, jnp.zeros_like(n)
    *_, count = lax.while_loop(lambda s: jnp.any((s[2] >= 0) & (s[1] > 0)), steps, start)
    return jnp.minimum(count, n)


def _by_rejection(key: jax.Array, n: jax.Array, p: jax.Array, count: jax.Array) -> jax.Array:
    """Fill in the negative counts by transformed rejection (Hörmann 1993, algorithm BTRS)."""

    def attempt(state: Any) -> Any:
        number, count = state
        u, v = (jax.random.uniform(jax.random.fold_in(key, number + i), n.shape) for i in (0, 1))
        sd, mode, edge = jnp.sqrt(n * p * (1 - p)), jnp.floor((n + 1) * p), jnp.minimum(u, 1 - u)
        b = 1.15 + 2.53 * sd
        a = 0.0248 * b + 0.01 * p - 0.0873
        k = jnp.floor((2 * a / edge + b) * (u - 0.5) + n * p + 0.5)
        hat = (2.83 + 5.1 / b) * sd / (a / edge**2 + b)
        log_mass = (  # relative to that of the mode, by Stirling's formula
            (mode + 0.5) * jnp.log1p((mode - k) / (k + 1))
            + (n - mode + 0.5) * jnp.log1p((k - mode) / (n - k + 1))
            + (k - mode) * jnp.log(p * (n - k + 1) / ((1 - p) * (k + 1)))
            + (_remainder(mode) + _remainder(n - mode) - _remainder(k) - _remainder(n - k))
        )
        is_taken = (count < 0) & (k >= 0) & (k <= n) & (jnp.log(v * hat) <= log_mass)
        return number + 2, jnp.where(is_taken, k, count)

    return lax.while_loop(lambda state: jnp.any(state[1] < 0), attempt, (0, count))[1]


def _remainder(k: jax.Array) -> jax.Array:
    """log k! less Stirling's formula. It is inexact only at k that almost never occur."""
    w = 1 / (k + 1)
    return w * (1 / 12 - w * w * (1 / 360 - w * w / 1260))
