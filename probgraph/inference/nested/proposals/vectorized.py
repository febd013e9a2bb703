"""The vectorized kernel, for accelerators and several devices, which moves walkers side by side.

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
from probgraph.core.runtime.devices import AXIS, sharding_along, to_devices, to_host
from probgraph.inference.hardware import is_cpu
from probgraph.inference.nested.problem import CubeProblem, Data
from probgraph.inference.nested.proposals.kernel import (
    CallCounts,
    SliceMover,
    Walk,
    WalkKernel,
    WalkRequest,
)

MAX_WALKERS, MAX_CPU_WALKERS = 8192, 16  # on each device
_MAX_NUMBERS = 2**28  # on a device, if each walker makes an array as large as the longest data
_DEVICE_AXIS = 2  # the devices' axis in a table of shape (block, walker, device, column)


class VectorizedWalkKernel(WalkKernel):
    """A kernel that moves the `usual` number of walkers at once, or as many as fit in memory."""

    def __init__(self, problem: CubeProblem, mesh: Mesh, usual: int) -> None:
        longest = max((max(np.shape(x), default=1) for x in problem.data), default=1)
        limit = MAX_CPU_WALKERS if is_cpu(mesh) else MAX_WALKERS
        limit = min(limit, _MAX_NUMBERS // max(longest, 1))
        self._mesh, self._walkers = mesh, max(min(math.ceil(usual / mesh.size), limit), 1)
        self.width, self.spans_processes = self._walkers * mesh.size, mesh.is_multi_process
        super().__init__(problem)

    def place_data(self, data: tuple[np.ndarray, ...]) -> Data:
        return to_devices(data, self._mesh)

    def compile_walk(self, in_probit: bool) -> Walk:
        with xla.double_precision():
            arguments = *self._shard(*self.example_arguments()), self.data
        walk = functools.partial(walk_vectorized, *self.static_arguments, in_probit, self._mesh)
        program = xla.compile_function(walk, *arguments, one_kernel=True)
        return functools.partial(self._run, program)

    def _shard(self, table: np.ndarray, *common: np.ndarray) -> tuple[Array, ...]:
        table = table.reshape(-1, self._walkers, self._mesh.size, self.size + 1)
        return to_devices(table, self._mesh, _DEVICE_AXIS), *to_devices(common, self._mesh)

    def _run(
        self,
        program: xla.Executable,
        table: np.ndarray,
        directions: np.ndarray,
        parameters: np.ndarray,
        data: Data,
    ) -> tuple[np.ndarray, int, CallCounts]:
        request = WalkRequest(*parameters)
        reports = to_host(program(*self._shard(table, directions, parameters), data))
        reports = reports.reshape(len(table), -1)[: int(request.count)]
        return _truncate(reports, request.allowance)


def _truncate(reports: np.ndarray, allowance: float) -> tuple[np.ndarray, int, CallCounts]:
    """Keep the walks that would have finished one by one, so a budget ends alike on any devices."""
    size = reports.shape[1] // 2 - 2
    rows, nan_positions = np.hsplit(reports[:, :-3], [size + 1])
    needed, calls, nans = reports[:, -3:].T
    fits_allowance = np.cumsum(calls) - calls + needed <= allowance
    done = int(np.logical_and.accumulate(fits_allowance).sum())
    with_nans = np.flatnonzero(nans[:done])
    position = nan_positions[with_nans[-1]] if len(with_nans) else None
    return rows, done, CallCounts(min(calls.sum(), allowance), nans[:done].sum(), position)


def walk_vectorized(
    log_likelihood: Callable[[Array, Data], Array],
    periodic: tuple[bool, ...],
    in_probit: bool,
    mesh: Mesh,
    table: Array,
    directions: Array,
    parameters: Array,
    data: Data,
) -> Array:
    """Walk each row of a sharded table, and give the reports of `_walk_one`."""

    def on_device(table: Array, directions: Array, parameters: Array, data: Data) -> Array:
        def value_at(position: Array, is_inside: Array) -> Array:
            # Every walker calls the likelihood, which is defined only inside the cube.
            inside = jnp.where((position > 0.0) & (position < 1.0), position, 0.5)
            value = jnp.asarray(log_likelihood(inside, data), float).reshape(())
            return jnp.where(is_inside, value, -np.inf)

        mover = SliceMover(value_at, periodic, in_probit, directions, parameters)
        blocks, walkers, _, columns = table.shape
        indices = jnp.arange(blocks * walkers).reshape(blocks, walkers) * mesh.size
        indices += lax.axis_index(AXIS)

        def walk_block(number: Array, reports: Array) -> Array:
            walk = jax.vmap(functools.partial(_walk_one, mover))
            return reports.at[number, :, 0].set(walk(table[number, :, 0], indices[number]))

        filled = jnp.sum(indices[:, 0] < mover.request.count)
        return lax.fori_loop(
            0, filled, walk_block, jnp.zeros((blocks, walkers, 1, 2 * columns + 2))
        )

    sharded, copied = sharding_along(mesh, _DEVICE_AXIS).spec, sharding_along(mesh, None).spec
    layouts = sharded, copied, copied, copied
    spread = jax.shard_map(
        on_device, mesh=mesh, in_specs=layouts, out_specs=sharded, check_vma=False
    )
    return spread(table, directions, parameters, data)


def _walk_one(mover: SliceMover, row: Array, index: Array) -> Array:
    """One walker's new row, a position that gave NaN, the allowance needed, the calls and NaNs.

    Tries and moves are one loop, so no walker waits for another's bracket to shrink. A try needs a
    call to be left, even if it falls outside the cube and makes none.
    """
    request, zero = mover.request, jnp.zeros(())
    key, first, last = mover.start_walker(index)

    def is_running(state: tuple[Any, ...]) -> Array:
        _, move_index, _, bracket = state
        has_calls = bracket.counts.calls < request.allowance
        return (index < request.count) & (move_index < last) & has_calls

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, move_index, line, bracket = state
        needed, bracket = bracket.counts.calls + 1, mover.try_once(line, bracket)
        is_over = bracket.tries == 0.0
        following = mover.start_move(bracket.row, move_index + 1, bracket.key, bracket.counts)
        choose = functools.partial(jnp.where, is_over)
        return needed, *jax.tree.map(
            choose, (move_index + 1, *following), (move_index, line, bracket)
        )

    start = mover.start_move(row, first, key, CallCounts(zero, zero, np.zeros(len(row) - 1)))
    needed, move_index, _, (row, *_, counts) = lax.while_loop(
        is_running, advance, (zero, first, *start)
    )
    needed = jnp.where(move_index == last, needed, np.inf)
    return jnp.hstack([row, counts.nan_position, needed, counts.calls, counts.nans])
