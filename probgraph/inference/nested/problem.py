"""What nested sampling knows of a model: a log likelihood over the unit cube."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

Data = tuple[jax.Array, ...]


class Problem(NamedTuple):
    """A log likelihood on the open cube (0, 1)^size, under a uniform prior.

    The two functions are the keys under which kernels are remembered. If they are equal for equal
    models, a second run compiles nothing.

    Attributes:
        size: The length of a position.
        log_likelihood: `(position, data) -> scalar`, traceable by JAX. It is called only inside
            the cube, and may give minus infinity or NaN.
        data: Arrays that are passed as arguments rather than compiled in.
        value_and_grad: `(position, data) -> (log likelihood, gradient)`, or None if there is no
            gradient.
        periodic: For each coordinate, whether its ends meet. Empty if none do.
        is_costly: Whether a call takes far longer than the sampler's own work on a point, as one
            of Python does. The sampler then spends its own time to save calls.
    """

    size: int
    log_likelihood: Callable[[jax.Array, Data], jax.Array]
    data: tuple[np.ndarray, ...] = ()
    value_and_grad: Callable[[jax.Array, Data], tuple[jax.Array, jax.Array]] | None = None
    periodic: tuple[bool, ...] = ()
    is_costly: bool = False
