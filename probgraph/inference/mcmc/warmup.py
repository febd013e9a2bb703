"""Warm-up: windows of draws from every chain, with the metric fitted on the host between them.

1. Approach. Far from the posterior each chain meets its own geometry, so it has its own metric.
2. Learn. The chains pool their draws and share a metric, until a new fit no longer beats it.
3. Finish. The metric is frozen and the chains agree on a step size.

Within a window, the kernel itself adapts each chain's step size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from probgraph.inference.mcmc import fisher, standing
from probgraph.inference.mcmc.chain import Chain, Draws, Plan
from probgraph.inference.mcmc.metric import Metric, most_directions
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings

APPROACH_WINDOWS = (6, 8, 10)
FIRST_WINDOW, WINDOW_GROWTH = 16, 1.5
FIRST_DEPTH = 5  # deep trees are wasted on a poor metric, so the limit rises window by window
LAST_DRAWS = 200  # for the step size, over all chains
MOST_DRAWS = 1000  # for each chain, unless the user says otherwise
FEWEST_DRAWS = 20  # with fewer, the metric is left alone

SETTLED_PAIRS = 300  # the fewest on which to call a metric settled
SETTLED_SPEEDUP = 1.25
PATIENCE = 75  # draws before a chain that is left behind may be moved
JITTER = 0.1
LARGEST_VALUE = 1e120  # sums of squares must stay finite


class Warmup:
    """Tunes `chains` in place.

    Attributes:
        count: The draws that each chain has taken.
        relocated: The chains that were moved out of a region of negligible mass.
        target_accept: The acceptance rate that the step size aims for.
    """

    def __init__(
        self, chains: Sequence[Chain], settings: Settings, runner: Runner, data_size: int
    ) -> None:
        self.count = 0
        self.relocated: set[int] = set()
        self.target_accept = settings.target_accept
        self._chains, self._settings, self._runner = chains, settings, runner
        self._size, self._data_size = len(chains[0].position), data_size
        self._natural_step = self._size**-0.25  # about right for a unit normal

    def run(self) -> Plan:
        """Warm up, and return the plan for the draws that follow."""
        settings = self._settings
        total = MOST_DRAWS if settings.warmup is None else settings.warmup
        last = max(LAST_DRAWS // len(self._chains), 40)
        if settings.warmup is not None:
            last = total if total < FEWEST_DRAWS else max(min(last, total // 3), total // 7)
        for chain in self._chains:
            chain.step_size = self._natural_step

        if last < total:
            self._approach(total - last)
            self._learn(total - last)
        elif settings.step_size is None:
            for chain in self._chains:
                chain.guess_step_size()
        return self._finish(last)

    def _approach(self, budget: int) -> None:
        if self._settings.metric == "unit":
            return
        for chain in self._chains:
            chain.metric = Metric.diagonal((1.0 + np.abs(chain.gradient)) ** -0.5)
        for length in APPROACH_WINDOWS:
            if self.count + length > budget:
                return
            for chain, draws in zip(self._chains, self._window(length, FIRST_DEPTH)):
                if standing.moves(draws) >= 2:
                    pairs = self._pairs([draws])
                    self._adopt([chain], fisher.fit_diagonal(pairs, chain.metric.scale))

    def _learn(self, budget: int) -> None:
        length, depth = FIRST_WINDOW, FIRST_DEPTH
        earlier: list[Draws] = []
        while (left := budget - self.count) > 0:
            depth += 1
            window = self._window(left if left < 2 * length else length, depth)
            climbing = [standing.is_climbing(draws) for draws in window]
            behind = standing.left_behind(window)
            ahead = [i for i in range(len(window)) if i not in behind]

            pooled = [window[i] for i in ahead]
            speedup = self._refit([self._chains[i] for i in ahead], earlier + pooled)
            for i in behind:
                patience = min(PATIENCE * (4 if climbing[i] else 1), 0.6 * budget)
                if self.count >= patience:
                    self._chains[i].join(self._chains[ahead[i % len(ahead)]])
                    self.relocated.add(i)
                else:
                    self._refit([self._chains[i]], [window[i]])

            if any(climbing[i] for i in ahead):
                earlier, depth = [], min(depth, FIRST_DEPTH + 2)
                continue
            enough = sum(draws.count for draws in earlier + pooled) >= SETTLED_PAIRS
            ready = enough and self.count >= PATIENCE and speedup < SETTLED_SPEEDUP and not behind
            if ready and self._settings.warmup is None and standing.agree(window):
                return
            earlier, length = pooled, int(length * WINDOW_GROWTH)

    def _finish(self, length: int) -> Plan:
        depth, fixed = self._settings.max_tree_depth, self._settings.step_size
        if fixed is not None:
            for chain in self._chains:
                chain.step_size = fixed
            self._draw(length, Plan(depth))
            return Plan(depth)
        self._draw(length, Plan(depth, self.target_accept, JITTER))
        self._share_step_size(self._chains)
        return Plan(depth, jitter=JITTER)

    def _window(self, length: int, depth: int) -> list[Draws]:
        depth = min(depth, self._settings.max_tree_depth)
        return self._draw(length, Plan(depth, self.target_accept, JITTER, keep_gradients=True))

    def _draw(self, length: int, plan: Plan) -> list[Draws]:
        window = [Draws(np.empty((length, self._size)), plan) for _ in self._chains]
        if length:
            self._runner.fill(self._chains, window, plan)
        self.count += length
        if not all(np.abs(chain.position).max() < LARGEST_VALUE for chain in self._chains):
            raise ValueError(
                f"a chain ran beyond {LARGEST_VALUE:g} in warm-up, so the posterior is probably "
                "improper: look for a flat prior on a parameter that the data do not constrain"
            )
        return window

    def _refit(self, chains: Sequence[Chain], windows: Sequence[Draws]) -> float:
        """Give `chains` a metric fitted to `windows`, and return its predicted speedup."""
        if self._settings.metric == "unit":
            return 1.0
        moved = [draws for draws in windows if standing.moves(draws) >= 2]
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
        most = max(512, 4 * most_directions(self._size, self._settings.metric), 2**16 // self._size)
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
