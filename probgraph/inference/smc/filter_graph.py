"""One run of a particle filter through a model's data, as a graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from probgraph import core as pg
from probgraph.core.compile.program import Program
from probgraph.core.control_flow.batching import batch
from probgraph.core.control_flow.cumulative import Cumulative
from probgraph.core.graph.body import Body, every_node
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Batched, Node, toposort
from probgraph.core.graph.traversal import dependents, free_variables
from probgraph.core.graph.types import FLOAT, Type
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.identity import Annotation, Identity, results
from probgraph.core.primitives.indexing import Index, InRange, Span, array_axes, fill
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.core.rewrites.phases import optimise
from probgraph.core.runtime import xla
from probgraph.core.runtime.devices import abstract_argument, place_argument, to_devices
from probgraph.distributions import Distribution
from probgraph.distributions.base.missing import Marginalisable
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.constraints import last_axes
from probgraph.distributions.numerics import variates
from probgraph.inference import options
from probgraph.inference.smc.noise import KEY, KeyedStream, SplitMixFold, use_splitmix
from probgraph.inference.smc.process import (
    MarkovProcess,
    conform_state,
    first_state,
    next_state,
    row_of,
)
from probgraph.inference.smc.resampling import Lineage, Resample
from probgraph.ppl import Model, checks
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Latent, Observed, Term

MAX_BYTES = 2**31  # of the history that one run keeps on a device
_MAX_COLUMNS = 64
# These rules are off: they would store more (steps, particles) arrays and vectorise nothing new.
_STORING_RULES = ("sink_output_work",)


class FilterRun(NamedTuple):
    """What a run of the filter gives.

    Attributes:
        increments: (steps,): logs of the factors whose product estimates the likelihood.
        effective: (steps,): the effective number of particles, before each resampling.
        path: (steps, *state): the path of one particle, drawn by its final weight.
        mean: (steps, *state): the weighted mean of the particles.
    """

    increments: Any
    effective: Any
    path: Any
    mean: Any


class FilterGraph:
    """The graph of a particle filter: a model's process, and a weight for each of its steps.

    Attributes:
        latent: The path.
        process: Its distribution.
        path: Its leaf in bound graphs.
        terms: The observations and factors that read it.
        key: The leaf that a run's draws are functions of.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.key = model, placeholder(KEY, "key")
        self.latent, self.process = _path_of(model)
        (self.path,) = bind(model, [self.latent.node])
        self.terms = [
            x
            for x in variables_of(model, Term)
            if x is not self.latent and self.path in set(free_variables(bind(model, [x.log_prob])))
        ]
        if later := [x for x in self.terms if isinstance(x, Latent)]:
            raise ValueError(
                f"The {later[0].label} depends on the path {self.latent.name!r}, which a filter "
                "does not allow. Make it a part of the state."
            )
        self._rng = KeyedStream()
        self._state = placeholder(Type(self.path.shape[1:], self.path.dtype), "state")
        self._rows = StepSlicer(self.path, self._state)
        self._first = use_splitmix(self._bind([first_state(self.process, self._rng)]))
        self._next = use_splitmix(self._one_step())

    @property
    def max_particles(self) -> int:
        return MAX_BYTES // (8 * self.path.size + 4 * self.path.shape[0])

    @property
    def calls_host(self) -> bool:
        graphs = [*self._first, *self._next, *self._rows.series.values()]
        return any(node.op.calls_host for node in every_node(graphs))

    def run(self, particles: int, mesh: Mesh | None = None) -> FilterRun:
        """The graphs of a run, as functions of `key` and of the other latents.

        With a `mesh`, the particles are divided among its devices.
        """
        most = self.max_particles * (1 if mesh is None else mesh.size)
        if (count := options.integer("particles", particles)) > most:
            raise ValueError(
                f"{count} paths of shape {self.path.shape} would take over {MAX_BYTES >> 30} GiB "
                f"on a device. Use at most {most} particles."
            )
        rng, steps, leaves = KeyedStream(self.key), self.path.shape[0], list(self._rows.series)
        numbers = pg.arange(count)  # made out here, so that the loop always takes it as an operand

        def for_each(graphs: Sequence[Node], rng: KeyedStream, given: Any) -> list[Node]:
            # Each particle has a key of its own, for draws that cannot be made for all at once.
            particle = pg.scalar(dtype="int64")
            own = SplitMixFold()(rng.next_key(), particle)
            (keys,) = batch([own], {particle: Batched(numbers)}, count)
            return [x.full(count) for x in batch(graphs, given | {self._rng.key: keys}, count)]

        def step(carry: Any, xs: Any) -> tuple[Any, Any]:
            (key, before, columns), (is_last, rows) = carry, xs
            rng, given = KeyedStream(key), {x: Batched(row, False) for x, row in zip(leaves, rows)}
            given[self._state] = Batched(self._join(columns))
            state, weight, ahead = for_each(self._next, rng, given)
            ahead = pg.where(is_last, 0.0, ahead)
            # What a dead particle computes need not be a number.
            is_dead = (before == -np.inf) | (weight == -np.inf)
            weights = pg.where(is_dead, -np.inf, before + weight + ahead)
            u, columns = variates.uniform(rng, ()), self._columns(state)
            total, effective, parents, after, ahead, *chosen = results(
                Resample(mesh)(weights, u, ahead, *columns)
            )
            shares = pg.expand_dims(pg.exp(weights - total), range(1, state.ndim))
            mean = pg.sum(pg.where(shares > 0, shares * state, 0), 0)
            after = pg.where(after == -np.inf, after, after - ahead)
            return (rng.next_key(), after, chosen), (total, effective, mean, parents, columns)

        (first,) = for_each(self._first, rng, {})
        # The key is carried, or the draws of all steps would be made, and stored, before the loop.
        start = rng.next_key(), pg.full(count, -math.log(count), FLOAT), self._columns(first)
        xs = pg.arange(steps) == steps - 1, list(self._rows.series.values())
        (_, weights, _), (totals, effective, mean, *history) = pg.loop(step, start, xs)
        line = Lineage(mesh)(weights, variates.uniform(rng, ()), history[0], *history[1])
        return FilterRun(*use_splitmix([totals, effective, self._join(results(line)), mean]))

    def _one_step(self) -> list[Node]:
        """One particle's next state, the log of its weight for the step, and its lookahead."""
        guide, rng, before = self.process.guide, self._rng, self._state
        x, ahead = self._read(self.process.inputs), pg.zeros(())
        observed = {each.name: each.node for each in self.terms if isinstance(each, Observed)}
        with checks.about(self.latent.label):
            if guide is None:
                state, weight = next_state(self.process, rng, before, x), pg.zeros(())
            else:
                if absent := set(guide.scores) - observed.keys():
                    raise ValueError(f"Its guide scores {min(absent)!r}, which is not observed.")
                cue = self._read(guide.cues(observed) if guide.cues else observed)
                state, weight = _checked_proposal(guide.propose(rng, before, x, cue))
                state = conform_state(before, state, "guide")
                ahead = pg.sum(guide.lookahead(state, cue)) if guide.lookahead else ahead
            state, weight, ahead = self._bind([state, pg.sum(weight), ahead])
            conform_state(before, state, "step")
        for term in self.terms:
            if guide is None or term.name not in guide.scores:
                with checks.about(term.label):
                    weight += pg.substitute(self._weight(term), {before: state})
        return [state, pg.astype(weight, FLOAT), pg.astype(ahead, FLOAT)]

    def _weight(self, term: Term) -> Node:
        if not isinstance(term, Observed):
            return pg.sum(self._rows.of(bind(self.model, [term.log_prob])[0]))
        nodes = nodes_of(term.distribution)
        value, *bound = bind(self.model, [term.node, *nodes])
        gaps = np.isnan(term.value) & (term.gaps is None)
        return self._rows.log_prob(
            replace_nodes(term.distribution, dict(zip(nodes, bound))), value, gaps
        )

    def _read(self, series: Any) -> Any:
        leaves, structure = jax.tree.flatten(series)
        bound = bind(self.model, [pg.asarray(x) for x in leaves])
        return jax.tree.unflatten(structure, map(self._rows.read, bound))

    def _bind(self, graphs: Sequence[Node]) -> list[Node]:
        return bind(self.model, graphs, keep=[self._rng.key, self._state, *self._rows.series])

    @property
    def _is_split(self) -> bool:
        """Whether each entry of the state has its own array, which lets XLA vectorise a step."""
        return bool(self._state.ndim) and 0 < self._state.shape[0] <= _MAX_COLUMNS

    def _columns(self, states: Node) -> list[Node]:
        return [states[:, k] for k in range(states.shape[1])] if self._is_split else [states]

    def _join(self, columns: Sequence[Node]) -> Node:
        return pg.stack(list(columns), 1) if self._is_split else columns[0]


class CompiledFilter:
    """Bound graphs as one piece of machine code. Call it on arrays, under `double_precision`.

    Graphs that are divided along a `mesh` must be called from one thread, and awaited each time:
    devices that start two such programs in different orders wait for each other for ever.
    """

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], mesh: Mesh | None = None
    ) -> None:
        program, self._mesh = filter_program(inputs, outputs), mesh
        self.executable = _compile(program.body, len(inputs), mesh)
        with xla.double_precision():
            self._constants = tuple(place_argument(x, mesh) for x in program.constants)

    def __call__(self, *values: Any) -> Sequence[jax.Array]:
        values = values if self._mesh is None else to_devices(values, self._mesh)
        return self.executable(values, self._constants)


def filter_program(inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
    return Program(inputs, optimise(outputs, _STORING_RULES), embed_up_to=0)


def _compile(body: Body, count: int, mesh: Mesh | None) -> xla.Executable:
    with xla.double_precision():
        shapes = tuple(abstract_argument(x, mesh) for x in body.arguments)
    function = functools.partial(_filter, body)
    return xla.compile_function(function, shapes[:count], shapes[count:], one_kernel=True)


def _filter(body: Body, values: Any, constants: Any) -> list[jax.Array]:
    return [jax.numpy.asarray(x) for x in body.lower(*values, *constants)]


def _path_of(model: Model) -> tuple[Latent, MarkovProcess]:
    latents = variables_of(model, Latent)
    paths = [(x, x.distribution) for x in latents if isinstance(x.distribution, MarkovProcess)]
    if len(paths) != 1:
        raise ValueError(
            "A particle method needs exactly one latent that is a MarkovProcess, but there are "
            f"{len(paths)}. Stack several processes into one state, or with none use pg.sample."
        )
    latent, process = paths[0]
    if len(latent.shape) != process.event_dim or latent.restriction is not None:
        raise ValueError(f"The {latent.label} must be a single path, with no support=.")
    return latent, process


def _checked_proposal(proposed: Any) -> tuple[Any, Any]:
    if not isinstance(proposed, tuple) or len(proposed) != 2:
        raise TypeError(f"A guide must return (state, log p - log q), not {proposed!r}.")
    return proposed


class StepSlicer:
    """Turns bound graphs of the whole `path` into graphs of one step's `state`.

    Time is the first axis, and is kept with a length of 1, so that every op applies as it is.

    Attributes:
        series: For each leaf that stands for a row, the array that the filter reads it from.
    """

    def __init__(self, path: Node, state: Node) -> None:
        self._path, self._steps = path, path.shape[0]
        self._rows = {path: state[None]}
        self.series: dict[Node, Node] = {}

    def read(self, series: Node) -> Node:
        """This step's row of an array that does not depend on the path, without the time axis."""
        if series.shape[:1] != (self._steps,):
            raise pg.ShapeError(f"{series} must have a row for each of the {self._steps} steps.")
        row = row_of(series)
        self.series[row] = series
        return row

    def of(self, node: Node) -> Node:
        """This step's row of any array whose first axis is time."""
        order = toposort([node])
        dependent = dependents(order, [self._path])
        if node not in dependent:
            return self.read(node)[None]
        for x in order:
            if x in dependent and x not in self._rows:
                self._rows[x] = self._rebuild(x, dependent)
        return self._rows[node]

    def log_prob(self, distribution: Distribution, value: Node, gaps: np.ndarray) -> Node:
        """The log density of this step's row of `value`, without the entries that are NaN."""
        distribution = unwrap_independent(distribution)
        rank, events = value.ndim - distribution.event_dim, last_axes(distribution.event_dim)
        if not rank or value.shape[0] != self._steps:
            raise _refusal(f"it has no separate term for each of the {self._steps} steps")
        dependent = dependents(toposort(nodes_of(distribution)), [self._path])
        timed = dict.fromkeys(
            x for x in nodes_of(distribution) if self._is_timed(distribution, x, rank)
        )
        if any(x in dependent and x not in timed for x in nodes_of(distribution)):
            raise _refusal("a parameter reads the path, but does not follow it step by step")
        today, y = replace_nodes(distribution, {x: self.of(x) for x in timed}), self.of(value)
        if not gaps.any():
            return pg.sum(today.log_prob(y))
        present = ~pg.isnan(y)
        if (gaps.any(events) != gaps.all(events)).any():
            assert isinstance(today, Marginalisable)
            terms = today.log_prob_observed(y, present)
        else:
            terms = today.log_prob(y)
        return pg.sum(pg.where(pg.any(present, events), terms, 0))

    def _is_timed(self, distribution: Distribution, parameter: Node, rank: int) -> bool:
        """Whether its first axis is the first of `rank` batch axes: one more would add another."""
        if parameter.shape[:1] != (self._steps,):
            return False
        return len(replace_nodes(distribution, {parameter: parameter[None]}).batch_shape) > rank

    def _rebuild(self, node: Node, dependent: set[Node]) -> Node:
        if isinstance(node.op, Annotation):
            return self._rows[node.inputs[0]]
        timed = set(_timed_inputs(node, dependent) if node.type.shape[:1] == (self._steps,) else ())
        if timed >= dependent.intersection(node.inputs):
            inputs = [
                self.of(x) if x in timed and x.shape[0] == self._steps else x for x in node.inputs
            ]
            if isinstance(node.op, Reshape | BroadcastTo):
                inputs[1:] = map(pg.constant, (1, *node.shape[1:]))
            if (row := node.op(*inputs)).shape == (1, *node.shape[1:]):
                return row
        raise _refusal(f"{node.op.label} at {node.origin} may mix the steps of the path")


def _timed_inputs(node: Node, dependent: set[Node]) -> Sequence[Node]:
    """The inputs whose row t is all that row t of the node takes from them."""
    op, inputs = node.op, node.inputs
    if isinstance(op, Elementwise | Cast | Identity | InRange | BroadcastTo):
        return [x for x in inputs if x.ndim == node.ndim]
    if isinstance(op, Reshape):
        return inputs[:1]
    if isinstance(op, Contract):
        sides = [side for side in zip(inputs, (op.left, op.right)) if op.out[0] in side[1]]
        return [x for x, _ in sides] if all(labels[0] == op.out[0] for _, labels in sides) else []
    if isinstance(op, Index):
        axes = array_axes(fill(op.pattern, inputs[1:]))
        if 0 in axes:  # a table that is looked up with the state
            return [] if inputs[0] in dependent else [x for x in inputs[1:] if x.ndim == len(axes)]
        return inputs[:1] if op.pattern[0] == Span(None, None, None) else []
    keeps_time = (
        (isinstance(op, Reduction) and 0 not in op.axes)
        or (isinstance(op, Concatenate | Cumulative) and op.axis != 0)
        or (isinstance(op, Transpose) and op.axes[0] == 0)
    )
    return inputs if keeps_time else []


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"A filter weighs each step by that step's state alone, but {reason}. Carry what is "
        "needed of earlier steps in the state, and mark steps that were not observed with NaN."
    )
