"""The base of the samplers whose chains run side by side on host threads."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Protocol

import numpy as np

from probgraph.core.runtime import xla
from probgraph.inference.hardware import available_cores
from probgraph.inference.mcmc.backends.buffer import DrawBuffer, SavedDraws
from probgraph.inference.mcmc.backends.threads import MIN_THREADED_SECONDS
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.progress import REFRESH_SECONDS
from probgraph.inference.run import Run, Sampler


class ThreadedChain(Protocol):
    """One chain of any sampler."""

    seconds_per_draw: float

    def snapshot(self) -> Any:
        """The state from which it would begin a run of draws."""

    def run(self, buffer: Any, plan: Any, /) -> Iterator[int]:
        """Fill the rest of the buffer, yielding after each chunk of work."""


class ThreadedSampler(Sampler):
    """Chains that share nothing, so the number of threads changes no result.

    They take turns chunk by chunk, so that an interruption finds them about equally far on.

    Attributes:
        chains: The `ThreadedChain`s, which a subclass makes in `start` or `restore_chains`.
        warmup: The warm-up's state, or None before its first window.
        plan: How to take the draws after warm-up. A subclass sets it in `warm_up`.
        buffers: Each chain's draws after warm-up.
    """

    def __init__(self, settings: Settings, size: int, draw_size: int | None = None) -> None:
        self.settings, self.size, self._draw_size = settings, size, draw_size or size
        self.chain_count, self.warmup_length = settings.chains, settings.warmup
        self.seeds = np.random.SeedSequence(settings.seed).spawn(settings.chains)
        self.chains: list[Any] = []
        self.warmup: Any = None
        self.plan: Any = None
        self.buffers: Sequence[Any] = ()
        self._positions = np.empty((settings.chains, 0, self._draw_size))
        self._resumed: Sequence[SavedDraws] = ()
        self._threads = min(settings.threads or available_cores(), settings.chains)

    @abstractmethod
    def restore_chains(self, snapshots: Sequence[Any]) -> list[Any]:
        """Chains that are ready to go on from these snapshots."""

    @abstractmethod
    def make_buffer(self, positions: np.ndarray, plan: Any) -> DrawBuffer:
        """A buffer for one chain's draws, which writes their positions into this array."""

    def resume(self, state: dict[str, Any]) -> None:
        self.warmup, self._resumed = state["warmup"], state["chains"]
        self.chains = self.restore_chains([each.snapshot for each in self._resumed])

    def take_window(
        self, run: Run, warmup: Any, length: int, plan: Any, done: int
    ) -> tuple[np.ndarray, list[Any]]:
        """Take `length` draws of warm-up, after the `done` before. Gives positions and buffers.

        `warmup` is the state from which a resumed warm-up would come straight back to this window.
        """
        positions, buffers = self._allocate(length, self.size, plan)
        self._fill(run, warmup, buffers, plan, done)
        return positions, buffers

    def sample(self, run: Run, count: int) -> None:
        self._positions, self.buffers = self._allocate(count, self._draw_size, self.plan)
        self._fill(run, self.warmup, self.buffers, self.plan)

    def draws(self) -> np.ndarray:
        return self._positions[:, : min((each.count for each in self.buffers), default=0)]

    def _allocate(self, count: int, size: int, plan: Any) -> tuple[np.ndarray, list[Any]]:
        """An array of (chain, `count`, `size`), and a buffer in it for each chain.

        They begin with the checkpoint's draws or those so far, and keep any beyond `count`.
        """
        earlier, self._resumed = self._resumed or [each.save() for each in self.buffers], ()
        lengths = [max(count, x.snapshot.count) for x in earlier] or [count] * self.chain_count
        positions = np.empty((self.chain_count, max(lengths), size))
        buffers = [self.make_buffer(rows[:n], plan) for rows, n in zip(positions, lengths)]
        for buffer, saved in zip(buffers, earlier):
            buffer.restore(saved)
        return positions[:, :count], buffers

    def _track(self, run: Run, warmup: Any, buffers: Sequence[DrawBuffer]) -> None:
        """Have any checkpoint save these buffers, from which the chains can go on."""
        for chain, buffer in zip(self.chains, buffers):
            buffer.snapshot = buffer.snapshot or chain.snapshot()
        run.set_state(lambda: {"warmup": warmup, "chains": [x.save() for x in buffers]})

    def _fill(
        self, run: Run, warmup: Any, buffers: Sequence[DrawBuffer], plan: Any, done: int = 0
    ) -> None:
        """Run each chain until its buffer is full."""
        pairs = list(zip(self.chains, buffers))
        if any(buffer.count < len(buffer.positions) for buffer in buffers):
            self._track(run, warmup, buffers)
        seconds = sum(chain.seconds_per_draw * len(buffer.positions) for chain, buffer in pairs)
        _run_in_turns(
            deque(chain.run(buffer, plan) for chain, buffer in pairs),
            1 if seconds < MIN_THREADED_SECONDS else self._threads,
            lambda: run.report(sum(done + buffer.count for buffer in buffers)),
        )


def _run_in_turns(turns: deque[Iterator[int]], threads: int, report: Callable[[], None]) -> None:
    """Exhaust the iterators, calling `report` often on this thread. An exception stops them all."""
    if threads == 1:
        while _take_turn(turns):
            report()
        return
    stop = threading.Event()

    def work() -> None:
        with xla.double_precision():
            while not stop.is_set() and _take_turn(turns):
                pass

    with ThreadPoolExecutor(threads, "probgraph-chain") as pool:
        try:
            pending = {pool.submit(work) for _ in range(threads)}
            while pending:
                finished, pending = wait(pending, REFRESH_SECONDS, "FIRST_EXCEPTION")
                for future in finished:
                    future.result()
                report()
        finally:
            stop.set()


def _take_turn(turns: deque[Iterator[int]]) -> bool:
    """Run one chunk of the chain that has waited longest, if any is waiting."""
    try:
        chunks = turns.popleft()
    except IndexError:
        return False
    if next(chunks, None) is not None:
        turns.append(chunks)
    return True
