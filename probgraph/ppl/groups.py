"""Group labels, such as each row's county, and their positions along a dimension."""

from __future__ import annotations

from collections.abc import Sequence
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
            f"{array[is_unknown][0]!r}{checks.place(is_unknown)} is not among its categories, "
            f"which are {categories.tolist()}."
        )
    return checks.as_numbers(np.where(gaps, np.nan, codes) if gaps.any() else codes)


def located(members: np.ndarray, dim: str, labels: Any, advice: str) -> np.ndarray:
    """The position of each member among the labels of `dim`."""
    import pandas as pd

    flat = dimensions.simplified(pd.Index(members.ravel()))
    places = dimensions.positions(labels, flat)
    if (is_unknown := places < 0).any():
        shown = np.array2string(np.asarray(labels), threshold=6, separator=", ")
        raise ValueError(
            f"The label {flat[is_unknown].tolist()[0]!r}"
            f"{checks.place(is_unknown.reshape(members.shape))} is not among those of {dim!r}, "
            f"which are {shown}. {advice}"
        )
    return checks.as_numbers(places.reshape(members.shape).astype(INT))
