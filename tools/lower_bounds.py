"""Print a constraints file that holds each dependency, extras included, at its lower bound."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"
# These are for work on probgraph itself, so their oldest versions matter to no user.
DEVELOPMENT_EXTRAS = ("test", "lint", "docs", "benchmarks", "benchmarks-nested")


def lower_bounds() -> list[str]:
    """`name>=1.2,<2; marker` becomes `name==1.2; marker`."""
    project = tomllib.loads(PROJECT.read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    optional = [x for name in extras if name not in DEVELOPMENT_EXTRAS for x in extras[name]]
    bounded = (
        re.fullmatch(r"([\w-]+)>=([\w.]+)[^;]*(.*)", x) for x in project["dependencies"] + optional
    )
    return [found.expand(r"\1==\2\3") for found in bounded if found]


if __name__ == "__main__":
    print(*lower_bounds(), sep="\n")
