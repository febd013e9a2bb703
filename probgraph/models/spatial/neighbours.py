"""Which areas of a map are neighbours, read from lists, pairs or a matrix."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

_USE_EDGES = "For pairs of areas, use Neighbours.from_edges(first, second, areas)."


class Neighbours:
    """The areas of a map, and which of them touch.

    An area is never its own neighbour, and a pair that is listed again counts once. If each pair
    is given from one side only, the other is filled in. A map in which only some are is refused.

    Args:
        source: A dict from each area's label to those of its neighbours; or a list with the
            positions of each area's neighbours, from 0 or from 1 and from both sides; or a square
            matrix of weights, which may be sparse, dense, or a data frame with labels.
        areas: The labels of the areas, in the order of a list or a matrix.

    Attributes:
        matrix: The symmetric weights, as a sparse array.
        areas: The labels, or None if the areas have only positions.
    """

    def __init__(self, source: Any, areas: Any = None) -> None:
        labels = None if areas is None else _as_labels(areas)
        if isinstance(source, Mapping | pd.Series):
            labels = _as_labels(source.keys()) if labels is None else labels
            pairs = [(area, x) for area, others in source.items() for x in _as_list(others)]
            first, second = (_positions(labels, [pair[i] for pair in pairs]) for i in (0, 1))
            matrix = _from_pairs(first, second, len(labels))
        elif isinstance(source, pd.DataFrame):
            labels = _as_labels(source.index) if labels is None else labels
            if set(source.columns) != set(labels) or set(source.index) != set(labels):
                raise ValueError(f"A table needs a row and a column for each area. {_USE_EDGES}")
            matrix = _from_matrix(source.loc[labels, labels].to_numpy(float))
            labels = None if isinstance(labels, pd.RangeIndex) and areas is None else labels
        elif sparse.issparse(source) or all(len(_as_list(x)) == len(source) for x in source):
            matrix = _from_matrix(source)
        else:
            matrix = _from_lists([_as_list(x) for x in source])
        if labels is not None and len(labels) != matrix.shape[0]:
            raise ValueError(f"There are {matrix.shape[0]} areas, but {len(labels)} labels.")
        self.areas: pd.Index | None = labels
        self.matrix: sparse.csr_array = _symmetric(matrix, labels)

    @classmethod
    def from_edges(cls, first: Any, second: Any, areas: Any) -> Neighbours:
        """The map in which `first[k]` and `second[k]` touch. A pair's order does not matter.

        Args:
            first: One area of each pair.
            second: The other.
            areas: The labels of all the areas, islands included. Or their number, if the pairs
                hold positions, from 0 or from 1.
        """
        if len(first) != len(second):
            raise ValueError(f"first has {len(first)} entries, but second has {len(second)}.")
        if isinstance(areas, Integral):
            ends, count, labels = _as_integers([*first, *second]), int(areas), None
            if (0 in ends) == (count in ends):
                raise ValueError(
                    f"The pairs hold {'both' if 0 in ends else 'neither'} of 0 and {count}, so it "
                    f"is unclear how they number the {count} areas. Give their numbers, as in "
                    f"areas=range({count}) or areas=range(1, {count + 1})."
                )
            ends = _positions(pd.RangeIndex(count) + int(count in ends), ends)
        else:
            labels = _as_labels(areas)
            ends, count = _positions(labels, [*first, *second]), len(labels)
        return cls(_from_pairs(ends, np.roll(ends, len(first)), count), labels)

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __repr__(self) -> str:
        islands = np.count_nonzero(self.matrix.sum(1) == 0)
        return f"<Neighbours: {len(self)} areas, {self.matrix.nnz // 2} pairs, {islands} islands>"


def in_order(neighbours: Neighbours, labels: Any, dim: str) -> Neighbours:
    """The same map, with its areas in the order of a dimension's labels."""
    if len(labels) != len(neighbours):
        raise ValueError(f"The map has {len(neighbours)} areas, but {dim!r} has {len(labels)}.")
    if neighbours.areas is None:
        numbers = pd.Index(labels)
        is_numbered = numbers.dtype.kind in "iu" and np.ptp(numbers) == len(numbers) - 1
        if is_numbered and not numbers.is_monotonic_increasing:
            raise ValueError(
                f"{dim!r} is numbered out of order, so the map's positions could mean its numbers "
                "or its order. Sort the table, or label the map with Neighbours(..., areas=)."
            )
        return neighbours
    order = neighbours.areas.get_indexer(labels)
    if (order < 0).any():
        raise ValueError(
            f"{dim!r} has the label {pd.Index(labels)[order < 0].tolist()[0]!r}, which is not an "
            f"area of the map. Index the table by area, or give Model(coords={{{dim!r}: ...}})."
        )
    return Neighbours(neighbours.matrix[order][:, order], labels)


def _as_list(others: Any) -> list[Any]:
    if isinstance(others, str) or not np.iterable(others):
        raise TypeError(f"Each area needs a list of its neighbours, not {others!r}.")
    return list(others)


def _as_labels(areas: Any) -> pd.Index:
    labels = areas if isinstance(areas, pd.Index) else pd.Index(list(areas), tupleize_cols=False)
    if labels.has_duplicates:
        raise ValueError(f"The area {labels[labels.duplicated()].tolist()[0]!r} comes twice.")
    return labels


def _as_integers(positions: list[Any]) -> np.ndarray:
    array = np.asarray(positions)
    if array.dtype.kind not in "iuf" or not np.all(np.isfinite(array) & (array == array.round())):
        raise ValueError(
            "Areas are given by position, so they must be whole numbers. For labels, use a dict, "
            "or Neighbours.from_edges with the labels as areas."
        )
    return array.astype(int)


def _positions(labels: pd.Index, members: Any) -> np.ndarray:
    members = pd.Index(members, tupleize_cols=False)
    if ((found := labels.get_indexer(members)) < 0).any():
        raise ValueError(f"{members[found < 0].tolist()[0]!r} is not one of the map's areas.")
    return found


def _from_pairs(first: np.ndarray, second: np.ndarray, count: int) -> sparse.csr_array:
    ones = np.ones(len(first), bool)  # so that repeats add up to 1
    return sparse.csr_array((ones, (first, second)), shape=(count, count)).astype(float)


def _from_lists(lists: list[list[Any]]) -> sparse.csr_array:
    """Only one of the two numberings can make lists that hold any pair symmetric."""
    count, listed = len(lists), _as_integers([x for each in lists for x in each])
    owners = np.repeat(np.arange(count), [len(x) for x in lists])
    fault = f"they run from {listed.min(initial=count)} to {listed.max(initial=0)}"
    for base in 1, 0:
        if np.all((listed >= base) & (listed < count + base)):
            matrix = _from_pairs(owners, listed - base, count)
            if not len((unanswered := (matrix > matrix.T).nonzero())[0]):
                return matrix
            i, j = (int(x[0]) + base for x in unanswered)
            fault = f"counting from {base}, area {i} lists {j}, which does not list it"
    raise ValueError(f"The lists of {count} areas' neighbours do not agree: {fault}. {_USE_EDGES}")


def _from_matrix(source: Any) -> sparse.csr_array:
    entries = sparse.coo_array(source if sparse.issparse(source) else np.asarray(source, float))
    if entries.ndim != 2 or entries.shape[0] != entries.shape[1]:
        raise ValueError(f"The matrix must be square, not of shape {entries.shape}. {_USE_EDGES}")
    if not np.all(np.isfinite(entries.data) & (entries.data >= 0)):
        raise ValueError("The weights of neighbours must be finite, and none may be negative.")
    if (matrix := entries.tocsr()).nnz < entries.nnz and entries.dtype != bool:
        raise ValueError(
            "The matrix stores a pair more than once. Pass matrix.tocsr() to add up its weights, "
            "or matrix > 0 to count it once."
        )
    return matrix.astype(float)


def _symmetric(matrix: sparse.csr_array, labels: pd.Index | None) -> sparse.csr_array:
    """The weights with no diagonal, and with each pair from both sides."""
    matrix = sparse.csr_array(sparse.triu(matrix, 1) + sparse.tril(matrix, -1))
    if not matrix.count_nonzero():
        raise ValueError("No two areas of the map are neighbours.")
    if not matrix.multiply(matrix.T).count_nonzero():
        return matrix + matrix.T
    rows, columns = (matrix > (1 + 1e-6) * matrix.T).nonzero()
    if len(rows):
        i, j, names = rows[0], columns[0], range(matrix.shape[0]) if labels is None else [*labels]
        raise ValueError(
            f"Neighbours must be mutual, but {names[i]!r} gives {names[j]!r} the weight "
            f"{matrix[i, j]:g} and gets {matrix[j, i]:g} from it. To count each pair that either "
            "side names, use Neighbours.from_edges, or the matrix (W + W.T) > 0."
        )
    return (matrix + matrix.T) / 2
