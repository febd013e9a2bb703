"""One walker's moves above a contour, in the pieces from which each kernel builds its loops.

Slice moves are Neal's (2003), with a bracket that is placed at random and only shrinks. A jump goes
one whole vector forwards or backwards, if that is above the contour. A walker takes the directions
in order, from a random row. In probit coordinates the prior is normal, and a slice is also cut by
that. Each walker hashes its own random numbers, so it goes the same way in any kernel or chunk.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.core.runtime import xla
from probgraph.inference.nested.problem import Data, Problem
from probgraph.inference.traced import STRIDE, mix, put, read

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


# The compiled function for a CPU: take each of a table of points through a number of moves.
#
# It has one call of the likelihood, and plain evaluation is a move of length zero, so the model is
# traced and compiled once.
#


Walk = Callable[[np.ndarray, np.ndarray, np.ndarray, Data], tuple[Any, Any, Tally]]


class Kernel:
    """The compiled walk for one problem.

    Attributes:
        run: `(table, directions, controls, data) -> (table, rows finished, Tally)`. A row of the
            table is a position and its log likelihood. The next two are as `Mover` takes them.
        wave: How many rows it works on at once.
        spans_processes: Whether other processes must make the same calls, in the same order.
        seconds_per_call: The latest measurement, which sets only the length of a chunk.
    """

    wave, spans_processes = 1, False

    def __init__(self, problem: Problem) -> None:
        xla.prepare()  # before the data start the backend
        self.size = problem.size
        self.capacity = -(-int(np.clip(2**14 // self.size, 16, 4096)) // self.wave) * self.wave
        self.seconds_per_call = math.inf
        self._fixed = (problem.log_likelihood, tuple(map(bool, problem.periodic)))
        self._lock = threading.Lock()
        self._in_probit: Walk | None = None
        with xla.double_precision():
            self.data = self._on_device(tuple(problem.data))
        self.run = self._compiled(in_probit=False)

    def in_probit(self) -> Walk:
        """`run` for rows and directions in probit coordinates. Few problems need it compiled."""
        with self._lock:
            self._in_probit = self._in_probit or self._compiled(in_probit=True)
            return self._in_probit

    def _on_device(self, data: tuple[np.ndarray, ...]) -> Data:
        return jax.device_put(data)

    def _compiled(self, in_probit: bool) -> Walk:
        walk = functools.partial(_walk, *self._fixed, in_probit)
        return xla.compile_function(walk, *self._blanks(), self.data, one_kernel=True)

    def _blanks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        table = np.zeros((self.capacity, self.size + 1))
        directions = np.zeros((direction_count(self.size), self.size + 1))
        return table, directions, np.zeros(len(Controls._fields))


def direction_count(size: int) -> int:
    return max(256, 4 * size)


def _walk(
    log_likelihood: Callable[[Array, Data], Array],
    periodic: tuple[bool, ...],
    in_probit: bool,
    table: Array,
    directions: Array,
    controls: Array,
    data: Data,
) -> tuple[Array, Array, Tally]:
    """One walker after another, until the rows or the allowance of calls run out."""

    def value_at(position: Array, is_inside: Array) -> Array:
        return lax.cond(
            is_inside,
            lambda: jnp.asarray(log_likelihood(position, data), float).reshape(()),
            lambda: np.float64(-np.inf),
        )

    mover = Mover(value_at, periodic, in_probit, directions, controls)
    asked = mover.asked

    def move(state: tuple[Any, ...]) -> tuple[Any, ...]:
        line, bracket = mover.opened(*state)
        row, _, _, tries, key, tally = lax.while_loop(
            lambda bracket: (bracket.tries > 0.0) & (bracket.tally.calls < asked.allowance),
            lambda bracket: mover.tried(line, bracket),
            bracket,
        )
        return row, state[1] + (tries == 0.0).astype(float), key, tally

    def walker(state: tuple[Array, Array, Tally]) -> tuple[Array, Array, Tally]:
        table, index, tally = state
        key, first, last = mover.set_out(index)
        row, turn, _, tally = lax.while_loop(
            lambda state: (state[1] < last) & (state[-1].calls < asked.allowance),
            move,
            (read(table, index.astype(int)), first, key, tally),
        )
        table = put(table, index.astype(int), row)
        return table, index + (turn == last).astype(float), tally

    zero: Any = np.float64(0.0)
    return lax.while_loop(
        lambda state: (state[1] < asked.count) & (state[-1].calls < asked.allowance),
        walker,
        (table, zero, Tally(zero, zero, np.zeros(table.shape[1] - 1))),
    )
