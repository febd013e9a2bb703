"""`pg.function(devices=, split=)` and `pg.shard`."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probgraph as pg
from tests.core.primitives.op_table import ROWS
from tests.core.primitives.test_ops import OURS, arguments_of, run
from tests.shares import executable_of, flops_of, shapes_in

rng = np.random.default_rng(0)
x, y, w = pg.matrix("x"), pg.vector("y"), pg.vector("w")


@pytest.mark.parametrize(("devices", "rows"), [(1, 7), (2, 7), (4, 8), (4, 7), (4, 2), (4, 0)])
def test_sharded_means_and_gradients_match_numpy(devices, rows):
    errors = x @ w - y
    loss = pg.sum(errors**2) / pg.maximum(x.shape[0], 1)
    outputs = [errors, loss, pg.grad(loss, w), pg.sum(pg.exp(x)), pg.mean(y + 1), pg.cumsum(y)]
    f = pg.function([x, y, w], outputs, devices=devices, split=[x, y])
    a, b, c = rng.normal(size=(rows, 3)), rng.normal(size=rows), rng.normal(size=3)
    e, n = a @ c - b, max(rows, 1)
    mean = b.mean() + 1 if rows else np.nan
    expected = [e, e @ e / n, 2 * e @ a / n, np.exp(a).sum(), mean, b.cumsum()]
    for found, wanted in zip(f(a, b, c), expected, strict=True):
        assert type(found) is np.ndarray
        assert_allclose(found, wanted, rtol=1e-12, strict=True)


@pytest.mark.parametrize("rows", [400, 397])
def test_each_device_holds_and_computes_its_share(rows):
    gradient = pg.grad(pg.mean(pg.tanh(x @ w) ** 2), w)
    values = rng.normal(size=(rows, 30)), rng.normal(size=30)
    one = pg.function([x, w], gradient)
    four = pg.function([x, w], gradient, devices="all", split=[x])
    assert_allclose(four(*values), one(*values), rtol=1e-11)
    assert flops_of(four) < (0.3 if rows == 400 else 0.5) * flops_of(one)  # padding is masked
    assert (100, 30) in shapes_in(four)
    assert not {(400, 30), (rows, 30)} & shapes_in(four)


@pytest.mark.parametrize("by_rejection", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.slow(optimised=False)
def test_scan_with_random_draws_sharded_on_a_later_axis(by_rejection):
    def twice(**options):
        stream = pg.RandomStream(3)

        def step(h, row):
            return (pg.tanh(h * w[0] + row + stream.normal(size=row.shape)),) * 2

        _, states = pg.loop(step, pg.zeros(x.shape[1]), x)
        draws = [stream.gamma(pg.exp(x)), stream.poisson(pg.exp(x))] if by_rejection else []
        f = pg.function([x, w], [states, pg.grad(pg.mean(states), w), *draws], **options)
        return [*f(data, [0.5]), *f(data, [0.5])]

    data = rng.normal(size=(3, 6))
    expected = twice()
    assert not np.allclose(expected[0], expected[len(expected) // 2])
    for found, wanted in zip(twice(devices=4, split={x: -1}), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-11)


@pytest.mark.slow(optimised=False)
def test_shared_variables_move_between_functions_on_any_devices():
    total, data = pg.shared(np.zeros(64)), rng.normal(size=(5, 64))
    updates = {total: total + pg.sum(x, 0)}
    alone = pg.function([x], updates=updates)
    two = pg.function([x], updates=updates, devices=jax.devices()[2:], split=[x])
    four = pg.function([x], updates=updates, devices=4, split={x: 1})
    one = pg.function([x], updates=updates, devices=1)
    for count, f in enumerate([four, four, alone, two, one, one, four, alone], 1):
        f(data)
        assert_allclose(total.get_value(), count * data.sum(0), atol=1e-13)
    assert "update_in_place" in four.explain()
    total.set_value(np.ones(64))
    four(data)
    assert len(total.op.value.devices()) == 4
    assert all(np.allclose(s.data, 1 + data.sum(0)) for s in total.op.value.addressable_shards)

    copy = pickle.loads(pickle.dumps(two))
    copy(data)
    (own,) = copy.updates
    assert len(own.op.value.devices()) == 2
    assert_allclose(own.get_value(), 1 + 2 * data.sum(0), atol=1e-13)


def test_run_time_checks_see_every_row_and_no_padding():
    i, calls = pg.vector("i", "int64"), pg.shared(0)
    outputs = pg.sum(w[i - 5] + pg.log(y))  # a row of zeros would fail in both
    options = {"updates": {calls: calls + 1}, "debug": True, "devices": 4, "split": [i, y]}
    f = pg.function([i, y, w], outputs, **options)
    assert f([5, 6, 5, 6, 6], np.ones(5), [1.0, 2.0]) == 8
    with pytest.raises(IndexError, match="Index 4 "):
        f([5, 6, 5, 6, 9], np.ones(5), [1.0, 2.0])
    with pytest.raises(FloatingPointError, match="comes from log"):
        f([5, 6, 5, 6, 6], [1, 1, 1, 1, -1], [1.0, 2.0])
    assert calls.get_value() == 1


@pytest.mark.long
@pytest.mark.parametrize("row", ROWS)
def test_every_op_and_its_gradient_on_uneven_shards(row):
    values = arguments_of(row)
    inputs = {name: pg.tensor(name, a.shape, a.dtype) for name, a in values.items()}
    result = run(row, OURS, inputs)
    floats = [v for v in inputs.values() if v.dtype == float]
    cost = pg.sum(pg.sin(pg.real(result + 0.0)))
    outputs = [result, *pg.grad(cost, floats, disconnected_inputs="ignore")]
    expected = pg.function([*inputs.values()], outputs)(**values)
    for axis in 0, -1:
        split = {v: axis for v in inputs.values() if v.ndim}
        found = pg.function([*inputs.values()], outputs, devices=3 - axis, split=split)(**values)
        for a, b in zip(found, expected, strict=True):
            assert_allclose(a, b, rtol=1e-9, atol=1e-11, strict=True)


def test_sharding_with_early_stopping_and_boolean_masks():
    keep = pg.vector("keep", "bool")
    halved, _ = pg.scan(lambda v: (v / 2, pg.until(pg.max(v) < 2)), outputs_info=y, n_steps=10)
    f = pg.function([y, keep], [halved, y[keep]], devices=4, split=[y, keep])
    data = np.arange(5.0)
    history, kept = f(data, data > 2)
    assert_array_equal(history, data / [[2], [4], [8]])
    assert_array_equal(kept, [3, 4])


def test_python_callbacks_get_whole_arrays_once(capsys):
    seen = []

    def ranks(values):
        seen.append(values.shape)
        return values.argsort().argsort()

    ranked = pg.wrap_numpy(ranks, shape=lambda v: v.shape)(y)
    f = pg.function([y], pg.debug_print(ranked, "ranks"), devices=4, split=[y])
    seen.clear()
    assert_array_equal(f([3.0, 1.0, 4.0, 0.0, 2.0]), [3, 1, 4, 0, 2])
    assert seen == [(5,)]
    assert capsys.readouterr().out == "ranks: [3. 1. 4. 0. 2.]\n"


def test_shard_divides_the_work_on_any_node():
    data = rng.normal(size=(37, 30))
    cost = pg.sum(pg.sin(pg.shard(pg.shared(data)) @ w))
    weights = rng.normal(size=(5, 30))
    gradients = pg.vectorize(pg.grad(cost, w), {w: x})
    one, four = pg.function([x], gradients), pg.function([x], gradients, devices=4)
    for f in one, four:
        assert_allclose(f(weights), np.cos(weights @ data.T) @ data, rtol=1e-10)
    assert flops_of(four) < 0.4 * flops_of(one)
    assert "all-reduce" not in executable_of(one).as_text()


def test_shard_is_the_identity_without_devices():
    assert pg.shard(np.arange(3)).eval().tolist() == [0, 1, 2]
    as_jax = pg.to_jax([y], pg.sum(pg.shard(y) ** 2))
    assert_array_equal(jax.grad(as_jax)(np.ones(3, "f")), [2, 2, 2])
    assert pg.function([], pg.sum(pg.shard(np.arange(3))), devices=4)() == 3
    with pytest.raises(pg.ShapeError, match="out of range"):
        pg.shard(y, 1)


@pytest.mark.slow(optimised=False)
def test_the_disk_cache_tells_layouts_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("PROBGRAPH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("probgraph.core.runtime.xla._MIN_COMPILE_SECONDS", 0)
    data = rng.normal(size=(4, 4))
    for devices, axis in [(4, 0), (4, 1), (2, 0), (jax.devices()[2:], 0)] * 2:
        mean = pg.shared(np.zeros(4))
        f = pg.function([x], updates={mean: mean + x.mean(0)}, devices=devices, split={x: axis})
        f(data), f(data)
        assert_allclose(mean.get_value(), 2 * data.mean(0))
    assert len(list((tmp_path / "cache").iterdir())) == 4


def test_disk_cache_respects_the_default_device(monkeypatch, tmp_path):
    monkeypatch.setenv("PROBGRAPH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("probgraph.core.runtime.xla._MIN_COMPILE_SECONDS", 0)
    with jax.default_device(jax.devices()[2]):
        for is_cached in False, True:
            if is_cached:
                monkeypatch.delattr("probgraph.core.runtime.xla._compile")
            count = pg.shared(0)
            pg.function([], updates={count: count + 1})()
            assert (count.get_value(), count.op.value.devices()) == (1, {jax.devices()[2]})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": [x]}, ValueError, "needs devices="),
        ({"devices": 5}, ValueError, "from 1 to 4"),
        ({"devices": "gpu"}, TypeError, "a count"),
        ({"devices": 2, "split": x}, TypeError, "list of inputs"),
        ({"devices": 2, "split": ["x"]}, ValueError, "Only an input"),
        ({"devices": 2, "split": [pg.shared(np.ones(3))]}, ValueError, "use pg.shard"),
        ({"devices": 2, "split": {x: 2}}, pg.ShapeError, "no axis 2"),
        ({"devices": 2, "split": {x: 0.5}}, TypeError, "whole number"),
    ],
)
def test_bad_devices_and_split_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        pg.function([x], x, **options)
