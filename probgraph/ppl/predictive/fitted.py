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

    An error is kept in place of a value, and raised only if that value is used. So what cannot be
    had, such as a deterministic that needs an absent column, does not stand in the way of the rest.
    """

    def __init__(self) -> None:
        self._known: dict[Any, Node | Exception] = {}

    def __call__(self, node: Node) -> Node:
        for x in toposort([node], stop=lambda x: x.is_constant or x in self._known):
            if not (x.is_constant or x in self._known):
                self.define(x, functools.partial(self._computed, x))
        return node if node.is_constant else self.value(node)

    def define(self, key: Node | Variable, compute: Callable[[], Node]) -> None:
        try:
            self._known[key] = compute()
        except _REFUSALS as error:
            self._known[key] = error

    def has(self, key: Node | Variable) -> bool:
        return isinstance(self._known[key], Node)

    def value(self, key: Node | Variable) -> Node:
        if isinstance(value := self._known[key], Exception):
            raise copy.copy(value)  # since each reader adds its own name to the message
        return value

    def bound(self, holder: Any) -> Any:
        """A distribution or a constraint, on this world's values."""
        return tree_map(holder, Node, self)

    def _computed(self, node: Node) -> Node:
        return rebuild(node, [self(x) for x in node.inputs])


class Simulation(Evaluator):
    """A world in which variables are drawn.

    Attributes:
        ways: How each latent and observed variable got its value, by name.
    """

    def __init__(self, setting: PredictionData, rng: Keys) -> None:
        super().__init__()
        self.setting, self._rng = setting, rng
        self._label = ""  # that of the variable that is being declared
        self.ways: dict[str, str] = {}
        self.parameters: dict[str, set[Node]] = {}  # those of each variable's distribution

    def in_floats(self, x: Variable) -> Node:
        """A variable's value, in which a count that overflows is a float and not an error."""
        given = self.parameters.get(x.name)
        return self.value(x) if given is None else precision.as_float_draw(self.value(x), given)

    def _declare_all(self, rules: Mapping[type, Any]) -> None:
        """Give each variable in turn its value, by the rule for its kind."""

        def compute(x: Variable) -> Node:
            with checks.about(x.label):
                return rules[Data if isinstance(x, Data) else type(x)](x)

        for x in self.setting.variables:
            self._label = x.label
            self.define(x, functools.partial(compute, x))
            if not isinstance(x, Deterministic):
                self._known.setdefault(x.node, self._known[x])
            if isinstance(x, Observed) and x.gaps is not None:  # its length is read from its leaf
                self._known[x.node.inputs[0]] = self._known[x.node]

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
    """Why a variable is not as it was fitted. Of several, the last here counts."""

    SET = enum.auto()
    DATA = enum.auto()
    REDRAWN = enum.auto()


class Counterfactual(Simulation):
    """The fitted entries, once data have other values and some variables are set or redrawn.

    Args:
        setting: The other values, and the latents to redraw.
        rng: The source of the draws.
        draw: The posterior. With None, everything is drawn from the prior.
        before: The variables that `do` has set since the fit, as they were fitted.

    Attributes:
        causes: The cause for each leaf that is not as it was fitted.
        changed_rows: The families across which statistics must not see the changes.
        simulated: The observed variables whose data no longer apply, and which are drawn.
    """

    def __init__(
        self, setting: PredictionData, rng: Keys, draw: Draw | None, before: Mapping[str, Variable]
    ) -> None:
        super().__init__(setting, rng)
        self._fit, self._draws, self._before = Evaluator(), draw, before
        self._bindings = spec_of(setting.model).data
        self.causes: dict[Node, Cause] = {}
        self.simulated: set[Variable] = set()
        self._formulas: Mapping[Node, Node] = {}
        if draw is not None:
            self._read_fit(draw)
        rules = {Data: self._data, Latent: self._latent, Deterministic: self._deterministic}
        self._declare_all(rules | {Observed: self._observed, Imputed: self._imputed})
        changed = [
            x for x in setting.variables if x.node in self.causes or x.name in setting.changed
        ]
        arrays = [x.node for x in changed if not isinstance(x, Latent)]
        self.changed_rows = set[Space]().union(*map(setting.dependence.row_families, arrays))

    def of(self, node: Node) -> Node:
        """The value of a node, in which statistics of the data are as they were fitted."""
        return self(self._formulas.get(node, node))

    def bound(self, holder: Any) -> Any:
        return tree_map(holder, Node, self.of)

    def gaps(self, x: Observed) -> np.ndarray:
        """The entries of an observed variable that have no value here."""
        gaps = np.isnan(self.setting.changed.get(x.name, x.value))
        if x.node in self.causes and not isinstance(x, Imputed):
            return np.zeros_like(gaps)
        return gaps if x.gaps is None else gaps & ~np.isnan(x.value)

    def _read_fit(self, draw: Draw) -> None:
        setting = self.setting
        for x in [*gap_latents(setting.model), *setting.dependence.leaves.values()]:
            self._fit.define(
                x.node, functools.partial(self._fitted, self._before.get(x.name, x), draw)
            )
        for x in gap_latents(setting.model):
            self.define(x.node, functools.partial(self._fit, x.node))
        if setting.changed or setting.redrawn or self._before:
            self._hold_statistics()

    def _hold_statistics(self) -> None:
        """Let statistics read the fitted arrays, and the fitted latents of the rows that change."""
        setting, dependence = self.setting, self.setting.dependence
        changed = [
            x for x in setting.variables if x.name in setting.changed or x.name in self._before
        ]
        rows = set[Space]().union(*(dependence.row_families(x.node) for x in changed))
        held = {
            x.node: self._fit(x.node)
            for x in dependence.leaves.values()
            if not isinstance(x, Latent) or (rows & dependence.families(x) and not setting.redrawn)
        }
        self._formulas = dependence.with_fitted_statistics(held)
        for x in [] if setting.redrawn else changed:
            if dependence.is_in_covariance(x.node, self._formulas):
                raise UnknownError(
                    f"The covariance of the rows reads {x.name!r}, as in a Gaussian process, so a "
                    "fitted row cannot take another value of it. Give the other values as new "
                    "rows, in data= and under other labels."
                )

    def _fitted(self, x: Any, draw: Draw) -> Node:
        if isinstance(x, Latent):
            return draw(x, ())
        leaf = leaf_of(x)
        values = {leaf: pg.constant(x.value) if x.name in self._before else self._bindings[leaf]}
        if getattr(x, "gaps", None):
            values[x.gaps.node] = draw(x.gaps, ())
        return substitute([x.node], values)[0]

    def _cause(self, x: Variable) -> Cause | None:
        if self._draws is None or x.name in self.setting.redrawn:
            return Cause.REDRAWN
        formulas = (
            [self._formulas.get(node, node) for node in formulas_of(x)] if self.causes else []
        )
        return max((self.causes[y] for y in reads(formulas) if y in self.causes), default=None)

    def _data(self, x: Data) -> Node:
        if x.name in self.setting.changed:
            self.causes[x.node] = Cause.DATA
            return pg.constant(self.setting.changed[x.name])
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
            names = ", ".join(self.setting.changed)
            raise UnknownError(
                f"Its prior reads data that now have other values ({names}), so its fitted draws "
                f"do not apply. To draw it afresh, pass redraw={x.name!r}. To move them along, set "
                "the data with pg.do."
            )
        if cause is Cause.SET:
            return self._moved(x)
        prior, support = self.bound((x.distribution, x.restriction))
        gaps = np.broadcast_to(self.setting.redrawn.get(x.name, True), x.shape)
        self.ways[x.name] = "drawn" if gaps.all() else "extended"
        return self._draw(x, prior, support, None if gaps.all() else self._fit(x.node), gaps)

    def _moved(self, x: Latent | Imputed) -> Node:
        """The value that the same noise gives under its new prior."""
        self.ways[x.name] = "moved"
        prior = x.distribution, getattr(x, "restriction", None)
        (old, _), (new, rest) = (
            restricted.truncate_to_support(*y.bound(prior)) for y in (self._fit, self)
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
        if x.name in self.setting.changed:
            self.causes[x.node] = Cause.DATA
        elif self._cause(x) is Cause.SET:
            self.causes[x.node] = Cause.SET
            return self._moved(x)
        if x.gaps is None or self._cause(x) is not Cause.REDRAWN:
            return self._given(x)
        self.causes[x.node], self.ways[x.name] = Cause.REDRAWN, "extended"
        array = self.setting.changed.get(x.name, x.value)
        return self._draw(x, self.bound(x.distribution), None, array, np.isnan(array))

    def _observed(self, x: Observed) -> Node:
        if x.name in self.setting.changed or (cause := self._cause(x)) is None:
            return self._given(x)
        self.causes[x.node] = cause
        if event_rank(x) and cause is not Cause.REDRAWN:
            # A series goes on from where it would have been. If that is unknown, it cannot go on.
            with contextlib.suppress(NotImplementedError):
                old, gaps = self._fit.bound(x.distribution), np.isnan(x.value) & (x.gaps is None)
                whole = missing.fill_gaps(old, self._rng, self._fit(x.node), gaps)
                return transport(whole, old, self.bound(x.distribution))
        self.simulated.add(x)
        return self._draw(x, self.bound(x.distribution), None, None, np.broadcast_to(True, x.shape))

    def _given(self, x: Observed) -> Node:
        """Its data, new or as fitted, with the posterior draw in the gaps that were latent."""
        if (array := self.setting.changed.get(x.name)) is None:
            return self._fit(x.node)
        return pg.where(np.isnan(array) & np.isnan(x.value), self._fit(x.node), array)
