"""The warm-up of slice sampling: the metric is the pooled covariance of windows that grow."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probgraph.inference.hardware import serial_blas
from probgraph.inference.mcmc.adaptation import rules
from probgraph.inference.mcmc.kernels.metric import Metric, max_rank
from probgraph.inference.mcmc.settings import Settings

FIRST_WINDOW, WINDOW_GROWTH = 8, 1.3
MIN_DRAWS, MAX_DRAWS = 100, 1000  # for each chain, unless the user says otherwise
MAX_SETTLED_DISTANCE = 1.5


class SliceWarmupState(NamedTuple):
    """The warm-up between two windows, apart from the metric, which the chains hold."""

    draws: int = 0  # that each chain has taken
    window_length: int = FIRST_WINDOW  # of the next window, or 0 once the warm-up is over


# Takes the state's next window under a metric. Returns positions and lp, with a leading chain axis.
Advance = Callable[[SliceWarmupState, Metric], tuple[np.ndarray, np.ndarray]]


def warm_up(
    advance: Advance, state: SliceWarmupState, metric: Metric, settings: Settings
) -> tuple[SliceWarmupState, Metric]:
    """Go on from `state`, at which the chains have `metric`, to the end of warm-up."""
    total, size = MAX_DRAWS if settings.warmup is None else settings.warmup, len(metric.scale)
    count, length = state.draws, state.window_length
    while length and (left := total - count):
        length = left if left < 2 * length else length
        positions, lp = advance(SliceWarmupState(count, length), metric)
        count, old = count + length, metric
        if settings.metric != "unit" and length >= FIRST_WINDOW:
            with serial_blas():
                metric = fit_covariance(old, positions, max_rank(size, settings.metric) == size)
        if (
            settings.warmup is None
            and count >= MIN_DRAWS
            and metric.distance(old) < MAX_SETTLED_DISTANCE
            and rules.agree(lp)
            and not rules.are_climbing(lp, size).any()
        ):
            break
        length = int(length * WINDOW_GROWTH)
    return SliceWarmupState(count, window_length=0), metric


def fit_covariance(metric: Metric, positions: np.ndarray, dense: bool) -> Metric:
    """The covariance of (chain, draw, size), with correlations shrunk towards those of `metric`.

    Each chain is centred alone, so that the gap between two modes is not taken for a direction.
    """
    z = metric.whiten(np.concatenate(positions - positions.mean(axis=1, keepdims=True)))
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
