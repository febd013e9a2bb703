import ast
import re

import pytest

from probgraph.core.rewrites import phases
from probgraph.ppl import density
from tests.blocks import PAGES, ROOT, blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def linked_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+\.\w+|LICENSE)", page.read_text("utf-8"))
    return {(page.parent / target).resolve() for target in targets}


@pytest.mark.slow
@each_page
def test_the_code_blocks_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    plain = [x for x in blocks(page) if x.language == "python" and not (x.runner or x.excuse)]
    exec("\n".join(x.code for x in plain), {})


def is_python(text):
    try:
        return any(isinstance(x, ast.Call | ast.alias) for x in ast.walk(ast.parse(text)))
    except SyntaxError:
        return False


@each_page
def test_no_python_escapes_being_run(page):
    for language, code, runner, _ in blocks(page):
        assert language in ("python", "sh", "text", "yaml"), code
        assert language == "python" or not is_python(code), code
        assert not runner or "run_by(__file__)" in (ROOT / runner).read_text("utf-8")


@each_page
def test_links_lead_somewhere(page):
    assert [target for target in linked_files(page) if not target.exists()] == []


def test_the_readme_links_every_page():
    readme, *others = PAGES
    assert set(others) - linked_files(readme) == set()


def test_every_rule_is_listed():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in phases.RULES | density.RULES if f"`{name}`" not in text] == []
