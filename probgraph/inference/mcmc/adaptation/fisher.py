"""Fitting a metric to draws x and the gradients g of the log density there.

Under the map x = A z, the gradient is f = A' g, and for a unit normal z + f = 0. The best A
minimises the Fisher loss E |z + f|^2 of the centred draws (the criterion of nutpie, arXiv
2603.18845). For a Gaussian the minimum is exact from any points that span the space, in
equilibrium or not, which is why short windows are enough.

Arrays here have a row for each draw, and are centred.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probgraph.inference.mcmc.kernels.metric import (
    MATRIX_SIZE,
    MAX_LOW_RANK,
    DrawsAndGradients,
    Metric,
    max_rank,
)

MAX_SCALE_RATIO = 10.0  # a scale may exceed the spread of the draws by this factor
MAX_ENERGY_RATIO = 10.0  # no draw counts for more than this many typical ones
RIDGE = 1e-12
NEGLIGIBLE_LOSS = 0.1  # along one direction: a variance that is wrong by a third


class MetricChoice(NamedTuple):
    """The outcome of `choose_metric`."""

    metric: Metric
    speedup: float  # predicted, over the metric in use


def max_useful_draws(size: int, form: str) -> int:
    """Beyond so many draws, a metric gains too little to pay for its fit."""
    return max(512, 4 * max_rank(size, form), 2**16 // size)


def diagonal_scales(draws: DrawsAndGradients, fallback: np.ndarray) -> np.ndarray:
    """(Var x / Var g)^(1/4), or `fallback` for a coordinate that never moved.

    Where the log density is nearly linear that ratio is unbounded, hence `MAX_SCALE_RATIO`.
    Given a leading chain axis, it fits each chain alone.
    """
    sd, gradient_sd = _root_mean_square(draws.positions), _root_mean_square(draws.gradients)
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.minimum(np.sqrt(sd / gradient_sd), MAX_SCALE_RATIO * sd)
    return np.where(scale > 0, scale, fallback)


def fit_diagonal(draws: DrawsAndGradients, fallback: np.ndarray) -> Metric:
    return Metric.diagonal(diagonal_scales(draws, fallback))


def fit_dense(draws: DrawsAndGradients, diagonal: Metric) -> Metric:
    stretch, directions = _geometric_mean(draws.whiten(diagonal))
    return Metric(diagonal.scale, directions, stretch)


def fit_low_rank(draws: DrawsAndGradients, diagonal: Metric) -> Metric:
    """Fit in full within the subspace that holds most of the loss."""
    count, size = draws.positions.shape
    most = min(MAX_LOW_RANK, size, count // 4)
    white = draws.whiten(diagonal)
    # A strong direction inflates the scale of every coordinate it touches, so fit those again
    # without it. Coordinates that lie mostly in the subspace have too little left to go by.
    basis = _principal_axes(_residuals(white), min(most, size // 8))
    inside = white.project(basis)
    outside = DrawsAndGradients(
        white.positions - inside.positions @ basis, white.gradients - inside.gradients @ basis
    )
    correction = diagonal_scales(outside, np.ones(size))
    scale = diagonal.scale * np.where(np.sum(basis**2, axis=0) < 0.5, correction, 1.0)

    white = draws.whiten(Metric.diagonal(scale))
    basis = _principal_axes(_residuals(white), most)
    if len(basis) == 0:
        return diagonal
    stretch, rotation = _geometric_mean(white.project(basis))
    return Metric(scale, rotation @ basis, stretch)


def choose_metric(
    draws: DrawsAndGradients, current: Metric, form: str, data_size: int
) -> MetricChoice:
    """Fit each allowed form to half of the draws, score it on the rest, and refit the best.

    The score is the predicted work per draw: the cost of a leapfrog step, which grows with the
    rank, times the number of steps, which grows with the loss along the worst direction.
    """
    count, size = draws.positions.shape
    draws = _shrink_outliers(draws, fit_diagonal(draws, current.scale))
    diagonal = fit_diagonal(draws, current.scale)
    training, held_out = draws.take(slice(count // 2)), draws.take(slice(count // 2, None))
    # A step without directions, in units of the cost of one direction. This is a guess from the
    # size of the data rather than a timing, which would make the draws depend on the machine.
    step_cost = 1000.0 if size <= MATRIX_SIZE else 24.0 + 4.0 * data_size / size

    def work(metric: Metric) -> float:
        white = held_out.whiten(metric)
        return (step_cost + metric.rank) * float(_steps(_largest_variance(_residuals(white))))

    trial_diagonal = fit_diagonal(training, diagonal.scale)
    least, best = work(trial_diagonal), None
    if form in ("dense", "low_rank"):
        least = np.inf
    if least > step_cost * _steps(NEGLIGIBLE_LOSS):
        for fit in _candidate_fits(form, count // 2, size):
            trial = fit(training, trial_diagonal)
            if form != "dense":
                trial = _prune(trial, held_out, step_cost)
            if (trial_work := work(trial)) < least:
                least, best = trial_work, (fit, trial.rank)
    metric = diagonal if best is None else _keep_strongest(best[0](draws, diagonal), best[1])
    return MetricChoice(metric, work(current) / least)


def _candidate_fits(
    form: str, count: int, size: int
) -> list[Callable[[DrawsAndGradients, Metric], Metric]]:
    if form == "diagonal":
        return []
    if max_rank(size, form) < size or count < 1.25 * size + 4:
        return [fit_low_rank]
    if form == "dense" or size <= MATRIX_SIZE:
        return [fit_dense]
    return [fit_low_rank, fit_dense]


def _steps(loss: np.ndarray | float) -> np.ndarray | float:
    """Leapfrog steps per draw, up to a constant, given the loss v + 1/v - 2 of a variance v.

    They grow as v^(1/2) if one direction is too wide, and as v if another is as much too narrow.
    """
    return (2.0 + loss) ** 0.75


def _prune(metric: Metric, held_out: DrawsAndGradients, step_cost: float) -> Metric:
    """Keep as many of the strongest directions as pay for themselves on held-out draws."""
    metric = _keep_strongest(metric, metric.rank)
    white = held_out.whiten(Metric.diagonal(metric.scale)).project(metric.directions)
    before = np.mean(_residuals(white) ** 2, axis=0)
    after = np.mean(
        (white.positions / metric.stretch + white.gradients * metric.stretch) ** 2, axis=0
    )
    # The worst loss among the first r directions, which are kept, and among the rest.
    kept = np.maximum.accumulate(np.append(0.0, after))
    dropped = np.maximum.accumulate(np.append(before, 0.0)[::-1])[::-1]
    work = (step_cost + np.arange(metric.rank + 1)) * (_steps(kept) + _steps(dropped))
    return _keep_strongest(metric, int(np.argmin(work)))


def _keep_strongest(metric: Metric, rank: int) -> Metric:
    order = np.argsort(-np.abs(np.log(metric.stretch)))[:rank]
    return Metric(metric.scale, metric.directions[order], metric.stretch[order])


def _shrink_outliers(draws: DrawsAndGradients, metric: Metric) -> DrawsAndGradients:
    """Shrink outlying draws. Scaling x and g together keeps the fit exact for a Gaussian."""
    energy = np.add(*(np.einsum("ij,ij->i", part, part) for part in draws.whiten(metric)))
    most = MAX_ENERGY_RATIO * np.median(energy)
    if most == 0 or np.max(energy) <= most:
        return draws
    weight = np.sqrt(most / np.maximum(energy, most))[:, None]
    return DrawsAndGradients(weight * draws.positions, weight * draws.gradients)


def _geometric_mean(draws: DrawsAndGradients) -> tuple[np.ndarray, np.ndarray]:
    """Solve S Cg S = Cx, and return the eigenvalues and eigenvectors (rows) of S^(1/2).

    With Cx = X X', Cg = G G' and X' G = U D V', the solution is S = X U D^-1 U' X'.
    """
    covariances = np.stack([part.T @ part for part in draws])
    size = covariances.shape[-1]
    ridge = RIDGE * np.einsum("kii->", covariances) + np.finfo(float).tiny
    x_root, g_root = np.linalg.cholesky(covariances + ridge * np.eye(size))
    u, d, _ = np.linalg.svd(x_root.T @ g_root)
    vectors, values, _ = np.linalg.svd(x_root @ u / np.sqrt(d))
    return values, vectors.T


def _principal_axes(rows: np.ndarray, most: int) -> np.ndarray:
    """Orthonormal rows: the leading directions along which `rows` are not negligible."""
    values, vectors = np.linalg.eigh(_gram(rows))
    floor = max(NEGLIGIBLE_LOSS, RIDGE * values[-1])
    leading = vectors[:, values > floor][:, ::-1][:, :most]
    if len(leading) == rows.shape[1]:
        return leading.T
    return np.linalg.qr(rows.T @ leading)[0].T


def _largest_variance(rows: np.ndarray) -> float:
    return float(np.linalg.eigvalsh(_gram(rows))[-1])


def _gram(rows: np.ndarray) -> np.ndarray:
    """The smaller of the two matrices whose eigenvalues are the variances of `rows`."""
    count, size = rows.shape
    return (rows.T @ rows if size <= count else rows @ rows.T) / count


def _residuals(white: DrawsAndGradients) -> np.ndarray:
    """z + f, which is zero for a unit normal."""
    return white.positions + white.gradients


def _root_mean_square(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...ij,...ij->...j", rows, rows) / rows.shape[-2])
