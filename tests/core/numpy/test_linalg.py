"""Linear algebra where the textbook methods fail, against mpmath and SciPy."""

import itertools

import jax
import mpmath
import numpy as np
import pytest
from scipy import linalg, stats

import probgraph as pg
from probgraph.core.graph.traversal import evaluate
from probgraph.core.primitives.linalg.roots import GramRoot
from probgraph.ppl.density.joint import Density


def exact_expm(a):
    with mpmath.workdps(120):
        return np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), float)


def in_units(a, *units):
    return np.array(a, float) * np.array(units)[:, None] / units


HARD_EXPONENTIALS = np.array(
    [
        [[0, 1e16, 0], [-1e-16, 0, 0], [0, 0, 0]],
        in_units([[-1, 2, 0.5], [0.3, -2, 1], [1, -1, 0.1]], 1e-40, 1, 1e30),
        [[-1, 1e20, 0], [0, -2, 1e20], [0, 0, -3]],
        [[-1e30, 0, 0], [1e30, -1, 0], [0, 1, -50]],  # a decay chain with a very fast step
        [[0, 10.7, 0], [-10.7, 0, 0], [0, 0, 1]],
        np.zeros((3, 3)),
    ]
)


@pytest.mark.slow(optimised=False)
def test_expm_and_its_gradient_keep_every_entry():
    a, weights = pg.tensor("a", HARD_EXPONENTIALS.shape), np.arange(1.0, 10).reshape(3, 3)
    y = pg.linalg.expm(a)
    found = pg.function([a], [y, pg.grad(pg.sum(weights * y), a)])(HARD_EXPONENTIALS)
    assert found[0][0, 0, 0] == pytest.approx(np.cos(1), rel=1e-14)
    for x, value, slope in zip(HARD_EXPONENTIALS, *found):
        both = exact_expm(np.block([[x.T, weights], [0 * x, x.T]]))
        np.testing.assert_allclose(value, both[:3, :3].T, rtol=1e-12, atol=1e-100)
        np.testing.assert_allclose(slope, both[:3, 3:], rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "unit", "rtol"), [("float64", 1e8, 1e-11), ("float32", 10, 1e-4)]
)
def test_expm_of_a_long_chain_does_not_depend_on_units(dtype, unit, rtol):
    chain, a = np.eye(24, k=1) + np.eye(24, k=-1) / 4, pg.matrix("a", dtype)
    units, f = unit ** np.arange(24.0), pg.function([a], pg.linalg.expm(a))
    found = f(in_units(chain, *units).astype(dtype))
    np.testing.assert_allclose(
        in_units(found, *1 / units), exact_expm(chain), rtol=rtol, atol=1e-13
    )
    assert not np.isfinite(f(np.full((24, 24), np.inf, dtype))).any()


@pytest.mark.parametrize("rows", [5, 40])
def test_the_root_of_a_gram_matrix_keeps_small_rows_and_zero_rows(rows):
    a = np.random.default_rng(0).normal(size=(2, rows, 2 * rows))
    units, kept = np.logspace(-20, 20, rows)[:, None], np.arange(rows) != 1
    expected = np.zeros((2, rows, rows))
    expected[:, np.outer(kept, kept)] = np.linalg.cholesky(a[:, kept] @ a[:, kept].mT).reshape(
        2, -1
    )
    x = pg.tensor("x", a.shape)
    root, given = GramRoot()(x), a * units * kept[:, None]
    for found in root.eval({x: given}), evaluate([root], {x: given})[0]:
        np.testing.assert_allclose(found / units, expected, atol=1e-12)


# Derivatives at repeated eigenvalues and singular values

RNG = np.random.default_rng(0)
X, TURN = RNG.normal(size=3), np.linalg.qr(RNG.normal(size=(3, 3)))[0]
FIRST, SECOND = (x + x.T for x in RNG.normal(size=(2, 3, 3)))
EQUICORRELATED = 0.7 * np.eye(3) + 0.3


def spelled(formula, xp, t):
    """A scalar made of the formula, along a curve that has a double eigenvalue at t = 0."""
    a = EQUICORRELATED + t * FIRST + t**2 * SECOND
    (w, V), (U, s, Vh) = xp.linalg.eigh(a), xp.linalg.svd(a @ TURN)
    y = eval(formula, globals(), locals())
    return xp.sum(y * [1.0, X, TURN][y.ndim])


@pytest.mark.parametrize(
    ("formula", "order"),
    [
        ("V @ xp.diag(xp.log(w)) @ V.T", 2),
        ("V @ (xp.exp((1 + t) * w)[:, None] * V.T)", 2),
        ("xp.einsum('ij,kj,j->ik', V, V, w**0.5)", 1),
        ("(V / w**0.25) @ (V / w**0.25).T", 1),
        ("V @ xp.linalg.inv(xp.diag(w)) @ xp.linalg.inv(V)", 1),
        ("xp.sum((V.T @ X) ** 2 / (w + t))", 1),
        ("(V[:, ::-1] * xp.log(w[::-1])) @ V[:, ::-1].T", 1),
        ("V[:, :2] @ V[:, :2].T", 1),
        ("xp.sum((V[:, 2:] * xp.ones(3)) ** 2, 1)", 1),
        ("xp.log(xp.sum(xp.exp(w)))", 2),
        ("w[-1] * V[:, -1] ** 2", 2),
        ("(U * xp.maximum(s - 0.5, 0)) @ Vh", 1),
        ("U[:, 0] ** 2 * xp.sum(s)", 1),
    ],
)
def test_smooth_results_have_derivatives_at_a_repeated_value(formula, order):
    t = pg.scalar("t")
    slope = pg.grad(spelled(formula, pg, t), t)
    found = evaluate([slope, pg.grad(slope, t)] if order == 2 else [slope], {t: np.zeros(())})
    low, mid, high = (spelled(formula, np, h) for h in (-5e-5, 0, 5e-5))
    expected = (high - low) / 1e-4, (high - 2 * mid + low) / 25e-10
    np.testing.assert_allclose(found, expected[:order], rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "derivative", "message"),
    [
        ("V[:, 0] ** 2", pg.grad, "eigenvalue is repeated"),
        ("(V * xp.log(w / 0.7) * X) @ V.T", pg.grad, "repeated"),
        ("w", lambda y, t: pg.jvp(y, t, 1.0), "one eigenvalue among repeated"),
        ("Vh[2] ** 2", pg.grad, "singular value is zero or is repeated"),
    ],
)
@pytest.mark.slow_for("Vh", "log", "lambda")
def test_undefined_derivatives_at_a_repeated_value_raise(formula, derivative, message):
    t = pg.scalar("t")
    with pytest.raises(ValueError, match=message):
        derivative(spelled(formula, pg, t), t).eval({t: 1e-13})


@pytest.mark.parametrize("decomposition", ["eigh", "svd"])
@pytest.mark.slow_for("svd")
def test_a_fit_keeps_the_points_where_a_kronecker_kernel_has_repeated_values(decomposition):
    y = np.random.default_rng(1).normal(size=(16, 3))

    def kernel(xp, log_length):
        places = np.linspace(0, 1, 16)
        return xp.exp(-((places[:, None] - places) ** 2) / xp.exp(2 * log_length))

    def dense(x):
        covariance = np.kron(kernel(np, x), EQUICORRELATED) + 0.5 * np.eye(48)
        return stats.multivariate_normal(cov=covariance).logpdf(y.ravel()) + stats.norm.logpdf(x)

    m = pg.Model()
    k = kernel(pg, m.latent("log_length", pg.distributions.Normal(0, 1)))
    w, v = pg.linalg.eigh(k) if decomposition == "eigh" else pg.linalg.svd(k)[1::-1]
    other_w, other_v = np.linalg.eigh(EQUICORRELATED)
    turned = pg.distributions.Normal(0, pg.sqrt(w[:, None] * other_w + 0.5))
    m.factor("y", turned.log_prob(v.T @ y @ other_v).sum())
    density = Density(m)
    value, slope = evaluate(density.value_and_grad(), {density.position: np.zeros(1)})
    expected = pytest.approx((dense(1e-5) - dense(-1e-5)) / 2e-5, rel=1e-3)
    assert value == pytest.approx(dense(0))
    assert slope[0] == expected
    if decomposition == "svd":
        pytest.importorskip("numpyro")
        from probgraph.inference.numpyro.exporting.posterior import ExportedPosterior

        with jax.enable_x64(True):
            potentials = jax.vmap(ExportedPosterior(m, None, False).potential)
            assert jax.grad(lambda x: -potentials({"log_length": x})[0])(np.zeros(1))[0] == expected


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-9), ("float32", 1e-3)])
@pytest.mark.slow_for("float32")
def test_a_square_root_has_its_derivative_at_every_gap(dtype, rtol):
    gaps = np.append(0, np.logspace(-16, -1, 16))
    t, bases = (
        pg.tensor("t", gaps.shape, dtype),
        np.eye(3) + gaps[:, None, None] * np.diag([1, 0, 0]),
    )
    w, v = pg.linalg.eigh(bases.astype(dtype) + t[:, None, None] * (1 - np.eye(3, dtype=dtype)))
    root = ((v * pg.sqrt(w)[:, None]) @ v.mT)[:, 0, 1]
    found = pg.grad(root.sum(), t).eval({t: np.full(17, 0.3, dtype)})
    roots = [linalg.sqrtm(base + 0.3 * (1 - np.eye(3))) for base in bases]
    expected = [linalg.solve_sylvester(x, x, 1 - np.eye(3))[0, 1] for x in roots]
    assert expected[0] == pytest.approx(0.46272791)
    np.testing.assert_allclose(found, expected, rtol=rtol)


@pytest.mark.slow(optimised=False)
def test_higher_derivatives_of_a_matrix_function_hold_at_every_gap():
    t, a = pg.scalar("t"), pg.matrix("a")
    w, v = pg.linalg.eigh(a + t * FIRST)
    ours, exact = [pg.sum(TURN * ((v / w) @ v.T))], [pg.sum(TURN * pg.linalg.inv(a + t * FIRST))]
    for derivatives in [ours, exact] * 3:
        derivatives.append(pg.grad(derivatives[-1], t))
    f = pg.function([t, a], [ours, exact])
    for gap, far in itertools.product(np.logspace(-16, -1, 16), [0, 1e-4, 1]):
        found = np.array(f(0.0, TURN @ np.diag([1, 1 + gap, 1 + 3 * gap + far]) @ TURN.T))
        assert (np.abs(found[0] / found[1] - 1) < [1e-13, 1e-9, 1e-5, 1e-3]).all(), (
            gap,
            far,
            found,
        )


@pytest.mark.parametrize(
    ("values", "shape", "rcond", "unit"),
    [([2, 2], (5, 4), None, 1), ([1, 1, 1], (3, 4), None, 1j), ([3, 3, 1, 1], (5, 4), 0.5, 1j)],
)
def test_pinv_has_derivatives_at_repeated_and_zero_singular_values(values, shape, rcond, unit):
    rng, t = np.random.default_rng(0), pg.scalar("t")
    left, right, weights = (
        rng.normal(size=(2, *each)) + unit * rng.normal(size=(2, *each))
        for each in [(shape[0], len(values)), (shape[1], len(values)), shape[::-1]]
    )
    u, v = np.linalg.qr(left[0])[0] * values, np.linalg.qr(right[0])[0]

    def cost(xp, t):
        a = (u + t * left[1]) @ (v + t * right[1]).T
        return xp.sum(xp.real(weights[0] * xp.linalg.pinv(a, rcond)))

    slope = pg.jvp(cost(pg, t), t, 1.0)
    found = evaluate([slope] if rcond else [slope, pg.grad(slope, t)], {t: np.zeros(())})
    low, mid, high = (cost(np, h) for h in (-5e-5, 0, 5e-5))
    expected = (high - low) / 1e-4, (high - 2 * mid + low) / 25e-10
    np.testing.assert_allclose(found, expected[: len(found)], rtol=1e-5)


def test_the_nuclear_norm_ignores_a_zero_singular_value_that_a_plain_sum_refuses():
    a, ones = pg.matrix("a", shape=(3, 2)), np.ones((3, 2))
    (found,) = evaluate([pg.grad(pg.linalg.norm(a, "nuc"), a)], {a: ones})
    np.testing.assert_allclose(found, ones / np.sqrt(6))
    with pytest.raises(ValueError, match="no derivative at zero"):
        pg.grad(pg.linalg.svd(a, compute_uv=False).sum(), a).eval({a: ones})
