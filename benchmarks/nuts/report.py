"""Markdown tables of the runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median
from typing import Any

from benchmarks.nuts.worker import SAMPLERS

Run = dict[str, Any]

OURS, *PEERS = SAMPLERS
COLUMNS = {
    "total_time": ("Process to result, s", "{:.2f}"),
    "compile_time": ("Compiling, s", "{:.2f}"),
    "sampling_time": ("Sampling, s", "{:.3f}"),
    "ess_bulk": ("Bulk ESS", "{:,.0f}"),
    "ess_per_second": ("ESS/s", "{:,.0f}"),
}


def report(runs: Sequence[Run]) -> str:
    """The medians of the right runs, our lead over the best peer, and why any run was left out."""
    posteriors = dict.fromkeys(run["posterior"] for run in runs)
    figures, leads = [], {}
    for posterior in posteriors:
        medians = {}
        for sampler in SAMPLERS:
            tried = [r for r in runs if (r["posterior"], r["sampler"]) == (posterior, sampler)]
            right = [run for run in tried if not run["faults"]]
            cells = ["-"] * len(COLUMNS)
            if right:
                medians[sampler] = {key: median(run[key] for run in right) for key in COLUMNS}
                cells = [form.format(medians[sampler][key]) for key, (_, form) in COLUMNS.items()]
            if tried:
                figures.append([posterior, sampler, f"{len(right)} of {len(tried)}", *cells])
        if lead := _lead(medians):
            leads[posterior] = lead

    rows = [[name, *(f"{x:.2f}" for x in lead)] for name, lead in leads.items()]
    if leads:
        means = (f"{geometric_mean(column):.2f}" for column in zip(*leads.values()))
        rows.append([f"Geometric mean of {len(leads)} of {len(posteriors)}", *means])
    sections = [
        _table(
            ["Posterior", "Sampler", "Right", *(title for title, _ in COLUMNS.values())], figures
        ),
        _table(["Against the best peer", "Times sooner", "Times the ESS/s"], rows),
        *(
            f"Left out: {run['sampler']} on {run['posterior']}, seed {run['seed']}: "
            f"{run['faults'][0]}"
            for run in runs
            if run["faults"]
        ),
    ]
    return "\n\n".join(sections)


def _lead(medians: dict[str, dict[str, float]]) -> tuple[float, float] | None:
    """Our ratios to the best peer on each measure, if both sides have a right run."""
    peers = [medians[peer] for peer in PEERS if peer in medians]
    if OURS not in medians or not peers:
        return None
    return (
        min(peer["total_time"] for peer in peers) / medians[OURS]["total_time"],
        medians[OURS]["ess_per_second"] / max(peer["ess_per_second"] for peer in peers),
    )


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
