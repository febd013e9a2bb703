import importlib
import re
import types
from pathlib import Path

import pytest

from probgraph.core.rewrites import phases
from probgraph.ppl import density

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODELS = [
    "attention",
    "layers",
    "lorenz",
    "regression",
    "rl",
    "state_space",
    "training",
    "transformers",
]
PUBLIC_MODULES = ["probgraph", "probgraph.models", *(f"probgraph.models.{x}" for x in MODELS)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_blocks_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+\.\w+|LICENSE)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def reference_sections(module, name):
    public = {key: getattr(module, key) for key in module.__all__}
    parts = {key: x for key, x in public.items() if isinstance(x, types.ModuleType)}
    yield name, sorted(public.keys() - parts.keys())
    for key, part in parts.items():
        yield from reference_sections(part, f"{name}.{key}")


def test_the_reference_lists_exactly_the_public_names():
    text = (ROOT / "docs" / "reference.md").read_text()
    sections = dict(re.findall(r"^## `(\S+)`\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE))
    expected = [
        section
        for name in PUBLIC_MODULES
        for section in reference_sections(importlib.import_module(name), name)
    ]
    assert {name: sorted(re.findall(r"`(\w+)`", body)) for name, body in sections.items()} == dict(
        expected
    )


def test_every_rule_is_listed():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in phases.RULES | density.RULES if f"`{name}`" not in text] == []
