"""The group `log_likelihood` of a result, and the groups that ArviZ pairs with it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph.core.graph.origin import callers_level
from probgraph.core.primitives.random import Keys
from probgraph.distributions.numerics.quadrature import TOLERANCE
from probgraph.inference import options
from probgraph.inference.options import Names
from probgraph.inference.results import inference_data, posteriors
from probgraph.ppl import Model
from probgraph.ppl.density.pointwise import Pointwise, log_likelihood_terms
from probgraph.ppl.spec.missing import labels_where
from probgraph.ppl.spec.model_spec import bind, gap_latents, outcomes, variables_of
from probgraph.ppl.spec.variables import Factor, Latent, Observed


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
    terms = {name: terms[name] for name in options.selected(var_names, known)}
    drawn = {name: x.replicate for name, x in terms.items() if x.replicate is not None}
    arrays = posteriors.at_draws(model, idata, [*(x.node for x in terms.values()), *drawn.values()])
    add_terms(model, idata, terms, arrays, {})
    _check_pairing(idata, idata)
    if "log_prior" in idata:
        add_remainder(model, idata)
    return idata


def add_remainder(model: Model, idata: Any) -> None:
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


def add_terms(
    model: Model,
    idata: Any,
    terms: Mapping[str, Pointwise],
    arrays: Sequence[np.ndarray],
    attrs: Mapping[str, Any],
) -> Any:
    """Store the values of the terms, and then of any replicates, with the gaps left out."""
    variables, values = {x.name: x for x in outcomes(model)}, dict(zip(terms, arrays))
    dims = {
        name: [dim or f"{name}_dim_{i}" for i, dim in enumerate(variables[name].dims)]
        for name in terms
    }
    coords = {**model.coords, **posteriors.sample_labels(idata)}
    for name, term in terms.items():
        _break_ties(values[name], 0 if term.is_joint else TOLERANCE / 10)
        if not term.present.all():
            coords[dim := f"{name}_observed"] = labels_where(
                term.present, variables[name].dims, model.coords
            )
            dims[name][: term.present.ndim] = [dim]
            _drop_gaps(model, idata, variables[name], term.present)
    for name, drawn in zip(terms, arrays[len(terms) :]):
        group = {name: drawn.reshape(values[name].shape + drawn.shape[3:])}
        made = inference_data.to_arviz({"posterior_predictive": group}, dims=dims, coords=coords)
        array = made["posterior_predictive"][name].assign_attrs(is_joint=int(terms[name].is_joint))
        inference_data.set_variable(idata, "posterior_predictive", array)
    attrs = {**attrs, "is_joint": all(x.is_joint for x in terms.values())}
    inference_data.add_group(idata, "log_likelihood", values, dims=dims, coords=coords, attrs=attrs)
    for name, term in terms.items():
        idata["log_likelihood"][name].attrs["is_joint"] = int(term.is_joint)
    return idata


def like_fit(model: Model, replicates: Any, fit: Any) -> Any:
    """Leave out of a prediction for the fitted data those gaps that the fit has left out."""
    stored = inference_data.group_arrays(fit, "observed_data")
    for x in outcomes(model):
        if x.name in stored and f"{x.name}_observed" in stored[x.name].dims:
            within = tuple(range(len(x.shape) + 1 - stored[x.name].ndim, len(x.shape)))
            _drop_gaps(model, replicates, x, ~np.isnan(x.value).all(within))
    _check_pairing(replicates, fit)
    return replicates


def _check_pairing(replicates: Any, fit: Any) -> None:
    """ArviZ weighs replicates by the terms of their name, and cannot see that they do not match."""
    terms = inference_data.group_arrays(fit, "log_likelihood")
    for name, drawn in inference_data.group_arrays(replicates, "posterior_predictive").items():
        if name in terms and terms[name].attrs.get("is_joint", 1) != drawn.attrs.get("is_joint", 1):
            warnings.warn(
                f"The replicates of {name!r} are not given the same latents and data as its log "
                "likelihood, so loo_pit and loo_expectations would be wrong on them. For those, "
                "call compute_log_likelihood(model, idata, replicates=True).",
                stacklevel=callers_level(),
            )


def _drop_gaps(model: Model, idata: Any, x: Observed, present: np.ndarray) -> None:
    """ArviZ pairs terms, data and replicates entry by entry, and none of them may be NaN.

    The whole replicates, which impute the gaps, move to the group `predictions`.
    """
    dim, labels = f"{x.name}_observed", labels_where(present, x.dims, model.coords)
    for group, leading in ("observed_data", 0), ("posterior_predictive", 2):
        whole = inference_data.group_arrays(idata, group).get(x.name)
        if whole is None or dim in whole.dims or whole.shape[leading:] != x.shape:
            continue
        if not leading and (whole.isnull().to_numpy() != np.isnan(x.value)).any():
            return  # it was fitted to other data
        if leading and x.name not in inference_data.group_arrays(idata, "predictions"):
            inference_data.set_variable(idata, "predictions", whole)
        inference_data.set_variable(
            idata, group, inference_data.select_masked(whole, leading, present, dim, labels)
        )


def _break_ties(terms: np.ndarray, noise: float) -> None:
    """ArviZ cannot smooth equal weights, so a term that no draw changes is tilted by 1e-11."""
    if terms.size:
        with np.errstate(invalid="ignore"):
            is_level = np.ptp(terms, axis=(0, 1)) <= noise
        level, size = terms[0, 0, is_level], terms.shape[:2]
        tilt = np.linspace(0, 1e-11, size[0] * size[1]).reshape(*size, 1)
        terms[:, :, is_level] = level + tilt * (1 + np.abs(level))


# `compute_log_prior`: each latent's log prior density at the draws of a fit.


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
    terms = [(latents | factors)[name] for name in options.selected(var_names, latents, factors)]
    if not terms:
        raise ValueError("The model has no latent with a prior.")
    arrays = posteriors.at_draws(model, idata, bind(model, [x.log_prob for x in terms]))
    add_remainder(model, idata)
    return inference_data.add_group(
        idata,
        "log_prior",
        {x.name: array for x, array in zip(terms, arrays)},
        dims={x.name: x.dims for x in terms},
        coords={**model.coords, **posteriors.sample_labels(idata)},
    )
