import os
import zipfile

import numpy as np
import pytest

from probgraph.core.runtime import archive
from probgraph.core.runtime.archive import ArchiveError

KIND = {"kind": "test record", "version": 2}
ARRAYS = {
    "a/b": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "flag": np.array(True),
    "none": np.empty((0, 2), np.int8),
    "labels": np.array(["β", "=1+1"]),
}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "folder" / "record.npz"
    archive.save(path, ARRAYS, **KIND, metadata={"seed": 2**100})
    return path


def assert_whole(found):
    assert (list(found.arrays), found.metadata, found.version) == (
        list(ARRAYS),
        {"seed": 2**100},
        2,
    )
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found.arrays[name], array, strict=True)


def test_it_comes_back_and_numpy_reads_it_too(path):
    assert_whole(archive.load(path, **KIND))
    assert_whole(archive.load(path, kind="test record", version=3))
    with np.load(path, allow_pickle=False) as plain:
        np.testing.assert_array_equal(plain["a/b"], ARRAYS["a/b"])


def test_no_changed_or_missing_byte_gives_other_contents(path):
    content, refused = path.read_bytes(), 0
    for place in range(0, len(content), 5):
        flipped = content[:place] + bytes([content[place] ^ 0x15]) + content[place + 1 :]
        for damaged in flipped, content[:place]:
            path.write_bytes(damaged)
            try:
                assert_whole(archive.load(path, **KIND))  # a zip has dates and spare fields
            except ArchiveError as error:
                refused += str(path) in str(error)
    assert refused > len(content) / 5


def test_other_files_are_refused_by_name(path, tmp_path):
    with pytest.raises(ArchiveError, match=r"record\.npz is a test record, not a map"):
        archive.load(path, kind="map", version=2)
    with pytest.raises(ArchiveError, match=r"record\.npz is a test record of format 2.*up to 1"):
        archive.load(path, kind="test record", version=1)
    np.savez(tmp_path / "plain.npz", x=np.ones(2))
    with pytest.raises(ArchiveError, match=r"plain\.npz is damaged, or is not a test record"):
        archive.load(tmp_path / "plain.npz", **KIND)
    with pytest.raises(FileNotFoundError):
        archive.load(tmp_path / "absent.npz", **KIND)


def test_a_pickle_is_neither_written_nor_read(path):
    objects = np.array([{}], object)
    with pytest.raises(ValueError, match="pickle"):
        archive.save(path, {"x": objects}, **KIND)
    assert_whole(archive.load(path, **KIND))

    with zipfile.ZipFile(path, "w") as members:
        members.writestr("header.json", '{"kind": "test record", "version": 1, "arrays": ["x"]}')
        with members.open("x.npy", "w") as member:
            np.save(member, objects)
    with pytest.raises(ArchiveError, match="pickle"):
        archive.load(path, **KIND)


def test_an_interrupted_write_leaves_the_old_file_and_no_other(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        archive.save(path, {"x": np.ones(3)}, **KIND)
    assert list(path.parent.iterdir()) == [path]
    assert_whole(archive.load(path, **KIND))
