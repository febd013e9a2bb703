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
from probgraph.models.regression.families import FAMILIES, Family
from probgraph.models.regression.outcomes import Outcome, split_outcome
from probgraph.models.regression.predictor import Predictor
from probgraph.models.regression.priors import PriorChoice
from probgraph.models.regression.syntax import Expr, parse
from probgraph.ppl import Model
from probgraph.ppl.labels.dimensions import as_labels
from probgraph.ppl.spec.model_spec import add_dimension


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
    if (link := link or next(iter(kind.links))) not in kind.links:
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
    labels = outcome.categories if family == "ordinal" else []
    eta = predictor.declare(
        *kind.locate(y, offset), [f"{a}|{b}" for a, b in itertools.pairwise(labels)]
    )
    if family == "normal" and not of_scale:
        _refuse_a_group_for_each_row(design, predictor)

    others: dict[str, Any] = {}
    if of_scale:
        log_scale = Predictor(design, choice, of_scale, outcome.is_observed, f"{kind.scale}_")
        shift = outcome.for_priors(log_scale.offset)[1].mean()
        others[kind.scale] = pg.exp(log_scale.declare(np.log(kind.guess(y, offset)) - shift, 1))
        _on_request(design, kind.scale, others[kind.scale])
    elif kind.scale:
        others[kind.scale] = choice.latent(kind.scale, _scale_prior(kind, y, offset))
    if family == "student":
        others["nu"] = choice.latent("nu", dist.Gamma(2, 0.1))
    elif family == "binomial":
        others["trials"] = outcome.trials
    elif family == "ordinal":
        is_centred = "cutpoints_centred" in model
        others = {
            "cutpoints": model["cutpoints_centred" if is_centred else "cutpoints"],
            "link": link,
        }
    choice.refuse_unused()

    base: Any = kind.distribution(mean := kind.links[link](eta), **others)
    outcome.observe(base)
    if family == "ordinal":
        add_dimension(model, dim := f"{outcome.name}_level", as_labels(dim, labels))
        _on_request(design, f"{outcome.name}_probs", base.probs, dim)
        if is_centred:
            eta = eta + (model["cutpoints"] - model["cutpoints_centred"])[0]
        is_numbers = tables.is_numeric(outcome.column)
        mean = base.probs @ np.array(labels if is_numbers else range(len(labels)), float)
    elif family == "binomial":
        _on_request(design, f"{outcome.name}_probs", mean)
    _on_request(design, f"{outcome.name}_link", eta)
    _on_request(
        design, f"{outcome.name}_mean", mean if family in ("ordinal", "student") else base.mean
    )

    lines = [formula, *([f"log {kind.scale} ~ {of_scale}"] if of_scale else [])]
    lines += [f"{family} with the {link} link, {len(frame):,} rows", *notes, *outcome.notes()]
    lines += [f"{name} has the reference level {x}" for name, x in design.references.items()]
    lines += [
        f"{x.name} has {len(x.levels):,} groups" for x in design.reader.labels.values() if x.switch
    ]
    model.description = "\n".join([*lines, "Priors:", *(f"  {x}" for x in choice.lines)])
    model.read_table = design.reader
    return model


def _read_rows(table: Any, left: Expr, sides: list[Expr], missing: str) -> tuple[Any, list[str]]:
    """The columns that the formulas name, and a note of any rows that were dropped."""
    if missing not in ("error", "drop"):
        raise ValueError(f"missing must be 'error' or 'drop', not {missing!r}.")
    if not hasattr(table, "columns") and not hasattr(table, "keys"):
        raise TypeError(f"The table must be a data frame or a dict, not a {type(table).__name__}.")
    present = list(table.columns if hasattr(table, "columns") else table.keys())
    outcome, extra = split_outcome(left)
    predictors = Expr(
        "+", (*sides, *([extra] if extra and extra.calls("trials") else []))
    ).columns()
    if outcome.op != "call" and set(outcome.columns()) & set(predictors):
        raise ValueError(f"The outcome {outcome} cannot be a predictor too.")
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
    return frame[~is_gap], [f"{is_gap.sum():,} rows with gaps in {where} were dropped"] * bool(
        where
    )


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
