import collections
import functools
import gc
import itertools
import operator
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probgraph as pg
from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.primitives.pointwise import transcendental
from probgraph.core.runtime import cache, xla
from probgraph.core.runtime.cache import fingerprint
from probgraph.core.runtime.devices import unpad
from probgraph.inference.results.recording import Recorder
from probgraph.ppl.density.joint import Density
from tests.shares import executable_of

a = pg.scalar("a")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBGRAPH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(xla, "_MIN_COMPILE_SECONDS", 0)
    xla._in_memory.cache_clear()
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """Runs a new function of `a`, and says how many compilations that took."""
    counter, compile = itertools.count(), xla._compile
    monkeypatch.setattr(xla, "_compile", lambda *args: (next(counter), compile(*args))[1])

    def run(factor=2.0):
        xla._in_memory.cache_clear()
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


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own folders")
def test_the_default_folder_is_under_the_home_or_xdg_cache_home(tmp_path, monkeypatch):
    monkeypatch.delenv("PROBGRAPH_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder() == tmp_path / ".cache" / "probgraph"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.folder() == tmp_path / "xdg" / "probgraph"


def test_a_folder_that_others_can_write_to_is_not_used(folder, compilations):
    compilations()
    folder.chmod(0o777)
    assert compilations() == 1


def test_a_folder_that_cannot_be_made_is_no_error(folder, compilations):
    folder.write_text("a file is in the way")
    assert [compilations(), compilations()] == [1, 1]


def test_least_recently_used_entries_are_evicted_and_other_files_kept(
    folder, compilations, monkeypatch
):
    compilations()
    (first,) = folder.iterdir()
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * first.stat().st_size)
    (folder / "notes.txt").write_text("mine")
    assert [compilations(factor) for factor in (3.0, 2.0, 5.0, 2.0, 3.0)] == [1, 0, 1, 0, 1]
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(("size", "jit"), [(0, False), (3, False), (1000, False), (3, True)])
def test_wrapped_jax_function_is_retraced_and_never_stored(folder, size, jit):
    captured, programs, within = {}, [], jax.jit if jit else lambda f: f
    y = pg.wrap_jax(lambda x: within(lambda: jnp.sum(x * x * captured.get("table", 0.0)))())(a)
    for last in 1.0, 1 + 2**-40, 1.0:
        captured["table"] = np.append(np.zeros(size), last) if size else last
        slope = pg.function([a], pg.grad(y, a))
        assert slope(2.0) == 4 * last
        # A sampler's program is found by its body.
        programs.append((executable_of(slope)._compiled, Program([a], [pg.grad(y, a)]).body))
    assert programs[0] == programs[2]
    assert programs[0][1] != programs[1][1]
    assert not list(folder.iterdir())


def test_large_captured_arrays_are_freed_with_their_function(monkeypatch):
    monkeypatch.setattr(xla, "_MAX_CAPTURED_BYTES", 10_000)

    def run():
        table = np.linspace(0, 1, 2000)
        assert pg.function([a], pg.wrap_jax(lambda x: jnp.max(x * table))(a))(2.0) == 2
        return weakref.ref(table)

    table = run()
    gc.collect()
    assert table() is None


def test_entries_of_the_first_format_are_deleted(folder, compilations):
    folder.mkdir(0o700)
    for name in "0a" * 32 + ".xla", "tmpk3_x81zq.xla", "mine.xla":
        (folder / name).write_text("a column of data")
    compilations()
    assert [x.name for x in folder.glob("*.xla")] == ["mine.xla"]


def test_the_arguments_that_a_program_reads_are_part_of_the_key(folder):
    b = pg.scalar("b")
    assert [pg.function([a, b], 2 * y)(1.0, 5.0) for y in (a, b, a)] == [2, 10, 2]
    assert len(list(folder.iterdir())) == 2


def compiled_result(function, *args):
    with xla.double_precision():
        return xla.compile_function(function, *args)(*args)


@pytest.mark.parametrize("size", [3, 1000])
def test_closures_are_cached_by_trace_and_captured_arrays(size, monkeypatch):
    compiled, compile = [], xla._compile
    monkeypatch.setattr(xla, "_compile", lambda *args: compiled.append(1) or compile(*args))
    for last in 1.0, 2.0, 1.0:
        table = np.append(np.zeros(size), last)
        assert float(compiled_result(lambda x, t=table: jnp.sum(x * t), 3.0)) == 3 * last
    assert len(compiled) == 2


def test_closures_that_differ_only_in_what_they_read_or_in_weak_types_are_told_apart():
    assert [float(compiled_result(lambda *x, i=i: 2 * x[i], 1.0, 5.0)) for i in (0, 1)] == [2, 10]
    found = [compiled_result(lambda kind=kind: jnp.asarray(2.0, kind)) for kind in (None, "f8")]
    assert [x.weak_type for x in found] == [True, False]


State = collections.namedtuple("State", "w")
Namesake = collections.namedtuple("Namesake", "w")
Namesake.__name__ = "State"  # as a class of another module might be


def test_pytree_classes_with_the_same_name_are_told_apart(folder):
    for kind in State, Namesake:
        assert type(compiled_result(unpad, kind(1.0))) is kind
        assert type(compiled_result(lambda x, kind=kind: kind(3 * x), np.ones(2))) is kind


def test_an_entry_that_cannot_be_loaded_or_is_too_large_costs_a_compilation(
    folder, compilations, monkeypatch
):
    compilations()
    (first,) = folder.iterdir()
    monkeypatch.setattr(cache.serialize_executable, "deserialize_and_load", lambda *_, **__: {}[1])
    monkeypatch.setattr(cache, "MAX_BYTES", 100)
    assert [compilations(), compilations(3.0)] == [1, 1]
    assert list(folder.iterdir()) == [first]


FIT = """
import sys, numpy as np, jax, probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import xla
xla._MIN_COMPILE_SECONDS = 0
m = pg.Model()
m.observe("y", dist.Poisson(pg.exp(m.latent("x", dist.Normal(0, 2)))), [3, 1, 4])
if sys.argv[1] == "warm":
    jax.jit = None
print(float(pg.sample(m, 500, seed=1, progress=False)["posterior"]["x"].mean()))
print("arviz_stats" in sys.modules)
"""


@pytest.mark.slow(optimised=False)
def test_another_process_gets_the_same_draws_without_tracing(folder):
    cold, warm = (
        subprocess.run([sys.executable, "-c", FIT, how], capture_output=True, text=True, check=True)
        for how in ("cold", "warm")
    )
    assert cold.stdout == warm.stdout
    assert warm.stdout.split()[1] == "False"


def test_a_fingerprint_tells_graphs_apart_but_not_the_lines_that_built_them():
    def looped(step, dtype="float64", **options):
        x = pg.tensor("x", (3,), dtype)
        return fingerprint(Body([x], [pg.loop(step, x[0], x, **options)[0]]))

    found = [
        looped(lambda c, x: (c - x, None)),
        looped(lambda c, x: (x - c, None)),
        looped(lambda c, x: (c + x, None)),
        looped(lambda c, x: (c - x, None), reverse=True),
        looped(lambda c, x: (c - x, None), "float32"),
        looped(lambda c, x: (c - 2 * x, None)),
        looped(lambda c, x: (c - 3 * x, None)),
    ]
    assert len({*found} - {None}) == len(found)
    assert looped(lambda carry, row: (carry - row, None)) == found[0]


@pytest.mark.parametrize("function", [lambda x: x + 1, jnp.sin, operator.neg])
def test_code_that_is_not_ours_has_no_fingerprint(function):
    assert fingerprint(Body([a], [pg.wrap_jax(function)(a)])) is None


def test_an_elementwise_op_from_outside_the_package_has_no_fingerprint():
    assert fingerprint(Body([a], [pg.sin(a)])) is not None
    assert fingerprint(Body([a], [transcendental("users_sin", np.sin, jnp.sin, None)(a)])) is None


def test_a_program_is_kept_in_memory_for_the_settings_that_it_was_compiled_with():
    def uniform(size, seed):
        return jax.random.uniform(jax.random.key(seed), (size,), "float32")

    seed, programs = np.uint32(1), []
    for partitionable in True, False, True:
        with jax.threefry_partitionable(partitionable):
            programs.append(xla.compile_function(functools.partial(uniform, 4), seed))
            np.testing.assert_array_equal(programs[-1](seed), uniform(4, seed))
    assert programs[2] is programs[0]


@pytest.mark.quick_for("recorder", "function")
@pytest.mark.parametrize("kind", ["recorder", "function", "filter"])
def test_changing_a_jax_setting_recompiles_every_kind_of_program(kind, monkeypatch):
    m, compiled, compile = pg.Model(), [], xla._compile
    if kind == "filter":
        x = m.latent("x", pg.MarkovProcess(0.0, lambda rng, x, _: rng.normal(x, 1), steps=2))
    else:
        x = m.latent("x", pg.distributions.Normal(0, 1), shape=2)
    m.observe("y", pg.distributions.Normal(x, 1), [1.0, 2.0])
    use = {
        "recorder": lambda: Recorder(Density(m), None, log_likelihood=True).compile(),
        "function": lambda: pg.sin(a).eval({a: 1.0}),
        "filter": lambda: pg.particle_filter(m, {}, seed=1),
    }[kind]
    monkeypatch.setattr(xla, "_compile", lambda *args: compiled.append(1) or compile(*args))
    xla._in_memory.cache_clear()
    counts = []
    for precision in "high", "high", "highest", "high":
        with jax.default_matmul_precision(precision):
            use()
        counts.append(len(compiled))
    assert counts == [1, 1, 2, 2]
