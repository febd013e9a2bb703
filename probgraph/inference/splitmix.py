"""SplitMix64 (Steele et al. 2014) in traced code: random bits are `mix(key + n * STRIDE)`."""

from __future__ import annotations

import numpy as np
from jax import Array

STRIDE = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


def mix(z: Array) -> Array:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
