"""The seed of a run: the user's, its checkpoint's, or a fresh one."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from probgraph.core.runtime import processes
from probgraph.imports import importing
from probgraph.inference import options
from probgraph.ppl import Model

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import PathLike
    from probgraph.inference.checkpoint import Checkpoint


def resolved(seed: int | None) -> int:
    """The user's seed, checked, or for None a fresh one that a result can record."""
    return secrets.randbits(63) if seed is None else options.integer("seed", seed, 0)


@contextlib.contextmanager
def opened(
    path: PathLike | None, model: Model, seed: int | None, **fixed: Any
) -> Iterator[tuple[int, Checkpoint | None]]:
    """The seed of a run, and its checkpoint if it has one. `fixed` is all else that sets a draw.

    Every process of a run must call this, and they all get the same seed.
    """
    if processes.are_several():
        with importing:
            from probgraph.inference.checkpoint.identity import require_same_run
        require_same_run(model, fixed | {"seed": seed, "having a checkpoint": path is not None})
    if path is None:
        yield processes.leaders(resolved(None)) if seed is None else resolved(seed), None
        return
    with importing:
        from probgraph.inference.checkpoint import Checkpoint
    with Checkpoint(path, model, fixed | {"seed": seed}) as checkpoint:
        yield checkpoint.seed, checkpoint
