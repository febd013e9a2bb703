"""One chain of the tempering sampler on the host, and the records that a checkpoint keeps."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probgraph.inference.mcmc.backends.buffer import DrawBuffer
from probgraph.inference.progress import CHUNK_SECONDS
from probgraph.inference.tempering.kernel import (
    Controls,
    Ladder,
    Records,
    Rungs,
    TemperingKernel,
    record_shapes,
)


class Warmup(NamedTuple):
    """The warm-up between two rounds."""

    ladder: Ladder
    rounds: int = 0
    draws: int = 0  # of each chain
    gradients: int = 0  # of all chains
    is_settled: bool = False
    is_done: bool = False


class Plan(NamedTuple):
    """How to take a run of draws."""

    first_draw: int  # its number, which sets the random numbers
    max_depth: int
    target_accept: float = 0.0  # 0 keeps the step sizes fixed
    kept_moves: int = 0  # the last draws, whose `Records.moves` are kept


class Snapshot(NamedTuple):
    """A chain after some draws of a run."""

    count: int  # type: ignore[assignment]
    rungs: Rungs


class TemperingBuffer(DrawBuffer):
    """One chain's `Records` of a run of draws."""

    def __init__(self, positions: np.ndarray, plan: Plan, rungs: int) -> None:
        count, size = positions.shape
        _, *shapes, move_shape = record_shapes(rungs, size)
        moves = np.zeros((min(plan.kept_moves, count), *move_shape))
        self.records = Records._make([positions, *(np.zeros((count, *x)) for x in shapes), moves])
        super().__init__(**self.records._asdict())

    def append(self, records: Records, rungs: Rungs) -> None:
        """Add a chunk's draws, after which the chain is at `rungs`."""
        end = self.count + len(records.positions)
        for rows, new in zip(self.records, records):
            skipped = len(self.positions) - len(rows)  # a shorter column keeps the last draws
            if (kept := min(end - skipped, len(new))) > 0:
                rows[end - skipped - kept : end - skipped] = new[-kept:]
        self.count, self.snapshot = end, Snapshot(end, rungs)


class TemperingChain:
    """A point on every rung, as a `ThreadedChain`."""

    def __init__(self, kernel: TemperingKernel, seed: np.random.SeedSequence, rungs: Rungs) -> None:
        self.rungs, self.seconds_per_draw = rungs, math.inf
        self._kernel, self._key = kernel, seed.generate_state(1, np.uint64)[0]

    def snapshot(self) -> Snapshot:
        return Snapshot(0, self.rungs)

    def run(self, draws: TemperingBuffer, plan: Plan) -> Iterator[int]:
        """Fill the rest of `draws`, yielding their count after each chunk."""
        kernel = self._kernel
        self.rungs = (draws.snapshot or self.snapshot()).rungs
        while left := len(draws.positions) - draws.count:
            count = min(left, kernel.block, max(1, int(CHUNK_SECONDS / self.seconds_per_draw)))
            first, began = plan.first_draw + draws.count, time.perf_counter()
            controls = Controls(
                self._key, first, count, kernel.rungs, plan.max_depth, plan.target_accept
            )
            self.rungs, records = kernel.run(self.rungs, controls)
            self.seconds_per_draw = max(time.perf_counter() - began, 1e-9) / count
            draws.append(records, self.rungs)
            yield draws.count
