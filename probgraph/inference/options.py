"""Checks of the arguments that the entry points share. An error names the argument."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

import numpy as np

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.ppl import Model

Names = str | Sequence[str]


def integer(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        span = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {span}, not {value}")
    return int(value)


def positive(name: str, value: object, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < below:
        span = "positive and finite" if below == math.inf else f"above 0 and below {below}"
        raise ValueError(f"{name} must be {span}, not {value}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def resolve_seed(seed: int | None) -> int:
    """The user's seed, checked, or for None a fresh one that a result can record."""
    return secrets.randbits(63) if seed is None else integer("seed", seed, 0)


def select_names(
    var_names: Names | None, known: Collection[str], also: Collection[str] = ()
) -> list[str]:
    """The names that `var_names` picks, in its order. None picks all the `known` ones."""
    if var_names is None:
        return list(known)
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    if not names or not all(name in known or name in also for name in names):
        raise ValueError(f"var_names must be one or more of {list(known)}, not {names}.")
    return names


def check_field(settings: object, name: str, check: Callable[..., Any], *limits: Any) -> None:
    """Check a field of a frozen dataclass in place. It may be None if that is its default."""
    value = getattr(settings, name)
    if value is not None or getattr(type(settings), name) is not None:
        object.__setattr__(settings, name, check(name, value, *limits))


P = ParamSpec("P")
T = TypeVar("T")

Start = Mapping[str, ArrayLike]
Init = Start | Sequence[Start]
Spellings = Mapping[str, Collection[str]]

# What PyMC, NumPyro, Stan, nutpie and SciPy call our arguments.
SPELLINGS = {
    "draws": ("num_samples", "iter_sampling", "n_samples", "samples"),
    "chains": ("num_chains", "n_chains"),
    "warmup": ("tune", "num_warmup", "iter_warmup", "burn_in", "burnin"),
    "seed": ("random_seed", "rng_key", "key", "rng", "random_state"),
    "progress": ("progressbar", "progress_bar", "show_progress"),
    "init": ("initvals", "init_params", "inits", "start", "init_strategy"),
    "target_accept": ("target_accept_prob", "adapt_delta"),
    "max_tree_depth": ("max_treedepth", "maxdepth"),
    "metric": ("dense_mass", "low_rank_modified_mass_matrix"),
    "threads": ("cores", "parallel_chains"),
    "superchains": ("num_superchains", "num_super_chains", "n_superchains"),
    "devices": ("device", "num_devices", "n_devices"),
    "dtype": ("precision", "floatX"),
    "sampler": ("nuts_sampler", "step"),
    "leapfrog_steps": ("num_steps", "n_steps", "trajectory_length", "path_length", "int_time"),
    "log_likelihood": ("idata_kwargs",),
    "checkpoint": ("resume", "trace"),
    "particles": ("num_particles", "n_particles"),
    "max_steps": ("num_steps", "steps", "maxiter", "maxeval", "max_iter", "max_iterations"),
}


def entry_point(spellings: Spellings = SPELLINGS) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function of a model refuse any other first argument, and explain unknown keywords."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        known = inspect.signature(function).parameters.keys()

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            if args or "model" in kwargs:
                require_model(args[0] if args else kwargs["model"])
            if unknown := [name for name in kwargs if name not in known]:
                hint = _hint(unknown[0], known, spellings)
                raise TypeError(f"{function.__name__}() has no argument {unknown[0]!r}.{hint}")
            return function(*args, **kwargs)

        return checked

    return decorate


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        advice = (
            " If that builds one, call it. If it is a log likelihood, declare the priors with "
            "Model.latent, and add Model.factor(name, pg.wrap_numpy(function)(latents)). With a "
            "prior transform, the latents are Uniform(0, 1), and the function is given "
            "pg.wrap_numpy(transform, shape=size)(latents)."
        )
        raise TypeError(
            f"model must be a probgraph.Model, not {model!r}.{advice * callable(model)}"
        )


def _hint(name: str, known: Collection[str], spellings: Spellings) -> str:
    ours = [right for right, others in spellings.items() if name in others and right in known]
    ours += difflib.get_close_matches(name, known, n=1)
    return f" Use {ours[0]}= instead." if ours else ""


def one_init(init: Start | None) -> Start:
    if not isinstance(init, Mapping | None):
        raise TypeError(f"init must be a dict of values by name, not {init!r}")
    return init or {}


def init_by_chain(init: Init | None, chains: int, noun: str = "chains") -> Sequence[Start]:
    if init is None or isinstance(init, Mapping):
        return [init or {}] * chains
    if not isinstance(init, Sequence) or not all(isinstance(each, Mapping) for each in init):
        raise TypeError(f"init must be a dict of values by name, or a list of such, not {init!r}")
    if len(init) != chains:
        raise ValueError(f"init has {len(init)} starts, but there are {chains} {noun}")
    return init


def init_by_name(given: Sequence[Mapping[Node, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    """Each chain's checked `init`, in a form that does not depend on how it was spelled."""
    return [{str(leaf.name): x for leaf, x in values.items()} for values in given]


def sort_names(names: str | Collection[str]) -> list[str]:
    """A name or several, in an order that does not depend on how they were given."""
    return [names] if isinstance(names, str) else sorted(set(names))
