import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from examples import gru

rng = np.random.default_rng(0)
PARAMS, XS = gru.initial_params(rng, features=3, width=5), rng.normal(size=(7, 2, 3))


def numpy_loss(p):
    h, errors = np.zeros((2, 5)), []
    for t, x in enumerate(XS):
        r = 1 / (1 + np.exp(-(x @ p["W_r"] + h @ p["U_r"] + p["b_r"])))
        z = 1 / (1 + np.exp(-(x @ p["W_z"] + h @ p["U_z"] + p["b_z"])))
        h = z * h + (1 - z) * np.tanh(x @ p["W_c"] + (r * h) @ p["U_c"] + p["b_c"])
        if t >= gru.DELAY:
            errors.append(h @ p["readout"] - XS[t - gru.DELAY])
    return np.mean(np.square(errors))


def complex_step_gradient(name):
    value = PARAMS[name]
    nudges = 1e-30j * np.eye(value.size).reshape(-1, *value.shape)
    slopes = [numpy_loss(PARAMS | {name: value + nudge}).imag * 1e30 for nudge in nudges]
    return np.reshape(slopes, value.shape)


@pytest.fixture(scope="module")
def both_ways():
    return gru.compile_loss(PARAMS), gru.compile_loss(PARAMS, disable_rules="loops")


def test_loss_and_gradients_are_those_of_a_numpy_loop_with_and_without_the_rules(both_ways):
    (loss, gradient), (plain_loss, plain_gradient) = (f(PARAMS, XS) for f in both_ways)
    assert_allclose([loss, plain_loss], numpy_loss(PARAMS), rtol=1e-13)
    for name in PARAMS:
        assert_allclose(gradient[name], complex_step_gradient(name), rtol=1e-10, atol=1e-15)
        assert_allclose(gradient[name], plain_gradient[name], rtol=1e-10, atol=1e-15)


def test_the_rules_change_the_graph(both_ways):
    fired, plain_fired = (f.explain(PARAMS, XS) for f in both_ways)
    for rule in "hoist_sequence_work", "sink_accumulated_products", "merge_loops":
        assert rule in fired
        assert rule not in plain_fired
    graph, plain_graph = (pg.dprint(f, file="str") for f in both_ways)
    assert graph != plain_graph
