"""The lifecycle of a run, which every sampler shares."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.runtime import processes
from probgraph.imports import importing
from probgraph.inference import memory
from probgraph.inference.options import resolve_seed
from probgraph.inference.results import convergence
from probgraph.inference.results.diagnostics import min_ess
from probgraph.inference.results.recording import Recorder
from probgraph.ppl import Model

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import PathLike
    from probgraph.inference.checkpoint import Checkpoint

MAX_EXTENSION = 100  # times the draws that were asked for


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
        yield processes.leaders(resolve_seed(None)) if seed is None else resolve_seed(seed), None
        return
    with importing:
        from probgraph.inference.checkpoint import Checkpoint
    with Checkpoint(path, model, fixed | {"seed": seed}) as checkpoint:
        yield checkpoint.seed, checkpoint


class EssTarget:
    """Says how many more draws each chain should take."""

    def __init__(self, target: float, draws: int, recorder: Recorder, seed: int) -> None:
        self._ess, self._is_out_of_memory = math.nan, False
        self._by_name: dict[str, float] = {}
        self._target, self._most = target, MAX_EXTENSION * draws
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
        wanted = min(wanted, self._most)
        if wanted > count and not memory.fits(self._recorder.bytes_for(chains * wanted)):
            self._is_out_of_memory = True
            return 0
        return wanted - count

    def shortfall(self, count: int) -> str:
        """A warning if the last check, at `count` draws, missed the target."""
        if self._ess >= self._target:
            return ""
        if math.isnan(self._ess):
            return f"The ESS cannot be told from {count} draws: nothing that is kept varies enough."
        short = ", ".join(name for name, ess in self._by_name.items() if ess < self._target)
        reason = " More would not fit in memory." * self._is_out_of_memory
        return (
            f"After {count} draws the ESS is {self._ess:.0f}, not {self._target}. It falls short "
            f"for {short}.{reason}"
        )
