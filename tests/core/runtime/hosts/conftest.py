import pytest

from tests.crowd import crowd


@pytest.fixture
def start(tmp_path):
    with crowd(tmp_path) as start:
        yield start
