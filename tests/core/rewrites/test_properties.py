"""Random graphs and scans: rewritten, unrewritten and plain Python must agree."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg

WIDTH = 3
FORMS = [
    lambda xp, a, b, w: a + b,
    lambda xp, a, b, w: a - 0.5 * b,
    lambda xp, a, b, w: xp.tanh(a * b),
    lambda xp, a, b, w: xp.sin(a @ w),
    lambda xp, a, b, w: 0.3 * (w @ a) + 0 + b * 1,
    lambda xp, a, b, w: xp.log(1 + xp.exp(a)),
    lambda xp, a, b, w: xp.log(xp.exp(a) + xp.exp(b)),
    lambda xp, a, b, w: xp.exp(a) / xp.sum(xp.exp(a)),
    lambda xp, a, b, w: 1 - 1 / (1 + xp.exp(-a)),
    lambda xp, a, b, w: xp.where(a > 0.1, xp.sqrt(a), b),
    lambda xp, a, b, w: xp.cos(a**2) / (1 + b * b),
    lambda xp, a, b, w: a[::-1] * xp.tanh(b[1]),
    lambda xp, a, b, w: xp.cumsum(a) / 3 - xp.mean(b),
    lambda xp, a, b, w: xp.sin(xp.linalg.inv(w + 4 * np.eye(WIDTH)) @ a),
    lambda xp, a, b, w: xp.sin(w[0]),
]
READS = [slice(None), -1, 1, slice(2), slice(-2, None), slice(2, 0, -1)]


def random_expression(rng, arity, size):
    """A function of that many vectors and a matrix."""
    plan = [(rng.integers(len(FORMS)), *rng.integers(arity + i, size=2)) for i in range(size)]

    def expression(xp, operands, w):
        values = list(operands)
        for form, i, j in plan:
            values.append(FORMS[form](xp, values[i], values[j], w))
        return values[-1] + 0.5 * values[-2]

    return expression


def check_agreement(build, by_hand, values):
    inputs = [pg.tensor(None, (None, *x.shape[1:])) for x in values]
    outputs = build(*inputs)
    cost = sum(pg.sum(pg.sin(y)) for y in outputs)
    graph = [outputs, pg.grad(cost, inputs, disconnected_inputs="ignore")]
    rng = np.random.default_rng(0)
    steps = [1e-6 * rng.normal(size=x.shape) for x in values]
    with np.errstate(invalid="ignore"):
        expected = by_hand(*values)
        up, down = (
            sum(np.sin(y).sum() for y in by_hand(*(x + sign * h for x, h in zip(values, steps))))
            for sign in (1, -1)
        )
    for disabled in (), "all":
        found, gradients = pg.function(inputs, graph, disable_rules=disabled)(*values)
        for y, right in zip(found, expected, strict=True):
            assert_allclose(y, right, rtol=1e-10, atol=1e-12)
        change = sum(np.sum(g * h) for g, h in zip(gradients, steps))
        assert change == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-12)


def seeds(quick, slow, long):
    tiers = [()] * quick + [pytest.mark.slow(optimised=False)] * slow + [pytest.mark.long] * long
    return [pytest.param(seed, marks=tier) for seed, tier in enumerate(tiers)]


@pytest.mark.parametrize("seed", seeds(3, 7, 50))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)
    expression = random_expression(rng, 2, 14)
    check_agreement(
        lambda a, b, w: [expression(pg, [a, b], w)],
        lambda a, b, w: [expression(np, [a, b], w)],
        [*rng.normal(size=(2, WIDTH)), rng.normal(size=(WIDTH, WIDTH))],
    )


@pytest.mark.parametrize("seed", seeds(3, 7, 140))
def test_random_scans(seed):
    rng = np.random.default_rng(seed)
    sequence_taps = [[0], [-1, 0], [0, 2]][rng.integers(3)]
    taps = [[None, [-1], [-1], [-3, -1], [-18, -2]][i] for i in rng.integers(5, size=3)]
    arity = len(sequence_taps) + sum(len(t) for t in taps if t)
    expressions = [random_expression(rng, arity, 3) for _ in taps]
    accumulates = [t == [-1] and rng.random() < 0.5 for t in taps]
    reads = [READS[i] for i in rng.integers(len(READS), size=3)]
    backwards, stops = rng.random() < 0.3, rng.random() < 0.3
    clock = np.arange(30.0)

    def step(xp, operands, w):
        own = np.cumsum([len(sequence_taps), *(len(t or ()) for t in taps)])
        private = {i for i, adds in zip(own, accumulates) if adds}
        shared = [operands[0] if i in private else x for i, x in enumerate(operands)]
        found = [xp.tanh(f(xp, shared, w)) for f in expressions]
        return [y + operands[i] if i in private else y for i, y in zip(own, found)]

    def initial(past, taps):
        return past[0] if taps == [-1] else past[: -min(taps)]

    def build(x, past, w):
        def fn(time, *operands):
            return step(pg, operands, w), *[pg.until(pg.abs(time - 14.5) == 8.5)] * stops

        info = [t and {"initial": initial(past, t), "taps": t} for t in taps]
        sequences = [clock, {"input": x, "taps": sequence_taps}]
        ys, _ = pg.scan(fn, sequences, info, go_backwards=backwards)
        return [y[read] for y, read in zip(ys, reads)]

    def by_hand(x, past, w):
        times = range(-min(sequence_taps), len(x) - max(sequence_taps))[:: -1 if backwards else 1]
        histories = [list(past[: -min(t)]) if t else [] for t in taps]
        starts = list(map(len, histories))
        for t in times[: 7 if stops else None]:
            operands = [x[t + tap] for tap in sequence_taps]
            operands += [h[tap] for h, own in zip(histories, taps) for tap in own or ()]
            for history, y in zip(histories, step(np, operands, w)):
                history.append(y)
        return [np.array(h[start:])[read] for h, start, read in zip(histories, starts, reads)]

    check_agreement(build, by_hand, [rng.normal(size=(n, WIDTH)) for n in (24, 18, WIDTH)])
