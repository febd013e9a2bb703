"""The records that pass between the warm-up and a back end, and what a back end must offer.

Their arrays have a leading chain axis, and are never written to.
"""

from __future__ import annotations

import contextlib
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


class WarmupState(NamedTuple):
    """The warm-up between two windows, as a checkpoint holds it.

    Attributes:
        chains: Their positions and tuning.
        relocated: A mask of the chains that were moved out of a region of negligible mass.
        phase: "start", "approach", "learn", "finish" or "done".
        draws: How many each chain has taken.
        window_length: The draws in the next window of the phase "learn".
        max_depth: The limit on that window's trees.
        recentrings: How often the centring has changed.
        recent: (chain, draw, size): the pool's last window, unless its chains were climbing.
        recent_errors: The largest energy error in each draw of that window, in one row.
    """

    chains: AdaptedState
    relocated: np.ndarray
    phase: str = "start"
    draws: int = 0
    window_length: int = FIRST_WINDOW
    max_depth: int = FIRST_DEPTH + 1
    recentrings: int = 0
    recent: DrawsAndGradients | None = None
    recent_errors: np.ndarray | None = None

    @classmethod
    def at(cls, chains: AdaptedState) -> WarmupState:
        return cls(chains, relocated=np.zeros(len(chains.positions), bool))


class DrawPlan(NamedTuple):
    """How to take a run of draws."""

    max_depth: int
    first_draw: int = 0  # its number, which sets the random numbers of vectorized chains
    jitter: float = 0.0
    target_accept: float | None = None  # None keeps the step sizes fixed
    is_warmup: bool = False
    keep_gradients: bool = False  # for a window to which a metric will be fitted


class Window(NamedTuple):
    """A run of warm-up draws from every chain.

    Attributes:
        draws: (chain, draw, size), if the plan keeps gradients. A back end may thin them.
        stats: Each (chain, draw), for every draw.
        is_complete: A mask of the chains that took every draw. The others repeat their last.
    """

    draws: DrawsAndGradients
    stats: DrawStats
    is_complete: np.ndarray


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

    def probe(self, chains: AdaptedState, members: np.ndarray) -> np.ndarray:
        """The acceptance rate of a single leapfrog step for each chain in a mask. None moves."""


def limit_blas(backend: Backend, size: int) -> contextlib.AbstractContextManager[None]:
    """Keep NumPy to one thread, so that the draws do not depend on the machine or the process.

    Small models on threads are spared: finding the BLAS library takes longer than their algebra.
    """
    is_needed = backend.is_vectorized or size > MATRIX_SIZE
    return serial_blas() if is_needed else contextlib.nullcontext()
