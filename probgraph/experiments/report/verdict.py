"""What the checks add up to, in plain words."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from probgraph.experiments.report import skill, words
from probgraph.experiments.report.checks import Check, Conflict
from probgraph.experiments.report.skill import Skill
from probgraph.experiments.report.subject import APPROXIMATIONS, Subject
from probgraph.inference.results import diagnostics
from probgraph.models import Epidemic
from probgraph.models.surveillance.backtest import Backtest

MIN_BFMI = 0.3
_FEW_CHAINS, _POOLED_DRAWS = 8, 1000
MAX_FINDINGS = 4  # of each kind
FEW_DIVERGENT, MANY_DIVERGENT = 0.001, 0.01  # shares of the draws

_EPIDEMIC = (
    "Check the population and whether the counts are incidence or prevalence. Then let "
    "transmission change with time, or model how the counts were reported."
)
_RIDGE = (
    "Counts pin down an outbreak's rate of growth, and leave R0 and the periods to trade off along "
    "a curved ridge. Fix each period that you know by a number in place of its prior, or narrow it."
)
_PERIODS = {"latent_period", "infectious_period", "gamma"}
_PRIOR = (
    "Check the units of {}. Unless you are sure of its prior, widen it and fit again; if you are, "
    "suspect the likelihood or the data."
)
_ONWARD = (
    "Compare it with a rival model, and see whether other reasonable priors change your "
    "conclusion. Passing these checks does not show that a model is true."
)
_ANOTHER = (
    "Weigh its forecasts against the latest complete count, and compare other models with "
    "task=backtest. More places or earlier seasons help the default forecaster."
)
_TROUBLE = "Do not rely on this fit yet: the sampler had trouble."
_FEW = (
    "So few divergences seldom change the answer. To be sure, fit again with a higher "
    "target_accept, and compare."
)
_WIDER = "Plan for counts outside the forecast's ranges."
_UNTESTED = "Test the forecaster on past dates, with models.backtest or task=backtest."


@dataclass(frozen=True)
class Verdict:
    """The outcome of a report's checks. Printing it gives the reasons and what to try next.

    Attributes:
        headline: The verdict in one sentence.
        grade: "good", "caution" or "bad", which is the headline's colour on the page.
        converged: Whether the sampler's own checks passed. This and the next three are None if
            nothing could be checked.
        fits: Whether the data look like the fitted model's replicates of them.
        agrees_with_prior: Whether no posterior lies far out in its prior.
        beats_baseline: Whether past forecasts scored better than repeating the last count.
        findings: What is wrong, how past forecasts scored, and whether there are several modes.
        advice: What to try next.
        omissions: What the checks had to leave out, and why.
    """

    headline: str
    grade: str
    converged: bool | None = None
    fits: bool | None = None
    agrees_with_prior: bool | None = None
    beats_baseline: bool | None = None
    findings: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    omissions: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether no check failed, and the sampler converged or the forecasts beat the baseline.

        A backtest tries the whole method, so it vouches for an approximate fit too.
        """
        checks = self.converged, self.fits, self.agrees_with_prior, self.beats_baseline
        return bool(self.converged or self.beats_baseline) and False not in checks

    def __str__(self) -> str:
        lines = [self.headline]
        for heading, texts in by_heading(self).items():
            lines.append(f"{heading}:")
            lines += [textwrap.indent(f"- {text}", "  ") for text in texts]
        return "\n".join(lines)


def by_heading(verdict: Verdict) -> dict[str, tuple[str, ...]]:
    """The sentences under each heading that has any."""
    named = {"Found": verdict.findings, "Try next": verdict.advice, "Left out": verdict.omissions}
    return {heading: texts for heading, texts in named.items() if texts}


def judge(
    subject: Subject,
    checks: Sequence[Check],
    conflicts: Sequence[Conflict] | None,
    omissions: Sequence[str],
) -> Verdict:
    """Put the checks together. `conflicts` is None if no prior could be compared."""
    troubles, unchecked = _sampler_problems(subject)
    failed, clashes = [x for x in checks if x.missed], list(conflicts or ())
    findings = [*troubles]
    kinds: dict[str, Sequence[Check | Conflict]] = {"observed": failed, "latent": clashes}
    for kind, found in kinds.items():
        findings += [x.finding() for x in found[:MAX_FINDINGS]]
        if rest := len(found[MAX_FINDINGS:]):
            findings.append(f"The same holds for {words.pluralize(rest, f'more {kind} variable')}.")

    divergent = _divergences(subject) if len(troubles) == 1 else None
    if not troubles or (divergent and divergent.are_few):
        findings += _about_modes(subject)

    advice = []
    if divergent and divergent.are_few:
        advice.append(_FEW)
    elif troubles and (failed or clashes):
        advice.append("A model at odds with its data is often hard to sample, so mend that first.")
    elif troubles:
        advice.append("Mend the sampling as suggested above, and fit again with another seed.")
    if troubles and isinstance(subject.model, Epidemic) and _PERIODS & set(subject.latents):
        advice.append(_RIDGE)
    if clashes:
        advice.append(_PRIOR.format(words.join(x.label for x in clashes)))
    if failed and isinstance(subject.model, Epidemic):
        advice.append(_EPIDEMIC)
    else:
        advice += dict.fromkeys(x.advice for check in failed for x in check.missed[:2])
    if subject.method in APPROXIMATIONS:
        advice.append("Fit it with pg.sample, and see whether the answers agree.")
    converged = False if troubles else None if unchecked else True
    fits, agrees = not failed if checks else None, None if conflicts is None else not conflicts
    return Verdict(
        *_headline(converged, fits, agrees, divergent),
        converged=converged,
        fits=fits,
        agrees_with_prior=agrees,
        findings=tuple(findings),
        advice=tuple(advice or [_ONWARD]),
        omissions=(*unchecked, *omissions, *_single_chain_note(subject)),
    )


def judge_skill(backtest: Backtest | None, subject: str = "forecast") -> Verdict:
    """The verdict on a forecaster's record alone. It needs no fit, and writes no page.

    Args:
        backtest: The record, if there is one.
        subject: What the headline warns against: the "forecast", or the "model" if none was made.
    """
    if backtest is None or (found := Skill.of(backtest)) is None:
        headline = "This forecast is untested: no past forecasts were compared with what happened."
        return Verdict(headline, "caution", advice=(_UNTESTED,))
    advice = [_ANOTHER] * (not found.beats_baseline) + [_WIDER] * found.is_overconfident
    if found.ratio >= skill.MUCH_WORSE:
        headline, grade = f"Do not rely on this {subject}: {found.outcome}.", "bad"
    elif not found.beats_baseline:
        headline, grade = f"Use this {subject} with care: {found.outcome}.", "caution"
    else:
        narrow = ", but its ranges were too narrow" * found.is_overconfident
        headline, grade = f"{found.outcome.capitalize()}{narrow}.", "caution" if narrow else "good"
    return Verdict(
        headline,
        grade,
        beats_baseline=found.beats_baseline,
        findings=(f"{found.about_error} {found.about_coverage}",),
        advice=tuple(advice),
        omissions=tuple(skill.limits(backtest)),
    )


def judge_forecast(fit: Verdict, record: Verdict) -> Verdict:
    """A forecast's verdict. Its record leads, since a model can fit the past and forecast badly."""
    headline, grade = record.headline, record.grade
    has_fault = False in (fit.converged, fit.fits, fit.agrees_with_prior)
    if record.grade != "bad" and fit.headline == _TROUBLE:
        also = f" {headline.split(': ')[1].capitalize()}" if record.beats_baseline is False else ""
        headline = f"Do not rely on this forecast yet: the model's fit did not settle.{also}"
        grade = "bad"
    elif record.grade != "bad" and has_fault:
        if fit.fits is False:
            headline += " The model misses some patterns in the counts."
        else:
            headline += " The checks of its fit found a lesser fault."
        grade = "caution"
    return replace(
        fit,
        headline=headline,
        grade=grade,
        beats_baseline=record.beats_baseline,
        findings=record.findings + fit.findings,
        advice=record.advice + (fit.advice if has_fault else ()),
        omissions=record.omissions + fit.omissions,
    )


class _Divergences(NamedTuple):
    """How many draws diverged, and how many there are in all."""

    diverged: int
    draws: int

    @property
    def are_few(self) -> bool:
        return self.diverged <= max(FEW_DIVERGENT * self.draws, 1)

    @property
    def are_many(self) -> bool:
        return self.diverged > max(MANY_DIVERGENT * self.draws, 1)


def _divergences(subject: Subject) -> _Divergences | None:
    count = int(subject.stats["diverging"].sum()) if "diverging" in subject.stats else 0
    return _Divergences(count, subject.chains * subject.draws) if count else None


def _headline(
    converged: bool | None, fits: bool | None, agrees: bool | None, divergent: _Divergences | None
) -> tuple[str, str]:
    """A fit's headline and grade. `divergent` is given if the sampler had no other problem."""
    start = "The sampler converged" if converged else "The method's accuracy is unchecked"
    joint, grade = "but" if converged else "and", "good" if converged else "caution"
    if converged is False:
        if divergent is None or divergent.are_many:
            return _TROUBLE, "bad"
        tally = f"{words.pluralize(divergent.diverged, 'divergence')} in {divergent.draws:,} draws"
        if divergent.are_few:
            start, joint = f"The sampler ran well apart from {tally}", "but"
        elif False in (fits, agrees):
            start = f"The sampler had {tally}"
        else:
            return f"Use this fit with care: the sampler had {tally}.", grade
    if fits is False:
        return f"{start}, {joint} the model does not fit the data.", "bad"
    if agrees is False:
        return f"{start}, {joint} the posterior lies far out in the prior.", "bad"
    if fits is None:
        return f"{start}; the fit to data was not checked.", "caution"
    return f"{start}, {'but' if converged is None else 'and'} the model reproduces the data.", grade


def bfmi(energy: np.ndarray) -> np.ndarray:
    """Each chain's Bayesian fraction of missing information (Betancourt 2016).

    Of many short chains one would be low by chance, so they are pooled in groups.
    """
    groups = np.array_split(
        energy, min(len(energy), max(energy.size // _POOLED_DRAWS, _FEW_CHAINS))
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.array([np.mean(np.diff(x) ** 2) / np.var(x, ddof=1) for x in groups])


def _sampler_problems(subject: Subject) -> tuple[list[str], list[str]]:
    """The problems of the run, and the checks of it that could not be made."""
    if subject.nested is not None:
        return list(subject.nested.warnings), []
    if subject.method == "nested":
        stopped = subject.attrs.get("stopped", "converged")
        early = [] if stopped == "converged" else [f"Nested sampling stopped early: {stopped}."]
        return early, ["The checks of the run: only the NestedResult itself holds them."]
    if not subject.has_chains:
        return [], ["The check of convergence: these draws are from an approximation."]
    found = diagnostics.problems(subject.idata)
    if subject.attrs.get("interrupted"):
        found.append(f"The run was interrupted after {subject.draws:,} draws of each chain.")
    if count := subject.attrs.get("nan_proposals"):
        found.append(f"The likelihood was NaN at {count:,} proposals. Look for an overflow.")
    # Tempering reaches the tails by its hotter rungs, and its round trips are the check of that.
    has_bfmi = subject.draws > 1 and subject.method != "tempering"
    if has_bfmi and subject.energy is not None and (least := bfmi(subject.energy).min()) < MIN_BFMI:
        found.append(
            f"The energy changes too slowly (BFMI {least:.2f}, under {MIN_BFMI}), so the "
            "tails may be poorly explored. Reparameterise the model, or use lighter tails."
        )
    if not found and not subject.parameters:
        return [], ["The check of convergence: nothing varies among the draws."]
    return found, []


def _about_modes(subject: Subject) -> list[str]:
    """What jumps or tempering found."""
    attrs, found = subject.attrs, []
    if (masses := subject.mode_masses).size and np.isfinite(masses).all():
        shares = words.join(f"{words.rounded(100 * x, 2)}%" for x in masses)
        found.append(
            f"The posterior has {len(masses)} separate modes, with {shares} of its mass. That is "
            "no fault, but a mean or a median may fall between them."
        )
    if {"round_trips", "log_evidence"} <= attrs.keys():
        found.append(
            f"Tempering made {words.pluralize(attrs['round_trips'], 'round trip')}, and gives a "
            f"log evidence of {attrs['log_evidence']:.3f} ± {attrs['log_evidence_error']:.3f}."
        )
    return found


def _single_chain_note(subject: Subject) -> list[str]:
    if subject.has_chains and subject.chains == 1:
        return ["The comparison of chains: there is only one, so its two halves were compared."]
    return []
