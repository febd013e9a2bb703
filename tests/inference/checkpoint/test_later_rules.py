"""A stored run goes on with the rewrites and coordinates that it began with."""

import shutil

import numpy as np
import pytest

import probgraph as pg
from probgraph.core.graph.traversal import substitute
from probgraph.core.runtime import archive
from probgraph.inference.checkpoint import file
from probgraph.ppl.density import joint
from tests.inference.checkpoint import cases
from tests.inference.checkpoint.cases import assert_same, numbers, run

FORMAT = {"kind": file.KIND, "version": file.VERSION}


def add_rule(patch):
    """Act as a later release, whose rule "mirror" gives every latent other coordinates."""

    def mirror(block, density):
        is_cube = type(density) is not joint.Density
        other = 1 - block.free if is_cube else -block.free
        forward, log_det = substitute([block.forward, block.log_det], {block.free: other})
        return block._replace(forward=forward, log_det=log_det)

    def add_block(density, block, *others, usual=joint.Density._add_block):
        is_off = "mirror" in density.disabled
        return usual(density, block if is_off else mirror(block, density), *others)

    patch.setitem(joint.RULES, "mirror", "Reflect the coordinates.")
    patch.setattr(joint.Density, "_add_block", add_block)


@pytest.mark.quick_for("slice")
@pytest.mark.parametrize("name", ["nuts", "slice", "nested", "particles"])
def test_a_rule_that_changes_the_coordinates_leaves_a_stored_run_as_it_was(name, path, monkeypatch):
    model = cases.walk() if name == "particles" else cases.pair()
    more = {} if name == "nested" else {"draws": 200}
    run(name, model, checkpoint=path)
    unbroken = run(name, model, **more)

    add_rule(monkeypatch)
    latent = "drift" if name == "particles" else "means"
    fresh = numbers(run(name, model, **more))[latent]
    assert not np.array_equal(fresh, numbers(unbroken)[latent])
    for _ in range(2):  # the file that is written now still has the old rules
        assert_same(run(name, model, checkpoint=path, **more), unbroken)

    arrays, header, _ = archive.load(path, **FORMAT)
    header["rules"].append("mirror")
    archive.save(path, arrays, **FORMAT, metadata=header)
    with pytest.raises(pg.CheckpointError, match="another model"):
        run(name, model, checkpoint=path)


@pytest.mark.filterwarnings("ignore:.*another machine or release:RuntimeWarning")
def test_a_run_of_version_1_goes_on_without_later_rules(path, monkeypatch):
    def resume():
        path.parent.mkdir(exist_ok=True)
        shutil.copy(cases.STORED / "v1" / "slice-finished.npz", path)
        return run("slice", checkpoint=path, draws=15)

    before = resume()
    add_rule(monkeypatch)
    assert_same(resume(), before)


def test_other_coordinates_are_refused(path):
    run("slice", checkpoint=path)
    arrays, header, _ = archive.load(path, **FORMAT)
    assert header["coordinates"] == [{"latent": "means", "size": 2}]
    header["coordinates"][0]["size"] = 1
    archive.save(path, arrays, **FORMAT, metadata=header)
    with pytest.raises(pg.CheckpointError, match="other coordinates"):
        run("slice", checkpoint=path)
