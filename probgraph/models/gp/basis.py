"""A kernel as a sum over basis functions, and the test of whether there were enough of them.

    k(x, x') ≈ Σ_j weights[j]² functions[j](x) functions[j](x')

A Matérn or exponentiated quadratic kernel takes the sines that vanish on the walls of a box, with
weights from its spectral density (Solin and Särkkä 2020). A periodic one takes its Fourier series
(Riutort-Mayol et al. 2023). A sum joins two bases, and a product multiplies every pair from them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.gp import kernels
from probgraph.models.gp.kernels import Kernel, by_column

MAX_FUNCTIONS = 20_000
QUANTILE = 0.9  # the share of the draws for which the basis must be adequate
MARGIN = 1.25  # on what is advised, since a basis that is too small biases the fitted length


class Expansion(NamedTuple):
    """Basis functions at the inputs, of shape (n, m), and their coefficients' scales, (m,)."""

    functions: Node
    weights: Node


@dataclass(frozen=True, eq=False)
class Basis:
    """The settings of an approximation. Each has an entry for each column of the inputs.

    Attributes:
        centre: The middle of the domain.
        radius: Half of its width.
        boundary: The width of the box, over that of the domain.
        sines: How many sines there are.
        harmonics: How many multiples of a periodic kernel's frequency there are.
    """

    centre: Node
    radius: Node
    boundary: np.ndarray
    sines: np.ndarray
    harmonics: np.ndarray

    def expand(self, kernel: Kernel, x: Node) -> Expansion:
        """The expansion of a kernel at inputs of shape (n, d)."""
        if isinstance(kernel, kernels.Sum | kernels.Product):
            join = _add if isinstance(kernel, kernels.Sum) else _multiply
            return join(self.expand(kernel.left, x), self.expand(kernel.right, x))
        x = kernel.select(x)
        if isinstance(kernel, kernels.Matern):
            return self._sines(kernel, x)
        if isinstance(kernel, kernels.Periodic):
            length, period = (by_column(getattr(kernel, n), x, n) for n in ("length", "period"))
            counts = enumerate(kernel.select(self.harmonics))
            series = (_fourier_series(x[:, i] / period[i], length[i], n) for i, n in counts)
            return functools.reduce(_multiply, series)
        if isinstance(kernel, kernels.Linear):
            return Expansion(x - by_column(kernel.centre, x, "centre"), pg.ones(int(x.shape[1])))
        if isinstance(kernel, kernels.Constant):
            return Expansion(pg.ones((x.shape[0], 1)), pg.sqrt(kernel.variance)[None])
        is_noise = isinstance(kernel, kernels.White)
        remedy = "Put the noise in the likelihood" if is_noise else "Use a Matern kernel"
        raise ValueError(f"{type(kernel).__name__} has no basis. {remedy}, or use gp.exact.")

    def needs(self, kernel: Kernel) -> Node:
        """What the kernel's lengths call for in each column, in an array of shape (3, d).

        The rows are the boundary, the sines for each unit of boundary, and the harmonics. A wall
        subtracts the covariance with a point's mirror image, so it must be half of the kernel's
        reach from the domain. The frequencies, which end at π sines / (2 boundary radius), must
        cover its bandwidth. Harmonics fall off as the spectrum of `ExpQuad` does.
        """
        columns = np.arange(len(self.sines))
        needs = [pg.zeros((3, len(columns)))]
        for x in leaves(kernel):
            own = x.select(columns)
            if isinstance(x, kernels.Matern):
                length = x.length / self.radius[own]
                needs.append(needs[0].at[0, own].set(1 + x.reach * length / 2))
                needs.append(needs[0].at[1, own].set(2 * x.bandwidth / (np.pi * length)))
            elif isinstance(x, kernels.Periodic):
                needs.append(needs[0].at[2, own].set(kernels.ExpQuad.bandwidth / x.length))
        return pg.max(pg.stack(needs), 0)

    def judge(self, name: str, draws: np.ndarray) -> str | None:
        """A warning with better settings, if the draws of `needs` exceed the present ones."""
        walls, rate, harmonics = np.quantile(draws, QUANTILE, axis=(0, 1))
        boundary = np.where(walls > self.boundary, np.ceil(10 * MARGIN * walls) / 10, self.boundary)
        advised = {
            "boundary": (self.boundary, boundary),
            "basis": (self.sines, _enough(self.sines, rate * boundary)),
            "harmonics": (self.harmonics, _enough(self.harmonics, harmonics)),
        }
        changes = [
            f"{key}={new.squeeze().tolist()}"
            for key, (old, new) in advised.items()
            if (new != old).any()
        ]
        if not changes:
            return None
        return (
            f"The basis of {name!r} cannot represent its kernel at the fitted length scale, so the "
            f"function and its scales may be biased. Fit it again with {', '.join(changes)}, or "
            "with gp.exact."
        )

    def _sines(self, kernel: kernels.Matern, x: Node) -> Expansion:
        counts, length = kernel.select(self.sines), by_column(kernel.length, x, "length")
        _require_few(math.prod(counts.tolist()))
        half = kernel.select(self.boundary * self.radius)
        angles = np.pi / 2 * ((x - kernel.select(self.centre)) / half + 1)
        orders = np.indices(counts).reshape(len(counts), -1) + 1
        sines = [pg.sin(angles[:, i, None] * order) for i, order in enumerate(orders)]
        squared = pg.square(np.pi / 2 * length / half) @ orders**2
        log_variance = kernel.log_spectrum(squared, len(counts)) + pg.sum(pg.log(length / half))
        return Expansion(functools.reduce(pg.multiply, sines), pg.exp(log_variance / 2))


def leaves(kernel: Kernel) -> Iterator[Kernel]:
    """The kernels that a sum or a product is made of."""
    if isinstance(kernel, kernels.Sum | kernels.Product):
        yield from leaves(kernel.left)
        yield from leaves(kernel.right)
    else:
        yield kernel


def _fourier_series(cycles: Node, length: Node, harmonics: int) -> Expansion:
    """exp(a cos θ - a) = Σ_j exp(-a) I_j(a) cos(j θ) over all integers j, for a = 1 / length².

    Each Bessel function is the sum over k of (a / 2)^(2k + j) / (k! (k + j)!), with enough terms
    for any length that the harmonics can represent.
    """
    _require_few(2 * harmonics + 1)
    j, k = np.arange(harmonics + 1)[:, None], np.arange(20 + harmonics**2 // 8)
    log_factorial = np.array([math.lgamma(n + 1) for n in range(len(j) + len(k))])
    terms = -(2 * k + j) * pg.log(2 * length**2) - (log_factorial[k] + log_factorial[k + j])
    amplitudes = pg.exp((pg.logsumexp(terms, 1) - length**-2) / 2)
    index = np.arange(1, 2 * harmonics + 2)  # the constant, then a cosine and a sine of each order
    order, is_sine = index // 2, (index % 2 == 1) & (index > 1)
    functions = pg.cos(2 * np.pi * (cycles[:, None] * order - is_sine / 4))
    return Expansion(functions, amplitudes[order] * np.where(order, math.sqrt(2), 1))


def _add(a: Expansion, b: Expansion) -> Expansion:
    return Expansion(*(pg.concatenate(pair, -1) for pair in zip(a, b)))


def _multiply(a: Expansion, b: Expansion) -> Expansion:
    _require_few(a.weights.size * b.weights.size)
    i, j = np.indices((a.weights.size, b.weights.size)).reshape(2, -1)
    return Expansion(a.functions[:, i] * b.functions[:, j], a.weights[i] * b.weights[j])


def _enough(count: np.ndarray, needed: np.ndarray) -> np.ndarray:
    return np.where(needed > count, np.ceil(MARGIN * needed), count).astype(int)


def _require_few(count: int) -> None:
    if count > MAX_FUNCTIONS:
        raise ValueError(
            f"A term of the kernel would have {count:,} basis functions, and the limit is "
            f"{MAX_FUNCTIONS:,}. Lower basis=, add kernels on separate columns=, or use gp.exact."
        )
