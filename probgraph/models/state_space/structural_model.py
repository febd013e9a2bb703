"""A series as a sum of components, and each component's posterior and forecast."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.distributions.timeseries.linear_gaussian import ScalarStateSpace
from probgraph.imports import importing
from probgraph.inference.postfit.prediction import sample_predictive
from probgraph.models.checks import ArrayLike, override_priors
from probgraph.models.state_space.components import (
    Block,
    Component,
    Intercept,
    Level,
    Regression,
    Season,
    StructuralModel,
    Trend,
    parts_of,
)
from probgraph.models.state_space.steps import on_even_steps
from probgraph.ppl import Model, checks
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Observed

_MAX_SIZE = 1e60  # of the data's changes, or its inverse, so that products of variances stay finite


def structural(
    series: ArrayLike,
    components: Component,
    *,
    priors: Mapping[str, Any] | None = None,
    freq: Any = None,
) -> Model:
    """The model series[t] ~ N(the sum of the components at t, noise_scale²).

    The components' states are summed out, so only their parameters are sampled. The observed
    variable has the name of the series, or "y". To forecast, give `sample_predictive` later dates
    in `coords={"time": ...}`, or the later rows of the predictors in `data=`.

    Args:
        series: A pandas Series whose index is dates, periods or numbers, or else a plain array.
            NaN marks a gap, and so does a skipped date.
        components: A sum such as `Trend() + Season(12)`.
        priors: Replacements, by name. A number fixes a parameter.
        freq: The length of a step, such as "B" or "MS", where the index leaves it in doubt.
    """
    if not isinstance(components, Component):
        raise TypeError(f"components must be a sum such as Trend() + Season(12), not {components}.")
    series, parts = _read(series, freq), _with_names(parts_of(components))
    m = StructuralModel(series, parts, priors or {})
    terms = {x: x._declare(m) for x in parts}
    blocks = {x: block for x, block in terms.items() if isinstance(block, Block)}
    effects = [x for x in terms.values() if isinstance(x, Node)]
    noise = m.scale("noise")
    override_priors(dict.fromkeys(m.replaceable), priors)

    size = sum(len(x.loading) for x in blocks.values())
    transition = shocks = covariance = pg.zeros((size, size))
    mean, loading, start = pg.zeros(size), np.zeros(size), 0
    for part, block in blocks.items():
        own = slice(start, start := start + len(block.loading))
        transition = transition.at[own, own].set(block.transition)
        shocks = shocks.at[own, own].set(pg.square(block.scales) * np.eye(len(block.loading)))
        covariance = covariance.at[own, own].set(block.covariance)
        mean, loading[own] = mean.at[own].set(block.mean), block.loading
        m.loadings[part.name] = block.loading @ np.eye(size)[own]
        if isinstance(part, Trend):
            m.loadings[f"{part.name}_slope"] = np.eye(size)[own][1]
    distribution = ScalarStateSpace(
        transition,
        shocks,
        loading[None],
        pg.square(noise)[None, None],
        mean,
        covariance,
        len(series),
        observation_offset=sum(effects[1:], effects[0])[:, None] if effects else 0.0,
        time_varying=["observation_offset"] if effects else [],
    )
    m.observe(series.name, distribution, series.to_numpy(), dims="time")
    return m


def _read(series: ArrayLike, freq: Any) -> Any:
    """The series as named floats on even steps."""
    import pandas as pd

    if np.ndim(series) != 1:
        raise ValueError(f"series must be one column, not of shape {np.shape(series)}.")
    with checks.about("the series"):
        values = checks.as_numbers(series).astype(float)
    seen = values[~np.isnan(values)]
    if np.isinf(seen).any() or len(seen) < 3 or not np.ptp(seen):
        raise ValueError("The series needs at least 3 values, none infinite and not all equal.")
    if not 1 / _MAX_SIZE < np.ptp(seen) < _MAX_SIZE:
        raise ValueError(f"The series varies by {np.ptp(seen):.0e}. Give it in other units.")
    series = series.to_series() if hasattr(series, "dims") else series
    index, name = (series.index, series.name) if isinstance(series, pd.Series) else (None, None)
    if isinstance(name, str) and (name == "time" or "/" in name):
        raise ValueError(f"A variable cannot be called {name!r}. Use series.rename('y').")
    return on_even_steps(
        pd.Series(values, index, name=name if isinstance(name, str) else "y"), freq
    )


def _with_names(parts: Sequence[Any]) -> list[Component]:
    """The components, each with its own name, and with an intercept if none has a level."""
    is_alone = sum(isinstance(x, Season) for x in parts) == 1
    named = [
        x if x.name else dataclasses.replace(x, name="season" + f"_{x.period:g}" * (not is_alone))
        for x in parts
    ]
    if not any(isinstance(x, Level | Trend) for x in parts):
        named.insert(0, Intercept("intercept"))
    names = [x.name for x in named]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two components are called {repeated[0]!r}. Drop one, or give it name=.")
    return named


def decompose(
    model: Model,
    idata: Any,
    *,
    data: Any = None,
    coords: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Any:
    """Draw the path of each component given the fitted series, once for each posterior draw.

    Args:
        model: A model from `structural`.
        idata: Its fit.
        data: Rows of the predictors, as in `sample_predictive`.
        coords: The dates that are wanted along `time`, fitted or later. The default is the fitted.
        seed: Fixes the draws.

    Returns:
        An xarray `Dataset` with the axes chain, draw and time. It has each component by name,
        and the slope of a trend as `trend_slope`. The components add up to the series' mean.
    """
    with importing:
        import xarray as xr
    if not isinstance(model, StructuralModel):
        raise TypeError("decompose needs a model that `structural` made.")
    (y,) = (x for x in variables_of(model, Observed) if x.name == model.series.name)
    seen = np.flatnonzero(model.series.notna())  # later steps are gaps, so they need no draw
    values = pg.full(y.node.shape, np.nan).at[seen].set(model.series.to_numpy()[seen])
    paths = _Paths(y.distribution, values, np.array([*model.loadings.values()]))
    # To a prediction, the paths are one more variable of which every entry is a gap.
    gaps, name = np.full((len(model.series), len(model.loadings)), np.nan), f"{y.name}_components"
    (model := copy.copy(model)).observe(name, paths, gaps, dims=("time", None))
    effects = [x.name for x in model.parts if isinstance(x, Regression)]
    found = sample_predictive(
        model,
        idata,
        data=data,
        coords=coords,
        seed=seed,
        var_names=[name, *effects],
        predictions=True,
    )["predictions"]
    drawn = {
        key: found[name][..., k].drop_vars(f"{name}_dim_1") for k, key in enumerate(model.loadings)
    }
    return xr.Dataset(drawn | {key: found[key] for key in effects})


class _Paths(dist.Distribution):
    """Linear functions of the states of a series, given its values y. They are never observed."""

    support = dist.constraints.real_matrix

    def __init__(self, series: Any, y: Node, loadings: np.ndarray) -> None:
        self.y, self.loadings = y, loadings
        self.series = ScalarStateSpace(
            **series.parameters, num_steps=y.shape[0], time_varying=series.time_varying
        )
        super().__init__()

    def _event_shape(self) -> tuple[Any, ...]:
        return self.y.shape[0], len(self.loadings)

    def _log_prob(self, x: Node) -> Node:
        return pg.zeros(x.shape[:-2])

    def _sample(self, rng: Any, shape: tuple[Any, ...]) -> Node:
        return self.series.sample_states(rng, self.y, shape) @ self.loadings.T
