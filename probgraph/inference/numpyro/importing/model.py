"""`from_numpyro`: import a model, and check it against NumPyro's own log density, site by site."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import Constant, placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.origin import callers_level
from probgraph.core.graph.traversal import evaluate, known_value, substitute
from probgraph.core.runtime import xla
from probgraph.core.runtime.xla import double_precision
from probgraph.distributions import constraints
from probgraph.distributions.base.tree import tree_map
from probgraph.distributions.constraints import entry_constraint
from probgraph.inference.numpyro.importing import series, tracing
from probgraph.inference.numpyro.importing.declaring import ImportedModel, ModelBuilder
from probgraph.inference.numpyro.importing.deferred import fill_slots, slot_positions
from probgraph.inference.numpyro.importing.failures import naming_first_failure
from probgraph.inference.numpyro.importing.matching import ModelCall, match_to_fit
from probgraph.inference.numpyro.importing.sites import NumPyroTotal, Site, SiteKind, unread_latents
from probgraph.inference.numpyro.importing.tracing import Examples, Shortened, Trace, Unconditioned
from probgraph.inference.numpyro.jaxprs import Translator
from probgraph.inference.numpyro.jaxprs.ranges import index_ranges, require_in_range
from probgraph.inference.numpyro.jaxprs.values import compute, inner_jaxpr, type_of
from probgraph.ppl import Model, checks
from probgraph.ppl.density.coordinates import Coordinates, coordinates_of
from probgraph.ppl.spec.model_spec import bind, spec_of, variables_of
from probgraph.ppl.spec.variables import Deterministic, Latent, Term

_WIDER = {np.dtype("float32"): np.float64, np.dtype("int32"): np.int64}


POINTS, MAX_POINTS = 2, 8  # more are tried while some site has been NaN at all of them
# Wide enough for JAX's special functions, some of which have only 7 digits.
TOLERANCE, SINGLE_TOLERANCE = 1e-5, 1e-3
# A chaotic or ill-conditioned model magnifies rounding as much as it does a perturbation.
PERTURBATION, NOISE_FACTOR = 1e-13, 1000

Point = dict[Node, np.ndarray]


class _MismatchError(Exception):
    """NumPyro's log density of these sites differs from that of our family or support."""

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
        call = ModelCall(model, [*map(_widen, args)], {k: _widen(x) for k, x in kwargs.items()})
        whole = Unconditioned(call.program())
        latents, series = _find_latents(whole), {name for each in whole.scans for name in each}
        program = Shortened(whole) if series else whole
        imported, trace = _import_program(program, _find_latents(program) if series else latents)
    spec_of(imported).arguments = call.arrays
    spec_of(imported).match_fit = functools.partial(match_to_fit, call, series, _import_all_steps)
    if trace.params:
        warnings.warn(
            f"The numpyro.param {', '.join(map(repr, trace.params))} will be held fixed, as in "
            "NumPyro's MCMC. To estimate a param, make it a numpyro.sample with a prior.",
            stacklevel=callers_level(),
        )
    return imported


def _import_all_steps(call: ModelCall) -> Model:
    """The model with all the steps of its scans, in which a series that ends early is a latent."""
    program = Unconditioned(call.program())
    with double_precision():
        return _import_program(program, _find_latents(program))[0]


def _import_program(
    program: tracing.BoundModel, latents: tracing.Examples
) -> tuple[ImportedModel, tracing.Trace]:
    """Import the model, falling back on NumPyro's own methods for each site that differs."""
    as_foreign = set[str]()
    while True:
        trace = tracing.trace(program, latents, as_foreign)
        try:
            return _build_model(program, trace, latents, as_foreign), trace
        except _MismatchError as found:
            as_foreign |= found.names


def _widen(argument: Any) -> Any:
    """The argument with its 32-bit arrays widened to 64 bits, since a scan cannot mix the two."""
    narrow = []
    if isinstance(argument, np.ndarray):  # JAX reuses the float32 of an array that it has traced
        argument = argument.copy()

    def widen(x: Any) -> Any:
        if x.dtype not in _WIDER:
            return x
        narrow.append(x)
        wide = jax.device_get(x).astype(_WIDER[x.dtype])
        return jax.device_put(wide) if isinstance(x, jax.Array) else wide

    wide = tree_map(argument, jax.Array | np.ndarray | np.generic, widen)  # type: ignore[arg-type]
    return wide if narrow else argument


def _find_latents(program: tracing.BoundModel) -> tracing.Examples:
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


def _build_model(
    program: tracing.BoundModel,
    trace: tracing.Trace,
    latents: tracing.Examples,
    as_foreign: set[str],
) -> ImportedModel:
    if not trace.sites:
        raise ValueError("The function ran no NumPyro site, so there is no model to import.")
    leaves = {name: placeholder(type_of(x), name) for name, x in latents.items()}
    arguments, slots = list(leaves.values()), slot_positions(trace.sites)

    def naming_site(values: Point) -> AbstractContextManager[None]:
        def attempt(name: str) -> None:
            require_in_range(index_ranges(closed := trace.of_site(name), arguments), values)
            Translator()(closed, arguments)

        return naming_first_failure([x.name for x in trace.sites], attempt)

    with naming_site({}):
        ranges = index_ranges(trace.closed, arguments)
        require_in_range(ranges, {})
        nodes = Translator()(trace.closed, arguments, wanted=slots)
    sites: list[Site] = fill_slots(trace.sites, dict(zip(slots, nodes)))
    assumed = {x.name for x in sites if x.is_native or x.kind is SiteKind.OBSERVED} - as_foreign
    simulator = functools.partial(series.simulator, program, latents, as_foreign)

    builder = ModelBuilder(sites, leaves, simulator)
    try:
        model = builder.declare()
    except ValueError as error:
        # NumPyro may score what our family refuses. If it does not, the error comes again.
        if builder.current is None or builder.current.name not in assumed:
            raise
        raise _MismatchError({builder.current.name}) from error
    for values in filter(None, discrete_ends(model, leaves)):
        with naming_site(values):
            require_in_range(ranges, values)
    _verify(builder, compare(model, trace, latents, builder.groups), assumed)
    unread = unread_latents(model, sites)
    while unread:
        proper = ModelBuilder(sites, leaves, simulator, unread).declare()
        # Padding may give masked entries a scale of 0 or NaN, and then they have no prior to keep.
        if not (undefined := never_finite(proper, proper.unread_priors)):
            return proper
        unread = unread - undefined
    return model


def _verify(builder: ModelBuilder, found: list[list[Comparison]], assumed: set[str]) -> None:
    wrong: dict[str, Comparison] = {}
    for names, comparisons in zip(builder.groups, found):
        is_nan = builder.with_nan.intersection(names) and all(x.is_nan for x in comparisons)
        if is_nan and _is_spoilt_by_data(builder.model, names):
            raise ValueError(f"The log density of {names[0]!r} is NaN, as are some of its data.")
        wrong |= {name: x for name in names for x in comparisons if x.agrees is False}
    if differing := assumed.intersection(wrong):
        raise _MismatchError(differing)
    for name, comparison in wrong.items():
        raise ValueError(
            f"The site {name!r} cannot be imported exactly: at a test point it comes to "
            f"{comparison.ours:.10g}, where NumPyro has {comparison.theirs:.10g}."
        )


def _is_spoilt_by_data(model: Model, names: Sequence[str]) -> bool:
    """Whether a log density of these sites would be finite with a number for each NaN of data."""
    terms = bind(model, [x.log_prob for x in variables_of(model, Term) if x.name in names])
    filled = {
        x: pg.constant(np.nan_to_num(x.op.value, nan=0.5, posinf=np.inf, neginf=-np.inf))
        for x in toposort(terms)
        if isinstance(x.op, Constant) and np.isnan(x.op.value).any()
    }
    mended = [~pg.isfinite(a) & pg.isfinite(b) for a, b in zip(terms, substitute(terms, filled))]
    points = _test_points(model, np.random.default_rng(0))
    return any(x.any() for point in points for x in compute(mended, point))


class Comparison(NamedTuple):
    """Our value and NumPyro's for one group of sites at one point.

    Attributes:
        agrees: None if NumPyro's value cannot be compared, as when it is not finite.
    """

    ours: float
    theirs: float
    agrees: bool | None
    is_nan: bool


def compare(
    model: Model, trace: Trace, latents: Examples, groups: Sequence[Sequence[str]]
) -> list[list[Comparison]]:
    """For each group of sites, a comparison at each of a few points near the priors' middle."""
    graphs = {x.name: x.log_prob for x in variables_of(model, Term)}
    graphs |= {x.name: pg.real(x.node) for x in variables_of(model, Deterministic)}
    totals = bind(model, [pg.sum(pg.astype(x, float)) for x in graphs.values()])
    leaves, numpyro = (
        bind(model, [model[name] for name in latents]),
        _compile_reference(trace, latents),
    )
    is_single = any(x.aval.dtype == np.float32 for e in trace.closed.eqns for x in e.outvars)
    tolerance, rng = SINGLE_TOLERANCE if is_single else TOLERANCE, np.random.default_rng(0)
    found: list[list[Comparison]] = [[] for _ in groups]
    for count, point in enumerate(_test_points(model, rng), 1):
        ours, values = (
            _compute_by_site(dict(zip(graphs, totals)), point),
            [point[x] for x in leaves],
        )
        perturbed = [
            x * (1 + PERTURBATION * rng.normal(size=x.shape)) if x.dtype.kind == "f" else x
            for x in values
        ]
        theirs, nearby = numpyro(values), numpyro(perturbed)
        for comparisons, names in zip(found, groups):
            own = sum(float(ours[name]) for name in names)
            with np.errstate(invalid="ignore"):
                total, size, is_nan = np.sum([theirs[name] for name in names], 0)
                noise = abs(total - sum(nearby[name].total for name in names))
            slack = tolerance * (1 + size) + (NOISE_FACTOR * noise if np.isfinite(noise) else 0)
            agrees = bool(abs(own - total) <= slack) if np.isfinite(total) else None
            comparisons.append(Comparison(own, float(total), agrees, bool(is_nan)))
        if count >= POINTS and not any(all(x.is_nan for x in each) for each in found):
            break
    return found


def _compute_by_site(graphs: Mapping[str, Node], point: Point) -> dict[str, np.ndarray]:
    with naming_first_failure(graphs, lambda name: compute([graphs[name]], point)):
        return dict(zip(graphs, compute(list(graphs.values()), point)))


def discrete_ends(model: Model, leaves: Mapping[str, Node]) -> list[Point]:
    """The leaves of discrete latents at their least values, and at their greatest, where known."""
    ends: list[Point] = [{}, {}]
    for x in variables_of(model, Latent):
        support = entry_constraint(x.distribution.support)
        if x.node.type.is_inexact or isinstance(support, constraints.Multinomial):
            continue
        for point, bound in zip(ends, support.bounds):
            known = None if bound is None else known_value(pg.broadcast_to(bound, x.shape))
            if known is not None and np.isfinite(known).all():
                point[leaves[x.name]] = known.astype(leaves[x.name].dtype)
    return ends


def never_finite(model: Model, scalars: Mapping[str, Node]) -> set[str]:
    """The names of the graphs that are finite at none of a few points."""
    graphs = bind(model, list(scalars.values()))
    points = itertools.islice(_test_points(model, np.random.default_rng(0)), POINTS)
    values = [compute(graphs, point) for point in points]
    return {name for name, each in zip(scalars, zip(*values)) if not np.isfinite(each).any()}


def _compile_reference(trace: Trace, latents: Examples) -> Any:
    """NumPyro's totals as a function of the latents, compiled with no optimisation."""
    slots = slot_positions(trace.references)

    def lower(closed: Any, wanted: Sequence[int]) -> jax.stages.Lowered:
        def figures(consts: Any, values: Any) -> jax.Array:
            outputs = jax.core.eval_jaxpr(inner_jaxpr(closed), consts, *values)
            return jax.numpy.array([outputs[i] for i in wanted], float)

        try:
            return jax.jit(figures).lower(consts, list(latents.values()))
        except (TypeError, ValueError) as error:
            error.add_note(
                "A jaxpr from an earlier run may hold the 32-bit form of a NumPy array that the "
                "model closes over. Pass such arrays to from_numpyro as arguments."
            )
            raise

    xla.prepare()
    consts = list(trace.closed.consts)
    with naming_first_failure(trace.references, lambda name: lower(trace.of_site(name), ())):
        lowered = lower(trace.closed, list(slots))
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    compiled = lowered.compile(options)

    def references(values: list[np.ndarray]) -> dict[str, NumPyroTotal]:
        return fill_slots(trace.references, dict(zip(slots, np.asarray(compiled(consts, values)))))

    return references


def _test_points(model: Model, rng: np.random.Generator) -> Iterator[Point]:
    latents = variables_of(model, Latent)
    blocks = {x: coordinates_of(x, model) for x in latents if x.node.type.is_inexact}
    for count in range(MAX_POINTS):
        point: Point = {}
        is_upper = count >= POINTS and not count % 2  # a scale with a prior about 0 is valid there
        for x in latents:
            with checks.about(x.label):
                value = (
                    _continuous_point(blocks[x], point, rng, is_upper)
                    if x in blocks
                    else _discrete_point(x, model, point, rng)
                )
            point[bind(model, [x.node])[0]] = value
        yield point


def _continuous_point(
    block: Coordinates, point: Point, rng: np.random.Generator, is_upper: bool
) -> np.ndarray:
    ends = evaluate(block.typical, point) or [np.array(np.nan)] * 2
    with np.errstate(invalid="ignore"):
        middle, reach = (ends[0] + ends[1]) / 2, np.fmin(np.abs(ends[1] - ends[0]) / 2, 0.5)
    offset = reach * rng.uniform(0 if is_upper else -1, 1, block.free.shape)
    free = np.where(np.isfinite(middle), middle, 0) + offset
    return evaluate([block.forward], point | {block.free: free})[0]


def _discrete_point(
    latent: Latent, model: Model, point: Point, rng: np.random.Generator
) -> np.ndarray:
    support = entry_constraint(latent.distribution.support)
    if isinstance(support, constraints.Multinomial):
        value = support.total[..., None] * (np.arange(latent.shape[-1]) == 0)
    else:
        low, high = support.bounds
        value = pg.clip(rng.integers(0, 3, latent.shape) + (0 if low is None else low), None, high)
    (found,) = evaluate(bind(model, [pg.broadcast_to(value, latent.shape)]), point)
    return found.astype(latent.node.dtype)
