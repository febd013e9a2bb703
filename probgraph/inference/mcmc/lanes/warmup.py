"""The warm-up of `mcmc.warmup`, with arrays over the lanes in place of loops over chains.

Among hundreds of lanes a few will always look unusual by chance, so wherever that warm-up asks
something of every chain, this one asks it of all but the stragglers.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probgraph.inference.blas import serial_blas
from probgraph.inference.mcmc import fisher, standing
from probgraph.inference.mcmc import warmup as rules
from probgraph.inference.mcmc.fisher import Pairs
from probgraph.inference.mcmc.lanes.batch import Batch, Stance
from probgraph.inference.mcmc.lanes.chees import UNIT_TIME
from probgraph.inference.mcmc.lanes.fleet import STRAGGLERS, Fleet, Plan
from probgraph.inference.mcmc.metric import Metric
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.tuning import FIRST_DEPTH, FIRST_WINDOW
from probgraph.inference.mcmc.warp import Warp, fit_warp
from probgraph.inference.recentring import Recentring

KEPT_DRAWS, KEPT_PER_LANE = 4096, 16  # of a window's positions, whichever is more
PROBING = 2**30  # the number of a draw that no run reaches


@dataclass
class Tuning:
    """The warm-up between two windows, as a checkpoint holds it. Its arrays are never written to.

    Attributes:
        relocated: A mask of the lanes that were moved out of a region of negligible mass.
        phase: "start", "approach", "learn", "finish" or "done".
        draws: How many each lane has been asked for.
        length: Of the next window in which to learn.
        depth: The limit on that window's trees.
        recent: (lane, draw, size): some of the last window, unless the lanes were climbing.
        errors: The largest energy error of each of those draws.
    """

    stance: Stance
    centring: np.ndarray
    relocated: np.ndarray
    warp: Warp | None = None
    phase: str = "start"
    draws: int = 0
    length: int = FIRST_WINDOW
    depth: int = FIRST_DEPTH + 1
    recentrings: int = 0
    gradient_count: int = 0
    recent: Pairs | None = None
    errors: np.ndarray | None = None


class Window:
    """A run of warm-up draws, and the stance that it started from."""

    def __init__(self, batch: Batch, stance: Stance) -> None:
        self._batch, self._stance = batch, stance
        self.lp, self.errors = batch.summary.lp, batch.summary.max_energy_error
        self.is_whole = batch.counts == batch.length
        self.has_moved = standing.moves(batch.positions) >= 2

    def pairs(self, lanes: np.ndarray) -> Pairs:
        """The positions and gradients of some lanes, each of shape (lane, draw, size)."""
        stance, batch = self._stance, self._batch
        assert batch.forces is not None
        forces, pooled = batch.forces[lanes], stance.pooled[lanes]
        if stance.metric.rank:
            forces[pooled] = stance.metric.colour_gradient(forces[pooled]) * stance.metric.scale
        return Pairs(batch.positions[lanes], forces / stance.scales[lanes][:, None])

    def some_pairs(self, lanes: np.ndarray) -> Pairs:
        """Those of as many of the lanes in a mask as a fit can use."""
        chosen = np.flatnonzero(lanes)
        stride = len(chosen) * self._batch.positions.shape[1] // KEPT_DRAWS
        return self.pairs(chosen[:: max(stride, 1)])

    def left_behind(self, place: int = 0) -> np.ndarray:
        size = self._batch.positions.shape[2]
        return standing.are_behind(self.lp, size, lambda: self._log_volumes, place)

    @functools.cached_property
    def apart(self) -> np.ndarray:
        """The lanes to leave out of the pool. One lucky lane must not put all the rest there."""
        return self.left_behind((len(self.lp) - 1) // 4)

    @functools.cached_property
    def _log_volumes(self) -> np.ndarray:
        return standing.log_volume(*self.pairs(np.arange(len(self.lp))))


class Warmup:
    """Tunes the lanes from `tuning` on.

    `fill(tuning, batch, plan)` takes a window, and `tuning` would lead straight back to it.
    """

    def __init__(
        self,
        fleet: Fleet,
        settings: Settings,
        recentring: Recentring | None,
        tuning: Tuning,
        fill: Callable[[Tuning, Batch, Plan], None],
    ) -> None:
        self._fleet, self._settings, self._recentring = fleet, settings, recentring
        self._now, self._fill = dataclasses.replace(tuning), fill
        self._natural_step = fleet.size**-0.25  # about right for a unit normal
        self._few = int(STRAGGLERS * fleet.count)
        fleet.adopt(tuning.centring, tuning.warp)
        fleet.gradient_count = tuning.gradient_count

    def run(self) -> Tuning:
        now, settings = self._now, self._settings
        total, last = rules.lengths(settings)
        if now.phase == "start":
            self._start(learns=last < total)
            now.phase = "approach" if last < total else "finish"
        if now.phase == "approach":
            self._approach(total - last)
            now.phase = "learn"
        if now.phase == "learn":
            self._learn(total - last)
            if self._fleet.may_warp and settings.step_size is None:
                self._unskew()
            now.phase = "finish"
        if now.phase == "finish":
            self._finish(last)
            now.phase, now.recent, now.errors = "done", None, None
        return self._snapshot()

    def _start(self, learns: bool) -> None:
        now, step = self._now, self._settings.step_size or self._natural_step
        now.stance = Stance.at(now.stance.positions, step, max(UNIT_TIME / step, 1.0))
        if learns and self._settings.metric != "unit":
            if self._recentring is not None:
                self._move_to(np.full_like(now.centring, rules.FIRST_CENTRING))
            gradients, _ = self._fleet.evaluate(now.stance.positions)
            now.stance = now.stance._replace(scales=(1.0 + np.abs(gradients)) ** -0.5)
        elif not learns and self._settings.step_size is None:
            self._guess_step_sizes()

    def _guess_step_sizes(self) -> None:
        """Without moving, halve each step size until a single step would mostly be accepted."""
        now, fleet = self._now, self._fleet
        for _ in range(100):
            batch = Batch(fleet.count, 1, fleet.size)
            for _ in fleet.run(now.stance, batch, Plan(PROBING, max_depth=1)):
                pass
            if not (is_long := batch.summary.acceptance_rate[:, 0] <= 0.8).any():
                return
            now.stance = now.stance._replace(step_sizes=now.stance.step_sizes / (1 + is_long))

    def _approach(self, budget: int) -> None:
        if self._settings.metric == "unit":
            return
        for end in itertools.accumulate(rules.APPROACH_WINDOWS):
            if self._now.draws < end <= budget:
                window = self._window(end - self._now.draws, FIRST_DEPTH)
                self._fit_alone(window, window.has_moved)

    def _learn(self, budget: int) -> None:
        now = self._now
        while (left := budget - now.draws) > 0:
            window = self._window(left if left < 2 * now.length else now.length, now.depth)
            now.depth += 1
            with serial_blas():
                if now.draws < 0.7 * budget and self._recentre(window):
                    continue
                settled = self._review(window, budget)
            if settled:
                return
            if now.recent is None:
                now.depth = min(now.depth, FIRST_DEPTH + 2)
            else:
                now.length = int(now.length * rules.WINDOW_GROWTH)

    def _review(self, window: Window, budget: int) -> bool:
        """Refit the metrics and look after stragglers. Returns whether warm-up can end."""
        now, ahead, behind = self._now, ~window.apart, window.left_behind()
        climbing = standing.are_climbing(window.lp, self._fleet.size)
        is_steady = np.sum(climbing & ahead) <= self._few
        useful = ahead & window.has_moved & ~(climbing & is_steady)
        pairs = window.some_pairs(useful)
        pooled = [pairs] if now.recent is None else [now.recent, pairs]
        speedup = self._refit(ahead, pooled)
        now.recent = pairs if is_steady and useful.any() else None
        now.errors = window.errors[useful, 5:].ravel() if is_steady else None

        settled = bool(
            self._settings.warmup is None
            and now.recent is not None
            and behind.sum() <= self._few
            and now.draws >= rules.PATIENCE
            and sum(math.prod(each.x.shape[:2]) for each in pooled) >= rules.SETTLED_PAIRS
            and speedup < rules.SETTLED_SPEEDUP
            and (judged := ahead & window.is_whole).any()
            and standing.agree(window.lp[judged])
        )
        patience = np.minimum(rules.PATIENCE * np.where(climbing, 4, 1), 0.6 * budget)
        strays = behind & (settled | (now.draws >= patience))
        if self._settings.metric != "unit":
            self._fit_alone(window, ~ahead & ~strays & window.has_moved)
        self._relocate(strays, hosts if (hosts := useful & ~behind).any() else ~behind)
        return settled

    def _relocate(self, strays: np.ndarray, hosts: np.ndarray) -> None:
        now = self._now
        now.stance, now.relocated = now.stance.joined(strays, hosts), now.relocated | strays

    def _recentre(self, window: Window) -> bool:
        """Change coordinates if the draws call for it. They then say little of the metric."""
        now, recentring, old = self._now, self._recentring, self._now.centring
        is_allowed = now.recentrings < rules.MOST_RECENTRINGS and self._settings.metric != "unit"
        if recentring is None or not is_allowed:
            return False
        pooled = [
            each for each in (now.recent, window.some_pairs(~window.apart)) if each is not None
        ]
        x, g = _thinned(pooled, 400 if self._few == 0 else 1000)
        if (new := recentring.best(x, g, old)) is None or not self._move_to(new):
            return False
        stretch = np.exp(np.log(recentring.convert(x, old, new)[1]).mean(axis=0))
        stance = now.stance
        metric = stance.metric._replace(scale=stance.metric.scale * stretch)
        self._adopt(stance._replace(scales=stance.scales * stretch, metric=metric))
        now.recent, now.errors, now.recentrings = None, None, now.recentrings + 1
        return True

    def _move_to(self, centring: np.ndarray) -> bool:
        """Put the lanes in other coordinates, unless more than a few would overflow there."""
        now, fleet = self._now, self._fleet
        assert self._recentring is not None
        positions, _ = self._recentring.convert(now.stance.positions, now.centring, centring)
        fleet.adopt(centring, None)
        _, is_finite = fleet.evaluate(positions)
        if np.sum(~is_finite) > self._few:
            fleet.adopt(now.centring, None)
            return False
        now.stance, now.centring = now.stance._replace(positions=positions), centring
        self._relocate(~is_finite, is_finite)
        return True

    def _unskew(self) -> None:
        """Warp the coordinates that are skewed, and fit the metric again to the same draws."""
        now = self._now
        if now.recent is None:
            return
        with serial_blas():
            if (warp := fit_warp(_thinned([now.recent], KEPT_DRAWS))) is None:
                return
            self._fleet.adopt(now.centring, warp)
            now.stance = now.stance._replace(positions=warp.inverse(now.stance.positions))
            self._refit(np.ones(self._fleet.count, bool), [warp.pull_back(now.recent)[0]])
        now.warp, now.recent, now.errors = warp, None, None

    def _finish(self, length: int) -> None:
        now, settings = self._now, self._settings
        batch = self._draw(Batch(self._fleet.count, length, self._fleet.size, max(length, 1)))
        if settings.step_size is not None:
            return
        self._share_step_size(np.ones(self._fleet.count, bool))
        if length >= rules.FEWEST_DRAWS and settings.target_accept >= rules.CAUTIOUS_ACCEPT:
            errors = batch.summary.max_energy_error[:, 5:]
            factor = rules.caution(errors if now.errors is None else np.append(errors, now.errors))
            steps, longest = now.stance.step_sizes * factor, now.stance.length / factor
            now.stance = now.stance._replace(step_sizes=steps, length=longest)

    def _window(self, length: int, depth: int) -> Window:
        fleet, stance = self._fleet, self._now.stance
        stride = math.ceil(length / max(KEPT_DRAWS // fleet.count, KEPT_PER_LANE))
        batch = self._draw(Batch(fleet.count, length, fleet.size, stride, keep_forces=True), depth)
        batch.pad()
        return Window(batch, stance)

    def _draw(self, batch: Batch, depth: int | None = None) -> Batch:
        """Fill `batch`. With no `depth` it is the last, which has the sampler's own settings."""
        now, settings, is_last = self._now, self._settings, depth is None
        depth = min(depth or settings.max_tree_depth, settings.max_tree_depth)
        is_patient = is_last or settings.sampler == "chees"
        plan = Plan(now.draws, depth, rules.JITTER, settings.target_accept, True, is_patient)
        if is_last and settings.step_size is not None:
            steps = np.full(self._fleet.count, settings.step_size)
            longest = now.stance.length * (np.median(now.stance.step_sizes) / settings.step_size)
            now.stance = now.stance._replace(step_sizes=steps, length=float(longest))
            plan = plan._replace(jitter=0.0, target_accept=None)
        if batch.length:
            self._fill(self._snapshot(), batch, plan)
            now.stance, now.draws = self._fleet.stance, now.draws + batch.length
        largest = min(rules.LARGEST_VALUE, float(np.finfo(self._fleet.dtype).max) ** 0.5)
        rules.require_proper(now.stance.positions, largest)
        return batch

    def _snapshot(self) -> Tuning:
        return dataclasses.replace(self._now, gradient_count=self._fleet.gradient_count)

    def _fit_alone(self, window: Window, lanes: np.ndarray) -> None:
        """Give each lane in a mask a diagonal metric of its own."""
        if not lanes.any():
            return
        stance, scales = self._now.stance, self._now.stance.scales.copy()
        # A diagonal is fitted column by column, so the lanes can lie side by side.
        x, g = (np.swapaxes(rows, 0, 1) for rows in _centred(window.pairs(lanes)))
        pairs = Pairs(x.reshape(len(x), -1), g.reshape(len(g), -1))
        scales[lanes] = fisher.fit_diagonal(pairs, scales[lanes].ravel()).scale.reshape(x.shape[1:])
        self._adopt(stance._replace(scales=scales, pooled=stance.pooled & ~lanes), lanes)

    def _refit(self, lanes: np.ndarray, windows: list[Pairs]) -> float:
        """Give the lanes in a mask one metric, and return its predicted speedup."""
        stance, form = self._now.stance, self._settings.metric
        if form == "unit":
            self._now.stance = stance._replace(pooled=lanes)
            self._share_step_size(lanes)
            return 1.0
        if not any(len(each.x) for each in windows):
            return math.inf
        most = rules.most_pairs(self._fleet.size, form)
        pairs = _thinned([_centred(each) for each in windows], most)
        current = stance.metric
        if not stance.pooled.any():
            current = Metric.diagonal(stance.scales[np.argmax(lanes)])
        metric, speedup = fisher.choose_metric(pairs, current, form, self._fleet.data_size)
        scales = np.where(lanes[:, None], metric.scale, stance.scales)
        self._adopt(stance._replace(scales=scales, pooled=lanes, metric=metric), lanes)
        self._share_step_size(lanes)
        return speedup

    def _adopt(self, new: Stance, lanes: np.ndarray | bool = True) -> None:
        """Change some lanes' metrics. The more they change, the less the old step size is worth."""
        old = self._now.stance
        change = np.exp(np.abs(np.log(new.scales / old.scales)).max(axis=1))
        bends = [np.exp(np.abs(np.log(x.metric.stretch)).max(initial=0)) for x in (old, new)]
        change = np.maximum(change, np.maximum(old.pooled * bends[0], new.pooled * bends[1]))
        change[old.pooled & new.pooled] = new.metric.distance(old.metric)
        is_lost = lanes & (change > 3.0)
        most = np.where(lanes, np.where(change > 1.5, 2.0, 6.0), np.inf)
        self._now.stance = new._replace(
            step_sizes=np.where(is_lost, self._natural_step, old.step_sizes),
            reversals=np.where(is_lost, 0.0, np.minimum(old.reversals, most)),
            length=UNIT_TIME / self._natural_step if is_lost.mean() > 0.5 else old.length,
        )

    def _share_step_size(self, lanes: np.ndarray) -> None:
        """Average the step sizes, apart from any so unusual that its lane must need it.

        The more lanes there are, the further the oddest strays by chance.
        """
        stance = self._now.stance
        logs = np.log(stance.step_sizes)
        middle = np.sort(logs[lanes])[lanes.sum() // 2]
        usual = lanes & (np.abs(logs - middle) < math.log(3.0 * max(lanes.sum() / 4, 1) ** 0.5))
        steps = np.where(usual, np.exp(logs[usual].mean()), stance.step_sizes)
        self._now.stance = stance._replace(step_sizes=steps)


def _centred(pairs: Pairs) -> Pairs:
    """Each lane is centred alone, so that the gap between two modes is not a direction."""
    bounds = -rules.LARGEST_VALUE, rules.LARGEST_VALUE
    return Pairs(*(np.clip(rows - rows.mean(axis=1, keepdims=True), *bounds) for rows in pairs))


def _thinned(windows: list[Pairs], most: int) -> Pairs:
    """At most so many of the windows' draws, evenly spaced, as rows."""
    x, g = (np.concatenate([a.reshape(-1, a.shape[2]) for a in part]) for part in zip(*windows))
    chosen = np.linspace(0, len(x) - 1, min(most, len(x))).astype(int)
    return Pairs(x[chosen], g[chosen])
