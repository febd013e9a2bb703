"""The lanes as the host holds them: where they stand, and the draws that they have taken."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probgraph.inference.mcmc.kernels.chunk import Summary
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.kernels.vectorized import Records


class Stance(NamedTuple):
    """All that the lanes need to start a run of draws. The arrays have a row for each.

    Attributes:
        scales: The diagonal of each lane's metric.
        pooled: Whether the lane has the whole of `metric`, rather than a diagonal of its own.
        reversals: The more there are, the more gently the step size adapts.
        length: The most steps in a draw of ChEES.
    """

    positions: np.ndarray
    scales: np.ndarray
    pooled: np.ndarray
    step_sizes: np.ndarray
    reversals: np.ndarray
    metric: Metric
    length: float

    @classmethod
    def at(cls, positions: np.ndarray, step_size: float = 1.0, length: float = 1.0) -> Stance:
        """Lanes with a unit metric."""
        count, size = positions.shape
        tuning = np.full(count, step_size), np.zeros(count), Metric.diagonal(np.ones(size)), length
        return cls(positions, np.ones((count, size)), np.zeros(count, bool), *tuning)

    def joined(self, strays: np.ndarray, hosts: np.ndarray) -> Stance:
        """Give each lane in the mask `strays` the position and tuning of one in `hosts`."""
        source, chosen = np.arange(len(strays)), np.flatnonzero(hosts)
        source[strays] = chosen[source[strays] % len(chosen)]
        return self._replace(
            positions=self.positions[source],
            scales=self.scales[source],
            pooled=self.pooled[source],
            step_sizes=self.step_sizes[source],
            reversals=np.where(strays, 0.0, self.reversals),
        )


class Batch:
    """Room for `length` draws of every lane, of which each has filled its first `counts`.

    Attributes:
        positions: (lane, draw, size), for every `stride`-th draw.
        forces: Likewise, if they were asked for.
        table: (lane, draw, column of `Summary`), for every draw.
    """

    def __init__(
        self, lanes: int, length: int, size: int, stride: int = 1, keep_forces: bool = False
    ) -> None:
        self.length, self.stride, self.counts = length, stride, np.zeros(lanes, int)
        self.positions = np.zeros((lanes, -(-length // stride), size))
        self.forces = np.zeros(self.positions.shape) if keep_forces else None
        self.table = np.zeros((lanes, length, len(Summary._fields)))

    @property
    def summary(self) -> Summary:
        return Summary(*np.moveaxis(self.table, -1, 0))

    def add(self, records: Records, counts: np.ndarray) -> None:
        """Take a chunk's draws. The counts change last, so an interruption leaves them true."""
        lane, row = np.nonzero(np.arange(records.table.shape[1]) < (counts - self.counts)[:, None])
        draw = self.counts[lane] + row
        self.table[lane, draw] = records.table[lane, row]
        lane, row, draw = (x[draw % self.stride == 0] for x in (lane, row, draw))
        self.positions[lane, draw // self.stride] = records.positions[lane, row]
        if self.forces is not None:
            self.forces[lane, draw // self.stride] = records.forces[lane, row]
        self.counts = counts

    def pad(self) -> None:
        """Repeat the last draw of each lane that was cut short, as if it had stood still."""
        short = np.flatnonzero(self.counts < self.length)[:, None]
        last = self.counts[short] - 1
        for rows, stride in (
            (self.table, 1),
            (self.positions, self.stride),
            (self.forces, self.stride),
        ):
            if rows is not None:
                draws = np.arange(rows.shape[1])
                rows[short, draws] = rows[short, np.minimum(draws, last // stride)]
