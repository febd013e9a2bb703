"""`write_report`: check a fit, and put what was found on one page."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from probgraph.core.runtime.archive import PathLike, write_atomically
from probgraph.experiments.report import forecast_sections, outlook, page, simulations, words
from probgraph.experiments.report.checks import check_all, find_conflicts
from probgraph.experiments.report.subject import Subject
from probgraph.experiments.report.verdict import Verdict, judge, judge_forecast, judge_skill
from probgraph.imports import importing, uncollected
from probgraph.inference.results import inference_data
from probgraph.models import Epidemic, Forecast
from probgraph.models.surveillance.backtest import Backtest
from probgraph.models.surveillance.result import CountForecast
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
    "tempering": "Parallel tempering",
    "nested": "Nested sampling",
    "laplace": "Laplace approximation",
    "variational": "Variational approximation",
}
_WORKING_MODEL = (
    "The checks of replicates and of the prior: this model scores the counts by a factor, so its "
    "past forecasts are the test of it."
)


def write_report(
    model: Model | None,
    result: Any,
    path: PathLike,
    *,
    title: str | None = None,
    facts: Mapping[str, object] | None = None,
    forecast: Forecast | CountForecast | None = None,
    backtest: Backtest | None = None,
    seed: int | None = None,
) -> Verdict:
    """Check a fit, and write one self-contained HTML page about it.

    The page has a verdict with what to try next, the summary, an epidemic's fit, predictive checks,
    prior against posterior, and trace, rank, energy and pair plots. It says what it had to leave
    out, and why. With a `forecast` it opens with the outlook, the record of past forecasts and a
    chart for each place, for readers who are not statisticians.

    Args:
        model: The model that was fitted. With a `CountForecast`, this and `result` may be None,
            which leaves out all that concerns the fit.
        result: An ArviZ object from any sampler, or a `NestedResult`.
        path: The file to write. Its folder is made if need be.
        title: The page's heading.
        facts: Labels and texts to state on it, as in {"Kind of data": "incidence"}.
        forecast: What `models.forecast` or a forecaster of counts returned.
        backtest: What `models.backtest` returned for that forecaster.
        seed: Fixes the report's own simulations. The default is the seed of the fit.

    Returns:
        The verdict, whose `str` is in plain words.
    """
    if not isinstance(facts, Mapping | None):
        raise TypeError(f"facts must be a dict of texts by label, not {facts!r}.")
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as report.html.")
    has_no_fit = isinstance(forecast, CountForecast) and model is None and result is None
    subject = None if has_no_fit else Subject(model, result)
    _refuse_another_forecast(model, forecast)
    record = judge_skill(backtest)
    outlooks = [] if forecast is None else outlook.outlooks_of(forecast)

    sections: list[page.Section] = []
    verdict, opening = record, []
    if subject is not None:
        verdict, sections = _check_fit(subject, forecast, seed)
        if outlooks or backtest is not None:
            verdict = judge_forecast(verdict, record)
    if outlooks:
        scenario = simulations.about_scenario(forecast) if isinstance(forecast, Forecast) else ""
        opening.append(forecast_sections.outlook_section(outlooks, verdict, scenario))
    if outlooks or backtest is not None:
        opening.append(forecast_sections.record_section(backtest, outlooks))
    if len(outlooks) > len(forecast_sections.leading(outlooks)):
        opening.append(forecast_sections.places_section(outlooks))

    given = {str(label): str(text) for label, text in (facts or {}).items()}
    own = {} if subject is None else _facts(subject)
    stated = given | {label: x for label, x in own.items() if label not in given}
    if title is None:
        title = "Forecast" if outlooks else "Report of a fit"
    html = page.render(str(title), stated, verdict, sections, opening)
    with write_atomically(path) as file:
        file.write(html.encode(errors="backslashreplace"))  # a file's name may not be Unicode
    return verdict


def _check_fit(
    subject: Subject, forecast: Forecast | CountForecast | None, seed: int | None
) -> tuple[Verdict, list[page.Section]]:
    """The verdict on the fit alone, and the sections that show it."""
    model = subject.model
    rng = np.random.default_rng(int(subject.attrs.get("seed", 0)) if seed is None else seed)
    seeds = rng.integers(2**31, size=3).tolist()

    ahead, unforeseen = forecast if isinstance(forecast, Forecast) else None, []
    if ahead is None and isinstance(model, Epidemic):
        try:
            ahead = simulations.short_forecast(subject, model, seeds[0])
        except Exception as error:  # a model may hold any code, and the report is still wanted
            unforeseen.append(f"The forecast: {words.cause(error)}")
    if isinstance(forecast, CountForecast) and not outcomes(model):
        prior, replicates = simulations.Draws(), simulations.Draws(omissions=[_WORKING_MODEL])
    else:
        prior = simulations.prior(subject, seeds[1])
        replicates = simulations.replicates(subject, ahead, seeds[0])
        if not outcomes(model):
            replicates.omissions.append("The predictive check: the model has no observed variable.")
    checks, unchecked = check_all(model, replicates.values, seeds[2])
    unchecked += replicates.omissions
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
        sections = [posterior_sections.summary_section(subject)]
        if isinstance(model, Epidemic):
            sections.insert(0, data_sections.forecast_section(ahead, unforeseen))
        if _WORKING_MODEL not in unchecked:
            sections.append(data_sections.predictive_section(model, checks, unchecked))
            sections.append(posterior_sections.prior_section(subject, prior, conflicts or ()))
        sections.append(sampler_section.sampler_section(subject))
    return verdict, sections


def _refuse_another_forecast(model: Model | None, forecast: object) -> None:
    if not isinstance(forecast, Forecast | CountForecast | None):
        raise TypeError(
            f"forecast must be what models.forecast or a forecaster returns, not {forecast!r}."
        )
    if forecast is not None and forecast.model is not None and model is not None:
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
    if subject.mode_masses.size:
        found["Modes"] = str(subject.mode_masses.size)
    if "round_trips" in attrs:
        found["Round trips"] = f"{attrs['round_trips']:,}"
    if "log_evidence_error" in attrs:
        found["Log evidence"] = f"{attrs['log_evidence']:.3f} ± {attrs['log_evidence_error']:.3f}"
    if "seed" in attrs:
        found["Seed"] = str(attrs["seed"])
    return found
