"""The one table of univariate distributions.

`bulk` holds parameters that SciPy handles well. `far` holds (value, *parameters) in far tails and
at extreme parameters, and `double` more of them that float32 cannot express.
"""

from collections.abc import Callable
from math import exp, inf, pi
from typing import NamedTuple

from scipy import special, stats

from probgraph import distributions as dist
from tests.distributions import references as exact


class Row(NamedTuple):
    family: type
    names: str
    scipy: Callable
    exact: Callable
    bulk: list
    far: list
    double: list

    def build(self, *values):
        return self.family(**dict(zip(self.names.split(), values, strict=True)))

    @property
    def id(self):
        return self.family.__name__ + "-logits" * ("logits" in self.names)


def _truncnorm(loc, scale, low, high):
    return stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)


def _kumaraswamy(a, b):
    class Root(stats.rv_continuous):
        def _pdf(self, x):
            return stats.beta.pdf(x**a, 1, b) * a * x ** (a - 1)

        def _cdf(self, x):
            return stats.beta.cdf(x**a, 1, b)

        def _ppf(self, q):
            return stats.beta.ppf(q, 1, b) ** (1 / a)

        def _munp(self, n):
            return b * special.beta(1 + n / a, b)

    return Root(a=0, b=1)()


def _half_t(nu, sigma):
    class Folded(stats.rv_continuous):
        def _pdf(self, x):
            return 2 * stats.t.pdf(x, nu)

        def _cdf(self, x):
            return stats.f.cdf(x**2, 1, nu)

        def _ppf(self, q):
            return stats.f.ppf(q, 1, nu) ** 0.5

        def _munp(self, n):
            return (
                nu ** (n / 2) * special.beta((n + 1) / 2, (nu - n) / 2) / special.beta(0.5, nu / 2)
            )

    return Folded(a=0)(scale=sigma)


def _von_mises(loc, kappa):
    centred = stats.vonmises(kappa, loc)

    class FromMinusPi(stats.rv_continuous):
        def _pdf(self, x):
            return centred.pdf(x)

        def _cdf(self, x):
            return centred.cdf(x) - centred.cdf(-pi)

        def _stats(self):
            return loc, 1 - special.i1e(kappa) / special.i0e(kappa), None, None

    return FromMinusPi(a=-pi, b=pi)()


def _quantile_laplace(loc, scale, q):
    return stats.laplace_asymmetric((q / (1 - q)) ** 0.5, loc, scale / (q * (1 - q)) ** 0.5)


SHIFTED = [(0, 1), (-1.5, 0.3)]

# fmt: off
TABLE = [
    Row(dist.Normal, "loc scale", stats.norm, exact.normal, SHIFTED,
        far=[(-40, 0, 1), (9, 1, 1), (0, 0, 2), (1e8, 0, 1), (-11, 0, 1)],
        double=[(-37, 0, 1), (1e100, 0, 1)]),
    Row(dist.Cauchy, "loc scale", stats.cauchy, exact.cauchy, SHIFTED,
        far=[(-1e18, 0, 1), (1e30, 0, 2), (1, 1, 2), (1e-5, 0, 1)],
        double=[(1e200, 0, 1)]),
    Row(dist.Laplace, "loc scale", stats.laplace, exact.laplace, SHIFTED,
        far=[(-800, 0, 1), (50, 1, 1), (1e-5, 0, 1)],
        double=[(690, 0, 1)]),
    Row(dist.AsymmetricLaplace, "loc scale asymmetry",
        lambda m, s, k: stats.laplace_asymmetric(k, m, s), exact.asymmetric_laplace,
        [(0, 1, 2), (-1.5, 0.3, 0.4)],
        far=[(-800, 0, 1, 2), (50, 1, 1, 3), (1e-5, 0, 1, 1e-6), (-1e-5, 0, 1, 1e6),
            (1e-9, 0, 1, 1e6)],
        double=[(1e30, 0, 1, 1e-40), (-1e-30, 0, 1, 1e-30)]),
    Row(dist.AsymmetricLaplaceQuantile, "loc scale quantile", _quantile_laplace,
        exact.asymmetric_laplace_quantile, [(0, 1, 0.9), (-1.5, 0.3, 0.25)],
        far=[(-800, 0, 1, 0.1), (50, 1, 1, 0.7), (3, 0, 1, 1e-12)],
        double=[(-2, 0, 1, 1 - 1e-12)]),
    Row(dist.Logistic, "loc scale", stats.logistic, exact.logistic, SHIFTED,
        far=[(-800, 0, 1), (50, 1, 1), (0, 0, 1)],
        double=[(690, 0, 1)]),
    Row(dist.StudentT, "df loc scale", stats.t, exact.student_t,
        [(4, 0, 1), (2.5, -1, 3), (40, 1, 1)],
        far=[(-1e10, 4, 0, 1), (0, 3, 0, 1), (1e-5, 3, 0, 1), (2e-3, 3, 0, 1), (8, 1e6, 0, 1),
            (-1, 1e12, 0, 1), (1e8, 0.01, 0, 1), (1.8, 1e9, 0, 1)],
        double=[(1e200, 1.2, 0, 1), (-30, 1e16, 0, 1), (3, 1e-8, 0, 1)]),
    Row(dist.SkewNormal, "mu sigma alpha", lambda m, s, a: stats.skewnorm(a, m, s),
        exact.skew_normal, [(0, 1, 3), (1, 2, -0.7)],
        far=[(-3, 0, 1, 10), (9, 0, 1, 10), (0, 0, 1, 2), (-1, 0, 1, 0), (1e-4, 0, 1, 1e4),
            (40, 0, 1, -2), (-9, 0, 1, -0.01)],
        double=[(-1e-7, 0, 1, 1e8), (30, 0, 1, 0.5)]),
    Row(dist.Gumbel, "loc scale", stats.gumbel_r, exact.gumbel, SHIFTED,
        far=[(-4, 0, 1), (50, 0, 1), (800, 0, 1), (-30, 0, 1)],
        double=[(-6.5, 0, 1)]),
    Row(dist.GenExtreme, "mu sigma xi", lambda m, s, xi: stats.genextreme(-xi, m, s),
        exact.gen_extreme, [(0, 1, 0.3), (1, 2, -0.4), (0, 1, 0), (0, 1, 0.07)],
        far=[(1e12, 0, 1, 0.5), (3, 0, 1, 1e-12), (-3, 0, 1, 0), (-1.5, 0, 1, 0.5),
            (1.999, 0, 1, -0.5)],
        double=[(1e100, 0, 1, 2), (600, 0, 1, -1e-9)]),
    Row(dist.HalfNormal, "scale", lambda s: stats.halfnorm(0, s), exact.half_normal, [(1,), (3,)],
        far=[(1e-20, 1), (40, 1), (20, 2), (0, 2)],
        double=[(1e-200, 1)]),
    Row(dist.HalfCauchy, "scale", lambda s: stats.halfcauchy(0, s), exact.half_cauchy, [(1,), (3,)],
        far=[(1e-20, 1), (1e25, 2), (0, 2)],
        double=[(1e200, 1)]),
    Row(dist.HalfStudentT, "nu sigma", _half_t, exact.half_t, [(4, 1), (2.5, 3)],
        far=[(1e-20, 3, 1), (1e10, 3, 2), (7, 1e8, 1), (0, 3, 1)],
        double=[(1e-200, 3, 1), (1e180, 0.5, 1)]),
    Row(dist.LogNormal, "loc scale", lambda m, s: stats.lognorm(s, 0, exp(m)), exact.log_normal,
        SHIFTED,
        far=[(1e-30, 0, 1), (1e5, 0, 1), (1e20, 3, 30)],
        double=[(1e-300, 0, 20), (1.00001, 0, 1e-6)]),
    Row(dist.Exponential, "rate", lambda r: stats.expon(0, 1 / r), exact.exponential,
        [(1,), (0.2,)],
        far=[(1e-30, 2), (1e4, 1), (50, 1), (0, 3)],
        double=[(1e-200, 1e-200), (690, 1)]),
    Row(dist.Gamma, "concentration rate", lambda a, r: stats.gamma(a, 0, 1 / r), exact.gamma,
        [(2.5, 1), (0.6, 3), (3000, 10)],
        far=[(1e-20, 3, 1), (2000, 3, 1), (60, 1, 1), (0.5, 1e-8, 1), (1e-30, 1e-3, 1),
            (1.001e6, 1e6, 1), (900, 1001, 1), (5000, 1500, 1), (1, 2000, 1), (999, 999, 1),
            (1.02, 0.04, 1)],
        double=[(1e12 - 3e6, 1e12, 1), (1e16 + 2e9, 1e16, 1), (1e-200, 0.5, 1e-200),
            (3, 1e-30, 1)]),
    Row(dist.Chi2, "df", stats.chi2, exact.chi2, [(1,), (7,)],
        far=[(1e-20, 1), (3000, 4), (1.01e6, 1e6)],
        double=[(1e12 + 1e7, 1e12)]),
    Row(dist.InverseGamma, "concentration rate", lambda a, r: stats.invgamma(a, 0, r),
        exact.inverse_gamma, [(3.5, 1), (8, 20)],
        far=[(1e-3, 2, 1), (1e20, 1.5, 1), (1, 1e6, 1.002e6), (2, 1e-3, 1e-3)],
        double=[(1, 1e12, 1e12 + 4e6)]),
    Row(dist.Weibull, "scale concentration", lambda s, k: stats.weibull_min(k, 0, s), exact.weibull,
        [(1, 0.7), (3, 2), (1, 30)],
        far=[(1e-20, 1, 3), (100, 2, 2), (1e30, 1, 0.01), (2.999, 3, 1e4)],
        double=[(1e-200, 1, 5), (3 + 1e-9, 3, 1e9)]),
    Row(dist.Rayleigh, "scale", lambda s: stats.rayleigh(0, s), exact.rayleigh, [(1,), (3,)],
        far=[(1e-20, 1), (100, 2), (1e-25, 1e-26), (2, 2)],
        double=[(1e-200, 1), (3e200, 1e200)]),
    Row(dist.Gompertz, "concentration rate", lambda c, r: stats.gompertz(c, 0, 1 / r),
        exact.gompertz, [(1, 1), (1e-3, 0.1), (30, 2)],
        far=[(1e-20, 2, 1), (30, 1, 1), (120, 1e-4, 0.09), (2, 1e9, 1e-9), (70, 1e-30, 1)],
        double=[(1e-200, 1e-50, 3), (600, 1e-260, 1)]),
    Row(dist.Pareto, "scale alpha", lambda s, a: stats.pareto(a, 0, s), exact.pareto,
        [(1, 3), (0.2, 8)],
        far=[(1e30, 1, 1.1), (3.00001, 3, 2), (5, 3, 1e-10)],
        double=[(3 + 1e-13, 3, 2), (1e300, 1e-100, 0.5)]),
    Row(dist.Uniform, "low high", lambda a, b: stats.uniform(a, b - a), exact.uniform,
        [(0, 1), (-3, 2)],
        far=[(1e-30, 0, 1), (-1e-30, -1, 0), (5, -1e20, 1e20)],
        double=[]),
    Row(dist.LogUniform, "low high", stats.loguniform, exact.log_uniform, [(1, 10), (2, 2.2)],
        far=[(1, 1e-30, 1e30), (3.00001, 3, 7), (6.99999, 3, 7)],
        double=[(3 + 1e-12, 3, 3 + 4e-12), (5, 1e-300, 1e300)]),
    Row(dist.Beta, "concentration1 concentration0", stats.beta, exact.beta,
        [(2, 3), (0.7, 0.8), (2000, 5000)],
        far=[(1e-20, 3, 2), (0.9999, 2, 50), (0.3, 1e-6, 2), (0.9, 3, 1e-6), (0.502, 1e6, 1e6),
            (1e-5, 2, 1e6), (0.01, 2000, 3000), (0.4, 1e-5, 1e-7), (0.3, 0.04, 0.5)],
        double=[(0.25 + 2**-20, 1e12, 3e12), (1e-200, 0.5, 0.5), (1 - 1e-15, 1e14, 3),
            (2e-9, 2000, 1e12)]),
    Row(dist.BetaProportion, "mean concentration", lambda m, c: stats.beta(m * c, (1 - m) * c),
        exact.beta_proportion, [(0.3, 8), (0.5, 1.5)],
        far=[(1e-20, 0.6, 5), (0.9, 1e-6, 40), (0.502, 0.5, 2e6)],
        double=[(1e-200, 0.5, 1)]),
    Row(dist.Kumaraswamy, "concentration1 concentration0", _kumaraswamy, exact.kumaraswamy,
        [(2, 3), (0.8, 1.5)],
        far=[(1e-20, 3, 2), (0.99999, 2, 5), (1e-4, 2, 1e9), (0.5, 1e-6, 2)],
        double=[(1e-200, 5, 2), (1 - 1e-15, 3, 3)]),
    Row(dist.VonMises, "loc concentration", _von_mises, exact.von_mises,
        [(0, 2), (2.5, 8), (-1, 0.1)],
        far=[(-3, 0, 30), (2, 0, 500), (0.01, 0, 1e5), (0, 0, 3), (1, 0.5, 0), (-3, 3, 70),
            (0, 10, 2), (-1, 1, 1e7)],
        double=[(-3e-6, 0, 1e12), (-pi + 1e-9, 1, 2)]),
    Row(dist.TruncatedNormal, "loc scale low high", _truncnorm, exact.truncated_normal,
        [(0, 1, -1, 2), (1, 2, 3, inf), (0, 1, -inf, 0.5)],
        far=[(40.5, 0, 1, 40, 42), (-1000.01, 0, 1, -inf, -1000), (1e-20, 1, 1, 0, inf),
            (5.0001, 0, 1, 5, 5.0003), (-9, 0, 1, -inf, inf), (0, 0, 1, -1, 1),
            (0.5, 0, 1e10, 0, 2), (0.02, 0, 1, 0, 0.04)],
        double=[(1e6 + 1e-5, 0, 1, 1e6, inf), (30, 0, 1, -1, inf),
            (1 + 1e-12, 0, 1, 1, 1 + 3e-12)]),
    Row(dist.Poisson, "rate", stats.poisson, exact.poisson, [(0.7,), (30,), (5000,)],
        far=[(0, 0), (3, 0), (1000, 1), (2, 900), (1, 1e-15), (1e7 + 5000, 1e7)],
        double=[(1e15 - 1e8, 1e15), (0, 1e-200)]),
    Row(dist.NegativeBinomial2, "mean concentration", lambda m, c: stats.nbinom(c, c / (c + m)),
        exact.negative_binomial, [(5, 2), (300, 0.5)],
        far=[(0, 0, 2), (2, 0, 2), (7, 5, 1e6), (7, 5, 1e9), (7, 5, 1e16), (3, 5, 1e-8),
            (1000, 5, 2), (1e7, 2e7, 3), (1e6, 1.003e6, 1e6)],
        double=[(1e12, 1e12 + 3e6, 1e13), (1e15, 1e14, 0.5)]),
    Row(dist.GammaPoisson, "concentration rate", lambda c, r: stats.nbinom(c, r / (1 + r)),
        exact.gamma_poisson, [(2, 0.4), (0.5, 0.01)],
        far=[(7, 5e9, 1e9), (1000, 2, 0.4)],
        double=[(1e15, 0.5, 1e-14)]),
    Row(dist.NegativeBinomial, "total_count probs", lambda n, p: stats.nbinom(n, 1 - p),
        exact.negative_binomial_probs, [(2.5, 0.7), (40, 0.1)],
        far=[(0, 2, 0), (3, 2, 1e-12), (1000, 2, 0.3)],
        double=[(1e12, 3, 1 - 1e-12)]),
    Row(dist.NegativeBinomial, "total_count logits",
        lambda n, x: stats.nbinom(n, special.expit(-x)), exact.negative_binomial_logits,
        [(2.5, 1), (40, -2)],
        far=[(3, 2, -50), (3, 2, 50)],
        double=[(1e15, 3, 33)]),
    Row(dist.Geometric, "probs", lambda p: stats.geom(p, -1), exact.geometric, [(0.3,), (0.002,)],
        far=[(0, 1), (5, 1e-20), (1e4, 0.5), (2, 0.99999)],
        double=[(1e15, 1e-14)]),
    Row(dist.Bernoulli, "probs", stats.bernoulli, exact.bernoulli, [(0.3,), (0.9,)],
        far=[(0, 0), (1, 1), (0, 1e-30), (1, 1e-30)],
        double=[]),
    Row(dist.Bernoulli, "logits", lambda x: stats.bernoulli(special.expit(x)),
        exact.bernoulli_logits, [(0.3,), (-2,)],
        far=[(0, 800), (0, -50), (1, -800), (0, 0)],
        double=[]),
    Row(dist.Binomial, "total_count probs", stats.binom, exact.binomial, [(10, 0.3), (5000, 0.9)],
        far=[(0, 10, 0), (10, 10, 1), (3, 10, 0), (0, 0, 0.3), (1, 1e7, 1e-20), (990, 1000, 0.5),
            (502000, 1e6, 0.5)],
        double=[(5e14 + 1e8, 1e15, 0.5), (3, 1e15, 1e-14)]),
    Row(dist.Binomial, "total_count logits", lambda n, x: stats.binom(n, special.expit(x)),
        exact.binomial_logits, [(10, 0.3), (200, -3)],
        far=[(3, 10, 800), (9, 10, 50), (3, 10, -60), (4, 10, 0)],
        double=[(1e15 - 3, 1e15, 33)]),
    Row(dist.DiscreteUniform, "low high", lambda a, b: stats.randint(a, b + 1),
        exact.discrete_uniform, [(0, 5), (-70, -3)],
        far=[(0, 0, 1e7), (3, 3, 3)],
        double=[(1e15 - 1, -1e15, 1e15)]),
    Row(dist.BetaBinomial, "concentration1 concentration0 total_count",
        lambda a, b, n: stats.betabinom(n, a, b), exact.beta_binomial, [(2, 3, 10), (0.4, 0.6, 50)],
        far=[(3, 1e15, 2e15, 10), (0, 1e-10, 1, 10), (95, 2, 300, 100), (2, 5, 3, 1e5),
            (5, 1e-6, 1e-6, 10), (0, 2, 3, 0)],
        double=[(3, 2, 1e12, 1e12)]),
    Row(dist.HyperGeometric, "N k n", stats.hypergeom, exact.hypergeometric,
        [(20, 7, 12), (500, 450, 100)],
        far=[(1, 1000, 500, 100), (98, 1000, 300, 100), (3, 1e7, 1e6, 50), (0, 0, 0, 0),
            (4, 9, 4, 9)],
        double=[(3, 1e15, 1e14, 50), (2, 1e12, 1e6, 1e7)]),
]
# fmt: on
