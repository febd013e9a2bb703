"""The sites of a NumPyro model, read from its messages into records that outlive the trace."""

from __future__ import annotations

import enum
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.core.graph.traversal import known_value
from probgraph.distributions import Flat
from probgraph.inference.numpyro.importing.deferred import Deferred, defer, numpyro_name
from probgraph.inference.numpyro.importing.families import UnknownFamily, family_of
from probgraph.inference.numpyro.importing.foreign import foreign, known_support, latent_support
from probgraph.ppl import Model
from probgraph.ppl.density.discrete.dependence import rank_ranges
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Term

Message = Mapping[str, Any]

_WRAPPERS = ("ExpandedDistribution", "Independent", "MaskedDistribution")
# NumPyro clamps a probability near 0 or 1, so below this its log masses may be too high.
_CLAMPED = -15.0
_CLAMPING = ("Probs", "OrderedLogistic", "CensoredDistribution")  # the ends of those classes' names


class SiteKind(enum.Enum):
    LATENT = "latent"
    OBSERVED = "observed"
    FACTOR = "factor"
    DETERMINISTIC = "deterministic"


class Site(NamedTuple):
    """A site. Its arrays are tracers at first, and then nodes.

    Attributes:
        value: For a factor, its log density.
        plates: For each axis, the name of its plate or None.
        prior: Its distribution, without any `expand`, `to_event` or `mask` around it.
        restriction: The support of an improper prior.
        mask: Which of the batch of `prior` count.
        scale: What their log densities are multiplied by.
        event_dim: How many axes the site counts as one event.
        is_native: Whether `prior` is one of our families.
    """

    name: str
    kind: SiteKind
    value: Any
    plates: tuple[str | None, ...] = ()
    prior: Deferred | None = None
    restriction: Deferred | None = None
    mask: Any = None
    scale: Any = None
    event_dim: int = 0
    is_native: bool = False

    @property
    def label(self) -> str:
        return f"{self.kind.value} {self.name!r}"


class NumPyroTotal(NamedTuple):
    """NumPyro's own value for a site, against which ours is checked. NaN if it is unreliable.

    Attributes:
        total: The sum of its log densities, or of a deterministic's entries.
        size: The sum of their absolute values.
        is_nan: Whether NumPyro's figure itself is NaN.
    """

    total: Any
    size: Any
    is_nan: Any

    @classmethod
    def of(cls, terms: Any, is_clamped: Any = False) -> NumPyroTotal:
        terms = jnp.asarray(terms, float)
        total = terms.sum()
        return cls(jnp.where(is_clamped, jnp.nan, total), jnp.abs(terms).sum(), jnp.isnan(total))


def is_latent(message: Message) -> bool:
    return message["type"] == "sample" and not message["is_observed"]


def site_name(name: str) -> str:
    """Our name for a site. A scope's slash becomes a dot, since NetCDF cannot hold a slash."""
    return name.replace("/", ".")


def unwrap(d: Any) -> Any:
    """The distribution inside any `expand`, `to_event` and `mask`."""
    while numpyro_name(d) in _WRAPPERS:
        d = d.base_dist
    return d


def deterministic_sites(message: Message) -> Iterator[tuple[Site, NumPyroTotal]]:
    """One site for each array in the value."""
    for path, leaf in jax.tree.flatten_with_path(message["value"])[0]:
        name, value = site_name(message["name"] + jax.tree_util.keystr(path)), _array(leaf)
        depth = max((-frame.dim for frame in message["cond_indep_stack"]), default=0)
        plates = _plates(message, value.shape, max(value.ndim - depth, 0))
        yield Site(name, SiteKind.DETERMINISTIC, value, plates), NumPyroTotal.of(value.real)


def sample_site(message: Message, as_foreign: bool, step: Any = None) -> tuple[Site, NumPyroTotal]:
    """A latent, an observed site or a factor.

    Args:
        message: NumPyro's record of it.
        as_foreign: Whether to use the distribution's own methods even if we have its family.
        step: For a site in a scan, the distribution of one step.
    """
    d, value, scale = message["fn"], _array(message["value"]), message["scale"]
    name, core = site_name(message["name"]), unwrap(d)
    terms = _log_prob(d, value)
    scaled = terms if scale is None else scale * terms
    if numpyro_name(core) == "Unit":
        return Site(name, SiteKind.FACTOR, scaled), NumPyroTotal.of(scaled)

    rank = max(d.event_dim, value.ndim - terms.ndim)  # a user's class may not declare its event
    shape = jnp.broadcast_shapes(value.shape, scaled.shape + value.shape[value.ndim - rank :])
    kind = SiteKind.LATENT if is_latent(message) else SiteKind.OBSERVED
    like = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(value.dtype))
    try:
        prior = prior_of(core, like, rank - d.event_dim, kind, as_foreign, step)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        if kind is SiteKind.LATENT:
            raise
        warnings.warn(
            f"The log_prob of {name!r} works only on known data, so the site becomes a factor, "
            "with no predictions or pointwise log likelihood.",
            stacklevel=2,
        )
        return Site(name, SiteKind.FACTOR, scaled), NumPyroTotal.of(scaled)
    site = Site(
        name,
        kind,
        jnp.broadcast_to(value, shape) if shape != value.shape else value,
        _plates(message, shape, rank),
        mask=_mask(d),
        scale=None if scale is None else _align_with_base(scale, d),
        event_dim=rank,
        **prior,
    )
    may_clamp = site.is_native and str(numpyro_name(core)).endswith(_CLAMPING)
    return site, NumPyroTotal.of(scaled, may_clamp and jnp.any(terms < _CLAMPED))


def prior_of(
    core: Any, like: Any, undeclared: int, kind: SiteKind, as_foreign: bool, step: Any = None
) -> dict[str, Any]:
    """The fields of a `Site` that say what its distribution is, for values such as `like`."""
    if kind is SiteKind.LATENT and numpyro_name(core) == "Delta":
        raise ValueError("A Delta has no density to sample. Use numpyro.deterministic.")
    if kind is SiteKind.LATENT and numpyro_name(core) == "ImproperUniform":
        support = latent_support(core.support, like.shape)
        return {"prior": defer(Flat), "restriction": support}
    if kind is SiteKind.LATENT and _is_restricted(step) and not _is_restricted(core):
        raise ValueError("A scan drops a support that is set on one object. Set it on a subclass.")
    try:
        if not (as_foreign or (kind is SiteKind.LATENT and _is_restricted(core))):
            return {"prior": family_of(core), "is_native": True}
    except UnknownFamily:
        pass
    rank, inside = core.event_dim + undeclared, None
    if kind is SiteKind.LATENT:
        inside = latent_support(core.support, like.shape)
        rank = max(rank, core.support.event_dim)
    elif not as_foreign or (core._validate_args and numpyro_name(core)):
        # Or else `log_prob` may score data outside the support, as a user's hurdle does at zero.
        inside = known_support(core.support)
    step = None if step is None else unwrap(step)
    return {"prior": foreign(core, like, rank, inside, kind is SiteKind.LATENT, step)}


def _is_restricted(d: Any) -> bool:
    """Whether the user has given it, or a part of it, a support other than its family's."""
    if not (own := getattr(d, "__dict__", None)):
        return False
    if numpyro_name(d) == "MixtureGeneral":
        is_narrower = d._support is not None and numpyro_name(d._support) != "_Real"
        return is_narrower or any(map(_is_restricted, d.component_distributions))
    parts = own.get("base_dist"), own.get("_component_distribution")
    return "support" in own or any(map(_is_restricted, parts))


def _log_prob(d: Any, value: Any) -> jax.Array:
    try:
        return jnp.asarray(d.log_prob(value))
    except jax.errors.TracerArrayConversionError:
        # NumPyro checks NumPy's arrays with NumPy, even against a bound that is a latent.
        return jnp.asarray(d.log_prob(jnp.asarray(value)))


def _array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def _align_with_base(array: Any, d: Any) -> jax.Array:
    """Reshape an array over the batch of `d` to broadcast against the batch of `unwrap(d)`."""
    return jnp.asarray(array).reshape(jnp.shape(array) + (1,) * (d.event_dim - unwrap(d).event_dim))


def _mask(d: Any) -> jax.Array | None:
    masks = []
    while (name := numpyro_name(d)) in _WRAPPERS:
        masks += [_align_with_base(d._mask, d)] if name == "MaskedDistribution" else []
        d = d.base_dist
    return functools.reduce(jnp.logical_and, masks) if masks else None


def _plates(message: Message, shape: tuple[int, ...], event_dim: int) -> tuple[str | None, ...]:
    found = {
        (len(shape) - event_dim + frame.dim, frame.size): site_name(frame.name)
        for frame in message["cond_indep_stack"]
    }
    return tuple(map(found.get, enumerate(shape)))


def unread_latents(model: Model, sites: Sequence[Site]) -> set[str]:
    """The latents whose masked entries no term of the density reads.

    `obs_mask` makes such entries, for the data that are not missing.
    """
    found = set()
    for site in sites:
        is_masked = (
            site.kind is SiteKind.LATENT and site.mask is not None and site.restriction is None
        )
        if not is_masked or (mask := known_value(site.mask)) is None or site.prior is None:
            continue
        leaf, *terms = bind(
            model, [model[site.name], *(x.log_prob for x in variables_of(model, Term))]
        )
        masked = ~mask.reshape(mask.shape + (1,) * site.prior.build().event_dim)
        ranks = {leaf: np.broadcast_to(np.where(masked, 1.0, 0.0), leaf.shape)}
        if not any((last == 1).any() for _, last in rank_ranges(terms, ranks)):
            found.add(site.name)
    return found
