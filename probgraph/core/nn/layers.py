"""Activation functions, dropout, and batch and layer normalisation."""

from __future__ import annotations

import math

from probgraph.core.graph.leaves import as_node, constant
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import Axes, normalise_axes
from probgraph.core.numpy.statistics import mean as average
from probgraph.core.numpy.statistics import var as variance
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import (
    exp,
    expm1,
    isfinite,
    log,
    maximum,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.random import Keys, UniformNoise
from probgraph.core.primitives.shapes import expand_dims, reshape
from probgraph.core.primitives.special import ndtr
from probgraph.core.runtime.arguments import check_choice


def relu(x: ArrayLike, alpha: ArrayLike = 0) -> Node:
    """x where it is positive, and otherwise alpha x."""
    (x,) = promote(x)
    return where(x <= 0, 0 if isinstance(alpha, int) and not alpha else alpha * x, x)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Node:
    """x where it is positive, and otherwise alpha (exp(x) - 1)."""
    (x,) = promote(x)
    return where(x > 0, x, alpha * expm1(x))


def silu(x: ArrayLike) -> Node:
    """x sigmoid(x)."""
    return x * sigmoid(x)


def gelu(x: ArrayLike, approximate: bool = True) -> Node:
    """x Φ(x), by default in the tanh form of Hendrycks and Gimpel (2016), as in JAX."""
    (x,) = promote(x, inexact=True)
    if not approximate:
        return x * ndtr(x)
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _subtract_max(x: ArrayLike, axis: Axes) -> Node:
    (x,) = promote(x, inexact=True)
    top = stop_gradient(reductions.max(x, axis, keepdims=True))
    return x - where(isfinite(top), top, 0)


def log_softmax(x: ArrayLike, axis: Axes = -1) -> Node:
    """x - logsumexp(x)."""
    shifted = _subtract_max(x, axis)
    return shifted - log(reductions.sum(exp(shifted), axis, keepdims=True))


def softmax(x: ArrayLike, axis: Axes = -1) -> Node:
    """exp(x) / sum(exp(x)). Its logarithm is rewritten to `log_softmax`."""
    return exp(log_softmax(x, axis))


def dropout(x: ArrayLike, rate: float, rng: Keys | None) -> Node:
    """Each entry times 0 with probability `rate`, and otherwise times 1 / (1 - rate).

    `rng` is a `RandomStream`. With None, as in evaluation, the result is `x` itself. The method is
    that of Srivastava et al. (2014).
    """
    (x,) = promote(x, inexact=True)
    return apply_dropout(x, rate, dropout_key(rate, rng))


def check_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be at least 0 and below 1, not {rate!r}.")


def dropout_key(rate: float, rng: Keys | None) -> Node | None:
    """A fresh key, or None if nothing is to be dropped."""
    check_rate(rate)
    if rng is not None and not isinstance(rng, Keys):
        raise TypeError(f"rng must be a pg.RandomStream or None, not {rng!r}.")
    return rng.next_key() if rng is not None and rate else None


def apply_dropout(x: Node, rate: float, key: Node | None) -> Node:
    """Dropout by a given key, which drops the same entries each time."""
    if key is None:
        return x
    return x * where(
        UniformNoise()(key, zeros(x.shape, "float32")) < rate, 0, constant(1 / (1 - rate), x.dtype)
    )


def _batch_axes(x: Node, axis: Axes | str) -> tuple[int, ...]:
    if not isinstance(axis, str):
        return normalise_axes(axis, x.ndim)
    check_choice("A named axis", axis, ("per-activation", "spatial"))
    return (0, *range(2, x.ndim)) if axis == "spatial" else (0,)


def _expand(parameter: ArrayLike, x: Node, axes: tuple[int, ...]) -> Node:
    """Give a parameter the normalised axes, with length 1, if it lacks them."""
    parameter = as_node(parameter)
    return expand_dims(parameter, axes) if parameter.ndim == x.ndim - len(axes) else parameter


def batch_norm_train(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    axis: Axes | str = "per-activation",
    epsilon: float = 1e-4,
    running_average_factor: float = 0.1,
    running_mean: ArrayLike = None,
    running_var: ArrayLike = None,
) -> tuple[Node, ...]:
    """gamma (x - mean) / sqrt(var + epsilon) + beta, by the batch's own moments.

    The method is that of Ioffe and Szegedy (2015).

    Args:
        x: The batch.
        gamma: The scale. It has the axes that are not normalised, or broadcasts to x.
        beta: The shift, likewise.
        axis: The axes to normalise over. "per-activation" is the first, and "spatial" is all but
            the second.
        epsilon: Keeps the scale finite.
        running_average_factor: The weight of this batch in the running moments.
        running_mean: The mean so far, to be given along with `running_var`.
        running_var: The variance so far. Its update is unbiased.

    Returns:
        The output, the mean and 1 / sqrt(var + epsilon); then, if the running moments are given,
        their new values.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("Give both running_mean and running_var, or neither.")
    x = as_node(x)
    over = _batch_axes(x, axis)
    keepdims = as_node(gamma).ndim == x.ndim
    mean, var = average(x, over, keepdims=keepdims), variance(x, over, keepdims=keepdims)
    found = batch_norm_test(x, gamma, beta, mean, var, over, epsilon), mean, 1 / sqrt(var + epsilon)
    if running_mean is None:
        return found
    count = math.prod(x.shape[i] for i in over)
    pairs = (
        (as_node(running_mean), mean),
        (as_node(running_var), var * count / maximum(count - 1, 1)),
    )
    return *found, *(
        old + running_average_factor * (reshape(new, old.shape) - old) for old, new in pairs
    )


def batch_norm_test(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    axis: Axes | str = "per-activation",
    epsilon: float = 1e-4,
) -> Node:
    """The output of `batch_norm_train`, by given moments, as for inference."""
    x = as_node(x)
    gamma, beta, mean, var = (_expand(p, x, _batch_axes(x, axis)) for p in (gamma, beta, mean, var))
    return (x - mean) * (gamma / sqrt(var + epsilon)) + beta


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike = 1.0,
    beta: ArrayLike = 0.0,
    axis: Axes = -1,
    epsilon: float = 1e-5,
) -> Node:
    """gamma (x - mean) / sqrt(var + epsilon) + beta, by the moments along `axis`."""
    x = as_node(x)
    scale = 1 / sqrt(variance(x, axis, keepdims=True) + epsilon)
    return (x - average(x, axis, keepdims=True)) * scale * gamma + beta
