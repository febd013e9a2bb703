"""A model's variables in the form in which a prediction reads them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from probgraph import core as pg
from probgraph.core.graph import free_variables, substitute, transform
from probgraph.core.leaves import SharedVariable
from probgraph.core.loops.op import Loop
from probgraph.core.node import Node
from probgraph.core.ops.noise import KeyState
from probgraph.core.rewrites.loop_motion import hoist_loop_invariants
from probgraph.core.types import ShapeError
from probgraph.distributions.base.tree import nodes_of, rebuilt
from probgraph.ppl import checks
from probgraph.ppl.ledger import Ledger, context_of, gap_latents, simulation_forms, variables_of
from probgraph.ppl.variables import Data, Deterministic, Latent, Observed, Variable, formulas_of


def drawn_or_given(model: Ledger) -> list[Variable]:
    """Its data, latents, observed variables and deterministics. Gaps belong to their variables."""
    gaps, kinds = gap_latents(model), (Data, Latent, Observed, Deterministic)
    return [x for x in variables_of(model, *kinds) if x not in gaps]


def for_simulation(model: Ledger) -> list[Variable]:
    """Those, in their simulation forms, with shared values as constants and statistics in sight."""
    variables = drawn_or_given(model)
    old = [node for x in variables for node in formulas_of(x)]
    new = substitute(old, simulation_forms(model))
    leaves = [x for x in free_variables(new) if not isinstance(x.op, KeyState)]
    shared: dict[Node, Node] = {
        x: pg.constant(x.get_value()) for x in leaves if isinstance(x, SharedVariable)
    }
    new = transform(substitute(new, shared), lambda _, node: _hoisted(node))
    changes = {x: y for x, y in zip(old, new) if x is not y}

    def change(holder: Any) -> Any:
        return holder if changes.keys().isdisjoint(nodes_of(holder)) else rebuilt(holder, changes)

    return [_with_formulas(x, change) for x in variables]


def safe_for(model: Ledger, x: Variable, values: Mapping[Node, Node]) -> Variable:
    """A variable whose formulas these data neither overflow nor look up a missing code by."""
    try:
        with checks.about(x.label):
            return _with_formulas(x, context_of(model)._replace(values=values, safe={}).checked)
    except (ShapeError, IndexError):  # it has arrays of the fitted length, which grow only later
        return x


def _hoisted(node: Node) -> Node:
    """A scan, with what its steps share, such as a mean of the data, computed before it."""
    is_scan = isinstance(node.op, Loop) and not node.op.stops
    return node if not is_scan or (new := hoist_loop_invariants.apply(node)) is None else new


def _with_formulas(x: Variable, change: Callable[[Any], Any]) -> Variable:
    names = ["node"] if isinstance(x, Deterministic) else ["distribution", "restriction"]
    old = {name: getattr(x, name) for name in names if hasattr(x, name)}
    new = {name: change(holder) for name, holder in old.items()}
    return x if all(new[name] is old[name] for name in old) else dataclasses.replace(x, **new)
