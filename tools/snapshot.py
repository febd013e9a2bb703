"""A line for each thing that users' programs can rely on, to compare with the last release.

`make snapshot` records the lines, at a release.
"""

from __future__ import annotations

import ast
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from tools import interface

FILE = interface.ROOT / "tests" / "interface.txt"
CHANGELOG = interface.ROOT / "CHANGELOG.md"
Snapshot = dict[str, str]  # from a name to "(parameters)", "= value" or nothing


def take() -> Snapshot:
    return dict(sorted([*names(), *config_keys(), *command_words(), *packaging()]))


def names() -> Iterator[tuple[str, str]]:
    for name, entry in interface.walk():
        if entry.same_as:
            yield name, f"= {entry.same_as}"
            continue
        yield name, f"({', '.join(interface.spelled(entry.signature))})" if entry.signature else ""
        yield from ((f"{name}:is:{base.__name__}", "") for base in entry.bases)
        if tuple in entry.bases:  # one more field would break a program that unpacks it
            yield f"{name}:fields", f"= {', '.join(entry.value._fields)}"


def config_keys() -> Iterator[tuple[str, str]]:
    """Each option of each group under `conf/`, and the keys that it brings, with their values."""
    import hydra
    from omegaconf import OmegaConf

    from probgraph.experiments.config import hydra_versions, schema

    schema.register()
    folder = interface.ROOT / "conf"
    with hydra_versions.initialize(folder):
        config: Any = OmegaConf.to_container(hydra.compose("config"))
        groups = {x.name for x in folder.iterdir() if x.is_dir()}
        yield from _flattened("conf:", {key: x for key, x in config.items() if key not in groups})
        for path in folder.glob("*/**/*.yaml"):
            group = path.parent.relative_to(folder).as_posix()
            option = f"{group}={path.stem}"
            yield f"conf:{option}", ""
            if group in groups:  # the keys of a launcher are its plugin's
                config = OmegaConf.to_container(hydra.compose("config", [option]))
                yield from _flattened(f"conf:{option}:", config[group])


def command_words() -> Iterator[tuple[str, str]]:
    """What the command takes beside keys. Of Hydra's flags, those that the manual shows."""
    import hydra._internal.utils  # no public call gives its parser

    from probgraph.core.runtime.cache import FOLDER_VARIABLE
    from probgraph.experiments.config import hydra_versions

    manual = (interface.ROOT / "docs" / "experiments.md").read_text("utf-8")
    with hydra_versions.lazy_help_allowed():
        flags = re.findall(r"--[a-z-]+", hydra._internal.utils.get_args_parser().format_usage())
    yield from ((f"flag:{x}", "") for x in flags if re.search(rf"{x}(?![\w-])", manual))
    yield from ((f"script:{x.name}", "") for x in (interface.ROOT / "scripts").glob("*.py"))
    yield f"variable:{FOLDER_VARIABLE}", ""


def _flattened(prefix: str, config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flattened(f"{prefix}{key}.", value)
        else:
            yield prefix + key, f"= {json.dumps(value)}"


def packaging() -> Iterator[tuple[str, str]]:
    project = tomllib.loads((interface.ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from ((f"extra:{name}", "") for name in project["optional-dependencies"])
    yield from ((f"command:{name}", "") for name in project["scripts"])


def read() -> Snapshot:
    return {x.partition(" ")[0]: x.partition(" ")[2] for x in FILE.read_text("utf-8").splitlines()}


def breaks(old: Snapshot, new: Snapshot) -> dict[str, str]:
    """The names whose change could break a program, each with what became of it."""
    found = {}
    for name in old:
        if name not in new:
            found[name] = "is gone"
        elif not _serves(_unaliased(old, name), _unaliased(new, name)):
            found[name] = f"was {old[name]}, and is now {new[name]}"
    return found


def has_upgrade_step(name: str, changelog: str) -> bool:
    """Whether code in the unreleased upgrade steps shows the last word of `name`."""
    unreleased = "".join(re.findall(r"^## Unreleased\n(.*?)(?=^## |\Z)", changelog, re.M | re.S))
    steps = "".join(re.findall(r"^### Upgrading\n(.*?)(?=^### |\Z)", unreleased, re.M | re.S))
    shown = re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", steps)))
    return re.findall(r"[\w-]+", re.sub(r":(fields|is:\w+)$|\.py$", "", name))[-1] in shown


def _unaliased(snapshot: Snapshot, name: str) -> str:
    return snapshot.get(snapshot[name].removeprefix("= "), snapshot[name])


def _serves(old: str, new: str) -> bool:
    """Whether every call that suits the old parameters means the same under the new."""
    if not (old.startswith("(") and new.startswith("(")):
        return old == new
    before, after = (ast.parse(f"def f{x}: ...").body[0].args for x in (old, new))
    if (before.vararg and not after.vararg) or (before.kwarg and not after.kwarg):
        return False
    was, now = _parameters(before), _parameters(after)
    if before.vararg and len(after.posonlyargs + after.args) > len(
        before.posonlyargs + before.args
    ):
        return False  # the new one would take the first of *args
    places = {place: name for name, (place, _) in now.items()}
    by_place_alone = {x.arg for x in before.posonlyargs}
    for name, (place, default) in was.items():
        if name in by_place_alone:
            name = places.get(place, "")
        elif name in {x.arg for x in after.posonlyargs}:
            return False
        new_place, new_default = now.pop(name, (-1, None))
        if new_place == -1 or place not in (None, new_place) or default not in (None, new_default):
            return False
    return all(default is not None for _, default in now.values())


def _parameters(found: ast.arguments) -> dict[str, tuple[int | None, str | None]]:
    """The place of each, if it has one, and the text of its default, if it has one."""
    ordered = found.posonlyargs + found.args
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    places = [*range(len(ordered)), *[None] * len(found.kwonlyargs)]
    return {
        x.arg: (place, default and ast.unparse(default))
        for x, place, default in zip(ordered + found.kwonlyargs, places, defaults, strict=True)
    }


if __name__ == "__main__":
    FILE.write_text("".join(f"{k} {x}".rstrip() + "\n" for k, x in take().items()), "utf-8")
