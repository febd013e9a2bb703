import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph.core.rewrites import log_space
from probgraph.core.rewrites.phases import RULES, optimise

x, z, w, a = pg.vector("x"), pg.vector("z"), pg.matrix("w"), pg.scalar("a")
rng = np.random.default_rng(0)
VALUES = {x: rng.uniform(1, 2, 8), z: rng.normal(size=8), w: rng.normal(size=(8, 8)), a: 0.3}


def loop(step, init=1.0, xs=x):
    return pg.loop(step, init, xs)


def decay(state, row):
    return a * state + row, state


def rnn_gradient():
    last, _ = loop(lambda h, row: (pg.tanh(h @ w + row), None), z)
    return pg.grad(last.sum(), w)


def long_histories(reverse):
    def step(past, row):
        y = a * past[0] - 0.2 * past[1] + row
        return (y, past[0]), (past[1], y, past[0])

    return pg.loop(step, (x, z), pg.tile(w, (70, 1)), reverse=reverse)[1]


EXAMPLES = {
    "broadcast_late": lambda: pg.exp(pg.broadcast_to(a, 8)),
    "small_powers": lambda: x**3,
    "double_negation": lambda: -(-x),  # noqa: B002
    "complement": lambda: pg.exp(x) - 1,
    "log_near_one": lambda: pg.log(1 + x),
    "log1p_of_exponential": lambda: pg.log1p(pg.exp(x)),
    "log_of_expm1": lambda: pg.log(pg.expm1(x)),
    "log_of_exponentials": lambda: pg.log(pg.exp(x) + pg.exp(z)),
    "other_logarithms": lambda: pg.special.xlogy(x, pg.special.ndtr(z)),
    "log_of_product": lambda: pg.log(pg.prod(x)),
    "ratio_of_exponentials": lambda: pg.exp(x) / pg.sum(pg.exp(x)),
    "root_of_square": lambda: pg.sqrt(z**2),
    "inverse_to_solve": lambda: x @ pg.linalg.inv(w),
    "log_determinant": lambda: pg.log(pg.linalg.det(w @ w.T)),
    "determinant_by_cholesky": lambda: pg.linalg.slogdet(w @ w.T)[1] + pg.linalg.cholesky(w @ w.T),
    "drop_stop_gradient": lambda: pg.stop_gradient(x),
    "drop_custom_gradient": lambda: pg.custom_gradient(pg.sin, lambda g, y, x: g)(x),
    "drop_labels": lambda: (x + 1).named("y"),
    "fold_constants": lambda: x * pg.exp(2.0),
    "merge_shape_changes": lambda: w.reshape(4, 16).reshape(2, 32),
    "neutral_element": lambda: x * 1,
    "known_condition": lambda: pg.where(x.shape[0] > 3, x, z),
    "known_branch": lambda: pg.cond(x.shape[0] > 9, lambda: x, lambda: z),
    "add_in_place": lambda: pg.grad(x[0] ** 2 + pg.sum(x * z), x),
    "sum_into_product": lambda: pg.einsum("ti,tj->tij", w, 2 * w).sum(0),
    "drop_unused_loop_inputs": lambda: loop(lambda s, row: (a * s, s))[1],
    "inline_loop_constants": lambda: loop(decay, xs=pg.ones_like(x))[1],
    "merge_duplicate_loop_inputs": lambda: loop(lambda s, r: (s * r[0] + r[1], s), xs=(x, x))[1],
    "merge_equal_loop_outputs": lambda: loop(lambda s, r: ((s[0] * r, s[1] * r), s), (a, a))[1],
    "drop_unused_loop_outputs": lambda: loop(decay)[0],
    "merge_loops": lambda: loop(decay)[1] + loop(decay, xs=z)[1],
    "run_needed_steps": lambda: loop(decay)[1][:5],
    "keep_read_steps": lambda: loop(decay)[1][-2:],
    "vectorise_map": lambda: pg.map(lambda row: pg.sum(row * x), w)[0],
    "hoist_loop_invariants": lambda: loop(lambda s, row: (s * pg.arctan(a) + row, s), a)[1],
    "hoist_sequence_work": lambda: loop(lambda s, row: (s * (row @ x), s), xs=w)[1],
    "sink_accumulated_products": rnn_gradient,
    "sink_accumulated_updates": lambda: pg.grad(loop(lambda s, r: (s * z[4] + z[6], s), a)[0], z),
    "add_state_last": lambda: loop(lambda s, r: (r - (a - s * a + r * r) - 1 + (r - 2), s))[1],
    "merge_slices": lambda: w[::-1, 2:][1:6:2, :-1],
    "share_shifted_histories": lambda: pg.stack(long_histories(False) + long_histories(True)),
    "read_sequences_in_place": lambda: loop(decay, x, 1 - pg.tile(w, (150, 1))[-3::-2])[1],
    "sink_output_work": lambda: loop(lambda s, row: (a * s + row, pg.log(s)))[1],
}


@pytest.mark.usefixtures("shared_executables")
@pytest.mark.parametrize("name", RULES)
def test_a_rule_fires_can_be_switched_off_and_changes_no_result(name):
    y = EXAMPLES[name]()
    on, off, plain = (
        pg.function(list(VALUES), y, disable_rules=disabled) for disabled in ((), name, "all")
    )
    for f in on, off:
        assert_allclose(f(*VALUES.values()), plain(*VALUES.values()), rtol=1e-10, atol=1e-13)
    assert f"{name} (" in on.explain()
    assert f"{name} (" not in off.explain()
    assert plain.explain() == "No rule fired."


def test_the_loop_rules_are_switched_off_together():
    y = pg.scan(lambda u, v: v * u + 1, x, 0.0)[0][-1] + pg.log(1 + x[0])
    on, off = (pg.function([x], y, disable_rules=off).explain([1.0, 2.0]) for off in ((), "loops"))
    assert "drop_unused_loop_outputs" in on
    assert "_loop" not in off
    assert "log_near_one" in off


def test_a_mistyped_rule_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'merge_loops'"):
        pg.function([x], x, disable_rules="merge_loop")


def test_value_and_gradient_share_one_forward_loop():
    cost = pg.sum(loop(lambda s, row: (pg.tanh(a * s + row), s))[1])
    f = pg.function([x, a], [cost, pg.grad(cost, a)])
    f(VALUES[x], 0.3)
    assert pg.dprint(f, "str").count("= loop") == 2


def working_memory(inputs, outputs, *values):
    """The bytes of scratch space that XLA plans for."""
    f = pg.function(inputs, outputs)
    f(*values)
    return f._latest._compiled[0].memory_analysis().temp_size_in_bytes


def walk(scan, steps, **options):
    step = lambda y: y + 1e-6 * pg.sin(y)  # noqa: E731
    return scan(step, outputs_info=x, n_steps=steps, **options)[0][-1]


def test_reading_the_last_of_a_million_steps_takes_constant_memory():
    few, many = (working_memory([x], walk(pg.scan, n), VALUES[x]) for n in (1000, 1_000_000))
    assert many == few < 10_000


def test_checkpoints_cut_a_gradients_memory():
    ends = walk(pg.scan, 100_000), walk(pg.scan_checkpoints, 100_000, save_every_N=300)
    plain, kept = (working_memory([x], pg.grad(y.sum(), x), VALUES[x]) for y in ends)
    assert plain > 100_000 * 8 * 8
    assert kept < plain / 10


def test_updates_reuse_the_states_buffer():
    state = pg.shared(np.zeros(1000))
    for disabled, in_place in ((), True), ("update_in_place", False):
        f = pg.function([], updates={state: state + 1}, disable_rules=disabled)
        f()
        before = state.op.value
        f()
        assert before.is_deleted() == in_place == ("update_in_place" in f.explain())
    assert np.all(state.get_value() == 4)


def test_stable_forms():
    b = pg.scalar("b")
    y = [pg.log(1 + pg.exp(a)), pg.log(pg.exp(a) + pg.exp(b))]
    assert pg.function([a, b], [*y, *(pg.grad(each, a) for each in y)])(800, 0) == [800, 800, 1, 1]
    found = pg.function([a], [pg.sqrt(a**2), pg.sqrt(a) ** 2])(-3)
    assert_allclose(found, [3, np.nan])
    halves = pg.vector("halves", "float32")
    found = pg.log(pg.prod(halves) ** 2).eval({halves: np.full(200, 0.5, "float32")})
    assert (found.dtype, found) == ("float32", pytest.approx(-277.25887, rel=1e-6))
    assert pg.log(pg.nn.softmax(x)).eval({x: [0, 2000]}).tolist() == [-2000, 0]
    assert pg.log(pg.linalg.det(w)).eval({w: 1e3 * np.eye(200)}) == pytest.approx(600 * np.log(10))


@pytest.mark.slow(optimised=False)
def test_a_long_chain_needs_no_recursion():
    y = a
    for _ in range(5000):
        y = pg.sin(y)
    f = pickle.loads(pickle.dumps(pg.function([a], pg.grad(y, a))))
    assert len(pg.dprint(f, "str").splitlines()) >= 15_000


def test_a_compensated_sum_is_not_reordered():
    def step(state, row):
        total, lost = state
        new = total + (row - lost)
        return (new, (new - total) - (row - lost)), None

    (total, _), _ = loop(step, (1.0, 0.0))
    assert total.eval({x: np.full(1000, 1e-17)}) == 1 + 1e-14


def test_stabilising_a_chain_looks_at_each_node_a_few_times(monkeypatch):
    seen, look = [], log_space._terms
    monkeypatch.setattr(log_space, "_terms", lambda node: seen.append(1) or look(node))
    y = total = a
    for _ in range(200):
        y = pg.log(pg.exp(y) + a)
        total = total + pg.exp(y)
        y = y + pg.log(total)
    optimise([pg.grad(y, a)])
    assert 200 < len(seen) < 200 * 100
