"""What holds of every example, and what each prints when it is run as a script."""

import ast
import importlib
import re
import runpy
import types
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[2]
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
    """Whether each part of the name is in its module's `__all__`, or is a public module."""
    reference, (path, *rest) = (ROOT / "docs" / "reference.md").read_text(), name.split(".")
    found = importlib.import_module(path)
    for part in rest:
        path += f".{part}"
        if f"`{path}`" in reference:
            found = getattr(found, part, None) or importlib.import_module(path)
        elif isinstance(found, types.ModuleType) and part not in getattr(found, "__all__", ()):
            return False
        else:
            found = getattr(found, part)
    return True


def private_uses(source):
    hidden = re.findall(r"\._[a-z]\w*", source)
    return [name for name in library_names(source) if not is_public(name)] + hidden


@each_script
def test_an_example_uses_the_public_interface_alone(script):
    assert private_uses(script.read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "from probgraph.core.node import Node",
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
    assert f"python examples/{script.name}" in (ROOT / "docs" / "gallery.md").read_text()


# The Ebola fits and the cart-pole are run by the tests of their models.
PRINTED = {
    "burgers": r"Found: +u_t = \+0\.(09[89]|10[0-2]) u_xx -(0\.9[89]|1\.0[01])\d u u_x\n",
    "gru": r"(?s)With the loop rules, the loss falls from \S+ to (0\.0\d{5}).*Without.* to \1",
    "rbm": r"(9\d|100)% of chains end on bars or stripes",
    "sandpile": r"come to rest after [\d,]+ topplings",
    "ssim": r"Best: SSIM 0\.9\d\nWorst: SSIM 0\.[01]\d",
    "supralinear": r"contrast\^2\.\d+ at first and \^0\.\d+ at last",
    "triples": r"E\(T\) = -0\.\d+",
    "zakharov": r"1000 +\d+ +\d+ +\d\.\de-[2-9]\d",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRINTED)
def test_a_script_prints_its_result_and_draws_what_it_says(name, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    pyplot.close("all")
    assert re.search(PRINTED[name], capsys.readouterr().out)
    promised = re.findall(r"draws `(.+?)`", script["__doc__"])
    assert [path.name for path in tmp_path.iterdir()] == promised
