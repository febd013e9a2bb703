"""The reference as Markdown: a list of the public names, and a page of the site for each module."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator

from tools import interface
from tools.interface import Entry

FILE = interface.ROOT / "docs" / "reference.md"
_PREFACE = """\
<!-- Made by `make reference`. -->

# Reference

These names are [public](compatibility.md), with their arguments and the members of their classes.
Anything else may change without notice. `help` shows the signature and docstring of each, and so
does the site that `make docs` builds.
"""
_SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises):\n")
_WIDTH = 80


def index(linked: bool = False) -> str:
    """The list of names. In the site, each leads to its description."""
    parts = [_PREFACE]
    for module, entries in interface.entries().items():
        names = [
            _link(f"{module}.{x.name}", "reference/") if linked else f"`{x.name}`" for x in entries
        ]
        listed = textwrap.fill(
            ", ".join(names), 100, break_long_words=False, break_on_hyphens=False
        )
        parts.append(f"## `{module}`\n\n{listed}\n")
    return "\n".join(parts)


def page(module: str) -> str:
    parts = [f"# {module}", prose(inspect.getdoc(interface.modules()[module]) or "")]
    for entry in interface.entries()[module]:
        parts += [f"## `{entry.name}` {{#{entry.name}}}", *_described(entry)]
    return "\n\n".join(parts) + "\n"


def _described(entry: Entry) -> Iterator[str]:
    if entry.same_as in interface.modules():
        yield f"The same as [`{entry.same_as}`]({entry.same_as}.md)."
    elif entry.same_as:
        yield f"The same as {_link(entry.same_as)}."
    elif not callable(entry.value):
        text = " ".join(repr(entry.value).split())
        text = text if len(text) <= _WIDTH else f"{type(entry.value).__name__}(...)"
        yield f"A constant: `{text}`."
    else:
        yield from _call(entry)
        yield prose(entry.doc)
    if entry.bases:
        name = interface.full_name(base := entry.bases[0])
        yield f"A subclass of {_link(name) if name else f'`{base.__name__}`'}."
    if bare := [x for x in entry.members if not x.doc and x.signature is None]:
        yield f"Members: {', '.join(f'`{x.name}`' for x in bare)}."
    for member in (x for x in entry.members if x.doc or x.signature is not None):
        name = f"{entry.name}.{member.name}"
        yield from [f"### `{name}` {{#{name}}}", *_call(member), prose(member.doc)]


def _call(entry: Entry) -> Iterator[str]:
    if (signature := entry.signature) is None:
        return
    words, returns = interface.spelled(signature, annotated=True), signature.return_annotation
    end = "" if returns is signature.empty else f" -> {interface.type_text(returns)}"
    text = f"{entry.name}({', '.join(words)}){end}"
    if len(text) > _WIDTH:
        text = "\n".join([f"{entry.name}(", *(f"    {x}," for x in words), f"){end}"])
    yield f"```python\n{text}\n```"


def _link(full_name: str, folder: str = "") -> str:
    module, _, name = full_name.rpartition(".")
    return f"[`{name}`]({folder}{module}.md#{name})"


def prose(doc: str) -> str:
    """A docstring as Markdown. Only backticks, lists, sections and indented blocks are marks."""
    return "\n\n".join(_paragraph(x) for x in re.split(r"\n\n+", doc))


def _paragraph(text: str) -> str:
    if heading := _SECTION.match(text):
        body = textwrap.dedent(text[heading.end() :])
        if heading[1] in ("Returns", "Yields"):
            return f"**{heading[1]}:** {_escaped(' '.join(body.split()))}"
        items = (" ".join(x.split()).partition(": ") for x in re.split(r"\n(?=\S)", body))
        lines = (f"- `{name}`: {_escaped(meaning)}" for name, _, meaning in items)
        return "\n".join([f"**{heading[1]}:**\n", *lines])
    if text.startswith((" ", ">>>")):
        return f"```text\n{textwrap.dedent(text)}\n```"
    lead, *rest = re.split(r"\n(?= {4}\S|- )", text, maxsplit=1)
    if rest and not text.startswith("- "):
        return f"{_escaped(lead)}\n\n{_paragraph(rest[0])}"
    return _escaped(text)


def _escaped(text: str) -> str:
    def escape(found: re.Match[str]) -> str:
        mark = found[0]
        return mark if mark.startswith("`") else {"<": "&lt;", "&": "&amp;"}.get(mark, "\\" + mark)

    return re.sub(r"`[^`]*`|[\\*_\[\]{}<&#]|^[+>]", escape, text, flags=re.M)


if __name__ == "__main__":
    FILE.write_text(index(), "utf-8")
