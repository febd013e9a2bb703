"""The posteriors, their data, and what the right answer is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.nuts.files import Data, posteriordb_data, read_posteriordb
from benchmarks.nuts.hard.data import LOADERS

Draws = Mapping[str, np.ndarray]  # each of shape (chain, draw, ...)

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


class Moments(NamedTuple):
    """A scalar's posterior mean and standard deviation, with their Monte Carlo errors."""

    mean: float
    sd: float
    mcse_mean: float = 0.0
    mcse_sd: float = 0.0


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
    """The right moments, under 1-based names such as `theta[1]`."""
    if posterior == "sir":
        return SIR_MOMENTS
    from benchmarks.nuts import long_runs  # which is built on this module

    if posterior in long_runs.TARGET_ACCEPT:
        return {name: moments(x) for name, x in scalars(long_runs.load(posterior)).items()}
    chains = read_posteriordb("reference_posteriors/draws/draws", POSTERIORDB[posterior])
    return {name: moments(np.array([chain[name] for chain in chains])) for name in chains[0]}


def moments(draws: np.ndarray) -> Moments:
    """The moments of draws of shape (chain, draw)."""
    errors = (diagnostic("mcse", method, draws) for method in ("mean", "sd"))
    return Moments(draws.mean(), draws.std(ddof=1), *errors)


def faults(draws: Draws, expected: Mapping[str, Moments]) -> list[str]:
    """Why a fit is wrong, or nothing if it is right.

    Every parameter needs an R-hat below 1.02, and a mean and standard deviation within 4 combined
    Monte Carlo errors of the reference (5 above 50 parameters). NaN fails each of these.
    """
    found = []
    limit = 5 if len(expected) > 50 else 4
    columns = scalars(draws)
    for name, right in expected.items():
        if not (r_hat := diagnostic("rhat", "rank", columns[name])) < 1.02:
            found.append(f"{name} has R-hat {r_hat:.3f}")
        ours = moments(columns[name])
        for statistic in "mean", "sd":
            value, target = getattr(ours, statistic), getattr(right, statistic)
            error = np.hypot(*(getattr(each, f"mcse_{statistic}") for each in (ours, right)))
            if not abs(value - target) <= limit * error:
                found.append(f"{name} has {statistic} {value:.4g}, not {target:.4g} ± {error:.2g}")
    return found


def scalars(draws: Draws) -> dict[str, np.ndarray]:
    """Each scalar's draws, named as in posteriordb."""
    columns = {}
    for name, values in draws.items():
        for index in np.ndindex(values.shape[2:]):
            suffix = f"[{','.join(str(i + 1) for i in index)}]" if index else ""
            columns[name + suffix] = values[(..., *index)]
    return columns


def diagnostic(function: str, method: str, draws: np.ndarray) -> float:
    """ArviZ's `ess`, `rhat` or `mcse` of one scalar, by the lightest import that has them."""
    try:
        from arviz_stats.base import array_stats as arviz
    except ModuleNotFoundError:  # ArviZ 0.23
        import arviz
    options = {"prob": (0.05, 0.95)} if method == "tail" else {}
    return float(np.squeeze(getattr(arviz, function)(draws, method=method, **options)))
