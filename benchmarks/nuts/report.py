"""Markdown tables of the runs."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.markdown import table
from benchmarks.nuts.runs import Run
from benchmarks.nuts.worker import OURS, PEERS, SAMPLERS

COLUMNS = {
    "total_time": ("Cold, s", "{:.2f}"),
    "warm_time": ("Warm, s", "{:.2f}"),
    "compile_time": ("Compiling, s", "{:.2f}"),
    "sampling_time": ("Sampling, s", "{:.3f}"),
    "gradients": ("Gradients after warm-up", "{:,.0f}"),
    "bulk_per_second": ("Bulk ESS/s", "{:,.0f}"),
    "tail_per_second": ("Tail ESS/s", "{:,.0f}"),
    "peak_megabytes": ("Peak memory, MB", "{:,.0f}"),
}
# A title, and the power of ours over theirs that is above 1 when we lead.
MEASURES = {
    "total_time": ("Cold process to result", -1),
    "warm_time": ("Warm cache to result", -1),
    "bulk_per_second": ("Bulk ESS per second", 1),
}


class Lead(NamedTuple):
    """How many times better than the best peer we are, and which peer that is."""

    ratio: float
    peer: str


Leads = dict[str, dict[str, Lead]]  # by measure, and then by posterior


def report(runs: Sequence[Run]) -> str:
    """The medians of the right runs, our lead over the best peer, and why any run was left out."""
    posteriors = list(dict.fromkeys(run["posterior"] for run in runs))
    left_out = (
        f"Left out: {run['sampler']} on {run['posterior']}, seed {run['seed']}: {run['faults'][0]}"
        for run in runs
        if run["faults"]
    )
    tables = _figures_table(runs, posteriors), _leads_table(leads(runs), posteriors)
    return "\n\n".join([*filter(None, tables), *left_out])


def leads(runs: Sequence[Run]) -> Leads:
    """Our lead on each measure and posterior for which both sides have a right run."""
    found: Leads = {}
    for posterior in dict.fromkeys(run["posterior"] for run in runs):
        medians = {sampler: _medians(_select(runs, posterior, sampler)) for sampler in SAMPLERS}
        for key, (_, power) in MEASURES.items():
            each = [
                Lead((medians[OURS][key] / medians[peer][key]) ** power, peer)
                for peer in PEERS
                if key in medians[OURS] and key in medians[peer]
            ]
            if each:
                found.setdefault(key, {})[posterior] = min(each)
    return {key: found[key] for key in MEASURES if key in found}


def ratios(runs: Sequence[Run]) -> dict[str, dict[str, float]]:
    """The panels of the chart."""
    return {
        MEASURES[key][0]: {name: lead.ratio for name, lead in column.items()}
        for key, column in leads(runs).items()
    }


def contenders(runs: Sequence[Run], posterior: str) -> set[str]:
    """We, and the peers within a tenth of the best on some measure; all, if no peer was right."""
    medians = {peer: _medians(_select(runs, posterior, peer)) for peer in PEERS}
    found = set()
    for key, (_, power) in MEASURES.items():
        scores = {peer: own[key] ** power for peer, own in medians.items() if key in own}
        found |= {peer for peer, score in scores.items() if 1.1 * score >= max(scores.values())}
    return {OURS, *(found or PEERS)}


def _mean_lead(column: dict[str, Lead]) -> float:
    return geometric_mean(lead.ratio for lead in column.values())


def _select(runs: Sequence[Run], posterior: str, sampler: str) -> list[Run]:
    return [run for run in runs if (run["posterior"], run["sampler"]) == (posterior, sampler)]


def _medians(runs: Sequence[Run]) -> dict[str, float]:
    right = [run for run in runs if not run["faults"]]
    columns = {key: [run[key] for run in right if key in run] for key in COLUMNS}
    return {key: median(values) for key, values in columns.items() if values}


def _figures_table(runs: Sequence[Run], posteriors: list[str]) -> str:
    rows = []
    for posterior in posteriors:
        for sampler in SAMPLERS:
            if tried := _select(runs, posterior, sampler):
                right, medians = sum(not run["faults"] for run in tried), _medians(tried)
                cells = (
                    form.format(medians[key]) if key in medians else "-"
                    for key, (_, form) in COLUMNS.items()
                )
                rows.append([posterior, sampler, f"{right} of {len(tried)}", *cells])
    return table(["Posterior", "Sampler", "Right", *(name for name, _ in COLUMNS.values())], rows)


def _leads_table(found: Leads, posteriors: list[str]) -> str:
    if not found:
        return ""
    columns = found.values()
    rows = [
        [name, *("{:.2f} ({})".format(*each[name]) if name in each else "-" for each in columns)]
        for name in posteriors
    ]
    means = (f"{_mean_lead(each):.2f} ({len(each)} of {len(posteriors)})" for each in columns)
    header = ["Times better than the best peer", *(MEASURES[key][0] for key in found)]
    return table(header, [*rows, ["Geometric mean", *means]])
