"""The last stage: the evidence as a mean of L / q over fresh draws from a frozen mixture q.

Plain nested sampling cannot beat an error of sqrt(H / K). This can, but a region that q misses
would bias it silently. So it is checked by its own weights, against the plain estimate, and by the
dead points, which were found without q.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from probgraph.inference.nested import evidence
from probgraph.inference.nested.diagnostics import ImportanceEstimate
from probgraph.inference.nested.evidence import Points
from probgraph.inference.nested.geometry import Link
from probgraph.inference.nested.importance import extension, mixture
from probgraph.inference.nested.importance.mixture import Mixture
from probgraph.inference.nested.problem import Tactics
from probgraph.inference.nested.proposals.pool import Crew, Meter

TEMPERING = 0.7  # the proposal is fitted to the dead points' weights to this power
MOST_PARETO_K = 0.7
MOST_APART = 4.0  # from the plain estimate, in their joint error
MOST_MISSED = 0.05  # of the posterior
FEWEST_DRAWS = 256
MOST_DRAWS = 2**25
_TASKS = 4  # fixed, so that the draws do not depend on the threads


def sharpen(
    points: Points,
    plain_error: float,
    target_error: float | None,
    link: Link,
    tactics: Tactics,
    crew: Crew,
    rng: np.random.Generator,
) -> ImportanceEstimate | None:
    """The checked estimate, or None if the budget left too few draws for one."""
    plain, (count, most) = evidence.integrate(points), tactics.importance_draws
    if crew.calls_left < FEWEST_DRAWS:
        return None
    proposal, witnessed, lost = _proposal(points, plain, link, tactics, crew, rng)
    expected = float(np.logaddexp(plain.log_evidence, lost))

    found, log_weights = None, np.empty(0)
    while not crew.stopped and (each := min(count, crew.calls_left, 2**20) // _TASKS) > 0:
        batches = crew.map(functools.partial(_log_weights, proposal, each), rng.spawn(_TASKS))
        log_weights = np.concatenate([log_weights, *batches])
        if (n := len(log_weights)) < FEWEST_DRAWS:
            break
        missed = float(np.mean(witnessed > log_weights.max()))
        found = _checked(log_weights, missed, expected, plain_error)
        found = found._replace(lost=math.exp(lost - expected))
        crew.announce("Sharpening", f"log Z = {found.log_evidence:.3f} ± {found.error:.3f}")
        wanted = min(n * (found.error / tactics.importance_error) ** 2, most)
        if not found.passed:
            wanted = min(4 * n, most)
        elif target_error is not None:
            needed = n * (found.error / target_error) ** 2
            wanted = max(wanted, needed) if needed < MOST_DRAWS else wanted
        if wanted <= n:
            break
        count = math.ceil(1.1 * wanted) - n
    return found


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of a generalised Pareto fit to the largest weights.

    The fit is Zhang and Stephens' (2009), with the tail and the prior of Vehtari et al. (2024).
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


def _proposal(
    points: Points,
    plain: evidence.Integral,
    link: Link,
    tactics: Tactics,
    crew: Crew,
    rng: np.random.Generator,
) -> tuple[Mixture, np.ndarray, float]:
    """The frozen proposal, log(L / q) at a sample of the posterior, and the log evidence lost."""
    log_weight = plain.log_weight
    rows = np.unique(_resampled(TEMPERING * log_weight, max(3000, 400 * tactics.size), rng))
    proposal = mixture.fit(
        points.position[rows], points.log_likelihood[rows], tactics.periodic, link
    )
    dead = points.take(_resampled(log_weight, 2048, rng))
    trial = proposal.draw(min(tactics.importance_draws[0], crew.calls_left) // 4, rng)
    (values,) = crew.map(lambda positions, meter: meter.evaluate(positions), [trial])
    draws = extension.weighed(proposal, trial[: len(values)], values)
    posterior = extension.weighed(proposal, dead.position, dead.log_likelihood)
    proposal = extension.extended(proposal, posterior, draws, tactics, crew, rng)
    search = functools.partial(
        extension.recovered, proposal, points, posterior, plain.log_evidence, tactics
    )
    ((proposal, lost),) = crew.map(search, [rng])
    return (
        proposal,
        extension.weighed(proposal, dead.position, dead.log_likelihood).log_weight,
        lost,
    )


def _log_weights(
    proposal: Mixture, count: int, rng: np.random.Generator, meter: Meter
) -> np.ndarray:
    """Draws come grouped by component, so a block that a budget cuts short is left out."""
    blocks = [np.empty(0)]
    for done in range(0, count, 4096):
        positions = proposal.draw(min(4096, count - done), rng)
        if len(values := meter.evaluate(positions)) < len(positions):
            break
        blocks.append(values - proposal.log_density(positions))
    return np.concatenate(blocks)


def _checked(
    log_weights: np.ndarray, missed: float, plain: float, plain_error: float
) -> ImportanceEstimate:
    """`missed` is the dead points' posterior mass where the weight is above any that was drawn."""
    n, total = len(log_weights), evidence.log_sum_exp(log_weights)
    if total == -np.inf:
        return ImportanceEstimate(
            total, math.inf, math.inf, 0.0, n, "every draw had a likelihood of zero"
        )
    ess = float(1 / np.sum(np.exp(2 * (log_weights - total))))
    error = math.sqrt(max(1 / ess - 1 / n, 0.0) + missed**2)
    estimate, k = total - math.log(n), pareto_k(log_weights)
    apart = abs(estimate - plain) / math.hypot(error, plain_error)
    faults = {
        f"its weights have a heavy tail (Pareto k = {k:.2f})": not k <= MOST_PARETO_K,
        f"its draws missed {missed:.0%} of the posterior": missed > MOST_MISSED,
        f"it is {apart:.1f} errors from the plain estimate": apart > MOST_APART,
        "its error is no smaller than the plain estimate's": error >= plain_error,
    }
    failure = " and ".join(text for text, is_so in faults.items() if is_so)
    return ImportanceEstimate(estimate, error, k, ess, n, failure)


def _resampled(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return evidence.resampled(np.exp(log_weights - log_weights.max()), count, rng)
