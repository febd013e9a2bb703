"""NaN where a model is undefined. A density would pass that off as minus infinity, unreported."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from probgraph import core as pg
from probgraph.core.graph import free_variables
from probgraph.core.node import Node
from probgraph.core.ops.elementwise import SELECT
from probgraph.core.ops.indexing import Index
from probgraph.distributions import Distribution
from probgraph.distributions.base.distribution import requirements_of
from probgraph.distributions.base.requirements import Requirement
from probgraph.ppl.ledger import bind
from probgraph.ppl.model import Model
from probgraph.ppl.proper import parts_of
from probgraph.ppl.variables import Observed

_KEEP_NAN = pg.add, pg.subtract, pg.multiply, pg.divide, pg.exp, pg.log, pg.sqrt


def invalid_prior(prior: Distribution, summed: frozenset[Node] = frozenset()) -> Node:
    """NaN or 0. Invalid parameters take mass from the joint prior, so the evidence loses it too."""
    fault = pg.constant(0.0)
    for holds, _, _ in _requirements(prior):
        if not holds.is_constant and summed.isdisjoint(free_variables([holds])):
            fault = pg.where(pg.all(holds), fault, math.nan)
    return fault


def undefined_parameters(
    model: Model, observed: Iterable[Observed], summed: frozenset[Node]
) -> list[Node]:
    """Arrays that are NaN where a parameter is, and otherwise 0. They use no `summed` value."""
    operands = [
        x
        for each in observed
        for r in _requirements(each.distribution)
        for x in r.operands.values()
    ]
    watched = (part for x in bind(model, operands) for part in _chosen_from(x, summed))
    return [
        pg.where(pg.isnan(x), math.nan, 0.0)
        for x in dict.fromkeys(watched)
        if x.inputs and not x.is_constant and x.type.is_inexact
    ]


def _requirements(distribution: Distribution) -> list[Requirement]:
    return [each for part in parts_of(distribution) for each in requirements_of(part)]


def _chosen_from(node: Node, summed: frozenset[Node]) -> Iterator[Node]:
    """The parts of a parameter that pass their NaN to it, for some choice of the summed latents."""
    waiting, seen = [node], set()
    while waiting:
        if (x := waiting.pop()) in seen:
            continue
        seen.add(x)
        if summed.isdisjoint(free_variables([x])):
            yield x
        elif x.op in _KEEP_NAN:
            waiting += x.inputs
        elif isinstance(x.op, Index):
            waiting.append(x.inputs[0])
        elif x.op is SELECT and summed.issuperset(free_variables(x.inputs[:1])):
            waiting += x.inputs[1:]
