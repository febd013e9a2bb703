"""The page's HTML. All text enters it here, and is escaped."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from typing import NamedTuple

from probgraph.experiments.report import words
from probgraph.experiments.report.verdict import Verdict, by_heading

# Whatever the page holds, a browser runs no script in it and fetches nothing for it.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Picture(NamedTuple):
    """A PNG, its size on the page, its caption, and what it shows for those who cannot see it."""

    png: bytes
    size: tuple[int, int]
    caption: str
    description: str


class Drawing(NamedTuple):
    """The SVG of a `Chart`, with a caption and a description as for a `Picture`.

    Attributes:
        tag: A few words after the caption, and their style.
        note: A line under the chart.
    """

    svg: str
    caption: str
    description: str
    tag: tuple[str, str] | None = None
    note: str = ""


class Tile(NamedTuple):
    """A key figure."""

    label: str
    value: str
    note: str


class Section:
    """A part of the page, built up in reading order."""

    def __init__(self, title: str, heading: str | None = None) -> None:
        self.title, self.anchor = title, title.lower().replace(" ", "-")
        self._parts = [_tag("h2", heading or title)]

    def heading(self, text: str) -> None:
        self._parts.append(_tag("h3", text))

    def say(self, text: str, style: str = "") -> None:
        if text:
            self._parts.append(_tag("p", text, f' class="{style}"' * bool(style)))

    def banner(self, verdict: Verdict) -> None:
        """The verdict's headline alone. A bad one goes before the section's own heading."""
        link = '<a href="#verdict">See the checks.</a>'
        html = f'<p class="verdict {verdict.grade}">{_tag("b", verdict.headline)} {link}</p>'
        self._parts.insert(0 if verdict.grade == "bad" else len(self._parts), html)

    def tiles(self, tiles: Iterable[Tile]) -> None:
        cells = (f"<div>{_tag('dt', a)}{_tag('dd', b)}{_tag('dd', c)}</div>" for a, b, c in tiles)
        self._parts.append(f'<dl class="tiles">{"".join(cells)}</dl>')

    def drawings(self, drawings: Iterable[Drawing], size: str = "wide") -> None:
        figures = "\n".join(map(_chart, drawings))
        self._parts.append(f'<div class="gallery charts {size}">{figures}</div>')

    def legend(self, meanings: Mapping[str, str]) -> None:
        """What each style of a chart stands for."""
        keys = (_tag("span", text, f' class="{style}"') for style, text in meanings.items())
        self._parts.append(f'<p class="legend">{" ".join(keys)}</p>')

    def omit(self, *texts: str) -> None:
        """Say what is left out, and why."""
        self._parts += [f'<p class="omitted"><b>Left out.</b> {escape(x)}</p>' for x in texts]

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A part that fails is reported in its place, and does not cost the rest of the page."""
        try:
            yield
        except Exception as error:
            self.omit(f"{what}, which failed: {words.cause(error)}")

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], marked: Sequence[bool] = ()
    ) -> None:
        """The first cell of a row is its name. `marked` says which rows stand out."""
        lines = ["".join(_tag("th", x, ' scope="col"') for x in header)]
        for name, *cells in rows:
            lines.append(_tag("th", name, ' scope="row"') + "".join(_tag("td", x) for x in cells))
        flags = [False, *marked, *[False] * len(lines)]
        starts = ['<tr class="marked">' if flag else "<tr>" for flag in flags]
        body = "\n".join(f"{start}{line}</tr>" for start, line in zip(starts, lines))
        self._parts.append(f'<div class="table" tabindex="0"><table>{body}</table></div>')

    def gallery(self, pictures: Iterable[Picture], *, wide: bool = False) -> None:
        """Pictures side by side, or on a narrow screen one above another."""
        figures = "\n".join(map(_figure, pictures))
        self._parts.append(f'<div class="gallery{" wide" * wide}">{figures}</div>')

    def html(self) -> str:
        return "\n".join([f'<section id="{escape(self.anchor)}">', *self._parts, "</section>"])


def render(
    title: str,
    facts: Mapping[str, str],
    verdict: Verdict,
    sections: Sequence[Section],
    opening: Sequence[Section] = (),
) -> str:
    """The whole page. The `opening` sections, a forecast's, come before the facts and verdict."""
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    pairs = (f"<div>{_tag('dt', label)}{_tag('dd', text)}</div>" for label, text in facts.items())
    links = (_tag("a", x.title, f' href="#{escape(x.anchor)}"') for x in sections)
    stated = [f"<dl>{''.join(pairs)}</dl>", _verdict(verdict)]
    if opening:
        stated = [*(x.html() for x in opening), _tag("h2", "For the analyst"), *stated[::-1]]
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            _tag("title", title),
            f"<style>\n{style}</style>\n</head>\n<body>\n<main>",
            _tag("h1", title, ' class="quiet"' * bool(opening)),
            *stated,
            f"<nav>{' '.join(links)}</nav>",
            *(x.html() for x in sections),
            "</main>\n</body>\n</html>\n",
        ]
    )


def _verdict(verdict: Verdict) -> str:
    parts = [
        f'<section id="verdict" class="verdict {verdict.grade}">',
        _tag("h2", verdict.headline),
    ]
    for heading, texts in by_heading(verdict).items():
        parts += [_tag("h3", heading), "<ul>", *(_tag("li", text) for text in texts), "</ul>"]
    return "\n".join([*parts, "</section>"])


def _chart(drawing: Drawing) -> str:
    tag = _tag("span", drawing.tag[0], f' class="{drawing.tag[1]}"') if drawing.tag else ""
    return (
        f"<figure><figcaption>{escape(drawing.caption)} {tag}</figcaption>"
        f'<svg role="img" aria-label="{escape(drawing.description)}">{drawing.svg}</svg>'
        f"{_tag('p', drawing.note) if drawing.note else ''}</figure>"
    )


def _figure(picture: Picture) -> str:
    (width, height), data = picture.size, base64.b64encode(picture.png).decode()
    return (
        f'<figure>{_tag("figcaption", picture.caption)}<img alt="{escape(picture.description)}" '
        f'width="{width}" height="{height}" src="data:image/png;base64,{data}"></figure>'
    )


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(text)}</{name}>"
