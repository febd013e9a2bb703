"""References for the four normal models: exact in the effects, and by quadrature in the scales.

With y ~ N(A x, sigma) and C x ~ N(0, s), for a unit triangular C, the effects x have the posterior
precision P = A'A / sigma² + C' diag(s)⁻² C and the mean P⁻¹ h, with h = A'y / sigma². The log
likelihood of the scales is -n log sigma - Σ log s - (log det P + y'y / sigma² - h'P⁻¹h) / 2.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse, special, stats

from benchmarks.nuts.files import Data
from benchmarks.nuts.hard.references.stored import Reference, new_entries, rescale

STEP, MAX_STEP = 1.25, 0.4  # of the lattice: in standard deviations, and in the log of a scale
DEPTH = 11  # the lattice ends where the log density has fallen this far
MIN_ERROR = 0.002  # in standard deviations, for what lies beyond that


class Effect(NamedTuple):
    """A latent with the prior N(mean + weight * parent, scale), and its columns of A."""

    design: Any
    scale: float | str
    is_standardised: bool = False  # whether the latent is the effect over its scale
    parent: str | None = None
    weight: float = 1.0
    mean: float = 0.0
    shape: tuple[int, ...] = (-1,)


# The effects, of which the first has a diagonal block of P, and the scales' priors, the noise last.
NormalModel = tuple[dict[str, Effect], dict[str, Any]]


def insteval(data: Data) -> NormalModel:
    names = "s", "d", "dept"
    effects = {f"z_{g}": Effect(indicators(data, g), f"sd_{g}", True) for g in names}
    scales = dict.fromkeys([*(f"sd_{g}" for g in names), "sigma"], stats.halfnorm())
    return effects | {"b": Effect(data["X"], 5)}, scales


def radon_slopes(data: Data) -> NormalModel:
    county = indicators(data, "county")
    effects = {}
    for name, design in ("alpha", county), ("beta", county * data["floor_measure"][:, None]):
        effects[name] = Effect(design, f"sigma_{name}", parent=f"mu_{name}")
        effects[f"mu_{name}"] = Effect(np.zeros((len(data["y"]), 1)), 10, shape=())
    return effects, dict.fromkeys(["sigma_alpha", "sigma_beta", "sigma_y"], stats.halfnorm())


def pilots(data: Data) -> NormalModel:
    effects = {}
    for name, g in ("a", "group"), ("b", "scenario"):
        effects[name] = Effect(indicators(data, g), f"sigma_{name}", parent=f"mu_{name}", weight=10)
        effects[f"mu_{name}"] = Effect(np.zeros((len(data["y"]), 1)), 1, shape=())
    return effects, dict.fromkeys(["sigma_a", "sigma_b", "sigma_y"], stats.uniform(0, 100))


def uk_drivers(data: Data) -> NormalModel:
    n, years = len(data["y"]), data["n_year"]
    effects = {
        "season0": Effect(np.tile(np.eye(12), (years, 1)), 0.5),
        "level0": Effect(np.ones((n, 1)), 2, mean=7, shape=()),
        "z_level": Effect(np.tri(n), "sd1", True),
        "z_season": Effect(np.kron(np.tri(years), np.eye(12)), "sd2", True, shape=(years, 12)),
        "b": Effect(data["X"], 1),
    }
    return effects, dict.fromkeys(["sd1", "sd2", "sd3"], stats.halfnorm(0, 0.1))


def indicators(data: Data, factor: str) -> sparse.csr_array:
    return sparse.eye_array(data[f"n_{factor}"], format="csr")[data[factor]]


class Conditional:
    """The posterior of the effects, given the logs of the scales."""

    def __init__(self, model: NormalModel, y: np.ndarray) -> None:
        self.effects, self.priors = model
        self.sizes = [effect.design.shape[1] for effect in self.effects.values()]
        columns = np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes)[:-1])
        self.columns = dict(zip(self.effects, columns))
        design = sparse.hstack([sparse.csr_array(e.design) for e in self.effects.values()], "csr")
        contrasts = sparse.eye_array(design.shape[1], format="lil")
        for name, effect in self.effects.items():
            if effect.parent:
                contrasts[self.columns[name], self.columns[effect.parent][0]] = -effect.weight
        self.contrasts = contrasts.tocsr()
        self.prior_mean = np.repeat([effect.mean for effect in self.effects.values()], self.sizes)
        self.y = y - design @ self.prior_mean
        self.gram, self.projected = (design.T @ design).tocsr(), design.T @ self.y

    def __call__(self, point: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
        """The log posterior of `point`, and a function for each latent's mean and sd there."""
        scales, sigma = dict(zip(self.priors, np.exp(point))), np.exp(point[-1])
        s = np.repeat([scales.get(e.scale, e.scale) for e in self.effects.values()], self.sizes)
        root = self.contrasts / s[:, None]
        precision, h = self.gram / sigma**2 + root.T @ root, self.projected / sigma**2

        k = self.sizes[0]  # the diagonal block is eliminated first
        diagonal, coupling = precision.diagonal()[:k], precision[:k, k:]
        gain = (coupling / diagonal[:, None]).tocsr()
        factor = linalg.cholesky(precision[k:, k:].toarray() - (coupling.T @ gain).toarray())
        rest = linalg.cho_solve((factor, False), h[k:] - gain.T @ h[:k])
        mean = np.concatenate([h[:k] / diagonal - gain @ rest, rest])

        def latents() -> np.ndarray:
            spread = linalg.lapack.dtrtri(factor)[0]
            first = 1 / diagonal + ((gain @ spread) ** 2).sum(axis=1)
            sd = np.sqrt(np.concatenate([first, (spread**2).sum(axis=1)]))
            divided = np.repeat([e.is_standardised for e in self.effects.values()], self.sizes)
            return np.array([mean + self.prior_mean, sd]) / np.where(divided, s, 1)

        log_det = np.log(diagonal).sum() + 2 * np.log(factor.diagonal()).sum()
        misfit = self.y @ self.y / sigma**2 - h @ mean
        log_prior = sum(prior.logpdf(scales[name]) for name, prior in self.priors.items())
        log_likelihood = -len(self.y) * point[-1] - np.log(s).sum() - (log_det + misfit) / 2
        return log_likelihood + log_prior + point.sum(), latents


def reference(model: NormalModel, y: np.ndarray) -> Reference:
    """By the trapezoidal rule. Its error is gauged on the lattice's even and odd points apart."""
    conditional = Conditional(model, y)
    points, log_weights, is_odd, latents = _lattice(conditional, len(conditional.priors))
    subsets = np.array([is_odd | ~is_odd, is_odd, ~is_odd])
    weights = special.softmax(np.where(subsets, log_weights, -np.inf), axis=1)
    found = {}
    for name, x in zip(conditional.priors, points.T):
        found[name] = _mixture_entries(weights, x, np.zeros_like(x), log=True)
    for name, effect in conditional.effects.items():
        means, sds = latents[:, :, conditional.columns[name]].swapaxes(0, 1)
        found[name] = _mixture_entries(weights, means, sds, log=False).reshape(effect.shape)
    return found


def _lattice(conditional: Conditional, dimension: int) -> tuple[np.ndarray, ...]:
    """Each point's place, log density, parity and latents, from the mode outwards."""
    start, bounds = np.full(dimension, -2.0), [(-8, 2)] * dimension
    mode = optimize.minimize(
        lambda x: -conditional(x)[0], start, bounds=bounds, options={"eps": 1e-6, "ftol": 1e-9}
    ).x
    peak, axes = conditional(mode)[0], np.eye(dimension, dtype=int)
    sides = np.array([conditional(mode + x)[0] + conditional(mode - x)[0] for x in 0.01 * axes])
    steps = np.minimum(STEP * 0.01 / np.sqrt(2 * peak - sides), MAX_STEP)

    queue, rows = [(0,) * dimension], []
    seen = set(queue)
    for index in queue:
        point = mode + steps * index
        log_density, latents = conditional(point)
        if log_density > peak - DEPTH:
            rows.append((point, log_density, sum(index) % 2 == 1, latents()))
            neighbours = {tuple(index + x) for x in (*axes, *-axes)} - seen
            seen |= neighbours
            queue += sorted(neighbours)
    return tuple(np.array(column) for column in zip(*rows))


def _mixture_entries(
    weights: np.ndarray, means: np.ndarray, sds: np.ndarray, log: bool
) -> np.ndarray:
    """The entries for a mixture of normals. Further rows of `weights` give the errors."""
    centre = weights[0] @ means
    entries = new_entries(
        False, centre, 2.5 * np.sqrt(weights[0] @ ((means - centre) ** 2 + sds**2))
    )
    first = second = 0.0
    for node, mass in zip(*special.roots_hermitenorm(12)):
        x, share = rescale(means + node * sds, entries), mass / np.sqrt(2 * np.pi)
        first, second = first + share * weights @ x, second + share * weights @ x**2
    sd = np.sqrt(second - first**2)
    for name, (whole, odd, even) in ("mean", first), ("sd", sd):
        entries[name] = whole
        entries[f"mcse_{name}"] = np.maximum(abs(odd - even) / 2, MIN_ERROR * sd[0])
    entries["log"] = log
    return entries
