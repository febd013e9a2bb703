"""Models from formulas against SciPy's densities and design matrices written by hand."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import interpolate, special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.models import glm
from probgraph.models.regression import smooths, tables
from probgraph.models.regression.design import Design
from probgraph.models.regression.syntax import parse, terms_of
from tests.models.regression.cases import TABLE as T
from tests.models.regression.cases import at, random_point

expit, exp = special.expit, np.exp
CODES = np.arange(len(T)) % 4 - 1


def ordinal(cdf):
    def log_mass(eta, p):
        edges, code = np.r_[-np.inf, p["cutpoints"], np.inf], np.searchsorted([1, 2, 4, 5], T.stars)
        return np.log(cdf(edges[code + 1] - eta) - cdf(edges[code] - eta))

    return log_mass


def censored(law, codes):
    inside = np.log(law.cdf(T.time + 1) - law.cdf(T.time))
    return np.choose(codes + 1, [law.logcdf(T.time), law.logpdf(T.time), law.logsf(T.time), inside])


LIKELIHOODS = {
    "y normal": lambda eta, p: stats.norm.logpdf(T.y, eta, p["sigma"]),
    "log(time) student": lambda eta, p: stats.t.logpdf(np.log(T.time), p["nu"], eta, p["sigma"]),
    "flag bernoulli": lambda eta, p: stats.bernoulli.logpmf(T.flag, expit(eta)),
    "h['u'] bernoulli probit": lambda eta, p: stats.bernoulli.logpmf(T.h == "u", special.ndtr(eta)),
    "k|trials(n) binomial cloglog": lambda eta, p: stats.binom.logpmf(T.k, T.n, 1 - exp(-exp(eta))),
    "cbind(k,n-k) binomial": lambda eta, p: stats.binom.logpmf(T.k, T.n, expit(eta)),
    "cbind(k,n) binomial": lambda eta, p: stats.binom.logpmf(T.k, T.k + T.n, expit(eta)),
    "k poisson": lambda eta, p: stats.poisson.logpmf(T.k, exp(eta)),
    "k negative_binomial": lambda eta, p: stats.nbinom.logpmf(
        T.k, p["shape"], p["shape"] / (p["shape"] + exp(eta))
    ),
    "time gamma": lambda eta, p: stats.gamma.logpdf(T.time, p["shape"], 0, exp(eta) / p["shape"]),
    "share beta": lambda eta, p: stats.beta.logpdf(
        T.share, expit(eta) * p["phi"], expit(-eta) * p["phi"]
    ),
    "stars ordinal": ordinal(expit),
    "stars ordinal probit": ordinal(special.ndtr),
    "Surv(time,done) weibull": lambda eta, p: censored(
        stats.weibull_min(p["shape"], 0, exp(eta)), 1 - T.flag.to_numpy()
    ),
    "time|cens(code,time+1) lognormal": lambda eta, p: censored(
        stats.lognorm(p["sigma"], 0, exp(eta)), CODES
    ),
}


@pytest.mark.quick_for("y normal", "bernoulli probit", "stars ordinal probit", "weibull")
@pytest.mark.parametrize("case", LIKELIHOODS)
def test_each_family_has_its_likelihood(case):
    left, family, link = [*case.split(), None][:3]
    m = glm(
        f"{left} ~ x + offset(t / 10)", T.assign(code=CODES, done=T.flag == 1), family, link=link
    )
    p, name = random_point(m), next(x for x in m if x.endswith("_link")).removesuffix("_link")
    first = "cutpoints" if family == "ordinal" else "Intercept"
    found, link_scale, p[first] = at(m, p, name, f"{name}_link", first)
    eta = p.get("Intercept", 0) + p["b_x"] * T.x + T.t / 10
    np.testing.assert_allclose(link_scale, eta, atol=1e-12)
    np.testing.assert_allclose(found, LIKELIHOODS[case](eta, p), rtol=1e-8)


def columns(formula, table=T):
    design = Design(table)
    blocks = design.blocks(terms_of(parse(formula)[1]))
    titles = [title for x in blocks for title in x.titles]
    return pd.DataFrame(np.hstack([design.value(x.node) for x in blocks]), columns=titles)


def test_factors_have_treatment_contrasts():
    found = columns("C(f, ref='b') * x + C(g)")
    assert " ".join(found) == "f[a] f[c] x g[20] g[30] g[40] f:x[a] f:x[c]"
    np.testing.assert_array_equal(found["f:x[c]"], (T.f == "c") * T.x)
    assert " ".join(columns("0 + f + f:x")) == "f[a] f[b] f[c] f:x[a] f:x[b] f:x[c]"
    assert " ".join(columns("h / f")) == "h[v] h:f[u:b] h:f[u:c] h:f[v:b] h:f[v:c]"
    assert np.linalg.matrix_rank(columns("f:h").assign(one=1)) == 6
    declared = T.assign(f=pd.Categorical(T.f, list("zcba")))
    assert " ".join(columns("f", declared)) == "f[b] f[a]"


def test_arithmetic_is_pythons():
    found = columns("I(-x^2 + 2^t^0.5) + scale(np.log(t)) + I((f == 'a') - (x > 3))").T.to_numpy()
    expected = (
        -(T.x**2) + 2**T.t**0.5,
        stats.zscore(np.log(T.t), ddof=1),
        1.0 * (T.f == "a") - (T.x > 3),
    )
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_bases_span_the_polynomials_and_splines():
    knots = np.quantile(T.t, np.linspace(0, 1, 4))
    padded = np.r_[[knots[0]] * 3, knots, [knots[-1]] * 3]
    for formula, expected in {
        "poly(t, 3)": np.vander(T.t, 4),
        "ns(t, df=3)": interpolate.CubicSpline(knots, np.eye(4), bc_type="natural")(T.t),
        "bs(t, 5)": interpolate.BSpline(padded, np.eye(6), 3)(T.t),
    }.items():
        found = columns(formula).assign(one=1.0).to_numpy()
        np.testing.assert_allclose(found.T @ found / len(T), np.eye(expected.shape[1]), atol=1e-9)
        np.testing.assert_allclose(found @ found.T @ expected / len(T), expected, atol=1e-8)


def test_a_smooths_prior_is_the_integral_of_its_squared_curvature():
    design, grid = Design(T), np.linspace(-2, 13, 6001)
    basis = smooths.smooth_basis(design, [parse("t")[1]], {"k": parse("8")[1]})
    fitted = design.value(basis)
    assert np.sum(fitted**2) == pytest.approx(len(T))
    np.testing.assert_allclose(np.vander(T.t, 2).T @ fitted, 0, atol=1e-8)
    on_grid = tables.value_of(basis, {design.model["t"]: grid})
    curvature = np.diff(on_grid, 2, axis=0)
    penalty = curvature.T @ curvature
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(10), atol=1e-3)


@pytest.mark.parametrize("table", [T, T.assign(t=T.t.round())], ids=["spread", "few values"])
def test_a_smooths_basis_does_not_hang_on_rounding(table):
    """A stored fit's weights must mean the same on another machine."""
    m = glm("y ~ s(t)", table)
    other = glm("y ~ s(t)", table.assign(t=table.t * (1 + 1e-13))[::-1])
    (first,), (second,) = (at(x, random_point(m), "y_mean") for x in (m, other))
    np.testing.assert_allclose(first, second[::-1], atol=1e-7)


def test_groups_are_nested_crossed_and_correlated():
    m = glm("y ~ 1 + (x | g) + (0 + t || g) + (1 | f/h)", T, scale="~ (1 | g)")
    p = random_point(m)
    mean, sigma, cor = at(m, p, "y_mean", "sigma", "cor_g")
    factor = np.eye(3)
    factor[:2, :2] = p["L_g"]
    g = T.g // 10 - 1
    r = (p["z_g"] @ factor.T * p["sd_g"])[g]
    nested = pd.Series(p["z_f:h"], m.coords["f:h_level"])[T.f + ":" + T.h].to_numpy()
    expected = p["Intercept"] + r[:, 0] + r[:, 1] * T.x + r[:, 2] * T.t + p["sd_f:h"] * nested
    np.testing.assert_allclose(mean, expected + p["sd_f"] * p["z_f"][T.f.map("abc".index)])
    np.testing.assert_allclose(
        np.log(sigma), p["sigma_Intercept"] + p["sd_sigma_g"] * p["z_sigma_g"][g]
    )
    assert cor == p["L_g"][1, 0]
    assert list(m.coords["cor_g_pair"]) == ["Intercept, x"]


def test_default_priors_do_not_depend_on_units():
    """The same fit in other units has the same density, but for the Jacobian."""
    m = glm("y ~ x + f", T)
    other = glm("y ~ x + f", T.assign(x=1e12 * T.x + 1e14, y=1e3 * T.y + 1e9))
    p = random_point(m)
    q = {name: 1e3 * x for name, x in p.items()}
    q["b_x"], q["Intercept_centred"] = q["b_x"] / 1e12, q["Intercept_centred"] + 1e9
    jacobian = (len(T) + 5) * np.log(1e3) - np.log(1e12)
    assert other.log_density(q) + jacobian == pytest.approx(m.log_density(p), abs=1e-6)


def test_default_priors_allow_the_coefficients_of_uncentred_products():
    """With years for x, least squares gives h a coefficient of thousands of sd(y)."""
    table = T.assign(x=T.x + 2010, y=T.y + 3 * (T.h == "v") * T.x)
    x = columns("x * h + I(x^2)", table)
    b = np.linalg.lstsq(x - x.mean(), table.y, rcond=None)[0]
    m, names = glm("y ~ x * h + I(x^2)", table), ["b_x", "b_h", "b_I(x ** 2)", "b_x:h"]
    for name, value in zip(names, b):
        assert abs(value) < m._spec.variables[name].distribution.scale.op.value.item()
    assert abs(b[1]) > 500 * table.y.std()


def test_priors_are_printed_and_replaced_by_name():
    given = {"b": dist.Normal(0, 5), "b_f": dist.Laplace(0, 2), "Intercept": dist.Normal(1, 3)}
    m = glm("y ~ x + f", T, priors=given | {"sigma": dist.Normal(0, 4)})
    p = random_point(m)
    mean = p["Intercept"] + p["b_x"] * T.x + np.r_[0, p["b_f"]][T.f.map("abc".index)]
    expected = stats.norm.logpdf([p["b_x"], p["Intercept"], p["sigma"]], [0, 1, 0], [5, 3, 4]).sum()
    expected += stats.laplace.logpdf(p["b_f"], 0, 2).sum()
    assert m.log_density(p) == pytest.approx(
        expected + stats.norm.logpdf(T.y, mean, p["sigma"]).sum()
    )
    assert m.log_density(p | {"sigma": -1.0}) == -np.inf
    assert "b_f ~ Laplace(loc=0, scale=2)" in str(m)
    assert "f has the reference level a" in str(m)


def test_a_sum_may_be_longer_than_pythons_stack():
    assert len(terms_of(parse("y ~ " + " + ".join(f"x{i}" for i in range(1500)))[1])) == 1501


def test_ordered_whole_numbers_are_not_turned_into_codes():
    m = glm("ordered(stars, 1, 2, 3, 4, 5) ~ x", T, "ordinal")
    found, probs = at(m, random_point(m), "stars", "stars_probs")
    np.testing.assert_allclose(found, np.log(probs[T.index, T.stars - 1]))
    np.testing.assert_array_equal(m._spec.variables["stars"].value, T.stars)


def test_polars_tables_give_the_same_model():
    grade = pd.Categorical.from_codes(np.where(CODES < 0, -1, CODES), ["low", "mid", "high"], True)
    table = T.assign(grade=grade, on=T.flag == 1)
    other = pl.DataFrame({name: table[name].tolist() for name in ("x", "f", "g", "on")})
    labels = [None if pd.isna(x) else x for x in grade]
    other = other.with_columns(grade=pl.Series(labels, dtype=pl.Enum(["low", "mid", "high"])))
    m, same = (glm("grade ~ x + f + on + (1 | g)", x, "ordinal") for x in (table, other))
    assert str(m) == str(pickle.loads(pickle.dumps(same)))
    assert "grade is missing, and so only predicted, in 12 rows" in str(m)
    assert same.log_density(random_point(m)) == m.log_density(random_point(m))


def test_rows_with_gaps_are_dropped_only_on_request():
    table = T.assign(x=T.x.astype("Float64").mask(T.index == 5), f=T.f.mask(T.index == 2, " "))
    with pytest.raises(ValueError, match="gaps in x, f, in 2 rows, the first at index 2"):
        glm("y ~ x + f", table)
    m = glm("y ~ x + f", table, missing="drop")
    assert "2 rows dropped for gaps in x, f" in str(m)
    assert list(m.coords["row"][:5]) == [0, 1, 3, 4, 6]


def test_columns_may_have_the_names_of_other_things():
    table = T.rename(columns={"x": "sigma", "g": "row", "t": "mg/dl", "f": "draw"})
    m = glm("y ~ sigma + `mg/dl` + draw + row + (1 | row)", table)
    p = random_point(m)
    before, after = (at(pg.do(m, {"row": x}), p, "y_mean")[0] for x in (10, 20))
    np.testing.assert_allclose(
        after - before, 10 * p["b_row"] + p["sd_row"] * np.diff(p["z_row"])[0]
    )


def test_an_intervention_reaches_every_term_and_keeps_the_fitted_scale():
    m = glm("y ~ scale(x) * h + (1 | g:h)", T)
    p = random_point(m)
    (found,) = at(pg.do(m, {"x": m["x"] + 1, "h": "v", "g": None}), p, "y_mean")
    (intercept,), z = at(m, p, "Intercept"), (T.x + 1 - T.x.mean()) / T.x.std()
    np.testing.assert_allclose(
        found, intercept + p["b_h"] + (p["b_scale(x)"] + p["b_scale(x):h"]) * z
    )
    with pytest.raises(ValueError, match="need 'g' as well as 'h'"):
        pg.do(m, {"h": "v"})


def test_a_meta_analysis_has_known_errors_and_an_effect_for_each_row():
    m = glm("y ~ 1 + (1 | id)", ODD, scale="~ 0 + offset(log(t))")
    p = random_point(m)
    expected = stats.norm.logpdf(T.y, p["Intercept"] + p["sd_id"] * p["z_id"], T.t)
    np.testing.assert_allclose(at(m, p, "y")[0], expected, rtol=1e-12)


def test_labels_that_differ_on_purpose_are_kept_apart():
    table = ODD.assign(gene=T.f.map({"a": "AA", "b": "Aa", "c": "aa"})).astype({"arm": "category"})
    polars = pl.DataFrame(table[["y", "gene", "arm"]].to_dict("list")).cast({"arm": pl.Categorical})
    for m in (glm("y ~ gene + (1 | arm)", x) for x in (table, polars)):
        assert len(m.coords["gene_level"]) == len(m.coords["arm_level"]) == 3


def test_calibration_refuses_censored_rows_that_it_cannot_simulate():
    with pytest.raises(ValueError, match="not censored, but would be scored"):
        pg.calibrate(glm("Surv(time, flag) ~ x", T, "weibull"), progress=False)


ODD = T.assign(
    twice=2 * T.x + 1,
    one=0.1,
    day=pd.Timestamp("2024-01-01"),
    text=T.x.astype(str).mask(T.index == 3, "n/a"),
    sorted=pd.Categorical(T.f.map({"a": "low", "b": "medium", "c": "high"}), ordered=True),
    id=T.index,
    spaced=T.f.mask(T.index == 3, "a "),
    arm=T.h.map({"u": "drug", "v": "placebo"}).mask(T.index == 3, "Drug"),
)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + f + twice", {}, "twice is a combination of x,"),
        ("y ~ one", {}, "one does not vary"),
        ("y ~ x^2", {}, r"write I\(x \*\* 2\)"),
        ("y ~ log(x - 3)", {}, "not a finite number in"),
        ("y ~ print(x)", {}, "runs no code"),
        ("y ~ os.getcwd()", {}, "reads no column"),
        ("y ~ shares", {}, "Did you mean 'share'"),
        ("y ~ y", {}, "cannot be a predictor"),
        ("y ~ day", {}, "such as days"),
        ("y ~ text", {}, "mostly numbers"),
        ("y ~ s(x):f", {}, "Alone they may be s"),
        ("y ~ s(x, bs='cc')", {}, "options k, by, period"),
        ("y ~ (1 | g) + (x | g)", {}, r"write \(0 \+ x \| g\)"),
        ("y ~ (1 | id)", {}, "a group of its own"),
        ("time ~ (1 | id)", {"family": "lognormal"}, "a group of its own"),
        ("y ~ (1 | g:spaced)", {}, "'a ' in 'spaced' could be one label or two"),
        ("y ~ as.factor(arm)", {}, "'drug' and 'Drug'"),
        ("y | se(t) ~ x", {}, r'scale="~ 0 \+ offset\(log\(t\)\)"'),
        ("cbind(k, n) ~ x", {}, "needs the family 'binomial'"),
        ("cbind(k, 2 * n) ~ x", {"family": "binomial"}, "Add a column n of"),
        ("y ~ x", {"priors": {"x": dist.Normal()}}, "The names are Intercept, b_x, b"),
        ("y | weights(n) ~ x", {}, "cannot take weights"),
        ("f ~ x", {}, "has 3 labels"),
        ("h ~ x", {"family": "bernoulli"}, "Say which of"),
        ("stars ~ x", {"family": "bernoulli"}, "is not 0 or 1"),
        ("k ~ x", {"family": "binomial"}, r"trials\(n\)"),
        ("n | trials(k) ~ x", {"family": "binomial"}, "above its number of trials"),
        ("share | trials(n) ~ x", {"family": "binomial"}, "not a whole number"),
        ("f ~ x", {"family": "ordinal"}, "not known"),
        ("sorted ~ x", {"family": "ordinal"}, "only alphabetical"),
        ("ordered(f, 'a', 'b') ~ x", {"family": "ordinal"}, "is not one of"),
        ("Surv(time, flag + 1) ~ x", {"family": "weibull"}, "status == 2"),
        ("time | cens(flag + 1) ~ x", {"family": "weibull"}, "flagged 2"),
        ("k ~ x", {"family": "poisson", "scale": "~ x"}, "is fixed"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        glm(formula, ODD, **options)
