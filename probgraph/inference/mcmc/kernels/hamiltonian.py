"""What all Hamiltonian kernels share: the leapfrog integrator, the step size and a draw's record.

Momenta are in the whitened coordinates z of the metric, where the mass matrix is the identity.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax

T = TypeVar("T")

MAX_ENERGY_ERROR = 1000.0  # beyond this, a step is a divergence
STEP_SIZE_GAIN = 2.0

NOT_STARTED, GROWING, FINISHED, DIVERGED, AT_MAX_DEPTH = range(5)  # the outcomes of a trajectory
FOR_SIDE, FOR_CANDIDATE, FOR_PROPOSAL, FOR_JITTER = range(4)  # the uses of a step's uniforms


class PhasePoint(NamedTuple):
    """A position and a momentum, such as one end of a trajectory."""

    position: Array
    gradient: Array  # of the log density, with respect to z
    momentum: Array


class Candidate(NamedTuple):
    """A point of a trajectory that may become the draw."""

    position: Array
    gradient: Array
    lp: Array
    energy: Array


class Dynamics(NamedTuple):
    """What the integrator needs to know of the target and the metric."""

    velocity: Callable[[Array], Array]  # momentum -> dx/dt
    lp_and_gradient: Callable[[Array], tuple[Array, Array]]  # of a position
    tolerance: Any = np.inf  # the range of energy beyond which NUTS halves a step


class DrawStats(NamedTuple):
    """The columns that follow the position and the gradient in the record of a draw."""

    lp: Any
    energy: Any
    acceptance_rate: Any
    step_size: Any
    n_steps: Any
    max_energy_error: Any
    outcome: Any
    extra_steps: Any = 0.0  # those of `n_steps` that went into halving, and added no point

    @classmethod
    def of(cls, table: np.ndarray) -> DrawStats:
        """Views of the columns, which lie along the last axis of `table`."""
        return cls(*table.transpose(-1, *range(table.ndim - 1)))


def sample_stats(table: np.ndarray) -> dict[str, np.ndarray]:
    """A table of `DrawStats`, under the names of ArviZ's `sample_stats`."""
    stats = DrawStats.of(table)._asdict()
    outcome, points = stats.pop("outcome"), stats["n_steps"] - stats.pop("extra_steps")
    return stats | {
        "n_steps": stats["n_steps"].astype(np.int64),
        "tree_depth": np.frexp(points)[1].astype(np.int64),
        "diverging": outcome == DIVERGED,
        "reached_max_treedepth": outcome == AT_MAX_DEPTH,
    }


def leapfrog(point: PhasePoint, step: Array, dynamics: Dynamics) -> tuple[PhasePoint, Array]:
    """Take one leapfrog step. Returns the new point and its log density."""
    return finish_leapfrog(begin_leapfrog(point, step, dynamics), step, dynamics)


def begin_leapfrog(point: PhasePoint, step: Array, dynamics: Dynamics) -> PhasePoint:
    """Move the momentum by half a step and the position by a whole one. The gradient is stale."""
    momentum = point.momentum + 0.5 * step * point.gradient
    return PhasePoint(point.position + step * dynamics.velocity(momentum), point.gradient, momentum)


def finish_leapfrog(point: PhasePoint, step: Array, dynamics: Dynamics) -> tuple[PhasePoint, Array]:
    """Evaluate the new position, and move the momentum by the second half of the step."""
    lp, gradient = dynamics.lp_and_gradient(point.position)
    return PhasePoint(point.position, gradient, point.momentum + 0.5 * step * gradient), lp


def total_energy(lp: Array, momentum: Array) -> Array:
    return 0.5 * lax.dot(momentum, momentum) - lp


def candidate_at(point: PhasePoint, lp: Array) -> Candidate:
    return Candidate(point.position, point.gradient, lp, total_energy(lp, point.momentum))


def energy_error(energy: Array, first_energy: Array) -> Array:
    """The rise in energy along a trajectory, or infinity if the energy is not finite."""
    return lax.select(lax.is_finite(energy), energy - first_energy, lax.full_like(energy, np.inf))


def acceptance_probability(error: Array) -> Array:
    """min(1, exp(-error)), for an error in the energy."""
    return lax.exp(lax.min(-error, np.zeros((), error.dtype)))


def outcome_of(has_diverged: Array, has_finished: Array, is_full: Array) -> Array:
    """The outcome of a trajectory after a step. The first condition that holds decides it."""
    otherwise = lax.select(has_finished, FINISHED, lax.select(is_full, AT_MAX_DEPTH, GROWING))
    return lax.select(has_diverged, DIVERGED, otherwise)


def adapt_step_size(miss: Array, last_miss: Array, reversals: Array) -> tuple[Array, Array]:
    """The change in the log step size after a draw, and the new count of reversals.

    A miss is a draw's acceptance rate less its target. This is Robbins-Monro with Kesten's (1958)
    rule: the gain falls only when the miss changes sign, so a step size that is wrong by orders
    of magnitude is corrected at full speed.
    """
    reversals = reversals + (miss * last_miss < 0).astype(reversals.dtype)
    return STEP_SIZE_GAIN * miss / (1 + reversals), reversals


def jitter_step_size(step_size: Array, jitter: Array, uniform: Array) -> Array:
    """A step size that is uniform between 1 - `jitter` and 1 + `jitter` times the given one."""
    return step_size * (1 + jitter * (2 * uniform - 1))


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """`lax.select` for every array of a record."""
    return jax.tree.map(partial(lax.select, condition), if_true, if_false)
