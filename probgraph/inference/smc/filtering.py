"""`particle_filter`: the likelihood of given parameters, and the states that go with them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike
from probgraph.core.graph.traversal import evaluate, free_variables
from probgraph.core.runtime import callbacks, processes, xla
from probgraph.core.runtime.devices import Devices, to_host
from probgraph.inference import options
from probgraph.inference.hardware import mesh_for
from probgraph.inference.results import diagnostics
from probgraph.inference.run import open_run
from probgraph.inference.smc.filter_graph import CompiledFilter, FilterGraph, FilterRun
from probgraph.inference.smc.noise import KEY
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import bind, checked_values, variables_of
from probgraph.ppl.spec.variables import Latent

MAX_LOG_LIKELIHOOD_SD = (
    2.0  # the sd of the log estimates, past which a few rare runs make up their mean
)


@dataclass(frozen=True, eq=False, repr=False)
class FilterResult:
    """Independent runs of a particle filter.

    Attributes:
        log_likelihoods: (runs,): logs of unbiased estimates; -inf where every particle died.
        effective_particles: (runs, steps): 1 / sum of the squared weights, before resampling.
        paths: (runs, steps, *state): one smoothed path from each run, or NaN from one that died.
            Weighted by the runs' likelihoods, they are draws given all the observations.
        filtered_mean: (steps, *state): the mean state given the observations up to each step. It
            is None under a guide that has `cues` or a `lookahead`, which may use later ones.
        seed: The seed that repeats the runs.
    """

    log_likelihoods: np.ndarray
    effective_particles: np.ndarray
    paths: np.ndarray
    filtered_mean: np.ndarray | None
    seed: int

    @property
    def log_likelihood(self) -> float:
        """The log of the mean of the estimates."""
        logs = self.log_likelihoods
        return float(np.logaddexp.reduce(logs) - math.log(len(logs)))

    @property
    def log_likelihood_error(self) -> float:
        """The Monte Carlo standard error of that. NaN for one run, or if every run died."""
        if len(self.log_likelihoods) < 2 or self.log_likelihood == -np.inf:
            return math.nan
        ratios = np.exp(self.log_likelihoods - self.log_likelihood)
        return float(ratios.std(ddof=1) / math.sqrt(len(ratios)))

    @property
    def died_at(self) -> np.ndarray:
        """(runs,): the step, from 0, at which every particle died, or -1 if there was none."""
        is_dead = self.effective_particles == 0
        return np.where(is_dead.any(1), is_dead.argmax(1), -1)

    def __repr__(self) -> str:
        return (
            f"<FilterResult: log likelihood {self.log_likelihood:.3f} ± "
            f"{self.log_likelihood_error:.3f} from {len(self.log_likelihoods)} runs>"
        )


@options.entry_point()
def particle_filter(
    model: Model,
    values: Mapping[str, ArrayLike] | None = None,
    *,
    seed: int | None = None,
    particles: int = 1000,
    runs: int = 20,
    devices: Devices | None = None,
) -> FilterResult:
    """Estimate the likelihood of the observations that read a model's `MarkovProcess`.

    The estimate is the product over the steps of the particles' mean weight, which is unbiased
    (Del Moral 2004). Factors that read the path are part of it; priors and other terms are not.
    Runs in which every particle dies, or that disagree widely, raise a `SamplingWarning`.

    Args:
        model: A model with one latent that is a `MarkovProcess`.
        values: The value of each latent that the process or those observations use, by name.
        seed: Fixes every draw. The result records the one used.
        particles: The number of particles.
        runs: Independent runs, which give the error of the estimate and a smoothed path each.
        devices: A count, "all" or a list of devices, among which the particles are divided. It
            changes the result only by rounding.
    """
    options.integer("runs", runs)
    graph = FilterGraph(model)
    # A single accelerator needs no layout.
    mesh = (
        None if processes.default_devices(devices) is None else mesh_for(devices, graph.calls_host)
    )
    graphs = graph.run(particles, mesh)
    given = _check_values(graph, graphs, values or {})
    fixed = {"particles": particles, "runs": runs, "values": options.init_by_name([given])}
    with open_run(None, model, seed, **fixed) as (agreed, _):
        keys = np.random.default_rng(agreed).integers(2**32, size=(runs, 2), dtype=KEY.dtype)
    kernel = CompiledFilter([graph.key, *given], graphs, mesh)
    with xla.double_precision(), callbacks.original_errors():
        each = [to_host(kernel(key, *given.values())) for key in keys]
    found = FilterRun(*map(np.stack, zip(*each)))
    if (is_broken := ~(found.increments < np.inf)).any():
        raise ValueError(
            f"At step {is_broken.any(0).argmax()} the weight of a particle is NaN or infinite. "
            "Look for an invalid parameter or an overflow in the step, or in the guide."
        )
    log_likelihoods, guide = found.increments.sum(1), graph.process.guide
    paths = found.path.astype(float)
    paths[log_likelihoods == -np.inf] = np.nan
    looks_ahead = guide is not None and (guide.cues or guide.lookahead)
    mean = None if looks_ahead else _pooled_mean(found)
    result = FilterResult(log_likelihoods, found.effective, paths, mean, agreed)
    _warn_about(result)
    return result


def _check_values(
    graph: FilterGraph, graphs: FilterRun, values: Mapping[str, ArrayLike]
) -> dict[pg.Node, np.ndarray]:
    """The values for the leaves that the graphs use, checked against their supports."""
    model, used = graph.model, set(free_variables(graphs))
    if graph.latent.name in values:
        raise ValueError(f"The {graph.latent.label} is what the filter finds: it takes no value.")
    checked, given = checked_values(model, values), {}
    for x in variables_of(model, Latent):
        if (leaf := bind(model, [x.node])[0]) not in used:
            continue
        if leaf not in checked:
            raise ValueError(f"The filter needs a value for the {x.label}.")
        for support in filter(None, (x.distribution.support, x.restriction)):
            inside = bind(model, [support.contains(x.node)])
            if (
                checked.keys() >= {*free_variables(inside)}
                and not evaluate(inside, checked)[0].all()
            ):
                raise ValueError(f"The {x.label} must be {support}, not {values[x.name]}.")
        given[leaf] = checked[leaf].astype(leaf.dtype)
    return given


def _pooled_mean(found: FilterRun) -> np.ndarray:
    """The runs' means, each weighted by its likelihood so far. NaN once all have died."""
    so_far = np.cumsum(found.increments, 1)
    with np.errstate(invalid="ignore"):
        shares = np.exp(so_far - np.logaddexp.reduce(so_far, 0))
    return np.einsum("rt,rt...->t...", shares, found.mean)


def _warn_about(result: FilterResult) -> None:
    logs, deaths = result.log_likelihoods, result.died_at[result.died_at >= 0]
    if deaths.size:
        text = (
            f"Every particle died in {deaths.size} of {len(logs)} runs, at step {deaths.max()} "
            "at the latest, so those estimate a likelihood of 0. Either the data are impossible "
            "at these values, or the filter needs more particles or a guide."
        )
    elif logs.std() > MAX_LOG_LIKELIHOOD_SD:
        text = (
            f"The runs' log likelihoods have an sd of {logs.std():.1f}, so their mean is likely "
            "too low and its error is not reliable. Use more particles, or a guide."
        )
    else:
        return
    diagnostics.warn(text)
