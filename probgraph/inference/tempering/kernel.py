"""The compiled kernel of one chain, which holds a point on every rung of the ladder.

A scan moves each point by NUTS, and then offers swaps between neighbours: the even pairs in one
scan, and the odd pairs in the next (Syed et al. 2022). A draw is two scans.

Rung 0 is a fresh draw from the prior in each scan. Rung 1 also has β = 0, but is kept to where the
likelihood is positive, and can reach what a draw cannot resolve. The two swap whenever both points
are *usable*: resolved, and of positive likelihood. Points are stored with a centring of 0.

Random numbers are hashes of the chain's key and the scan's number, so chunks do not change them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.core.runtime import xla
from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels.hamiltonian import DrawStats, adapt_step_size
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.tempering.move import move, subkey, uniforms
from probgraph.inference.tempering.path import Path, PathDensity
from probgraph.inference.traced import put, read

SCANS = 2  # in a draw
MIN_CAPACITY = 128  # ladders of up to so many rungs share one executable
USUAL_DEPTH = 12  # and so do limits on the tree up to this
MAX_LOG_STEP = 20.0
UNLABELLED, FROM_PRIOR, FROM_POSTERIOR = range(3)  # the end that a point visited last


class Ladder(NamedTuple):
    """What the chains share, with an entry for each rung from rung 1 on."""

    betas: np.ndarray
    metrics: tuple[Metric, ...]
    centrings: np.ndarray


class Rungs(NamedTuple):
    """One chain's points and step sizes, with a row for each rung."""

    positions: Any
    log_likelihoods: Any
    labels: Any
    log_steps: Any
    reversals: Any  # see `adapt_step_size`
    last_misses: Any


class Records(NamedTuple):
    """What a run of draws leaves, with a row for each."""

    positions: Any  # on the last rung
    table: Any  # their `DrawStats`
    log_likelihoods: Any  # (scan, rung)
    counts: Any  # the `Counts`
    moves: Any  # (rung, 4, size): a position, its whitened gradient, and a move's change in each


class Counts(NamedTuple):
    """Totals over the scans of a draw."""

    usable_draws: Any  # on rung 0
    usable_points: Any  # on rung 1
    round_trips: Any
    gradients: Any


class Controls(NamedTuple):
    """What the host asks of one chunk."""

    key: Any
    first_draw: Any
    draws: Any
    rungs: Any
    max_depth: Any
    target_accept: Any  # 0 keeps the step sizes fixed


class TemperingKernel:
    """The compiled chunk for one model, and the ladder that its chains are on."""

    def __init__(
        self,
        density: PathDensity,
        max_depth: int,
        metric_form: str,
        on_compile: Callable[[], object] | None,
    ) -> None:
        xla.prepare()  # before the data start the backend
        self.size = density.position.size
        self._max_rank, self._on_compile = metrics.max_rank(self.size, metric_form), on_compile
        path, data = density.path()
        levels = max(max_depth, USUAL_DEPTH) + 2
        self._function = partial(_chunk, path, density.uniforms.size, levels)
        with xla.double_precision():
            self._data = jax.device_put(data)

    def set_ladder(self, ladder: Ladder) -> None:
        """Put the chains on this ladder from now on."""
        self.rungs = count = len(ladder.betas) + 1
        self._capacity = capacity = max(MIN_CAPACITY, 2 ** (count - 1).bit_length())
        self.block = block = int(np.clip(2**15 // (capacity * self.size), 1, 32))
        packed = np.array([metrics.pack(x, self._max_rank) for x in ladder.metrics])
        shared = [
            self._pad(np.concatenate([x[:1], x])) for x in (ladder.betas, ladder.centrings, packed)
        ]
        rungs = Rungs(np.zeros((capacity, self.size)), *np.zeros((5, capacity)))
        shapes = record_shapes(capacity, self.size)
        with xla.double_precision():
            records = Records(*(np.zeros((block, *shape)) for shape in shapes))
            self._fixed = *jax.device_put((records, shared)), self._data
        controls = Controls(np.uint64(0), 0, 0, 0, 0, 0.0)
        self._run = xla.compile_function(
            self._function,
            rungs,
            controls,
            *self._fixed,
            one_kernel=True,
            on_compile=self._on_compile,
        )

    def run(self, rungs: Rungs, controls: Controls) -> tuple[Rungs, Records]:
        """Take at most `block` draws. Call it in double precision."""
        found = self._run(Rungs(*map(self._pad, rungs)), controls, *self._fixed)
        rungs, records = jax.tree.map(np.asarray, found)
        used = (
            tuple(map(slice, (controls.draws, *x))) for x in record_shapes(self.rungs, self.size)
        )
        records = Records(*(rows[index] for rows, index in zip(records, used)))
        return Rungs(*(x[: self.rungs] for x in rungs)), records

    def _pad(self, rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((self._capacity, *rows.shape[1:]))
        padded[: len(rows)] = rows
        return padded


def record_shapes(rungs: int, size: int) -> Records:
    """The shape of one draw's row in each of the records."""
    return Records(
        (size,), (len(DrawStats._fields),), (SCANS, rungs), (len(Counts._fields),), (rungs, 4, size)
    )


def _chunk(
    path: Path,
    uniform_count: int,
    levels: int,
    rungs: Rungs,
    controls: Controls,
    records: Records,
    ladder: list[Array],
    data: Path,
) -> tuple[Rungs, Records]:
    betas, centrings, packed = ladder
    stored = jnp.zeros(centrings.shape[1])  # the centring of a stored point

    def recentre(position: Array, old: Array, new: Array) -> Array:
        return path.recentre(position, old, new, data.recentre)[0]

    def explore(key: Array, row: Array, k: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        rungs, moves, _, gradients = state
        rung, beta, centring = (
            Rungs(*(read(x, k) for x in rungs)),
            read(betas, k),
            read(centrings, k),
        )
        start, end, stats = move(
            lambda position: path.evaluate(position, centring, beta, data.evaluate),
            read(packed, k),
            recentre(rung.positions, stored, centring),
            rung.log_steps,
            jnp.where(k > 0, controls.max_depth, 0),
            jnp.zeros((levels, 3 * len(rung.positions))),
            subkey(key, k),
        )
        position = recentre(end.position, centring, stored)
        is_finite = jnp.isfinite(end.log_likelihood + position.sum())
        miss = (controls.target_accept > 0) * (stats.acceptance_rate - controls.target_accept)
        change, reversals = adapt_step_size(miss, rung.last_misses, rung.reversals)
        rung = Rungs(
            jnp.where(is_finite, position, rung.positions),
            jnp.where(is_finite, end.log_likelihood, rung.log_likelihoods),
            rung.labels,
            jnp.minimum(rung.log_steps + change, MAX_LOG_STEP),
            reversals,
            miss,
        )
        changes = end.position - start.position, end.gradient - start.gradient
        record = jnp.stack([end.position, end.gradient, *changes])
        moves = lax.dynamic_update_slice(moves, record[None, None], (row, k, 0, 0))
        rungs = Rungs(*(put(rows, k, x) for rows, x in zip(rungs, rung)))
        return rungs, moves, jnp.stack(stats), gradients + stats.n_steps + 4

    def scan(index: Array, state: tuple[Rungs, Records]) -> tuple[Rungs, Records]:
        (rungs, records), row, parity = state, index // SCANS, index % SCANS
        key = subkey(controls.key, SCANS * controls.first_draw + index)
        (fresh,) = path.draw(uniforms(subkey(key, 0), uniform_count), data.draw)
        rungs = rungs._replace(
            positions=rungs.positions.at[0].set(recentre(fresh, stored + 1, stored)),
            log_likelihoods=rungs.log_likelihoods.at[0].set(-np.inf),
        )
        first = rungs, records.moves, jnp.zeros(len(DrawStats._fields)), jnp.asarray(0)
        rungs, moves, stats, gradients = lax.fori_loop(
            0, controls.rungs, partial(explore, subkey(key, 1), row), first
        )
        usable = jnp.isfinite(rungs.log_likelihoods[:2]) & lax.map(
            lambda x: path.is_resolved(x, stored, data.is_resolved)[0], rungs.positions[:2]
        )
        rungs, round_trips = _label(rungs, controls.rungs - 1)
        counts = jnp.stack([*usable, round_trips, gradients]).astype(float)
        records = Records(
            put(records.positions, row, read(rungs.positions, controls.rungs - 1)),
            put(records.table, row, stats),
            lax.dynamic_update_slice(
                records.log_likelihoods, rungs.log_likelihoods[None, None], (row, parity, 0)
            ),
            put(records.counts, row, read(records.counts, row) + counts),
            moves,
        )
        swap = partial(_swap, betas, usable.all(), subkey(key, 2), parity)
        return lax.fori_loop(0, (controls.rungs - parity) // 2, swap, rungs), records

    return lax.fori_loop(0, SCANS * controls.draws, scan, (rungs, records))


def _label(rungs: Rungs, last: Array) -> tuple[Rungs, Array]:
    """Label the points at both ends, and say whether the first has just ended a round trip."""
    labels, top = rungs.labels, read(rungs.labels, last)
    top = jnp.where(top == FROM_PRIOR, FROM_POSTERIOR, top)
    relabelled = put(labels, last, top).at[0].set(FROM_PRIOR)
    return rungs._replace(labels=relabelled), labels[0] == FROM_POSTERIOR


def _swap(
    betas: Array, are_usable: Array, key: Array, parity: Array, pair: Array, rungs: Rungs
) -> Rungs:
    """Swap the points of rungs k and k + 1 with probability min(1, (L_k / L_k+1)^(β_k+1 - β_k))."""
    k = 2 * pair + parity

    def rise(rows: Array) -> Array:
        return read(rows, k + 1) - read(rows, k)

    log_uniform = jnp.log(uniforms(subkey(key, pair), 1)[0])
    is_accepted = log_uniform < -rise(betas) * rise(rungs.log_likelihoods)
    is_accepted = jnp.where(k == 0, are_usable, is_accepted)

    def exchange(rows: Array) -> Array:
        both = lax.dynamic_slice_in_dim(rows, k, 2)
        return lax.dynamic_update_slice_in_dim(rows, jnp.where(is_accepted, both[::-1], both), k, 0)

    return Rungs(*map(exchange, rungs[:3]), *rungs[3:])
