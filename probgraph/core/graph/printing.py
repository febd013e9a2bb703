"""Printing a graph as text, or for Graphviz."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import jax

from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Constant, as_node
from probgraph.core.graph.node import Node, Op, toposort


def dprint(graph: Any, file: TextIO | str | None = None) -> str | None:
    """Print a graph, one node on each line after its inputs, with bodies indented.

    Args:
        graph: A node, a structure of nodes, or a compiled function, whose rewritten graph is shown.
        file: Where to print. With "str", the text is returned instead.
    """
    text = "\n".join(_lines(outputs_of(graph), ""))
    if isinstance(file, str):
        if file != "str":
            raise ValueError(f"file must be an open file or 'str', not {file!r}.")
        return text
    print(text, file=file)
    return None


def to_dot(graph: Any) -> str:
    """A graph in Graphviz's language, with each body in a box. `graph` is as for `dprint`."""
    lines = _dot_lines(outputs_of(graph), "n")
    return "\n".join(["digraph {", "node [shape=box];", *lines, "}"])


@functools.singledispatch
def outputs_of(graph: Any) -> list[Node]:
    """The nodes to print for a node or a structure of nodes. `Function` registers its own."""
    return [*map(as_node, jax.tree.leaves(graph))]


def _is_number(node: Node) -> bool:
    return isinstance(node.op, Constant) and not node.ndim


def _lines(outputs: Sequence[Node], indent: str) -> Iterator[str]:
    names: dict[Node, str] = {}
    count = 0
    for node in toposort(outputs):
        if _is_number(node):
            names[node] = node.op.label
            continue
        names[node], count = f"%{count}", count + 1
        operands = f"({', '.join(names[x] for x in node.inputs)})" if node.inputs else ""
        yield f"{indent}{names[node]}: {node.type} = {_describe(node.op)}{operands}"
        for body in node.op.bodies:
            yield from _lines(body.outputs, indent + "    ")
    yield f"{indent}return {', '.join(names[x] for x in outputs)}"


def _dot_lines(outputs: Sequence[Node], prefix: str) -> Iterator[str]:
    quoted = functools.partial(json.dumps, ensure_ascii=False)
    names = {node: f"{prefix}_{i}" for i, node in enumerate(toposort(outputs))}
    returned = set(outputs)
    for node, name in names.items():
        label = quoted(f"{_describe(node.op)}\n{node.type}")
        yield f"{name} [label={label}{', peripheries=2' * (node in returned)}];"
        yield from (f"{names[x]} -> {name};" for x in node.inputs)
        for i, body in enumerate(node.op.bodies):
            yield f"subgraph cluster_{name}_{i} {{"
            yield from _dot_lines(body.outputs, f"{name}_{i}")
            yield "}"
            if body.outputs:
                yield f"{name}_{i}_{len(toposort(body.outputs)) - 1} -> {name} [style=dashed];"


def _describe(op: Op) -> str:
    """The op's label, and those of its parameters that are plain values."""
    if name := getattr(op, "name", None):
        return f"{op.label} {name!r}"
    fields = {key: getattr(op, key) for key in getattr(op, "__dataclass_fields__", ())}
    shown = [
        f"{key}={value}"
        for key, value in fields.items()
        if key not in ("type", "value") and value is not None and not isinstance(value, Body | Op)
    ]
    return op.label + (f"[{', '.join(shown)}]" if shown and "argument" not in op.label else "")
