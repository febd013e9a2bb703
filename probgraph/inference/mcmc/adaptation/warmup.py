"""The warm-up of chains on threads, by the rules of `schedule`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from probgraph.inference.devices import serial_blas
from probgraph.inference.mcmc.adaptation import checks, fisher, schedule
from probgraph.inference.mcmc.adaptation.schedule import (
    JITTER,
    LARGEST_VALUE,
    UNTUNED_DRAWS,
    Schedule,
    Stage,
)
from probgraph.inference.mcmc.adaptation.tuning import Tuning, Window
from probgraph.inference.mcmc.backends.threads import Chain, Draws, Plan
from probgraph.inference.mcmc.kernels.chunk import Kernel
from probgraph.inference.mcmc.kernels.metric import MATRIX_SIZE, Metric
from probgraph.inference.mcmc.kernels.yeo_johnson import fit_warp
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.recentring import Recentring


class Warmup(Schedule[list[Draws]]):
    """Tunes `chains` in place, from `start` on. See `Tuning` for its state."""

    def __init__(
        self,
        chains: Sequence[Chain],
        settings: Settings,
        runner: Runner,
        kernel: Kernel,
        recentring: Recentring | None,
        start: Tuning,
    ) -> None:
        super().__init__(settings, kernel.size, recentring, Stage(*start[:5]))
        self._chains, self._runner, self._kernel = chains, runner, kernel
        self._data_size = sum(x.size for x in kernel.data)
        self._relocated = set(start.relocated)
        self._recent = [window.draws() for window in start.recent]
        if start.centring is not None:
            kernel.coordinates = start.centring
        if start.warp is not None:
            kernel.adopt(start.warp)

    @property
    def tuning(self) -> Tuning:
        return Tuning(*dataclasses.astuple(self._stage))._replace(
            relocated=tuple(sorted(self._relocated)),
            recent=tuple(map(Window.of, self._recent)),
            centring=None if self._recentring is None else self._kernel.coordinates,
            warp=self._kernel.warp,
        )

    @property
    def _centring(self) -> np.ndarray:
        return self._kernel.coordinates

    @property
    def _is_steady(self) -> bool:
        return bool(self._recent)

    def _forget(self) -> None:
        self._recent = []

    def _reset_steps(self) -> None:
        for chain in self._chains:
            chain.step_size = self._natural_step

    def _guess_steps(self) -> None:
        for chain in self._chains:
            chain.guess_step_size()

    def _gradients(self) -> np.ndarray:
        return np.array([chain.gradient for chain in self._chains])

    def _evaluate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        return self._chains[0].evaluate(position)

    def _set_scales(self, scales: np.ndarray) -> None:
        for chain, scale in zip(self._chains, scales):
            chain.metric = Metric.diagonal(scale)

    def _fit_each(self, window: list[Draws]) -> None:
        for chain, draws in zip(self._chains, window):
            if checks.moves(draws.positions) >= 2:
                self._adopt([chain], fisher.fit_diagonal(self._pairs([draws]), chain.metric.scale))

    def _review(self, window: list[Draws], budget: int) -> bool:
        lp = checks.lp_of(window)
        climbing = checks.are_climbing(lp, self._size)
        behind = checks.left_behind(window)
        ahead = [i for i in range(len(window)) if i not in behind]
        pooled = self._recent + [window[i] for i in ahead]
        speedup = self._refit([self._chains[i] for i in ahead], pooled)
        self._recent = [] if any(climbing[i] for i in ahead) else [window[i] for i in ahead]

        is_behind = np.isin(np.arange(len(window)), behind)
        with self._serial_blas():
            is_moved = self._to_relocate(is_behind, lp, lambda: _stacked(window), budget)
        for i in behind:
            if is_moved[i]:
                self._chains[i].join(self._chains[ahead[i % len(ahead)]])
                self._relocated.add(i)
            else:
                self._refit([self._chains[i]], [window[i]])

        return (
            len(self._recent) == len(window)
            and self._may_end(sum(draws.count for draws in pooled), speedup)
            and checks.agree(lp)
        )

    def _evidence(self, window: list[Draws]) -> fisher.Pairs:
        behind = checks.left_behind(window)
        pooled = self._recent + [draws for i, draws in enumerate(window) if i not in behind]
        stride = math.ceil(sum(draws.count for draws in pooled) / 400)
        x = np.concatenate([draws.positions[::stride] for draws in pooled])
        g = np.concatenate([draws.gradients[::stride] for draws in pooled])
        return fisher.Pairs(x, g)

    def _stretch(self, factors: np.ndarray) -> None:
        for chain in self._chains:
            self._adopt([chain], chain.metric._replace(scale=chain.metric.scale * factors))

    def _move_to(self, centring: np.ndarray) -> bool:
        assert self._recentring is not None
        old, before = self._kernel.coordinates, np.array([c.position for c in self._chains])
        after, _ = self._recentring.convert(before, old, centring)
        for self._kernel.coordinates, positions in (centring, after), (old, before):
            if all(map(Chain.place, self._chains, positions)):
                break
        return positions is after

    def _unskew(self) -> None:
        if not self._kernel.may_warp:
            return
        x, g = _stacked(self._recent)
        if (warp := fit_warp(fisher.Pairs(np.concatenate(x), np.concatenate(g)))) is None:
            return
        self._kernel.adopt(warp)
        for chain in self._chains:
            (chain.position, chain.gradient), change = warp.pull_back(
                fisher.Pairs(chain.position, chain.gradient)
            )
            chain.lp += float(change)
        for draws, y, gradient in zip(self._recent, *warp.pull_back(fisher.Pairs(x, g))[0]):
            draws.positions, draws.gradients = y, gradient
        self._refit(self._chains, self._recent)
        self._forget()

    def _finish(self, length: int) -> None:
        settings = self._settings
        if settings.step_size is not None:
            for chain in self._chains:
                chain.step_size = settings.step_size
            self._draw(length, Plan(settings.max_tree_depth))
            return

        window = self._draw(length, Plan(settings.max_tree_depth, settings.target_accept, JITTER))
        self._share_step_size(self._chains)
        errors = [draws.summary.max_energy_error[UNTUNED_DRAWS:] for draws in self._recent + window]
        factor = self._caution(np.concatenate(errors), length)
        for chain in self._chains:
            chain.step_size *= factor

    def _window(self, length: int, depth: int) -> list[Draws]:
        depth, target = min(depth, self._settings.max_tree_depth), self._settings.target_accept
        return self._draw(length, Plan(depth, target, JITTER, keep_gradients=True))

    def _draw(self, length: int, plan: Plan) -> list[Draws]:
        _, window = self._runner.rooms(lambda rows: Draws(rows, plan), length, self._size)
        if length:
            self._runner.fill(self._chains, window, plan, self.tuning)
        self._stage.draws += length
        schedule.require_proper(np.array([chain.position for chain in self._chains]))
        return window

    def _refit(self, chains: Sequence[Chain], windows: Sequence[Draws]) -> float:
        """Give `chains` a metric fitted to `windows`, and return its predicted speedup."""
        if not self._fits_metric:
            return 1.0
        moved = [draws for draws in windows if checks.moves(draws.positions) >= 2]
        if not moved:
            return math.inf
        with self._serial_blas():
            choice = fisher.choose_metric(
                self._pairs(moved), chains[0].metric, self._settings.metric, self._data_size
            )
            self._adopt(chains, choice.metric)
        self._share_step_size(chains)
        return choice.speedup

    def _serial_blas(self) -> contextlib.AbstractContextManager[None]:
        """Finding the BLAS library takes longer than all the algebra of a small model."""
        return serial_blas() if self._size > MATRIX_SIZE else contextlib.nullcontext()

    def _pairs(self, windows: Sequence[Draws]) -> fisher.Pairs:
        """Each window is centred alone, so that the gap between two modes is not a direction."""
        most = schedule.most_pairs(self._size, self._settings.metric)
        stride = math.ceil(sum(draws.count for draws in windows) / most)

        def joined(blocks: list[np.ndarray]) -> np.ndarray:
            rows = np.concatenate([(block - block.mean(axis=0))[::stride] for block in blocks])
            return np.clip(rows, -LARGEST_VALUE, LARGEST_VALUE, out=rows)

        return fisher.Pairs(
            joined([draws.positions for draws in windows]),
            joined([draws.gradients for draws in windows]),
        )

    def _adopt(self, chains: Sequence[Chain], metric: Metric) -> None:
        old, change = None, 1.0
        for chain in chains:
            if chain.metric is not old:
                old, change = chain.metric, metric.distance(chain.metric)
            chain.metric = metric
            kept = self._carried_over(change, chain.step_size, chain.reversals)
            chain.step_size, chain.reversals = map(float, kept)

    @staticmethod
    def _share_step_size(chains: Sequence[Chain]) -> None:
        logs = schedule.shared_log_steps([chain.step_size for chain in chains])
        for chain, log_step in zip(chains, logs):
            chain.step_size = math.exp(log_step)


def _stacked(window: Sequence[Draws]) -> fisher.Pairs:
    """The positions and gradients, each of shape (chain, draw, size)."""
    return fisher.Pairs(
        np.array([draws.positions for draws in window]),
        np.array([draws.gradients for draws in window]),
    )
