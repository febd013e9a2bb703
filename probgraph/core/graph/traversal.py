"""Walking, rebuilding and evaluating graphs, all without recursion."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import Constant
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.origin import attributed_to


class MissingInputError(ValueError):
    """A graph depends on a variable that was not passed to it."""


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """The node's op applied to other inputs."""
    if all(map(operator.is_, inputs, node.inputs)):
        return node
    with attributed_to(node.origin):
        return node.op(*inputs)


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Make all the replacements at once. What is put in is not searched again."""
    new = dict(replacements)
    for node in toposort(outputs, stop=replacements.__contains__):
        if node not in new:
            new[node] = rebuild(node, [new[x] for x in node.inputs])
    return [new[node] for node in outputs]


def transform(outputs: Sequence[Node], change: Callable[[Node, Node], Node]) -> list[Node]:
    """Rebuild a graph from its leaves up, putting `change(old, rebuilt)` for each node."""
    new: dict[Node, Node] = {}
    for node in toposort(outputs):
        new[node] = change(node, rebuild(node, [new[x] for x in node.inputs]))
    return [new[node] for node in outputs]


def free_variables(outputs: Iterable[Node]) -> list[Node]:
    """The leaves of a graph that are not constants."""
    return [node for node in toposort(outputs) if not node.inputs and not node.is_constant]


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and the nodes of a sorted graph that depend on them."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def users(order: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    """For each node of a sorted graph, those that take it as an input."""
    result: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in order:
        for x in node.inputs:
            result[x].append(node)
    return result


def lower(outputs: Sequence[Node], values: Mapping[Node, Any]) -> list[Any]:
    """Compute a graph of known shapes with JAX, given the values of its inputs."""
    return _run(outputs, values, lambda node, args: node.op.lower(node, *args))


def evaluate(outputs: Sequence[Node], values: Mapping[Node, Any]) -> list[Any]:
    """Compute a graph of known shapes op by op on the host, given the values of its inputs."""

    def step(node: Node, args: list[Any]) -> Any:
        result = node.op.evaluate(node, *args)
        return result if node.type.parts else np.asarray(result, dtype=node.dtype)

    with np.errstate(all="ignore"):
        return _run(outputs, values, step)


def known_value(node: Node) -> np.ndarray | None:
    """The node's value, if it depends on constants alone."""
    if isinstance(node.op, Constant):
        return node.op.value
    return evaluate([node], {})[0] if node.is_constant else None


def known_length(node: Node) -> int | None:
    """The value of an integer scalar, if it is known."""
    value = known_value(node)
    return None if value is None else int(value)


def _run(
    outputs: Sequence[Node], given: Mapping[Node, Any], step: Callable[[Node, list[Any]], Any]
) -> list[Any]:
    values = dict(given)
    todo = [node for node in toposort(outputs, stop=given.__contains__) if node not in given]
    uses = Counter([*outputs, *(x for node in todo for x in node.inputs)])
    for node in todo:
        values[node] = step(node, [values[x] for x in node.inputs])
        for x in node.inputs:
            uses[x] -= 1
            if not uses[x]:
                del values[x]
    return [values[node] for node in outputs]
