"""The later entries of an imported model's latents, drawn given their first ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.distributions.base.tree import nodes_of, rebuilt
from probgraph.distributions.streams import RandomStream
from probgraph.inference.bridge.importing.calls import Arrays
from probgraph.inference.bridge.importing.series import Series
from probgraph.ppl import Model, checks
from probgraph.ppl.spec import missing
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Latent


def resized(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The array, cut to that shape or with its last entries repeated."""
    if x.ndim != len(shape):
        raise ValueError(f"Draws of shape {x.shape} cannot be given the shape {shape}.")
    return x[np.ix_(*(np.minimum(np.arange(n), m - 1) for m, n in zip(x.shape, shape)))]


def extended(model: Model, known: Arrays, seed: int) -> Arrays:
    """Draws of shape (chain, draw, ...) in the model's shapes. Some may have too few entries.

    A latent is left out if its new entries depend on one that is not known.
    """
    size = next(iter(known.values())).shape[:2]
    latents = [x for x in variables_of(model, Latent) if x.name in known]
    rows = {x.name: resized(known[x.name], size + x.shape).reshape(-1, *x.shape) for x in latents}
    inputs = {x.name: pg.tensor(x.name, rows[x.name].shape, x.node.dtype) for x in latents}
    old = {name: x.shape[2:] for name, x in known.items()}
    rng = RandomStream(int(np.random.default_rng(seed).integers(2**63)))  # not the prediction's

    def step(_: None, first: dict[str, Node]) -> tuple[None, dict[str, Node]]:
        values: dict[Node, Node] = {}
        drawn: dict[str, Node] = {}
        for x in latents:
            gaps = np.ones(x.shape, bool)
            gaps[tuple(map(slice, old[x.name]))] = False
            if gaps.any() and x.name not in drawn:
                nodes = nodes_of(x.distribution)
                leaves = set(free_variables(bound := bind(model, nodes)))
                if not leaves <= values.keys():
                    continue
                prior = rebuilt(x.distribution, dict(zip(nodes, substitute(bound, values))))
                with checks.about(x.label):
                    if np.isnan(known[x.name]).any():
                        raise ValueError("It cannot go on from masked data. Use obs_mask.")
                    if x.restriction is not None:
                        raise ValueError("Its prior is improper, so it cannot take new entries.")
                    if isinstance(prior, Series):
                        drawn |= _gone_on(prior, rng, first, old)
                    else:
                        drawn[x.name] = missing.filled(prior, rng, first[x.name], gaps)
            values[bind(model, [x.node])[0]] = pg.astype((first | drawn)[x.name], x.node.dtype)
        return None, drawn

    drawn = pg.loop(step, None, inputs)[1]
    columns = pg.function(list(inputs.values()), list(drawn.values()))(*rows.values())
    rows = {k: x for k, x in rows.items() if x.size <= known[k].size} | dict(zip(drawn, columns))
    return {name: x.reshape(size + x.shape[1:]) for name, x in rows.items()}


def _gone_on(
    prior: Series, rng: RandomStream, first: dict[str, Node], old: dict[str, Any]
) -> dict[str, Node]:
    """All the members of a group, simulated onward from the steps that they have."""
    members = prior.group.members
    done = old[prior.name][0]
    if any(old.get(name) != (done, *x.shape[1:]) for name, x in members.items()):
        raise ValueError(f"It can go on only from the same first steps of {', '.join(members)}.")
    given = prior.given | {name: first[name] for name in members}
    return dict(zip(members, prior.group.simulate(rng, given, done)))
