"""Series and continued fractions that run until they converge, as elementwise ops.

Their derivatives in every argument, of any order, come from differentiating the iteration.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.backend import double_precision
from probgraph.core.node import Node
from probgraph.core.ops.pointwise import Elementwise, transcendental

MOST_TERMS = 2_000_000  # near the middle of a distribution they take about sqrt(shape) terms

_making = threading.Lock()  # an op's name can be taken only once


def iterative(kernel: Callable[..., Any], arity: int, *taken: int) -> Elementwise:
    """The op for a JAX function, differentiated in the arguments at the positions `taken`."""
    with _making:
        return _iterative(kernel, arity, *taken)


@functools.cache
def _iterative(kernel: Callable[..., Any], arity: int, *taken: int) -> Elementwise:
    function = kernel
    for position in taken:
        function = functools.partial(_slope, function, position)
    compiled = jax.jit(function)

    def on_host(*args: np.ndarray) -> Any:
        with double_precision():
            return np.asarray(compiled(*np.broadcast_arrays(*args)))

    def partial(position: int, g: Node, y: Node, *operands: Node) -> Node:
        return g * iterative(kernel, arity, *sorted((*taken, position)))(*operands)

    label = kernel.__name__.strip("_") + "".join(f"_d{position}" for position in taken)
    op = transcendental(
        label, on_host, compiled, *(functools.partial(partial, i) for i in range(arity))
    )
    op.recipe = iterative, (kernel, arity, *taken)
    return op


def _slope(function: Callable[..., Any], position: int, *args: Any) -> Any:
    def varied(x: Any) -> Any:
        return function(*args[:position], x, *args[position + 1 :])

    return jax.jvp(varied, (args[position],), (jnp.ones_like(args[position]),))[1]


def series(ratio: Callable[[Any], Any], like: Any) -> Any:
    """1 + r(1) + r(1) r(2) + ..., where the ratios r are positive and end up shrinking."""
    small = jnp.finfo(like.dtype).eps / 64

    def step(state: Any) -> Any:
        n, term, total, _ = state
        term = term * ratio(n)
        return n + 1, term, total + term, term > small * total

    one = jnp.ones_like(like)
    _, _, total, going = _iterate(step, (jnp.ones((), like.dtype), one, one, one > 0))
    return jnp.where(going, jnp.nan, total)


def continued_fraction(first: Any, terms: Callable[[Any, float], tuple[Any, Any]]) -> Any:
    """first + a(1) / (b(1) + a(2) / (b(2) + ...)), by Lentz's method.

    At a whole-number parameter some a(n) is zero, and the value is exact long before its
    derivative is. So `terms(n, shift)` also gives the fraction with that parameter shifted, and
    both must converge.
    """
    small = 2 * jnp.finfo(first.dtype).eps

    def step(state: Any) -> Any:
        n, c, d, value, going = state
        a, b = map(jnp.stack, zip(terms(n, 0.0), terms(n, 0.4)))
        c, d = b + a / c, 1 / (b + a * d)
        value = jnp.where(going, value * (c * d)[0], value)
        return n + 1, c, d, value, going & (jnp.abs(c * d - 1) > small).any(0)

    c = jnp.stack([first, first])
    start = jnp.ones((), first.dtype), c, jnp.zeros_like(c), first, jnp.isfinite(first)
    *_, value, going = _iterate(step, start)
    return jnp.where(going, jnp.nan, value)


def _iterate(step: Callable[[Any], Any], state: Any) -> Any:
    return lax.while_loop(lambda state: state[-1].any() & (state[0] < MOST_TERMS), step, state)
