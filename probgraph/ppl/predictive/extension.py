"""One draw of each variable at the new entries, given its value at the fitted ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import known_length
from probgraph.core.node import Node
from probgraph.core.ops.noise import Keys
from probgraph.core.rewrites.padding import resolve_padding
from probgraph.distributions import Distribution
from probgraph.distributions.combinators.independent import finest
from probgraph.distributions.derived.histories import reads
from probgraph.distributions.holders import nodes_of, rebuilt
from probgraph.distributions.lengths import time_axis, with_length
from probgraph.ppl import dimensions, missing
from probgraph.ppl.ledger import variables_of
from probgraph.ppl.predictive.entries import Places, UnknownError, gathered, new_among
from probgraph.ppl.predictive.formulas import Formulas
from probgraph.ppl.predictive.setting import set_by_do
from probgraph.ppl.predictive.worlds import Cause, Counterfactual, Draw
from probgraph.ppl.variables import (
    Data,
    Deterministic,
    Factor,
    Imputed,
    Latent,
    Observed,
    Variable,
    event_rank,
    formulas_of,
    is_outcome,
)


class Extension(Formulas):
    """The variables on the working entries, in the order of declaration.

    A latent keeps its fitted entries, and its new ones are drawn given those. An observed variable
    is replicated where it has a datum, and is drawn given the data elsewhere. What reads it gets the
    data where there are any.

    Args:
        fitted: The fitted entries.
        rng: The source of the draws.
        draw: The posterior.
    """

    def __init__(self, fitted: Counterfactual, rng: Keys, draw: Draw) -> None:
        super().__init__(fitted, rng)
        self._draws = draw
        self._unknown: set[Node] = set()  # the leaves that have drawn entries
        formulas = [node for x in self.setting.variables for node in formulas_of(x)]
        self._read = set(reads(formulas))
        kinds = {Latent: self._latent, Observed: self._outcome, Imputed: self._imputed}
        for x in self.setting.variables:
            self._label = x.label
            other = self._data if isinstance(x, Data) else self._deterministic
            self._declare(x, kinds.get(type(x), other))  # type: ignore[arg-type]

    def _is_changing(self, x: Variable) -> bool:
        return not self._changing.isdisjoint(self._dependence.families(x))

    def _data(self, x: Data) -> Node:
        if (
            x.name in self.setting.given
            or self._is_changing(x)
            or x.node in self._dependence.counts
        ):
            return pg.constant(self.setting.working_value(x))
        return self._fitted.value(x)

    def _deterministic(self, x: Deterministic) -> Node:
        self(x.node)
        sources = (self._dependence.leaves.get(node) for node in reads([x.node]))
        if self._suspect.get(x.node) and any(y and is_outcome(y) for y in sources):
            # As for a smoother, which at the fitted steps should see no simulated future.
            value = self.overlaid(x.node, lambda: self(x.node))
        else:
            value = self.operand(x, x.node)
        return resolve_padding([value])[0]

    def _latent(self, x: Latent) -> Node:
        self.ways[x.name] = self._fitted.ways.get(x.name, "reused")
        self.parameters[x.name] = set(self._fitted.parameters.get(x.name, ()))
        if not self._is_changing(x):
            return self._fitted.value(x)
        places = self.setting.places(x, x.shape, self._shape_of(x))
        if not (new := new_among(x.shape, places)).any():
            return self._old(x, places)
        self.ways[x.name] = "drawn" if new.all() or self.ways[x.name] == "drawn" else "extended"
        self._unknown.add(x.node)
        for factor in variables_of(self.setting.model, Factor):
            if x.name not in self.setting.redrawn and x.node in set(reads([factor.node])):
                raise UnknownError(
                    f"It has new entries, and {factor.label} weighs its values, which no draw can "
                    "allow for. Write that term as a distribution, or fit the model again with "
                    "the new entries as gaps."
                )
        prior, support = self._bound(x, places, new.shape)
        return self._draw(x, prior, support, None if new.all() else self._old(x, places), new)

    def _old(self, x: Latent, places: Places) -> Node:
        """The fitted entries at these places. If they are as fitted, no others are even read."""
        if x.node in self._fitted.causes:
            return pg.asarray(gathered(self._fitted.value(x), places))
        return self._draws(x, places)

    def _imputed(self, x: Imputed) -> Node:
        places, value, gaps = self._known_part(x, self.setting.working_value(x).shape)
        self.ways[x.name] = "extended" if gaps.any() else self._fitted.ways.get(x.name, "reused")
        if not gaps.any():
            return value
        self._unknown.add(x.node)
        return self._draw(x, self._bound(x, places, gaps.shape)[0], None, value, gaps)

    def _outcome(self, x: Observed) -> Node:
        shape, is_read = self._shape_of(x), x.node in self._read
        self.ways[x.name] = "drawn"
        places = self.setting.places(x, x.shape, shape)
        if is_read and not self._is_changing(x):
            self.define(x.node, lambda: self._fitted.value(x))
        distribution = self._bound(x, places, shape)[0]
        replicate = self._draw(x, distribution, None, None, np.broadcast_to(True, shape))
        if not (is_read or event_rank(x)):
            return replicate
        _, value, gaps = self._known_part(x, shape)
        new = new_among(x.shape, places)
        self._refuse_unclear(x, new, gaps)
        forecast = whole = replicate
        if event_rank(x) and gaps.any():
            forecast = whole = self._draw(x, distribution, None, value, gaps)
        if event_rank(x) and (new & ~gaps).any():  # a value that is given is not its own prediction
            forecast = pg.where(gaps, whole, self._draw(x, distribution, None, value, gaps | new))
        whole = pg.where(gaps, whole, value)
        fitted_gaps = gathered(np.isnan(x.value), places) & ~new
        self._known[x.node] = pg.astype(pg.where(gaps & fitted_gaps, np.nan, whole), x.node.dtype)
        if (gaps & new).any():
            self._unknown.add(x.node)
        if x in self._fitted.simulated:
            self.parameters[x.name] |= self._fitted.parameters[x.name]
            return pg.astype(pg.where(new, forecast, whole), replicate.dtype)
        if not event_rank(x):
            return replicate
        unseen = gaps | new | (fitted_gaps & (x.name not in self.setting.changed))
        self.ways[x.name] = "extended" if unseen.any() and not unseen.all() else "drawn"
        forecast = pg.astype(pg.where(gaps | new, forecast, whole), replicate.dtype)
        return pg.where(unseen, forecast, replicate) if unseen.any() else replicate

    def _refuse_unclear(self, x: Observed, new: np.ndarray, gaps: np.ndarray) -> None:
        is_lost = x in self._fitted.simulated and self._fitted.causes[x.node] is not Cause.REDRAWN
        if is_lost and event_rank(x) and missing.splits_events(x.distribution, new):
            raise UnknownError(
                "Its distribution over the fitted steps has changed, so the data do not show "
                "where its new steps start from. Change only the new steps, through data=."
            )
        # A value of a new case would say something of that case's own latents.
        if x.node in self._dependence.statistics.scored and (new & ~gaps).any():
            if not self._unknown.isdisjoint(reads(formulas_of(x))):
                raise UnknownError(set_by_do(x))

    def _known_part(self, x: Observed, shape: tuple[int, ...]) -> tuple[Places, Node, np.ndarray]:
        """The places of its working entries, their values, and which of them have none."""
        places = self.setting.places(x, x.shape, shape)
        new = new_among(x.shape, places)
        has_values = x.name in self.setting.given or isinstance(x, Imputed)
        array = self.setting.working_value(x) if has_values else np.full(shape, np.nan)
        if new.all():
            return places, pg.constant(array), np.isnan(array)
        old = pg.asarray(gathered(self._fitted.value(x), places))
        gaps = np.where(new, np.isnan(array), gathered(self._fitted.gaps(x), places))
        return places, pg.where(new, array, old) if new.any() else old, gaps

    def _bound(
        self, x: Latent | Observed, places: Places, shape: tuple[int, ...]
    ) -> tuple[Any, Any]:
        """A variable's distribution and restriction, for a value of this shape."""
        restriction = getattr(x, "restriction", None)
        values = {node: self.operand(x, node) for node in nodes_of([x.distribution, restriction])}
        if (axis := time_axis(x.distribution)) is None:
            distribution = rebuilt(x.distribution, values)
        else:
            distribution = with_length(x.distribution, shape[axis], values)
        batch, event = map(_static, (distribution.batch_shape, distribution.event_shape))
        dimensions.check_fits(batch, event, shape)
        return self._with_fitted_margin(x, distribution, places), rebuilt(restriction, values)

    def _with_fitted_margin(self, x: Any, distribution: Distribution, places: Places) -> Any:
        """Check a precision matrix, since more rows of it change the margin of the earlier ones."""
        precision = getattr(finest(distribution), "precision_matrix", None)
        if precision is None or places[-1] is None or precision.ndim != 2:
            return distribution
        old = self._fitted.of(finest(x.distribution).precision_matrix)  # type: ignore[attr-defined]
        covariance = self.unchanged(
            pg.linalg.inv(precision), pg.linalg.inv(old), x, [places[-1]] * 2
        )
        return rebuilt(distribution, {precision: precision + 0 * covariance})

    def _shape_of(self, x: Latent | Observed) -> tuple[int, ...]:
        """An axis follows its space, its declared length or its distribution, in that order."""
        declared = getattr(x, "lengths", None) or x.shape
        natural = (None,) * len(x.shape) + x.distribution.batch_shape + x.distribution.event_shape
        shape = []
        for space, old, *lengths in zip(
            self._dependence.axes(x), x.shape, declared, natural[len(natural) - len(x.shape) :]
        ):
            if space in self._entries:
                old = len(self._entries[space].working)
            elif space and self.setting.is_derived(space):
                found = _static([self(n) for n in lengths if isinstance(n, Node)])
                old = next((n for n in found if n != 1 or old == 1), old)
            shape.append(old)
        return tuple(shape)


def _static(lengths: Any) -> tuple[Any, ...]:
    return tuple(known_length(n) if isinstance(n, Node) else n for n in lengths)
