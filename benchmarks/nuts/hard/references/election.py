"""Draws of election88 by an independence Metropolis sampler, which no funnel can hold back.

The logs of the sds are proposed from a Student's t, and the effects from their conditional under a
quadratic approximation of the log likelihood. The acceptance step corrects both.

One region has no success, so its effect has a long tail that a quadratic would cut off. Its rows
are left out of the approximation, and their likelihood, which is below 1, only scales the weights.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg, special, stats

from benchmarks.nuts.files import Data
from benchmarks.nuts.hard.data import ELECTION_FACTORS
from benchmarks.nuts.rule import Draws

PILOT_ROUNDS, PILOT_DRAWS = 3, 3000


def sample(data: Data, chains: int, draws: int, rng: np.random.Generator) -> Draws:
    blocks = [data["X"], *(np.eye(data[f"n_{g}"])[data[g]] for g in ELECTION_FACTORS)]
    sizes = [block.shape[1] for block in blocks]
    design, cell = np.unique(np.hstack(blocks), axis=0, return_inverse=True)
    trials, successes = np.bincount(cell), np.bincount(cell, data["y"])

    is_mixed = np.bincount(data["region_full"], data["y"])[data["region_full"]] > 0
    fitted = np.bincount(cell, is_mixed)  # the trials, but for that region's

    x = np.zeros(sum(sizes))
    for _ in range(10):  # Newton's method, to the mode at sds of 0.3
        p = special.expit(design @ x)
        curvature = design.T * (fitted * p * (1 - p)) @ design
        shift = design.T @ (successes - fitted * p) + curvature @ x
        x = np.linalg.solve(curvature + np.diag(np.repeat([100] + 5 * [0.3], sizes) ** -2), shift)

    def propose(proposal: Any, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Logs of sds, effects, and the logs of their importance weights."""
        log_sds = proposal.rvs(count, random_state=rng)
        log_weights = log_sds.sum(axis=1) - proposal.logpdf(log_sds)
        effects = np.zeros((count, sum(sizes)))
        for i, log_sd in enumerate(log_sds):
            if log_sd.max() > np.log(100):
                log_weights[i] = -np.inf
                continue
            s, noise = np.repeat([100, *np.exp(log_sd)], sizes), rng.normal(size=sum(sizes))
            factor = linalg.cholesky(s[:, None] * curvature * s + np.eye(len(s)))
            z = linalg.cho_solve((factor, False), s * shift + noise @ factor)
            effects[i] = s * z
            logits = design @ effects[i]
            log_joint = successes @ logits - trials @ np.logaddexp(0, logits) - z @ z / 2
            log_weights[i] += log_joint + noise @ noise / 2 - np.log(factor.diagonal()).sum()
        return log_sds, effects, log_weights

    proposal = stats.multivariate_t(np.full(5, -2.0), df=4)
    for _ in range(PILOT_ROUNDS):
        log_sds, _, log_weights = propose(proposal, PILOT_DRAWS)
        weights = special.softmax(log_weights)
        proposal = stats.multivariate_t(weights @ log_sds, np.cov(log_sds.T, aweights=weights), 4)

    log_sds, effects, log_weights = propose(proposal, chains * draws)
    current, visited = rng.choice(len(effects), p=special.softmax(log_weights)), []
    for i, threshold in enumerate(log_weights + rng.exponential(size=len(effects))):
        current = i if threshold > log_weights[current] else current
        visited.append(current)
    visited = np.reshape(visited, (chains, draws))
    names = "b", *(f"a_{g}" for g in ELECTION_FACTORS)
    sds = {f"sd_{g}": np.exp(x[visited]) for g, x in zip(ELECTION_FACTORS, log_sds.T)}
    return sds | dict(zip(names, np.split(effects[visited], np.cumsum(sizes)[:-1], axis=2)))
