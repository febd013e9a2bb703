"""Holding some observations out of a model, by a mask that leaves its program as it is."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.identity import Identity
from probgraph.distributions.combinators.independent import finest
from probgraph.distributions.constraints import last_axes
from probgraph.distributions.derived.histories import reads
from probgraph.distributions.holders import nodes_of
from probgraph.ppl import enumeration, missing
from probgraph.ppl.ledger import as_data, bind, leaf_of, variables_of, without
from probgraph.ppl.model import Model
from probgraph.ppl.variables import Factor, Latent, Observed, Term


@dataclass(frozen=True)
class Opaque(Identity):
    """A constant whose value no rewrite may use, so that one program serves for all its values."""

    foldable = False
    repeatable = False  # or it would be precomputed


class Holdout:
    """The observations of one outcome, numbered as its `count` pointwise terms are.

    An event is a part of the outcome that is independent of the rest given the latents, such as a
    row or a whole series. It holds one observation or several.

    Attributes:
        event_of: The flat position of each observation's event.
        shares_labels: Whether a discrete latent may tie events together once it is summed out.
    """

    def __init__(self, model: Model, outcome: Observed, count: int) -> None:
        _refuse_readers(model, outcome)
        self._model, self._outcome, self._base = model, outcome, finest(outcome.distribution)
        self._gaps = gaps = np.isnan(outcome.value)
        # An observation is a block of trailing axes in which something is present.
        blocks = (~gaps.all(last_axes(rank)) for rank in range(gaps.ndim, -1, -1))
        if (present := next((x for x in blocks if x.sum() == count), None)) is None:
            raise ValueError(f"The log likelihood of {outcome.name!r} is not that of this model.")
        self._places, self._width = np.flatnonzero(present), gaps.size // present.size
        base_size = math.prod(gaps.shape[gaps.ndim - self._base.event_dim :])
        self._parts = max(self._width // base_size, 1)  # how many of the base's events make one
        self.event_of = self._places * self._width // (self._parts * base_size)
        counts = gaps.sum(last_axes(self._base.event_dim))
        self._is_whole = self._width >= base_size and (
            outcome.gaps is not None or not (counts % base_size).any()
        )
        self.shares_labels = self._shares_labels()

    def entries(self, observations: np.ndarray) -> np.ndarray:
        """A mask of the outcome's shape, which marks the entries of some observations."""
        mask = np.zeros(self._gaps.shape, bool)
        mask.reshape(-1, self._width)[self._places[observations]] = True
        return mask

    def kept(self, held_out: np.ndarray) -> np.ndarray:
        """A mask of the entries that are scored once some observations are held out."""
        outcome, dropped = self._outcome, self.entries(held_out)
        if outcome.gaps is None:
            dropped |= self._gaps
        elif (dropped & self._gaps).any():
            raise ValueError(
                f"An observation of {outcome.name!r} cannot be held out, since its gaps are part "
                f"of the latent {outcome.gaps.name!r}, which would then have no density. Mark the "
                "whole observation as missing, or fill it in."
            )
        if not missing.can_sum_out(self._base, dropped):
            raise ValueError(
                f"Part of a value of {outcome.name!r} cannot be held out, since this "
                f"{type(self._base).__name__} has no density for the other entries alone."
            )
        return ~dropped

    def by_event(self, kept: Node) -> Node:
        """The log density of each event's kept entries, with its others integrated out."""
        return pg.sum(pg.reshape(self._log_prob(kept), (-1, self._parts)), 1)

    def model_without(self, held_out: np.ndarray) -> Model:
        """The model, with a factor that scores the other observations in place of the outcome."""
        name, kept = self._outcome.name, Opaque()(as_data(self.kept(held_out)))
        log_prob = self._log_prob(kept)
        shape = bind(self._model, [log_prob])[0].shape
        other = without(self._model, [name])
        other._variables[name] = Factor(name, log_prob, shape, (None,) * len(shape), log_prob)
        return other

    def _log_prob(self, kept: Node) -> Node:
        """The same for the smallest events, since each may have a label of its own to sum out."""
        base, value, event_axes = self._base, self._outcome.node, last_axes(self._base.event_dim)
        if not self._is_whole:
            return base.log_prob_observed(value, kept)  # type: ignore[attr-defined]
        if self._outcome.gaps is None and self._gaps.any():  # score only ordinary numbers
            value = pg.where(self._gaps, self._outcome.value[~self._gaps.any(event_axes)][0], value)
        return pg.where(pg.any(kept, event_axes), base.log_prob(value), 0)

    def _shares_labels(self) -> bool:
        labels = [x.node for x in variables_of(self._model, Latent) if not x.node.type.is_inexact]
        log_prob = self._log_prob(pg.constant(self.kept(np.zeros(0, int))))
        log_prob, *labels = bind(self._model, [log_prob, *labels])
        for label in labels:
            first, last = enumeration.owners(log_prob, label)
            if (first != last).any() or len(np.unique(first)) < first.size:
                return True
        return False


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
