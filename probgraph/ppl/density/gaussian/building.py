"""Building a block, unless it turns out to cost too much."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import toposort
from probgraph.core.graph.traversal import dependents, substitute
from probgraph.ppl.density.gaussian.approximation import Approximation
from probgraph.ppl.density.gaussian.block import (
    GaussianBlock,
    IntegratedBlock,
    Parts,
    WhitenedBlock,
)
from probgraph.ppl.density.gaussian.costs import FILLS_IN, TOO_DENSE, Allowance, TooCostlyError
from probgraph.ppl.density.gaussian.degrees import Degrees, predictors_in, products_in
from probgraph.ppl.density.gaussian.factors import Storage
from probgraph.ppl.density.gaussian.forms import OFFSET, Atoms, stack_forms
from probgraph.ppl.density.gaussian.linearise import Lineariser
from probgraph.ppl.density.gaussian.ordering import order_columns
from probgraph.ppl.density.gaussian.policy import Attempt
from probgraph.ppl.density.gaussian.polynomials import Assembly, Polynomial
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
    atoms, allowance = Atoms(), Allowance(attempt.max_cost, attempt.max_steps)
    firsts = itertools.accumulate((x.leaf.size for x in members), initial=0)
    starts = dict(zip((x.leaf for x in members), firsts))
    terms = [variables.terms[x] for x in attempt.exact]
    exact = Quadratic(terms, starts, degrees, atoms, allowance, attempt.is_closed_form)

    def parts(polynomial: Polynomial) -> Parts:
        pattern = zip(polynomial.pattern(), *(x[:2] for x in exact.entries))
        i, j = map(np.concatenate, pattern)
        storage = Storage(order_columns(i, j, [x.size for x in starts], allowance))
        assembly = Assembly(polynomial, storage)
        allowance.spend(assembly.cost, TOO_DENSE)
        return Parts(members, variables, atoms, exact, storage, assembly)

    if not attempt.approximated:
        found, rests = parts(exact.polynomial), {}
        can_split = found.storage.ordering.levels and not any(x.is_path for x in members)
        if can_split and attempt.max_cost - allowance.left > attempt.max_unsplit_cost:
            raise TooCostlyError(FILLS_IN)
        if attempt.is_closed_form and not exact.linear:
            zeros = {x: pg.zeros_like(x) for x in (*starts, *products_in(terms, degrees))}
            rests = dict(zip(attempt.exact, substitute(terms, zeros)))
        return IntegratedBlock(found, rests)

    others = [variables.terms[x] for x in attempt.approximated]
    predictors = predictors_in(others, degrees)
    form = stack_forms([*map(Lineariser(starts, atoms, approximate=True), predictors)])
    readers = dependents(toposort(atoms.nodes), (x.leaf for block in inner for x in block.members))
    is_inner = np.isin(np.abs(form.monomials), atoms.numbers_of_readers(readers)).any(axis=1)
    if (is_inner & (form.columns != OFFSET)).any():
        raise TooCostlyError(f"{inner[0].latents[0].label} scales it")
    form = form.select(~is_inner)
    of_diagonal = set(toposort(variables.terms[x] for x in attempt.diagonal))
    is_diagonal = np.concatenate([np.full(x.size, x in of_diagonal) for x in predictors])
    approximation = Approximation(others, predictors, form, is_diagonal, allowance)
    return WhitenedBlock(
        parts(Polynomial.total([exact.polynomial, approximation.pattern])), approximation
    )
