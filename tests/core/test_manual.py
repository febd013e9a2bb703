import re
from pathlib import Path

import pytest

from probgraph.core.rewrites.phases import RULES

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["graph", "scan", "pytensor"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_every_rule_is_listed():
    text = (DOCS / "graph.md").read_text() + (DOCS / "scan.md").read_text()
    assert [name for name in RULES if f"`{name}`" not in text] == []
