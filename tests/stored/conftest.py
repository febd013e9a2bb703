from tests.experiments.conftest import command, succeeds  # noqa: F401
