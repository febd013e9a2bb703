"""`sample_prior` and `sample_predictive`: simulations of a model, in the form that ArviZ takes."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.origin import callers_level
from probgraph.core.graph.traversal import free_variables
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.numerics.precision import MAX_COUNT, CountOverflowError
from probgraph.distributions.streams import RandomStream
from probgraph.inference import memory, options
from probgraph.inference.options import Names
from probgraph.inference.postfit import log_densities
from probgraph.inference.results import inference_data, posteriors
from probgraph.ppl import Model
from probgraph.ppl.interventions import with_slope
from probgraph.ppl.labels import dimensions
from probgraph.ppl.predictive.data import PredictionData, Redraw
from probgraph.ppl.predictive.entries import Places, UnknownError, gather, shape_after
from probgraph.ppl.predictive.extension import Extension
from probgraph.ppl.predictive.fitted import Counterfactual, Simulation
from probgraph.ppl.spec import restricted
from probgraph.ppl.spec.model_spec import (
    gap_latents,
    outcomes,
    predictors,
    spec_of,
    variables_of,
    with_variables,
)
from probgraph.ppl.spec.variables import Data, Deterministic, Factor, Latent, Observed, Variable

_TREATMENTS = "reused", "extended", "drawn", "moved"
_COPIES = 2  # in memory at once: the compiled loop's result, and the arrays that are returned


def sample_prior(
    model: Model, draws: int = 500, *, seed: int | None = None, var_names: Names | None = None
) -> Any:
    """Draw each variable in turn from its distribution, without regard to the observed values.

    Args:
        model: The model. Its latents may be discrete, but their priors must be proper.
        draws: The number of draws, which make one chain.
        seed: Fixes every draw. The result records the one used.
        var_names: The variables to keep. The default is all of them.

    Returns:
        Latents and deterministics in the group `prior`, and simulated data in `prior_predictive`.
    """
    names = options.select_names(var_names, _names_in(model))
    size, seed = (1, options.integer("draws", draws)), options.resolve_seed(seed)
    new_data = PredictionData(model)
    arrays, _ = _simulate(new_data, None, size, seed, names)
    _warn_of_weights(model)
    observed = {x.name for x in variables_of(model, Observed)}
    groups = {
        "prior": {name: x for name, x in arrays.items() if name not in observed},
        "prior_predictive": {name: x for name, x in arrays.items() if name in observed},
    }
    return _to_arviz(new_data, groups | _data_groups(new_data), {}, {"seed": seed})


def sample_predictive(
    model: Model,
    idata: Any,
    *,
    data: Mapping[str, ArrayLike] | None = None,
    coords: Mapping[str, Any] | None = None,
    redraw: Redraw = (),
    seed: int | None = None,
    var_names: Names | None = None,
    predictions: bool = False,
) -> Any:
    """Draw from the model's joint distribution over the fitted and the new data, given the fit.

    New rows and steps are joined to the fitted ones, and each latent's new entries are drawn given
    its fitted ones. What was computed across the fitted rows, such as a mean, keeps its value.
    What the model does not determine is refused by name.

    Args:
        model: The model that was fitted, or what `do` made of it. It is not changed.
        idata: A result with a `posterior` group. It is not changed.
        data: New values for some of the model's data, by name: a dict, or a table, which may have
            other columns too. An index takes labels.
        coords: The labels that are asked for along some dimensions, fitted or new, in any order.
        redraw: Latents to draw afresh from their priors, as are those that depend on them. A dict
            gives for each a mask of the fitted entries to draw, and keeps the others.
        seed: Fixes every draw. The result records the one used.
        var_names: The variables to keep. The default is the observed ones. If anything is new, it
            adds the deterministics that the data determine, and the latents that were not reused.
        predictions: File the draws under `predictions`, as for cases that were not fitted.

    Returns:
        A new result with the group `posterior_predictive` or `predictions`. Data other than the
        fitted ones are under `predictions_constant_data`. Its attributes `reused`, `extended`,
        `drawn` and `moved` name the variables that were treated in each way.
    """
    seed, extended = options.resolve_seed(seed), list[str]()
    options.require_model(model)
    if (match_fit := spec_of(model).match_fit) is not None:
        if isinstance(redraw, Mapping):
            raise TypeError("An imported model redraws whole latents. Pass their names in redraw=.")
        model, idata, extended = match_fit(model, idata, redraw, seed)
    known = _names_in(model)
    names = None if var_names is None else options.select_names(var_names, known)
    new_data = PredictionData(model, data, coords, redraw, names)
    labels = posteriors.sample_labels(idata)
    fit, optional = _CheckedFit(model, idata), list[str]()
    is_replaced = not new_data.is_as_fitted or bool(fit.before)
    if names is None:
        names = [*(x.name for x in outcomes(model)), *extended]
        if is_replaced or extended or new_data.redrawn or not names:
            optional = [name for name in known if name not in names]
    size = tuple(map(len, labels.values()))
    arrays, treatments = _simulate(new_data, fit, size, seed, names, optional)
    treatments |= dict.fromkeys(extended, "extended")
    attrs = {key: [name for name, x in treatments.items() if x == key] for key in _TREATMENTS}
    groups = {"predictions" if predictions else "posterior_predictive": arrays}
    groups |= _data_groups(new_data, is_replaced, predictions)
    result = _to_arviz(new_data, groups, labels, attrs | {"seed": seed})
    if is_replaced or predictions:
        return result
    return log_densities.drop_gaps_like_fit(model, result, idata)


def marginal_effect(
    model: Model,
    idata: Any,
    of: str,
    by: str,
    *,
    direction: ArrayLike | None = None,
    data: Mapping[str, ArrayLike] | None = None,
    coords: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Any:
    """The slope of each entry of one variable as another rises: d/dε of(by + ε direction) at 0.

    The derivative is exact. Statistics of `by`, such as the mean that centres it, stay as fitted.

    Args:
        model: The model that was fitted, or what `do` made of it.
        idata: A result with a `posterior` group.
        of: The name of a deterministic, or of an observed variable, which stands for its mean.
        by: The name of data, an observed variable or a latent, which holds floats.
        direction: How fast each entry of `by` rises. By default all of a vector's rise together.
            For a matrix's second column of three it is [0, 1, 0].
        data: New cases at which to take the slope, as in `sample_predictive`.
        coords: Likewise.
        seed: Fixes the draws of any new entries of the latents.

    Returns:
        A `DataArray` with the axes chain and draw, and then those of `of`.
    """
    options.require_model(model)
    other, name = with_slope(model, of, by, direction)
    found = sample_predictive(other, idata, data=data, coords=coords, seed=seed, var_names=[name])
    return found["posterior_predictive"][name]


def _data_groups(
    new_data: PredictionData, is_replaced: bool = False, predictions: bool = False
) -> dict[str, dict[str, np.ndarray]]:
    """The groups of data, on the asked entries. Only fitted data go in the fit's own groups."""
    model, known = new_data.model, {}
    for x in predictors(model):
        with contextlib.suppress(UnknownError):  # it has no new value, and nothing needed one
            known[x.name] = new_data.asked_value(x).copy()
    given = [x for x in outcomes(model) if x.name in new_data.given or not is_replaced]
    observed = {x.name: new_data.asked_value(x).copy() for x in given}
    if predictions:
        new = {name: x for name, x in observed.items() if name in new_data.given}
        return {"predictions_constant_data": known | new}
    return {
        "observed_data": observed,
        "predictions_constant_data" if is_replaced else "constant_data": known,
    }


def _to_arviz(
    new_data: PredictionData,
    groups: dict[str, Any],
    labels: Mapping[str, Any],
    attrs: dict[str, Any],
) -> Any:
    model = new_data.model
    dims = {x.name: x.dims for x in variables_of(model, Variable)}
    coords = {
        **model.coords,
        **{dim: dimensions.storable_labels(x) for dim, x in new_data.coords.items()},
    }
    for arrays in groups.values():  # a length that follows from others has no labels
        for name, array in arrays.items():
            for dim, length in zip(reversed(dims[name]), reversed(array.shape)):
                if dim and dim not in new_data.coords and len(coords[dim]) != length:
                    coords[dim] = np.arange(length)
    return inference_data.to_arviz(groups, dims=dims, coords=coords | dict(labels), attrs=attrs)


def _warn_of_weights(model: Model) -> None:
    """Warn of the parts of the joint density that drawing each variable in turn leaves out."""
    latents = {x.node for x in variables_of(model, Latent)}
    gaps = gap_latents(model)
    ignored = [x.label for x in variables_of(model, Factor)]
    for x in variables_of(model, Latent):
        prior, rest = restricted.truncate_to_support(x.distribution, x.restriction)
        is_exact = rest is None or restricted.is_sorted_draw(prior, rest)
        is_even = prior is x.distribution and is_exact
        nodes = nodes_of([x.distribution, x.restriction])
        if not is_even and x not in gaps and not latents.isdisjoint(free_variables(nodes)):
            ignored.append(f"the pull of the support= of {x.label} on earlier latents")
    if ignored:
        warnings.warn(
            f"Draws from the prior take no account of {', '.join(ignored)}.",
            stacklevel=callers_level(),
        )


def _names_in(model: Model) -> list[str]:
    """The names of the variables that can be simulated."""
    options.require_model(model)
    gaps = gap_latents(model)
    names = [x.name for x in variables_of(model, Latent, Observed, Deterministic) if x not in gaps]
    if not names:
        raise ValueError("There is nothing to simulate: the model has no variables.")
    return names


class _CheckedFit:
    """A posterior, checked against the data that the model has.

    Attributes:
        before: The variables that `do` has set since the fit, as they were fitted.
    """

    def __init__(self, model: Model, idata: Any) -> None:
        self._idata, constant = idata, inference_data.group_arrays(idata, "constant_data")
        is_fitted = {x.name: _is_stored(model, x, constant) for x in predictors(model)}
        self.before = {
            name: x for name, x in spec_of(model).before_do.items() if not is_fitted.get(name)
        }
        self._model = model = with_variables(model, self.before.values())
        groups = (
            (predictors(model), constant),
            (outcomes(model), inference_data.group_arrays(idata, "observed_data")),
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
        return gather(found[x.name], [None, *places])


def _is_stored(model: Model, x: Data | Observed, stored: Mapping[str, Any]) -> bool | None:
    """Whether a result has this value of an array. None if it has none to compare."""
    if (array := stored.get(x.name)) is None or f"{x.name}_observed" in array.dims:
        return None
    if array.size != x.value.size:
        return False
    if np.array_equal(array.to_numpy().ravel(), x.value.ravel()):
        return True
    for dim in [dim for dim in x.dims if dim and dim in array.indexes]:
        places = dimensions.positions(array.indexes[dim], spec_of(model).coords[dim])
        if (places >= 0).all():
            array = array.isel({dim: places})
    old, new = array.to_numpy().astype(float).ravel(), x.value.ravel()
    return bool((np.isclose(old, new, 1e-9, 0) | np.isnan(old) | np.isnan(new)).all())


def _simulate(
    new_data: PredictionData,
    fit: _CheckedFit | None,
    size: tuple[int, ...],
    seed: int,
    names: Sequence[str],
    optional: Sequence[str] = (),
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The named variables with the axes (chain, draw) in front, and how each variable was made.

    An `optional` variable is added if it can be computed, and is not just as it was fitted.
    """
    run = _SimulationLoop(new_data, fit, math.prod(size), seed, names, optional)
    try:
        arrays = run(in_floats=False)
    except CountOverflowError:  # It is raised anew if another variable reads such a count.
        arrays = dict(_with_whole_counts(run(in_floats=True), run.dtypes))
    return {name: x.reshape(size + x.shape[1:]) for name, x in arrays.items()}, run.treatments


class _SimulationLoop:
    """One compiled loop over the draws. Every call gives the same draws."""

    def __init__(
        self,
        new_data: PredictionData,
        fit: _CheckedFit | None,
        count: int,
        seed: int,
        names: Sequence[str],
        optional: Sequence[str],
    ) -> None:
        self._new_data, self._fit, self._count, self._seed = new_data, fit, count, seed
        self._names, self._optional = names, optional
        self._inputs: dict[Node, tuple[Latent, Places]] = {}
        self.treatments: dict[str, str] = {}
        self.dtypes: dict[str, np.dtype] = {}

    def __call__(self, in_floats: bool) -> dict[str, np.ndarray]:
        rng = RandomStream(self._seed)

        def step(_: None, i: Node) -> tuple[None, list[Node]]:
            kept = self._outputs(self._simulation(rng, i), in_floats)
            _require_memory(self._count, kept)
            return None, list(kept.values())

        _, stacked = pg.loop(step, None, pg.arange(self._count))
        inputs = [x for x in free_variables(stacked) if x in self._inputs]
        given = [self._fit.draws(*self._inputs[x]) for x in inputs] if self._fit else []
        return dict(zip(self.dtypes, pg.function(inputs, stacked)(*given)))

    def _simulation(self, rng: RandomStream, i: Node) -> Simulation:
        def draw(x: Latent, places: Places) -> Node:
            shape = shape_after(x.shape, places) if places else x.shape
            stack = pg.tensor(x.name, (self._count, *shape), x.node.dtype)
            self._inputs[stack] = x, places
            return stack[i]

        if self._fit is None:
            return Counterfactual(self._new_data, rng, None, {})
        return Extension(Counterfactual(self._new_data, rng, draw, self._fit.before), rng, draw)

    def _outputs(self, simulation: Simulation, in_floats: bool) -> dict[str, Node]:
        variables = {x.name: x for x in self._new_data.variables}
        novel = [name for name in self._optional if simulation.treatments.get(name) != "reused"]
        names = self._names
        if self._optional:
            names = [name for name in variables if name in (*self._names, *novel)]
        kept, refusals, self.dtypes = {}, [], {}
        for name in names or self._optional:
            try:
                value = simulation.value(x := variables[name])
            except (UnknownError, NotImplementedError) as error:
                if name in self._names:
                    raise
                refusals.append(error)
                continue
            self.dtypes[name] = value.dtype
            asked = self._new_data.layout.asked_places(self._new_data.dependence.axes(x))
            kept[name] = pg.asarray(gather(simulation.in_floats(x) if in_floats else value, asked))
        if not kept:
            raise refusals[0]
        self.treatments = {
            name: treatment
            for name, treatment in simulation.treatments.items()
            if simulation.has(variables[name])
        }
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
