"""The compiled kernel, which takes each of a table of points through slice moves above a contour.

Slice moves are Neal's (2003), with a bracket that is placed at random and only shrinks. A jump goes
one whole vector forwards or backwards, if that is above the contour. A walker takes the directions
in order, from a random row. In probit coordinates the prior is normal, and a slice is also cut by
that. Each walker hashes its own random numbers, so it goes the same way in any kernel or chunk.

Plain evaluation is a move of length zero, so the model is traced and compiled only once.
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
from probgraph.inference.nested.problem import CubeProblem, Data
from probgraph.inference.traced import STRIDE, mix, put, read

MAX_TRIES = 200  # a slice's bracket is by then a single point
Walk = Callable[[np.ndarray, np.ndarray, np.ndarray, Data], tuple[Any, Any, "CallCounts"]]


class WalkRequest(NamedTuple):
    """The parameters of one call of the kernel."""

    count: Any  # the rows of the table that are filled
    moves: Any  # for each walker; 0 only evaluates
    contour: Any
    allowance: Any  # the calls that may be made
    seed: Any  # of the first walker; the next has one more


class CallCounts(NamedTuple):
    """The calls of the likelihood, how many gave NaN, and a position that did."""

    calls: Any
    nans: Any
    nan_position: Any


class MoveLine(NamedTuple):
    """What is fixed during a move."""

    direction: Array
    is_jump: Array
    radius_squared: Array | None  # of the normal prior's slice, in probit coordinates


class Bracket(NamedTuple):
    """The state of a move between two of its tries."""

    row: Array
    left: Array
    right: Array
    tries: Array  # how many are left, or 0 once the move is over
    key: Array
    counts: CallCounts


class SliceMover:
    """The pieces of a slice move, from which both kernels build their loops.

    Args:
        value_at: `(position, is_inside) -> log likelihood`, which is minus infinity if not inside.
        periodic: For each coordinate, whether its ends meet.
        in_probit: Whether rows and directions are in probit coordinates.
        directions: Each row is a vector, and 1 if it is a jump or 0 if it is a slice's bracket.
        parameters: The fields of `WalkRequest`, as a vector.
    """

    def __init__(
        self,
        value_at: Callable[[Array, Array], Array],
        periodic: tuple[bool, ...],
        in_probit: bool,
        directions: Array,
        parameters: Array,
    ) -> None:
        self.request = WalkRequest(*(parameters[i] for i in range(len(parameters))))
        self._only_evaluates = self.request.moves == 0.0
        self._value_at, self._directions = value_at, directions
        self._periodic, self._in_probit = periodic, in_probit

    def start_walker(self, index: Array) -> tuple[Array, Array, Array]:
        """The random key of the walker in this row, and the range of its moves' indices."""
        key = mix((self.request.seed + index).astype(np.uint64) * STRIDE)
        first = lax.floor(_uniform(key) * len(self._directions))
        return key, first, first + lax.max(self.request.moves, 1.0)

    def start_move(
        self, row: Array, move_index: Array, key: Array, counts: CallCounts
    ) -> tuple[MoveLine, Bracket]:
        """The line and the first bracket of the move with this index."""
        direction = read(self._directions, lax.rem(move_index.astype(int), len(self._directions)))
        is_jump = self._only_evaluates | (direction[-1] == 1.0)
        radius_squared = None
        if self._in_probit:
            key += STRIDE
            radius_squared = jnp.sum(row[:-1] ** 2) - 2 * lax.log1p(-_uniform(key))
        tries = lax.select(is_jump, 1.0, float(MAX_TRIES))
        right = _uniform(key + STRIDE)
        bracket = Bracket(row, right - 1.0, right, tries, key + STRIDE, counts)
        return MoveLine(direction, is_jump, radius_squared), bracket

    def try_once(self, line: MoveLine, bracket: Bracket) -> Bracket:
        """The move after one more try, which calls the likelihood at most once."""
        row, left, right, tries, key, counts = bracket
        key += STRIDE
        share = _uniform(key)
        jump = lax.select(self._only_evaluates, 0.0, lax.select(share < 0.5, -1.0, 1.0))
        length = lax.select(line.is_jump, jump, left + share * (right - left))
        position = row[:-1] + length * line.direction[:-1]
        if any(self._periodic):
            position -= lax.floor(position) * np.array(self._periodic, float)
        value, counts = self._evaluate(position, line.radius_squared, counts)
        is_taken = self._only_evaluates | (value > self.request.contour)
        return Bracket(
            lax.select(is_taken, lax.concatenate([position, value.reshape(1)], 0), row),
            lax.select(length < 0.0, length, left),
            lax.select(length < 0.0, right, length),
            lax.select(is_taken, 0.0, tries - 1.0),
            key,
            counts,
        )

    def _evaluate(
        self, position: Array, radius_squared: Array | None, counts: CallCounts
    ) -> tuple[Array, CallCounts]:
        is_inside: Any = True if radius_squared is None else jnp.sum(position**2) <= radius_squared
        if self._in_probit:
            position = 0.5 * lax.erfc(position * -math.sqrt(0.5))
        is_inside &= lax.reduce_and((position > 0.0) & (position < 1.0), (0,))
        value = self._value_at(position, is_inside)
        is_nan = value != value
        return value, CallCounts(
            counts.calls + lax.convert_element_type(is_inside, float),
            counts.nans + is_nan.astype(float),
            lax.select(is_nan, position, counts.nan_position),
        )


def _uniform(key: Array) -> Array:
    return (mix(key) >> np.uint64(11)).astype(float) * 2.0**-53


class WalkKernel:
    """The compiled walk for one problem, which on a CPU moves one walker after another.

    Attributes:
        run: `(table, directions, parameters, data) -> (table, rows finished, CallCounts)`. A row of
            the table is a position and its log likelihood. See `SliceMover` for the next two.
        components: As in `CubeProblem`.
        width: How many rows it works on at once.
        spans_processes: Whether other processes must make the same calls, in the same order.
        seconds_per_call: The latest measurement, which sets only the length of a chunk.
    """

    width, spans_processes = 1, False

    def __init__(self, problem: CubeProblem) -> None:
        xla.prepare()  # before the data start the backend
        self.size, self.components = problem.size, problem.components
        self.capacity = -(-int(np.clip(2**14 // self.size, 16, 4096)) // self.width) * self.width
        self.seconds_per_call = math.inf
        self.static_arguments = (problem.log_likelihood, tuple(map(bool, problem.periodic)))
        self._lock = threading.Lock()
        self._in_probit: Walk | None = None
        with xla.double_precision():
            self.data = self.place_data(tuple(problem.data))
        self.run = self.compile_walk(in_probit=False)

    def in_probit(self) -> Walk:
        """`run` for rows and directions in probit coordinates. Few problems need it compiled."""
        with self._lock:
            self._in_probit = self._in_probit or self.compile_walk(in_probit=True)
            return self._in_probit

    def place_data(self, data: tuple[np.ndarray, ...]) -> Data:
        return jax.device_put(data)

    def compile_walk(self, in_probit: bool) -> Walk:
        walk = functools.partial(_walk, *self.static_arguments, in_probit)
        return xla.compile_function(walk, *self.example_arguments(), self.data, one_kernel=True)

    def example_arguments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        table = np.zeros((self.capacity, self.size + 1))
        directions = np.zeros((direction_count(self.size), self.size + 1))
        return table, directions, np.zeros(len(WalkRequest._fields))


def direction_count(size: int) -> int:
    return max(256, 4 * size)


def _walk(
    log_likelihood: Callable[[Array, Data], Array],
    periodic: tuple[bool, ...],
    in_probit: bool,
    table: Array,
    directions: Array,
    parameters: Array,
    data: Data,
) -> tuple[Array, Array, CallCounts]:
    """One walker after another, until the rows or the allowance of calls run out."""

    def value_at(position: Array, is_inside: Array) -> Array:
        return lax.cond(
            is_inside,
            lambda: jnp.asarray(log_likelihood(position, data), float).reshape(()),
            lambda: np.float64(-np.inf),
        )

    mover = SliceMover(value_at, periodic, in_probit, directions, parameters)
    request = mover.request

    def move(state: tuple[Any, ...]) -> tuple[Any, ...]:
        line, bracket = mover.start_move(*state)
        row, _, _, tries, key, counts = lax.while_loop(
            lambda bracket: (bracket.tries > 0.0) & (bracket.counts.calls < request.allowance),
            lambda bracket: mover.try_once(line, bracket),
            bracket,
        )
        return row, state[1] + (tries == 0.0).astype(float), key, counts

    def walker(state: tuple[Array, Array, CallCounts]) -> tuple[Array, Array, CallCounts]:
        table, index, counts = state
        key, first, last = mover.start_walker(index)
        row, move_index, _, counts = lax.while_loop(
            lambda state: (state[1] < last) & (state[-1].calls < request.allowance),
            move,
            (read(table, index.astype(int)), first, key, counts),
        )
        table = put(table, index.astype(int), row)
        return table, index + (move_index == last).astype(float), counts

    zero: Any = np.float64(0.0)
    return lax.while_loop(
        lambda state: (state[1] < request.count) & (state[-1].calls < request.allowance),
        walker,
        (table, zero, CallCounts(zero, zero, np.zeros(table.shape[1] - 1))),
    )
