"""Fitting one model to many simulated data sets, with one compilation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.compile.program import Program
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.core.graph.types import FLOAT, INT
from probgraph.distributions.combinators.censored import CensoredLikelihood
from probgraph.distributions.streams import RandomStream
from probgraph.inference.mcmc.samplers import compile_sampler
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.options import Names
from probgraph.inference.results.recording import select_variables
from probgraph.inference.run import run_chains
from probgraph.inference.smc.filtering import MAX_LOG_LIKELIHOOD_SD
from probgraph.inference.smc.sampling import ParticleSampler, check_effort
from probgraph.inference.smc.target import NoisyTarget
from probgraph.inference.target import Target, TargetData, require_continuous
from probgraph.ppl import Model
from probgraph.ppl.density import starts
from probgraph.ppl.density.gaussian.policy import INTEGRATE, Policy
from probgraph.ppl.density.joint import Density
from probgraph.ppl.density.marginalisation import draw_all
from probgraph.ppl.density.recentring import Recentring
from probgraph.ppl.predictive.data import PredictionData
from probgraph.ppl.predictive.fitted import Counterfactual
from probgraph.ppl.spec.model_spec import bind, variables_of, with_observed
from probgraph.ppl.spec.variables import Deterministic, Factor, Latent, Observed

Arrays = Mapping[str, np.ndarray]

LOG_LIKELIHOOD = "log likelihood"
BLOCK_ROWS = 128


class FitDraws(NamedTuple):
    """Draws by name, each of shape (chain, draw, ...), and any reasons to doubt them."""

    draws: Arrays
    doubts: tuple[str, ...] = ()


class RefittableModel:
    """A model whose observed values are inputs, so that no rewrite can depend on them.

    Attributes:
        original: The model as it was declared.
        model: The same, with `inputs` in place of the data.
        inputs: The leaf for each observed variable, by name.
    """

    def __init__(self, model: Model, var_names: Names | None) -> None:
        self.original, self._observed = model, variables_of(model, Observed)
        self.inputs = {x.name: pg.tensor(x.name, x.shape, _dtype_for(x)) for x in self._observed}
        self.model = with_observed(model, self.inputs)
        self.latents = variables_of(model, Latent)
        if not self.latents:
            raise ValueError("There is nothing to calibrate: the model has no latent.")
        candidates = variables_of(model, Latent, Deterministic)
        tested = self.latents if var_names is None else select_variables(candidates, var_names)
        outputs = {x.name: x.node for x in tested}
        if self._observed:
            outputs[LOG_LIKELIHOOD] = pg.sum([pg.sum(x.log_prob) for x in self._observed])
        self._quantities = _compile_blockwise(
            dict(zip(outputs, bind(self.model, list(outputs.values())))),
            bind(self.model, [x.node for x in self.latents]),
            list(self.inputs.values()),
        )

    def conform(self, truth: Arrays, data: Arrays) -> tuple[Arrays, Arrays]:
        """Cast a simulation to the model's types, with gaps where the model's data have them."""
        truth, with_gaps = dict(truth), {}
        for x in self._observed:
            value, gaps = _require_entry(data, x, "observed"), np.isnan(x.value)
            if np.isnan(value).any(where=~gaps):
                raise ValueError(f"the simulated {x.name!r} is NaN")
            if x.gaps is not None:
                truth[x.gaps.name] = value[gaps]
            dtype = self.inputs[x.name].dtype
            if dtype == INT and (value != np.round(value)).any():
                raise TypeError(f"simulate must give whole numbers for {x.name!r}.")
            with_gaps[x.name] = (np.where(gaps, np.nan, value) if gaps.any() else value).astype(
                dtype
            )
        return {x.name: _require_entry(truth, x, "true") for x in self.latents}, with_gaps

    def quantities(self, latents: Arrays, data: Arrays) -> Arrays:
        """What is ranked, for values of the latents with the axes (chain, draw) in front."""
        if absent := [x.name for x in self.latents if x.name not in latents]:
            raise TypeError(f"fit must return draws of every latent, but has no {absent[0]!r}.")
        values = [latents[x.name].astype(x.node.dtype) for x in self.latents]
        return self._quantities(values, list(data.values()))

    def with_data(self, data: Arrays) -> Model:
        return with_observed(self.original, data)


class McmcRefitter:
    """`pg.sample` for a `RefittableModel`. Only the first call compiles."""

    options = (
        "chains", "disable_rules", "leapfrog_steps", "max_tree_depth", "metric", "mode_starts",
        "sampler", "step_size", "target_accept", "threads", "warmup",
    )  # fmt: skip

    def __init__(
        self, model: RefittableModel, disable_rules: str | Collection[str] = (), **options: Any
    ) -> None:
        self._model, self._options = model, {"chains": 1, **options, "progress": False}
        self._gradient = Settings(**self._options).uses_gradient
        self._density = density = Density(model.model, disable_rules, effects=Policy())
        require_continuous(density)
        inputs = [density.centring, *model.inputs.values()]
        outputs = density.value_and_grad() if self._gradient else density.value()
        self._program = Program([density.position, *inputs], outputs, 0)
        self._given = {x: np.zeros(x.shape, x.dtype) for x in model.inputs.values()}
        self._recentring = Recentring(density, self._given) if density.centring.size else None
        self._latents = compile_latents(model, density, inputs)

    def __call__(self, data: Arrays, draws: int, seed: int) -> FitDraws:
        density, given = self._density, self._given
        given.update(zip(self._model.inputs.values(), data.values()))
        target = Target(
            density.position.size,
            self._evaluate,
            TargetData(np.ones(density.centring.shape), (*data.values(), *self._program.constants)),
            lambda at: starts.explain_failure(
                Density(self._model.with_data(data)), at, self._gradient
            ),
            self._recentring,
            disperse=lambda rng, count: starts.disperse(density, given, rng, count),
        )
        sampler = compile_sampler(
            target,
            Settings(**self._options, draws=draws, seed=seed),
            lambda _, rng, attempt: starts.propose(density, given, rng, attempt),
        )
        run = run_chains(sampler, draws)
        if run.info["interrupted"]:
            raise KeyboardInterrupt
        if not density.keeps_its_digits(run.positions, run.centring, given):
            return self._with_effects_sampled(data, draws, seed)
        latents = self._latents(run.positions, [run.centring, *data.values()], seed)
        return FitDraws(latents, doubts_from(run.stats))

    @functools.cached_property
    def _with_effects_sampled(self) -> McmcRefitter:
        """For data on which integrating the effects out loses too many digits."""
        return McmcRefitter(self._model, {*self._density.disabled, INTEGRATE}, **self._options)

    def _evaluate(self, position: jax.Array, data: TargetData) -> tuple[jax.Array, ...]:
        outputs = self._program.body.lower(position, data.centring, *data.arrays)
        return tuple(map(jax.numpy.asarray, outputs))


class ParticleRefitter:
    """`pg.particle_mcmc` for a `RefittableModel`. It compiles once for each particle count."""

    options = ("chains", "particles", "thin", "threads", "warmup")

    def __init__(
        self, model: RefittableModel, particles: Any = None, thin: Any = None, **options: Any
    ) -> None:
        check_effort(particles, thin)
        self._particles, self._thin = particles, thin
        self._options = {"chains": 1, **options, "progress": False}
        self._leaves = list(model.inputs.values())
        blanks = {x: np.zeros(x.shape, x.dtype) for x in self._leaves}
        self._target = NoisyTarget(model.model, blanks)
        self._latents = compile_latents(model, self._target.with_path(), self._leaves)

    def __call__(self, data: Arrays, draws: int, seed: int) -> FitDraws:
        target, settings = self._target, Settings(**self._options, draws=draws, seed=seed)
        target.data.update(zip(self._leaves, data.values()))
        given = [target.data] * settings.chains
        sampler = ParticleSampler(target, settings, given, self._particles, self._thin)
        run = run_chains(sampler, draws)
        if run.info["interrupted"]:
            raise KeyboardInterrupt
        is_noisy = run.info["log_likelihood_sd"] > MAX_LOG_LIKELIHOOD_SD
        doubts = ("its filter had too few particles",) if is_noisy else ()
        return FitDraws(self._latents(run.positions, list(data.values()), seed), doubts)


def compile_latents(
    model: RefittableModel, density: Density, inputs: Sequence[Node]
) -> Callable[[np.ndarray, Sequence[np.ndarray], int], Arrays]:
    """`(positions, values of the inputs, seed) -> each latent`, with (chain, draw) in front."""
    # Each discrete entry that was summed out is drawn again from a uniform number, and each
    # effect that was integrated out from a normal one.
    values = bind(model.model, [x.node for x in model.latents])
    uniforms = [pg.tensor(None, x.value.shape) for x in density.summed]
    values = draw_all(
        density.summed, values, pg.concatenate([pg.zeros(0), *map(pg.ravel, uniforms)])
    )
    values, noise = density.draw_effects(values)
    named = {x.name: value for x, value in zip(model.latents, density.at_position(values))}
    compute = _compile_blockwise(named, [density.position, *uniforms, noise], inputs)

    def latents(positions: np.ndarray, given: Sequence[np.ndarray], seed: int) -> Arrays:
        rng = np.random.default_rng(seed)
        drawn = [rng.random(positions.shape[:2] + x.shape) for x in uniforms]
        drawn.append(rng.standard_normal(positions.shape[:2] + noise.shape))
        return compute([positions, *drawn], given)

    return latents


def doubts_from(stats: Mapping[str, Any]) -> tuple[str, ...]:
    return ("it had divergences",) if np.any(stats.get("diverging", False)) else ()


def compile_prior(model: Model) -> Callable[[np.random.Generator], tuple[Arrays, Arrays]]:
    """A compiled function that draws every latent, and then the data."""
    if factors := variables_of(model, Factor):
        raise ValueError(
            f"Draws from the prior would take no account of {factors[0].label}. Pass simulate=, "
            "a function that draws the latents and the data."
        )
    for x in variables_of(model, Observed):
        if isinstance(x.distribution, CensoredLikelihood):
            raise ValueError(
                f"Draws of {x.label} are not censored, but would be scored as if they were. "
                "Calibrate the model without censoring, or with the fixed limits of Censored."
            )
    stream = RandomStream(0)
    world = Counterfactual(setting := PredictionData(model), stream, None, {})
    groups = ([x for x in setting.variables if isinstance(x, kind)] for kind in (Latent, Observed))
    draw = pg.function([], tuple({x.name: world.value(x) for x in group} for group in groups))

    def simulate(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
        stream.seed(int(rng.integers(2**63)))
        return draw()

    return simulate


def _dtype_for(x: Observed) -> np.dtype:
    """A dtype that holds any simulation, though the declared data may be small whole numbers."""
    if x.value.dtype.kind == "f":
        return x.value.dtype
    return INT if x.distribution.support.is_discrete else FLOAT


def _require_entry(values: Arrays, x: Latent | Observed, kind: str) -> np.ndarray:
    if x.name not in values or np.shape(values[x.name]) != x.shape:
        found = {name: np.shape(value) for name, value in values.items()}
        raise TypeError(
            f"simulate must give the {kind} {x.name!r} in the shape {x.shape}, but gives {found}."
        )
    return np.asarray(values[x.name])


def _compile_blockwise(
    outputs: dict[str, Node], varying: Sequence[Node], shared: Sequence[Node]
) -> Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], Arrays]:
    """The outputs for arrays (chain, draw, ...) of `varying`, in blocks of one compiled size."""
    blocks = [pg.tensor(None, (BLOCK_ROWS, *x.shape), x.dtype) for x in varying]
    _, stacked = pg.loop(
        lambda _, rows: (None, substitute(list(outputs.values()), dict(zip(varying, rows)))),
        None,
        blocks,
    )
    compute = pg.function([*blocks, *shared], stacked)

    def run(arrays: Sequence[np.ndarray], constants: Sequence[np.ndarray]) -> Arrays:
        chains, draws = arrays[0].shape[:2]
        count = chains * draws
        rows = [x.reshape(count, *x.shape[2:]) for x in arrays]
        # The last block is filled up with copies of the last row.
        picks = np.minimum(np.arange(count + -count % BLOCK_ROWS), count - 1)
        parts = [compute(*(x[i] for x in rows), *constants) for i in picks.reshape(-1, BLOCK_ROWS)]
        return {
            name: np.concatenate(column)[:count].reshape(chains, draws, *x.shape)
            for (name, x), column in zip(outputs.items(), zip(*parts))
        }

    return run
