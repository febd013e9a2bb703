"""The guided proposal of a chain-binomial model, which draws only days that fit the counts.

The proposal and the resampling are twisted toward later counts (Guarniero, Johansen and Lee 2017).
An extended Kalman filter runs forward to find where to linearise. An information filter then runs
backward, and gives for each day the twisting function

    log p(later counts | sizes = centre + d) = gradient . d - d . curvature d / 2 + constant

Its errors cost a particle filter some variance, and never bias it. In these two filters all arrays
are flat over stages or moves, and groups.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.primitives.pointwise import transcendental
from probgraph.core.special.stirling import stirling_error
from probgraph.distributions.streams import RandomStream
from probgraph.inference.smc import Guide
from probgraph.models.epidemics.chain_binomial import Chain, draw_exits
from probgraph.models.epidemics.compartments import Infection, Values, infection_weights
from probgraph.models.epidemics.counts import Tally
from probgraph.models.epidemics.deterministic import initial_stages
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.observation import Series

# Small counts are far from normal, and too sharp a twisting function leaves the filter few
# particles. So it is raised to the power DAMPING, and every variance has a floor.
DAMPING, MIN_VARIANCE = 0.85, 0.3


class DayData(NamedTuple):
    """A day's data. Where nothing was recorded, the shares and the counts are 0.

    Attributes:
        x: Whatever the rates need.
        share: (moves,): the probability that a move is tallied.
        tally: (moves,): how many were.
        reads: (others, stages + moves): each other count's mean, from the new sizes and the moves.
        counts: (others,): those counts.
        dispersion: (others,): their variance is mean + dispersion mean^2.
    """

    x: Any
    share: Node
    tally: Node
    reads: Node
    counts: Node
    dispersion: Node


class Twisting(NamedTuple):
    """The twisting functions, with a row for each day.

    Attributes:
        centre, gradient, curvature: The quadratic in the sizes at the end of the day.
        before: The centre at its start.
        log_odds, odds_jacobian: With the sizes at before + d, later counts add
            log_odds + odds_jacobian d to the log odds of an untallied move.
    """

    centre: Node
    gradient: Node
    curvature: Node
    before: Node
    log_odds: Node
    odds_jacobian: Node


class _Linearization(NamedTuple):
    """A day's transition and observations, linearised in d for sizes of before + d.

    The tallies miss their means by `miss - sees d`, with the `precision`. The new sizes and the
    moves are `base + gain d`, plus untallied moves that have the variance `noise`.
    """

    before: Node
    miss: Node
    sees: Node
    precision: Node
    base: Node
    gain: Node
    noise: Node
    other_precision: Node


def twisting_functions(
    moments: Callable[[Node, Any], tuple[Node, Node]],
    effect: np.ndarray,
    start: Node,
    days: DayData,
) -> Twisting:
    """Compute the twisting functions, by a forward and then a backward filter.

    Args:
        moments: `(sizes, x) -> (mean, variance)` of each move's count.
        effect: (stages, moves): what one of each move adds to each size.
        start: (stages,): the sizes before the first day.
        days: The data, with a row for each day.
    """
    stages, moves = effect.shape
    keeps, adds = np.eye(stages + moves, stages), np.vstack([effect, np.eye(moves)])

    def linearize(sizes: Node, day: DayData) -> _Linearization:
        mean, variance = moments(sizes, day.x)
        jacobian, hidden = pg.jacobian(mean, sizes), 1 - day.share
        base = keeps @ sizes + adds @ (day.tally + hidden * mean)
        level = (pg.maximum(day.reads @ base, 0) + day.counts) / 2
        return _Linearization(
            sizes,
            day.tally - day.share * mean,
            day.share[:, None] * jacobian,
            1 / (day.share * variance + MIN_VARIANCE),
            base,
            keeps + adds @ (hidden[:, None] * jacobian),
            hidden * (variance + MIN_VARIANCE),
            1 / (level * (1 + day.dispersion * level) + MIN_VARIANCE),
        )

    def forward(belief: tuple[Node, Node], day: DayData) -> tuple[Any, Any]:
        line = linearize(belief[0], day)
        d, spread = _kalman_update(
            pg.zeros(stages), belief[1], line.sees, line.miss, line.precision
        )
        mean = line.base + line.gain @ d
        spread = line.gain @ spread @ line.gain.T + (adds * line.noise) @ adds.T
        mean, spread = _kalman_update(mean, spread, day.reads, day.counts, line.other_precision)
        centre = pg.maximum(mean[:stages], 0)
        return (centre, spread[:stages, :stages]), (line, centre)

    def backward(
        later: tuple[Node, Node], row: tuple[DayData, _Linearization, Node]
    ) -> tuple[Any, Any]:
        day, line, centre = row
        origin, weighted = keeps @ centre, day.reads.T * line.other_precision
        gradient: Any = keeps @ later[0] + weighted @ (day.counts - day.reads @ origin)
        curvature: Any = keeps @ later[1] @ keeps.T + weighted @ day.reads
        gradient, curvature = _kalman_update(
            gradient, curvature, adds.T, pg.zeros(moves), line.noise
        )
        gradient, curved = gradient - curvature @ (line.base - origin), curvature @ line.gain
        weighted = line.sees.T * line.precision
        now = (
            line.gain.T @ gradient + weighted @ line.miss,
            line.gain.T @ curved + weighted @ line.sees,
        )
        ahead, log_odds = (
            (DAMPING * x for x in later),
            (DAMPING * adds.T @ x for x in (gradient, -curved)),
        )
        return now, Twisting(centre, *ahead, line.before, *log_odds)  # type: ignore[call-arg]

    nothing = pg.zeros(stages), pg.zeros((stages, stages))
    _, (lines, centres) = pg.loop(forward, (start, nothing[1]), days)
    return pg.loop(backward, nothing, (days, lines, centres), reverse=True)[1]


def _kalman_update(
    vector: Any, matrix: Any, rows: Any, targets: Node, precisions: Node
) -> tuple[Node, Node]:
    """Kalman's update of a mean and a covariance, for one noisy value of row . x at a time.

    With targets of 0, the same algebra adds noise of those variances to a gradient and a curvature.
    """

    def update(pair: tuple[Node, Node], each: tuple[Node, Node, Node]) -> tuple[Any, None]:
        (vector, matrix), (row, target, precision) = pair, each
        along = matrix @ row
        gain = along * (precision / (1 + precision * (row @ along)))
        return (vector + gain * (target - row @ vector), matrix - pg.outer(gain, along)), None

    # No update damps an asymmetry, so one from rounding would grow as the epidemic does.
    return pg.loop(update, (vector, (matrix + matrix.T) / 2), (rows, targets, precisions))[0]


# The proposal


MAX_TILT = 4.0  # the largest factor by which twisting changes a move's odds
_MAX_FACTORS = 18  # a product of this many sizes is finite for any population


class DayGuidance(NamedTuple):
    """What one day's proposal reads from the counts.

    Attributes:
        tallies: For each tallied move, the count and the probability of being counted. Both are 0
            on a day that was not recorded.
        needs: For each of `GuidedProposal.pools`, how many it must hold at the end of the day.
        counts_later: For each series, whether it counts anyone later.
        twisting: The approximate likelihood of the later counts.
    """

    tallies: dict[str, tuple[Node, Node]]
    needs: list[Node]
    counts_later: list[Node]
    twisting: Twisting


class GuidedProposal:
    """Builds the `Guide` of a stochastic epidemic, from four rules.

    1. A move that is tallied takes the tally, and then draws those who were not counted.
    2. Where the next days' tallies need more people than are in line for them, as many are moved
       up as it takes.
    3. A particle whose outbreak is over dies at once if anyone is counted later.
    4. The other draws and the resampling are twisted toward the later counts.

    Attributes:
        series: The series that count each day's own events. Others are left to the filter.
        tallied: By move, the series that tallies it group by group.
        pools: (stages, moves, days): only those in the stages can make the moves within the days.
    """

    def __init__(self, model: Epidemic, chain: Chain, p: Values, initial: Values, inputs: Any):
        self.model, self.chain, self.p, self.initial, self.inputs = model, chain, p, initial, inputs
        self.groups = model.population.sizes.shape
        self.width = math.prod(self.groups)
        self.series = [x for x in model.series if len(x.lags) == 1 and not x.counts.weekday]
        self.tallied = {
            x.of: x
            for x in self.series
            if isinstance(x.counts, Tally)
            and x.of in chain.moves
            and x.daily.shape[1:] == self.groups
        }
        self.pools = list(self._pools())

    @property
    def guide(self) -> Guide:
        return Guide(
            self.propose, self.guidance, self.lookahead, [x.name for x in self.tallied.values()]
        )

    def guidance(self, observed: Mapping[str, Node]) -> DayGuidance:
        seen = {}
        for x in self.series:
            y = pg.broadcast_to(pg.astype(observed[x.name], float), x.daily.shape)
            seen[x.name] = pg.where(pg.isnan(y), 0.0, y), ~pg.isnan(y)
        tallies = {
            move: (seen[x.name][0], seen[x.name][1] * self.p[x.variable_name("reporting")])
            for move, x in self.tallied.items()
        }
        needs = [
            _total_ahead(sum(tallies[k][0] for k in moves), days) for _, moves, days in self.pools
        ]
        days = self.model.calendar.days
        counts_later = [
            _total_ahead(seen[x.name][0], days).reshape(days, -1).sum(1) > 0 for x in self.series
        ]
        return DayGuidance(tallies, needs, counts_later, self._twisting(seen, tallies))

    def propose(
        self, rng: RandomStream, state: Node, x: Any, today: DayGuidance
    ) -> tuple[Node, Node]:
        """The day's moves, and the log of p(moves, tallies) / q(moves).

        Of n people, y[j] are tallied on move j and f[j] more are forced to it. With h[j] the
        probability of an untallied move and t[j] its tilt, the rest are drawn with the odds
        h[j] t[j] and give e[j] more. Then

            p / q = n! / rest! Z^rest prod (p r)^y / y! h^f e! / (e + f)! t^-e,   Z = stay + sum h t
        """
        chain, sizes = self.chain, self.chain.sizes(state)
        probs, stays = chain.probabilities(sizes, {**self.p, **x[1]}, x[0])
        jacobian = self._block_product(
            today.twisting.odds_jacobian, self._offsets(sizes, today.twisting.before)
        )
        log_odds = dict(
            zip(chain.moves, map(pg.add, self._blocks(today.twisting.log_odds), jacobian))
        )
        counts: dict[str, Node] = {}
        terms, is_possible = [], pg.asarray(True)
        for source, names in reversed(chain.exits.items()):  # so that a pool's exits are known
            size, least, odds, tilts, forced = sizes[source], [], [], [], []
            for name in names:
                tally, share = today.tallies.get(name, (0.0, 0.0))
                hidden, short = (
                    probs[name] * (1 - share),
                    self._shortfall(name, sizes, counts, today),
                )
                tilt = pg.clip(1 + log_odds[name], 1 / MAX_TILT, MAX_TILT)
                deficit: Any = 0.0
                if name in today.tallies:
                    terms += [
                        pg.special.xlogy(tally, probs[name] * share),
                        -pg.special.gammaln(tally + 1),
                    ]
                if short is not None:
                    # Given at least f moves, the mean m of the further ones shrinks about so.
                    deficit = pg.maximum(short - tally, 0)
                    tilt *= (1 + size * hidden) / (1 + size * hidden + deficit)
                    terms.append(pg.special.xlogy(deficit, hidden))
                least.append(tally + deficit)
                odds.append(hidden * tilt)
                tilts.append(tilt)
                forced.append(None if short is None else deficit)
            taken = pg.minimum(sum(least), size)
            is_possible &= pg.all(sum(least) <= size)
            terms += [
                log_falling(size, taken),
                pg.special.xlogy(size - taken, sum(odds, stays[source])),
            ]
            extras = draw_exits(rng, size - taken, odds, stays[source])
            for name, extra, floor, tilt, deficit in zip(names, extras, least, tilts, forced):
                counts[name] = floor + extra
                terms.append(-extra * pg.log(tilt))
                terms += [] if deficit is None else [-log_falling(extra + deficit, deficit)]
        after = chain.apply_moves(sizes, counts)
        for series, counts_later in zip(self.series, today.counts_later):
            is_possible &= ~counts_later | pg.any(sum(after[k] for k in self._sources(series)) > 0)
        weight = sum(pg.sum(pg.broadcast_to(term, self.groups)) for term in terms)
        return chain.next_state(state, counts), pg.where(is_possible, weight, -np.inf)

    def lookahead(self, state: Node, today: DayGuidance) -> Node:
        d = self._offsets(self.chain.sizes(state), today.twisting.centre)
        parts = zip(
            d,
            self._blocks(today.twisting.gradient),
            self._block_product(today.twisting.curvature, d),
        )
        return pg.sum(sum(x * (gradient - curved / 2) for x, gradient, curved in parts))

    def _pools(self) -> Iterator[tuple[set[str], list[str], int]]:
        ends = self.chain.moves
        for source, names in self.chain.exits.items():
            moves, pool, days = [name for name in names if name in self.tallied], {source}, 1
            # Once a pool takes in where the moves lead, one person could make them twice.
            while moves and pool.isdisjoint(ends[name][1] for name in moves):
                wider = pool | {a for a, b in ends.values() if b in pool}
                if wider == pool:
                    break
                yield pool, moves, days
                pool, days = wider, days + 1

    def _shortfall(
        self, name: str, sizes: Values, counts: Values, today: DayGuidance
    ) -> Node | None:
        """The least count of a move, if it is the last that can fill some pool today."""
        after, shortfalls = self.chain.apply_moves(sizes, counts), []
        for (pool, _, _), need in zip(self.pools, today.needs):
            into = {k for k, (a, b) in self.chain.moves.items() if a not in pool and b in pool}
            if into - counts.keys() == {name}:
                shortfalls.append(need - sum(after[k] for k in self.chain.stages if k in pool))
        return pg.max(pg.stack(shortfalls), 0) if shortfalls else None

    def _sources(self, series: Series) -> list[str]:
        """The stages that are all empty only once the series can count nobody any more."""
        chain, flows = self.chain, self.chain.compartments.flows
        # A subclass may add infections from elsewhere, which need nobody here to be infectious.
        caused = {name for name, flow in flows.items() if type(flow.rate) is Infection}
        found = {
            stage
            for name in caused
            for k in infection_weights(flows[name])
            for stage in chain.parts(k)
        }
        if series.of not in flows:
            found |= set(chain.parts(series.of))
        elif series.of not in caused:
            found.add(chain.moves[series.of][0])
        for _ in chain.moves:
            found |= {a for k, (a, b) in chain.moves.items() if b in found and k not in caused}
        return [stage for stage in chain.stages if stage in found]

    def _twisting(self, seen: Mapping[str, Any], tallies: Mapping[str, Any]) -> Twisting:
        chain, days = self.chain, self.model.calendar.days

        def moments(flat: Node, x: Any) -> tuple[Node, Node]:
            sizes = dict(zip(chain.stages, self._blocks(flat)))
            probs, _ = chain.probabilities(sizes, {**self.p, **x[1]}, x[0])
            means = {name: sizes[source] * probs[name] for name, (source, _) in chain.moves.items()}
            return self._flat(means.values()), self._flat(
                [x * (1 - probs[k]) for k, x in means.items()]
            )

        def by_move(part: int) -> Node:
            arrays = [tallies[k][part] if k in tallies else 0.0 for k in chain.moves]
            return pg.stack([pg.broadcast_to(x, (days, *self.groups)) for x in arrays], 1).reshape(
                days, -1
            )

        entries = [*chain.stages, *chain.moves]
        reads, counts = [pg.zeros((days, 0, len(entries) * self.width))], [pg.zeros((days, 0))]
        dispersions = list(counts)
        for x in self.series:
            if self.tallied.get(x.of) is not x:
                y, is_seen = (each.reshape(days, -1) for each in seen[x.name])
                picks = np.eye(self.width) if x.daily.ndim == 2 else np.ones((1, self.width))
                picks = picks * pg.broadcast_to(self.p[x.variable_name("reporting")], (self.width,))
                row = pg.concatenate([picks * float(k in chain.parts(x.of)) for k in entries], 1)
                reads.append(is_seen[..., None] * row)
                counts.append(y)
                dispersions.append(
                    pg.broadcast_to(self.p.get(x.variable_name("phi_inv"), 0.0), y.shape)
                )
        others = (pg.concatenate(arrays, 1) for arrays in (reads, counts, dispersions))
        effect = [[(k == b) - (k == a) for a, b in chain.moves.values()] for k in chain.stages]
        start = self._flat(initial_stages(chain.compartments, self.initial).values())
        data = DayData(self.inputs, by_move(1), by_move(0), *others)
        return twisting_functions(moments, np.kron(effect, np.eye(self.width)), start, data)

    def _flat(self, blocks: Collection[Any]) -> Node:
        return pg.ravel(pg.stack([pg.full(self.groups, x, float) for x in blocks]))

    def _blocks(self, flat: Node) -> list[Node]:
        """A flat array's part for each stage or move."""
        blocks = flat.reshape(-1, *self.groups, *flat.shape[1:])
        return [blocks[k] for k in range(blocks.shape[0])]

    def _offsets(self, sizes: Values, centre: Node) -> list[Node]:
        return [x - at for x, at in zip(sizes.values(), self._blocks(centre))]

    def _block_product(self, matrix: Node, vector: list[Node]) -> list[Node]:
        """A product by blocks, so that each stage stays an array of its own over particles."""
        width, rows = self.width, []
        for row in self._blocks(matrix):
            parts = (row[..., k * width : (k + 1) * width] * x for k, x in enumerate(vector))
            rows.append(pg.sum(sum(parts), -1))
        return rows


def _total_ahead(counts: Any, days: int) -> Node:
    """For each day, the total over the `days` that follow it."""
    totals = pg.cumsum(counts, 0)
    return totals[np.minimum(np.arange(counts.shape[0]) + days, counts.shape[0] - 1)] - totals


def _log_falling(n: jax.Array, k: jax.Array) -> jax.Array:
    """On most days k is small for every particle, and then one logarithm will do."""

    def by_product() -> jax.Array:
        def times(j: jax.Array, product: jax.Array) -> jax.Array:
            return product * jnp.where(j < k, n - j, 1)

        return jnp.log(lax.fori_loop(0, most.astype(int), times, jnp.ones_like(n)))

    most = jnp.max(k)
    return lax.cond(most <= _MAX_FACTORS, by_product, lambda: _by_stirling(jnp, n, k))


def _by_stirling(xp: ModuleType, n: Any, k: Any) -> Any:
    """XLA's log gamma would keep the filter's loop from becoming one kernel."""
    error, rest = getattr(stirling_error, "numpy" if xp is np else "jax"), n - k + 1
    return (rest - 0.5) * xp.log1p(k / rest) + k * (xp.log(n + 1) - 1) + error(n + 1) - error(rest)


# log(n! / (n - k)!)
log_falling = transcendental("log_falling", partial(_by_stirling, np), _log_falling, None, None)
