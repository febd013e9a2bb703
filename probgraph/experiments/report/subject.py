"""A model and its result, in one form whichever method made the result."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.experiments.config.problems import is_auxiliary
from probgraph.inference.nested import NestedResult
from probgraph.inference.results import inference_data
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Deterministic, Latent, Observed

if TYPE_CHECKING:
    import xarray as xr

MAX_PLOTTED = 6
APPROXIMATIONS = ("laplace", "variational")


class Subject:
    """The model and result that a report is about.

    Attributes:
        idata: The result in ArviZ's form.
        nested: The result itself, if it is a `NestedResult`.
        posterior: Each variable's draws, with chain and draw first.
        stats: The sampler's statistics for each draw.
        attrs: What the result records of its run.
        latents: The names of the latents that the result kept.
    """

    def __init__(self, model: Model | None, result: Any) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a probgraph.Model, not {model!r}.")
        self.model, self.nested = model, result if isinstance(result, NestedResult) else None
        self.idata = idata = result if self.nested is None else self.nested.to_arviz()
        if not hasattr(idata, "attrs") or not (
            found := inference_data.group_arrays(idata, "posterior")
        ):
            raise TypeError(
                "result must be a NestedResult, or have a posterior group as that of pg.sample has."
            )
        self.posterior = {
            name: x.transpose(*inference_data.SAMPLE_DIMS, ...) for name, x in found.items()
        }
        self.stats = inference_data.group_arrays(idata, "sample_stats")
        self.attrs = {**idata["posterior"].attrs, **idata.attrs}
        self.chains, self.draws = next(iter(self.posterior.values())).shape[:2]
        self.latents = [x.name for x in variables_of(model, Latent) if x.name in found]
        self._refuse_another_model()

    @property
    def method(self) -> str:
        return str(self.attrs.get("sampler", ""))

    @property
    def has_chains(self) -> bool:
        """Whether the order of the draws means anything."""
        return self.method not in ("nested", *APPROXIMATIONS)

    @property
    def mode_masses(self) -> np.ndarray:
        """The mass of each mode, if there are several. They are NaN if jumps did not mix."""
        return np.asarray(self.attrs.get("mode_masses", ()), float)

    @functools.cached_property
    def energy(self) -> np.ndarray | None:
        """(chain, draw): the energy, less the mean of its mode, since jumps bridge their gaps."""
        if "energy" not in self.stats:
            return None
        energy = self.stats["energy"].astype(float).transpose(*inference_data.SAMPLE_DIMS)
        if "mode" not in self.stats:
            return energy.to_numpy()
        modes = self.stats["mode"].transpose(*inference_data.SAMPLE_DIMS).to_numpy()
        labels, values = np.unique(modes.ravel(), return_inverse=True)[1], energy.to_numpy()
        means = np.bincount(labels, values.ravel()) / np.bincount(labels)
        return values - means[labels].reshape(values.shape)

    @functools.cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """The draws of each latent scalar that varies, by label, with single numbers first.

        Those of a formula are its coefficients and scales, without its groups' many effects.
        """
        found: dict[str, np.ndarray] = {}
        names = self.latents or list(self.posterior)
        if self.model.read_table is not None:
            wanted = [x for x in self.posterior if not is_auxiliary(self.model, x)]
            names = [x for x in wanted if not x.startswith("r_")] or names
        for name in sorted(names, key=lambda x: self.posterior[x].size):
            draws = inference_data.scalars(self.posterior[name])
            labels = inference_data.labels(self.posterior[name])
            found |= {labels[i]: draws[i] for i in np.flatnonzero(inference_data.varies(draws))}
        return found

    @functools.cached_property
    def plotted(self) -> dict[str, np.ndarray]:
        """A few of `parameters`: the first, and those that move the most slowly."""
        labels, half = list(self.parameters), MAX_PLOTTED // 2
        if len(labels) > MAX_PLOTTED and self.has_chains and self.draws > 1:
            labels[half:] = sorted(labels[half:], key=lambda x: _relative_step(self.parameters[x]))
        return {label: self.parameters[label] for label in labels[:MAX_PLOTTED]}

    def thin(self, count: int) -> Any:
        """The latents as one chain of exactly `count` evenly spaced draws, which may repeat."""
        chain, draw = np.divmod(evenly_spaced(self.chains * self.draws, count), self.draws)
        kept: dict[str, xr.DataArray] = {
            x: self.posterior[x] for x in self.latents or self.posterior
        }
        return inference_data.to_arviz(
            {"posterior": {name: x.to_numpy()[chain, draw][None] for name, x in kept.items()}},
            dims={name: [str(dim) for dim in x.dims[2:]] for name, x in kept.items()},
            coords={str(dim): x.get_index(dim) for x in kept.values() for dim in x.dims[2:]},
        )

    def _refuse_another_model(self) -> None:
        """Refuse the result of another model, whose checks would give a wrong verdict."""
        own = [
            x for x in variables_of(self.model, Latent, Deterministic) if x.name in self.posterior
        ]
        faults = [] if own else ["it has none of the model's variables"]
        for x in own:
            if (shape := self.posterior[x.name].shape[2:]) != x.shape:
                faults.append(f"{x.name!r} has shape {shape} there, and {x.shape} in the model")
        fitted = inference_data.group_arrays(self.idata, "observed_data")
        for y in variables_of(self.model, Observed):
            if y.name in fitted and not _are_alike(fitted[y.name].to_numpy(), y.value):
                faults.append(f"it was fitted to other values of {y.name!r}")
        if faults:
            raise ValueError(f"The result is not of this model: {faults[0]}.")


def evenly_spaced(length: int, count: int) -> np.ndarray:
    """`count` evenly spaced positions among `length`."""
    return np.arange(count) * length // count


def _relative_step(draws: np.ndarray) -> float:
    """The mean squared step over the variance: small if chains creep, or lie apart."""
    return float(np.mean(np.diff(draws / np.ptp(draws)) ** 2) / np.var(draws / np.ptp(draws)))


def _are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays are equal, up to single precision and missing values."""
    a, b = a[~np.isnan(a)], b[~np.isnan(b)]
    return a.size == b.size and np.allclose(a, b, 1e-6, 0)
