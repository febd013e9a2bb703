"""The peaks of the posterior that climbs can find, and an exact jump between them.

A mode that is w times as wide as its neighbour in d dimensions has a share of about w^d on the hot
rungs, so no number of round trips may bring it. Climbs do not mind its width. The last rung jumps
between their peaks, by x' = c_j + A_j A_i^-1 (x - c_i), and swaps carry that down the ladder.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels.hamiltonian import choose
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.modes.climbing import Evaluate, climb
from probgraph.inference.optimize import scales
from probgraph.inference.traced import read

MAX_PEAKS, MAX_CANDIDATES, MAX_COMPONENTS = 8, 24, 32
MAX_DENSE_SIZE = 2 * metrics.MAX_LOW_RANK  # beyond it, a matrix for each rung or peak is too costly
CLIMB_STEPS, TOLERANCE, DIFFERENCE = 200, 1e-6, 1e-4
NEGLIGIBLE_LOG_MASS = 20.0
MIN_MISSED_MASS = 0.005  # of a peak that draws are expected to visit


class Peak(NamedTuple):
    """The Laplace approximation of a mode: x = centre + shape z, for a unit normal z."""

    centre: np.ndarray
    shape: Metric
    log_mass: float  # up to a constant


def find_peaks(
    evaluate: Callable[[int, np.ndarray], tuple[np.ndarray, np.ndarray]],
    components: int,
    starts: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Peak, ...]:
    """The heaviest peaks, if there are several.

    Args:
        evaluate: `(component, rows) -> log densities, gradients`. Component 0 is the posterior.
        components: How many terms the graph shows it to mix. Each leads to its peak from anywhere.
        starts: Rows to climb from. The first is typical of the posterior.
        rng: Chooses among many components.
    """
    joint = functools.partial(evaluate, 0)
    metric = _diagonal_shape(joint, starts[0], np.ones(starts.shape[1]))
    tops = [
        climb(functools.partial(evaluate, k), starts[:1], metric, CLIMB_STEPS, TOLERANCE).positions
        for k in 1 + rng.permutation(components)[:MAX_COMPONENTS]
    ]
    ends = climb(joint, np.concatenate([starts, *tops]), metric, CLIMB_STEPS, TOLERANCE)
    order = np.argsort(-ends.lp, kind="stable")
    left, peaks = ends.positions[order[np.isfinite(ends.lp[order])]], []
    for _ in range(MAX_CANDIDATES):
        if not len(left):
            break
        centre, shape = left[0], _diagonal_shape(joint, left[0], metric.scale)
        if (peak := _laplace(joint, centre, shape)) is not None:
            peaks.append(peak)
            shape = peak.shape
        left = left[np.linalg.norm(shape.whiten(left - centre), axis=1) > 1]
    peaks.sort(key=lambda peak: -peak.log_mass)
    kept = [x for x in peaks[:MAX_PEAKS] if x.log_mass > peaks[0].log_mass - NEGLIGIBLE_LOG_MASS]
    return tuple(kept) if len(kept) > 1 else ()


def _diagonal_shape(evaluate: Evaluate, position: np.ndarray, guess: np.ndarray) -> Metric:
    return Metric.diagonal(scales.from_gradients(lambda x: evaluate(x)[1], position, guess))


def _laplace(evaluate: Evaluate, centre: np.ndarray, shape: Metric) -> Peak | None:
    """The fit at a point, unless it is no maximum. `shape` is a diagonal one."""
    (lp,), (gradient,) = evaluate(centre[None])
    if len(centre) <= MAX_DENSE_SIZE:
        nearby = evaluate(centre + DIFFERENCE * np.diag(shape.scale))[1]
        precision = shape.whiten_gradient(gradient - nearby) / DIFFERENCE
        if not np.isfinite(precision).all():
            return None
        values, vectors = np.linalg.eigh((precision + precision.T) / 2)
        if values[0] <= 0:
            return None
        shape = Metric(shape.scale, vectors.T, values**-0.5)
    is_maximum = np.linalg.norm(shape.whiten_gradient(gradient)) < 0.1
    return Peak(centre, shape, float(lp) + shape.log_det) if is_maximum else None


def count_missed(peaks: Sequence[Peak], positions: np.ndarray) -> int:
    """How many peaks seem to hold mass, and yet have none of these rows."""
    if not peaks:
        return 0
    scores = [
        np.sum(x.shape.whiten(positions - x.centre) ** 2, axis=1) / 2 + x.shape.log_det
        for x in peaks
    ]
    visits = np.bincount(np.argmin(scores, axis=0), minlength=len(peaks))
    masses = np.exp([x.log_mass - peaks[0].log_mass for x in peaks])
    return int(np.sum((visits == 0) & (masses > MIN_MISSED_MASS * masses.sum())))


class PackedPeaks(NamedTuple):
    """Peaks as the kernel takes them, in shapes that do not depend on their number."""

    number: Any
    centres: Any
    log_dets: Any
    shapes: Any
    inverses: Any  # transposed

    @classmethod
    def of(cls, peaks: Sequence[Peak], size: int) -> PackedPeaks:
        unused = Peak(np.zeros(size), Metric.diagonal(np.ones(size)), 0.0)
        centres, shapes, _ = zip(*peaks, *[unused] * (MAX_PEAKS - len(peaks)))
        inverses = [Metric(1 / x.scale, x.directions, 1 / x.stretch) for x in shapes]
        rank = size * (size <= MAX_DENSE_SIZE)
        packed = (np.array([metrics.pack(x, rank) for x in each]) for each in (shapes, inverses))
        return cls(len(peaks), np.array(centres), np.array([x.log_det for x in shapes]), *packed)


def jump(
    log_density: Callable[[Array], Array], peaks: PackedPeaks, position: Array, uniforms: Array
) -> Array:
    """A Metropolis step to the same place in another peak, which takes two uniform numbers.

    The jump back must lead here, so the new point must belong to the peak that was aimed at.
    """

    def assign(x: Array) -> tuple[Array, Array]:
        """The peak whose normal is highest at x, and x in its whitened coordinates."""

        def compare(k: Array, best: tuple[Array, ...]) -> tuple[Array, ...]:
            z = metrics.multiply(
                read(peaks.inverses, k), x - read(peaks.centres, k), transpose=True
            )
            score = z @ z / 2 + read(peaks.log_dets, k)
            return choose((k == 0) | (score < best[0]), (score, k, z), best)

        return lax.fori_loop(0, peaks.number, compare, (jnp.zeros(()), jnp.zeros((), int), x))[1:]

    here, z = assign(position)
    there = (here + 1 + (uniforms[0] * (peaks.number - 1)).astype(int)) % peaks.number
    proposal = read(peaks.centres, there) + metrics.multiply(read(peaks.shapes, there), z)
    lp = lax.map(log_density, jnp.stack([position, proposal]))
    log_ratio = lp[1] - lp[0] + read(peaks.log_dets, there) - read(peaks.log_dets, here)
    is_accepted = (jnp.log(uniforms[1]) < log_ratio) & (assign(proposal)[0] == there)
    return jnp.where(is_accepted & jnp.isfinite(lp[1]), proposal, position)
