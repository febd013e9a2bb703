"""Independent results for one model, as one result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probgraph.inference.nested import cautions, checks, points, shrinkage
from probgraph.inference.nested.importance import MOST_APART
from probgraph.inference.nested.named import StoredValues
from probgraph.inference.nested.outcome import ImportanceEstimate, Outcome
from probgraph.inference.nested.storage import Parts
from probgraph.inference.results import diagnostics


def merged(results: Sequence[Parts]) -> Parts:
    first = results[0]
    for other in results[1:]:
        if reason := _difference(first, other):
            raise ValueError(f"Only runs of one model can be merged, but {reason}.")
    seeds = [seed for each in results for seed in each.seeds]
    if repeated := [seed for seed in seeds if seeds.count(seed) > 1]:
        raise ValueError(f"Two of the results have the seed {repeated[0]}, so are not independent.")

    outcomes = [each.outcome for each in results]
    outcome = _pooled(outcomes)
    order = np.argsort(np.concatenate([x.points.log_likelihood for x in outcomes]), kind="stable")
    samples = {
        name: np.concatenate([each.values.samples[name] for each in results])[order]
        for name in first.values.samples
    }
    new = list(cautions.about_disagreement(outcome.disagreement))
    if outcome.importance is not None and not outcome.importance.passed:
        new.append(f"The merged evidence is the plain estimate, as {outcome.importance.failure}.")
    diagnostics.warn(*new)
    texts = list(dict.fromkeys([*(text for each in results for text in each.warnings), *new]))
    return Parts(outcome, first.layout, StoredValues(samples, first.values.signature), seeds, texts)


def _difference(a: Parts, b: Parts) -> str:
    """How the models differ, as a clause. Empty if nothing shows that they do."""
    shapes = [{name: x.shape[1:] for name, x in each.values.samples.items()} for each in (a, b)]
    if list(shapes[0].items()) != list(shapes[1].items()):
        return f"one has the variables {shapes[0]} and another {shapes[1]}"
    if len(a.layout.periodic) != len(b.layout.periodic):
        return "their priors differ in dimension"
    ours, theirs = (each.layout.observed | each.layout.data for each in (a, b))
    for name in sorted((ours | theirs).keys() & (a.layout.dims | b.layout.dims).keys()):
        if not np.array_equal(ours.get(name, ()), theirs.get(name, ()), equal_nan=True):
            return f"their data {name!r} differ"
    if not np.allclose(a.values.signature, b.values.signature, 1e-7, 1e-9, equal_nan=True):
        return "their priors or likelihoods differ"
    return ""


def _pooled(outcomes: Sequence[Outcome]) -> Outcome:
    record = points.merge([x.points for x in outcomes])
    agreement = checks.disagreement(record)
    plain, error = shrinkage.integrate(record).log_evidence, shrinkage.evidence_error(record)
    error *= checks.widening(agreement)
    stages = [x.importance for x in outcomes if x.importance is not None and x.importance.passed]
    stage = _pooled_importance(stages, plain, error) if stages else None
    if stage is not None and agreement.is_significant and len(stages) < len(outcomes):
        stage = stage._replace(failure="the runs disagree, and only some have an importance stage")
    estimate = (plain, error) if stage is None or not stage.passed else stage[:2]
    stops = [x.stopped for x in outcomes if x.stopped != "converged"]
    return Outcome(
        points=record,
        log_evidence=estimate[0],
        error=estimate[1],
        importance=stage,
        calls=sum(x.calls for x in outcomes),
        nans=sum(x.nans for x in outcomes),
        nan_position=None,
        stopped=stops[0] if stops else "converged",
        disagreement=agreement,
        concerns=(),
        live_points=sum(x.live_points for x in outcomes),
        seconds=sum(x.seconds for x in outcomes),
    )


def _pooled_importance(
    stages: Sequence[ImportanceEstimate], plain: float, error: float
) -> ImportanceEstimate:
    """Their mean by inverse variance, checked against each of them and the plain estimate."""
    values = np.array([x.log_evidence for x in stages] + [plain])
    errors = np.maximum([x.error for x in stages] + [error], 1e-9)
    precision = errors[:-1] ** -2
    mean, spread = np.average(values[:-1], weights=precision), precision.sum() ** -0.5
    agree = (np.abs(values - mean) <= MOST_APART * np.hypot(errors, spread)).all()
    return ImportanceEstimate(
        log_evidence=float(mean),
        error=float(spread),
        pareto_k=max(x.pareto_k for x in stages),
        ess=sum(x.ess for x in stages),
        draws=sum(x.draws for x in stages),
        failure="" if agree else "the importance estimates disagree with it or with each other",
        lost=max(x.lost for x in stages),
    )
