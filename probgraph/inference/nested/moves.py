"""One walker's moves above a contour, in the pieces from which each kernel builds its loops.

Slice moves are Neal's (2003), with a bracket that is placed at random and only shrinks. A jump goes
one whole vector forwards or backwards, if that is above the contour. A walker takes the directions
in order, from a random row. In probit coordinates the prior is normal, and a slice is also cut by
that. Each walker hashes its own random numbers, so it goes the same way in any kernel or chunk.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.inference.traced import STRIDE, mix, read

MOST_TRIES = 200  # a slice's bracket is by then a single point


class Controls(NamedTuple):
    """What the host asks of one chunk."""

    count: Any  # the rows of the table that are filled
    moves: Any  # for each walker; 0 only evaluates
    contour: Any
    allowance: Any  # of calls
    seed: Any  # of the first walker; the next has one more


class Tally(NamedTuple):
    calls: Any
    nans: Any
    nan_position: Any


class Line(NamedTuple):
    """What is fixed during a move."""

    direction: Array
    is_jump: Array
    reach: Array | None  # the squared radius of the normal prior's slice


class Bracket(NamedTuple):
    """A move between two of its tries."""

    row: Array
    left: Array
    right: Array
    tries: Array  # that are left; 0 once the move is over
    key: Array
    tally: Tally


class Mover:
    """The moves of one chunk, in traced code.

    Args:
        value_at: `(position, is_inside) -> log likelihood`, which is minus infinity if not inside.
        periodic: For each coordinate, whether its ends meet.
        in_probit: Whether rows and directions are in probit coordinates.
        directions: Each row is a vector, and 1 if it is a jump or 0 if it is a slice's bracket.
        controls: The fields of `Controls`, as a vector.
    """

    def __init__(
        self,
        value_at: Callable[[Array, Array], Array],
        periodic: tuple[bool, ...],
        in_probit: bool,
        directions: Array,
        controls: Array,
    ) -> None:
        self.asked = Controls(*(controls[i] for i in range(len(controls))))
        self._only_evaluates = self.asked.moves == 0.0
        self._value_at, self._directions = value_at, directions
        self._periodic, self._in_probit = periodic, in_probit

    def set_out(self, index: Array) -> tuple[Array, Array, Array]:
        """The key of the walker in this row, its first turn, and the turn at which it stops."""
        key = mix((self.asked.seed + index).astype(np.uint64) * STRIDE)
        first = lax.floor(_uniform(key) * len(self._directions))
        return key, first, first + lax.max(self.asked.moves, 1.0)

    def opened(self, row: Array, turn: Array, key: Array, tally: Tally) -> tuple[Line, Bracket]:
        """The move of this turn, before its first try."""
        direction = read(self._directions, lax.rem(turn.astype(int), len(self._directions)))
        is_jump = self._only_evaluates | (direction[-1] == 1.0)
        reach = None
        if self._in_probit:
            key += STRIDE
            reach = jnp.sum(row[:-1] ** 2) - 2 * lax.log1p(-_uniform(key))
        tries = lax.select(is_jump, 1.0, float(MOST_TRIES))
        right = _uniform(key + STRIDE)
        bracket = Bracket(row, right - 1.0, right, tries, key + STRIDE, tally)
        return Line(direction, is_jump, reach), bracket

    def tried(self, line: Line, bracket: Bracket) -> Bracket:
        """The move after one more try, which calls the likelihood at most once."""
        row, left, right, tries, key, tally = bracket
        key += STRIDE
        share = _uniform(key)
        jump = lax.select(self._only_evaluates, 0.0, lax.select(share < 0.5, -1.0, 1.0))
        length = lax.select(line.is_jump, jump, left + share * (right - left))
        position = row[:-1] + length * line.direction[:-1]
        if any(self._periodic):
            position -= lax.floor(position) * np.array(self._periodic, float)
        value, tally = self._evaluated(position, line.reach, tally)
        is_taken = self._only_evaluates | (value > self.asked.contour)
        return Bracket(
            lax.select(is_taken, lax.concatenate([position, value.reshape(1)], 0), row),
            lax.select(length < 0.0, length, left),
            lax.select(length < 0.0, right, length),
            lax.select(is_taken, 0.0, tries - 1.0),
            key,
            tally,
        )

    def _evaluated(self, position: Array, reach: Array | None, tally: Tally) -> tuple[Array, Tally]:
        is_inside: Any = True if reach is None else jnp.sum(position**2) <= reach
        if self._in_probit:
            position = 0.5 * lax.erfc(position * -math.sqrt(0.5))
        is_inside &= lax.reduce_and((position > 0.0) & (position < 1.0), (0,))
        value = self._value_at(position, is_inside)
        is_nan = value != value
        return value, Tally(
            tally.calls + lax.convert_element_type(is_inside, float),
            tally.nans + is_nan.astype(float),
            lax.select(is_nan, position, tally.nan_position),
        )


def _uniform(key: Array) -> Array:
    return (mix(key) >> np.uint64(11)).astype(float) * 2.0**-53
