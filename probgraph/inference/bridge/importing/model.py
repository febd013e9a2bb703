"""`from_numpyro`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.origin import callers_level
from probgraph.core.runtime.xla import double_precision
from probgraph.distributions.base.tree import mapped
from probgraph.inference.bridge.importing import checking, series, tracing
from probgraph.inference.bridge.importing.calls import Call
from probgraph.inference.bridge.importing.declaring import Declarer, ImportedModel
from probgraph.inference.bridge.importing.horizons import Shortened, Unconditioned
from probgraph.inference.bridge.importing.idle import idle_latents
from probgraph.inference.bridge.importing.matching import matched
from probgraph.inference.bridge.importing.plans import filled, positions
from probgraph.inference.bridge.importing.sites import Kind, Site
from probgraph.inference.bridge.jaxprs import Translator
from probgraph.inference.bridge.jaxprs.ranges import index_ranges, require_in_range
from probgraph.inference.bridge.jaxprs.values import type_of
from probgraph.ppl import Model

_WIDER = {np.dtype("float32"): np.float64, np.dtype("int32"): np.int64}


class _Differs(Exception):
    """NumPyro scores these sites otherwise than our family, or their declared support, says."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """A NumPyro model, called with these arguments, as a `Model` with a variable for each site.

    The model is traced in float64, and the result is checked against NumPyro's own log density.
    Plates name the dimensions. A `numpyro.param` keeps its first value, as in NumPyro's MCMC, and a
    warning names it. A scan that runs past the data of its `condition` is fitted over those data,
    and `sample_predictive` draws its later steps.

    Raises:
        ValueError: Some site cannot be imported exactly. The message names it.
        IndexError: An index is out of range, and its call names no `mode`.
    """
    if isinstance(model, Model) or not callable(model):
        raise TypeError(f"model must be a function with NumPyro's sites in it, not {model!r}")
    with double_precision():
        call = Call(model, [*map(_widened, args)], {k: _widened(x) for k, x in kwargs.items()})
        whole = Unconditioned(call.program())
        latents, series = _latents(whole), {name for each in whole.scans for name in each}
        program = Shortened(whole) if series else whole
        imported, trace = _read(program, _latents(program) if series else latents)
    imported._arguments = call.arrays
    imported._match = functools.partial(matched, call, series, _whole)
    if trace.params:
        warnings.warn(
            f"The numpyro.param {', '.join(map(repr, trace.params))} will be held fixed, as in "
            "NumPyro's MCMC. To estimate a param, make it a numpyro.sample with a prior.",
            stacklevel=callers_level(),
        )
    return imported


def _whole(call: Call) -> Model:
    """The model with all the steps of its scans, in which a series that ends early is a latent."""
    program = Unconditioned(call.program())
    with double_precision():
        return _read(program, _latents(program))[0]


def _read(
    program: tracing.Program, latents: tracing.Examples
) -> tuple[ImportedModel, tracing.Trace]:
    as_foreign = set[str]()
    while True:
        trace = tracing.trace(program, latents, as_foreign)
        try:
            return _imported(program, trace, latents, as_foreign), trace
        except _Differs as found:
            as_foreign |= found.names


def _widened(argument: Any) -> Any:
    """With 64 bits for the 32 that `jax.numpy` gives by default, which no scan could mix in."""
    narrow = []

    def widen(x: Any) -> Any:
        if x.dtype not in _WIDER:
            return x
        narrow.append(x)
        wide = jax.device_get(x).astype(_WIDER[x.dtype])
        return jax.device_put(wide) if isinstance(x, jax.Array) else wide

    wide = mapped(argument, jax.Array | np.ndarray | np.generic, widen)  # type: ignore[arg-type]
    return wide if narrow else argument


def _latents(program: tracing.Program) -> tracing.Examples:
    try:
        return tracing.latents_of(program)
    except jax.errors.ConcretizationTypeError as error:
        error.add_note("from_numpyro traces the model, so Python cannot branch on a latent.")
        raise
    except TypeError as error:
        if "float32" in str(error):
            error.add_note(
                "from_numpyro traces in float64. Pass the model its float32 arrays as arguments, "
                "which are widened, or make them NumPy's float64."
            )
        raise


def _imported(
    program: tracing.Program, trace: tracing.Trace, latents: tracing.Examples, as_foreign: set[str]
) -> ImportedModel:
    if not trace.sites:
        raise ValueError("The function ran no NumPyro site, so there is no model to import.")
    leaves = {name: placeholder(type_of(x), name) for name, x in latents.items()}
    ranges = index_ranges(trace.closed, list(leaves.values()))
    require_in_range(ranges, {})
    slots = positions(trace.sites)
    nodes = Translator()(trace.closed, list(leaves.values()), wanted=slots)
    sites: list[Site] = filled(trace.sites, dict(zip(slots, nodes)))
    assumed = {x.name for x in sites if x.is_native or x.kind is Kind.OBSERVED} - as_foreign
    simulator = functools.partial(series.simulator, program, latents, as_foreign)

    declarer = Declarer(sites, leaves, simulator)
    try:
        model = declarer.declare()
    except ValueError as error:
        # NumPyro may score what our family refuses. If it does not, the error comes again.
        if declarer.current is None or declarer.current.name not in assumed:
            raise
        raise _Differs({declarer.current.name}) from error
    for values in filter(None, checking.discrete_ends(model, leaves)):
        require_in_range(ranges, values)
    _verify(declarer, checking.compare(model, trace, latents, declarer.groups), assumed)
    idle = idle_latents(model, sites)
    while idle:
        proper = Declarer(sites, leaves, simulator, idle).declare()
        # Padding may give masked entries a scale of 0 or NaN, and then they have no prior to keep.
        if not (undefined := checking.never_finite(proper, proper.idle_priors)):
            return proper
        idle = idle - undefined
    return model


def _verify(declarer: Declarer, found: list[list[checking.Finding]], assumed: set[str]) -> None:
    wrong: dict[str, checking.Finding] = {}
    for names, findings in zip(declarer.groups, found):
        if declarer.with_nan.intersection(names) and all(x.is_nan for x in findings):
            raise ValueError(f"The log density of {names[0]!r} is NaN, as are some of its data.")
        wrong |= {name: x for name in names for x in findings if x.agrees is False}
    if differing := assumed.intersection(wrong):
        raise _Differs(differing)
    for name, finding in wrong.items():
        raise ValueError(
            f"The site {name!r} cannot be imported exactly: at a test point it comes to "
            f"{finding.ours:.10g}, where NumPyro has {finding.theirs:.10g}."
        )
