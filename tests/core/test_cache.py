import itertools

import pytest

import probgraph as pg
from probgraph.core import backend, cache

a = pg.scalar("a")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBGRAPH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend, "_WORTH_KEEPING_SECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """Runs a new function of `a`, and says how many compilations that took."""
    counter, compile = itertools.count(), backend._compile
    monkeypatch.setattr(backend, "_compile", lambda *args: (next(counter), compile(*args))[1])

    def run(factor=2.0):
        before = next(counter)
        assert pg.function([a], factor * a)(0.1) == factor * 0.1
        return next(counter) - before - 1

    return run


def test_an_entry_is_private_reused_and_replaced_if_damaged(folder, compilations):
    assert [compilations(), compilations(), compilations(3.0)] == [1, 0, 1]
    assert folder.stat().st_mode & 0o777 == 0o700
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [compilations(), compilations()] == [1, 0]


def test_a_folder_that_others_can_write_to_is_not_used(folder, compilations):
    compilations()
    folder.chmod(0o777)
    assert compilations() == 1


def test_a_folder_that_cannot_be_made_is_no_error(folder, compilations):
    folder.write_text("a file is in the way")
    assert [compilations(), compilations()] == [1, 1]


def test_the_oldest_entries_go_and_other_files_stay(folder, compilations, monkeypatch):
    compilations()
    (first,) = folder.iterdir()
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * first.stat().st_size)
    (folder / "notes.txt").write_text("mine")
    assert [compilations(factor) for factor in (3.0, 2.0, 5.0, 2.0, 3.0)] == [1, 0, 1, 0, 1]
    assert len(list(folder.iterdir())) == 3
