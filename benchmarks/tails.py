"""Scores probgraph, NumPyro and PyMC against mpmath, in far tails and at extreme parameters.

    python -m benchmarks.tails [--libraries probgraph numpyro pymc] [--pymc-python PATH]

All run in float64. A library that has no log tail of its own gets log(cdf) or log1p(-cdf).
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

TOLERANCE = 1e-9


class Case(NamedTuple):
    """`exact` takes the mpmath module, whose working precision is 400 digits."""

    family: str
    parameters: dict[str, float]
    method: str
    value: float
    exact: Callable[[Any], Any]


def _negative_binomial(mp: Any, k: int, mean: float, phi: float) -> Any:
    p = mp.mpf(phi) / (mp.mpf(phi) + mean)
    return mp.log(mp.binomial(mp.mpf(phi) + k - 1, k)) + phi * mp.log(p) + k * mp.log(1 - p)


def _log_gamma(mp: Any, a: float, x: float) -> Any:
    return (mp.mpf(a) - 1) * mp.log(x) - x - mp.loggamma(a)


def _log_beta(mp: Any, a: float, b: float, x: float) -> Any:
    return (a - 1) * mp.log(x) + (b - 1) * mp.log(1 - mp.mpf(x)) - mp.log(mp.beta(a, b))


def _log_lower_beta(mp: Any, a: float, b: float, x: Any) -> Any:
    return mp.log(mp.betainc(a, b, 0, x, regularized=True))


def _log_upper_gamma(mp: Any, a: float, x: float) -> Any:
    return mp.log(mp.gammainc(a, x, mp.inf, regularized=True))


def _root(mp: Any, log_cdf: Callable[[Any], Any], q: float, start: float) -> Any:
    """The quantile, solved for in log |x|."""
    sign = math.copysign(1, start)
    u = mp.findroot(lambda u: log_cdf(sign * mp.exp(u)) - mp.log(q), mp.log(abs(start)), tol=1e-60)
    return sign * mp.exp(u)


def _log_t_cdf(mp: Any, df: float, x: Any) -> Any:
    return _log_lower_beta(mp, df / 2, 0.5, df / (df + mp.mpf(x) ** 2)) - mp.log(2)


_STANDARD = {"loc": 0.0, "scale": 1.0}

CASES = [
    Case("TruncatedNormal", {**_STANDARD, "low": 40.0, "high": 42.0}, "log_prob", 40.5,
         lambda mp: mp.log(mp.npdf(40.5) / (mp.ncdf(-40) - mp.ncdf(-42)))),
    Case("NegativeBinomial2", {"mean": 5.0, "concentration": 1e9}, "log_prob", 7,
         lambda mp: _negative_binomial(mp, 7, 5, 1e9)),
    Case("NegativeBinomial2", {"mean": 5.0, "concentration": 1e16}, "log_prob", 7,
         lambda mp: _negative_binomial(mp, 7, 5, 1e16)),
    Case("NegativeBinomial2", {"mean": 0.0, "concentration": 2.0}, "log_prob", 0, lambda mp: 0),
    Case("Poisson", {"rate": 0.0}, "log_prob", 0, lambda mp: 0),
    Case("Poisson", {"rate": 1e12}, "log_prob", 10**12, lambda mp: _log_gamma(mp, 1e12 + 1, 1e12)),
    Case("Binomial", {"total_count": 10**12, "probs": 0.5}, "log_prob", 5 * 10**11,
         lambda mp: mp.log(mp.binomial(10**12, 5 * 10**11)) - 10**12 * mp.log(2)),
    Case("BetaBinomial", {"concentration1": 1e12, "concentration0": 2e12, "total_count": 10},
         "log_prob", 3, lambda mp: mp.log(120 * mp.beta(1e12 + 3, 2e12 + 7) / mp.beta(1e12, 2e12))),
    Case("Gamma", {"concentration": 1e12, "rate": 1.0}, "log_prob", 1e12,
         lambda mp: _log_gamma(mp, 1e12, 1e12)),
    Case("Beta", {"concentration1": 1e12, "concentration0": 1e12}, "log_prob", 0.5,
         lambda mp: _log_beta(mp, 1e12, 1e12, 0.5)),
    Case("StudentT", {"df": 1e12, **_STANDARD}, "log_prob", 1.0,
         lambda mp: -(5e11 + 0.5) * mp.log1p(1 / mp.mpf(1e12)) - mp.log(1e6 * mp.beta(5e11, 0.5))),
    Case("VonMises", {"loc": 0.0, "concentration": 1e10}, "log_prob", 1e-5,
         lambda mp: 1e10 * mp.cos(1e-5) - mp.log(2 * mp.pi * mp.besseli(0, 1e10))),
    Case("Normal", _STANDARD, "log_cdf", -40.0, lambda mp: mp.log(mp.ncdf(-40))),
    Case("Normal", _STANDARD, "log_sf", 40.0, lambda mp: mp.log(mp.ncdf(-40))),
    Case("Cauchy", _STANDARD, "log_cdf", -1e18, lambda mp: mp.log(mp.acot(1e18) / mp.pi)),
    Case("StudentT", {"df": 4.0, **_STANDARD}, "log_cdf", -1e10,
         lambda mp: _log_t_cdf(mp, 4, 1e10)),
    Case("Logistic", _STANDARD, "log_cdf", -800.0, lambda mp: -mp.log1p(mp.exp(800))),
    Case("Gumbel", _STANDARD, "log_sf", 50.0, lambda mp: mp.log(-mp.expm1(-mp.exp(-50)))),
    Case("Weibull", {"scale": 1.0, "concentration": 3.0}, "log_cdf", 1e-20,
         lambda mp: mp.log(-mp.expm1(-mp.mpf(1e-20) ** 3))),
    Case("Gamma", {"concentration": 3.0, "rate": 1.0}, "log_sf", 2000.0,
         lambda mp: _log_upper_gamma(mp, 3, 2000)),
    Case("Gamma", {"concentration": 500.0, "rate": 1.0}, "log_cdf", 10.0,
         lambda mp: mp.log(mp.gammainc(500, 0, 10, regularized=True))),
    Case("Beta", {"concentration1": 400.0, "concentration0": 3.0}, "log_cdf", 0.01,
         lambda mp: _log_lower_beta(mp, 400, 3, 0.01)),
    Case("Poisson", {"rate": 900.0}, "log_cdf", 2, lambda mp: _log_upper_gamma(mp, 3, 900)),
    Case("Binomial", {"total_count": 1000, "probs": 0.5}, "log_sf", 990,
         lambda mp: _log_lower_beta(mp, 991, 10, 0.5)),
    Case("Normal", _STANDARD, "icdf", 1e-300,
         lambda mp: _root(mp, lambda x: mp.log(mp.ncdf(x)), 1e-300, -37)),
    Case("Cauchy", _STANDARD, "icdf", 1e-20, lambda mp: -mp.cot(mp.pi * 1e-20)),
    Case("StudentT", {"df": 4.0, **_STANDARD}, "icdf", 1e-40,
         lambda mp: _root(mp, lambda x: _log_t_cdf(mp, 4, x), 1e-40, -1e10)),
    Case("Gamma", {"concentration": 3.0, "rate": 1.0}, "icdf", 1e-100,
         lambda mp: _root(mp, lambda x: mp.log(mp.gammainc(3, 0, x) / 2), 1e-100, 1e-33)),
]  # fmt: skip


def with_probgraph(case: Case) -> float:
    from probgraph import distributions as dist

    return float(
        getattr(getattr(dist, case.family)(**case.parameters), case.method)(case.value).eval()
    )


def with_numpyro(case: Case) -> float:
    import jax
    import jax.numpy as jnp
    from numpyro import distributions as dist

    with jax.enable_x64():
        family, x = getattr(dist, case.family)(**case.parameters), jnp.asarray(case.value)
        if hasattr(family, case.method):
            return float(getattr(family, case.method)(x))
        if case.method == "log_sf" and case.family == "Normal":  # as a careful user would
            return float(family.log_cdf(-x))
        return float(
            jnp.log(family.cdf(x)) if case.method == "log_cdf" else jnp.log1p(-family.cdf(x))
        )


# PyMC's name for each of a family's parameters, in our order.
_PYMC = {
    "Beta": "alpha beta",
    "BetaBinomial": "alpha beta n",
    "Binomial": "n p",
    "Cauchy": "alpha beta",
    "Gamma": "alpha beta",
    "Gumbel": "mu beta",
    "Logistic": "mu s",
    "NegativeBinomial2": "mu alpha",
    "Normal": "mu sigma",
    "Poisson": "mu",
    "StudentT": "nu mu sigma",
    "TruncatedNormal": "mu sigma lower upper",
    "VonMises": "mu kappa",
    "Weibull": "beta alpha",
}


def with_pymc(case: Case) -> float:
    import numpy as np
    import pymc as pm
    import pytensor.tensor as pt

    # Arrays, since PyTensor would store a Python number such as 0.5 in float32.
    arguments = dict(zip(_PYMC[case.family].split(), map(np.asarray, case.parameters.values())))
    variable = getattr(pm, case.family.removesuffix("2")).dist(**arguments)
    method = {"log_prob": "logp", "log_cdf": "logcdf", "log_sf": "logccdf"}.get(case.method, "icdf")
    # A variable, so that PyTensor stabilises the graph rather than fold it.
    x = pt.scalar(dtype=np.asarray(case.value).dtype.name)
    return float(getattr(pm, method)(variable, x).eval({x: case.value}))


LIBRARIES = {"probgraph": with_probgraph, "numpyro": with_numpyro, "pymc": with_pymc}


def answers(library: str) -> list[float | str]:
    """The library's value for each case, or why it has none."""
    found: list[float | str] = []
    for case in CASES:
        try:
            found.append(LIBRARIES[library](case))
        except NotImplementedError:
            found.append("absent")
        except ValueError:
            found.append("refused")
        except ImportError as error:
            if error.name == library:
                raise
            found.append("needs an extra")
    return found


def exact_values() -> list[float]:
    import mpmath

    with mpmath.workdps(400):
        return [float(case.exact(mpmath)) for case in CASES]


def score(found: float | str, exact: float) -> tuple[bool, str]:
    """Whether an answer is right, and its relative error or what it was in place of a number."""
    if isinstance(found, str) or not math.isfinite(found):
        return False, f"**{found}**"
    error = abs(found - exact) / (abs(exact) or 1)
    text = f"{error:.0e}" if error else "0"
    return error <= TOLERANCE, text if error <= TOLERANCE else f"**{text}**"


def table(results: dict[str, list[float | str]]) -> str:
    exact = exact_values()
    scores = [
        [score(x, y) for x, y in zip(found, exact, strict=True)] for found in results.values()
    ]
    rows = [["Case", "Exact", *results], ["---"] * (2 + len(results))]
    for case, value, *cells in zip(CASES, exact, *scores):
        arguments = ", ".join(f"{x:g}" for x in case.parameters.values())
        call = f"`{case.family}({arguments}).{case.method}({case.value:g})`".replace("e+", "e")
        rows.append([call, f"{value:.7g}", *(text for _, text in cells)])
    totals = [f"{sum(right for right, _ in column)} of {len(CASES)}" for column in scores]
    rows.append([f"Within {TOLERANCE:g}", "", *totals])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument(
        "--pymc-python", help="the interpreter of another environment that has PyMC"
    )
    parser.add_argument("--answers", choices=LIBRARIES, help="print one library's values as JSON")
    options = parser.parse_args()
    if options.answers:
        print(json.dumps(answers(options.answers)))
        return
    results = {}
    for library in options.libraries:
        python = (library == "pymc" and options.pymc_python) or sys.executable
        command = [python, __file__, "--answers", library]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        results[library] = json.loads(output.splitlines()[-1])
    print(table(results))


if __name__ == "__main__":
    main()
