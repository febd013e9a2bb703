"""The kernel for accelerators and for several devices: walkers go side by side, in waves.

Row i goes to device i mod D, so any number of rows is shared evenly. The devices exchange nothing,
which lets several host threads launch the program at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from probgraph.core.runtime import xla
from probgraph.core.runtime.devices import AXIS, along, placed, to_host
from probgraph.inference.hardware import is_cpu
from probgraph.inference.nested.problem import Data, Problem
from probgraph.inference.nested.proposals.kernel import Controls, Kernel, Mover, Tally, Walk

MOST_LANES, MOST_CPU_LANES = 8192, 16  # on each device
_MOST_NUMBERS = 2**28  # in a device's lanes, if each makes an array as large as the longest data
_DEALT = 2  # the devices' axis in a table of shape (wave, lane, device, column)


class WaveKernel(Kernel):
    """A `Kernel` whose waves hold the `usual` number of walkers in a batch, if that many fit."""

    def __init__(self, problem: Problem, mesh: Mesh, usual: int) -> None:
        longest = max((max(np.shape(x), default=1) for x in problem.data), default=1)
        most = min(MOST_CPU_LANES if is_cpu(mesh) else MOST_LANES, _MOST_NUMBERS // max(longest, 1))
        self._mesh, self._lanes = mesh, max(min(math.ceil(usual / mesh.size), most), 1)
        self.wave, self.spans_processes = self._lanes * mesh.size, mesh.is_multi_process
        super().__init__(problem)

    def _on_device(self, data: tuple[np.ndarray, ...]) -> Data:
        return placed(data, self._mesh)

    def _compiled(self, in_probit: bool) -> Walk:
        with xla.double_precision():
            arguments = *self._dealt(*self._blanks()), self.data
        walk = functools.partial(walk_in_waves, *self._fixed, in_probit, self._mesh)
        program = xla.compile_function(walk, *arguments, one_kernel=True)
        return functools.partial(self._run, program)

    def _dealt(self, table: np.ndarray, *common: np.ndarray) -> tuple[Array, ...]:
        table = table.reshape(-1, self._lanes, self._mesh.size, self.size + 1)
        return placed(table, self._mesh, _DEALT), *placed(common, self._mesh)

    def _run(
        self,
        program: xla.Executable,
        table: np.ndarray,
        directions: np.ndarray,
        controls: np.ndarray,
        data: Data,
    ) -> tuple[np.ndarray, int, Tally]:
        asked = Controls(*controls)
        reports = to_host(program(*self._dealt(table, directions, controls), data))
        return _within(asked.allowance, reports.reshape(len(table), -1)[: int(asked.count)])


def _within(allowance: float, reports: np.ndarray) -> tuple[np.ndarray, int, Tally]:
    """What walkers would have done one by one, so that a budget ends alike on any devices."""
    size = reports.shape[1] // 2 - 2
    rows, nan_positions = np.hsplit(reports[:, :-3], [size + 1])
    needed, calls, nans = reports[:, -3:].T
    is_paid = np.cumsum(calls) - calls + needed <= allowance
    done = int(np.logical_and.accumulate(is_paid).sum())
    with_nans = np.flatnonzero(nans[:done])
    position = nan_positions[with_nans[-1]] if len(with_nans) else None
    return rows, done, Tally(min(calls.sum(), allowance), nans[:done].sum(), position)


def walk_in_waves(
    log_likelihood: Callable[[Array, Data], Array],
    periodic: tuple[bool, ...],
    in_probit: bool,
    mesh: Mesh,
    table: Array,
    directions: Array,
    controls: Array,
    data: Data,
) -> Array:
    """A report on each row of a dealt table, as `_walked` makes them."""

    def on_device(table: Array, directions: Array, controls: Array, data: Data) -> Array:
        def value_at(position: Array, is_inside: Array) -> Array:
            # Every lane calls the likelihood, which is defined only inside the cube.
            inside = jnp.where((position > 0.0) & (position < 1.0), position, 0.5)
            value = jnp.asarray(log_likelihood(inside, data), float).reshape(())
            return jnp.where(is_inside, value, -np.inf)

        mover = Mover(value_at, periodic, in_probit, directions, controls)
        waves, lanes, _, columns = table.shape
        indices = jnp.arange(waves * lanes).reshape(waves, lanes) * mesh.size + lax.axis_index(AXIS)

        def wave(number: Array, reports: Array) -> Array:
            walk = jax.vmap(functools.partial(_walked, mover))
            return reports.at[number, :, 0].set(walk(table[number, :, 0], indices[number]))

        filled = jnp.sum(indices[:, 0] < mover.asked.count)
        return lax.fori_loop(0, filled, wave, jnp.zeros((waves, lanes, 1, 2 * columns + 2)))

    dealt, copied = along(mesh, _DEALT).spec, along(mesh, None).spec
    layouts = dealt, copied, copied, copied
    spread = jax.shard_map(on_device, mesh=mesh, in_specs=layouts, out_specs=dealt, check_vma=False)
    return spread(table, directions, controls, data)


def _walked(mover: Mover, row: Array, index: Array) -> Array:
    """The new row, a position that gave NaN, the allowance needed, the calls and the NaNs.

    Tries and moves are one loop, so no lane waits for another's bracket to shrink. A try needs a
    call to be left, even if it falls outside the cube and makes none.
    """
    asked, zero = mover.asked, jnp.zeros(())
    key, first, last = mover.set_out(index)

    def goes_on(state: tuple[Any, ...]) -> Array:
        _, turn, _, bracket = state
        return (index < asked.count) & (turn < last) & (bracket.tally.calls < asked.allowance)

    def tick(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, turn, line, bracket = state
        needed, bracket = bracket.tally.calls + 1, mover.tried(line, bracket)
        is_over = bracket.tries == 0.0
        following = mover.opened(bracket.row, turn + 1, bracket.key, bracket.tally)
        choose = functools.partial(jnp.where, is_over)
        return needed, *jax.tree.map(choose, (turn + 1, *following), (turn, line, bracket))

    start = mover.opened(row, first, key, Tally(zero, zero, np.zeros(len(row) - 1)))
    needed, turn, _, (row, *_, tally) = lax.while_loop(goes_on, tick, (zero, first, *start))
    needed = jnp.where(turn == last, needed, np.inf)
    return jnp.hstack([row, tally.nan_position, needed, tally.calls, tally.nans])
