"""An epidemic, or a user's own model, as a forecaster: built again for other dates."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import probgraph as pg
from probgraph import models
from probgraph.experiments.config.errors import ConfigError
from probgraph.experiments.config.problems import Observations, Problem
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.report.simulations import replicate_counts
from probgraph.inference.checkpoint.identity import digest, graph_digest
from probgraph.models import CountForecast, CountTable, Epidemic
from probgraph.ppl.holdout import Holdout
from probgraph.ppl.spec.model_spec import constant_data, outcomes, variables_of, without_variables
from probgraph.ppl.spec.variables import (
    Deterministic,
    GroupIndex,
    Observed,
    Term,
    Variable,
    event_rank,
)


class NoForecastError(ValueError):
    """A model and its data do not give a forecast of counts by date."""


@dataclass(frozen=True)
class ModelForecaster:
    """The config's model, for `models.backtest` and for a forecast from its fit.

    Attributes:
        table: The counts that the model observes, with any that it leaves out as incomplete.
        outcome: The name of the variable that observes them.
    """

    experiment: Experiment
    data: Observations
    table: CountTable
    outcome: str

    @classmethod
    def of(cls, experiment: Experiment, problem: Problem) -> ModelForecaster:
        if (data := problem.data) is None:
            raise NoForecastError(
                "The model's function must take the argument `data`, as from data=csv, so that it "
                "can be given other dates."
            )
        if data.counts.index.dtype.kind != "M":
            raise NoForecastError("The counts have no dates.")
        table = data.table or CountTable.of(data.counts, every=data.every)
        return cls(experiment, data, table, _outcome(problem.model, data).name)

    def __call__(self, known: CountTable, steps: int, *, seed: int) -> CountForecast:
        """Fit the counts that were known at a past date, and forecast from there."""
        data = self.experiment.without_incomplete(self._given(known))
        padded, other = self._padded(data, self.data.counts.index)
        model = self._build(padded)
        can_mask = known.below is None and self.experiment.inference.choice != "particles"
        if not can_mask or (masked := _mask_padding(model, self._build(other))) is None:
            model = self._build(data)
            return self.predict(model, self._sample(model, seed), steps, data)
        means = [x.variable_name("expected") for x in getattr(model, "series", ())]
        unused = {x.name for x in variables_of(model, Deterministic)}.difference(means)
        idata = self._sample(without_variables(masked, unused), seed)
        if isinstance(model, Epidemic):  # whose solver is slow to compile for a simulation
            drawn = replicate_counts(model, idata, seed).idata
        else:
            drawn = pg.sample_predictive(model, idata, var_names=[self.outcome], seed=seed)
        return self.counts_in(drawn, model, steps, data)

    def predict(self, model: pg.Model, idata: Any, steps: int, data: Observations) -> CountForecast:
        """Forecast from a fit of `model` to these data."""
        seed = self.experiment.seed
        if isinstance(model, Epidemic):
            drawn = models.forecast(model, idata, steps * self.table.every, seed=seed).idata
        else:
            new = self.new_inputs(model, steps, data)
            drawn = pg.sample_predictive(model, idata, var_names=[self.outcome], seed=seed, **new)
        return self.counts_in(drawn, model, steps, data)

    def counts_in(
        self, predicted: Any, model: pg.Model, steps: int, data: Observations
    ) -> CountForecast:
        """The forecast in a prediction of the model's counts, from its first date on."""
        table, draws = data.table or self.table, predicted["posterior_predictive"][self.outcome]
        along, first = draws.dims[2], data.counts.index[0]
        if not (isinstance(model, Epidemic) and model.calendar.start is not None):
            days = pd.date_range(first, periods=draws.sizes[along], freq=f"{data.every}D")
            draws = draws.assign_coords({along: days.to_numpy()})
        dates = _dates_after(table, steps).to_numpy()
        values = draws.reindex({along: dates}).to_numpy().reshape(-1, steps, table.counts.shape[1])
        coords = {"date": dates, "place": list(table.counts.columns)}
        return CountForecast(table, xr.DataArray(values, coords, ("draw", "date", "place")))

    def new_inputs(self, model: pg.Model, steps: int, data: Observations) -> dict[str, Any]:
        """The `data` and `coords` of a prediction: those that the model has with later dates."""
        dates, last = data.counts.index, _dates_after(data.table or self.table, steps)[-1]
        longer = pd.date_range(dates[0], last, freq=f"{data.every}D", name=dates.name)
        extended, other = (self._build(x) for x in self._padded(data, longer))
        old, new, others = map(constant_data, (model, extended, other))
        inputs = {}
        for name, fitted in old.items():
            value = new[name]
            if value.shape == fitted.shape:
                is_integer = value.dtype.kind == "i" and not value.ndim
                if is_integer and value - fitted == len(longer) - len(dates):  # so it is a length
                    inputs[name] = value
            elif digest(value) != digest(others[name]):
                raise ConfigError(
                    "model", f"its data {name!r} follow from the counts, so they have no future."
                )
            elif digest(value[tuple(map(slice, fitted.shape))]) != digest(fitted):
                raise ConfigError(
                    "model",
                    f"later dates change its data {name!r} on the fitted ones. Give m.data the "
                    "raw values, and centre or scale what it returns.",
                )
            else:
                inputs[name] = _as_given(extended, name, value)
        grown = {k: x for k, x in extended.coords.items() if len(x) > len(model.coords[k])}
        if not inputs and not grown:  # then only the counts' own gaps say how many dates there are
            inputs[self.outcome] = data.counts.reindex(longer).to_numpy(float)
        return {"data": inputs, "coords": grown}

    def _build(self, data: Observations) -> pg.Model:
        model: pg.Model = self.experiment.model.build(data).model
        return model

    def _sample(self, model: pg.Model, seed: int) -> Any:
        return self.experiment.inference.posterior(model, seed)

    def _given(self, known: CountTable) -> Observations:
        """The data as they were known."""
        data, last = self.data, known.counts.index[-1]
        counts = known.counts.reindex(data.counts.loc[:last].index)
        return dataclasses.replace(
            data,
            counts=_like(data.counts, counts),
            deaths=None if data.deaths is None else data.deaths.loc[:last],
            table=known,
            held_out={},
            held_out_table=None,
        )

    def _padded(self, data: Observations, dates: pd.Index) -> list[Observations]:
        """Two copies of the data on these dates, which differ wherever a count is not known.

        What differs between models of the two is what depends on counts that are not known.
        """
        table, copies = data.table or self.table, []
        for is_other in False, True:
            pad = functools.partial(_pad, is_other=is_other)
            below = None if table.below is None else table.below.reindex(dates)
            changes: dict[str, Any] = {
                "counts": pad(data.counts, dates),
                "table": dataclasses.replace(table, counts=pad(table.counts, dates), below=below),
            }
            if data.deaths is not None and self.data.deaths is not None:
                changes["deaths"] = pad(data.deaths, self.data.deaths.index.union(dates))
            copies.append(dataclasses.replace(data, **changes))
        return copies


def _dates_after(table: CountTable, steps: int) -> pd.DatetimeIndex:
    return table.counts.index[-1] + pd.to_timedelta(table.every * np.arange(1, steps + 1), "D")


def _outcome(model: pg.Model, data: Observations) -> Observed:
    """The variable that observes the counts. An epidemic's has a row for each of its days."""
    counts = data.counts.to_numpy(float)
    for x in outcomes(model):
        is_dated = isinstance(model, Epidemic) and model.calendar.start is not None
        is_same = np.array_equal(x.value[~np.isnan(x.value)], counts[~np.isnan(counts)])
        if is_same and (is_dated or x.shape == counts.shape):
            return x
    raise NoForecastError(
        "The model must observe the counts as they are, gaps included, as in "
        'm.observe("cases", distribution, data.counts).'
    )


def _mask_padding(model: pg.Model, other: pg.Model) -> pg.Model | None:
    """The model without the observations in which it differs from the other, by a mask.

    Every past date then has the same program. There is no such model if the two differ in anything
    else, such as a prior that was computed from the counts, or if observations are tied together.
    """
    if _signature(model) != _signature(other):
        return None
    for x, y in zip(outcomes(model), outcomes(other), strict=True):
        present = ~np.isnan(x.value)
        if (padding := np.flatnonzero((x.value != y.value)[present])).size:
            if event_rank(x):
                return None
            try:
                model = Holdout(model, x, present).model_without(padding)
            except ValueError:  # another term reads them
                return None
    return model


def _signature(model: pg.Model) -> tuple[str, ...]:
    """Digests of all that the density depends on, but for the observed values."""
    graph = graph_digest([x.log_prob for x in variables_of(model, Term)])
    return graph, *map(digest, constant_data(model).values())


def _pad(counts: Any, dates: pd.Index, is_other: bool) -> Any:
    """The counts on these dates, where each gap has the nearest earlier count, or else another."""
    counts = counts.reindex(dates)
    filler = counts.ffill().bfill().fillna(0)
    return counts.mask(counts.isna(), (filler == 0).astype(float) if is_other else filler)


def _like(counts: Any, frame: pd.DataFrame) -> Any:
    """A frame by date and place, in the form that `counts` has."""
    result = frame if counts.ndim == 2 else frame.iloc[:, 0].rename(counts.name)
    result.attrs = counts.attrs
    return result


def _as_given(model: pg.Model, name: str, value: np.ndarray) -> Any:
    """A datum as a prediction takes it: an index by its labels."""
    (x,) = (x for x in variables_of(model, Variable) if x.name == name)
    return np.asarray(model.coords[x.into])[value] if isinstance(x, GroupIndex) else value
