"""The course of warm-up: windows of draws, with the metric fitted on the host between them.

1. Approach. Far from the posterior each chain meets its own geometry, so it has its own metric.
2. Learn. The chains pool their draws and share a metric, until a new fit no longer beats it.
3. Finish. Skewed coordinates are warped, the metric is frozen and the chains agree on a step size.

While they learn, they may also change coordinates, for a model that offers a choice of centring.
Within a window, the compiled program adapts each chain's step size. The rules are all here;
`warmup` applies them to chains on threads, and `lanes.warmup` to arrays of lanes.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from probgraph.inference.mcmc.adaptation import checks, mass
from probgraph.inference.mcmc.adaptation.fisher import Pairs
from probgraph.inference.mcmc.adaptation.tuning import FIRST_DEPTH, FIRST_WINDOW
from probgraph.inference.mcmc.kernels.metric import most_directions
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.recentring import Recentring

APPROACH_WINDOWS = (6, 8, 10)
WINDOW_GROWTH = 1.5
LAST_DRAWS = 200  # for the step size, over all chains
MOST_DRAWS = 1000  # for each chain, unless the user says otherwise
FEWEST_DRAWS = 20  # with fewer, the metric is left alone
UNTUNED_DRAWS = 5  # the first of a window may be spent on finding the step for a new metric

FIRST_CENTRING, MOST_RECENTRINGS = 0.5, 4

SETTLED_PAIRS = 300  # the fewest on which to call a metric settled
SETTLED_SPEEDUP = 1.25
PATIENCE = 75  # draws before a chain that is left behind may be moved
NEW_METRIC = 3.0  # beyond this distance from the old one, the tuning starts afresh
JITTER = 0.1
CAUTIOUS_ACCEPT = 0.8  # a lower target asks for bold steps, and gets them
ROUGH_ERROR, ROUGH_SHARE = 5.0, 0.0025
LARGEST_VALUE = 1e120  # sums of squares must stay finite

W = TypeVar("W")  # a window of draws from every chain


@dataclass
class Stage:
    """How far a warm-up has come. The fields are the first of `tuning.Tuning`."""

    phase: str = "start"
    draws: int = 0
    length: int = FIRST_WINDOW
    depth: int = FIRST_DEPTH + 1
    recentrings: int = 0


class Schedule(ABC, Generic[W]):
    """Says what comes next, from `stage` on. A subclass holds the chains and does it."""

    def __init__(
        self, settings: Settings, size: int, recentring: Recentring | None, stage: Stage
    ) -> None:
        self._settings, self._size, self._stage = settings, size, stage
        self._fits_metric = settings.metric != "unit"
        self._recentring = recentring if self._fits_metric else None
        self._natural_step = size**-0.25  # about right for a unit normal

    def run(self) -> None:
        stage, (total, last) = self._stage, _lengths(self._settings)
        if stage.phase == "start":
            self._start(learns=last < total)
            stage.phase = "approach" if last < total else "finish"
        if stage.phase == "approach":
            self._approach(total - last)
            stage.phase = "learn"
        if stage.phase == "learn":
            self._learn(total - last)
            if self._is_steady and self._settings.step_size is None:
                self._unskew()
            stage.phase = "finish"
        if stage.phase == "finish":
            self._finish(last)
            self._forget()
            stage.phase = "done"

    def _start(self, learns: bool) -> None:
        self._reset_steps()
        if learns and self._fits_metric:
            if self._recentring is not None:
                self._move_to(np.full_like(self._centring, FIRST_CENTRING))
            self._set_scales((1.0 + np.abs(self._gradients())) ** -0.5)
        elif not learns and self._settings.step_size is None:
            self._guess_steps()

    def _approach(self, budget: int) -> None:
        for end in itertools.accumulate(APPROACH_WINDOWS):
            if self._fits_metric and self._stage.draws < end <= budget:
                self._fit_each(self._window(end - self._stage.draws, FIRST_DEPTH))

    def _learn(self, budget: int) -> None:
        stage = self._stage
        while (left := budget - stage.draws) > 0:
            window = self._window(left if left < 2 * stage.length else stage.length, stage.depth)
            stage.depth += 1
            if stage.draws < 0.7 * budget and self._recentre(window):
                continue
            if self._review(window, budget):
                return
            if self._is_steady:
                stage.length = int(stage.length * WINDOW_GROWTH)
            else:
                stage.depth = min(stage.depth, FIRST_DEPTH + 2)

    def _recentre(self, window: W) -> bool:
        """Change coordinates if the draws call for it. They then say little of the metric."""
        recentring, old = self._recentring, self._centring
        if recentring is None or self._stage.recentrings == MOST_RECENTRINGS:
            return False
        x, g = self._evidence(window)
        if (new := recentring.best(x, g, old)) is None or not self._move_to(new):
            return False
        self._stretch(np.exp(np.log(recentring.convert(x, old, new)[1]).mean(axis=0)))
        self._forget()
        self._stage.recentrings += 1
        return True

    def _may_end(self, pairs: int, speedup: float) -> bool:
        """Whether a fit to so many pairs, with this predicted speedup, can be the last."""
        return (
            self._settings.warmup is None
            and self._stage.draws >= PATIENCE
            and pairs >= SETTLED_PAIRS
            and speedup < SETTLED_SPEEDUP
        )

    def _to_relocate(
        self, behind: np.ndarray, lp: np.ndarray, pairs: Callable[[], Pairs], budget: int
    ) -> np.ndarray:
        """Which chains in the mask `behind` to move. Any in doubt stays, so that R-hat sees it.

        `pairs` gives the window's positions and gradients, each of shape (chain, draw, size).
        """
        waiting = behind & ~checks.are_climbing(lp, self._size)
        if not waiting.any() or self._stage.draws < min(PATIENCE, 0.6 * budget):
            return np.zeros_like(behind)
        return waiting & mass.are_negligible(lp, *pairs(), self._evaluate)

    def _carried_over(
        self, distance: ArrayLike, steps: ArrayLike, reversals: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """Step sizes and reversals for new metrics. The further those are, the less is kept."""
        is_new, most = np.greater(distance, NEW_METRIC), np.where(np.greater(distance, 1.5), 2, 6)
        steps = np.where(is_new, self._natural_step, steps)
        return steps, np.where(is_new, 0.0, np.minimum(reversals, most))

    def _caution(self, errors: np.ndarray, length: int) -> float:
        """The factor by which to shorten the step, after a last window of `length` draws.

        A step that suits the bulk can be unstable in a tail. Warm-up is too short to see one
        divergence in thousands, but it does see their precursors: energy errors that a Gaussian
        never gives. Across curved posteriors, their share goes as about the step's sixth power.
        """
        if length < FEWEST_DRAWS or self._settings.target_accept < CAUTIOUS_ACCEPT:
            return 1.0
        share = max(float(np.mean(errors > ROUGH_ERROR)), ROUGH_SHARE)
        return max((ROUGH_SHARE / share) ** (1 / 6), 0.55)

    @property
    @abstractmethod
    def _centring(self) -> np.ndarray:
        """The coordinates that the chains are in."""

    @property
    @abstractmethod
    def _is_steady(self) -> bool:
        """Whether the last window is kept for the next fit, as the chains had stopped climbing."""

    @abstractmethod
    def _forget(self) -> None:
        """Drop that window."""

    @abstractmethod
    def _reset_steps(self) -> None:
        """Give each chain its first step size."""

    @abstractmethod
    def _guess_steps(self) -> None:
        """Without moving, halve each step size until a single step would mostly be accepted."""

    @abstractmethod
    def _gradients(self) -> np.ndarray:
        """A row for each chain, where it stands."""

    @abstractmethod
    def _evaluate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density, or -inf, and its gradient. No chain moves."""

    @abstractmethod
    def _set_scales(self, scales: np.ndarray) -> None:
        """Give each chain its row as a diagonal metric."""

    @abstractmethod
    def _window(self, length: int, depth: int) -> W:
        """Take and count so many draws, with trees no deeper than `depth`."""

    @abstractmethod
    def _fit_each(self, window: W) -> None:
        """Give each chain that moved a diagonal metric of its own."""

    @abstractmethod
    def _review(self, window: W, budget: int) -> bool:
        """Refit the metrics and look after stragglers. Returns whether learning can end."""

    @abstractmethod
    def _evidence(self, window: W) -> Pairs:
        """Some rows by which to choose the centring, from chains that are not left behind."""

    @abstractmethod
    def _move_to(self, centring: np.ndarray) -> bool:
        """Put the chains in other coordinates, unless they would overflow there."""

    @abstractmethod
    def _stretch(self, factors: np.ndarray) -> None:
        """Multiply the scales of every metric."""

    @abstractmethod
    def _unskew(self) -> None:
        """Warp the coordinates that are skewed, and fit the metric again to the same draws."""

    @abstractmethod
    def _finish(self, length: int) -> None:
        """Take the last window, and settle the step sizes."""


def _lengths(settings: Settings) -> tuple[int, int]:
    """The most warm-up draws of a chain, and how many of them are kept for the step size."""
    last = max(LAST_DRAWS // settings.chains, 40)
    if (total := settings.warmup) is None:
        return MOST_DRAWS, last
    return total, total if total < FEWEST_DRAWS else max(min(last, total // 3), total // 7)


def jitter_of(settings: Settings) -> float:
    """That of the step size once the metric is frozen."""
    return JITTER if settings.step_size is None else 0.0


def most_pairs(size: int, form: str) -> int:
    """Beyond so many draws, a metric gains too little to pay for its fit."""
    return max(512, 4 * most_directions(size, form), 2**16 // size)


def shared_log_steps(steps: ArrayLike, reach: float = 3.0) -> np.ndarray:
    """The logs, averaged. One beyond `reach` times the median is kept: its chain must need it."""
    logs = np.log(np.maximum(steps, 1 / LARGEST_VALUE))
    usual = np.abs(logs - np.sort(logs)[len(logs) // 2]) < math.log(reach)
    return np.where(usual, logs[usual].mean(), logs)


def require_proper(positions: np.ndarray, largest: float = LARGEST_VALUE) -> None:
    if not np.abs(positions).max() < largest:
        raise ValueError(
            f"a chain ran beyond {largest:g} in warm-up, so the posterior is probably "
            "improper: look for a flat prior on a parameter that the data do not constrain"
        )
