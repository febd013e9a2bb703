"""Posteriors that lie far out in their priors, which suggests a prior at odds with the data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from probgraph.experiments.report import words
from probgraph.experiments.report.subject import Subject
from probgraph.inference.results import inference_data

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


def conflicts(subject: Subject, prior: Mapping[str, np.ndarray]) -> list[Conflict] | None:
    """One for each latent whose posterior median is in a tail of its prior, if any were drawn."""
    found = []
    for name, rows in prior.items():
        before, after = (
            rows.reshape(len(rows), -1).T,
            inference_data.scalars(subject.posterior[name]),
        )
        with np.errstate(all="ignore"):
            outside, reach = _placed(np.median(after, axis=(1, 2)), before)
        outside &= inference_data.varies(after) | (
            rows.dtype.kind != "f"
        )  # a constant has no tails
        if outside.mean() >= SHARE or (outside & (reach > REMOTE)).any():
            worst = np.argmax(np.where(outside, reach, -np.inf))
            label = inference_data.labels(subject.posterior[name])[worst]
            found.append(Conflict(label, before[worst], after[worst], int(outside.sum())))
    return found if prior else None


def _placed(median: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each median is in a tail, and its distance with the farthest prior draw as 1."""
    levels = [0, TAIL, 10 * TAIL, 0.5, 1 - 10 * TAIL, 1 - TAIL, 1]
    least, low, inner_low, middle, inner_high, high, most = np.quantile(prior, levels, axis=1)
    # A prior whose density lasts up to 0 or 1, such as a half-normal, has no tail there.
    stops_at_0 = (least >= 0) & (3 * low <= inner_low - low)
    stops_at_1 = (most <= 1) & (3 * (1 - high) <= high - inner_high)
    outside = ((median < low) & ~stops_at_0) | ((median > high) & ~stops_at_1)
    return outside, (median - middle) / (np.where(median < middle, least, most) - middle)
