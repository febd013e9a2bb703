"""What is known of the order of the entries along an axis, and the rule by which two axes meet.

Two axes that both have an index are matched by it, or refused. An axis without one goes by
position, which is refused once the other has been reordered.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.ppl.labels import dimensions


class Axis(NamedTuple):
    """The order of the entries along one axis of an array.

    Attributes:
        source: What a message calls the array.
        length: None for a part of the labelled entries, such as a slice.
        labels: A pandas index, which may have repeats.
        rows: A table's row numbers: an index of integers with no name. They say nothing of labels.
        dim: The model's dimension that it lies along.
        name: Its name in xarray, until it is moved by hand, as by a transpose.
        is_stated: Whether the labels were given as `coords`, so that the user knows their order.
        is_movable: Whether it comes from pandas objects in a formula alone, which may be reordered.
        moved: For messages, some array along it whose entries were reordered.
        plain: For messages, some array along it that is matched by position.
    """

    source: str
    length: int | None
    labels: Any = None
    rows: Any = None
    dim: str | None = None
    name: str | None = None
    is_stated: bool = False
    is_movable: bool = False
    moved: str | None = None
    plain: str | None = None

    @classmethod
    def of_coords(cls, dim: str, labels: Any) -> Axis:
        """A dimension with stated labels. The numbers 0, 1, 2, ... only give its length."""
        axis = cls(f"the dimension {dim!r}", len(labels), dim=dim)
        if not dimensions.are_numbered(labels):
            return axis._replace(labels=labels, is_stated=True)
        return axis._replace(rows=labels) if hasattr(labels, "step") else axis  # a table's index

    @property
    def has_index(self) -> bool:
        return self.labels is not None or self.rows is not None

    @property
    def index_in_use(self) -> Any:
        return self.rows if self.labels is None else self.labels

    def reorder(self, order: np.ndarray | None) -> Axis:
        """The axis with its entries in another order."""
        if order is None:
            return self
        labels, rows = (None if x is None else x[order] for x in (self.labels, self.rows))
        return self._replace(labels=labels, rows=rows, moved=self.source)

    def part(self) -> Axis:
        """The axis of some of its entries, which go by position if they run the same way."""
        return self._replace(length=None, dim=None, is_movable=False)


Axes = tuple[Axis | None, ...]


def order_like(axis: Axis, wanted: Axis) -> np.ndarray | None:
    """The positions that put `axis` in the order of `wanted`, or None if it can stay as it is."""
    if (pair := _matching_indexes(axis, wanted)) is None:
        for a, b in (axis, wanted), (wanted, axis):
            is_shuffled = a.rows is not None and not a.rows.is_monotonic_increasing
            if is_shuffled and b.labels is not None and not b.is_stated:
                raise mismatch_error(
                    axis, wanted, "one has only row numbers, which are out of order"
                )
        return None
    stated = axis.is_stated + wanted.is_stated if axis.dim != wanted.dim else 0
    if pair[0] is pair[1] or stated == 2:  # the labels of two dimensions need not be related
        return None
    ours, theirs = dimensions.comparable_indexes(*pair)
    if ours.equals(theirs):
        return None
    if axis.length is None or wanted.length is None:
        _require_same_direction(ours, theirs, axis, wanted)
        return None
    order = ours.get_indexer(theirs) if ours.is_unique else np.full(len(theirs), -1)
    if len(ours) == len(theirs) and theirs.is_unique and (order >= 0).all():
        if (order == np.arange(len(order))).all():
            return None
        # Beside labels, row numbers in another order may as well be those of another table.
        is_unsure = pair[1] is wanted.rows or dimensions.are_numbered(ours)
        if pair[0] is axis.rows and wanted.labels is not None and is_unsure:
            raise mismatch_error(axis, wanted, "its row numbers are in another order")
        return order
    if stated and not ours.isin(theirs).any():
        return None  # such as the coefficients' own names, beside a table's columns
    raise mismatch_error(axis, wanted, _difference(ours, theirs))


def require_same_places(named: Iterable[tuple[Axis | None, int]]) -> None:
    """Refuse axes that xarray would match by name, and that stand at different places."""
    places: dict[str, int] = {}
    for axis, place in named:
        if axis and axis.name and places.setdefault(axis.name, place) != place:
            raise ValueError(
                f"The xarray dimension {axis.name!r} stands at different axes in arrays that "
                "meet. Line them up with xarray's transpose or broadcast_like."
            )


def require_plain_lookup(source: Axis) -> None:
    """Refuse to look up by a column where pandas, which goes by label, would pick other entries."""
    labels = None if source.is_stated else source.labels
    if labels is not None and labels.dtype.kind in "iu" and (labels[1:] < labels[:-1]).any():
        raise ValueError(
            f"The labels of {source.source} are numbers that are out of order, and a lookup by a "
            "column goes by position. Use .sort_index(), or declare the column with Model.index."
        )


def have_same_entries(axis: Axis, other: Axis) -> bool:
    """Whether their indexes differ at most in order."""
    pair = _matching_indexes(axis, other)
    return pair is not None and dimensions.are_same_set(*pair)


def join(first: Axis, second: Axis) -> Axis:
    """The axis of a result, from those of two operands that are in the same order."""
    plain = first.plain or second.plain
    if first.has_index and second.has_index and _matching_indexes(second, first) is None:
        plain = plain or (first if first.labels is None else second).source
    if (moved := first.moved or second.moved) and plain:
        raise ValueError(
            f"The entries of {moved} were reordered to match by label, and {plain} has no such "
            "labels, so its order is unknown. Give it an index too, or put the tables in one "
            "order first."
        )
    source = (second if second.has_index and not first.has_index else first).source
    return fill_in(first, second)._replace(
        source=source, is_movable=first.is_movable and second.is_movable, moved=moved, plain=plain
    )


def fill_in(first: Axis, second: Axis) -> Axis:
    """`first`, with what only `second` knows of the entries."""
    if (first.length is None) != (second.length is None):  # a part's labels are not its own
        is_kept = first.has_index and (first.length is not None or not second.has_index)
        return first if is_kept else second
    labelled = second if first.labels is None else first
    rows = second.rows if first.rows is None else first.rows
    return first._replace(
        labels=labelled.labels,
        is_stated=labelled.is_stated,
        rows=rows,
        dim=first.dim or second.dim,
        name=first.name or second.name,
    )


def concatenate(pieces: Sequence[Axis]) -> Axis | None:
    """The axis of entries that are taken from each of the pieces in turn, if it has an order."""
    indexed = [x for x in pieces if x.has_index] or pieces
    if len(indexed) == 1:
        return indexed[0].part()
    for field in "labels", "rows":
        indexes = [getattr(x, field) for x in indexed]
        is_alike = all(x is not None and x.dtype == indexes[0].dtype for x in indexes)
        if indexes and is_alike and (whole := _join_indexes(indexes)).is_unique:
            return Axis(f"a concatenation with {indexed[0].source}", None, **{field: whole})
    return None


def _join_indexes(indexes: Sequence[Any]) -> Any:
    import pandas as pd

    first, *rest = map(pd.Index, indexes)  # the labels in `coords` may be plain arrays
    return first.append(rest)


def are_comparable(axis: Axis, other: Axis) -> bool:
    return _matching_indexes(axis, other) is not None


def mismatch_error(axis: Axis, wanted: Axis, problem: str) -> ValueError:
    return ValueError(
        f"The labels of {axis.source} are not those of {wanted.source}: {problem}. Give both the "
        "same index in the same order, or pass .to_numpy() to go by position."
    )


def _matching_indexes(axis: Axis, other: Axis) -> tuple[Any, Any] | None:
    """The two indexes by which the axes are matched, if they have such."""
    if axis.labels is not None and other.labels is not None:
        return axis.labels, other.labels
    if axis.rows is not None and other.rows is not None:
        return axis.rows, other.rows
    pairs = (axis.labels, _numbers(other, axis)), (_numbers(axis, other), other.labels)
    for pair in pairs:  # numbers may be labels without a name
        are_numbers = all(x is not None and x.dtype.kind in "iu" for x in pair)
        if are_numbers and (dimensions.are_same_set(*pair) or _is_shifted(*pair)):
            return pair
    return None


def _is_shifted(first: Any, second: Any) -> bool:
    """Whether they are runs that overlap, such as two spans of years. Row numbers start near 0."""
    if len(first) != len(second) or not len(first) or min(first[0], second[0]) < len(first):
        return False
    are_runs = all((np.diff(x) == 1).all() for x in (first, second))
    return are_runs and abs(int(first[0]) - int(second[0])) < len(first)


def _numbers(axis: Axis, other: Axis) -> Any:
    """Its row numbers, or beside a table's labels the numbers of a dimension that has no index."""
    is_numbered = axis.dim is not None and not axis.has_index and not other.is_stated
    return np.arange(axis.length or 0) if is_numbered else axis.rows


def _require_same_direction(ours: Any, theirs: Any, axis: Axis, wanted: Axis) -> None:
    """Slices go by position, as lags must, if the labels that they share run the same way."""
    short, long = sorted([ours[ours.isin(theirs)], theirs[theirs.isin(ours)]], key=len)
    remaining = iter(long)
    if not (short.equals(long) or all(label in remaining for label in short)):
        raise mismatch_error(axis, wanted, "they are in another order")


def _difference(ours: Any, theirs: Any) -> str:
    if not ours.is_unique:
        return f"it has {ours[ours.duplicated()].tolist()[0]!r} more than once"
    if len(absent := theirs[~theirs.isin(ours)]):
        return f"it lacks {absent.tolist()[0]!r}"
    if len(extra := ours[~ours.isin(theirs)]):
        return f"it also has {extra.tolist()[0]!r}"
    return f"it has {theirs[theirs.duplicated()].tolist()[0]!r} only once"
