"""What holds of every example, and what each prints when it is run as a script."""

import ast
import re
import runpy
import types
from pathlib import Path

import pytest
from matplotlib import pyplot

from tools import interface

ROOT = Path(__file__).parents[2]
GALLERY = (ROOT / "docs" / "gallery.md").read_text("utf-8")
SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


def library_names(source):
    """The dotted names in probgraph that the source imports, or reaches from its imports."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {x.asname or x.name: prefix + x.name for x in node.names}
    used = [ast.unparse(x).partition(".") for x in nodes if isinstance(x, ast.Attribute)]
    reached = [f"{imported[first]}.{rest}" for first, _, rest in used if first in imported]
    return [x for x in [*imported.values(), *reached] if re.fullmatch(r"probgraph(\.\w+)+", x)]


def is_public(name):
    """Whether the name is a public module, or lies within a name that one of them exports."""
    return any(
        name == path or any(f"{name}.".startswith(f"{path}.{x}.") for x in exported(module))
        for path, module in interface.modules().items()
    )


def exported(module):
    return [x for x in module.__all__ if not isinstance(getattr(module, x), types.ModuleType)]


def private_uses(source):
    hidden = re.findall(r"\._[a-z]\w*", source)
    return [name for name in library_names(source) if not is_public(name)] + hidden


@each_script
def test_an_example_uses_the_public_interface_alone(script):
    assert private_uses(script.read_text("utf-8")) == []


@pytest.mark.parametrize(
    "source",
    [
        "from probgraph.core.graph.node import Node",
        "import probgraph.core",
        "import probgraph as pg; pg.core.graph",
        "from probgraph.models.layers import init_parts",
        "f._latest",
    ],
)
def test_a_private_use_is_noticed(source):
    assert private_uses(source)


@each_script
def test_an_example_is_in_the_gallery(script):
    assert f"python examples/{script.name}" in GALLERY


# The Ebola fits and the cart-pole are run by the tests of their models.
SHOWN = dict(re.findall(r"```text\n\$ python examples/(\w+)\.py\n(.*?)```", GALLERY, re.DOTALL))
NUMBER = re.compile(r" *([-+]?\d[\d,]*(?:\.\d*)?(?:e[-+]\d+)?)")
EIGHT = ["burgers", "gru", "rbm", "sandpile", "ssim", "supralinear", "triples", "zakharov"]


def words_and_numbers(text):
    """Which bars and stripes are drawn may turn on rounding, so their pixels are left out."""
    parts = NUMBER.split(re.sub(r"(?m)^[.# ]+$", "", text))
    return parts[::2], [float(x.replace(",", "")) for x in parts[1::2]]


@pytest.mark.slow
@pytest.mark.parametrize("name", EIGHT)
def test_a_script_prints_and_draws_what_the_gallery_shows(name, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    pyplot.close("all")
    words, numbers = words_and_numbers(capsys.readouterr().out)
    shown_words, shown_numbers = words_and_numbers(SHOWN[name])
    assert words == shown_words
    # An optimiser's path turns on rounding, which differs between processors.
    assert numbers == pytest.approx(shown_numbers, rel=0.02, abs=1e-14)
    promised = re.findall(r"draws `(.+?)`", script["__doc__"])
    assert [path.name for path in tmp_path.iterdir()] == promised
    assert all(f"(gallery/{picture})" in GALLERY for picture in promised)
