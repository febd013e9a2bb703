"""The forms that ops take in a program for one CPU thread give NumPy's results."""

import numpy as np
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph.core.compile.program import Program
from probgraph.core.runtime import xla


def test_products_and_crowded_sums_match_numpy():
    rng, x = np.random.default_rng(0), pg.tensor("x", (80,))
    places, groups = pg.tensor("places", (80,), dtype=int), np.sort(rng.integers(3, size=80))
    matrices = [rng.normal(size=shape) for shape in [(3, 5), (40, 7), (75, 33)]]

    def results(xp, x, sum_at):
        products = [(a @ x[: a.shape[1]], x[: len(a)] @ a) for a in matrices]
        a, b = matrices[1], x[:75, None] * matrices[2]
        products += [(b.T @ b, a @ b[:7]), (xp.einsum("ji,kj->ki", a, b[:40].T), b @ b.T)]
        return [*(y for pair in products for y in pair), sum_at(groups, x), xp.exp(x)[groups]]

    outputs = results(pg, x, lambda key, x: pg.zeros(3).at[key].add(x))
    program = Program([x, places], [*outputs, pg.zeros(3).at[places].add(x)])
    values, strays = rng.normal(size=80), np.append(groups[:-3], [3, -4, 2**62])
    arguments = (values, strays), program.constants
    with xla.double_precision():
        run = xla.compile_function(program, *arguments, one_kernel=True, serial=True)
        found = run(*arguments)
    expected = [*results(np, values, np.bincount), np.bincount(groups[:-3], values[:-3])]
    assert " dot(" not in run.as_text()
    for ours, right in zip(found, expected, strict=True):
        assert_allclose(ours, right, 1e-12, 1e-12)
