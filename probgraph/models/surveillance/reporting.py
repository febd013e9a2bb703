"""How much the newest counts will still grow, learned from how earlier ones were revised."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.models.surveillance.table import CountTable
from probgraph.ppl import Model

if TYPE_CHECKING:
    import pandas as pd

DEGREES_OF_FREEDOM = 4
MIN_SIZE = 0.001  # of a revision, since counts that never change would have a scale of zero
HALF_LIFE = 70  # days
NEGLIGIBLE = 1e-30  # the weight of padding, since zeros are simplified to another program
MIN_MISSED = 20  # a zero that grew to this much was a missed report, and not a small count


class Revisions(NamedTuple):
    """The newest counts of each publication, oldest publication first and today's last.

    Attributes:
        first: (publication, age, place): the counts as they were published.
        latest: The same counts as they are known today.
        level: The mean count around each, at the time.
        days: (publication,): how long before today each one ended.
    """

    first: np.ndarray
    latest: np.ndarray
    level: np.ndarray
    days: np.ndarray

    @property
    def usable(self) -> np.ndarray:
        """Which counts show how reports come in."""
        missed = (self.first == 0) & (self.latest >= MIN_MISSED)
        return (self.first >= 0) & (self.latest >= 0) & ~missed & (self.days > 0)[:, None, None]

    @property
    def weights(self) -> np.ndarray:
        """Each count's weight in the likelihood, which halves with each `HALF_LIFE` of age."""
        newest = self.days[self.usable.any((1, 2))].min()
        return self.usable * 0.5 ** (np.maximum(self.days - newest, 0) / HALF_LIFE)[:, None, None]


def max_age(every: int) -> int:
    """The number of periods after which a count is taken to be complete."""
    return 28 if every == 1 else 8


def revisions(table: CountTable) -> Revisions:
    """The table's recent snapshots, padded so that the shapes depend only on the places."""
    import pandas as pd

    today, ages, kept = table.counts.index[-1], max_age(table.every), 42 if table.every == 1 else 16
    ends = [*sorted(end for end in table.snapshots if end < today)[-kept:], today]
    around = 7 if table.every == 1 else 3

    def newest(counts: pd.DataFrame, end: pd.Timestamp) -> np.ndarray:
        dates = pd.date_range(end=end, periods=ages + around - 1, freq=f"{table.every}D")
        return counts.reindex(index=dates[::-1], columns=table.counts.columns).to_numpy(float)

    first = np.full((kept + 1, ages + around - 1, table.counts.shape[1]), np.nan)
    latest = first.copy()
    first[-len(ends) :] = [
        newest(table.counts if end == today else table.snapshots[end], end) for end in ends
    ]
    latest[-len(ends) :] = [newest(table.counts, end) for end in ends]
    windows = np.lib.stride_tricks.sliding_window_view(first, around, axis=1)
    level = (np.nansum(abs(windows), -1) + 1) / np.maximum(np.isfinite(windows).sum(-1), 1)
    days = np.pad([(today - end).days for end in ends], (kept + 1 - len(ends), 0), "edge")
    return Revisions(first[:, :ages], latest[:, :ages], level, days)


def reporting_delays(table: CountTable) -> Model:
    """The model of revisions behind `nowcast`.

    A count y that is a periods old in publication k, for place p, ends as N, with

        log((N + ½) / (y + ½)) ~ StudentT(4, m, s)
        m = typical[a] (common[a] + lag[a, p] + drift[k, a] + weekday[k, a])
        s² = (spread[a]² + 0.2²) local[a, p]² + small typical[a] / level

    This is a chain ladder on the log scale, and m may be negative, for corrections. `typical` and
    `local` are the mean sizes of the revisions, which set the units, and `level` is the mean count.
    `weekday` is that of the publication, for daily counts. Delays change, so `drift` is a random
    walk, and a publication's weight in the likelihood halves every ten weeks. `lag` and `drift`
    each have a part for all ages, and a part for the first report alone, which depends most on a
    deadline. Each count in a snapshot is compared with today's, less what that has still to gain,
    so any gaps are allowed.

    `remaining` and `remaining_scale`, of shape (age, place), are m and s for today's counts.
    """
    table = CountTable.of(table)
    seen = revisions(table)
    if not seen.usable.any():
        raise ValueError(
            "Reporting delays are learned from earlier snapshots of the counts, and this table has "
            "none that share its dates and places. Give it snapshots or a reporting triangle."
        )
    age = np.arange(max_age(table.every))
    m = Model(coords={"age": age, "place": list(table.counts.columns)})
    cells = ("publication", "age", "place")

    after, before = (np.where(seen.usable, x, 0) + 0.5 for x in (seen.latest, seen.first))
    revision = np.log(after / before)
    pooled, by_place = _typical_sizes(revision, seen)
    typical = m.data("typical", pooled, dims="age")
    local = m.data("local", by_place, dims=cells[1:])

    common = m.latent("common", dist.Normal(0, 3), dims="age")
    scope = np.array([age >= 0, age == 0], float)  # the first report also has its own lag and drift
    lag = scope.T @ m.latent("lag", dist.StudentT(4, 0, 0.5), shape=(2, table.counts.shape[1]))
    weeks = np.minimum(-np.diff(seen.days) / 7, 8)
    since = np.triu(np.tile(np.sqrt(weeks), (len(seen.days), 1)))
    shocks = m.latent("shocks", dist.Normal(0, 0.1), shape=(len(weeks), 2))
    common += m.data("since", since) @ shocks @ scope
    if table.every == 1:  # the first four ages have their own weekday effects, and the rest share
        weekday = m.latent("weekday", dist.ZeroSumNormal(0.5, 7), shape=(5, 7))[np.minimum(age, 4)]
        common += m.data("days_ago", np.eye(7)[seen.days % 7]) @ weekday.T
    remaining = typical[:, None] * (common[:, :, None] + lag)

    spread = m.latent("spread", dist.LogNormal(-0.7, 0.7), dims="age")
    small = 0.5 + m.latent("small", dist.LogNormal(0, 1.5))  # late reports are at least Poisson
    level = m.data("level", seen.level, dims=cells)
    scale = pg.sqrt((spread[:, None] ** 2 + 0.2**2) * local**2 + small * typical[:, None] / level)
    today = m.deterministic("remaining", remaining[-1], dims=cells[1:])
    m.deterministic("remaining_scale", scale[-1], dims=cells[1:])

    # A snapshot's count has since made its remaining growth, less what today's still has ahead.
    age_now = np.minimum(age + np.maximum(seen.days // table.every, 1)[:, None], len(age))
    now = m.data("age_now", age_now, dims=cells[:2])
    mean = remaining - pg.concatenate([today, pg.zeros((1, table.counts.shape[1]))])[now]
    share = pg.sqrt(1 - 0.9 * (pg.concatenate([typical, [0.0]])[now] / typical) ** 2)[:, :, None]
    law = dist.StudentT(DEGREES_OF_FREEDOM, mean, share * scale)
    terms = law.log_prob(m.data("revision", revision, dims=cells))
    weight = m.data("weight", seen.weights + NEGLIGIBLE, dims=cells)
    m.factor("revisions", pg.sum(weight * terms))
    return m


def _typical_sizes(revision: np.ndarray, seen: Revisions) -> tuple[np.ndarray, np.ndarray]:
    """The mean size of a revision by age, and by (age, place), which is shrunk towards that."""
    weights, sizes = seen.weights * np.sqrt(seen.level), np.minimum(abs(revision), 3)
    pooled = np.sum(weights * sizes, (0, 2)) / np.maximum(weights.sum((0, 2)), 1e-9)
    pooled = np.maximum.accumulate(pooled[::-1])[::-1] + MIN_SIZE * np.linspace(2, 1, len(pooled))
    local = (np.sum(seen.weights * sizes, 0) + 3 * pooled[:, None]) / (seen.weights.sum(0) + 3)
    return pooled, local
