"""The checks of a fit: do the data look like its replicates, and is the prior at odds with them?

The first are posterior predictive checks (Gelman, Meng and Stern 1996). Each feature is one number
for a data set. Arrays have a row for each set, the observed one first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, known_value
from probgraph.distributions.combinators.censored import CensoredLikelihood, censoring_interval
from probgraph.experiments.report import words
from probgraph.experiments.report.subject import Subject, evenly_spaced
from probgraph.inference.results import inference_data
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import bind, outcomes, variables_of
from probgraph.ppl.spec.variables import Data, Observed

# A feature is missed if no more than this share of the replicates reach it, and it is this many
# standard deviations from their median. The second guards against having few replicates.
RARE, FAR = 0.0025, 3.0
MAX_RANKED, MAX_PREDICTORS, MIN_VALUES = 2000, 8, 5
MAX_CORRELATION = 0.2  # a correlation of residuals with predictions

_SHAPE = "Try a likelihood of another shape, such as Student's t or a mixture, or add a predictor."
_SPREAD = (
    "Try a likelihood with other tails: the negative binomial for counts, the log-normal for "
    "positive amounts, or Student's t for outliers. Check the extreme values for mistakes."
)
_UNEVEN = "Let the noise change with the mean, as it does in a log-normal or a gamma likelihood."
_LEVEL = "Check the units of the data, and whether a prior or a fixed value holds the fit back."
_ZEROS = "Try a zero-inflated or a hurdle likelihood, and check that no zero stands for a gap."
_RUNS = (
    "If the order of the rows means something, the model lacks a trend, a change or a dependence "
    "along it."
)


class Feature(NamedTuple):
    """A number for the data and for each replicate.

    Attributes:
        is_one_sided: Whether only a high value counts. A fit has seen its data, so it may rightly
            be closer to them than to replicates.
    """

    name: str
    values: np.ndarray
    advice: str
    is_one_sided: bool = False

    @property
    def tail(self) -> float:
        """The share of the replicates that are at least as far out as the data."""
        observed, rest = self.values[0], self.values[1:]
        ties = np.isclose(rest, observed, rtol=1e-9, atol=0)
        above, below = np.mean(ties | (rest > observed)), np.mean(ties | (rest < observed))
        return float(above if self.is_one_sided else min(above, below))

    @property
    def distance(self) -> float:
        """How far the data are from the replicates' median, in their spread on that side."""
        low, middle, high = np.quantile(self.values[1:], special.ndtr([-1, 0, 1]))
        offset = self.values[0] - middle
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(abs(offset) / (high - middle if offset > 0 else middle - low))

    @property
    def usual(self) -> str:
        return words.span(*np.quantile(self.values[1:], [0.05, 0.95]))


class Check(NamedTuple):
    """The features of an observed variable, and those that the model misses, the worst first."""

    variable: Observed
    replicates: np.ndarray
    features: list[Feature]
    missed: list[Feature]

    def finding(self) -> str:
        faults = [
            f"its {x.name} is {words.number(x.values[0])}, where replicates have {x.usual}"
            for x in self.missed[:2]
        ]
        return f"The model does not reproduce {self.variable.name}: {'; '.join(faults)}."


def check_all(
    model: Model, replicates: Mapping[str, np.ndarray], seed: int
) -> tuple[list[Check], list[str]]:
    """A check of each variable that has replicates, and what had to be left out."""
    rng, checks, omissions = np.random.default_rng(seed), [], []
    for x in outcomes(model):
        if x.name not in replicates:
            continue
        if isinstance(x.distribution, CensoredLikelihood):
            if (completed := _completed(model, x, replicates[x.name], rng)) is None:
                omissions.append(f"The predictive check of {x.name}: its censoring is not simple.")
                continue
            x = dataclasses.replace(x, value=completed)
        sets = np.concatenate([x.value[None], replicates[x.name]], dtype=float)
        present = ~np.isnan(x.value.ravel())
        flat = sets.reshape(len(sets), -1)[:, present]
        if not np.isfinite(flat).all():
            omissions.append(f"The predictive check of {x.name}: some values are not finite.")
        elif (flat == flat[0]).all():
            omissions.append(f"The predictive check of {x.name}: every replicate equals the data.")
        else:
            features = list(_plain_features(flat, x.distribution.support.is_discrete))
            if flat.shape[1] >= MIN_VALUES:
                features += _ranked_features(sets, predictors(model, x), rng)
            missed = [f for f in features if f.tail <= RARE / len(replicates) and f.distance > FAR]
            missed.sort(key=lambda f: -f.distance)
            checks.append(Check(x, replicates[x.name], features, missed))
    return checks, omissions


def _completed(
    model: Model, x: Observed, replicates: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """The data, with each censored value replaced by one of its replicates within its limits.

    Replicates are not censored, so only data completed in this way should look like them (Gelman
    et al. 2005). A value whose limits no replicate reaches stays, and so stands out.
    """
    assert isinstance(x.distribution, CensoredLikelihood)
    limits = censoring_interval(x.distribution, pg.constant(np.nan_to_num(x.value)))
    known = [known_value(end) for end in bind(model, limits or [])]
    if not known or known[0] is None or known[1] is None:
        return None
    is_within = (known[0] < replicates) & (replicates <= known[1]) & ~np.isnan(x.value)
    chosen = np.argmax(is_within * (1 + rng.random(replicates.shape)), axis=0)
    return np.where(is_within.any(0), np.take_along_axis(replicates, chosen[None], 0)[0], x.value)


def predictors(model: Model, x: Observed) -> dict[str, np.ndarray]:
    """The first few data that vary and have one value for each row of `x`."""
    rows = [d for d in variables_of(model, Data) if x.shape and d.shape == x.shape[:1]]
    if isinstance(x.distribution, CensoredLikelihood):  # its flags and limits follow the values
        own = [node for node in x.distribution.parameters.values() if isinstance(node, Node)]
        censoring = set(free_variables(own))
        rows = [d for d in rows if d.node not in censoring]
    return {d.name: d.value for d in rows[:MAX_PREDICTORS] if d.value.min() < d.value.max()}


def _plain_features(flat: np.ndarray, is_discrete: bool) -> Iterator[Feature]:
    if flat.shape[1] == 1:
        yield Feature("value", flat[:, 0], _LEVEL)
        return
    yield Feature("mean", flat.mean(axis=1), _LEVEL)
    yield Feature("standard deviation", flat.std(axis=1, ddof=1), _SPREAD)
    yield Feature("least value", flat.min(axis=1), _SPREAD)
    yield Feature("greatest value", flat.max(axis=1), _SPREAD)
    if is_discrete:
        yield Feature("number of zeros", (flat == 0).sum(axis=1, dtype=float), _ZEROS)


def _ranked_features(
    sets: np.ndarray, along: Mapping[str, np.ndarray], rng: np.random.Generator
) -> Iterator[Feature]:
    """Features that need sorting, and so use at most `MAX_RANKED` values."""
    table = sets.reshape(*sets.shape[:2], -1)
    rows = _at_most(np.flatnonzero(~np.isnan(table[0]).all(axis=1)), MAX_RANKED)
    columns = np.flatnonzero(~np.isnan(table[0, rows]).all(axis=0))
    table = table[:, rows[:, None], _at_most(columns, MAX_RANKED // len(rows))]
    present = ~np.isnan(table[0])
    residuals = np.zeros(table.shape)
    residuals[:, present] = _normal_scores(table[:, present], rng)

    yield Feature("departure in shape", _shape_gap(table[:, present]), _SHAPE, True)
    yield Feature("residual spread", np.sqrt((residuals[:, present] ** 2).mean(1)), _SPREAD, True)
    yield from _uneven_spread(table[:, present], residuals[:, present])
    orders = {"from row to row": (np.arange(len(rows)), _RUNS)}
    for name, values in along.items():
        order = np.lexsort((rng.random(len(rows)), values[rows]))
        if (order != np.arange(len(rows))).any():
            orders[f"along {name}"] = order, f"Let {name} act in another way, such as by a curve."
    for name, (order, advice) in orders.items():
        steps = np.diff(table[0, order], axis=0)
        # Data that were sorted by their own values would show runs under any model.
        if len(rows) >= MIN_VALUES and (steps > 0).any() and (steps < 0).any():
            z = residuals[:, order]
            runs = (z[:, 1:] * z[:, :-1]).sum(axis=(1, 2)) / (z**2).sum(axis=(1, 2))
            yield Feature(f"residual correlation {name}", runs, advice, True)


def _uneven_spread(flat: np.ndarray, residuals: np.ndarray) -> Iterator[Feature]:
    """The covariance of a residual's size with the standardised rank of its prediction."""
    low, level, high = np.quantile(flat[1:], [0.25, 0.5, 0.75], axis=0)
    if level.std() <= np.median(high - low) / 4:
        return  # the predictions are all alike
    ranks = np.sort(level).searchsorted(level)
    ranks = (ranks - ranks.mean()) / max(ranks.std(), 1)
    # Where each datum moves its own prediction, the two correlate under a true model too.
    if abs(np.mean(residuals[0] * ranks)) < MAX_CORRELATION * residuals[0].std():
        trend = np.mean(np.abs(residuals) * ranks, axis=1)
        yield Feature("rise of residual size with the prediction", trend, _UNEVEN)


def _at_most(positions: np.ndarray, most: int) -> np.ndarray:
    return positions[evenly_spaced(len(positions), min(len(positions), most))]


def _normal_scores(flat: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Residuals: the normal quantile of each value's rank among the sets, ties broken at random."""
    count, shuffle = len(flat), rng.permuted(np.indices(flat.T.shape)[1], axis=1)
    ranking = np.take_along_axis(flat.T, shuffle, 1).argsort(axis=1)
    scores, quantiles = np.empty(shuffle.shape), special.ndtri((np.arange(count) + 0.5) / count)
    np.put_along_axis(scores, np.take_along_axis(shuffle, ranking, 1), quantiles[None], 1)
    return scores.T


def _shape_gap(flat: np.ndarray) -> np.ndarray:
    """The greatest distance of each standardised set's distribution function from the mean one."""
    sd = flat.std(axis=1, keepdims=True)
    flat = (flat - flat.mean(axis=1, keepdims=True)) / np.where(sd > 0, sd, 1)
    shares = distribution_functions(flat, np.quantile(flat[::10], np.linspace(0.02, 0.98, 49)))
    return np.abs(shares - shares.mean(axis=0)).max(axis=1)


def distribution_functions(flat: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """For each row, the share of its values that are at most each point of the grid."""
    return np.array([row.searchsorted(grid, "right") for row in np.sort(flat)]) / flat.shape[1]


# Posteriors that lie far out in their priors


TAIL = 0.0025  # of the prior, at either end
# By Markov's inequality, a right prior leaves this share of an array's entries in its tails in at
# most 2% of data sets, however they depend on each other.
SHARE = 0.25
REMOTE = 1.5  # times as far from the prior's median as any of its draws


class Conflict(NamedTuple):
    """The entry of a variable that is the farthest out, and how many are out in all."""

    label: str
    prior: np.ndarray
    posterior: np.ndarray
    entries: int

    def finding(self) -> str:
        others = f" So do {self.entries - 1:,} more of its entries." if self.entries > 1 else ""
        return (
            f"The posterior of {self.label} lies far out in its prior: its median is "
            f"{words.number(float(np.median(self.posterior)))}, and 99.5% of the prior is from "
            f"{words.span(*np.quantile(self.prior, [TAIL, 1 - TAIL]))}.{others}"
        )


def find_conflicts(subject: Subject, prior: Mapping[str, np.ndarray]) -> list[Conflict] | None:
    """The latents whose posterior median is in a tail of the prior; None without prior draws."""
    found = []
    for name, rows in prior.items():
        before, after = (
            rows.reshape(len(rows), -1).T,
            inference_data.scalars(subject.posterior[name]),
        )
        with np.errstate(all="ignore"):
            outside, reach = _tail_position(np.median(after, axis=(1, 2)), before)
        outside &= inference_data.varies(after) | (
            rows.dtype.kind != "f"
        )  # a constant has no tails
        if outside.mean() >= SHARE or (outside & (reach > REMOTE)).any():
            worst = np.argmax(np.where(outside, reach, -np.inf))
            label = inference_data.labels(subject.posterior[name])[worst]
            found.append(Conflict(label, before[worst], after[worst], int(outside.sum())))
    return found if prior else None


def _tail_position(median: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each median is in a tail, and its distance with the farthest prior draw as 1."""
    levels = [0, TAIL, 10 * TAIL, 0.5, 1 - 10 * TAIL, 1 - TAIL, 1]
    least, low, inner_low, middle, inner_high, high, most = np.quantile(prior, levels, axis=1)
    # A prior whose density lasts up to 0 or 1, such as a half-normal, has no tail there.
    stops_at_0 = (least >= 0) & (3 * low <= inner_low - low)
    stops_at_1 = (most <= 1) & (3 * (1 - high) <= high - inner_high)
    outside = ((median < low) & ~stops_at_0) | ((median > high) & ~stops_at_1)
    return outside, (median - middle) / (np.where(median < middle, least, most) - middle)
