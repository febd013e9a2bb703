"""JAX's private names are in one module, and one that goes breaks only what needs it."""

import re
import sys
from pathlib import Path

import pytest

import probgraph as pg
from probgraph.core.runtime import jax_internals, xla

PRIVATE = re.compile(
    r"\bjax(lib)?(\.\w+)*\._[a-z]|from jax(lib)?[\w.]* import (.*, )?_[a-z]"
    r"|\b(lowered|compiled|traced)\._[a-z]|\.source_info\b|\.primitive_batchers"
)


def test_only_one_module_uses_private_jax_names():
    files = Path(pg.__file__).parent.rglob("*.py")
    assert [x.name for x in files if PRIVATE.search(x.read_text("utf-8"))] == ["jax_internals.py"]
    source = Path(jax_internals.__file__).read_text("utf-8")
    assert not re.search(r"(?m)^(from|import) jax(lib|\.)", source)


def test_missing_private_name_fails_only_where_it_is_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", None)
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    xla.prepare.__wrapped__()
    with pytest.raises(ImportError, match=r"xla_bridge.backends_are_init.*older jax"):
        pg.join_hosts(processes=2, index=0)
