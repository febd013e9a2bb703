"""The rules of warm-up, as pure functions of arrays with a leading chain axis.

`lp` is the chains' log density in a window, of shape (chain, draw), and a window's draws have shape
(chain, draw, size). `members` is a mask of the chains to which a rule applies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from probgraph.inference.mcmc.adaptation import fisher
from probgraph.inference.mcmc.kernels.chees import UNIT_TIME
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.mcmc.kernels.yeo_johnson import YeoJohnson
from probgraph.inference.mcmc.state import AdaptedState

MAX_VALUE = 1e120  # sums of squares must stay finite
MAX_STEP_SIZE = 1e3
NEAR_METRIC, NEW_METRIC = 1.5, 3.0  # as distances from the old one
LARGE_ERROR, USUAL_SHARE = 5.0, 0.0025  # an energy error, and the share of draws that may have one
MIN_SAFETY_FACTOR = 0.55


def margin(size: int) -> float:
    """A gap in log density or log mass beyond chance, and beyond an error of 1/2 in log scales."""
    return 12 + size / 2


def have_moved(positions: np.ndarray) -> np.ndarray:
    """Whether each chain moved at least twice, which is the least that a fit needs."""
    return (positions[:, 1:] != positions[:, :-1]).any(axis=2).sum(axis=1) >= 2


def are_climbing(lp: np.ndarray, size: int) -> np.ndarray:
    """Whether the log density rose by more than it fluctuates, which is about sqrt(size / 2)."""
    if (half := lp.shape[1] // 2) < 2:
        return np.zeros(len(lp), bool)
    sd = np.maximum(math.sqrt(size / 2), lp[:, half:].std(axis=1))
    return lp[:, half:].mean(axis=1) - lp[:, :half].mean(axis=1) > 1.0 + 2.0 * sd


def are_behind(lp: np.ndarray, draws: DrawsAndGradients, rank: int = 0) -> np.ndarray:
    """Whether each chain seems far behind the best, or the one that `rank` others are ahead of.

    Density alone would favour the neck of a funnel, so this guesses the mass as well, from the best
    diagonal Gaussian. The guess can be far off, so it only gives a chain a metric of its own.
    """
    gap = margin(draws.positions.shape[2])
    density = lp[:, lp.shape[1] // 2 :].mean(axis=1)
    if np.ptp(density) <= gap:
        return np.zeros(len(lp), bool)
    with np.errstate(all="ignore"):
        sd, gradient_sd = draws.positions.std(axis=1), draws.gradients.std(axis=1)
        scales = np.fmin(np.sqrt(sd / gradient_sd), fisher.MAX_SCALE_RATIO * sd)
        log_mass = density + np.log(scales).sum(axis=1)  # -inf for a chain that never moved
    best = np.argsort(-log_mass, kind="stable")[rank]
    return (density < density[best] - gap) & (log_mass < log_mass[best] - gap)


def agree(lp: np.ndarray) -> bool:
    """Whether the log density differs less between halves of chains than within them."""
    half = lp.shape[1] // 2
    halves = lp[:, : 2 * half].reshape(-1, half)
    return bool(halves.mean(axis=1).var(ddof=1) <= 0.5 * halves.var(axis=1).mean())


def require_proper(positions: np.ndarray, dtype: np.dtype) -> None:
    limit = min(MAX_VALUE, float(np.finfo(dtype).max) ** 0.5)
    if not np.abs(positions).max() < limit:
        raise ValueError(
            f"a chain ran beyond {limit:g} in warm-up, so the posterior is probably "
            "improper: look for a flat prior on a parameter that the data do not constrain"
        )


def select(draws: DrawsAndGradients, members: np.ndarray) -> DrawsAndGradients:
    """The members' draws. A window may be large, so it is not copied if they are all."""
    return draws if members.all() else draws.take(members)


def _centre(x: np.ndarray, stride: int = 1) -> np.ndarray:
    """Centre each chain alone, so that the gap between two modes is not taken for a direction."""
    return np.clip(x[:, ::stride] - x.mean(axis=1, keepdims=True), -MAX_VALUE, MAX_VALUE)


def count_draws(windows: Sequence[DrawsAndGradients]) -> int:
    return sum(math.prod(draws.positions.shape[:2]) for draws in windows)


def stride_for(windows: Sequence[DrawsAndGradients], max_draws: float) -> int:
    """The thinning that leaves about `max_draws` in all."""
    return max(math.ceil(count_draws(windows) / max_draws), 1)


def pool(
    windows: Sequence[DrawsAndGradients], max_draws: float = math.inf, centred: bool = False
) -> DrawsAndGradients:
    """The draws of all chains as rows, each chain thinned to leave about `max_draws` in all."""
    stride = stride_for(windows, max_draws)

    def rows(x: np.ndarray) -> np.ndarray:
        return (_centre(x, stride) if centred else x[:, ::stride]).reshape(-1, x.shape[2])

    return DrawsAndGradients(*(np.concatenate([*map(rows, arrays)]) for arrays in zip(*windows)))


def natural_step_size(size: int) -> float:
    """About the right step size for a unit normal."""
    return size**-0.25


def reset_step_sizes(chains: AdaptedState) -> AdaptedState:
    """Give every chain the step size, and ChEES the length, that suit a unit normal."""
    count, size = chains.positions.shape
    step_size = natural_step_size(size)
    return chains._replace(step_sizes=np.full(count, step_size), max_steps=UNIT_TIME / step_size)


def replace_metrics(chains: AdaptedState, new: dict[int, Metric]) -> AdaptedState:
    """Give the chains numbered in `new` those metrics, and keep what still suits of their tuning.

    The further a metric is from the old one, the faster the step size adapts again. Beyond
    `NEW_METRIC` it starts afresh, as does the length of ChEES if that holds for most chains.
    """
    metrics, distances = list(chains.metrics), np.ones(len(chains.metrics))
    known: dict[tuple[int, int], float] = {}  # most chains share both metrics
    for i, metric in new.items():
        if (key := (id(metric), id(metrics[i]))) not in known:
            known[key] = metric.distance(metrics[i])
        metrics[i], distances[i] = metric, known[key]
    is_new, step_size = distances > NEW_METRIC, natural_step_size(chains.positions.shape[1])
    max_reversals = np.full(len(metrics), np.inf)
    max_reversals[list(new)] = np.where(distances[list(new)] > NEAR_METRIC, 2, 6)
    return chains._replace(
        metrics=tuple(metrics),
        step_sizes=np.where(is_new, step_size, chains.step_sizes),
        reversals=np.where(is_new, 0.0, np.minimum(chains.reversals, max_reversals)),
        max_steps=UNIT_TIME / step_size if is_new.mean() > 0.5 else chains.max_steps,
    )


def fit_own_diagonals(
    chains: AdaptedState, draws: DrawsAndGradients, members: np.ndarray
) -> AdaptedState:
    """Give each member that has moved a diagonal metric, fitted to its own draws."""
    members = members & have_moved(draws.positions)
    centred = DrawsAndGradients(*map(_centre, select(draws, members)))
    scales = fisher.diagonal_scales(centred, chains.scales[members])
    new = dict(zip(np.flatnonzero(members).tolist(), map(Metric.diagonal, scales)))
    return replace_metrics(chains._replace(pooled=chains.pooled & ~members), new)


def absorb_long_steps(chains: AdaptedState) -> AdaptedState:
    """Move any huge step size into the chain's metric, whose scales it shows to be far too small.

    Otherwise it could grow from window to window, in a chain that moves too little to be fitted.
    """
    is_long = chains.step_sizes > MAX_STEP_SIZE
    if not is_long.any():
        return chains
    factors = chains.step_sizes / natural_step_size(chains.positions.shape[1])
    scales = np.minimum(chains.scales * factors[:, None], MAX_VALUE)
    new = {i: Metric.diagonal(scales[i]) for i in np.flatnonzero(is_long).tolist()}
    return replace_metrics(chains._replace(pooled=chains.pooled & ~is_long), new)


def rescale_metrics(
    chains: AdaptedState, factors: np.ndarray, whitened: np.ndarray
) -> AdaptedState:
    """Multiply the scales of every metric by one factor for each coordinate.

    If some coordinates are newly `whitened`, they get a scale of 1, and no directions are kept.
    """

    def rescaled(old: Metric) -> Metric:
        scale = old.scale * factors
        scale[whitened] = 1
        return Metric.diagonal(scale) if len(whitened) else old._replace(scale=scale)

    new = {id(old): rescaled(old) for old in chains.metrics}
    return replace_metrics(chains, {i: new[id(old)] for i, old in enumerate(chains.metrics)})


def share_step_size(chains: AdaptedState, members: np.ndarray, max_ratio: float) -> AdaptedState:
    """Give the members the geometric mean of their step sizes.

    One that is off the median by more than `max_ratio` keeps its own, since it must need it.
    """
    logs = np.log(np.maximum(chains.step_sizes[members], 1 / MAX_VALUE))
    is_usual = np.abs(logs - np.sort(logs)[len(logs) // 2]) < math.log(max_ratio)
    step_sizes = chains.step_sizes.copy()
    step_sizes[members] = [math.exp(x) for x in np.where(is_usual, logs[is_usual].mean(), logs)]
    return chains._replace(step_sizes=step_sizes)


def safety_factor(energy_errors: np.ndarray) -> float:
    """The factor by which to shorten the step size, given the largest error in each of some draws.

    A step that suits the bulk can be unstable in a tail. Warm-up is too short to see one
    divergence in thousands, but it does see their precursors: energy errors that a Gaussian
    never gives. Across curved posteriors, their share goes as about the step's sixth power.
    """
    share = max(float(np.mean(energy_errors > LARGE_ERROR)), USUAL_SHARE)
    return max((USUAL_SHARE / share) ** (1 / 6), MIN_SAFETY_FACTOR)


def copy_chains(chains: AdaptedState, members: np.ndarray, donors: np.ndarray) -> AdaptedState:
    """Give each member the position and tuning of a chain in the mask `donors`."""
    source, candidates = np.arange(len(members)), np.flatnonzero(donors)
    source[members] = candidates[source[members] % len(candidates)]
    return chains._replace(
        positions=chains.positions[source],
        metrics=tuple(chains.metrics[i] for i in source),
        pooled=chains.pooled[source],
        step_sizes=chains.step_sizes[source],
        reversals=np.where(members, 0.0, chains.reversals),
        lp=None if chains.lp is None else chains.lp[source],
        gradients=None if chains.gradients is None else chains.gradients[source],
    )


def apply_transform(chains: AdaptedState, transform: YeoJohnson) -> AdaptedState:
    """Put the chains in the coordinates y of `transform`."""
    if chains.lp is None or chains.gradients is None:
        return chains._replace(positions=transform.inverse(chains.positions), transform=transform)
    (y, gradients), change = transform.pull_back(
        DrawsAndGradients(chains.positions, chains.gradients)
    )
    return chains._replace(
        positions=y, transform=transform, lp=chains.lp + change, gradients=gradients
    )
