"""Every public family describes each of its parameters."""

import inspect
import re

import pytest

from probgraph import distributions as dist

PUBLIC = [getattr(dist, name) for name in dist.__all__]
FAMILIES = [x for x in PUBLIC if isinstance(x, type) and issubclass(x, dist.Distribution)]
FAMILIES.remove(dist.Distribution)


@pytest.mark.parametrize("family", [*FAMILIES, dist.Mixture])
def test_the_docstring_lists_the_parameters_of_the_signature_in_order(family):
    section = inspect.cleandoc(family.__doc__).partition("\nArgs:\n")[2]
    entries = re.findall(r"^ {4}(\w[\w, ]*): \S", section, re.M)
    documented = [name for entry in entries for name in entry.split(", ")]
    assert documented == list(inspect.signature(family).parameters)
