import itertools

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import toposort
from probgraph.ppl.density.pointwise import log_likelihood_terms
from probgraph.ppl.spec.model_spec import bind
from tests.host import on_host

Y, COUNTS = np.array([-1.3, 0.2, 2.5, 0.9, 3.1]), np.array([0, 3, 1, 12, 40])
U, ORDER, N = np.array([0.3, -0.5, 1.1, 0.4, 2.0]), np.array([3, 0, 4, 1, 2]), 5
GRID = np.linspace(-30, 30, 60_001)[:, None]


def terms(m, with_blocks=True, **values):
    """The terms at one draw. It need hold only the latents that they read."""
    leaves = {bind(m, [m[name]])[0]: np.asarray(x) for name, x in values.items() if name in m}
    found = log_likelihood_terms(m, with_blocks=with_blocks)
    return on_host({name: x.node for name, x in found.items()}, leaves)


def log_area(logs, grid=GRID):
    return special.logsumexp(logs, 0) + np.log(grid[1] - grid[0])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 0, 3e-6)


@pytest.mark.parametrize("spelling", ["index", "design matrix"])
def test_only_rows_of_singleton_groups_are_integrated(spelling):
    m, group = pg.Model(), np.array([*np.arange(300) % 7, 7, 8])
    u = 2 * m.latent("z", dist.Normal(), shape=9)
    m.observe("y", dist.Normal(u[group] if spelling == "index" else np.eye(9)[group] @ u), group)
    exact = stats.norm.logpdf(group, 0, np.where(group < 7, 1, 5**0.5))
    assert_close(terms(m, z=np.zeros(9))["y"], exact)
    nodes = toposort([log_likelihood_terms(m)["y"].node])
    steps = [y for x in nodes for body in x.op.bodies for y in toposort(body.outputs)]
    assert 0 < max(x.size for x in steps if x.inputs and not x.type.parts) < 2 * len(group)


class TestLabels:
    def test_one_for_each_row_gives_the_terms_of_a_mixture(self):
        m, y = pg.Model(), np.array([*Y, np.nan])
        mu = m.latent("mu", dist.Normal(), shape=2)
        z = m.latent("z", dist.Categorical([0.3, 0.7]), shape=len(y))
        m.observe("y", dist.Normal(mu[z], pg.asarray([1, 1e-9])[z]), y)
        each = stats.norm.logpdf(Y[:, None], [0, 2.5], [1, 1e-9]) + np.log([0.3, 0.7])
        assert_close(terms(m, mu=[0, 2.5])["y"], special.logsumexp(each, 1))

    def test_one_that_a_row_rules_out_still_counts_without_that_row(self):
        m = pg.Model()
        m.observe("y", dist.Poisson(2 * m.latent("z", dist.Bernoulli(0.6), shape=N)), COUNTS)
        assert_close(
            terms(m)["y"], np.log(0.6 * stats.poisson.pmf(COUNTS, 2) + 0.4 * (COUNTS == 0))
        )

    def test_a_change_point_a_chain_and_groups_match_enumeration(self):
        m, group = pg.Model(), np.array([0, 0, 1, 2, 2])
        k = m.latent("k", dist.DiscreteUniform(0, 3))
        a = m.latent("a", dist.Bernoulli(0.2 + 0.2 * k))
        z = m.latent("z", dist.Bernoulli(0.3 + 0.4 * a), shape=3)
        m.observe("y", dist.Normal(2.0 * (pg.arange(N) > k) + z[group]), Y)
        m.observe("w", dist.GaussianRandomWalk(1.0 + a, N), U)
        joints, rows = [], []
        for k, a, *z in itertools.product(range(4), *[range(2)] * 4):
            y = stats.norm.logpdf(Y, 2.0 * (np.arange(N) > k) + np.array(z)[group])
            walks = [stats.norm.logpdf(np.diff(np.delete(U, i), prepend=0), 0,
                     (1 + a) * np.diff(np.delete(np.arange(1, 6), i), prepend=0) ** 0.5).sum()
                     for i in [[], *range(N)]]  # fmt: skip
            priors = stats.bernoulli.logpmf([a, *z], [0.2 + 0.2 * k] + [0.3 + 0.4 * a] * 3)
            joints.append(priors.sum() + y.sum() + walks[0])
            rows.append(joints[-1] - np.array([*y, *(walks[0] - np.array(walks[1:]))]))
        found = terms(m)
        assert_close(
            [*found["y"], *found["w"]], special.logsumexp(joints) - special.logsumexp(rows, 0)
        )

    def test_with_a_row_effect_both_are_taken_out(self):
        m = pg.Model()
        z = m.latent("z", dist.Bernoulli(0.3), shape=N)
        m.observe("y", dist.Normal(m.latent("u", dist.Normal(4.0 * z, 0.5)), 1), Y)
        each = stats.norm.pdf(Y[:, None], [0, 4], 1.25**0.5) @ [0.7, 0.3]
        assert_close(terms(m, u=U, z=COUNTS % 2)["y"], np.log(each))


def standard(m, shape=N):
    return m.latent("u", dist.Normal(), shape=shape)


SPELLINGS = {
    "centred": lambda m, s: m.latent("u", dist.Normal(1, s), shape=N),
    "non-centred": lambda m, s: m.deterministic("eta", 1 + s * standard(m)),
    "independent": lambda m, s: m.latent("u", dist.Independent(dist.Normal(np.ones(N), s), 1)),
    "looked up": lambda m, s: 1 + s * standard(m)[m.index("of", list("daebc"), into="unit")],
    "design matrix": lambda m, s: 1 + m.data("Z", np.eye(N)[ORDER]) @ (s * standard(m)),
    "log-normal": lambda m, s: pg.log(m.latent("u", dist.LogNormal(1, s), shape=N)),
    "diagonal": lambda m, s: m.latent("u", dist.MultivariateNormal(1, s**2 * np.eye(N))),
}


class TestRowEffects:
    @pytest.mark.parametrize("spelling", SPELLINGS)
    def test_every_spelling_is_integrated(self, spelling):
        m = pg.Model()
        eta = SPELLINGS[spelling](m, m.latent("s", dist.HalfNormal()))
        m.observe("y", dist.Poisson(pg.exp(eta)), COUNTS)
        logs = stats.norm.logpdf(GRID, 1, 3) + stats.poisson.logpmf(COUNTS, np.exp(GRID))
        assert_close(terms(m, s=3.0, u=np.abs(U))["y"], log_area(logs))

    @pytest.mark.parametrize("shape", [0.2, 5.0, 1e6])
    def test_gamma_rates_give_negative_binomials_for_any_count(self, shape):
        m, y = pg.Model(), np.array([0, 1, 50, 10**5, 10**9])
        mean = np.maximum(y, 1) * 1.001
        m.observe("y", dist.Poisson(m.latent("u", dist.Gamma(shape, shape / mean))), y)
        exact = stats.nbinom.logpmf(y, shape, shape / (shape + mean))
        np.testing.assert_allclose(terms(m, u=np.abs(U))["y"], exact, 0, 1e-5)

    def test_scales_may_be_far_apart(self):
        m, (s, noise) = pg.Model(), np.array([[1e-8, 1e-3, 1, 1e5, 30], [1, 0.05, 1e-7, 1, 1e4]])
        m.observe("y", dist.Normal(m.latent("u", dist.Normal(1, s)), noise), Y)
        assert_close(terms(m, u=U)["y"], stats.norm.logpdf(Y, 1, np.hypot(s, noise)))

    def test_a_spike_and_a_far_peak_are_both_found_from_either(self):
        m, y = pg.Model(), np.array([0.1, 4, 5, 6, 300])
        m.observe("y", dist.Normal(m.latent("u", dist.Cauchy(0, 1e-4), shape=N)), y)
        for start in y, 0 * y:
            assert_close(terms(m, u=start)["y"], np.log(special.voigt_profile(y, 1, 1e-4)))

    def test_a_narrow_peak_beyond_a_deep_valley_is_found(self):
        m, y = pg.Model(), np.abs(Y)
        m.observe("y", dist.Normal(pg.square(standard(m) + 0.1), 0.01), y)
        logs = stats.norm.logpdf(GRID) + stats.norm.logpdf(y, (GRID + 0.1) ** 2, 0.01)
        assert_close(terms(m, u=y**0.5)["y"], log_area(logs))

    def test_kinks_jumps_and_bounds(self):
        m, normal = pg.Model(), stats.norm
        m.observe("a", dist.Laplace(m.latent("u", dist.Laplace(), shape=N)), Y)
        v = m.latent("v", dist.Normal(), shape=N, support=dist.constraints.positive)
        m.observe("b", dist.Normal(v), Y)
        w = m.latent("w", dist.Normal(), shape=N)
        m.observe("c", dist.Uniform(w - 1, w + 1), Y)
        m.observe("d", dist.Binomial(40, m.latent("p", dist.Beta(0.7, 2), shape=N)), COUNTS)
        found = terms(m, u=U, v=np.abs(U), w=Y, p=np.full(N, 0.5))
        assert_close(found["a"], np.log((1 + np.abs(Y)) / 4) - np.abs(Y))
        assert_close(found["b"], stats.skewnorm.logpdf(Y, 1, 0, 2**0.5))
        np.testing.assert_allclose(
            np.exp(found["c"]), (normal.cdf(Y + 1) - normal.cdf(Y - 1)) / 2, 1e-4
        )
        assert_close(found["d"], stats.betabinom.logpmf(COUNTS, 40, 0.7, 2))

    def test_only_groups_of_one_row_are_integrated(self):
        m, group, y = pg.Model(), np.array([0, 0, 1, 2, 2, 3]), np.array([*Y[:4], np.nan, Y[4]])
        m.observe("y", dist.Normal(standard(m)[group]), y)
        assert_close(
            terms(m, with_blocks=False, u=U)["y"],
            stats.norm.logpdf(Y, [U[0], U[0], 0, 0, 0], np.sqrt([1, 1, 2, 2, 2])),
        )

    def test_whatever_else_reads_an_entry_counts_in_its_prior(self):
        m = pg.Model()
        u = standard(m)
        m.observe("y", dist.Normal(u), Y)
        m.observe("w", dist.Poisson(pg.exp(u)), COUNTS)
        m.factor("tilt", pg.sum(u))
        m.latent("child", dist.Normal(u, 2))
        prior = stats.norm.logpdf(GRID, 1) + stats.norm.logpdf(-U, GRID, 2)
        y, w = stats.norm.logpdf(Y, GRID), stats.poisson.logpmf(COUNTS, np.exp(GRID))
        found = terms(m, u=U, child=-U)
        assert_close(found["y"], log_area(prior + y + w) - log_area(prior + w))
        assert_close(found["w"], log_area(prior + y + w) - log_area(prior + y))

    def test_a_bound_that_it_sets_on_another_latent_is_kept(self):
        m = pg.Model()
        u = standard(m)
        m.latent("child", dist.Uniform(u, u + 100))
        m.observe("y", dist.Normal(u), Y)
        exact = stats.skewnorm.logpdf(Y, -1, 0, 2**0.5)
        np.testing.assert_allclose(terms(m, u=-np.abs(U), child=0 * U)["y"], exact, 0, 1e-4)

    @pytest.mark.parametrize("tie", ["factor", "mean", "flat", "reuse"])
    def test_entries_that_cannot_move_alone_keep_their_draws(self, tie):
        m = pg.Model()
        u = m.latent("u", dist.Flat() if tie == "flat" else dist.Normal(), shape=N)
        if tie == "factor":
            m.factor("smooth", -pg.square(pg.diff(u)))
        mean = {"mean": lambda u: u - u.mean(), "reuse": lambda u: u + u[ORDER]}.get(
            tie, lambda u: u
        )
        m.observe("y", dist.Normal(mean(u)), Y)
        assert_close(terms(m, with_blocks=False, u=U)["y"], stats.norm.logpdf(Y, mean(U)))

    @pytest.mark.parametrize("spelling", ["vector", "whitened", "transposed", "walk", "cumulative"])
    def test_a_gaussian_process_is_integrated_given_its_other_entries(self, spelling):
        m, t = pg.Model(), np.arange(1.0, N + 1)
        s, covariance = m.latent("s", dist.HalfNormal()), 4 * np.minimum(t[:, None], t)
        kernel, u = s**2 * covariance / 4, np.diff(U, prepend=0) / 2
        if spelling == "vector":
            f, u = m.latent("u", dist.MultivariateNormal(0, kernel)), U
        elif spelling == "walk":
            f, u = m.latent("u", dist.GaussianRandomWalk(s, N)), U
        elif spelling == "cumulative":
            f = pg.cumsum(s * standard(m))
        else:
            root, z = pg.linalg.cholesky(kernel), standard(m)
            f = root @ z if spelling == "whitened" else z @ root.T
        m.observe("y", dist.Poisson(pg.exp(1 + f)), COUNTS)
        precision = np.linalg.inv(covariance)
        variance = 1 / np.diag(precision)
        prior = stats.norm.logpdf(GRID, U - variance * (precision @ U), variance**0.5)
        exact = log_area(prior + stats.poisson.logpmf(COUNTS, np.exp(1 + GRID)))
        assert_close(terms(m, s=2.0, u=u)["y"], exact)

    def test_a_large_fixed_matrix_is_not_factored_at_each_draw(self):
        m, n = pg.Model(), 501
        z = m.latent("s", dist.HalfNormal()) * m.latent("z", dist.Normal(), shape=n)
        m.observe("y", dist.Normal(np.tri(n) @ z), np.zeros(n))
        nodes = toposort([log_likelihood_terms(m)["y"].node])
        assert all(x.is_constant for x in nodes if not x.type.parts and x.shape == (n, n))

    @pytest.mark.parametrize("spelling", ["vector", "whitened"])
    def test_under_normal_noise_all_of_a_gaussian_process_is_integrated(self, spelling):
        m, y = pg.Model(), np.array([0, 1, np.nan, 1, -1])
        kernel = np.exp(-(np.subtract.outer(range(N), range(N)) ** 2) / 4) + 1e-6 * np.eye(N)
        if spelling == "vector":
            f = m.latent("u", dist.MultivariateNormal(0, kernel))
        else:
            f = np.linalg.cholesky(kernel) @ standard(m)
        m.observe("y", dist.Normal(1 + 2 * f[ORDER], 0.1), y)
        seen = np.flatnonzero(~np.isnan(y))

        def marginal(rows):
            covariance = 4 * kernel[np.ix_(ORDER[rows], ORDER[rows])] + 0.01 * np.eye(len(rows))
            return stats.multivariate_normal.logpdf(y[rows] - 1, cov=covariance)

        exact = [marginal(seen) - marginal(seen[seen != i]) for i in seen]
        assert_close(terms(m, u=U)["y"], exact)

    def test_a_mean_with_a_kink_is_not_taken_for_linear(self):
        m, precision = pg.Model(), np.eye(N) + 1
        f = m.latent("u", dist.MultivariateNormal(0, precision_matrix=precision))
        m.observe("y", dist.Normal(pg.abs(f)), Y)
        prior = stats.norm.logpdf(GRID, U - precision @ U / 2, 0.5**0.5)
        assert_close(terms(m, u=U)["y"], log_area(prior + stats.norm.logpdf(Y, np.abs(GRID))))


@pytest.mark.parametrize(
    ("d", "shape", "expected"),
    [
        (dist.MultivariateNormal(0, np.eye(3)), (3,), (3,)),
        (dist.MultivariateNormal(0, np.eye(3)), (2, 3), (2, 3)),
        (dist.MultivariateNormal(0, np.eye(3)), (4, 3), (4,)),
        (dist.Independent(dist.Normal(np.zeros(3)), 1), (3,), (3,)),
        (dist.Independent(dist.Normal(np.zeros(3)), 1), (2, 3), (2,)),
        (dist.AR([0.0], steps=2, init_dist=dist.Normal()), (4, 3), (4, 3)),
    ],
)
def test_there_is_a_term_per_entry_except_in_a_table_of_vectors(d, shape, expected):
    m, y = pg.Model(), np.random.default_rng(0).normal(size=shape)
    m.observe("y", d, y)
    found = terms(m)["y"]
    assert found.shape == expected
    assert_close(found, stats.norm.logpdf(y).reshape(*expected, -1).sum(-1))
