"""The one compiled function: take each of a table of points through a number of moves.

It has one call of the likelihood, and plain evaluation is a move of length zero, so the model is
traced and compiled once. Each walker hashes its own random numbers, so where a table is cut into
chunks has no effect on the result.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.core import backend
from probgraph.inference.mcmc.kernel import executable
from probgraph.inference.nested.problem import Data, Problem

MOST_TRIES = 200  # a slice's bracket is by then a single point
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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


class Kernel:
    """The compiled walk for one problem.

    Attributes:
        run: `(table, directions, controls, data) -> (table, rows finished, Tally)`. A row of the
            table is a position and its log likelihood. A row of the directions is a vector, and
            1 if it is a jump or 0 if it is the bracket of a slice.
        seconds_per_call: The latest measurement, which sets only the length of a chunk.
    """

    def __init__(self, problem: Problem) -> None:
        backend.prepare()  # before the data start the backend
        self.size = size = problem.size
        self.capacity = int(np.clip(2**14 // size, 16, 4096))
        self.seconds_per_call = math.inf
        with backend.double_precision():
            self.data = jax.device_put(tuple(problem.data))
        table = np.zeros((self.capacity, size + 1))
        directions = np.zeros((direction_count(size), size + 1))
        self._arguments = (table, directions, np.zeros(len(Controls._fields)), self.data)
        self._fixed = (problem.log_likelihood, tuple(map(bool, problem.periodic)))
        self._lock = threading.Lock()
        self.run = executable(_walk, (*self._fixed, False), self._arguments, None)

    def in_probit(self) -> jax.stages.Compiled:
        """`run` for rows and directions in probit coordinates. Few problems need it compiled."""
        with self._lock:
            return executable(_walk, (*self._fixed, True), self._arguments, None)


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
    """Slice moves are Neal's (2003), with a bracket that is placed at random and only shrinks.

    A jump goes one whole vector forwards or backwards, if that is above the contour. A walker
    takes the directions in order, from a random row. In probit coordinates the prior is normal,
    and a slice is also cut by that.
    """
    asked = Controls(*(controls[i] for i in range(len(controls))))
    only_evaluates = asked.moves == 0.0

    def evaluate(position: Array, reach: Array | None, tally: Tally) -> tuple[Array, Tally]:
        """`reach` is the squared radius of the normal prior's slice."""
        is_inside = True if reach is None else jnp.sum(position**2) <= reach
        if in_probit:
            position = 0.5 * lax.erfc(position * -math.sqrt(0.5))
        is_inside &= lax.reduce_and((position > 0.0) & (position < 1.0), (0,))
        value = lax.cond(
            is_inside,
            lambda: jnp.asarray(log_likelihood(position, data), float).reshape(()),
            lambda: np.float64(-np.inf),
        )
        is_nan = value != value
        return value, Tally(
            tally.calls + lax.convert_element_type(is_inside, float),
            tally.nans + is_nan.astype(float),
            lax.select(is_nan, position, tally.nan_position),
        )

    def move(row: Array, direction: Array, key: Array, tally: Tally) -> tuple[Any, ...]:
        is_jump = only_evaluates | (direction[-1] == 1.0)
        reach = None
        if in_probit:
            key += _GOLDEN
            reach = jnp.sum(row[:-1] ** 2) - 2 * lax.log1p(-_uniform(key))
        most_tries = lax.select(is_jump, 1.0, float(MOST_TRIES))

        def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
            row, left, right, tries, key, tally = state
            key += _GOLDEN
            share = _uniform(key)
            jump = lax.select(only_evaluates, 0.0, lax.select(share < 0.5, -1.0, 1.0))
            length = lax.select(is_jump, jump, left + share * (right - left))
            position = row[:-1] + length * direction[:-1]
            if any(periodic):
                position -= lax.floor(position) * np.array(periodic, float)
            value, tally = evaluate(position, reach, tally)
            is_taken = only_evaluates | (value > asked.contour)
            return (
                lax.select(is_taken, lax.concatenate([position, value.reshape(1)], 0), row),
                lax.select(length < 0.0, length, left),
                lax.select(length < 0.0, right, length),
                lax.select(is_taken, 0.0, tries - 1.0),
                key,
                tally,
            )

        right = _uniform(key + _GOLDEN)
        row, _, _, tries, key, tally = lax.while_loop(
            lambda state: (state[3] > 0.0) & (state[-1].calls < asked.allowance),
            attempt,
            (row, right - 1.0, right, most_tries, key + _GOLDEN, tally),
        )
        return row, key, tally, tries == 0.0

    def walker(state: tuple[Array, Array, Tally]) -> tuple[Array, Array, Tally]:
        table, index, tally = state
        key = _hash((asked.seed + index).astype(np.uint64) * _GOLDEN)
        first = lax.floor(_uniform(key) * len(directions))
        last = first + lax.max(asked.moves, 1.0)

        def next_move(state: tuple[Any, ...]) -> tuple[Any, ...]:
            row, turn, key, tally = state
            direction = _row(directions, lax.rem(turn.astype(int), len(directions)))
            row, key, tally, is_done = move(row, direction, key, tally)
            return row, turn + is_done.astype(float), key, tally

        row, turn, _, tally = lax.while_loop(
            lambda state: (state[1] < last) & (state[-1].calls < asked.allowance),
            next_move,
            (_row(table, index.astype(int)), first, key, tally),
        )
        table = lax.dynamic_update_index_in_dim(
            table, row, index.astype(int), 0, allow_negative_indices=False
        )
        return table, index + (turn == last).astype(float), tally

    zero: Any = np.float64(0.0)
    return lax.while_loop(
        lambda state: (state[1] < asked.count) & (state[-1].calls < asked.allowance),
        walker,
        (table, zero, Tally(zero, zero, np.zeros(table.shape[1] - 1))),
    )


def _row(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _uniform(key: Array) -> Array:
    return (_hash(key) >> np.uint64(11)).astype(float) * 2.0**-53


def _hash(key: Array) -> Array:
    """SplitMix64 (Steele et al. 2014), whose keys step by the golden ratio."""
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> np.uint64(31))
