"""Tempering as a `Sampler`: its start, its rounds of warm-up, and its result."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from probgraph.core.runtime import xla
from probgraph.imports import importing
from probgraph.inference import memory
from probgraph.inference.hardware import serial_blas
from probgraph.inference.mcmc.kernels.hamiltonian import sample_stats
from probgraph.inference.mcmc.kernels.metric import Metric, max_rank
from probgraph.inference.mcmc.modes.climbing import try_points
from probgraph.inference.mcmc.modes.search import STARTS
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.threaded import ThreadedSampler
from probgraph.inference.optimize.estimates import log_prior_mass
from probgraph.inference.run import Chains, Run
from probgraph.inference.target import ProposeStart, Target, find_start
from probgraph.inference.tempering import ladder as ladders
from probgraph.inference.tempering.chain import Plan, TemperingBuffer, TemperingChain, Warmup
from probgraph.inference.tempering.evidence import estimate_evidence
from probgraph.inference.tempering.kernel import (
    SCANS,
    Counts,
    Ladder,
    Records,
    Rungs,
    TemperingKernel,
)
from probgraph.inference.tempering.path import PathDensity
from probgraph.inference.tempering.peaks import MAX_DENSE_SIZE, Peak, count_missed, find_peaks
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Imputed

if TYPE_CHECKING:
    from probgraph.inference.checkpoint.schema import Schema

SEARCH_ROUND = 4  # after which peaks are sought
FIRST_DEPTH = 4  # deep trees are wasted on a poor metric, so the limit rises round by round
LAST_STEP_FACTOR = 0.4  # shorter steps on one rung cost little, and spare the draws divergences
MIN_KEPT_MOVES = 256  # of each rung, over all chains


class TemperingSampler(ThreadedSampler):
    """Chains on one shared ladder. They never swap with each other, so R-hat can compare them."""

    def __init__(
        self,
        density: PathDensity,
        target: Target,
        settings: Settings,
        propose_start: ProposeStart,
        on_compile: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(settings, target.size)
        self._density, self._target, self._propose_start = density, target, propose_start
        is_large = settings.metric == "auto" and self.size > MAX_DENSE_SIZE
        self._form = "low_rank" if is_large else settings.metric
        self._first_log_step = math.log(1.6 * self.size**-0.25)  # about right for a unit normal
        self.warmup = Warmup(ladders.first_ladder(self.size, density.centring.size))
        self.kernel = TemperingKernel(density, settings.max_tree_depth, self._form, on_compile)
        self.kernel.set_ladder(self.warmup.ladder)
        function, data, self._components = density.components()
        with xla.double_precision():
            self._data = jax.device_put(data)
        self._joint = xla.compile_function(function, np.zeros(self.size), self.centring, 0.0, data)

    @property
    def centring(self) -> np.ndarray:
        return np.zeros(self._density.centring.size)

    def schema(self) -> Schema:
        with importing:
            from probgraph.inference.tempering.storage import TEMPERING
        return TEMPERING

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row of the joint log density and its gradient for each point. The centring is 0."""
        return np.column_stack(self._evaluate_component(0, points))

    def start(self) -> None:
        self.chains = [
            TemperingChain(self.kernel, seed, self._first_rungs(index))
            for index, seed in enumerate(self.seeds)
        ]

    def restore_chains(self, snapshots: Sequence[Any]) -> list[Any]:
        return [
            TemperingChain(self.kernel, seed, x.rungs) for seed, x in zip(self.seeds, snapshots)
        ]

    def make_buffer(self, positions: np.ndarray, plan: Plan) -> TemperingBuffer:
        rungs, count = self.kernel.rungs, len(positions)
        memory.require(
            64 * SCANS * rungs * (count + min(plan.kept_moves, count) * self.size),  # with copies
            f"A chain of {count:,} draws on {rungs} rungs",
            "Take fewer draws, or use narrower priors, which need fewer rungs.",
        )
        return TemperingBuffer(positions, plan, rungs)

    def positions(self) -> np.ndarray:
        return np.array([chain.rungs.positions[-1] for chain in self.chains])

    def warm_up(self, run: Run) -> None:
        settings = self.settings
        moves = max(MIN_KEPT_MOVES, 4 * max_rank(self.size, self._form))
        kept = math.ceil(moves / (SCANS * settings.chains))
        while not (state := self.warmup).is_done:
            self.kernel.set_ladder(state.ladder)
            length = ladders.tuning_length(
                state.rounds, state.draws, state.is_settled, settings.warmup
            )
            if length:
                depth = min(FIRST_DEPTH + state.rounds, settings.max_tree_depth)
                self._tune(self._take_round(run, length, depth, kept))
            else:
                length = ladders.last_length(self.kernel.rungs, state.draws, settings.warmup)
                self._take_round(run, length, settings.max_tree_depth, 0)
                self._finish()
        self.kernel.set_ladder(state.ladder)
        self.plan = Plan(state.draws, settings.max_tree_depth)

    def result(self, count: int) -> Chains:
        records, ladder = _stack(self.buffers, count), self.warmup.ladder
        counts = Counts(*np.moveaxis(records.counts, -1, 0))
        log_likelihoods = records.log_likelihoods[..., 1:]
        info = {
            "sampler": "tempering",
            "seed": self.settings.seed,
            "warmup_draws": self.warmup.draws,
            "metric": ladder.metrics[-1].form,
            "metric_rank": ladder.metrics[-1].rank,
            "gradient_count": self.warmup.gradients + int(counts.gradients.sum()),
            "target_accept": self.settings.target_accept,
            "max_tree_depth": self.settings.max_tree_depth,
            "imputed": json.dumps([x.name for x in variables_of(self._density.model, Imputed)]),
            "rungs": len(ladder.betas),
            "inverse_temperatures": ladder.betas,
            "swap_rates": 1 - ladders.rejection_rates(ladder.betas, log_likelihoods),
            "round_trips": int(counts.round_trips.sum()),
            "unvisited_peaks": count_missed(ladder.peaks, records.positions.reshape(-1, self.size)),
        }
        try:
            log_ratio, error = estimate_evidence(ladder.betas, log_likelihoods, counts)
        except ValueError as reason:
            info["no_evidence"] = str(reason)
        else:
            log_mass = log_prior_mass(self._density, records.positions[0, 0])
            info.update(log_evidence=log_ratio - log_mass, log_evidence_error=error)
        return Chains(records.positions, self.centring, sample_stats(records.table), info)

    def _evaluate_component(self, k: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities, which are minus infinity unless all is finite, and their gradients."""
        lp, gradients = np.empty(len(points)), np.empty(points.shape)
        for i, point in enumerate(points):
            lp[i], gradients[i] = self._joint(point, self.centring, float(k), self._data)
        return np.where(np.isfinite(lp) & np.isfinite(gradients).all(1), lp, -np.inf), gradients

    def _uncentre(self, points: np.ndarray) -> np.ndarray:
        """Rows in the coordinates of the model as it was written, in those of a stored point."""
        if (recentring := self._target.recentring) is None:
            return points
        return recentring.convert(points, self._target.data.centring, self.centring)[0]

    def _first_rungs(self, chain: int) -> Rungs:
        """The same point on every rung: the first that is proposed where all is finite."""
        rng, target = np.random.default_rng(self.seeds[chain]), self._target

        def place(start: np.ndarray) -> np.ndarray | None:
            rows = self._uncentre(start[None])
            return rows[0] if np.isfinite(self.evaluate(rows, self.centring)).all() else None

        propose = functools.partial(self._propose_start, chain, rng)
        start = find_start(propose, place, target.explain_nonfinite, f"chain {chain}")
        zeros = np.zeros(self.kernel.rungs)
        positions = np.tile(start, (len(zeros), 1))
        return Rungs(positions, zeros, zeros, zeros + self._first_log_step, zeros, zeros)

    def _take_round(self, run: Run, length: int, depth: int, kept_moves: int) -> Records:
        state = self.warmup
        plan = Plan(state.draws, depth, self.settings.target_accept, kept_moves)
        records = _stack(self.take_window(run, state, length, plan, state.draws)[1], length)
        gradients = int(Counts(*records.counts.T).gradients.sum())
        self.warmup = state._replace(
            rounds=state.rounds + 1,
            draws=state.draws + length,
            gradients=state.gradients + gradients,
        )
        return records

    def _tune(self, records: Records) -> None:
        """Fit each rung to a round's draws, and then move the chains to a new ladder."""
        old = self.warmup.ladder
        log_likelihoods = records.log_likelihoods[:, records.table.shape[1] // 4 :, :, 1:]
        rejections = ladders.rejection_rates(old.betas, log_likelihoods)
        betas, tuning_from, points_from = ladders.place_rungs(
            old.betas, rejections, log_likelihoods[..., 0]
        )
        moves = records.moves.reshape(-1, *records.moves.shape[3:])
        with serial_blas():
            fits = {k: self._fit_rung(k, moves[:, k + 1]) for k in {*tuning_from.tolist()}}
            peaks = self._find_peaks() if self.warmup.rounds == SEARCH_ROUND else old.peaks
        metrics, centrings, speedups = zip(*(fits[k] for k in tuning_from))
        is_settled = rejections.max() < ladders.MAX_REJECTION
        is_settled &= np.quantile(speedups, 0.8, method="higher") < ladders.MAX_SPEEDUP
        ladder = Ladder(betas, metrics, np.array(centrings), peaks)
        self.warmup = self.warmup._replace(ladder=ladder, is_settled=bool(is_settled))

        log_steps = self._mean_log_steps()[1:][tuning_from]
        # A step is kept unless its metric is much changed, and then it would mislead.
        is_changed = [new.distance(old.metrics[k]) > 2 for new, k in zip(metrics, tuning_from)]
        log_steps = np.append(0.0, np.where(is_changed, self._first_log_step, log_steps))
        zeros = np.zeros(len(log_steps))
        for chain in self.chains:
            points = [x[np.append(0, points_from + 1)] for x in chain.rungs[:3]]
            chain.rungs = Rungs._make([*points, log_steps, zeros, zeros])

    def _fit_rung(self, rung: int, moves: np.ndarray) -> tuple[Metric, np.ndarray, float]:
        """A rung's metric and centring, and how much faster they should make it."""
        state, recentring = self.warmup, self._target.recentring
        old, centring = state.ladder.metrics[rung], state.ladder.centrings[rung]
        data_size = sum(x.size for x in jax.tree.leaves(self._target.data))
        metric, speedup = ladders.fit_metric(moves, old, self._form, data_size)
        # Another centring needs another round, to fit its metric.
        has_next = ladders.tuning_length(state.rounds, state.draws, True, self.settings.warmup)
        if (
            recentring
            and has_next
            and (new := ladders.fit_centring(moves, old, centring, recentring))
        ):
            centring, stretch = new
            metric = old if self._form == "unit" else Metric.diagonal(metric.scale * stretch)
        return metric, centring, speedup

    def _find_peaks(self) -> tuple[Peak, ...]:
        """Climb from the chains' draws, from some points of hotter rungs, and from the prior."""
        count, disperse = self.settings.mode_starts, self._target.disperse
        if not (count := STARTS if count is None else count) or disperse is None:
            return ()
        rng = np.random.default_rng(self.settings.seed)
        hotter = rng.permutation(np.concatenate([x.rungs.positions[1:-1] for x in self.chains]))
        starts = [self.positions(), hotter[: count // 2], self._uncentre(disperse(rng, count))]

        def evaluate(k: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return try_points(functools.partial(self._evaluate_component, k), points)

        return find_peaks(evaluate, self._components, np.concatenate(starts), rng)

    def _finish(self) -> None:
        log_steps = self._mean_log_steps()
        log_steps[-1] += math.log(LAST_STEP_FACTOR)
        for chain in self.chains:
            chain.rungs = chain.rungs._replace(log_steps=log_steps)
        self.warmup = self.warmup._replace(is_done=True)

    def _mean_log_steps(self) -> np.ndarray:
        return np.mean([chain.rungs.log_steps for chain in self.chains], axis=0)


def _stack(buffers: Sequence[TemperingBuffer], count: int) -> Records:
    """The first `count` draws, with a leading chain axis."""
    columns = zip(*(buffer.records for buffer in buffers))
    return Records(*(np.array([rows[:count] for rows in column]) for column in columns))
