import gc
import os
import re
import signal

import jax
import pytest

from tests.crowd import crowd

# Tests neither read nor fill the user's cache of executables. Those of the cache set their own.
os.environ["PROBGRAPH_CACHE"] = "off"
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
# The workers fill every core already, so BLAS threads would only spin against each other.
if IS_WORKER:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# For the tests of `devices=`. The processes that tests start have one device, as a user's does.
jax.config.update("jax_num_cpu_devices", 4)

USUAL_THRESHOLDS = gc.get_threshold()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Share out the cases of one test between the tiers, by words in their ids."""
    slow = pytest.mark.slow(optimised=False)
    for item in items:
        for name, if_named, tier in [
            ("quick_for", False, slow),
            ("slow_for", True, slow),
            ("ci_for", False, pytest.mark.long),
            ("long_for", True, pytest.mark.long),
        ]:
            mark = item.get_closest_marker(name)
            if mark and holds_a_word(item.callspec.id, mark.args) == if_named:
                item.add_marker(tier)


def holds_a_word(text, words):
    return any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) for word in words)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the tests have imported


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Quick tests mostly wait for LLVM, so it optimises only for the slow ones, as for users."""
    tier = item.get_closest_marker("slow") or item.get_closest_marker("long")
    is_as_for_users = tier is not None and tier.kwargs.get("optimised", True)
    jax.config.update("jax_disable_most_optimizations", not is_as_for_users)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_as_for_users)  # for subprocesses
    gc.set_threshold(*USUAL_THRESHOLDS if is_as_for_users else [20_000])


@pytest.fixture
def shared_executables(monkeypatch, tmp_path_factory):
    """A cache that all workers share, for tests that would compile one program many times."""
    own = tmp_path_factory.getbasetemp()
    monkeypatch.setenv("PROBGRAPH_CACHE", str((own.parent if IS_WORKER else own) / "executables"))


@pytest.fixture
def compiled():
    """What XLA compiles during a test."""
    events = []

    def listen(event, duration, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def start(tmp_path):
    """A function that starts a process on this machine. Each is ended with the test."""
    with crowd(tmp_path) as start:
        yield start
