"""`compute_log_prior`: each latent's log prior density at the draws of a fit."""

from __future__ import annotations

from typing import Any

from probgraph.inference import log_likelihood, options, posteriors, results
from probgraph.inference import options as arguments
from probgraph.inference.options import Names
from probgraph.ppl import Model
from probgraph.ppl.ledger import bind, gap_latents, variables_of
from probgraph.ppl.variables import Factor, Latent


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
    arguments.require_model(model)
    gaps = gap_latents(model)
    latents = {x.name: x for x in variables_of(model, Latent) if x not in gaps}
    factors = {x.name: x for x in variables_of(model, Factor)}
    terms = [(latents | factors)[name] for name in options.selected(var_names, latents, factors)]
    if not terms:
        raise ValueError("The model has no latent with a prior.")
    arrays = posteriors.at_draws(model, idata, bind(model, [x.log_prob for x in terms]))
    log_likelihood.add_remainder(model, idata)
    return results.add_group(
        idata,
        "log_prior",
        {x.name: array for x, array in zip(terms, arrays)},
        dims={x.name: x.dims for x in terms},
        coords={**model.coords, **posteriors.sample_labels(idata)},
    )
