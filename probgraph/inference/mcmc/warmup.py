"""Warm-up: windows of draws from every chain, with the metric fitted on the host between them.

1. Approach. Far from the posterior each chain meets its own geometry, so it has its own metric.
2. Learn. The chains pool their draws and share a metric, until a new fit no longer beats it.
3. Finish. Skewed coordinates are warped, the metric is frozen and the chains agree on a step size.

While they learn, they may also change coordinates, for a model that offers a choice of centring.
Within a window, the kernel itself adapts each chain's step size.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from probgraph.inference.blas import serial_blas
from probgraph.inference.mcmc import fisher, standing
from probgraph.inference.mcmc.chain import Chain, Draws, Plan
from probgraph.inference.mcmc.kernel import Kernel
from probgraph.inference.mcmc.metric import MATRIX_SIZE, Metric, most_directions
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.tuning import FIRST_DEPTH, Tuning, Window
from probgraph.inference.mcmc.warp import fit_warp
from probgraph.inference.recentring import Recentring

APPROACH_WINDOWS = (6, 8, 10)
WINDOW_GROWTH = 1.5
LAST_DRAWS = 200  # for the step size, over all chains
MOST_DRAWS = 1000  # for each chain, unless the user says otherwise
FEWEST_DRAWS = 20  # with fewer, the metric is left alone

FIRST_CENTRING, MOST_RECENTRINGS = 0.5, 4

SETTLED_PAIRS = 300  # the fewest on which to call a metric settled
SETTLED_SPEEDUP = 1.25
PATIENCE = 75  # draws before a chain that is left behind may be moved
JITTER = 0.1
CAUTIOUS_ACCEPT = 0.8  # a lower target asks for bold steps, and gets them
ROUGH_ERROR, ROUGH_SHARE = 5.0, 0.0025
LARGEST_VALUE = 1e120  # sums of squares must stay finite


class Warmup:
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
        self._chains, self._settings, self._runner = chains, settings, runner
        self._size, self._data_size = kernel.size, sum(x.size for x in kernel.data)
        self._kernel, self._recentring = kernel, recentring
        self._natural_step = self._size**-0.25  # about right for a unit normal

        self._phase, self._count, self._length, self._depth, self._recentred = start[:5]
        self._relocated = set(start.relocated)
        self._recent = [window.draws() for window in start.recent]
        if start.centring is not None:
            kernel.coordinates = start.centring
        if start.warp is not None:
            kernel.adopt(start.warp)

    @property
    def tuning(self) -> Tuning:
        return Tuning(
            *(self._phase, self._count, self._length, self._depth, self._recentred),
            relocated=tuple(sorted(self._relocated)),
            recent=tuple(map(Window.of, self._recent)),
            centring=None if self._recentring is None else self._kernel.coordinates,
            warp=self._kernel.warp,
        )

    def run(self) -> Plan:
        """Warm up, and return the plan for the draws that follow."""
        settings = self._settings
        total, last = lengths(settings)
        if self._phase == "start":
            self._start(learns=last < total)
            self._phase = "approach" if last < total else "finish"
        if self._phase == "approach":
            self._approach(total - last)
            self._phase = "learn"
        if self._phase == "learn":
            self._learn(total - last)
            if self._kernel.may_warp and self._recent and settings.step_size is None:
                self._unskew()
            self._phase = "finish"
        if self._phase == "finish":
            self._finish(last)
            self._phase, self._recent = "done", []
        return Plan(settings.max_tree_depth, jitter=JITTER if settings.step_size is None else 0.0)

    def _start(self, learns: bool) -> None:
        for chain in self._chains:
            chain.step_size = self._natural_step
        if learns and self._settings.metric != "unit":
            if self._recentring is not None:
                self._move_to(np.full_like(self._kernel.coordinates, FIRST_CENTRING))
            for chain in self._chains:
                chain.metric = Metric.diagonal((1.0 + np.abs(chain.gradient)) ** -0.5)
        elif not learns and self._settings.step_size is None:
            for chain in self._chains:
                chain.guess_step_size()

    def _approach(self, budget: int) -> None:
        if self._settings.metric == "unit":
            return
        for end in itertools.accumulate(APPROACH_WINDOWS):
            if self._count < end <= budget:
                for chain, draws in zip(self._chains, self._window(end - self._count, FIRST_DEPTH)):
                    if standing.moves(draws.positions) >= 2:
                        pairs = self._pairs([draws])
                        self._adopt([chain], fisher.fit_diagonal(pairs, chain.metric.scale))

    def _learn(self, budget: int) -> None:
        while (left := budget - self._count) > 0:
            window = self._window(left if left < 2 * self._length else self._length, self._depth)
            self._depth += 1
            if self._count < 0.7 * budget and self._recentre(window):
                continue
            with serial_blas() if self._size > MATRIX_SIZE else contextlib.nullcontext():
                settled = self._review(window, budget)
            if settled and self._settings.warmup is None:
                return
            if self._recent:
                self._length = int(self._length * WINDOW_GROWTH)
            else:
                self._depth = min(self._depth, FIRST_DEPTH + 2)

    def _review(self, window: list[Draws], budget: int) -> bool:
        """Refit the metrics and look after stragglers. Returns whether all has settled."""
        lp = standing.lp_of(window)
        climbing = standing.are_climbing(lp, self._size)
        behind = standing.left_behind(window)
        ahead = [i for i in range(len(window)) if i not in behind]
        pooled = self._recent + [window[i] for i in ahead]
        speedup = self._refit([self._chains[i] for i in ahead], pooled)
        self._recent = [] if any(climbing[i] for i in ahead) else [window[i] for i in ahead]

        for i in behind:
            if self._count >= min(PATIENCE * (4 if climbing[i] else 1), 0.6 * budget):
                self._chains[i].join(self._chains[ahead[i % len(ahead)]])
                self._relocated.add(i)
            else:
                self._refit([self._chains[i]], [window[i]])

        return (
            len(self._recent) == len(window)
            and self._count >= PATIENCE
            and sum(draws.count for draws in pooled) >= SETTLED_PAIRS
            and speedup < SETTLED_SPEEDUP
            and standing.agree(lp)
        )

    def _recentre(self, window: list[Draws]) -> bool:
        """Change coordinates if the draws call for it. They then say little of the metric."""
        recentring, old = self._recentring, self._kernel.coordinates
        if (
            recentring is None
            or self._recentred == MOST_RECENTRINGS
            or self._settings.metric == "unit"
        ):
            return False
        behind = standing.left_behind(window)
        pooled = self._recent + [draws for i, draws in enumerate(window) if i not in behind]
        stride = math.ceil(sum(draws.count for draws in pooled) / 400)
        x = np.concatenate([draws.positions[::stride] for draws in pooled])
        g = np.concatenate([draws.gradients[::stride] for draws in pooled])
        if (new := recentring.best(x, g, old)) is None or not self._move_to(new):
            return False
        stretch = np.exp(np.log(recentring.convert(x, old, new)[1]).mean(axis=0))
        for chain in self._chains:
            self._adopt([chain], chain.metric._replace(scale=chain.metric.scale * stretch))
        self._recent, self._recentred = [], self._recentred + 1
        return True

    def _move_to(self, coordinates: np.ndarray) -> bool:
        """Put the chains in other coordinates, unless one would overflow there."""
        assert self._recentring is not None
        old, before = self._kernel.coordinates, np.array([c.position for c in self._chains])
        after, _ = self._recentring.convert(before, old, coordinates)
        for self._kernel.coordinates, positions in (coordinates, after), (old, before):
            if all(map(Chain.place, self._chains, positions)):
                break
        return positions is after

    def _unskew(self) -> None:
        """Warp the coordinates that are skewed, and fit the metric again to the same draws."""
        x, g = (
            np.array([getattr(d, name) for d in self._recent])
            for name in ("positions", "gradients")
        )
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
        self._recent = []

    def _finish(self, length: int) -> None:
        settings = self._settings
        if settings.step_size is not None:
            for chain in self._chains:
                chain.step_size = settings.step_size
            self._draw(length, Plan(settings.max_tree_depth))
            return

        window = self._draw(length, Plan(settings.max_tree_depth, settings.target_accept, JITTER))
        self._share_step_size(self._chains)
        if length >= FEWEST_DRAWS and settings.target_accept >= CAUTIOUS_ACCEPT:
            # The first draws of a window may be spent on finding the step for a new metric.
            errors = [draws.summary.max_energy_error[5:] for draws in self._recent + window]
            factor = caution(np.concatenate(errors))
            for chain in self._chains:
                chain.step_size *= factor

    def _window(self, length: int, depth: int) -> list[Draws]:
        depth, target = min(depth, self._settings.max_tree_depth), self._settings.target_accept
        return self._draw(length, Plan(depth, target, JITTER, keep_gradients=True))

    def _draw(self, length: int, plan: Plan) -> list[Draws]:
        _, window = self._runner.rooms(lambda rows: Draws(rows, plan), length, self._size)
        if length:
            self._runner.fill(self._chains, window, plan, self.tuning)
        self._count += length
        require_proper(np.array([chain.position for chain in self._chains]))
        return window

    def _refit(self, chains: Sequence[Chain], windows: Sequence[Draws]) -> float:
        """Give `chains` a metric fitted to `windows`, and return its predicted speedup."""
        if self._settings.metric == "unit":
            return 1.0
        moved = [draws for draws in windows if standing.moves(draws.positions) >= 2]
        if not moved:
            return math.inf
        choice = fisher.choose_metric(
            self._pairs(moved), chains[0].metric, self._settings.metric, self._data_size
        )
        self._adopt(chains, choice.metric)
        self._share_step_size(chains)
        return choice.speedup

    def _pairs(self, windows: Sequence[Draws]) -> fisher.Pairs:
        """Each window is centred alone, so that the gap between two modes is not a direction."""
        most = most_pairs(self._size, self._settings.metric)
        stride = math.ceil(sum(draws.count for draws in windows) / most)

        def joined(blocks: list[np.ndarray]) -> np.ndarray:
            rows = np.concatenate([(block - block.mean(axis=0))[::stride] for block in blocks])
            return np.clip(rows, -LARGEST_VALUE, LARGEST_VALUE, out=rows)

        return fisher.Pairs(
            joined([draws.positions for draws in windows]),
            joined([draws.gradients for draws in windows]),
        )

    def _adopt(self, chains: Sequence[Chain], metric: Metric) -> None:
        """Change the metric. The more it changes, the less the old step size is worth."""
        old, change = None, 1.0
        for chain in chains:
            if chain.metric is not old:
                old, change = chain.metric, metric.distance(chain.metric)
            chain.metric = metric
            if change > 3.0:
                chain.step_size, chain.reversals = self._natural_step, 0.0
            else:
                chain.reversals = min(chain.reversals, 2.0 if change > 1.5 else 6.0)

    @staticmethod
    def _share_step_size(chains: Sequence[Chain]) -> None:
        """Average the step sizes, apart from any so unusual that its chain must need it."""
        logs = np.log([max(chain.step_size, 1 / LARGEST_VALUE) for chain in chains])
        usual = np.abs(logs - np.sort(logs)[len(logs) // 2]) < math.log(3.0)
        for chain, log_step in zip(chains, np.where(usual, logs[usual].mean(), logs)):
            chain.step_size = math.exp(log_step)


def lengths(settings: Settings) -> tuple[int, int]:
    """The most warm-up draws of a chain, and how many of them are kept for the step size."""
    last = max(LAST_DRAWS // settings.chains, 40)
    if (total := settings.warmup) is None:
        return MOST_DRAWS, last
    return total, total if total < FEWEST_DRAWS else max(min(last, total // 3), total // 7)


def most_pairs(size: int, form: str) -> int:
    """Beyond so many draws, a metric gains too little to pay for its fit."""
    return max(512, 4 * most_directions(size, form), 2**16 // size)


def require_proper(positions: np.ndarray, largest: float = LARGEST_VALUE) -> None:
    if not np.abs(positions).max() < largest:
        raise ValueError(
            f"a chain ran beyond {largest:g} in warm-up, so the posterior is probably "
            "improper: look for a flat prior on a parameter that the data do not constrain"
        )


def caution(errors: np.ndarray) -> float:
    """The factor by which to shorten the step so that divergences stay rare.

    A step that suits the bulk can be unstable in a tail. Warm-up is too short to see one
    divergence in thousands, but it does see their precursors: energy errors that a Gaussian never
    gives. Across curved posteriors, the share of those goes as about the sixth power of the step.
    """
    share = max(float(np.mean(errors > ROUGH_ERROR)), ROUGH_SHARE)
    return max((ROUGH_SHARE / share) ** (1 / 6), 0.55)
