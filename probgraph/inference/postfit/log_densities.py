"""The pointwise log likelihood and the log prior at the draws of a fit."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from probgraph.core.graph.origin import callers_level
from probgraph.core.primitives.random import Keys
from probgraph.inference import options
from probgraph.inference.options import Names
from probgraph.inference.results import inference_data, posteriors
from probgraph.inference.results.recording import add_terms, drop_gaps
from probgraph.ppl import Model
from probgraph.ppl.density.pointwise import log_likelihood_terms
from probgraph.ppl.spec.model_spec import bind, gap_latents, outcomes, variables_of
from probgraph.ppl.spec.variables import Factor, Latent


def compute_log_likelihood(
    model: Model,
    idata: Any,
    *,
    var_names: Names | None = None,
    joint: bool = False,
    replicates: bool = False,
    seed: int | None = None,
) -> Any:
    """Add the group `log_likelihood` to a result, in place of any that it has, and return it.

    Each term is the log density of one observation given all the others, as LOO needs. Discrete
    latents are summed out of it, and an effect that only its own row reads is integrated out.

    Args:
        model: The model that was fitted.
        idata: A result with a `posterior` group.
        var_names: The observed variables to score. The default is all of them.
        joint: Score each event given every latent's draw instead. These terms add up to the log
            likelihood of all the data.
        replicates: Also draw each observation from the density that its term has, as `loo_pit` and
            `loo_expectations` need. The draws replace any of that name in `posterior_predictive`.
        seed: Fixes those draws.
    """
    options.require_model(model)
    if not (known := [x.name for x in outcomes(model)]):
        raise ValueError("The model has no observed variable, so it has no pointwise likelihood.")
    rng = Keys(options.resolve_seed(seed)) if options.flag("replicates", replicates) else None
    terms = log_likelihood_terms(model, options.flag("joint", joint), rng)
    terms = {name: terms[name] for name in options.select_names(var_names, known)}
    drawn = {name: x.replicate for name, x in terms.items() if x.replicate is not None}
    arrays = posteriors.at_draws(model, idata, [*(x.node for x in terms.values()), *drawn.values()])
    add_terms(model, idata, terms, arrays, {})
    _check_pairing(idata, idata)
    if "log_prior" in idata:
        _add_remainder(model, idata)
    return idata


def compute_log_prior(model: Model, idata: Any, *, var_names: Names | None = None) -> Any:
    """Add the group `log_prior` to a result, in place of any that it has, and return it.

    It holds log p(latent | its parents) for each event of each latent, with no Jacobian, as in
    `Model.log_density`. So a flat prior gives zeros, and `support=` does not renormalise.
    Leave-one-out terms in `log_likelihood` gain a `remainder`, with which they add up to the
    likelihood that a sensitivity analysis scales.

    Args:
        model: The model that was fitted.
        idata: A result with a `posterior` group.
        var_names: The latents to score, and any factors that serve as priors. The default is every
            latent but those for gaps in the data, which have no prior of their own.
    """
    options.require_model(model)
    gaps = gap_latents(model)
    latents = {x.name: x for x in variables_of(model, Latent) if x not in gaps}
    factors = {x.name: x for x in variables_of(model, Factor)}
    terms = [
        (latents | factors)[name] for name in options.select_names(var_names, latents, factors)
    ]
    if not terms:
        raise ValueError("The model has no latent with a prior.")
    arrays = posteriors.at_draws(model, idata, bind(model, [x.log_prob for x in terms]))
    _add_remainder(model, idata)
    return inference_data.add_group(
        idata,
        "log_prior",
        {x.name: array for x, array in zip(terms, arrays)},
        dims={x.name: x.dims for x in terms},
        coords={**model.coords, **posteriors.sample_labels(idata)},
    )


def _add_remainder(model: Model, idata: Any) -> None:
    """Store what leave-one-out terms lack of the joint log likelihood, at each draw.

    ArviZ's prior sensitivity takes the sum of the whole group for that likelihood.
    """
    stored = inference_data.group_arrays(idata, "log_likelihood")
    if not stored or idata["log_likelihood"].attrs.get("is_joint", True):
        return
    joint = log_likelihood_terms(model, joint=True)
    names = [name for name in joint if name in stored]
    totals = posteriors.at_draws(model, idata, [joint[name].node.sum() for name in names])
    parts = [total - stored[name].sum(stored[name].dims[2:]) for name, total in zip(names, totals)]
    label = "remainder"
    while label in joint:
        label += "_"
    inference_data.set_variable(idata, "log_likelihood", sum(parts[1:], parts[0]).rename(label))


def drop_gaps_like_fit(model: Model, replicates: Any, fit: Any) -> Any:
    """Leave out of a prediction for the fitted data those gaps that the fit has left out."""
    stored = inference_data.group_arrays(fit, "observed_data")
    for x in outcomes(model):
        if x.name in stored and f"{x.name}_observed" in stored[x.name].dims:
            within = tuple(range(len(x.shape) + 1 - stored[x.name].ndim, len(x.shape)))
            drop_gaps(model, replicates, x, ~np.isnan(x.value).all(within))
    _check_pairing(replicates, fit)
    return replicates


def _check_pairing(replicates: Any, fit: Any) -> None:
    """Warn of replicates that do not match the terms by which ArviZ would weigh them."""
    terms = inference_data.group_arrays(fit, "log_likelihood")
    for name, drawn in inference_data.group_arrays(replicates, "posterior_predictive").items():
        if name in terms and terms[name].attrs.get("is_joint", 1) != drawn.attrs.get("is_joint", 1):
            warnings.warn(
                f"The replicates of {name!r} are not given the same latents and data as its log "
                "likelihood, so loo_pit and loo_expectations would be wrong on them. For those, "
                "call compute_log_likelihood(model, idata, replicates=True).",
                stacklevel=callers_level(),
            )
