"""Running chains side by side on threads, under a progress bar."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Protocol, Self

from probgraph.core import backend
from probgraph.inference.mcmc.chain import Draws, Plan
from probgraph.inference.mcmc.settings import Settings

REFRESH_SECONDS = 0.1
WORTH_THREADS = 0.002  # seconds of work below which handing it over costs more than it saves


class Runnable(Protocol):
    """A chain of any sampler."""

    seconds_per_draw: float

    def run(self, draws: Draws, plan: Plan) -> Iterator[int]: ...


class Runner:
    """Takes chains through runs of draws. Chains share nothing, so threads change no result.

    Chains take turns chunk by chunk, so that an interruption finds them about equally far on.
    """

    def __init__(self, settings: Settings) -> None:
        self._chains = settings.chains
        self._threads = min(settings.threads or available_cores(), settings.chains)
        self._pool = ThreadPoolExecutor(self._threads, "probgraph-chain")
        self._stop = threading.Event()
        self._bar: Any = None
        if settings.progress:
            from tqdm import tqdm

            self._bar = tqdm(desc="Starting", unit=" draws", dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()
        if self._bar is not None:
            self._bar.close()

    def announce(self, stage: str, draws_per_chain: int | None) -> None:
        """Begin a new stage on the progress bar."""
        if self._bar is not None:
            self._bar.set_description(stage, refresh=False)
            self._bar.total = draws_per_chain and draws_per_chain * self._chains
            self._bar.reset()

    def fill(self, chains: Sequence[Runnable], draws: Sequence[Draws], plan: Plan) -> None:
        """Run each chain until its `draws` are full. An exception stops them all."""
        turns = deque(chain.run(each, plan) for chain, each in zip(chains, draws))
        seconds = sum(c.seconds_per_draw * len(each.positions) for c, each in zip(chains, draws))
        shown = self._bar.n if self._bar is not None else 0

        def show() -> None:
            if self._bar is not None:
                self._bar.update(shown + sum(each.count for each in draws) - self._bar.n)

        if self._threads == 1 or seconds < WORTH_THREADS:
            while _take_turn(turns):
                show()
            return
        try:
            pending = {self._pool.submit(self._work, turns) for _ in range(self._threads)}
            while pending:
                done, pending = wait(pending, REFRESH_SECONDS, "FIRST_EXCEPTION")
                for future in done:
                    future.result()
                show()
        except BaseException:
            self._stop.set()
            self._pool.shutdown()
            raise

    def _work(self, turns: deque[Iterator[int]]) -> None:
        with backend.double_precision():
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


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
