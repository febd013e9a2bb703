"""`summary`: a table of a posterior."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.thread_warnings import ignoring_warnings
from probgraph.inference import convergence, diagnostics, entries, mixing, results
from probgraph.inference.options import Names

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def summary(result: Any, var_names: Names | None = None) -> pd.DataFrame:
    """A row for each scalar of the posterior, with the same columns under either ArviZ.

    The diagnostics are NaN for a constant. So are ESS and MCSE if any chain never moved. If the
    run had superchains, `r_hat` is the nested R-hat.

    Args:
        result: What `sample` or any other fit returns. A `NestedResult` gives its own weighted
            table, which ends at `mcse_mean`, since it has no chains to diagnose.
        var_names: The variables to show, or entries such as "theta[Choate]". The default is all.
    """
    if hasattr(type(result), "summary"):
        return result.summary(var_names)
    import pandas as pd

    posterior = results.group_arrays(result, "posterior")
    stuck = bool(diagnostics.stuck_chains(result))
    if not posterior:
        raise ValueError("there is no posterior group to summarise")
    labels, draws = _rows(posterior, var_names)
    flat = draws.reshape(len(draws), -1)
    with ignoring_warnings(RuntimeWarning):
        low, median, high = np.quantile(flat, [results.TAIL, 0.5, 1 - results.TAIL], axis=1)
        columns = {"mean": flat.mean(axis=1), "sd": flat.std(axis=1, ddof=1)}
        if flat.shape[1] > 1:  # the rounding of a long sum would give a constant some spread
            columns["sd"][np.ptp(flat, axis=1) == 0] = 0.0
    columns |= {"q5": low, "median": median, "q95": high}
    usable, superchains = results.varies(draws), results.superchains_of(result)
    for name in ("mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat"):
        columns[name] = np.full(len(draws), np.nan)
        if name == "r_hat" and superchains:
            nested = functools.partial(convergence.nested_r_hat, superchains=superchains)
            columns[name] = mixing.of_each_scalar(nested, draws)
        elif name == "r_hat" or not stuck:
            columns[name][usable] = results.diagnostic(name, draws[usable])
    return pd.DataFrame(columns, index=labels)


def _rows(
    posterior: dict[str, xr.DataArray], var_names: Names | None
) -> tuple[list[str], np.ndarray]:
    """The labels of the scalars that are asked for, and their draws as (scalar, chain, draw)."""
    labels = {name: results.labels(x) for name, x in posterior.items()}
    picked = entries.picked(var_names, labels)
    tables = {name: results.scalars(posterior[name]) for name in dict(picked)}
    return [labels[name][i] for name, i in picked], np.stack([tables[x][i] for x, i in picked])
