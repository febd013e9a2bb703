"""The evidence from the rungs' log likelihoods, with its Monte Carlo error.

Each ratio of neighbouring normalising constants is bridged at their midpoint (Meng and Wong 1996):

    Z_k+1 / Z_k = E_k[L^(d/2)] / E_k+1[L^(-d/2)],   where d = β_k+1 - β_k.

Unlike plain stepping stones this uses both rungs, and both means have a finite variance for any
prior. The constant of the first rung is the prior's mass where L > 0, which is the share of the
prior's draws that are usable, over the share of that rung's points that are.

So log Z is a signed sum of the logs of means. To first order its error is that of the mean of one
series: each draw's signed sum of its terms over their means. The variance of that series holds the
dependence between rungs, and its effective sample size the autocorrelation.
"""

from __future__ import annotations

import math

import numpy as np

from probgraph.inference.results import convergence
from probgraph.inference.results.diagnostics import MIN_DRAWS
from probgraph.inference.tempering.kernel import Counts

MIN_USABLE = 10  # points, to estimate their share


def estimate_evidence(
    betas: np.ndarray, log_likelihoods: np.ndarray, counts: Counts
) -> tuple[float, float]:
    """The log evidence and its standard error.

    Args:
        betas: The inverse temperatures, from 0 to 1.
        log_likelihoods: (chain, draw, scan, rung).
        counts: Each (chain, draw).

    Raises:
        ValueError: The draws are too few for an estimate.
    """
    if log_likelihoods.shape[1] < MIN_DRAWS:
        raise ValueError(f"It takes at least {MIN_DRAWS} draws per chain.")
    shares = np.stack([counts.usable_draws, counts.usable_points], axis=-1)
    if (usable := shares.sum(axis=(0, 1)).min()) < MIN_USABLE:
        raise ValueError(
            f"Only {usable:.0f} draws from the prior could be used. At the others the likelihood "
            "is zero or undefined, or a latent rounds onto the edge of its support. Use narrower "
            "priors, or take more draws."
        )
    means = shares.mean(axis=(0, 1))
    log_z, series = math.log(means[0] / means[1]), (shares / means) @ [1, -1]
    for sign, rungs in (1, log_likelihoods[..., :-1]), (-1, log_likelihoods[..., 1:]):
        exponents = sign * np.diff(betas) / 2 * rungs
        largest = exponents.max(axis=(0, 1, 2))
        terms = np.exp(exponents - largest).mean(axis=2)
        means = terms.mean(axis=(0, 1))
        log_z += sign * float(np.sum(largest + np.log(means)))
        series += sign * (terms / means).sum(axis=-1)
    return log_z, math.sqrt(series.var() / convergence.bulk_ess(series[None])[0])
