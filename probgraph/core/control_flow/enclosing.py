"""The loops whose bodies are being traced. A random draw reads them to differ at each step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from probgraph.core.graph.node import Node

_indices: ContextVar[tuple[Node, ...]] = ContextVar("enclosing steps", default=())


def enclosing_steps() -> tuple[Node, ...]:
    """The step index of each loop that is being traced, outermost first."""
    return _indices.get()


@contextmanager
def at_step(index: Node) -> Iterator[None]:
    """Nodes built in this block belong to the step `index` of one more loop."""
    token = _indices.set((*_indices.get(), index))
    try:
        yield
    finally:
        _indices.reset(token)
