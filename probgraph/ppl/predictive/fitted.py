"""The fitted entries in one posterior draw: as they were, and under other values."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import rebuild, substitute
from probgraph.core.primitives.random import Keys
from probgraph.core.rewrites.dynamic_shapes import resolve_padding
from probgraph.distributions import Distribution
from probgraph.distributions.base.tree import nodes_of, tree_map
from probgraph.distributions.counterfactual import transport
from probgraph.distributions.derived.loops import reads
from probgraph.distributions.numerics import precision
from probgraph.ppl import checks
from probgraph.ppl.predictive.data import PredictionData
from probgraph.ppl.predictive.entries import Places, UnknownError
from probgraph.ppl.predictive.spaces import Space
from probgraph.ppl.spec import missing, restricted
from probgraph.ppl.spec.model_spec import gap_latents, leaf_of, spec_of
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    Imputed,
    Latent,
    Observed,
    Variable,
    event_rank,
    formulas_of,
)

# A latent's entries at some places, or all of them, in one posterior draw.
Draw = Callable[[Latent, Places], Node]

_REFUSALS = ValueError, TypeError, IndexError, NotImplementedError


class Evaluator:
    """A value for each node of a model's graph, built as it is asked for.

    An error is kept in place of a value, and raised only if that value is used. So a deterministic
    that needs an absent column, say, does not stand in the way of the rest.
    """

    def __init__(self) -> None:
        self._values: dict[Any, Node | Exception] = {}

    def __call__(self, node: Node) -> Node:
        for x in toposort([node], stop=lambda x: x.is_constant or x in self._values):
            if not (x.is_constant or x in self._values):
                self.define(x, functools.partial(self._compute, x))
        return node if node.is_constant else self.value(node)

    def define(self, key: Node | Variable, compute: Callable[[], Node]) -> None:
        """Keep the result of `compute`, or the error that it raises."""
        try:
            self._values[key] = compute()
        except _REFUSALS as error:
            self._values[key] = error

    def has(self, key: Node | Variable) -> bool:
        return isinstance(self._values[key], Node)

    def value(self, key: Node | Variable) -> Node:
        if isinstance(value := self._values[key], Exception):
            raise copy.copy(value)  # since each reader adds its own name to the message
        return value

    def of_tree(self, tree: Any) -> Any:
        """A distribution or a constraint, with these values for its nodes."""
        return tree_map(tree, Node, self)

    def _compute(self, node: Node) -> Node:
        return rebuild(node, [self(x) for x in node.inputs])


class Simulation(Evaluator):
    """An evaluator that also gives variables their values, some of them by drawing.

    Attributes:
        treatments: For each latent and outcome: "reused", "extended", "drawn" or "moved".
        parameters: The nodes in each variable's distribution, by name.
    """

    def __init__(self, new_data: PredictionData, rng: Keys) -> None:
        super().__init__()
        self.new_data, self._rng = new_data, rng
        self._label = ""  # names the variable at hand, for messages
        self.treatments: dict[str, str] = {}
        self.parameters: dict[str, set[Node]] = {}

    def in_floats(self, x: Variable) -> Node:
        """A variable's value, in which a count that overflows is a float and not an error."""
        given = self.parameters.get(x.name)
        return self.value(x) if given is None else precision.as_float_draw(self.value(x), given)

    def _simulate_all(self, rules: Mapping[type, Any]) -> None:
        """Give each variable in turn its value, by the rule for its kind."""

        def compute(x: Variable) -> Node:
            with checks.about(x.label):
                return rules[Data if isinstance(x, Data) else type(x)](x)

        for x in self.new_data.variables:
            self._label = x.label
            self.define(x, functools.partial(compute, x))
            if not isinstance(x, Deterministic):
                self._values.setdefault(x.node, self._values[x])
            if isinstance(x, Observed) and x.gaps is not None:  # its length is read from its leaf
                self._values[x.node.inputs[0]] = self._values[x.node]

    def _draw(
        self, x: Latent | Observed, distribution: Distribution, support: Any, value: Any, gaps: Any
    ) -> Node:
        """`value`, with its `gaps` drawn given its other entries."""
        checks.require_valid_parameters(distribution, list)
        distribution, support = restricted.truncate_to_support(distribution, support)
        if gaps.all():
            value = restricted.draw(distribution, support, self._rng, gaps.shape)
        elif support is not None:
            raise NotImplementedError(f"It must be {support}, so it cannot take new entries.")
        else:
            value = missing.fill_gaps(distribution, self._rng, pg.asarray(value), gaps)
        given = self.parameters.setdefault(x.name, set())
        given.update(nodes_of(distribution))
        value = pg.astype(value, x.node.dtype) if isinstance(x, Latent) else value
        return precision.with_owner(value, x.label, given)


class Cause(enum.IntEnum):
    """Why a variable is not as it was fitted. If several apply, the one listed last counts."""

    SET = enum.auto()  # by `do`
    DATA = enum.auto()  # by a new value in `data=`
    REDRAWN = enum.auto()


class Counterfactual(Simulation):
    """The fitted entries, once data have other values and some variables are set or redrawn.

    Args:
        new_data: The other values, and the latents to redraw.
        rng: The source of the draws.
        draw: The posterior. With None, everything is drawn from the prior.
        before: The variables that `do` has set since the fit, as they were fitted.

    Attributes:
        causes: The cause for each leaf that is not as it was fitted.
        changed_rows: The families across which statistics must not see the changes.
        simulated: The observed variables whose data no longer apply, and which are drawn.
    """

    def __init__(
        self, new_data: PredictionData, rng: Keys, draw: Draw | None, before: Mapping[str, Variable]
    ) -> None:
        super().__init__(new_data, rng)
        self._fit, self._draws, self._before = Evaluator(), draw, before
        self._bindings = spec_of(new_data.model).data
        self.causes: dict[Node, Cause] = {}
        self.simulated: set[Variable] = set()
        self._formulas: Mapping[Node, Node] = {}
        if draw is not None:
            self._read_fit(draw)
        rules = {Data: self._data, Latent: self._latent, Deterministic: self._deterministic}
        self._simulate_all(rules | {Observed: self._observed, Imputed: self._imputed})
        known = [x for x in new_data.variables if not isinstance(x, Latent)]
        arrays = [x.node for x in known if x.node in self.causes or x.name in new_data.changed]
        self.changed_rows = set[Space]().union(*map(new_data.dependence.row_families, arrays))

    def of(self, node: Node) -> Node:
        """The value of a node, in which statistics of the data are as they were fitted."""
        return self(self._formulas.get(node, node))

    def of_tree(self, tree: Any) -> Any:
        return tree_map(tree, Node, self.of)

    def gaps(self, x: Observed) -> np.ndarray:
        """The entries of an observed variable that have no value here."""
        gaps = np.isnan(self.new_data.changed.get(x.name, x.value))
        if x.node in self.causes and not isinstance(x, Imputed):
            return np.zeros_like(gaps)
        return gaps if x.gaps is None else gaps & ~np.isnan(x.value)

    def _read_fit(self, draw: Draw) -> None:
        new_data = self.new_data
        for x in [*gap_latents(new_data.model), *new_data.dependence.leaves.values()]:
            as_fitted = self._before.get(x.name, x)
            self._fit.define(x.node, functools.partial(self._fitted_value, as_fitted, draw))
        for x in gap_latents(new_data.model):
            self.define(x.node, functools.partial(self._fit, x.node))
        if new_data.changed or new_data.redrawn or self._before:
            self._fix_statistics()

    def _fix_statistics(self) -> None:
        """Let statistics read the fitted arrays, and the fitted latents of the rows that change."""
        new_data, dependence = self.new_data, self.new_data.dependence
        names = {*new_data.changed, *self._before}
        changed = [x for x in new_data.variables if x.name in names]
        rows = set[Space]().union(*(dependence.row_families(x.node) for x in changed))
        held = {
            x.node: self._fit(x.node)
            for x in dependence.leaves.values()
            if not isinstance(x, Latent) or (rows & dependence.families(x) and not new_data.redrawn)
        }
        self._formulas = dependence.with_fitted_statistics(held)
        for x in [] if new_data.redrawn else changed:
            if dependence.is_in_covariance(x.node, self._formulas):
                raise UnknownError(
                    f"The covariance of the rows reads {x.name!r}, as in a Gaussian process, so a "
                    "fitted row cannot take another value of it. Give the other values as new "
                    "rows, in data= and under other labels."
                )

    def _fitted_value(self, x: Any, draw: Draw) -> Node:
        if isinstance(x, Latent):
            return draw(x, ())
        leaf = leaf_of(x)
        values = {leaf: pg.constant(x.value) if x.name in self._before else self._bindings[leaf]}
        if getattr(x, "gaps", None):
            values[x.gaps.node] = draw(x.gaps, ())
        return substitute([x.node], values)[0]

    def _cause(self, x: Variable) -> Cause | None:
        """Why a variable's distribution is not as it was fitted, or None if it is."""
        if self._draws is None or x.name in self.new_data.redrawn:
            return Cause.REDRAWN
        if not self.causes:
            return None
        formulas = [self._formulas.get(node, node) for node in formulas_of(x)]
        return max((self.causes[y] for y in reads(formulas) if y in self.causes), default=None)

    def _data(self, x: Data) -> Node:
        if x.name in self.new_data.changed:
            self.causes[x.node] = Cause.DATA
            return pg.constant(self.new_data.changed[x.name])
        if x.name in self._before:
            self.causes[x.node] = Cause.SET
        return self._bindings[x.node]

    def _deterministic(self, x: Deterministic) -> Node:
        return resolve_padding([self.of(x.node)])[0]

    def _latent(self, x: Latent) -> Node:
        if (cause := self._cause(x)) is None:
            return self._fit(x.node)
        self.causes[x.node] = cause
        if cause is Cause.DATA:
            names = ", ".join(self.new_data.changed)
            raise UnknownError(
                f"Its prior reads data that now have other values ({names}), so its fitted draws "
                f"do not apply. To draw it afresh, pass redraw={x.name!r}. To move them along, set "
                "the data with pg.do."
            )
        if cause is Cause.SET:
            return self._transport(x)
        prior, support = self.of_tree((x.distribution, x.restriction))
        gaps = np.broadcast_to(self.new_data.redrawn.get(x.name, True), x.shape)
        self.treatments[x.name] = "drawn" if gaps.all() else "extended"
        return self._draw(x, prior, support, None if gaps.all() else self._fit(x.node), gaps)

    def _transport(self, x: Latent | Imputed) -> Node:
        """The value that the same noise gives under its new prior."""
        self.treatments[x.name] = "moved"
        prior = x.distribution, getattr(x, "restriction", None)
        (old, _), (new, rest) = (
            restricted.truncate_to_support(*y.of_tree(prior)) for y in (self._fit, self)
        )
        try:
            if rest is not None:
                raise NotImplementedError(f"It must stay {rest}.")
            return transport(self._fit(x.node), old, new)
        except NotImplementedError as error:
            remedy = f" To draw it afresh, pass redraw={x.name!r}." * isinstance(x, Latent)
            raise UnknownError(
                f"It depends on what is set, and cannot be moved along. {error}{remedy}"
            ) from None

    def _imputed(self, x: Imputed) -> Node:
        if self._draws is None:
            return self._observed(x)
        if x.name in self.new_data.changed:
            self.causes[x.node] = Cause.DATA
        elif self._cause(x) is Cause.SET:
            self.causes[x.node] = Cause.SET
            return self._transport(x)
        if x.gaps is None or self._cause(x) is not Cause.REDRAWN:
            return self._given_value(x)
        self.causes[x.node], self.treatments[x.name] = Cause.REDRAWN, "extended"
        array = self.new_data.changed.get(x.name, x.value)
        return self._draw(x, self.of_tree(x.distribution), None, array, np.isnan(array))

    def _observed(self, x: Observed) -> Node:
        if x.name in self.new_data.changed or (cause := self._cause(x)) is None:
            return self._given_value(x)
        self.causes[x.node] = cause
        if event_rank(x) and cause is not Cause.REDRAWN:
            # A series goes on from where it would have been. If that is unknown, it cannot go on.
            with contextlib.suppress(NotImplementedError):
                old, gaps = self._fit.of_tree(x.distribution), np.isnan(x.value) & (x.gaps is None)
                whole = missing.fill_gaps(old, self._rng, self._fit(x.node), gaps)
                return transport(whole, old, self.of_tree(x.distribution))
        self.simulated.add(x)
        return self._draw(
            x, self.of_tree(x.distribution), None, None, np.broadcast_to(True, x.shape)
        )

    def _given_value(self, x: Observed) -> Node:
        """Its data, new or as fitted, with the posterior draw in the gaps that were latent."""
        if (array := self.new_data.changed.get(x.name)) is None:
            return self._fit(x.node)
        return pg.where(np.isnan(array) & np.isnan(x.value), self._fit(x.node), array)
