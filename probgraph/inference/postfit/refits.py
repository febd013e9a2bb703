"""`SamplingWrapper`: exact refits for ArviZ's `reloo` and `loo_kfold`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import arviz
import numpy as np
import xarray as xr

from probgraph import core as pg
from probgraph.inference import options
from probgraph.inference.mcmc.settings import SAMPLERS
from probgraph.inference.postfit.log_densities import compute_log_likelihood
from probgraph.inference.results import inference_data, posteriors
from probgraph.inference.sampling import sample
from probgraph.ppl import Model
from probgraph.ppl.density import starts
from probgraph.ppl.density.joint import Density
from probgraph.ppl.density.pointwise import log_likelihood_terms
from probgraph.ppl.holdout import Holdout
from probgraph.ppl.spec.model_spec import bind, checked_values, outcomes, variables_of
from probgraph.ppl.spec.variables import Latent

_RECORDED = ("sampler", "target_accept", "max_tree_depth", "chain_method", "dtype", "superchains")


class SamplingWrapper(arviz.SamplingWrapper):
    """Refits a model with observations held out, for `az.reloo` and `az.loo_kfold`.

    All refits run one compiled sampler. Each observation that is held out is scored given the kept
    ones alone. Data, and whatever is computed from them, stay as in the full fit.

    Args:
        model: The model that was fitted.
        idata: Its fit, which is left unchanged.
        var_name: The observed variable to hold out from. It is needed if there are several.
        sample_options: Options of `sample`. The fit gives the defaults: its draws, chains, sampler,
            `target_accept`, `max_tree_depth`, `dtype` and seed, and a draw to start from.

    Attributes:
        flat: The fit, with that variable's log likelihood alone and along a single dimension,
            which `az.loo_kfold` needs even for a table of outcomes.
    """

    def __init__(
        self, model: Model, idata: Any, *, var_name: str | None = None, **sample_options: Any
    ) -> None:
        options.require_model(model)
        known = {x.name: x for x in outcomes(model)}
        if not known:
            raise ValueError("The model has no observed variable, so nothing can be held out.")
        if var_name is None and len(known) == 1:
            (var_name,) = known
        self._name = name = options.choice("var_name", var_name, known)
        if unused := {"var_names", "log_likelihood", "checkpoint"} & sample_options.keys():
            raise TypeError(f"{min(unused)} has no meaning for a refit.")
        # With a whole block of effects out, a term would be given the other held-out rows too.
        term = log_likelihood_terms(model, with_blocks=False)[name]
        self._term, self._is_joint = term.node, term.is_joint
        self._holdout = Holdout(model, known[name], term.present)

        terms = inference_data.group_arrays(idata, "log_likelihood").get(name)
        if terms is None or idata["log_likelihood"].attrs.get("is_joint", 1) > term.is_joint:
            scored = compute_log_likelihood(model, idata.copy(), var_names=name)
            terms = scored["log_likelihood"][name]
        terms = terms.transpose(*inference_data.SAMPLE_DIMS, ...)
        if terms.shape[2:] != self._term.shape:
            raise ValueError(
                f"The log likelihood of {name!r} has shape {terms.shape[2:]}, but the model's is "
                f"{self._term.shape}. Pass the model that was fitted, with all of its terms."
            )
        self._labels = {dim: terms.get_index(dim) for dim in terms.dims[2:]}
        self.flat = fit = _with_terms(idata, name, terms.to_numpy(), self._labels)
        if len(self._labels) != 1:
            flat = terms.to_numpy().reshape(*terms.shape[:2], -1)
            self.flat = _with_terms(idata, name, flat, {f"{name}_cell": np.arange(flat.shape[2])})
        super().__init__(model, fit if inference_data.can_reloo_tables() else self.flat)
        self._options = _fit_options(model, idata, sample_options)
        self._seed = options.resolve_seed(self._options.pop("seed"))

    def check_implemented_methods(self, methods: Sequence[str]) -> list[str]:
        """None is lacking. ArviZ 0.23 would find that out by running a refit."""
        return []

    def sel_observations(self, idx: Any) -> tuple[np.ndarray, np.ndarray]:
        """The positions to hold out, once for `sample` and once for `log_likelihood__i`.

        `idx` has positions in the flat log likelihood, or one label for each of its dimensions.
        """
        is_cell = isinstance(idx, np.ndarray) and idx.size == self._term.ndim > 1
        if isinstance(idx, Mapping):
            cell = [labels.get_loc(idx[dim]) for dim, labels in self._labels.items()]
            idx = np.ravel_multi_index(cell, self._term.shape)
        elif is_cell and not inference_data.can_reloo_tables():
            raise ValueError(
                "ArviZ 0.23 cannot refit the cells of a table. Call az.reloo without loo_orig, or "
                "compute that from this wrapper's `flat`."
            )
        held_out = np.ravel(np.arange(self._term.size)[np.asarray(idx)])
        return held_out, held_out

    def sample(self, modified_observed_data: np.ndarray) -> Any:
        """The posterior of the latents, without the observations at these positions."""
        held_out = np.unique(modified_observed_data)
        seed = np.random.default_rng([self._seed, *held_out]).integers(2**63)
        latents = [x.name for x in variables_of(self.model, Latent)]
        model = self._holdout.model_without(held_out)
        return sample(model, seed=int(seed), var_names=latents, **self._options)

    def get_inference_data(self, fitted_model: Any) -> Any:
        """A refit, which is in ArviZ's form already. After Ctrl-C it stops the further ones."""
        if fitted_model.attrs["interrupted"]:
            raise KeyboardInterrupt
        return fitted_model

    def log_likelihood__i(self, excluded_obs: np.ndarray, idata__i: Any) -> xr.DataArray:
        """log p(y_i | draw, kept observations) for each i held out, as (chain, draw, i)."""
        holdout = self._holdout
        if holdout.shares_event(excluded_obs) or (holdout.shares_labels and len(excluded_obs) > 1):
            scores = self._given_kept(excluded_obs, idata__i)
        else:  # the other held-out values say nothing of this one, so its usual term is right
            (terms,) = posteriors.at_draws(self.model, idata__i, [self._term])
            scores = terms.reshape(*terms.shape[:2], -1)[..., excluded_obs]
        # `az.lfo_cv` adds scores up to a joint density, but only along the fit's own dimension.
        flat = self.flat["log_likelihood"][self._name]
        dim = flat.dims[2] if self._is_joint else "held_out"
        coords = {dim: flat[flat.dims[2]].to_numpy()[excluded_obs]}
        return xr.DataArray(scores, coords, (*inference_data.SAMPLE_DIMS, dim), self._name)

    def _given_kept(self, held_out: np.ndarray, refit: Any) -> np.ndarray:
        """log p(y_i, kept | latents) - log p(kept | latents), for one i of each event at a time."""
        holdout = self._holdout
        kept, events = holdout.kept(held_out), holdout.event_of[held_out]
        mask = pg.tensor("kept", kept.shape, bool)
        log_prob = bind(self.model, [holdout.by_event(mask)], keep=[mask])
        (without,) = posteriors.at_draws(self.model, refit, log_prob, {mask: kept})
        scores, left = -without[..., events], np.arange(len(held_out))
        while len(left):
            turn = left[np.unique(events[left], return_index=True)[1]]
            more = holdout.kept(np.setdiff1d(held_out, held_out[turn]))
            (joint,) = posteriors.at_draws(self.model, refit, log_prob, {mask: more})
            scores[..., turn] += joint[..., events[turn]]
            left = np.setdiff1d(left, turn)
        return scores


def _with_terms(idata: Any, name: str, terms: np.ndarray, labels: Mapping[Any, Any]) -> Any:
    """A copy of a fit with one log likelihood, so that ArviZ cannot be pointed at another."""
    coords = {**labels, **posteriors.sample_labels(idata)}
    return inference_data.add_group(
        idata.copy(), "log_likelihood", {name: terms}, dims={name: [*labels]}, coords=coords
    )


def _fit_options(model: Model, idata: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `sample` that a fit records, under those that are `given`."""
    attrs, sizes = idata["posterior"].attrs, idata["posterior"].sizes
    defaults: dict[str, Any] = {"progress": False, "seed": int(attrs.get("seed", 0))}
    if attrs.get("sampler") in SAMPLERS and given.get("sampler") in (None, attrs["sampler"]):
        defaults |= {name: np.asarray(attrs[name]).item() for name in _RECORDED if name in attrs}
        defaults |= {"draws": sizes["draw"], "chains": sizes["chain"]}
        if "chains" in given or not inference_data.superchains_of(idata):
            defaults.pop("superchains", None)
    return defaults | {"init": _start(model, idata)} | dict(given)


def _start(model: Model, idata: Any) -> dict[str, np.ndarray] | None:
    """A late draw of the fit, so that refits find its mode even if it needed an `init` for that."""
    density = Density(model)
    draws = posteriors.latent_draws(model, idata, [x.latent.name for x in density.blocks])
    for row in range(-1, -1 - min([10, *map(len, draws.values())]), -1):
        start = {name: x[row] for name, x in draws.items()}
        with contextlib.suppress(ValueError):  # a draw may have been rounded onto a bound
            starts.propose(density, checked_values(model, start), np.random.default_rng(0), 0)
            return start
    return None
