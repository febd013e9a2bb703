"""The columns of a design matrix, as graphs of the table's own columns.

Since the model's data are the raw columns, setting one with `pg.do` changes every term that reads
it. What a transformation learns from the table, such as a mean, is a constant of the graph.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.imports import importing
from probgraph.models.regression import tables
from probgraph.models.regression.syntax import Expr, Term
from probgraph.models.regression.tables import Labels, Limits, TableReader
from probgraph.ppl import Model
from probgraph.ppl.labels.dimensions import as_labels
from probgraph.ppl.spec.model_spec import add_dimension

MAX_ENTRIES = 10**8  # of a design matrix
_FUNCTIONS = "abs", "cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt"
_OPERATORS: dict[str, Callable[..., Any]] = {
    "-": operator.neg,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "==": pg.equal,
    "!=": pg.not_equal,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Block(NamedTuple):
    """The columns of one term, of shape (rows, labels). A plain number's one label is blank."""

    name: str
    labels: list[str]
    node: Node

    @property
    def titles(self) -> list[str]:
        return [f"{self.name}[{x}]" if x else self.name for x in self.labels]


def safe_name(name: object) -> str:
    """A name that NetCDF can hold."""
    return str(name).replace("/", "÷")


class Design:
    """Declares the columns of a table as a model's data, as the terms of a formula ask for them.

    Args:
        frame: The table, with no gaps in its predictors.
        reserved: Names that other variables will need.

    Attributes:
        row: The dimension along the rows.
    """

    def __init__(self, frame: Any, reserved: Collection[str] = ()) -> None:
        self.frame, self.model, self.reader = frame, Model(), TableReader()
        self.row = "row_number" if "row" in frame else "row"
        self._references: dict[str, str] = {}
        self._reserved, self._data = {*reserved, "chain", "draw"}, dict[Node, np.ndarray]()

    def value(self, node: Node) -> np.ndarray:
        """A formula of the data, on the table's rows."""
        return tables.value_of(node, self._data)

    def dimension(self, dim: str, labels: Sequence[object]) -> tuple[str, ...]:
        """Add a dimension to the model, and return it as `dims`."""
        add_dimension(self.model, dim, as_labels(dim, labels))
        return (dim,)

    def notes(self) -> list[str]:
        """What a reader should know of the factors and the groups."""
        groups = [x for x in self.reader.labels.values() if x.switch]
        notes = [f"{name} has the reference level {x}" for name, x in self._references.items()]
        return notes + [f"{x.name} has {len(x.levels):,} groups" for x in groups]

    def require_room(self, columns: int) -> None:
        if columns * len(self.frame) > MAX_ENTRIES:
            raise ValueError(
                f"{len(self.frame):,} rows by {columns:,} columns are over {MAX_ENTRIES:,} "
                "entries. Make a factor with many levels a group, as in (1 | g), or lower k."
            )

    def limit(self, limits: Limits) -> None:
        """Hold the table and all new ones to some limits."""
        limits.check(self._data, self.frame.index)
        self.reader.limits.append(limits)

    def number(self, expr: Expr) -> Node:
        """A numeric expression, which must be finite in every row."""
        node = self._evaluate(expr)
        remedy = "Mend those rows, or change the term."
        self.limit(Limits(node, -np.inf, np.inf, f"{expr} is not a finite number", remedy))
        return node

    def standardised(self, expr: Expr) -> tuple[Node, float, float]:
        """A numeric expression less its mean and over its standard deviation, and those two."""
        x = self.value(node := self.number(expr))
        if not np.ptp(x):
            raise ValueError(f"{expr} is the same in every row.")
        return (node - x.mean()) / x.std(ddof=1), x.mean(), x.std(ddof=1)

    def labels(self, names: tuple[str, ...]) -> Labels:
        """The index for the labels in some columns, of which only combinations that occur count."""
        if names not in self.reader.labels:
            for column in names:
                _refuse_two_spellings(self.frame[column])
            labels, name = tables.labels_in(self.frame, names), safe_name(":".join(names))
            if len(levels := tables.levels_of(labels)) < 2:
                raise ValueError(f"{name!r} has the one level {levels[0]!r}. Take it out.")
            labels = labels.astype("category").cat.set_categories(levels)
            dim, name = f"{name}_level", self._free_name(name, "C")
            node = self.model.index(name, labels, into=dim, dims=self.row)
            self._data[node] = labels.cat.codes.to_numpy(int)
            self.reader.labels[names] = Labels(name, node, dim, levels)
        return self.reader.labels[names]

    def factor(self, expr: Expr) -> Labels | None:
        """The index of a variable that is a factor: text, a categorical, or a column in C()."""
        if expr.calls("C", "factor"):
            (expr,), _ = expr.arguments(1, 1, "ref")
            if expr.op != "column":
                raise ValueError(f"C takes a column, not {expr}. Add that to the table.")
        elif expr.op != "column" or self.frame[expr.value].dtype.kind != "O":
            return None
        else:
            _refuse_numbers_as_text(self.frame[expr.value])
        found = self.labels((expr.value,))
        found.is_factor = True
        return found

    def blocks(self, terms: Sequence[Term]) -> list[Block]:
        """The columns of each term but the intercept, with treatment contrasts as in R.

        A factor loses its reference level where the terms before it already span that column.
        """
        with importing:
            from formulae.contrasts import pick_contrasts
        terms = sorted(terms, key=len)
        sizes = [[len(x.levels) for x in map(self.factor, term) if x] for term in terms]
        self.require_room(sum(map(math.prod, sizes)))
        by_numbers: dict[frozenset[Expr], dict[Term, list[Expr]]] = {}
        for term in terms:
            factors = [x for x in term if self.factor(x)]
            by_numbers.setdefault(frozenset(term).difference(factors), {})[term] = factors
        codings = {k: x for group in by_numbers.values() for k, x in pick_contrasts(group).items()}
        blocks = []
        for term in filter(None, terms):
            for coding in codings[term]:
                parts = [
                    self._block(x, coding.get(x)) for x in term if x in coding or not self.factor(x)
                ]
                blocks += [functools.reduce(_interaction, parts)] if parts else []
        return blocks

    def _block(self, expr: Expr, has_all_levels: bool | None) -> Block:
        if found := self.factor(expr):
            name, places = safe_name(expr.columns()[0]), np.arange(len(found.levels))
            if not has_all_levels:
                ref = expr.arguments(1, 1, "ref")[1].get("ref") if expr.args else None
                place = _place(found, ref) if ref else 0
                self._references[name] = tables.as_text(found.levels[place])
                places = np.delete(places, place)
            dummies = pg.astype(pg.equal(found.node[:, None], places), float)
            return Block(name, [*map(tables.as_text, found.levels[places])], dummies)
        if expr.calls("poly", "ns", "bs"):
            basis = self._basis(expr)
            return Block(safe_name(expr), [str(i + 1) for i in range(basis.shape[1])], basis)
        if not expr.columns():
            raise ValueError(f"The term {expr} reads no column.")
        return Block(safe_name(expr), [""], self.number(expr)[:, None])

    def _basis(self, expr: Expr) -> Node:
        """Polynomials or unpenalised cubic splines, orthogonal over the rows with variance 1."""
        (inner, *rest), options = expr.arguments(1, 2, "degree" if expr.calls("poly") else "df")
        if len(sizes := [*rest, *options.values()]) != 1:
            raise ValueError(f"{expr} needs one size, as in {expr.value}({inner}, 4).")
        size, (z, _, _) = sizes[0].count(3 if expr.calls("bs") else 1, 20), self.standardised(inner)
        x = self.value(z)
        degree = {"poly": size, "bs": 3, "ns": 1}[expr.value]
        parts = [z**power for power in range(1, degree + 1)]
        knots = np.quantile(x, np.linspace(0, 1, size - degree + 2))
        cubics = [pg.maximum(z - knot, 0) ** 3 for knot in knots]
        if len(set(knots)) < len(knots):
            raise ValueError(f"Ties in {inner} make knots of {expr} equal. Use s({inner}).")
        if expr.calls("ns"):  # Hastie, Tibshirani and Friedman (2009), equation 5.4
            steps = [(y - cubics[-1]) / (knots[-1] - knot) for y, knot in zip(cubics, knots[:-1])]
            parts += [step - steps[-1] for step in steps[:-1]]
        else:
            parts += cubics[1:-1]
        values = self.value(raw := pg.stack(parts, 1))
        root = np.linalg.qr(centred := values - values.mean(0), "r") / math.sqrt(len(x))
        if len(x) <= size or (abs(np.diag(root)) < 1e-9 * centred.std(0)).any():
            raise ValueError(f"{inner} has too few distinct values for {expr}.")
        return (raw - values.mean(0)) @ (np.linalg.inv(root) * np.sign(np.diag(root)))

    def _evaluate(self, expr: Expr) -> Node:
        op, args = expr.op, expr.args
        if op == "column":
            return self._column(expr.value)
        if op == "literal" and isinstance(expr.value, int | float):
            return pg.asarray(float(expr.value))
        if op in ("==", "!=") and args[1].op == "literal" and (found := self.factor(args[0])):
            return pg.astype(_OPERATORS[op](found.node, _place(found, args[1])), float)
        if op == "+":
            return functools.reduce(operator.add, map(self._evaluate, args))
        if op in _OPERATORS:
            return pg.astype(_OPERATORS[op](*map(self._evaluate, args)), float)
        if op == "()" or expr.calls("I", "center", "scale", *_FUNCTIONS):
            (inner,), _ = expr.arguments(1, 1)
            if expr.calls("center", "scale"):
                z, mean, _ = self.standardised(inner)
                return z if expr.calls("scale") else self._evaluate(inner) - mean
            x = self._evaluate(inner)
            return getattr(pg, expr.value)(x) if expr.calls(*_FUNCTIONS) else x
        raise ValueError(
            f"{expr} cannot be computed here. A formula runs no code: its functions of numbers are "
            f"I, center, scale, {', '.join(_FUNCTIONS)}, and its terms may also be C, poly, ns and "
            "bs. Alone they may be s, offset or a group's. Add anything else as a column."
        )

    def _column(self, column: str) -> Node:
        if column not in self.reader.numbers:
            if not tables.is_numeric(values := self.frame[column]):
                is_time = values.dtype.kind in "mM"
                remedy = "Count it in some unit, such as days." if is_time else "Convert it."
                raise TypeError(f"{column!r} must be numbers, not {values.dtype}. {remedy}")
            name = self._free_name(safe_name(column), "I")
            node = self.model.data(name, values.astype(float), dims=self.row)
            self.reader.numbers[column], self._data[node] = (name, node), values.to_numpy(float)
        return self.reader.numbers[column][1]

    def _free_name(self, name: str, wrapper: str) -> str:
        return f"{wrapper}({name})" if name in {*self._reserved, *self.model} else name


def _interaction(left: Block, right: Block) -> Block:
    labels = [":".join(filter(None, (x, y))) for x in left.labels for y in right.labels]
    i, j = np.divmod(np.arange(len(labels)), len(right.labels))
    return Block(f"{left.name}:{right.name}", labels, left.node[:, i] * right.node[:, j])


def _place(factor: Labels, level: Expr) -> int:
    levels = [*map(tables.as_text, factor.levels)]
    if (wanted := tables.as_text(level.literal())) not in levels:
        raise ValueError(f"{factor.name!r} has no level {level}. It has {levels}.")
    return levels.index(wanted)


def _refuse_two_spellings(column: Any) -> None:
    """A stray space or capital would split a level in two. A categorical is taken as meant."""
    if hasattr(column.dtype, "categories") or column.dtype.kind != "O":
        return
    seen: dict[str, object] = {}
    for label in column.unique():
        if (twin := seen.setdefault(tables.spelling(str(label)), label)) != label:
            raise ValueError(
                f"{twin!r} and {label!r} in {column.name!r} could be one label or two. Spell them "
                "alike, or make the column categorical if they differ."
            )


def _refuse_numbers_as_text(column: Any) -> None:
    """One "n/a" makes text of a column of numbers, and then each value would be a level."""
    if hasattr(column.dtype, "categories"):
        return
    is_number = column.astype(str).str.fullmatch(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*%?")
    if column[is_number].nunique() > column[~is_number].nunique():
        raise ValueError(
            f"{column.name!r} is text, but mostly numbers, such as {column[is_number].iloc[0]!r}. "
            f"Convert it with pd.to_numeric, or write C({column.name}) if it is a factor."
        )
