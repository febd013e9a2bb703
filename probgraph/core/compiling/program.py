"""A graph of known shapes as a function that JAX can trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from probgraph.core.graph import lower
from probgraph.core.leaves import Constant
from probgraph.core.node import Node, toposort
from probgraph.core.specialise import require_static


class Program:
    """`program(arguments, program.constants)` gives the outputs.

    Constants of more than `embed_up_to` entries are passed in rather than compiled in, since XLA
    is slow to compile large ones, and the executable then serves for other values too.
    """

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], embed_up_to: int = 64
    ) -> None:
        require_static(outputs)
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._lifted = {
            node: node.op.value
            for node in toposort(outputs)
            if isinstance(node.op, Constant) and node.size > embed_up_to
        }

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return tuple(self._lifted.values())

    def __call__(self, arguments: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        values = zip([*self.inputs, *self._lifted], [*arguments, *constants], strict=True)
        return lower(self.outputs, dict(values))
