import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special

import probgraph as pg
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.body import every_node
from probgraph.core.graph.traversal import evaluate
from probgraph.inference.numpyro.jaxprs import Translator
from probgraph.inference.numpyro.jaxprs.values import Opaque

X = np.random.default_rng(0).normal(size=(3, 4))
ROWS = np.array([2, 0, 2, -1])


def picked(x):
    """Positions that depend on the value, and run past both ends."""
    return (3 * x[0]).astype(int)


def gram(x):
    return x @ x.T + np.eye(3)


def shifted(x, reverse=False):
    def step(carry, row):
        count, last, before = carry
        return (count + 2, jnp.sin(row), last), last * count + before * row

    return lax.scan(step, (1, x[0], jnp.ones(4)), x, reverse=reverse)


def recursive(x, reverse=False):
    def step(carry, row):
        level, time = carry
        return (level * time + row, 0.5 * time + 1), (level, time, row**2)

    return lax.scan(step, (x[1], 0.0), x, reverse=reverse)


TRANSLATED = {
    "arithmetic": lambda x: [x / (1 + x**2), x**-3, 2.0**x, abs(x) ** 0.3, lax.rsqrt(1 + x * x)],
    "whole numbers": lambda x: [picked(x) // 2, picked(x) % -2, lax.div(picked(x), 2)],
    "special": lambda x: [special.erf(x), special.gammaln(x), jnp.arctan2(x, x[0]), jnp.arcsinh(x)],
    "choices": lambda x: [
        jnp.clip(x, -0.5, 0.5),
        jnp.where((x > 0) & ~(x > 1), x, -x),
        jnp.tril(x),
    ],
    "reductions": lambda x: [
        x.sum(0),
        x.max(),
        x.prod(1),
        x.std(1),
        lax.cumsum(x, 1, reverse=True),
    ],
    "shapes": lambda x: [x.T.reshape(2, 6), x[::-1, 1::2], x[:, None] * x, *jnp.split(x, [1], 1)],
    "joins": lambda x: [
        jnp.stack([x, x], 1),
        jnp.tile(x, (2, 1)),
        jnp.pad(x, 1),
        jnp.roll(x, 1, 1),
    ],
    "pad between": lambda x: lax.pad(x, x[0, 0], [(1, 0, 2), (0, 2, 0)]),
    "products": lambda x: [x @ x[0], jnp.einsum("ij,kj->jki", x, x), jnp.outer(x[0], x[1])],
    "known indices": lambda x: [x[ROWS], x[:, ROWS], x[ROWS, ROWS], x[ROWS[:, None], 1:3], x[1, 2]],
    "unknown indices": lambda x: [
        x[picked(x)],
        x[:, picked(x)],
        x[picked(x)[0]],
        jnp.diag(gram(x)),
    ],
    "filled": lambda x: [
        x.at[picked(x)].get(mode="fill", fill_value=7.0),
        jnp.take_along_axis(x, np.array([[0, 3], [1, 1], [2, 0]]), 1),
    ],
    "windows": lambda x: [
        lax.dynamic_slice(x, (picked(x)[0], picked(x)[1]), (2, 3)),
        jax.vmap(lambda i: lax.dynamic_slice(x, (i, 1), (2, 2)))(picked(x)),
        lax.dynamic_update_slice(x, x[:2, :2], (picked(x)[2], 1)),
    ],
    "scatters": lambda x: [
        x.at[1].set(x[0]),
        x.at[:, ROWS].add(x),
        x.at[picked(x)].add(x[0]),
        x.at[np.array([0, 2]), 1:].set(5.0),
        jax.ops.segment_sum(x.T, np.array([0, 5, 1, 0]), 2),
    ],
    "triangles": lambda x: [
        jnp.linalg.cholesky(gram(x)),
        linalg.solve_triangular(gram(x), x, lower=True, trans=1),
        lax.linalg.triangular_solve(gram(x), x.T, left_side=False, lower=False),
    ],
    "library": lambda x: [
        jax.nn.logsumexp(x, 1, keepdims=True),
        jax.nn.softplus(x),
        jax.nn.relu(x),
        jax.nn.log_softmax(x),
        special.xlogy(x, x * x),
    ],
    "branches": lambda x: [
        lax.cond(x[0, 0] > 0, lambda: x, lambda: jnp.sqrt(-abs(x))),
        lax.switch(picked(x)[2], [jnp.sin, jnp.cos, jnp.tanh], x),
    ],
    "shifts": lambda x: [shifted(x), shifted(x, reverse=True)],
    "recursion": lambda x: [recursive(x), recursive(x, reverse=True)],
}


@jax.custom_jvp
def logaddexp(a, b):
    """A namesake of JAX's, with another derivative than its body's."""
    return jnp.logaddexp(a, b)


logaddexp.defjvp(lambda primals, tangents: (logaddexp(*primals), 3 * tangents[0]))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

OPAQUE = {
    "custom derivatives": lambda x: [logaddexp(x, x[0]), reversed_gradient(x)],
    "others": lambda x: [jnp.sort(x), jnp.linalg.solve(gram(x), x), jnp.fft.rfft(x).real],
    "weighted logsumexp": lambda x: [
        special.logsumexp(x, 0, b=x * x),
        special.logsumexp(x, where=x > 0),
    ],
    "keys": lambda x: x * jax.random.normal(jax.random.key(0), (4,)),
    "a costly branch": lambda x: lax.cond(x[0, 0] < 0, jnp.sort, jnp.sin, x),
}


def translated(function):
    x = pg.tensor("x", X.shape)
    with jax.enable_x64(True):
        return x, Translator()(jax.make_jaxpr(function)(X), [x])


@pytest.mark.slow_for("others", "weighted logsumexp")
@pytest.mark.parametrize("name", [*TRANSLATED, *OPAQUE])
def test_values_and_gradients_equal_those_of_jax(name):
    function = (TRANSLATED | OPAQUE)[name]

    def cost(outputs, xp):
        return sum(xp.sum(xp.sin(1.0 * y).ravel() * np.arange(1, y.size + 1)) for y in outputs)

    def reference(x):
        return jax.tree.leaves(function(x)), jax.grad(
            lambda x: cost(jax.tree.leaves(function(x)), jnp)
        )(x)

    x, outputs = translated(function)
    with jax.enable_x64(True):
        compiled = jax.jit(reference).lower(X).compile({"xla_backend_optimization_level": 0})
        values, gradient = compiled(X)
    slope = pg.grad(cost(outputs, pg), x, disconnected_inputs="ignore")
    for ours, theirs in zip(evaluate([*outputs, slope], {x: X}), [*values, gradient], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12, strict=True)
    if name in TRANSLATED:
        assert not [y for y in every_node(outputs) if isinstance(y.op, Opaque)]


def test_a_loop_keeps_only_its_recursive_carries():
    def carries(function):
        return [
            y.op.n_carry for y in set(every_node(translated(function)[1])) if isinstance(y.op, Loop)
        ]

    assert carries(shifted) == []
    assert carries(recursive) == [1]
