"""The epidemic models in the group `model`, and their priors written as text."""

from __future__ import annotations

import ast
import inspect
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import probgraph as pg
from probgraph import distributions as dist
from probgraph import models
from probgraph.experiments.config import nodes, notes
from probgraph.experiments.config.errors import (
    ConfigError,
    blame_arguments,
    blame_key,
    check_choice,
    suggestion,
    unknown_key,
)
from probgraph.experiments.config.inference import ParticlesConfig
from probgraph.experiments.config.nodes import keys_of
from probgraph.experiments.config.problems import Observations, Problem, one_day
from probgraph.models.epidemics.model import RATES
from probgraph.models.epidemics.outbreaks import SEIR_STEPS, SIR_STEPS

ASK_POPULATION = "Set data.population to the number of people who were at risk."
# A prior for either of a pair fixes that of the other.
_EQUIVALENTS = RATES | {rate: name for name, rate in RATES.items()}
_OWN_KEYS = ("initial_infectious", "reporting")  # parameters that are not under `priors`
# An outbreak that lasts for months has no rates of many times a day, and so takes longer steps.
_SHORT_OUTBREAK, _MIN_STEPS = 60, 4


@dataclass
class EpidemicConfig:
    """The arguments of `models.epidemic`, and of the `Counts` that it is given."""

    choice: ClassVar[str]
    compartments: ClassVar[models.Compartments]
    cases: ClassVar[str]  # the flow that incidence counts
    max_steps: ClassVar[int]
    influenza: ClassVar[str]  # the file that has the default priors
    open: ClassVar[tuple[str, ...]] = ("priors",)

    priors: dict[str, str | None]
    stages: dict[str, int]
    initial_infectious: str | None
    start_date: str | None
    transmission: str
    change_dates: list[Any]
    walk_every: int
    reporting: str
    delay: Any
    weekday: bool
    noise: str
    stochastic: bool
    steps_per_day: int | None

    def __post_init__(self) -> None:
        forms = "constant", "changes", "decay", "walk"
        check_choice("model.transmission", self.transmission, forms)
        check_choice("model.noise", self.noise, ("negative_binomial", "poisson", "binomial"))
        count = len(self.change_dates)
        fits, wanted = {
            "changes": (count > 0, "one or more dates, as in [2020-03-23]"),
            "decay": (count == 1, "one date, as in [2020-03-23]"),
        }.get(self.transmission, (count == 0, "none; changes and decay do"))
        if not fits:
            form = f"model.transmission={self.transmission}"
            raise ConfigError("model.change_dates", f"{form} takes {wanted}.")
        for name in _OWN_KEYS:
            if self.priors.get(name) is not None:
                raise ConfigError(f"model.priors.{name}", f"set model.{name} in its place.")
        if self.stochastic and self.steps_per_day is not None:
            raise ConfigError("model.steps_per_day", "a stochastic model steps once a day.")
        if self.noise == "binomial" and not self.stochastic:
            raise ConfigError("model.noise", "binomial counts need a stochastic model.")

    def check_inference(self, inference: type) -> None:
        if self.stochastic and inference is not ParticlesConfig:
            raise ConfigError("inference", "a stochastic model needs inference=particles.")
        if inference is ParticlesConfig and not self.stochastic:
            raise ConfigError("inference", "particles are for model.stochastic=true.")

    def build(self, data: Observations | None) -> Problem:
        if data is None:
            raise ConfigError("data", f"model={self.choice} needs counts, such as data=csv.")
        data.require_one_series(f"model={self.choice}")
        if data.population is None:
            raise ValueError(ASK_POPULATION)
        texts, defaults = self._prior_texts(data)
        options = {
            "population": data.population,
            "priors": {name: _parse(f"model.priors.{name}", x) for name, x in texts.items()},
            "transmission": self._transmission(),
            "start_date": self.start_date,
            "initial_infectious": self._initial_infectious(data),
        }
        if steps := self._steps(data):
            options["steps_per_day"] = steps
        model = self._model(self._series(data), options)
        is_example = _is_example(data)
        found = [*notes.about_priors({} if is_example else defaults)]
        is_rigid = self.transmission == "constant" and _parse("", self.reporting) == 1
        found += notes.about_counts(data, is_rigid)
        if not self.weekday and self.noise != "binomial":
            found += notes.about_weekdays(data)
        if "deaths" in self.compartments.flows and data.deaths is None:
            found.append(
                "No deaths are counted, so fatality keeps its prior. See data.deaths_column."
            )
        return Problem(
            model=model,
            name=f"{'Stochastic ' * self.stochastic}{self.choice.upper()} model",
            data=data,
            files=data.files,
            facts=self._facts(texts, options["initial_infectious"], steps),
            notes=found,
        )

    def _model(self, counts: Any, options: dict[str, Any]) -> pg.Model:
        keys = {f"priors[{name!r}]": f"model.priors.{name}" for name in options["priors"]}
        keys |= {f"priors[{name!r}]": f"model.{name}" for name in _OWN_KEYS}
        keys |= keys_of("model", self) | {"counts": "data.counts", "population": "data.population"}
        with blame_key("model.stages"):
            compartments = self.compartments.with_stages(**self.stages)
        factory = models.stochastic_epidemic if self.stochastic else models.epidemic
        try:
            with blame_arguments(keys):
                return factory(compartments, counts, **options)
        except ConfigError as error:
            if found := re.search(r"has no '(.*)'\. The names are (.*)\.", str(error)):
                known = [f"model.priors.{name}" for name in found[2].split(", ")]
                raise ValueError(unknown_key(f"model.priors.{found[1]}", known)) from error
            raise

    def _prior_texts(self, data: Observations) -> tuple[dict[str, str], dict[str, str]]:
        """The priors to use, and those of them that are still the ones for influenza."""
        texts = {name: text for name, text in self.priors.items() if text is not None}
        shipped = nodes.builtin_values(self.influenza)["priors"]
        defaults = {name: text for name, text in texts.items() if text == shipped.get(name)}
        for name in [name for name in defaults if _EQUIVALENTS.get(name) in texts]:
            del texts[name], defaults[name]
        dispersion = texts.pop("phi_inv", None)
        if dispersion and self.noise == "negative_binomial":
            for name in ["phi_inv"] if data.deaths is None else ["phi_inv_cases", "phi_inv_deaths"]:
                texts.setdefault(name, dispersion)
        return texts, defaults

    def _series(self, data: Observations) -> Any:
        shared: dict[str, Any] = {} if self.noise == "binomial" else {"noise": self.noise}
        form = models.Tally if self.noise == "binomial" else models.Counts
        is_incidence = data.kind == "incidence"
        with blame_key("model.delay"):
            delay = parse_prior(self.delay) if isinstance(self.delay, str) else self.delay
        with blame_arguments(keys_of("model", self)):
            cases = form(
                data.counts,
                of=self.cases if is_incidence else "infectious",
                every=data.every if is_incidence else 1,
                reporting=_parse("model.reporting", self.reporting),
                delay=delay,
                weekday=self.weekday,
                from_start=data.from_start,
                **shared,
            )
        if data.deaths is None:
            return cases
        if "deaths" not in self.compartments.flows:
            raise ConfigError("data.deaths_column", "only model=seird has deaths.")
        return {"cases": cases, "deaths": form(data.deaths, every=data.every, **shared)}

    def _transmission(self) -> Any:
        if self.transmission == "walk":
            with blame_arguments({"every": "model.walk_every"}):
                return models.RandomWalk(self.walk_every)
        form = {"changes": models.Changes, "decay": models.Decay}.get(self.transmission)
        return form and form(*self.change_dates)

    def _initial_infectious(self, data: Observations) -> Any:
        if self.initial_infectious is None and data.initial_infectious is not None:
            return data.initial_infectious
        if self.initial_infectious is None or self.initial_infectious == "estimate":
            return "estimate"
        return _parse("model.initial_infectious", self.initial_infectious)

    def _steps(self, data: Observations) -> int | None:
        if self.stochastic:
            return None
        if self.steps_per_day is not None:
            if self.steps_per_day < 1:
                raise ConfigError("model.steps_per_day", "must be at least 1.")
            return self.steps_per_day
        days = (data.counts.index[-1] - data.counts.index[0]) // one_day(data.counts) + 1
        fewest = _MIN_STEPS * max(self.stages.values(), default=1)
        return max(math.ceil(self.max_steps * min(_SHORT_OUTBREAK / days, 1)), fewest)

    def _facts(self, priors: dict[str, str], initial: Any, steps: int | None) -> dict[str, str]:
        start = f"{initial:g} infectious" if isinstance(initial, float) else "estimated"
        dates = ", ".join(map(str, self.change_dates))
        facts = {
            "Initial state": start,
            "Transmission": f"{self.transmission} from {dates}" if dates else self.transmission,
            "Fraction counted": self.reporting,
            "Priors": "; ".join(f"{name}: {text}" for name, text in priors.items()),
        }
        return facts | ({"Solver steps a day": str(steps)} if steps else {})


@dataclass
class SirConfig(EpidemicConfig):
    choice, compartments, cases = "sir", models.SIR, "infections"
    max_steps, influenza = SIR_STEPS, "model/sir"


@dataclass
class SeirConfig(EpidemicConfig):
    choice, compartments, cases = "seir", models.SEIR, "onsets"
    max_steps, influenza = SEIR_STEPS, "model/seir"


@dataclass
class SeirdConfig(SeirConfig):
    choice, compartments = "seird", models.SEIRD


def _parse(key: str, text: str) -> Any:
    with blame_key(key):
        return parse_parameter(text)


def _is_example(data: Observations) -> bool:
    """Whether these are the boarding school's counts from the config, which are of influenza."""
    known = nodes.builtin_values("data/boarding_school")["counts"]
    return not data.files and data.counts.tolist() == known[: len(data.counts)]


# Priors written as text, such as `LogNormal(log(3), 0.75)`


_FUNCTIONS = {"exp": math.exp, "log": math.log, "sqrt": math.sqrt}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def parse_parameter(text: str) -> dist.Distribution | float:
    """The number that fixes a parameter, such as `1 / 3`, or else its prior."""
    try:
        return _number(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return parse_prior(text)


def parse_prior(text: str) -> dist.Distribution:
    """The distribution that `text` spells. The text is read, never run as Python."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        call = None
    match call:
        case ast.Call(ast.Name(name), args, keywords):
            named = {str(keyword.arg): _number(keyword.value) for keyword in keywords}
            return _family(name)(*map(_number, args), **named)
    raise ValueError(f"{text!r} is not a distribution, such as LogNormal(log(3), 0.5).")


def _family(name: str) -> Any:
    families = {
        key: member
        for key, member in inspect.getmembers(dist, inspect.isclass)
        if issubclass(member, dist.Distribution) and member is not dist.Distribution
    }
    if name not in families:
        raise ValueError(f"There is no distribution {name!r}.{suggestion(name, families)}")
    return families[name]


def _number(tree: ast.expr) -> float:
    try:
        match tree:
            case ast.Constant(int() | float() as value):
                return float(value)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](_number(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](_number(left), _number(right))
            case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](_number(argument))
    except (ArithmeticError, ValueError):
        pass
    raise ValueError(
        f"{ast.unparse(tree)} is not a number. A prior takes numbers, + - * / and "
        f"{', '.join(_FUNCTIONS)}."
    )
