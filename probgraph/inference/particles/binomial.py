"""Exact binomial draws for a filter, which makes millions of them, mostly with small means.

It needs float64. In return it is faster than the general sampler, to run and to compile.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_FEW = 40  # expected successes, or failures, up to which inversion is the quicker
_UNROLLED = 4
_MOST_TRIALS = 2.0**63


def binomial(key: jax.Array, trials: jax.Array, p: jax.Array) -> jax.Array:
    """Successes in the trials with the chance p, as integers. An invalid entry gives -1."""
    n = trials.astype(float)
    valid = (n >= 0) & (n < _MOST_TRIALS) & (p >= 0) & (p <= 1)
    rare = jnp.where(valid, jnp.minimum(p, 1 - p), 0)
    is_large = n * rare > _FEW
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
    """What Stirling's formula lacks of log k!. It is rough only at k that next to never occur."""
    w = 1 / (k + 1)
    return w * (1 / 12 - w * w * (1 / 360 - w * w / 1260))
