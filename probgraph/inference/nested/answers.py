"""What the likelihood has answered since the last state that a checkpoint holds.

With a slow likelihood one round, or the importance stage, can take hours. A resumed run asks the
same questions again, and gets these answers for nothing. Each is filed under a digest of its
question, so one that a later release no longer asks is just never used.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from probgraph.inference.nested.moves import Tally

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
