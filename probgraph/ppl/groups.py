"""Group labels, such as each row's county, and their positions along a dimension."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph.core.types import INT
from probgraph.ppl import checks, dimensions


def as_members(value: Any) -> np.ndarray:
    """An array of labels, with none missing."""
    import pandas as pd

    # NumPy would make text of the numbers and the NaNs in a list that has any.
    array = np.asarray(value, object if isinstance(value, list | tuple) else None)
    gaps = np.asarray(pd.isna(array) | (value.mask if np.ma.is_masked(value) else False))
    if gaps.any():
        raise ValueError(
            f"The label{checks.place(gaps)} is missing. Drop such rows, or give them a label."
        )
    return array


def levels(dim: str, value: Any) -> Any:
    """Labels for a new dimension: a categorical's categories, or else the distinct ones, sorted."""
    import pandas as pd

    declared = getattr(getattr(value, "dtype", None), "categories", None)
    found = pd.Categorical(as_members(value).ravel()).categories if declared is None else declared
    return dimensions.as_labels(dim, found)


def located(members: np.ndarray, dim: str, labels: Any, advice: str) -> np.ndarray:
    """The position of each member among the labels of `dim`."""
    import pandas as pd

    flat = dimensions.storable(pd.Index(members.ravel()))
    places = dimensions.positions(labels, flat)
    if (is_unknown := places < 0).any():
        shown = np.array2string(np.asarray(labels), threshold=6, separator=", ")
        raise ValueError(
            f"The label {flat[is_unknown].tolist()[0]!r}"
            f"{checks.place(is_unknown.reshape(members.shape))} is not among those of {dim!r}, "
            f"which are {shown}. {advice}"
        )
    return checks.as_numbers(places.reshape(members.shape).astype(INT))
