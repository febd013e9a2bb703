import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probgraph as pg
import probgraph.compat as pt

x, a, k = pg.vector("x"), pg.scalar("a"), pg.scalar("k", "int64")


def test_equal_expressions_are_one_node_and_constants_are_told_apart():
    assert pg.exp(x) + 1 is pg.exp(x) + 1
    assert len({pg.constant(value) for value in (1, 1.0, True, 0.0, -0.0)}) == 5
    with pytest.raises(TypeError, match=r"pg\.where"):
        bool(a > 0)


def test_numpy_functions_build_graphs():
    y = np.sum(np.exp(x) * np.ones(2)) + np.linalg.norm(np.concatenate([x, x]))
    assert y.eval({x: [0, 2]}) == pytest.approx(1 + np.exp(2) + 8**0.5)


def test_updates_are_simultaneous_and_givens_replace():
    u, v = pg.shared(1.0), pg.shared(2.0)
    f = pg.function([a], u * x, updates=[(u, v), (v, u + v)], givens={x: pg.stack([a, -a])})
    assert [f(3).tolist(), f(a=3).tolist()] == [[3, -3], [6, -6]]
    assert (u.get_value(), v.get_value()) == (3, 5)
    assert pg.substitute(a * x, {a: 2, x: [1.0]}).eval() == 2


def test_state_is_never_aliased_or_lost():
    start = np.zeros(64)
    u, v = pg.shared(start), pg.shared(start)
    f = pg.function([], u, updates={u: u + 1, v: u + 1})
    seen = [f(), u.get_value(), f(), f()]
    assert [y[0] for y in (start, *seen, v.get_value())] == [0, 0, 1, 1, 2, 3]
    g = pg.function([k], updates={u: u + u[k]})
    with pytest.raises(IndexError):
        g(64)
    assert u.get_value()[0] == 3


def test_inputs_are_not_downcast_by_default():
    small = pg.vector("small", "float32")
    with pytest.raises(TypeError, match="allow_input_downcast"):
        pg.function([small], small)(np.ones(2))
    assert pg.function([small], small * 2.5, allow_input_downcast=True)(np.ones(2)).dtype == "f"


@pytest.mark.usefixtures("shared_executables")
@pytest.mark.slow(optimised=False)
def test_graphs_and_functions_pickle():
    state = pg.shared(np.array([0.1]))
    y = pg.scan(lambda x, s: s + pg.special.betainc(2.0, x, 0.5), x, state)[0][-1]
    f = pg.function([x], pg.grad(y.sum(), x), updates={state: y})
    first = f([1, 2])
    g = pickle.loads(pickle.dumps(f))
    assert_array_equal(g([1, 2]), first)
    assert next(iter(g.updates)).get_value() == pytest.approx(0.1 + 2 * (0.25 + 0.5), rel=1e-14)
    variable, graph = pickle.loads(pickle.dumps((x, pg.sum(x))))
    assert graph.eval({variable: [1, 2]}) == 3


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[np.array([1, 2, 3])].eval({x: [1, 2, 3]})
    positions = pg.vector("positions", "int64")
    f = pg.function([x, positions], x[positions])
    assert f([1, 2, 3], [-3, 2]).tolist() == [1, 3]
    with pytest.raises(IndexError, match=r"(?s)Index -4 .*test_function.py.*x\[positions\]"):
        f([1, 2, 3], [0, -4])
    with pytest.raises(IndexError, match=r"Index 3 .* at step 2 of a loop"):
        pg.map(lambda t: x[t + 1], pg.arange(3))[0].eval({x: [1, 2, 3]})
    with pytest.raises(IndexError):
        pg.while_loop(lambda t: x[t] != 7, lambda t: t + 1, 0).eval({x: [1, 2, 3]})
    with pytest.raises(IndexError):
        x.at[k].set(0).eval({x: [1.0], k: 1})


@pytest.mark.parametrize("name", ["cholesky", "inv"])
def test_a_bad_matrix_is_an_error(name):
    w = pg.matrix("w")
    with pytest.raises(np.linalg.LinAlgError):
        getattr(pg.linalg, name)(w).eval({w: [[1, 2], [0, 0]]})


def test_shape_errors_point_at_the_line_that_built_the_node():
    y = x + np.ones(3)
    with pytest.raises(pg.ShapeError, match=r"y = x \+ np.ones\(3\)"):
        pg.exp(y).eval({x: [1, 2]})


def test_debug_mode_names_the_node_the_step_and_the_line():
    def step(row, state):
        harmless = pg.where(row > 9, pg.sqrt(-row), 0)
        return pg.log(state - row).named("culprit") + harmless + 3

    f = pg.function([x], pg.scan(step, x, 5.0)[0][-1], debug=True)
    assert np.isfinite(f([1, 1, 1, 1]))
    with pytest.raises(FloatingPointError) as caught:
        f([1, 1, 8, 1])
    assert re.search(r"(?s)log \('culprit'\), at step 2 .*pg.log\(state - row\)", str(caught.value))
    with pytest.raises(FloatingPointError, match=r"value of <x"):
        f([1, np.nan])


def test_printing_inside_a_loop_happens_once_a_step(capsys):
    ys, _ = pg.scan(lambda y: pg.debug_print(y * a, "y") ** 2, outputs_info=1.0, n_steps=2)
    pg.function([a], [ys[-1], pg.grad(ys[-1], a)])(1 + 2**-25)
    assert capsys.readouterr().out.splitlines() == [
        f"y (step {t}): {(1 + 2**-25) ** power}" for t, power in enumerate([1, 3])
    ]


def test_graphs_can_be_shown():
    y = pg.scan(lambda x, s: pg.tanh(s + x), x, a)[0].named('the "end"')
    text, dot = pg.dprint(y, "str"), pg.to_dot(y)
    assert re.search(r"\n    %\d+: float64\[\] = tanh\(%\d+\)", text)
    assert "input 'x'" in text
    assert "subgraph cluster" in dot
    assert r"the \"end\"" in dot
    assert set(re.findall(r"(\w+) -> ", dot)) <= set(re.findall(r"(\w+) \[label", dot))


def test_theano_spellings_work():
    m, (i, j), t = pt.fmatrix("m"), pt.iscalars("ij"), pt.tensor3()
    assert (m.dtype, i.dtype, j.name, t.ndim) == ("float32", "int32", "j", 3)
    y = pt.inc_subtensor(pt.set_subtensor(m[i], pt.alloc(7, 2))[:, j:], 1)
    y = pt.switch(pt.eq(y, 8), pt.as_tensor_variable(0), pt.exp(y)).dimshuffle(1, "x", 0)
    found = pg.function([m, i, j], y)(np.zeros((2, 2), "f"), 0, 1)
    assert_allclose(found, [[[np.exp(7), 1]], [[0, np.e]]], rtol=1e-6)


@pytest.mark.parametrize("compile_graph", [pg.function, pg.to_jax])
def test_an_input_may_be_a_structure_of_variables(compile_graph):
    params, b = {"x": x, "rest": (a,)}, pg.scalar("b")
    f = compile_graph([params, b], pg.grad(a * b * x @ x, params))
    found = f({"rest": (3.0,), "x": [1.0, 2.0]}, 0.5)
    assert_allclose([*found["x"], *found["rest"]], [3, 6, 2.5])
    with pytest.raises(TypeError, match="Argument 1 must be nested as"):
        f({"x": [1.0, 2.0]}, 0.5)


def test_function_with_nested_inputs_pickles_and_takes_keywords():
    f = pickle.loads(pickle.dumps(pg.function([{"x": x}, a], a * x)))
    assert_array_equal(f({"x": [1.0, 2.0]}, a=2.0), [2, 4])
