"""The left side of a formula: the outcome's values, categories, trials and censoring."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.regression import tables
from probgraph.models.regression.design import Design, safe_name
from probgraph.models.regression.families import FAMILIES
from probgraph.models.regression.syntax import Expr

_FAILURE_AND_SUCCESS = ["no", "yes"], ["n", "y"], ["false", "true"], ["0", "1"]
_CENSORING = {"left": -1, "none": 0, "right": 1, "interval": 2}
# Words of common scales, by which to see that categories were merely sorted.
_SCALES = (
    "low small poor bad never none disagree",
    "medium mid fair sometimes neutral mild",
    "high large good often always severe agree",
)
_RANKS = {word: rank for rank, words in enumerate(_SCALES) for word in words.split()}


class Outcome:
    """The outcome of a formula, checked against its family.

    Attributes:
        name: That of the observed variable.
        column: Its value in each row, as numbers or as an ordered categorical.
        values: Those as numbers or codes, with NaN for gaps.
        categories: The labels of an ordinal outcome or of one in text, and otherwise none.
        trials: The number of trials in each row, if it has them.
    """

    def __init__(self, design: Design, left: Expr, family: str) -> None:
        self._design, (expr, extra) = design, split_outcome(left)
        plain = expr.args[0] if expr.op == "[]" or (expr.calls("ordered") and expr.args) else expr
        self.name, self.categories = safe_name(plain), list[Any]()
        self.column = self._read(plain)
        if plain is not expr or not tables.is_numeric(self.column):
            self.categories = _categories(self.column, expr, family)
            texts = self.column.astype(object).map(tables.as_text, na_action="ignore")
            codes = texts.map({tables.as_text(x): i for i, x in enumerate(self.categories)})
            self._refuse(codes.isna() & texts.notna(), f"is not one of {self.categories}")
            self.values = codes.to_numpy(float)
            self.column = codes.map(dict(enumerate(self.categories))).astype("category")
            self.column = self.column.cat.set_categories(self.categories, ordered=True)
        else:
            self.values = self.column.to_numpy(float)
        are_whole = all(isinstance(x, int) for x in self.categories)
        if family == "ordinal" and are_whole and self.categories == sorted(self.categories):
            self.column = self.column.astype(float)  # ratings keep their own numbers
            self.values = self.column.to_numpy()
        self.is_observed = ~np.isnan(self.values)
        self.trials: Node | None = None
        self._censoring, self._limits = np.zeros(len(self.values)), (self.values, self.values)
        if extra and extra.calls("trials") and family == "binomial":
            self.trials = self._read_trials(*extra.arguments(1, 1)[0])
        elif family == "binomial":
            raise ValueError(
                "Write successes | trials(n) or cbind(successes, failures) before the ~. For an "
                "outcome of two values, use the family 'bernoulli'."
            )
        elif extra and extra.calls("trials"):
            raise ValueError(f"{left} needs the family 'binomial', not {family!r}.")
        elif extra and extra.calls("se"):
            raise ValueError(
                f'For known standard errors, take out "| {extra}", and pass '
                f'scale="~ 0 + offset(log{str(extra).removeprefix("se")})".'
            )
        elif extra and extra.calls("cens", "Surv") and family not in ("bernoulli", "ordinal"):
            self._read_censoring(extra)
        elif extra:
            raise ValueError(
                f"The family {family!r} cannot take {extra}. After a bar there may be trials(n), "
                "for a binomial, or cens(censored)."
            )
        with np.errstate(invalid="ignore"):
            is_allowed = FAMILIES[family].allows(self.values) & np.isfinite(self.values)
        self._refuse(~is_allowed, f"is not {FAMILIES[family].values}, as {family!r} needs,")
        if len(levels := np.unique(self.values[self.is_observed])) < 1 + (
            family == "ordinal" or FAMILIES[family].scale != ""
        ):
            raise ValueError(f"The outcome {self.name!r} has too few distinct values: {levels}.")
        if family == "ordinal" and not self.categories:
            self.categories = levels.astype(int).tolist()
        if plain.op == "column" and not self._censoring.any():
            design.reader.outcome = self.name

    def for_priors(self, offset: Node) -> tuple[np.ndarray, np.ndarray]:
        """The observed values, as shares of any trials, and their offsets."""
        y, rows = self.values, self.is_observed
        if self.trials is not None:
            y = y / np.maximum(self._design.value(self.trials), 1)
        return y[rows], np.broadcast_to(self._design.value(offset), y.shape)[rows]

    def observe(self, base: Any) -> None:
        """Declare the outcome, with this distribution before any censoring."""
        if set(self._censoring) - {0, 1}:
            lower, upper = map(self._row_data, ("lower", "upper"), self._limits, (-np.inf, np.inf))
            base = dist.IntervalCensored(base, lower, upper)
        elif self._censoring.any():
            flags = self._row_data("censored", self._censoring, 0.0)
            base = dist.RightCensoredDistribution(base, flags)
        self._design.model.observe(self.name, base, self.column, dims=self._design.row)

    def notes(self) -> list[str]:
        """What a reader should know of the outcome."""
        gaps, censored = np.sum(~self.is_observed), np.count_nonzero(self._censoring)
        codes = [f"{x} ({i})" for i, x in enumerate(self.categories)]
        order = self.categories if tables.is_numeric(self.column) else codes
        notes = [f"has the categories {' < '.join(map(str, order))}"] * bool(order)
        notes += [f"is missing, and so only predicted, in {tables.count_rows(gaps)}"] * bool(gaps)
        notes += [f"is censored in {tables.count_rows(censored)}"] * bool(censored)
        return [f"{self.name} {note}" for note in notes]

    def _read(self, expr: Expr) -> Any:
        """A column or a function of some, with gaps where those have any. It declares no data."""
        frame = self._design.frame
        if expr.op == "column":
            return frame[expr.value]
        if not expr.columns():
            raise ValueError(f"{expr} reads no column.")
        is_whole = frame[expr.columns()].notna().all(axis=1).to_numpy()
        scratch, values = Design(frame[is_whole]), np.full(len(frame), np.nan)
        values[is_whole] = scratch.value(scratch.number(expr))
        return self._as_column(values)

    def _read_trials(self, expr: Expr) -> Node:
        design, parts = self._design, expr.columns()
        if self.name in parts:  # the total is the data, and the outcome must not be data too
            if expr.op != "+" or [x.value for x in expr.args] != parts:
                raise ValueError(f"Add a column n of {expr}, and write {self.name} | trials(n).")
            expr = Expr("column", value=f"{self.name}_trials")
            design.frame = design.frame.assign(**{expr.value: design.frame[parts].sum(axis=1)})
            design.reader.totals[expr.value] = parts
        trials = design.number(expr)
        self._refuse(self.values > design.value(trials), "is above its number of trials")
        return trials

    def _read_censoring(self, expr: Expr) -> None:
        arguments, _ = expr.arguments(2 if expr.calls("Surv") else 1, 2)
        y, inf = self.values, np.inf
        if expr.calls("Surv"):
            codes = self._read(arguments[1]).astype(object).map({0: 1, 1: 0}.get).to_numpy(float)
            meaning = "1 for an event or 0 for none (a test such as status == 2 gives those)"
        else:
            known = _CENSORING | {code: code for code in _CENSORING.values()}
            codes = self._read(arguments[0]).astype(object).map(known.get).to_numpy(float)
            meaning = f"one of {_CENSORING}"
        self._refuse(np.isnan(codes), f"has a flag in {expr} that is not {meaning}")
        self._censoring = codes = np.where(self.is_observed, codes, 0)
        end = np.full(len(y), np.nan)
        if expr.calls("cens") and len(arguments) == 2:
            end = self._read(arguments[1]).to_numpy(float)
        is_interval = codes == _CENSORING["interval"]
        problem = (
            "is flagged 2, for an interval, but has no greater upper limit in cens(flag, upper)"
        )
        self._refuse(is_interval & ~((end > y) & (end < inf)), problem)
        lower = np.where(self.is_observed & (codes != -1), y, -inf)
        self._limits = (
            lower,
            np.select([is_interval, self.is_observed & (codes != 1)], [end, y], inf),
        )
        if is_interval.any():  # its middle stands for an interval
            self.column = self._as_column(np.where(is_interval, (y + end) / 2, y))
            self.values = self.column.to_numpy()

    def _row_data(self, suffix: str, values: np.ndarray, filler: float) -> Node:
        name, design = f"{self.name}_{suffix}", self._design
        design.reader.fillers[name] = filler
        return design.model.data(name, self._as_column(values), dims=design.row)

    def _as_column(self, values: np.ndarray) -> Any:
        return self._design.frame.assign(values=values)["values"]

    def _refuse(self, is_wrong: Any, problem: str) -> None:
        rows = np.asarray(is_wrong) & self.column.notna().to_numpy()
        tables.refuse_rows(rows, self.column.index, f"The outcome {self.name!r} {problem}")


def split_outcome(left: Expr) -> tuple[Expr, Expr | None]:
    """The outcome of a left side, and the call that gives its trials or its censoring."""
    if left.calls("cbind"):
        (successes, failures), _ = left.arguments(2, 2)
        is_rest = failures.op == "+" and failures.args[1:] == (Expr("-", (successes,)),)
        total = failures.args[0] if is_rest else Expr("+", (successes, failures))
        return successes, Expr("call", (total,), "trials")
    if left.calls("Surv"):
        return left.arguments(2, 2)[0][0], left
    return (left.args[0], left.args[1]) if left.op == "|" else (left, None)


def _categories(column: Any, expr: Expr, family: str) -> list[Any]:
    """The labels of an outcome from the lowest to the highest, which must not be left to chance."""
    name, found = column.name, tables.levels_of(column).tolist()
    words = [tables.as_text(x).strip().casefold() for x in found]
    is_ordered = getattr(column.dtype, "ordered", False)
    if family in ("bernoulli", "ordinal") and expr.calls("ordered"):
        found = [x.literal() for x in expr.arguments(3, np.inf)[0][1:]]
        if len(set(found)) < len(found) or (family == "bernoulli" and len(found) > 2):
            raise ValueError(f"{expr} lists too many categories, or one of them twice.")
        return found
    if family == "bernoulli" and len(found) == 2:
        if expr.op == "[]" and expr.value in map(tables.as_text, found):
            return sorted(found, key=lambda x: tables.as_text(x) == expr.value)
        if expr.op != "[]" and sorted(words) in _FAILURE_AND_SUCCESS:
            return [x for _, x in sorted(zip(words, found))]
        if expr.op != "[]" and is_ordered:
            return found
        raise ValueError(f'Say which of {found} is the success, as in {name}["{found[1]}"] ~ ...')
    if family == "ordinal" and expr.op != "[]":
        ranks = np.diff([_RANKS[word] for word in words if word in _RANKS])
        is_jumbled = words == sorted(words) and (ranks < 0).any()
        is_numbers = tables.is_numeric(tables.levels_of(column))
        if (is_ordered and not is_jumbled) or is_numbers:
            return column.dtype.categories.tolist()
        raise ValueError(
            f"The order of {found} is not known, or only alphabetical. List them from the lowest, "
            f'as in ordered({name}, "low", "mid", "high") ~ ...'
        )
    raise ValueError(
        f"The family {family!r} cannot take {expr}, which has {len(found)} labels such as "
        f"{found[:3]}. Convert it to numbers, or use 'bernoulli' for two labels and 'ordinal' for "
        f"more. I({name} == label) sets one against the rest."
    )
