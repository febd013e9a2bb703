"""Making sure that the processes of one run were given the same model, data and settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from probgraph.core import processes
from probgraph.core.fingerprint import fingerprint
from probgraph.core.node import Node, toposort
from probgraph.inference.checkpoints import identity
from probgraph.ppl import Model
from probgraph.ppl.ledger import variables_of
from probgraph.ppl.variables import Term


def require_same_run(model: Model, settings: Mapping[str, Any]) -> None:
    """Raise `HostsError` in every process unless all are about to compute the same thing."""
    processes.require_same(**identity.plain(settings))
    terms: Sequence[Term] = variables_of(model, Term)
    graphs = {term.label: _outline([term.log_prob]) for term in terms}
    own = identity.described(model), graphs
    (described, graphs), *others = processes.everyones(own, "their models")
    for index, (other_described, other_graphs) in enumerate(others, 1):
        differences = list(identity.changes(described, other_described)) or [
            f"another model: the density of the {label} is not the same"
            for label in graphs
            if graphs[label] != other_graphs[label]
        ]
        if differences:
            raise processes.HostsError(
                "Every process must be given the same model and all of the data. Beside process "
                f"{index}, process 0 has {differences[0]}."
            )


def _outline(outputs: Sequence[Node]) -> str:
    """A digest of a graph, which holds within one release. A user's function is not read."""
    place = {node: i for i, node in enumerate(toposort(outputs))}
    steps = [
        (
            [_outline(body.outputs) for body in node.op.bodies] or fingerprint(node.op),
            type(node.op).__name__,
            [place[x] for x in node.inputs],
        )
        for node in place
    ]
    return identity.digest(repr(steps))
