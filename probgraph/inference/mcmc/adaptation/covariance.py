"""Warm-up without gradients: the metric is the pooled covariance of windows that grow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph.inference.devices import serial_blas
from probgraph.inference.mcmc.adaptation import checks
from probgraph.inference.mcmc.backends.threads import Draws, Plan
from probgraph.inference.mcmc.kernels.metric import Metric, most_directions
from probgraph.inference.mcmc.kernels.slice import SliceChain, Sweeps
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings

FIRST_WINDOW, WINDOW_GROWTH = 8, 1.3
FEWEST_DRAWS, MOST_DRAWS = 100, 1000  # for each chain, unless the user says otherwise
SETTLED_DISTANCE = 1.5
PLAN = Plan(max_depth=0)  # a slice move has nothing to plan


class SliceTuning(NamedTuple):
    """A warm-up between windows. The chains hold the metric."""

    draws: int = 0  # that each chain has taken
    length: int = FIRST_WINDOW  # of the next window, or 0 once it is over


def warm_up(
    chains: Sequence[SliceChain], settings: Settings, runner: Runner, tuning: SliceTuning
) -> SliceTuning:
    """Tune `chains` in place, from `tuning` on."""
    total = MOST_DRAWS if settings.warmup is None else settings.warmup
    metric, size = chains[0].metric, len(chains[0].position)
    dense = most_directions(size, settings.metric) == size
    count, length = tuning
    while length and (left := total - count):
        length = left if left < 2 * length else length
        _, window = runner.rooms(lambda rows: Sweeps(rows, PLAN), length, size)
        runner.fill(chains, window, PLAN, SliceTuning(count, length))
        count, old = count + length, metric
        if settings.metric != "unit" and length >= FIRST_WINDOW:
            with serial_blas():
                metric = _refitted(old, window, dense)
        for chain in chains:
            chain.metric = metric
        if settings.warmup is None and count >= FEWEST_DRAWS and _settled(window, old, metric):
            break
        length = int(length * WINDOW_GROWTH)
    return SliceTuning(count, 0)


def _settled(window: Sequence[Draws], old: Metric, new: Metric) -> bool:
    lp = checks.lp_of(window)
    return (
        new.distance(old) < SETTLED_DISTANCE
        and checks.agree(lp)
        and not checks.are_climbing(lp, len(new.scale)).any()
    )


def _refitted(metric: Metric, window: Sequence[Draws], dense: bool) -> Metric:
    """The covariance, with correlations shrunk towards those that `metric` already has.

    Each chain is centred alone, so that the gap between two modes is not a direction.
    """
    z = metric.whiten(np.concatenate([d.positions - d.positions.mean(axis=0) for d in window]))
    count, size = z.shape
    variance = np.mean(z**2, axis=0)
    variance[variance == 0] = 1e-12  # every move ran out of shrinking, so the axis is far too long
    if not dense:
        return Metric.diagonal(metric.scale * np.sqrt(variance))
    covariance = (z.T @ z + size * np.diag(variance)) / (count + size)
    root = metric.colour(np.linalg.cholesky(covariance).T)
    scale = np.linalg.norm(root, axis=0)
    _, stretch, directions = np.linalg.svd(root / scale)
    return Metric(scale, directions, stretch)
