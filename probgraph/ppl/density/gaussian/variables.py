"""Changes of variables that bring every spelling of a Gaussian effect to one sparse form.

A running sum or a linear recurrence has a dense design matrix in its steps, and a banded precision
in its own values, so those become the variable. A centred effect becomes its deviation from its
mean, since otherwise a small scale would cancel the digits of that mean's precision. Effects that
sum to zero become their free coordinates, which are fewer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.batching import batch
from probgraph.core.control_flow.cumulative import Cumsum
from probgraph.core.control_flow.loop import Loop, LoopSpec
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Batched, Node, toposort
from probgraph.core.graph.traversal import free_variables, known_value, substitute, transform
from probgraph.core.graph.types import FLOAT, Type
from probgraph.core.primitives.elementwise import GUARD, SELECT
from probgraph.core.primitives.identity import Output
from probgraph.core.primitives.indexing import Index
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.distributions import constraints
from probgraph.distributions.bijectors import Bijector, biject_to
from probgraph.ppl.density.discrete.dependence import dependency_range
from probgraph.ppl.density.gaussian.degrees import AFFINE, degrees_in
from probgraph.ppl.spec.variables import Latent, Term

MAX_DENSE_STEPS = 8  # a shorter running sum is left as it is


class Variable(NamedTuple):
    """What stands for a latent in a Gaussian block.

    Attributes:
        value: The latent's own leaf.
        leaf: The variable's leaf, which has the shape of the latent's free coordinates.
        forward: The value, given the variables.
        inverse: The variable, given the values.
        log_det: log |det d value / d variable|, with volumes measured within the support.
        is_path: Whether it is the history of a recurrence.
    """

    latent: Latent
    value: Node
    leaf: Node
    forward: Node
    inverse: Node
    log_det: Node
    is_path: bool = False

    @property
    def bijector(self) -> Bijector:
        """From the latent's free coordinates to its value. It is linear, and keeps volumes."""
        return biject_to(self.latent.distribution.support)


class Variables:
    """The variables of some latents, and a density's terms as functions of those.

    `probe` gives the value of a function of the latents at some ordinary point.
    """

    def __init__(
        self,
        values: Mapping[Latent, Node],
        terms: Mapping[Term, Node],
        probe: Callable[[Node], np.ndarray],
    ) -> None:
        self.terms, self._probe = dict(terms), probe
        self.by_latent = {x: Variable(x, v, v, v, v, pg.zeros(())) for x, v in values.items()}
        for x in [x for x in self.by_latent.values() if sums_to_zero(x.latent)]:
            leaf = placeholder(Type(x.bijector.inverse_shape(x.value.shape), FLOAT), x.latent.name)
            forward, inverse = x.bijector.forward(leaf), x.bijector.inverse(x.value)
            self._change(x, leaf, forward, inverse, pg.zeros(()), {})
        tried: set[Node] = set()
        while (path := next((x for x in self._paths() if x not in tried), None)) is not None:
            tried.add(path)
            self._use_path(path)
        for latent in values:
            self._use_deviation(latent)

    def in_values(self, graphs: Sequence[Node]) -> list[Node]:
        """Functions of the variables, as functions of the latents' values."""
        return substitute(graphs, {x.leaf: x.inverse for x in self.by_latent.values()})

    def _paths(self) -> Iterator[Node]:
        for node in toposort(self.terms.values()):
            is_history = isinstance(node.op, Output) and isinstance(node.inputs[0].op, Loop)
            is_path = is_history or isinstance(node.op, Cumsum)
            if is_path and not node.is_constant and node.dtype == FLOAT and node.ndim:
                yield node

    def _use_path(self, path: Node) -> None:
        """Solve u[t] = f(earlier u) + slope[t] z[t] for a variable z, and put u in its place."""
        axis, history = getattr(path.op, "axis", 0), placeholder(path.type)
        if path.shape[axis] <= MAX_DENSE_STEPS or (steps := _steps_of(path, history)) is None:
            return
        order = toposort([steps])
        for old in sorted(self.by_latent.values(), key=lambda x: x.is_path):
            z = old.leaf
            if z.size > path.size or degrees_in([z], order).get(steps) != AFFINE:
                continue
            first, last = (np.moveaxis(x, axis, 0) for x in dependency_range(steps, z))
            start = int(z.size < path.size)  # the first value may be another latent
            places = np.where(first == last, first, -1)[start:].ravel()
            if (first <= last)[:start].any() or not np.array_equal(
                np.sort(places), np.arange(z.size)
            ):
                continue
            leaf, slope = placeholder(Type(z.shape, FLOAT), z.name), pg.grad(pg.sum(steps), z)
            (rest,) = substitute([steps], {z: pg.zeros_like(z)})
            if history in {*free_variables([slope])} or self._may_vanish(slope):
                continue

            def to_z(x: Node, start: int = start, places: np.ndarray = places, z: Node = z) -> Node:
                return pg.ravel(pg.moveaxis(x, axis, 0)[start:])[np.argsort(places)].reshape(
                    z.shape
                )

            (beginning,) = substitute([rest], {history: pg.zeros_like(history)})
            later = pg.ravel(leaf)[places.astype(int)].reshape(first[start:].shape)
            new = pg.moveaxis(
                pg.concatenate([pg.moveaxis(beginning, axis, 0)[:start], later]), 0, axis
            )
            (forward,) = substitute([to_z(history - rest) / slope], {history: new})
            log_det = -pg.sum(pg.log(pg.abs(slope)))
            self._change(
                old._replace(is_path=True), leaf, forward, to_z(path), log_det, {path: new}
            )
            return

    def _may_vanish(self, slope: Node) -> bool:
        """Whether an entry may be 0 over a whole region, as between two equal times.

        A path then does not determine its steps. One point settles it for a smooth function.
        """
        (slope,) = self.in_values([slope])
        if any(_is_switch(x) for x in toposort([slope]) if not x.is_constant):
            return True
        return not (np.abs(self._probe(slope)) > 0).all()

    def _use_deviation(self, latent: Latent) -> None:
        old = self.by_latent[latent]
        for node in toposort([self.terms[latent]]) if old.leaf.size > 1 else ():
            if (
                node.op is pg.subtract
                and node.inputs[0] is old.leaf
                and node.shape == old.leaf.shape
            ):
                mean, leaf = node.inputs[1], placeholder(old.leaf.type, latent.name)
                is_shared = mean.size < node.size or isinstance(mean.op, Index)
                if is_shared and not mean.is_constant and old.leaf not in {*free_variables([mean])}:
                    self._change(old, leaf, mean + leaf, node, pg.zeros(()), {node: leaf})
                    return

    def _change(
        self,
        old: Variable,
        leaf: Node,
        forward: Node,
        inverse: Node,
        log_det: Node,
        known: dict[Node, Node],
    ) -> None:
        """Replace a variable by `leaf`, given each as a function of the other."""
        (inverse,), new = self.in_values([inverse]), {old.leaf: forward, **known}
        self.by_latent[old.latent] = old._replace(
            leaf=leaf, inverse=inverse, log_det=old.log_det + log_det
        )
        self.terms = dict(zip(self.terms, substitute(list(self.terms.values()), new)))
        for latent, x in self.by_latent.items():
            forward, log_det = substitute([x.forward, x.log_det], new)
            self.by_latent[latent] = x._replace(forward=forward, log_det=log_det)


def sums_to_zero(latent: Latent) -> bool:
    return isinstance(latent.distribution.support, constraints.ZeroSum)


def _is_switch(node: Node) -> bool:
    """Whether a node can be constant over a region, as a comparison or a maximum can."""
    is_step = isinstance(node.op, Elementwise) and not any(node.op.partials)
    is_discrete = not node.type.parts and not node.type.is_inexact
    return is_step or is_discrete or node.op in (pg.maximum, pg.minimum)


def _steps_of(path: Node, history: Node) -> Node | None:
    """Each value of a path as a function of the earlier ones in `history`, with no loop."""
    if isinstance(path.op, Cumsum):
        earlier = pg.moveaxis(history, path.op.axis, 0)[:-1]
        return path.inputs[0] + pg.moveaxis(_after(pg.zeros(()), earlier), 0, path.op.axis)
    spec = LoopSpec.of(path.inputs[0])
    position = path.op.position - len(spec.carries)
    is_plain = spec.until is None and spec.steps.is_full and not spec.steps.reverse
    if not is_plain or not 0 <= position < len(spec.ys):
        return None
    rows = {x: Batched(outer, False) for x, outer in spec.consts.items()}
    rows |= {x: Batched(outer) for x, outer in spec.xs.items()}
    rows[spec.index] = Batched(pg.astype(pg.arange(len(path)), spec.index.dtype))
    known = {spec.ys[position]: history}
    for _ in spec.carries:  # a state is the last output, or a lag of another such state
        for x, (init, update) in spec.carries.items():
            if update in known and x not in rows:
                rows[x] = Batched(known.setdefault(x, _after(init, known[update][:-1])))
    if not rows.keys() >= {*free_variables([spec.ys[position]])}:
        return None
    return batch([spec.ys[position]], rows, len(path))[0].full(len(path))


def _after(first: Node, rest: Node) -> Node:
    return pg.concatenate([pg.broadcast_to(first, (1, *rest.shape[1:])), rest])


def with_row_scales_outside(terms: Sequence[Node]) -> list[Node]:
    """(r / s)² as r² / s / s, where s is an array, so that the rows of r stay alike."""

    def change(_: Node, node: Node) -> Node:
        if node.op is not pg.square or (ratio := node.inputs[0]).op is not pg.divide:
            return node
        residual, scale = ratio.inputs
        return pg.square(residual) / scale / scale if scale.ndim and not scale.is_constant else node

    return transform(terms, change)


def without_support_checks(term: Node, values: Mapping[Latent, Node]) -> Node:
    """The term without a `log_prob`'s checks that a value is finite, or a latent sums to zero.

    The density itself keeps them. Here they would only hide that the term is a quadratic.
    """
    sums = [x.distribution.support.contains(v) for x, v in values.items() if sums_to_zero(x)]
    (term,) = substitute([term], {x: pg.ones_like(x) for x in sums})

    def is_impossible(x: Node) -> bool:
        if x.op in (SELECT, GUARD):
            return all(map(is_impossible, x.inputs[1:]))
        return (value := known_value(x)) is not None and not (value > -math.inf).any()

    def change(_: Node, node: Node) -> Node:
        if node.op is not SELECT or not is_impossible(node.inputs[2]):
            return node
        condition, inside, _ = node.inputs
        read = set(toposort([inside]))
        checks = [x for x in toposort([condition]) if x.op is pg.isfinite and x.inputs[0] in read]
        (condition,) = substitute([condition], {x: pg.ones_like(x) for x in checks})
        return GUARD(condition, inside, -math.inf)

    return transform([term], change)[0]
