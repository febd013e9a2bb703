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
from probgraph.inference.tempering.move import PROBE_GRADIENTS, move, subkey, uniforms
from probgraph.inference.tempering.path import Path, PathDensity
from probgraph.inference.tempering.peaks import PackedPeaks, Peak, jump
from probgraph.inference.traced import put, read

SCANS = 2  # in a draw
MIN_CAPACITY = 128  # ladders of up to so many rungs share one executable
USUAL_DEPTH = 12  # and so do limits on the tree up to this
MAX_LOG_STEP = 20.0
UNLABELLED, FROM_PRIOR, FROM_POSTERIOR = range(3)  # the end that a point visited last


class Ladder(NamedTuple):
    """What the chains share, with an entry for each rung from rung 1 on, and the peaks."""

    betas: np.ndarray
    metrics: tuple[Metric, ...]
    centrings: np.ndarray
    peaks: tuple[Peak, ...] = ()  # between which the last rung jumps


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
    moves: Any  # (scan, rung, 4, size): a position, its whitened gradient, and the change in each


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
        self.block = block = int(np.clip(2**14 // (capacity * self.size), 1, 32))
        packed = np.array([metrics.pack(x, self._max_rank) for x in ladder.metrics])
        shared = [
            self._pad(np.concatenate([x[:1], x])) for x in (ladder.betas, ladder.centrings, packed)
        ]
        rungs = Rungs(np.zeros((capacity, self.size)), *np.zeros((5, capacity)))
        shapes = record_shapes(capacity, self.size)
        records = Records(*(np.zeros((block, *shape)) for shape in shapes))
        peaks = PackedPeaks.of(ladder.peaks, self.size)
        with xla.double_precision():
            self._fixed = *jax.device_put((records, shared, peaks)), self._data
        controls = Controls(np.uint64(0), 0, 0, 0, 0, 0.0)
        self._run = xla.compile_function(
            self._function,
            rungs,
            controls,
            *self._fixed,
            one_kernel=True,
            serial=True,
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
    stats, counts = len(DrawStats._fields), len(Counts._fields)
    return Records((size,), (stats,), (SCANS, rungs), (counts,), (SCANS, rungs, 4, size))


class _State(NamedTuple):
    """What the loops of a chunk carry."""

    rungs: Rungs
    records: Records
    stack: Array  # working space for trees


def _chunk(
    path: Path,
    uniform_count: int,
    levels: int,
    rungs: Rungs,
    controls: Controls,
    records: Records,
    ladder: list[Array],
    peaks: PackedPeaks,
    data: Path,
) -> tuple[Rungs, Records]:
    (betas, centrings, packed), last = ladder, controls.rungs - 1
    stored = jnp.zeros(centrings.shape[1])  # the centring of a stored point

    def recentre(position: Array, old: Array, new: Array) -> Array:
        return path.recentre(position, old, new, data.recentre)[0]

    def log_posterior(position: Array) -> Array:
        return path.evaluate(position, stored, jnp.ones(()), data.evaluate)[0]

    def refresh(key: Array, rungs: Rungs) -> Rungs:
        """Draw the first point afresh, and let the last one jump."""
        (fresh,) = path.draw(uniforms(subkey(key, 0), uniform_count), data.draw)
        top = lax.fori_loop(
            0,
            jnp.minimum(peaks.number, 1),
            lambda _, x: jump(log_posterior, peaks, x, uniforms(subkey(key, 1), 2)),
            read(rungs.positions, last),
        )
        positions = put(rungs.positions, last, top).at[0].set(recentre(fresh, stored + 1, stored))
        log_likelihoods = rungs.log_likelihoods.at[0].set(-np.inf)  # until it is evaluated
        return rungs._replace(positions=positions, log_likelihoods=log_likelihoods)

    def explore(key: Array, row: Array, parity: Array, k: Array, state: _State) -> _State:
        """Move the point on rung k. Each rung's statistics replace those of the one before."""
        rungs, records, stack = state
        rung, centring = Rungs(*(read(x, k) for x in rungs)), read(centrings, k)
        start, end, stats, stack = move(
            lambda position: path.evaluate(position, centring, read(betas, k), data.evaluate),
            read(packed, k),
            recentre(rung.positions, stored, centring),
            rung.log_steps,
            jnp.where(k > 0, controls.max_depth, 0),
            stack,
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
        records = Records(
            _set(records.positions, rung.positions, row),
            _set(records.table, jnp.stack(stats), row),
            _set(records.log_likelihoods, rung.log_likelihoods, row, parity, k),
            _count(records.counts, row, Counts(0, 0, 0, stats.n_steps + PROBE_GRADIENTS)),
            _set(records.moves, jnp.stack([end.position, end.gradient, *changes]), row, parity, k),
        )
        return _State(Rungs(*(put(rows, k, x) for rows, x in zip(rungs, rung))), records, stack)

    def scan(index: Array, state: _State) -> _State:
        row, parity = index // SCANS, index % SCANS
        key = subkey(controls.key, SCANS * controls.first_draw + index)
        state = state._replace(rungs=refresh(subkey(key, 0), state.rungs))
        each_rung = partial(explore, subkey(key, 1), row, parity)
        rungs, records, stack = lax.fori_loop(0, controls.rungs, each_rung, state)

        usable = jnp.isfinite(rungs.log_likelihoods[:2]) & lax.map(
            lambda x: path.is_resolved(x, stored, data.is_resolved)[0], rungs.positions[:2]
        )
        rungs, round_trips = _label(rungs, last)
        counts = _count(records.counts, row, Counts(usable[0], usable[1], round_trips, 0))
        swap = partial(_swap, betas, usable.all(), subkey(key, 2), parity)
        rungs = lax.fori_loop(0, (controls.rungs - parity) // 2, swap, rungs)
        return _State(rungs, records._replace(counts=counts), stack)

    first = _State(rungs, records, jnp.zeros((levels, 3 * rungs.positions.shape[1])))
    return lax.fori_loop(0, SCANS * controls.draws, scan, first)[:2]


def _set(array: Array, value: Array, *index: Array) -> Array:
    """`array[index] = value`, with no scatter, which would split the kernel."""
    block = lax.expand_dims(value, range(len(index)))
    return lax.dynamic_update_slice(array, block, (*index, *[0] * value.ndim))


def _count(counts: Array, row: Array, more: Counts) -> Array:
    return put(counts, row, read(counts, row) + jnp.array(more, float))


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

    return Rungs._make([*map(exchange, rungs[:3]), *rungs[3:]])
