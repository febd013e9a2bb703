"""A graph of known shapes as a function that JAX can trace."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from probgraph.core.body import Body, every_node
from probgraph.core.leaves import Constant
from probgraph.core.node import Node, toposort
from probgraph.core.specialise import require_static


class Program:
    """`program(arguments, program.constants)` gives the outputs.

    Arrays of more than `embed_up_to` entries are passed in rather than compiled in, since XLA
    is slow to compile large ones, and the executable then serves for other values too.

    Attributes:
        body: The outputs as a function of (*inputs, *constants). Programs that differ only in
            `constants` have equal bodies, so it can key a cache of executables.
    """

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], embed_up_to: int = 64
    ) -> None:
        require_static(outputs)
        self.inputs, self.outputs = list(inputs), list(outputs)
        order = toposort(outputs)
        sizes = set(toposort(x for node in order for x in node.op.size_operands(node)))
        lifted = {
            node: node.op.value
            for node in order
            if isinstance(node.op, Constant)
            and node.ndim
            and node.size > embed_up_to
            and node not in sizes
        }
        self.constants = tuple(lifted.values())
        self.body = Body([*inputs, *lifted], outputs)

    @functools.cached_property
    def calls_host(self) -> bool:
        return any(node.op.calls_host for node in every_node(self.outputs))

    def __call__(self, arguments: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        return self.body.lower(*arguments, *constants)
