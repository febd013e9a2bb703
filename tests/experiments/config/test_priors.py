import math

import pytest

from probgraph import distributions as dist
from probgraph.experiments.config.epidemics import parse_parameter, parse_prior


def test_text_gives_the_distribution_that_it_spells():
    prior = parse_prior(" TruncatedNormal(-log(3) + 2 * sqrt(4), scale=1 / 4, low=0)")
    assert isinstance(prior, dist.TruncatedNormal)
    values = [prior.parameters[name].eval() for name in ("loc", "scale", "low")]
    assert values == pytest.approx([4 - math.log(3), 0.25, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3", "is not a distribution"),
        ("Gamma(2,", "is not a distribution"),
        ("Lognormal(0, 1)", "The nearest is 'LogNormal'"),
        ("print(1)", "no distribution 'print'"),
        ("Exponential(len('abc'))", "is not a number"),
        ("Exponential(log(0))", r"log\(0\) is not a number"),
        ("Exponential(1 / 0)", "1 / 0 is not a number"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_prior(text)


def test_a_parameter_is_a_number_or_a_prior():
    assert parse_parameter("1 / 4") == 0.25
    assert isinstance(parse_parameter("Beta(1, 9)"), dist.Beta)
