"""When a map of whole numbers that is one to one on paper is so in a computer too."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.distributions import monotone
from probgraph.distributions.bijectors import Bijector
from probgraph.distributions.bounds import ends
from probgraph.distributions.constraints import Bounds
from probgraph.distributions.derived.derivation import Derivation, Score

_LARGEST = 2.0**52  # stands in for an infinite count, and has whole neighbours
_USUAL = 2.0**31  # int64 arithmetic that holds a count this large is taken to be safe
_LOG_NEGLIGIBLE = math.log(1e-100)


class Check(NamedTuple):
    """The arguments of `insist`."""

    holds: Node
    node: Node
    reason: str


def tells_apart(
    node: Node, image: Callable[[Node], Node], x: Node, value: Node, bounds: Bounds
) -> Check:
    """Whether at most one count rounds to the value, whose preimage on paper is x."""
    low, high = ends(bounds)
    k = pg.clip(pg.rint(x), pg.maximum(low, -_LARGEST), pg.minimum(high, _LARGEST))
    value, slack = pg.reshape(value, k.shape), 2 * float(np.finfo(node.dtype).eps)

    def gives_value(k: Node) -> Node:
        is_near = (image(k) == value) | (pg.abs(image(k) - value) < slack * pg.abs(value))
        return is_near & (k >= low) & (k <= high)

    is_shared = gives_value(k) & (gives_value(k - 1) | gives_value(k + 1))
    reason = "several counts round to this value. Score the count itself"
    return Check(~pg.any(is_shared), node, reason)


def never_wraps(
    node: Node, maps: Sequence[Bijector], base: Node, score: Score, state: Derivation
) -> Check:
    """Whether an integer node, which the maps make from `base`, stays within its dtype.

    The bounds in the base's `score` may show that, or its tails may put next to no mass outside.
    """
    limits, (low, high) = np.iinfo(node.dtype), ends(score.bounds)
    is_wide = node.dtype == np.int64
    if is_wide:
        low, high = (pg.where(pg.isinf(x), pg.sign(x) * _USUAL, x) for x in (low, high))
    reach = [functools.reduce(lambda x, f: f.forward(x), maps, x) for x in (low, high)]
    fits = pg.logical_and(*((x >= float(limits.min)) & (x <= float(limits.max)) for x in reach))
    reason = f"its {node.dtype} arithmetic may wrap around. Use a wider dtype, or floats"
    known = known_value(pg.all(fits))
    if known or (known is None and is_wide):
        return Check(pg.constant(True), node, reason)
    if score.tails is not None:
        with contextlib.suppress(NotImplementedError):  # with no tails, the bounds decide
            fits |= _log_mass_outside(maps, base, score, state, limits) < _LOG_NEGLIGIBLE
    return Check(pg.all(fits), node, reason)


def _log_mass_outside(
    maps: Sequence[Bijector], base: Node, score: Score, state: Derivation, limits: np.iinfo
) -> Node:
    masses = []
    for side, limit in enumerate((limits.min - 0.5, limits.max + 0.5)):
        values = [pg.full(score.terms.shape, limit)]
        for f in reversed(maps):
            values.append(f.inverse(values[-1]))
        find_tails = state.fork().score(base, pg.reshape(values.pop(), score.terms.shape)).tails
        assert find_tails is not None
        tails = find_tails()
        for f in maps:
            tails = monotone.carry_tails(f, values.pop(), tails)
        masses.append(tails[side])
    return pg.logaddexp(*masses)
