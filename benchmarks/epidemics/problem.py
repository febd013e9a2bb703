"""The data and priors that both libraries are given."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.nuts.posteriors import runge_kutta_step

DAYS, STEPS_PER_DAY, POPULATION = 200, 2, 5e6
# The median and log-sd of each log-normal prior.
LOG_NORMALS = {
    "r0": (1.8, 0.3),
    "latent_period": (4.0, 0.2),
    "infectious_period": (5.0, 0.2),
    "initial_infectious": (30.0, 1.0),
}
VOLATILITY_SCALE, PHI_INV_RATE = 0.1, 5.0
KEPT = [*LOG_NORMALS, "volatility", "phi_inv", "r_t"]


def gradient_cost(
    gradient: Callable[[Any, Any], Any], compile_: Callable[..., Any], *arguments: Any
) -> tuple[float, int]:
    """The seconds of one gradient within a compiled loop, as in a sampler, and its bytes."""
    repeats, seconds = 100, []

    def repeated(position: jax.Array, data: Any) -> jax.Array:
        return jax.lax.fori_loop(0, repeats, lambda _, x: x + 1e-30 * gradient(x, data), position)

    program = compile_(repeated, *arguments)
    for _ in range(5):
        began = time.perf_counter()
        result = np.asarray(program(*arguments))
        seconds.append((time.perf_counter() - began) / repeats)
    assert np.isfinite(result).all()
    return min(seconds), program.memory_analysis().temp_size_in_bytes


def simulate(days: int = DAYS) -> np.ndarray:
    """Daily onsets in waves of about a hundred a day, with a tenth of extra-Poisson noise."""
    rng, state, onsets = np.random.default_rng(0), (POPULATION - 60, 30.0, 30.0, 0.0), []
    for day in range(days):
        beta = np.exp(0.55 * np.cos(2 * np.pi * day / 110) + 0.4 * np.exp(-day / 25)) / 5

        def slope(s, e, i, _, beta=beta):
            infections = beta * s * i / POPULATION
            return -infections, infections - e / 4, e / 4 - i / 5, e / 4

        state = (*state[:3], 0.0)
        for _ in range(STEPS_PER_DAY):
            state = runge_kutta_step(slope, state, 1 / STEPS_PER_DAY)
        onsets.append(state[3])
    return rng.poisson(rng.gamma(100, np.array(onsets) / 100))
