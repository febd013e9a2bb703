"""The components of a structural time series (Harvey 1989), and their default priors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.core.runtime.arguments import require_count
from probgraph.models.checks import ArrayLike
from probgraph.models.state_space.steps import in_order
from probgraph.ppl import Model, checks

_DEFAULT_HARMONICS = 12


class Block(NamedTuple):
    """A component's own states: z[0] ~ N(mean, covariance), z' ~ N(F z, diag(scales)²).

    Attributes:
        loading: The component is the product of this vector with z.
    """

    transition: ArrayLike
    scales: ArrayLike
    loading: np.ndarray
    mean: ArrayLike
    covariance: ArrayLike


class StructuralModel(Model):
    """The model that components declare their parameters in.

    Attributes:
        series: The data, on even steps.
        change: Their root mean square change in a step, which no component's noise much exceeds.
        reach: Twice their greatest distance from their mean.
        parts: The components.
        loadings: What `decompose` reports of the states, as a vector for each name.
        replaced: The user's priors.
        replaceable: The names that they may have.
    """

    def __init__(self, series: Any, parts: Sequence[Component], priors: Mapping[str, Any]) -> None:
        super().__init__({"time": series.index})
        self.series, self.parts, self.replaced = series, parts, priors
        self.replaceable, self.loadings = list[str](), dict[str, np.ndarray]()
        seen = series.dropna().to_numpy()
        self.change = math.sqrt(np.mean(np.diff(seen) ** 2))
        self.reach = 2 * np.abs(seen - seen.mean()).max()

    def parameter(
        self,
        name: str,
        default: dist.Distribution,
        bounds: tuple[float, float] = (-math.inf, math.inf),
        labels: Mapping[str, Sequence[Any]] = {},
    ) -> Node:
        """A latent along any labelled dimension, or the number that the user has fixed it at."""
        prior, shape = self._prior(name, default), tuple(map(len, labels.values()))
        for dim, values in labels.items():
            self._add_dimension(dim, np.array(values))
        if is_fixed := not isinstance(prior, dist.Distribution):
            ends: Any = [checks.as_numbers(prior)] * 2
        else:
            pairs = zip(prior.support.bounds, (-math.inf, math.inf))
            ends = [end if x is None else pg.known_value(pg.asarray(x)) for x, end in pairs]
        if not (np.all(ends[0] >= bounds[0]) and np.all(ends[1] <= bounds[1])):
            raise ValueError(f"priors[{name!r}] must lie within {bounds}, but it is {prior}.")
        if not is_fixed:
            return self.latent(name, prior, shape=shape, dims=tuple(labels))
        if ends[0].shape not in ((), shape):
            raise ValueError(f"priors[{name!r}] must have the shape {shape}, but it is {prior}.")
        return pg.constant(np.full(shape, ends[0], float))

    def scale(self, name: str) -> Node:
        return self.parameter(f"{name}_scale", dist.HalfNormal(self.change), (0, math.inf))

    def start(self, name: str, loc: float, scale: float) -> tuple[Node, Node]:
        """The mean and the variance of a first state."""
        prior = self._prior(name := f"{name}_start", dist.Normal(loc, scale))
        if not isinstance(prior, dist.Normal) or prior.batch_shape:
            raise ValueError(f"priors[{name!r}] must be a scalar Normal, but it is {prior}.")
        return prior.mean, prior.variance

    def height(self, part: Component) -> tuple[ArrayLike, ArrayLike]:
        """`start` for a level or a trend. Only one has a free start, as the data show their sum."""
        owners = [x for kind in (Trend, Level) for x in self.parts if isinstance(x, kind)]
        if part is not owners[0]:
            return 0.0, 0.0
        return self.start(part.name, self.series.mean(), self.reach)

    def _prior(self, name: str, default: dist.Distribution) -> Any:
        self.replaceable.append(name)
        return self.replaced.get(name, default)


class Component:
    """A term of a structural time series. Terms add up with `+`."""

    name: str

    def __add__(self, other: Component) -> Component:
        if not isinstance(other, Component):
            return NotImplemented
        return _Sum((*parts_of(self), *parts_of(other)))

    def _declare(self, m: StructuralModel) -> Block | Node:
        """Declare its parameters. The result is its states, or its value at each step."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Sum(Component):
    parts: tuple[Component, ...]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


def parts_of(component: Component) -> tuple[Component, ...]:
    return component.parts if isinstance(component, _Sum) else (component,)


@dataclass(frozen=True)
class Level(Component):
    """A random walk: level[t + 1] = level[t] + level_scale ε."""

    name: str = "level"

    def _declare(self, m: StructuralModel) -> Block:
        mean, variance = m.height(self)
        return Block(np.eye(1), self._scale(m), np.ones(1), mean, variance)

    def _scale(self, m: StructuralModel) -> ArrayLike:
        return m.scale(self.name)


class Intercept(Level):
    """The constant level of a model that has no `Level` or `Trend`."""

    def _scale(self, m: StructuralModel) -> ArrayLike:
        return 0.0


@dataclass(frozen=True)
class Trend(Component):
    """A smooth curve: trend[t + 1] = trend[t] + slope[t], slope[t + 1] = slope[t] + trend_scale ε.

    `Level() + Trend()` is the local linear trend.
    """

    name: str = "trend"

    def _declare(self, m: StructuralModel) -> Block:
        first = m.height(self), m.start(f"{self.name}_slope", 0.0, 2 * m.change)
        mean, variances = map(pg.stack, zip(*first))
        scales = m.scale(self.name) * np.array([0.0, 1.0])
        return Block(np.tri(2).T, scales, np.array([1.0, 0.0]), mean, pg.diag(variances))


@dataclass(frozen=True)
class Season(Component):
    """A repeating pattern about zero, whose shape drifts (Durbin and Koopman 2012, section 3.2).

    It is a sum of waves. Wave j is the first entry of a pair that turns by 2πj / period at each
    step, and takes normal noise of deviation season_scale.

    Args:
        period: In steps. It need not be whole: a year has 52.18 weeks.
        harmonics: The number of waves. With period / 2 the pattern may have any shape, and with
            fewer it is smoother and faster. The default is period / 2, or 12 if that is less.
        name: The default is "season", or among several seasons such as "season_7".
    """

    period: float
    harmonics: int | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.period, Real) or not 2 <= self.period < math.inf:
            raise ValueError(f"period must be a number of steps from 2 up, not {self.period!r}.")
        if self.harmonics is not None:
            require_count("harmonics", self.harmonics)
            if self.harmonics > self.period / 2:
                raise ValueError(
                    f"A period of {self.period:g} steps has at most {int(self.period / 2)} "
                    f"harmonics, not {self.harmonics}."
                )

    def _declare(self, m: StructuralModel) -> Block:
        # The data cannot tell two waves of one frequency apart, so the shorter season keeps it.
        others = [x for x in m.parts if isinstance(x, Season) and x is not self]
        taken = [f for x in others if x.period <= self.period for f in _frequencies(x)]
        own = [f for f in _frequencies(self) if not np.isclose(f, taken, 1e-9, 0).any()]
        if not own:
            raise ValueError(f"Every wave of {self} is in another season too. Leave one out.")
        size = 2 * len(own)
        turns = np.zeros((size, size))
        for i, angle in zip(range(0, size, 2), 2 * np.pi * np.array(own)):
            cos, sin = np.cos(angle), np.sin(angle)
            turns[i : i + 2, i : i + 2] = [[cos, sin], [-sin, cos]]
        size -= own[-1] == 0.5  # that wave only changes its sign, which takes one state
        mean, variance = m.start(self.name, 0.0, m.reach)
        loading = 1.0 - np.arange(size) % 2
        return Block(
            turns[:size, :size], m.scale(self.name), loading, mean, variance * np.eye(size)
        )


def _frequencies(season: Season) -> list[float]:
    count = season.harmonics or min(int(season.period / 2), _DEFAULT_HARMONICS)
    return [j / season.period for j in range(1, count + 1)]


@dataclass(frozen=True)
class Autoregression(Component):
    """A stationary series about zero: x[t] = Σ_k ar_coefficients[k] x[t - k] + ar_scale ε.

    The unknowns are its partial autocorrelations, `ar_partial`. Any between -1 and 1 give a
    stationary series (Barndorff-Nielsen and Schou 1973).

    Args:
        order: The number of lags.
    """

    order: int = 1
    name: str = "ar"

    def __post_init__(self) -> None:
        require_count("order", self.order)

    def _declare(self, m: StructuralModel) -> Block:
        p, lag, scale = self.order, f"{self.name}_lag", m.scale(self.name)
        prior, labels = dist.Uniform(-1.0, 1.0), {lag: range(1, p + 1)}
        partial = m.parameter(f"{self.name}_partial", prior, (-1, 1), labels)
        # The Durbin-Levinson recursion. `share` is that of the variance which k lags leave.
        weights, correlations, share = list[Node](), [pg.constant(1.0)], pg.constant(1.0)
        for new in (partial[k] for k in range(p)):
            known = sum(w * c for w, c in zip(weights, reversed(correlations)))
            correlations.append(known + new * share)
            weights = [*(w - new * v for w, v in zip(weights, reversed(weights))), new]
            share *= (1 - new) * (1 + new)
        coefficients = m.deterministic(f"{self.name}_coefficients", pg.stack(weights), dims=lag)
        transition = pg.concatenate([coefficients[None], np.eye(p - 1, p)])
        distances = np.abs(np.arange(p)[:, None] - np.arange(p))
        covariance = scale**2 / share * pg.stack(correlations)[distances]
        return Block(transition, scale * np.eye(p)[0], np.eye(p)[0], 0.0, covariance)


@dataclass(frozen=True, eq=False, repr=False)
class Regression(Component):
    """The effect of known predictors: Σ_k regression_coefficients[k] (x[t, k] - mean of x[:, k]).

    Args:
        table: A DataFrame of numbers, or a named Series, which is matched with the series by its
            index. It may have earlier and later rows too. Each column becomes data of its name.
    """

    table: Any
    name: str = "regression"

    def __repr__(self) -> str:
        return f"Regression(name={self.name!r})"

    def _declare(self, m: StructuralModel) -> Node:
        columns, spreads = {}, []
        for name, x in self._columns(m.series).items():
            centre, spread = np.nanmean(x), np.nanstd(x)
            if np.isnan(x).any():  # only where the series has a gap too
                columns[name] = m.impute(name, dist.Normal(centre, spread), x, dims="time") - centre
            else:
                columns[name] = m.data(name, x, dims="time") - centre
            spreads.append(spread)
        prior = dist.Normal(0.0, 2.5 * m.series.std() / np.array(spreads))
        labels = {f"{self.name}_column": list(columns)}
        coefficients = m.parameter(f"{self.name}_coefficients", prior, labels=labels)
        effect = sum(coefficients[k] * x for k, x in enumerate(columns.values()))
        return m.deterministic(self.name, effect, dims="time")

    def _columns(self, series: Any) -> dict[str, np.ndarray]:
        """Each predictor at the steps of the series."""
        table = self.table.to_frame() if hasattr(self.table, "to_frame") else self.table
        names = list(table.columns) if hasattr(table, "reindex") else []
        if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
            raise TypeError(
                "Regression needs a pandas DataFrame whose columns have distinct names."
            )
        table, times, seen = in_order(table, "the predictors"), series.index, series.notna()
        found = {}
        for name, column in table.reindex(times).items():
            with checks.about(f"the predictor {name!r}"):
                if table[name].dtype.kind not in "biuf":
                    raise TypeError("It must be numbers. For categories, use pd.get_dummies.")
                found[name] = x = checks.as_numbers(column).astype(float)
                if (lacks := np.isinf(x) | (np.isnan(x) & seen.to_numpy())).any():
                    raise ValueError(
                        f"It has no finite value at {times[lacks][0]}. Check that its index is "
                        "like that of the series, and fill it in or make the series NaN there."
                    )
                if not np.ptp(x[seen]):
                    raise ValueError("It does not vary, so its effect is unknown. Leave it out.")
        if len(between := table.loc[times[0] : times[-1]].index.difference(times)):
            raise ValueError(
                f"The predictors have a row at {between[0]}, between two steps of the series. "
                "Resample them to its steps."
            )
        return found
