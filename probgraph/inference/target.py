"""What a sampler knows of a model: a log density over a flat vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np


class Target(NamedTuple):
    """A log density on R^size.

    Attributes:
        size: The length of a position.
        value_and_grad: `(position, data) -> (log density, gradient)`, traceable by JAX.
        data: Arrays that are passed as arguments rather than compiled in.
        propose_start: `(rng, attempt) -> position`: a random starting point. Later attempts
            search differently from earlier ones.
        blame: `position -> text` that names the terms that are not finite there.
    """

    size: int
    value_and_grad: Callable[[jax.Array, tuple[jax.Array, ...]], tuple[jax.Array, jax.Array]]
    data: tuple[np.ndarray, ...]
    propose_start: Callable[[np.random.Generator, int], np.ndarray]
    blame: Callable[[np.ndarray], str]
