"""Checking a gradient against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probgraph.core.autodiff.grad import grad
from probgraph.core.compile.function import function
from probgraph.core.graph.leaves import as_node, tensor
from probgraph.core.graph.node import ArrayLike
from probgraph.core.primitives import reductions
from probgraph.core.primitives.elementwise import real


class GradientError(AssertionError):
    """A gradient that disagrees with finite differences."""


def verify_grad(
    fun: Callable[..., ArrayLike],
    pt: Sequence[ArrayLike],
    n_tests: int = 2,
    rng: Any = 0,
    eps: float = 1e-6,
    abs_tol: float = 1e-6,
    rel_tol: float = 1e-5,
) -> None:
    """Raise a `GradientError` unless the gradient of `fun` matches central differences.

    Args:
        fun: Builds one node from a node for each entry of `pt`.
        pt: The arguments' values. They are taken as float64, and every entry is varied in turn.
        n_tests: How many random projections of the result to a scalar are tried.
        rng: A seed or a NumPy generator for those.
        eps: The step, as a fraction of an entry or of 1, whichever is the larger.
        abs_tol: An entry is right if its error is within this, plus `rel_tol` times its size.
        rel_tol: See `abs_tol`.
    """
    if not isinstance(pt, list | tuple):
        raise TypeError(f"pt must be a list with a value for each argument, not {pt!r}.")
    if n_tests < 1:
        raise ValueError(f"n_tests must be at least 1, not {n_tests}.")
    points = [np.asarray(x).astype(float, casting="safe") for x in pt]
    inputs = [tensor(f"argument {i}", x.shape) for i, x in enumerate(points)]
    result = as_node(fun(*inputs))
    weights = tensor("weights", result.type.shape, np.result_type(result.dtype, float))
    cost = reductions.sum(real(weights * result))
    value = function([weights, *inputs], cost)
    gradient = function([weights, *inputs], grad(cost, inputs, disconnected_inputs="ignore"))

    shape, generator = function(inputs, result)(*points).shape, np.random.default_rng(rng)
    for _ in range(n_tests):
        first, second = generator.uniform(0.5, 1.5, (2, *shape))
        projection = first + 1j * second if result.dtype.kind == "c" else first
        for i, (x, found) in enumerate(zip(points, gradient(projection, *points))):
            for index in np.ndindex(x.shape):
                middle, ends = x[index], []
                step = eps * max(1.0, abs(float(middle)))
                for x[index] in middle + step, middle - step:
                    ends.append(value(projection, *points))
                x[index] = middle
                expected = (ends[0] - ends[1]) / (2 * step)
                if not abs(found[index] - expected) <= abs_tol + rel_tol * abs(expected):
                    raise GradientError(
                        f"At entry {index} of argument {i}, the gradient is {found[index]}, "
                        f"but finite differences give {expected}."
                    )
