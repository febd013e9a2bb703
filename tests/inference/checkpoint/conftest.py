import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "checkpoint.npz"


@pytest.fixture(autouse=True)
def _compile_once(shared_executables):
    """A process that a test starts finds its kernels in the session's cache."""
