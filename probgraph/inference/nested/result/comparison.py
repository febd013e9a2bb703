"""`compare_evidence`: Bayes factors and model probabilities."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probgraph.inference.nested.evidence import log_sum_exp
from probgraph.inference.nested.result.nested_result import NestedResult, scored_data
from probgraph.inference.results.diagnostics import problems, warn
from probgraph.inference.results.inference_data import group_arrays

if TYPE_CHECKING:
    import pandas as pd


class _Evidence(NamedTuple):
    """What a comparison needs of one result."""

    log_z: float
    error: float
    warnings: Sequence[str]
    data: np.ndarray | None  # see `scored_data`


def compare_evidence(
    results: Mapping[str, Any],
    *,
    prior: Mapping[str, float] | None = None,
    check_data: bool = True,
) -> pd.DataFrame:
    """A row for each model, the most probable first.

    The columns are `log_evidence`, `log_bayes_factor` against the first row, and the posterior
    `probability`, each followed by its standard error. The runs' errors count as independent.

    Args:
        results: For each model of the same data, by name, the result of `nested_sample`, or of
            `sample` with `sampler="tempering"`.
        prior: The models' prior probabilities, up to a common factor. The default is equal ones.
        check_data: Whether to refuse models that observe different data. Turn it off if a factor
            makes up for the difference, as the Jacobian of a transform does.
    """
    import pandas as pd

    if not isinstance(results, Mapping) or not results:
        raise TypeError(f"results must be a dict of one or more results by name, not {results!r}")
    found = {name: _evidence_of(name, result) for name, result in results.items()}
    log_z = np.array([x.log_z for x in found.values()])
    error = np.array([x.error for x in found.values()])
    log_odds = log_z + _log_prior(prior, list(results))
    if check_data:
        _require_same_data(found)
    for name, result in found.items():
        if result.warnings:
            warn(f"The evidence of {name!r} came with a warning: {result.warnings[0]}")

    best, is_own = np.argmax(log_odds), np.eye(len(log_z), dtype=bool)
    probability = np.exp(log_odds - log_sum_exp(log_odds))
    # d p[i] / d log Z[j] = p[i] (δ - p[j]), with 1 - p[i] as a sum, lest it round to zero.
    slopes = np.where(is_own, ~is_own @ probability, probability) * probability[:, None]
    table = {
        "log_evidence": log_z,
        "log_evidence_error": error,
        "log_bayes_factor": log_z - log_z[best],
        "log_bayes_factor_error": np.where(is_own[best], 0, np.hypot(error, error[best])),
        "probability": probability,
        "probability_error": np.hypot.reduce(slopes * error, axis=1),
    }
    index = pd.Index(list(results), name="model", tupleize_cols=False)
    return pd.DataFrame(table, index).iloc[np.argsort(-log_odds, kind="stable")]


def _evidence_of(name: str, result: Any) -> _Evidence:
    if isinstance(result, NestedResult):
        estimate = result.log_evidence, result.log_evidence_error
        return _Evidence(*estimate, result.warnings, scored_data(result))
    attrs = result["posterior"].attrs if hasattr(result, "posterior") else {}
    if attrs.get("sampler") != "tempering":
        kind = f"a fit by {attrs['sampler']!r}" if "sampler" in attrs else repr(result)
        raise TypeError(
            f"results[{name!r}] must be a result of nested_sample, or of sample with "
            f'sampler="tempering", not {kind}'
        )
    if "no_evidence" in attrs:
        raise ValueError(f"results[{name!r}] has no evidence. {attrs['no_evidence']}")
    scored = [x.to_numpy() for x in group_arrays(result, "observed_data").values()]
    constants = group_arrays(result, "constant_data")
    scored += [constants[x].to_numpy() for x in json.loads(attrs["imputed"])] if scored else []
    data = np.sort(np.concatenate([x[~np.isnan(x)] for x in scored])) if scored else None
    return _Evidence(attrs["log_evidence"], attrs["log_evidence_error"], problems(result), data)


def _log_prior(prior: Mapping[str, float] | None, names: list[str]) -> np.ndarray:
    if prior is None:
        return np.zeros(len(names))
    if not isinstance(prior, Mapping) or set(prior) != set(names):
        raise ValueError(f"prior must be a dict with a number for each of {names}, not {prior!r}")
    if not all(isinstance(x, Real) and 0 < float(x) < np.inf for x in prior.values()):
        raise ValueError(f"prior must hold positive numbers, not {prior!r}")
    return np.log([float(prior[name]) for name in names])


def _require_same_data(results: Mapping[str, _Evidence]) -> None:
    """Models may split and order the same data differently. One of factors alone shows none."""
    seen = {name: x.data for name, x in results.items() if x.data is not None}
    first = next(iter(seen), "")
    if others := [name for name in seen if not np.array_equal(seen[name], seen[first])]:
        raise ValueError(
            f"{first!r} and {others[0]!r} observe different data, so their evidences cannot be "
            "compared. Observe the same values in both, as with a LogNormal in place of a Normal "
            "of logarithms. If a factor makes up for the difference, pass check_data=False."
        )
