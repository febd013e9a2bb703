"""Comparing an imported model with NumPyro's own figures, site by site."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import evaluate, known_value
from probgraph.core.runtime import xla
from probgraph.distributions import constraints
from probgraph.distributions.base.bounds import innermost
from probgraph.inference.bridge.importing.plans import filled, positions
from probgraph.inference.bridge.importing.sites import Reference
from probgraph.inference.bridge.importing.tracing import Examples, Trace
from probgraph.inference.bridge.jaxprs.values import computed, opened
from probgraph.ppl import Model
from probgraph.ppl.density.coordinates import Coordinates, coordinates_of
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Deterministic, Latent, Term

POINTS = 2
# Wide enough for JAX's special functions, some of which have only 7 digits.
TOLERANCE, SINGLE_TOLERANCE = 1e-5, 1e-3
# A chaotic or ill-conditioned model magnifies rounding, by as much as it does a nudge.
NUDGE, NUDGES = 1e-13, 1000

Point = dict[Node, np.ndarray]


class Finding(NamedTuple):
    """The two figures for some sites at one point.

    Attributes:
        agrees: None if NumPyro's figure says nothing, as when it is not finite.
    """

    ours: float
    theirs: float
    agrees: bool | None
    is_nan: bool


def compare(
    model: Model, trace: Trace, latents: Examples, groups: Sequence[Sequence[str]]
) -> list[list[Finding]]:
    """For each group of sites, what was found at each of a few points near the priors' middle."""
    graphs = {x.name: x.log_prob for x in variables_of(model, Term)}
    graphs |= {x.name: pg.real(x.node) for x in variables_of(model, Deterministic)}
    totals = bind(model, [pg.sum(pg.astype(x, float)) for x in graphs.values()])
    leaves, numpyro = bind(model, [model[name] for name in latents]), _compiled(trace, latents)
    is_single = any(x.aval.dtype == np.float32 for e in trace.closed.eqns for x in e.outvars)
    tolerance, rng = SINGLE_TOLERANCE if is_single else TOLERANCE, np.random.default_rng(0)
    found: list[list[Finding]] = [[] for _ in groups]
    for point in _points(model, rng):
        ours, values = dict(zip(graphs, computed(totals, point))), [point[x] for x in leaves]
        nudged = [
            x * (1 + NUDGE * rng.normal(size=x.shape)) if x.dtype.kind == "f" else x for x in values
        ]
        theirs, nearby = numpyro(values), numpyro(nudged)
        for findings, names in zip(found, groups):
            own = sum(float(ours[name]) for name in names)
            with np.errstate(invalid="ignore"):
                total, size, is_nan = np.sum([theirs[name] for name in names], 0)
                noise = abs(total - sum(nearby[name].total for name in names))
            slack = tolerance * (1 + size) + (NUDGES * noise if np.isfinite(noise) else 0)
            agrees = bool(abs(own - total) <= slack) if np.isfinite(total) else None
            findings.append(Finding(own, float(total), agrees, bool(is_nan)))
    return found


def discrete_ends(model: Model, leaves: Mapping[str, Node]) -> list[Point]:
    """The leaves of discrete latents at their least values, and at their greatest, where known."""
    ends: list[Point] = [{}, {}]
    for x in variables_of(model, Latent):
        support = innermost(x.distribution.support)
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
    values = [computed(graphs, point) for point in _points(model, np.random.default_rng(0))]
    return {name for name, each in zip(scalars, zip(*values)) if not np.isfinite(each).any()}


def _compiled(trace: Trace, latents: Examples) -> Any:
    """NumPyro's figures as a function of the latents, compiled as quickly as XLA can."""
    slots = positions(trace.references)

    def figures(consts: Any, values: Any) -> jax.Array:
        outputs = jax.core.eval_jaxpr(opened(trace.closed), consts, *values)
        return jax.numpy.array([outputs[i] for i in slots], float)

    xla.prepare()
    consts = list(trace.closed.consts)
    lowered = jax.jit(figures).lower(consts, list(latents.values()))
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    compiled = lowered.compile(options)

    def references(values: list[np.ndarray]) -> dict[str, Reference]:
        return filled(trace.references, dict(zip(slots, np.asarray(compiled(consts, values)))))

    return references


def _points(model: Model, rng: np.random.Generator) -> Iterator[Point]:
    latents = variables_of(model, Latent)
    blocks = {x: coordinates_of(x, model) for x in latents if x.node.type.is_inexact}
    for _ in range(POINTS):
        point: Point = {}
        for x in latents:
            value = _inside(blocks[x], point, rng) if x in blocks else _whole(x, model, point, rng)
            point[bind(model, [x.node])[0]] = value
        yield point


def _inside(block: Coordinates, point: Point, rng: np.random.Generator) -> np.ndarray:
    ends = evaluate(block.typical, point) or [np.array(np.nan)] * 2
    with np.errstate(invalid="ignore"):
        middle, reach = (ends[0] + ends[1]) / 2, np.fmin(np.abs(ends[1] - ends[0]) / 2, 0.5)
    free = np.where(np.isfinite(middle), middle, 0) + reach * rng.uniform(-1, 1, block.free.shape)
    return evaluate([block.forward], point | {block.free: free})[0]


def _whole(latent: Latent, model: Model, point: Point, rng: np.random.Generator) -> np.ndarray:
    support = innermost(latent.distribution.support)
    if isinstance(support, constraints.Multinomial):
        value = support.total[..., None] * (np.arange(latent.shape[-1]) == 0)
    else:
        low, high = support.bounds
        value = pg.clip(rng.integers(0, 3, latent.shape) + (0 if low is None else low), None, high)
    (found,) = evaluate(bind(model, [pg.broadcast_to(value, latent.shape)]), point)
    return found.astype(latent.node.dtype)
