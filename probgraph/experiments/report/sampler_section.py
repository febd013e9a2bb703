"""How the sampler moved: trace, rank, pair and energy plots, or the course of a nested run."""

from __future__ import annotations

import itertools

import numpy as np
from matplotlib.figure import Figure

from probgraph.experiments.report import figures, words
from probgraph.experiments.report.page import Picture, Section
from probgraph.experiments.report.subject import Subject, evenly_spaced
from probgraph.experiments.report.verdict import MIN_BFMI, bfmi
from probgraph.inference.nested import NestedResult
from probgraph.inference.results import inference_data

MAX_CHAINS, MAX_DRAWS, MIN_DRAWS = len(figures.CHAIN_COLOURS), 1000, 8
MAX_RANKED = 250  # a rank plot is slow, and reads best from draws that are nearly independent
MAX_PAIRS, MAX_PAIRED, MAX_DOTS = 6, 200, 2000


def sampler_section(subject: Subject) -> Section:
    section = Section("Sampling")
    if subject.nested is not None:
        with section.attempt("The course of the run"):
            _nested_run(section, subject.nested)
    if subject.mode_masses.size:
        with section.attempt("The table of modes"):
            _modes(section, subject)
    if "round_trips" in subject.attrs:
        _ladder(section, subject)
    if not subject.has_chains:
        section.omit("Trace, rank and energy plots: these draws do not come from Markov chains.")
    elif not subject.plotted or subject.draws < MIN_DRAWS:
        section.omit("Trace, rank and energy plots: there are too few draws that differ.")
    else:
        if rest := len(subject.parameters) - len(subject.plotted):
            section.omit(
                f"Plots of {words.pluralize(rest, 'more parameter')}: the first few and the "
                "slowest are shown. The verdict covers them all."
            )
        if subject.chains > MAX_CHAINS or subject.draws > MAX_DRAWS:
            section.omit(
                f"Some draws, in the trace and rank plots: they show at most {MAX_CHAINS} chains, "
                f"each thinned to at most {MAX_DRAWS:,} draws."
            )
        for what, part in {"Trace": _traces, "Rank": _ranks, "Energy": _energy}.items():
            section.heading(what)
            with section.attempt(f"The {what.lower()} plot"):
                part(section, subject)
    section.heading("Pairs")
    with section.attempt("The pair plot"):
        _pairs(section, subject)
    return section


def _nested_run(section: Section, result: NestedResult) -> None:
    section.say(
        "The contours shrink from left to right. The posterior mass should rise and fall well "
        "before the end, and the log evidence should level off."
    )
    figure = result.plot_run(figure=Figure())
    figure.set_size_inches(5, 5.5)
    description = "Live points, likelihood, posterior mass and log evidence by prior volume."
    section.gallery([figures.picture(figure, "The nested run", description)], wide=True)


def _modes(section: Section, subject: Subject) -> None:
    """Each mode's mass, and where it lies."""
    section.heading("Modes")
    section.say(
        f"{subject.attrs['jump_rate']:.1%} of the draws are in another mode than the draw before. "
        "The table gives each mode's mass, and the medians of some parameters within it."
    )
    modes = subject.stats["mode"].transpose(*inference_data.SAMPLE_DIMS).to_numpy()
    rows = (
        [
            str(k),
            "unknown" if np.isnan(mass) else f"{mass:.1%}",
            *(
                words.number(np.median(x[modes == k]) if k in modes else np.nan)
                for x in subject.plotted.values()
            ),
        ]
        for k, mass in enumerate(subject.mode_masses)
    )
    section.table(["Mode", "Mass", *subject.plotted], rows)


def _ladder(section: Section, subject: Subject) -> None:
    attrs = subject.attrs
    section.heading("Tempering")
    section.say(
        f"Points made {words.pluralize(attrs['round_trips'], 'round trip')} between the prior and "
        f"the posterior, over {attrs['rungs']} rungs. Each trip is a fresh chance to reach another "
        f"mode. The least rate of swaps between two rungs was {np.min(attrs['swap_rates']):.0%}."
    )


def _thinned_draws(subject: Subject, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The plotted scalars' draws, thinned, and whether any that each stands for diverged."""
    kept = evenly_spaced(subject.draws, min(subject.draws, most))
    draws = np.array([x[:MAX_CHAINS, kept] for x in subject.plotted.values()])
    return draws, np.logical_or.reduceat(_diverging(subject)[:MAX_CHAINS], kept, axis=1)


def _diverging(subject: Subject) -> np.ndarray:
    if "diverging" not in subject.stats:
        return np.zeros((subject.chains, subject.draws), bool)
    return subject.stats["diverging"].transpose(*inference_data.SAMPLE_DIMS).to_numpy().astype(bool)


def _traces(section: Section, subject: Subject) -> None:
    section.say(
        "Each colour is a chain. They should overlap in a level band, or in one for each mode, "
        "with no drift and no flat stretch. Black ticks mark any divergences."
    )
    panels = [figures.panel() for _ in subject.plotted]
    figures.trace(*_thinned_draws(subject, MAX_DRAWS), panels)
    pictures = []
    for axes, (name, x) in zip(panels, subject.plotted.items()):
        axes.set_title("")
        axes.tick_params(labelsize=9)
        figures.label(axes, "Draw" if subject.draws <= MAX_DRAWS else "Thinned draw")
        means = words.span(x.mean(axis=1).min(), x.mean(axis=1).max())
        pictures.append(
            figures.picture(axes, name, f"Trace of {name}. Chain means run from {means}.")
        )
    section.gallery(pictures)


def _ranks(section: Section, subject: Subject) -> None:
    draws, _ = _thinned_draws(subject, MAX_RANKED)
    section.say(
        f"From each chain {draws.shape[-1]} evenly spaced draws are taken, and all are ranked "
        f"together. If the chains agree, {figures.RANK_GUIDE}."
    )
    if subject.chains == 1:
        section.say("The two halves of the one chain stand in for chains.")
        draws = draws[..., draws.shape[-1] % 2 :].reshape(len(draws), 2, -1)
    panels = [figures.panel() for _ in subject.plotted]
    figures.rank(draws, panels)
    for axes in panels:
        axes.set_title("")
        figures.label(axes, "Rank among all draws")
    section.gallery(
        figures.picture(axes, name, f"The ranks of each chain's draws of {name}.")
        for axes, name in zip(panels, subject.plotted)
    )


def _energy(section: Section, subject: Subject) -> None:
    if subject.method == "tempering":
        section.omit("The energy plot: in tempering the hotter rungs reach the tails.")
        return
    if (energy := subject.energy) is None:
        section.omit("The energy plot: the result has no energies, which only NUTS and HMC give.")
        return
    section.say(
        "Blue is the spread of the energy, and orange that of its change from draw to draw. If "
        f"orange is much narrower, and BFMI is under {MIN_BFMI}, the tails are reached slowly."
    )
    figures.energy(energy, axes := figures.panel())
    figures.label(axes, "Energy, less its mean")
    found = bfmi(energy)
    unit = "chain" if len(found) == len(energy) else "group of chains"
    caption = f"Least BFMI of a {unit}: {found.min():.2f}"
    section.gallery([figures.picture(axes, caption, "Densities of the energy and of its changes.")])


def _pairs(section: Section, subject: Subject) -> None:
    names = list({**subject.plotted, **subject.parameters})[:MAX_PAIRED]
    if len(names) < 2:
        section.omit("The pair plot: fewer than two parameters vary.")
        return
    diverging = _diverging(subject).ravel()
    kept = evenly_spaced(diverging.size, min(diverging.size, MAX_DOTS))
    draws = np.array([subject.parameters[name].ravel() for name in names])
    ranks = np.array([np.sort(x).searchsorted(x) for x in draws[:, kept]])
    with np.errstate(divide="ignore", invalid="ignore"):
        correlation = np.nan_to_num(np.corrcoef(ranks))
    pairs = sorted(itertools.combinations(range(len(names)), 2), key=lambda x: -abs(correlation[x]))
    section.say(
        "A thin ridge means that the data fix only a combination of the two. "
        + "Orange draws diverged: where they gather, the sampler could not follow."
        * bool(diverging.any())
    )
    section.gallery(
        _pair([names[i], names[j]], draws[[i, j]], kept, diverging, correlation[i, j])
        for i, j in pairs[:MAX_PAIRS]
    )
    if len(pairs) > MAX_PAIRS:
        among = f" among {len(names)} parameters" * (len(names) < len(subject.parameters))
        section.omit(f"The other pairs: these {MAX_PAIRS} are the most correlated{among}.")


def _pair(
    names: list[str], draws: np.ndarray, kept: np.ndarray, diverging: np.ndarray, correlation: float
) -> Picture:
    axes = figures.panel()
    axes.plot(*draws[:, kept], ".", color=figures.BLUE, markersize=3.5, alpha=0.3, mew=0)
    axes.plot(*draws[:, diverging], ".", color=figures.ORANGE, markersize=5, mew=0)
    figures.label(axes, *names)
    caption = f"{names[1]} against {names[0]}"
    return figures.picture(axes, caption, f"{caption}, with rank correlation {correlation:.2f}.")
