"""Weighted means, and tables of them that grow by a row at a time."""

from __future__ import annotations

import bisect
import math
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Metrics = Mapping[str, tuple[float, ...]]  # (mean, weight)

_UNMEASURED = math.nan, 0.0


class Table(Mapping[str, np.ndarray]):
    """Columns by name: "step", and the mean of each metric there, which is NaN if it had none."""

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """`arrays` has the column "step", and rows of (mean, weight) for each metric."""
        columns = {"step": np.empty(0)} if arrays is None else dict(arrays)
        self._steps = array("q", columns.pop("step").astype(np.int64).tobytes())
        self._pairs = {
            name: array("d", x.astype(float).reshape(len(self._steps), 2).tobytes())
            for name, x in columns.items()
        }

    def record(self, step: int, metrics: Metrics) -> None:
        """Add a row. It counts once its step is in, so Ctrl-C cannot leave half of one."""
        count = len(self._steps)
        for name in metrics:
            if name not in self._pairs:
                self._pairs[name] = array("d", _UNMEASURED * count)
        for name, pairs in self._pairs.items():
            mean, weight = metrics.get(name, _UNMEASURED)
            pairs[2 * count :] = array("d", (mean, weight) if weight else _UNMEASURED)
        self._steps.append(step)

    def forget_after(self, step: int) -> None:
        del self._steps[bisect.bisect_right(self._steps, step) :]

    def at(self, step: int) -> dict[str, float]:
        """The means that were recorded at a step, if any were."""
        row = bisect.bisect_left(self._steps, step)
        is_there = step in self._steps[row : row + 1]
        return {name: x[2 * row] for name, x in self._pairs.items()} if is_there else {}

    def pairs(self, name: str) -> np.ndarray:
        """A metric's (mean, weight) at each step."""
        return np.array(self._pairs[name]).reshape(-1, 2)[: len(self._steps)]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The argument that makes this table again."""
        return {"step": self["step"]} | {name: self.pairs(name) for name in self._pairs}

    def __getitem__(self, name: str) -> np.ndarray:
        if name == "step":
            return np.array(self._steps, np.int64)
        if name not in self._pairs:
            raise KeyError(f"There is no metric named {name!r} among {list(self._pairs)}.")
        return self.pairs(name)[:, 0]

    def __iter__(self) -> Iterator[str]:
        return iter(["step", *self._pairs])

    def __len__(self) -> int:
        return 1 + len(self._pairs)

    def __repr__(self) -> str:
        return f"<{len(self._steps)} rows of {', '.join(self)}>"


class Tables(NamedTuple):
    """A run's tables. Their names are also those in a checkpoint."""

    training: Table
    evaluation: Table


def pooled(pairs: Any) -> tuple[float, float]:
    """The (mean, weight) of several together. One of no weight adds nothing, even if it is NaN."""
    means, weights = np.transpose(pairs)
    counted, total = weights != 0, float(weights.sum())
    return float(means[counted] @ weights[counted]) / total if total else math.nan, total
