"""The report's own draws: from the prior, of replicated data, and of an epidemic's future."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables
from probgraph.core.runtime.thread_warnings import collecting_warnings
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.streams import RandomStream
from probgraph.experiments.report import words
from probgraph.experiments.report.subject import Subject, evenly_spaced
from probgraph.inference.postfit.prediction import sample_predictive, sample_prior
from probgraph.inference.results import inference_data
from probgraph.models import Epidemic, Forecast, Tally, forecast
from probgraph.ppl import Model
from probgraph.ppl.spec import restricted
from probgraph.ppl.spec.model_spec import gap_latents, outcomes, variables_of, without_variables
from probgraph.ppl.spec.variables import Data, Factor, Latent, Observed

PRIOR_DRAWS, REPLICATES = 4000, 1000
# Large models get fewer draws, so that no simulation holds more than this many numbers.
MAX_NUMBERS, MIN_DRAWS = 20_000_000, 200
MIN_HORIZON, MAX_HORIZON = 7, 28


@dataclass
class Draws:
    """Simulated values with a row for each draw, by name, and why any others are left out."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)

    def omit(self, what: str, reasons: dict[str, str]) -> None:
        """Note a reason for each of some variables, in one sentence for each reason."""
        for reason in dict.fromkeys(reasons.values()):
            names = words.join(name for name in reasons if reasons[name] == reason)
            self.omissions.append(f"{what} {names}: {reason}")


def prior(subject: Subject, seed: int) -> Draws:
    """Draws of each latent whose prior, and the priors that it rests on, can be drawn from."""
    model, found = subject.model, Draws()
    reasons = _undrawable_reasons(model, variables_of(model, Latent, Observed))
    latents = [x for x in variables_of(model, Latent) if x.name in subject.latents]
    wanted, count = _fit_in_memory(
        [x for x in latents if x.name not in reasons], PRIOR_DRAWS, reasons
    )
    reasons |= {
        x.name: "the result did not keep it."
        for x in variables_of(model, Latent)
        if x not in latents
    }
    if wanted:
        try:
            with collecting_warnings() as caught:
                drawn = sample_prior(
                    Submodel(model, wanted).model, count, seed=seed, var_names=wanted
                )
            found.values = _rows(drawn, "prior")
            found.omissions += [str(x) for x in caught if type(x) is UserWarning]
        except Exception as error:  # a model may hold any code, and the report is still wanted
            reasons |= dict.fromkeys(wanted, words.cause(error))
    names = {x.name for x in variables_of(model, Latent)}
    found.omit("The prior of", {name: why for name, why in reasons.items() if name in names})
    if found.values and (factors := [x.name for x in variables_of(model, Factor)]):
        found.omissions.append(
            f"The factor {words.join(factors)}, in the prior: a factor counts as likelihood."
        )
    return found


def replicates(subject: Subject, ahead: Forecast | None, seed: int) -> Draws:
    """Data as the fitted model would make them. A forecast has these in its fitted days."""
    model, found = subject.model, Draws()
    observed = outcomes(model)
    if ahead is not None and _replays_the_fit(ahead, [x.name for x in observed]):
        rows = _rows(ahead.idata, "posterior_predictive")
        chosen = evenly_spaced(len(rows[observed[0].name]), REPLICATES)
        return Draws({x.name: rows[x.name][chosen, : len(x.value)] for x in observed})
    reasons = _undrawable_reasons(model, observed)
    reasons |= {x.name: "it has no values." for x in observed if np.isnan(x.value).all()}
    wanted, count = _fit_in_memory(
        [x for x in observed if x.name not in reasons], REPLICATES, reasons
    )
    if wanted:
        try:
            part, fit = Submodel(model, wanted), subject.thin(count)
            drawn = sample_predictive(part.model, fit, seed=seed, var_names=part.outputs)
            found.values = part.finish(_rows(drawn, "posterior_predictive"), seed)
        except Exception as error:
            reasons |= dict.fromkeys(wanted, words.cause(error))
    found.omit("The predictive check of", reasons)
    return found


def short_forecast(subject: Subject, model: Epidemic, seed: int) -> Forecast:
    """Forecast a quarter as many days as were fitted, within bounds, and at least two reports."""
    days = min(max(model.calendar.days // 4, MIN_HORIZON), MAX_HORIZON)
    days = max(days, *(2 * x.every for x in model.series))
    part = Submodel(model, names := ["r_t", *(x.name for x in model.series)])
    ahead = forecast(part.model, subject.thin(REPLICATES), days, seed=seed)
    rows = part.finish(_rows(ahead.idata, "posterior_predictive"), seed)
    groups = {
        "posterior_predictive": {name: x[None] for name, x in rows.items()},
        "predictions_constant_data": {"scenario": scenario_of(ahead)},
    }
    dims = dict.fromkeys([*names, "scenario"], model.dims)
    coords = {**model.coords, "day": model.calendar.extend(days).labels}
    return Forecast(model, days, inference_data.to_arviz(groups, dims=dims, coords=coords))


def scenario_of(ahead: Forecast) -> np.ndarray:
    """The factor on transmission, with a row for each day."""
    return np.asarray(ahead.idata["predictions_constant_data"]["scenario"])


def about_scenario(ahead: Forecast) -> str:
    """A sentence if transmission is altered, and otherwise nothing."""
    calendar = ahead.model.calendar.extend(ahead.days)
    is_altered = (scenario_of(ahead).reshape(calendar.days, -1) != 1).any(axis=1)
    first = calendar.name(int(is_altered.argmax()))
    text = f"This is a scenario, in which transmission is altered from {first} on."
    return text if is_altered.any() else ""


def _replays_the_fit(ahead: Forecast, names: Collection[str]) -> bool:
    sizes = ahead.idata["posterior_predictive"].sizes
    return (
        sizes["chain"] * sizes["draw"] >= REPLICATES
        and set(names) == {x.name for x in ahead.model.series}
        and bool((scenario_of(ahead)[: ahead.model.calendar.days] == 1).all())
    )


def _undrawable_reasons(model: Model, drawn: list[Any]) -> dict[str, str]:
    """Why each of these variables cannot be drawn, for those that cannot."""
    reasons: dict[str, str] = {}
    gaps = gap_latents(model)
    for x in drawn:
        if x in gaps:
            reasons[x.name] = "it stands for missing data."
        elif reasons and (blocked := sorted(sources(model, x.name) & reasons.keys())):
            reasons[x.name] = f"it depends on {blocked[0]}, which cannot be drawn."
        else:
            try:
                narrowed = restricted.truncate_to_support(
                    x.distribution, getattr(x, "restriction", None)
                )
                restricted.draw(*narrowed, RandomStream(0), x.shape)  # only builds a graph
            except Exception as error:
                reasons[x.name] = words.cause(error)
    return reasons


def _fit_in_memory(
    variables: list[Any], most: int, reasons: dict[str, str]
) -> tuple[list[str], int]:
    """The variables that fit in memory, by name, and how many draws. Others go in `reasons`."""
    names, total = [], 0
    for x in sorted(variables, key=lambda x: math.prod(x.shape)):
        if (total + (size := math.prod(x.shape))) * MIN_DRAWS > MAX_NUMBERS:
            reasons[x.name] = f"a report simulates at most {MAX_NUMBERS // MIN_DRAWS:,} values."
        elif size:
            names.append(x.name)
            total += size
    return [x.name for x in variables if x.name in names], min(most, MAX_NUMBERS // max(total, 1))


def _rows(idata: Any, group: str) -> dict[str, np.ndarray]:
    arrays = inference_data.group_arrays(idata, group)
    return {name: x.to_numpy().reshape(-1, *x.shape[2:]) for name, x in arrays.items() if x.size}


# The part of a model that a simulation needs, so that the rest can neither stop nor slow it


class Submodel:
    """A copy of a model with its data, some of its variables, and whatever those rest on.

    Attributes:
        model: The copy, in which counts that nothing reads are replaced by their parameters.
        outputs: The variables to simulate in it, which `finish` takes.
    """

    def __init__(self, model: Model, names: Collection[str]) -> None:
        kept, read = _ancestry(model, names)
        counts = [
            x
            for x in variables_of(model, Observed)
            if x.name in names and type(x.distribution) in SAMPLERS and x.node not in read
        ]
        kept -= {x.name for x in counts}
        data = {x.name for x in variables_of(model, Data)}
        self.model: Any = without_variables(model, set(model) - kept - data)
        self._plain = [name for name in names if name in kept]
        self._counts: dict[Observed, list[str]] = {x: [] for x in counts}
        for x, parameters in self._counts.items():
            for node in SAMPLERS[type(x.distribution)].parameters(x.distribution):
                parameters.append(f"parameter {len(parameters)} of {x.name}")
                self.model.deterministic(parameters[-1], node)
        self.outputs = [*self._plain, *(name for each in self._counts.values() for name in each)]

    def finish(self, drawn: Mapping[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
        """The variables that were asked for. All arrays have a row for each draw."""
        rng, values = np.random.default_rng(seed), {name: drawn[name] for name in self._plain}
        for x, names in self._counts.items():
            parameters = [
                np.expand_dims(rows, tuple(range(1, 2 + len(x.shape) - rows.ndim)))
                for rows in map(drawn.__getitem__, names)
            ]
            # The data's own length holds along any axis on which the parameters are all alike.
            batch = np.broadcast_shapes(*(each.shape for each in parameters))
            shape = batch[0], *(own if n == 1 else n for n, own in zip(batch[1:], x.shape))
            draw = SAMPLERS[type(x.distribution)].draw
            values[x.name] = draw(rng, *(np.broadcast_to(each, shape) for each in parameters))
        return values


def sources(model: Model, name: str) -> set[str]:
    """The latent and observed variables that this one rests on, itself included."""
    return _ancestry(model, [name])[0]


def _ancestry(model: Model, names: Collection[str]) -> tuple[set[str], set[Node]]:
    """The names of these variables and of all that they rest on, and the leaves that they read."""
    needed, read = set(names), set(free_variables([model[x] for x in names]))
    variables: list[Any] = variables_of(model, Latent, Observed)
    read -= {x.node for x in variables if x.name in names}
    for x in reversed(variables):
        if x.name in needed or not read.isdisjoint(free_variables([x.node])):
            needed.add(x.name)
            held = [x.distribution, getattr(x, "restriction", None)]
            gaps = [x.gaps.node] if getattr(x, "gaps", None) else []
            read.update(free_variables([*nodes_of(held), *gaps]))
    return needed, read


# Counts drawn by NumPy. XLA takes longer to compile a sampler of counts than all the rest of a
# report takes, so the graph computes only the distribution's parameters.


class Sampler(NamedTuple):
    """A distribution's parameters as graphs, and `draw(rng, *their values)`."""

    parameters: Callable[[Any], list[Node]]
    draw: Callable[..., np.ndarray]


def negative_binomial(rng: np.random.Generator, mean: Any, concentration: Any) -> np.ndarray:
    """A gamma mixture of Poissons."""
    return np.asarray(rng.poisson(rng.gamma(concentration, mean / concentration)))


def _trials(d: Any) -> list[Node]:
    return [d.total_count.astype("int64"), d.probs if d.logits is None else pg.sigmoid(d.logits)]


# By exact type, since a subclass may draw in another way.
SAMPLERS: dict[type, Sampler] = {
    dist.Poisson: Sampler(lambda d: [d.rate], np.random.Generator.poisson),
    dist.Binomial: Sampler(_trials, np.random.Generator.binomial),
    dist.NegativeBinomial2: Sampler(lambda d: [d.mean, d.concentration], negative_binomial),
}


def replicate_counts(model: Epidemic, idata: Any, seed: int) -> Forecast:
    """Like `models.forecast(model, idata, 0)`, but from the means that the posterior holds."""
    if any(isinstance(series.counts, Tally) for series in model.series):
        return forecast(model, idata, 0, seed=seed)
    drawn, rng = inference_data.group_arrays(idata, "posterior"), np.random.default_rng(seed)
    known = inference_data.group_arrays(idata, "constant_data") | drawn
    for series in model.series:
        mean = drawn[series.variable_name("expected")]
        if series.counts.noise == "poisson":
            counts = rng.poisson(mean.to_numpy())
        else:
            phi_inv = known[series.variable_name("phi_inv")].broadcast_like(mean).to_numpy()
            counts = negative_binomial(rng, mean.to_numpy(), 1 / phi_inv)
        drawn[series.name] = mean.copy(data=counts)
    dims = {name: [str(dim) for dim in x.dims[2:]] for name, x in drawn.items()}
    found = inference_data.to_arviz({"posterior_predictive": drawn}, dims=dims, coords=model.coords)
    return Forecast(model, 0, found)
