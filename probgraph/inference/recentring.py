"""A model's choice of centring, as a sampler sees it: flat vectors in, flat vectors out."""

from __future__ import annotations

import functools

import numpy as np

from probgraph.core.control_flow.batching import vectorize
from probgraph.core.graph.leaves import tensor
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import evaluate
from probgraph.ppl.density import coordinates
from probgraph.ppl.density.joint import Density


class Recentring:
    """Positions have a row for each draw. `weights` are the centring that they are in.

    Attributes:
        entries: The columns of a position that the centring acts on.
    """

    def __init__(self, density: Density) -> None:
        self._density, self.entries = density, density.centred
        self._frames = density.frames()
        self._batched = functools.lru_cache(8)(self._batch)

    def best(
        self, positions: np.ndarray, gradients: np.ndarray, weights: np.ndarray
    ) -> np.ndarray | None:
        """A clearly better centring for these draws, if there is one."""
        own = positions[:, self.entries], gradients[:, self.entries]
        return coordinates.best_centring(*own, weights, *self._frames_at(positions, weights))

    def convert(
        self, positions: np.ndarray, weights: np.ndarray, new: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same points in the `new` centring, and by how much that stretches each entry."""
        location, log_scale = self._frames_at(positions, weights)
        moved, stretch = positions.copy(), np.ones_like(positions)
        with np.errstate(all="ignore"):
            moved[:, self.entries] = coordinates.recentre(
                positions[:, self.entries], weights, new, location, log_scale
            )
            stretch[:, self.entries] = np.exp((new - weights) * log_scale)
        return moved, stretch

    def _frames_at(self, positions: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        rows, frames = self._batched(len(positions))
        return evaluate(frames, {rows: positions, self._density.centring: weights})

    def _batch(self, count: int) -> tuple[Node, list[Node]]:
        rows = tensor("positions", (count, self._density.position.size))
        return rows, vectorize(self._frames, {self._density.position: rows})
