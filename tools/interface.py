"""The public interface, found by introspection. The reference and the snapshot both read it."""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import MemberDescriptorType, ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

# Public are the names in the `__all__` of these modules, and of any module among those names.
MODULES = [
    "probgraph",
    "probgraph.models",
    "probgraph.models.attention",
    "probgraph.models.gp",
    "probgraph.models.layers",
    "probgraph.models.lorenz",
    "probgraph.models.regression",
    "probgraph.models.rl",
    "probgraph.models.spatial",
    "probgraph.models.state_space",
    "probgraph.models.training",
    "probgraph.models.transformers",
    "probgraph.compat",
]
# Only the library makes these, so their members are public and their constructors are not.
RETURNED = {
    "Epidemic",
    "Forecast",
    "History",
    "Function",
    "NestedResult",
    "Node",
    "SharedVariable",
    "Verdict",
}

_OPERATORS = {x for x, value in vars(operator).items() if x.startswith("__") and callable(value)}
_SPECIAL = _OPERATORS | {f"__r{x[2:]}" for x in _OPERATORS} | {"__iter__", "__len__"}
_SPECIAL -= {"__eq__"}  # every object has it


@dataclass(frozen=True)
class Entry:
    """A public name: in a module, or a member of a class.

    Attributes:
        value: The function, class, descriptor or constant.
        signature: How it is called, without `self`; None if users do not call it.
        bases: The ancestors of a class that are public or built in, nearest first.
        members: Those of a class, less what it takes unchanged from a public base.
        same_as: The full name under which the same object is described.
    """

    name: str
    value: Any
    doc: str = ""
    signature: inspect.Signature | None = None
    bases: tuple[type, ...] = ()
    members: tuple[Entry, ...] = ()
    same_as: str | None = None


@functools.cache
def modules() -> dict[str, ModuleType]:
    """Each public module, by the name under which users reach it."""
    found: dict[str, ModuleType] = {}

    def visit(name: str, module: ModuleType) -> None:
        if module not in found.values():
            found[name] = module
            for key, value in _exported(module):
                if isinstance(value, ModuleType):
                    visit(f"{name}.{key}", value)

    for name in MODULES:
        visit(name, importlib.import_module(name))
    return found


@functools.cache
def entries() -> dict[str, list[Entry]]:
    """The entries of each public module, in alphabetical order."""
    found: dict[str, list[Entry]] = {name: [] for name in modules()}
    for module in found:
        for name, value in _exported(modules()[module]):
            home = full_name(value) or f"{module}.{name}"
            if home != f"{module}.{name}":
                found[module].append(Entry(name, value, same_as=home))
            elif not isinstance(value, ModuleType):
                found[module].append(_entry(name, value))
    return found


def walk() -> Iterator[tuple[str, Entry]]:
    """Every entry and member, with its full name."""
    for module, listed in entries().items():
        for entry in listed:
            yield f"{module}.{entry.name}", entry
            yield from ((f"{module}.{entry.name}.{x.name}", x) for x in entry.members)


def full_name(value: Any) -> str | None:
    """The public name of a function, class or module. Of several, the one that it calls itself."""
    return _full_names().get(id(value))


def is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").partition(".")[0] == "probgraph"


def _exported(module: ModuleType) -> list[tuple[str, Any]]:
    names = sorted(module.__all__, key=lambda name: (name.lower(), name))
    return [(name, getattr(module, name)) for name in names]


@functools.cache
def _full_names() -> dict[int, str]:
    found = {id(module): name for name, module in modules().items()}
    for prefix, module in modules().items():
        named = [(name, x) for name, x in _exported(module) if callable(x)]
        for name, value in sorted(named, key=lambda x: getattr(x[1], "__name__", "") != x[0]):
            found.setdefault(id(value), f"{prefix}.{name}")
    return found


def _entry(name: str, value: Any) -> Entry:
    if not callable(value):
        return Entry(name, value)
    doc = inspect.cleandoc(value.__doc__ or "")
    if not isinstance(value, type):
        return Entry(name, value, doc, inspect.signature(value))
    if doc.startswith(f"{value.__name__}("):  # what a dataclass or a named tuple makes up
        doc = ""
    ancestors = value.__mro__[1:-1]
    bases = tuple(x for x in ancestors if full_name(x) or x.__module__ == "builtins")
    return Entry(name, value, doc, _constructor(value), bases, tuple(_members(value)))


def _constructor(cls: type) -> inspect.Signature | None:
    if cls.__name__ in RETURNED or issubclass(cls, BaseException) or vars(cls).get("_is_protocol"):
        return None
    return inspect.signature(cls).replace(return_annotation=inspect.Signature.empty)


def _members(cls: type) -> Iterator[Entry]:
    inherited = {x for base in cls.__mro__[1:] if full_name(base) for x in base.__mro__}
    owners = [x for x in cls.__mro__ if is_ours(x) and x not in inherited]
    attributes = {name for x in owners for name in _attributes(x)}
    names = attributes | {name for x in owners for name in vars(x)}
    for name in sorted(names, key=str.lower):
        value = inspect.getattr_static(cls, name, None)
        if name.startswith("_") and not (name in _SPECIAL and callable(value)):
            continue
        if isinstance(value, MemberDescriptorType) and name not in attributes:
            continue  # a slot that the class does not describe
        if name in _SPECIAL - {"__call__"}:
            yield Entry(name, value)
        elif isinstance(value, property | functools.cached_property):
            yield Entry(name, value, _inherited_doc(cls, name))
        elif name not in attributes and callable(method := getattr(cls, name)):
            signature = inspect.signature(method)
            if not isinstance(value, staticmethod | classmethod):
                signature = signature.replace(parameters=[*signature.parameters.values()][1:])
            yield Entry(name, method, _inherited_doc(cls, name), signature)
        else:
            yield Entry(name, value)


def _attributes(cls: type) -> list[str]:
    """Its fields, and the names under "Attributes:" in its docstring."""
    section = re.search(r"^Attributes:\n((?: .*\n?)+)", inspect.cleandoc(cls.__doc__ or ""), re.M)
    described = re.findall(r"^ {4}(\w[\w, ]*):", section[1], re.M) if section else []
    is_record = hasattr(cls, "_fields") or hasattr(cls, "__dataclass_fields__")
    fields = inspect.get_annotations(cls) if is_record else {}
    return [*fields, *(name for names in described for name in names.split(", "))]


def _inherited_doc(cls: type, name: str) -> str:
    versions = (getattr(x, name) for x in cls.__mro__ if name in vars(x) and is_ours(x))
    return inspect.cleandoc(next((x.__doc__ for x in versions if x.__doc__), ""))


def spelled(signature: inspect.Signature, annotated: bool = False) -> list[str]:
    """The parameters as they would be written in a `def`, the same under every Python."""
    words, last = [], None
    for x in signature.parameters.values():
        if last == x.POSITIONAL_ONLY and x.kind != last:
            words.append("/")
        if x.kind == x.KEYWORD_ONLY and last not in (x.KEYWORD_ONLY, x.VAR_POSITIONAL):
            words.append("*")
        word = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "") + x.name
        has_type = annotated and x.annotation is not x.empty
        if has_type:
            word += f": {type_text(x.annotation)}"
        if x.default is not x.empty:
            word += (" = " if has_type else "=") + _literal(x.default)
        words.append(word)
        last = x.kind
    return [*words, "/"] if last == inspect.Parameter.POSITIONAL_ONLY else words


def type_text(annotation: Any) -> str:
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, type):
        annotation = annotation.__name__
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    # The core cannot import RandomStream, so it names its base, which is never made alone.
    return re.sub(r"\bKeys\b", "RandomStream", text)


def _literal(default: Any) -> str:
    if isinstance(default, bool | int | float | str | tuple | None):
        return repr(default)
    return full_name(default) or getattr(default, "__name__", "...")
