"""The No-U-Turn trajectory as a state machine that takes one step at a time.

This is multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017, appendix A), with its
recursion replaced by a binary counter: the point numbered n closes one subtree for each trailing
1 bit of n, and a stack holds the finished subtree, if any, that waits at each level. The whole
trajectory is just the subtree at the top level.

A step is one leapfrog step, or tick, unless `halving` divides it. A `Tree` is complete between any
two steps, so the work can stop there and go on later.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels.halving import IRREVERSIBLE, take_step
from probgraph.inference.mcmc.kernels.hamiltonian import (
    FOR_CANDIDATE,
    FOR_PROPOSAL,
    FOR_SIDE,
    GROWING,
    MAX_ENERGY_ERROR,
    Candidate,
    Dynamics,
    PhasePoint,
    choose,
    energy_error,
    outcome_of,
    total_energy,
)
from probgraph.inference.traced import read, write

MAX_LOG_WEIGHT = 650.0  # keeps sums of weights finite while a chain falls in from far out


class TreeScalars(NamedTuple):
    """The scalars of a tree. Weights are exp(first energy - energy), summed over points."""

    outcome: Any
    steps: Any  # each of which added a point
    extra_steps: Any  # the other leapfrog steps, which went into halving
    depth: Any  # doublings completed
    flipped: Any  # 1 if the previous doubling grew the other end
    step: Any  # the step size, negative when the tip runs back in time
    first_energy: Any
    tip_energy: Any
    tail_energy: Any
    old_weight: Any  # of the completed doublings
    new_weight: Any  # of the half being built
    acceptance: Any  # the sum over steps of min(1, weight)
    max_energy_error: Any


class Tree(NamedTuple):
    """A trajectory in progress."""

    proposal: Candidate  # chosen from the completed doublings
    candidate: Candidate  # chosen from the half being built
    tip: PhasePoint  # the end that grows
    tail: PhasePoint
    scalars: TreeScalars
    stack: Array  # (max depth + 2, 3 size): first momentum, last momentum, sum of momenta


def start_tree(tree: Tree, momentum: Array, step_size: Array) -> Tree:
    """Start a new tree at the last one's proposal. A tree that is still growing is left alone."""
    is_new = tree.scalars.outcome != GROWING
    proposal = tree.proposal._replace(energy=total_energy(tree.proposal.lp, momentum))
    root = PhasePoint(proposal.position, proposal.gradient, momentum)
    scalars = TreeScalars(
        outcome=np.int64(GROWING),
        steps=np.int64(0),
        extra_steps=np.int64(0),
        depth=np.int64(0),
        flipped=np.int64(0),
        step=step_size,
        first_energy=proposal.energy,
        tip_energy=proposal.energy,
        tail_energy=proposal.energy,
        old_weight=np.float64(1),
        new_weight=np.float64(0),
        acceptance=np.float64(0),
        max_energy_error=np.float64(0),
    )
    # Writing to the unused top level is cheaper than a branch around the write.
    level = lax.select(is_new, 0, len(tree.stack) - 1)
    return tree._replace(
        proposal=proposal._replace(energy=choose(is_new, proposal.energy, tree.proposal.energy)),
        tip=choose(is_new, root, tree.tip),
        tail=choose(is_new, root, tree.tail),
        scalars=choose(is_new, scalars, tree.scalars),
        stack=write(tree.stack, level, momentum, momentum, momentum),
    )


def grow(
    tree: Tree, dynamics: Dynamics, max_depth: Array, uniforms: Array, tick: Array, limit: Array
) -> tuple[Array, Tree]:
    """Step until the tree ends or `tick`, the next row of `uniforms`, reaches `limit`.

    A step reads one row, and skips one more for each extra gradient, so it may overshoot.
    """

    def uniform(tick: Array, column: int) -> Array:
        return lax.index_in_dim(read(uniforms, tick), column, keepdims=False)

    def growing(state: tuple[Any, ...]) -> Array:
        tick, tree, *_ = state
        return (tree.scalars.outcome == GROWING) & (tick < limit)

    def one_step(state: tuple[Array, Tree, Array]) -> tuple[Array, Tree, Array]:
        tick, tree, _ = state
        grown = _add_point(tree, dynamics, max_depth, uniform(tick, FOR_CANDIDATE))
        return tick + 1 + grown.scalars.extra_steps - tree.scalars.extra_steps, grown, tick

    def one_half(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        tick, tree = state
        depth = tree.scalars.depth
        tree = _open_half(tree, uniform(tick, FOR_SIDE))
        tick, tree, last = lax.while_loop(
            lambda state: growing(state) & (state[1].scalars.depth == depth),
            one_step,
            (tick, tree, tick),
        )
        return tick, _close_half(tree, tree.scalars.depth > depth, uniform(last, FOR_PROPOSAL))

    return lax.while_loop(growing, one_half, (tick, tree))


def _open_half(tree: Tree, uniform: Array) -> Tree:
    """If a doubling is due, toss a coin for the end that it extends."""
    scalars = tree.scalars
    due = scalars.steps + 1 == 1 << scalars.depth
    flips = due & (uniform < 0.5)
    scalars = scalars._replace(
        flipped=lax.select(due, flips.astype(int), scalars.flipped),
        step=lax.select(flips, -scalars.step, scalars.step),
        new_weight=lax.select(due, 0.0, scalars.new_weight),
    )
    ends = (tree.tip, scalars.tip_energy), (tree.tail, scalars.tail_energy)
    (tip, tip_energy), (tail, tail_energy) = choose(flips, ends[::-1], ends)
    scalars = scalars._replace(tip_energy=tip_energy, tail_energy=tail_energy)
    return tree._replace(tip=tip, tail=tail, scalars=scalars)


def _add_point(tree: Tree, dynamics: Dynamics, max_depth: Array, uniform: Array) -> Tree:
    """Take a step. Each point of a half becomes its candidate in proportion to its weight."""
    scalars = tree.scalars
    step = take_step(tree.tip, scalars.tip_energy, scalars.step, dynamics)
    tip, is_dropped = step.anchor, step.stage == IRREVERSIBLE
    point = Candidate(tip.position, tip.gradient, step.lp, step.energy)
    error = energy_error(point.energy, scalars.first_energy)
    diverged = error > MAX_ENERGY_ERROR
    weight = lax.exp(lax.min(-error, MAX_LOG_WEIGHT))
    new_weight = scalars.new_weight + weight
    candidate = choose(uniform * new_weight < weight, point, tree.candidate)

    scalars = scalars._replace(steps=scalars.steps + 1)
    stack, level, turned = _merge_subtrees(tree.stack, tip.momentum, scalars)
    depth = scalars.depth + ((level > scalars.depth) & ~diverged & ~is_dropped).astype(int)
    scalars = scalars._replace(
        outcome=outcome_of(diverged, turned | is_dropped, depth == max_depth),
        extra_steps=scalars.extra_steps + step.total - 1,
        tip_energy=step.energy,
        depth=depth,
        new_weight=new_weight,
        acceptance=scalars.acceptance + lax.min(weight, 1.0),
        max_energy_error=lax.max(scalars.max_energy_error, error),
    )
    return tree._replace(candidate=candidate, tip=tip, scalars=scalars, stack=stack)


def _close_half(tree: Tree, doubled: Array, uniform: Array) -> Tree:
    """If a half was completed, choose between the halves, with a bias towards the new one."""
    old, new = tree.scalars.old_weight, tree.scalars.new_weight
    return tree._replace(
        proposal=choose(doubled & (uniform * old < new), tree.candidate, tree.proposal),
        scalars=tree.scalars._replace(old_weight=lax.select(doubled, old + new, old)),
    )


def _merge_subtrees(stack: Array, last: Array, scalars: TreeScalars) -> tuple[Array, Array, Array]:
    """Merge every subtree that ends at the newest point, whose momentum is `last`.

    Each merge looks for a U-turn across the whole, and across each half extended by the nearest
    point of the other. Returns the stack, the level reached, and whether there was one.
    """

    def unfinished(state: tuple[Array, ...]) -> Array:
        level, turned, _, _ = state
        return ((scalars.steps >> level) & 1 == 1) & ~turned

    def merge(state: tuple[Array, ...]) -> tuple[Array, ...]:
        level, _, first, total = state
        # The old trajectory is stored as it last grew, which may be away from the new half.
        flip = lax.select(level == scalars.depth, scalars.flipped, 0)
        rows, row = lax.reshape(stack, (3 * len(stack), len(last))), 3 * level
        far, near, older = read(rows, row + flip), read(rows, row + 1 - flip), read(rows, row + 2)
        whole = older + total
        spans = (far, last, whole), (far, first, older + first), (near, last, near + total)
        return level + 1, makes_u_turn(*spans), far, whole

    start: tuple[Any, ...] = (np.int64(0), np.False_, last, last)
    level, turned, first, total = lax.while_loop(unfinished, merge, start)
    return write(stack, level, first, last, total), level, turned


def makes_u_turn(*spans: tuple[Array, Array, Array]) -> Array:
    """Whether, in any (momentum at one end, at the other, sum of momenta), an end opposes the sum.

    The vectors lie along the last axis.
    """
    products = [end * total for *ends, total in spans for end in ends]
    # A single reduction takes all the dot products in one pass.
    zeros, axes = [np.zeros((), products[0].dtype)] * len(products), (products[0].ndim - 1,)
    dots = lax.reduce(products, zeros, lambda xs, ys: list(map(lax.add, xs, ys)), axes)
    return reduce(lax.min, dots) <= 0
