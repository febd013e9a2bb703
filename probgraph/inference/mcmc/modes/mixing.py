"""The draws after warm-up if it found several modes, and what the result says of them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from probgraph.inference.mcmc.modes.jumps import Jumps, burn_in
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import Backend, DrawPlan, WarmupState, limit_blas
from probgraph.inference.run import Chains
from probgraph.inference.target import Target

# For the masses to be known, all chains and each of them must forget their mode this often.
MIN_SWITCHES, MIN_CHAIN_SWITCHES = 100, 10
OUTSIDE, MAX_OUTSIDE_SHARE = 10, 0.25  # times a normal's squared distance; of a mode's draws
BLOCK_ENTRIES = 2**20  # of the positions that are assigned at once


class ModeMixing:
    """The modes of a warm-up that has ended, for a sampler on any back end."""

    def __init__(self, backend: Backend, target: Target, warmup: WarmupState, settings: Settings):
        self._backend, self._target, self._warmup, self._settings = (
            backend,
            target,
            warmup,
            settings,
        )
        self._modes = warmup.survey.modes
        self.are_several = len(self._modes) > 1

    def draws(
        self, earlier: np.ndarray, count: int, plan: DrawPlan
    ) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
        """Go on from the `earlier` draws (chain, draw, size) to `count`, with a jump in each.

        It yields each draw's number, with the chains' positions and their rows of `DrawStats`.
        """
        done = earlier.shape[1]
        start = np.array(earlier[:, -1] if done else self._warmup.chains.positions)
        plan = plan._replace(first_draw=plan.first_draw + done)
        with limit_blas(self._backend, self._target.size):
            yield from zip(
                range(done, count), self._jumps().draws(start, plan, self._settings.seed)
            )

    def describe(self, chains: Chains) -> Chains:
        """Add each draw's mode to a run's statistics, and the modes' masses to its description."""
        survey, (count, length, size) = self._warmup.survey, chains.positions.shape
        chains.info["mode_count"] = max(len(self._modes), 1)
        chains.info["gradient_count"] += survey.evaluations
        if not self.are_several:
            return chains
        rows, jumps = chains.positions.reshape(-1, size), self._jumps()
        blocks = np.array_split(rows, math.ceil(rows.size * len(self._modes) / BLOCK_ENTRIES))
        labels, squares = map(np.concatenate, zip(*(_locate(jumps, x) for x in blocks)))
        masses = np.bincount(labels, minlength=len(self._modes)) / labels.size
        switches = survey.gap * (burn_in(survey.gap) + length)
        do_mix = switches >= MIN_CHAIN_SWITCHES and count * switches >= MIN_SWITCHES
        # The gap was measured near the fits. It says nothing of chains that have wandered off them.
        counts, outside = np.bincount(labels), np.bincount(labels, squares > OUTSIDE * (size + 1))
        do_mix &= bool(np.all(outside <= MAX_OUTSIDE_SHARE * counts + 2))
        chains.stats["mode"] = labels = labels.reshape(count, length)
        chains.info.update(
            mode_masses=masses if do_mix and survey.is_complete else masses * np.nan,
            jump_rate=int(np.count_nonzero(np.diff(labels))) / max(labels.size - count, 1),
            has_more_modes=not survey.is_complete,
        )
        chains.info["gradient_count"] += labels.size * len(self._modes)
        return chains

    def _jumps(self) -> Jumps:
        return Jumps(self._backend, self._target.recentring, self._modes)


def _locate(jumps: Jumps, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's likeliest mode, and its squared distance from that mode's fit."""
    log_shares, z = jumps.assign(x)
    labels = log_shares.argmax(axis=0)
    return labels, np.sum(z[labels, np.arange(len(x))] ** 2, axis=1)
