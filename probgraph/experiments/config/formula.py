"""`model=formula`: a regression on the columns of any table."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from probgraph import models
from probgraph.experiments.config import nodes
from probgraph.experiments.config.data import CsvConfig
from probgraph.experiments.config.epidemics import parse_prior
from probgraph.experiments.config.errors import (
    ConfigError,
    blame_key,
    check_choice,
    flatten_config,
)
from probgraph.experiments.config.problems import Problem
from probgraph.experiments.tables.columns import Columns, read_columns
from probgraph.experiments.tables.rows import TableError, format_error, quote
from probgraph.models import regression
from probgraph.models.regression.syntax import Expr, parse

_DATA_KEYS = "path", "title", "sheet", "encoding", "decimal"  # the others are about counts by date
_MAX_SKIPPED = 5


@dataclass
class FormulaConfig:
    """The arguments of `models.glm`. Its table is the file of `data=csv`."""

    choice: ClassVar[str] = "formula"
    open: ClassVar[tuple[str, ...]] = ("priors",)

    formula: str | None
    family: str
    link: str | None
    scale: str | None
    priors: dict[str, Any]
    missing: str

    def __post_init__(self) -> None:
        if self.formula is None:
            raise ValueError("Set the formula, as in 'model.formula=y ~ x + (1 | group)'.")
        check_choice("model.family", self.family, regression.FAMILIES)
        check_choice("model.missing", self.missing, ("error", "drop"))

    def build(self, data: object) -> Problem:
        if not isinstance(data, CsvConfig) or data.path is None:
            raise ValueError("A formula needs a table. Set data=csv, and data.path to its file.")
        priors = {}
        for name, text in flatten_config(self.priors).items():  # a name may have a dot in it
            with blame_key(f"model.priors.{name}"):
                priors[name] = parse_prior(str(text))
        table = self._read(path := Path(data.path), data)
        options: dict[str, Any] = {"link": self.link, "scale": self.scale, "missing": self.missing}
        try:
            model = models.glm(
                str(self.formula), table.frame, self.family, priors=priors, **options
            )
        except ValueError as error:
            raise ValueError(_in_terms_of_the_file(str(error), table.rows)) from error

        about, _, defaults = model.description.partition("\nPriors:\n")
        facts = {
            "Data": data.title or path.name,
            "Model": "; ".join(about.splitlines()),
            "Priors": "; ".join(map(str.strip, defaults.splitlines())),
        }
        shown = [f"{x.number} ({quote(' '.join(x.cells).strip())})" for x in table.skipped]
        more = f" and {len(shown) - _MAX_SKIPPED:,} more" * (len(shown) > _MAX_SKIPPED)
        note = f"These rows were left out as notes or totals: {', '.join(shown[:_MAX_SKIPPED])}"
        return Problem(
            model=model,
            name=f"Regression: {facts['Data']}",
            data=None,
            files={"data.path": path},
            facts=facts,
            notes=[f"{note}{more}."] * bool(shown),
        )

    def _read(self, path: Path, data: CsvConfig) -> Columns:
        for key, default in nodes.builtin_values("data/csv").items():
            if key not in _DATA_KEYS and getattr(data, key, default) != default:
                raise ConfigError(f"data.{key}", "it is for counts by date, and not for a formula.")
        sides: list[Expr] = []
        for key, text in ("model.formula", self.formula), ("model.scale", self.scale):
            with blame_key(key):
                left, right = (None, None) if text is None else parse(text)
            sides += filter(None, [left if key == "model.formula" else None, right])
        uses = [use for side in sides for use in _uses(side)]
        names = list(dict.fromkeys(name for name, _ in uses))
        labels = {name for name in names if (name, False) not in uses}
        with blame_key("data.path"):
            path.open("rb").close()
        try:
            return read_columns(
                path, names, labels, sheet=data.sheet, encoding=data.encoding, decimal=data.decimal
            )
        except TableError as error:
            raise ValueError(f"{path}: {format_error(error, 'data.{}'.format)}") from error


def _uses(expr: Expr, is_label: bool = False) -> Iterator[tuple[str, bool]]:
    """Each column that a formula names, and whether it can only be a label there."""
    if expr.op == "column":
        yield expr.value, is_label
    is_label |= expr.op == "[]" or expr.calls("C", "factor", "ordered")
    for place, part in enumerate(expr.args):
        is_group = expr.op in ("|", "||") and place == 1 and not part.calls("trials", "cens", "se")
        yield from _uses(part, is_label or is_group)


def _in_terms_of_the_file(message: str, rows: list[int]) -> str:
    """An error of `glm`, with the file's row numbers and the command's keys."""
    message = re.sub(r"(?<=the first )at index (\d+)", lambda x: f"row {rows[int(x[1])]}", message)
    return message.replace("pass missing='drop'", "set model.missing=drop")
