"""The pointwise log likelihood: the log density of each observation, given all the others."""

from __future__ import annotations

from typing import Any, NamedTuple

from probgraph.core.node import Node
from probgraph.ppl.ledger import bind, outcomes
from probgraph.ppl.missing import scored_labels
from probgraph.ppl.model import Model
from probgraph.ppl.variables import Dims


class Pointwise(NamedTuple):
    """The terms of one observed variable.

    Attributes:
        node: A bound graph of the latents.
        dims: The names of its axes.
        coords: The labels along those that the model lacks.
        is_joint: Whether the terms add up to the variable's log density given every latent.
    """

    node: Node
    dims: Dims
    coords: dict[str, Any]
    is_joint: bool


def log_likelihood_terms(model: Model, joint: bool = False) -> dict[str, Pointwise]:
    """The terms of each outcome, by name."""
    found = {}
    for x in outcomes(model):
        coords = {} if x.scored is None else {f"{x.name}_observed": scored_labels(x, model.coords)}
        found[x.name] = Pointwise(*bind(model, [x.log_prob]), (*coords,) or x.dims, coords, True)
    return found
