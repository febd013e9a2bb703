"""Every bijector against its own inverse, and against the Jacobian that JAX finds for it."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph.core.graph.traversal import evaluate
from probgraph.distributions import bijectors as b
from probgraph.distributions import constraints as c

TRIL = np.array([[2.0, 0, 0], [0.5, 1, 0], [-1, 0.3, 0.2]])
KNOTS = [-1.5, -0.2, 0.1, 1.0], [-2.0, -1.9, 0.5, 0.7], [0.3, 4.0, 0.05, 2.0]
BELOW, ON_OR_BELOW = np.tril_indices(4, -1), np.tril_indices(3)

# name: (a bijector whose domain is all real numbers, the input's event shape, free entries)
CASES = {
    "identity": (b.Identity(), (), ...),
    "exp": (b.Exp(), (), ...),
    "softplus": (b.Softplus(), (), ...),
    "sigmoid": (b.Sigmoid(), (), ...),
    "interval": (b.Interval(-2.0, 5.0), (), ...),
    "below": (b.Interval(upper_bound=5.0), (), ...),
    "mixed bounds": (
        b.Independent(b.Interval([0, -np.inf, 1, -np.inf], [2, 3, np.inf, np.inf]), 1),
        (4,),
        ...,
    ),
    "tanh": (b.Tanh(), (), ...),
    "affine": (b.Affine(1.0, -2.5), (), ...),
    "power": (b.Chain([b.Exp(), b.Power(-1.7)]), (), ...),
    "spline": (b.RationalQuadraticSpline(*KNOTS), (), ...),
    "inverse spline": (b.Invert(b.RationalQuadraticSpline(*KNOTS)), (), ...),
    "triangular affine": (b.LowerCholeskyAffine([1.0, 2, 3], TRIL), (3,), ...),
    "permute": (b.Permute([2, 0, 3, 1]), (4,), ...),
    "ordered": (b.Ordered(), (4,), ...),
    "positive ordered": (b.PositiveOrdered(), (4,), ...),
    "simplex": (b.StickBreaking(), (4,), slice(-1)),
    "zero sum": (b.ZeroSum(), (4,), ...),
    "zero sum matrix": (b.ZeroSum(2), (2, 3), ...),
    "lower cholesky": (b.LowerCholesky(), (6,), ON_OR_BELOW),
    "corr cholesky": (b.CorrCholesky(), (6,), BELOW),
    "covariance": (b.biject_to(c.positive_definite), (6,), ON_OR_BELOW),
    "correlation": (b.biject_to(c.corr_matrix), (6,), BELOW),
    "covariance to factor": (
        b.Chain([b.biject_to(c.positive_definite), b.Invert(b.CovarianceFromCholesky())]),
        (6,),
        ON_OR_BELOW,
    ),
    "correlation to factor": (
        b.Chain([b.biject_to(c.corr_matrix), b.Invert(b.CorrelationFromCholesky())]),
        (6,),
        BELOW,
    ),
    "mixed ranks": (b.Chain([b.Tanh(), b.Ordered(), b.Exp()]), (3,), ...),
}


def values(*nodes):
    return evaluate(nodes, {})


@pytest.mark.parametrize("name", CASES)
def test_round_trip_and_determinant(name):
    bijector, event, free = CASES[name]
    points = np.random.default_rng(0).normal(size=(2, 5, *event))
    y, log_det = values(*bijector.forward_and_log_det(points))
    back, back_log_det, inside = values(
        *bijector.inverse_and_log_det(y), bijector.codomain.contains(y)
    )
    assert inside.shape == log_det.shape == (2, 5)
    assert inside.all()
    assert bijector.forward_shape(points.shape) == y.shape
    assert bijector.inverse_shape(y.shape) == points.shape
    assert_allclose(back, points, atol=1e-9)
    assert_allclose(back_log_det, -log_det, atol=1e-9)

    x = pg.tensor("x", shape=(None,) * len(event))
    forward = pg.to_jax([x], bijector.forward(x))
    with jax.enable_x64():
        slopes = jax.jit(jax.vmap(jax.jacfwd(lambda x: forward(x)[free])))
        jacobians = np.reshape(slopes(points.reshape(10, *event)), (2, 5, -1, points[0, 0].size))
    volumes = np.log(np.linalg.svd(jacobians, compute_uv=False)).sum(-1)
    assert_allclose(log_det, volumes, atol=1e-9)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"mixed bounds", "triangular affine"}))
def test_float32_stays_float32(name):
    bijector, event, _ = CASES[name]
    if "spline" in name:
        bijector = b.RationalQuadraticSpline(*np.float32(KNOTS))
    y, log_det = bijector.forward_and_log_det(pg.tensor("x", shape=event, dtype="float32"))
    assert y.dtype == log_det.dtype == bijector.inverse(y).dtype == np.float32


def test_known_jacobians():
    partial = [0.5, -0.3, 0.8]
    for bijector, x, expected in [
        (b.Ordered(), [-1, 0.2, 0.5], 0.7),
        (b.Tanh(), 25.0, -48.61370563888),
        (b.CorrCholesky(), partial, -0.95475844435116),
        (b.biject_to(c.corr_matrix), partial, -1.0748729513094),
    ]:
        assert_allclose(values(bijector.forward_and_log_det(x)[1])[0], expected, rtol=1e-12)


def test_correlations_survive_where_tanh_rounds_to_one():
    x = np.array([30.0, -25.0, 40.0])
    factor = b.CorrCholesky().forward(x)
    back, inside = values(b.CorrCholesky().inverse(factor), c.corr_cholesky.contains(factor))
    assert inside
    assert_allclose(back, x, rtol=1e-12)


def test_one_by_one_correlation():
    factor, log_det = values(*b.CorrCholesky().forward_and_log_det(np.zeros(0)))
    assert (factor.tolist(), log_det) == ([[1.0]], 0)


def test_batched_parameters():
    rng = np.random.default_rng(1)
    knots = np.cumsum(rng.uniform(0.2, 1, (3, 2, 4)), -1)
    x = rng.normal(1, 1.5, (3, 1))
    spline = b.RationalQuadraticSpline(*knots)
    each = [b.RationalQuadraticSpline(*knots[:, i]).forward(x[:, 0]) for i in range(2)]
    assert spline.forward_shape(x.shape) == (3, 2)
    assert_allclose(values(spline.forward(x))[0].T, values(*each))

    factors, z = np.stack([TRIL, 2 * TRIL]), rng.normal(size=(4, 1, 3))
    affine = b.LowerCholeskyAffine(1.0, factors)
    y, back = values(affine.forward(z), affine.inverse(affine.forward(z)))
    assert_allclose(y, 1 + (factors @ z[..., None])[..., 0])
    assert_allclose(back, np.broadcast_to(z, y.shape))


def test_spline_meets_its_knots():
    x = pg.vector("x")
    spline = b.RationalQuadraticSpline(*KNOTS)
    y, log_slope = spline.forward_and_log_det(x)
    outputs = [y, pg.exp(log_slope), pg.grad(pg.sum(y), x), spline.inverse(y)]
    assert_allclose(pg.function([x], outputs)(KNOTS[0]), [KNOTS[1], KNOTS[2], KNOTS[2], KNOTS[0]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: b.Affine(0.0, [1.0, 0.0]), "scale is 0 at index 1"),
        (lambda: b.Power(0), "exponent is 0"),
        (lambda: b.Permute([0, 0, 2]), "each of 0, 1"),
        (lambda: b.Permute([1, 0]).forward(np.ones(3)), "2 entries cannot reorder 3"),
        (lambda: b.LowerCholeskyAffine(0.0, TRIL.T), "lower triangular"),
        (lambda: b.LowerCholesky().forward(np.ones(4)), "4 numbers do not fill a triangle"),
        (lambda: b.RationalQuadraticSpline([0, 1], [1, 0], [1, 1]), "y_knots must be"),
        (lambda: b.RationalQuadraticSpline([0], [1], [1]), "two knots"),
        (lambda: b.biject_to(c.multinomial(3)), "discrete"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("constraint", "value"),
    [
        (c.zero_sum(), [1e-9, 1e-9]),
        (c.zero_sum(2), [[1, -1], [1, -1]]),
        (c.multinomial(3), [1, 1]),
        (c.multinomial(3), [4, -1]),
        (c.lower_cholesky, [[1, 0], [1, -1]]),
        (c.corr_cholesky, [[1, 0], [1, 1]]),
        (c.positive_definite, [[1, 2], [2, 1]]),
        (c.positive_definite, [[1e-12, 0], [1e-13, 1e-12]]),
        (c.positive_definite, [[np.inf, 0], [0, 1]]),
        (c.corr_matrix, [[2, 0], [0, 1]]),
        (c.logit_vector, [-np.inf, -np.inf]),
    ],
)
def test_a_constraint_rejects_values_outside_it(constraint, value):
    assert not values(constraint.contains(np.array(value)))[0]
