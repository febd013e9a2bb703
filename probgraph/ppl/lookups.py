"""Lookups such as `theta[school]` that would pick the wrong entries once labels have moved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from probgraph.core.node import Node
from probgraph.core.ops import indexing
from probgraph.distributions.derived.histories import reads
from probgraph.distributions.holders import nodes_of
from probgraph.ppl.ledger import bind, variables_of
from probgraph.ppl.model import Model
from probgraph.ppl.setting import Setting
from probgraph.ppl.variables import Data, Index, Latent, Observed, Variable


def refuse_stale(setting: Setting, variable: Variable) -> None:
    """Refuse a lookup along moved labels, if only one of array and positions follows them."""
    model = setting.model
    variables = variables_of(model, Data, Latent, Observed)
    renewed = {x.node for x in variables if x.name in setting.given or type(x) is not Data}
    graphs = (
        nodes_of(variable.distribution)
        if isinstance(variable, Latent | Observed)
        else [variable.node]
    )
    for dim in filter(setting.has_moved, sorted(setting.labelled)):
        along = {x.node for x in variables if dim in x.dims}
        indices = {x.node for x in variables if isinstance(x, Index) and x.into == dim}
        for source, positions in _lookups(model, graphs, len(model.coords[dim])):
            picks = [x.name for x in reads([positions]) if x in indices]
            if picks and (along | indices).isdisjoint(reads([source])):
                raise ValueError(
                    f"It looks up {picks[0]!r} in an array that does not have the dimension "
                    f"{dim!r}, whose labels have moved. Declare that array with dims=, or keep "
                    "the fitted labels first."
                )
            if along.intersection(reads([source])) and renewed.isdisjoint(reads([positions])):
                raise ValueError(
                    f"It picks entries of {dim!r} by position, and the labels have moved. "
                    "Pass the new positions in data=, or keep the fitted labels first."
                )


def _lookups(model: Model, graphs: Sequence[Node], length: int) -> Iterator[tuple[Node, Node]]:
    """The arrays that are read at an array of positions, along an axis of this length."""
    for node in reads(graphs):
        if isinstance(node.op, indexing.Index):
            source, key = node.inputs[0], indexing.fill(node.op.pattern, node.inputs[1:])
            axes = [x for x in key if x is not None and x is not Ellipsis]
            if any(isinstance(x, Node) and x.ndim for x in axes):
                for x, n in zip(axes, bind(model, [source])[0].shape):
                    if isinstance(x, Node) and x.ndim and n == length:
                        yield source, x
