"""Running a NumPyro model on abstract values of its latents.

A scan may have more steps than its `condition` has values, and NumPyro then draws the later steps.
Here a fit leaves those out (`Shortened`), and a prediction draws them (`Unconditioned`).
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.primitives import Messenger

from probgraph.inference.numpyro.importing.deferred import extract_arrays, slot_positions
from probgraph.inference.numpyro.importing.failures import naming_running_site
from probgraph.inference.numpyro.importing.sites import (
    Message,
    NumPyroTotal,
    Site,
    deterministic_sites,
    is_latent,
    sample_site,
    site_name,
)
from probgraph.ppl import checks

BoundModel = Callable[[], Any]  # the model, with its arguments given
Examples = dict[str, jax.ShapeDtypeStruct]  # for each latent, by our name for it
_NARROW = ("float32", "int32")


class Trace(NamedTuple):
    """A model as one jaxpr of its latents, whose outputs fill the slots in the rest.

    Attributes:
        params: The names of its `numpyro.param` sites.
    """

    closed: Any
    sites: list[Site]
    references: dict[str, NumPyroTotal]
    params: list[str]

    def of_site(self, name: str) -> Any:
        """The jaxpr without all that this site does not need, within scans too."""
        jaxpr = getattr(self.closed, "jaxpr", self.closed)
        wanted = slot_positions([[x for x in self.sites if x.name == name], self.references[name]])
        used = [i in wanted for i in range(len(jaxpr.outvars))]
        return SimpleNamespace(jaxpr=dce_jaxpr(jaxpr, used, True)[0], consts=self.closed.consts)


class _AsInMcmc(Messenger):
    """A handler that treats keys, plates and control flow as NumPyro's MCMC does."""

    _is_reversed = False

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "prng_key" and message["value"] is None:
            message["value"] = jax.random.key(0)
        elif message["type"] == "plate" and message["args"][1] not in (None, message["args"][0]):
            raise ValueError(
                f"The plate {message['name']!r} takes a subsample, so the model has no fixed "
                "density. Leave out subsample_size."
            )
        elif message["type"] == "control_flow":
            self._is_reversed = is_scan(message) and message["args"][4]
            if is_scan(message):
                message["fn"] = _with_promoted_carry(message["fn"])
        elif self._is_reversed and message.get("_control_flow_done") and is_latent(message):
            # A reversed scan reads a latent in the order of its steps, and stacks it the other way.
            for key in "fn", "value":
                message[key] = jax.tree.map(lambda x: x[::-1] if jnp.ndim(x) else x, message[key])


def _with_promoted_carry(scan: Callable[..., Any]) -> Callable[..., Any]:
    """NumPyro's scan, in which a carry grows to the dtype and shape that its steps give it.

    An int32 carry meets int64 draws here, and enumeration lets a scalar start a plate of chains.
    """

    def promote(x: Any, like: Any) -> Any:
        if (jax.typeof(x).shape, jax.typeof(x).dtype) == (like.shape, like.dtype):
            return x
        shape = jnp.broadcast_shapes(jnp.shape(x), like.shape)
        return jnp.broadcast_to(jnp.asarray(x, jnp.result_type(x, like.dtype)), shape)

    @functools.wraps(scan)
    def promoting(step: Callable[..., Any], init: Any, *args: Any, **kwargs: Any) -> Any:
        returned: list[Any] = []

        def promoted_step(carry: Any, x: Any) -> Any:
            new, y = step(carry, x)
            with suppress(ValueError):  # the scan says best how two carries differ
                new = jax.tree.map(promote, new, carry)
                returned[:] = [jax.tree.map(jax.typeof, new)]
            return new, y

        for _ in jax.tree.leaves(init):  # each pass may reach one more lag
            try:
                return scan(promoted_step, init, *args, **kwargs)
            except TypeError:
                if not returned:
                    raise
                init = jax.tree.map(promote, init, returned.pop())
        return scan(promoted_step, init, *args, **kwargs)

    return promoting


def is_scan(message: Message) -> bool:
    return message["type"] == "control_flow" and message["fn"].__name__ == "scan_wrapper"


def run(program: BoundModel, value_of: Callable[[Message], Any]) -> dict[str, Message]:
    """Run the model, with each latent set by `value_of`, and give its sites' messages by name."""

    reached: list[str] = []

    def choose(message: Message) -> Any:
        if message["type"] in ("sample", "deterministic"):
            reached.append(message["name"])
        return value_of(message) if message["type"] == "sample" else None

    substituting = handlers.substitute(substitute_fn=choose)
    with naming_running_site(reached), handlers.trace() as found, _AsInMcmc(), substituting:
        program()
    kept = [x for x in found.values() if x["type"] in ("sample", "deterministic")]
    return {x["name"]: x for x in kept}


def example_of(message: Message) -> jax.ShapeDtypeStruct:
    """The shape and dtype of a latent, which within a scan are those of one step."""
    d = message["fn"]
    is_discrete = getattr(d.support, "is_discrete", False)
    return jax.ShapeDtypeStruct(
        d.shape(message["kwargs"]["sample_shape"]), int if is_discrete else float
    )


def latents_of(program: BoundModel) -> Examples:
    """The shape and dtype of each latent."""
    found: Examples = {}

    def look(unknown: jax.Array) -> None:
        def stand_in(message: Message) -> Any:
            if not is_latent(message):
                return None
            example = example_of(message)
            return jnp.broadcast_to(unknown, example.shape).astype(example.dtype)

        for name, message in run(program, stand_in).items():
            if is_latent(message):
                value = message["value"]
                found[site_name(name)] = jax.ShapeDtypeStruct(value.shape, value.dtype)

    _make_jaxpr(look, jax.ShapeDtypeStruct((), float))
    return found


def trace(program: BoundModel, latents: Examples, as_foreign: Collection[str]) -> Trace:
    """Trace the model. The sites in `as_foreign` use their own methods, whatever their family."""
    described: list[Any] = []
    params: list[str] = []

    def describe(*values: jax.Array) -> Sequence[jax.Array]:
        steps: dict[str, Any] = {}
        with handlers.trace() as every:
            messages = run(
                program, functools.partial(_latent_value, dict(zip(latents, values)), steps)
            )
        params[:] = [name for name, x in every.items() if x["type"] == "param"]
        found: list[tuple[Site, NumPyroTotal]] = []
        for name, message in messages.items():
            with checks.about(f"site {name!r}"):
                if message["type"] == "deterministic":
                    found += deterministic_sites(message)
                else:
                    found.append(
                        sample_site(message, site_name(name) in as_foreign, steps.get(name))
                    )
        described[:], arrays = extract_arrays(
            [[x for x, _ in found], {x.name: y for x, y in found}]
        )
        return arrays

    closed = _make_jaxpr(describe, *latents.values())
    sites, references = described
    return Trace(closed, sites, references, params)


def _make_jaxpr(function: Callable[..., Any], *examples: jax.ShapeDtypeStruct) -> Any:
    """The function's jaxpr, in which the NumPy arrays that it closes over have their own precision.

    While a cached trace holds the 32-bit form of a NumPy array, JAX uses that form in float64 mode
    too. So if one shows, JAX's caches are emptied and the function is traced again.
    """
    try:
        closed = jax.make_jaxpr(function)(*examples)
        if not any(isinstance(x, np.ndarray) and x.dtype.name in _NARROW for x in closed.consts):
            return closed
        del closed
    except TypeError as error:
        if not any(name in str(error) for name in _NARROW):
            raise
    jax.clear_caches()
    gc.collect()
    return jax.make_jaxpr(function)(*examples)


def _latent_value(values: Mapping[str, jax.Array], steps: dict[str, Any], message: Message) -> Any:
    if message["infer"].get("_scan_current_index") is not None:
        steps[message["name"]] = message["fn"]
    return values[site_name(message["name"])] if is_latent(message) else None


class Unconditioned(Messenger):
    """The model in which a series whose data end before its scan does is a latent.

    Attributes:
        scans: Once it has run, the length of each such series in each scan, by name.
    """

    def __init__(self, program: BoundModel) -> None:
        super().__init__(program)
        self.scans: list[dict[str, int]] = []

    def __enter__(self) -> None:
        super().__enter__()
        self.scans = []

    def process_message(self, message: dict[str, Any]) -> None:
        if is_scan(message):
            self.scans.append({})
            stack = message["kwargs"]["substitute_stack"]
            stack[:] = [
                (kind, functools.partial(self._value, message, x) if kind == "condition" else x)
                for kind, x in stack
            ]

    def _value(self, scan: dict[str, Any], data: Any, site: dict[str, Any]) -> Any:
        value = data(site) if callable(data) else data.get(site["name"])
        rank = len(site["fn"].shape(site["kwargs"]["sample_shape"]))
        if value is None:
            return None
        if np.ndim(value) != rank + 1 or len(value) >= _length(scan):
            return jnp.asarray(value)  # which the step's index can read
        self.scans[-1][site_name(site["name"])] = len(value)
        return None


class Shortened(Messenger):
    """The model in which each scan stops where its data do. Its later outputs are NaN."""

    def __init__(self, whole: Unconditioned) -> None:
        super().__init__(whole)  # which will find no series that ends early
        self._lengths = whole.scans

    def __enter__(self) -> None:
        super().__enter__()
        self._scans, self._names, self._left = iter(self._lengths), dict[str, int](), 0

    def process_message(self, message: dict[str, Any]) -> None:
        if is_scan(message):
            self._names = next(self._scans)
            if self._names:
                step, init, xs, _, is_reversed = message["args"]
                steps, *others = set(self._names.values())
                if others or is_reversed:
                    self._refuse("its series must end together, and it cannot be reversed")
                self._left = _length(message) - steps
                message["args"] = step, init, jax.tree.map(lambda x: x[:steps], xs), steps, False
        elif message.get("_control_flow_done"):
            name = site_name(message["name"])
            if self._names and message.get("is_observed") and name not in self._names:
                self._refuse(f"{name!r} cannot have data for the later steps")
        elif self._left and message["type"] == "deterministic":
            message["stop"] = True  # it may read the later steps, so only a prediction has it

    def postprocess_message(self, message: dict[str, Any]) -> None:
        if is_scan(message) and self._names:
            (count, key, carry), (trace, ys) = message["value"]
            carry = jax.tree.map(lambda x: x * np.nan, carry)
            ys = jax.tree.map(
                lambda y: jnp.concatenate([y, jnp.full((self._left, *y.shape[1:]), np.nan)]), ys
            )
            message["value"] = (count, key, carry), (trace, ys)

    def _refuse(self, rule: str) -> None:
        raise ValueError(
            f"A scan runs past the data of {min(self._names)!r}, so {rule}. Give every "
            "step a value, and mark those that are missing with obs_mask."
        )


def _length(scan: dict[str, Any]) -> int:
    _, _, xs, length, _ = scan["args"]
    return len(jax.tree.leaves(xs)[0]) if length is None else length
