"""Markdown tables of the runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from benchmarks.markdown import table
from benchmarks.nested.problems import CASES
from benchmarks.nested.runs import Run
from benchmarks.nested.samplers import OURS, PEERS, SAMPLERS

FEWEST_SEEDS = 3  # with fewer, the quoted error stands in for a measured one
# Nautilus stops at an effective sample size of 10,000. If it is cut off, it is credited with having
# reached the matching error at that moment.
ERROR_AT_LIMIT = {"nautilus": 0.01}


class Summary(NamedTuple):
    """One sampler on one problem. What is not known is NaN."""

    seeds: int
    seconds: float
    is_cut_off: bool
    calls: float
    quoted: float
    measured: float  # the root mean square distance from the exact value

    @property
    def costs(self) -> dict[str, float]:
        error = self.quoted if math.isnan(self.measured) else self.measured
        return {
            "Seconds": self.seconds,
            "Seconds x error²": self.seconds * error**2,
            "Calls x error²": self.calls * error**2,
        }


def summarise(runs: Sequence[Run], sampler: str, problem: str) -> Summary | None:
    own = [run for run in runs if (run["sampler"], run["problem"]) == (sampler, problem)]
    if not (done := [run for run in own if "log_evidence" in run]):
        limit = max((run["limit"] for run in own if "limit" in run), default=None)
        error = ERROR_AT_LIMIT.get(sampler, math.nan)
        return limit and Summary(0, limit, True, math.nan, error, math.nan)
    times = [run["seconds"] for run in done if "seconds" in run]
    limits = [run["limit"] for run in own if "limit" in run and "seconds" not in run]
    misses = [(run["log_evidence"] - CASES[problem].log_evidence) ** 2 for run in done]
    return Summary(
        len(done),
        median(times + limits or [math.nan]),
        bool(limits),
        fmean(run["calls"] for run in done),
        math.sqrt(fmean(run["error"] ** 2 for run in done)),
        math.sqrt(fmean(misses)) if len(done) >= FEWEST_SEEDS else math.nan,
    )


def report(runs: Sequence[Run], problems: Sequence[str]) -> str:
    """Each sampler's figures, and our lead over each peer and over the best on each problem."""
    found = {(s, p): each for p in problems for s in SAMPLERS if (each := summarise(runs, s, p))}
    if not found:
        return "There are no runs."
    titles = list(next(iter(found.values())).costs)
    header = ["Problem", "Sampler", "Seeds", "Calls", "Quoted error", "Measured error", *titles]
    figures = [[problem, sampler, *_cells(each)] for (sampler, problem), each in found.items()]
    rivals = {peer: [peer] for peer in PEERS} | {"The best on each problem": PEERS}
    leads = [
        [name, *(_lead(found, problems, peers, title) for title in titles)]
        for name, peers in rivals.items()
    ]
    faults = [
        "Left out: {sampler} on {problem}, seed {seed}: {fault}".format(**run)
        for run in runs
        if "fault" in run
    ]
    tables = table(header, figures), table(["Times better than", *titles], leads)
    return "\n\n".join([*tables, *faults])


def _cells(each: Summary) -> list[str]:
    seconds, per_second, per_call = each.costs.values()
    bound = "> " * each.is_cut_off
    return [
        str(each.seeds),
        _shown(each.calls, "{:,.0f}"),
        _shown(each.quoted, "{:.4f}" if each.seeds else "({:g})"),
        _shown(each.measured, "{:.4f}"),
        _shown(seconds, bound + "{:.1f}"),
        _shown(per_second, bound + "{:.2g}"),
        _shown(per_call, "{:,.1f}"),
    ]


def _lead(
    found: dict[tuple[str, str], Summary], problems: Sequence[str], peers: list[str], title: str
) -> str:
    """The geometric mean of the best peer's cost over ours, where both are known."""
    costs = {key: cost for key, each in found.items() if not math.isnan(cost := each.costs[title])}
    ratios = [
        min(theirs) / costs[OURS, problem]
        for problem in problems
        if (OURS, problem) in costs
        and (theirs := [costs[peer, problem] for peer in peers if (peer, problem) in costs])
    ]
    return f"{geometric_mean(ratios):,.1f} ({len(ratios)} of {len(problems)})" if ratios else "-"


def _shown(value: float, form: str) -> str:
    return "-" if math.isnan(value) else form.format(value)
