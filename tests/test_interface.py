"""The public interface is documented, closed under its own types, and serves released programs."""

import inspect
import re
import sys
import typing

import pytest

from tools import interface, reference, snapshot


def test_each_break_with_the_release_has_an_upgrade_step():
    changelog = snapshot.CHANGELOG.read_text("utf-8")
    unexplained = [
        f"{name} {change}"
        for name, change in snapshot.breaks(snapshot.read(), snapshot.take()).items()
        if not snapshot.has_upgrade_step(name, changelog)
    ]
    assert not unexplained, "\n".join(["Undo these, or add steps to CHANGELOG.md:", *unexplained])


@pytest.mark.parametrize(
    ("name", "has_step"),
    [
        ("probgraph.moved", True),
        ("probgraph.Pair:fields", True),
        ("conf:model=seir:steps", True),
        ("probgraph.move", False),
        ("probgraph.prose", False),
        ("probgraph.mended", False),
        ("probgraph.ancient", False),
    ],
)
def test_only_an_unreleased_upgrade_step_explains_a_break(name, has_step):
    changelog = (
        "## Unreleased\n### Upgrading\n`pg.moved(x)` prose `Pair`, `model.steps=4`\n"
        "### Corrected results\n`mended`\n## 0.1.0\n### Upgrading\n`ancient`\n"
    )
    assert snapshot.has_upgrade_step(name, changelog) == has_step


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("(a, b=1)", "(a, b=1, c=2)", False),
        ("(a, b=1)", "(a=0, b=1, *args, c=2, **more)", False),
        ("(a, *, b, c)", "(a, c, *, b)", False),
        ("(a, /)", "(x)", False),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a, b=1)", "(a)", True),
        ("(a, b=1)", "(a, c=1)", True),
        ("(a, b=1)", "(a, c=2, b=1)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(a, /, b=1)", True),
        ("(a, b=1)", "(a, b=1, *, c)", True),
        ("(a, *rest)", "(a, b=1, *rest)", True),
        ("(a, **more)", "(a)", True),
        ("(a)", "", True),
        ("= 1000", "= 500", True),
    ],
)
def test_a_break_is_told_from_an_addition(old, new, is_break):
    assert bool(snapshot.breaks({"f": old}, {"f": new})) == is_break


def test_a_renamed_thing_is_gone():
    assert snapshot.breaks({"f": ""}, {"g": ""}) == {"f": "is gone"}


def test_the_reference_is_current():
    assert reference.FILE.read_text("utf-8") == reference.index(), "Run `make reference`."


def test_a_docstring_keeps_its_formulas_in_the_reference():
    doc = "Is a*b*c<d, or `x_1`?\n\n    y[t] = a * b\n\nArgs:\n    x: One\n        line."
    assert reference.prose(doc).split("\n\n") == [
        r"Is a\*b\*c&lt;d, or `x_1`?",
        "```text\ny[t] = a * b\n```",
        "**Args:**",
        "- `x`: One line.",
    ]


def test_every_function_class_and_method_has_a_docstring():
    described = [(name, x) for name, x in interface.walk() if not x.same_as]
    called = [(name, x) for name, x in described if x.signature or isinstance(x.value, type)]
    assert [name for name, x in called if not x.doc] == []


def annotations(entry):
    """Each annotation that users see, as text."""
    signature = entry.signature
    if isinstance(entry.value, property):
        signature = inspect.signature(entry.value.fget)
    found = [x.annotation for x in signature.parameters.values()] if signature else []
    found += [signature.return_annotation] if signature else []
    if isinstance(entry.value, type):
        fields = inspect.get_annotations(entry.value)
        found += [fields[x.name] for x in entry.members if x.name in fields]
    return [interface.type_text(x) for x in found]


def classes_in(hint):
    """The classes that a type or an alias of one is made of."""
    parts = hint if isinstance(hint, list) else [typing.get_origin(hint), *typing.get_args(hint)]
    inner = [x for part in parts if part is not None for x in classes_in(part)]
    return [hint, *inner] if isinstance(hint, type) else inner


def test_every_class_of_ours_in_a_public_signature_is_public():
    entries = list(interface.walk())
    ours = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] == "probgraph"]
    hidden = []
    for name, entry in entries:
        source = entry.value.fget if isinstance(entry.value, property) else entry.value
        home = sys.modules.get(getattr(source, "__module__", None))
        for word in sorted(set(re.findall(r"(?<![\w.'\"])\w+", " ".join(annotations(entry))))):
            # A name that was imported only for type checkers is looked for in the whole package.
            places = [home] if home and word in vars(home) else ours
            meanings = [x for place in places for x in classes_in(vars(place).get(word))]
            private = [x for x in meanings if interface.is_ours(x) and not interface.full_name(x)]
            if private and (places is not ours or len(private) == len(meanings)):
                hidden.append(f"{name} names {private[0].__name__}")
    assert not hidden, "\n".join(hidden)
