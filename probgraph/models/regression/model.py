"""`glm`: a regression model from a formula and a table."""

from __future__ import annotations

import difflib
import itertools
from typing import Any, Literal

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.checks import Priors
from probgraph.models.regression import tables
from probgraph.models.regression.design import Design
from probgraph.models.regression.families import FAMILIES, Family, Rating, success_probability
from probgraph.models.regression.outcomes import Outcome, split_outcome
from probgraph.models.regression.predictor import Predictor
from probgraph.models.regression.priors import PriorChoice
from probgraph.models.regression.syntax import Expr, parse
from probgraph.ppl import Model


def glm(
    formula: str,
    table: Any,
    family: str = "normal",
    *,
    link: str | None = None,
    scale: str | None = None,
    priors: Priors | None = None,
    missing: Literal["error", "drop"] = "error",
) -> Model:
    """A generalised linear model with groups and smooths. Print it to see its priors.

    Args:
        formula: As in lme4 and brms, such as "y ~ x + s(t) + (1 + x | group)".
        table: A pandas or Polars table, or a dict of columns.
        family: "normal", "student", "bernoulli", "binomial", "poisson", "negative_binomial",
            "gamma", "beta", "ordinal", "weibull" or "lognormal".
        link: "probit" or "cloglog" for a binary outcome, or "probit" for an ordinal one.
        scale: A formula, such as "~ x", for the log of the family's `sigma`, `shape` or `phi`.
        priors: Replacements, by the name of a latent or of its class: "b", "sd", "L" or "sds".
        missing: What to do with rows that lack a predictor. A missing outcome is missing data.

    Returns:
        A model whose data are the table's columns, and whose observed variable is the outcome.
    """
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
    kind, (left, right) = FAMILIES[family], parse(formula)
    if (link := link or kind.links[0]) not in kind.links:
        raise ValueError(f"The links of {family!r} are {', '.join(kind.links)}, not {link!r}.")
    if left is None:
        raise ValueError(f'The formula needs an outcome, as in "y ~ x", and {formula!r} has none.')
    target, of_scale = (None, None) if scale is None else parse(scale)
    if of_scale and not (kind.scale and str(target or kind.scale) == kind.scale):
        raise ValueError(f"The scale of {family!r} is {kind.scale or 'fixed'}, so not {scale!r}.")

    frame, notes = _read_rows(table, left, [right, *filter(None, [of_scale])], missing)
    design = Design(frame, reserved=[kind.scale, "nu", "Intercept", "cutpoint", "cutpoints"])
    model, outcome = design.model, Outcome(design, left, family)
    choice = PriorChoice(model, priors)
    predictor = Predictor(design, choice, right, outcome.is_observed)
    y, offset = outcome.for_priors(predictor.offset)
    categories = outcome.categories if family == "ordinal" else []
    cutpoints = [f"{low}|{high}" for low, high in itertools.pairwise(categories)]
    eta = predictor.declare(*kind.locate(y, offset), cutpoints)

    others: dict[str, Any] = {"link": link} if kind.links[1:] else {}
    if of_scale:
        log_scale = Predictor(design, choice, of_scale, outcome.is_observed, f"{kind.scale}_")
        centre = np.log(kind.guess(y, offset)) - outcome.for_priors(log_scale.offset)[1].mean()
        others[kind.scale] = pg.exp(log_scale.declare(centre, 1))
        _on_request(design, kind.scale, others[kind.scale])
    elif kind.scale:
        others[kind.scale] = choice.latent(kind.scale, _scale_prior(kind, y, offset))
    if family in ("normal", "lognormal") and not (of_scale or choice.given("sigma")):
        _refuse_a_group_for_each_row(design, predictor)
    elif family == "student":
        others["nu"] = choice.latent("nu", dist.Gamma(2, 0.1))
    elif family == "binomial":
        others["trials"] = outcome.trials
        _on_request(design, f"{outcome.name}_probs", success_probability(eta, link))
    elif family == "ordinal":
        others["cutpoints"] = predictor.cutpoints
    choice.refuse_unused()

    law: Any = kind.distribution(eta, **others)
    if family == "ordinal":
        dims = design.dimension(f"{outcome.name}_level", categories)
        _on_request(design, f"{outcome.name}_probs", law.probs, *dims)
        law = Rating(law, categories) if tables.is_numeric(outcome.column) else law
    outcome.observe(law)
    _on_request(design, f"{outcome.name}_link", eta + predictor.shift)
    _on_request(design, f"{outcome.name}_mean", eta if link == "identity" else law.mean)

    lines = [formula, *([f"log {kind.scale} ~ {of_scale}"] if of_scale else [])]
    lines += [f"{family} with the {link} link, {len(frame):,} rows", *notes]
    lines += [*outcome.notes(), *design.notes(), "Priors:", *(f"  {x}" for x in choice.lines)]
    model.description, model.read_table = "\n".join(lines), design.reader
    return model


def _read_rows(table: Any, left: Expr, sides: list[Expr], missing: str) -> tuple[Any, list[str]]:
    """The columns that the formulas name, and a note of any rows that were dropped."""
    if missing not in ("error", "drop"):
        raise ValueError(f"missing must be 'error' or 'drop', not {missing!r}.")
    if not hasattr(table, "columns") and not hasattr(table, "keys"):
        raise TypeError(f"The table must be a data frame or a dict, not a {type(table).__name__}.")
    present = list(table.columns if hasattr(table, "columns") else table.keys())
    outcome, extra = split_outcome(left)
    predictors = Expr("+", tuple(sides)).columns()
    if outcome.op != "call" and set(outcome.columns()) & set(predictors):
        raise ValueError(f"The outcome {outcome} cannot be a predictor too.")
    if extra and extra.calls("trials"):
        predictors = list(dict.fromkeys([*predictors, *extra.columns()]))
    for name in (names := list(dict.fromkeys([*left.columns(), *predictors]))):
        if present.count(name) != 1:
            close = difflib.get_close_matches(name, [*map(str, present)], 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {present[:30]}."
            count = present.count(name) or "no"
            raise ValueError(
                f"The table has {count} columns named {name!r}. {hint * (count == 'no')}"
            )
    frame = tables.as_frame({name: table[name] for name in names})
    if not frame.index.is_unique:
        frame = frame.reset_index(drop=True)
    gaps = frame[predictors].isna()
    where, is_gap = ", ".join(gaps.columns[gaps.any()]), gaps.any(axis=1).to_numpy()
    if missing == "error":
        remedy = "Fill the gaps, or pass missing='drop' to leave those rows out."
        tables.refuse_rows(is_gap, frame.index, f"There are gaps in {where},", remedy)
    if is_gap.all():
        raise ValueError("The table has no complete row.")
    note = f"{tables.count_rows(is_gap.sum())} dropped for gaps in {where}"
    return frame[~is_gap], [note] if where else []


def _scale_prior(family: Family, y: np.ndarray, offset: np.ndarray) -> dist.Distribution:
    guess = family.guess(y, offset)
    return (
        dist.HalfStudentT(3, guess) if family.scale == "sigma" else dist.LogNormal(np.log(guess), 2)
    )


def _refuse_a_group_for_each_row(design: Design, predictor: Predictor) -> None:
    for group in map(design.labels, predictor.groups):
        if len(group.levels) == len(design.frame):
            raise ValueError(
                f"Each row is a group of its own in {group.name!r}, so the data cannot tell those "
                "effects from the noise. Take that term out."
            )


def _on_request(design: Design, name: str, value: Node, *dims: str) -> None:
    """Declare a function of each row that a prediction can give, and that a fit does not store."""
    rows = [design.row] * (value.ndim - len(dims))
    design.model.deterministic(name, value, dims=(*rows, *dims), record=False)
