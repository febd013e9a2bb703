"""Warnings, in plain words, about draws that should not be trusted."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.origin import callers_level
from probgraph.inference import entries, mixing, results

if TYPE_CHECKING:
    import xarray as xr

SATURATED_SHARE = 0.05
OMITTED = "omitted_latent_warnings"  # the attribute that has a line for each


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


def warn(*texts: str) -> None:
    """Raise a `SamplingWarning` for each text, at the user's own line."""
    for text in texts:
        warnings.warn(text, SamplingWarning, stacklevel=callers_level())


def warn_about(idata: Any, draws: int, rows: np.ndarray, sizes: Mapping[str, int]) -> None:
    """Warn of chains that were interrupted before so many `draws`, and of their `problems`.

    `rows` are the sampler's positions, of shape (chain, draw, size), of which each latent in
    `sizes` has so many columns. They stand for the latents that `var_names` left out, whose faults
    spoil what was kept too. The result records those faults, since it cannot show them.
    """
    if idata.attrs["interrupted"]:
        warn(f"Interrupted: each chain has {idata['posterior'].sizes['draw']} of {draws} draws.")
    kept = results.group_arrays(idata, "posterior")
    columns = np.split(rows, [*itertools.accumulate(sizes.values())], axis=2)
    omitted = {name: x for name, x in zip(sizes, columns) if name not in kept}
    if omitted and not stuck_chains(idata):
        survey = mixing.Survey(omitted, results.superchains_of(idata))
        if texts := [*_mixing_problems(survey, {})]:
            lines = "\n".join(f"{text} This concerns what var_names leaves out." for text in texts)
            idata.attrs[OMITTED] = idata["posterior"].attrs[OMITTED] = lines
    warn(*problems(idata))


def problems(idata: Any) -> list[str]:
    """What is wrong with a fit, and what to try. A healthy fit gives an empty list."""
    posterior = results.group_arrays(idata, "posterior")
    stats = results.group_arrays(idata, "sample_stats")
    found = [*_sampler_problems(stats)]
    if not posterior:
        return found
    if undefined := [name for name, each in posterior.items() if _has_nan(each.to_numpy())]:
        found.append(f"Some draws of {_listed(undefined)} are NaN.")
    if stuck := stuck_chains(idata):
        return [
            *found,
            f"{_chains(stuck)} never moved, so the draws do not represent the posterior and have "
            "no effective sample size. Look for a discontinuity or a wrong gradient near the "
            "start, or allow a longer warm-up or a smaller step size.",
        ]
    arrays = {name: _by_chain(x) for name, x in posterior.items()}
    survey = mixing.Survey(arrays, results.superchains_of(idata))
    if survey.is_too_short:
        found.append(
            f"{survey.length} draws per chain are too few to tell whether the chains have "
            "converged."
        )
    found.extend(
        _mixing_problems(survey, posterior, _by_chain(stats["lp"]) if "lp" in stats else None)
    )
    return found + idata["posterior"].attrs.get(OMITTED, "").splitlines()


def stuck_chains(idata: Any) -> list[int]:
    """The chains that never moved. The log density tells even if all that was kept is constant."""
    variables = results.group_arrays(idata, "posterior")
    lp = results.group_arrays(idata, "sample_stats").get("lp")
    if lp is not None and all(_by_chain(x).shape[:2] == lp.shape for x in variables.values()):
        variables["/lp"] = lp  # no variable has such a name
    return results.stuck_chains(variables)


def _sampler_problems(stats: Mapping[str, xr.DataArray]) -> Iterator[str]:
    if "diverging" in stats and (diverging := stats["diverging"].to_numpy()).any():
        yield (
            f"{diverging.sum()} of {diverging.size} draws ended in a divergence: the sampler met "
            "curvature that it could not follow, and may have missed part of the posterior. "
            "Raise target_accept, or reparameterise the model."
        )
    if "reached_max_treedepth" in stats:
        saturated = stats["reached_max_treedepth"].to_numpy()
        if saturated.sum() > SATURATED_SHARE * saturated.size:
            yield (
                f"{saturated.mean():.0%} of the draws reached the maximum tree depth, which makes "
                "sampling slow. Look for parameters that the data cannot tell apart, or raise "
                "max_tree_depth."
            )


def _mixing_problems(
    survey: mixing.Survey, variables: Mapping[str, xr.DataArray], lp: np.ndarray | None = None
) -> Iterator[str]:
    """`variables` has the labels of the entries. Without them, only a variable is named."""

    def named(faults: list[mixing.Fault], form: str) -> str:
        return _listed([_described(x, form, variables.get(x.name)) for x in faults])

    nested = survey.superchains is not None
    if faults := survey.high_r_hat():
        yield (
            f"The chains disagree: {'nested ' * nested}R-hat is high for {named(faults, '.3f')}. "
            "They have not converged, or have found different modes. "
            f"{'Warm up' if nested else 'Run'} for longer, and look at the trace plots."
            f"{_left_below(lp)}"
        )
    else:
        apart = survey.separated()
        if lp is not None and mixing.are_separated(entries.scalars(lp)).any():
            apart.append("the log density")
        if apart:
            yield (
                f"The chains disagree: some stay far from all the others in {_listed(apart)}. They "
                "have not converged, or have found different modes. Look at the trace plots."
                f"{_left_below(lp)}"
            )
    if faults := survey.low_ess():
        yield (
            f"The effective sample size is below {survey.enough_ess} for {named(faults, '.0f')}, "
            "so means and intervals are imprecise. Take more draws, or reparameterise the model."
        )


def _left_below(lp: np.ndarray | None) -> str:
    """A sentence on the chains whose log density never reached the best one's, if there are any."""
    if lp is None or lp.shape[1] < mixing.MIN_DRAWS:
        return ""
    means = lp.mean(axis=1)
    below = np.flatnonzero(lp.max(axis=1) < lp[means.argmax()].min())
    if not len(below):
        return ""
    return (
        f" {_chains(below.tolist())} stayed {means.max() - means[below].max():,.0f} or more below "
        f"chain {means.argmax()} in log density. A wide region can still hold much of the mass; if "
        "you know that it holds none, start every chain elsewhere with init."
    )


def _described(fault: mixing.Fault, form: str, variable: xr.DataArray | None) -> str:
    label = fault.name if variable is None else results.labels(variable)[fault.entry]
    others = f", the worst of {fault.entries:,} entries" * (fault.entries > 1)
    return f"{label} ({fault.value:{form}}{others})"


def _by_chain(variable: xr.DataArray) -> np.ndarray:
    return variable.transpose(*results.SAMPLE_DIMS, ...).to_numpy()


def _has_nan(x: np.ndarray) -> bool:
    return bool(x.size and np.isnan(x.min()))  # with no array of flags as large as the draws


def _chains(numbers: list[int], most: int = 4) -> str:
    shown = [*map(str, numbers[:most]), *["others"] * (len(numbers) > most)]
    return f"Chain{'s' * (len(numbers) > 1)} {_listed(shown)}"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
