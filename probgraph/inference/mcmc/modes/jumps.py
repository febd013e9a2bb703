"""An exact jump between modes, and the chains that take one before each trajectory.

Each mode k has a map x = T_k(z), under which it is nearly a unit normal, and so a fitted density
q_k. A point belongs to mode k with probability r_k(x) = q_k(x) / sum_j q_j(x). The chains sample
the pair (x, k) from p(x) r_k(x), whose margin is the posterior p whatever the fits are. A draw is:

1. Choose k given x.
2. Jump. Keep z, and choose among the points T_j(z) in proportion to p(T_j z) r_j(T_j z) |T_j'(z)|.
   For two modes, this is a Metropolis step with Barker's (1965) rule of acceptance.
3. Take a trajectory to x', with the metric and step of the mode. It is reversible for p, so it is
   accepted with probability min(1, r_k(x') / r_k(x)).

The augmented target is that of Pompe, Holmes and Latuszynski (2020). Positions x are in the
centring of the first mode, with no transform. Positions y are in a mode's own coordinates.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probgraph.inference.mcmc.kernels.hamiltonian import DrawStats
from probgraph.inference.mcmc.kernels.yeo_johnson import untransform
from probgraph.inference.mcmc.state import AdaptedState, Backend, DrawPlan, Mode
from probgraph.ppl.density.recentring import Recentring

DEGREES_OF_FREEDOM = 30  # of q_k, so that a mode keeps its own tails
_STREAM = 1  # keeps these random numbers apart from others of the same seed


class Destinations(NamedTuple):
    """The images of some points z in every mode. Each array has the leading axes (mode, row)."""

    own: np.ndarray  # y
    lp: np.ndarray  # of y
    gradients: np.ndarray
    log_shares: np.ndarray  # log r_j
    log_weights: np.ndarray


def convert(
    recentring: Recentring | None, y: np.ndarray, old: AdaptedState, new: AdaptedState
) -> tuple[np.ndarray, np.ndarray]:
    """Rows in the coordinates of `old` as rows in those of `new`, and log |d new / d old|."""
    with np.errstate(all="ignore"):
        x, log_det = untransform(old.transform, y)
        log_det = log_det + np.zeros(len(y))
        if recentring is not None and len(y) and not np.array_equal(old.centring, new.centring):
            # The conversion builds a graph for each number of rows.
            padded = np.resize(x, (1 << (len(x) - 1).bit_length(), x.shape[1]))
            x, stretch = (
                a[: len(y)] for a in recentring.convert(padded, old.centring, new.centring)
            )
            log_det += np.log(stretch).sum(axis=1)
        if new.transform is not None:
            x = new.transform.inverse(x)
            log_det -= new.transform.forward(x)[2].sum(axis=1)
    return x, log_det


class Jumps:
    """The jump between some modes.

    Attributes:
        common: A state whose coordinates are those of x.
    """

    def __init__(self, backend: Backend, recentring: Recentring | None, modes: Sequence[Mode]):
        self._backend, self._recentring, self._modes = backend, recentring, modes
        self.common = modes[0].chains._replace(transform=None)

    def to_common(self, k: int, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x, and log |dx / dy|."""
        return convert(self._recentring, y, self._modes[k].chains, self.common)

    def assign(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log r_k(x), of shape (mode, row), and the point z under each mode's map."""
        log_q, points = [], []
        with np.errstate(all="ignore"):
            for mode in self._modes:
                y, log_det = convert(self._recentring, x, self.common, mode.chains)
                points.append(z := mode.shape.whiten(y - mode.centre))
                decay = np.log1p(np.einsum("ij,ij->i", z, z) / DEGREES_OF_FREEDOM)
                power = (DEGREES_OF_FREEDOM + z.shape[1]) / 2
                log_q.append(log_det - mode.shape.log_det - power * decay)
        return _normalise(np.array(log_q)), np.array(points)

    def destinations(self, z: np.ndarray) -> Destinations:
        modes, numbers = self._modes, np.arange(len(self._modes))
        own = np.array([mode.centre + mode.shape.colour(z) for mode in modes])
        found = [self._backend.evaluate_many(mode.chains, y) for mode, y in zip(modes, own)]
        lp, gradients = map(np.array, zip(*found))
        x = np.concatenate([self.to_common(k, y)[0] for k, y in enumerate(own)])
        log_shares = self.assign(x)[0].reshape(len(modes), len(modes), -1)[numbers, numbers]
        log_weights = lp + log_shares + np.array([[mode.shape.log_det] for mode in modes])
        return Destinations(own, lp, gradients, log_shares, log_weights)

    def spectral_gap(self) -> float:
        """The rate at which a chain forgets its mode, from the jumps out of each mode's draws.

        The kept draws cannot tell it: a chain may never enter a heavy mode, or only its fringe.
        """
        rows = []
        for mode in self._modes:
            z = mode.shape.whiten(mode.draws.positions - mode.centre)
            rows.append(np.exp(_normalise(self.destinations(z).log_weights)).mean(axis=1))
        return float(1 - np.sort(np.abs(np.linalg.eigvals(rows)))[-2])

    def draws(
        self, x: np.ndarray, plan: DrawPlan, seed: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Go on from x without end, yielding each chain's position and row of `DrawStats`.

        A draw depends on the position, the seed and its own number alone.
        """
        for number in itertools.count(plan.first_draw):
            rng = np.random.default_rng(
                np.random.SeedSequence(seed, spawn_key=(_STREAM, 0, number))
            )
            x, table = self._draw(x, plan._replace(first_draw=number), rng)
            yield x, table

    def _draw(
        self, x: np.ndarray, plan: DrawPlan, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        chains = np.arange(len(x))
        log_shares, z = self.assign(x)
        origins = _choose(log_shares, rng)
        found = self.destinations(z[origins, chains])
        can_jump = np.isfinite(found.log_weights[origins, chains])
        labels = np.where(can_jump, _choose(found.log_weights, rng), origins)
        y, lp, gradients, log_share, _ = (each[labels, chains] for each in found)

        tunings = [mode.chains for mode in self._modes]
        moved, table = self._backend.transition(tunings, labels, (y, lp, gradients), plan, rng)
        ends, end_lp = np.array([y, moved]), np.array([lp, DrawStats.of(table).lp])
        for k in np.unique(labels).tolist():
            members = labels == k
            common, log_det = self.to_common(k, ends[:, members].reshape(-1, x.shape[1]))
            ends[:, members] = common.reshape(2, -1, x.shape[1])
            end_lp[:, members] -= log_det.reshape(2, -1)
        log_ratio = self.assign(ends[1])[0][labels, chains] - log_share
        is_accepted = (rng.exponential(size=len(x)) > -log_ratio).astype(int)
        DrawStats.of(table).lp[:] = end_lp[is_accepted, chains]
        return ends[is_accepted, chains], table


def burn_in(gap: float) -> int:
    """The draws with jumps that end the warm-up, in which each chain forgets its first mode."""
    return int(np.clip(10 / max(gap, 1e-9), 20, 100))


def _normalise(log_weights: np.ndarray) -> np.ndarray:
    """The log of each column's shares. They are equal if none has any weight."""
    logs = np.where(np.isfinite(log_weights), log_weights, -np.finfo(float).max / 2)
    logs = logs - logs.max(axis=0)
    return logs - np.log(np.exp(logs).sum(axis=0))


def _choose(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row for each column, in proportion to the weights, by the Gumbel-max trick."""
    return np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=0)
