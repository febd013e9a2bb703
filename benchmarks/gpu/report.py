"""Markdown tables of the runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.gpu.worker import OURS, PEERS
from benchmarks.markdown import table
from benchmarks.nuts.runs import Run

AIM = 3
COLUMNS = {
    "compile_time": ("Compiling, s", "{:.1f}"),
    "sampling_time": ("Sampling, s", "{:.2f}"),
    "ess": ("Least bulk ESS", "{:,.0f}"),
    "ess_per_second": ("ESS/s", "{:,.0f}"),
}

Groups = Mapping[tuple[str, str, str], Sequence[Run]]  # by problem, dtype and sampler


def report(runs: Sequence[Run], device: Mapping[str, str], scale: str) -> str:
    """The medians of the right runs, our lead over the best peer, and why any run was left out."""
    groups = defaultdict(list)
    for run in runs:
        groups[run["problem"], run["dtype"], run["sampler"]].append(run)
    title = "Device: {kind} ({platform}), jax {jax}.".format_map(device)
    is_trial = scale == "small"
    title += " These are the small sizes, which say nothing of the aim." * is_trial
    left_out = (
        "Left out: {sampler} on {problem} in {dtype}, seed {seed}: {faults[0]}".format_map(run)
        for run in runs
        if run["faults"]
    )
    return "\n\n".join([title, _figures(groups), _leads(groups, is_trial), *left_out])


def _median(runs: Sequence[Run], name: str) -> float | None:
    values = [run[name] for run in runs if not run["faults"]]
    return median(values) if values else None


def _figures(groups: Groups) -> str:
    rows = []
    for key, runs in groups.items():
        medians = [(_median(runs, name), form) for name, (_, form) in COLUMNS.items()]
        cells = ("-" if value is None else form.format(value) for value, form in medians)
        rows.append([*key, f"{sum(not run['faults'] for run in runs)} of {len(runs)}", *cells])
    titles = (title for title, _ in COLUMNS.values())
    return table(["Problem", "Precision", "Sampler", "Right", *titles], rows)


def _leads(groups: Groups, is_trial: bool) -> str:
    rates = {key: _median(runs, "ess_per_second") for key, runs in groups.items()}
    rows = []
    for (problem, dtype, sampler), rate in rates.items():
        if sampler not in OURS:
            continue
        peers = [(x, peer) for peer in PEERS if (x := rates.get((problem, dtype, peer)))]
        cells = ["-", "-"]
        if rate and peers:
            best, peer = max(peers)
            verdict = "-" if is_trial else "met" if rate >= AIM * best else "missed"
            cells = [f"{rate / best:.2f} ({peer})", verdict]
        rows.append([problem, dtype, sampler, *cells])
    header = ["Problem", "Precision", "Sampler", "Times the best peer's ESS/s", f"Aim of {AIM}"]
    return table(header, rows)
