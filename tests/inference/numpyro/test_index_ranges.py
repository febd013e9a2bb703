"""An index that is out of range is refused however it is spelled, unless a mode was asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from jax import lax
from jax.ops import segment_max, segment_sum
from numpyro.contrib.control_flow import cond, scan
from numpyro.ops.indexing import Vindex

import probgraph as pg

GROUPS = np.array([0, 2, 1, 2])


def imported(mean, groups):
    def model(g):
        a = numpyro.sample("a", nd.Normal(), sample_shape=(3,))
        numpyro.sample("y", nd.Normal(jnp.sum(mean(a, g))), obs=1.0)

    return pg.from_numpyro(model, groups)


def stepwise(read):
    return lambda a, g: lax.scan(lambda c, i: (c / 2 + read(a, i), None), a[0], g)[0]


def by_counter(a, g):
    g = jnp.asarray(g)
    return lax.fori_loop(0, len(g), lambda t, c: c / 2 + a[g[t]], a[0])


def with_sites(a, g):
    def step(level, i):
        return numpyro.sample("level", nd.Normal(level + a[i])), None

    return scan(step, 0.0, g)[0]


def with_own_derivative(a, g):
    read = jax.custom_jvp(lambda a: a[g])
    read.defjvp(lambda a, slope: (a[0][g], slope[0][g]))
    return read(a)


def by_discrete_latent(a, g):
    return a[numpyro.sample("z", nd.DiscreteUniform(int(g.min()), int(g.max())))]


SPELLINGS = {
    "plain": lambda a, g: a[g],
    "segment_sum": lambda a, g: a * segment_sum(a[0] * np.arange(4.0), g, 3),
    "scan": stepwise(lambda a, i: a[i]),
    "cond": lambda a, g: cond(a[0] > 0, lambda a: a[g], lambda a: a[GROUPS], a),
    "take": lambda a, g: jnp.take(a, g),
    "jit": lambda a, g: jax.jit(lambda a, g: jax.jit(lambda: a[g])())(a, g),
    "static": lambda a, g: a[int(g.max())],
    "negative": lambda a, g: a[-1 - g],
    "columns": lambda a, g: jnp.outer(a, a)[GROUPS, g],
    "vmap": lambda a, g: jax.vmap(lambda i: a[i])(g),
    "vmap of a loop": lambda a, g: jax.vmap(lambda g: stepwise(lambda a, i: a[i])(a, g))(g[None]),
    "take_along_axis": lambda a, g: jnp.take_along_axis(a, g, 0),
    "Vindex": lambda a, g: Vindex(a)[g],
    "segment_max": lambda a, g: segment_max(a[GROUPS], g, 3),
    "bincount": lambda a, g: a * jnp.bincount(g, length=3),
    "add": lambda a, g: a.at[g].add(a[0]),
    "set": lambda a, g: a.at[g[:3]].set(1.0),
    "multiply": lambda a, g: a.at[g].multiply(2.0),
    "window": lambda a, g: lax.dynamic_update_slice(a, a[:2], [g[2]]),
    "update in a loop": stepwise(lambda a, i: a.at[i].add(1.0) @ a),
    "nested loops": lambda a, g: lax.map(lambda g: stepwise(lambda a, i: a[i])(a, g), g[None]),
    "counter": by_counter,
    "sites in a loop": with_sites,
    "while": lambda a, g: lax.while_loop(lambda c: c < 9, lambda c: c + a[g] @ a[g] + 1, 0.0),
    "checkpoint": lambda a, g: jax.checkpoint(lambda a: a[g])(a),
    "custom derivative": with_own_derivative,
    "discrete latent": by_discrete_latent,
    "taken branch": lambda a, g: jnp.where(g > 1, a[g], 0.0),
    "taken branch in a loop": stepwise(lambda a, i: jnp.where(i < 2, 0.0, a[i])),
    "branch and beside it": lambda a, g: jnp.where(g < 3, read := a[g], 0.0) + read,
    "branch of other entries": lambda a, g: jnp.where(g < 3, a[g][::-1], 0.0),
}


@pytest.mark.quick_for("plain", "segment_sum", "scan", "cond", "take", "jit")
@pytest.mark.parametrize("name", SPELLINGS)
def test_groups_that_count_from_one_are_refused(name):
    with pytest.raises(IndexError, match=r"(?s)axis of length 3.*from 1.*test_index_ranges.py:\d"):
        imported(SPELLINGS[name], GROUPS + 1)


@pytest.mark.long
@pytest.mark.parametrize("name", SPELLINGS)
def test_groups_that_count_from_zero_are_accepted(name):
    imported(SPELLINGS[name], GROUPS)


def in_two_branches(a, i):
    read = a[i]
    return jnp.where(i < 3, 2 * read, 0.0) - jnp.where(i < 3, read, 0.0)


MODE = "drop"
DELIBERATE = {
    "drop": (lambda a, g: segment_sum(a[GROUPS], g, 3, mode=MODE), 1 + 2),
    "clip": (stepwise(lambda a, i: a.at[i].get(mode="clip")), 7.3125),
    "fill": (lambda a, g: jnp.take(a, g, fill_value=10), 2 + 10 + 4 + 10),
    "branch": (stepwise(lambda a, i: lax.cond(i < 3, lambda: a[i], lambda: 0.0)), 2.3125),
    "repeat": (lambda a, g: jnp.repeat(a, jnp.array([1, 2, 0]), total_repeat_length=3), 5),
    "where": (lambda a, g: jnp.where(g < 3, 3 * a[g], 1.0), 6 + 1 + 12 + 1),
    "where of rows": (lambda a, g: jnp.where(g[:, None] > 2, 0.0, jnp.diag(a)[g]), 2 + 4),
    "where in a loop": (stepwise(in_two_branches), 2.3125),
    "batched branch": (
        lambda a, g: jax.vmap(lambda i: lax.cond(i < 3, lambda: a[i], lambda: 0.0))(g),
        2 + 4,
    ),
}


@pytest.mark.quick_for("drop", "where", "where in a loop")
@pytest.mark.parametrize("name", DELIBERATE)
def test_an_index_that_has_a_mode_or_is_in_a_branch_not_taken_is_accepted(name):
    mean, total = DELIBERATE[name]
    a = np.array([1.0, 2.0, 4.0])
    expected = -(a @ a + (total - 1) ** 2) / 2 - 2 * np.log(2 * np.pi)
    assert imported(mean, GROUPS + 1).log_density({"a": a}) == pytest.approx(expected, abs=1e-12)


def test_an_opaque_call_keeps_its_narrow_integers():
    """The pivots of `solve` are int32, which a model widens everywhere else."""
    m = imported(lambda a, g: jnp.linalg.solve(jnp.diag(1 + a * a)[::-1], a), GROUPS)
    a = np.array([1.0, 2.0, 4.0])
    expected = -(a @ a + (np.sum(a[::-1] / (1 + a * a)) - 1) ** 2) / 2 - 2 * np.log(2 * np.pi)
    assert m.log_density({"a": a}) == pytest.approx(expected, abs=1e-12)


def test_a_param_is_named_as_held_fixed():
    with pytest.warns(UserWarning, match="'slope' will be held fixed") as caught:
        imported(lambda a, g: a * numpyro.param("slope", 2.0), GROUPS)
    assert [x.filename for x in caught] == [__file__]
