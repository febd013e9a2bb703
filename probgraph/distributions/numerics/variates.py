"""Standard random variables, from which the families make their draws. Each takes a fresh key."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives import random
from probgraph.core.primitives.random import Keys
from probgraph.core.special.incomplete import implicit_root, log_gamma_residual
from probgraph.distributions.numerics.precision import as_count, checked_count

Shape = tuple[Any, ...]


def uniform(rng: Keys, shape: Shape, dtype: DTypeLike = "float64") -> Node:
    """Strictly between 0 and 1, and such that 1 - u is exact."""
    return random.UniformNoise()(rng.next_key(), pg.zeros(shape, dtype))


def normal(rng: Keys, shape: Shape, dtype: DTypeLike = "float64") -> Node:
    return random.NormalNoise()(rng.next_key(), pg.zeros(shape, dtype))


def gumbel(rng: Keys, shape: Shape, dtype: DTypeLike = "float64") -> Node:
    """Added to log weights, it makes their argmax a draw by those weights."""
    return -pg.log(-pg.log(uniform(rng, shape, dtype)))


def log_gamma(
    rng: Keys, concentration: ArrayLike, shape: Shape, dtype: DTypeLike = "float64"
) -> Node:
    """The log of a Gamma(concentration, 1) draw, differentiable in the concentration."""
    a = pg.astype(concentration, dtype)
    draw = random.LogGammaNoise()(rng.next_key(), pg.broadcast_to(pg.stop_gradient(a), shape))
    return implicit_root(draw, log_gamma_residual, [a])


def below(rng: Keys, limit: ArrayLike, shape: Shape) -> Node:
    """A whole number from 0 to limit - 1."""
    return between(rng, 0, pg.subtract(limit, 1), shape)


def between(rng: Keys, low: ArrayLike, high: ArrayLike, shape: Shape) -> Node:
    """A whole number from `low` to `high`, both included."""
    low, high = (pg.full(shape, as_count(x), "int64") for x in (low, high))
    return random.IntegerNoise()(rng.next_key(), low, high)


def binomial(rng: Keys, trials: ArrayLike, probability: ArrayLike, shape: Shape) -> Node:
    operands = pg.full(shape, as_count(trials), "int64"), pg.full(shape, probability, "float64")
    return random.BinomialNoise()(rng.next_key(), *operands)


def poisson(rng: Keys, rate: ArrayLike, shape: Shape) -> Node:
    rate = pg.astype(rate, "float64")
    return checked_count(
        random.PoissonNoise()(rng.next_key(), pg.full(shape, rate, "float64")), rate
    )


def geometric(rng: Keys, log_failure: Node, shape: Shape) -> Node:
    """The number of failures before a success, given the log probability of a failure."""
    size = pg.log(uniform(rng, shape)) / log_failure
    count = pg.astype(size, "int64")
    # A float has no last digits to give a huge count. Those are uniform, to 1 part in 2²⁹.
    last = pg.astype(2**16 * uniform(rng, shape), "int64")
    is_huge = log_failure > -(2.0**-45)
    return checked_count(pg.where(is_huge, count - count % 2**16 + last, count), size)


def logit_beta(
    rng: Keys, a: ArrayLike, b: ArrayLike, shape: Shape, dtype: DTypeLike = "float64"
) -> Node:
    """The logit of a Beta(a, b) draw, differentiable in both shapes."""
    return log_gamma(rng, a, shape, dtype) - log_gamma(rng, b, shape, dtype)


def successes(rng: Keys, trials: Node, p: Node, q: Node, shape: Shape) -> Node:
    """A binomial draw, given p and q = 1 - p. It counts the rarer outcome, for accuracy."""
    rare = binomial(rng, trials, pg.minimum(p, q), shape)
    return pg.where(p > q, as_count(trials) - rare, rare)
