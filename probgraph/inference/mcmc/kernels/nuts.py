"""The No-U-Turn trajectory as a state machine that takes one leapfrog step per tick.

This is multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017, appendix A), with a unit mass
matrix in the whitened coordinates z. Recursion is replaced by a binary counter: the point numbered
n closes one subtree for each trailing 1 bit of n, and a stack holds the finished subtree, if any,
that waits at each level. The whole trajectory is just the subtree at the top level.

A `Tree` is complete between any two ticks, so the work can stop there and go on later.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax

from probgraph.inference.traced import read, write

T = TypeVar("T")

MAX_ENERGY_ERROR = 1000.0  # beyond this, a step is a divergence
MAX_LOG_WEIGHT = 650.0  # keeps sums of weights finite while a chain falls in from far out

UNPLANTED, GROWING, TURNED, DIVERGED, FULL = range(5)  # what has become of a tree
FOR_SIDE, FOR_CANDIDATE, FOR_PROPOSAL, FOR_JITTER = range(4)  # the columns of the uniforms


class End(NamedTuple):
    """One end of a trajectory."""

    position: Array
    force: Array  # the gradient of the log density with respect to z
    momentum: Array


class Sample(NamedTuple):
    """A point of a trajectory that may become the draw."""

    position: Array
    force: Array
    lp: Array
    energy: Array


class Tally(NamedTuple):
    """The scalars of a tree. Weights are exp(first energy - energy), summed over points."""

    outcome: Array
    steps: Array
    depth: Array  # doublings completed
    flipped: Array  # 1 if the previous doubling grew the other end
    step: Array  # the step size, negative when the tip runs back in time
    first_energy: Array
    old_weight: Array  # of the completed doublings
    new_weight: Array  # of the half being built
    acceptance: Array  # the sum over steps of min(1, weight)
    worst_error: Array  # the largest rise in energy


class Tree(NamedTuple):
    """A trajectory in the making."""

    proposal: Sample  # chosen from the completed doublings
    candidate: Sample  # chosen from the half being built
    tip: End  # the end that grows
    tail: End
    tally: Tally
    stack: Array  # (max depth + 2, 3 size): first momentum, last momentum, sum of momenta


class Dynamics(NamedTuple):
    """What the leapfrog integrator needs to know of the target and the metric."""

    velocity: Callable[[Array], Array]  # momentum -> dx/dt
    lp_and_force: Callable[[Array], tuple[Array, Array]]  # of a position


def plant(tree: Tree, momentum: Array, step_size: Array) -> Tree:
    """Start a new tree at the last one's proposal. A tree that is still growing is left alone."""
    wanted = tree.tally.outcome != GROWING
    proposal = tree.proposal._replace(energy=total_energy(tree.proposal.lp, momentum))
    root = End(proposal.position, proposal.force, momentum)
    counts, sums = map(np.int64, (GROWING, 0, 0, 0)), map(np.float64, (1, 0, 0, 0))
    tally = Tally._make((*counts, step_size, proposal.energy, *sums))
    # Writing to the unused top level is cheaper than a branch around the write.
    level = lax.select(wanted, 0, len(tree.stack) - 1)
    return tree._replace(
        proposal=proposal._replace(energy=choose(wanted, proposal.energy, tree.proposal.energy)),
        tip=choose(wanted, root, tree.tip),
        tail=choose(wanted, root, tree.tail),
        tally=choose(wanted, tally, tree.tally),
        stack=write(tree.stack, level, momentum, momentum, momentum),
    )


def grow(
    tree: Tree, dynamics: Dynamics, max_depth: Array, uniforms: Array, tick: Array, limit: Array
) -> tuple[Array, Tree]:
    """Tick until the tree ends or `tick`, the next row of `uniforms`, reaches `limit`."""

    def uniform(tick: Array, column: int) -> Array:
        return lax.index_in_dim(read(uniforms, tick), column, keepdims=False)

    def growing(state: tuple[Array, Tree]) -> Array:
        tick, tree = state
        return (tree.tally.outcome == GROWING) & (tick < limit)

    def one_tick(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        tick, tree = state
        return tick + 1, _add_point(tree, dynamics, max_depth, uniform(tick, FOR_CANDIDATE))

    def one_half(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        tick, tree = state
        depth = tree.tally.depth
        tree = _open_half(tree, uniform(tick, FOR_SIDE))
        tick, tree = lax.while_loop(
            lambda state: growing(state) & (state[1].tally.depth == depth), one_tick, (tick, tree)
        )
        return tick, _close_half(tree, tree.tally.depth > depth, uniform(tick - 1, FOR_PROPOSAL))

    return lax.while_loop(growing, one_half, (tick, tree))


def _open_half(tree: Tree, uniform: Array) -> Tree:
    """If a doubling is due, toss a coin for the end that it extends."""
    tally = tree.tally
    due = tally.steps + 1 == 1 << tally.depth
    flips = due & (uniform < 0.5)
    tally = tally._replace(
        flipped=lax.select(due, flips.astype(int), tally.flipped),
        step=lax.select(flips, -tally.step, tally.step),
        new_weight=lax.select(due, 0.0, tally.new_weight),
    )
    tip, tail = choose(flips, (tree.tail, tree.tip), (tree.tip, tree.tail))
    return tree._replace(tip=tip, tail=tail, tally=tally)


def _add_point(tree: Tree, dynamics: Dynamics, max_depth: Array, uniform: Array) -> Tree:
    """Take a step. Each point of a half becomes its candidate in proportion to its weight."""
    tally = tree.tally
    tip, lp = leapfrog(tree.tip, tally.step, dynamics)
    energy = total_energy(lp, tip.momentum)
    error = lax.select(lax.is_finite(energy), energy - tally.first_energy, np.inf)
    diverged = error > MAX_ENERGY_ERROR
    weight = lax.exp(lax.min(-error, MAX_LOG_WEIGHT))
    new_weight = tally.new_weight + weight
    point = Sample(tip.position, tip.force, lp, energy)
    candidate = choose(uniform * new_weight < weight, point, tree.candidate)

    tally = tally._replace(steps=tally.steps + 1)
    stack, level, turned = _merge_subtrees(tree.stack, tip.momentum, tally)
    depth = tally.depth + ((level > tally.depth) & ~diverged).astype(int)
    outcome = lax.select(depth == max_depth, FULL, GROWING)
    tally = tally._replace(
        outcome=lax.select(diverged, DIVERGED, lax.select(turned, TURNED, outcome)),
        depth=depth,
        new_weight=new_weight,
        acceptance=tally.acceptance + lax.min(weight, 1.0),
        worst_error=lax.max(tally.worst_error, error),
    )
    return tree._replace(candidate=candidate, tip=tip, tally=tally, stack=stack)


def _close_half(tree: Tree, doubled: Array, uniform: Array) -> Tree:
    """If a half was completed, choose between the halves, with a bias towards the new one."""
    old, new = tree.tally.old_weight, tree.tally.new_weight
    return tree._replace(
        proposal=choose(doubled & (uniform * old < new), tree.candidate, tree.proposal),
        tally=tree.tally._replace(old_weight=lax.select(doubled, old + new, old)),
    )


def total_energy(lp: Array, momentum: Array) -> Array:
    return 0.5 * lax.dot(momentum, momentum) - lp


def leapfrog(end: End, step: Array, dynamics: Dynamics) -> tuple[End, Array]:
    half_step = 0.5 * step
    momentum = end.momentum + half_step * end.force
    position = end.position + step * dynamics.velocity(momentum)
    lp, force = dynamics.lp_and_force(position)
    return End(position, force, momentum + half_step * force), lp


def _merge_subtrees(stack: Array, last: Array, tally: Tally) -> tuple[Array, Array, Array]:
    """Merge every subtree that ends at the newest point, whose momentum is `last`.

    Each merge looks for a U-turn across the whole, and across each half extended by the nearest
    point of the other. Returns the stack, the level reached, and whether there was one.
    """

    def unfinished(state: tuple[Array, ...]) -> Array:
        level, turned, _, _ = state
        return ((tally.steps >> level) & 1 == 1) & ~turned

    def merge(state: tuple[Array, ...]) -> tuple[Array, ...]:
        level, _, first, total = state
        # The old trajectory is stored as it last grew, which may be away from the new half.
        flip = lax.select(level == tally.depth, tally.flipped, 0)
        rows, row = lax.reshape(stack, (3 * len(stack), len(last))), 3 * level
        far, near, older = read(rows, row + flip), read(rows, row + 1 - flip), read(rows, row + 2)
        whole = older + total
        turned = _turns((far, last, whole), (far, first, older + first), (near, last, near + total))
        return level + 1, turned, far, whole

    start: tuple[Any, ...] = (np.int64(0), np.False_, last, last)
    level, turned, first, total = lax.while_loop(unfinished, merge, start)
    return write(stack, level, first, last, total), level, turned


def _turns(*stretches: tuple[Array, Array, Array]) -> Array:
    """Whether, in any (one end, other end, sum of momenta), an end moves against the sum."""
    products = [end * total for *ends, total in stretches for end in ends]
    # A single reduction takes all the dot products in one pass.
    zeros = [np.float64(0)] * len(products)
    dots = lax.reduce(products, zeros, lambda xs, ys: list(map(lax.add, xs, ys)), (0,))
    return reduce(lax.min, dots) <= 0.0


def choose(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(partial(lax.select, condition), if_true, if_false)
