"""Running the graph of one simulated draw for each draw of a posterior, or of the prior."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import free_variables
from probgraph.core.node import Node
from probgraph.core.origin import callers_level
from probgraph.distributions.numerics.precision import MAX_COUNT, CountOverflowError
from probgraph.distributions.streams import RandomStream
from probgraph.inference import memory, posteriors, results
from probgraph.ppl import Model, dimensions
from probgraph.ppl.ledger import as_it_was, labels_of, outcomes, predictors, replaced
from probgraph.ppl.predictive.entries import Places, UnknownError, gathered, shape_after
from probgraph.ppl.predictive.extension import Extension
from probgraph.ppl.predictive.setting import Setting
from probgraph.ppl.predictive.worlds import Counterfactual, Drawing
from probgraph.ppl.variables import Data, Latent, Observed

_COPIES = 2  # the compiled loop's result, and the arrays that are returned


class Fit:
    """A posterior, checked against the data that the model has.

    Attributes:
        before: The variables that `do` has set since the fit, as they were fitted.
    """

    def __init__(self, model: Model, idata: Any) -> None:
        self._idata, constant = idata, results.group_arrays(idata, "constant_data")
        is_fitted = {x.name: _is_stored(model, x, constant) for x in predictors(model)}
        self.before = {name: x for name, x in replaced(model).items() if not is_fitted.get(name)}
        self._model = model = as_it_was(model, self.before)
        groups = (
            (predictors(model), constant),
            (outcomes(model), results.group_arrays(idata, "observed_data")),
        )
        for variables, stored in groups:
            if others := [x for x in variables if _is_stored(model, x, stored) is False]:
                raise ValueError(
                    f"The fit was made with other values of {others[0].name!r} than the model "
                    "has. Pass the model that was fitted, and the new data in data=."
                )

    def draws(self, x: Latent, places: Places) -> np.ndarray:
        """Some entries of a latent, as (chain * draw, ...)."""
        found = posteriors.latent_draws(self._model, self._idata, [x.name])
        if not found:
            raise ValueError(
                f"The posterior has no {x.name!r}, which the prediction needs. Sample this "
                "model, and keep every latent in var_names."
            )
        return gathered(found[x.name], [None, *places])


def _is_stored(model: Model, x: Data | Observed, stored: Mapping[str, Any]) -> bool | None:
    """Whether a result has this value of an array. None if it has none to compare."""
    if (array := stored.get(x.name)) is None or f"{x.name}_observed" in array.dims:
        return None
    if array.size != x.value.size:
        return False
    if np.array_equal(array.to_numpy().ravel(), x.value.ravel()):
        return True
    for dim in [dim for dim in x.dims if dim in array.indexes]:
        if ((places := dimensions.positions(array.indexes[dim], labels_of(model)[dim])) >= 0).all():  # type: ignore[index]
            array = array.isel({dim: places})
    value = array.to_numpy().astype(float).ravel()
    return bool(
        (
            np.isclose(value, x.value.ravel(), 1e-9, 0)
            | np.isnan(value)
            | np.isnan(x.value.ravel())
        ).all()
    )


def simulate(
    setting: Setting,
    fit: Fit | None,
    size: tuple[int, ...],
    seed: int,
    names: Sequence[str],
    optional: Sequence[str] = (),
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The named variables with the axes (chain, draw) in front, and how each variable was made.

    Those of the `optional` variables are added that can be had, and are not just as fitted.
    """
    run = _Run(setting, fit, math.prod(size), seed, names, optional)
    try:
        arrays = run(in_floats=False)
    except CountOverflowError:  # It is raised anew if another variable reads such a count.
        arrays = dict(_with_whole_counts(run(in_floats=True), run.dtypes))
    return {name: x.reshape(size + x.shape[1:]) for name, x in arrays.items()}, run.ways


class _Run:
    """One loop over the draws. Each call makes the same ones."""

    def __init__(
        self,
        setting: Setting,
        fit: Fit | None,
        count: int,
        seed: int,
        names: Sequence[str],
        optional: Sequence[str],
    ) -> None:
        self._setting, self._fit, self._count, self._seed = setting, fit, count, seed
        self._names, self._optional = names, optional
        self._inputs: dict[Node, tuple[Latent, Places]] = {}
        self.ways: dict[str, str] = {}
        self.dtypes: dict[str, np.dtype] = {}

    def __call__(self, in_floats: bool) -> dict[str, np.ndarray]:
        rng = RandomStream(self._seed)

        def step(_: None, i: Node) -> tuple[None, list[Node]]:
            kept = self._outputs(self._world(rng, i), in_floats)
            _require_memory(self._count, kept)
            return None, list(kept.values())

        _, stacked = pg.loop(step, None, pg.arange(self._count))
        inputs = [x for x in free_variables(stacked) if x in self._inputs]
        given = [self._fit.draws(*self._inputs[x]) for x in inputs] if self._fit else []
        return dict(zip(self.dtypes, pg.function(inputs, stacked)(*given)))

    def _world(self, rng: RandomStream, i: Node) -> Drawing:
        def draw(x: Latent, places: Places) -> Node:
            shape = shape_after(x.shape, places) if places else x.shape
            stack = pg.tensor(x.name, (self._count, *shape), x.node.dtype)
            self._inputs[stack] = x, places
            return stack[i]

        if self._fit is None:
            return Counterfactual(self._setting, rng, None, {})
        return Extension(Counterfactual(self._setting, rng, draw, self._fit.before), rng, draw)

    def _outputs(self, world: Drawing, in_floats: bool) -> dict[str, Node]:
        variables = {x.name: x for x in self._setting.variables}
        novel = [name for name in self._optional if world.ways.get(name) != "reused"]
        names = (
            [name for name in variables if name in (*self._names, *novel)]
            if self._optional
            else self._names
        )
        kept, refusals, self.dtypes = {}, [], {}
        for name in names or self._optional:
            try:
                value = world.value(x := variables[name])
            except (UnknownError, NotImplementedError) as error:
                if name in self._names:
                    raise
                refusals.append(error)
                continue
            self.dtypes[name] = value.dtype
            kept[name] = pg.asarray(
                gathered(
                    world.in_floats(x) if in_floats else value,
                    self._setting.layout.chosen(self._setting.dependence.axes(x)),
                )
            )
        if not kept:
            raise refusals[0]
        self.ways = {name: way for name, way in world.ways.items() if world.has(variables[name])}
        return kept


def _with_whole_counts(
    arrays: Mapping[str, np.ndarray], dtypes: Mapping[str, np.dtype]
) -> Iterator[tuple[str, np.ndarray]]:
    """Counts that were drawn as floats stay so only if they overflow."""
    for name, x in arrays.items():
        if share := x.dtype != dtypes[name] and np.mean(np.abs(x) >= MAX_COUNT):
            warnings.warn(
                f"The counts of {name!r} overflow int64 in {100 * share:.2g}% of the draws, so "
                "they are given as floats. If such counts are not plausible, narrow the priors.",
                stacklevel=callers_level(),
            )
        yield name, x if share else x.astype(dtypes[name], copy=False)


def _require_memory(count: int, kept: Mapping[str, Node]) -> None:
    largest = max(kept, key=lambda name: kept[name].size)
    memory.require(
        _COPIES * count * sum(x.size * x.dtype.itemsize for x in kept.values()),
        f"{count:,} draws",
        f"The largest part of a draw is {largest!r}, of size {kept[largest].size:,}. Take fewer "
        "draws, or keep less of each with var_names.",
    )
