"""Linear-Gaussian models in many spellings, against the closed form of their predictions.

Each is y = b g(t) + f(t) + noise, where g standardises t and f is a Gaussian process with a known
kernel. Given a draw of f at the fitted times, f at any others is normal, with known moments.
"""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import to_arviz
from probgraph.ppl.predictive.entries import UnknownError

N, DRAWS, RHO, NOISE = 8, 400, 0.7, 0.3
FITTED = np.arange(N)


def squared_exponential(t, xp=np):
    return xp.exp(-((t[:, None] - t) ** 2) / 4) + 1e-6 * xp.eye(t.shape[0])


KERNELS = {
    "rows": lambda t: np.eye(len(t)),
    "gp": squared_exponential,
    "walk": lambda t: np.minimum.outer(t, t) + 1.0,
    "ar": lambda t: (
        RHO ** abs(t[:, None] - t) * (1 - RHO ** (2 * np.minimum.outer(t, t) + 2)) / (1 - RHO**2)
    ),
}


def noise(m, t, dims):
    """A standard normal for each row, whose length is declared in the model's own way."""
    return m.latent("z", dist.Normal(), **({"dims": dims} if dims else {"shape": t.shape}))


def fixed(m):
    return m.latent("z", dist.Normal(), shape=N)


def scanned(z, rho):
    return pg.loop(lambda x, step: (rho * x + step,) * 2, 0.0, z)[1]


def by_time(z):
    return pg.loop(lambda x, i: (x + z[i],) * 2, 0.0, pg.arange(z.shape[0]))[1]


def from_first(m, t, dims):
    first, later = (
        m.latent("first", dist.Normal()),
        m.latent("later", dist.Normal(), shape=t.shape[0] - 1),
    )
    return first + pg.concatenate([pg.zeros(1), pg.cumsum(later)])


def centred(family):
    return lambda m, t, dims: m.latent("f_centred", family(t), dims=dims)


def with_plain_jitter(t):
    return pg.exp(-((t[:, None] - t) ** 2) / 4) + 1e-6 * np.eye(N)


SPELLINGS = {
    "rows whitened": noise,
    "rows fixed": lambda m, t, dims: fixed(m),
    "rows centred": centred(lambda t: dist.Normal(pg.zeros_like(t), 1)),
    "gp whitened": lambda m, t, dims: (
        pg.linalg.cholesky(squared_exponential(t, pg)) @ noise(m, t, dims)
    ),
    "gp fixed": lambda m, t, dims: pg.linalg.cholesky(with_plain_jitter(t)) @ fixed(m),
    "gp centred": centred(lambda t: dist.MultivariateNormal(0, squared_exponential(t, pg))),
    "gp plain": centred(lambda t: dist.MultivariateNormal(np.zeros(N), with_plain_jitter(t))),
    "gp factor": centred(
        lambda t: dist.MultivariateNormal(
            0, scale_tril=pg.linalg.cholesky(squared_exponential(t, pg))
        )
    ),
    "walk cumulative": lambda m, t, dims: pg.cumsum(noise(m, t, dims)),
    "walk fixed": lambda m, t, dims: pg.cumsum(fixed(m)),
    "walk scanned": lambda m, t, dims: scanned(noise(m, t, dims), 1),
    "walk indexed": lambda m, t, dims: by_time(noise(m, t, dims)),
    "walk matrix": lambda m, t, dims: pg.tril(pg.ones(t.shape * 2)) @ noise(m, t, dims),
    "walk intervals": lambda m, t, dims: pg.cumsum(
        pg.sqrt(pg.diff(t, prepend=-1)) * noise(m, t, dims)
    ),
    "walk first": from_first,
    "walk centred": centred(lambda t: dist.GaussianRandomWalk(1, t.shape[0])),
    "walk counted": centred(lambda t: dist.GaussianRandomWalk(1, N)),
    "walk derived": centred(
        lambda t: dist.Derived(lambda rng: pg.cumsum(rng.normal(size=t.shape)))
    ),
    "walk kernel": centred(lambda t: dist.MultivariateNormal(0, pg.minimum(t[:, None], t) + 1)),
    "ar scanned": lambda m, t, dims: scanned(noise(m, t, dims), RHO),
    "ar fixed": lambda m, t, dims: scanned(fixed(m), RHO),
    "ar centred": centred(lambda t: dist.AR([RHO], steps=t.shape[0] - 1, init_dist=dist.Normal())),
}

# With the mean and the scale that each uses.
TRENDS = [
    (lambda t: (t - t.mean()) / t.std(), FITTED.mean(), FITTED.std()),
    (lambda t: (t - t[0]) / t.max(), 0, N - 1),
    (lambda t: (t - t[-1]) / t.shape[0], N - 1, N),
    (lambda t: (t - pg.quantile(t, 0.5)) / (t[:2].sum() + 1), np.median(FITTED), 2),
]

ASKED = {
    "subset": [2, 5],
    "start": [0, 1, 2],
    "window": [6, 7, 8, 9],
    "permutation": [3, 7, 0, 5, 1, 6, 2, 4],
    "appended": range(N + 3),
    "later": [8, 9, 10],
    "one": [8],
    "shuffled": [10, 4, 8, 9],
    "skipping": [11],
    "as many": range(N, 2 * N),
    "between": [2.5, 9, 0.5],
}


def labelled(style, times):
    """The column t, the name of its dimension, and any coords that say what its rows are."""
    times = np.asarray(times)
    t, months = times.astype(float), pd.date_range("2020-01-01", periods=20, freq="MS")
    months = months[times.astype(int)] + pd.to_timedelta(28 * (t % 1), "D")
    return {
        "plain": (t, None, None),
        "numbered": (t, "row", None),
        "table": (pd.Series(t, times), "row", None),
        "years": (t, "row", {"row": 1990 + times}),
        "months": (pd.Series(t, months), "row", None),
    }[style]


def fit_of(spelling, style, trend, rng):
    t, dims, coords = labelled(style, FITTED)
    m = pg.Model(coords)
    t = m.data("t", t, dims=dims)
    mean = m.latent("b", dist.Normal()) * trend(t) + SPELLINGS[spelling](m, t, dims)
    m.observe("y", dist.Normal(mean, NOISE), np.zeros(N), dims=dims)
    # Draws that are far from the prior's, so that no draw from that can pass for them.
    z, b = 3 + rng.normal(size=(1, DRAWS, N)), 5 + rng.normal(size=(1, DRAWS))
    f = z @ np.linalg.cholesky(KERNELS[spelling.split()[0]](FITTED)).T
    draws = {"b": b, "z": z, "f_centred": f, "first": z[..., 0], "later": z[..., 1:]}
    return (
        m,
        to_arviz({"posterior": {name: draws[name] for name in draws if name in m}}),
        b[0],
        f[0],
    )


def check(spelling, style, request, seed):
    """Whether the prediction is right. It raises if it is wrong, and is False if it is refused."""
    rng, asked, process = np.random.default_rng(seed), np.array(ASKED[request]), spelling.split()[0]
    trend, centre, scale = TRENDS[seed % len(TRENDS)]
    m, fit, b, f = fit_of(spelling, style, trend, rng)
    t, _, coords = labelled(style, asked)
    try:
        new = pg.sample_predictive(m, fit, data={"t": t}, coords=coords, var_names="y", seed=seed)
    except UnknownError:
        return False
    y = new["posterior_predictive"]["y"].to_numpy()[0]
    assert y.shape == (DRAWS, len(asked))
    is_known = style not in ("plain", "numbered") or request in ("start", "appended")
    times = asked if process != "rows" or is_known else N + np.arange(len(asked))
    every = np.concatenate([FITTED, np.setdiff1d(times, FITTED)])
    k, places = KERNELS[process](every), pd.Index(every).get_indexer(times)
    weights = np.linalg.solve(k[:N, :N], k[:N, places])
    covariance = k[np.ix_(places, places)] - k[places, :N] @ weights + NOISE**2 * np.eye(len(asked))
    residual = y - np.outer(b, (asked - centre) / scale) - f @ weights
    white = np.linalg.solve(np.linalg.cholesky(covariance), residual.T)
    assert np.abs(white.mean(1)).max() < 5 / np.sqrt(DRAWS)
    assert np.abs(np.cov(white) - np.eye(len(asked))).max() < 5 * np.sqrt(2 / DRAWS)
    assert stats.kstest(white.ravel(), stats.norm.cdf).pvalue > 1e-6
    return True


STYLES = ["plain", "numbered", "table", "years", "months"]
# Row numbers cannot say that a step lies between two others.
CASES = [x for x in itertools.product(SPELLINGS, STYLES, ASKED) if x[1:] != ("table", "between")]
ORDER = np.random.default_rng(0).permutation(len(CASES))


def tier(rank):
    return () if rank < 5 else pytest.mark.slow(optimised=False) if rank < 50 else pytest.mark.long


@pytest.mark.parametrize(
    "seed",
    [pytest.param(int(i), id="-".join(CASES[i]), marks=tier(k)) for k, i in enumerate(ORDER)],
)
def test_a_prediction_is_the_closed_form(seed):
    spelling, style, request = CASES[seed]
    has_order = spelling.split()[0] in ("walk", "ar")
    may_be_a_predictor = request == "skipping" and style in ("plain", "numbered")
    assert check(*CASES[seed], seed) or (has_order and (request == "between" or may_be_a_predictor))
