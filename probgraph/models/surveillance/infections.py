"""A smooth curve of daily infections, in coordinates that a sampler can cross in a few steps."""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.ppl import Model

MEMORY, MOMENTUM = 100, 10  # the days over which log R, and its trend, are forgotten
TYPICAL_NOISE = 0.15


def log_r_covariance(days: np.ndarray) -> np.ndarray:
    """The prior covariance of log R on the given days, for a volatility of 1.

    It is the sum of a constant, a random walk that slowly reverts, and a smooth Matérn process.
    """
    apart = abs(days - days[:, None])
    smooth = MOMENTUM**2 * (1 + apart / MOMENTUM) * np.exp(-apart / MOMENTUM)
    return 20**2 + MEMORY / 2 * np.exp(-apart / MEMORY) + smooth / 10


def lagged_sums(x: Node, weights: np.ndarray, periods: int, every: int) -> Node:
    """Σ weights[s] x[place, t - s], for `periods` days t that are `every` apart and end with x's.

    The days are cut into blocks as long as the weights, so that this is two matrix products.
    """
    places, per_block = x.shape[0], -(-len(weights) // every)
    length, blocks = per_block * every, -(-periods // per_block)
    x = pg.concatenate([pg.zeros((places, 2 * length)), x], 1)[:, -(blocks + 1) * length :]
    x = pg.reshape(x, (places, blocks + 1, length))
    lags = length + every * np.arange(1, per_block + 1) - 1 - np.arange(2 * length)[:, None]
    band = np.pad(weights, (0, 3 * length))[lags]  # a negative lag reads the padding
    sums = x[:, :-1] @ band[:length] + x[:, 1:] @ band[length:]
    return pg.reshape(sums, (places, blocks * per_block))[:, -periods:]


def log_infections(
    m: Model,
    counts: np.ndarray,
    every: int,
    reporting: np.ndarray,
    generation_time: np.ndarray,
    volatility: Node,
    noise: Node,
) -> Node:
    """Declare log infections, of shape (place, day), from well before the first count to the last.

    They are a quadratic spline. Its prior is that of log R, carried over by the renewal equation's
    first-order solution, log I[t] ≈ level + log R[t] / 2 + Σ_{s ≤ t} log R[s] / mean generation.

    Counts fix the curve's broad shape and say nothing of its detail, so neither a centred nor a
    non-centred form samples well. But log counts are nearly linear in the coefficients. So these
    are rotated to the axes of that linear model's posterior, and the latent `shape` counts its
    standard deviations along each. This changes coordinates, and leaves the distribution alone.

    Args:
        m: The model, with the dimension "place".
        counts: (place, period), with NaN for gaps.
        every: The days in a period.
        reporting: What an infection adds to the count of a period that ends 0, 1, … days later.
        generation_time: Its probabilities by day.
        volatility: (place,): the scale of a day's change in log R.
        noise: (place,): the counts' coefficient of variation, beyond Poisson's.
    """
    periods, spacing = counts.shape[1], min(max(every, 3), 7)
    pieces = -(-(periods * every + len(reporting) + len(generation_time)) // spacing)
    share = np.arange(1, spacing + 1) / spacing
    spline = np.array([(1 - share) ** 2 / 2, 0.5 + share * (1 - share), share**2 / 2])

    design = np.zeros((periods, pieces + 2))  # log counts by coefficient, to first order
    for lag, weight in enumerate(reporting / reporting.sum()):
        piece, day = np.divmod(pieces * spacing - 1 - lag - every * np.arange(periods), spacing)
        for k in range(3):
            design[periods - 1 - np.arange(periods), piece + k] += weight * spline[k, day]
    mean_generation = generation_time @ np.arange(len(generation_time))
    log_r = np.linalg.cholesky(log_r_covariance(spacing * np.arange(pieces + 1.0)))
    root = np.cumsum(np.pad(log_r, ((1, 0), (0, 0))), 0) * spacing / mean_generation
    ends = np.pad(log_r, ((1, 1), (0, 0)), "edge")
    root += (ends[1:] + ends[:-1]) / 4

    lead_in = len(generation_time) // spacing + 1
    parts = zip(*(_principal_axes(y, design, root, lead_in) for y in counts))
    names = ("axes", "information", "evidence", "typical_count")
    axes, information, evidence, typical = (m.data(n, np.array(x)) for n, x in zip(names, parts))
    level = m.latent("level", dist.Normal(0, 2), dims="place") + pg.log(typical / reporting.sum())
    shape = m.latent("shape", dist.Flat(), shape=(len(counts), pieces + 1), dims=("place", None))

    weight = ((TYPICAL_NOISE**2 + 1 / typical) / (noise**2 + 1 / typical))[:, None]
    variance = 1 / (volatility[:, None] ** -2 + weight * information)
    along = variance * weight * evidence + pg.sqrt(variance) * shape
    prior = dist.Normal(0, volatility[:, None]).log_prob(along) + pg.log(variance) / 2
    m.factor("smoothness", prior.sum())
    knots = level[:, None] + pg.sum(axes * along[:, None, :], -1)
    curve = sum(knots[:, k : k + pieces, None] * spline[k] for k in range(3))
    return pg.reshape(curve, (len(counts), pieces * spacing))


def _principal_axes(
    counts: np.ndarray, design: np.ndarray, root: np.ndarray, lead_in: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Rotate `root`, a square root of the coefficients' prior covariance, for one place's counts.

    The curve is held level until `lead_in` knots before the first count, where it could overflow.

    Returns:
        The new root, centred; the counts' precision along each of its columns, and that times
        their estimate; and the typical count.
    """
    size = np.nan_to_num(counts) + 0.5
    weights = np.isfinite(counts) / (TYPICAL_NOISE**2 + 1 / size)
    start = np.argmax(design[np.argmax(weights > 0)] > 0) - lead_in
    root = root[np.maximum(np.arange(len(root)), start)]
    root = root - weights @ design @ root / weights.sum()
    typical = np.exp(np.average(np.log(size), weights=weights))
    effects = design @ root
    information, rotation = np.linalg.eigh(effects.T @ (weights[:, None] * effects))
    evidence = (weights * np.log(size / typical)) @ effects @ rotation
    return root @ rotation, np.maximum(information, 0), evidence, typical
