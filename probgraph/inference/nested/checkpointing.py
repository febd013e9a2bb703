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
from probgraph.inference.nested.diagnostics import ImportanceEstimate
from probgraph.inference.nested.evidence import Points
from probgraph.inference.nested.geometry import Shape
from probgraph.inference.nested.maximize import Peak
from probgraph.inference.nested.problem import Settings
from probgraph.inference.nested.proposals.ellipsoids import Region
from probgraph.inference.nested.proposals.kernel import Tally
from probgraph.inference.nested.proposals.pool import Answers, Crew, Packed
from probgraph.inference.nested.proposals.slicing import Gait
from probgraph.inference.nested.runs import Run, Stretch

if TYPE_CHECKING:
    from probgraph.inference.checkpoint import Checkpoint


@dataclass
class Progress:
    """All that nested sampling has found, and what it is doing.

    Attributes:
        live_points: How many the runs began with, in all.
        runs: The independent runs, and then the branches that were added to them.
        rng: The source of branches' generators, and of the importance stage's numbers.
        peak: The top of the latest climbs.
        stage: "explore", "ess", "sharpen", "error" or "done".
        stretch: What the newest branches have yet to cover.
        importance: The estimate of that stage.
        concerns: Sentences to warn with, by what they are about.
    """

    live_points: int
    runs: list[Run]
    rng: np.random.Generator
    peak: Peak
    stage: str = "explore"
    stretch: Stretch | None = None
    importance: ImportanceEstimate | None = None
    concerns: dict[str, list[str]] = field(default_factory=dict)


class Request(NamedTuple):
    """The settings that may change between calls. For each, larger asks for more."""

    precision: float  # the reciprocal of the target error
    ess: float
    calls: float
    seconds: float

    @classmethod
    def of(cls, settings: Settings) -> Request:
        targets = 1 / (settings.target_error or math.inf), settings.target_ess or 0.0
        return cls(*targets, settings.max_calls or math.inf, settings.max_seconds or math.inf)

    def is_stricter_than(self, other: Request) -> bool:
        return self.precision > other.precision or self.ess > other.ess

    def allows_more_than(self, other: Request) -> bool:
        return self.calls > other.calls or self.seconds > other.seconds


class Snapshot(NamedTuple):
    progress: Progress
    tally: Tally
    stopped: str


class Saved(NamedTuple):
    """What a checkpoint holds.

    Attributes:
        latest: The last state that no budget had shaped, so that any budget may go on from it.
        answers: The likelihood's, since then.
        ending: The result, if a budget did shape it.
        request: What was asked for.
        seconds: The time that all calls have taken.
    """

    latest: Snapshot
    answers: Packed
    ending: Snapshot | None
    request: Request
    seconds: float


# Each row is `key="field"`. The keys are the file format, and are documented in
# docs/inference/checkpoints.md: changing one takes a new version and a migration.
_POINTS = Record(
    Points, position="position", log_likelihood="log_likelihood", birth="birth", run="run"
)
_ELLIPSOID = Record(Shape, centre="centre", axes="axes", inverse="inverse", log_det="log_det")
_REGION = Record(
    Region,
    ellipsoids=("ellipsoids", Many(_ELLIPSOID)),
    periodic_offset="seam",
    log_volume="log_volume",
    volume_fraction="kept",
)
_SLICE_PROPOSAL = Record(Gait, moves="moves", in_probit="in_probit", directions="directions")
_RUN = Record(
    Run,
    number="number",
    live_points="refill",
    rng="rng",
    live=("live", _POINTS),
    dead=("dead", Many(_POINTS)),
    threshold="contour",
    log_volume="log_volume",
    log_evidence="log_evidence",
    is_plateau="is_level",
    shape_points="guides",
    region=("region", _REGION),
    next_fit="next_fit",
    slice_proposal=("gait", _SLICE_PROPOSAL),
    next_directions="next_directions",
)
_BATCH = Record(
    Stretch,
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
_PROGRESS = Record(
    Progress,
    live_points="live_points",
    runs=("runs", Many(_RUN, list)),
    rng="rng",
    maximum=("peak", Record(Peak, log_likelihood="log_likelihood", position="position")),
    stage="stage",
    batch=("stretch", Nullable(_BATCH)),
    importance=("importance", Nullable(_IMPORTANCE)),
    diagnostics="concerns",
)
_SNAPSHOT = Record(
    Snapshot,
    progress=("progress", _PROGRESS),
    counts=("tally", Record(Tally, calls="calls", nans="nans", nan_position="nan_position")),
    stopped="stopped",
)
_REQUEST = Record(Request, precision="precision", ess="ess", calls="calls", seconds="seconds")
NESTED = Record(
    Saved,
    latest=("latest", _SNAPSHOT),
    likelihood_cache=("answers", Record(Packed, keys="keys", ends="ends", numbers="numbers")),
    ending=("ending", Nullable(_SNAPSHOT)),
    request=("request", _REQUEST),
    seconds="seconds",
)


class Keeper:
    """Between the runs and their checkpoint. With none, it only keeps the time."""

    def __init__(
        self, checkpoint: Checkpoint | None, settings: Settings, crew: Crew, began: float
    ) -> None:
        self._checkpoint, self._crew, self._began = checkpoint, crew, began
        self._request = Request.of(settings)
        self._latest: Snapshot | None = None
        self._is_behind = False

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def resumed(self) -> Progress | None:
        """The state to go on from, if the checkpoint has one. The crew is put in that state too."""
        checkpoint, crew, size = self._checkpoint, self._crew, self._crew.kernel.size
        if checkpoint is None:
            return None
        checkpoint.verify(lambda points, _: crew.probe(points)[:, None], size)
        crew.on_progress = checkpoint.maybe_save
        if (saved := checkpoint.load_state(NESTED)) is None:
            checkpoint.add_probe("cube", np.random.default_rng(0).random((64, size)))
            crew.answers = Answers(size)
            return None

        self._began -= saved.seconds
        crew.deadline -= saved.seconds
        crew.answers = Answers(size, saved.answers)
        is_stricter = self._request.is_stricter_than(saved.request)
        wants_more = is_stricter or self._request.allows_more_than(saved.request)
        self._latest = saved.ending if saved.ending and not wants_more else saved.latest
        progress, crew.tally, crew.stopped = self._latest
        if is_stricter and progress.stage != "explore":
            progress.stage = "ess"
        if progress.stage == "done" or crew.stopped:
            self._checkpoint = None  # there is nothing to add
        return progress

    def keep(self, progress: Progress) -> None:
        """Make this the state to go on from. Call it between rounds."""
        crew, checkpoint = self._crew, self._checkpoint
        if checkpoint is None or self._is_behind:
            return
        if self._latest is not None and crew.tally.calls > self._latest.tally.calls:
            crew.answers = Answers(crew.kernel.size)
            checkpoint.add_probe("live" if progress.stage == "explore" else "last", _best(progress))
        self._latest = Snapshot(_copied(progress), crew.tally, "")
        self._hold(ending=None)

    def fall_behind(self) -> None:
        """Keep no more states, since a budget has cut a stage short that a larger one would not."""
        self._is_behind = True

    def finish(self, progress: Progress) -> None:
        crew = self._crew
        if not (crew.stopped or self._is_behind):
            self.keep(progress)
        elif self._checkpoint is not None and crew.stopped != "interrupted":
            self._hold(Snapshot(progress, crew.tally, crew.stopped))

    def _hold(self, ending: Snapshot | None) -> None:
        latest, answers = self._latest, self._crew.answers
        assert self._checkpoint is not None
        assert latest is not None
        assert answers is not None

        def saved() -> Saved:
            end = ending and _compact(ending)
            return Saved(_compact(latest), answers.packed(), end, self._request, self.seconds)

        self._checkpoint.set_state(saved)


def _copied(progress: Progress) -> Progress:
    """A copy that later rounds leave alone. They change no array, so those are shared."""
    runs = [run._replace(rng=copy.deepcopy(run.rng)) for run in progress.runs]
    own = {"runs": runs, "rng": copy.deepcopy(progress.rng), "concerns": dict(progress.concerns)}
    return dataclasses.replace(progress, **own)  # type: ignore[arg-type]


def _compact(snapshot: Snapshot) -> Snapshot:
    """With each run's dead points in one piece, since a file pays for every array."""
    runs = [
        run._replace(dead=(Points(*map(np.concatenate, zip(*run.dead))),)) if run.dead else run
        for run in snapshot.progress.runs
    ]
    return snapshot._replace(progress=dataclasses.replace(snapshot.progress, runs=runs))


def _best(progress: Progress) -> np.ndarray:
    """Some of the first run's live points, and of each step's dead, where the likelihood counts."""
    run = progress.runs[0]
    return np.concatenate([part.position[-4:] for part in (*run.dead, run.live)])
