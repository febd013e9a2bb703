"""Batches from arrays in memory. Each is a function of the step, so a run can resume anywhere."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, cast

import jax
import numpy as np

from probgraph.core.runtime import processes
from probgraph.core.runtime.arguments import require_count

Batches = Callable[[np.random.Generator, int], Any]


def epochs(data: Any, batch_size: int, *, seed: int | None = None) -> Batches:
    """Training batches that visit every row once, in a new order, before any row comes again.

    All are full: a batch that reaches the end of one epoch goes on into the next.

    Args:
        data: An array, or a tuple or dict of arrays, with a row for each example.
        batch_size: The rows in a batch.
        seed: Fixes the orders. By default the trainer's seed does.
    """
    require_count("batch_size", batch_size)
    data, count = _rows(data)

    @functools.lru_cache(maxsize=2)
    def order(root: int, epoch: int) -> np.ndarray:
        return np.random.default_rng([root, epoch]).permutation(count)

    def batch(rng: np.random.Generator, step: int) -> Any:
        # An order spans many steps, so it comes from the seed that all their generators share.
        root = cast(Any, rng.bit_generator.seed_seq).entropy if seed is None else seed
        epoch, place = np.divmod(step * batch_size + np.arange(batch_size), count)
        rows = np.concatenate([order(root, e)[place[epoch == e]] for e in np.unique(epoch)])
        return jax.tree.map(lambda x: x[rows], data)

    return batch


def in_batches(data: Any, batch_size: int) -> list[Any]:
    """Every row once and in order, for evaluation. The last batch may be shorter."""
    require_count("batch_size", batch_size)
    data, count = _rows(data)

    def batch(start: int) -> Any:
        return jax.tree.map(lambda x: x[start : start + batch_size], data)

    return [batch(start) for start in range(0, count, batch_size)]


def batch_axes(batch: Any, batch_axis: Any) -> list[int | None]:
    """For each array of a batch, the axis that runs over its examples, if it has one.

    `batch_axis` has the batch's nesting, or stops short of it. An array with too few axes has none,
    but an axis after the first must be found in some array that it is given for.
    """
    axes: list[int | None] = []

    def note(axis: Any, part: Any) -> None:
        ranks = [x.ndim for x in jax.tree.leaves(part)]
        if axis is not None:
            if isinstance(axis, bool) or not isinstance(axis, Integral) or (axis := int(axis)) < 0:
                raise ValueError(f"{axis!r} is not None or a whole number of at least 0")
            if axis and ranks and axis >= max(ranks):
                raise ValueError(f"no array that it is for has an axis {axis}")
        axes.extend(None if axis is None or axis >= rank else axis for rank in ranks)

    try:
        jax.tree.map(note, batch_axis, batch, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(f"batch_axis={batch_axis!r} does not fit the batch: {error}") from None
    return axes


def _rows(data: Any) -> tuple[Any, int]:
    data = as_arrays(data, "data")
    shapes = {name: x.shape for name, x in named_leaves(data, "data").items()}
    counts = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"The arrays need equally many rows, and at least one, but their shapes are {shapes}. "
            "A list is taken as several arrays: make a list of numbers an array."
        )
    return data, counts.pop()


# Nested dicts, lists and tuples of arrays, whose leaves have names like "params/w"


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


def broadcast_tree(tree: Any, root: str) -> Any:
    """Among several processes, the leader's values for a tree that has one form in all."""
    if not processes.are_several():
        return tree
    own = named_leaves(tree, root)
    processes.require_same(**{name: _type(x) for name, x in own.items()})
    return jax.tree.unflatten(jax.tree.structure(tree), processes.broadcast_arrays(own).values())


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
