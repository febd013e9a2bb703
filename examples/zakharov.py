"""The Zakharov function, minimised without forming its Hessian: `python examples/zakharov.py`.

    f(x) = sum x_i² + s² + s⁴, where s = sum i x_i / 2 for i = 1, ..., n

(Jamil and Yang 2013, "A literature survey of benchmark functions for global optimization
problems"). The minimum is 0, at the origin. The Hessian is dense and badly conditioned, but it is
2 I plus a matrix of rank one, so conjugate gradients find a Newton step from two products with it.
"""

import numpy as np
from scipy.optimize import minimize

import probgraph as pg


def zakharov(x):
    s = pg.arange(1, x.size + 1) @ x / 2
    return x @ x + s**2 + s**4


def compile_derivatives():
    """x -> (f, its gradient), and (x, p) -> H p, for any number of dimensions."""
    x, p = pg.vector("x"), pg.vector("p")
    cost = zakharov(x)
    value_and_gradient = pg.function([x], [cost, pg.grad(cost, x)])
    return value_and_gradient, pg.function([x, p], pg.hessian_vector_product(cost, x, p))


def solve(start):
    """SciPy's result, from Newton's method in a trust region."""
    objective, product = compile_derivatives()
    return minimize(objective, start, method="trust-ncg", jac=True, hessp=product, tol=1e-8)


def main():
    rng = np.random.default_rng(0)
    for n in [10, 100, 1000]:
        start = rng.uniform(-5, 10, n)
        first, last = zakharov(start).eval(), solve(start).fun
        print(f"In {n} dimensions, f falls from {first:.2e} to {last:.0e}.")


if __name__ == "__main__":
    main()
