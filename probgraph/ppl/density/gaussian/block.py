"""A block x of Gaussian effects, whose log density given the rest, θ, is c' x - x' A x / 2 + k.

With A = R R', x = A⁻¹ c + R⁻ᵀ z for a standard normal z. So for n effects

    log p(θ) = log p(θ, x = A⁻¹ c) - log det R + n log(2π) / 2.

The model's own density gives the first term, so an error in the mode counts only by its square.
If some terms are not Gaussian, A and c include an approximation to them, and z is sampled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.ppl.density.batched import Batch
from probgraph.ppl.density.coordinates import unflatten
from probgraph.ppl.density.gaussian.approximation import Approximation
from probgraph.ppl.density.gaussian.factors import Entries, Storage, factorise
from probgraph.ppl.density.gaussian.forms import Atoms
from probgraph.ppl.density.gaussian.policy import INTEGRATE, WHITEN
from probgraph.ppl.density.gaussian.polynomials import Assembly
from probgraph.ppl.density.gaussian.quadratic import Quadratic
from probgraph.ppl.density.gaussian.variables import Variable, Variables
from probgraph.ppl.spec.variables import Term

EPS = np.finfo(float).eps


class Parts(NamedTuple):
    """What a block is made from. `members` are in the order in which x has them."""

    members: Sequence[Variable]
    variables: Variables
    atoms: Atoms
    exact: Quadratic
    storage: Storage
    assembly: Assembly


class GaussianBlock:
    """The base of blocks. Its graphs read the values of the latents outside it.

    Attributes:
        log_det: What it adds to the log density.
        error: About how far rounding may have moved that.
    """

    treatment: str
    rule: str

    def __init__(self, parts: Parts, stored: Sequence[Node], linear: Node) -> None:
        self.members, self._variables, _, exact, storage, _ = self._parts = parts
        self.latents, self.size = [x.latent for x in self.members], len(storage.order)
        self._stored = storage.add(exact.entries, stored)
        self._linear = functools.reduce(pg.add, exact.linear, linear)
        factor = factorise(self._stored, storage, exact.wide_rows, exact.anchors)
        self._factor, self._centre = factor, factor.solve(self._linear)
        self._mode = factor.solve_transposed(self._centre)
        log_det = functools.reduce(pg.add, (x.log_det for x in self.members))
        spread = storage.diagonal(self._stored) @ pg.square(self._mode)
        log_widths = log_det / self.size - factor.log_diagonal
        self.log_det, self._log_widths, cancellation, self._spread = self._variables.in_values(
            [log_det - factor.log_det, log_widths, factor.cancellation, spread]
        )
        self.error = EPS * cancellation * (1 + EPS * self._spread)

    def _values(self, x: Node) -> dict[Node, Node]:
        """The latents' values at x, and the deviations that a small scale would otherwise lose."""
        own = unflatten(x, [m.leaf for m in self.members])
        graphs = {m.value: m.forward for m in self.members}
        graphs |= {m.inverse: m.leaf for m in self.members if m.leaf is not m.value}
        return dict(zip(graphs, self._variables.in_values(substitute([*graphs.values()], own))))


class IntegratedBlock(GaussianBlock):
    """A block whose terms are all Gaussian, so that a sampler needs no coordinates for it.

    Args:
        parts: Its parts.
        rests: If its polynomial has the constant too, its terms without any of that polynomial.

    Attributes:
        terms: Those that stand in for the model's own, if any. They give the density at the mode
            as k + c' A⁻¹ c / 2, which needs no pass over the rows, but loses more digits.
    """

    treatment, rule = "Integrated out", INTEGRATE

    def __init__(self, parts: Parts, rests: Mapping[Term, Node]) -> None:
        packed = pg.constant(parts.assembly.pack(parts.exact.polynomial.values))
        stored, linear, constant = parts.assembly.graphs(packed, parts.atoms)
        super().__init__(parts, stored, linear)
        self.log_det += self.size * math.log(2 * math.pi) / 2
        self.terms = dict(zip(rests, self._variables.in_values([*rests.values()])))
        if rests:
            height, constant = self._variables.in_values(
                [self._centre @ self._centre / 2, constant]
            )
            self.log_det += constant + height
            self.error += 10 * EPS * (self._spread + pg.abs(constant))

    def at_mode(self) -> dict[Node, Node]:
        """The density has no slope in x there, so its gradient need not follow the mode."""
        return self._values(pg.stop_gradient(self._mode))

    def draw(self, noise: Node) -> dict[Node, Node]:
        """A draw given the rest, from standard normal `noise`."""
        return self._values(self._factor.solve_transposed(self._centre + noise))


class WhitenedBlock(GaussianBlock):
    """A block that is sampled as z.

    Attributes:
        learnt: The leaf for what warm-up learns: a flag, and then the polynomial's packed values.
            While the flag is 1, z is the latents' own free coordinates.
        log_widths: For each entry of z, its share of log |det d values / dz|.
    """

    treatment, rule = "Whitened", WHITEN

    def __init__(self, parts: Parts, approximation: Approximation) -> None:
        self.approximation, self.learnt = (
            approximation,
            pg.tensor("learnt", 1 + parts.assembly.size),
        )
        self._flag = flag = self.learnt[0]
        stored, linear, _ = parts.assembly.graphs(self.learnt[1:], parts.atoms, 1 - flag)
        each = np.arange(linear.size)
        identity = Entries(each, each, pg.broadcast_to(flag, each.shape))
        super().__init__(parts, parts.storage.add([identity], stored), linear)
        self.log_widths, self.log_det = (1 - flag) * self._log_widths, (1 - flag) * self.log_det
        self._x = pg.concatenate([pg.ravel(x.leaf) for x in self.members])
        approximation.prepare(self._x, parts.atoms, self._variables)

    def at(self, free: Sequence[Node]) -> dict[Node, Node]:
        """The latents' values, given each one's part of z."""
        z = pg.concatenate([*map(pg.ravel, free)])
        values = self._values(self._factor.solve_transposed(self._centre + z))
        written = {m.value: m.bijector.forward(own) for m, own in zip(self.members, free)}
        return {x: self._either(own, values[x]) for x, own in written.items()}

    def coordinates(self) -> Node:
        """z = R⁻¹ (A x - c), given the values of all latents."""
        pull = self._parts.storage.times(self._stored, self._x) - self._linear
        pull = sum(((rows @ self._x) @ rows for rows in self._parts.exact.wide_rows), pull)
        written = pg.concatenate([pg.ravel(x.bijector.inverse(x.value)) for x in self.members])
        return self._either(written, *self._variables.in_values([self._factor.solve(pull)]))

    def learn(self, draws: Batch) -> np.ndarray:
        """The value of `learnt` that suits some draws of the latents."""
        values = np.append(self._parts.exact.polynomial.values, self.approximation.fit(draws))
        return np.append(0.0, self._parts.assembly.pack(values))

    def _either(self, as_written: Node, whitened: Node) -> Node:
        return self._flag * as_written + (1 - self._flag) * whitened
