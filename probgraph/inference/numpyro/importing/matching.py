"""Predicting with a function that is imported again, with other arguments than the fitted ones.

What the function does with its arguments is not in the graph, since NumPy has done it by then. So
it is run on the fitted rows, on the new ones and on both, and no row may depend on the other rows.
"""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.runtime.xla import double_precision
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.streams import RandomStream
from probgraph.inference.numpyro.importing import tracing
from probgraph.inference.numpyro.importing.series import ScanLatent
from probgraph.inference.numpyro.importing.sites import Message, is_latent, site_name, unwrap
from probgraph.inference.numpyro.importing.tracing import BoundModel, Unconditioned
from probgraph.inference.results import inference_data, posteriors
from probgraph.ppl import Model, checks
from probgraph.ppl.spec import missing
from probgraph.ppl.spec.model_spec import bind, outcomes, spec_of, variables_of
from probgraph.ppl.spec.variables import Latent

TOLERANCE = 1e-7  # of a parameter's largest entry, which leaves room for a Cholesky factor
_REMEDY = "If the new arguments are meant to stand alone, import `lambda: model(...)`."

Arrays = dict[str, np.ndarray]
Sites = dict[str, list[np.ndarray]]  # each one's value, and then its parameters


class ModelCall:
    """A NumPyro function and its arguments, which a fit records and a prediction compares.

    Attributes:
        arrays: A copy of each array of numbers and each int among the arguments, also within a
            dict or a table, under a name such as `argument.x`.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        while isinstance(function, functools.partial):
            args, kwargs = (*function.args, *args), function.keywords | kwargs
            function = function.func
        self._function, self._count = function, len(args)
        inner = function
        while not inspect.isroutine(inner) and callable(getattr(inner, "fn", None)):
            inner = inner.fn  # type: ignore[attr-defined]  # a handler passes its arguments on
        declared = inspect.signature(inner).parameters.values()
        names = [x.name for x in declared if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self._arguments = dict(zip([*names, *range(len(args))], args)) | kwargs
        self.arrays: Arrays = {}
        _map_arrays(self._arguments, "argument", self.arrays.setdefault)

    def program(self, arrays: Arrays | None = None, start: int = 0) -> BoundModel:
        """The call, with some other arrays. A table's text repeats, from the row `start`."""
        given = self._arguments
        if arrays:
            given = _map_arrays(given, "argument", (self.arrays | arrays).get, start)
        items = list(given.items())
        args = [x for _, x in items[: self._count]]
        return functools.partial(self._function, *args, **dict(items[self._count :]))


def match_to_fit(
    call: ModelCall,
    series: set[str],
    whole: Callable[[ModelCall], Model],
    model: Model,
    idata: Any,
    redraw: str | Collection[str],
    seed: int,
) -> tuple[Model, Any, list[str]]:
    """A model and a posterior of matching shapes, and the names of the latents that grew.

    Args:
        series: The names of the series that end before their scans do.
        whole: Imports the call with those as latents.
    """
    posterior, observed, recorded = (
        inference_data.group_arrays(idata, x)
        for x in ("posterior", "observed_data", "constant_data")
    )
    old = {name: recorded[name].to_numpy() for name in call.arrays if name in recorded}
    data = {x.name: x.value for x in outcomes(model)}
    other = {  # the outcomes that differ, but for those that `do` has set or LOO has compacted
        name: x
        for name, x in observed.items()
        if name not in spec_of(model).before_do and f"{name}_observed" not in x.dims
        if not _are_equal(x.to_numpy(), data.get(name))
    }
    is_same = not (other or series) and all(_are_equal(x, call.arrays[k]) for k, x in old.items())
    if is_same or not posterior:
        return model, idata, []
    if spec_of(model).before_do:
        raise ValueError(
            "An intervention is on the fitted units, and this import has other rows or steps. "
            "Give pg.do the import that was fitted, or use numpyro.handlers.do on the function."
        )
    model = whole(call) if series else model
    redraw = {redraw} if isinstance(redraw, str) else redraw
    shapes = {x.name: x.shape for x in variables_of(model, Latent) if x.name not in redraw}
    kept = {
        k: posterior[k].transpose(*inference_data.SAMPLE_DIMS, ...)
        for k in shapes
        if k in posterior
    }
    known = {name: x.to_numpy() for name, x in kept.items()}
    point = {name: x[0, 0] for name, x in known.items()}
    point |= {name: x for name, x in data.items() if name in shapes}

    if not old:  # the function holds its own data, or another program made the fit
        lengths = {x.shape[0] for x in other.values() if x.ndim}
        _refuse_row_effects([name for name, x in kept.items() if lengths & {*x.shape[2:3]}])
    elif all(_overlap(x, call.arrays[name]) for name, x in old.items() if x.ndim):
        # The same rows, so a series that is no longer observed goes on from its data.
        for name, x in other.items():
            if _is_shorter(x.shape, shapes.get(name, ())):
                point.setdefault(name, x.to_numpy())
        _require_same_start(call, old, point)
    else:
        _require_separate_rows(call, old, point)

    grown = [name for name, x in point.items() if _is_shorter(x.shape, shapes[name])]
    if (unfitted := other.keys() & series) and (states := kept.keys() & grown):
        raise ValueError(
            f"The data of {min(unfitted)!r} are not those that were fitted, so the draws of "
            f"{min(states)!r} take no account of them. Fit the model to these data."
        )
    labels = posteriors.sample_labels(idata)
    if not (old or series):
        grown = []
    elif any(x.shape != shapes[name] for name, x in point.items()):
        size = tuple(map(len, labels.values()))
        given = {name: np.broadcast_to(x, size + x.shape) for name, x in point.items()}
        known = extend_draws(model, given | known, seed)
        if point.keys() - known.keys() and (absent := shapes.keys() - point.keys() - other.keys()):
            raise ValueError(f"The posterior has no {min(absent)!r}, which the later steps need.")
    return (
        model,
        inference_data.to_arviz({"posterior": known}, coords=labels) if known else idata,
        grown,
    )


def _require_same_start(call: ModelCall, old: Arrays, point: Arrays) -> None:
    """Refuse more or fewer rows if they change those that both calls have."""
    if all(_are_equal(x, call.arrays[name]) for name, x in old.items()):
        return
    then, now = _sites(call, old, point), _sites(call, {}, point)
    if any(x[0].shape != now.get(name, x)[0].shape for name, x in then.items()):
        # A deterministic may hold the last steps, and a fitted latent's prior no longer counts.
        scored = {name: x for name, x in then.items() if len(x) > 1}
        _require_agreement(scored, now, point, False)


def _require_separate_rows(call: ModelCall, old: Arrays, point: Arrays) -> None:
    """Refuse new rows if joining them to the fitted rows changes any of either."""
    new = call.arrays
    axes = {
        name: int(np.argmax(np.not_equal(x.shape, new[name].shape[: x.ndim])))
        for name, x in old.items()
        if x.ndim and not _are_equal(x, new[name])
    }
    counts = {(old[name].shape[axis], new[name].shape[axis]) for name, axis in axes.items()}
    first = {
        name: x
        for name, x in old.items()
        if name in axes or (_count(x), _count(new[name])) in counts
    }
    joined = {
        name: np.concatenate([x, new[name]], axes.get(name, 0)) if x.ndim else x + new[name]
        for name, x in first.items()
    }
    start, now = max(counts)[0], _sites(call, {}, point)
    both = _sites(call, joined, point, start)
    _refuse_row_effects([name for name in point if both[name][0].shape != now[name][0].shape])
    _require_agreement(now, both, point, True)
    _require_agreement(_sites(call, first, point, start), both, point, False)


def _sites(call: ModelCall, arrays: Arrays, point: Arrays, start: int = 0) -> Sites:
    """What the function computes from these arguments, at one draw of the latents."""

    def run(values: Arrays) -> dict[str, list[Any]]:
        def value_of(message: Message) -> Any:
            if not is_latent(message):
                return None
            blank = jax.numpy.zeros_like(tracing.example_of(message))
            name = site_name(message["name"])
            return values[name] if name in values else message["fn"].support.feasible_like(blank)

        found = tracing.run(program, value_of).items()
        return {site_name(k): jax.tree.leaves([x["value"], unwrap(x.get("fn"))]) for k, x in found}

    try:
        with double_precision():
            program = Unconditioned(call.program(arrays, start))
            shapes = {name: x.shape for name, x in tracing.latents_of(program).items()}
            values = {name: resize(x, shapes[name]) for name, x in point.items() if name in shapes}
            return jax.device_get(jax.jit(run)(values))
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"The function cannot be run on the fitted and the new {_quote(arrays or call.arrays)}"
            f", so it is not known whether the fit applies to the new. {_REMEDY}"
        ) from error


def _require_agreement(part: Sites, whole: Sites, fitted: Collection[str], at_end: bool) -> None:
    for name in (name for name in part if name in whole):
        ours, theirs = part[name], whole[name]
        if (name in fitted or len(ours) == 1) and ours[0].shape == theirs[0].shape:
            continue
        if not all(_overlap(a, b, at_end, TOLERANCE) for a, b in zip(ours, theirs)):
            raise ValueError(
                f"A row of {name!r} depends on the other rows that the function is given, so the "
                "fit does not apply to the new ones. Work out a mean, a scale or a list of groups "
                "outside the function, from the fitted rows. For a series or a Gaussian process, "
                f"pass the fitted rows followed by the new, and leave it out of redraw=. {_REMEDY}"
            )


def _refuse_row_effects(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"The draws of {names[0]!r} belong to the fitted rows, and the function may now have "
            f"others. For new effects, add {names[0]!r} to redraw=. To go on from the fitted rows, "
            "pass the function those as arguments, followed by the new. If they are the effects "
            "of groups, pass it the number of groups."
        )


def _overlap(a: np.ndarray, b: np.ndarray, at_end: bool = False, tolerance: float = 0) -> bool:
    """Whether two arrays agree in the corner that both have."""
    if a.ndim != b.ndim:
        return False
    corner = tuple(
        slice(-n, None) if at_end and n else slice(n) for n in map(min, a.shape, b.shape)
    )
    a, b = np.asarray(a[corner], float), np.asarray(b[corner], float)
    return np.allclose(a, b, 0, tolerance * np.abs(b[np.isfinite(b)]).max(initial=0), True)


def _are_equal(a: np.ndarray, b: np.ndarray | None) -> bool:
    return b is not None and np.array_equal(a, b, equal_nan=True)


def _is_shorter(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return any(m < n for m, n in zip(old, new))


def _count(x: np.ndarray) -> int:
    """The number of rows of an array, or the value of an int, which may be such a number."""
    return len(x) if x.ndim else int(x)


def _quote(arrays: Arrays) -> str:
    return ", ".join(repr(name.partition(".")[2]) for name in arrays)


def _map_arrays(x: Any, name: str, change: Callable[[str, Any], Any], start: int = 0) -> Any:
    """A copy in which each array is `change(its name, the array)`, in the form that it had."""
    if isinstance(x, Mapping | pd.DataFrame):
        new = {k: _map_arrays(y, site_name(f"{name}.{k}"), change, start) for k, y in x.items()}
        if isinstance(x, Mapping):
            return new
        count = next((len(y) for y in new.values() if _is_numeric(y)), len(x))
        rows = (np.arange(count) - start) % max(len(x), 1)
        columns = {k: y if _is_numeric(y) else y.iloc[rows] for k, y in new.items()}
        return pd.DataFrame({k: y.array for k, y in columns.items()})
    if isinstance(x, numbers.Integral) and not isinstance(x, bool):
        return int(change(name, np.array(x)))
    if not _is_numeric(x):
        return x
    forms: dict[Any, Any] = {jax.Array: jax.device_put, pd.Series: pd.Series, list: list}
    form = next((make for kind, make in forms.items() if isinstance(x, kind)), np.asarray)
    return form(change(name, np.array(x)))


def _is_numeric(x: Any) -> bool:
    if isinstance(x, list):
        return all(isinstance(entry, numbers.Real) for entry in x)
    is_array = isinstance(x, np.ndarray | jax.Array | pd.Series)
    return is_array and isinstance(x.dtype, np.dtype) and x.dtype.kind in "biuf" and x.ndim > 0


def resize(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The array, cut to that shape or with its last entries repeated."""
    if x.ndim != len(shape):
        raise ValueError(f"Draws of shape {x.shape} cannot be given the shape {shape}.")
    return x[np.ix_(*(np.minimum(np.arange(n), m - 1) for m, n in zip(x.shape, shape)))]


def extend_draws(model: Model, known: Arrays, seed: int) -> Arrays:
    """Complete draws of shape (chain, draw, ...), by drawing later entries given earlier ones.

    A latent is left out if its new entries depend on one that is not known.
    """
    size = next(iter(known.values())).shape[:2]
    latents = [x for x in variables_of(model, Latent) if x.name in known]
    rows = {x.name: resize(known[x.name], size + x.shape).reshape(-1, *x.shape) for x in latents}
    inputs = {x.name: pg.tensor(x.name, rows[x.name].shape, x.node.dtype) for x in latents}
    old = {name: x.shape[2:] for name, x in known.items()}
    rng = RandomStream(int(np.random.default_rng(seed).integers(2**63)))  # not the prediction's

    def step(_: None, first: dict[str, Node]) -> tuple[None, dict[str, Node]]:
        values: dict[Node, Node] = {}
        drawn: dict[str, Node] = {}
        for x in latents:
            gaps = np.ones(x.shape, bool)
            gaps[tuple(map(slice, old[x.name]))] = False
            if gaps.any() and x.name not in drawn:
                nodes = nodes_of(x.distribution)
                leaves = set(free_variables(bound := bind(model, nodes)))
                if not leaves <= values.keys():
                    continue
                prior = replace_nodes(x.distribution, dict(zip(nodes, substitute(bound, values))))
                with checks.about(x.label):
                    if np.isnan(known[x.name]).any():
                        raise ValueError("It cannot go on from masked data. Use obs_mask.")
                    if x.restriction is not None:
                        raise ValueError("Its prior is improper, so it cannot take new entries.")
                    if isinstance(prior, ScanLatent):
                        drawn |= _continue_series(prior, rng, first, old)
                    else:
                        drawn[x.name] = missing.fill_gaps(prior, rng, first[x.name], gaps)
            values[bind(model, [x.node])[0]] = pg.astype((first | drawn)[x.name], x.node.dtype)
        return None, drawn

    drawn = pg.loop(step, None, inputs)[1]
    columns = pg.function(list(inputs.values()), list(drawn.values()))(*rows.values())
    rows = {k: x for k, x in rows.items() if x.size <= known[k].size} | dict(zip(drawn, columns))
    return {name: x.reshape(size + x.shape[1:]) for name, x in rows.items()}


def _continue_series(
    prior: ScanLatent, rng: RandomStream, first: dict[str, Node], old: dict[str, Any]
) -> dict[str, Node]:
    """All the members of a group, simulated onward from the steps that they have."""
    members = prior.group.members
    done = old[prior.name][0]
    if any(old.get(name) != (done, *x.shape[1:]) for name, x in members.items()):
        raise ValueError(f"It can go on only from the same first steps of {', '.join(members)}.")
    given = prior.given | {name: first[name] for name in members}
    return dict(zip(members, prior.group.simulate(rng, given, done)))
