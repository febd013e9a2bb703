"""What a sampler knows of a model: a log density over a flat vector."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from probgraph.core.body import Body
from probgraph.core.compiling.program import Program
from probgraph.inference.recentring import Recentring
from probgraph.ppl import starts
from probgraph.ppl.density import Density


class Target(NamedTuple):
    """A log density on R^size.

    Attributes:
        size: The length of a position.
        evaluate: `(position, data) -> (log density, gradient)`, traceable by JAX. A target for a
            gradient-free sampler leaves the gradient out.
        data: Arrays that are passed as arguments rather than compiled in.
        blame: `position -> text` that names the terms that are not finite there.
        recentring: Offers other coordinates, which the first array of the data then sets.
    """

    size: int
    evaluate: Callable[[jax.Array, tuple[jax.Array, ...]], tuple[jax.Array, ...]]
    data: tuple[np.ndarray, ...]
    blame: Callable[[np.ndarray], str]
    recentring: Recentring | None = None


@dataclass(frozen=True)
class _Evaluate:
    """Equal for equal graphs, so that another fit of the same model finds its kernel compiled."""

    body: Body

    def __call__(self, position: jax.Array, data: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(map(jax.numpy.asarray, self.body.lower(position, *data)))


def target_of(density: Density, gradient: bool = True) -> Target:
    outputs = density.value_and_grad() if gradient else density.value()
    program = Program([density.position, density.centring], outputs, 0)
    return Target(
        density.position.size,
        _Evaluate(program.body),
        (np.ones(density.centring.shape), *program.constants),
        functools.partial(starts.blame, density, gradient=gradient),
        Recentring(density) if density.centring.size else None,
    )
