"""What nested sampling knows of a model: a log likelihood over the unit cube."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

Data = tuple[jax.Array, ...]


class Problem(NamedTuple):
    """A log likelihood on the open cube (0, 1)^size, under a uniform prior.

    The function is the key under which its kernel is remembered. If it is equal for equal models,
    a second run compiles nothing. No gradient is needed: the climb takes differences, which cost
    few calls beside the sampling and no second compilation.

    Attributes:
        size: The length of a position.
        log_likelihood: `(position, data) -> scalar`, traceable by JAX. It is called only inside
            the cube, and may give minus infinity or NaN.
        data: Arrays that are passed as arguments rather than compiled in.
        periodic: For each coordinate, whether its ends meet. Empty if none do.
        is_costly: Whether a call takes far longer than the sampler's own work on a point, as one
            of Python does. The sampler then spends its own time to save calls.
    """

    size: int
    log_likelihood: Callable[[jax.Array, Data], jax.Array]
    data: tuple[np.ndarray, ...] = ()
    periodic: tuple[bool, ...] = ()
    is_costly: bool = False
