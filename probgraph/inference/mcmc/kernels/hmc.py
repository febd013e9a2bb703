"""Static HMC (Neal 2011): a trajectory whose length is chosen first, then a Metropolis test.

It takes the place of `nuts.grow` and keeps its state in a `Tree`, so one kernel serves for both.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from probgraph.inference.mcmc.kernels.hamiltonian import (
    FOR_PROPOSAL,
    FOR_SIDE,
    GROWING,
    MAX_ENERGY_ERROR,
    Dynamics,
    acceptance_probability,
    candidate_at,
    choose,
    energy_error,
    leapfrog,
    outcome_of,
)
from probgraph.inference.mcmc.kernels.nuts import Tree
from probgraph.inference.traced import read

# A unit normal forgets its start after a time of pi / 2. A fixed time could resonate.
MIN_TIME, MAX_TIME = 1.0, 3.0


@dataclass(frozen=True)
class StaticTrajectory:
    """Takes `steps` leapfrog steps, or if that is None, enough to last a random time.

    `TreeScalars.depth` holds the number of steps planned.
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
        wanted = planned_steps(self.steps, read(uniforms, tick)[FOR_SIDE], tree.scalars.step)
        planned = lax.select(tree.scalars.steps == 0, wanted, tree.scalars.depth)
        tree = tree._replace(scalars=tree.scalars._replace(depth=planned))

        def growing(state: tuple[Array, Tree]) -> Array:
            tick, tree = state
            return (tree.scalars.outcome == GROWING) & (tick < limit)

        def one_tick(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
            tick, tree = state
            return tick + 1, _step(tree, dynamics, max_depth, read(uniforms, tick)[FOR_PROPOSAL])

        return lax.while_loop(growing, one_tick, (tick, tree))


def planned_steps(steps: int | None, uniform: Array, step_size: Array) -> Array:
    """The given number of `steps`, or if that is None, enough to last a random time."""
    if steps is not None:
        return lax.full((), steps, int)
    time = MIN_TIME + (MAX_TIME - MIN_TIME) * uniform
    return jnp.clip(jnp.round(time / step_size), 1, 2**30).astype(int)


def metropolis_step(
    error: Array, steps: Array, planned: Array, max_depth: Array, uniform: Array
) -> tuple[Array, Array, Array]:
    """After so many `steps`: the outcome, the acceptance probability and whether to accept.

    Only the last point of a trajectory can be accepted.
    """
    outcome = outcome_of(error > MAX_ENERGY_ERROR, steps == planned, steps == (1 << max_depth) - 1)
    probability = acceptance_probability(error)
    return outcome, probability, (outcome != GROWING) & (uniform < probability)


def _step(tree: Tree, dynamics: Dynamics, max_depth: Array, uniform: Array) -> Tree:
    scalars = tree.scalars
    tip, lp = leapfrog(tree.tip, scalars.step, dynamics)
    point, steps = candidate_at(tip, lp), scalars.steps + 1
    error = energy_error(point.energy, scalars.first_energy)
    outcome, probability, accepted = metropolis_step(
        error, steps, scalars.depth, max_depth, uniform
    )
    scalars = scalars._replace(
        outcome=outcome,
        steps=steps,
        acceptance=probability * steps.astype(float),  # the kernel divides by the steps
        max_energy_error=lax.max(scalars.max_energy_error, error),
    )
    return tree._replace(proposal=choose(accepted, point, tree.proposal), tip=tip, scalars=scalars)
