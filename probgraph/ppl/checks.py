"""What can be found wrong with a declaration from the data alone, before any sampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import Constant, as_array, has_masked_entries
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import FLOAT, wide_dtype
from probgraph.distributions import Distribution, constraints
from probgraph.distributions.base.atoms import WithAtoms
from probgraph.distributions.base.distribution import requirements_of
from probgraph.distributions.base.parameters import Requirement
from probgraph.distributions.constraints import Constraint, entry_constraint

# Puts values in for some of a graph's leaves.
Bind = Callable[[Sequence[Node]], list[Node]]


@contextmanager
def about(label: str) -> Iterator[None]:
    """Errors raised in this block start by naming the variable."""
    try:
        yield
    except (ValueError, TypeError, IndexError, NotImplementedError) as error:
        prefix = f"{label[0].upper()}{label[1:]}: "
        if len(error.args) == 1 and not str(error).startswith(prefix):
            error.args = (f"{prefix}{error}",)
        raise


def as_numbers(value: Any) -> np.ndarray:
    """A read-only copy of the user's data, as booleans, int64 or float64.

    Masked entries, None and pandas' NA become NaN.
    """
    array = as_array(_fill_masked(value) if has_masked_entries(value) else value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"The values must be real numbers, but {_instead_of_numbers(value, array)}")
    dtype = wide_dtype(array.dtype)
    if array.dtype.kind == "u" and array.max(initial=0) >= np.uint64(2**63):
        if any(float(n) != n for n in array.ravel().tolist()):
            raise ValueError(
                f"Whole numbers up to {array.max()} are beyond int64, and floats would round "
                "them. Subtract a baseline, or convert them with .astype(float)."
            )
        dtype = FLOAT
    array = array.astype(dtype)
    array.flags.writeable = False
    return array


def _fill_masked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_fill_masked(x) for x in value]
    return np.ma.filled(value.astype(float), np.nan) if has_masked_entries(value) else value


def _instead_of_numbers(value: Any, array: np.ndarray) -> str:
    if array.dtype.kind in "mM":
        return "they are times. Count them in some unit, such as days from the first."
    for column, entries in value.items() if hasattr(value, "columns") else ():
        if entries.dtype.kind not in "biuf":
            return f"the column {column!r} has the dtype {entries.dtype}."
    if array.dtype.kind in "US":
        return (
            "they are text. Model.index turns labels, such as groups, into positions, and an "
            "ordinal outcome can be an ordered pandas Categorical."
        )
    return f"their dtype is {array.dtype}."


def require_distribution(candidate: object) -> None:
    if isinstance(candidate, type) and issubclass(candidate, Distribution):
        raise TypeError(f"{candidate.__name__} is a family. Call it to make a distribution.")
    if not isinstance(candidate, Distribution):
        raise TypeError(f"Expected one of probgraph.distributions, but got {candidate!r}.")


def refuse_nan(values: np.ndarray, what: str) -> None:
    if values.dtype.kind == "f" and (missing := np.isnan(values)).any():
        raise ValueError(
            f"{what} is NaN{where(missing)}. Fill it in, or declare it with Model.impute."
        )


def refuse_nan_arrays(graph: Node) -> None:
    """Refuse a gap in a predictor. A lone NaN is no predictor, but a way to reject a point."""
    for node in toposort([graph]):
        if isinstance(node.op, Constant) and node.ndim:
            refuse_nan(node.op.value, f"An array of shape {node.shape} that it depends on")


def require_valid_parameters(distribution: Distribution, bind: Bind) -> None:
    """Refuse parameters that are invalid, as far as `bind` makes them constant."""
    for holds, rule, operands in requirements_of(distribution):
        holds, *values = bind([holds, *operands.values()])
        Requirement(holds, rule, dict(zip(operands, values))).enforce(type(distribution).__name__)
    for part in distribution.parameters.values():
        if isinstance(part, Distribution):
            require_valid_parameters(part, bind)


def require_inside(value: np.ndarray, support: Constraint, bind: Bind) -> None:
    """Refuse values outside the support, as far as `bind` makes that constant. Gaps pass."""
    support = _known_part(support, bind)
    inside = known_value(bind([support.contains(value)])[0])
    if inside is not None:
        inside = inside | np.isnan(value).any(tuple(range(inside.ndim, value.ndim)))
    if inside is not None and not inside.all():
        culprit = value[tuple(np.argwhere(~inside)[0])] if inside.ndim else value
        raise ValueError(
            f"The value {culprit}{where(~inside)} is outside the support: it must be {support}."
        )


def _known_part(support: Constraint, bind: Bind) -> Constraint:
    """The support without those bounds that depend on latents."""
    if isinstance(support, WithAtoms):
        return _known_part(support.hull, bind)
    support = entry_constraint(support)
    if not isinstance(support, constraints.Interval):
        return support
    bounds = [None if bound is None else bind([bound])[0] for bound in support.bounds]
    lower, upper = (x if x is not None and x.is_constant else None for x in bounds)
    return constraints.Interval(lower, upper, support.strict, support.is_discrete)


def where(wrong: np.ndarray) -> str:
    """Where the first wrong entry is, for a message."""
    if not wrong.ndim:
        return ""
    first, others = np.argwhere(wrong)[0].tolist(), int(wrong.sum()) - 1
    index = first[0] if wrong.ndim == 1 else tuple(first)
    return f" at index {index}" + (f" (and {others} more)" if others else "")
