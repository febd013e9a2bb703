"""The code in the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(
    r"^(?:<!-- (?:run by (\S+)|not run: ([^\n]+)) -->\n+)?"
    r"[ >]*(```+|~~~+)([^\n]*)\n(.*?)^[ >]*\3$",
    re.DOTALL | re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    code: str
    runner: str  # the test file that runs it, if it needs more than the docs' own test gives
    excuse: str  # why no test can run it


def blocks(page):
    found = _FENCED.findall(page.read_text("utf-8"))
    return [Block(language, code, runner, excuse) for runner, excuse, _, language, code in found]


def program(page):
    """The page's Python blocks as one program, less those that need more than being run."""
    plain = (x for x in blocks(page) if x.language == "python" and not (x.runner or x.excuse))
    return "\n".join(x.code for x in plain)


def run_by(test_file):
    """The code under `<!-- run by tests/... -->` that names this file."""
    name = Path(test_file).resolve().relative_to(ROOT).as_posix()
    (code,) = (x.code for page in PAGES for x in blocks(page) if x.runner == name)
    return code


def commands():
    """Each line of the shell blocks, and the command that heads a config after `for:`."""
    for block in (x for page in PAGES for x in blocks(page) if not x.excuse):
        if block.language == "sh":
            lines = re.sub(r"\\\n\s*", "", block.code).splitlines()
            yield from filter(None, (re.sub(r"(^|\s+)#.*", "", x) for x in lines))
        elif block.language == "yaml":
            yield re.match(r"# \S+, for: (.*)", block.code)[1]
