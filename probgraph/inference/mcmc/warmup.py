"""The warm-up of NUTS, HMC and ChEES, on any back end: windows of draws with tuning in between.

1. Approach. Far from the posterior each chain meets its own geometry, so it has its own metric.
2. Learn. The chains pool their draws and share a metric, until a new fit no longer beats it.
   They may also change coordinates, for a model that offers a choice of centring.
3. Finish. Skew is removed, the metric is frozen and the chains agree on a step size.
4. Search. If there may be another mode, `modes/survey.py` has the chains begin anew there.

Within a window, the kernel adapts each chain's step size. Between windows, `rules` do the rest.
"""

from __future__ import annotations

import itertools
import math
from typing import cast

import numpy as np

from probgraph.inference.mcmc.adaptation import fisher, rules
from probgraph.inference.mcmc.kernels.halving import TOLERANCE
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.mcmc.kernels.yeo_johnson import fit_yeo_johnson, may_transform
from probgraph.inference.mcmc.modes.survey import PATIENCE, Surveyor
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import (
    FIRST_DEPTH,
    AdaptedState,
    Backend,
    DrawPlan,
    WarmupState,
    Window,
    limit_blas,
)
from probgraph.inference.target import LostDigitsError, Target
from probgraph.ppl.density.recentring import Recentring

APPROACH_WINDOWS = (6, 8, 10)
WINDOW_GROWTH = 1.5
LAST_DRAWS = 200  # for the step size, over all chains
MAX_DRAWS = 1000  # for each chain, unless the user says otherwise
MIN_DRAWS = 20  # with fewer, the metric is left alone
MIN_SEARCH_BUDGET = 40  # with fewer draws for the metric, a mode cannot be fitted
UNTUNED_DRAWS = 5  # the first of a window may be spent on finding the step for a new metric
MIN_SETTLED_DRAWS, MAX_SETTLED_SPEEDUP = 300, 1.25  # of the fit that ends the learning
MAX_RECENTRINGS = 4
JITTER = 0.1
LONG_TREE = 50  # steps
SAFE_ACCEPT = 0.8  # a lower target asks for long steps, so they are not shortened for safety
STRAGGLERS = 0.1  # the share of vectorized chains that may fail a check, or lag in a window
MAX_POOLED_DRAWS = 4096  # beyond so many in a window, some vectorized chains stand for all


def warm_up(
    backend: Backend, state: WarmupState, settings: Settings, target: Target
) -> WarmupState:
    """Go on from `state` to the end of warm-up. Call it in double precision.

    The chains of a state in the phase "start" must have their `lp` and `gradients`.
    """
    warmup = _Warmup(backend, settings, target)
    while state.phase != "done":
        state = warmup.phases[state.phase](state)
    return state


def sampling_plan(state: WarmupState, settings: Settings) -> DrawPlan:
    """How to take the draws that follow warm-up. A step size that was given is kept as it is."""
    jitter = JITTER if settings.step_size is None else 0.0
    tolerance = TOLERANCE if jitter and settings.sampler == "nuts" else math.inf
    return DrawPlan(
        settings.max_tree_depth,
        first_draw=state.earlier_draws + state.draws,
        jitter=jitter,
        tolerance=tolerance,
    )


def split_warmup(settings: Settings) -> tuple[int, int]:
    """The most draws that a chain spends on the metric, and the draws of its last window."""
    last, total = max(LAST_DRAWS // settings.chains, 40), settings.warmup
    if total is None:
        return MAX_DRAWS - last, last
    last = total if total < MIN_DRAWS else max(min(last, total // 3), total // 7)
    return total - last, last


class _Warmup:
    """The phases of one run's warm-up. Each takes a `WarmupState` and returns a later one."""

    def __init__(self, backend: Backend, settings: Settings, target: Target) -> None:
        self._backend, self._settings, self._size = backend, settings, target.size
        self._surveyor = Surveyor(backend, settings, target)
        self._keeps_its_digits = target.keeps_its_digits
        self._fits_metric = settings.metric != "unit"
        self._recentring = target.recentring if self._fits_metric else None
        self._budget, self._last_length = split_warmup(settings)
        self._everyone = np.ones(settings.chains, bool)
        # Among hundreds of chains, a few fail any check by chance.
        self._stragglers = int(STRAGGLERS * settings.chains) if backend.is_vectorized else 0
        self.phases = {
            "start": self._start,
            "approach": self._approach,
            "learn": self._learn,
            "finish": self._finish,
            "search": self._search,
        }

    def _start(self, state: WarmupState) -> WarmupState:
        state = self._surveyor.escape(state) if self._budget else state
        chains = rules.reset_step_sizes(state.chains)
        if not self._budget:
            if self._settings.step_size is None:
                chains = self._guess_step_sizes(chains)
            return state._replace(chains=chains, phase="finish")
        if self._recentring is not None:
            chains = self._change_centring(chains, self._recentring.first())
            if self._recentring.is_whitened.any():
                state = self._surveyor.climb(
                    state._replace(chains=chains), ~self._recentring.is_whitened
                )
                chains = state.chains
        if self._fits_metric:
            assert chains.gradients is not None, "the starts have been evaluated"
            scales = (1.0 + np.abs(chains.gradients)) ** -0.5
            chains = chains._replace(metrics=tuple(map(Metric.diagonal, scales)))
        return state._replace(chains=chains, phase="approach")

    def _approach(self, state: WarmupState) -> WarmupState:
        for end in itertools.accumulate(APPROACH_WINDOWS):
            if self._fits_metric and state.draws < end <= self._budget:
                state, window = self._take_window(state, end - state.draws, FIRST_DEPTH)
                if state.phase == "search":
                    return state
                chains = rules.fit_own_diagonals(state.chains, window.draws, self._everyone)
                state = state._replace(chains=self._whiten(chains, window))
        return state._replace(phase="learn")

    def _whiten(self, chains: AdaptedState, window: Window) -> AdaptedState:
        """Whiten any Gaussian effects by the later half of a window, if it can tell how."""
        if self._recentring is None:
            return chains
        later = window.draws.positions[:, window.draws.positions.shape[1] // 2 :]
        new = self._recentring.whiten(later.reshape(-1, self._size), chains.centring)
        return chains if new is chains.centring else self._move_to(chains, new, later[:, -1])

    def _learn(self, state: WarmupState) -> WarmupState:
        is_settled = False
        while not is_settled and (left := self._budget - state.draws) > 0:
            length = left if left < 2 * state.window_length else state.window_length
            state, window = self._take_window(state, length, state.max_depth)
            if state.phase == "learn":
                self._require_digits(state, window)
                state = state._replace(max_depth=state.max_depth + 1)
                with limit_blas(self._backend, self._size):
                    state, is_settled = self._learn_from(state, window)
            if state.phase == "search":
                return state
        with limit_blas(self._backend, self._size):
            return self._remove_skew(state)._replace(phase="finish")

    def _require_digits(self, state: WarmupState, window: Window) -> None:
        """Stop early if long trees are due to rounding, which would make the whole run crawl."""
        is_slow = state.draws >= PATIENCE and window.stats.n_steps.mean() > LONG_TREE
        if is_slow and not self._keeps_its_digits(window.draws.positions, state.chains.centring):
            raise LostDigitsError

    def _finish(self, state: WarmupState) -> WarmupState:
        chains, settings, length = state.chains, self._settings, self._last_length
        plan = sampling_plan(state, settings)._replace(is_warmup=True, tolerance=math.inf)
        plan = plan._replace(keep_gradients=self._budget >= MIN_SEARCH_BUDGET)
        if settings.step_size is None:
            plan = plan._replace(target_accept=settings.target_accept)
        else:
            ratio = float(np.median(chains.step_sizes)) / settings.step_size
            step_sizes = np.full(settings.chains, settings.step_size)
            chains = chains._replace(step_sizes=step_sizes, max_steps=chains.max_steps * ratio)
            state = state._replace(chains=chains)

        factor = 1.0
        if length:
            state, window = self._advance(state, length, plan)
            if state.phase == "search":
                return state
            if length >= MIN_DRAWS and settings.target_accept >= SAFE_ACCEPT:
                errors = _energy_errors(window, self._everyone)
                if state.recent_errors is not None:
                    errors = np.append(errors, state.recent_errors)
                factor = rules.safety_factor(errors)
        chains = state.chains
        if settings.step_size is None:
            chains = self._share_step_size(chains, self._everyone)
            chains = chains._replace(
                step_sizes=chains.step_sizes * factor, max_steps=chains.max_steps / factor
            )
        state = _forget_recent(state)._replace(chains=chains, phase="done")
        with limit_blas(self._backend, self._size):
            return self._surveyor.keep(state, window) if plan.keep_gradients else state

    def _search(self, state: WarmupState) -> WarmupState:
        with limit_blas(self._backend, self._size):
            return self._surveyor.next_candidate(state, sampling_plan(state, self._settings))

    def _learn_from(self, state: WarmupState, window: Window) -> tuple[WarmupState, bool]:
        """Tune the chains after a window, and say whether the learning can end."""
        if self._budget >= MIN_SEARCH_BUDGET and state.draws >= min(PATIENCE, 0.6 * self._budget):
            earlier_chains, state = state.chains, self._surveyor.gather(state, window)
            if state.chains is not earlier_chains:  # some of the window's chains have been replaced
                return _forget_recent(state), False
        lp, stragglers = window.stats.lp, self._stragglers
        behind = rules.are_behind(lp, window.draws)
        in_pool = ~behind
        if stragglers:  # one lucky chain among many must not put all the rest out of the pool
            in_pool = ~rules.are_behind(lp, window.draws, rank=(len(lp) - 1) // 4)
        earlier = [] if state.recent is None else [state.recent]

        if self._recentring is not None and self._may_recentre(state):
            windows = [*earlier, self._draws_of(window, in_pool)]
            draws = rules.pool(windows, max_draws=1000 if stragglers else 400)
            state, has_changed = self._recentre(state, draws, self._recentring)
            if has_changed:  # the window says little of the metric in the new coordinates
                return state, False

        climbing = rules.are_climbing(lp, self._size)
        is_steady = np.sum(climbing & in_pool) <= stragglers
        useful = in_pool & ~climbing if is_steady else in_pool
        latest = self._draws_of(window, useful)
        chains, speedup = self._refit(state.chains, in_pool, [*earlier, latest])
        state = state._replace(chains=self._refit_outsiders(chains, window, ~in_pool))
        state = self._surveyor.judge(state, window)
        if not is_steady:
            depth = min(state.max_depth, FIRST_DEPTH + 2)
            return _forget_recent(state)._replace(max_depth=depth), False

        is_settled = (
            self._settings.warmup is None
            and state.draws >= PATIENCE
            and rules.count_draws([*earlier, latest]) >= MIN_SETTLED_DRAWS
            and speedup < MAX_SETTLED_SPEEDUP
            and in_pool.all()
            and behind.sum() <= stragglers
            and window.is_complete.any()
            and rules.agree(lp[window.is_complete])
        )
        length, errors = int(state.window_length * WINDOW_GROWTH), _energy_errors(window, useful)
        state = state._replace(window_length=length, recent=latest, recent_errors=errors)
        return state, bool(is_settled)

    def _refit_outsiders(
        self, chains: AdaptedState, window: Window, outsiders: np.ndarray
    ) -> AdaptedState:
        """Give each chain that is outside the pool a metric of its own."""
        alone = outsiders & self._fits_metric
        if self._backend.is_vectorized:  # its kernels hold the directions of one metric only
            return rules.fit_own_diagonals(chains, window.draws, alone)
        for member in np.eye(len(alone), dtype=bool)[alone]:
            chains, _ = self._refit(chains, member, [window.draws.take(member)])
        return chains

    def _refit(
        self, chains: AdaptedState, members: np.ndarray, windows: list[DrawsAndGradients]
    ) -> tuple[AdaptedState, float]:
        """Give the members one metric and step size. Also returns the predicted speedup."""
        if not self._fits_metric:
            return chains._replace(pooled=members), 1.0
        windows = [rules.select(each, rules.have_moved(each.positions)) for each in windows]
        if not rules.count_draws(windows):
            return chains, math.inf
        form, numbers = self._settings.metric, np.flatnonzero(members).tolist()
        draws = rules.pool(windows, fisher.max_useful_draws(self._size, form), centred=True)
        current = chains.metrics[numbers[0]]
        metric, speedup = fisher.choose_metric(draws, current, form, self._backend.data_size)
        chains = rules.replace_metrics(chains, dict.fromkeys(numbers, metric))
        return self._share_step_size(chains._replace(pooled=members), members), speedup

    def _may_recentre(self, state: WarmupState) -> bool:
        return state.draws < 0.7 * self._budget and state.recentrings < MAX_RECENTRINGS

    def _recentre(
        self, state: WarmupState, draws: DrawsAndGradients, recentring: Recentring
    ) -> tuple[WarmupState, bool]:
        """Change the centring if some pooled draws call for it, and say whether it has changed."""
        old = state.chains.centring
        if (new := recentring.best(draws.positions, draws.gradients, old)) is None:
            return state, False
        chains = self._move_to(state.chains, new, draws.positions)
        if chains.centring is old:
            return state._replace(chains=chains), False
        state = state._replace(chains=chains, recentrings=state.recentrings + 1)
        return _forget_recent(state), True

    def _move_to(self, chains: AdaptedState, new: np.ndarray, draws: np.ndarray) -> AdaptedState:
        """The chains in a new centring if it can be had, with their metrics stretched to suit."""
        recentring, old = cast(Recentring, self._recentring), chains.centring
        if (chains := self._change_centring(chains, new)).centring is old:
            return chains
        centred = recentring.with_whitening(new, of=old)
        stretch = np.exp(np.log(recentring.convert(draws, old, centred)[1]).mean(axis=0))
        return rules.rescale_metrics(chains, stretch, recentring.rewhitened(old, new))

    def _change_centring(self, chains: AdaptedState, centring: np.ndarray) -> AdaptedState:
        """The chains, evaluated in the new centring, or in the old one if they would overflow."""
        assert self._recentring is not None
        positions, _ = self._recentring.convert(chains.positions, chains.centring, centring)
        for candidate in chains._replace(positions=positions, centring=centring), chains:
            if (found := self._backend.evaluate(candidate, candidate.positions)) is not None:
                lp, gradients = found
                return candidate._replace(lp=lp, gradients=gradients)
        return chains

    def _remove_skew(self, state: WarmupState) -> WarmupState:
        """Transform the coordinates that are skewed, and fit the metric again to the same draws."""
        settings, recent = self._settings, state.recent
        is_wanted = settings.step_size is None and may_transform(self._size, settings.metric)
        if recent is None or not is_wanted:
            return state
        if (transform := fit_yeo_johnson(rules.pool([recent]))) is None:
            return state
        draws, _ = transform.pull_back(recent)
        chains = rules.apply_transform(state.chains, transform)
        chains, _ = self._refit(chains, self._everyone, [draws])
        return _forget_recent(state)._replace(chains=chains)

    def _guess_step_sizes(self, chains: AdaptedState) -> AdaptedState:
        """Without moving, halve each step size until a single step would mostly be accepted."""
        is_long = self._everyone.copy()
        for _ in range(100):
            is_long[is_long] = ~(self._backend.probe(chains, is_long) > 0.8)
            if not is_long.any():
                break
            chains = chains._replace(step_sizes=chains.step_sizes / (1 + is_long))
        return chains

    def _share_step_size(self, chains: AdaptedState, members: np.ndarray) -> AdaptedState:
        # The more chains there are, the further the most extreme step size is off by chance.
        slack = max(members.sum() / 4, 1) ** 0.5 if self._stragglers else 1.0
        return rules.share_step_size(chains, members, max_ratio=3.0 * slack)

    def _draws_of(self, window: Window, members: np.ndarray) -> DrawsAndGradients:
        """The draws of the chains in a mask, or among very many, of as many as a fit can use."""
        draws = rules.select(window.draws, members)
        stride = rules.count_draws([draws]) // MAX_POOLED_DRAWS if self._stragglers else 1
        return draws.take(np.arange(0, len(draws.positions), stride)) if stride > 1 else draws

    def _take_window(
        self, state: WarmupState, length: int, depth: int
    ) -> tuple[WarmupState, Window]:
        """Take draws to fit a metric to, with trees no deeper than `depth`."""
        plan = DrawPlan(
            max_depth=min(depth, self._settings.max_tree_depth),
            first_draw=state.earlier_draws + state.draws,
            jitter=JITTER,
            target_accept=self._settings.target_accept,
            is_warmup=True,
            keep_gradients=True,
            may_cut_short=True,
        )
        state, window = self._advance(state, length, plan)
        if self._fits_metric:
            state = state._replace(chains=rules.absorb_long_steps(state.chains))
        return state, window

    def _advance(
        self, state: WarmupState, length: int, plan: DrawPlan
    ) -> tuple[WarmupState, Window]:
        chains, window = self._backend.advance(state, length, plan)
        rules.require_proper(chains.positions, self._backend.dtype)
        with limit_blas(self._backend, self._size):
            state = state._replace(chains=chains, draws=state.draws + length)
            return self._surveyor.confine(state, window)


def _forget_recent(state: WarmupState) -> WarmupState:
    return state._replace(recent=None, recent_errors=None)


def _energy_errors(window: Window, members: np.ndarray) -> np.ndarray:
    return window.stats.max_energy_error[members, UNTUNED_DRAWS:].ravel()
