"""Asynchronous NUTS and HMC: in each tick, every vectorized chain takes one leapfrog step.

A chain whose trajectory ends records its draw and starts the next in the same tick, so none waits
for another. Chains exchange nothing, so each device runs its own loop.

The algorithms are those of `nuts` and `hmc`, with masks in place of their loops and indexing, so
that chains at different points of different trees all do the same arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels.halving import IRREVERSIBLE, Halving
from probgraph.inference.mcmc.kernels.hamiltonian import (
    FOR_CANDIDATE,
    FOR_JITTER,
    FOR_PROPOSAL,
    FOR_SIDE,
    GROWING,
    MAX_ENERGY_ERROR,
    Candidate,
    DrawStats,
    Dynamics,
    PhasePoint,
    acceptance_probability,
    begin_leapfrog,
    candidate_at,
    choose,
    energy_error,
    finish_leapfrog,
    jitter_step_size,
    outcome_of,
    total_energy,
)
from probgraph.inference.mcmc.kernels.hmc import metropolis_step, planned_steps
from probgraph.inference.mcmc.kernels.nuts import makes_u_turn
from probgraph.inference.mcmc.kernels.vectorized import (
    Carry,
    ChainState,
    ChunkParameters,
    ChunkRecords,
    Directions,
    Evaluate,
    dynamics_of,
    empty_records,
    random_numbers,
    record_of,
)

TICKS_PER_TEST = 8  # each test of whether to go on makes a GPU wait for the host


class TrajectoryState(NamedTuple):
    """A trajectory in progress. Between ticks, the tip has moved and awaits its gradient."""

    tip: PhasePoint  # the end that grows
    step: Any  # negative when the tip runs back in time
    steps: Any  # each of which added a point
    extra_steps: Any  # the other leapfrog steps, which went into halving
    halving: Halving  # the step in progress
    first_energy: Any
    acceptance: Any  # the draw's acceptance rate so far
    max_energy_error: Any
    uniforms: Any  # for the step in progress
    tree: Any  # a `MaskedTree`, or for HMC the number of steps planned


class MaskedTree(NamedTuple):
    """The tree of a NUTS trajectory, whose points are numbered from 0 at the root.

    The last three have a row for each level k. It describes the subtree of 2^k points that waits
    there for its sibling.
    """

    candidate: Candidate
    tail: PhasePoint
    tail_energy: Any
    depth: Any
    old_weight: Any  # as logarithms, for the sake of float32
    new_weight: Any
    total: Any  # of all the momenta so far
    far: Any  # the momentum at the end away from the sibling
    near: Any
    before: Any  # the total before its first point


@dataclass(frozen=True)
class MaskedNuts:
    """Multinomial NUTS, for trees of up to so many levels."""

    levels: int

    def initial_state(self, point: Candidate) -> MaskedTree:
        vector, zero = point.position, point.lp
        rows = np.zeros((self.levels, len(vector)), vector.dtype)
        tail = PhasePoint(vector, vector, vector)
        return MaskedTree(
            candidate=point,
            tail=tail,
            tail_energy=zero,
            depth=np.int32(0),
            old_weight=zero,
            new_weight=zero,
            total=vector,
            far=rows,
            near=rows,
            before=rows,
        )

    def start(self, state: TrajectoryState) -> MaskedTree:
        tree, root = state.tree, state.tip
        depth, weight = jnp.zeros_like(tree.depth), jnp.zeros_like(tree.old_weight)
        return tree._replace(
            tail=root,
            tail_energy=state.first_energy,
            depth=depth,
            old_weight=weight,
            total=root.momentum,
        )

    def choose_direction(self, state: TrajectoryState) -> TrajectoryState:
        """If a doubling is due, toss a coin for the end that it extends."""
        tree = state.tree
        due = state.steps + 1 == 1 << tree.depth
        flips = due & (state.uniforms[FOR_SIDE] < 0.5)
        ends = (state.tip, state.halving.energy), (tree.tail, tree.tail_energy)
        (tip, energy), (tail, tail_energy) = choose(flips, ends[::-1], ends)
        top = due & (self._level == tree.depth)[:, None]
        tree = tree._replace(
            tail=tail,
            tail_energy=tail_energy,
            new_weight=jnp.where(due, -jnp.inf, tree.new_weight),
            far=jnp.where(top, tail.momentum, tree.far),
            near=jnp.where(top, tip.momentum, tree.near),
            before=jnp.where(top, 0, tree.before),
        )
        step = jnp.where(flips, -state.step, state.step)
        return state._replace(tip=tip, step=step, halving=Halving.at(tip, energy), tree=tree)

    def add_point(
        self,
        state: TrajectoryState,
        point: Candidate,
        error: Array,
        proposal: Candidate,
        max_depth: Array,
    ) -> tuple[TrajectoryState, Candidate, Array]:
        """Add the point at the tip. Returns the trajectory, the proposal and the outcome."""
        tree, log_uniforms = state.tree, jnp.log(state.uniforms)
        new_weight = jnp.logaddexp(tree.new_weight, -error)
        candidate = choose(log_uniforms[FOR_CANDIDATE] + new_weight < -error, point, tree.candidate)
        tree, turns = self._merge_subtrees(tree, state.tip.momentum, state.steps)

        diverged, is_dropped = error > MAX_ENERGY_ERROR, state.halving.stage == IRREVERSIBLE
        is_valid = ~diverged & ~is_dropped & ~jnp.any(turns & (self._level < tree.depth))
        doubled = is_valid & (state.steps + 1 == 2 << tree.depth)
        is_taken = doubled & (log_uniforms[FOR_PROPOSAL] + tree.old_weight < new_weight)
        joint_weight = jnp.logaddexp(tree.old_weight, new_weight)
        tree = tree._replace(
            candidate=candidate,
            depth=tree.depth + doubled,
            old_weight=jnp.where(doubled, joint_weight, tree.old_weight),
            new_weight=new_weight,
        )
        rate = state.acceptance + (acceptance_probability(error) - state.acceptance) / state.steps
        outcome = outcome_of(diverged, jnp.any(turns) | is_dropped, tree.depth == max_depth)
        state = state._replace(acceptance=rate, tree=tree)
        return state, choose(is_taken, candidate, proposal), outcome

    @property
    def _level(self) -> np.ndarray:
        return np.arange(self.levels, dtype=np.int32)

    def _merge_subtrees(
        self, tree: MaskedTree, last: Array, number: Array
    ) -> tuple[MaskedTree, Array]:
        """Take in the momentum of point `number`, and say at which levels it closes a U-turn.

        The newer sibling at a level is the whole of the level below, so all are checked at once.
        """
        total = tree.total + last
        whole = total - tree.before
        first, newer = (jnp.concatenate([last[None], rows[:-1]]) for rows in (tree.far, whole))
        spans = (
            (tree.far, last, whole),
            (tree.far, first, whole - newer + first),
            (tree.near, last, tree.near + newer),
        )

        width = 1 << self._level
        place = number & (2 * width - 1)  # within each pair of siblings
        opens, closes = (place == 0)[:, None], (place == width - 1)[:, None]
        tree = tree._replace(
            total=total,
            far=jnp.where(opens, last, tree.far),
            near=jnp.where(closes, last, tree.near),
            before=jnp.where(opens, tree.total, tree.before),
        )
        return tree, (place == 2 * width - 1) & makes_u_turn(*spans)


@dataclass(frozen=True)
class MaskedHmc:
    """HMC of so many steps, or if that is None, of a random time."""

    steps: int | None

    def initial_state(self, point: Candidate) -> np.int32:
        return np.int32(0)

    def start(self, state: TrajectoryState) -> Array:
        return planned_steps(self.steps, state.uniforms[FOR_SIDE], state.step).astype(jnp.int32)

    def choose_direction(self, state: TrajectoryState) -> TrajectoryState:
        return state._replace(halving=Halving.at(state.tip, state.halving.energy))

    def add_point(
        self,
        state: TrajectoryState,
        point: Candidate,
        error: Array,
        proposal: Candidate,
        max_depth: Array,
    ) -> tuple[TrajectoryState, Candidate, Array]:
        """If the point at the tip is the last, accept it with probability min(1, exp(-error))."""
        outcome, rate, is_taken = metropolis_step(
            error, state.steps, state.tree, max_depth, state.uniforms[FOR_PROPOSAL]
        )
        return state._replace(acceptance=rate), choose(is_taken, point, proposal), outcome


@dataclass(frozen=True)
class AsynchronousKernel:
    """Advances chains until they are done, the ticks run out, or one has filled its records."""

    rule: MaskedNuts | MaskedHmc

    def initial_state(self, point: Candidate) -> TrajectoryState:
        """The initial trajectory state."""
        vector, zero = point.position, point.lp
        tip, uniforms = PhasePoint(vector, vector, vector), np.zeros(4, vector.dtype)
        return TrajectoryState(
            tip=tip,
            step=zero,
            steps=np.int32(0),
            extra_steps=np.int32(0),
            halving=Halving.at(tip, zero),
            first_energy=zero,
            acceptance=zero,
            max_energy_error=zero,
            uniforms=uniforms,
            tree=self.rule.initial_state(point),
        )

    def __call__(
        self,
        evaluate: Evaluate,
        capacity: int,
        axis: str | None,
        chains: ChainState,
        parameters: ChunkParameters,
        directions: Directions,
        data: Any,
    ) -> tuple[ChainState, ChunkRecords]:
        stretch, earlier = directions.map(1), chains.draws
        tip, is_first = chains.trajectory.tip, chains.gradients[:, None] == 0
        tip = tip._replace(position=jnp.where(is_first, chains.point.position, tip.position))
        chains = chains._replace(trajectory=chains.trajectory._replace(tip=tip))

        def is_unfinished(chains: ChainState) -> Array:
            has_budget = chains.gradients < parameters.max_gradients
            return (chains.gradients == 0) | (chains.draws < parameters.max_draws) & has_budget

        def has_work(carry: Carry) -> Array:
            ticks, chains, _ = carry
            unfinished = is_unfinished(chains)
            is_blocked = unfinished & (chains.draws - earlier == capacity)
            return (ticks < parameters.max_ticks) & jnp.any(unfinished) & ~jnp.any(is_blocked)

        def one_chain(chain: ChainState, is_active: Array) -> tuple[ChainState, Array]:
            dynamics = dynamics_of(chain, stretch, evaluate, data)
            later, record = self._tick(chain, dynamics, parameters)
            return choose(is_active, later, chain), record

        def one_tick(_: Array, carry: Carry) -> Carry:
            ticks, chains, records = carry
            rows = chains.draws - earlier
            chains, record = jax.vmap(one_chain)(chains, is_unfinished(chains) & (rows < capacity))
            # The row of an unfinished draw is written too, and overwritten when the draw ends.
            index = jnp.arange(len(rows), dtype=rows.dtype), rows
            records = records.at[index].set(
                record, mode="drop", indices_are_sorted=True, unique_indices=True
            )
            return ticks + 1, chains, records

        start = jnp.int32(0), chains, empty_records(chains, capacity)
        end = lax.while_loop(
            has_work, lambda carry: lax.fori_loop(0, TICKS_PER_TEST, one_tick, carry), start
        )
        return end[1], ChunkRecords.of(end[2])

    def _tick(
        self, chain: ChainState, dynamics: Dynamics, parameters: ChunkParameters
    ) -> tuple[ChainState, Array]:
        """Finish one leapfrog step and begin the next, so a gradient is of a stored position."""
        state, is_first = chain.trajectory, chain.gradients == 0
        reached, lp = finish_leapfrog(state.tip, state.halving.leapfrog_size(state.step), dynamics)
        halving, tip = state.halving.advance(reached, lp, parameters.tolerance)
        state = state._replace(tip=tip, halving=halving)
        unfinished = state._replace(extra_steps=state.extra_steps + 1), chain.point, GROWING

        point = Candidate(tip.position, tip.gradient, halving.lp, halving.energy)
        error = energy_error(point.energy, state.first_energy)
        worst = jnp.maximum(state.max_energy_error, error)
        state = state._replace(steps=state.steps + 1, max_energy_error=worst)
        finished = self.rule.add_point(state, point, error, chain.point, parameters.max_depth)
        state, drawn, outcome = choose(halving.is_running, unfinished, finished)

        stats = DrawStats(
            lp=drawn.lp,
            energy=drawn.energy,
            acceptance_rate=state.acceptance,
            step_size=jnp.abs(state.step),
            n_steps=state.steps + state.extra_steps,
            max_energy_error=worst,
            outcome=outcome,
            extra_steps=state.extra_steps,
        )
        record = record_of(drawn, stats)
        has_ended = (outcome != GROWING) & ~is_first
        chain = chain._replace(
            step=choose(has_ended, chain.step.adapt(state.acceptance, parameters), chain.step),
            draws=chain.draws + has_ended,
            gradients=chain.gradients + 1,
            point=choose(is_first, candidate_at(reached, lp), drawn),
            trajectory=state,
        )
        return self._begin_step(chain, has_ended | is_first, dynamics, parameters), record

    def _begin_step(
        self, chain: ChainState, is_new: Array, dynamics: Dynamics, parameters: ChunkParameters
    ) -> ChainState:
        """Take the first half of a leapfrog step, which is of a new trajectory if `is_new`."""
        before = chain.trajectory
        momentum, uniforms = random_numbers(
            chain, parameters, jnp.where(is_new, 0, before.steps + before.extra_steps)
        )
        root = chain.point._replace(energy=total_energy(chain.point.lp, momentum))
        old, zero = before._replace(uniforms=uniforms), jnp.zeros_like(root.lp)
        new = old._replace(
            tip=PhasePoint(root.position, root.gradient, momentum),
            step=jitter_step_size(chain.step.size, parameters.jitter, uniforms[FOR_JITTER]),
            steps=jnp.zeros_like(old.steps),
            extra_steps=jnp.zeros_like(old.steps),
            halving=old.halving._replace(energy=root.energy),
            first_energy=root.energy,
            acceptance=zero,
            max_energy_error=zero,
        )
        new = new._replace(tree=self.rule.start(new))
        point, state = choose(is_new, (root, new), (chain.point, old))

        is_halving = before.halving.is_running & ~is_new
        state = choose(is_halving, before, self.rule.choose_direction(state))
        tip = begin_leapfrog(state.tip, state.halving.leapfrog_size(state.step), dynamics)
        return chain._replace(point=point, trajectory=state._replace(tip=tip))
