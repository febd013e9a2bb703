"""The part of warm-up that finds the modes, and has the chains tune themselves in each.

The first warm-up is from the chains' own starts. Then climbs from many dispersed points give
candidates, as do any chains that strayed from the rest. All chains warm up at each in turn, until:

- they run into a known mode, which shows that they cross to it by themselves;
- the jump from there to a known mode is accepted so surely that the region holds no mass; or
- the warm-up ends, and the candidate is one more mode.

These choices decide which modes the jumps connect. None changes the density that is sampled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from probgraph.inference.mcmc.adaptation import rules
from probgraph.inference.mcmc.kernels.hamiltonian import DrawStats
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.mcmc.modes import climbing, regions, search
from probgraph.inference.mcmc.modes.jumps import Jumps, burn_in, convert
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import (
    AdaptedState,
    Backend,
    DrawPlan,
    Mode,
    Survey,
    WarmupState,
    Window,
)
from probgraph.inference.target import Target

POLISH_STEPS, POLISH_TOLERANCE = 500, 1e-6
START_STEPS, START_TOLERANCE = 20, 0.5
MAX_JUMP_SIZE, MIN_USEFUL_GAP = 100, 0.03  # beyond that size, slower jumps are given up
MAX_SEARCHES, MAX_MODES, MAX_TRIALS = 4, 12, 32
MIN_TRIAL_COST, MAX_WASTED_DRAWS = 40, 160  # of each chain, on candidates that came to nothing
SLIGHT_LOG_MASS, NEGLIGIBLE_LOG_MASS = 6.0, 12.0  # below that of the heaviest mode
MIN_STAY, MIN_STAY_SHARE = 3, 0.2  # of a window, for chains in a mode of their own
PATIENCE = 75  # draws before a chain counts as a stray, or an unexplored region as empty
_STREAM = 2  # keeps these random numbers apart from others of the same seed


class Surveyor:
    """The steps that warm-up takes for the sake of other modes. Each returns a later state."""

    def __init__(self, backend: Backend, settings: Settings, target: Target) -> None:
        self._backend, self._settings, self._target = backend, settings, target
        self._evaluations = 0  # that no state has counted yet

    def escape(self, state: WarmupState) -> WarmupState:
        """Move any chain that starts at an absurd density uphill, to where NUTS can work."""
        chains = state.chains
        if chains.lp is None or not (is_absurd := chains.lp < -climbing.ABSURD_DROP).any():
            return state
        positions, evaluate = chains.positions.copy(), functools.partial(self._evaluate, chains)
        positions[is_absurd] = climbing.escape(evaluate, positions[is_absurd])
        return self._count(state._replace(chains=self._place(chains, positions)))

    def climb(self, state: WarmupState, is_free: np.ndarray) -> WarmupState:
        """Move each chain uphill in some coordinates alone.

        With the effects held at their small starts, this takes their scales from a vague prior's
        bulk to where the likelihood is not saturated, which is where a whitening can be learnt.
        """
        chains = state.chains

        def evaluate(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            lp, gradients = self._evaluate(chains, positions)
            return lp, gradients * is_free

        unit = Metric.diagonal(np.ones(len(is_free)))
        peaks = climbing.climb(evaluate, chains.positions, unit, START_STEPS, START_TOLERANCE)
        return self._count(state._replace(chains=self._place(chains, peaks.positions)))

    def confine(self, state: WarmupState, window: Window) -> tuple[WarmupState, Window]:
        """Bring back the chains that left a candidate for a known mode, or give it up if most did.

        Their later draws are replaced, so that the tuning suits the candidate alone.
        """
        survey, (count, length, size) = state.survey, window.draws.positions.shape
        if survey.origin is None:
            return state, window
        has_left = np.zeros(count * length, bool)
        for mode in survey.modes:
            y, log_det = self._convert(
                window.draws.positions.reshape(-1, size), state.chains, mode.chains
            )
            (origin,), _ = self._convert(survey.origin[None], _as_written(mode.chains), mode.chains)
            lp = window.kept_lp.ravel() - log_det
            has_left |= regions.are_inside(mode, self._anchor(mode), origin, y, lp)
        has_left = np.logical_or.accumulate(has_left.reshape(count, length), axis=1)
        if (~has_left).sum() * window.stride < count * max(
            MIN_STAY, MIN_STAY_SHARE * length * window.stride
        ):
            return self._abandon(state), window
        if not has_left.any():
            return self._count(state), window

        source = np.arange(count * length).reshape(count, length)
        source[has_left] = self._rng(state).choice(source[~has_left], has_left.sum())
        draws = DrawsAndGradients(*(rows.reshape(-1, size)[source] for rows in window.draws))
        lp = window.kept_lp.ravel()[source].repeat(window.stride, axis=1)
        stats = window.stats._replace(lp=lp[:, : window.stats.lp.shape[1]])
        positions = np.where(has_left[:, -1:], draws.positions[:, -1], state.chains.positions)
        state = state._replace(chains=self._place(state.chains, positions))
        return self._count(state), window._replace(draws=draws, stats=stats)

    def gather(self, state: WarmupState, window: Window) -> WarmupState:
        """Note the regions to which chains have strayed, for a warm-up of their own later.

        Meanwhile those chains join the highest. Without strays, the chains are the same object.
        """
        chains, survey, lp = state.chains, state.survey, window.stats.lp
        if survey.trials + survey.strays >= MAX_TRIALS:
            return state
        leaders = regions.group_chains(chains, window, functools.partial(self._evaluate, chains))
        highest = int(np.argmax(lp.mean(axis=1)))
        is_stray = (leaders != highest) & ~rules.are_climbing(lp, self._target.size)[leaders]
        if not is_stray.any():
            return self._count(state)
        found = chains.positions[np.unique(leaders[is_stray])]
        found, _ = self._convert(found, chains, _as_written(chains))
        if survey.origin is None:
            survey = survey._replace(
                candidates=(*found, *survey.candidates), strays=survey.strays + len(found)
            )
        else:  # these may wait their turn, or else each region could give rise to more
            survey = survey._replace(candidates=(*survey.candidates, *found))
        chains = rules.copy_chains(chains, is_stray, leaders == highest)
        return self._count(state._replace(chains=chains, survey=survey))

    def judge(self, state: WarmupState, window: Window) -> WarmupState:
        """Give up a candidate as soon as a window shows that it holds no mass.

        The search also finds funnels' necks, where chains never mix and so can show nothing. Those
        are given up on a guess at their mass. A region that a chain strayed to never is.
        """
        survey, lp, size = state.survey, window.stats.lp, self._target.size
        if survey.origin is None:
            return state
        mode, is_explored = (
            regions.mode_of(state.chains, window, state.draws),
            regions.is_explored(window),
        )
        is_rising, is_falling = (rules.are_climbing(x, size).mean() > 0.25 for x in (lp, -lp))
        if is_rising or not (is_explored or state.draws >= PATIENCE):
            return state
        if not is_falling and self._is_empty(mode, survey.modes):
            return self._abandon(state._replace(survey=self._climb_on(survey, mode)))
        best = survey.modes[0]
        is_hopeless = survey.searches and not is_explored and state.draws >= best.warmup_draws / 3
        if is_hopeless and regions.log_mass(mode) < regions.log_mass(best) - NEGLIGIBLE_LOG_MASS:
            return self._abandon(state)
        return self._count(state)

    def keep(self, state: WarmupState, window: Window) -> WarmupState:
        """Add the region in which a warm-up has ended to the modes, and drop any that are empty."""
        survey, mode = state.survey, regions.mode_of(state.chains, window, state.draws)
        if survey.modes and not rules.have_moved(window.draws.positions).any():
            return self._abandon(state)
        modes = sorted([*survey.modes, mode], key=regions.log_mass, reverse=True)
        for lighter in modes[1:]:
            if self._is_empty(lighter, modes):
                modes = [each for each in modes if each is not lighter]
                survey = self._climb_on(survey, lighter)
        if survey.modes and len(modes) > 1 and self._jumps(modes).spectral_gap() < 1e-3:
            survey = survey._replace(wasted_draws=survey.wasted_draws + state.draws)
        survey = survey._replace(modes=tuple(modes))
        if any(each is mode for each in modes):
            is_heavy = regions.log_mass(mode) > regions.log_mass(modes[0]) - SLIGHT_LOG_MASS
            survey = survey._replace(has_searched=survey.has_searched and not is_heavy)
            survey = self._drop_candidates(survey, mode.chains, self._anchor(mode))
        return self._count(state._replace(survey=survey, phase="search"))

    def next_candidate(self, state: WarmupState, plan: DrawPlan) -> WarmupState:
        """Begin the warm-up at the next candidate, or else end it. `plan` is that of sampling."""
        survey = state.survey
        if self._target.size > MAX_JUMP_SIZE and len(survey.modes) > 1:
            can_tell = self._settings.chains > 1  # R-hat must be able to stand in for the warning
            if can_tell and self._jumps(survey.modes).spectral_gap() < MIN_USEFUL_GAP:
                return self._conclude(self._release(state), plan)
        if not (survey.has_searched or _has_candidate(survey)):
            survey = self._search(state)
        earlier = state.earlier_draws + state.draws
        if not _has_candidate(survey):
            return self._conclude(state._replace(survey=survey), plan)
        if len(survey.modes) >= MAX_MODES or survey.trials >= MAX_TRIALS:
            # The most promising came first, so the rest are of no account if the last ones were.
            masses = [*map(regions.log_mass, survey.modes)]
            is_complete = np.sum(np.less(masses, max(masses) - SLIGHT_LOG_MASS)) > len(masses) / 3
            survey = survey._replace(is_complete=bool(is_complete) and not survey.strays)
            return self._conclude(state._replace(survey=survey), plan)

        origin, *others = survey.candidates
        common = survey.modes[0].chains._replace(transform=None)
        (position,), _ = self._convert(origin[None], _as_written(common), common)
        survey = survey._replace(
            origin=origin,
            candidates=tuple(others),
            strays=max(survey.strays - 1, 0),
            trials=survey.trials + 1,
        )
        count = self._settings.chains
        chains = AdaptedState.at(np.tile(position, (count, 1)), common.centring)
        chains = self._place(chains, chains.positions)
        if chains.lp is None or chains.gradients is None or not np.isfinite(chains.lp).all():
            return self._count(state._replace(survey=survey))
        if self._settings.metric != "unit":
            scale = survey.modes[0].shape.scale
            metric = Metric.diagonal(scale / np.sqrt(1 + np.abs(scale * chains.gradients[0])))
            chains = chains._replace(metrics=(metric,) * count)
        survey = self._drop_candidates(survey, common, position)
        start = WarmupState(rules.reset_step_sizes(chains), survey, "approach", earlier)
        return self._count(start)

    def _search(self, state: WarmupState) -> Survey:
        """Make candidates of the peaks that a round of climbs finds, and no known mode explains."""
        survey, count = state.survey._replace(has_searched=True), self._settings.mode_starts
        if count == 0 or self._target.disperse is None or survey.searches >= MAX_SEARCHES:
            return survey
        mode = survey.modes[survey.searches % len(survey.modes)]  # each metric has its own basins
        common, disperse = mode.chains._replace(transform=None), self._target.disperse
        dispersed = common  # whitened effects are dispersed as they are, since converting is dear
        if (recentring := self._target.recentring) is not None:
            dispersed = common._replace(
                centring=recentring.with_whitening(_as_written(common).centring, common.centring)
            )
        others = [each for each in survey.modes if each is not mode]
        anchors = [
            self._convert(self._anchor(x)[None], x.chains, common)[0] for x in (mode, *others)
        ]
        found = search.find_peaks(
            functools.partial(self._evaluate, common),
            lambda rng, n: self._convert(disperse(rng, n), dispersed, common)[0],
            np.concatenate(anchors),
            mode.shape,
            regions.log_mass(survey.modes[0]) - NEGLIGIBLE_LOG_MASS,
            count,
            self._rng(state),
        )
        found, _ = self._convert(found, common, _as_written(common))
        return survey._replace(
            candidates=tuple(found), searches=survey.searches + 1, wasted_draws=0
        )

    def _conclude(self, state: WarmupState, plan: DrawPlan) -> WarmupState:
        """Leave the chains tuned to the only mode, or let them jump until they have mixed."""
        survey, modes = state.survey, state.survey.modes
        earlier = state.earlier_draws + state.draws - modes[0].warmup_draws
        state = state._replace(phase="done", draws=modes[0].warmup_draws, earlier_draws=earlier)
        survey = survey._replace(modes=(), candidates=(), strays=0, origin=None)
        if len(modes) == 1:
            chains = modes[0].chains
            return self._count(state._replace(chains=chains, survey=survey))

        modes = self._separate(modes)
        jumps = self._jumps(modes)
        gap = jumps.spectral_gap()
        # If the jumps fail, R-hat shows it best with chains in every mode that may hold any mass.
        masses = np.array([*map(regions.log_mass, modes)])
        heavy = np.flatnonzero(masses > masses.max() - NEGLIGIBLE_LOG_MASS)
        count = self._settings.chains
        labels = heavy[np.arange(count) * min(len(heavy), count) // count]
        ends = np.array(
            [jumps.to_common(k, mode.chains.positions)[0] for k, mode in enumerate(modes)]
        )
        draws = jumps.draws(ends[labels, np.arange(count)], plan, self._settings.seed)
        for positions, table in itertools.islice(draws, burn_in(gap)):  # noqa: B007
            self._evaluations += count * len(modes) + int(DrawStats.of(table).n_steps.sum())
        modes = tuple(
            mode._replace(draws=mode.draws.take(slice(0)), lp=mode.lp[:0]) for mode in modes
        )
        state = state._replace(
            chains=self._place(jumps.common, positions),
            survey=survey._replace(modes=modes, gap=gap),
            earlier_draws=earlier + burn_in(gap),
        )
        return self._count(state)

    def _release(self, state: WarmupState) -> WarmupState:
        """Put chains in each region, and treat them all as the heaviest mode, with no jumps.

        In many dimensions the fits can be too poor for any jump, and holding each trajectory to its
        mode would then stop chains that can cross by themselves. If they cannot, R-hat shows it.
        """
        survey, best = state.survey, state.survey.modes[0]
        ends = [self._convert(x.chains.positions, x.chains, best.chains)[0] for x in survey.modes]
        for stray in survey.candidates[: survey.strays]:
            rows = np.tile(stray, (self._settings.chains, 1))
            ends.append(self._convert(rows, _as_written(best.chains), best.chains)[0])
        numbers = np.arange(self._settings.chains)
        chains = self._place(best.chains, np.array(ends)[numbers % len(ends), numbers])
        return state._replace(survey=survey._replace(modes=(best._replace(chains=chains),)))

    def _separate(self, modes: Sequence[Mode]) -> tuple[Mode, ...]:
        """Fit each mode to its own draws only, since the first warm-up may have seen several."""
        jumps, fitted = self._jumps(modes), []
        for k, mode in enumerate(modes):
            is_own = (
                jumps.assign(jumps.to_common(k, mode.draws.positions)[0])[0].argmax(axis=0) == k
            )
            if is_own.sum() >= len(is_own) / 10:
                mode = mode._replace(draws=mode.draws.take(is_own), lp=mode.lp[is_own])
            fitted.append(regions.refit(mode))
        return tuple(sorted(fitted, key=regions.log_mass, reverse=True))

    def _is_empty(self, mode: Mode, known: Sequence[Mode]) -> bool:
        """Whether the jump to the heaviest mode has a ratio over exp(12) for half of these draws.

        The jump maps those draws' part of the region onto a set with that many times its mass. So
        the region holds at most 2 exp(-12) of the posterior, however poor either fit is.
        """
        best, z = known[0], mode.shape.whiten(mode.draws.positions - mode.centre)
        lp, _ = self._evaluate(best.chains, best.centre + best.shape.colour(z))
        log_ratios = lp + best.shape.log_det - mode.lp - mode.shape.log_det
        return bool(np.median(log_ratios) > NEGLIGIBLE_LOG_MASS)

    def _climb_on(self, survey: Survey, mode: Mode) -> Survey:
        """Before a region is dropped, follow it uphill, and make any far higher point a candidate.

        On a curved ridge a chain can be confined by its own step size, and look as if in a mode.
        The search's own candidates are peaks already.
        """
        if survey.searches:
            return survey
        evaluate = functools.partial(self._evaluate, mode.chains)
        start = mode.draws.positions[[np.argmax(mode.lp)]]
        peak = climbing.climb(evaluate, start, mode.shape, POLISH_STEPS, POLISH_TOLERANCE)
        if peak.lp[0] < mode.lp.max() + rules.margin(self._target.size):
            return survey
        found, _ = self._convert(peak.positions, mode.chains, _as_written(mode.chains))
        strays = survey.candidates[: survey.strays]
        return survey._replace(candidates=(*strays, *found, *survey.candidates[survey.strays :]))

    def _drop_candidates(self, survey: Survey, chains: AdaptedState, point: np.ndarray) -> Survey:
        """Without the peaks that are not far above `point`, and that no valley parts from it."""
        strays, peaks = survey.candidates[: survey.strays], survey.candidates[survey.strays :]
        if not peaks:
            return survey
        evaluate = functools.partial(self._evaluate, chains)
        rows, _ = self._convert(np.array(peaks), _as_written(chains), chains)
        lp, _ = evaluate(np.concatenate([point[None], rows]))
        is_apart = lp[1:] > lp[0] + rules.margin(self._target.size)
        is_apart |= climbing.are_across_valley(evaluate, point, rows)
        return survey._replace(candidates=(*strays, *itertools.compress(peaks, is_apart)))

    def _abandon(self, state: WarmupState) -> WarmupState:
        wasted = state.survey.wasted_draws + max(state.draws, MIN_TRIAL_COST)
        survey = state.survey._replace(wasted_draws=wasted)
        return self._count(
            state._replace(survey=survey, phase="search", recent=None, recent_errors=None)
        )

    def _anchor(self, mode: Mode) -> np.ndarray:
        """A mode's highest known point. That is its mean, unless it is curved or has two peaks."""
        is_mean = self._evaluate(mode.chains, mode.centre[None])[0][0] > mode.lp.max()
        return mode.centre if is_mean else mode.draws.positions[np.argmax(mode.lp)]

    def _jumps(self, modes: Sequence[Mode]) -> Jumps:
        return Jumps(self._backend, self._target.recentring, modes)

    def _place(self, chains: AdaptedState, positions: np.ndarray) -> AdaptedState:
        lp, gradients = self._evaluate(chains, positions)
        return chains._replace(positions=positions, lp=lp, gradients=gradients)

    def _convert(
        self, y: np.ndarray, old: AdaptedState, new: AdaptedState
    ) -> tuple[np.ndarray, np.ndarray]:
        return convert(self._target.recentring, y, old, new)

    def _evaluate(self, chains: AdaptedState, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._evaluations += len(y)
        return climbing.try_points(functools.partial(self._backend.evaluate_many, chains), y)

    def _count(self, state: WarmupState) -> WarmupState:
        evaluations, self._evaluations = state.survey.evaluations + self._evaluations, 0
        return state._replace(survey=state.survey._replace(evaluations=evaluations))

    def _rng(self, state: WarmupState) -> np.random.Generator:
        key = _STREAM, state.survey.searches, state.earlier_draws + state.draws
        return np.random.default_rng(np.random.SeedSequence(self._settings.seed, spawn_key=key))


def _has_candidate(survey: Survey) -> bool:
    return bool(survey.strays or (survey.candidates and survey.wasted_draws < MAX_WASTED_DRAWS))


def _as_written(chains: AdaptedState) -> AdaptedState:
    """A state with the coordinates in which the model is written."""
    return chains._replace(centring=np.ones_like(chains.centring), transform=None)
