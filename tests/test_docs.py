import ast
import re
import tomllib

import pytest

from probgraph.core.rewrites import phases
from probgraph.ppl.density import joint
from tests.blocks import PAGES, ROOT, blocks, commands, program

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def linked_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+\.\w+|LICENSE)", page.read_text("utf-8"))
    return {(page.parent / target).resolve() for target in targets}


@pytest.mark.slow
@each_page
def test_the_code_blocks_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec(program(page), {})
    if page.parent.name == "recipes":  # which `tools.pictures` counts on
        assert (tmp_path / f"{page.stem}.png").is_file()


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


# The tests of the command run the lines that start with `probgraph`. These they do not run.
NOT_RUN = {
    r"srun ": "it needs Slurm",
    r"make (run|test)\b|pip install ": "it builds an environment, as CI itself does",
    r".*benchmark|\$run ": "it is a measurement; tests/benchmarks runs the suites in small",
    r"export POSTERIORDB=|JAX_NUM_CPU_DEVICES=4 python ": "it shows a variable to set",
}


def test_no_command_escapes_being_run():
    known = "|".join(["probgraph", *NOT_RUN])
    assert [line for line in commands() if not re.match(known, line)] == []


def test_commands_name_targets_modules_and_extras_that_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    makefile, project = ((ROOT / x).read_text("utf-8") for x in ("Makefile", "pyproject.toml"))
    targets = re.findall(
        r"(?:`|^)make ([a-z-]+)", "\n".join([*re.findall("`.*?`", text), *commands()]), re.M
    )
    assert [x for x in targets if f"\n{x}:" not in makefile] == []
    modules = [
        ROOT / x.replace(".", "/") for x in re.findall(r"python -m (benchmarks[\w.]*)", text)
    ]
    assert [x for x in modules if not (x.is_dir() or x.with_suffix(".py").exists())] == []
    extras = ",".join(re.findall(r"(?:probgraph|[\"']\.)\[([\w,-]+)\]", text)).split(",")
    assert set(extras) <= set(tomllib.loads(project)["project"]["optional-dependencies"])


@each_page
def test_links_lead_somewhere(page):
    assert [target for target in linked_files(page) if not target.exists()] == []


def test_the_readme_links_every_page():
    readme, *others = PAGES
    assert set(others) - linked_files(readme) == set()


def test_every_rule_is_listed():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in phases.RULES | joint.RULES if f"`{name}`" not in text] == []
