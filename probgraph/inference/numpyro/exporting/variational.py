"""`fit_variational`: NumPyro's SVI, run until the ELBO and the guide have converged."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.distributions import ImproperUniform, constraints
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value

from probgraph.core.runtime import xla
from probgraph.imports import importing
from probgraph.inference import options
from probgraph.inference.numpyro.exporting.posterior import ExportedPosterior, Point
from probgraph.inference.optimize import scales
from probgraph.inference.optimize.estimates import cut_opposite_mode
from probgraph.inference.optimize.search import ModeError
from probgraph.inference.options import Names, Start
from probgraph.inference.progress import progress_bar
from probgraph.inference.results import diagnostics, inference_data
from probgraph.ppl import Model
from probgraph.ppl.density.circles import CIRCULAR, unrolled
from probgraph.ppl.density.joint import CENTRING, Density

GUIDES = {
    "normal": autoguide.AutoNormal,
    "multivariate_normal": autoguide.AutoMultivariateNormal,
    "low_rank": autoguide.AutoLowRankMultivariateNormal,
}
ROUND_STEPS = 500  # steps at one learning rate, whose losses are averaged
RATE_DECAY, MIN_CUTS = 0.3, 3
SMALL_GAIN = 0.02  # nats
MOMENTUM = 0.9
MAX_SKIPPED_SHARE = 0.01


# For the rough first fit, which standardises the coordinates.
MAX_ROUNDS, STEPS_PER_ROUND = 30, 100
MAX_DENSE_SIZE, DIFFERENCE = 2000, 1e-3  # the second is in standard deviations
MAX_LOG_STRETCH = 5.0  # of a scale in one round
SMALL_ROUGH_GAIN = 0.01  # nats
LONG_STRIDE = 1e3  # after a step of this many scales, the scales are measured again
FIRST_SHARE, MAX_SHRINKS = 0.1, 20  # of the local scales, so that the fit starts near `init`

# From rows of points, minus the log density of each, and its gradient.
Potential = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@options.entry_point()
def fit_variational(
    model: Model,
    draws: int = 4000,
    *,
    seed: int | None = None,
    progress: bool = True,
    init: Start | None = None,
    guide: str | Callable[..., Any] = "normal",
    max_steps: int = 50_000,
    learning_rate: float = 0.05,
    particles: int = 8,
    var_names: Names | None = None,
    log_likelihood: bool = False,
) -> Any:
    """Independent draws from the guide q that maximises ELBO = E_q[log p(x, data) - log q(x)].

    The guide is over the latents' free coordinates, each standardised by a rough first fit, so that
    their units do not matter. Adam's learning rate is cut whenever neither the loss nor any
    parameter is still moving, until a cut gains nothing. A fit that does not get there, or that
    meets NaN, raises a `SamplingWarning`.

    Args:
        model: The model. Discrete latents are summed out, and drawn again afterwards.
        draws: The number of draws, which make one chain.
        seed: Fixes every draw. The result records the one used.
        progress: Whether to show a progress bar.
        init: Where to start the fit, for some latents by name.
        guide: "normal" for independent normals, "multivariate_normal", "low_rank", or a class
            from `numpyro.infer.autoguide`, which is called as `guide(model, init_loc_fn=...)`.
        max_steps: The most steps to take.
        learning_rate: Adam's learning rate at the start.
        particles: The draws from the guide in each step.
        var_names: The latents and deterministics to keep. The default is all of them.
        log_likelihood: Whether to keep each observation's log density.

    Returns:
        What `sample` returns, with the attributes `elbo`, `converged` and `steps`.
    """
    if not callable(guide):
        options.choice("guide", guide, GUIDES)
    for name, count in {"draws": draws, "max_steps": max_steps, "particles": particles}.items():
        options.integer(name, count)
    options.positive("learning_rate", learning_rate)
    options.flag("progress", progress)
    init, seed = options.one_init(init), options.resolve_seed(seed)
    rng = np.random.default_rng(seed)
    with xla.double_precision():
        try:
            density, init = cut_opposite_mode(Density(model, [CENTRING], unrolled), init, rng)
        except ModeError:  # a guide needs no mode, and then no place is better for a wall
            density = Density(model, [CENTRING, CIRCULAR])
        posterior = ExportedPosterior(model, var_names, log_likelihood, density)
        posterior.recorder.require_memory(1, draws)
        start = posterior.start(init or {}, rng).z
        family = GUIDES[guide] if isinstance(guide, str) else guide
        standard = _standardise(posterior, start, family, rng)
        target = functools.partial(_in_standard_coordinates, posterior, standard)
        origin = jax.tree.map(jnp.zeros_like, start)
        fitted = family(target, init_loc_fn=init_to_value(values=origin))
        svi = SVI(target, fitted, _adam(learning_rate), Trace_ELBO(particles))
        first, second = (jax.random.PRNGKey(int(word)) for word in rng.integers(2**63, size=2))
        fit = _optimise(svi, svi.init(first), learning_rate, max_steps, progress)

        def rows(parameters: Any) -> jax.Array:
            points = fitted.sample_posterior(second, parameters, sample_shape=(draws,))
            return jax.vmap(lambda z: posterior.row(standard.free(z)))(
                {x: points[x] for x in start}
            )

        found = np.asarray(jax.jit(rows)(svi.get_params(fit.state)))
    attrs = {
        "sampler": "variational",
        "guide": type(fitted).__name__,
        "seed": seed,
        "elbo": -fit.last.loss,
        "converged": fit.converged,
        "steps": fit.steps,
    }
    idata = posterior.to_arviz(found[None], {}, attrs)
    diagnostics.warn(*_warnings(fit, idata))
    return idata


class _Round(NamedTuple):
    """Some steps at one learning rate.

    Attributes:
        loss: The mean of the finite losses.
        error: Its standard error.
        skipped: How many steps had no finite loss or gradient, and changed nothing.
        is_drifting: Whether some parameter went further than a random walk would.
    """

    loss: float
    error: float
    skipped: int
    is_drifting: bool

    def improves_on(self, other: _Round) -> bool:
        return other.loss - self.loss > SMALL_GAIN + 2 * min(self.error, other.error) * math.sqrt(2)


class _SviResult(NamedTuple):
    state: Any
    last: _Round
    steps: int
    skipped: int
    converged: bool


def _optimise(svi: SVI, state: Any, rate: float, max_steps: int, progress: bool) -> _SviResult:
    run = jax.jit(functools.partial(_run_steps, svi))
    previous = plateau = last = _Round(math.inf, 0.0, 0, True)
    done = skipped = cuts = 0
    with progress_bar(desc="Fitting", unit=" steps", disable=not progress) as bar:
        while done < max_steps:
            count = min(ROUND_STEPS, max_steps - done)
            state, losses, drift = run(state, rate, count)
            previous, last = last, _summarise_round(np.asarray(losses)[:count], np.asarray(drift))
            done, skipped = done + count, skipped + last.skipped
            bar.set_postfix(elbo=f"{-last.loss:.2f}", refresh=False)
            bar.update(count)
            if last.skipped == count:
                break
            if last.is_drifting or last.improves_on(previous) or count < ROUND_STEPS:
                continue
            if cuts >= MIN_CUTS and not last.improves_on(plateau):
                return _SviResult(state, last, done, skipped, True)
            plateau, rate, cuts = last, rate * RATE_DECAY, cuts + 1
    return _SviResult(state, last, done, skipped, False)


def _run_steps(svi: SVI, state: Any, rate: jax.Array, count: jax.Array) -> tuple[Any, Any, Any]:
    """The new state, the losses, and each parameter's move in standard errors of a random walk."""
    svi = copy.copy(svi)
    svi.optim = _adam(rate)

    def flat(state: Any) -> jax.Array:
        return ravel_pytree(svi.optim.get_params(state.optim_state))[0]

    def step(i: jax.Array, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        before, losses, squares = carry
        after, loss = svi.stable_update(before)
        return after, losses.at[i].set(loss), squares + (flat(after) - flat(before)) ** 2

    start = state, jnp.zeros(ROUND_STEPS), jnp.zeros_like(flat(state))
    end, losses, squares = jax.lax.fori_loop(0, count, step, start)
    # Momentum correlates the steps, which widens the walk.
    spread = jnp.sqrt(squares * (1 + MOMENTUM) / (1 - MOMENTUM))
    return end, losses, jnp.where(spread > 0, jnp.abs(flat(end) - flat(state)) / spread, 0)


def _summarise_round(losses: np.ndarray, drift: np.ndarray) -> _Round:
    finite = losses[np.isfinite(losses)]
    if not len(finite):
        return _Round(math.nan, math.nan, len(losses), False)
    # The largest of n normal numbers is near sqrt(2 log 2n).
    is_drifting = bool(drift.max() > math.sqrt(2 * math.log(2 * drift.size)))
    error = finite.std() / math.sqrt(len(finite))
    return _Round(float(finite.mean()), float(error), len(losses) - len(finite), is_drifting)


def _adam(rate: Any) -> Any:
    # A short memory for the scale, or the huge gradients at a poor start would stall the rest.
    return numpyro.optim.Adam(rate, b1=MOMENTUM, b2=0.99)


class _Standardisation(NamedTuple):
    """Maps the guide's coordinates z to the free ones, location + scale * (shear @ z).

    Attributes:
        like: A point with the shape of each latent's coordinates.
        shear: A symmetric matrix, or None for the identity.
    """

    like: Point
    location: np.ndarray
    scale: np.ndarray
    shear: np.ndarray | None

    def free(self, point: Point) -> Point:
        z, unravel = ravel_pytree(point)
        return unravel(self.location + self.scale * (z if self.shear is None else self.shear @ z))

    @property
    def log_det(self) -> float:
        sheared = 0.0 if self.shear is None else np.linalg.slogdet(self.shear)[1]
        return float(np.log(self.scale).sum() + sheared)


def _standardise(
    posterior: ExportedPosterior, start: Point, family: Any, rng: np.random.Generator
) -> _Standardisation:
    """Standardise the coordinates, removing only the correlations that the guide can express."""
    flat, unravel = ravel_pytree(start)
    run = jax.jit(jax.vmap(jax.value_and_grad(lambda x: posterior.potential(unravel(x)))))

    def potential(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(run(rows))

    noise = fixed_draws(rng, len(flat))
    location, scale = location_and_scale(potential, np.asarray(flat), noise)
    ranks = {GUIDES["multivariate_normal"]: len(flat), GUIDES["low_rank"]: round(len(flat) ** 0.5)}
    shear = None
    if rank := ranks.get(family):
        shear = covariance_root(potential, location, scale, noise, rank)
    return _Standardisation(start, location, scale, shear)


def _in_standard_coordinates(posterior: ExportedPosterior, standard: _Standardisation) -> None:
    """The model that the guide is fitted to, with one unconstrained site for each latent.

    An autoguide fixes each site's bounds at its start, although they may depend on latents.
    """
    point = {
        name: numpyro.sample(name, ImproperUniform(constraints.real, (), x.shape))
        for name, x in standard.like.items()
    }
    log_density = standard.log_det - posterior.potential(standard.free(point))
    numpyro.factor("/density", log_density)  # no variable has such a name


def _warnings(fit: _SviResult, idata: Any) -> Iterator[str]:
    if fit.last.skipped or fit.skipped > MAX_SKIPPED_SHARE * fit.steps:
        yield (
            f"In {fit.skipped} of {fit.steps} steps the loss or its gradient was NaN or infinite, "
            "and the step was skipped. The guide reaches values that the model rules out, so the "
            "fit is biased. Give those latents a support, or use sample."
        )
    if not fit.converged:
        yield (
            f"The variational fit has not converged after {fit.steps} steps. Raise max_steps, "
            "give an init, or check that the posterior is proper."
        )
    posterior = inference_data.group_arrays(idata, "posterior")
    if undefined := [name for name, x in posterior.items() if np.isnan(x.to_numpy()).any()]:
        yield f"Some draws of {', '.join(undefined)} are NaN."


def fixed_draws(rng: np.random.Generator, size: int) -> np.ndarray:
    """Rows of normal numbers. Each column has a mean of exactly 0 and a variance of exactly 1."""
    noise = rng.standard_normal((scales.PROBES, size))
    return np.vstack([noise, -noise]) / np.sqrt(np.mean(noise**2, axis=0))


def location_and_scale(
    potential: Potential, start: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each coordinate, from a rough fit of independent normals.

    Adam moves each parameter by about its learning rate, so it needs coordinates in which the
    posterior is near 0 and about 1 wide. This fit is L-BFGS on an ELBO whose draws are fixed
    (Giordano, Ingram and Broderick 2024). It is repeated in its own coordinates, so that it does
    not depend on units either.
    """
    with importing:
        from scipy.optimize import minimize

    size = len(start)
    location, scale, stride = start, np.ones(size), math.inf

    def loss(
        change: np.ndarray, penalty: float = math.inf, stride: float = 1.0, unit: float = 1.0
    ) -> tuple[float, np.ndarray]:
        """Minus the ELBO in `unit`s, after a shift in `stride`s of the scale, and a log stretch."""
        shift, log_stretch = np.split(change, 2)
        offsets = scale * np.exp(log_stretch) * noise
        values, gradients = potential(location + stride * scale * shift + offsets)
        value = float(values.mean() - log_stretch.sum())
        by_shift = stride * scale * gradients.mean(axis=0)
        gradient = np.append(by_shift, (gradients * offsets).mean(axis=0) - 1)
        is_finite = math.isfinite(value) and np.isfinite(gradient).all()
        return (value / unit, gradient / unit) if is_finite else (penalty, np.zeros_like(change))

    zero = np.zeros(2 * size)
    bounds = [(None, None)] * size + [(-MAX_LOG_STRETCH, MAX_LOG_STRETCH)] * size
    options = {"maxiter": STEPS_PER_ROUND, "ftol": 1e-13, "gtol": 1e-9}
    with np.errstate(all="ignore"):
        for _ in range(MAX_ROUNDS):
            if stride > LONG_STRIDE:
                scale = scales.from_gradients(lambda x: potential(x)[1], location, scale)
                for _ in range(MAX_SHRINKS):
                    scale = FIRST_SHARE * scale
                    if loss(zero)[0] < math.inf:
                        break
            before, gradient = loss(zero)
            # Where the loss is as steep as exp(x), a shift of one scale is lost in rounding. So a
            # stride is the shorter of Newton's step and the one that would bring the loss to 0.
            steepness = max(float(np.abs(gradient[:size]).max()), 1.0)
            stride = min(steepness, max(abs(before), 1.0) / steepness)
            unit = stride * steepness
            # A line search recovers from a large finite loss, but not from an infinite one.
            args = (before + abs(before) + 1) / unit, stride, unit
            found = minimize(loss, zero, args, "L-BFGS-B", True, bounds=bounds, options=options)
            shift, log_stretch = np.split(found.x, 2)
            location, scale = location + stride * scale * shift, scale * np.exp(log_stretch)
            if not before - unit * found.fun > SMALL_ROUGH_GAIN:
                break
    return location, scale


def covariance_root(
    potential: Potential, location: np.ndarray, scale: np.ndarray, noise: np.ndarray, rank: int
) -> np.ndarray | None:
    """The inverse square root of the mean Hessian under the rough fit, in that fit's scales.

    Independent normals are far too narrow for a correlated posterior, such as that of a regression
    on the year. The root differs from the identity only in the `rank` widest directions. It is None
    if the Hessian is too large to take, or is not positive definite.
    """
    if len(location) > MAX_DENSE_SIZE:
        return None
    points = location + scale * noise
    with np.errstate(all="ignore"):
        steps = DIFFERENCE * np.diag(scale)
        changes = (potential(points + x)[1] - potential(points - x)[1] for x in steps)
        hessian = np.array([x.mean(axis=0) for x in changes]) * scale / (2 * DIFFERENCE)
    if not np.isfinite(hessian).all():
        return None
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    if values[0] <= 0:
        return None
    widest = vectors[:, :rank]
    return np.eye(len(values)) + widest * (values[:rank] ** -0.5 - 1) @ widest.T
