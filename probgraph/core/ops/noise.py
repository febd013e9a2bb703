"""Random keys, and the noise that every draw is made from.

A draw's key is the stream's seed with, folded into it in turn: the number of calls so far, the
draw's number in the stream, and the step of each loop around it. So a reverse pass, which folds
the same numbers, replays the same noise.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.leaves import Shared, SharedVariable, as_node
from probgraph.core.loops.enclosing import enclosing_steps
from probgraph.core.node import Node
from probgraph.core.ops.foreign import JaxOp
from probgraph.core.types import INT, Type

_WORD = np.dtype("uint32")


class KeyState(Shared):
    """Two words of key, and a count of calls. `function` advances it, and `to_jax` replaces it."""

    @property
    def label(self) -> str:
        return "random state"


def advanced(state: Node) -> Node:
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
    """A source of distinct keys."""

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
class Uniform(Noise):
    """Strictly between 0 and 1, so that any quantile function is finite there."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return jax.random.uniform(key, x.shape, x.dtype) + jnp.finfo(x.dtype).eps / 2


@dataclass(frozen=True)
class Normal(Noise):
    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return jax.random.normal(key, x.shape, x.dtype)


@dataclass(frozen=True)
class LogGamma(Noise):
    """The log of a Gamma(x, 1) draw, which does not underflow, with its implicit derivative."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return jax.random.loggamma(key, x, x.shape, x.dtype)


@dataclass(frozen=True)
class Below(Noise):
    """A whole number from 0 to x - 1."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return jax.random.randint(key, x.shape, 0, x, x.dtype)


@dataclass(frozen=True)
class Binomial(Noise):
    """Successes in x trials, each with the chance that follows. An invalid one gives -1.

    Beta draws halve the trials until few successes are left to expect (Devroye 1986, X.4.3),
    which is exact for any count, and the rest is done by inversion.
    """

    def infer(self, *inputs: Node) -> Type:
        return Type(inputs[1].type.shape, INT)

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        n, p = (value.astype(float) for value in (x, *rest))
        valid = (n >= 0) & (n < np.inf) & (p >= 0) & (p <= 1)
        return jnp.where(valid, _binomial(key, jnp.where(valid, n, 0), p), -1).astype(int)


@dataclass(frozen=True)
class Poisson(Binomial):
    """A count with the mean x. JAX's own sampler works in float32, which spoils large means."""

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        # Of the first m arrivals, which take a gamma time, a binomial share come before x. The
        # margin leaves a chance below 1e-20 that all m do.
        first, second = jax.random.split(key)
        rate = x.astype(float)
        arrivals = jnp.ceil(rate + 10 * jnp.sqrt(rate) + 50)
        time = jax.random.gamma(first, jnp.where(jnp.isfinite(arrivals), arrivals + 1, 1))
        return super().draw(second, arrivals, jnp.minimum(rate / time, 1))


_FEW = 24  # expected successes, or failures, below which inversion is the quicker


def _binomial(key: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    def is_large(state: Sequence[Any]) -> Any:
        _, n, p, _ = state
        return n * jnp.minimum(p, 1 - p) > _FEW

    def split(state: Sequence[Any]) -> Any:
        """Draw the uniform whose rank is the expected count, and go on to one side of it."""
        key, n, p, count = state
        key, now = jax.random.split(key)
        large = is_large(state)
        rank = jnp.where(large, jnp.floor(n * p), 1)
        u = jax.random.beta(now, rank, jnp.where(large, n + 1 - rank, 1), dtype=n.dtype)
        below = u <= p
        after = jnp.where(below, n - rank, rank - 1), jnp.where(below, (p - u) / (1 - u), p / u)
        return (
            key,
            *(jnp.where(large, new, old) for new, old in zip(after, (n, p))),
            count + rank * (large & below),
        )

    start = (key, n, p, jnp.zeros_like(n))
    key, n, p, count = lax.while_loop(lambda state: is_large(state).any(), split, start)
    rare = _by_inversion(jax.random.uniform(key, n.shape, n.dtype), n, jnp.minimum(p, 1 - p))
    return count + jnp.where(p > 0.5, n - rare, rare)


def _by_inversion(u: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    def goes_on(state: Sequence[Any]) -> Any:
        k, mass, left = state
        return (left >= mass) & (k < n) & (mass > 0)

    def step(state: Sequence[Any]) -> Any:
        k, mass, left = state
        after = k + 1, mass * (n - k) / (k + 1) * p / (1 - p), left - mass
        return tuple(jnp.where(goes_on(state), new, old) for new, old in zip(after, state))

    start = (jnp.zeros_like(n), jnp.exp(n * jnp.log1p(-p)), u)
    return lax.while_loop(lambda state: goes_on(state).any(), step, start)[0]
