"""Building a block, unless it turns out to cost too much or to lose its digits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import toposort
from probgraph.core.graph.traversal import dependents
from probgraph.ppl.density.gaussian.approximation import Approximation
from probgraph.ppl.density.gaussian.block import GaussianBlock, IntegratedBlock, WhitenedBlock
from probgraph.ppl.density.gaussian.costs import TooCostlyError
from probgraph.ppl.density.gaussian.degrees import Degrees, predictors_in
from probgraph.ppl.density.gaussian.forms import OFFSET, Atoms, stack_forms
from probgraph.ppl.density.gaussian.linearise import Lineariser
from probgraph.ppl.density.gaussian.ordering import order_columns
from probgraph.ppl.density.gaussian.planning import Attempt
from probgraph.ppl.density.gaussian.quadratic import Quadratic
from probgraph.ppl.density.gaussian.variables import Variable, Variables


def build_block(
    members: Sequence[Variable],
    variables: Variables,
    degrees: Degrees,
    attempt: Attempt,
    inner: Sequence[GaussianBlock],
) -> GaussianBlock:
    """The block, which must not read the `inner` ones."""
    atoms, allowance = Atoms(), attempt.allowance
    *firsts, size = itertools.accumulate((x.leaf.size for x in members), initial=0)
    starts, budget = dict(zip((x.leaf for x in members), firsts)), allowance.left
    exact = Quadratic(attempt.exact, starts, degrees, atoms, allowance) if attempt.exact else None
    pattern = [
        (np.arange(size), np.arange(size)),
        *(x[:2] for x in (exact.entries if exact else ())),
    ]
    if not attempt.approximated:
        assert exact is not None
        ordering = order_columns(*map(np.concatenate, zip(*pattern)), size, allowance)
        if (
            ordering.levels
            and budget - allowance.left > attempt.split_cost
            and not any(x.is_path for x in members)
        ):
            raise TooCostlyError("its precision matrix fills in as it is factorised")
        return IntegratedBlock(members, variables, exact, ordering)

    predictors, linearise = (
        predictors_in(attempt.approximated, degrees),
        Lineariser(starts, atoms, approximate=True),
    )
    form = stack_forms([linearise(x) for x in predictors])
    readers = dependents(toposort(atoms.nodes), (x.leaf for block in inner for x in block.members))
    is_inner = np.isin(np.abs(form.monomials), atoms.numbers_of_readers(readers)).any(axis=1)
    if (is_inner & (form.columns != OFFSET)).any():
        raise TooCostlyError(f"{inner[0].latents[0].label} scales it")
    approximation = Approximation(
        attempt.approximated, predictors, form.select(~is_inner), attempt.is_diagonal, allowance
    )
    pattern.append(
        approximation.layout.graphs(pg.zeros(approximation.layout.size), atoms, size)[0][:2]
    )
    ordering = order_columns(*map(np.concatenate, zip(*pattern)), size, allowance)
    return WhitenedBlock(members, variables, exact, approximation, atoms, ordering)
