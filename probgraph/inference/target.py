"""A model as a sampler sees it: a log density over a flat vector, and the search for a start."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.compile.precision import in_single
from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.runtime.devices import unpad
from probgraph.ppl.density import starts
from probgraph.ppl.density.joint import Density
from probgraph.ppl.density.recentring import Recentring
from probgraph.ppl.density.rewrites.constants import without_offset


class TargetData(NamedTuple):
    """The arrays that a log density takes as arguments, so that none is compiled into it."""

    centring: Any  # how far each entry of a location-scale latent is centred, from 0 to 1
    arrays: tuple[Any, ...]  # the model's data and constants


class Target(NamedTuple):
    """A log density on R^size.

    Attributes:
        size: The length of a position.
        evaluate: `(position, data) -> (log density, gradient)`, traceable by JAX. A target for a
            gradient-free sampler leaves the gradient out.
        data: Arrays that are passed as arguments rather than compiled in.
        explain_nonfinite: `position -> text` that names the terms that are not finite there.
        recentring: Offers other coordinates, which `data.centring` then sets.
        offset: What `evaluate` leaves out of the log density, to keep the digits of float32.
        disperse: `(rng, count) -> positions` from all over the prior, from which to look for modes.
        keeps_its_digits: `(positions, centring) -> bool`: whether rounding does no harm there.
    """

    size: int
    evaluate: Callable[[jax.Array, TargetData], tuple[jax.Array, ...]]
    data: TargetData
    explain_nonfinite: Callable[[np.ndarray], str]
    recentring: Recentring | None = None
    offset: float = 0.0
    disperse: Callable[[np.random.Generator, int], np.ndarray] | None = None
    keeps_its_digits: Callable[[np.ndarray, np.ndarray], bool] = lambda *_: True


class LostDigitsError(ArithmeticError):
    """The chains are where a rewritten density is mostly rounding."""


@dataclass(frozen=True)
class Evaluate:
    """Equal for equal graphs, so that another fit of the same model finds its kernel compiled."""

    body: Body

    def __call__(self, position: jax.Array, data: TargetData) -> tuple[jax.Array, ...]:
        outputs = self.body.lower(position, data.centring, *unpad(data.arrays))
        return tuple(map(jax.numpy.asarray, outputs))


def require_continuous(density: Density) -> None:
    if not density.position.size:
        raise ValueError("There is nothing to fit: the model has no continuous latent.")


def target_of(density: Density, gradient: bool = True, dtype: DTypeLike = "float64") -> Target:
    """The density as a sampler takes it, computed in `dtype`.

    Work on the data alone is done in float64 in any case, and its results are rounded.
    """
    if dtype not in (np.float32, np.float64, "float32", "float64"):
        raise ValueError(f'dtype must be "float64" or "float32", not {dtype!r}.')
    is_single = np.dtype(dtype) == np.float32
    source = density.for_single_precision() if is_single else density
    inputs, offset = [density.position, density.centring], 0.0
    outputs = source.value_and_grad() if gradient else source.value()
    if is_single:
        outputs[0], offset = without_offset(outputs[0])
        inputs, outputs = in_single(inputs, outputs)
    program = Program(inputs, outputs, 0)
    return Target(
        density.position.size,
        Evaluate(program.body),
        TargetData(np.ones(density.centring.shape, dtype), tuple(program.constants)),
        functools.partial(starts.explain_failure, density, gradient=gradient, is_single=is_single),
        Recentring(density) if density.centring.size else None,
        offset,
        functools.partial(starts.disperse, density, {}),
        density.keeps_its_digits,
    )


T = TypeVar("T")

START_ATTEMPTS = 100
# `(chain, rng, attempt) -> position`. Later attempts should search more widely.
ProposeStart = Callable[[int, np.random.Generator, int], np.ndarray]


def find_start(
    propose: Callable[[int], np.ndarray],
    place: Callable[[np.ndarray], T | None],
    explain_nonfinite: Callable[[np.ndarray], str],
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
    raise no_start_error(who, needs, explain_nonfinite(first))


def no_start_error(who: str, needs: str, reason: str) -> ValueError:
    return ValueError(
        f"{who} found no start with a finite {needs} in {START_ATTEMPTS} attempts. "
        f"At the first: {reason}"
    )
