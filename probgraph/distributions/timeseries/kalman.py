"""The square-root Kalman filter and smoother. Time is the first axis.

Every covariance is found from a triangular root, by orthogonal transformations (Morf and Kailath
1975). So none is subtracted from another, and a vague start costs half as many digits. None of a
state is inverted either, so any may be singular. A singular root has no derivative, though, so
derivatives follow the recursions in the covariances (Durbin and Koopman 2012, chapter 4), at the
values that the roots give.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.casting import threshold
from probgraph.core.primitives.custom_gradient import with_gradient
from probgraph.core.primitives.identity import RequireAccuracy, require
from probgraph.core.primitives.linalg.roots import GramRoot, SemidefiniteRoot
from probgraph.core.primitives.linalg.small_matrices import MAX_SIDE
from probgraph.distributions.base.distribution import Pair, Shape
from probgraph.distributions.continuous.normal import standard_log_prob
from probgraph.distributions.multivariate.normal import observed_covariance
from probgraph.distributions.numerics.triangular import (
    as_cholesky,
    diagonal,
    gram,
    identity_like,
    log_diagonal_sum,
    sandwich,
    solve,
    solve_vector,
    times,
)

# The axes of each parameter: z is the length of a state, and y that of an observation.
AXES = {
    "transition_matrix": "zz",
    "transition_covariance": "zz",
    "observation_matrix": "yz",
    "observation_covariance": "yy",
    "initial_mean": "z",
    "initial_covariance": "zz",
    "transition_offset": "z",
    "observation_offset": "y",
}
RANKS = {name: len(axes) for name, axes in AXES.items()}

_CERTAIN = (
    "in LinearGaussianStateSpace, an observation has a variance of zero given the earlier "
    "ones: mark it as missing, or add to observation_covariance"
)
_LOST = (
    "the derivative in a transition or observation matrix would be lost to rounding: make "
    "initial_covariance smaller, or compute in float64"
)


class Moments(NamedTuple):
    """The mean and the covariance of a normal vector."""

    mean: Node
    covariance: Node


class System(NamedTuple):
    """The model at one step: z' ~ N(F z + b, Q) and y ~ N(H z + d, R), with roots of Q and R."""

    transition_matrix: Node
    transition_offset: Node
    transition_covariance: Node
    observation_matrix: Node
    observation_offset: Node
    observation_covariance: Node
    transition_root: Node
    observation_root: Node


class Update(NamedTuple):
    """One step of the filter. v is the prediction error, whose covariance is S = L L'.

    Attributes:
        state: The state, given this observation and the earlier ones.
        root: A root A of its covariance. The whitened state is the u in z = mean + A u.
        factor: L.
        whitened: L⁻¹ v.
        gain: K = P H' S⁻¹.
        design: H, with zero rows for the entries that are missing.
        link: For the smoother, the matrix that gives the whitened state of the step before from
            L⁻¹ v, u, and standard normal noise on which no observation depends.
        is_degenerate: Whether S is singular, so that the observation has no density.
    """

    state: Moments
    root: Node
    factor: Node
    whitened: Node
    gain: Node
    design: Node
    link: Node
    is_degenerate: Node


class Parameters(NamedTuple):
    """The model at all steps.

    Attributes:
        arrays: Each of `AXES`, by name.
        varying: The names of those that have an axis of time before their own axes.
        num_steps: The length of that axis.
        entries: Where the transition matrix may be other than zero, or None for anywhere.
    """

    arrays: dict[str, Node]
    varying: tuple[str, ...]
    num_steps: Any
    entries: np.ndarray | None

    def over_time(
        self, step: Callable[..., Any], start: Any, rows: Any, reverse: bool = False
    ) -> tuple[Any, Any]:
        """Like `pg.loop`, but it calls step(carry, the system at t, rows[t])."""
        varying = {x: pg.moveaxis(self.arrays[x], -1 - RANKS[x], 0) for x in self.varying}
        fixed = {x: y for x, y in self.arrays.items() if x in System._fields and x not in varying}
        for part in "transition", "observation":
            group = fixed if f"{part}_covariance" in fixed else varying
            group[f"{part}_root"] = SemidefiniteRoot()(group[f"{part}_covariance"])

        def one_step(carry: Any, row: Any) -> Any:
            return step(carry, System(**fixed | row[0]), row[1])

        return pg.loop(one_step, start, (varying, rows), self.num_steps, reverse)

    def by_step(self, name: str, series: Node) -> Node:
        """A parameter, laid out to broadcast against the time and batch axes of some vectors."""
        x, rank = self.arrays[name], RANKS[name]
        if name not in self.varying:
            return x
        return pg.moveaxis(x[(None,) * (series.ndim - 1 + rank - x.ndim)], -1 - rank, 0)

    def first(self, batch: Shape, dtype: Any) -> tuple[Moments, Node]:
        """The first state of each member of a batch, and a root of its covariance."""
        mean, covariance = self.arrays["initial_mean"], self.arrays["initial_covariance"]
        size, root = mean.shape[-1], SemidefiniteRoot()(covariance)
        covariance, root = (pg.full((*batch, size, size), x, dtype) for x in (covariance, root))
        return Moments(pg.full((*batch, size), mean, dtype), covariance), root

    def without_means(self) -> Parameters:
        means = {x: pg.zeros_like(y) for x, y in self.arrays.items() if RANKS[x] == 1}
        return self._replace(arrays=self.arrays | means)


def innovation_log_prob(factor: Node, whitened: Node, observed: Node) -> Node:
    """log N(v; 0, L L') over the observed entries, given L and L⁻¹ v."""
    return pg.sum(pg.where(observed, standard_log_prob(whitened), 0), -1) - log_diagonal_sum(factor)


def update(
    prior: Moments, spread: Node, system: System, y: Node, observed: Node, *, linked: bool
) -> Update:
    """Condition a state on the observed entries of y.

    `spread` is a B of shape (n, 2n) with B B' = P, whose first n columns multiply the whitened
    state of the step before. The link to that is left empty unless the update is `linked`.
    """
    m, n = system.observation_matrix.shape[-2:]
    design = pg.where(observed[..., None], system.observation_matrix, 0)
    noise = observed_covariance(system.observation_covariance, observed)
    error = pg.where(observed, y - system.observation_offset, 0) - times(design, prior.mean)

    # The rows of this array are v, z and the earlier u, in terms of independent standard normals.
    noise_root = pg.where(observed[..., None], system.observation_root, 0)
    earlier = pg.eye(n if linked else 0, 2 * n, dtype=spread.dtype)
    earlier = pg.broadcast_to(earlier, spread.shape[:-2] + earlier.shape)
    later = pg.concatenate([spread, earlier], -2)
    later = pg.concatenate([pg.zeros((*later.shape[:-1], m), spread.dtype), later], -1)
    array = pg.concatenate([pg.concatenate([noise_root, design @ spread], -1), later], -2)
    joint = GramRoot()(pg.stop_gradient(array))
    factor, cross, root = joint[..., :m, :m], joint[..., m : m + n, :m], joint[..., m:, m:]

    # Only an observation without noise can fix a variable, and then rounding must not free it.
    is_exact = observed & (diagonal(system.observation_root) <= _rounding(noise_root))
    is_fixed = is_exact & (diagonal(factor) <= times(pg.abs(design), _rounding(spread)))
    is_fixed |= is_exact & (diagonal(factor) <= _rounding(noise_root))
    root = root[..., :n, :n]
    is_noise = pg.abs(root) <= _rounding(spread)[..., None]
    root = pg.where(pg.any(is_exact, -1)[..., None, None] & is_noise, 0, root)
    factor += identity_like(factor) * (is_fixed | ~observed)[..., None]

    gain = solve(factor, cross.mT, transposed=True).mT
    factor, gain, covariance = _attach_derivatives(
        factor, gain, gram(root), prior.covariance, design, noise
    )
    state = Moments(prior.mean + times(gain, error), covariance)
    whitened, link = solve_vector(factor, error), joint[..., m + n :, :]
    return Update(state, root, factor, whitened, gain, design, link, pg.any(is_fixed, -1))


def _rounding(root: Node) -> Node:
    """For each row of a root, the size below which what is computed from it may be zero."""
    share = threshold(lambda limits: limits.eps**0.8, root.dtype)
    return share * pg.sum(pg.abs(pg.stop_gradient(root)), -1)


def _attach_derivatives(
    factor: Node, gain: Node, covariance: Node, prior: Node, design: Node, noise: Node
) -> tuple[Node, Node, Node]:
    """L, K and the updated covariance C, with their derivatives in P, H and R. For J = I - K H,

    dK = (J dP H' - K dR + C dH') S⁻¹ - K dH K
    dC = J dP J' + K dR K' - K dH C - C dH' K'
    """

    def gain_vjp(g: Node, k: Node, p: Node, h: Node, r: Node) -> list[Node]:
        scaled = solve(factor, solve(factor, g.mT), transposed=True).mT
        kept = identity_like(p) - k @ h
        return [kept.mT @ scaled @ h, scaled.mT @ kept @ p - k.mT @ g @ k.mT, -k.mT @ scaled]

    def covariance_vjp(g: Node, c: Node, p: Node, h: Node, r: Node) -> list[Node]:
        g = (g + g.mT) / 2
        kept = g - g @ gain @ h
        return [kept - h.mT @ (gain.mT @ kept), -2 * gain.mT @ g @ c, gain.mT @ g @ gain]

    factor = as_cholesky(factor, _propagate(design, prior, noise))
    gain = with_gradient(pg.stop_gradient(gain), [prior, design, noise], gain_vjp)
    covariance = with_gradient(pg.stop_gradient(covariance), [prior, design, noise], covariance_vjp)
    return factor, gain, covariance


def _propagate(matrix: Node, covariance: Node, noise: Node) -> Node:
    """M P M' + Q. Its derivative in M cancels if P is vague, and fails a check if too much."""

    def vjp(g: Node, _: Node, m: Node, p: Node, q: Node) -> list[Node]:
        g = (g + g.mT) / 2
        return [2 * accurate_product(g, m @ p, g * q), sandwich(m.mT, g), g]

    value = pg.stop_gradient(sandwich(matrix, covariance) + noise)
    return with_gradient(value, [matrix, covariance, noise], vjp)


def product_in_step(a: Node, b: Node) -> Node:
    """A B. If small it is plain arithmetic, since a library is slower on all steps at once."""
    if (b.type.shape[-1] or math.inf) > MAX_SIDE:
        return a @ b
    return pg.sum(a.mT[..., None] * b[..., None, :], -3)


def accurate_product(a: Node, b: Node, others: Node) -> Node:
    """A B in a derivative. It fails a check if its rounding would show beside it and `others`."""
    product, axes = product_in_step(a, b), (-2, -1)
    error = pg.sum(pg.abs(a) @ pg.abs(b), axes)
    size = pg.sum(pg.abs(product), axes) + pg.sum(pg.abs(others), axes)
    is_lost = threshold(lambda limits: limits.eps**0.75, a.dtype) * error > size
    return RequireAccuracy(_LOST)(product, ~pg.any(is_lost))


def predict(state: Moments, system: System) -> Moments:
    """The next state."""
    return Moments(
        times(system.transition_matrix, state.mean) + system.transition_offset,
        sandwich(system.transition_matrix, state.covariance) + system.transition_covariance,
    )


def observation(state: Moments, system: System) -> Moments:
    """The observation of a state."""
    return Moments(
        times(system.observation_matrix, state.mean) + system.observation_offset,
        sandwich(system.observation_matrix, state.covariance) + system.observation_covariance,
    )


def forward(
    parameters: Parameters, y: Node, observed: Node, *, linked: bool
) -> tuple[Update, Node]:
    """Each step's update, and the log density of the series."""
    first, root = parameters.first(y.shape[1:-1], y.dtype)

    def step(carry: tuple[Moments, Node], system: System, row: tuple[Node, Node]) -> Any:
        current = update(*carry, system, *row, linked=linked)
        log_prob = innovation_log_prob(current.factor, current.whitened, row[1])
        parts = pg.broadcast_arrays(system.transition_matrix @ current.root, system.transition_root)
        covariance = _propagate(
            system.transition_matrix, current.state.covariance, system.transition_covariance
        )
        prior = Moments(predict(current.state, system).mean, covariance)
        carry = prior, pg.stop_gradient(pg.concatenate(parts, -1))
        return carry, (current, pg.where(current.is_degenerate, -math.inf, log_prob))

    spread = pg.stop_gradient(pg.concatenate([pg.zeros_like(root), root], -1))
    _, (updates, log_probs) = parameters.over_time(step, (first, spread), (y, observed))
    return updates, pg.sum(log_probs, 0)


def checked_updates(
    parameters: Parameters, y: Node, observed: Node, *, linked: bool = False
) -> Update:
    """The filter's steps, which are an error if they condition on something certain."""
    updates, _ = forward(parameters, y, observed, linked=linked)
    parts = (require_uncertain(x, updates.is_degenerate) for x in (*updates.state, updates.root))
    mean, covariance, root = parts
    return updates._replace(state=Moments(mean, covariance), root=root)


def require_uncertain(x: Node, is_degenerate: Node) -> Node:
    return require(x, ~pg.any(is_degenerate), _CERTAIN)


def score_and_precision(parameters: Parameters, y: Node, observed: Node) -> Pair:
    """From the smoothing errors and their variances (de Jong 1989)."""

    def step(later: Pair, system: System, current: Update) -> tuple[Pair, Pair]:
        back = system.transition_matrix.mT
        whitening = solve(current.factor, identity_like(current.factor))
        score, information = times(back, later[0]), sandwich(back, later[1])
        errors = times(whitening.mT, current.whitened) - times(current.gain.mT, score)
        precision = diagonal(gram(whitening.mT) + sandwich(current.gain.mT, information))
        kept = identity_like(information) - current.gain @ current.design
        information = gram((whitening @ current.design).mT) + sandwich(kept.mT, information)
        return (score + times(current.design.mT, errors), information), (-errors, precision)

    updates = checked_updates(parameters, y, observed)
    last = tuple(pg.zeros(x.shape[1:]) for x in updates.state)
    return parameters.over_time(step, last, updates, reverse=True)[1]


_VAGUE = 100  # a variance that smoothing shrinks by more than this cancels in P - P N P
_INACCURATE = (
    "the derivative of a smoothed covariance would be lost to rounding: make initial_covariance "
    "smaller, or compute in float64"
)


class _Later(NamedTuple):
    """What the steps after t pass back to it. Every moment is given the whole series.

    Attributes:
        mean: That of the whitened state u[t].
        root: A root of its covariance.
        score: The gradient r of the later observations' log density, in the prediction of z[t + 1].
        information: Minus its Hessian, N.
        covariance: That of z[t + 1].
        plain: The same, by the recursion that is differentiated.
    """

    mean: Node
    root: Node
    score: Node
    information: Node
    covariance: Node
    plain: Node


def smooth(parameters: Parameters, y: Node, observed: Node) -> tuple[Moments, Node]:
    """The smoother: each state given the whole series, and the mean of each observation.

    It works on the filter's whitened states. Each is an orthogonal mix of the next innovation, the
    next whitened state and fresh noise. So its covariance given the whole series is a sum of
    squares, with nothing inverted or subtracted. As in the filter, derivatives follow recursions in
    the covariances themselves.
    """
    updates = checked_updates(parameters, y, observed, linked=True)
    vector, matrix = (pg.zeros(x.shape[1:], x.dtype) for x in updates.state)
    start = _Later(vector, matrix + identity_like(matrix), vector, matrix, matrix, matrix)
    return parameters.over_time(_step, start, updates, reverse=True)[1]


def smoothed_means(parameters: Parameters, y: Node, observed: Node) -> Pair:
    """The means of the states and of the observations, given the observed entries."""
    states, expected = smooth(parameters, y, observed)
    return states.mean, expected


def log_prob(parameters: Parameters, y: Node, observed: Node) -> Node:
    return forward(parameters, y, observed, linked=False)[1]


def _step(later: _Later, system: System, current: Update) -> tuple[_Later, Any]:
    (mean, covariance), root, factor, whitened, gain, design, link, _ = current
    back, smoothed = system.transition_matrix.mT, gram(root @ later.root)
    score, information = times(back, later.score), sandwich(back, later.information)
    plain = _plain_covariance(later, system, current, smoothed)
    state = Moments(
        with_derivatives_of(mean + times(covariance, score), mean + times(root, later.mean)),
        with_derivatives_of(plain, smoothed, _is_accurate(plain, smoothed, covariance, system)),
    )
    # The mean of the observation's noise is R times these.
    weights = solve_vector(factor, whitened, transposed=True) - times(gain.mT, score)
    expected = observation(state, system).mean + times(system.observation_covariance, weights)

    m, n = design.shape[-2:]
    from_innovation, from_state, from_noise = (
        link[..., :m],
        link[..., m : m + n],
        link[..., m + n :],
    )
    kept = identity_like(covariance) - gain @ design
    earlier = _Later(
        times(from_innovation, whitened) + times(from_state, later.mean),
        GramRoot()(pg.concatenate([from_state @ later.root, from_noise], -1)),
        score + times(design.mT, weights),
        gram(solve(factor, design).mT) + sandwich(kept.mT, information),
        smoothed,
        plain,
    )
    return earlier, (state, expected)


def _plain_covariance(later: _Later, system: System, current: Update, smoothed: Node) -> Node:
    """The smoothed covariance of z, as that of w + G z', where z' is the next state.

    This holds for any G. Zero gives P - P N P, which cancels if the filtered P is vague. There G
    is the gain of Rauch, Tung and Striebel (1965), which leaves w independent of z'.
    """
    p, f, q = current.state.covariance, system.transition_matrix, system.transition_covariance
    is_vague = pg.any(diagonal(p) > _VAGUE * diagonal(smoothed), -1, keepdims=True)
    n, predicted = p.shape[-1], predict(current.state, system).covariance

    # Regress z on the entries of z' that the earlier ones leave free, or on none.
    parts = pg.broadcast_arrays(f @ current.root, system.transition_root)
    rows = (
        pg.concatenate(parts, -1),
        pg.concatenate([current.root, pg.zeros_like(current.root)], -1),
    )
    joint = GramRoot()(pg.stop_gradient(pg.concatenate(rows, -2)))
    root, cross = joint[..., :n, :n], joint[..., n:, :n]
    share = threshold(lambda limits: limits.eps**0.6, root.dtype)
    is_used = (is_vague & (diagonal(root) > share * pg.sum(pg.abs(root), -1)))[..., None, :]
    factor = pg.where(is_used, root, identity_like(root))
    gain = solve(factor, pg.where(is_used, cross, 0).mT, transposed=True).mT

    kept = identity_like(p) - gain @ f
    shared = pg.where(is_used, 0, cross - gain @ root) @ root.mT
    shared = with_derivatives_of(
        kept @ p @ f.mT - gain @ q, shared
    )  # Cov(w, z'), before the later data
    # Those data multiply it by I - N P', which one step of iterative refinement makes accurate.
    shrink = identity_like(p) - later.information @ predicted
    residual = pg.where(is_used.mT, solve(factor, later.covariance - predicted @ shrink), 0)
    mixed = (
        shared
        @ with_derivatives_of(shrink, shrink + solve(factor, residual, transposed=True))
        @ gain.mT
    )
    own = sandwich(kept, p) + sandwich(gain, q) - sandwich(shared, later.information)
    return own + sandwich(gain, later.plain) + mixed + mixed.mT


def _is_accurate(plain: Node, smoothed: Node, filtered: Node, system: System) -> Node:
    """Whether the plain recursion, and the rounding of the filtered covariance, cost little."""
    eps = threshold(lambda limits: limits.eps, plain.dtype)
    share, variances = eps**0.3, diagonal(smoothed)
    total = pg.sum(variances + diagonal(system.transition_covariance), -1, keepdims=True)
    size = pg.sqrt(variances + share**2 * total)
    error = pg.abs(plain - smoothed) + eps * pg.abs(filtered)
    return pg.all(error <= share * size[..., None] * size[..., None, :])


def with_derivatives_of(plain: Node, accurate: Node, is_accurate: Any = True) -> Node:
    """The accurate value, with the derivatives of a plain formula for it."""
    value, check = pg.stop_gradient(accurate), RequireAccuracy(_INACCURATE)
    return with_gradient(value, [plain], lambda g, *_: check(g, pg.asarray(is_accurate)))
