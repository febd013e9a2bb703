"""Static HMC (Neal 2011): a trajectory whose length is chosen first, then a Metropolis test.

It stands in for `tree.grow`, and keeps its state in a `Tree`, so the kernel serves for both.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels import nuts as trees
from probgraph.inference.mcmc.kernels.nuts import Dynamics, Sample, Tree, choose
from probgraph.inference.traced import read

# A unit normal forgets its start after a time of pi / 2. A fixed time could resonate.
SHORTEST_TIME, LONGEST_TIME = 1.0, 3.0


@dataclass(frozen=True)
class StaticTrajectory:
    """Takes `steps` leapfrog steps, or if that is None, enough to last a random time.

    `Tally.depth` holds the number of steps planned.
    """

    steps: int | None

    def __call__(
        self,
        tree: Tree,
        dynamics: Dynamics,
        max_depth: Array,
        uniforms: Array,
        tick: Array,
        limit: Array,
    ) -> tuple[Array, Tree]:
        most = (1 << max_depth) - 1
        wanted = self._length(read(uniforms, tick)[trees.FOR_SIDE], tree.tally.step)
        planned = lax.select(tree.tally.steps == 0, wanted, tree.tally.depth)
        tree = tree._replace(tally=tree.tally._replace(depth=planned))

        def growing(state: tuple[Array, Tree]) -> Array:
            tick, tree = state
            return (tree.tally.outcome == trees.GROWING) & (tick < limit)

        def one_tick(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
            tick, tree = state
            return tick + 1, _step(tree, dynamics, most, read(uniforms, tick)[trees.FOR_PROPOSAL])

        return lax.while_loop(growing, one_tick, (tick, tree))

    def _length(self, uniform: Array, step_size: Array) -> Array:
        if self.steps is not None:
            return lax.full((), self.steps, int)
        time = SHORTEST_TIME + (LONGEST_TIME - SHORTEST_TIME) * uniform
        return lax.clamp(1.0, lax.round(time / step_size), 2.0**31).astype(int)


def _step(tree: Tree, dynamics: Dynamics, most: Array, uniform: Array) -> Tree:
    """Take a step, and if it is the last, accept it with probability min(1, exp(-error))."""
    tally = tree.tally
    tip, lp = trees.leapfrog(tree.tip, tally.step, dynamics)
    energy = trees.total_energy(lp, tip.momentum)
    error = lax.select(lax.is_finite(energy), energy - tally.first_energy, np.inf)
    acceptance, steps = lax.exp(lax.min(-error, 0.0)), tally.steps + 1

    outcome = lax.select(steps == most, trees.FULL, trees.GROWING)
    outcome = lax.select(steps == tally.depth, trees.TURNED, outcome)
    outcome = lax.select(error > trees.MAX_ENERGY_ERROR, trees.DIVERGED, outcome)
    accepted = (outcome != trees.GROWING) & (uniform < acceptance)
    tally = tally._replace(
        outcome=outcome,
        steps=steps,
        acceptance=acceptance * steps.astype(float),  # the kernel divides by the steps
        worst_error=lax.max(tally.worst_error, error),
    )
    proposal = choose(accepted, Sample(tip.position, tip.force, lp, energy), tree.proposal)
    return tree._replace(proposal=proposal, tip=tip, tally=tally)
