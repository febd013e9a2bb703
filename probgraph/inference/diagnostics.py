"""Warnings, in plain words, about draws that should not be trusted."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.origin import callers_level
from probgraph.inference import convergence, entries, results

if TYPE_CHECKING:
    import xarray as xr

R_HAT_LIMIT = 1.01
FALSE_ALARM_RATE = 0.002  # of the R-hat warning, for a whole healthy fit
ESS_PER_CHAIN, ENOUGH_ESS = 100, 400
ESS_PER_GROUP = 10  # the least that R-hat's limit assumes of a half-chain or a superchain
SATURATED_SHARE = 0.05
SUSPECTS = 16  # how many scalars get the full diagnostics
BLOCK = 64  # scalars at a time, which bounds the working memory
BATCHES = 8  # per chain, in the search for suspects
CHECKED_CHAINS, CHECKED_DRAWS = 64, 2**16  # with over twice both, some chains stand for all


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


def warn(*texts: str) -> None:
    """Raise a `SamplingWarning` for each text, at the user's own line."""
    for text in texts:
        warnings.warn(text, SamplingWarning, stacklevel=callers_level())


def warn_about(idata: Any, draws: int) -> None:
    """Warn of chains that were interrupted before so many `draws`, and of their `problems`."""
    if idata.attrs["interrupted"]:
        warn(f"Interrupted: each chain has {idata['posterior'].sizes['draw']} of {draws} draws.")
    warn(*problems(idata))


def least_ess(variables: Iterable[np.ndarray], ess: Callable[[np.ndarray], np.ndarray]) -> float:
    """The smallest `ess` in arrays of shape (chain, draw, ...), or NaN if none can be told."""
    least = math.nan
    for x in variables:
        if x.size and x.shape[1] >= 4:
            scalars = entries.scalars(x)
            for start in range(0, len(scalars), BLOCK):
                block = scalars[start : start + BLOCK].astype(float)
                if len(varying := block[results.varies(block)]):
                    least = float(np.fmin(least, ess(varying).min()))
    return least


def problems(idata: Any) -> list[str]:
    """What is wrong with a fit, and what to try. A healthy fit gives an empty list."""
    posterior = results.group_arrays(idata, "posterior")
    found = [*_sampler_problems(results.group_arrays(idata, "sample_stats"))]
    if undefined := [name for name, each in posterior.items() if np.isnan(each.to_numpy()).any()]:
        found.append(f"Some draws of {_listed(undefined)} are NaN.")
    if stuck := results.stuck_chains(posterior):
        which = f"Chain{'s' * (len(stuck) > 1)} {_listed([str(chain) for chain in stuck])}"
        found.append(
            f"{which} never moved, so the draws do not represent the posterior and have no "
            "effective sample size. Look for a discontinuity or a wrong gradient near the start, "
            "or allow a longer warm-up or a smaller step size."
        )
    elif posterior:
        found.extend(_mixing_problems(posterior, results.superchains_of(idata)))
    return found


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


def _mixing_problems(posterior: Mapping[str, xr.DataArray], nests: int | None) -> Iterator[str]:
    sizes = next(iter(posterior.values())).sizes
    chains, length = sizes["chain"], sizes["draw"]
    checked = _checked_chains(chains, length, nests or 1)
    if len(checked) < chains:
        posterior = {name: x.isel(chain=checked) for name, x in posterior.items()}
    names, draws, count = _suspects(posterior, nests)
    if not names:
        return
    if length < 8 and nests in (None, chains):
        yield f"{length} draws per chain are too few to tell whether the chains have converged."
        return
    share, enough = len(checked) / chains, min(ESS_PER_CHAIN * chains, ENOUGH_ESS)
    if length < 8:  # each chain counts as one draw
        ess = np.full(len(names), float(chains))
    else:
        found = convergence.diagnose(draws)
        r_hat, ess = found["r_hat"], np.fmin(found["ess_bulk"], found["ess_tail"]) / share
    if nests:
        r_hat = convergence.nested_r_hat(draws, nests)
    groups = nests or 2 * len(checked)
    expected = share * ess
    if length >= 8:  # chains that disagree have a low ESS, which must not excuse their R-hat
        expected = np.fmax(expected, max(share * enough, ESS_PER_GROUP * groups))

    high = np.flatnonzero(r_hat > _r_hat_limit(expected, groups, count))
    if len(high):
        worst = [f"{names[i]} ({r_hat[i]:.3f})" for i in high[np.argsort(-r_hat[high])]]
        yield (
            f"The chains disagree: {'nested ' * bool(nests)}R-hat is high for {_listed(worst)}. "
            "They have not converged, or have found different modes. "
            f"{'Warm up' if nests else 'Run'} for longer, and look at the trace plots."
        )
    low = np.flatnonzero(ess < enough)
    if len(low):
        worst = [f"{names[i]} ({ess[i]:.0f})" for i in low[np.argsort(ess[low])]]
        yield (
            f"The effective sample size is below {enough} for {_listed(worst)}, so means and "
            "intervals are imprecise. Take more draws, or reparameterise the model."
        )


def _checked_chains(chains: int, length: int, nests: int) -> np.ndarray:
    """Evenly spaced chains, as many from each superchain. Checking all could outlast sampling."""
    stride = max(min(chains // CHECKED_CHAINS, chains * length // CHECKED_DRAWS), 1)
    return np.arange(chains).reshape(nests, -1)[:, ::stride].ravel()


def _r_hat_limit(ess: np.ndarray, groups: int, count: int) -> np.ndarray:
    """The R-hat that the worst of `count` converged scalars would rarely reach by chance.

    With m half-chains or superchains, R-hat^2 - 1 is about chi^2(m - 1) / (m - 1) times m / ESS.
    The cube root of that ratio is nearly normal (Wilson and Hilferty 1931). With many groups it is
    near 1, but the ESS of the folded draws, which R-hat also reads, can be half of the one given.
    """
    variance, score = 2 / (9 * (groups - 1)), -NormalDist().inv_cdf(FALSE_ALARM_RATE / count)
    quantile = max((1 - variance + score * variance**0.5) ** 3, 2.0)
    return np.maximum(R_HAT_LIMIT, np.sqrt(1 + quantile * groups / ess))


def _suspects(
    posterior: Mapping[str, xr.DataArray], nests: int | None
) -> tuple[list[str], np.ndarray, int]:
    """The names and draws of the scalars that seem to mix worst, and how many vary at all.

    The full diagnostics take a millisecond a scalar, which can be longer than sampling.
    """
    found, count = [], 0
    for variable in posterior.values():
        draws = results.scalars(variable)
        usable = np.flatnonzero(results.varies(draws)) if draws.size else np.empty(0, int)
        count += len(usable)
        blocks = np.array_split(usable, 1 + len(usable) // BLOCK)
        chains, length = draws.shape[1:]
        shape = (nests, chains // nests * length) if nests else (chains, length)
        slowness = np.concatenate([_slowness(draws[x].reshape(len(x), *shape)) for x in blocks])
        names = results.labels(variable)
        for i in np.argsort(-slowness)[:SUSPECTS]:
            found.append((slowness[i], names[usable[i]], draws[usable[i]]))
    found = sorted(found, key=lambda each: -each[0])[:SUSPECTS]
    return [name for _, name, _ in found], np.array([draws for *_, draws in found]), count


def _slowness(draws: np.ndarray) -> np.ndarray:
    """The share of the variance, in location or in spread, that lies between batches of draws.

    Each is reduced to whether it is above its median, so that heavy tails hide nothing.
    """
    count, chains, length = draws.shape
    batch = length // BATCHES
    if count == 0 or batch == 0:
        return np.zeros(count)
    rows = draws[..., : batch * BATCHES].reshape(count, -1)
    offset = rows - np.median(rows[:, ::7], axis=1, keepdims=True)
    distance = np.abs(offset)
    shares = []
    for above in (offset > 0, distance > np.median(distance[:, ::7], axis=1, keepdims=True)):
        means = above.reshape(count, chains * BATCHES, batch).mean(axis=2)
        overall = means.mean(axis=1)
        shares.append(means.var(axis=1) / np.maximum(overall * (1 - overall), 1e-12))
    return np.maximum(*shares)


def _listed(items: list[str], most: int = 4) -> str:
    if len(items) > most:
        return f"{', '.join(items[:most])} and others"
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
