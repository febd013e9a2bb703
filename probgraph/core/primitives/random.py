"""Random keys, and the noise that every draw is made from.

A draw's key is the stream's seed with, folded into it in turn: the number of calls so far, the
draw's number in the stream, and the step of each loop around it. So a reverse pass, which folds
the same numbers, replays the same noise.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from probgraph.core.graph.body import enclosing_steps
from probgraph.core.graph.leaves import Shared, SharedVariable, as_node
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import INT, Type
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.primitives.identity import enclosing_mesh
from probgraph.core.runtime import processes

_WORD = np.dtype("uint32")


class KeyState(Shared):
    """Two words of key, and a count of calls. `function` advances it, and `to_jax` replaces it."""

    @property
    def label(self) -> str:
        return "random state"

    def copy_to_device(self, value: np.ndarray, mesh: Mesh | None) -> jax.Array:
        if mesh is not None and mesh.is_multi_process:  # each process may have its own entropy
            value = np.array(processes.broadcast(value.tolist()), _WORD)
        return super().copy_to_device(value, mesh)


def advance_key(state: Node) -> Node:
    """A key state after one more call."""
    return state + np.array([0, 0, 1], _WORD)


def _wrap(key: Any) -> jax.Array:
    return jax.random.wrap_key_data(key[:2], impl="threefry2x32")


@dataclass(frozen=True)
class FoldIn(JaxOp):
    def infer(self, *inputs: Node) -> Type:
        return Type((2,), _WORD)

    def apply(self, *args: Any) -> Any:
        key, number = args
        return jax.random.key_data(jax.random.fold_in(_wrap(key), number.astype(_WORD)))


class Keys:
    """A source of distinct keys: the part of `RandomStream` that needs no distributions."""

    def __init__(self, seed: int | None = None) -> None:
        state = KeyState(Type((3,), _WORD), None)()
        assert isinstance(state, SharedVariable)
        self._state, self._count = state, 0
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start again from a seed, in functions that are already compiled too."""
        if seed is not None and operator.index(seed) < 0:
            raise ValueError(f"A seed cannot be negative, but this one is {seed}.")
        words = np.random.SeedSequence(seed).generate_state(2)
        self._state.set_value(np.array([*words, 0], _WORD))

    def next_key(self) -> Node:
        """A key that no other draw, call or step of a loop shares: two words of uint32."""
        self._count += 1
        numbers = [self._state[2], as_node(self._count), *enclosing_steps()]
        return functools.reduce(FoldIn(), numbers, as_node(self._state))


class Noise(JaxOp):
    """The base of ops (key, x, ...) that draw once for each entry of `x`, in its dtype."""

    def infer(self, *inputs: Node) -> Type:
        return inputs[1].type._replace(weak=False)

    def apply(self, *args: Any) -> Any:
        return self.draw(_wrap(args[0]), *args[1:])

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class UniformNoise(Noise):
    """Strictly between 0 and 1, so that any quantile function is finite there."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return _uniform(key, x.shape, x.dtype)


@dataclass(frozen=True)
class NormalNoise(Noise):
    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return _draw_flat(jax.random.normal, key, x.shape, x.dtype)


@dataclass(frozen=True)
class LogGammaNoise(Noise):
    """The log of a Gamma(x, 1) draw, which does not underflow."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return _log_gamma(key, x)


@dataclass(frozen=True)
class VonMisesNoise(Noise):
    """An angle about zero with the concentration x (Best and Fisher 1979).

    It is written in half angles, in which nothing cancels at either extreme of x.
    """

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        root = jnp.hypot(1, 2 * x)
        spread = jnp.sqrt(2 * (1 + root))
        # The proposal is a wrapped Cauchy with mean resultant length rho.
        rho = 2 * x / (1 + root + spread)
        gap = (1 + 1 / (root + 2 * x) + spread) / (1 + root + spread)  # 1 - rho
        floor = gap * gap * (1 + root + spread) / 4  # x (1 - rho)² / (2 rho)

        def propose(key: jax.Array) -> Any:
            u, v = _uniform(key, (2, *x.shape), x.dtype)
            half = jnp.arctan(gap / (1 + rho) * jnp.tan(np.pi * (u - 0.5)))
            c = floor + 2 * x * jnp.sin(half) ** 2
            return 2 * half, jnp.log(c / v) + 1 < c

        return _by_rejection(key, x, propose)


@dataclass(frozen=True)
class IntegerNoise(Noise):
    """A uniform integer from x to the next operand, both included, with no bias at any range."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        unsigned = np.dtype(f"u{x.dtype.itemsize}")
        span = (rest[0] - x).astype(unsigned)
        spare = lax.clz(span)

        def propose(key: jax.Array) -> Any:
            offset = lax.shift_right_logical(jax.random.bits(key, x.shape, unsigned), spare)
            return offset, offset > span

        return x + _by_rejection(key, span, propose).astype(x.dtype)


@dataclass(frozen=True)
class BinomialNoise(Noise):
    """Successes in x trials, whose probability is the next operand. An invalid one gives -1.

    Beta draws halve the trials until few successes are left to expect (Devroye 1986, X.4.3),
    which is exact for any count, and the rest is done by inversion.
    """

    def infer(self, *inputs: Node) -> Type:
        return Type(inputs[1].type.shape, INT)

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        n, p = (value.astype(float) for value in (x, *rest))
        valid = (n >= 0) & (n < jnp.iinfo(jnp.result_type(int)).max) & (p >= 0) & (p <= 1)
        return jnp.where(valid, _binomial(key, jnp.where(valid, x, 0).astype(int), p), -1)


@dataclass(frozen=True)
class PoissonNoise(BinomialNoise):
    """A count with the mean x. JAX's own sampler works in float32, which spoils large means."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        # Of the first m arrivals, which take a gamma time, a binomial share come before x. The
        # margin leaves a probability below 1e-20 that all m do.
        first, second = jax.random.split(key)
        rate = x.astype(float)
        arrivals = jnp.ceil(rate + 10 * jnp.sqrt(rate) + 50)
        time = jnp.exp(_log_gamma(first, arrivals + 1))
        return super().draw(second, arrivals, jnp.minimum(rate / time, 1))


def _uniform(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return _draw_flat(jax.random.uniform, key, shape, dtype) + jnp.finfo(dtype).eps / 2


def _draw_flat(draw: Callable[..., Any], key: jax.Array, shape: tuple[int, ...], dtype: Any) -> Any:
    """The same numbers, drawn as a vector. XLA takes seconds to unroll a draw's short axes."""
    # With a batch's and its heads' axes kept apart, each device can draw its own share alone.
    kept = 0 if enclosing_mesh() is None else 2
    merged = (*shape[:kept], math.prod(shape[kept:])) if shape[kept:] else shape
    return draw(key, merged, dtype).reshape(shape)


def _by_rejection(key: jax.Array, like: jax.Array, propose: Callable[[jax.Array], Any]) -> Any:
    """For each entry, the first proposal that is not rejected. `propose` gives both."""

    def attempt(state: Sequence[Any]) -> Any:
        key, found, waiting = state
        key, now = jax.random.split(key)
        proposal, rejected = propose(now)
        return key, jnp.where(waiting, proposal, found), waiting & rejected

    start = key, jnp.zeros(like.shape, like.dtype), jnp.ones(like.shape, bool)
    return lax.while_loop(lambda state: state[2].any(), attempt, start)[1]


def _log_gamma(key: jax.Array, a: jax.Array) -> jax.Array:
    """Marsaglia and Tsang (2000). Below a = 1, a draw for a + 1 is scaled by u^(1 / a)."""
    d = jnp.where(a > 0, jnp.where(a < 1, a + 1, a) - 1 / 3, np.nan)

    def propose(key: jax.Array) -> Any:
        u, v = _uniform(key, (2, *a.shape), a.dtype)
        z = math.sqrt(2) * lax.erf_inv(2 * v - 1)
        w = z / jnp.sqrt(9 * d)
        # 3 d (log(1 + w) - w + w² / 2 - w³ / 3), in which the terms cancel for small w
        remainder = jnp.where(
            jnp.abs(w) < 1e-3, w**4 * (w / 5 - 0.25), jnp.log1p(w) - w * (1 - w * (0.5 - w / 3))
        )
        return jnp.log1p(w), (w <= -1) | (jnp.log(u) > 3 * d * remainder)

    first, second = jax.random.split(key)
    boost = jnp.where(a < 1, jnp.log(_uniform(second, a.shape, a.dtype)) / a, 0)
    return jnp.log(d) + 3 * _by_rejection(first, a, propose) + boost


_MAX_INVERSION_MEAN = 24  # expected successes, or failures, below which inversion is the quicker


def _binomial(key: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    """The draw is count + sign * Binomial(n, p) throughout, for a p of at most a half.

    Floats would lose the last digits of a huge count, and so would a p that is close to 1.
    """

    def for_rarer_outcome(n: Any, p: Any, q: Any, count: Any, sign: Any) -> tuple[Any, ...]:
        flips = p > q
        return n, jnp.minimum(p, q), count + flips * sign * n, jnp.where(flips, -sign, sign)

    def is_large(state: Sequence[Any]) -> Any:
        _, n, p, *_ = state
        return n * p > _MAX_INVERSION_MEAN

    def split(state: Sequence[Any]) -> Any:
        """Draw the uniform whose rank is the expected count, and go on to one side of it."""
        key, n, p, count, sign = state
        key, now = jax.random.split(key)
        large = is_large(state)
        rank = jnp.where(large, jnp.floor(n * p), 1).astype(int)
        logs = _log_gamma(now, jnp.stack([rank, jnp.where(large, n - rank + 1, 1)]).astype(float))
        u = lax.logistic(logs[0] - logs[1])
        below = u <= p
        width = jnp.where(below, 1 - u, u)
        after = for_rarer_outcome(
            jnp.where(below, n - rank, rank - 1),
            jnp.where(below, p - u, p) / width,
            jnp.where(below, 1 - p, u - p) / width,
            count + below * sign * rank,
            sign,
        )
        return key, *(jnp.where(large, new, old) for new, old in zip(after, state[1:]))

    start = key, *for_rarer_outcome(n, p, 1 - p, jnp.zeros_like(n), jnp.ones_like(n))
    key, n, p, count, sign = lax.while_loop(lambda state: is_large(state).any(), split, start)
    u = jax.random.uniform(key, n.shape, p.dtype)
    return count + sign * _by_inversion(u, n.astype(float), p).astype(int)


def _by_inversion(u: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    def is_running(state: Sequence[Any]) -> Any:
        k, mass, left = state
        return (left >= mass) & (k < n) & (mass > 0)

    def step(state: Sequence[Any]) -> Any:
        k, mass, left = state
        after = k + 1, mass * (n - k) / (k + 1) * p / (1 - p), left - mass
        return tuple(jnp.where(is_running(state), new, old) for new, old in zip(after, state))

    start = (jnp.zeros_like(n), jnp.exp(n * jnp.log1p(-p)), u)
    return lax.while_loop(lambda state: is_running(state).any(), step, start)[0]
