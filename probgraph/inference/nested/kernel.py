"""The compiled function for a CPU: take each of a table of points through a number of moves.

It has one call of the likelihood, and plain evaluation is a move of length zero, so the model is
traced and compiled once.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.core.runtime import xla
from probgraph.inference.nested.moves import Controls, Mover, Tally
from probgraph.inference.nested.problem import Data, Problem
from probgraph.inference.traced import put, read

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
