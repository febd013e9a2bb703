"""Importance nested sampling: the evidence as a mean of L / q over fresh draws of a mixture q.

Plain nested sampling cannot beat an error of sqrt(H / K). This can, but a region that q misses
would bias it silently. So it is checked by its own weights, against the plain estimate, and by the
dead points, which were found without q.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import evidence
from probgraph.inference.nested.evidence import Points
from probgraph.inference.nested.geometry import Link
from probgraph.inference.nested.importance import extension, mixture
from probgraph.inference.nested.importance.mixture import StudentTMixture
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood, LikelihoodPool

TEMPERING = 0.7  # the proposal is fitted to the dead points' weights to this power
MAX_PARETO_K = 0.7
MAX_Z_SCORE = 4.0  # the distance from the plain estimate, in their joint error
MAX_MISSED_MASS = 0.05  # of the posterior
MIN_DRAWS = 256
MAX_DRAWS = 2**25
_TASKS = 4  # fixed, so that the draws do not depend on the threads


class ImportanceEstimate(NamedTuple):
    """The evidence by importance sampling from a fixed proposal, and the result of its checks.

    Attributes:
        log_evidence: The log of the mean weight.
        error: Its standard error.
        pareto_k: The shape of the weights' tail. Above 0.5 their variance is in doubt.
        ess: Kish's effective sample size of the weights.
        draws: How many draws it rests on.
        failure: Why the check failed, as a clause. Empty if it passed.
        lost: The share of the posterior that it counts and the points lack. That is 0, except
            in results that were stored before the points came to include every mode found.
    """

    log_evidence: float
    error: float
    pareto_k: float
    ess: float
    draws: int
    failure: str
    lost: float = 0.0

    @property
    def passed(self) -> bool:
        """Whether the check passed, so that this is the estimate that a result reports."""
        return not self.failure


def importance_sample(
    points: Points,
    plain_error: float,
    target_error: float | None,
    link: Link,
    heuristics: Heuristics,
    pool: LikelihoodPool,
    rng: np.random.Generator,
) -> ImportanceEstimate | None:
    """The checked importance estimate, or None if the budget left too few draws for one."""
    plain, (count, limit) = evidence.integrate(points), heuristics.importance_draws
    if pool.calls_left < MIN_DRAWS:
        return None
    proposal, posterior_log_weights = _build_proposal(points, plain, link, heuristics, pool, rng)

    found, log_weights = None, np.empty(0)
    while not pool.stopped and (each := min(count, pool.calls_left, 2**20) // _TASKS) > 0:
        batches = pool.map(functools.partial(_log_weights, proposal, each), rng.spawn(_TASKS))
        log_weights = np.concatenate([log_weights, *batches])
        if (n := len(log_weights)) < MIN_DRAWS:
            break
        missed = float(np.mean(posterior_log_weights > log_weights.max()))
        found = _check_estimate(log_weights, missed, plain.log_evidence, plain_error)
        pool.set_stage(
            "Importance sampling", f"log Z = {found.log_evidence:.3f} ± {found.error:.3f}"
        )
        wanted = min(n * (found.error / heuristics.importance_error) ** 2, limit)
        if not found.passed:
            wanted = min(4 * n, limit)
        elif target_error is not None:
            needed = n * (found.error / target_error) ** 2
            wanted = max(wanted, needed) if needed < MAX_DRAWS else wanted
        if wanted <= n:
            break
        count = math.ceil(1.1 * wanted) - n
    return found


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of a generalised Pareto fit to the largest weights.

    The fit is Zhang and Stephens' (2009), with the tail and the prior of Vehtari et al. (2024).
    ArviZ has it too, but importing that takes nearly as long as a small run does.
    """
    n = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    largest = np.sort(np.partition(log_weights, -n - 1)[-n - 1 :])
    if largest[0] == -np.inf:
        return math.inf
    tail = np.exp(largest[1:] - largest[-1]) - np.exp(largest[0] - largest[-1])
    if (quartile := tail[int(n / 4 + 0.5) - 1]) < 1e-300:
        return math.inf
    m = 30 + int(math.sqrt(n))
    rates = 1 / tail[-1] + (1 - np.sqrt(m / (np.arange(m) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * tail).mean(1)
    profile = n * (np.log(-rates / shapes) - shapes - 1)
    rate = rates @ np.exp(profile - evidence.log_sum_exp(profile))
    return float((n * np.log1p(-rate * tail).mean() + 5) / (n + 10))


def _build_proposal(
    points: Points,
    plain: evidence.Integral,
    link: Link,
    heuristics: Heuristics,
    pool: LikelihoodPool,
    rng: np.random.Generator,
) -> tuple[StudentTMixture, np.ndarray]:
    """The proposal q, and log(L / q) at a sample of the posterior."""
    log_weight = plain.log_weight
    rows = np.unique(_resample(TEMPERING * log_weight, max(3000, 400 * heuristics.size), rng))
    proposal = mixture.fit(
        points.position[rows], points.log_likelihood[rows], heuristics.periodic, link
    )
    dead = points.take(_resample(log_weight, 2048, rng))
    trial = proposal.draw(min(heuristics.importance_draws[0], pool.calls_left) // 4, rng)
    (values,) = pool.map(lambda positions, likelihood: likelihood.evaluate(positions), [trial])
    draws = extension.weigh(proposal, trial[: len(values)], values)
    posterior = extension.weigh(proposal, dead.position, dead.log_likelihood)
    proposal = extension.extend_proposal(proposal, posterior, draws, heuristics, pool, rng)
    return proposal, dead.log_likelihood - proposal.log_density(dead.position)


def _log_weights(
    proposal: StudentTMixture, count: int, rng: np.random.Generator, likelihood: BudgetedLikelihood
) -> np.ndarray:
    """The log weights of `count` fresh draws, or of fewer if the budget runs out.

    Draws come grouped by component, so a block that is cut short is left out whole.
    """
    blocks = [np.empty(0)]
    for done in range(0, count, 4096):
        positions = proposal.draw(min(4096, count - done), rng)
        if len(values := likelihood.evaluate(positions)) < len(positions):
            break
        blocks.append(values - proposal.log_density(positions))
    return np.concatenate(blocks)


def _check_estimate(
    log_weights: np.ndarray, missed: float, plain: float, plain_error: float
) -> ImportanceEstimate:
    """The estimate from these weights, with the reason for any check that it fails.

    `missed` is the dead points' posterior mass where the weight is above any that was drawn.
    """
    n, total = len(log_weights), evidence.log_sum_exp(log_weights)
    if total == -np.inf:
        return ImportanceEstimate(
            total, math.inf, math.inf, 0.0, n, "every draw had a likelihood of zero"
        )
    ess = float(1 / np.sum(np.exp(2 * (log_weights - total))))
    error = math.sqrt(max(1 / ess - 1 / n, 0.0) + missed**2)
    estimate, k = total - math.log(n), pareto_k(log_weights)
    z_score = abs(estimate - plain) / math.hypot(error, plain_error)
    faults = {
        f"its weights have a heavy tail (Pareto k = {k:.2f})": not k <= MAX_PARETO_K,
        f"its draws missed {missed:.0%} of the posterior": missed > MAX_MISSED_MASS,
        f"it is {z_score:.1f} errors from the plain estimate": z_score > MAX_Z_SCORE,
        "its error is no smaller than the plain estimate's": error >= plain_error,
    }
    failure = " and ".join(text for text, is_so in faults.items() if is_so)
    return ImportanceEstimate(estimate, error, k, ess, n, failure)


def _resample(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return evidence.systematic_resample(np.exp(log_weights - log_weights.max()), count, rng)
