import os
import signal

import jax
import pytest

# Tests neither read nor fill the user's cache of executables. Those of the cache set their own.
os.environ["PROBGRAPH_CACHE"] = "off"
# The workers fill every core already, so BLAS threads would only spin against each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# For the tests of `devices=`. The processes that tests start have one device, as a user's does.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Quick tests mostly wait for LLVM, so it optimises only for the slow ones, as for users."""
    is_quick = not any(map(item.get_closest_marker, ("slow", "long")))
    jax.config.update("jax_disable_most_optimizations", is_quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_quick)  # for the processes they start


@pytest.fixture
def shared_executables(monkeypatch, tmp_path_factory):
    """A cache that lasts for the session, for tests that would compile one program many times."""
    monkeypatch.setenv("PROBGRAPH_CACHE", str(tmp_path_factory.getbasetemp() / "executables"))
