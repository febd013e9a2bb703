"""One-line models of lme4's data sets, against hand-written ones and published values.

The deviances and estimates of maximum likelihood are those in the tests of MixedModels.jl.
"""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, sparse, stats

import probgraph as pg
from benchmarks.nuts.hard import data, with_probgraph
from probgraph import distributions as dist
from probgraph.models import glm
from tests.models.regression.cases import at, random_point

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("LME4" not in os.environ, reason="LME4 must name the folder of its tables"),
]
INSTEVAL = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"
VERBAGG = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)"


def table(name):
    return pd.read_csv(Path(os.environ["LME4"]) / f"{name}.csv")


def test_sleepstudy_has_the_known_deviance_and_coefficients():
    rows = table("sleepstudy")
    m = glm("Reaction ~ Days + (Days | Subject)", rows, priors={"Intercept": dist.Flat()})
    zero = dict.fromkeys(random_point(m), 0.0) | {"L_Subject": np.eye(2), "sd_Subject": 1.0}

    def column(**point):
        return at(m, zero | point, "Reaction_mean")[0]

    x = np.column_stack([column(Intercept=1), column(b_Days=1)])
    z = np.column_stack([column(z_Subject=unit) for unit in np.eye(36).reshape(36, 18, 2)])

    def profile(theta):
        u = z @ np.kron(np.eye(18), [[theta[0], 0], theta[1:]])
        root = np.linalg.cholesky(u @ u.T + np.eye(180))
        b, (squares,), *_ = np.linalg.lstsq(
            *(linalg.solve_triangular(root, a, lower=True) for a in (x, rows.Reaction))
        )
        return 2 * np.log(np.diag(root)).sum() + 180 * (1 + np.log(np.pi * squares / 90)), b

    deviance, b = profile(optimize.minimize(lambda theta: profile(theta)[0], [1, 0, 0.3]).x)
    np.testing.assert_allclose([deviance, *b], [1751.939, 251.405, 10.467], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "formula", "family", "sd"),
    [("InstEval", INSTEVAL, "normal", 1), ("VerbAgg", VERBAGG, "bernoulli", 2)],
    ids=["InstEval", "VerbAgg"],
)
def test_the_density_is_that_of_the_hand_written_model(name, formula, family, sd):
    priors = dict.fromkeys(["Intercept", "b"], dist.Normal(0, 5))
    priors |= dict.fromkeys(["sd", "sigma"][: 1 + (family == "normal")], dist.HalfNormal(sd))
    m = glm(formula, table(name), family, priors=priors)
    by_hand = getattr(with_probgraph, name.lower())(getattr(data, name.lower())())
    point = random_point(m)
    same = {name: x for name, x in point.items() if name in by_hand}
    same["b"] = np.hstack([point["Intercept"], *(point[x] for x in m if x.startswith("b_"))])
    assert m.log_density(point) == pytest.approx(by_hand.log_density(same), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "formula", "family", "start"),
    [
        ("sleepstudy", "Reaction ~ Days + (Days | Subject)", "normal", "Integrated out: .*38 eff"),
        ("sleepstudy", "Reaction ~ s(Days)", "normal", "Integrated out: latent 'z_s_Days'"),
        ("InstEval", INSTEVAL, "normal", "Integrated out: latent 'z_s'"),
        ("VerbAgg", VERBAGG, "bernoulli", "Whitened: .*346 effects"),
    ],
    ids=["slopes", "smooth", "InstEval", "VerbAgg"],
)
def test_the_effects_are_found_to_be_gaussian(name, formula, family, start):
    assert re.match(start, glm(formula, table(name), family).explain())


@pytest.mark.long
def test_insteval_has_the_known_deviance():
    """The effects are integrated out by Laplace's method, which is exact here."""
    rows, groups = table("InstEval"), ["s", "d", "dept"]
    codes, y, n = (
        [pd.factorize(rows[g], sort=True)[0] for g in groups],
        rows.y.to_numpy(),
        len(rows),
    )
    z = sparse.hstack([sparse.csr_array((np.ones(n), (np.arange(n), x))) for x in codes])
    design = sparse.hstack([z, np.column_stack([np.ones(n), rows.service])]).tocsr()
    sizes, gram = [x.max() + 1 for x in codes], design.T @ design

    def solve(theta):
        """The mode, and the log determinant for the effects, with students eliminated first."""
        scale, k = np.r_[np.repeat(theta, sizes), 1, 1], sizes[0]
        a = (gram * scale * scale[:, None]).tocsr() + sparse.diags(np.r_[np.ones(sum(sizes)), 0, 0])
        c, first, cross = scale * (design.T @ y), a.diagonal()[:k], a[k:, :k]
        root = np.linalg.cholesky((a[k:, k:] - (cross / first) @ cross.T).toarray())
        rest = linalg.cho_solve((root, True), c[k:] - cross @ (c[:k] / first))
        mode = np.r_[(c[:k] - cross.T @ rest) / first, rest]
        log_det = np.log(first).sum() + 2 * np.log(np.diag(root)[:-2]).sum()
        return log_det + n * np.log(y @ y - c @ mode), mode, log_det, (y @ y - c @ mode) / n

    found = optimize.minimize(
        lambda x: solve(x)[0],
        [0.3, 0.4, 0.05],
        method="COBYQA",
        options={"initial_tr_radius": 0.02, "final_tr_radius": 1e-4},
    )
    _, mode, log_det, variance = solve(found.x)
    *effects, (intercept, slope) = np.split(mode, np.cumsum(sizes))
    point = {"Intercept": intercept, "b_service": slope, "sigma": (sigma := np.sqrt(variance))}
    for g, theta, effect in zip(groups, found.x, effects):
        point |= {f"sd_{g}": theta * sigma, f"z_{g}": effect / sigma}
    (terms,) = at(glm(INSTEVAL, rows, priors={"Intercept": dist.Flat()}), point, "y")
    deviance = -2 * terms.sum() + np.sum(mode[:-2] ** 2) / variance + log_det
    assert deviance == pytest.approx(237721.769, abs=0.01)


@pytest.mark.long
def test_the_posterior_of_sleepstudy_has_the_known_coefficients():
    """The design is balanced, so their means do not depend on the scales."""
    m = glm("Reaction ~ Days + (Days | Subject)", table("sleepstudy"))
    found = pg.summary(pg.sample(m, seed=1, progress=False), var_names=["Intercept", "b_Days"])
    errors = (found["mean"] - [251.405, 10.467]) / (found["sd"] / np.sqrt(found["ess_bulk"]))
    assert (stats.norm.sf(abs(errors)) > 1e-4).all()
