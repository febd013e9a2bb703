import re
import sys
from pathlib import Path

import nbformat
import pytest

from probgraph.inference.results.inference_data import is_legacy

ROOT = Path(__file__).parents[1]
each_notebook = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return [x.data["image/png"] for x in outputs(notebook) if "image/png" in x.get("data", ())]


def stray(notebook):
    return [x for x in outputs(notebook) if x.output_type == "error" or x.get("name") == "stderr"]


@each_notebook
def test_it_is_stored_as_run_from_top_to_bottom_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert pictures(notebook)
    assert not stray(notebook)
    assert not re.search(r"site-packages|\W/(tmp|home|Users)/\w+/\w+\.", path.read_text("utf-8"))
    assert path.stat().st_size < 300_000


@pytest.mark.slow
@pytest.mark.skipif(is_legacy(), reason="the notebooks are written for ArviZ 1.x")
@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    from nbclient import NotebookClient

    # The kernel is this interpreter, whatever kernels and start-up files the user has.
    for name in "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    stored, notebook = (nbformat.read(path, as_version=4) for _ in range(2))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert not stray(notebook)
    assert len(pictures(notebook)) == len(pictures(stored))
