"""A block x of Gaussian effects, whose log density given the rest, θ, is c' x - x' A x / 2.

With A = R R', the mode is A⁻¹ c, and x = A⁻¹ c + R⁻ᵀ z for a standard normal z. So

    log p(θ) = log p(θ, x = A⁻¹ c) - log det R + n log(2π) / 2.

The model's own density gives the first term, so an error in the mode counts only by its square.
If some terms are not Gaussian, A and c include an approximation to them, and z is sampled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.ppl.density.gaussian import factors
from probgraph.ppl.density.gaussian.approximation import Approximation
from probgraph.ppl.density.gaussian.forms import Atoms
from probgraph.ppl.density.gaussian.ordering import Ordering
from probgraph.ppl.density.gaussian.planning import INTEGRATE, WHITEN
from probgraph.ppl.density.gaussian.quadratic import Quadratic
from probgraph.ppl.density.gaussian.variables import Variable, Variables


class GaussianBlock:
    """The base of blocks. Its graphs read the values of the latents outside it.

    Attributes:
        members: Its variables, in the order in which x has them.
        error: About how far rounding may have moved log p(θ).
    """

    treatment: str
    rule: str
    log_det: Node

    def __init__(
        self,
        members: Sequence[Variable],
        variables: Variables,
        entries: Sequence[factors.Entries],
        linear: Sequence[Node],
        wide_rows: Sequence[Node],
        ordering: Ordering,
    ) -> None:
        self.members, self._variables = members, variables
        self.latents, self.size = [x.latent for x in members], sum(x.leaf.size for x in members)
        self._linear = functools.reduce(pg.add, linear)
        self._factor: factors.Factor = factors.SparseFactor(entries, ordering)
        if wide_rows:
            self._factor = factors.UpdatedFactor(self._factor, pg.concatenate(wide_rows))
        self._centre = self._factor.solve(self._linear)
        log_det = functools.reduce(pg.add, (x.log_det for x in members))
        spread = factors.diagonal_of(entries, self.size) @ pg.square(
            self._factor.solve_transposed(self._centre)
        )
        eps = np.finfo(float).eps
        self._log_widths, self.error = variables.in_values(
            [
                log_det / self.size - self._factor.log_diagonal,
                eps * self._factor.cancellation * (1 + eps * spread),
            ]
        )

    def split(self, x: Node) -> list[Node]:
        """A flat vector as an array for each member."""
        parts = pg.split(x, np.cumsum([x.leaf.size for x in self.members[:-1]]).tolist())
        return [part.reshape(member.leaf.shape) for member, part in zip(self.members, parts)]

    def _values(self, x: Node) -> dict[Node, Node]:
        """The latents' values at x, and the deviations that a small scale would otherwise lose."""
        own = dict(zip((member.leaf for member in self.members), self.split(x)))
        graphs = {member.value: member.forward for member in self.members}
        graphs |= {m.inverse: m.leaf for m in self.members if m.leaf is not m.value}
        return dict(zip(graphs, self._variables.in_values(substitute([*graphs.values()], own))))


class IntegratedBlock(GaussianBlock):
    """A block whose terms are all Gaussian, so that a sampler needs no coordinates for it."""

    treatment, rule = "Integrated out", INTEGRATE

    def __init__(
        self,
        members: Sequence[Variable],
        variables: Variables,
        exact: Quadratic,
        ordering: Ordering,
    ) -> None:
        super().__init__(members, variables, exact.entries, exact.linear, exact.wide_rows, ordering)
        self.log_det = pg.sum(self._log_widths) + self.size * math.log(2 * math.pi) / 2

    def at_mode(self) -> dict[Node, Node]:
        """The density has no slope in x there, so its gradient need not follow the mode."""
        return self._values(pg.stop_gradient(self._factor.solve_transposed(self._centre)))

    def draw(self, noise: Node) -> dict[Node, Node]:
        """A draw given the rest, from standard normal `noise`."""
        return self._values(self._factor.solve_transposed(self._centre + noise))


class WhitenedBlock(GaussianBlock):
    """A block that is sampled as z.

    Attributes:
        learnt: The leaf for what warm-up learns: a flag, and then the approximation's values.
            While the flag is 1, z is the latents' own values.
        log_widths: For each entry of z, its share of log |det d values / dz|.
    """

    treatment, rule = "Whitened", WHITEN

    def __init__(
        self,
        members: Sequence[Variable],
        variables: Variables,
        exact: Quadratic | None,
        approximation: Approximation,
        atoms: Atoms,
        order: Ordering,
    ) -> None:
        size, self.approximation = sum(x.leaf.size for x in members), approximation
        self.learnt = pg.tensor("learnt", 1 + approximation.layout.size)
        flag, each = self.learnt[0], np.arange(size)
        learnt, linear = approximation.layout.graphs(self.learnt[1:], atoms, size, 1 - flag)
        self._entries = [
            learnt,
            factors.Entries(each, each, pg.broadcast_to(flag, size)),
            *(exact.entries if exact else ()),
        ]
        self._wide_rows = exact.wide_rows if exact else []
        super().__init__(
            members,
            variables,
            self._entries,
            [linear, *(exact.linear if exact else ())],
            self._wide_rows,
            order,
        )
        self._is_as_written = flag == 1
        self.log_widths = pg.where(self._is_as_written, 0, self._log_widths)
        self.log_det = pg.sum(self.log_widths)
        self._x = pg.concatenate([pg.ravel(x.leaf) for x in members])
        approximation.prepare(self._x, atoms, variables)

    def at(self, free: Sequence[Node]) -> dict[Node, Node]:
        """The latents' values, given each one's part of z."""
        z = pg.concatenate([*map(pg.ravel, free)])
        values = self._values(self._factor.solve_transposed(self._centre + z))
        return {
            m.value: pg.where(self._is_as_written, own, values[m.value])
            for m, own in zip(self.members, free)
        }

    def coordinates(self) -> Node:
        """z, given the values of all latents."""
        pull = factors.times(self._entries, self._x) - self._linear
        pull = sum(((rows @ self._x) @ rows for rows in self._wide_rows), pull)
        written = pg.concatenate([pg.ravel(x.value) for x in self.members])
        return pg.where(
            self._is_as_written, written, *self._variables.in_values([self._factor.solve(pull)])
        )
