"""A model's joint density as a function of one flat vector of free coordinates."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from probgraph import core as pg
from probgraph.core.graph import free_variables, substitute
from probgraph.core.leaves import placeholder
from probgraph.core.node import Node
from probgraph.core.rewrites.phases import optimise
from probgraph.core.types import FLOAT, Type
from probgraph.ppl.coordinates import coordinates_of
from probgraph.ppl.model import Model
from probgraph.ppl.variables import Latent, Term


class Density:
    """log p(x(u), data) + log |det dx/du|, where the position u holds every latent's coordinates.

    Attributes:
        blocks: Each latent's coordinates, in the order in which the position holds them.
        position: The leaf that stands for u.
        parents: The leaves that some block's bounds or prior depend on.
        terms: For each variable that has one, its part of the sum, given the blocks' leaves.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.blocks = [coordinates_of(latent, model) for latent in model.variables(Latent)]
        ends = [0, *itertools.accumulate(block.free.size for block in self.blocks)]
        self.position = placeholder(Type((ends[-1],), FLOAT), "position")
        self._slices = {
            block.free: pg.reshape(self.position[start:end], block.free.shape)
            for block, (start, end) in zip(self.blocks, itertools.pairwise(ends))
        }
        self._values: dict[Node, Node] = {}
        for block in self.blocks:
            (self._values[block.value],) = substitute([block.forward], self._values)

        uses = [x for block in self.blocks for x in (block.forward, *block.typical)]
        self.parents = set(free_variables(uses))

        variables = model.variables(Term)
        sums = dict(zip(variables, map(pg.sum, model.bind([x.log_prob for x in variables]))))
        for block in self.blocks:
            sums[block.latent] += block.log_det
        self.terms = dict(zip(sums, substitute(list(sums.values()), self._values)))

    def at_position(self, outputs: Sequence[Node]) -> list[Node]:
        """Bound graphs, or graphs of the blocks' leaves, as functions of the position."""
        return substitute(substitute(outputs, self._values), self._slices)

    def value_and_grad(self, terms: Sequence[Node] | None = None) -> list[Node]:
        """The sum of the terms and its gradient, as optimised graphs of the position."""
        total = functools.reduce(pg.add, self.terms.values() if terms is None else terms)
        (total,) = optimise([pg.astype(total, FLOAT)], final=False)
        # Taken block by block and joined: a gradient in the position would be a sum of scatters.
        parts = pg.grad(total, list(self._slices), disconnected_inputs="ignore")
        gradient = pg.concatenate([pg.ravel(part) for part in parts])
        return optimise(substitute([total, gradient], self._slices))
