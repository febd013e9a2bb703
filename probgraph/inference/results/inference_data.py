"""Results in the form that the installed ArviZ takes. Only this module asks which one that is.

ArviZ 1.x works on an `xarray.DataTree`, and its statistics can be imported without its plots.
ArviZ 0.23 has its own `InferenceData`. Either gives `idata["posterior"]["mu"]`.
"""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.imports import importing, uncollected

if TYPE_CHECKING:
    import xarray as xr

SAMPLE_DIMS = ("chain", "draw")
DATA_GROUPS = ("observed_data", "constant_data", "predictions_constant_data")  # with no draws
TAIL = 0.05  # the quantile, at either end, of the tail ESS and of the summary's interval


@functools.cache
def preload() -> None:
    """Do the slow imports now. Call it on a thread while XLA compiles."""
    with importing, uncollected():
        import xarray  # noqa: F401

        if is_legacy():
            _arviz()


def to_arviz(
    groups: Mapping[str, Mapping[str, Any]],
    *,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Gather arrays into a `DataTree` (ArviZ 1.x) or an `InferenceData` (ArviZ 0.23).

    Args:
        groups: The arrays of each group, by name. Outside `DATA_GROUPS`, their first two axes are
            chain and draw. Empty groups are left out.
        dims: For a variable, the names of its own axes from the first on. The rest, and any
            given as `None`, are called `{variable}_dim_{axis}`.
        coords: The labels along a dimension. The default counts from 0.
        attrs: Plain values, set on the whole and on each group, in forms that NetCDF can store.
    """
    stored = {
        "created_at": datetime.now(UTC).isoformat(),
        "inference_library": "probgraph",
        **{key: _storable(value) for key, value in (attrs or {}).items() if value is not None},
    }
    datasets = {
        # The sampler's statistics are not the model's variables, even if they share a name.
        group: _dataset(group, arrays, {} if group == "sample_stats" else dims or {}, coords or {})
        for group, arrays in groups.items()
        if arrays
    }
    for dataset in datasets.values():
        dataset.attrs.update(stored)
    if is_legacy():
        return _arviz().InferenceData(attrs=stored, **datasets)
    with importing:
        import xarray as xr
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=stored), **datasets})


def add_group(idata: Any, group: str, arrays: Mapping[str, Any], **layout: Any) -> Any:
    """Put a group into `idata`, in place of any of that name. The options are `to_arviz`'s."""
    _set_group(idata, group, to_arviz({group: arrays}, **layout)[group])
    return idata


def set_variable(idata: Any, group: str, array: xr.DataArray) -> None:
    """Put a variable into a group of `idata`, in place of any of that name."""
    dataset = array.to_dataset().assign(group_arrays(idata, group) | {str(array.name): array})
    _set_group(idata, group, dataset.assign_attrs(idata[group].attrs if group in idata else {}))


def select_masked(array: xr.DataArray, axis: int, mask: np.ndarray, dim: str, labels: Any) -> Any:
    """The entries that a mask over the axes from `axis` on marks, along one new dimension."""
    dims = array.dims[axis : axis + mask.ndim]
    places = {old: type(array)(x, dims=dim) for old, x in zip(dims, np.nonzero(mask))}
    return array.drop_vars(dims, errors="ignore").isel(places).assign_coords({dim: labels})


def _set_group(idata: Any, group: str, dataset: Any) -> None:
    if is_legacy() and isinstance(idata, _arviz().InferenceData):
        idata.extend(_arviz().InferenceData(**{group: dataset}), join="right")
    else:
        idata[group] = dataset


def group_arrays(idata: Any, group: str) -> dict[str, xr.DataArray]:
    """The variables of a group, or none if there is no such group."""
    if not hasattr(idata, "__contains__"):
        advice = " Call its to_arviz() for equally weighted draws." * hasattr(idata, "to_arviz")
        raise TypeError(
            f"Expected draws in the form that pg.sample returns, not {idata!r}.{advice}"
        )
    return dict(idata[group].data_vars) if group in idata else {}


def superchains_of(idata: Any) -> int | None:
    """How many superchains the posterior has, unless a selection of chains left them unequal."""
    posterior = idata["posterior"]
    if not (size := posterior.attrs.get("superchain_size")):
        return None
    groups = posterior["chain"].to_numpy() // size
    lengths = np.unique(groups, return_counts=True)[1]
    is_regular = len(lengths) > 1 and np.ptp(lengths) == 0 and (np.diff(groups) >= 0).all()
    return len(lengths) if is_regular else None


def diagnostic(name: str, draws: np.ndarray) -> np.ndarray:
    """ArviZ's r_hat, ess_bulk, ess_tail, mcse_mean or mcse_sd of (scalar, chain, draw)."""
    count, chains, length = draws.shape
    if name == "r_hat" and chains == 1:  # ArviZ wants two, so compare the halves
        draws = draws[..., length % 2 :].reshape(count, 2, length // 2)
    if count == 0 or draws.shape[-1] < 4:
        return np.full(count, np.nan)
    function, method = ("rhat", "rank") if name == "r_hat" else name.split("_")
    options = {"prob": (TAIL, 1 - TAIL)} if method == "tail" else {}
    compute = functools.partial(getattr(_arviz(), function), method=method, **options)
    with np.errstate(all="ignore"):
        values = [compute(each) for each in draws] if is_legacy() else compute(draws)
    return np.asarray(values, dtype=float).reshape(count)


def entry_labels(name: str, axes: Sequence[Iterable[object]]) -> list[str]:
    """A label for each entry of a variable that has these labels along its axes."""
    if not axes:
        return [name]
    texts = [[str(label) for label in axis] for axis in axes]
    return [f"{name}[{', '.join(index)}]" for index in itertools.product(*texts)]


def as_scalars(draws: np.ndarray) -> np.ndarray:
    """(chain, draw, ...) -> (scalar, chain, draw)."""
    return np.moveaxis(draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:])), -1, 0)


def scalars(variable: xr.DataArray) -> np.ndarray:
    """The draws of a variable as (scalar, chain, draw)."""
    values = variable.transpose(..., *SAMPLE_DIMS).to_numpy().astype(float, copy=False)
    return values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:])


def labels(variable: xr.DataArray) -> list[str]:
    """A name such as `theta[Choate]` for each of `scalars(variable)`."""
    axes = [variable.get_index(dim) for dim in variable.dims if dim not in SAMPLE_DIMS]
    return entry_labels(str(variable.name), [axis.astype(str).tolist() for axis in axes])


def varies(draws: np.ndarray) -> np.ndarray:
    """Which of (scalar, chain, draw) are finite, and differ by more than rounding."""
    low, high = draws.min(axis=(1, 2)), draws.max(axis=(1, 2))
    with np.errstate(invalid="ignore"):
        return high - low > 16 * np.finfo(float).eps * np.maximum(np.abs(low), np.abs(high))


def _dataset(
    group: str,
    arrays: Mapping[str, Any],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, Any],
) -> xr.Dataset:
    with importing:
        import xarray as xr
    leading = () if group in DATA_GROUPS else SAMPLE_DIMS
    variables, indexes = {}, {}
    for name, array in arrays.items():
        array = np.asarray(array)
        names, rank = list(dims.get(name) or ()), array.ndim - len(leading)
        if rank < 0:
            raise ValueError(f"{group} {name!r} has shape {array.shape}, with no chain and draw")
        # A likelihood has no event axes, so it may have fewer than its variable.
        names = (names + [None] * rank)[:rank]
        axes = (*leading, *(dim or f"{name}_dim_{axis}" for axis, dim in enumerate(names)))
        variables[name] = (axes, array)
        for dim, length in zip(axes, array.shape):
            index = coords.get(dim, np.arange(length))
            indexes[dim] = dim, index if hasattr(index, "dtype") else list(index)
            if len(index) != length:
                raise ValueError(
                    f"{group} {name!r} has length {length} along {dim!r}, "
                    f"which has {len(index)} labels"
                )
    if clashes := sorted(variables.keys() & indexes.keys()):
        if leading:  # xarray would take the variable for the dimension's labels
            raise ValueError(f"{clashes[0]!r} names both a variable and a dimension")
        indexes = {dim: index for dim, index in indexes.items() if dim not in clashes}
    return xr.Dataset(variables, indexes, {"sample_dims": list(leading)} if leading else {})


def _storable(value: Any) -> Any:
    """NetCDF attributes have no booleans, mappings or integers beyond 64 bits."""
    if isinstance(value, bool | np.bool_):
        return int(value)
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value


@functools.cache
def is_legacy() -> bool:
    """Whether ArviZ is of the 0.x line."""
    return importlib.metadata.version("arviz").startswith("0.")


def can_reloo_tables() -> bool:
    """Whether `reloo` can refit a cell of a table. That of ArviZ 0.23 overwrites whole rows."""
    return not is_legacy()


def plotting() -> Any:
    """The module with ArviZ's plots, whose arguments differ between the two lines."""
    with importing:
        return _arviz() if is_legacy() else importlib.import_module("arviz_plots")


@functools.cache
def _arviz() -> Any:
    """The lightest object with ArviZ's `ess`, `rhat` and `mcse`."""
    if not is_legacy():
        with importing:
            from arviz_stats.base import array_stats
        return array_stats
    # On import, 0.23 announces 1.x, which cannot be installed where 0.23 is chosen.
    warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing a major refactor", FutureWarning)
    with importing:
        import arviz
    return arviz
