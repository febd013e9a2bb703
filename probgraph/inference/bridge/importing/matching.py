"""Predicting with a function that is imported again, on other arguments than it was fitted to.

What the function does with its arguments is not in the graph, since NumPy has done it by then. So
it is run on the fitted rows, on the new ones and on both, and no row may change with its company.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from probgraph.core.runtime.xla import double_precision
from probgraph.inference.bridge.importing import tracing
from probgraph.inference.bridge.importing.calls import Arrays, Call
from probgraph.inference.bridge.importing.extending import extended, resized
from probgraph.inference.bridge.importing.horizons import Unconditioned
from probgraph.inference.bridge.importing.sites import Message, core_of, is_latent, own_name
from probgraph.inference.results import inference_data, posteriors
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import outcomes, replaced, variables_of
from probgraph.ppl.spec.variables import Latent

TOLERANCE = 1e-7  # of a parameter's largest entry, which leaves room for a Cholesky factor
_ALONE = "If the new arguments are meant to stand alone, import `lambda: model(...)`."

Sites = dict[str, list[np.ndarray]]  # each one's value, and then its parameters


def matched(
    call: Call,
    series: set[str],
    whole: Callable[[Call], Model],
    model: Model,
    idata: Any,
    redraw: str | Collection[str],
    seed: int,
) -> tuple[Model, Any, list[str]]:
    """A model and a posterior that fit each other, and the names of the latents that grew.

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
        if name not in replaced(model) and f"{name}_observed" not in x.dims
        if not _are_equal(x.to_numpy(), data.get(name))
    }
    is_same = not (other or series) and all(_are_equal(x, call.arrays[k]) for k, x in old.items())
    if is_same or not posterior:
        return model, idata, []
    if replaced(model):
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
        known = extended(model, given | known, seed)
        if point.keys() - known.keys() and (absent := shapes.keys() - point.keys() - other.keys()):
            raise ValueError(f"The posterior has no {min(absent)!r}, which the later steps need.")
    return (
        model,
        inference_data.to_arviz({"posterior": known}, coords=labels) if known else idata,
        grown,
    )


def _require_same_start(call: Call, old: Arrays, point: Arrays) -> None:
    """Refuse more or fewer rows if they change those that both calls have."""
    if all(_are_equal(x, call.arrays[name]) for name, x in old.items()):
        return
    then, now = _sites(call, old, point), _sites(call, {}, point)
    if any(x[0].shape != now.get(name, x)[0].shape for name, x in then.items()):
        # A deterministic may hold the last steps, and a fitted latent's prior no longer counts.
        scored = {name: x for name, x in then.items() if len(x) > 1}
        _require_agreement(scored, now, point, False)


def _require_separate_rows(call: Call, old: Arrays, point: Arrays) -> None:
    """Refuse new rows unless they and the fitted ones are each the same when they are joined."""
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


def _sites(call: Call, arrays: Arrays, point: Arrays, start: int = 0) -> Sites:
    """What the function computes from these arguments, at one draw of the latents."""

    def run(values: Arrays) -> dict[str, list[Any]]:
        def value_of(message: Message) -> Any:
            if not is_latent(message):
                return None
            blank = jax.numpy.zeros_like(tracing.example_of(message))
            name = own_name(message["name"])
            return values[name] if name in values else message["fn"].support.feasible_like(blank)

        found = tracing.run(program, value_of).items()
        return {own_name(k): jax.tree.leaves([x["value"], core_of(x.get("fn"))]) for k, x in found}

    try:
        with double_precision():
            program = Unconditioned(call.program(arrays, start))
            shapes = {name: x.shape for name, x in tracing.latents_of(program).items()}
            values = {name: resized(x, shapes[name]) for name, x in point.items() if name in shapes}
            return jax.device_get(jax.jit(run)(values))
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"The function cannot be run on the fitted and the new {_listed(arrays or call.arrays)}"
            f", so it is not known whether the fit applies to the new. {_ALONE}"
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
                f"pass the fitted rows followed by the new, and leave it out of redraw=. {_ALONE}"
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
    """How many rows an array has, or an int may be counting."""
    return len(x) if x.ndim else int(x)


def _listed(arrays: Arrays) -> str:
    return ", ".join(repr(name.partition(".")[2]) for name in arrays)
