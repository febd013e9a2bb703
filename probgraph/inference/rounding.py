"""Whether float32 is too coarse for a model's acceptance step.

With an error e(x) in the log density, a chain samples p(x) exp(e(x)). A constant error is harmless.
If e has the standard deviation s, the error of an energy difference has d = s √2, even a perfect
integrator is accepted at the rate 2 Φ(-d / 2), and a mean moves by up to s posterior deviations.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from probgraph.core.runtime import devices, xla
from probgraph.inference.placement import distribute_data
from probgraph.inference.target import Target, TargetData, target_of
from probgraph.ppl.density.joint import Density

# At this d, rounding rejects 4% of proposals and moves a mean by up to 0.07 deviations, which is
# the Monte Carlo error of 200 independent draws.
MAX_ERROR = 0.1
POINTS, BATCH_SIZE = 64, 8


def rounding_warning(
    density: Density, positions: np.ndarray, centring: np.ndarray, mesh: Mesh | None = None
) -> str | None:
    """A message if `rounding_error` is large enough to spoil the draws."""
    error = rounding_error(density, positions, centring, mesh)
    if error <= MAX_ERROR:
        return None
    remedy = 'Use dtype="float64". Centring and scaling the data may also help.'
    if not math.isfinite(error):
        return f"In float32 the log density is not finite at points where it should be. {remedy}"
    return (
        f"In float32, differences of the log density are wrong by about {error:.2g}, and more than "
        f"{MAX_ERROR} spoils the acceptance step. Rounding alone would reject "
        f"{math.erf(error / 8**0.5):.0%} of proposals, and the draws may be biased. {remedy}"
    )


def rounding_error(
    density: Density, positions: np.ndarray, centring: np.ndarray, mesh: Mesh | None = None
) -> float:
    """The root mean square error of float32 in the difference of two positions' log densities.

    Args:
        density: The model's density.
        positions: (chains, draws, size) or (chains, size), of which a sample is used. Far from the
            posterior, as at the start of warm-up, the density and so its error are larger.
        centring: The centring that they are in, for all the chains or with a row for each.
        mesh: Devices among which to divide the data. Each of their processes must then call this.
    """
    positions = np.asarray(positions)
    if not positions.size:
        return 0.0
    positions = positions.reshape(len(positions), -1, positions.shape[-1])
    chains, draws = positions.shape[:2]
    rng = np.random.default_rng(0)
    picked = np.resize(rng.choice(chains * draws, min(POINTS, chains * draws), False), POINTS)
    points = positions[picked // draws, picked % draws].astype(np.float32)
    centrings = np.broadcast_to(centring, (chains, density.centring.size))[picked // draws]
    centrings = centrings.astype(np.float32)
    # A position is rounded too, so it stands for any point within half a unit in its last place.
    meant = points + np.spacing(points) * rng.uniform(-0.5, 0.5, points.shape)

    single = _values(target_of(density, False, "float32"), points, centrings, mesh)
    double = _values(target_of(density, False), meant, centrings.astype(float), mesh)
    errors = single[np.isfinite(double)] - double[np.isfinite(double)]
    if not np.isfinite(errors).all():
        return math.inf
    return math.sqrt(2 * errors.var(ddof=1)) if len(errors) > 1 else 0.0


def _values(
    target: Target, points: np.ndarray, centrings: np.ndarray, mesh: Mesh | None
) -> np.ndarray:
    """The log densities in batches, as the sampler computes them, since that sets a sum's order."""

    def values(points: Any, centrings: Any, arrays: Any) -> Any:
        def value(row: Any) -> Any:
            point, centring = row
            return target.evaluate(point, TargetData(centring, arrays))[0]

        return jax.lax.map(value, (points, centrings), batch_size=BATCH_SIZE)

    with xla.double_precision():
        rows = points, centrings
        if mesh is not None:
            target, rows = (
                distribute_data(target, mesh, divide=True),
                devices.to_devices(rows, mesh),
            )
        arguments = (*rows, target.data.arrays)
        found = xla.compile_function(values, *arguments)(*arguments)
    return devices.to_host(found).astype(float)
