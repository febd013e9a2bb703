"""Steps that are halved where the posterior is stiff (WALNUTS: Bou-Rabee et al., arXiv 2506.18746).

A step of size h becomes 2^k leapfrog steps of size h / 2^k, at the first level k = 0, 1, ... at
which the energy stays within a range of `tolerance`, or else at the last. The step can be undone
only if the same level would be chosen from its far end, so each lower level is then tried on the
way back. If one passes, the trajectory ends without this step. So the draws stay exact whatever the
tolerance is, and a step that passes at level 0 is a plain leapfrog step.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels.hamiltonian import (
    Dynamics,
    PhasePoint,
    choose,
    leapfrog,
    total_energy,
)

# A tuned step rarely exceeds this. At the paper's 0.5, many trajectories would end early.
TOLERANCE = 4.0
MAX_LEVEL = 6  # a wall or a jump in the density fails every level, at twice the cost each time

FORWARD, BACKWARD, REVERSIBLE, IRREVERSIBLE = map(np.int32, range(4))  # the stages of a step


class Halving(NamedTuple):
    """A step in progress. Each attempt sets out from the anchor: its start, and then its end."""

    stage: Any
    level: Any
    count: Any  # type: ignore[assignment]  # of this attempt's leapfrog steps
    total: Any  # of all attempts' leapfrog steps
    anchor: PhasePoint
    lp: Any  # at the anchor
    energy: Any  # likewise
    lowest: Any  # energy in this attempt
    highest: Any

    @classmethod
    def at(cls, point: PhasePoint, energy: Array) -> Halving:
        zero = np.int32(0)
        return cls(FORWARD, zero, zero, zero, point, energy, energy, energy, energy)

    @property
    def is_running(self) -> Array:
        return self.stage < REVERSIBLE

    def leapfrog_size(self, step: Array) -> Array:
        """The size of the next leapfrog step, as part of a whole `step`."""
        parts = 1 << self.level
        return step / lax.select(self.stage == BACKWARD, -parts, parts).astype(step.dtype)

    def advance(self, point: PhasePoint, lp: Array, tolerance: Array) -> tuple[Halving, PhasePoint]:
        """Take in the result of a leapfrog step. Also returns the point from which to go on."""
        energy = total_energy(lp, point.momentum)
        is_finite, is_forward = lax.is_finite(energy), self.stage == FORWARD
        highest = lax.select(is_finite, lax.max(self.highest, energy), lax.full_like(lp, np.inf))
        lowest = lax.select(is_finite, lax.min(self.lowest, energy), self.lowest)
        has_failed = (highest - lowest > tolerance) & (self.level < MAX_LEVEL)
        has_passed = ~has_failed & ((self.count + 1 == 1 << self.level) | ~is_finite)
        # Without the barrier, XLA compiles both tests again into each of their many uses.
        has_failed, has_passed = lax.optimization_barrier((has_failed, has_passed))
        has_ended = has_failed | has_passed

        level = self.level + lax.select(is_forward & has_failed, *map(np.int32, (1, -1)))
        stage = lax.select(is_forward & has_failed, FORWARD, BACKWARD)
        stage = lax.select((level < 0) | (has_passed & ~is_finite), REVERSIBLE, stage)
        stage = lax.select(has_passed & ~is_forward, IRREVERSIBLE, stage)
        anchor, lp, energy = choose(
            is_forward & has_passed, (point, lp, energy), (self.anchor, self.lp, self.energy)
        )
        stage, level, count, lowest, highest, point = choose(
            has_ended,
            (stage, level, np.int32(0), energy, energy, anchor),
            (self.stage, self.level, self.count + 1, lowest, highest, point),
        )
        total = self.total + 1
        return Halving(stage, level, count, total, anchor, lp, energy, lowest, highest), point


def take_step(start: PhasePoint, energy: Array, step: Array, dynamics: Dynamics) -> Halving:
    """Take a whole step from a point of this energy. It ends at the result's anchor."""

    def one_leapfrog(state: tuple[Halving, PhasePoint]) -> tuple[Halving, PhasePoint]:
        halving, point = state
        return halving.advance(
            *leapfrog(point, halving.leapfrog_size(step), dynamics), dynamics.tolerance
        )

    first = Halving.at(start, energy), start
    return lax.while_loop(lambda state: state[0].is_running, one_leapfrog, first)[0]
