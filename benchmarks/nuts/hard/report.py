"""Markdown tables of the runs on the hard posteriors.

Our rate is the median over our right runs. If none is right, it can be a loss but not a lead. Any
other sampler's counts even if its fit is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.markdown import table
from benchmarks.nuts.runs import Run
from benchmarks.nuts.worker import EARLIER, OURS, PEERS, SAMPLERS

AGAINST = {"Over the earlier commit": [EARLIER], "Over the best peer": PEERS}
COLUMNS = {
    "total_time": ("Cold, s", "{:.1f}"),
    "sampling_time": ("Sampling, s", "{:.2f}"),
    "gradients": ("Gradients after warm-up", "{:,.0f}"),
    "divergences": ("Divergences", "{:,.0f}"),
    "ess_bulk": ("Bulk ESS", "{:,.0f}"),
    "peak_megabytes": ("Peak memory, MB", "{:,.0f}"),
}
ENOUGH_ESS = 400


class Rate(NamedTuple):
    """A sampler's smallest bulk ESS per second, or a bound on it if its runs were stopped."""

    value: float
    sampler: str
    is_bound: bool
    is_wrong: bool

    def __str__(self) -> str:
        return "< " * self.is_bound + _number(self.value) + "†" * self.is_wrong


class Lead(NamedTuple):
    """Our rate over a rival's, and the least it could be had every stopped rival finished."""

    ratio: float
    rival: Rate
    least: float

    def __str__(self) -> str:
        return "> " * self.rival.is_bound + _number(self.ratio)


def report(runs: Sequence[Run]) -> str:
    notes = (
        f"- {run['sampler']} on {run['posterior']}, seed {run['seed']}: {problems[0]}"
        for run in runs
        if (problems := run["faults"] or (run["sampler"] == OURS and run["warnings"]))
    )
    key = "† marks a wrong fit, and < or > a bound from a run that was stopped."
    return "\n\n".join([_summary(runs), _leads(runs), key, _figures(runs), "\n".join(notes)])


def ratios(runs: Sequence[Run]) -> dict[str, dict[str, float]]:
    """The panels of the chart."""
    found = {title: leads(runs, rivals) for title, rivals in AGAINST.items()}
    return {title: {k: x.ratio for k, x in each.items()} for title, each in found.items() if each}


def leads(runs: Sequence[Run], rivals: Sequence[str]) -> dict[str, Lead]:
    """Over the fastest rival that finished or, if none did, over the highest bound."""
    found = {}
    for posterior in _posteriors(runs):
        own = [run for run in _select(runs, posterior, OURS) if "bulk_per_second" in run]
        right = [run for run in own if not run["faults"]]
        theirs = [rate for name in rivals if (rate := _rate(_select(runs, posterior, name)))]
        if own and theirs:
            best = max([rate for rate in theirs if not rate.is_bound] or theirs)
            ours = median(run["bulk_per_second"] for run in right or own)
            ours = ours if right else min(ours, best.value)
            found[posterior] = Lead(ours / best.value, best, ours / max(theirs).value)
    return found


def _summary(runs: Sequence[Run]) -> str:
    rows, count = [], len(_posteriors(runs))
    for title, rivals in AGAINST.items():
        if found := leads(runs, rivals):
            mean = _number(geometric_mean(lead.ratio for lead in found.values()))
            bound = "> " * any(lead.rival.is_bound for lead in found.values())
            worst = min(found, key=found.__getitem__)
            text = f"{bound}{mean} times in geometric mean ({len(found)} of {count})"
            text += f"; worst {found[worst]} ({worst})"
            rows.append([f"Smallest bulk ESS per second, {title.lower()}", text])
    ours = [own for name in _posteriors(runs) if (own := _select(runs, name, OURS))]
    if ours:
        clean = sum(all(map(_is_clean, own)) for own in ours)
        text = f"{clean} of {len(ours)}, on {min(map(len, ours))} seed(s)"
        rows.append(["Right, and with no warning, at the defaults", text])
    if insteval := _select(runs, "insteval", OURS):
        text = "not reached"
        if all(not run["faults"] and run["ess_bulk"] >= ENOUGH_ESS for run in insteval):
            seconds, megabytes, ess = (
                _median(insteval, key) for key in ("total_time", "peak_megabytes", "ess_bulk")
            )
            text = f"{seconds:.1f} s and {megabytes / 1000:.2f} GB, for an ESS of {ess:,.0f}"
        rows.append([f"InstEval, cold, to an ESS of {ENOUGH_ESS}", text])
    return table(["Measure", "Result"], rows)


def _leads(runs: Sequence[Run]) -> str:
    earlier, peers = (leads(runs, rivals) for rivals in AGAINST.values())
    rows = []
    for name in _posteriors(runs):
        cells = ["-"] * 3
        if lead := peers.get(name):
            cells = [str(lead), lead.rival.sampler + "†" * lead.rival.is_wrong, _number(lead.least)]
        rows.append([name, str(earlier.get(name, "-")), *cells])
    header = ["Times the ESS per second", *AGAINST, "That peer", "At least, with stopped peers"]
    return table(header, rows)


def _figures(runs: Sequence[Run]) -> str:
    rows = []
    for posterior in _posteriors(runs):
        for sampler in SAMPLERS:
            if own := _select(runs, posterior, sampler):
                right = f"{sum(not run['faults'] for run in own)} of {len(own)}"
                cells = (
                    "-" if (value := _median(own, key)) is None else form.format(value)
                    for key, (_, form) in COLUMNS.items()
                )
                chains, rate = str(own[0]["chains"]), str(_rate(own) or "-")
                rows.append([posterior, sampler, chains, right, rate, *cells])
    header = ["Posterior", "Sampler", "Chains", "Right", "Bulk ESS/s"]
    return table([*header, *(title for title, _ in COLUMNS.values())], rows)


def _rate(runs: Sequence[Run]) -> Rate | None:
    if finished := [run for run in runs if "bulk_per_second" in run]:
        is_wrong = any(run["faults"] for run in finished)
        return Rate(_median(finished, "bulk_per_second"), runs[0]["sampler"], False, is_wrong)
    if bound := _median(runs, "max_bulk_per_second"):
        return Rate(bound, runs[0]["sampler"], True, False)
    return None


def _is_clean(run: Run) -> bool:
    return not (run["faults"] or run["warnings"])


def _median(runs: Sequence[Run], key: str) -> float | None:
    values = [run[key] for run in runs if key in run]
    return median(values) if values else None


def _number(x: float) -> str:
    return f"{x:,.0f}" if x >= 10 else f"{x:#.2g}"


def _posteriors(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(run["posterior"] for run in runs))


def _select(runs: Sequence[Run], posterior: str, sampler: str) -> list[Run]:
    return [run for run in runs if (run["posterior"], run["sampler"]) == (posterior, sampler)]
