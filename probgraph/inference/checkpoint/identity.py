"""Checking whether a checkpoint belongs to a model, in any process and any release.

A hash of code would not last: a graph changes with the library, and a function with its file. So a
model is recognised by its variables, its data, and what it computes at some stored probe points.
"""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph.core.graph.body import every_node
from probgraph.core.graph.node import Node, toposort
from probgraph.core.runtime import processes
from probgraph.core.runtime.cache import fingerprint
from probgraph.core.solvers.common import Approximate
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Data, Observed, Term

ROUNDING = 1e-11  # the relative difference that counts as none
DRIFT = 1e-5  # what another machine or release may add to that
SOLVER_DRIFT = 1e-2  # what another release's steps through a differential equation may
HARMLESS = 0.01  # a change in the log density that no posterior or evidence would show
_NOISE_SDS = 8.0
_NEIGHBOUR_DISTANCE = 0.1


class Probe(NamedTuple):
    """Points at which a model was evaluated, the centring that they are in, and the results."""

    points: np.ndarray
    centring: np.ndarray
    values: np.ndarray


class Origin(NamedTuple):
    """Digests of what the rounding depends on. They never refuse a file, but only set tolerance."""

    software: str
    host: str

    @classmethod
    def here(cls) -> Origin:
        software = fingerprint(()), jax.__version__, np.__version__
        # Sums across processes round by how many there are.
        host = platform.node() + f" among {processes.count()}" * processes.are_several()
        return cls(digest(str(software)), digest(host))


def digest(value: str | np.ndarray) -> str:
    """Equal for equal text or numbers, whatever their dtype, byte order or kind of NaN."""
    if isinstance(value, str):
        return hashlib.sha256(value.encode()).hexdigest()[:32]
    numbers = np.where(np.isnan(value), np.nan, value + 0.0).astype("<f8", order="C")
    return hashlib.sha256(numbers.reshape(-1).data).hexdigest()[:32]


def to_json(setting: Any) -> Any:
    """A setting as it comes back from JSON, with digests for arrays."""
    if isinstance(setting, np.ndarray):
        return digest(setting)
    if isinstance(setting, Mapping):
        return {name: to_json(x) for name, x in setting.items()}
    if isinstance(setting, list | tuple):
        return [to_json(x) for x in setting]
    return setting.item() if isinstance(setting, np.generic) else setting


def describe(model: Model) -> dict[str, Any]:
    """The shape of each variable that the density may read, and a digest of its data."""
    return {
        x.label: {
            "shape": list(x.shape),
            "values": digest(x.value) if isinstance(x, Data | Observed) else None,
        }
        for x in variables_of(model, Term, Data)  # type: ignore[type-var, attr-defined]
    }


def solves_equations(model: Model) -> bool:
    """Whether the density reads the solution of a differential equation."""
    terms = [term.log_prob for term in variables_of(model, Term)]
    return any(isinstance(node.op, Approximate) for node in every_node(terms))


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """How two results of `describe` differ, as what follows "it was made from"."""
    for label in {**then, **now}:
        if label not in then or label not in now:
            yield f"another model, {'with' if label in then else 'without'} the {label}"
        elif (old := then[label]["shape"]) != (new := now[label]["shape"]):
            what = "other data" if then[label]["values"] else "another model"
            yield f"{what}: the {label} had shape {tuple(old)}, and now has {tuple(new)}"
        elif then[label]["values"] != now[label]["values"]:
            yield f"other data: the values of the {label} have changed"


def choose_probe_points(points: np.ndarray) -> np.ndarray:
    """At most 16 of the points: those furthest out along some axes, and some from first to last."""
    count, size = points.shape
    axes = np.linspace(0, size - 1, min(size, 6)).astype(int)
    ends = [end(points[:, axis]) for axis in axes for end in (np.argmin, np.argmax)]
    return points[np.unique([*ends, *np.linspace(0, count - 1, 4).astype(int)])]


def with_neighbours(starts: np.ndarray) -> np.ndarray:
    """The first few points, and one near each of them."""
    starts = starts[:4]
    offsets = np.sin(np.arange(1, starts.size + 1)).reshape(starts.shape)
    return np.concatenate([starts, starts + _NEIGHBOUR_DISTANCE * offsets])


def agree(then: np.ndarray, now: np.ndarray, tolerance: float) -> np.ndarray:
    """For each row, whether the values are equal to within a share of the row's largest."""
    scale = 1 + np.abs(then).max(axis=1, keepdims=True, where=np.isfinite(then), initial=0)
    with np.errstate(invalid="ignore"):
        is_near = np.abs(then - now) <= tolerance * scale
    return (is_near | ~(np.isfinite(then) | np.isfinite(now))).all(axis=1)


def agree_in_the_bulk(then: np.ndarray, now: np.ndarray) -> np.ndarray:
    """For log densities at a posterior's draws, whether each has changed by next to nothing.

    With many data a relative tolerance would pass another prior, so it counts from the highest.
    """
    top = then.max(where=np.isfinite(then), initial=-np.inf)
    with np.errstate(invalid="ignore"):
        return ~(np.abs(then - now) > HARMLESS + DRIFT * (top - then) + ROUNDING * np.abs(then))


def agree_within_noise(then: np.ndarray, now: np.ndarray, repeats: int) -> np.ndarray:
    """`agree`, where the last columns were simulated with other random numbers."""
    old, new = then[:, -repeats:], now[:, -repeats:]
    with np.errstate(invalid="ignore"):
        spread = np.sqrt((old.var(axis=1, ddof=1) + new.var(axis=1, ddof=1)) / 2)
        allowed = _NOISE_SDS * spread + DRIFT * (1 + np.abs(old.mean(axis=1)))
        is_apart = np.abs(old.mean(axis=1) - new.mean(axis=1)) > allowed
    return agree(then[:, :-repeats], now[:, :-repeats], DRIFT) & ~is_apart


def require_same_run(model: Model, settings: Mapping[str, Any]) -> None:
    """Raise `HostsError` in every process unless all are about to compute the same thing."""
    processes.require_same(**to_json(settings))
    terms: Sequence[Term] = variables_of(model, Term)
    graphs = {term.label: graph_digest([term.log_prob]) for term in terms}
    own = describe(model), graphs
    (variables, graphs), *others = processes.all_gather(own, "their models")
    for index, (other_variables, other_graphs) in enumerate(others, 1):
        differences = list(changes(variables, other_variables)) or [
            f"another model: the density of the {label} is not the same"
            for label in graphs
            if graphs[label] != other_graphs[label]
        ]
        if differences:
            raise processes.HostsError(
                "Every process must be given the same model and all of the data. Beside process "
                f"{index}, process 0 has {differences[0]}."
            )


def graph_digest(outputs: Sequence[Node]) -> str:
    """A digest of a graph, which holds within one release. A user's function is not read."""
    place = {node: i for i, node in enumerate(toposort(outputs))}
    steps = [
        (
            [graph_digest(body.outputs) for body in node.op.bodies] or fingerprint(node.op),
            type(node.op).__name__,
            [place[x] for x in node.inputs],
        )
        for node in place
    ]
    return digest(repr(steps))
