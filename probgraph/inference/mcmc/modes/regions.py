"""What a window of draws says about the region that it is in.

A window's draws have shape (chain, draw, size), and a `Mode` holds them as rows.
"""

from __future__ import annotations

import math

import numpy as np

from probgraph.inference.mcmc.adaptation import fisher, rules
from probgraph.inference.mcmc.kernels.metric import MAX_DENSE_SIZE, DrawsAndGradients, Metric
from probgraph.inference.mcmc.modes.climbing import Evaluate, are_across_valley
from probgraph.inference.mcmc.state import AdaptedState, Mode, Window

MAX_DRAWS = 512  # that a mode keeps
MAX_AUTOCORRELATION = 0.7  # a random walk of 40 draws has about 0.9
MAX_REGIONS = 8  # among the chains of one window


def mode_of(chains: AdaptedState, window: Window, warmup_draws: int) -> Mode:
    """The region of a window's draws, with the chains' metric as its shape if they have one."""
    draws = rules.pool([window.draws], MAX_DRAWS)
    lp = window.kept_lp[:, :: rules.stride_for([window.draws], MAX_DRAWS)].ravel()
    shape = chains.metrics[int(np.argmax(window.stats.lp.mean(axis=1)))]
    if shape.form == "unit":
        shape = fisher.fit_diagonal(rules.pool([window.draws], centred=True), shape.scale)
    return Mode(chains, draws.positions.mean(axis=0), shape, draws, lp, warmup_draws)


def refit(mode: Mode) -> Mode:
    """The normal that best fits a mode's draws and gradients, as a jump needs.

    A metric may ignore small errors in many directions, but in a jump they add up. So the form is
    chosen by the whole Fisher loss on held-out draws. For a normal, the centre is exact.
    """
    count, size = mode.draws.positions.shape
    mean, mean_gradient = (rows.mean(axis=0) for rows in mode.draws)
    draws = DrawsAndGradients(mode.draws.positions - mean, mode.draws.gradients - mean_gradient)

    def fits(draws: DrawsAndGradients) -> list[Metric]:
        diagonal = fisher.fit_diagonal(draws, mode.shape.scale)
        may_be_dense = size <= MAX_DENSE_SIZE and 2 * count // 3 > 1.25 * size + 4
        return [
            mode.shape,
            diagonal,
            *([fisher.fit_dense(draws, diagonal)] if may_be_dense else []),
        ]

    training, held_out = draws.take(slice(2 * count // 3)), draws.take(slice(2 * count // 3, None))
    losses = [np.sum(np.add(*held_out.whiten(shape)) ** 2) for shape in fits(training)]
    shape = fits(draws)[int(np.argmin(losses))]
    centre = mean + shape.colour(shape.whiten_gradient(mean_gradient))
    return mode._replace(centre=centre, shape=shape)


def log_mass(mode: Mode) -> float:
    """The mean log density plus the entropy of the fitted normal. It is a guess, not a bound."""
    return float(
        mode.lp.mean() + mode.shape.log_det + len(mode.centre) / 2 * math.log(2 * math.pi * math.e)
    )


def is_explored(window: Window) -> bool:
    """Whether no coordinate drifts or wanders, nor the log density, by von Neumann's ratio."""
    series = np.concatenate([window.draws.positions, window.kept_lp[..., None]], axis=2)
    changes = np.mean(np.diff(series, axis=1) ** 2, axis=(0, 1))
    return bool(np.all(changes > 2 * (1 - MAX_AUTOCORRELATION) * series.var(axis=(0, 1))))


def are_inside(
    mode: Mode, anchor: np.ndarray, origin: np.ndarray, y: np.ndarray, lp: np.ndarray
) -> np.ndarray:
    """Whether draws (row, size) of chains that began at `origin` could pass for the mode's own.

    They must have its density and distance from `anchor`, its highest point, and lie on its side.
    """
    z, own, away = (mode.shape.whiten(x - anchor) for x in (y, mode.draws.positions, origin))
    direction = _emphasise(away)
    return (
        (z @ direction <= min(away @ direction / 2, (own @ direction).max()))
        & (np.sum(z**2, axis=1) <= 2 * np.sum(own**2, axis=1).max())
        & (np.abs(lp - np.median(mode.lp)) <= np.ptp(mode.lp) + 1)
    )


def group_chains(chains: AdaptedState, window: Window, evaluate: Evaluate) -> np.ndarray:
    """For each chain, the number of the highest chain in its region.

    Chains are in two regions if there is a gap between their draws, and either a valley between
    their means or a great difference in their density. Slow chains on one ridge have only the gap.
    """
    lp, positions = window.stats.lp, window.draws.positions
    leaders, left = np.zeros(len(lp), int), np.argsort(-lp.mean(axis=1), kind="stable")
    for _ in range(MAX_REGIONS):
        leader = leaders[left] = left[0]
        apart = left[_have_gap(positions[left], chains.metrics[leader])]
        if len(apart):
            means = positions[[leader, *apart]].mean(axis=1)
            is_far_below = lp[apart].mean(axis=1) < lp[leader].mean() - rules.margin(means.shape[1])
            apart = apart[is_far_below | are_across_valley(evaluate, means[0], means[1:])]
        if not len(left := apart):
            break
    return leaders


def _have_gap(positions: np.ndarray, metric: Metric) -> np.ndarray:
    """Whether a gap parts each chain from the first. Other draws choose the direction."""
    z = metric.whiten(positions - positions[0].mean(axis=0))
    early, late = np.array_split(z, 2, axis=1)
    directions = _emphasise(early.mean(axis=1) - early[0].mean(axis=0))
    return np.einsum("cds,cs->cd", late, directions).min(axis=1) > (late[0] @ directions.T).max(
        axis=0
    )


def _emphasise(difference: np.ndarray) -> np.ndarray:
    """A direction in which a few large differences outweigh the noise in thousands of others."""
    largest = np.abs(difference).max(axis=-1, keepdims=True)
    return (difference / np.where(largest > 0, largest, 1)) ** 3
