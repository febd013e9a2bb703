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

    Constants of more than `embed_up_to` entries are passed in rather than compiled in, since XLA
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
        lifted = {
            node: node.op.value
            for node in toposort(outputs)
            if isinstance(node.op, Constant) and node.size > embed_up_to
        }
        self.constants = tuple(lifted.values())
        self.body = Body([*inputs, *lifted], outputs)

    @functools.cached_property
    def calls_host(self) -> bool:
        return any(node.op.calls_host for node in every_node(self.outputs))

    def __call__(self, arguments: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        return self.body.lower(*arguments, *constants)
