"""The warm-up of lanes, by the rules of `schedule`, with arrays in place of loops over chains.

Among hundreds of lanes a few will always seem to climb by chance, so a tenth of them may do so when
the metric is frozen. Lanes are moved by the same rule as chains on threads, however few they are.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probgraph.inference.devices import serial_blas
from probgraph.inference.mcmc.adaptation import checks, fisher, mass, schedule
from probgraph.inference.mcmc.adaptation.fisher import Pairs
from probgraph.inference.mcmc.adaptation.schedule import UNTUNED_DRAWS, Schedule, Stage
from probgraph.inference.mcmc.backends.batch import Batch, Stance
from probgraph.inference.mcmc.backends.vectorized import STRAGGLERS, Fleet, Plan
from probgraph.inference.mcmc.kernels.chees import UNIT_TIME
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.kernels.yeo_johnson import Warp, fit_warp
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.recentring import Recentring

KEPT_DRAWS, KEPT_PER_LANE = 4096, 16  # of a window's positions, whichever is more
MAX_BOUNDED_SIZE = 32  # up to this size, each lane keeps enough positions to bound its mass
PROBING = 2**30  # the number of a draw that no run reaches


@dataclass(kw_only=True)
class Tuning(Stage):
    """The warm-up between two windows, as a checkpoint holds it. Its arrays are never written to.

    Attributes:
        relocated: A mask of the lanes that were moved out of a region of negligible mass.
        recent: (lane, draw, size): some of the last window, unless the lanes were climbing.
        errors: The largest energy error of each of those draws.
    """

    stance: Stance
    centring: np.ndarray
    relocated: np.ndarray
    warp: Warp | None = None
    gradient_count: int = 0
    recent: Pairs | None = None
    errors: np.ndarray | None = None


class Window:
    """A run of warm-up draws, and the stance that it started from."""

    def __init__(self, batch: Batch, stance: Stance) -> None:
        self._batch, self._stance = batch, stance
        self.lp, self.errors = batch.summary.lp, batch.summary.max_energy_error
        self.is_whole = batch.counts == batch.length
        self.has_moved = checks.moves(batch.positions) >= 2

    def pairs(self, lanes: np.ndarray) -> Pairs:
        """The positions and gradients of some lanes, each of shape (lane, draw, size)."""
        stance, batch = self._stance, self._batch
        assert batch.forces is not None
        forces, pooled = batch.forces[lanes], stance.pooled[lanes]
        if stance.metric.rank:
            forces[pooled] = stance.metric.colour_gradient(forces[pooled]) * stance.metric.scale
        return Pairs(batch.positions[lanes], forces / stance.scales[lanes][:, None])

    def all_pairs(self) -> Pairs:
        return self.pairs(np.arange(len(self.lp)))

    def some_pairs(self, lanes: np.ndarray) -> Pairs:
        """Those of as many of the lanes in a mask as a fit can use."""
        chosen = np.flatnonzero(lanes)
        stride = len(chosen) * self._batch.positions.shape[1] // KEPT_DRAWS
        return self.pairs(chosen[:: max(stride, 1)])

    def left_behind(self, place: int = 0) -> np.ndarray:
        size = self._batch.positions.shape[2]
        return checks.are_behind(self.lp, size, lambda: self._log_volumes, place)

    @functools.cached_property
    def apart(self) -> np.ndarray:
        """The lanes to leave out of the pool. One lucky lane must not put all the rest there."""
        return self.left_behind((len(self.lp) - 1) // 4)

    @functools.cached_property
    def _log_volumes(self) -> np.ndarray:
        return checks.log_volume(*self.all_pairs())


class Warmup(Schedule[Window]):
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
        self._fleet, self._now, self._fill = fleet, dataclasses.replace(tuning), fill
        super().__init__(settings, fleet.size, recentring, self._now)
        self._few = int(STRAGGLERS * fleet.count)
        fleet.adopt(tuning.centring, tuning.warp)
        fleet.gradient_count = tuning.gradient_count

    @property
    def tuning(self) -> Tuning:
        return dataclasses.replace(self._now, gradient_count=self._fleet.gradient_count)

    @property
    def _centring(self) -> np.ndarray:
        return self._now.centring

    @property
    def _is_steady(self) -> bool:
        return self._now.recent is not None

    def _forget(self) -> None:
        self._now.recent = self._now.errors = None

    def _reset_steps(self) -> None:
        now, step = self._now, self._settings.step_size or self._natural_step
        now.stance = Stance.at(now.stance.positions, step, max(UNIT_TIME / step, 1.0))

    def _gradients(self) -> np.ndarray:
        return self._fleet.evaluate(self._now.stance.positions)[0]

    def _evaluate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        gradients, lp = self._fleet.evaluate(np.tile(position, (self._fleet.count, 1)))
        return float(lp[0]), gradients[0]

    def _set_scales(self, scales: np.ndarray) -> None:
        self._now.stance = self._now.stance._replace(scales=scales)

    def _guess_steps(self) -> None:
        now, fleet = self._now, self._fleet
        for _ in range(100):
            batch = Batch(fleet.count, 1, fleet.size)
            for _ in fleet.run(now.stance, batch, Plan(PROBING, max_depth=1)):
                pass
            if not (is_long := batch.summary.acceptance_rate[:, 0] <= 0.8).any():
                return
            now.stance = now.stance._replace(step_sizes=now.stance.step_sizes / (1 + is_long))

    def _fit_each(self, window: Window) -> None:
        self._fit_alone(window, window.has_moved)

    def _review(self, window: Window, budget: int) -> bool:
        now, ahead, behind = self._now, ~window.apart, window.left_behind()
        climbing = checks.are_climbing(window.lp, self._fleet.size)
        is_steady = np.sum(climbing & ahead) <= self._few
        useful = ahead & window.has_moved & ~(climbing & is_steady)
        pairs = window.some_pairs(useful)
        pooled = [pairs] if now.recent is None else [now.recent, pairs]
        speedup = self._refit(ahead, pooled)
        now.recent = pairs if is_steady and useful.any() else None
        now.errors = window.errors[useful, UNTUNED_DRAWS:].ravel() if is_steady else None

        settled = bool(
            self._is_steady
            and ahead.all()
            and behind.sum() <= self._few
            and self._may_end(sum(math.prod(each.x.shape[:2]) for each in pooled), speedup)
            and window.is_whole.any()
            and checks.agree(window.lp[window.is_whole])
        )
        with serial_blas():  # so that every process gets the same bits
            strays = self._to_relocate(behind, window.lp, window.all_pairs, budget)
        if self._fits_metric:
            self._fit_alone(window, ~ahead & ~strays & window.has_moved)
        hosts = useful & ~behind if (useful & ~behind).any() else ~behind
        now.stance, now.relocated = now.stance.joined(strays, hosts), now.relocated | strays
        return settled

    def _evidence(self, window: Window) -> Pairs:
        both = self._now.recent, window.some_pairs(~window.apart)
        return _thinned([each for each in both if each is not None], 1000 if self._few else 400)

    def _stretch(self, factors: np.ndarray) -> None:
        stance = self._now.stance
        metric = stance.metric._replace(scale=stance.metric.scale * factors)
        self._adopt(stance._replace(scales=stance.scales * factors, metric=metric))

    def _move_to(self, centring: np.ndarray) -> bool:
        now, fleet = self._now, self._fleet
        assert self._recentring is not None
        positions, _ = self._recentring.convert(now.stance.positions, now.centring, centring)
        fleet.adopt(centring, None)
        if not np.isfinite(fleet.evaluate(positions)[1]).all():
            fleet.adopt(now.centring, None)
            return False
        now.stance, now.centring = now.stance._replace(positions=positions), centring
        return True

    def _unskew(self) -> None:
        now, recent = self._now, self._now.recent
        if recent is None or not self._fleet.may_warp:
            return
        with serial_blas():
            now.warp = fit_warp(_thinned([recent], KEPT_DRAWS))
        if now.warp is not None:
            self._fleet.adopt(now.centring, now.warp)
            now.stance = now.stance._replace(positions=now.warp.inverse(now.stance.positions))
            self._refit(np.ones(self._fleet.count, bool), [now.warp.pull_back(recent)[0]])
            self._forget()

    def _finish(self, length: int) -> None:
        now, settings = self._now, self._settings
        batch = self._draw(Batch(self._fleet.count, length, self._fleet.size, max(length, 1)))
        if settings.step_size is not None:
            return
        self._share_step_size(np.ones(self._fleet.count, bool))
        errors = batch.summary.max_energy_error[:, UNTUNED_DRAWS:]
        errors = errors if now.errors is None else np.append(errors, now.errors)
        factor = self._caution(errors, length)
        steps, longest = now.stance.step_sizes * factor, now.stance.length / factor
        now.stance = now.stance._replace(step_sizes=steps, length=longest)

    def _window(self, length: int, depth: int) -> Window:
        fleet, stance = self._fleet, self._now.stance
        kept = max(KEPT_DRAWS // fleet.count, KEPT_PER_LANE)
        if fleet.size <= MAX_BOUNDED_SIZE:
            kept = max(kept, 2 * mass.min_draws(fleet.size))  # a stride keeps at least half
        stride = math.ceil(length / kept)
        batch = self._draw(Batch(fleet.count, length, fleet.size, stride, keep_forces=True), depth)
        batch.pad()
        return Window(batch, stance)

    def _draw(self, batch: Batch, depth: int | None = None) -> Batch:
        """Fill `batch`. With no `depth` it is the last, which has the sampler's own settings."""
        now, settings, is_last = self._now, self._settings, depth is None
        depth = min(depth or settings.max_tree_depth, settings.max_tree_depth)
        is_patient = is_last or settings.sampler == "chees"
        plan = Plan(now.draws, depth, schedule.JITTER, settings.target_accept, True, is_patient)
        if is_last and settings.step_size is not None:
            steps = np.full(self._fleet.count, settings.step_size)
            longest = now.stance.length * (np.median(now.stance.step_sizes) / settings.step_size)
            now.stance = now.stance._replace(step_sizes=steps, length=float(longest))
            plan = plan._replace(jitter=0.0, target_accept=None)
        if batch.length:
            self._fill(self.tuning, batch, plan)
            now.stance, now.draws = self._fleet.stance, now.draws + batch.length
        largest = min(schedule.LARGEST_VALUE, float(np.finfo(self._fleet.dtype).max) ** 0.5)
        schedule.require_proper(now.stance.positions, largest)
        return batch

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
        if not self._fits_metric:
            self._now.stance = stance._replace(pooled=lanes)
            self._share_step_size(lanes)
            return 1.0
        if not any(len(each.x) for each in windows):
            return math.inf
        most = schedule.most_pairs(self._fleet.size, form)
        pairs = _thinned([_centred(each) for each in windows], most)
        current = stance.metric
        if not stance.pooled.any():
            current = Metric.diagonal(stance.scales[np.argmax(lanes)])
        with serial_blas():  # so that every process gets the same bits
            metric, speedup = fisher.choose_metric(pairs, current, form, self._fleet.data_size)
            scales = np.where(lanes[:, None], metric.scale, stance.scales)
            self._adopt(stance._replace(scales=scales, pooled=lanes, metric=metric), lanes)
        self._share_step_size(lanes)
        return speedup

    def _adopt(self, new: Stance, lanes: np.ndarray | bool = True) -> None:
        """Change the metrics of the lanes in a mask."""
        old = self._now.stance
        change = np.exp(np.abs(np.log(new.scales / old.scales)).max(axis=1))
        bends = [np.exp(np.abs(np.log(x.metric.stretch)).max(initial=0)) for x in (old, new)]
        change = np.maximum(change, np.maximum(old.pooled * bends[0], new.pooled * bends[1]))
        change[old.pooled & new.pooled] = new.metric.distance(old.metric)
        steps, reversals = self._carried_over(change, old.step_sizes, old.reversals)
        are_most_new = np.mean(lanes & (change > schedule.NEW_METRIC)) > 0.5
        self._now.stance = new._replace(
            step_sizes=np.where(lanes, steps, old.step_sizes),
            reversals=np.where(lanes, reversals, old.reversals),
            length=UNIT_TIME / self._natural_step if are_most_new else old.length,
        )

    def _share_step_size(self, lanes: np.ndarray) -> None:
        steps = self._now.stance.step_sizes.copy()
        reach = 3.0 * max(lanes.sum() / 4, 1) ** 0.5  # the more lanes, the odder the oddest
        steps[lanes] = np.exp(schedule.shared_log_steps(steps[lanes], reach))
        self._now.stance = self._now.stance._replace(step_sizes=steps)


def _centred(pairs: Pairs) -> Pairs:
    """Each lane is centred alone, so that the gap between two modes is not a direction."""
    bounds = -schedule.LARGEST_VALUE, schedule.LARGEST_VALUE
    return Pairs(*(np.clip(rows - rows.mean(axis=1, keepdims=True), *bounds) for rows in pairs))


def _thinned(windows: list[Pairs], most: int) -> Pairs:
    """At most so many of the windows' draws, evenly spaced, as rows."""
    x, g = (np.concatenate([a.reshape(-1, a.shape[2]) for a in part]) for part in zip(*windows))
    chosen = np.linspace(0, len(x) - 1, min(most, len(x))).astype(int)
    return Pairs(x[chosen], g[chosen])
