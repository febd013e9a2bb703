"""Which variables mix badly, judged from every one of their scalars and every chain."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from probgraph.inference import convergence, entries, results
from probgraph.inference.devices import available_cores

R_HAT_LIMIT = 1.01
FALSE_ALARM_RATE = 0.002  # of the R-hat warning, among healthy scalars that mix about as well
ESS_PER_CHAIN, ENOUGH_ESS = 100, 400
ESS_PER_GROUP = 10  # the least that R-hat's limit assumes of a half-chain or a superchain
MIN_DRAWS = 8  # in a chain, to tell its autocorrelation
BLOCK_ENTRIES, MAX_THREADS = 2**17, 8  # which bound the working memory
LARGEST = 1e300  # infinities are ranked as this, so that their differences are numbers

Statistic = Callable[[np.ndarray], np.ndarray]


def of_each_scalar(statistic: Statistic, scalars: np.ndarray, *shape: int) -> np.ndarray:
    """Map (scalar, chain, draw) to (scalar, *shape) in blocks. A constant or a NaN gives NaN."""
    found = np.full((len(scalars), *shape), np.nan)
    if not scalars.size:
        return found
    step = max(BLOCK_ENTRIES // scalars[0].size, 1)

    def fill(start: int) -> None:
        block = scalars[start : start + step].astype(float, order="C")
        usable = results.varies(block.clip(-LARGEST, LARGEST, out=block))
        if usable.any():
            found[start : start + step][usable] = statistic(
                block if usable.all() else block[usable]
            )

    starts = range(0, len(scalars), step)
    threads = min(len(starts), available_cores(), MAX_THREADS)
    if threads == 1 or scalars[0].size > BLOCK_ENTRIES:
        for start in starts:
            fill(start)
    else:
        with ThreadPoolExecutor(threads, "probgraph-diagnose") as pool:  # NumPy releases the GIL
            list(pool.map(fill, starts))
    return found


def least_ess(draws: np.ndarray, ess: Statistic) -> float:
    """The smallest `ess` in an array of shape (chain, draw, ...), or NaN if none can be told."""
    if draws.shape[1] < 4:
        return np.nan
    return float(np.fmin.reduce(of_each_scalar(ess, entries.scalars(draws)), initial=np.nan))


def are_separated(scalars: np.ndarray) -> np.ndarray:
    """Whether a wide gap parts some chains from the rest, for each of (scalar, chain, draw).

    R-hat averages over the chains, so among hundreds it misses a few that are in another mode. The
    gap must exceed a typical chain's range, and twice the interquartile range of their middles.
    """
    _, chains, length = scalars.shape
    if chains < 2 or length < MIN_DRAWS:
        return np.zeros(len(scalars), bool)
    # Ranges that leave a gap do so however their lower and upper ends are paired.
    low, high = scalars.min(axis=2), scalars.max(axis=2)
    with np.errstate(invalid="ignore"):
        gap = (np.sort(low)[:, 1:] - np.sort(high)[:, :-1]).max(axis=1)
        if not (gap > 0).any():
            return np.zeros(len(scalars), bool)
        first, third = np.quantile((low + high) / 2, [0.25, 0.75], axis=1)
        return gap > np.maximum(np.median(high - low, axis=1), 2 * (third - first))


class Fault(NamedTuple):
    """A variable's worst entry by flat index, its statistic, and how many entries are at fault."""

    name: str
    entry: int
    value: float
    entries: int


class Survey:
    """The R-hat and the ESS of every scalar of some variables, each of shape (chain, draw, ...).

    With `superchains`, R-hat is nested. The ESS is the lesser of the bulk and the tail ESS.
    """

    def __init__(self, variables: Mapping[str, np.ndarray], superchains: int | None) -> None:
        self.chains, self.length = next(iter(variables.values())).shape[:2]
        self.superchains = superchains
        self.enough_ess = min(ESS_PER_CHAIN * self.chains, ENOUGH_ESS)
        tables = [of_each_scalar(self._measure, entries.scalars(x), 4) for x in variables.values()]
        self._names, self._ends = list(variables), np.cumsum([len(x) for x in tables])
        self._r_hat, self._ess, self._folded_ess, self._is_separated = np.concatenate(tables).T

    @property
    def is_too_short(self) -> bool:
        """Whether something varies, but nothing can be told of it."""
        return not self._can_tell and not np.isnan(self._is_separated).all()

    def high_r_hat(self) -> list[Fault]:
        """The variables whose R-hat is over 1.01 and over what chance gives, worst first."""
        groups, ess = self.superchains or 2 * self.chains, self._ess
        high = self._r_hat > R_HAT_LIMIT
        # Only scalars that mix about as slowly could reach the same R-hat by chance. Copies and
        # multiples of one have the same ESS and R-hat, and count once.
        distinct = np.unique(np.column_stack([ess, self._r_hat]).round(8), axis=0)[:, 0]
        rivals = np.searchsorted(distinct, 2 * ess[high], "right")
        limit = _chance_r_hat(np.fmin(ess, self._folded_ess)[high], groups, rivals)
        if self.length >= MIN_DRAWS:
            # Chains that disagree have a low ESS, which must not excuse their R-hat. Nor may any
            # number of other scalars.
            least = max(self.enough_ess, ESS_PER_GROUP * groups)
            limit = np.minimum(limit, _chance_r_hat(np.array([least]), groups, np.ones(1)))
        high[high] = self._r_hat[high] > limit
        return self._faults(high, self._r_hat, worst=np.argmax)[::-1]

    def low_ess(self) -> list[Fault]:
        """The variables whose ESS is too low, worst first."""
        return self._faults(self._ess < self.enough_ess, self._ess, worst=np.argmin)

    def separated(self) -> list[str]:
        """The variables in which some chains `are_separated`."""
        return [x.name for x in self._faults(self._is_separated == 1, self._ess, np.argmin)]

    @property
    def _can_tell(self) -> bool:
        return self.length >= MIN_DRAWS or self.superchains not in (None, self.chains)

    def _measure(self, scalars: np.ndarray) -> np.ndarray:
        r_hat = ess = np.full(len(scalars), np.nan)
        if self.length >= MIN_DRAWS:
            found = convergence.diagnose(scalars)
            r_hat, ess = found["r_hat"], np.fmin(found["ess_bulk"], found["ess_tail"])
        elif self._can_tell:  # each chain counts as one draw
            ess = np.full(len(scalars), float(self.chains))
        if self.superchains and self._can_tell:
            r_hat = convergence.nested_r_hat(scalars, self.superchains)
        # NUTS can give the folded draws a third of the ESS, and so a higher R-hat by chance.
        folded = np.full(len(scalars), np.nan)
        if self.length >= MIN_DRAWS and (high := r_hat > R_HAT_LIMIT).any():
            folded[high] = convergence.folded_ess(scalars[high])
        return np.column_stack([r_hat, ess, folded, are_separated(scalars)])

    def _faults(
        self, is_faulty: np.ndarray, values: np.ndarray, worst: Callable[[np.ndarray], np.intp]
    ) -> list[Fault]:
        """One for each variable that has an entry in the mask, in ascending order of value."""
        found = []
        parts = np.split(is_faulty, self._ends), np.split(values, self._ends)
        for name, mask, own in zip(self._names, *parts):
            if len(faulty := np.flatnonzero(mask)):
                entry = int(faulty[worst(own[faulty])])
                found.append(Fault(name, entry, float(own[entry]), len(faulty)))
        return sorted(found, key=lambda fault: fault.value)


def _chance_r_hat(ess: np.ndarray, groups: int, counts: np.ndarray) -> np.ndarray:
    """The R-hat that the worst of `counts` converged scalars would rarely reach by chance.

    With m half-chains or superchains, R-hat^2 - 1 is about chi^2(m - 1) / (m - 1) times m / ESS.
    The cube root of that ratio is nearly normal (Wilson and Hilferty 1931). With many groups it is
    near 1, but the ESS of so many short chains can be overstated, so it is taken as at least 2.
    """
    variance = 2 / (9 * (groups - 1))
    scores = -np.array([NormalDist().inv_cdf(FALSE_ALARM_RATE / n) for n in counts.tolist()])
    quantiles = np.maximum((1 - variance + scores * variance**0.5) ** 3, 2.0)
    return np.sqrt(1 + quantiles * groups / ess)
