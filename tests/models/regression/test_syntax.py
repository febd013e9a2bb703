"""Formulas expand to the terms that R gives them."""

import pytest

from probgraph.models.regression.syntax import parse, terms_of


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a * b - 1", "a, b, a:b"),
        ("-1 + a + b:a + a:b", "a, b:a"),
        ("(a + b + c)^2 - a:c", "1, a, b, c, a:b, b:c"),
        ("(a + b) * (a + b)", "1, a, b, a:b"),
        ("~ a / b / c", "1, a, a:b, a:b:c"),
        ("0 + (a + b) / c + 1", "a, b, a:b:c, 1"),
        ("y ~ `dose (mg)` + I(1e-3 * x2e1)", "1, dose (mg), I(0.001 * x2e1)"),
        ('y ~ (x - 1 || g) + C(f, ref="don\'t")', '1, x - 1 || g, C(f, ref="don\'t")'),
    ],
)
def test_terms(formula, expected):
    terms = terms_of(parse(formula)[1])
    assert ", ".join(":".join(map(str, term)) or "1" for term in terms) == expected


@pytest.mark.parametrize(
    "formula",
    ["y ~ x z", "y ~ `x", "y ~ x | g", "y ~ a %in% b", "y ~ .", "", "y ~ x ~ z", "y ~ (x"],
)
def test_no_part_of_a_formula_is_ignored(formula):
    with pytest.raises(ValueError, match="cannot be read"):
        parse(formula)


def test_the_columns_of_formulas():
    left, right = parse("k | trials(n) ~ s(t, by=f, k=5) + (1 | g/h) + log(x) + t")
    assert (left.columns(), right.columns()) == (["k", "n"], ["t", "f", "g", "h", "x"])
