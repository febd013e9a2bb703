"""Running chains side by side on threads, under a progress bar and with a checkpoint."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import numpy as np

from probgraph.core.runtime import xla
from probgraph.inference.hardware import available_cores
from probgraph.inference.mcmc.backends.buffer import DrawBuffer, SavedDraws
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.progress import REFRESH_SECONDS, Stages

if TYPE_CHECKING:
    from probgraph.inference.checkpoint import Checkpoint
    from probgraph.inference.checkpoint.schema import Schema

R = TypeVar("R", bound=DrawBuffer)

WORTH_THREADS = 0.002  # seconds of work below which handing it over costs more than it saves


class Runnable(Protocol):
    """A chain of any sampler."""

    seconds_per_draw: float

    def snapshot(self) -> Any: ...

    def run(self, buffer: Any, plan: Any, /) -> Iterator[int]: ...


class Runner:
    """Takes chains through runs of draws. Chains share nothing, so threads change no result.

    Chains take turns chunk by chunk, so that an interruption finds them about equally far on.
    """

    def __init__(self, settings: Settings, checkpoint: Checkpoint | None = None) -> None:
        self._chains, self._checkpoint = settings.chains, checkpoint
        self._began = time.perf_counter()
        self._resumed: Sequence[SavedDraws] = ()
        self._threads = min(settings.threads or available_cores(), settings.chains)
        self._pool = ThreadPoolExecutor(self._threads, "probgraph-chain")
        self._stop = threading.Event()
        self._bar = Stages(settings.progress, " draws")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()
        self._bar.close()

    @property
    def seconds(self) -> float:
        """The time so far, in this process and in those that it goes on from."""
        return time.perf_counter() - self._began

    def resume(self, schema: Callable[[], Schema]) -> tuple[Any, list[Any]]:
        """The checkpoint's tuning and snapshots, if any. Its draws go in the next `rooms`."""
        if self._checkpoint is None or (saved := self._checkpoint.load_state(schema())) is None:
            return None, []
        self._resumed = saved["chains"]
        self._began -= saved["seconds"]
        return saved["warmup"], [each.snapshot for each in self._resumed]

    def announce(self, stage: str, draws_per_chain: int | None, done: int = 0) -> None:
        """Begin a new stage on the progress bar, of which each chain has `done` some."""
        self._bar.restart(stage, draws_per_chain and draws_per_chain * self._chains)
        self._bar.show(done * self._chains)

    def rooms(
        self,
        make: Callable[[np.ndarray], R],
        count: int,
        size: int,
        after: Sequence[DrawBuffer] = (),
    ) -> tuple[np.ndarray, list[R]]:
        """An array of (chain, `count`, `size`), and a buffer in it for each chain.

        They begin with the draws in `after` or in the checkpoint, and keep any beyond `count`.
        """
        earlier, self._resumed = self._resumed or [buffer.save() for buffer in after], ()
        lengths = [max(count, each.snapshot.count) for each in earlier] or [count] * self._chains
        positions = np.empty((self._chains, max(lengths), size))
        rooms = [make(rows[:length]) for rows, length in zip(positions, lengths)]
        for buffer, saved in zip(rooms, earlier):
            buffer.restore(saved)
        return positions[:, :count], rooms

    def fill(
        self, chains: Sequence[Runnable], rooms: Sequence[DrawBuffer], plan: object, tuning: object
    ) -> None:
        """Run each chain until its buffer is full. An exception stops them all.

        `tuning` is the rest of the sampler's state, from which it would come straight back here.
        """
        checkpoint = self._checkpoint
        if checkpoint is not None and any(buffer.count < len(buffer.positions) for buffer in rooms):
            for chain, buffer in zip(chains, rooms):
                buffer.snapshot = buffer.snapshot or chain.snapshot()
            checkpoint.set_state(
                lambda: {
                    "warmup": tuning,
                    "chains": [buffer.save() for buffer in rooms],
                    "seconds": self.seconds,
                }
            )
        turns = deque(chain.run(buffer, plan) for chain, buffer in zip(chains, rooms))
        seconds = sum(
            c.seconds_per_draw * len(buffer.positions) for c, buffer in zip(chains, rooms)
        )
        shown = self._bar.count

        def report() -> None:
            self._bar.show(shown + sum(buffer.count for buffer in rooms))
            if checkpoint is not None:
                checkpoint.maybe_save()

        if self._threads == 1 or seconds < WORTH_THREADS:
            while _take_turn(turns):
                report()
            return
        try:
            pending = {self._pool.submit(self._work, turns) for _ in range(self._threads)}
            while pending:
                done, pending = wait(pending, REFRESH_SECONDS, "FIRST_EXCEPTION")
                for future in done:
                    future.result()
                report()
        except BaseException:
            self._stop.set()
            self._pool.shutdown()
            raise

    def _work(self, turns: deque[Iterator[int]]) -> None:
        with xla.double_precision():
            while not self._stop.is_set() and _take_turn(turns):
                pass


def _take_turn(turns: deque[Iterator[int]]) -> bool:
    """Run one chunk of the chain that has waited longest, if any is waiting."""
    try:
        run = turns.popleft()
    except IndexError:
        return False
    if next(run, None) is not None:
        turns.append(run)
    return True
