"""What the site has beyond `docs/`: the reference's pages, and the files that pages link to."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # MkDocs loads this file by its path

from tools import interface, reference

DOCS = interface.ROOT / "docs"
_UPWARD_LINK = re.compile(r"(?<=\]\()\.\./[^)#]+")


def on_config(config: MkDocsConfig) -> None:
    (chapter,) = (x["Reference"] for x in config.nav if "Reference" in x)
    chapter += [{module: f"reference/{module}.md"} for module in sorted(interface.modules())]


def on_files(files: Files, config: MkDocsConfig) -> None:
    outside = {
        target
        for page in DOCS.rglob("*.md")
        for link in _UPWARD_LINK.findall(page.read_text("utf-8"))
        if (target := _outside(page, link))
    }
    for path in sorted(outside):
        content: str | bytes = path.read_bytes()
        if path.suffix == ".py":
            content = f"# {path.name}\n\n````python\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, _place(path), content=content))
    for module in interface.modules():
        content = reference.page(module)
        files.append(File.generated(config, f"reference/{module}.md", content=content))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    path = DOCS / page.file.src_uri
    if path == reference.FILE:
        return reference.index(linked=True)

    def relink(link: re.Match[str]) -> str:
        target = _outside(path, link[0])
        if target is None:
            return link[0]
        return Path(os.path.relpath(DOCS / _place(target), path.parent)).as_posix()

    # In a table's code, GitHub needs a backslash before a bar, and Python-Markdown would show it.
    markdown = re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)
    return _UPWARD_LINK.sub(relink, markdown)


def _outside(page: Path, link: str) -> Path | None:
    """The file that a link leads to, if that is in the repository and not under `docs/`."""
    target = (page.parent / link).resolve()
    is_outside = target.is_relative_to(interface.ROOT) and not target.is_relative_to(DOCS)
    return target if is_outside and target.is_file() else None


def _place(path: Path) -> str:
    """A script becomes a page, and any other file is copied."""
    name = path.relative_to(interface.ROOT).as_posix()
    return f"repository/{name}.md" if path.suffix == ".py" else f"repository/{name}"
