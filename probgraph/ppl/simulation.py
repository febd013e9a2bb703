"""One pass through a model in the order of declaration, drawing whatever is not given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import free_variables, known_length, substitute
from probgraph.core.leaves import SharedVariable
from probgraph.core.node import Node, toposort
from probgraph.core.ops.noise import Keys, KeyState
from probgraph.core.rewrites.padding import resolve_padding
from probgraph.distributions import Distribution, overflow
from probgraph.distributions.derived.histories import reads
from probgraph.distributions.holders import mapped, nodes_of
from probgraph.ppl import checks, dimensions, missing, restricted
from probgraph.ppl.ledger import bind, gap_latents, simulation_forms, variables_of
from probgraph.ppl.setting import Setting, gaps_among, gathered
from probgraph.ppl.variables import Data, Deterministic, Imputed, Latent, Observed, Variable


class Simulation:
    """The graph of one draw of every variable.

    Args:
        setting: The data and labels.
        rng: The source of the draws.
        fitted: Each latent's value in one posterior draw, by name. None draws from the prior.

    Attributes:
        values: The node of each variable, by name.
        reused: The latents and imputed predictors of which nothing is drawn.
        extended: The variables whose new entries are drawn given the old ones.
        drawn: The variables that are drawn afresh.
    """

    def __init__(self, setting: Setting, rng: Keys, fitted: Mapping[str, Node] | None) -> None:
        self._setting, self._model, self._rng, self._fitted = setting, setting.model, rng, fitted
        self._new = {
            x.node: pg.constant(setting.data[x.name]) for x in variables_of(self._model, Data)
        }
        self._forms = dict(simulation_forms(self._model))
        # What the posterior was not conditioned on. Whatever follows from these is drawn afresh.
        self._stale = {x.node for x in setting.changed}
        self.values: dict[str, Node] = {}
        self.reused: list[str] = []
        self.extended: list[str] = []
        self.drawn: list[str] = []
        self._given: dict[str, set[Node]] = {}  # the parameters of each variable's distribution
        gaps = gap_latents(self._model)
        for x in variables_of(self._model, Latent, Observed, Deterministic):
            if x not in gaps:
                with checks.about(x.label):
                    self.values[x.name] = self._value_of(setting.prepared(x))
                if not isinstance(x, Deterministic):
                    self._new[x.node] = self.values[x.name]
                if isinstance(x, Observed) and x.gaps is not None:
                    # Its length is read from the data, into which the gaps were put.
                    self._new[x.node.inputs[0]] = self.values[x.name]

    def in_floats(self, name: str) -> Node:
        """A variable's value, in which a count that overflows is a float and not an error."""
        value = self.values[name]
        return overflow.as_float_draw(value, self._given[name]) if name in self._given else value

    def _value_of(self, x: Variable) -> Node:
        if not isinstance(x, Latent | Observed):
            (value,) = resolve_padding(self._bind([x.node]))
            self._setting.settle(x, value.shape)
            return value
        distribution = self._bound(x.distribution)
        checks.require_valid_parameters(distribution, list)
        shape = self._shape_of(x, distribution)
        if isinstance(x, Latent):
            value = self._latent(x, distribution, shape)
        elif isinstance(x, Imputed) and self._fitted is not None:
            value = self._imputed(x, distribution, self._fitted)
        else:
            value = self._observed(x, distribution, shape)
        self._given[x.name] = given = set(nodes_of(distribution))
        return overflow.with_owner(value, x.label, given)

    def _latent(self, x: Latent, prior: Distribution, shape: tuple[int, ...]) -> Node:
        prior, support = restricted.narrowed(prior, self._bound(x.restriction))
        places = self._setting.places(x, shape)
        gaps = gaps_among(places)
        if self._fitted is None or self._is_stale(x, shape) or (gaps.size and gaps.all()):
            self.drawn.append(x.name)
            if not gaps.all():  # if all are new, so are the entries that follow from them
                self._stale.add(x.node)
            return pg.astype(restricted.draw(prior, support, self._rng, shape), x.node.dtype)
        (self.extended if gaps.any() else self.reused).append(x.name)
        if gaps.any() and support is not None:
            raise NotImplementedError(f"It must be {support}, so it cannot take new entries.")
        old = pg.asarray(gathered(self._fitted[x.name], places))
        return pg.astype(missing.filled(prior, self._rng, old, gaps), x.node.dtype)

    def _imputed(self, x: Imputed, distribution: Distribution, fitted: Mapping[str, Node]) -> Node:
        """A predictor's values. Fitted gaps keep their posterior, and others are drawn."""
        array = self._setting.data[x.name]
        value, gaps = pg.constant(array), np.isnan(array)
        places = self._setting.places(x, array.shape)
        if x.gaps and not self._setting.has_other_rows(x) and not self._is_stale(x, array.shape):
            value = pg.where(gaps, gathered(missing.with_fitted_gaps(x, fitted), places), value)
            gaps &= gaps_among(places)
        elif (gaps & ~gaps_among(places)).any():  # later latents were fitted to other values there
            self._stale.add(x.node)
        (self.extended if gaps.any() else self.reused).append(x.name)
        return missing.filled(distribution, self._rng, value, gaps)

    def _observed(self, x: Observed, distribution: Distribution, shape: tuple[int, ...]) -> Node:
        """A replicate, but for the entries that have no datum, which are drawn given the data."""
        replicate = restricted.draw(distribution, None, self._rng, shape)
        is_given = x.name in self._setting.given
        if (
            self._fitted is None
            or missing.has_independent_entries(distribution)
            or (not is_given and self._is_stale(x, shape))
        ):
            self.drawn.append(x.name)
            return replicate
        if is_given:
            value = pg.constant(self._setting.given[x.name])
            unseen = gaps = np.isnan(self._setting.given[x.name])
        else:
            places = self._setting.places(x, shape)
            unseen = gaps = gaps_among(places) | gathered(np.isnan(x.value), places)
            if x.gaps is not None:
                gaps = gaps_among(places)
            value = pg.asarray(gathered(missing.with_fitted_gaps(x, self._fitted), places))
        if unseen.all() or not unseen.any():
            self.drawn.append(x.name)
            return replicate
        self.extended.append(x.name)
        whole = missing.filled(distribution, self._rng, value, gaps)
        return pg.where(unseen, pg.astype(whole, replicate.dtype), replicate)

    def _is_stale(self, x: Latent | Observed, shape: tuple[int, ...]) -> bool:
        """Whether its old entries belong to other data than its new ones do."""
        restriction = getattr(x, "restriction", None)
        parameters = [*nodes_of(x.distribution), *nodes_of(restriction)]
        if x.name in self._setting.redrawn or not self._stale.isdisjoint(reads(parameters)):
            return True
        # Rows with no labels keep their places only while the data that count them do.
        resized = {
            dim for dim, m, n in zip(x.dims, x.shape, shape) if m != n
        } - self._setting.labelled
        sizes = [n for n in getattr(x, "lengths", ()) if isinstance(n, Node)]
        sources = set(free_variables([*sizes, *parameters]))
        return bool(resized) and any(
            sources.intersection(free_variables([data.node])) or (resized - {None}) & set(data.dims)
            for data in self._setting.changed
            if not self._setting.keeps_its_rows(data)
        )

    def _shape_of(self, x: Latent | Observed, distribution: Distribution) -> tuple[int, ...]:
        batch, event = map(_static, (distribution.batch_shape, distribution.event_shape))
        if (known := (self._setting.given | self._setting.data).get(x.name)) is not None:
            shape = known.shape
        else:
            before = x.distribution.batch_shape + x.distribution.event_shape
            before = _static(bind(self._model, [pg.asarray(n) for n in before]))
            natural = dict(zip(range(-len(before), 0), zip(before, batch + event)))
            shape = tuple(self._length(x, axis, natural) for axis in range(-len(x.shape), 0))
        self._setting.settle(x, shape)
        dimensions.check_fits(batch, event, shape)
        return shape

    def _length(self, x: Variable, axis: int, natural: Mapping[int, tuple[int, int]]) -> int:
        """An axis follows its labels, its declared length or its distribution, in that order."""
        dim, old, declared = x.dims[axis], x.shape[axis], getattr(x, "lengths", x.shape)[axis]
        if dim is not None and dim in self._setting.coords:
            return len(self._setting.coords[dim])
        if isinstance(declared, Node):
            return _static(self._bind([declared]))[0]
        before, now = natural.get(axis, (None, old))
        return now if before == old else old

    def _bind(self, nodes: Sequence[Node]) -> list[Node]:
        bound = _remembering(_remembering(nodes, self._forms), self._new)
        shared = [
            x
            for x in free_variables(bound)
            if isinstance(x, SharedVariable) and not isinstance(x.op, KeyState)
        ]
        return substitute(bound, {x: pg.constant(x.get_value()) for x in shared})

    def _bound(self, holder: Any) -> Any:
        """A distribution or a constraint, on this draw's values."""
        nodes = nodes_of(holder)
        return mapped(holder, Node, dict(zip(nodes, self._bind(nodes))).__getitem__)


def _remembering(nodes: Sequence[Node], known: dict[Node, Node]) -> list[Node]:
    """`substitute`, which adds what it rebuilds to `known`.

    A loop gets a new body each time that its shapes are settled, so without this every variable
    that reads it would compile and run a copy of its own.
    """
    inner = [x for x in toposort(nodes, stop=known.__contains__) if x.inputs]
    known.update(zip(inner, substitute(inner, known)))
    return [known.get(x, x) for x in nodes]


def _static(lengths: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(known_length(n) if isinstance(n, Node) else n for n in lengths)
