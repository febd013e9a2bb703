"""What the likelihood has answered since the last state that a checkpoint holds.

With a slow likelihood one round, or the importance stage, can take hours. A resumed run asks the
same questions again, and gets these answers for nothing. Each is filed under a digest of its
question, so one that a later release no longer asks is just never used.
"""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from probgraph.core.runtime import callbacks, processes, xla
from probgraph.inference.hardware import available_cores
from probgraph.inference.nested.evidence import ABOVE_ZERO
from probgraph.inference.nested.problem import FEWEST_PER_RUN, Settings
from probgraph.inference.nested.proposals.kernel import Controls, Kernel, Tally, direction_count
from probgraph.inference.progress import CHUNK_SECONDS, REFRESH_SECONDS, Stages

WORTH_KEEPING = 5e-6  # seconds for a call, below which the digest would cost a part of that


class Packed(NamedTuple):
    """Answers as a file holds them.

    Attributes:
        keys: The digest of each question.
        ends: Where each answer ends among the numbers.
        numbers: For each, the calls, the NaNs, a position that gave one, and the finished rows.
    """

    keys: list[str]
    ends: list[int]
    numbers: np.ndarray


class Answers:
    """Answers for positions of length `size`. Meters on any thread may add to them."""

    def __init__(self, size: int, earlier: Packed | None = None) -> None:
        self._size = size
        self._earlier: dict[str, np.ndarray] = {}
        if earlier is not None:
            self._earlier = dict(zip(earlier.keys, np.split(earlier.numbers, earlier.ends)))
        self._all = dict(self._earlier)

    def are_worth_keeping(self, seconds_per_call: float) -> bool:
        return bool(self._earlier) or seconds_per_call > WORTH_KEEPING

    @staticmethod
    def key(*question: ArrayLike) -> str:
        digest = hashlib.sha256()
        for part in question:
            digest.update(np.ascontiguousarray(part, float).data)
        return digest.hexdigest()[:32]

    def note(self, key: str, rows: np.ndarray, spent: Tally) -> None:
        """The first rows of an answer, and what they took."""
        position = spent.nan_position if spent.nans else np.zeros(self._size)
        self._all[key] = np.concatenate([[spent.calls, spent.nans], position, rows.ravel()])

    def recall(self, key: str, rows: np.ndarray, allowance: int) -> tuple[int, Tally]:
        """Fill the first `rows`, if the allowance covers that. Returns how many, and their cost."""
        if (numbers := self._earlier.get(key)) is None or numbers[0] >= allowance:
            return 0, Tally(0, 0, None)
        (calls, nans), position, known = np.split(numbers, [2, 2 + self._size])
        count = len(known) // rows.shape[1]
        rows[:count] = known.reshape(count, rows.shape[1])
        return count, Tally(int(calls), int(nans), position if nans else None)

    def packed(self) -> Packed:
        answers = self._all.copy()
        ends = np.cumsum([len(x) for x in answers.values()], dtype=int).tolist()
        return Packed(list(answers), ends, np.concatenate([np.empty(0), *answers.values()]))


# Calling the likelihood from several threads, within a budget and under a progress bar.


Item = TypeVar("Item")
Result = TypeVar("Result")


class Crew:
    """Does rounds of tasks that share nothing, so that threads change no result.

    If the kernel spans processes, each does all the tasks in order, and all stop when one does.

    Attributes:
        tally: The calls of all finished rounds.
        stopped: Why no more calls may be made. Empty while they may.
        answers: Where the meters note what the likelihood gave, if there is a checkpoint.
        on_progress: Called often, on the thread that calls `map`.
    """

    def __init__(self, kernel: Kernel, settings: Settings, began: float) -> None:
        self.kernel, self.tally, self.stopped = kernel, Tally(0, 0, None), ""
        self.deadline = began + (settings.max_seconds or math.inf)
        self._max_calls = settings.max_calls or 2**53
        threads = 1 if kernel.spans_processes else settings.threads or available_cores()
        self._pool = ThreadPoolExecutor(threads, "probgraph-nested")
        self._is_interrupted = False
        self.answers: Answers | None = None
        self.on_progress: Callable[[], None] = lambda: None
        self._bar = Stages(settings.progress, " calls", total=settings.max_calls, unit_scale=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped = self.stopped or "interrupted"  # for any task that an error left running
        self._pool.shutdown()
        self._bar.close()

    @property
    def calls_left(self) -> int:
        return self._max_calls - self.tally.calls

    def announce(self, stage: str, status: str = "") -> None:
        self._bar.rename(stage, status)

    def map(self, task: Callable[[Item, Meter], Result], items: Sequence[Item]) -> list[Result]:
        """`task` on each item, with an equal share of the calls that are left.

        A budget or Ctrl-C makes the meters give short answers, and the tasks end in good order.
        """
        meters = [Meter(self, self.calls_left // len(items)) for _ in items]
        futures = [self._pool.submit(partial(_work, task, x, own)) for x, own in zip(items, meters)]
        try:
            while wait(futures, REFRESH_SECONDS).not_done:
                self._show(meters)
                self.on_progress()
        except KeyboardInterrupt:
            self._is_interrupted = True
            if not self.kernel.spans_processes:
                self.stopped = "interrupted"
        results = [future.result() for future in futures]
        self._show(meters)
        for meter in meters:
            self.tally = _added(self.tally, meter.tally)
            if meter.is_cut_short and not self.stopped:
                self.stopped = "max_calls"
        return results

    def probe(self, positions: np.ndarray) -> np.ndarray:
        """The log likelihoods of a few positions, which are not counted and obey no budget."""
        with xla.double_precision():
            return Meter(self, 0).probe(positions)

    def look_up(self, question: Sequence[float]) -> None:
        """Before a chunk, see whether to stop. Each process must have come with this `question`."""
        kernel, reason = self.kernel, "interrupted" * self._is_interrupted
        reason = reason or "max_seconds" * (time.perf_counter() > self.deadline)
        if kernel.spans_processes:
            own = reason, kernel.seconds_per_call, [*map(float, question)]
            reasons, seconds, questions = zip(*processes.everyones(own, "a batch of live points"))
            if questions.count(questions[0]) < len(questions):
                raise processes.HostsError(
                    "The processes hold different live points. Nested sampling needs them all to "
                    "round alike, on the same kind of processor and with the same libraries."
                )
            reason, kernel.seconds_per_call = max(reasons), min(seconds)
        if reason and not self.stopped:
            self.stopped = reason

    def _show(self, meters: list[Meter]) -> None:
        self._bar.show(self.tally.calls + sum(meter.tally.calls for meter in meters))


class Meter:
    """One task's use of the likelihood. Past the budget, it answers only the first rows asked."""

    def __init__(self, crew: Crew, allowance: int) -> None:
        self.tally, self.is_cut_short = Tally(0, 0, None), False
        self._crew, self._allowance = crew, allowance
        size = crew.kernel.size
        self._table = xla.aligned_zeros((crew.kernel.capacity, size + 1))
        self._directions = xla.aligned_zeros((direction_count(size), size + 1))

    def evaluate(self, positions: np.ndarray) -> np.ndarray:
        """The log likelihoods, with minus infinity for NaN and for a point outside the cube."""
        rows = np.column_stack([positions, np.zeros(len(positions))])
        values = self._run(self._crew.kernel.run, rows, 0, -np.inf, 0)[:, -1]
        return np.where(values > ABOVE_ZERO, values, -np.inf)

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
        self._directions[:], kernel = directions, self._crew.kernel
        return self._run(
            kernel.in_probit() if in_probit else kernel.run, rows, moves, contour, seed
        )

    def probe(self, positions: np.ndarray) -> np.ndarray:
        self._table[: len(positions), :-1] = positions
        controls = Controls(len(positions), 0, -np.inf, len(positions), 0)
        return self._chunk(self._crew.kernel.run, controls)[0][:, -1]

    def _run(self, run: Any, rows: np.ndarray, moves: int, contour: float, seed: int) -> np.ndarray:
        kernel, answers, before = self._crew.kernel, self._crew.answers, self.tally
        key, done, spent = None, 0, Tally(0, 0, None)
        results = rows if moves else rows[:, -1:]
        if answers is not None and answers.are_worth_keeping(kernel.seconds_per_call):
            walk = (self._directions, [moves, contour, seed, run is kernel.run]) if moves else ()
            key = answers.key(rows, *walk)
            done, spent = answers.recall(key, results, self._allowance - before.calls)
            self.tally = _added(before, spent)
        while done < len(rows) and self._may_go_on((len(rows), done, moves, contour, seed)):
            fitting = CHUNK_SECONDS / (kernel.seconds_per_call * max(4 * moves, 1))
            waves = max(int(fitting) // kernel.wave, 1)
            count = min(waves * kernel.wave, kernel.capacity, len(rows) - done)
            self._table[:count] = rows[done : done + count]
            allowance = self._allowance - self.tally.calls
            try:
                controls = Controls(count, moves, contour, allowance, seed + done)
                moved, tally = self._chunk(run, controls)
            except KeyboardInterrupt:  # raised inside a likelihood in Python
                self._crew.stopped = "interrupted"
                continue
            rows[done : done + len(moved)] = moved
            done, spent = done + len(moved), _added(spent, tally)
            self.tally = _added(before, spent)
            # The calls of a walk that the budget cut short would be counted twice.
            if answers is not None and key is not None and tally.calls < allowance:
                answers.note(key, results[:done], spent)
        if (rows[:done, -1] == np.inf).any():
            raise ValueError(
                "the log likelihood is plus infinity at some points, so there is no evidence to "
                "find. Look for a scale that can reach zero, or for an overflow."
            )
        return rows[:done]

    def _chunk(self, run: Any, controls: Controls) -> tuple[np.ndarray, Tally]:
        kernel, began = self._crew.kernel, time.perf_counter()
        with callbacks.original_errors():
            table, done, found = run(
                self._table, self._directions, np.array(controls, float), kernel.data
            )
            moved = np.asarray(table)[: int(np.asarray(done))]
            calls, nans = int(np.asarray(found.calls)), int(np.asarray(found.nans))
        kernel.seconds_per_call = max(time.perf_counter() - began, 1e-6) / max(calls, 1)
        return moved, Tally(calls, nans, np.array(found.nan_position) if nans else None)

    def _may_go_on(self, question: Sequence[float]) -> bool:
        crew = self._crew
        # However long compiling took, each run gets a few points to report.
        has_begun = crew.tally.calls + self.tally.calls >= FEWEST_PER_RUN
        crew.look_up(question)
        is_halted = bool(crew.stopped) and (has_begun or crew.stopped != "max_seconds")
        self.is_cut_short = is_halted or self.tally.calls >= self._allowance
        return not self.is_cut_short


def _work(task: Callable[[Item, Meter], Result], item: Item, meter: Meter) -> Result:
    with xla.double_precision():
        return task(item, meter)


def _added(first: Tally, second: Tally) -> Tally:
    position = first.nan_position if first.nans else second.nan_position
    return Tally(first.calls + second.calls, first.nans + second.nans, position)
