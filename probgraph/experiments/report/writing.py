"""`write_report`: check a fit, and put what was found on one page."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from probgraph.core.runtime.archive import PathLike, write_atomically
from probgraph.experiments.report import page, simulations, words
from probgraph.experiments.report.checks import check_all, find_conflicts
from probgraph.experiments.report.subject import Subject
from probgraph.experiments.report.verdict import Verdict, judge
from probgraph.imports import importing, uncollected
from probgraph.inference.results import inference_data
from probgraph.models import Epidemic, Forecast
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import outcomes, variables_of
from probgraph.ppl.spec.variables import Observed

_METHODS = {
    "chees": "ChEES-HMC",
    "nuts": "NUTS",
    "hmc": "Static HMC",
    "slice": "Slice sampling",
    "numpyro": "NumPyro's NUTS",
    "particle_mcmc": "Particle MCMC",
    "nested": "Nested sampling",
    "laplace": "Laplace approximation",
    "variational": "Variational approximation",
}


def write_report(
    model: Model,
    result: Any,
    path: PathLike,
    *,
    title: str | None = None,
    facts: Mapping[str, object] | None = None,
    forecast: Forecast | None = None,
    seed: int | None = None,
) -> Verdict:
    """Check a fit, and write one self-contained HTML page about it.

    The page has a verdict with what to try next, the summary, an epidemic's fit and forecast,
    predictive checks, prior against posterior, and trace, rank, energy and pair plots. It says
    what it had to leave out, and why.

    Args:
        model: The model that was fitted.
        result: An ArviZ object from any sampler, or a `NestedResult`.
        path: The file to write. Its folder is made if need be.
        title: The page's heading.
        facts: Labels and texts to state under it, as in {"Kind of data": "incidence"}.
        forecast: What `models.forecast` returned. By default an epidemic gets a short one.
        seed: Fixes the report's own simulations. The default is the seed of the fit.

    Returns:
        The verdict, whose `str` is in plain words.
    """
    if not isinstance(facts, Mapping | None):
        raise TypeError(f"facts must be a dict of texts by label, not {facts!r}.")
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as report.html.")
    subject = Subject(model, result)
    _refuse_another_forecast(model, forecast)
    rng = np.random.default_rng(int(subject.attrs.get("seed", 0)) if seed is None else seed)
    seeds = rng.integers(2**31, size=3).tolist()

    unforeseen = []
    if forecast is None and isinstance(model, Epidemic):
        try:
            forecast = simulations.short_forecast(subject, model, seeds[0])
        except Exception as error:  # a model may hold any code, and the report is still wanted
            unforeseen.append(f"The forecast: {words.cause(error)}")
    prior = simulations.prior(subject, seeds[1])
    replicates = simulations.replicates(subject, forecast, seeds[0])
    checks, unchecked = check_all(model, replicates.values, seeds[2])
    unchecked += replicates.omissions
    if not outcomes(model):
        unchecked.append("The predictive check: the model has no observed variable.")
    conflicts = find_conflicts(subject, prior.values)
    verdict = judge(subject, checks, conflicts, [*unforeseen, *unchecked, *prior.omissions])

    with importing, uncollected():
        inference_data.plotting()
        from probgraph.experiments.report import (
            data_sections,
            figures,
            posterior_sections,
            sampler_section,
        )
    with figures.report_style():
        sections = [
            posterior_sections.summary_section(subject),
            data_sections.predictive_section(model, checks, unchecked),
            posterior_sections.prior_section(subject, prior, conflicts or ()),
            sampler_section.sampler_section(subject),
        ]
        if isinstance(model, Epidemic):
            sections.insert(0, data_sections.forecast_section(forecast, unforeseen))
    given = {str(label): str(text) for label, text in (facts or {}).items()}
    stated = given | {label: x for label, x in _facts(subject).items() if label not in given}
    html = page.render(
        "Report of a fit" if title is None else str(title), stated, verdict, sections
    )
    with write_atomically(path) as file:
        file.write(html.encode(errors="backslashreplace"))  # a file's name may not be Unicode
    return verdict


def _refuse_another_forecast(model: Model, forecast: object) -> None:
    if not isinstance(forecast, Forecast | None):
        raise TypeError(f"forecast must be what models.forecast returns, not {forecast!r}.")
    if forecast is not None:
        ours, theirs = (
            {x.name: x.value.tobytes() for x in variables_of(each, Observed)}
            for each in (model, forecast.model)
        )
        if ours != theirs or list(model) != list(forecast.model):
            raise ValueError("The forecast is not of this model and its data.")


def _facts(subject: Subject) -> dict[str, str]:
    """What the result says of its own run."""
    attrs, found = subject.attrs, {}
    if subject.method:
        found["Method"] = _METHODS.get(subject.method, subject.method)
    if subject.has_chains:
        found["Draws"] = f"{words.pluralize(subject.chains, 'chain')} of {subject.draws:,}"
    else:
        found["Draws"] = f"{subject.chains * subject.draws:,}"
    if size := attrs.get("superchain_size"):
        found["Superchains"] = f"of {words.pluralize(int(size), 'chain')} each, so R-hat is nested"
    if attrs.get("devices", 1) > 1:
        found["Devices"] = str(attrs["devices"])
    if attrs.get("dtype") == "float32":
        found["Precision"] = "float32"
    if "diverging" in subject.stats:
        found["Divergences"] = f"{int(subject.stats['diverging'].sum()):,}"
    if "particles" in attrs:
        found["Particles"] = f"{attrs['particles']:,}"
    if "log_evidence_error" in attrs:
        found["Log evidence"] = f"{attrs['log_evidence']:.3f} ± {attrs['log_evidence_error']:.3f}"
    if "seed" in attrs:
        found["Seed"] = str(attrs["seed"])
    return found
