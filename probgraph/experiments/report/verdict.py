"""What the checks add up to, in plain words."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probgraph.experiments.report import words
from probgraph.experiments.report.checks import Check, Conflict
from probgraph.experiments.report.subject import APPROXIMATIONS, Subject
from probgraph.inference.results import diagnostics, inference_data
from probgraph.models import Epidemic

MIN_BFMI = 0.3
_FEW_CHAINS, _POOLED_DRAWS = 8, 1000
MAX_FINDINGS = 4  # of each kind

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


@dataclass(frozen=True)
class Verdict:
    """The outcome of a report's checks. Printing it gives the reasons and what to try next.

    Attributes:
        converged: Whether the sampler's own checks passed. This and the next two are None if
            nothing could be checked.
        fits: Whether the data look like the fitted model's replicates of them.
        agrees_with_prior: Whether no posterior lies far out in its prior.
        findings: What is wrong.
        advice: What to try next.
        omissions: What the checks had to leave out, and why.
    """

    converged: bool | None
    fits: bool | None
    agrees_with_prior: bool | None
    findings: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    omissions: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the sampler converged, and no other check failed."""
        return bool(self.converged) and False not in (self.fits, self.agrees_with_prior)

    @property
    def headline(self) -> str:
        """The verdict in one sentence."""
        if self.converged is False:
            return "Do not rely on this fit yet: the sampler had trouble."
        start = "The sampler converged" if self.converged else "The method's accuracy is unchecked"
        joint = "but" if self.converged else "and"
        if self.fits is False:
            return f"{start}, {joint} the model does not fit the data."
        if self.agrees_with_prior is False:
            return f"{start}, {joint} the posterior lies far out in the prior."
        if self.fits is None:
            return f"{start}; the fit to data was not checked."
        return f"{start}, {'and' if self.converged else 'but'} the model reproduces the data."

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

    advice = []
    if troubles and (failed or clashes):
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
    return Verdict(
        converged=False if troubles else None if unchecked else True,
        fits=not failed if checks else None,
        agrees_with_prior=None if conflicts is None else not conflicts,
        findings=tuple(findings),
        advice=tuple(advice or [_ONWARD]),
        omissions=(*unchecked, *omissions, *_single_chain_note(subject)),
    )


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
    if "energy" in subject.stats and subject.draws > 1:
        least = bfmi(
            subject.stats["energy"].transpose(*inference_data.SAMPLE_DIMS).to_numpy()
        ).min()
        if least < MIN_BFMI:
            found.append(
                f"The energy changes too slowly (BFMI {least:.2f}, under {MIN_BFMI}), so the "
                "tails may be poorly explored. Reparameterise the model, or use lighter tails."
            )
    if not found and not subject.parameters:
        return [], ["The check of convergence: nothing varies among the draws."]
    return found, []


def _single_chain_note(subject: Subject) -> list[str]:
    if subject.has_chains and subject.chains == 1:
        return ["The comparison of chains: there is only one, so its two halves were compared."]
    return []
