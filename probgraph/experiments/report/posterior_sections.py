"""The posterior as a table, and beside its prior."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from probgraph.experiments.config import notes
from probgraph.experiments.config.problems import is_auxiliary
from probgraph.experiments.report import figures, words
from probgraph.experiments.report.checks import Conflict
from probgraph.experiments.report.page import Picture, Section
from probgraph.experiments.report.simulations import Draws
from probgraph.experiments.report.subject import MAX_PLOTTED, Subject
from probgraph.inference.results import display, inference_data
from probgraph.models import Epidemic

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS, MAX_ENTRIES, BINS = 60, 12, 40
_VALUES = {"mean": "Mean", "sd": "SD", "q5": "5%", "median": "Median", "q95": "95%"}
_DIAGNOSTICS = {
    "ess_bulk": ("Bulk ESS", ",.0f"),
    "ess_tail": ("Tail ESS", ",.0f"),
    "r_hat": ("R-hat", ".3f"),
}


def summary_section(subject: Subject) -> Section:
    section = Section("Summary")
    with section.attempt("The summary"):
        counts = _rows_for_each(subject)
        table = _table(subject, {name: count for name, count in counts.items() if count})
        extra = {key: x for key, x in _DIAGNOSTICS.items() if subject.has_chains}
        section.say(
            "Each value has a 90% chance of lying between its 5% and 95% points. "
            + "ESS is the number of independent draws that these are worth; R-hat is near 1 when "
            "the chains agree." * bool(extra)
        )
        rows = (
            [
                str(label),
                *(words.number(row[key], _digits(row["median"], row["sd"])) for key in _VALUES),
                *(_format_statistic(row[key], form) for key, (_, form) in extra.items()),
            ]
            for label, row in table.iterrows()
        )
        section.table(["Variable", *_VALUES.values(), *(name for name, _ in extra.values())], rows)
        if isinstance(subject.model, Epidemic):
            for note in notes.about_peak(subject.posterior):
                section.say(note)
        if cut := [x for x, count in counts.items() if count < subject.posterior[x][0, 0].size]:
            section.omit(f"Entries of {words.join(cut, 10)}, for space. pg.summary has them all.")
    return section


def _rows_for_each(subject: Subject) -> dict[str, int]:
    """How many of each variable's entries to show: single numbers first, then latent arrays."""
    sizes = {name: math.prod(x.shape[2:]) for name, x in subject.posterior.items()}
    sizes = {name: x for name, x in sizes.items() if not is_auxiliary(subject.model, name)}
    counts: dict[str, int] = {}
    for name in sorted(sizes, key=lambda x: (sizes[x] > 1, x not in subject.latents)):
        dims = subject.posterior[name].dims
        is_curve = isinstance(subject.model, Epidemic) and "day" in dims
        is_curve |= "date" in dims and name not in subject.latents and sizes[name] > MAX_ENTRIES
        room = MAX_ROWS - sum(counts.values())
        counts[name] = 0 if is_curve and counts else min(sizes[name], MAX_ENTRIES, room)
    return counts


def _table(subject: Subject, counts: dict[str, int]) -> pd.DataFrame:
    arrays = [(subject.posterior[name], count) for name, count in counts.items()]
    if subject.nested is None:
        draws = np.concatenate([inference_data.scalars(x)[:count] for x, count in arrays])
        table = display.summary(
            inference_data.to_arviz({"posterior": {"x": np.moveaxis(draws, 0, -1)}})
        )
    else:  # its weighted points are more exact than draws from them
        kept = np.concatenate([np.arange(x[0, 0].size) < count for x, count in arrays])
        table = subject.nested.summary(list(counts))[kept]
    return table.set_axis([row for x, count in arrays for row in inference_data.labels(x)[:count]])


def _digits(middle: float, sd: float) -> int:
    """The digits that show the spread, however small it is beside the value."""
    if not 0 < sd < abs(middle) < math.inf:
        return 3
    return min(max(3, 2 + math.floor(math.log10(abs(middle) / sd))), 15)


def _format_statistic(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else words.number(value)


def prior_section(subject: Subject, prior: Draws, conflicts: Sequence[Conflict]) -> Section:
    section = Section("Prior and posterior")
    shown = {x.label: (x.prior, x.posterior) for x in conflicts}
    for name in sorted(prior.values, key=lambda x: prior.values[x].size):
        before, variable = prior.values[name], subject.posterior[name]
        pairs = zip(before.reshape(len(before), -1).T, inference_data.scalars(variable))
        shown |= {
            k: x for k, x in zip(inference_data.labels(variable), pairs) if k in subject.parameters
        }
    if shown:
        section.say(
            "Grey is the prior and blue the posterior, each scaled to the same height. Where the "
            "two are alike, the data have said little, and the answer is the prior's."
        )
        with section.attempt("The plots of prior and posterior"):
            section.gallery(_overlay(k, *x) for k, x in list(shown.items())[:MAX_PLOTTED])
    elif not prior.omissions:
        section.omit("The plots of prior and posterior: no latent varies.")
    if (rest := len(shown) - MAX_PLOTTED) > 0:
        section.omit(f"Plots of {words.pluralize(rest, 'more parameter')}, for space.")
    section.omit(*prior.omissions)
    return section


def _overlay(name: str, prior: np.ndarray, posterior: np.ndarray) -> Picture:
    """Histograms over the posterior and the bulk of the prior, unless that would hide the first."""
    prior, posterior = (x[np.isfinite(x)].astype(float) for x in (prior, posterior))
    low, high = np.quantile(posterior, [0.002, 0.998])
    ends, reach = np.quantile(prior, [0.02, 0.98]), 8 * (high - low)
    if ends[0] < high and low < ends[1]:
        ends = np.clip(ends, low - reach, high + reach)
    axes = figures.panel()
    for label, colour, x, window in (
        ("Prior", figures.GREY, prior, (min(ends[0], low), max(ends[1], high))),
        ("Posterior", figures.BLUE, posterior, (low, high)),
    ):
        counts, edges = np.histogram(x, _edges(x, *window))
        heights = counts / counts.max(initial=1)
        axes.stairs(heights, edges, fill=True, color=colour, alpha=0.55, label=label)
    axes.set(yticks=[], ylim=(0, 1.25))
    axes.spines["left"].set_visible(False)
    axes.legend(loc="upper right", ncols=2, borderaxespad=0)
    before, after = (words.span(*np.quantile(x, [0.05, 0.95])) for x in (prior, posterior))
    text = f"90% of {name} is from {before} in the prior, and from {after} in the posterior."
    return figures.picture(axes, name, text)


def _edges(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Bins of at least twenty draws on average, or for counts, of equally many whole numbers."""
    if (x == np.round(x)).all() and high - low < 1e9:
        step = max(round((high - low) / BINS), 1)
        return np.arange(math.floor(low) - 0.5, math.ceil(high) + step, step)
    inside = int(np.count_nonzero((low <= x) & (x <= high)))
    return np.linspace(low, high, 1 + min(max(inside // 20, 4), BINS))
