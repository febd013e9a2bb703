"""When one lane's trajectory ends, and which of its points is drawn.

These are the algorithms of `tree` and `static`, with masks in place of their loops and indexing,
so that lanes at different points of different trees all do the same arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels import nuts as trees
from probgraph.inference.mcmc.kernels.hmc import LONGEST_TIME, SHORTEST_TIME
from probgraph.inference.mcmc.kernels.nuts import End, Sample, choose


class Flight(NamedTuple):
    """A trajectory in progress. Between ticks, the tip has moved and awaits its gradient."""

    tip: End
    step: Any  # negative when the tip runs back in time
    steps: Any
    first_energy: Any
    acceptance: Any  # the draw's acceptance rate so far
    worst_error: Any
    uniforms: Any  # for the step in progress
    own: Any  # whatever else its rule needs


class Doubling(NamedTuple):
    """The tree of a NUTS trajectory, whose points are numbered from 0 at the root.

    The last three have a row for each level k. It describes the subtree of 2^k points that waits
    there for its sibling.
    """

    candidate: Sample
    tail: End
    depth: Any
    old_weight: Any  # as logarithms, for the sake of float32
    new_weight: Any
    total: Any  # of all the momenta so far
    far: Any  # the momentum at the end away from the sibling
    near: Any
    before: Any  # the total before its first point


@dataclass(frozen=True)
class NoUTurn:
    """Multinomial NUTS, for trees of up to so many levels."""

    levels: int

    def blank(self, point: Sample) -> Doubling:
        vector, zero = point.position, point.lp
        rows = np.zeros((self.levels, len(vector)), vector.dtype)
        tail = End(vector, vector, vector)
        return Doubling(point, tail, np.int32(0), zero, zero, vector, rows, rows, rows)

    def planted(self, flight: Flight) -> Doubling:
        tree, root = flight.own, flight.tip
        depth, weight = jnp.zeros_like(tree.depth), jnp.zeros_like(tree.old_weight)
        return tree._replace(tail=root, depth=depth, old_weight=weight, total=root.momentum)

    def steered(self, flight: Flight) -> Flight:
        """If a doubling is due, toss a coin for the end that it extends."""
        tree = flight.own
        due = flight.steps + 1 == 1 << tree.depth
        flips = due & (flight.uniforms[trees.FOR_SIDE] < 0.5)
        tip, tail = choose(flips, (tree.tail, flight.tip), (flight.tip, tree.tail))
        top = due & (self._level == tree.depth)[:, None]
        tree = tree._replace(
            tail=tail,
            new_weight=jnp.where(due, -jnp.inf, tree.new_weight),
            far=jnp.where(top, tail.momentum, tree.far),
            near=jnp.where(top, tip.momentum, tree.near),
            before=jnp.where(top, 0, tree.before),
        )
        return flight._replace(tip=tip, step=jnp.where(flips, -flight.step, flight.step), own=tree)

    def judged(
        self, flight: Flight, point: Sample, error: Array, proposal: Sample, max_depth: Array
    ) -> tuple[Flight, Sample, Array]:
        """Add the point at the tip. Returns the flight, the proposal and the outcome."""
        tree, luck = flight.own, jnp.log(flight.uniforms)
        new_weight = jnp.logaddexp(tree.new_weight, -error)
        candidate = choose(luck[trees.FOR_CANDIDATE] + new_weight < -error, point, tree.candidate)
        tree, turns = self._merged(tree, flight.tip.momentum, flight.steps)

        diverged = error > trees.MAX_ENERGY_ERROR
        is_sound = ~diverged & ~jnp.any(turns & (self._level < tree.depth))
        doubled = is_sound & (flight.steps + 1 == 2 << tree.depth)
        is_taken = doubled & (luck[trees.FOR_PROPOSAL] + tree.old_weight < new_weight)
        joint_weight = jnp.logaddexp(tree.old_weight, new_weight)
        tree = tree._replace(
            candidate=candidate,
            depth=tree.depth + doubled,
            old_weight=jnp.where(doubled, joint_weight, tree.old_weight),
            new_weight=new_weight,
        )
        rate = flight.acceptance + (acceptance(error) - flight.acceptance) / flight.steps
        outcome = outcome_of(diverged, jnp.any(turns), tree.depth == max_depth)
        flight = flight._replace(acceptance=rate, own=tree)
        return flight, choose(is_taken, candidate, proposal), outcome

    @property
    def _level(self) -> np.ndarray:
        return np.arange(self.levels, dtype=np.int32)

    def _merged(self, tree: Doubling, last: Array, number: Array) -> tuple[Doubling, Array]:
        """Take in the momentum of point `number`, and say at which levels it closes a U-turn.

        The newer sibling at a level is the whole of the level below, so all are checked at once.
        """
        total = tree.total + last
        whole = total - tree.before
        first, newer = (jnp.concatenate([last[None], rows[:-1]]) for rows in (tree.far, whole))
        stretches = (
            (tree.far, last, whole),
            (tree.far, first, whole - newer + first),
            (tree.near, last, tree.near + newer),
        )
        products = [end * momenta for *ends, momenta in stretches for end in ends]
        zeros = [np.zeros((), last.dtype)] * len(products)
        dots = lax.reduce(products, zeros, lambda xs, ys: list(map(lax.add, xs, ys)), (1,))

        width = 1 << self._level
        place = number & (2 * width - 1)  # within each pair of siblings
        opens, closes = (place == 0)[:, None], (place == width - 1)[:, None]
        tree = tree._replace(
            total=total,
            far=jnp.where(opens, last, tree.far),
            near=jnp.where(closes, last, tree.near),
            before=jnp.where(opens, tree.total, tree.before),
        )
        return tree, (place == 2 * width - 1) & (jnp.min(jnp.stack(dots), axis=0) <= 0)


@dataclass(frozen=True)
class Static:
    """HMC of so many steps, or if that is None, of a random time. It owns the steps planned."""

    steps: int | None

    def blank(self, point: Sample) -> np.int32:
        return np.int32(0)

    def planted(self, flight: Flight) -> Array:
        if self.steps is not None:
            return jnp.int32(self.steps)
        time = SHORTEST_TIME + (LONGEST_TIME - SHORTEST_TIME) * flight.uniforms[trees.FOR_SIDE]
        return jnp.clip(jnp.round(time / flight.step), 1, 2**30).astype(jnp.int32)

    def steered(self, flight: Flight) -> Flight:
        return flight

    def judged(
        self, flight: Flight, point: Sample, error: Array, proposal: Sample, max_depth: Array
    ) -> tuple[Flight, Sample, Array]:
        """If the point at the tip is the last, accept it with probability min(1, exp(-error))."""
        rate, is_full = acceptance(error), flight.steps == (1 << max_depth) - 1
        outcome = outcome_of(error > trees.MAX_ENERGY_ERROR, flight.steps == flight.own, is_full)
        is_taken = (outcome != trees.GROWING) & (flight.uniforms[trees.FOR_PROPOSAL] < rate)
        return flight._replace(acceptance=rate), choose(is_taken, point, proposal), outcome


def acceptance(error: Array) -> Array:
    return jnp.exp(jnp.minimum(-error, 0))


def outcome_of(diverged: Array, is_over: Array, is_full: Array) -> Array:
    unless_diverged = jnp.where(
        is_over, trees.TURNED, jnp.where(is_full, trees.FULL, trees.GROWING)
    )
    return jnp.where(diverged, trees.DIVERGED, unless_diverged)
