"""Finding and replacing the nodes in a distribution, bijector or constraint, at any depth."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from probgraph.core.graph.node import Node

T = TypeVar("T")


class NodeTree:
    """An object that keeps nodes in its attributes, and can be copied onto other nodes.

    Attributes:
        _computed: The attributes that `_recompute` works out from the others.
    """

    _computed: tuple[str, ...] = ()

    def _recompute(self) -> None:
        """Set the attributes that `_computed` names."""


def tree_map(item: Any, kind: Any, change: Callable[[Any], Any], recompute: bool = True) -> Any:
    """A copy of `item` with `change(x)` for each x of the given kind that it holds."""
    inner = functools.partial(tree_map, kind=kind, change=change, recompute=recompute)
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, dict):
        return {key: inner(x) for key, x in item.items()}
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(map(inner, item))
    if not _may_hold_nodes(item):
        return item
    clone = copy.copy(item)
    for name, x in vars(item).items():
        is_cached = isinstance(getattr(type(item), name, None), functools.cached_property)
        if is_cached or name in getattr(item, "_computed", ()):
            del vars(clone)[name]
        else:
            vars(clone)[name] = inner(x)
    if recompute and isinstance(clone, NodeTree):
        clone._recompute()
    return clone


def nodes_of(item: Any) -> list[Node]:
    """The distinct nodes that `item` holds."""
    found: dict[Node, None] = {}
    tree_map(item, Node, found.setdefault, recompute=False)
    return list(found)


def replace_nodes(item: T, replacements: Mapping[Node, Node]) -> T:
    """A copy of `item` with some of the nodes that it holds replaced."""
    return tree_map(item, Node, lambda x: replacements.get(x, x))


def _may_hold_nodes(item: Any) -> bool:
    """Whether it is a distribution, a bijector or a constraint (of ours, or of a user's)."""
    is_ours = any(
        cls.__module__.startswith("probgraph.distributions.") for cls in type(item).__mro__
    )
    return is_ours and hasattr(item, "__dict__")
