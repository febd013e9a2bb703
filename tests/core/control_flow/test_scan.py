import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probgraph as pg

x, a, k = pg.vector("x"), pg.scalar("a"), pg.scalar("k", "int64")


def scan(*args, **options):
    return pg.scan(*args, **options, return_updates=False)


def test_the_step_count_may_be_an_input_and_zero():
    ys = scan(lambda y: 3 * y, outputs_info=5.0, n_steps=k)
    final, _ = pg.loop(lambda y, _: (3 * y, None), 5.0, length=k)
    f, last = pg.function([k], [ys, final]), pg.function([k], ys[-1])
    assert (f(0)[0].shape, f(0)[1], last(4)) == ((0,), 5, 405)
    with pytest.raises(IndexError):
        last(0)
    with pytest.raises(ValueError, match="negative"):
        f(-1)


def test_a_gradient_over_an_undeclared_length():
    products = scan(lambda x, p: p * x, x, 1.0)
    assert_array_equal(pg.grad(products[-1], x).eval({x: [1, 2, 3]}), [6, 3, 2])


def test_stopping_early_with_a_gradient():
    cubes = scan(lambda x: (x**3, pg.until(x > 2.5)), x)
    values, gradient = pg.function([x], [cubes, pg.grad(cubes.sum(), x)])([1, 2, 3, 4, 5])
    assert_array_equal(values, [1, 8, 27])
    assert_array_equal(gradient, [3, 12, 27, 0, 0])


@pytest.mark.quick_for(
    "ys[-1]", "ys[::-1]", "var", "max", "cumsum", "concatenate", "ys[1:] -", "arange(20"
)
@pytest.mark.parametrize(
    "use",
    [
        "ys[-1]", "ys[1:]", "ys[:-1, 0]", "ys[::-1]", "ys[-2::-2]", "ys[[0, -2]]", "ys[:, 1]",
        "ys.sum(0)", "ys.mean()", "ys.var(0)", "ys.prod()", "(-ys).max(0)", "ys.min()",
        "ys[:, 0].argmin()", "xp.log(ys).sum()", "ys.sum(1)", "ys.cumsum(0)", "ys.shape[0] * 1.0",
        "ys @ np.ones(2)", "ys[:, 0] @ ys[:, 1]", "ys[:, 0] * ys[:, 1] + 1", "(ys > 0).all()",
        "ys[1:] - ys[:-1]", "xp.ones_like(ys) + ys", "ys[:, 0] * xp.arange(ys.shape[0])",
        "ys[:, 0] @ xp.arange(20.0)[2 : ys.shape[0] + 2]", "xp.concatenate([ys, np.eye(2), ys])",
        "xp.stack([ys, 2 * ys], 1)", "ys[:, 0] * np.arange(4)",
    ],
)  # fmt: skip
def test_history_of_an_early_stop_has_its_true_length(use):
    def by_hand(a):
        return eval(use, {"ys": np.array([[a, 2 * a]]) ** [[1], [2], [3], [4]], "xp": np, "np": np})

    step = lambda y: (y * pg.stack([a, 2 * a]), pg.until(y[0] * a > 4))  # noqa: E731
    y = eval(use, {"ys": scan(step, outputs_info=np.ones(2), n_steps=9), "xp": pg, "np": np})
    slope = pg.grad(pg.sum(y * 1.0), a, disconnected_inputs="ignore")
    value, slope = pg.function([a], [y, slope])(1.5)
    assert_allclose(value, by_hand(1.5))
    expected = np.sum(1.0 * by_hand(1.5 + 1e-6) - by_hand(1.5 - 1e-6)) / 2e-6
    assert slope == pytest.approx(expected, rel=1e-6)


def test_unsupported_ops_refuse_the_history_of_an_early_stop():
    ys = scan(lambda x: (x, pg.until(x > 1)), x)
    with pytest.raises(pg.ShapeError, match="sort cannot take the history"):
        pg.sort(ys).eval({x: [1.0, 2.0, 3.0]})


def test_output_taps():
    info = {"initial": x, "taps": [-1, -3]}
    ys = scan(lambda y1, y3: 10 * (y1 + y3), outputs_info=info, n_steps=10)
    found = ys.eval({x: [-1, 1.3, 0]})
    assert_allclose(found[[0, 1, 2, 3, -1]], [-10, -87, -870, -8800, -9_331_230_000])
    with pytest.raises(ValueError, match="needs 3 rows"):
        ys.eval({x: [1, 2, 3, 4]})


@pytest.mark.parametrize("backwards", [False, True])
def test_sequence_taps_are_aligned_and_cut_to_the_shortest(backwards):
    u, v = np.arange(10.0), np.arange(100.0, 105)
    sequences = [{"input": x, "taps": [-2, 0, 1]}, v]
    rows = scan(lambda *row: pg.stack(row), sequences, go_backwards=backwards).eval({x: u})
    columns = [c[::-1] if backwards else c for c in (u[:-3], u[2:-1], u[3:], v)]
    assert_array_equal(rows, np.transpose([c[:5] for c in columns]))


def test_mixed_dtypes_and_non_sequences():
    def step(x, count, total, weight):
        return count + 1, x > a, total + weight * x.astype("float32")

    info = [np.int8(0), None, np.float32(0)]
    outputs = scan(step, x, info, np.float32(2))
    found = pg.function([x, a], outputs)([1, 2, 3], 1.5)
    assert [y.dtype for y in found] == ["int8", "bool", "float32"]
    assert [y.tolist() for y in found] == [[1, 2, 3], [False, True, True], [2, 6, 12]]


def test_truncated_gradients():
    ys = scan(lambda x, y: a * y + x, x, 0.0, truncate_gradient=2)
    assert_array_equal(pg.grad(ys[-1], x).eval({x: np.ones(4), a: 3}), [0, 0, 3, 1])


def test_shared_variables_are_updated_at_each_step():
    total = pg.shared(1.0, "total")
    twice = 2 * total
    step = lambda x, fixed: ([twice, fixed], {total: total + x})  # noqa: E731
    (moving, fixed), updates = pg.scan(step, x, non_sequences=twice)
    f = pg.function([x], [moving, fixed, pg.grad(updates[total], x)], updates=updates)
    assert_array_equal(f([1, 2, 3]), [[2, 4, 8], [2, 2, 2], [1, 1, 1]])
    assert total.get_value() == 7
    with pytest.raises(ValueError, match="return_updates"):
        scan(lambda: {total: total + 1}, n_steps=2)


def test_a_computed_step_count_needs_a_bound_and_keeps_to_it():
    count = pg.sum(x > 0)
    with pytest.raises(pg.ShapeError, match="max_steps"):
        scan(lambda y: 2 * y, outputs_info=a, n_steps=count).eval({x: [1.0], a: 1})
    ys = scan(lambda y: 2 * y, outputs_info=a, n_steps=count, max_steps=3)
    f = pg.function([x, a], [ys, pg.grad(ys.sum(), a)])
    assert [y.tolist() for y in f([1, -1, 1, -1], 1)] == [[2, 4], 6]
    assert [y.tolist() for y in f([-1, -1, -1, -1], 1)] == [[], 0]
    with pytest.raises(ValueError, match=r"is 4, but must be from 0 to max_steps"):
        f([1, 1, 1, 1], 1)


def test_map_and_the_folds():
    digits = lambda x, y: 10 * y + x  # noqa: E731
    outputs = [pg.map(lambda x, b: x * b, x, 2)[0], pg.foldl(digits, x, a)[0]]
    f = pg.function([x, a], [*outputs, pg.foldr(digits, x, a)[0], pg.reduce(digits, x, a)[0]])
    assert [y.tolist() for y in f([1, 2], 9)] == [[2, 4], 912, 921, 912]
    assert [y.tolist() for y in f([], 9)] == [[], 9, 9, 9]


@pytest.mark.slow(optimised=False)
def test_nested_scans_have_third_derivatives():
    def outer(n, total):
        return total + scan(lambda y: y * a, outputs_info=1.0, n_steps=n, max_steps=5)[-1]

    y = scan(outer, np.array([3, 5]), 0.0)[-1]
    third = pg.grad(pg.grad(pg.grad(y, a), a), a)
    assert pg.function([a], [y, third])(2.0) == [8 + 32, 6 + 60 * 4]


@pytest.mark.quick_for("True-11-4", "False-0-3")
@pytest.mark.parametrize(("length", "every"), [(0, 3), (1, 3), (9, 3), (11, 4), (5, 1), (3, 10)])
@pytest.mark.parametrize("stops", [False, True])
def test_scan_checkpoints_matches_scan_at_the_saved_steps(length, every, stops):
    def step(x0, x1, y1, y2):
        y = pg.sin(a * y1 + x0) + x1 * y2
        return [y, 2 * y, *[pg.until(x1 > 0.6)] * stops]

    arguments = (
        step,
        {"input": x, "taps": [0, 1]},
        [{"initial": [0.1, 0.2], "taps": [-1, -2]}, None],
    )
    plain = scan(*arguments)[1]
    kept = pg.scan_checkpoints(*arguments, save_every_N=every)[0][1]
    outputs = [[y, *pg.grad(y[-1:].sum(), [x, a])] for y in (plain, kept)]
    ours, theirs = pg.function([x, a], outputs[::-1])(np.linspace(0, 1, length + 1), 0.7)
    ran = len(theirs[0])
    assert_allclose(ours[0], theirs[0][[min(t + every, ran) - 1 for t in range(0, ran, every)]])
    for found, expected in zip(ours[1:], theirs[1:]):
        assert_allclose(found, expected, rtol=1e-12)


def test_while_loops():
    def root(**options):
        return pg.while_loop(
            lambda y: pg.abs(y * y - a) > 1e-13, lambda y: (y + a / y) / 2, 1.0, **options
        )

    assert [root().eval({a: value}) for value in (1.0, 9.0)] == pytest.approx([1, 3])
    slope = pg.grad(root(max_steps=50), a)
    assert pg.function([a], [slope, pg.grad(slope, a)])(4.0) == pytest.approx([1 / 4, -1 / 32])
    with pytest.raises(ValueError, match="max_steps"):
        pg.grad(root(), a)
    with pytest.raises(ValueError, match="not done after max_steps"):
        pg.grad(root(max_steps=2), a).eval({a: 100.0})


def test_cond_computes_one_branch_and_masks_the_other():
    root = pg.sqrt(a)
    y = pg.cond(a > 0, lambda: root * x[k], lambda: 2 * a)
    f = pg.function([a, x, k], [y, pg.grad(y, a), pg.grad(pg.grad(y, a), a)])
    assert f(4, [3], 0) == [6, 0.75, -3 / 32]
    assert f(-4, [3], 7) == [-8, 2, 0]
    with pytest.raises(IndexError, match="Index 7"):
        f(4, [3], 7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: scan(lambda x: x * a, x, strict=True), "<a.* not among its non_sequences"),
        (lambda: scan(lambda y: y), "sequences or n_steps"),
        (lambda: scan(lambda x: x, np.ones(2), n_steps=3), "rows for 2 steps"),
        (lambda: scan(lambda y: [y, y], None, 0.0, n_steps=2), "returns 2 outputs"),
        (lambda: scan(lambda y: y, None, {"initial": x, "taps": [1]}, n_steps=2), "only past"),
        (lambda: scan(lambda y: y, None, {"inital": x}, n_steps=2), "'inital'"),
        (lambda: scan(lambda y: y / 2, None, k, n_steps=2), r"outputs_info\[0\] starts as int64"),
        (lambda: scan(lambda y: y * x, None, a, n_steps=2), "Start it in the shape"),
        (lambda: scan(lambda y: (y, pg.until(y > 0)), None, x, n_steps=2), "needs a scalar"),
        (lambda: pg.cond(a > 0, lambda: a, lambda: x), "one branch gives"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_history_of_an_early_stop_can_be_scanned_and_differentiated():
    ys = scan(lambda x: (a * x, pg.until(x > 2.5)), x)
    products = scan(lambda y, x, p: p * y + x, [ys, x], 1.0)
    derivatives = [pg.grad(products[-1], a), pg.jacobian(products, a), pg.jvp(ys, a, 1.0)]
    found = pg.function([x, a], [products, *derivatives])([1, 2, 3, 4, 5], 2)
    assert [y.tolist() for y in found] == [[3, 14, 87], 102, [1, 10, 102], [1, 2, 3]]
    with pytest.raises(ValueError, match="history of 3 steps meets an array of 5 rows"):
        pg.sum(ys * x).eval({x: [1, 2, 3, 4, 5], a: 2})


@pytest.mark.parametrize("strict", [False, True])
def test_step_can_take_gradients_between_non_sequences(strict):
    y = x**2 * x[::-1]
    rows = scan(
        lambda i, y, x: pg.grad(y[i], x), pg.arange(y.shape[0]), None, [y, x], strict=strict
    )
    assert_array_equal(rows.eval({x: [2, 3]}), [[12, 4], [9, 12]])


def test_a_step_can_take_a_moving_slice():
    sums = scan(lambda t: pg.prod(x[t : t + 2]), pg.arange(k))
    f = pg.function([x, k], [sums, pg.grad(sums.sum(), x)])
    assert_array_equal(np.concatenate(f([1, 2, 3, 4], 3)), [2, 6, 12, 2, 4, 6, 3])
    with pytest.raises(ValueError, match="moving slice 3:5 must lie within"):
        f([1, 2, 3, 4], 4)


def test_minibatches_share_one_compilation():
    values = np.arange(22.0).reshape(11, 2)
    data, size = pg.shared(values), pg.scalar("size", "int32")
    batch = data[k * size : (k + 1) * size, 1]
    f = pg.function([k, size], [batch, pg.grad(pg.sum(batch**2) / 2, data)])
    for i in [0, 1, 2, 3, 4, -1, -2]:
        rows, expected = slice(3 * i, 3 * i + 3), np.zeros_like(values)
        expected[rows, 1] = values[rows, 1]
        found, gradient = f(i, 3)
        assert_array_equal(found, values[rows, 1])
        assert_array_equal(gradient, expected)
        assert (f._version.cache_info().currsize == 1) == (i in range(3))


@pytest.mark.slow(optimised=False)
def test_a_length_that_sums_many_others_needs_no_recursion():
    joined = pg.concatenate([x] * 1200)
    assert pg.grad(pg.grad(pg.sum(joined**2), x).sum(), x).ndim == 1
