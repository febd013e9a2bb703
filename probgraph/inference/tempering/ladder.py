"""Tuning the ladder between rounds of warm-up: its rungs' number, places, metrics and centrings.

The rungs are placed at equal steps of the barrier, the integral over β of the rate at which swaps
are rejected. Twice the whole barrier is the number that gives the most round trips for the work
(Syed et al. 2022, section 5).
"""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from probgraph.inference.mcmc.adaptation import fisher
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.tempering.kernel import Ladder
from probgraph.ppl.density.recentring import Recentring

MIN_RUNGS, MAX_RUNGS = 4, 1000
RUNGS_PER_BARRIER = 2.0
MAX_GROWTH, FREE_RUNGS = 3, 24  # a round may multiply the rungs by this, or raise them to that
SATURATED = 0.9  # a higher rate of rejection says little of the barrier
MIN_SLOPE = 0.25  # the barrier for each unit of log β that a saturated pair is taken to have
MIN_DRAWS = 32  # to choose a centring, or a metric with directions

ROUNDS = (4, 4, 8, 8, 16, 32, 64)  # draws per chain
LONG_ROUND, MAX_ROUNDS = 128, 12
MAX_REJECTION, MAX_SPEEDUP = 0.75, 2.0  # in a ladder that has settled
LAST_ROUND = (64, 384)  # the fewest and the most draws on the finished ladder


class Placement(NamedTuple):
    """New rungs, and for each the old one from which it takes its tuning, and its points."""

    betas: np.ndarray
    tuning_from: np.ndarray
    points_from: np.ndarray


def first_ladder(size: int, centred: int) -> Ladder:
    """The prior, in which latents are not centred, and the posterior, in which they are."""
    betas = np.array([0.0, 1.0])
    return Ladder(betas, (Metric.diagonal(np.ones(size)),) * 2, np.outer(betas, np.ones(centred)))


def tuning_length(rounds: int, draws: int, is_settled: bool, warmup: int | None) -> int:
    """The draws in the next round of tuning, after so many `rounds` and `draws`, or 0 for none."""
    length = ROUNDS[rounds] if rounds < len(ROUNDS) else LONG_ROUND
    if warmup is not None:
        return length * (draws + length <= 0.75 * warmup)
    return length * (rounds < (len(ROUNDS) if is_settled else MAX_ROUNDS))


def last_length(rungs: int, draws: int, warmup: int | None) -> int:
    """The draws on the finished ladder. A point takes about rungs^2 scans to cross it."""
    return int(np.clip(rungs**2, *LAST_ROUND)) if warmup is None else warmup - draws


def rejection_rates(betas: np.ndarray, log_likelihoods: np.ndarray) -> np.ndarray:
    """For each pair of neighbours, from log likelihoods whose last axis is the rung."""
    log_ratios = -np.diff(betas) * np.diff(log_likelihoods.reshape(-1, len(betas)))
    return 1 - np.exp(np.minimum(log_ratios, 0)).mean(axis=0)


def place_rungs(betas: np.ndarray, rejections: np.ndarray, at_prior: np.ndarray) -> Placement:
    """Rungs at equal steps of the barrier, given some log likelihoods `at_prior`.

    Between the old rungs the barrier is taken as linear in log(β + β0), as it is for a normal
    model, where β0 is the β at which the likelihood begins to matter.
    """
    middle, high = np.quantile(at_prior, [0.5, 0.9])
    beta_0 = 1 / max(high - middle, 1.0)
    heights = np.log1p(betas / beta_0)
    # If log L is normal, a barrier b rejects at the rate erf(b sqrt(pi) / 2).
    scores = [NormalDist().inv_cdf((1 + x) / 2) for x in np.clip(rejections, 1e-6, 0.99)]
    barriers, is_saturated = np.array(scores) * math.sqrt(2 / math.pi), rejections > SATURATED
    barriers = np.maximum(barriers, is_saturated * MIN_SLOPE * np.diff(heights))
    cumulated = np.append(0, np.cumsum(barriers))

    most = min(max(MAX_GROWTH * len(betas), FREE_RUNGS), MAX_RUNGS)
    count = int(np.clip(math.ceil(RUNGS_PER_BARRIER * cumulated[-1]) + 1, MIN_RUNGS, most))
    old = np.arange(len(betas))
    places = np.interp(np.linspace(0, cumulated[-1], count), cumulated, old)
    new = np.append(beta_0 * np.expm1(np.interp(places[:-1], old, heights)), 1.0)
    # A point from across a saturated pair may be absurd for a colder rung, but not for a hotter.
    nearest, colder = np.rint(places).astype(int), np.ceil(places).astype(int)
    return Placement(
        new, nearest, np.where(np.append(False, is_saturated)[colder], colder, nearest)
    )


def fit_metric(moves: np.ndarray, metric: Metric, form: str, data_size: int) -> fisher.MetricChoice:
    """A rung's metric, from its `Records.moves`, of shape (move, 4, size).

    It is fitted to the changes that moves make in the position and the gradient. Those stay within
    a mode, whereas the spread of the positions would measure the distance between modes.
    """
    moves = moves[moves[:, 2].any(axis=1)]
    if form == "unit" or len(moves) < 2:
        return fisher.MetricChoice(metric, 1.0)
    changes = DrawsAndGradients(moves[:, 2], metric.colour_gradient(moves[:, 3]))
    if len(moves) < MIN_DRAWS:
        return fisher.MetricChoice(fisher.fit_diagonal(changes, metric.scale), math.inf)
    return fisher.choose_metric(changes, metric, form, data_size)


def fit_centring(
    moves: np.ndarray, metric: Metric, centring: np.ndarray, recentring: Recentring
) -> tuple[np.ndarray, np.ndarray] | None:
    """A clearly better centring for a rung, if there is one, and how it stretches each entry."""
    if len(moves) < MIN_DRAWS:
        return None
    positions, gradients = moves[:, 0], metric.colour_gradient(moves[:, 1])
    if (better := recentring.best(positions, gradients, centring)) is None:
        return None
    return better, np.median(recentring.convert(positions, centring, better)[1], axis=0)
