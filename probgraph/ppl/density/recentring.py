"""The coordinates that warm-up chooses for a density: flat vectors in, flat vectors out."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probgraph.ppl.density import coordinates
from probgraph.ppl.density.batched import Batch, BatchedGraph, Values
from probgraph.ppl.density.joint import Density

if TYPE_CHECKING:
    from probgraph.ppl.density.gaussian.block import WhitenedBlock

FIRST_CENTRING = 0.5
WHITENING_DRAWS, MIN_WHITENING_DRAWS, WHITENING_ENTRIES = 32, 8, 2**19
# A whitening changes if that moves the log widths this much in root mean square, or at any entry,
# or else moves the mean of z by so many standard deviations in root mean square.
MIN_RMS_STRETCH, MIN_ENTRY_STRETCH, MIN_SHIFT = 0.15, 0.7, 0.7
MAX_OFFSET = 1.5  # of the mean of z, likewise
MAX_ERROR = 1e-3  # that rounding may make in a whitening


class _Whitening(NamedTuple):
    """A whitened block, with its places in a position and in a centring.

    Attributes:
        coordinates: Gives z, the log widths and the rounding error, from the latents' values.
    """

    block: WhitenedBlock
    entries: np.ndarray
    weights: slice
    coordinates: BatchedGraph


class Recentring:
    """A model's choice of centring and whitening, as a sampler sees it.

    Positions have a row for each draw. `weights` are the centring that they are in.

    Args:
        density: The density.
        given: The values of any inputs that it has besides the position.

    Attributes:
        is_whitened: Which entries of a position belong to a whitened block.
    """

    def __init__(self, density: Density, given: Values | None = None) -> None:
        self._density, self._given, self._centred = density, given or {}, density.centred
        self._frames = BatchedGraph(density.frames() if len(density.centred) else [])
        ends = np.cumsum([x.free.size for x in density.blocks])
        places = {
            x.latent: np.arange(end - x.free.size, end) for x, end in zip(density.blocks, ends)
        }
        starts = itertools.accumulate(
            (x.learnt.size for x in density.whitened), initial=len(density.centred)
        )
        self._whitenings = [
            _Whitening(
                block,
                np.concatenate([places[x] for x in block.latents]),
                slice(*span),
                BatchedGraph([block.coordinates(), block.log_widths, block.error]),
            )
            for block, span in zip(density.whitened, itertools.pairwise(starts))
        ]
        self.is_whitened = np.zeros(density.position.size, bool)
        for each in self._whitenings:
            self.is_whitened[each.entries] = True
        self._leaves = [x.value for x in density.blocks] * bool(density.whitened)
        self._leaves += [
            x.value for block in density.integrated for x in block.members if self._leaves
        ]
        self._values = BatchedGraph(density.at_position(self._leaves))

    def first(self) -> np.ndarray:
        """The centring to start from, before any draws."""
        weights = np.ones(self._density.centring.size)
        weights[: len(self._centred)] = FIRST_CENTRING
        return weights

    def with_whitening(self, weights: np.ndarray, of: np.ndarray) -> np.ndarray:
        """The weights, but whitened as some others are."""
        return np.append(weights[: len(self._centred)], of[len(self._centred) :])

    def rewhitened(self, weights: np.ndarray, new: np.ndarray) -> np.ndarray:
        """The entries of a position that two centrings whiten differently."""
        changed = [x.entries for x in self._changed(weights, new)]
        return np.concatenate([np.zeros(0, int), *changed])

    def best(
        self, positions: np.ndarray, gradients: np.ndarray, weights: np.ndarray
    ) -> np.ndarray | None:
        """A clearly better centring for these draws, if there is one."""
        new, count = self.whiten(positions, weights).copy(), len(self._centred)
        if count:
            own = positions[:, self._centred], gradients[:, self._centred], weights[:count]
            found = self._density.best_centring(
                *own, *self._frames(self._batch(positions, weights))
            )
            new[:count] = weights[:count] if found is None else found
        return None if np.array_equal(new, weights) else new

    def whiten(self, positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weights with each whitening that these draws clearly improve, or else the same."""
        if not self._whitenings:
            return weights
        rows = max(x.block.approximation.size for x in self._whitenings)
        count = np.clip(WHITENING_ENTRIES // rows, MIN_WHITENING_DRAWS, WHITENING_DRAWS)
        positions = positions[np.linspace(0, len(positions) - 1, count).astype(int)]
        draws, new = self._latents(positions, weights), weights.copy()
        with np.errstate(all="ignore"):
            for each in self._whitenings:
                learnt = each.block.learn(draws)
                old_z, old_widths, _ = self._whitened(each, draws, weights[each.weights])
                z, widths, error = self._whitened(each, draws, learnt)
                stretch = np.abs(widths - old_widths).mean(axis=0)
                is_different = (
                    np.sqrt(np.mean(stretch**2)) > MIN_RMS_STRETCH
                    or stretch.max() > MIN_ENTRY_STRETCH
                    or np.mean((z - old_z).mean(axis=0) ** 2) > MIN_SHIFT**2
                )
                # Draws that are still far from the conditional mode say little of its shape.
                is_sound = (
                    np.mean(z.mean(axis=0) ** 2) < MAX_OFFSET**2 and np.median(error) < MAX_ERROR
                )
                if is_sound and (is_different or weights[each.weights.start] == 1):
                    new[each.weights] = learnt
        return weights if np.array_equal(new, weights) else new

    def convert(
        self, positions: np.ndarray, weights: np.ndarray, new: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same points in the `new` centring, and by how much that stretches each entry."""
        moved, stretch, count = positions.copy(), np.ones_like(positions), len(self._centred)
        with np.errstate(all="ignore"):
            if count:
                location, log_scale = self._frames(self._batch(positions, weights))
                moved[:, self._centred] = coordinates.recentre(
                    positions[:, self._centred], weights[:count], new[:count], location, log_scale
                )
                stretch[:, self._centred] = np.exp((new - weights)[:count] * log_scale)
            if not (changed := self._changed(weights, new)):
                return moved, stretch
            draws = self._latents(positions, weights)
            for each in changed:
                _, old_widths, _ = self._whitened(each, draws, weights[each.weights])
                moved[:, each.entries], widths, _ = self._whitened(each, draws, new[each.weights])
                stretch[:, each.entries] = np.exp(old_widths - widths)
        return moved, stretch

    def _changed(self, weights: np.ndarray, new: np.ndarray) -> list[_Whitening]:
        return [x for x in self._whitenings if (weights[x.weights] != new[x.weights]).any()]

    def _batch(self, positions: np.ndarray, weights: np.ndarray) -> Batch:
        return Batch(
            {self._density.position: positions}, {**self._given, self._density.centring: weights}
        )

    def _latents(self, positions: np.ndarray, weights: np.ndarray) -> Batch:
        return Batch(
            dict(zip(self._leaves, self._values(self._batch(positions, weights)))), self._given
        )

    def _whitened(self, each: _Whitening, draws: Batch, learnt: np.ndarray) -> list[np.ndarray]:
        return each.coordinates(Batch(draws.rows, {**draws.shared, each.block.learnt: learnt}))
