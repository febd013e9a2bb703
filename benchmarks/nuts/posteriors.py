"""The posteriors, their data, and what the right answer is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.nuts.files import Data, posteriordb_data, read_posteriordb
from benchmarks.nuts.hard.data import LOADERS
from benchmarks.nuts.hard.references import stored
from benchmarks.nuts.rule import Draws, Moments, faults, moments, scalars

# A posterior is a row here, and a function of the same name in each `with_*.py`.
POSTERIORDB = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "kidiq": "kidiq-kidscore_interaction",
    "diamonds": "diamonds-diamonds",
    "radon": "radon_all-radon_hierarchical_intercept_noncentered",
    "irt": "irt_2pl-irt_2pl",
    "garch": "garch-garch11",
    "arma": "arma-arma11",
    "hmm": "hmm_example-hmm_example",
    "gauss_mix": "low_dim_gauss_mix-low_dim_gauss_mix",
    "gp_pois": "gp_pois_regr-gp_pois_regr",
    "lotka": "hudson_lynx_hare-lotka_volterra",
}
POSTERIORS = (*POSTERIORDB, "sir")
SUITES = {"small": POSTERIORS, "hard": tuple(LOADERS)}

LOTKA_STEPS = 8  # classical Runge-Kutta steps in a year, for every sampler

# From their own starts, the peers' chains often end in minor modes here, so they are given these.
PEER_STARTS = {
    "lotka": {"theta": [0.55, 0.028, 0.8, 0.024], "z_init": [34.0, 6.0], "sigma": [0.25, 0.25]},
    "hmm": {"theta1": [0.5, 0.5], "theta2": [0.5, 0.5], "mu": [3.0, 10.0]},
}

# British Medical Journal 1:578, 1978.
BOARDING_SCHOOL = {
    "counts": np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]),
    "population": 763,
    "steps_per_day": 8,
}


# By quadrature, which tests/models/epidemics/test_outbreaks.py repeats.
SIR_MOMENTS = {
    "beta": Moments(1.7349, 0.0529),
    "gamma": Moments(0.5420, 0.0454),
    "phi_inv": Moments(0.1375, 0.0748),
    "r0": Moments(3.2224, 0.2759),
}


def runge_kutta_step(derivative: Callable[..., Any], state: Any, h: float) -> tuple[Any, ...]:
    """One classical step on a tuple of scalars, of any peer's kind."""
    k1 = derivative(*state)
    k2 = derivative(*(y + h / 2 * k for y, k in zip(state, k1)))
    k3 = derivative(*(y + h / 2 * k for y, k in zip(state, k2)))
    k4 = derivative(*(y + h * k for y, k in zip(state, k3)))
    return tuple(y + h / 6 * (a + 2 * (b + c) + d) for y, a, b, c, d in zip(state, k1, k2, k3, k4))


def load_data(posterior: str) -> Data:
    if posterior == "sir":
        return BOARDING_SCHOOL
    if posterior in LOADERS:
        return LOADERS[posterior]()
    return posteriordb_data(POSTERIORDB[posterior].partition("-")[0])


@functools.cache
def reference(posterior: str) -> dict[str, Moments]:
    """The right moments, under 1-based names such as `theta[1]`.

    Those of a hard posterior are on the scale that `stored.rescale` gives.
    """
    if posterior in LOADERS:
        return stored.expected_moments(stored.load(posterior))
    if posterior == "sir":
        return SIR_MOMENTS
    from benchmarks.nuts import long_runs  # which is built on this module

    if posterior in long_runs.TARGET_ACCEPT:
        return {name: moments(x) for name, x in scalars(long_runs.load(posterior)).items()}
    chains = read_posteriordb("reference_posteriors/draws/draws", POSTERIORDB[posterior])
    return {name: moments(np.array([chain[name] for chain in chains])) for name in chains[0]}


def faults_of(posterior: str, draws: Draws) -> list[str]:
    """Why a fit of this posterior is wrong, or nothing if it is right."""
    if posterior in LOADERS:
        draws = {name: stored.rescale(draws[name], x) for name, x in stored.load(posterior).items()}
    return faults(draws, reference(posterior))
