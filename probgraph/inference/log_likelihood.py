"""`compute_log_likelihood`: the pointwise log likelihood of a fit that is already made."""

from __future__ import annotations

from typing import Any

from probgraph.inference import arguments, options, posteriors, results
from probgraph.inference.options import Names
from probgraph.ppl import Model
from probgraph.ppl.ledger import outcomes
from probgraph.ppl.pointwise import log_likelihood_terms


def compute_log_likelihood(
    model: Model, idata: Any, *, var_names: Names | None = None, joint: bool = False
) -> Any:
    """Add the group `log_likelihood` to a result, in place of any that it has, and return it.

    Each term is the log density of one observation given all the others, as LOO needs. Discrete
    latents are summed out of it, and an effect that only its own row reads is integrated out.

    Args:
        model: The model that was fitted.
        idata: A result with a `posterior` group.
        var_names: The observed variables to score. The default is all of them.
        joint: Score each event given every latent's draw instead. These terms add up to the log
            likelihood of all the data, which is what a sensitivity analysis scales.
    """
    arguments.require_model(model)
    if not (known := [x.name for x in outcomes(model)]):
        raise ValueError("The model has no observed variable, so it has no pointwise likelihood.")
    terms = log_likelihood_terms(model, joint=options.flag("joint", joint))
    terms = {name: terms[name] for name in options.selected(var_names, known)}
    arrays = posteriors.at_draws(model, idata, [x.node for x in terms.values()])
    coords = {dim: labels for x in terms.values() for dim, labels in x.coords.items()}
    return results.add_group(
        idata,
        "log_likelihood",
        dict(zip(terms, arrays)),
        dims={name: x.dims for name, x in terms.items()},
        coords={**model.coords, **coords, **posteriors.sample_labels(idata)},
        attrs={"is_joint": all(x.is_joint for x in terms.values())},
    )
