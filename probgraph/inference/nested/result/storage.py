"""A result on disk: our own archive, and the table that other tools read."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.runtime import archive
from probgraph.core.runtime.archive import ArchiveError, PathLike
from probgraph.inference.checkpoint.schema import Nullable, Record
from probgraph.inference.nested import diagnostics
from probgraph.inference.nested.diagnostics import NestedOutcome
from probgraph.inference.nested.evidence import ABOVE_ZERO, Points
from probgraph.inference.nested.importance.estimate import ImportanceEstimate
from probgraph.inference.nested.result.variables import Arrays, ModelLayout, StoredValues, Values

KIND, VERSION = "nested sampling result", 1

# Each row is `key="field"`. The keys are the file format: changing one takes a new version.
_POINTS = Record(
    Points, position="position", log_likelihood="log_likelihood", birth="birth", run="run"
)
_SUMMARY = Record(
    dict,
    log_evidence="log_evidence",
    error="error",
    calls="calls",
    nans="nans",
    stopped="stopped",
    live_points="live_points",
    seconds="seconds",
)
_IMPORTANCE = Nullable(
    Record(
        ImportanceEstimate,
        log_evidence="log_evidence",
        error="error",
        pareto_k="pareto_k",
        ess="ess",
        draws="draws",
        failure="failure",
        lost="lost",
    )
)
# anesthetic drops a point below -1e30, and its share of the prior with it.
_LOWEST = -1e28
_OWN_COLUMNS = {"logL", "logL_birth", "nlive"}


class Parts(NamedTuple):
    """All that a `NestedResult` is made from."""

    outcome: NestedOutcome
    layout: ModelLayout
    values: Values
    seeds: Sequence[int]
    warnings: Sequence[str]


def save(path: PathLike, parts: Parts) -> None:
    """Arrays are stored by position, since a variable's name may not suit a file in a zip."""
    outcome, layout, values, seeds, warnings = parts
    groups = {
        "samples": values.samples,
        "observed": layout.observed,
        "data": layout.data,
        "coords": {dim: _storable(labels) for dim, labels in layout.coords.items()},
    }
    arrays = _POINTS.encode(outcome.points) | {"signature": values.signature}
    for group, members in groups.items():
        arrays |= {f"{group}/{i}": x for i, x in enumerate(members.values())}
    metadata = {
        "names": {group: list(members) for group, members in groups.items()},
        "dims": layout.dims,
        "periodic": list(map(bool, layout.periodic)),
        "seeds": list(seeds),
        "warnings": list(warnings),
        "outcome": _SUMMARY.encode(outcome),
        "importance": _IMPORTANCE.encode(outcome.importance),
    }
    archive.save(path, arrays, kind=KIND, version=VERSION, metadata=metadata)


def load(path: PathLike) -> Parts:
    arrays, metadata, _ = archive.load(path, kind=KIND, version=VERSION)
    try:
        return _assemble(arrays, metadata)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise ArchiveError(f"{path} is a damaged {KIND}: {error!r}") from error


def _assemble(arrays: Arrays, metadata: Mapping[str, Any]) -> Parts:
    groups = {
        group: {name: arrays[f"{group}/{i}"] for i, name in enumerate(names)}
        for group, names in metadata["names"].items()
    }
    points = _POINTS.decode(arrays)
    if len({len(x) for x in (*points, *groups["samples"].values())}) != 1:
        raise ValueError("its arrays differ in length")
    if (importance := metadata["importance"]) is not None:
        importance = {"lost": 0.0} | importance  # the first files of version 1 have no such key
    outcome = NestedOutcome(
        points=points,
        importance=_IMPORTANCE.decode(importance),
        nan_position=None,
        disagreement=diagnostics.disagreement(points),
        diagnostics=(),
        **_SUMMARY.decode(metadata["outcome"]),
    )
    layout = ModelLayout(
        groups["observed"], groups["data"], metadata["dims"], groups["coords"], metadata["periodic"]
    )
    values = StoredValues(groups["samples"], arrays["signature"])
    return Parts(outcome, layout, values, metadata["seeds"], metadata["warnings"])


def write_dead_birth(root: PathLike, columns: Arrays, points: Points) -> Path:
    """PolyChord's two files: the scalars' names, and a row of (*scalars, log L, birth) a point."""
    names = [re.sub(r"[\s*]+", "_", name.replace(", ", ",")) for name in columns]
    if clashes := [x for i, x in enumerate(names) if x in _OWN_COLUMNS or x in names[:i]]:
        raise ValueError(f"The table would have two columns {clashes[0]!r}. Pass var_names.")
    death = np.maximum(points.log_likelihood, ABOVE_ZERO)
    table = np.column_stack(
        [*columns.values(), _raise_low_contours(np.column_stack([death, points.birth]))]
    )
    path = Path(f"{root}_dead-birth.txt")
    with archive.write_atomically(path) as file:
        np.savetxt(file, table, "%.17g")
    with archive.write_atomically(f"{root}.paramnames") as file:
        file.write("".join(f"{name}\n" for name in names).encode())
    return path


def _raise_low_contours(contours: np.ndarray) -> np.ndarray:
    """The contours in the same order, with none of the finite ones far below `_LOWEST`."""
    is_low = np.isfinite(contours) & (contours < _LOWEST)
    levels, rank = np.unique(contours[is_low], return_inverse=True)
    raised = contours.copy()
    raised[is_low] = _LOWEST * (2 - rank / max(len(levels), 1))
    return raised


def _storable(labels: Any) -> np.ndarray:
    """Labels that are Python objects become numbers or dates if they can, and otherwise text."""
    array = np.asarray(labels)
    if array.dtype.kind in "OT":
        array = np.array(array.tolist())
    is_plain = array.dtype != object and array.ndim == 1
    return array if is_plain else np.array([str(label) for label in labels])
