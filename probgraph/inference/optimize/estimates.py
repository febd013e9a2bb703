"""`find_map` and `laplace`."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.traversal import evaluate, free_variables
from probgraph.inference import options
from probgraph.inference.optimize.search import (
    FLAT_CURVATURE,
    Curvature,
    LogDensity,
    ModeError,
    find_highest,
    find_mode,
)
from probgraph.inference.options import Names, Start
from probgraph.inference.results import diagnostics
from probgraph.inference.results.recording import Recorder, select_variables
from probgraph.inference.target import find_start, require_continuous
from probgraph.ppl import Model, checks
from probgraph.ppl.density import circles
from probgraph.ppl.density.joint import CENTRING, Density
from probgraph.ppl.density.marginalisation import draw_all
from probgraph.ppl.density.starts import explain_failure, propose
from probgraph.ppl.spec.model_spec import bind, checked_values, gap_latents, variables_of
from probgraph.ppl.spec.variables import Deterministic, Latent
from probgraph.ppl.unit_cube.proper import proper_prior

MAX_LAPLACE_SIZE = 5000  # the Hessian then takes 200 MB


@options.entry_point()
def find_map(
    model: Model,
    *,
    seed: int | None = 0,
    init: Start | None = None,
    starts: int = 4,
    gradient: bool = True,
    max_steps: int = 10_000,
    var_names: Names | None = None,
) -> dict[str, np.ndarray]:
    """The mode of the posterior density of the latents as they are declared, with no Jacobian.

    Args:
        model: The model. Discrete latents are summed out.
        seed: Fixes the starting points, and None takes fresh ones. A plain dict cannot record a
            seed, so the default is fixed: a checkpoint would refuse an `init` that had changed.
        init: Starting values for some latents, by name. The others start at random.
        starts: How many searches to make. The highest result is kept.
        gradient: Whether to use L-BFGS and Newton's method. Otherwise Nelder-Mead, which suits a
            few latents with no gradient, or with a kink at the mode.
        max_steps: The most iterations of each search.
        var_names: The latents and deterministics to return. The default is the continuous
            latents, so that the result can be an `init`.

    Raises:
        ModeError: The search did not converge, or there is no single finite mode.
    """
    density = _density(model, (), starts=starts, max_steps=max_steps)
    kept: Sequence[Any] = [block.latent for block in density.blocks]
    if var_names is not None:
        kept = select_variables(variables_of(model, Latent, Deterministic), var_names)
    graphs = density.at_position(bind(model, [x.node for x in kept]))
    for variable, graph in zip(kept, graphs):
        if not {density.position} >= set(free_variables([graph])):
            raise ValueError(f"The {variable.label} has no mode: discrete latents are summed out.")
    try:
        objective = LogDensity(density, jacobian=False, gradient=gradient)
    except NotImplementedError as error:
        if not gradient:
            raise
        message = f"This model has no gradient. Use gradient=False, or supply it: {error}"
        raise NotImplementedError(message) from error
    rng = np.random.default_rng(options.resolve_seed(seed))
    mode = find_mode(objective, _starts(objective, init, starts, rng), max_steps)
    values = evaluate(graphs, {density.position: mode})
    return {variable.name: np.array(value) for variable, value in zip(kept, values)}


@options.entry_point()
def laplace(
    model: Model,
    draws: int = 4000,
    *,
    seed: int | None = None,
    init: Start | None = None,
    starts: int = 4,
    max_steps: int = 10_000,
    var_names: Names | None = None,
    log_likelihood: bool = False,
    disable_rules: str | Collection[str] = (),
) -> Any:
    """Independent draws from a normal approximation to the posterior, in free coordinates.

    With f the log joint density of those d coordinates, Jacobians included, u its mode and H its
    Hessian there, the approximation is Normal(u, (-H)^-1), and

        log evidence = f(u) + (d / 2) log(2 pi) - log det(-H) / 2.

    Args:
        model: The model. Discrete latents are summed out, and drawn again afterwards.
        draws: The number of draws, which make one chain.
        seed: Fixes the starting points and every draw. The result records the one used.
        init: Starting values for some latents, by name. The others start at random.
        starts: How many searches to make. The highest result is kept.
        max_steps: The most iterations of each search.
        var_names: The latents and deterministics to keep. The default is all of them.
        log_likelihood: Whether to keep each observation's log density.
        disable_rules: The names of rewrites to switch off, or "all". See `Model.explain`.

    Returns:
        One chain, in the form that `sample` returns, with `attrs["log_evidence"]`. Priors that
        `support=` cuts are normalised for it. If one cannot be, such as `Flat`, there is no such
        attribute, and `attrs["no_evidence"]` says why.

    Raises:
        ModeError: No mode was found, or the Hessian there is not negative definite.
    """
    seed = options.resolve_seed(seed)
    density = _density(model, disable_rules, draws=draws, starts=starts, max_steps=max_steps)
    if (size := density.position.size) > MAX_LAPLACE_SIZE:
        raise ValueError(f"laplace takes at most {MAX_LAPLACE_SIZE} free coordinates, not {size}.")
    rng = np.random.default_rng(seed)
    try:
        density, init = cut_opposite_mode(density, init, rng, starts, max_steps)
        recorder = Recorder(density, var_names, log_likelihood)
        recorder.require_memory(1, draws)
        objective = LogDensity(density, jacobian=True, gradient=True)
        mode = find_mode(objective, _starts(objective, init, starts, rng), max_steps)
        scale, values, vectors = _curvature_at(objective, mode)
    except NotImplementedError as error:
        message = f"laplace needs second derivatives, and this model has none: {error}"
        raise NotImplementedError(message) from error

    positions = mode + (rng.standard_normal((1, draws, size)) / np.sqrt(values)) @ vectors.T * scale
    log_volume = np.log(scale * np.sqrt(2 * math.pi / values)).sum()
    attrs: dict[str, Any] = {"sampler": "laplace", "seed": seed}
    try:
        log_mass = log_prior_mass(density, mode)
    except ValueError as error:
        attrs["no_evidence"] = str(error)
    else:
        attrs["log_evidence"] = float(objective.log_density(mode) + log_volume - log_mass)
    idata = recorder.to_arviz(positions, np.ones(0), {}, attrs)
    diagnostics.warn(*idata.attrs.get(diagnostics.MODEL_WARNINGS, "").splitlines())
    return idata


def cut_opposite_mode(
    density: Density,
    init: Start | None,
    rng: np.random.Generator,
    starts: int = 4,
    max_steps: int = 10_000,
) -> tuple[Density, Start | None]:
    """An `unrolled` density, with each angle's wall as far from the mode as can be, and a start.

    That suits a method that needs one coordinate for each angle, such as a normal approximation.
    """
    if not density.circles:
        return density, init
    objective = LogDensity(density, jacobian=True, gradient=True)
    mode = find_highest(objective, _starts(objective, init, starts, rng), max_steps)
    graphs = density.at_position([block.value for block in density.blocks])
    values = evaluate(graphs, {density.position: mode})
    centres = {block.latent.name: x for block, x in zip(density.blocks, values)}
    chart = functools.partial(circles.cut_opposite, centres)
    return Density(density.model, density.disabled, chart), centres


def _curvature_at(objective: LogDensity, mode: np.ndarray) -> Curvature:
    hessian = objective.hessian(mode)
    worst = ~np.isfinite(hessian).all(axis=0)
    if not worst.any():
        curvature = Curvature.of(hessian)
        worst = curvature.vectors[:, 0]
        if curvature.values[0] > FLAT_CURVATURE * objective.size:
            # A curvature of zero at the mode looks positive just beside it. So check the Hessian
            # against differences of the gradient, over a small fraction of the normal's width.
            step = 1e-4 * curvature.scale[:, None] * curvature.vectors / np.sqrt(curvature.values)
            differences = [objective(mode + x)[1] - objective(mode - x)[1] for x in step.T]
            errors = np.abs(np.einsum("ij,ji->i", differences, step) / 2e-8 + 1)
            if np.all(errors < 0.5):
                return curvature
            worst = curvature.vectors[:, np.argmax(errors)]
    raise ModeError(
        f"The Hessian at the mode is not negative definite in the {objective.culprit(worst)}, so "
        "there is no normal approximation. Sample the posterior instead."
    )


def _density(model: Model, disable_rules: str | Collection[str], **counts: int) -> Density:
    for name, value in counts.items():
        options.integer(name, value)
    density = Density(model, [CENTRING, *options.sort_names(disable_rules)], circles.unrolled)
    require_continuous(density)
    return density


def _starts(
    objective: LogDensity, init: Start | None, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    density = objective.density
    given = checked_values(density.model, options.one_init(init))

    def place(position: np.ndarray) -> np.ndarray | None:
        return position if all(np.isfinite(x).all() for x in objective(position)) else None

    def start() -> np.ndarray:
        return find_start(
            functools.partial(propose, density, given, rng),
            place,
            functools.partial(explain_failure, density, gradient=objective.uses_gradient),
            "The search for a mode",
            "log density" + " and gradient" * objective.uses_gradient,
        )

    return [start() for _ in range(1 if len(given) == len(density.blocks) else count)]


def log_prior_mass(density: Density, position: np.ndarray) -> float:
    """The log of the mass that the priors have within each latent's `support=`.

    It is the constant by which their log densities fall short of the normalised ones that nested
    sampling uses, so any `position` of finite density gives it. Its centring, if any, is 0.

    Raises:
        ValueError: A prior is improper, or its mass is unknown or depends on other latents.
    """
    model, total = density.model, pg.zeros(())
    gaps = gap_latents(model)
    for latent in variables_of(model, Latent):
        if latent in gaps:
            continue
        with checks.about(latent.label):
            prior, is_sorted = proper_prior(latent, model)
        if latent.restriction is not None:
            value, written = bind(model, [latent.node, latent.log_prob])
            total += pg.sum(written) - pg.sum(prior.log_prob(value))
            if is_sorted:  # each row has n! orders
                total -= value.size / value.shape[-1] * math.lgamma(value.shape[-1] + 1)
    medians = pg.full(sum(x.value.size for x in density.summed), 0.5)
    (total,) = draw_all(density.summed, [total], medians)
    at = {density.position: position, density.centring: np.zeros(density.centring.shape)}
    return float(evaluate(density.at_position([total]), at)[0])
