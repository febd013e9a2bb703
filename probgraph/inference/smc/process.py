"""`MarkovProcess`: a Markov process that is declared by how to simulate one step of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import ArrayLike, Node, Op, toposort
from probgraph.core.graph.traversal import dependents, known_value
from probgraph.core.graph.types import FLOAT, INT, ShapeError, Type, shapes_agree
from probgraph.core.primitives.random import Keys
from probgraph.distributions import Distribution, constraints
from probgraph.distributions.base.distribution import Shape
from probgraph.distributions.base.parameters import checked_length
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.constraints import Constraint
from probgraph.distributions.streams import RandomStream
from probgraph.distributions.timeseries.base import Series
from probgraph.inference.smc.noise import KEY, KeyedStream, use_splitmix

Step = Callable[[RandomStream, Node, Any], ArrayLike]
Propose = Callable[[RandomStream, Node, Any, Any], tuple[ArrayLike, ArrayLike]]


@dataclass(frozen=True)
class Guide:
    """A guided proposal for the filter. It changes the estimate's variance, but never its mean.

    Attributes:
        propose: `(rng, state, x, cue) -> (new state, log p - log q)`, where p is the density of
            the new state under the process's own step and q is its density as proposed. q must
            be positive wherever the data allow the state.
        cues: `observed -> arrays with a row for each step`, given each observed series by name.
            It runs once for each run of the filter, and may use any latent. `cue` is its row. By
            default that is a dict of the step's own observations, with NaN for a gap.
        lookahead: `(new state, cue) -> log of how likely the later observations are`, roughly and
            up to a constant. Resampling then favours the particles that will do well.
        scores: The observed variables whose log density `propose` adds to its ratio itself.
    """

    propose: Propose
    cues: Callable[[Mapping[str, Node]], Any] | None = None
    lookahead: Callable[[Node, Any], ArrayLike] | None = None
    scores: Collection[str] = ()


class MarkovProcess(Series, Distribution):
    """The distribution of a path with state[t] = step(rng, state[t - 1], inputs[t]).

    A value has shape (steps, *state), and leaves out the initial state. Declare it with
    `Model.latent`, observe functions of its rows, and fit the model with `particle_mcmc`.

    Args:
        initial: The state before the first step, or a function that draws it from an `rng`.
        step: `(rng, state, x) -> state`. It may use any node from outside, such as a latent.
        steps: The number of steps, if there are no inputs to tell it.
        inputs: An array, or a tuple or dict of arrays, with a row `x` for each step.
        guide: A `Guide`, or just its `propose`. By default a filter proposes with `step`.
    """

    _length_attribute = "_steps"
    _advice = "A MarkovProcess is fitted by pg.particle_mcmc."

    def __init__(
        self,
        initial: ArrayLike | Callable[[RandomStream], ArrayLike],
        step: Step,
        *,
        steps: Any = None,
        inputs: Any = None,
        guide: Guide | Propose | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function (rng, state, x) -> state, not {step!r}.")
        if not (guide is None or isinstance(guide, Guide) or callable(guide)):
            raise TypeError(f"guide must be a Guide or a function, not {guide!r}.")
        self.guide = Guide(guide) if callable(guide) else guide
        leaves, self._structure = jax.tree.flatten(inputs)
        self._inputs = [pg.asarray(x) for x in leaves]
        if any(not x.ndim for x in self._inputs):
            raise ShapeError("Each input needs a row for each step. Make a list of them an array.")
        if (steps is None) == (not leaves):
            raise TypeError("MarkovProcess takes exactly one of steps and inputs.")
        self._steps = checked_length(self, "steps", self._inputs[0].shape[0] if leaves else steps)

        rng, rows = KeyedStream(), [row_of(x) for x in self._inputs]
        first = _as_state(initial(rng) if callable(initial) else initial)
        for dtype in (first.dtype, FLOAT):  # whole numbers stay so only if the step keeps them so
            state = placeholder(Type(first.type.shape, dtype), "state")
            after = _as_state(step(rng, state, jax.tree.unflatten(self._structure, rows)))
            if np.can_cast(after.dtype, dtype):
                break
        self._initial, self._initial_operands = _close_over([rng.key], pg.astype(first, dtype))
        self._step, self._operands = _close_over(
            [rng.key, state, *rows], conform_state(state, after, "step")
        )
        super().__init__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._step.outputs[0].type})"

    @property
    def inputs(self) -> Any:
        """The arrays that have a row for each step."""
        return jax.tree.unflatten(self._structure, self._inputs)

    def sample_missing(self, rng: Keys, value: ArrayLike, observed: ArrayLike) -> Node:
        """`value`, simulated onward from the `observed` entries, which must be its first steps."""
        value, mask = pg.asarray(value), known_value(pg.asarray(observed))
        if mask is not None and value.ndim == self.event_dim:
            rows = mask.reshape(len(mask), -1)
            count = int(rows.all(1).sum())
            if count and not rows[count:].any():
                known = pg.astype(value[:count], self._step.outputs[0].dtype)
                return pg.concatenate([known, self._run(rng, known[-1], count)])
        raise NotImplementedError("A path can only be drawn onward from its first steps.")

    @property
    def support(self) -> Constraint:
        """Paths of real numbers, or of integers if the step keeps the state whole."""
        entry = constraints.real if self._step.outputs[0].type.is_inexact else constraints.integer
        return constraints.independent(entry, self.event_dim)

    def _event_shape(self) -> Shape:
        any_key = pg.constant(np.zeros(2, KEY.dtype))
        return (self._steps, *self._initial(any_key, *self._initial_operands)[0].shape)

    def _log_prob(self, x: Node) -> Node:
        return _UnknownDensity(self.event_dim)(x, *nodes_of(self))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        def once(*_: Any) -> tuple[None, Node]:
            return None, self._run(rng, first_state(self, rng))

        _, paths = pg.loop(once, None, length=math.prod(shape)) if shape else once()
        return pg.reshape(paths, shape + self.event_shape)

    def _run(self, rng: Keys, state: Node, done: int = 0) -> Node:
        """The steps that follow the first `done`, after which the state is `state`."""

        def step(state: Node, rows: list[Node]) -> tuple[Node, Node]:
            after = next_state(self, rng, state, rows)
            return after, after

        return pg.loop(step, state, [x[done:] for x in self._inputs], self._steps - done)[1]


def first_state(process: MarkovProcess, rng: Keys) -> Node:
    """A draw of the initial state."""
    return process._initial(rng.next_key(), *process._initial_operands)[0]


def next_state(process: MarkovProcess, rng: Keys, state: Node, x: Any) -> Node:
    """A draw of the state that follows `state`, given that step's row of the inputs."""
    return process._step(rng.next_key(), state, *jax.tree.leaves(x), *process._operands)[0]


@dataclass(frozen=True)
class _UnknownDensity(Op):
    """Stands for the density of a path, which a model must be able to name but no filter needs."""

    event_dim: int
    foldable = False

    def infer(self, *inputs: Node) -> Type:
        return Type(inputs[0].type.shape[: -self.event_dim], FLOAT)

    def lower(self, *_: Any) -> NoReturn:
        raise ValueError(f"The density of a simulated path is not known. {MarkovProcess._advice}")

    vjp = lower  # type: ignore[assignment]


def row_of(series: Node) -> Node:
    """A leaf that stands for one row of `series`."""
    return placeholder(Type(series.type.shape[1:], series.dtype), series.name)


def conform_state(state: Node, after: ArrayLike, source: str) -> Node:
    """`after` in the type of `state`, or an error if it cannot take its place."""
    after = _as_state(after)
    if not shapes_agree(state.type.shape, after.type.shape):
        raise ShapeError(f"The state is {state.type}, but the {source} makes it {after.type}.")
    if not np.can_cast(after.dtype, state.dtype):
        raise TypeError(f"The state holds whole numbers, but the {source} makes it {after.type}.")
    return pg.astype(after, state.dtype)


def _as_state(value: ArrayLike) -> Node:
    if isinstance(value, Mapping | Distribution):
        raise TypeError(f"A state is one array, not {value!r}. Use pg.stack, or rng.draw.")
    state = pg.asarray(value)
    return pg.astype(state, FLOAT if state.type.is_inexact else INT)


def _close_over(arguments: Sequence[Node], output: Node) -> tuple[Body, list[Node]]:
    """`output` as a function of the arguments and then of the outer nodes that it uses."""
    order = toposort([output])
    inner = dependents(order, arguments)
    used = [output, *(x for node in order if node in inner for x in node.inputs)]
    operands = [x for x in dict.fromkeys(used) if x not in inner and not x.is_constant]
    body = Body([*arguments, *operands], [output])
    return Body(body.arguments, use_splitmix(body.outputs)), operands
