"""The inputs of nested sampling: the likelihood, the user's settings, and the heuristics."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from probgraph.core.runtime.devices import Devices
from probgraph.inference.options import check_field, flag, integer, positive

Data = tuple[jax.Array, ...]
MIN_POINTS_PER_RUN = 20


class CubeProblem(NamedTuple):
    """A log likelihood on the open cube (0, 1)^size, under a uniform prior.

    The function is the key under which its kernel is remembered. If it is equal for equal models,
    a second run compiles nothing. No gradient is needed: maximization takes differences, which
    cost few calls beside the sampling and no second compilation.

    Attributes:
        size: The length of a position.
        log_likelihood: `(position, data) -> scalar`, traceable by JAX. It is called only inside
            the cube, and may give minus infinity or NaN.
        data: Arrays that are passed as arguments rather than compiled in.
        periodic: For each coordinate, whether its ends meet. Empty if none do.
        is_costly: Whether a call takes far longer than the sampler's own work on a point, as one
            of Python does. The sampler then spends its own time to save calls.
        components: How many components the likelihood is known to mix. If it has any, `data[0]`
            is 0.0, and with k in its place the function gives the log of component k, from 1.
    """

    size: int
    log_likelihood: Callable[[jax.Array, Data], jax.Array]
    data: tuple[np.ndarray, ...] = ()
    periodic: tuple[bool, ...] = ()
    is_costly: bool = False
    components: int = 0


@dataclass(frozen=True, kw_only=True)
class NestedSettings:
    """The options of `nested_sample` that the sampler reads, checked when they are made."""

    live_points: int | None = None
    runs: int = 4
    target_error: float | None = None
    target_ess: float | None = None
    max_calls: int | None = None
    max_seconds: float | None = None
    importance: bool = True
    seed: int | None = None
    threads: int | None = None
    devices: Devices | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("runs", "live_points", "threads"):
            check_field(self, name, integer)
        least = MIN_POINTS_PER_RUN * self.runs
        check_field(self, "max_calls", integer, least)
        check_field(self, "seed", integer, 0)
        for name in ("target_error", "target_ess", "max_seconds"):
            check_field(self, name, positive)
        for name in ("importance", "progress"):
            check_field(self, name, flag)
        if self.live_points is not None and self.live_points < least:
            raise ValueError(
                f"live_points must be at least {least}, which is {MIN_POINTS_PER_RUN} for each of "
                f"the {self.runs} runs, not {self.live_points}"
            )


class Heuristics(NamedTuple):
    """How much effort goes where. It depends on the problem, never on a clock, so seeds repeat.

    Attributes:
        size: The dimension.
        periodic: Which coordinates wrap round.
        live_points: The default number, over all runs.
        moves: The fewest slice moves in the walk that makes a new point.
        max_moves: The most, however slowly the walks mix.
        calls_per_walk: Ellipsoids are used while a new point from them costs fewer calls than
            this, or than walks have come to cost.
        cost_of_try: The sampler's own work on one draw from the ellipsoids, in calls.
        first_fit: The nats of prior volume for which draws come from the whole cube, which keeps
            finding small modes that no live point is in.
        between_fits: The nats between fits of the ellipsoids.
        cuts_anywhere: Whether an ellipsoid may be split where there is no gap, as on a curved mode.
        max_plateau_draws: The most draws to make on a plateau, for each live point.
        max_prior_draws: The most that a run makes in search of a likelihood above zero.
        maximizations: How many searches for a maximum start from each run.
        ascents: How many start at once in the search for modes, from each kind of point.
        probes: The draws of the prior that are searched for other basins, for each live point.
        jumps_at_once: How many of a point's jumps between modes are tried in one call.
        importance_draws: The fewest and the most, unless a target asks for more.
        importance_error: The error that importance sampling aims for within those.
    """

    size: int
    periodic: tuple[bool, ...]
    live_points: int
    moves: int
    max_moves: int
    calls_per_walk: float
    cost_of_try: float
    first_fit: float
    between_fits: float
    cuts_anywhere: bool
    max_plateau_draws: int
    max_prior_draws: int
    maximizations: int
    ascents: int
    probes: int
    jumps_at_once: int
    importance_draws: tuple[int, int]
    importance_error: float

    @property
    def walkers(self) -> int:
        """The number of walkers that it takes to estimate the shape of a contour."""
        return 6 * self.size + 20


def choose_heuristics(problem: CubeProblem) -> Heuristics:
    size, moves = problem.size, 4 * problem.size + 4
    if problem.is_costly:
        return Heuristics(
            size,
            problem.periodic,
            live_points=max(500, 40 * size),
            moves=moves,
            max_moves=2 * moves,
            calls_per_walk=3 * moves,
            cost_of_try=0.01,
            first_fit=1.0,
            between_fits=0.5,
            cuts_anywhere=True,
            max_plateau_draws=4,
            max_prior_draws=2**13,
            maximizations=1,
            ascents=4,
            probes=max(size * min(size, 10) // 2, 2),
            jumps_at_once=1,
            importance_draws=(2**11, 2**14),
            importance_error=0.02,
        )
    return Heuristics(
        size,
        problem.periodic,
        live_points=2000 if size <= 4 else max(1000, 40 * size),
        moves=moves,
        max_moves=6 * moves,
        calls_per_walk=max(120, 3 * moves),
        cost_of_try=0.5,
        first_fit=4.5,
        between_fits=2.0,
        cuts_anywhere=False,
        max_plateau_draws=8,
        max_prior_draws=min(2**18, 2**22 // size),
        maximizations=2,
        ascents=16,
        probes=8 * size,
        jumps_at_once=8,
        importance_draws=(2**14, 2**17),
        importance_error=0.01,
    )
