"""Nested dicts, lists and tuples of arrays, whose leaves are known by names like "params/w"."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from probgraph.core.runtime import processes


def named_leaves(tree: Any, root: str) -> dict[str, Any]:
    """The leaves in JAX's order, each under its path from `root`."""
    pairs = jax.tree.leaves_with_path(tree)
    named = {
        f"{root}/{jax.tree_util.keystr(path, simple=True, separator='/')}" if path else root: leaf
        for path, leaf in pairs
    }
    if len(named) < len(pairs):
        raise ValueError(f"Two entries of {root} have the same path. Keep '/' out of their keys.")
    return named


def as_arrays(tree: Any, root: str) -> Any:
    """The tree with a NumPy array of numbers at each leaf."""
    arrays = {name: np.asarray(leaf) for name, leaf in named_leaves(tree, root).items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{name} must be an array of numbers, but its dtype is {array.dtype}.")
    return jax.tree.unflatten(jax.tree.structure(tree), arrays.values())


def leaders_tree(tree: Any, root: str) -> Any:
    """Among several processes, the leader's values for a tree that has one form in all."""
    if not processes.are_several():
        return tree
    own = named_leaves(tree, root)
    processes.require_same(**{name: _type(x) for name, x in own.items()})
    return jax.tree.unflatten(jax.tree.structure(tree), processes.leaders_arrays(own).values())


def first_difference(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """How two sets of named arrays or nodes differ in names, shapes or dtypes, if they do."""
    for name, x in expected.items():
        if name not in found:
            return f"{name} is missing"
        if (found[name].shape, found[name].dtype) != (x.shape, x.dtype):
            return f"{name} is {_type(found[name])}, where {_type(x)} is expected"
    return next((f"{name} is not expected" for name in found if name not in expected), None)


def _type(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}"
