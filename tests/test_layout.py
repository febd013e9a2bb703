"""What import-linter cannot check of the package's structure."""

import ast
from collections import Counter
from pathlib import Path

MODULES = sorted((Path(__file__).parents[1] / "probgraph").rglob("*.py"))


def test_no_folder_has_more_than_16_modules():
    ((folder, count),) = Counter(path.parent for path in MODULES).most_common(1)
    assert count <= 16, folder


def test_no_module_imports_a_private_name_of_another():
    found = [
        f"{path.name} imports {name.name}"
        for path in MODULES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("probgraph")
        for name in node.names
        if name.name.startswith("_")
    ]
    assert not found
