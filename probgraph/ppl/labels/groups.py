"""Group labels, such as each row's county, and their positions along a dimension."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import Constant, LabelledConstant
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import known_value, substitute
from probgraph.core.graph.types import INT
from probgraph.core.primitives import indexing
from probgraph.core.primitives.elementwise import SELECT
from probgraph.core.primitives.pointwise import Elementwise, Kind
from probgraph.ppl import checks
from probgraph.ppl.labels import dimensions


def as_label_array(value: Any) -> np.ndarray:
    """An array of labels, with none missing."""
    import pandas as pd

    # NumPy would make text of the numbers and the NaNs in a list that has any.
    array = np.asarray(value, object if isinstance(value, list | tuple) else None)
    gaps = np.asarray(pd.isna(array) | (value.mask if np.ma.is_masked(value) else False))
    if gaps.any():
        raise ValueError(
            f"The label{checks.where(gaps)} is missing. Drop such rows, or give them a label."
        )
    return array


def levels(dim: str, value: Any) -> Any:
    """Labels for a new dimension: a categorical's categories, or else the distinct ones, sorted."""
    import pandas as pd

    declared = getattr(getattr(value, "dtype", None), "categories", None)
    found = (
        pd.Categorical(as_label_array(value).ravel()).categories if declared is None else declared
    )
    return dimensions.as_labels(dim, found)


def ordered_categories(value: Any) -> Any:
    """The categories of an ordered categorical, or of a table of like ones, and otherwise None."""
    is_table = hasattr(value, "columns")
    dtypes: list[Any] = list(value.dtypes) if is_table else [getattr(value, "dtype", None)]
    is_ordered = all(getattr(x, "ordered", False) and x == dtypes[0] for x in dtypes)
    return dtypes[0].categories if dtypes and is_ordered else None


def are_coded(categories: Any, ends: Sequence[np.ndarray | None]) -> bool:
    """Whether an outcome between these ends is the categories' codes, and not their own values."""
    if len(ends) == 2 and all(np.all(x == n) for x, n in zip(ends, (0, len(categories) - 1))):
        return True
    if categories.dtype.kind in "biuf":
        return False
    raise ValueError(
        f"It has {len(categories)} ordered categories, so it needs a distribution over 0 to "
        f"{len(categories) - 1}, such as OrderedLogistic with {len(categories) - 1} cutpoints."
    )


def as_codes(categories: Any, value: Any) -> np.ndarray:
    """The position of each entry among the categories, with NaN for a gap."""
    import pandas as pd

    array = np.asarray(value, object)
    codes, gaps = categories.get_indexer(array.ravel()).reshape(array.shape), pd.isna(array)
    if (is_unknown := (codes < 0) & ~gaps).any():
        raise ValueError(
            f"{array[is_unknown][0]!r}{checks.where(is_unknown)} is not among its categories, "
            f"which are {categories.tolist()}."
        )
    return checks.as_numbers(np.where(gaps, np.nan, codes) if gaps.any() else codes)


def locate(members: np.ndarray, dim: str, labels: Any, advice: str) -> np.ndarray:
    """The position of each member among the labels of `dim`."""
    import pandas as pd

    flat = dimensions.simplify_index(pd.Index(members.ravel()))
    places = dimensions.positions(labels, flat)
    if (is_unknown := places < 0).any():
        shown = np.array2string(np.asarray(labels), threshold=6, separator=", ")
        raise ValueError(
            f"The label {flat[is_unknown].tolist()[0]!r}"
            f"{checks.where(is_unknown.reshape(members.shape))} is not among those of {dim!r}, "
            f"which are {shown}. {advice}"
        )
    return checks.as_numbers(places.reshape(members.shape).astype(INT))


def refuse_missing_codes(outputs: Sequence[Node], values: Mapping[Node, Node]) -> None:
    """Refuse a lookup by category codes in which -1 marks a missing group. `values` has the data.

    As a position, -1 is the last group. Positions that are computed, such as `t - 1`, or written
    out, such as `x[-1]` and `x[[0, -1]]`, count from the end as in NumPy.
    """
    order = toposort(outputs)
    columns = {x: repr(x.name) for x in order if x in values and _has_gaps(values[x])}
    columns |= {x: "a column" for x in order if _may_be_codes(x) and _has_gaps(x)}
    if columns:
        _check_lookups(outputs, values, columns)


def _may_be_codes(node: Node) -> bool:
    """Whether a constant looks like category codes.

    A categorical's have a small dtype. Those of `pd.factorize` differ from `arange(n) - 1` and
    `[0, -1]` by repeats, or a -1 inside.
    """
    op = node.op
    if not isinstance(op, Constant):
        return False
    if isinstance(op, LabelledConstant) or node.dtype in (np.int8, np.int16):
        return True
    has_gap = node.dtype.kind == "i" and node.ndim == 1 and op.value.min(initial=0) == -1
    return has_gap and (-1 in op.value[1:-1] or 1 < len(np.unique(op.value)) < len(op.value))


def _has_gaps(node: Node) -> bool:
    """Whether codes mark a missing group. All-negative ones, as -3, -2, -1, count from the end."""
    if not node.ndim or (value := known_value(node)) is None or value.dtype.kind not in "if":
        return False
    return bool((value < 0).any() and (value.max() >= 0 or value.min() == -1))


def _check_lookups(
    outputs: Sequence[Node], values: Mapping[Node, Node], columns: dict[Node, str]
) -> None:
    def known(node: Node) -> np.ndarray | None:
        return known_value(substitute([node], values)[0])

    wrong: dict[Node, np.ndarray] = {}  # the entries that come from a missing code
    culprit, tested = "", set()
    order = toposort(outputs)
    for node in order:
        op = node.op
        if node.inputs and node.inputs[0] in columns and op.moves_entries:
            columns[node] = columns[node.inputs[0]]
        if isinstance(op, Elementwise) and op.kind is Kind.TEST:
            tested |= {columns[x] for x in node.inputs if x in columns}
    for node in order:
        op = node.op
        for body in op.bodies:
            pairs = zip(reversed(body.arguments), reversed(node.inputs))
            if inner := {x: columns[outer] for x, outer in pairs if outer in columns}:
                _check_lookups(body.outputs, {}, inner)
        if not wrong.keys().isdisjoint(node.inputs) and not isinstance(op, Dim):
            if not isinstance(op, Elementwise):
                raise _refusal(culprit)
            if (left := _unmasked_entries(node, wrong, known)).any():
                wrong[node] = left
        for positions in node.inputs[1:]:
            codes = positions.inputs[0] if isinstance(positions.op, indexing.InRange) else None
            if codes is None or codes not in columns:
                continue
            found = known(codes)  # in a loop, each step has its own
            if columns[codes] in tested if found is None else (found >= 0).all():
                continue
            culprit = columns[codes]
            if found is None or not isinstance(op, indexing.Index):
                raise _refusal(culprit)
            key = indexing.fill(op.pattern, node.inputs[1:])
            later = node.ndim - indexing.array_axes(key).stop
            wrong[node] = wrong.get(node, False) | (found < 0)[(..., *[None] * later)]
    if not wrong.keys().isdisjoint(outputs):
        raise _refusal(culprit)


def _unmasked_entries(
    node: Node, wrong: Mapping[Node, np.ndarray], known: Callable[[Node], np.ndarray | None]
) -> np.ndarray:
    """The wrong entries of an elementwise result, less those that `where` or a zero leaves out."""
    parts = [wrong.get(x, np.False_) for x in node.inputs]
    if node.op is SELECT and (condition := known(node.inputs[0])) is not None:
        return parts[0] | np.where(condition, parts[1], parts[2])
    found = functools.reduce(np.logical_or, parts)
    if node.op is pg.multiply:
        for x in node.inputs:
            if x not in wrong and (factor := known(x)) is not None:
                found = found & (factor != 0)
    return np.asarray(found)


def _refusal(name: str) -> ValueError:
    return ValueError(
        f"It uses {name} as positions, and a negative one there, which is how pandas codes a "
        "missing category, would pick a group from the end. Drop those rows, give them a group of "
        "their own, or mask them with pg.where. To count from the end, use positions % length."
    )
