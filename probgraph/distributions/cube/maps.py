"""The general map from the cube: a quantile function, or else the graph that makes a draw.

In that graph each source of chance is replaced by the quantile of a fresh coordinate. So whatever
can be simulated from other distributions has an exact map, loops included.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.body import every_node
from probgraph.core.graph import free_variables, known_length, transform
from probgraph.core.leaves import placeholder
from probgraph.core.loops.op import UNBOUNDED, Loop
from probgraph.core.loops.spec import Carry, LoopSpec
from probgraph.core.node import Node, Op
from probgraph.core.ops import noise
from probgraph.core.ops.identity import require
from probgraph.core.ops.incomplete import log_gamma_quantile
from probgraph.core.types import FLOAT, Type
from probgraph.distributions.cube.quantiles import quantile, tabulated
from probgraph.distributions.derived.derivation import is_noise
from probgraph.distributions.distribution import Distribution, Shape, requirements_of
from probgraph.distributions.draws import Draw
from probgraph.distributions.streams import RandomStream

# The distribution of each kind of noise, given the operands after its key.
_NOISES: dict[type[Op], Callable[..., Distribution]] = {
    noise.Uniform: lambda _: dist.Uniform(),
    noise.Normal: lambda _: dist.Normal(),
    noise.Between: dist.DiscreteUniform,
    noise.Binomial: dist.Binomial,
    noise.Poisson: dist.Poisson,
}


class Cube:
    """Hands out leaves that stand for independent uniform numbers, strictly between 0 and 1."""

    def __init__(self) -> None:
        self._is_periodic: dict[Node, bool] = {}

    def take(self, shape: Shape, periodic: bool = False) -> Node:
        """New coordinates. They are `periodic` if 0 and 1 will lead to the same value."""
        lengths = tuple(known_length(n) if isinstance(n, Node) else n for n in shape)
        leaf = placeholder(Type(lengths, FLOAT), "cube")
        self._is_periodic[leaf] = periodic
        return leaf

    def used_by(self, outputs: Sequence[Node]) -> dict[Node, bool]:
        """The leaves that the outputs depend on, in order, and whether each is periodic."""
        used = set(free_variables(outputs))
        return {
            leaf: is_periodic for leaf, is_periodic in self._is_periodic.items() if leaf in used
        }


def from_cube(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    """A draw of shape `shape + event_shape`, as a function of new coordinates of the cube.

    Raises:
        NotImplementedError: If the distribution can be neither inverted nor simulated.
    """
    return pg.broadcast_to(mapping(distribution, cube, shape), shape + distribution.event_shape)


def ordered_from_cube(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    """Independent draws from one univariate distribution, sorted along the last axis.

    The least of the m uniforms that are left keeps the share (1 - u)^(1/m) of the mass above the
    one before it. Unlike sorting, this is one to one, so it makes no copies of a mode.
    """
    left = shape[-1] - pg.arange(shape[-1])
    log_upper = pg.cumsum(pg.log1p(-cube.take(shape)) / left, -1)
    return quantile(distribution, -pg.expm1(log_upper), pg.exp(log_upper))


@functools.singledispatch
def mapping(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    """The map of a family, which may leave its result to be broadcast."""
    if distribution.event_dim:
        return _simulated(distribution, cube, shape)
    u = cube.take(shape, periodic=isinstance(distribution, dist.VonMises))
    if (from_table := tabulated(distribution, u)) is not None:
        return from_table
    try:
        return quantile(distribution, u, 1 - u)
    except NotImplementedError:
        return _simulated(distribution, cube, shape)


@mapping.register(dist.Derived)
@mapping.register(dist.Independent)
@mapping.register(dist.TransformedDistribution)
def _simulated(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    (value,) = _without_chance([distribution._sample(RandomStream(0), shape)], cube)
    if any(is_noise(node.op) for node in every_node([value])):
        raise distribution._lacks("a draw that takes a fixed count of random numbers")
    return value


def _without_chance(outputs: Sequence[Node], cube: Cube) -> list[Node]:
    """The graph with coordinates for its draws. What was inside a replaced draw falls away."""

    def change(_: Node, node: Node) -> Node:
        if isinstance(node.op, Loop):
            return _loop_without_chance(node, cube)
        if isinstance(node.op, Draw):
            value = _checked_draw(node.op.distribution(node), cube, node.shape)
        elif isinstance(node.op, noise.LogGamma):
            value = log_gamma_quantile(node.inputs[1], u := cube.take(node.shape), 1 - u)
        elif type(node.op) in _NOISES:
            value = from_cube(_NOISES[type(node.op)](*node.inputs[1:]), cube, node.shape)
        else:
            return node
        return pg.astype(value, node.dtype)

    return transform(outputs, change)


def _checked_draw(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    value = from_cube(distribution, cube, shape[: len(shape) - distribution.event_dim])
    for holds, rule, _ in requirements_of(distribution):
        value = require(value, pg.all(holds), f"in {type(distribution).__name__}, {rule}")
    return value


def _loop_without_chance(node: Node, cube: Cube) -> Node:
    """The loop with a sequence of coordinates for each draw in its body."""
    spec = LoopSpec.of(node)
    steps = known_length(spec.steps.bound)
    if steps in (None, UNBOUNDED):
        return node
    outputs = _without_chance(spec.outputs, cube)
    rows = {
        x: cube.take((steps, *x.shape), periodic) for x, periodic in cube.used_by(outputs).items()
    }
    if not rows:
        return node
    # A key that is worked out in the body is now idle, and must not keep its stream in the graph.
    used, new = set(free_variables(outputs)), iter(outputs)
    spec = spec.replace(
        consts={x: outer for x, outer in spec.consts.items() if x in used},
        carries={x: Carry(carry.init, next(new)) for x, carry in spec.carries.items()},
        xs=spec.xs | rows,
        ys=[next(new) for _ in spec.ys],
        until=next(new, None),
    )
    return spec.build().bundled()
