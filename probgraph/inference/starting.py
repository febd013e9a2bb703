"""The search for a point at which a sampler or an optimiser can start."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")

START_ATTEMPTS = 100


def first_start(
    propose: Callable[[int], np.ndarray],
    place: Callable[[np.ndarray], T | None],
    blame: Callable[[np.ndarray], str],
    who: str,
    needs: str = "log density and gradient",
) -> T:
    """`place(propose(attempt))` for the first attempt at which that is not None."""
    for attempt in range(START_ATTEMPTS):
        position = propose(attempt)
        if (found := place(position)) is not None:
            return found
        if attempt == 0:
            first = position  # later attempts stray further from what the user meant
    raise no_start(who, needs, blame(first))


def no_start(who: str, needs: str, blame: str) -> ValueError:
    return ValueError(
        f"{who} found no start with a finite {needs} in {START_ATTEMPTS} attempts. "
        f"At the first: {blame}"
    )
