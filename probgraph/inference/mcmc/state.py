"""The records that pass between the warm-up and a back end, and what a back end must offer.

Their arrays have a leading chain axis, and are never written to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from probgraph.inference.hardware import serial_blas
from probgraph.inference.mcmc.kernels.hamiltonian import DrawStats
from probgraph.inference.mcmc.kernels.metric import MATRIX_SIZE, DrawsAndGradients, Metric
from probgraph.inference.mcmc.kernels.yeo_johnson import YeoJohnson

FIRST_WINDOW = 16
FIRST_DEPTH = 5  # deep trees are wasted on a poor metric, so the limit rises window by window


class AdaptedState(NamedTuple):
    """Where the chains are, and all that warm-up tunes: enough to start a run of draws.

    Attributes:
        positions: (chain, size), in the coordinates that `centring` and `transform` define.
        metrics: One for each chain.
        pooled: A mask of the vectorized chains that share one metric. The others have diagonals.
        step_sizes: One for each chain.
        reversals: How often each step size has changed course. The more, the slower it adapts.
        centring: How far each entry of a location-scale latent is centred, from 0 to 1.
        transform: The transform that removes skew, if there is one.
        max_steps: The most leapfrog steps in a draw of ChEES.
        lp: The log density at `positions`. Vectorized chains evaluate it again in each run,
            so they leave it None.
        gradients: Its gradient, likewise.
    """

    positions: np.ndarray
    metrics: tuple[Metric, ...]
    pooled: np.ndarray
    step_sizes: np.ndarray
    reversals: np.ndarray
    centring: np.ndarray
    transform: YeoJohnson | None = None
    max_steps: float = 1.0
    lp: np.ndarray | None = None
    gradients: np.ndarray | None = None

    @classmethod
    def at(cls, positions: np.ndarray, centring: np.ndarray) -> AdaptedState:
        """Chains with a unit metric and a step size of 1."""
        count, size = positions.shape
        return cls(
            positions=positions,
            metrics=(Metric.diagonal(np.ones(size)),) * count,
            pooled=np.zeros(count, bool),
            step_sizes=np.ones(count),
            reversals=np.zeros(count),
            centring=centring,
        )

    @property
    def scales(self) -> np.ndarray:
        """(chain, size): the diagonal factor of each metric."""
        return np.array([metric.scale for metric in self.metrics])


class Mode(NamedTuple):
    """A region in which the chains have warmed up. Its arrays are in the coordinates of `chains`.

    Attributes:
        chains: As that warm-up left them.
        centre: With `shape`, the normal that is fitted to the region.
        shape: A factor of that normal's covariance.
        draws: (row, size): the last of that warm-up. They are dropped once all modes are fitted.
        lp: Their log density.
        warmup_draws: How many each chain took here.
    """

    chains: AdaptedState
    centre: np.ndarray
    shape: Metric
    draws: DrawsAndGradients
    lp: np.ndarray
    warmup_draws: int


class Survey(NamedTuple):
    """How far the search for modes has come. Its points are in the model's own centring.

    Attributes:
        modes: Those that hold any mass, heaviest first. After warm-up, none if there is only one.
        candidates: The points at which the chains have yet to warm up.
        strays: How many of those, at the front, are where chains strayed to. All these are tried.
        origin: The candidate in hand, or None in the warm-up from the chains' own starts.
        trials: The candidates so far.
        wasted_draws: What those that came to nothing have cost each chain.
        searches: The rounds of climbs so far.
        has_searched: Whether there has been one since the last mode was found.
        evaluations: The gradients that were taken outside the chains.
        gap: The rate at which a chain that jumps forgets its mode.
        is_complete: False if candidates were left untried, since there were too many modes.
    """

    modes: tuple[Mode, ...] = ()
    candidates: tuple[np.ndarray, ...] = ()
    strays: int = 0
    origin: np.ndarray | None = None
    trials: int = 0
    wasted_draws: int = 0
    searches: int = 0
    has_searched: bool = False
    evaluations: int = 0
    gap: float = 1.0
    is_complete: bool = True


class WarmupState(NamedTuple):
    """The warm-up between two windows, as a checkpoint holds it.

    Attributes:
        chains: Their positions and tuning.
        survey: The modes that are known, and the places that may have others.
        phase: "start", "approach", "learn", "finish", "search" or "done".
        earlier_draws: How many each chain has taken in other regions.
        draws: How many each has taken in this one.
        window_length: The draws in the next window of the phase "learn".
        max_depth: The limit on that window's trees.
        recentrings: How often the centring has changed.
        recent: (chain, draw, size): the pool's last window, unless its chains were climbing.
        recent_errors: The largest energy error in each draw of that window, in one row.
    """

    chains: AdaptedState
    survey: Survey = Survey()
    phase: str = "start"
    earlier_draws: int = 0
    draws: int = 0
    window_length: int = FIRST_WINDOW
    max_depth: int = FIRST_DEPTH + 1
    recentrings: int = 0
    recent: DrawsAndGradients | None = None
    recent_errors: np.ndarray | None = None


class DrawPlan(NamedTuple):
    """How to take a run of draws."""

    max_depth: int
    first_draw: int = 0  # its number, which sets the random numbers of vectorized chains
    jitter: float = 0.0
    target_accept: float | None = None  # None keeps the step sizes fixed
    is_warmup: bool = False
    keep_gradients: bool = False  # and positions, for a window of warm-up
    may_cut_short: bool = False  # the slowest of the vectorized chains
    tolerance: float = np.inf  # the range of energy beyond which a step is halved


class Window(NamedTuple):
    """A run of warm-up draws from every chain.

    Attributes:
        draws: (chain, draw, size), if the plan keeps gradients. A back end may thin them.
        stats: Each (chain, draw), for every draw.
        is_complete: A mask of the chains that took every draw. The others repeat their last.
        stride: The factor by which `draws` are thinned.
    """

    draws: DrawsAndGradients
    stats: DrawStats
    is_complete: np.ndarray
    stride: int = 1

    @property
    def kept_lp(self) -> np.ndarray:
        """(chain, draw): the log density at `draws`."""
        return self.stats.lp[:, :: self.stride]


class Backend(Protocol):
    """Chains as the warm-up sees them. A back end advances and evaluates them, and tunes nothing.

    Attributes:
        is_vectorized: Whether the chains run as one program. They then share the directions of
            one metric, and may be so many that a few always fail a check by chance.
        dtype: Of the chains' arithmetic.
        data_size: The count of numbers in the model's data, as a guide to a gradient's cost.
    """

    is_vectorized: bool
    dtype: np.dtype
    data_size: int

    def advance(
        self, state: WarmupState, length: int, plan: DrawPlan
    ) -> tuple[AdaptedState, Window]:
        """Take `length` draws from `state.chains` on. A checkpoint made meanwhile holds `state`."""

    def evaluate(
        self, chains: AdaptedState, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The log density and its gradient at up to one position a chain, if all are finite."""

    def evaluate_many(
        self, chains: AdaptedState, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log density, or -inf unless all is finite, and its gradient, at each row."""

    def transition(
        self,
        tunings: Sequence[AdaptedState],
        labels: np.ndarray,
        start: tuple[np.ndarray, np.ndarray, np.ndarray],
        plan: DrawPlan,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take one draw in each chain, with the tuning and coordinates that its label selects.

        `start` has the positions, log densities and gradients. The result is the new positions and
        their rows of `DrawStats`, which depend on nothing but the arguments and the run's seed.
        """

    def probe(self, chains: AdaptedState, members: np.ndarray) -> np.ndarray:
        """The acceptance rate of a single leapfrog step for each chain in a mask. None moves."""


def limit_blas(backend: Backend, size: int) -> contextlib.AbstractContextManager[None]:
    """Keep NumPy to one thread, so that the draws do not depend on the machine or the process.

    Small models on threads are spared: finding the BLAS library takes longer than their algebra.
    """
    is_needed = backend.is_vectorized or size > MATRIX_SIZE
    return serial_blas() if is_needed else contextlib.nullcontext()
