"""Counts drawn by NumPy, since XLA takes longer to compile their samplers than a report takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node


class Sampler(NamedTuple):
    """A distribution's parameters as graphs, and `draw(rng, *their values)`."""

    parameters: Callable[[Any], list[Node]]
    draw: Callable[..., np.ndarray]


def negative_binomial(rng: np.random.Generator, mean: Any, concentration: Any) -> np.ndarray:
    """A gamma mixture of Poissons."""
    return np.asarray(rng.poisson(rng.gamma(concentration, mean / concentration)))


def _trials(d: Any) -> list[Node]:
    return [d.total_count.astype("int64"), d.probs if d.logits is None else pg.sigmoid(d.logits)]


# By exact type, since a subclass may draw in another way.
SAMPLERS: dict[type, Sampler] = {
    dist.Poisson: Sampler(lambda d: [d.rate], np.random.Generator.poisson),
    dist.Binomial: Sampler(_trials, np.random.Generator.binomial),
    dist.NegativeBinomial2: Sampler(lambda d: [d.mean, d.concentration], negative_binomial),
}
