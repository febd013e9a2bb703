"""The lifecycle of a run: verify, resume or start, warm up, sample, extend, and Ctrl-C.

`run_chains` is the whole of it. A `Sampler` supplies the steps, for chains on threads
(`mcmc/samplers.py`), vectorized chains (`mcmc/vectorized_sampler.py`) and particle MCMC
(`smc/sampling.py`). Nested sampling has no chains, and shares only `open_run`.
"""

from __future__ import annotations

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probgraph.core.runtime import callbacks, processes, xla
from probgraph.imports import importing
from probgraph.inference import memory
from probgraph.inference.options import resolve_seed
from probgraph.inference.progress import Stages
from probgraph.inference.results import convergence
from probgraph.inference.results.diagnostics import min_ess
from probgraph.inference.results.recording import Recorder
from probgraph.ppl import Model

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import PathLike
    from probgraph.inference.checkpoint import Checkpoint
    from probgraph.inference.checkpoint.schema import Schema

MAX_EXTENSION = 100  # times the draws that were asked for


class Chains(NamedTuple):
    """The outcome of a run.

    Attributes:
        positions: (chain, draw, size). In particle MCMC, each is followed by its path's entries.
        centring: The centring that the positions are in.
        stats: Arrays of shape (chain, draw), under the names of ArviZ's `sample_stats`.
        info: Plain values that describe the run.
    """

    positions: np.ndarray
    centring: np.ndarray
    stats: dict[str, np.ndarray]
    info: dict[str, Any]


class Sampler(ABC):
    """A set of compiled chains, which `run_chains` takes through a run.

    Attributes:
        chain_count: The number of chains.
        size: The length of a position.
        warmup_length: The draws of warm-up for each chain, if that is fixed.
        estimate_count: How many columns of `evaluate` are random estimates of one number.
    """

    chain_count: int
    size: int
    warmup_length: int | None
    estimate_count = 0

    @abstractmethod
    def schema(self) -> Schema:
        """How a checkpoint stores the states that this sampler gives to `Run.set_state`."""

    @abstractmethod
    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row of numbers for each point, by which a checkpoint recognises the model."""

    @abstractmethod
    def start(self) -> None:
        """Put each chain at a position where the density is finite."""

    @abstractmethod
    def resume(self, state: dict[str, Any]) -> None:
        """Put the chains in a stored state."""

    @abstractmethod
    def warm_up(self, run: Run) -> None:
        """Take whatever is left of the warm-up."""

    @abstractmethod
    def sample(self, run: Run, count: int) -> None:
        """Go on until every chain has `count` draws, the same however the calls divide them."""

    @abstractmethod
    def positions(self) -> np.ndarray:
        """(chain, size): where the chains are, at the start or after warm-up."""

    @abstractmethod
    def draws(self) -> np.ndarray:
        """(chain, draw, size): as many draws as every chain has finished."""

    @abstractmethod
    def result(self, count: int) -> Chains:
        """The first `count` draws, with their statistics."""

    @property
    def centring(self) -> np.ndarray:
        """The centring that the chains are in."""
        return np.zeros(0)

    def untransform(self, positions: np.ndarray) -> np.ndarray:
        """Some `positions()` or `draws()`, without any transform that warm-up has fitted."""
        return positions

    def broadcast(self, count: int) -> int:
        """The leader's `count`, if several processes share the chains."""
        return count


class Run:
    """The clock, the progress bar and the checkpoint of a run, as a sampler uses them."""

    def __init__(self, bar: Stages, chain_count: int, checkpoint: Checkpoint | None) -> None:
        self._bar, self._chain_count, self._checkpoint = bar, chain_count, checkpoint
        self.began = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The time so far, in this process and in those that it goes on from."""
        return time.perf_counter() - self.began

    def begin_stage(self, name: str, draws_per_chain: int | None) -> None:
        self._bar.restart(name, draws_per_chain and draws_per_chain * self._chain_count)

    def set_state(self, state: Callable[[], dict[str, Any]]) -> None:
        """Save `state()` from now on. Whenever it is called, the run must be resumable from it."""
        if self._checkpoint is not None:
            self._checkpoint.set_state(lambda: state() | {"seconds": self.seconds})

    def report(self, draws: int) -> None:
        """Show that the chains have taken `draws` in all in this stage, and save if it is time."""
        self._bar.show(draws)
        if self._checkpoint is not None:
            self._checkpoint.maybe_save()


def run_chains(
    sampler: Sampler,
    draws: int,
    *,
    progress: bool = False,
    checkpoint: Checkpoint | None = None,
    extend: Callable[[np.ndarray, np.ndarray], int] | None = None,
) -> Chains:
    """Take a sampler from its start, or from a checkpoint, to its draws.

    Ctrl-C returns the draws that every chain has reached, with `info["interrupted"]` set. Before
    there are any, it is raised as usual.

    Args:
        sampler: The chains.
        draws: How many each chain should take.
        progress: Whether to show a progress bar.
        checkpoint: The file to go on from, and to keep up to date.
        extend: `(positions, centring) -> count`: how many more draws each chain should take.
    """

    def add_probe(name: str, positions: np.ndarray) -> None:
        if checkpoint is not None:
            checkpoint.add_probe(name, sampler.untransform(positions), sampler.centring)

    with xla.double_precision(), callbacks.original_errors(), Stages(progress, " draws") as bar:
        run, state = Run(bar, sampler.chain_count, checkpoint), None
        if checkpoint is not None:
            centred, repeats = len(sampler.centring), sampler.estimate_count
            checkpoint.verify(sampler.evaluate, sampler.size, centred=centred, repeats=repeats)
            state = checkpoint.load_state(sampler.schema())
        if state is None:
            sampler.start()
            add_probe("starts", sampler.positions())
        else:
            run.began -= state["seconds"]
            sampler.resume(state)
            del state  # the sampler frees the stored draws once it has copied them

        run.begin_stage("Warming up", sampler.warmup_length)
        sampler.warm_up(run)
        add_probe("tuned", sampler.positions())

        count, is_complete = _sample(sampler, run, draws, extend)
        if is_complete and not sampler.estimate_count:  # where it is random, a probe is costly
            add_probe("draws", sampler.draws()[0, :count])
        seconds = run.seconds

    if not count:
        raise KeyboardInterrupt
    chains = sampler.result(count)
    chains.info.update(sampling_time=seconds, interrupted=not is_complete)
    return chains


def _sample(
    sampler: Sampler, run: Run, count: int, extend: Callable[[np.ndarray, np.ndarray], int] | None
) -> tuple[int, bool]:
    """Sample and extend. Return the draws per chain, and whether sampling finished."""
    run.begin_stage("Sampling", count)
    with contextlib.suppress(KeyboardInterrupt), callbacks.original_errors():
        while True:
            sampler.sample(run, count)
            if extend is None:
                return count, True
            extra = extend(sampler.untransform(sampler.draws()[:, :count]), sampler.centring)
            if not (extra := sampler.broadcast(extra)):
                return count, True
            count += extra
            run.begin_stage("Sampling further", count)
    return min(count, sampler.draws().shape[1]), False


@contextlib.contextmanager
def open_run(
    path: PathLike | None, model: Model, seed: int | None, **fixed: Any
) -> Iterator[tuple[int, Checkpoint | None]]:
    """Give the seed of a run, and its checkpoint if it has a `path`.

    `fixed` holds the other settings that decide the draws. Every process of a run must call this,
    and they all get the same seed.
    """
    if processes.are_several():
        with importing:
            from probgraph.inference.checkpoint.identity import require_same_run
        require_same_run(model, fixed | {"seed": seed, "having a checkpoint": path is not None})
    if path is None:
        yield processes.broadcast(resolve_seed(None)) if seed is None else resolve_seed(seed), None
        return
    with importing:
        from probgraph.inference.checkpoint import Checkpoint
    with Checkpoint(path, model, fixed | {"seed": seed}) as checkpoint:
        yield checkpoint.seed, checkpoint


class EssTarget:
    """An `extend` for `run_chains`, which asks for draws until the bulk ESS reaches a target."""

    def __init__(self, target: float, draws: int, recorder: Recorder, seed: int) -> None:
        self._ess, self._is_out_of_memory = math.nan, False
        self._by_name: dict[str, float] = {}
        self._target, self._max_draws = target, MAX_EXTENSION * draws
        self._recorder, self._seed = recorder, seed

    def __call__(self, positions: np.ndarray, centring: np.ndarray) -> int:
        chains, count, _ = positions.shape
        kept = self._recorder.posterior(positions, centring, self._seed)
        self._by_name = {
            name: min_ess(x, convergence.bulk_ess) for name, x in zip(self._recorder.names, kept)
        }
        self._ess = float(np.fmin.reduce([*self._by_name.values()]))
        shortfall = self._target / self._ess
        wanted = math.ceil(count * min(1.1 * shortfall, 4)) if shortfall > 1 else count
        wanted = min(wanted, self._max_draws)
        if wanted > count and not memory.fits(self._recorder.bytes_for(chains * wanted)):
            self._is_out_of_memory = True
            return 0
        return wanted - count

    def describe_shortfall(self, count: int) -> list[str]:
        """A warning if the last check, at `count` draws, missed the target."""
        if self._ess >= self._target:
            return []
        if math.isnan(self._ess):
            return [
                f"The ESS cannot be told from {count} draws: nothing that is kept varies enough."
            ]
        short = ", ".join(name for name, ess in self._by_name.items() if ess < self._target)
        reason = " More would not fit in memory." * self._is_out_of_memory
        return [
            f"After {count} draws the ESS is {self._ess:.0f}, not {self._target}. It falls short "
            f"for {short}.{reason}"
        ]
