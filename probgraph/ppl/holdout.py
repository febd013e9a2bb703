"""Holding some observations out of a model, by a mask that leaves its program as it is."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.identity import Identity
from probgraph.distributions import Distribution, TransformedDistribution
from probgraph.distributions.base.missing import Marginalisable, has_marginals
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.constraints import last_axes
from probgraph.distributions.derived.loops import reads
from probgraph.distributions.leave_one_out import log_prob_given_rest
from probgraph.ppl.density.discrete.addends import split_log_density
from probgraph.ppl.density.discrete.dependence import dependency_range
from probgraph.ppl.model import Model
from probgraph.ppl.spec import missing
from probgraph.ppl.spec.model_spec import (
    as_data,
    bind,
    leaf_of,
    variables_of,
    with_variables,
    without_variables,
)
from probgraph.ppl.spec.variables import Factor, Latent, Observed, Term


@dataclass(frozen=True)
class Unfoldable(Identity):
    """A constant whose value no rewrite may use, so that one program serves for all its values."""

    foldable = False
    repeatable = False  # or it would be precomputed


class Holdout:
    """The observations of one outcome, numbered as its pointwise terms are.

    An event is a part of the outcome that is independent of the rest given the latents, such as a
    row or a whole series. It holds one observation or several.

    Args:
        model: The model.
        outcome: One of its observed variables.
        present: Over the outcome's leading axes, which places have an observation.

    Attributes:
        event_of: The flat position of each observation's event.
        shares_labels: Whether a discrete latent may tie events together once it is summed out.
    """

    def __init__(self, model: Model, outcome: Observed, present: np.ndarray) -> None:
        if not present.any():
            raise ValueError(f"There is no value of {outcome.label} to hold out.")
        _refuse_readers(model, outcome)
        self._model, self._outcome, self._base = (
            model,
            outcome,
            unwrap_independent(outcome.distribution),
        )
        self._gaps = gaps = np.isnan(outcome.value)
        self._places, self._width = np.flatnonzero(present), gaps.size // present.size
        base_size = math.prod(gaps.shape[gaps.ndim - self._base.event_dim :])
        self._parts = max(self._width // base_size, 1)  # how many of the base's events make one
        self.event_of = self._places * self._width // (self._parts * base_size)
        self._is_entry = self._width < base_size
        self._has_marginals = missing.can_sum_out(self._base, self._entries(np.zeros(1, int)))
        if self._is_entry and not _has_closed_conditionals(self._base):
            raise ValueError(
                f"No entry of {outcome.name!r} can be held out, since an autoregression needs a "
                "normal init_dist for that."
            )
        self.shares_labels = self._shares_labels()

    def kept(self, held_out: np.ndarray) -> np.ndarray:
        """A mask of the entries that are scored once some observations are held out."""
        outcome, dropped = self._outcome, self._entries(held_out)
        if outcome.gaps is None:
            dropped |= self._gaps
        elif (dropped & self._gaps).any():
            raise ValueError(
                f"An observation of {outcome.name!r} cannot be held out, since its gaps are part "
                f"of the latent {outcome.gaps.name!r}, which would then have no density. Mark the "
                "whole observation as missing, or fill it in."
            )
        if not self._has_marginals and self.shares_event(held_out):
            raise ValueError(
                f"Several entries of {outcome.name!r} cannot be held out together, since this "
                f"{type(self._base).__name__} has no density for the others alone. Hold out one at "
                "a time, as az.reloo does."
            )
        return ~dropped

    def shares_event(self, observations: np.ndarray) -> bool:
        """Whether any two of the observations are in the same event."""
        return len(np.unique(self.event_of[observations])) < len(observations)

    def by_event(self, kept: Node) -> Node:
        """The log density of each event's kept entries, with its others integrated out."""
        return pg.sum(pg.reshape(self._log_prob(kept), (-1, self._parts)), 1)

    def model_without(self, held_out: np.ndarray) -> Model:
        """The model, with a factor that scores the other observations in place of the outcome."""
        name, kept = self._outcome.name, Unfoldable()(as_data(self.kept(held_out)))
        log_prob = self._log_prob(kept)
        shape = bind(self._model, [log_prob])[0].shape
        factor = Factor(name, log_prob, shape, (None,) * len(shape), log_prob)
        return with_variables(without_variables(self._model, [name]), [factor])

    def _entries(self, observations: np.ndarray) -> np.ndarray:
        """A mask of the outcome's shape, which marks the entries of some observations."""
        mask = np.zeros(self._gaps.shape, bool)
        mask.reshape(-1, self._width)[self._places[observations]] = True
        return mask

    def _log_prob(self, kept: Node) -> Node:
        """The log density of the kept entries, by the smallest events, as labels need it."""
        base, outcome, gaps = self._base, self._outcome, self._gaps
        value, axes = outcome.node, last_axes(base.event_dim)
        has_gaps = outcome.gaps is None and gaps.any()
        is_split = self._is_entry or (has_gaps and (gaps.any(axes) != gaps.all(axes)).any())
        if is_split and self._has_marginals:
            assert isinstance(base, Marginalisable)
            return base.log_prob_observed(value, kept)
        if has_gaps:  # score only ordinary numbers
            value = pg.where(gaps, as_data(outcome.value[~gaps.any(axes)][0]), value)
        log_prob = base.log_prob(value)
        if is_split:  # p(others) = p(all) / p(one | others)
            each = log_prob_given_rest(base, value, np.ones(gaps.shape, bool))
            assert each is not None
            each = pg.where(pg.any(kept, last_axes(gaps.ndim - each.ndim)), 0, each)
            log_prob -= pg.sum(each, last_axes(each.ndim - log_prob.ndim))
        return pg.where(pg.any(kept, axes), log_prob, 0)

    def _shares_labels(self) -> bool:
        labels = [x.node for x in variables_of(self._model, Latent) if not x.node.type.is_inexact]
        log_prob = self._log_prob(pg.constant(self.kept(np.zeros(0, int))))
        log_prob, *labels = bind(self._model, [log_prob, *labels])
        terms = bind(self._model, [x.log_prob for x in variables_of(self._model, Term)])
        for label in labels:
            parts = [part for term in terms for part in split_log_density(term, [label])]
            if any(np.less(*dependency_range(x, label)).any() for x in parts):  # as a chain's do
                return True
            read = np.hstack(
                [x.reshape(-1, self._parts) for x in dependency_range(log_prob, label)]
            )
            if (read != read[:, :1]).any() or len(np.unique(read)) < len(read):
                return True
        return False


def _has_closed_conditionals(family: Distribution) -> bool:
    if isinstance(family, TransformedDistribution):
        return _has_closed_conditionals(family.base_dist)
    return has_marginals(family) or not isinstance(family, Marginalisable)


def _refuse_readers(model: Model, outcome: Observed) -> None:
    """Refuse an outcome whose held-out values would still reach the fit through another term."""
    for x in variables_of(model, Term):
        bounds = nodes_of((x.distribution, x.restriction)) if isinstance(x, Latent) else []
        if x is not outcome and leaf_of(outcome) in set(reads([x.log_prob, *bounds])):
            raise ValueError(
                f"No part of {outcome.label} can be held out, since {x.label} reads it and would "
                "pass its values on to the fit. Where they serve as a predictor or a scale, "
                "declare them with Model.data as well, and read that."
            )
