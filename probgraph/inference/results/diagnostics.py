"""Diagnosing a fit from every scalar and chain, and warning of what is wrong in plain words."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probgraph.core.graph.origin import callers_level
from probgraph.inference.hardware import available_cores
from probgraph.inference.results import convergence, inference_data

if TYPE_CHECKING:
    import xarray as xr

MAX_R_HAT = 1.01
MAX_SATURATED_SHARE = 0.05  # of draws that reach the maximum tree depth
FALSE_ALARM_RATE = 0.002  # of the R-hat warning among healthy scalars that mix about as well
ESS_PER_CHAIN, ENOUGH_ESS = 100, 400
ESS_PER_GROUP = 10  # the least that R-hat's limit assumes of a half-chain or a superchain
MIN_ROUND_TRIPS = 50  # of a tempering run, over all its chains
MIN_DRAWS = 8  # in a chain, to estimate its autocorrelation
BLOCK_ENTRIES, MAX_THREADS = 2**17, 8  # which bound the working memory
MAX_MAGNITUDE = 1e300  # infinities are ranked as this, so that their differences are numbers
OMITTED = "omitted_latent_warnings"  # the attribute with the warnings on latents that are not kept
MODEL_WARNINGS = "model_warnings"  # the attribute with what `Model.check` found

Statistic = Callable[[np.ndarray], np.ndarray]


def map_scalars(statistic: Statistic, scalars: np.ndarray, *shape: int) -> np.ndarray:
    """Map (scalar, chain, draw) to (scalar, *shape) in blocks. A constant or a NaN gives NaN."""
    found = np.full((len(scalars), *shape), np.nan)
    if not scalars.size:
        return found
    step = max(BLOCK_ENTRIES // scalars[0].size, 1)

    def fill(start: int) -> None:
        block = scalars[start : start + step].astype(float, order="C")
        usable = inference_data.varies(block.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=block))
        if usable.any():
            block = block if usable.all() else block[usable]
            found[start : start + step][usable] = statistic(block)

    starts = range(0, len(scalars), step)
    threads = min(len(starts), available_cores(), MAX_THREADS)
    if threads == 1 or scalars[0].size > BLOCK_ENTRIES:
        for start in starts:
            fill(start)
    else:
        with ThreadPoolExecutor(threads, "probgraph-diagnose") as pool:  # NumPy releases the GIL
            list(pool.map(fill, starts))
    return found


def min_ess(draws: np.ndarray, ess: Statistic) -> float:
    """The smallest `ess` in an array of shape (chain, draw, ...), or NaN if there is none."""
    if draws.shape[1] < 4:
        return np.nan
    return float(np.fmin.reduce(map_scalars(ess, inference_data.as_scalars(draws)), initial=np.nan))


def are_separated(scalars: np.ndarray) -> np.ndarray:
    """Whether a wide gap parts some chains from the rest, for each of (scalar, chain, draw).

    R-hat averages over the chains, so among hundreds it misses a few that are in another mode. The
    gap must exceed a typical chain's range, and twice the interquartile range of their middles.
    """
    _, chains, length = scalars.shape
    if chains < 2 or length < MIN_DRAWS:
        return np.zeros(len(scalars), bool)
    # Ranges that leave a gap do so however their lower and upper ends are paired.
    low, high = scalars.min(axis=2), scalars.max(axis=2)
    with np.errstate(invalid="ignore"):
        gap = (np.sort(low)[:, 1:] - np.sort(high)[:, :-1]).max(axis=1)
        if not (gap > 0).any():
            return np.zeros(len(scalars), bool)
        first, third = np.quantile((low + high) / 2, [0.25, 0.75], axis=1)
        return gap > np.maximum(np.median(high - low, axis=1), 2 * (third - first))


class WorstEntry(NamedTuple):
    """A variable's worst entry by flat index, its statistic, and how many entries are at fault."""

    name: str
    entry: int
    value: float
    entries: int


class MixingStatistics:
    """The R-hat and the ESS of every scalar of some variables, each of shape (chain, draw, ...).

    With `superchains`, R-hat is nested. The ESS is the lesser of the bulk and the tail ESS.
    """

    def __init__(self, variables: Mapping[str, np.ndarray], superchains: int | None) -> None:
        self.chains, self.length = next(iter(variables.values())).shape[:2]
        self.superchains = superchains
        self.enough_ess = min(ESS_PER_CHAIN * self.chains, ENOUGH_ESS)
        tables = [
            map_scalars(self._measure, inference_data.as_scalars(x), 4) for x in variables.values()
        ]
        self._names, self._ends = list(variables), np.cumsum([len(x) for x in tables])
        self._r_hat, self._ess, self._folded_ess, self._is_separated = np.concatenate(tables).T

    @property
    def is_too_short(self) -> bool:
        """Whether some scalar varies, but the chains are too short to diagnose it."""
        return not self._can_diagnose and not np.isnan(self._is_separated).all()

    def high_r_hat(self) -> list[WorstEntry]:
        """The variables whose R-hat is over 1.01 and over what chance gives, worst first."""
        groups, ess = self.superchains or 2 * self.chains, self._ess
        high = self._r_hat > MAX_R_HAT
        # Only scalars that mix about as slowly could reach the same R-hat by chance. Copies and
        # multiples of one have the same ESS and R-hat, and count once.
        distinct = np.unique(np.column_stack([ess, self._r_hat]).round(8), axis=0)[:, 0]
        rivals = np.searchsorted(distinct, 2 * ess[high], "right")
        limit = _r_hat_limit(np.fmin(ess, self._folded_ess)[high], groups, rivals)
        if self.length >= MIN_DRAWS:
            # Chains that disagree have a low ESS, which must not excuse their R-hat. Nor may any
            # number of other scalars.
            least = max(self.enough_ess, ESS_PER_GROUP * groups)
            limit = np.minimum(limit, _r_hat_limit(np.array([least]), groups, np.ones(1)))
        high[high] = self._r_hat[high] > limit
        return self._faults(high, self._r_hat, worst=np.argmax)[::-1]

    def low_ess(self) -> list[WorstEntry]:
        """The variables whose ESS is too low, worst first."""
        return self._faults(self._ess < self.enough_ess, self._ess, worst=np.argmin)

    def separated_variables(self) -> list[str]:
        """The variables in which some chains `are_separated`."""
        return [x.name for x in self._faults(self._is_separated == 1, self._ess, np.argmin)]

    @property
    def _can_diagnose(self) -> bool:
        return self.length >= MIN_DRAWS or self.superchains not in (None, self.chains)

    def _measure(self, scalars: np.ndarray) -> np.ndarray:
        r_hat = ess = np.full(len(scalars), np.nan)
        if self.length >= MIN_DRAWS:
            found = convergence.diagnose(scalars)
            r_hat, ess = found["r_hat"], np.fmin(found["ess_bulk"], found["ess_tail"])
        elif self._can_diagnose:  # each chain counts as one draw
            ess = np.full(len(scalars), float(self.chains))
        if self.superchains and self._can_diagnose:
            r_hat = convergence.nested_r_hat(scalars, self.superchains)
        # NUTS can give the folded draws a third of the ESS, and so a higher R-hat by chance.
        folded = np.full(len(scalars), np.nan)
        if self.length >= MIN_DRAWS and (high := r_hat > MAX_R_HAT).any():
            folded[high] = convergence.folded_ess(scalars[high])
        return np.column_stack([r_hat, ess, folded, are_separated(scalars)])

    def _faults(
        self, is_faulty: np.ndarray, values: np.ndarray, worst: Callable[[np.ndarray], np.intp]
    ) -> list[WorstEntry]:
        """One for each variable that has an entry in the mask, in ascending order of value."""
        found = []
        parts = np.split(is_faulty, self._ends), np.split(values, self._ends)
        for name, mask, part in zip(self._names, *parts):
            if len(faulty := np.flatnonzero(mask)):
                entry = int(faulty[worst(part[faulty])])
                found.append(WorstEntry(name, entry, float(part[entry]), len(faulty)))
        return sorted(found, key=lambda fault: fault.value)


def _r_hat_limit(ess: np.ndarray, groups: int, counts: np.ndarray) -> np.ndarray:
    """The R-hat that the worst of `counts` converged scalars would rarely reach by chance.

    With m half-chains or superchains, R-hat^2 - 1 is about chi^2(m - 1) / (m - 1) times m / ESS.
    The cube root of that ratio is nearly normal (Wilson and Hilferty 1931). With many groups it is
    near 1, but the ESS of so many short chains can be overstated, so it is taken as at least 2.
    """
    variance = 2 / (9 * (groups - 1))
    scores = -np.array([NormalDist().inv_cdf(FALSE_ALARM_RATE / n) for n in counts.tolist()])
    quantiles = np.maximum((1 - variance + scores * variance**0.5) ** 3, 2.0)
    return np.sqrt(1 + quantiles * groups / ess)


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
    kept = inference_data.group_arrays(idata, "posterior")
    columns = np.split(rows, [*itertools.accumulate(sizes.values())], axis=2)
    omitted = {name: x for name, x in zip(sizes, columns) if name not in kept}
    if omitted and not stuck_chains(idata):
        mixing = MixingStatistics(omitted, inference_data.superchains_of(idata))
        if texts := [*_mixing_problems(mixing, {})]:
            lines = "\n".join(f"{text} This concerns what var_names leaves out." for text in texts)
            idata.attrs[OMITTED] = idata["posterior"].attrs[OMITTED] = lines
    warn(*problems(idata))


def problems(idata: Any) -> list[str]:
    """What is wrong with a fit, and what to try. A healthy fit gives an empty list."""
    posterior = inference_data.group_arrays(idata, "posterior")
    stats = inference_data.group_arrays(idata, "sample_stats")
    found = [*_sampler_problems(stats)]
    if not posterior:
        return found
    found.extend(_tempering_problems(idata["posterior"]))
    found.extend(_mode_problems(idata["posterior"].attrs))
    found.extend(idata["posterior"].attrs.get(MODEL_WARNINGS, "").splitlines())
    if undefined := [name for name, each in posterior.items() if _has_nan(each.to_numpy())]:
        found.append(f"Some draws of {_join_words(undefined)} are NaN.")
    if stuck := stuck_chains(idata):
        return [
            *found,
            f"{_chains(stuck)} never moved, so the draws do not represent the posterior and have "
            "no effective sample size. Look for a discontinuity or a wrong gradient near the "
            "start, or allow a longer warm-up or a smaller step size.",
        ]
    arrays = {name: _by_chain(x) for name, x in posterior.items()}
    mixing = MixingStatistics(arrays, inference_data.superchains_of(idata))
    if mixing.is_too_short:
        found.append(
            f"{mixing.length} draws per chain are too few to tell whether the chains have "
            "converged."
        )
    found.extend(
        _mixing_problems(mixing, posterior, _by_chain(stats["lp"]) if "lp" in stats else None)
    )
    return found + idata["posterior"].attrs.get(OMITTED, "").splitlines()


def stuck_chains(idata: Any) -> list[int]:
    """The chains in which no continuous variable ever changed, nor the log density."""
    variables = inference_data.group_arrays(idata, "posterior")
    lp = inference_data.group_arrays(idata, "sample_stats").get("lp")
    if lp is not None and all(_by_chain(x).shape[:2] == lp.shape for x in variables.values()):
        variables["/lp"] = lp  # no variable has such a name
    continuous = [inference_data.scalars(x) for x in variables.values() if x.dtype.kind == "f"]
    if not continuous:
        return []
    _, chains, length = continuous[0].shape
    if length < (4 if chains <= 16 else 3 * np.log2(chains)):  # among many, some do so by chance
        return []
    moved = np.zeros(chains, dtype=bool)
    for draws in continuous:
        moved |= ((draws[..., 0] < draws[..., -1]) | (draws[..., 0] > draws[..., -1])).any(axis=0)
        still = draws[:, ~moved]
        moved[~moved] = (still.max(axis=2) > still.min(axis=2)).any(axis=0)
    return np.flatnonzero(~moved).tolist()


def _sampler_problems(stats: Mapping[str, xr.DataArray]) -> Iterator[str]:
    if "diverging" in stats and (diverging := stats["diverging"].to_numpy()).any():
        yield (
            f"{diverging.sum()} of {diverging.size} draws ended in a divergence: the sampler met "
            "curvature that it could not follow, and may have missed part of the posterior. "
            "Raise target_accept, or reparameterise the model."
        )
    if "reached_max_treedepth" in stats:
        saturated = stats["reached_max_treedepth"].to_numpy()
        if saturated.sum() > MAX_SATURATED_SHARE * saturated.size:
            yield (
                f"{saturated.mean():.0%} of the draws reached the maximum tree depth, which makes "
                "sampling slow. Look for parameters that the data cannot tell apart, or raise "
                "max_tree_depth."
            )


def _tempering_problems(posterior: Any) -> Iterator[str]:
    """R-hat can pass with no round trip at all, if every chain stays in the same mode."""
    if "round_trips" not in (attrs := posterior.attrs):
        return
    # Until each point has made one, the chains remember which modes they started in.
    needed = max(MIN_ROUND_TRIPS, posterior.sizes.get("chain", 1) * int(attrs["rungs"]))
    if attrs["round_trips"] < needed:
        yield (
            f"Only {attrs['round_trips']} round trips were made between the prior and the "
            f"posterior, and {attrs['rungs']} rungs call for {needed}. If there are several modes, "
            "some may be missing or wrongly weighted, in the evidence too. Take more draws, or use "
            "narrower priors."
        )
    if missed := attrs.get("unvisited_peaks"):
        yield (
            f"No draw is near {missed} of the posterior's peaks that seem to hold mass, so the "
            "weights of the modes and the evidence may be wrong. Take more draws, or fit each mode "
            "by itself, with init."
        )
    if "no_evidence" in attrs:
        yield f"There is no estimate of the evidence. {attrs['no_evidence']}"


def _mode_problems(attrs: Mapping[str, Any]) -> Iterator[str]:
    if not np.isnan(attrs.get("mode_masses", 1.0)).any():
        return
    count = attrs["mode_count"]
    cause = (
        f"more modes than the {count} that the chains jump between"
        if attrs["has_more_modes"]
        else f"at least {count} modes, and the jumps between them do not mix"
    )
    yield (
        f"The posterior has {cause}, so their weights are unknown: the share of draws in a mode is "
        'not its mass. Use sampler="tempering". If the modes are copies of each other, as when the '
        "labels of a mixture switch, rule out all but one, such as by an ordered support."
    )


def _mixing_problems(
    mixing: MixingStatistics, variables: Mapping[str, xr.DataArray], lp: np.ndarray | None = None
) -> Iterator[str]:
    """`variables` has the labels of the entries. Without them, only a variable is named."""

    def named(faults: list[WorstEntry], form: str) -> str:
        return _join_words([_describe(x, form, variables.get(x.name)) for x in faults])

    nested = mixing.superchains is not None
    if faults := mixing.high_r_hat():
        yield (
            f"The chains disagree: {'nested ' * nested}R-hat is high for {named(faults, '.3f')}. "
            "They have not converged, or have found different modes. "
            f"{'Warm up' if nested else 'Run'} for longer, and look at the trace plots."
            f"{_low_density_note(lp)}"
        )
    else:
        apart = mixing.separated_variables()
        if lp is not None and are_separated(inference_data.as_scalars(lp)).any():
            apart.append("the log density")
        if apart:
            yield (
                f"The chains disagree: some stay far from all the others in {_join_words(apart)}. "
                "They have not converged, or have found different modes. Look at the trace plots."
                f"{_low_density_note(lp)}"
            )
    if faults := mixing.low_ess():
        yield (
            f"The effective sample size is below {mixing.enough_ess} for {named(faults, '.0f')}, "
            "so means and intervals are imprecise. Take more draws, or reparameterise the model."
        )


def _low_density_note(lp: np.ndarray | None) -> str:
    """A sentence on the chains whose log density never reached the best one's, if there are any."""
    if lp is None or lp.shape[1] < MIN_DRAWS:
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


def _describe(fault: WorstEntry, form: str, variable: xr.DataArray | None) -> str:
    label = fault.name if variable is None else inference_data.labels(variable)[fault.entry]
    others = f", the worst of {fault.entries:,} entries" * (fault.entries > 1)
    return f"{label} ({fault.value:{form}}{others})"


def _by_chain(variable: xr.DataArray) -> np.ndarray:
    return variable.transpose(*inference_data.SAMPLE_DIMS, ...).to_numpy()


def _has_nan(x: np.ndarray) -> bool:
    return bool(x.size and np.isnan(x.min()))  # with no array of flags as large as the draws


def _chains(numbers: list[int], most: int = 4) -> str:
    shown = [*map(str, numbers[:most]), *["others"] * (len(numbers) > most)]
    return f"Chain{'s' * (len(numbers) > 1)} {_join_words(shown)}"


def _join_words(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
