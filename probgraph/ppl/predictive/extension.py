"""One draw of each variable at the new entries, given its value at the fitted ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_length
from probgraph.core.primitives.random import Keys
from probgraph.core.rewrites.dynamic_shapes import resolve_padding
from probgraph.distributions import Distribution
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.derived.loops import reads
from probgraph.distributions.timeseries.base import time_axis, with_length
from probgraph.ppl.labels import dimensions
from probgraph.ppl.predictive.data import intervention_message
from probgraph.ppl.predictive.entries import Places, UnknownError, gather, new_mask
from probgraph.ppl.predictive.fitted import Cause, Counterfactual, Draw
from probgraph.ppl.predictive.formulas import Formulas
from probgraph.ppl.spec import missing
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    Factor,
    Imputed,
    Latent,
    Observed,
    event_rank,
    formulas_of,
    is_outcome,
)


class Extension(Formulas):
    """The variables on the working entries, in the order of declaration.

    A latent keeps its fitted entries, and its new ones are drawn given those. An observed variable
    is replicated where it has a datum, and is drawn given the data elsewhere. What reads it gets
    the data where there are any.

    Args:
        fitted: The fitted entries.
        rng: The source of the draws.
        draw: The posterior.
    """

    def __init__(self, fitted: Counterfactual, rng: Keys, draw: Draw) -> None:
        super().__init__(fitted, rng)
        self._draws = draw
        self._partly_drawn: set[Node] = set()  # the leaves that have drawn entries
        formulas = [node for x in self.new_data.variables for node in formulas_of(x)]
        self._read = set(reads(formulas))
        rules = {Data: self._data, Latent: self._latent, Deterministic: self._deterministic}
        self._simulate_all(rules | {Observed: self._outcome, Imputed: self._imputed})

    def _data(self, x: Data) -> Node:
        is_count = x.node in self._dependence.counts
        if is_count or x.name in self.new_data.given or self._is_changing(x):
            return pg.constant(self.new_data.working_value(x))
        return self._fitted.value(x)

    def _deterministic(self, x: Deterministic) -> Node:
        self(x.node)  # which finds out whether its fitted entries may have changed
        sources = (self._dependence.leaves.get(node) for node in reads([x.node]))
        if self._unchecked.get(x.node) and any(y and is_outcome(y) for y in sources):
            # As for a smoother, which at the fitted steps should see no simulated future.
            value = self._overlay(x.node, self)
        else:
            value = self._operand(x, x.node)
        return resolve_padding([value])[0]

    def _latent(self, x: Latent) -> Node:
        self.treatments[x.name] = self._fitted.treatments.get(x.name, "reused")
        self.parameters[x.name] = set(self._fitted.parameters.get(x.name, ()))
        if not self._is_changing(x):
            return self._fitted.value(x)
        places = self._places(x, x.shape, self._shape_of(x))
        if not (new := new_mask(x.shape, places)).any():
            return self._fitted_entries(x, places)
        self.treatments[x.name] = (
            "drawn" if new.all() or self.treatments[x.name] == "drawn" else "extended"
        )
        self._partly_drawn.add(x.node)
        for factor in variables_of(self.new_data.model, Factor):
            if x.name not in self.new_data.redrawn and x.node in set(reads([factor.node])):
                raise UnknownError(
                    f"It has new entries, and {factor.label} weighs its values, which no draw can "
                    "allow for. Write that term as a distribution, or fit the model again with "
                    "the new entries as gaps."
                )
        prior, support = self._working_distribution(x, places, new.shape)
        return self._draw(
            x, prior, support, None if new.all() else self._fitted_entries(x, places), new
        )

    def _fitted_entries(self, x: Latent, places: Places) -> Node:
        """A latent's fitted entries at these places. If they are reused, only those are read."""
        if x.node in self._fitted.causes:
            return pg.asarray(gather(self._fitted.value(x), places))
        return self._draws(x, places)

    def _imputed(self, x: Imputed) -> Node:
        places, value, gaps = self._known_part(x, self.new_data.working_value(x).shape)
        self.treatments[x.name] = (
            "extended" if gaps.any() else self._fitted.treatments.get(x.name, "reused")
        )
        if not gaps.any():
            return value
        self._partly_drawn.add(x.node)
        return self._draw(
            x, self._working_distribution(x, places, gaps.shape)[0], None, value, gaps
        )

    def _outcome(self, x: Observed) -> Node:
        shape, is_read = self._shape_of(x), x.node in self._read
        if is_read and not self._is_changing(x):  # whether or not it can be replicated
            self.define(x.node, lambda: self._fitted.value(x))
        distribution = self._working_distribution(x, self._places(x, x.shape, shape), shape)[0]
        replicate = self._draw(x, distribution, None, None, np.broadcast_to(True, shape))
        self.treatments[x.name] = "drawn"
        if is_read or event_rank(x):
            return self._condition_on_data(x, distribution, replicate)
        return replicate

    def _condition_on_data(self, x: Observed, distribution: Distribution, replicate: Node) -> Node:
        """The replicate, with the entries that have no datum drawn given the data."""
        places, value, gaps = self._known_part(x, replicate.shape)
        new, is_joint = new_mask(x.shape, places), event_rank(x) > 0
        self._refuse_undetermined(x, new, gaps)
        drawn = replicate
        if is_joint and gaps.any() and not gaps.all():
            drawn = self._draw(x, distribution, None, value, gaps)
        whole = pg.where(gaps, drawn, value)
        old_gaps = gather(np.isnan(x.value), places) & ~new
        dtype = np.result_type(x.node.dtype, replicate.dtype)
        self._values[x.node] = pg.astype(pg.where(gaps & old_gaps, np.nan, whole), dtype)
        if (gaps & new).any():
            self._partly_drawn.add(x.node)
        if is_joint and (new & ~gaps).any():  # a value that is given is not its own prediction
            drawn = pg.where(gaps, drawn, self._draw(x, distribution, None, value, gaps | new))
        whole = pg.astype(pg.where(gaps | new, drawn, value), replicate.dtype)
        if x in self._fitted.simulated:  # what later variables read is the replicate
            self.parameters[x.name] |= self._fitted.parameters[x.name]
            return whole
        unseen = is_joint & (gaps | new | (old_gaps & (x.name not in self.new_data.changed)))
        if unseen.any() and not unseen.all():
            self.treatments[x.name] = "extended"
        return pg.where(unseen, whole, replicate) if unseen.any() else replicate

    def _refuse_undetermined(self, x: Observed, new: np.ndarray, gaps: np.ndarray) -> None:
        is_lost = x in self._fitted.simulated and self._fitted.causes[x.node] is not Cause.REDRAWN
        if is_lost and event_rank(x) and missing.splits_events(x.distribution, new):
            raise UnknownError(
                "Its distribution over the fitted steps has changed, so the data do not show "
                "where its new steps start from. Change only the new steps, through data=."
            )
        # A value of a new case would say something of that case's own latents.
        is_used = x.node in self._statistics.scored or (event_rank(x) and gaps.any())
        if (
            is_used
            and (new & ~gaps).any()
            and not self._partly_drawn.isdisjoint(reads(formulas_of(x)))
        ):
            raise UnknownError(intervention_message(x))

    def _known_part(self, x: Observed, shape: tuple[int, ...]) -> tuple[Places, Node, np.ndarray]:
        """The places of its working entries, their values, and which of them have none."""
        places = self._places(x, x.shape, shape)
        new = new_mask(x.shape, places)
        has_values = x.name in self.new_data.given or isinstance(x, Imputed)
        array = self.new_data.working_value(x) if has_values else np.full(shape, np.nan)
        if new.all():
            return places, pg.constant(array), np.isnan(array)
        old = pg.asarray(gather(self._fitted.value(x), places))
        gaps = np.where(new, np.isnan(array), gather(self._fitted.gaps(x), places))
        return places, pg.where(new, array, old) if new.any() else old, gaps

    def _working_distribution(
        self, x: Latent | Observed, places: Places, shape: tuple[int, ...]
    ) -> tuple[Any, Any]:
        """A variable's distribution and restriction, for a value of this shape."""
        self._require_joined(x)
        restriction = getattr(x, "restriction", None)
        values = {node: self._operand(x, node) for node in nodes_of([x.distribution, restriction])}
        if (axis := time_axis(x.distribution)) is None:
            distribution = replace_nodes(x.distribution, values)
        else:
            distribution = with_length(x.distribution, shape[axis], values)
        batch, event = map(_known_lengths, (distribution.batch_shape, distribution.event_shape))
        dimensions.check_fits(batch, event, shape)
        return self._with_fitted_margin(x, distribution, places), replace_nodes(restriction, values)

    def _with_fitted_margin(self, x: Any, distribution: Distribution, places: Places) -> Any:
        """The distribution, checked so that a larger precision matrix keeps the fitted margin."""
        precision = getattr(unwrap_independent(distribution), "precision_matrix", None)
        if precision is None or places[-1] is None or precision.ndim != 2:
            return distribution
        fitted: Any = unwrap_independent(x.distribution)
        old = self._fitted.of(fitted.precision_matrix)
        covariances = pg.linalg.inv(precision), pg.linalg.inv(old)
        checked = self._if_unchanged(precision, *covariances, [places[-1]] * 2)
        return replace_nodes(distribution, {precision: checked})

    def _shape_of(self, x: Latent | Observed) -> tuple[int, ...]:
        """The working shape: each axis follows its space, declared length or distribution."""
        declared = getattr(x, "lengths", None) or x.shape
        natural = (None,) * len(x.shape) + x.distribution.batch_shape + x.distribution.event_shape
        shape: list[Any] = []
        natural = natural[len(natural) - len(x.shape) :]
        for space, old, *lengths in zip(self._dependence.axes(x), x.shape, declared, natural):
            if not self._layout.is_derived(space):
                shape.append(old if space is None else self._layout.length(space))
                continue
            found = _known_lengths([self(n) for n in lengths if isinstance(n, Node)])
            shape.append(next((n for n in found if n != 1 or old == 1), old))
        return tuple(shape)


def _known_lengths(lengths: Any) -> tuple[Any, ...]:
    return tuple(known_length(n) if isinstance(n, Node) else n for n in lengths)
