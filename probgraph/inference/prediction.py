"""`sample_prior` and `sample_predictive`: simulations of a model, in the form that ArviZ takes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import free_variables
from probgraph.core.node import ArrayLike, Node
from probgraph.core.origin import callers_level
from probgraph.distributions.holders import nodes_of
from probgraph.distributions.overflow import MAX_COUNT, CountOverflowError
from probgraph.distributions.streams import RandomStream
from probgraph.inference import arguments, memory, options, results, seeds
from probgraph.inference.options import Names
from probgraph.ppl import Model, checks, dimensions, lookups, restricted
from probgraph.ppl.ledger import gap_latents, labels_of, outcomes, variables_of
from probgraph.ppl.setting import Setting
from probgraph.ppl.simulation import Simulation
from probgraph.ppl.variables import Deterministic, Factor, Latent, Observed, Variable

Choose = Callable[[Simulation], list[str]]

_COPIES = 2  # the compiled loop's result, and the arrays that are returned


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
    _require_variables(model)
    size, seed = (1, options.integer("draws", draws)), seeds.resolved(seed)
    setting = Setting(model, None, None)
    arrays, _ = _simulate(
        setting, None, size, seed, lambda x: options.selected(var_names, x.values)
    )
    _warn_of_weights(model)
    observed = {x.name for x in variables_of(model, Observed)}
    groups = {
        "prior": {name: x for name, x in arrays.items() if name not in observed},
        "prior_predictive": {name: x for name, x in arrays.items() if name in observed},
    }
    return _to_arviz(setting, groups, {}, {"seed": seed})


def sample_predictive(
    model: Model,
    idata: Any,
    *,
    data: Mapping[str, ArrayLike] | None = None,
    coords: Mapping[str, Any] | None = None,
    redraw: Names = (),
    seed: int | None = None,
    var_names: Names | None = None,
) -> Any:
    """Simulate the observed variables once for each posterior draw, on the same data or on new.

    A latent keeps its posterior values wherever they still apply. Its entries for new labels or
    later steps are drawn given those. It is drawn afresh if its prior depends on data that changed.

    Args:
        model: The model that was fitted. Neither it nor `idata` is changed.
        idata: A result with a `posterior` group.
        data: New values for some of the model's data, by name, as in a dict or the columns of a
            table. An index takes labels.
        coords: New labels along some dimensions, which are matched with the old ones.
        redraw: Latents to draw afresh from their priors, as are those that depend on them.
        seed: Fixes every draw. The result records the one used.
        var_names: The variables to keep. The default is the observed ones, and with `data`,
            `coords` or `redraw` also the deterministics and the latents that were not reused.

    Returns:
        A new result with the group `posterior_predictive`. Its attributes `reused`, `extended` and
        `drawn` name the variables that were treated in each way.
    """
    _require_variables(model)
    setting, observed = Setting(model, data, coords, redraw), {x.name for x in outcomes(model)}

    def choose(simulation: Simulation) -> list[str]:
        if var_names is not None:
            return options.selected(var_names, simulation.values)
        is_new = setting.given or setting.labelled or setting.redrawn
        wanted = set(simulation.values) - set(simulation.reused) if is_new else observed
        return [name for name in simulation.values if name in (wanted or simulation.values)]

    return predict(setting, idata, seed, choose)


def predict(setting: Setting, idata: Any, seed: int | None, choose: Choose) -> Any:
    """`sample_predictive` in any setting, of the variables that `choose` names."""
    posterior, seed = _posterior_of(setting.model, idata), seeds.resolved(seed)
    labels = {dim: idata["posterior"][dim].to_numpy() for dim in results.SAMPLE_DIMS}
    size = tuple(map(len, labels.values()))
    arrays, simulation = _simulate(setting, posterior, size, seed, choose)
    attrs = {way: getattr(simulation, way) for way in ("reused", "extended", "drawn")}
    return _to_arviz(setting, {"posterior_predictive": arrays}, labels, attrs | {"seed": seed})


def _simulate(
    setting: Setting,
    posterior: Mapping[str, np.ndarray] | None,
    size: tuple[int, ...],
    seed: int,
    choose: Choose,
) -> tuple[dict[str, np.ndarray], Simulation]:
    """The chosen variables with the axes (chain, draw) in front, and how they were made."""
    try:
        return _draw(setting, posterior, size, seed, choose, in_floats=False)
    except CountOverflowError:
        pass  # The same draws again. It is raised anew if another variable reads such a count.
    arrays, simulation = _draw(setting, posterior, size, seed, choose, in_floats=True)
    for name, x in arrays.items():
        if x.dtype == (dtype := simulation.values[name].dtype):
            continue
        if share := np.mean(np.abs(x) >= MAX_COUNT):
            warnings.warn(
                f"The counts of {name!r} overflow int64 in {100 * share:.2g}% of the draws, so "
                "they are given as floats. If such counts are not plausible, narrow the priors.",
                stacklevel=callers_level(),
            )
        else:
            arrays[name] = x.astype(dtype)
    return arrays, simulation


def _draw(
    setting: Setting,
    posterior: Mapping[str, np.ndarray] | None,
    size: tuple[int, ...],
    seed: int,
    choose: Choose,
    in_floats: bool,
) -> tuple[dict[str, np.ndarray], Simulation]:
    rng, count = RandomStream(seed), int(np.prod(size))
    latents = [] if posterior is None else variables_of(setting.model, Latent)
    inputs = {x.name: pg.tensor(x.name, (count, *x.shape), x.node.dtype) for x in latents}
    made: list[tuple[Simulation, list[str]]] = []

    def step(_: None, fitted: dict[str, Node]) -> tuple[None, list[Node]]:
        simulation = Simulation(setting, rng, None if posterior is None else fitted)
        names = choose(simulation)
        for x in variables_of(setting.model, Latent, Observed, Deterministic):
            if x.name in names and x.name not in simulation.reused:
                with checks.about(x.label):
                    lookups.refuse_stale(setting, x)
        outputs = [simulation.in_floats(x) if in_floats else simulation.values[x] for x in names]
        used = set(free_variables(outputs))
        if absent := [
            name for name, x in fitted.items() if x in used and name not in (posterior or ())
        ]:
            raise ValueError(
                f"The posterior has no {absent[0]!r}, which the prediction needs. Sample this "
                "model, and keep every latent in var_names."
            )
        _require_memory(count, dict(zip(names, outputs)))
        made.append((simulation, names))
        return None, outputs

    _, stacked = pg.loop(step, None, inputs, length=count)
    given = [
        (posterior or {}).get(name, np.broadcast_to(np.zeros((), x.dtype), x.shape))
        for name, x in inputs.items()
    ]
    columns = pg.function(list(inputs.values()), stacked)(*given)
    simulation, names = made[-1]
    return {name: x.reshape(size + x.shape[1:]) for name, x in zip(names, columns)}, simulation


def _require_memory(count: int, kept: Mapping[str, Node]) -> None:
    largest = max(kept, key=lambda name: kept[name].size)
    memory.require(
        _COPIES * count * sum(x.size * x.dtype.itemsize for x in kept.values()),
        f"{count:,} draws",
        f"The largest part of a draw is {largest!r}, of size {kept[largest].size:,}. Take fewer "
        "draws, or keep less of each with var_names.",
    )


def _posterior_of(model: Model, idata: Any) -> dict[str, np.ndarray]:
    """The latents' draws as rows, with their entries in the order of the model's labels."""
    stored = results.group_arrays(idata, "posterior")
    if not stored:
        raise ValueError(
            "idata must be a result with a posterior group, such as pg.sample returns."
        )
    rows = {}
    for x in variables_of(model, Latent):
        if x.name not in stored:
            continue
        array = stored[x.name].transpose(*results.SAMPLE_DIMS, ...)
        if array.shape[2:] != x.shape:
            raise ValueError(
                f"The posterior of {x.name!r} has shape {array.shape[2:]}, but the model's is "
                f"{x.shape}. Pass the model that was fitted, and the new data in data=."
            )
        for dim in [dim for dim in x.dims if dim and dim in array.indexes]:
            places = _places(array.indexes[dim], labels_of(model)[dim])
            if (places < 0).any():
                raise ValueError(f"The posterior of {x.name!r} has other labels than the model.")
            array = array.isel({dim: places})
        rows[x.name] = array.to_numpy().reshape(array.shape[0] * array.shape[1], *x.shape)
    return rows


def _places(stored: Any, labels: Any) -> np.ndarray:
    """Where each label is in a result. One of format 1 may have times in UTC, with no zone."""
    places = dimensions.positions(stored, labels)
    if (places < 0).any() and getattr(labels, "tz", None) is not None:
        return dimensions.positions(stored, labels.tz_convert(None))
    return places


def _to_arviz(
    setting: Setting, groups: dict[str, Any], labels: Mapping[str, Any], attrs: dict[str, Any]
) -> Any:
    model = setting.model
    is_as_fitted = not setting.given and not setting.labelled
    observed = {
        x.name: setting.given.get(x.name, x.value).copy()
        for x in outcomes(model)
        if is_as_fitted or x.name in setting.given
    }
    known = {name: x.copy() for name, x in setting.data.items()}
    relabelled = {dim: dimensions.storable(x) for dim, x in setting.coords.items()}
    return results.to_arviz(
        groups | {"observed_data": observed, "constant_data": known},
        dims={x.name: x.dims for x in variables_of(model, Variable)},
        coords={**model.coords, **relabelled, **labels},
        attrs=attrs,
    )


def _warn_of_weights(model: Model) -> None:
    """Say which parts of the joint density drawing in turn leaves out."""
    latents = {x.node for x in variables_of(model, Latent)}
    gaps = gap_latents(model)
    ignored = [x.label for x in variables_of(model, Factor)]
    for x in variables_of(model, Latent):
        prior, rest = restricted.narrowed(x.distribution, x.restriction)
        is_even = prior is x.distribution and (
            rest is None or restricted.is_sorted_draw(prior, rest)
        )
        nodes = nodes_of([x.distribution, x.restriction])
        if not is_even and x not in gaps and not latents.isdisjoint(free_variables(nodes)):
            ignored.append(f"the pull of the support= of {x.label} on earlier latents")
    if ignored:
        warnings.warn(
            f"Draws from the prior take no account of {', '.join(ignored)}.",
            stacklevel=callers_level(),
        )


def _require_variables(model: Model) -> None:
    arguments.require_model(model)
    if not variables_of(model, Latent, Observed, Deterministic):
        raise ValueError("There is nothing to simulate: the model has no variables.")
