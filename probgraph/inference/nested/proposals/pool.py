"""Calling the likelihood from several threads, within a budget and under a progress bar."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from probgraph.core.runtime import callbacks, processes, xla
from probgraph.inference.hardware import available_cores
from probgraph.inference.nested.evidence import ABOVE_ZERO
from probgraph.inference.nested.problem import MIN_POINTS_PER_RUN, NestedSettings
from probgraph.inference.nested.proposals.kernel import (
    CallCounts,
    WalkKernel,
    WalkRequest,
    direction_count,
)
from probgraph.inference.progress import CHUNK_SECONDS, REFRESH_SECONDS, Stages

MIN_CACHED_SECONDS = 5e-6  # for a quicker call, the digest would be a noticeable part of the cost
Item = TypeVar("Item")
Result = TypeVar("Result")


class PackedCache(NamedTuple):
    """A `LikelihoodCache` as a checkpoint stores it.

    Attributes:
        keys: The digest of each entry's inputs.
        ends: Where each entry ends in `numbers`.
        numbers: For each, the calls, the NaNs, a position that gave one, and the finished rows.
    """

    keys: list[str]
    ends: list[int]
    numbers: np.ndarray


class LikelihoodCache:
    """The kernel's results since the last state that a checkpoint holds. Any thread may add.

    With a slow likelihood, one round can take hours. A resumed run repeats the same requests, and
    finds their results here. Each is kept under a digest of its inputs, so one that a later release
    no longer makes is just never used.
    """

    def __init__(self, size: int, earlier: PackedCache | None = None) -> None:
        self._size = size
        self._earlier: dict[str, np.ndarray] = {}
        if earlier is not None:
            self._earlier = dict(zip(earlier.keys, np.split(earlier.numbers, earlier.ends)))
        self._all = dict(self._earlier)

    def is_worthwhile(self, seconds_per_call: float) -> bool:
        return bool(self._earlier) or seconds_per_call > MIN_CACHED_SECONDS

    @staticmethod
    def key(*inputs: ArrayLike) -> str:
        digest = hashlib.sha256()
        for part in inputs:
            digest.update(np.ascontiguousarray(part, float).data)
        return digest.hexdigest()[:32]

    def store(self, key: str, rows: np.ndarray, spent: CallCounts) -> None:
        """Store the finished rows of a request, and the calls that they took."""
        position = spent.nan_position if spent.nans else np.zeros(self._size)
        self._all[key] = np.concatenate([[spent.calls, spent.nans], position, rows.ravel()])

    def look_up(self, key: str, rows: np.ndarray, allowance: int) -> tuple[int, CallCounts]:
        """Fill in the stored rows, if the allowance covers them. Returns their number and cost."""
        if (numbers := self._earlier.get(key)) is None or numbers[0] >= allowance:
            return 0, CallCounts(0, 0, None)
        (calls, nans), position, known = np.split(numbers, [2, 2 + self._size])
        count = len(known) // rows.shape[1]
        rows[:count] = known.reshape(count, rows.shape[1])
        return count, CallCounts(int(calls), int(nans), position if nans else None)

    def pack(self) -> PackedCache:
        entries = self._all.copy()
        ends = np.cumsum([len(x) for x in entries.values()], dtype=int).tolist()
        return PackedCache(list(entries), ends, np.concatenate([np.empty(0), *entries.values()]))


class LikelihoodPool:
    """Runs rounds of independent tasks on threads, so that the thread count changes no result.

    If the kernel spans processes, each does all the tasks in order, and all stop when one does.

    Attributes:
        counts: The calls of all finished rounds.
        stopped: Why no more calls may be made. Empty while they may.
        cache: Where results are kept, if there is a checkpoint.
        on_progress: Called often, on the thread that calls `map`.
    """

    def __init__(self, kernel: WalkKernel, settings: NestedSettings, began: float) -> None:
        self.kernel, self.counts, self.stopped = kernel, CallCounts(0, 0, None), ""
        self.deadline = began + (settings.max_seconds or math.inf)
        self._max_calls = settings.max_calls or 2**53
        threads = 1 if kernel.spans_processes else settings.threads or available_cores()
        self._executor = ThreadPoolExecutor(threads, "probgraph-nested")
        self._is_interrupted = False
        self.cache: LikelihoodCache | None = None
        self.on_progress: Callable[[], None] = lambda: None
        self._bar = Stages(settings.progress, " calls", total=settings.max_calls, unit_scale=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped = self.stopped or "interrupted"  # for any task that an error left running
        self._executor.shutdown()
        self._bar.close()

    @property
    def calls_left(self) -> int:
        return self._max_calls - self.counts.calls

    def set_stage(self, stage: str, status: str = "") -> None:
        self._bar.rename(stage, status)

    def map(
        self, task: Callable[[Item, BudgetedLikelihood], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Run `task` on each item, with an equal share of the calls that are left.

        After a budget runs out, or Ctrl-C, the tasks get fewer rows than they ask for, and return.
        """

        def work(item: Item, likelihood: BudgetedLikelihood) -> Result:
            with xla.double_precision():
                return task(item, likelihood)

        likelihoods = [BudgetedLikelihood(self, self.calls_left // len(items)) for _ in items]
        futures = [self._executor.submit(work, *pair) for pair in zip(items, likelihoods)]
        try:
            while wait(futures, REFRESH_SECONDS).not_done:
                self._show(likelihoods)
                self.on_progress()
        except KeyboardInterrupt:
            self._is_interrupted = True
            if not self.kernel.spans_processes:
                self.stopped = "interrupted"
        results = [future.result() for future in futures]
        self._show(likelihoods)
        for likelihood in likelihoods:
            self.counts = _add_counts(self.counts, likelihood.counts)
            if likelihood.is_cut_short and not self.stopped:
                self.stopped = "max_calls"
        return results

    def probe(self, positions: np.ndarray) -> np.ndarray:
        """The log likelihoods of a few positions, which are not counted and obey no budget."""
        with xla.double_precision():
            return BudgetedLikelihood(self, 0).probe(positions)

    def check_stop(self, inputs: Sequence[float]) -> None:
        """Before a chunk, set `stopped` if need be. Every process must give the same `inputs`."""
        kernel, reason = self.kernel, "interrupted" * self._is_interrupted
        reason = reason or "max_seconds" * (time.perf_counter() > self.deadline)
        if kernel.spans_processes:
            own = reason, kernel.seconds_per_call, [*map(float, inputs)]
            reasons, seconds, all_inputs = zip(*processes.all_gather(own, "a batch of live points"))
            if all_inputs.count(all_inputs[0]) < len(all_inputs):
                raise processes.HostsError(
                    "The processes hold different live points. Nested sampling needs them all to "
                    "round alike, on the same kind of processor and with the same libraries."
                )
            reason, kernel.seconds_per_call = max(reasons), min(seconds)
        if reason and not self.stopped:
            self.stopped = reason

    def _show(self, likelihoods: list[BudgetedLikelihood]) -> None:
        self._bar.show(self.counts.calls + sum(x.counts.calls for x in likelihoods))


class BudgetedLikelihood:
    """One task's access to the likelihood. Past its allowance, it returns only the first rows."""

    def __init__(self, pool: LikelihoodPool, allowance: int) -> None:
        self.counts, self.is_cut_short = CallCounts(0, 0, None), False
        self._pool, self._allowance = pool, allowance
        self._data, self._component = pool.kernel.data, 0
        size = pool.kernel.size
        self._table = xla.aligned_zeros((pool.kernel.capacity, size + 1))
        self._directions = xla.aligned_zeros((direction_count(size), size + 1))

    def select_component(self, number: int) -> None:
        """From now on evaluate one component of a mixture, or with 0 the whole likelihood."""
        selector = self._pool.kernel.place_data((np.array(float(number)),))
        self._data, self._component = (*selector, *self._data[1:]), number

    def evaluate(self, positions: np.ndarray) -> np.ndarray:
        """The log likelihoods, with minus infinity for NaN and for a point outside the cube."""
        rows = np.column_stack([positions, np.zeros(len(positions))])
        values = self._run(self._pool.kernel.run, rows, 0, -np.inf, 0)[:, -1]
        return np.where(values > ABOVE_ZERO, values, -np.inf)

    def evaluate_all(self, positions: np.ndarray) -> np.ndarray:
        """`evaluate` along the last axis of any array. Past the allowance, it gives -inf."""
        values = np.full(positions.shape[:-1], -np.inf)
        found = self.evaluate(positions.reshape(-1, positions.shape[-1]))
        values.reshape(-1)[: len(found)] = found
        return values

    def walk(
        self,
        rows: np.ndarray,
        directions: np.ndarray,
        moves: int,
        contour: float,
        seed: int,
        in_probit: bool,
    ) -> np.ndarray:
        """Each row, a position and its log likelihood, after `moves` moves above `contour`."""
        self._directions[:] = directions
        run = self._pool.kernel.in_probit() if in_probit else self._pool.kernel.run
        return self._run(run, rows, moves, contour, seed)

    def probe(self, positions: np.ndarray) -> np.ndarray:
        self._table[: len(positions), :-1] = positions
        request = WalkRequest(len(positions), 0, -np.inf, len(positions), 0)
        return self._chunk(self._pool.kernel.run, request)[0][:, -1]

    def _run(self, run: Any, rows: np.ndarray, moves: int, contour: float, seed: int) -> np.ndarray:
        kernel, cache, before = self._pool.kernel, self._pool.cache, self.counts
        key, done, spent = None, 0, CallCounts(0, 0, None)
        results = rows if moves else rows[:, -1:]
        if cache is not None and cache.is_worthwhile(kernel.seconds_per_call):
            walk = (self._directions, [moves, contour, seed, run is kernel.run]) if moves else ()
            key = cache.key(rows, *walk, [self._component] if self._component else [])
            done, spent = cache.look_up(key, results, self._allowance - before.calls)
            self.counts = _add_counts(before, spent)
        while done < len(rows) and self._may_continue((len(rows), done, moves, contour, seed)):
            fitting = CHUNK_SECONDS / (kernel.seconds_per_call * max(4 * moves, 1))
            blocks = max(int(fitting) // kernel.width, 1)
            count = min(blocks * kernel.width, kernel.capacity, len(rows) - done)
            self._table[:count] = rows[done : done + count]
            allowance = self._allowance - self.counts.calls
            try:
                request = WalkRequest(count, moves, contour, allowance, seed + done)
                moved, counts = self._chunk(run, request)
            except KeyboardInterrupt:  # raised inside a likelihood in Python
                self._pool.stopped = "interrupted"
                continue
            rows[done : done + len(moved)] = moved
            done, spent = done + len(moved), _add_counts(spent, counts)
            self.counts = _add_counts(before, spent)
            # The calls of a walk that the budget cut short would be counted twice.
            if cache is not None and key is not None and counts.calls < allowance:
                cache.store(key, results[:done], spent)
        if (rows[:done, -1] == np.inf).any():
            raise ValueError(
                "the log likelihood is plus infinity at some points, so there is no evidence to "
                "find. Look for a scale that can reach zero, or for an overflow."
            )
        return rows[:done]

    def _chunk(self, run: Any, request: WalkRequest) -> tuple[np.ndarray, CallCounts]:
        kernel, began = self._pool.kernel, time.perf_counter()
        with callbacks.original_errors():
            table, done, found = run(
                self._table, self._directions, np.array(request, float), self._data
            )
            moved = np.asarray(table)[: int(np.asarray(done))]
            calls, nans = int(np.asarray(found.calls)), int(np.asarray(found.nans))
        kernel.seconds_per_call = max(time.perf_counter() - began, 1e-6) / max(calls, 1)
        return moved, CallCounts(calls, nans, np.array(found.nan_position) if nans else None)

    def _may_continue(self, inputs: Sequence[float]) -> bool:
        pool = self._pool
        # However long compiling took, each run gets a few points to report.
        has_begun = pool.counts.calls + self.counts.calls >= MIN_POINTS_PER_RUN
        pool.check_stop(inputs)
        is_halted = bool(pool.stopped) and (has_begun or pool.stopped != "max_seconds")
        self.is_cut_short = is_halted or self.counts.calls >= self._allowance
        return not self.is_cut_short


def _add_counts(first: CallCounts, second: CallCounts) -> CallCounts:
    position = first.nan_position if first.nans else second.nan_position
    return CallCounts(first.calls + second.calls, first.nans + second.nans, position)
