"""Where to start a search of the density, and why a start failed. Nothing is compiled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probgraph.core.graph.leaves import constant
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import evaluate, substitute
from probgraph.ppl import checks
from probgraph.ppl.density.batched import Values
from probgraph.ppl.density.coordinates import Coordinates
from probgraph.ppl.density.joint import Density
from probgraph.ppl.spec.model_spec import bind
from probgraph.ppl.spec.variables import Latent, Observed, Term

PLAIN_ATTEMPTS = 10


def propose(density: Density, given: Values, rng: np.random.Generator, attempt: int) -> np.ndarray:
    """A random position, at which the latents in `given` have those values.

    Each of the others starts near the middle of its prior, given the starts of earlier ones.
    """
    values, parts = dict(given), []
    if summed := [x.latent for x in density.summed if x.value in given]:
        raise ValueError(f"The {summed[0].label} is summed out, so it takes no init.")
    for block in density.blocks:
        circle = density.circles.get(block.latent)
        if circle is not None and block.value not in given:
            ends = evaluate(block.typical, values) if attempt < PLAIN_ATTEMPTS else []
            low, high = [evaluate([block.forward], {block.free: x})[0] for x in ends] or circle
            values[block.value] = low + (high - low) * rng.random(block.value.shape)
            (free,) = evaluate([block.inverse], values)
        elif block.value in given:
            free = _given_coordinates(block, values, is_circular=circle is not None)
        else:
            middle, half_width = _search_box(block, values, attempt)
            free = middle + half_width * rng.uniform(-1, 1, block.free.shape)
            if block.value in density.parents:
                (values[block.value],) = evaluate([block.forward], values | {block.free: free})
        parts.append(np.ravel(free))
    return np.concatenate(parts)


def disperse(density: Density, given: Values, rng: np.random.Generator, count: int) -> np.ndarray:
    """(count, size): positions from all over the prior, from which to look for modes.

    Each latent is scattered about the middle of its prior, given the middles of earlier ones. Half
    of the rows reach as far as the prior does. The others reach less far, down to 1, since most of
    a vague prior is no use. A mixture's components are too narrow to be hit by chance, so half
    of the rows are at their middles.
    """
    values, parts = dict(given), []
    shares = np.minimum(rng.uniform(0, 2, count), 1)
    for block in density.blocks:
        if (circle := density.circles.get(block.latent)) is not None:
            angles = rng.uniform(circle.low, circle.high, (count, *block.value.shape))
            rows = np.array([evaluate([block.inverse], {block.value: x})[0] for x in angles])
            middle = rows[0]
        else:
            middle, spread, _ = np.broadcast_arrays(
                *_bulk(block, values), np.empty(block.free.shape)
            )
            reach = spread / np.maximum(spread, 1) ** (1 - shares.reshape(-1, *[1] * middle.ndim))
            rows = middle + reach * rng.normal(size=reach.shape)
            if landmarks := evaluate(block.landmarks, values):
                choices = rng.integers(2 * len(landmarks), size=count)
                for k, landmark in enumerate(landmarks):
                    rows[choices == k] = landmark
        if block.value in density.parents:
            (values[block.value],) = evaluate([block.forward], values | {block.free: middle})
        parts.append(rows.reshape(count, -1))
    return np.concatenate(parts, axis=1)


def _given_coordinates(block: Coordinates, values: Values, is_circular: bool) -> np.ndarray:
    (free,) = evaluate([block.inverse], values)
    (back,) = evaluate([block.forward], {**values, block.free: free})
    is_same = is_circular or np.allclose(back, values[block.value], rtol=1e-5)
    if not is_same or not np.isfinite(free).all():
        support = block.latent.restriction or block.latent.distribution.support
        raise ValueError(
            f"The init for {block.latent.label} is {values[block.value]}, but it must be "
            f"{support}, within its prior's support and not on the edge."
        )
    return free


def _bulk(block: Coordinates, values: Values) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half-width of the prior's bulk, in free coordinates."""
    low, high = evaluate(block.typical, values) or np.full(2, np.nan)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    with np.errstate(invalid="ignore"):
        # A restriction may cut off either end of the prior's bulk, or both.
        low = np.where(has_low, low, np.where(has_high, high - 2, -1))
        high = np.where(has_high, high, low + 2)
    return (low + high) / 2, np.abs(high - low) / 2


def _search_box(block: Coordinates, values: Values, attempt: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half-width of the coordinates to try.

    A vague prior says little of where the posterior is, and its bulk may well overflow the
    likelihood, so the first attempts reach no further than 1.
    """
    middle, spread = _bulk(block, values)
    if attempt < PLAIN_ATTEMPTS:
        return middle, np.minimum(spread, 1)
    cycle, way = divmod(attempt - PLAIN_ATTEMPTS, 3)
    growth = 1.15**cycle
    if way == 0:
        return middle, spread * growth
    if way == 1:
        return middle, np.minimum(spread, 1) / growth**2
    return np.zeros_like(middle), np.full_like(middle, 2 * growth)


def explain_failure(
    density: Density, position: np.ndarray, gradient: bool = True, is_single: bool = False
) -> str:
    """Name the terms that are not finite at `position`, or else those whose gradient is not.

    They are computed in float64, even if the sampler `is_single` precision.
    """
    at = {density.position: position, density.centring: np.ones(density.centring.shape)}
    graphs = density.value_and_grad if gradient else density.value
    found = {term: evaluate(graphs(term), at) for term in density.terms}
    faults = [
        f"the log density of {term.label} is {total}{_reason(density, term, at)}"
        for term, (total, *_) in found.items()
        if not np.isfinite(total)
    ]
    faults = faults or [
        f"the gradient of the log density of {term.label} is not finite"
        for term, (_, *gradients) in found.items()
        if not np.isfinite(gradients).all()
    ]
    if is_single and not faults:
        return 'every term is finite in float64. Rescale the data, or use dtype="float64".'
    return "; ".join(faults[:5] or ["the sum of the terms overflows"]) + "."


def _reason(density: Density, term: Term, at: Values) -> str:
    """The first check that fails once the latents are fixed, in brackets."""

    def fixed(outputs: Sequence[Node]) -> list[Node]:
        graphs = density.at_position(bind(density.model, outputs))
        return substitute(graphs, {leaf: constant(value) for leaf, value in at.items()})

    try:
        if isinstance(term, Latent | Observed):
            checks.require_valid_parameters(term.distribution, fixed)
        if isinstance(term, Observed):
            checks.require_inside(term.value, term.distribution.support, fixed)
    except ValueError as error:
        return f" ({str(error).rstrip('.')})"
    return ""
