"""Draws of ovarian by a Pólya-Gamma Gibbs sampler (Polson, Scott and Windle 2013).

Given the Pólya-Gamma variables w, the responses r = (y - 1/2) / w are normal, with the covariance
M = diag(1 / w) + 25 + X diag(v) X', where v holds the coefficients' prior variances. The scales
are updated under that, so the coefficients are integrated out and there is no funnel. Genes
also exchange their local scales, so that one can take over from another that is like it.
"""

from __future__ import annotations

from collections.abc import Iterator

import numba
import numpy as np
from scipy import linalg, special

from benchmarks.nuts.files import Data
from benchmarks.nuts.rule import Draws

BURN_IN = 200
LOCAL_TRIES, GLOBAL_TRIES, EXCHANGES = 4, 5, 2  # Metropolis proposals in a sweep
TERMS = 200  # of the Pólya-Gamma series. The rest, with an sd of 1e-5, is replaced by its mean


def sample(data: Data, chains: int, draws: int, rng: np.random.Generator) -> Draws:
    sweeps = (_sweeps(data, rng) for _ in range(chains))
    kept = [[next(chain) for _ in range(BURN_IN + draws)][BURN_IN:] for chain in sweeps]
    return {name: np.array([[x[name] for x in chain] for chain in kept]) for name in kept[0][0]}


def polya_gamma(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws of PG(1, logit), which is a weighted sum of exponential variables."""
    weights = 2 / ((np.pi * np.arange(1, 2 * TERMS, 2)) ** 2 + logits[:, None] ** 2)
    mean = np.tanh(logits / 2) / (2 * logits)
    return mean + (weights * (rng.exponential(size=weights.shape) - 1)).sum(axis=1)


def _sweeps(data: Data, rng: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
    x, tau_scale = data["X"], 2 * data["scale_global"]
    genes = np.ascontiguousarray(x.T)
    logits, local, tau, slab = rng.normal(size=len(x)), np.ones(len(genes)), tau_scale, 1.0

    def marginal(local: np.ndarray, tau: float, slab: float) -> tuple[float, np.ndarray]:
        """The log density of the logs of tau and the local scales, and the Cholesky factor of M."""
        scaled = x * np.sqrt(_variance(local, tau, slab))
        factor = linalg.cholesky(np.diag(1 / w) + 25 + scaled @ scaled.T)
        log_prior = _log_prior(tau / tau_scale) + _log_prior(local).sum()
        misfit = r @ linalg.cho_solve((factor, False), r)
        return log_prior - misfit / 2 - np.log(factor.diagonal()).sum(), factor

    def exchange_gains(j: int) -> np.ndarray:
        """The change in the log density if gene j and each other gene exchanged their scales."""
        solved = linalg.inv(marginal(local, tau, slab)[1]).T @ np.column_stack([x, r])
        whitened, v = solved[:, :-1], _variance(local, tau, slab)
        precision = (whitened**2).sum(axis=0)
        score, overlap = solved[:, -1] @ whitened, whitened[:, j] @ whitened
        step = v - v[j]
        shrink = step / (1 + step * precision[j]) * overlap
        second = _gain(-step, precision - shrink * overlap, score - shrink * score[j])
        return _gain(step, precision[j], score[j]) + second

    def exchange() -> None:
        """Offer one of the largest scales to a gene, which is chosen by how well it would do."""
        j = np.argsort(-local)[rng.integers(3)]
        gains = exchange_gains(j)
        k = rng.choice(len(local), p=special.softmax(gains))
        local[[j, k]] = local[[k, j]]
        log_ratio = special.logsumexp(gains) - gains[k] - special.logsumexp(exchange_gains(k))
        if log_ratio + rng.exponential() < 0:
            local[[j, k]] = local[[k, j]]

    while True:
        w = polya_gamma(logits, rng)
        r = (data["y"] - 0.5) / w
        for _ in range(EXCHANGES):
            exchange()
        current, factor = marginal(local, tau, slab)
        for count in range(GLOBAL_TRIES):
            # The slab comes from its prior. tau moves, and the largest scales move against it.
            growth, largest = np.exp(rng.normal()), np.argsort(-local)[:count]
            moved = local.copy()
            moved[largest] /= growth
            proposed = moved, tau * growth, 50 / rng.gamma(50)
            if np.array_equal(np.argsort(-moved)[:count], largest):  # or it could not be undone
                density, its_factor = marginal(*proposed)
                if density + rng.exponential() > current:
                    (local, tau, slab), current, factor = proposed, density, its_factor
        inverse = np.ascontiguousarray(linalg.cho_solve((factor, False), np.eye(len(x))))
        _update_local_scales(local, inverse, genes, r, tau, slab, rng)

        # A draw from the prior, moved to the posterior (Bhattacharya et al. 2016).
        sd = np.sqrt(_variance(local, tau, slab))
        beta0, z = 5 * rng.normal(), rng.normal(size=len(genes))
        pull = inverse @ (r - beta0 - x @ (sd * z) - rng.normal(size=len(x)) / np.sqrt(w))
        beta0, z = beta0 + 25 * pull.sum(), z + sd * (genes @ pull)
        logits = beta0 + x @ (sd * z)
        yield {"beta0": beta0, "z": z, "l": local.copy(), "tau": tau, "slab": slab}


@numba.njit
def _log_prior(scale: np.ndarray) -> np.ndarray:
    """The log density of the log of a half-Cauchy variable."""
    return -np.log(scale + 1 / scale)


@numba.njit
def _variance(local: np.ndarray, tau: float, slab: float) -> np.ndarray:
    return 1 / (1 / (4 * slab) + 1 / (tau * local) ** 2)


@numba.njit
def _gain(step: np.ndarray, precision: np.ndarray, score: np.ndarray) -> np.ndarray:
    """The change in the log density if a gene's variance grows by `step`.

    For that gene's column x, the precision is x'M⁻¹x and the score is x'M⁻¹r.
    """
    return (step * score**2 / (1 + step * precision) - np.log1p(step * precision)) / 2


@numba.njit(fastmath=True)
def _update_local_scales(
    local: np.ndarray,
    inverse: np.ndarray,
    genes: np.ndarray,
    r: np.ndarray,
    tau: float,
    slab: float,
    rng: np.random.Generator,
) -> None:
    """Update each in turn, from its prior and by a random walk. `inverse` follows M by rank one."""
    for j in range(len(genes)):
        gene = genes[j]
        u = inverse @ gene
        precision, score, before = u @ gene, u @ r, _variance(local[j], tau, slab)
        current = change = 0.0
        for attempt in range(LOCAL_TRIES):
            if attempt % 2:
                proposed = local[j] * np.exp(1.5 * rng.normal())
                prior_ratio = _log_prior(proposed) - _log_prior(local[j])
            else:
                proposed, prior_ratio = np.tan(np.pi / 2 * rng.random()), 0.0
            step = _variance(proposed, tau, slab) - before
            density = _gain(step, precision, score)
            if density + prior_ratio + rng.exponential() > current:
                local[j], current, change = proposed, density, step
        scaled = change / (1 + change * precision) * u
        for i in range(len(u)):
            for k in range(len(u)):
                inverse[i, k] -= scaled[i] * u[k]
