"""The arguments that the samplers share: unknown ones, starts, seeds and checkpoints."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core import processes
from probgraph.core.node import ArrayLike, Node
from probgraph.ppl import Model

if TYPE_CHECKING:
    from probgraph.inference.archive import PathLike
    from probgraph.inference.checkpoints import Checkpoint

Init = Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]
Spellings = Mapping[str, Collection[str]]

# What PyMC, NumPyro, Stan and nutpie call our arguments.
MCMC_SPELLINGS = {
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
}


def refuse_unknown(
    function: Callable[..., Any], unknown: Collection[str], spellings: Spellings
) -> None:
    """Raise for the first of the `unknown` arguments, naming the one that was probably meant."""
    for name in unknown:
        known = inspect.signature(function).parameters.keys() - {"unknown"}
        ours = [right for right, others in spellings.items() if name in others and right in known]
        ours += difflib.get_close_matches(name, known, n=1)
        hint = f" Use {ours[0]}= instead." if ours else ""
        raise TypeError(f"{function.__name__}() has no argument {name!r}.{hint}")


def init_by_chain(
    init: Init | None, chains: int, noun: str = "chains"
) -> Sequence[Mapping[str, ArrayLike]]:
    if init is None or isinstance(init, Mapping):
        return [init or {}] * chains
    if not isinstance(init, Sequence) or not all(isinstance(each, Mapping) for each in init):
        raise TypeError(f"init must be a dict of values by name, or a list of such, not {init!r}")
    if len(init) != chains:
        raise ValueError(f"init has {len(init)} starts, but there are {chains} {noun}")
    return init


def by_name(given: Sequence[Mapping[Node, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    """Each chain's checked `init`, in a form that does not depend on how it was spelled."""
    return [{str(leaf.name): x for leaf, x in values.items()} for values in given]


def listed(names: str | Collection[str]) -> list[str]:
    """A name or several, in an order that does not depend on how they were given."""
    return [names] if isinstance(names, str) else sorted(set(names))


@contextlib.contextmanager
def opened(
    path: PathLike | None, model: Model, seed: int | None, **fixed: Any
) -> Iterator[tuple[int, Checkpoint | None]]:
    """The seed of a run, and its checkpoint if it has one. `fixed` is all else that sets a draw.

    Every process of a run must call this, and they all get the same seed.
    """
    if processes.are_several():
        from probgraph.inference.checkpoints.agreement import require_same_run

        require_same_run(model, fixed | {"seed": seed, "having a checkpoint": path is not None})
    if path is None:
        yield processes.leaders(secrets.randbits(63)) if seed is None else seed, None
        return
    from probgraph.inference.checkpoints import Checkpoint

    with Checkpoint(path, model, fixed | {"seed": seed}) as checkpoint:
        yield checkpoint.seed, checkpoint
