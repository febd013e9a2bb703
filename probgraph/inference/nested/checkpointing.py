"""The state of nested sampling between rounds, and keeping it in a checkpoint."""

from __future__ import annotations

import copy
import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probgraph.inference.checkpoint.schema import Many, Nullable, Record
from probgraph.inference.nested.evidence import Points
from probgraph.inference.nested.geometry import Ellipsoid
from probgraph.inference.nested.importance.estimate import ImportanceEstimate
from probgraph.inference.nested.jumps import Contour, Mode
from probgraph.inference.nested.maximize import Peak
from probgraph.inference.nested.problem import NestedSettings
from probgraph.inference.nested.proposals.ellipsoids import Region
from probgraph.inference.nested.proposals.kernel import CallCounts
from probgraph.inference.nested.proposals.pool import LikelihoodCache, LikelihoodPool, PackedCache
from probgraph.inference.nested.proposals.slicing import SliceProposal
from probgraph.inference.nested.runs import BatchBounds, NestedRun

if TYPE_CHECKING:
    from probgraph.inference.checkpoint import Checkpoint


@dataclass
class NestedState:
    """The state of nested sampling between rounds.

    Attributes:
        live_points: How many the runs began with, in all.
        runs: The independent runs, and then the batches that were added to them.
        rng: The source of the batches' generators, and of the importance stage's numbers.
        peak: The highest maximum that the latest searches found.
        stage: "search", "explore", "ess", "importance", "error" or "done".
        modes: The modes that new points jump between. Empty unless the search found several.
        batch: The range that the newest batch has yet to cover.
        importance: The importance estimate, once there is one.
        diagnostics: The text of warnings, by topic.
    """

    live_points: int
    runs: list[NestedRun]
    rng: np.random.Generator
    peak: Peak
    stage: str = "search"
    modes: tuple[Mode, ...] = ()
    batch: BatchBounds | None = None
    importance: ImportanceEstimate | None = None
    diagnostics: dict[str, list[str]] = field(default_factory=dict)

    @property
    def highest(self) -> Peak:
        """The highest peak that may hold some of the evidence."""
        return max([self.peak, *(x.peak for x in self.modes)], key=lambda x: x.log_likelihood)


class Goals(NamedTuple):
    """The targets and budgets, which may change between calls. For each, larger asks for more."""

    precision: float  # the reciprocal of the target error
    ess: float
    calls: float
    seconds: float

    @classmethod
    def of(cls, settings: NestedSettings) -> Goals:
        targets = 1 / (settings.target_error or math.inf), settings.target_ess or 0.0
        return cls(*targets, settings.max_calls or math.inf, settings.max_seconds or math.inf)

    def is_stricter_than(self, other: Goals) -> bool:
        return self.precision > other.precision or self.ess > other.ess

    def allows_more_than(self, other: Goals) -> bool:
        return self.calls > other.calls or self.seconds > other.seconds


class NestedSnapshot(NamedTuple):
    state: NestedState
    counts: CallCounts
    stopped: str


class SavedNested(NamedTuple):
    """What a checkpoint holds.

    Attributes:
        latest: The last state that no budget had affected, from which any budget can resume.
        cache: The likelihood's results since that state.
        ending: The state at which a budget stopped the run, if one did.
        request: The targets and budgets of the last call.
        seconds: The time that all calls have taken.
    """

    latest: NestedSnapshot
    cache: PackedCache
    ending: NestedSnapshot | None
    request: Goals
    seconds: float


# Each row is `key="field"`. The keys are the file format, and are documented in
# docs/inference/checkpoints.md: changing one takes a new version and a migration.
_POINTS = Record(
    Points, position="position", log_likelihood="log_likelihood", birth="birth", run="run"
)
_ELLIPSOID = Record(Ellipsoid, centre="centre", axes="axes", inverse="inverse", log_det="log_det")
_REGION = Record(
    Region,
    ellipsoids=("ellipsoids", Many(_ELLIPSOID)),
    periodic_offset="periodic_offset",
    log_volume="log_volume",
    volume_fraction="volume_fraction",
)
_SLICE_PROPOSAL = Record(
    SliceProposal, moves="moves", in_probit="in_probit", directions="directions"
)
_RUN = Record(
    NestedRun,
    number="number",
    live_points="live_points",
    rng="rng",
    live=("live", _POINTS),
    dead=("dead", Many(_POINTS)),
    threshold="contour",
    log_volume="log_volume",
    log_evidence="log_evidence",
    is_plateau="is_plateau",
    shape_points="shape_points",
    region=("region", _REGION),
    next_fit="next_fit",
    slice_proposal=("slice_proposal", _SLICE_PROPOSAL),
    next_directions="next_directions",
)
_BATCH = Record(
    BatchBounds,
    threshold="contour",
    log_volume="log_volume",
    last_threshold="last_contour",
    last_log_volume="last_log_volume",
    live_points="live_points",
)
_IMPORTANCE = Record(
    ImportanceEstimate,
    log_evidence="log_evidence",
    error="error",
    pareto_k="pareto_k",
    ess="ess",
    draws="draws",
    failure="failure",
    missed_mass="lost",
)
_PEAK = Record(Peak, log_likelihood="log_likelihood", position="position")
_CONTOUR = Record(
    Contour, depth="depth", shape=("shape", _ELLIPSOID), overlap="overlap", log_volume="log_volume"
)
_MODE = Record(Mode, maximum=("peak", _PEAK), contours=("contours", Many(_CONTOUR)))
_STATE = Record(
    NestedState,
    live_points="live_points",
    runs=("runs", Many(_RUN, list)),
    rng="rng",
    maximum=("peak", _PEAK),
    modes=("modes", Many(_MODE)),
    stage="stage",
    batch=("batch", Nullable(_BATCH)),
    importance=("importance", Nullable(_IMPORTANCE)),
    diagnostics="diagnostics",
)
_SNAPSHOT = Record(
    NestedSnapshot,
    progress=("state", _STATE),
    counts=("counts", Record(CallCounts, calls="calls", nans="nans", nan_position="nan_position")),
    stopped="stopped",
)
_REQUEST = Record(Goals, precision="precision", ess="ess", calls="calls", seconds="seconds")
NESTED = Record(
    SavedNested,
    latest=("latest", _SNAPSHOT),
    likelihood_cache=("cache", Record(PackedCache, keys="keys", ends="ends", numbers="numbers")),
    ending=("ending", Nullable(_SNAPSHOT)),
    request=("request", _REQUEST),
    seconds="seconds",
)


class Checkpointer:
    """Saves the sampler's state and resumes from it. With no checkpoint, it only keeps the time."""

    def __init__(
        self,
        checkpoint: Checkpoint | None,
        settings: NestedSettings,
        pool: LikelihoodPool,
        began: float,
    ) -> None:
        self._checkpoint, self._pool, self._began = checkpoint, pool, began
        self._request = Goals.of(settings)
        self._latest: NestedSnapshot | None = None
        self._is_frozen = False

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def resume(self) -> NestedState | None:
        """The stored state, if there is one. The pool's counts and cache are restored too."""
        checkpoint, pool, size = self._checkpoint, self._pool, self._pool.kernel.size
        if checkpoint is None:
            return None
        checkpoint.verify(lambda points, _: pool.probe(points)[:, None], size)
        pool.on_progress = checkpoint.maybe_save
        if (saved := checkpoint.load_state(NESTED)) is None:
            checkpoint.add_probe("cube", np.random.default_rng(0).random((64, size)))
            pool.cache = LikelihoodCache(size)
            return None

        self._began -= saved.seconds
        pool.deadline -= saved.seconds
        pool.cache = LikelihoodCache(size, saved.cache)
        is_stricter = self._request.is_stricter_than(saved.request)
        wants_more = is_stricter or self._request.allows_more_than(saved.request)
        self._latest = saved.ending if saved.ending and not wants_more else saved.latest
        state, pool.counts, pool.stopped = self._latest
        if is_stricter and state.stage not in ("search", "explore"):
            state.stage = "ess"
        if state.stage == "done" or pool.stopped:
            self._checkpoint = None  # there is nothing to add
        return state

    def record(self, state: NestedState) -> None:
        """Make this the state that the checkpoint will save. Call it between rounds."""
        pool, checkpoint = self._pool, self._checkpoint
        if checkpoint is None or self._is_frozen:
            return
        if self._latest is not None and pool.counts.calls > self._latest.counts.calls:
            pool.cache = LikelihoodCache(pool.kernel.size)
            name = "live" if state.stage in ("search", "explore") else "last"
            checkpoint.add_probe(name, _probe_points(state))
        self._latest = NestedSnapshot(_copy_state(state), pool.counts, "")
        self._set_state(ending=None)

    def stop_saving(self) -> None:
        """Record no more states: a budget cut a stage short, which a larger one would redo."""
        self._is_frozen = True

    def finish(self, state: NestedState) -> None:
        pool = self._pool
        if not (pool.stopped or self._is_frozen):
            self.record(state)
        elif self._checkpoint is not None and pool.stopped != "interrupted":
            self._set_state(NestedSnapshot(state, pool.counts, pool.stopped))

    def _set_state(self, ending: NestedSnapshot | None) -> None:
        latest, cache = self._latest, self._pool.cache
        assert self._checkpoint is not None
        assert latest is not None
        assert cache is not None

        def saved() -> SavedNested:
            end = ending and _compact(ending)
            return SavedNested(_compact(latest), cache.pack(), end, self._request, self.seconds)

        self._checkpoint.set_state(saved)


def _copy_state(state: NestedState) -> NestedState:
    """A copy that later rounds leave alone. They change no array, so those are shared."""
    runs = [run._replace(rng=copy.deepcopy(run.rng)) for run in state.runs]
    rng, diagnostics = copy.deepcopy(state.rng), dict(state.diagnostics)
    return dataclasses.replace(state, runs=runs, rng=rng, diagnostics=diagnostics)


def _compact(snapshot: NestedSnapshot) -> NestedSnapshot:
    """The snapshot with each run's dead points joined, since each array in a file has a cost."""
    runs = [
        run._replace(dead=(Points(*map(np.concatenate, zip(*run.dead))),)) if run.dead else run
        for run in snapshot.state.runs
    ]
    return snapshot._replace(state=dataclasses.replace(snapshot.state, runs=runs))


def _probe_points(state: NestedState) -> np.ndarray:
    """A few of the first run's points from each step, by which to recognise the likelihood."""
    run = state.runs[0]
    return np.concatenate([part.position[-4:] for part in (*run.dead, run.live)])
