"""Each univariate family in mpmath, from its textbook formulas at high precision.

A function takes the value and then the parameters. It gives the log density, and the masses at or
below the value and above it. A mass of None is the complement of the other.
"""

from itertools import pairwise

import mpmath as mp
from mpmath import exp, expm1, log, log1p, loggamma, ncdf, pi, sqrt


def times_log(k, x):
    return k * log(x) if k else 0


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def log_choose(n, k):
    return loggamma(n + 1) - loggamma(k + 1) - loggamma(n - k + 1)


def area(log_density, start, end, step):
    """The mass from `start` to `end`, in panels that double from a width of `step`."""
    top, edges = log_density(start), [start]
    while edges[-1] != end and log_density(edges[-1]) > top - 90:
        edge = edges[-1] + step * 2 ** min(len(edges) - 1, 5)
        edges.append(min(edge, end) if step > 0 else max(edge, end))
    panels = pairwise(edges)
    return exp(top) * mp.fsum(
        abs(b - a) / 2 * weight * exp(log_density((a + b + (b - a) * point) / 2) - top)
        for a, b in panels
        for point, weight in LEGENDRE
    )


LEGENDRE = mp.calculus.quadrature.GaussLegendre(mp.mp).calc_nodes(4, 300)


def by_area(log_density, x, mode, spread):
    """Both masses of a bell-shaped density on the real line."""
    step = spread / (1 + abs(x - mode) / spread)
    if x < mode:
        return area(log_density, x, -mp.inf, -step), None
    return None, area(log_density, x, mp.inf, step)


def gamma_masses(a, x):
    if x == 0:
        return 0, 1
    if a > 5000:
        return by_area(lambda u: a * u - exp(u) - loggamma(a), log(x), log(a), 1 / sqrt(max(a, x)))
    if x < a:
        return mp.gammainc(a, 0, x, regularized=True), None
    return None, mp.gammainc(a, x, mp.inf, regularized=True)


def beta_masses(a, b, p, q):
    if p == 0 or q == 0:
        return p, q
    if min(a, b) > 500:
        total = log_beta(a, b)
        spread = sqrt(1 / a + 1 / b)
        return by_area(
            lambda u: a * u - (a + b) * log1p(exp(u)) - total, log(p / q), log(a / b), spread
        )
    if p > q:
        return beta_masses(b, a, q, p)[::-1]
    with mp.workdps(400):  # enough for the complement to hold every float
        lower = exp(a * log(p) + b * log1p(-p) - log(a) - log_beta(a, b))
        lower *= mp.hyp2f1(a + b, 1, a + 1, p, maxterms=10**6)
        return lower, 1 - lower


def normal(x, loc, scale):
    z = (x - loc) / scale
    return -(z**2) / 2 - log(scale * sqrt(2 * pi)), ncdf(z), ncdf(-z)


def cauchy(x, loc, scale):
    z = (x - loc) / scale
    return -log(pi * scale * (1 + z**2)), mp.atan2(1, -z) / pi, mp.atan2(1, z) / pi


def laplace(x, loc, scale):
    z = (x - loc) / scale
    return -abs(z) - log(2 * scale), *((exp(z) / 2, None) if z < 0 else (None, exp(-z) / 2))


def logistic(x, loc, scale):
    z = (x - loc) / scale
    return -z - 2 * log1p(exp(-z)) - log(scale), 1 / (1 + exp(-z)), 1 / (1 + exp(z))


def half_t(x, nu, sigma):
    square = (x / sigma) ** 2
    density = -(nu + 1) / 2 * log1p(square / nu) - log_beta(nu / 2, 0.5) - log(sigma * sqrt(nu) / 2)
    return density, *beta_masses(mp.mpf(0.5), nu / 2, square / (nu + square), nu / (nu + square))


def student_t(x, df, loc, scale):
    density, _, beyond = half_t(abs(x - loc), df, scale)
    return density - log(2), *((beyond / 2, None) if x < loc else (None, beyond / 2))


def skew_normal(x, mu, sigma, alpha):
    def density(z):
        return log(2 * mp.npdf(z) * ncdf(alpha * z))

    def below(z, alpha):
        """By Owen's T function, in the angle arctan(t), for z <= 0."""
        if alpha < 0:
            return 2 * ncdf(z) - below(z, -alpha)
        if abs(z) * max(alpha, 1) < 2:
            return (
                ncdf(z)
                - mp.quad(lambda t: exp(-(z**2) / 2 / mp.cos(t) ** 2), [0, mp.atan(alpha)]) / pi
            )
        step = 1 / (abs(z) * (1 + alpha**2))
        return area(lambda t: log(2 * mp.npdf(t) * ncdf(alpha * t)), z, -mp.inf, -step)

    z = (x - mu) / sigma
    masses = (below(z, alpha), None) if z < 0 else (None, below(-z, -alpha))
    return density(z) - log(sigma), *masses


def gen_extreme(x, mu, sigma, xi):
    z = (x - mu) / sigma
    t = -log1p(xi * z) / xi if xi else -z
    return (1 + xi) * t - exp(t) - log(sigma), exp(-exp(t)), -expm1(-exp(t))


def gumbel(x, loc, scale):
    return gen_extreme(x, loc, scale, 0)


def half_normal(x, scale):
    z = x / scale / sqrt(2)
    return normal(x, 0, scale)[0] + log(2), mp.erf(z), mp.erfc(z)


def half_cauchy(x, scale):
    return cauchy(x, 0, scale)[0] + log(2), 2 / pi * mp.atan2(x, scale), 2 / pi * mp.atan2(scale, x)


def log_normal(x, loc, scale):
    density, *masses = normal(log(x), loc, scale)
    return density - log(x), *masses


def exponential(x, rate):
    return log(rate) - rate * x, -expm1(-rate * x), exp(-rate * x)


def gamma(x, a, rate):
    return a * log(rate) + times_log(a - 1, x) - rate * x - loggamma(a), *gamma_masses(a, rate * x)


def chi2(x, df):
    return gamma(x, df / 2, mp.mpf(0.5))


def inverse_gamma(x, a, rate):
    density, lower, upper = gamma(1 / x, a, rate)
    return density - 2 * log(x), upper, lower


def weibull(x, scale, k):
    hazard = (x / scale) ** k
    return log(k * hazard / x) - hazard, -expm1(-hazard), exp(-hazard)


def pareto(x, scale, alpha):
    upper = (scale / x) ** alpha
    return log(alpha * upper / x), None, upper


def uniform(x, low, high):
    return -log(high - low), (x - low) / (high - low), (high - x) / (high - low)


def log_uniform(x, low, high):
    density, *masses = uniform(log(x), log(low), log(high))
    return density - log(x), *masses


def beta(x, a, b):
    density = times_log(a - 1, x) + (b - 1) * log1p(-x) - log_beta(a, b)
    return density, *beta_masses(a, b, x, 1 - x)


def kumaraswamy(x, a, b):
    rest = log1p(-(x**a))
    return log(a * b) + (a - 1) * log(x) + (b - 1) * rest, -expm1(b * rest), exp(b * rest)


def von_mises(x, loc, k):
    total = log(2 * pi * mp.besseli(0, k))

    def density(t):
        return k * mp.cos(t - loc) - total

    def arc(start, stop):
        turns = [loc + j * pi for j in range(-9, 10)]
        edges = [start, *(t for t in turns if start < t < stop), stop]
        pieces = [sorted(piece, key=density, reverse=True) for piece in pairwise(edges)]
        return sum(
            area(density, a, b, mp.sign(b - a) / (1 + sqrt(abs(k)) + abs(k * mp.sin(a - loc))))
            for a, b in pieces
        )

    end = mp.mpf(float(pi))  # the support ends at the float
    lower, upper = arc(-end, x), arc(x, end)
    return density(x), lower / (lower + upper), upper / (lower + upper)


def truncated_normal(x, loc, scale, low, high):
    def between(a, b):
        a, b = (a - loc) / scale, (b - loc) / scale
        return ncdf(-a) - ncdf(-b) if a > 0 else ncdf(b) - ncdf(a)

    total = between(low, high)
    return normal(x, loc, scale)[0] - log(total), between(low, x) / total, between(x, high) / total


def poisson(k, rate):
    return times_log(k, rate) - rate - loggamma(k + 1), *gamma_masses(k + 1, rate)[::-1]


def negative_binomial(k, mean, phi):
    p, q = phi / (phi + mean), mean / (phi + mean)
    mass = log_choose(k + phi - 1, k) + phi * log(p) + times_log(k, q)
    return mass, *beta_masses(phi, k + 1, p, q)


def geometric(k, p):
    log_upper = (k + 1) * log1p(-p)
    return log(p) + (k and k * log1p(-p)), -expm1(log_upper), exp(log_upper)


def binomial(k, n, p, q=None):
    q = 1 - p if q is None else q
    mass = log_choose(n, k) + times_log(k, p) + times_log(n - k, q)
    return mass, *((1, 0) if k == n else beta_masses(n - k, k + 1, q, p))


def binomial_logits(k, n, logits):
    with mp.workdps(500):
        return binomial(k, n, 1 / (1 + exp(-logits)), 1 / (1 + exp(logits)))


def bernoulli(k, p):
    return binomial(k, mp.mpf(1), p)


def bernoulli_logits(k, logits):
    return binomial_logits(k, mp.mpf(1), logits)


def discrete_uniform(k, low, high):
    count = high - low + 1
    return -log(count), (k - low + 1) / count, (high - k) / count


def by_sum(log_mass, k, low, high):
    """The masses on the side with fewer terms, summed with digits to spare for the other."""
    with mp.workdps(200):
        if k - low < high - k:
            lower = mp.fsum(exp(log_mass(j)) for j in range(int(low), int(k) + 1))
            return log_mass(k), lower, 1 - lower
        upper = mp.fsum(exp(log_mass(j)) for j in range(int(k) + 1, int(high) + 1))
        return log_mass(k), 1 - upper, upper


def beta_binomial(k, a, b, n):
    return by_sum(lambda j: log_choose(n, j) + log_beta(a + j, b + n - j) - log_beta(a, b), k, 0, n)


def hypergeometric(x, N, k, n):
    def log_mass(j):
        return log_choose(k, j) + log_choose(N - k, n - j) - log_choose(N, n)

    return by_sum(log_mass, x, max(0, n + k - N), min(k, n))


def asymmetric_laplace(x, loc, scale, kappa):
    z, share = (x - loc) / scale, kappa**2 / (1 + kappa**2)
    fall = z / kappa if z < 0 else -z * kappa
    masses = (share * exp(fall), None) if z < 0 else (None, (1 - share) * exp(fall))
    return fall - log(scale * (kappa + 1 / kappa)), *masses


def asymmetric_laplace_quantile(x, loc, scale, q):
    return asymmetric_laplace(x, loc, scale / sqrt(q * (1 - q)), sqrt(q / (1 - q)))


def rayleigh(x, scale):
    return weibull(x, scale * sqrt(2), 2)


def gompertz(x, c, rate):
    hazard = c * expm1(rate * x)
    return log(c * rate) + rate * x - hazard, -expm1(-hazard), exp(-hazard)


def beta_proportion(x, mean, total):
    return beta(x, mean * total, (1 - mean) * total)


def gamma_poisson(k, concentration, rate):
    return negative_binomial(k, concentration / rate, concentration)


def negative_binomial_probs(k, n, p):
    return negative_binomial(k, n * p / (1 - p), n)


def negative_binomial_logits(k, n, logit):
    return negative_binomial(k, n * exp(logit), n)
