"""A seeded family of mixtures whose modes have known masses, and whose evidence is known.

The prior is uniform on (-10, 10) in each dimension, and the likelihood is a mixture of 2 to 4
components. Component k is the law of `centre_k + A_k y`, where each y is the sinh-arcsinh
transform sinh(asinh z + skew) of a standard normal z (Jones and Pewsey 2009).

No tail has a scale above 1 and no centre is within 5 of the prior's edge, so less than 1e-4 of the
mixture lies outside. The components overlap by less than 1e-4 too. To that accuracy each mode's
mass is its weight, and the evidence is the prior's density.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

SIZES = (1, 2, 5, 10, 20, 50)  # few, since each is a program to compile
SHAPES = ("round", "correlated", "skewed", "mixed")
MAX_MODES = 4
MIN_WEIGHT = 0.05
MAX_OVERLAP = 1e-4
LOW, HIGH = -10.0, 10.0


class Components(NamedTuple):
    """The parameters of k components in d dimensions, as arrays or as nodes."""

    log_scale: Any  # (k,): the log weight plus the log normalising constant
    centre: Any  # (k, d)
    whitening: Any  # (k, d, d): the inverse of A
    sinh_skew: Any  # (k, d)
    cosh_skew: Any  # (k, d)

    def log_terms(self, xp: Any, x: Any) -> Any:
        """The log of each weighted component at x, (..., d) -> (..., k), in the module `xp`."""
        y = (self.whitening @ (x[..., None, :] - self.centre)[..., None])[..., 0]
        root = xp.sqrt(1 + y**2)
        z = y * self.cosh_skew - root * self.sinh_skew
        slope = self.cosh_skew - y / root * self.sinh_skew
        return self.log_scale + xp.sum(xp.log(slope) - z**2 / 2, axis=-1)

    def log_likelihood(self, xp: Any, x: Any) -> Any:
        """The log of the mixture at x, (..., d) -> (...), in NumPy or `jax.numpy`."""
        terms = self.log_terms(xp, x)
        top = xp.max(terms, axis=-1)
        return top + xp.log(xp.sum(xp.exp(terms - top[..., None]), axis=-1))


@dataclass(frozen=True, eq=False)
class Problem:
    """One posterior, with k modes in d dimensions."""

    shape: str  # one of SHAPES
    weights: np.ndarray  # (k,): the posterior mass of each mode
    widths: np.ndarray  # (k,): the scale of each mode's longest tail
    centres: np.ndarray  # (k, d)
    factors: np.ndarray  # (k, d, d): A
    skews: np.ndarray  # (k, d)

    @property
    def size(self) -> int:
        return self.centres.shape[1]

    @property
    def log_evidence(self) -> float:
        return -self.size * math.log(HIGH - LOW)

    def components(self, count: int = MAX_MODES) -> Components:
        """The mixture as `count` components, so that all problems of a size share their shapes.

        The spare ones are copies, which share the weight of their original.
        """
        mode = np.arange(count) % len(self.weights)
        log_volume = np.linalg.slogdet(self.factors)[1] + self.size * math.log(2 * math.pi) / 2
        log_scale = np.log(self.weights / np.bincount(mode)) - log_volume
        whitening, skews = np.linalg.inv(self.factors)[mode], self.skews[mode]
        return Components(
            log_scale[mode], self.centres[mode], whitening, np.sinh(skews), np.cosh(skews)
        )

    def model(self) -> Any:
        """The posterior as a probgraph model, whose one latent is the vector "x"."""
        import probgraph as pg

        model = pg.Model()
        x = model.latent("x", pg.distributions.Uniform(LOW, HIGH), shape=self.size)
        named = self.components()._asdict().items()
        components = Components(*(model.data(name, value) for name, value in named))
        model.factor("likelihood", pg.logsumexp(components.log_terms(pg, x)))
        return model

    def from_cube(self, position: Any) -> Any:
        """The prior's quantile function."""
        return LOW + (HIGH - LOW) * position

    def responsibilities(self, draws: Any) -> np.ndarray:
        """Each mode's share of the density at the draws, (..., d) -> (..., k)."""
        components = self.components(len(self.weights))
        return softmax(components.log_terms(np, np.asarray(draws)), axis=-1)

    def assign(self, draws: Any) -> np.ndarray:
        """The mode of each draw, (..., d) -> (...)."""
        return self.responsibilities(draws).argmax(axis=-1)

    def draw(self, mode: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Exact draws from one mode, (count, d)."""
        y = np.sinh(np.arcsinh(rng.normal(size=(count, self.size))) + self.skews[mode])
        return self.centres[mode] + y @ self.factors[mode].T


def mixture(seed: int) -> Problem:
    """The problem of this seed. Any 24 seeds in a row have each pair of a size and a shape.

    The size is `SIZES[seed % 6]`. The weights are uniform above 0.05, and the centres on (-5, 5).
    The widest mode's width is log-uniform from 0.3 to 1, and its ratio to the narrowest from 1 to
    10. While modes overlap, all are narrowed by a tenth and given new centres.
    """
    rng = np.random.default_rng(seed)
    size, shape = SIZES[seed % len(SIZES)], SHAPES[seed // len(SIZES) % len(SHAPES)]
    count = int(rng.integers(2, MAX_MODES + 1))
    weights = MIN_WEIGHT + (1 - count * MIN_WEIGHT) * rng.dirichlet(np.ones(count))
    ratio = 10 ** rng.random()
    widths = 0.3 ** rng.random() / ratio ** np.r_[0, 1, rng.random(count - 2)]
    shapes = rng.choice(SHAPES[:-1], count) if shape == "mixed" else [shape] * count
    factors, skews = map(np.stack, zip(*(_form(each, size, rng) for each in shapes), strict=True))
    while True:
        centres = rng.uniform(LOW / 2, HIGH / 2, (count, size))
        problem = Problem(shape, weights, widths, centres, widths[:, None, None] * factors, skews)
        if _overlap(problem, rng) < MAX_OVERLAP:
            return problem
        widths = 0.9 * widths


def _form(shape: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The factor A and the skews of a mode of width 1, along axes that point anywhere.

    A correlated mode's axes differ up to tenfold. A skewed one has a skewness of 0.5 to 1 along
    every axis.
    """
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    skews = np.zeros(size)
    if shape == "skewed":
        skews = rng.uniform(0.3, 0.9, size) * rng.choice([-1, 1], size)
    lengths = 0.1 ** np.r_[0, rng.random(size - 1)] if shape == "correlated" else np.ones(size)
    return rotation * lengths * np.exp(-np.abs(skews)), skews


def _overlap(problem: Problem, rng: np.random.Generator) -> float:
    """The largest share of a mode's draws that the other modes account for."""
    return max(
        1 - problem.responsibilities(problem.draw(mode, 2000, rng))[:, mode].mean()
        for mode in range(len(problem.weights))
    )
