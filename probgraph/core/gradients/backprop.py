"""The backward pass over a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import Any

from probgraph.core.gradients.flow import Flow, total
from probgraph.core.gradients.pullback import pull_back
from probgraph.core.node import Node, toposort
from probgraph.core.ops.identity import Output, StopGradient
from probgraph.core.origin import attributed_to


def active_nodes(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The nodes of a sorted graph that can pass a gradient back to the sources."""
    active = {x for x in sources if x.type.is_inexact}
    for node in order:
        passes = node.type.is_inexact and not isinstance(node.op, StopGradient)
        if passes and not active.isdisjoint(node.inputs):
            active.add(node)
    return active


def backprop(
    seeds: Sequence[tuple[Node, Flow]],
    wrt: Sequence[Node],
    blocked: Set[Node] = frozenset(),
    settled: Set[Node] = frozenset(),
) -> list[Flow | None]:
    """The flow into each of `wrt`, or None where nothing arrives.

    Args:
        seeds: Nodes, and the flows that start from them.
        wrt: The nodes whose flows are wanted.
        blocked: Nodes that pass nothing on to their inputs.
        settled: Nodes that take their seed, and nothing from the nodes that use them.
    """
    order = toposort([node for node, _ in seeds], stop=blocked.__contains__)
    active = active_nodes(order, wrt)
    arriving: defaultdict[Node, list[Flow]] = defaultdict(list)
    parts: dict[Node, list[Flow | None]] = {}  # for the ops with several results
    found: dict[Node, Any] = {}
    for node, flow in seeds:
        arriving[node].append(flow)
    for node in reversed(order):
        if node not in active or (node not in arriving and node not in parts):
            continue
        with attributed_to(node.origin):
            found[node] = parts.pop(node) if node in parts else total(arriving.pop(node))
            wanted = [x in active and x not in settled for x in node.inputs]
            if node in blocked or not any(wanted):
                continue
            if isinstance(node.op, Output):
                (source,) = node.inputs
                empty: list[Flow | None] = [None] * len(source.type.parts)
                parts.setdefault(source, empty)[node.op.position] = found[node]
                continue
            flows = pull_back(node.op, node, found[node], wanted)
        for x, needed, part in zip(node.inputs, wanted, flows):
            if needed and part is not None:
                arriving[x].append(part)
    return [found.get(x) for x in wrt]
