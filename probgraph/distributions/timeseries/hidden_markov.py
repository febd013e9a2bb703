"""Hidden Markov models. Internally, time is the first axis and the state is the last.

The recursions are in logs, so that no path underflows however unlikely it is for a while. For
the sampler, a density rewrite replaces them with scaled probabilities where that is safe.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.nn import log_softmax
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import if_possible
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, draw_from, is_valid
from probgraph.distributions.base.missing import Marginalisable, SamplesMissing, has_marginals
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.combinators.mixture import MixtureSameFamily
from probgraph.distributions.constraints import Constraint, is_box, last_axes
from probgraph.distributions.discrete.categorical import Categorical
from probgraph.distributions.multivariate.normal import GaussianVector
from probgraph.distributions.numerics import variates
from probgraph.distributions.timeseries.base import StateSpace, without_gaps

_OBSERVATIONS = "observation_distribution"


class HiddenMarkovModel(StateSpace):
    """A series y whose distribution at each step follows one of K hidden states z.

        P(z[0] = k) = initial_probs[k],   P(z[t + 1] = k | z[t] = j) = transition_matrix[j, k]
        y[t] ~ member z[t] of observation_distribution

    The density sums over all paths by the forward algorithm, at a cost of K² a step. A probability
    of zero forbids a start or a move.

    Args:
        initial_probs: Of shape (..., K).
        transition_matrix: Of shape (..., K, K), with rows that sum to 1.
        observation_distribution: Any distribution whose last batch axis has K members.
        num_steps: The length of the series.
        time_varying: Which of `transition_matrix` and `observation_distribution` have an axis of
            `num_steps` before those of the states. The last step's transition is not used.
    """

    initial_probs = Parameter(constraints.simplex)
    transition_matrix = Parameter(constraints.independent(constraints.simplex, 1))
    _ranks = {"initial_probs": 1, "transition_matrix": 2, _OBSERVATIONS: 1}  # noqa: RUF012

    def __init__(
        self,
        initial_probs: ArrayLike,
        transition_matrix: ArrayLike,
        observation_distribution: Distribution,
        num_steps: Any,
        *,
        time_varying: str | Collection[str] = (),
    ) -> None:
        if not isinstance(observation_distribution, Distribution):
            raise TypeError(
                f"{_OBSERVATIONS} must be one distribution with a member for each state, such as "
                f"Normal([0, 3], 1), not {observation_distribution!r}."
            )
        self.observation_distribution = observation_distribution
        self._set_time(num_steps, time_varying)
        super().__init__(initial_probs, transition_matrix)

    def _parts(self) -> dict[str, Any]:
        return {_OBSERVATIONS: self.observation_distribution}

    def _runtime_checks(self) -> list[Node]:
        """An invalid observation distribution in any state makes the whole model invalid."""
        each = self.observation_distribution
        if (valid := is_valid(each)).is_constant:
            return super()._runtime_checks()
        own_axes = last_axes(1 + (_OBSERVATIONS in self.time_varying))
        return [
            *super()._runtime_checks(),
            pg.all(pg.broadcast_to(valid, each.batch_shape), own_axes),
        ]

    def _event_shape(self) -> Shape:
        self._chain_log_probs()  # which checks the shapes
        return (self.num_steps, *self.observation_distribution.event_shape)

    @property
    def support(self) -> Constraint:
        one = self._mixture(pg.full(self._count, 1 / self._count)).support
        if is_box(one):  # bounds that differ across the batch would not line up with a series
            low, high = (x if x is None else f(x) for x, f in zip(one.bounds, (pg.min, pg.max)))
            entry = constraints.integer_interval if one.is_discrete else constraints.interval
            return constraints.independent(entry(low, high), self.event_dim)
        return constraints.independent(one, 1)

    # The states, given a series in which NaN marks a gap

    def filter(self, value: ArrayLike) -> Node:
        """P(z[t] = k | y[0], ..., y[t]), of shape (..., num_steps, K)."""
        return self._state_probs(
            self._forward(self._log_likelihoods(*self._with_gaps(*without_gaps(value))))
        )

    def smooth(self, value: ArrayLike) -> Node:
        """P(z[t] = k | all of y), of shape (..., num_steps, K)."""
        log_liks = self._log_likelihoods(*self._with_gaps(*without_gaps(value)))

        def back(ahead: Node, log_transition: Node, log_lik: Node) -> Pair:
            """From log p(y[t + 1 :] | z[t + 1]) to log p(y[t:] | z[t]), up to constants."""
            future = _normalise(pg.logsumexp(log_transition + ahead[..., None, :], -1))
            return future + log_lik, future

        _, futures = self._loop(back, pg.zeros_like(log_liks[0]), log_liks, reverse=True)
        return self._state_probs(self._forward(log_liks) + futures)

    def viterbi(self, value: ArrayLike) -> Node:
        """The most probable path of states, of shape (..., num_steps)."""
        log_liks = self._log_likelihoods(*self._with_gaps(*without_gaps(value)))
        return self._if_valid(self._backtrack(self._forward(log_liks, pg.max), 0.0))

    def _sample_states(self, rng: Keys, x: Node, observed: Node) -> Node:
        filtered = self._forward(self._log_likelihoods(x, observed))
        return self._backtrack(filtered, variates.gumbel(rng, filtered.shape, filtered.dtype))

    # The recursions

    @property
    def _count(self) -> Any:
        return self.initial_probs.shape[-1]

    def _chain_log_probs(self) -> Pair:
        """The logs of the initial probabilities and of the transition matrix."""
        count, first, log_transition = self._count, self.initial_probs, self.transition_matrix
        first = self._check_shape(
            _OBSERVATIONS, first, self.observation_distribution.batch_shape, (count,)
        )
        log_transition = self._check_shape(
            "transition_matrix", log_transition, log_transition.shape, (count, count)
        )
        return if_possible(pg.log(first)), if_possible(pg.log(log_transition))

    def _loop(self, step: Any, start: Node, rows: Any, reverse: bool = False) -> Pair:
        """Run `step(carry, log transition matrix at t, rows[t])` for each row in turn."""
        _, log_transition = self._chain_log_probs()
        if "transition_matrix" not in self.time_varying:
            return pg.loop(
                lambda carry, row: step(carry, log_transition, row), start, rows, reverse=reverse
            )
        rows = pg.moveaxis(log_transition, -3, 0)[: rows.shape[0]], rows
        return pg.loop(lambda carry, row: step(carry, *row), start, rows, reverse=reverse)

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        def step(before: Node, log_transition: Node, log_lik: Node) -> tuple[Node, None]:
            return pg.logsumexp(before[..., None] + log_transition, -2) + log_lik, None

        log_liks = self._log_likelihoods(x, observed)
        last, _ = self._loop(step, self._chain_log_probs()[0] + log_liks[0], log_liks[1:])
        return pg.logsumexp(last, -1)

    def _forward(self, log_liks: Node, total: Any = pg.logsumexp) -> Node:
        """log p(z[t], y[: t + 1]) up to a constant. With `pg.max`, that of the best path."""

        def step(ahead: Node, log_transition: Node, log_lik: Node) -> Pair:
            now = _normalise(ahead + log_lik)
            return total(now[..., None] + log_transition, -2), now

        first = self._chain_log_probs()[0] + pg.zeros_like(log_liks[0])
        _, scores = self._loop(step, first, log_liks)
        is_possible = pg.all(pg.max(scores[-1], -1) > -math.inf)
        return require(scores, is_possible, "no path of states can give this series")

    def _backtrack(self, scores: Node, noise: ArrayLike) -> Node:
        """From the end, pick the state with the best noisy score, given the one after it."""

        def step(later: Node, log_transition: Node, score: Node) -> Pair:
            into = pg.max(
                pg.where(self._one_hot(later)[..., None, :], log_transition, -math.inf), -1
            )
            state = pg.argmax(score + into, -1)
            return state, state

        scores = scores + noise
        last = pg.argmax(scores[-1], -1)
        _, earlier = self._loop(step, last, scores[:-1], reverse=True)
        return pg.moveaxis(pg.concatenate([earlier, last[None]]), 0, -1)

    def _one_hot(self, state: Node) -> Node:
        return state[..., None] == pg.arange(self._count)

    def _state_probs(self, scores: Node) -> Node:
        return self._if_valid(pg.moveaxis(pg.exp(_normalise(scores)), 0, -2))

    # The observations

    @property
    def _entries(self) -> Distribution:
        """The distribution of the observations, with the smallest events."""
        return unwrap_independent(self.observation_distribution)

    @property
    def _entries_have_marginals(self) -> bool:
        return isinstance(self._entries, GaussianVector) and has_marginals(self._entries)

    @property
    def _gap_rank(self) -> int:
        return 0 if self._entries_have_marginals else self._entries.event_dim

    def _time_axis(self, batch_rank: int) -> int:
        """Where time must be, for the observations' own batch axes to line up with a series."""
        return batch_rank if _OBSERVATIONS in self.time_varying else 0

    def _against_states(self, x: Node) -> Node:
        """A series, laid out to broadcast against the batch of the observations' distribution."""
        rank = x.ndim - self.event_dim
        return pg.expand_dims(pg.moveaxis(x, rank, self._time_axis(rank)), rank + 1)

    def _log_likelihoods(self, x: Node, observed: Node) -> Node:
        """log p(y[t] | z[t] = k), which is zero in a gap."""
        entries, rank = self._entries, x.ndim - self.event_dim
        x, observed = self._against_states(x), self._against_states(observed)
        if self._entries_have_marginals:
            assert isinstance(entries, Marginalisable)
            terms = entries.log_prob_observed(x, observed)
        else:
            whole, some = (f(observed, last_axes(entries.event_dim)) for f in (pg.all, pg.any))
            rule = f"a value of {type(entries).__name__} can be missing only as a whole"
            terms = pg.where(whole, entries.log_prob(x), 0)
            terms = require(terms, pg.all(whole == some), rule) if entries.event_dim else terms
        terms = pg.sum(terms, tuple(range(rank + 2, terms.ndim)))
        return pg.moveaxis(if_possible(terms) + self._zero, self._time_axis(rank), 0)

    def _complete(self, rng: Keys, x: Node, observed: Node) -> Node:
        """Draw a path, then an observation from every state, and keep those on the path."""
        rank, each = x.ndim - self.event_dim, self.observation_distribution
        time = self._time_axis(rank)
        chosen = self._one_hot(pg.moveaxis(self._sample_states(rng, x, observed), -1, time))
        if self._entries_have_marginals:
            every = pg.broadcast_to(self._against_states(x), chosen.shape + each.event_shape)
            mask = self._against_states(observed)
            assert isinstance(self._entries, SamplesMissing)
            draws = self._entries.sample_missing(rng, every, mask)
        else:
            draws = draw_from(each, rng, chosen.shape)
        chosen = pg.expand_dims(chosen, last_axes(each.event_dim))
        return pg.moveaxis(pg.sum(pg.where(chosen, draws, 0), rank + 1), time, rank)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._complete(rng, *self._all_missing(shape))

    def _mixture(self, probs: Node) -> Distribution:
        return MixtureSameFamily(Categorical(probs), self.observation_distribution)

    def _moment(self, name: str) -> Node:
        rank = len(self.batch_shape)
        shape = self.num_steps, *self.batch_shape, self._count
        scores = self._forward(pg.zeros(shape, self._dtype))
        each = self._mixture(pg.moveaxis(pg.exp(scores), 0, self._time_axis(rank)))
        return pg.moveaxis(getattr(each, name), self._time_axis(rank), rank)

    def _mean(self) -> Node:
        return self._moment("mean")

    def _variance(self) -> Node:
        return self._moment("variance")


def log_prob_given_other_steps(d: HiddenMarkovModel, x: Node, observed: np.ndarray) -> Node:
    """log p(y[t] | the other observed steps), for each t."""
    log_liks = d._log_likelihoods(*d._with_gaps(x, observed))
    return pg.moveaxis(pg.logsumexp(_log_states(d, log_liks) + log_liks, -1), 0, -1)


def draw_given_other_steps(d: HiddenMarkovModel, rng: Keys, x: Node, observed: np.ndarray) -> Node:
    """For each t by itself, a draw of y[t] given the other observed steps."""
    rank, logs = (
        x.ndim - d.event_dim,
        _log_states(d, d._log_likelihoods(*d._with_gaps(x, observed))),
    )
    steps = d._mixture(pg.moveaxis(pg.exp(logs), 0, d._time_axis(rank)))
    return pg.moveaxis(steps.sample(rng), d._time_axis(rank), rank)


def _log_states(d: HiddenMarkovModel, log_liks: Node) -> Node:
    """The log probabilities of each step's states, given the earlier and the later steps."""

    def forward(past: Node, log_transition: Node, log_lik: Node) -> Pair:
        return log_softmax(pg.logsumexp((past + log_lik)[..., None] + log_transition, -2)), past

    def back(ahead: Node, log_transition: Node, log_lik: Node) -> Pair:
        future = log_softmax(pg.logsumexp(log_transition + ahead[..., None, :], -1))
        return future + log_lik, future

    zeros = pg.zeros_like(log_liks[0])
    _, pasts = d._loop(forward, d._chain_log_probs()[0] + zeros, log_liks)
    _, futures = d._loop(back, zeros, log_liks, reverse=True)
    return log_softmax(pasts + futures)


def _normalise(scores: Node) -> Node:
    return scores - pg.logsumexp(scores, -1, keepdims=True)
