import json
import os

import numpy as np
import pytest

from benchmarks.nuts import __main__ as command
from benchmarks.nuts import long_runs, posteriors, with_probgraph
from benchmarks.nuts.posteriors import Moments, faults
from benchmarks.nuts.report import contenders, report
from benchmarks.nuts.runs import measure, missing_packages
from benchmarks.nuts.worker import PEERS, SAMPLERS

needs_data = pytest.mark.skipif(not os.environ.get("POSTERIORDB"), reason="POSTERIORDB is not set")


def fake_run(posterior, sampler, seconds, rate, faults=(), **more):
    names = {"posterior": posterior, "sampler": sampler, "seed": 1, "faults": faults}
    return names | {"total_time": seconds, "bulk_per_second": rate} | more


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("posterior", posteriors.POSTERIORDB)
def test_posterior_matches_the_reference_draws(posterior):
    if posterior in long_runs.TARGET_ACCEPT and not long_runs.path(posterior).exists():
        pytest.skip(f"make the reference with `python -m benchmarks.nuts.long_runs {posterior}`")
    fit = with_probgraph.fit(posterior, posteriors.load_data(posterior), seed=1)
    assert faults(fit.draws, posteriors.reference(posterior)) == []


@pytest.mark.slow(optimised=False)
@needs_data
@pytest.mark.parametrize("posterior", posteriors.POSTERIORS)
def test_numpyro_is_given_the_same_density(posterior):
    numpyro = pytest.importorskip("numpyro")
    import jax

    from benchmarks.nuts import with_numpyro

    data = posteriors.load_data(posterior)
    ours, theirs = getattr(with_probgraph, posterior)(data), getattr(with_numpyro, posterior)

    @jax.jit
    def point_and_density(key):
        strategy = numpyro.infer.init_to_median(num_samples=15)
        seeded = numpyro.handlers.seed(theirs, key)
        sites = numpyro.handlers.trace(numpyro.handlers.substitute(seeded, substitute_fn=strategy))
        point = {
            name: site["value"]
            for name, site in sites.get_trace(data).items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        return point, numpyro.infer.util.log_density(theirs, (data,), {}, point)[0]

    # On diamonds, we restrict a Student's t to be positive and leave its mass at a half.
    offset = np.log(2) if posterior == "diamonds" else 0
    for seed in range(2):
        with jax.enable_x64(True):
            point, density = jax.device_get(point_and_density(jax.random.key(seed)))
        assert np.isfinite(density)
        assert ours.log_density(point) + offset == pytest.approx(density, rel=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(
    "sampler", ["probgraph", "numpyro-dense", "numpyro-mcmc", "nutpie-diagonal"]
)
def test_each_way_to_fit_runs_in_a_fresh_process(sampler):
    if missing := missing_packages(sampler):
        pytest.skip(f"{missing[0]} is not installed")
    warm = sampler == "probgraph"
    run = measure((sampler, "sir", 1), time_limit=600, warm=warm, second_run=True)
    assert run["faults"] == []
    assert 0 < run["compile_time"] + run["sampling_time"] < run["total_time"]
    assert run["gradients"] >= 4000
    assert ("warm_time" in run) == warm


def test_a_run_past_the_time_limit_does_not_count():
    run = measure(("probgraph", "sir", 1), time_limit=0.01, warm=True)
    assert run["faults"] == ["passed the limit of 0.01 s"]


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda x: x + 0.15, "x[2] has mean"),
        (lambda x: x * 1.1, "x[2] has sd"),
        (lambda x: x + np.array([[0.4], [-0.4], [0], [0]]), "x[2] has R-hat"),
        (lambda x: x * np.nan, "x[2] has R-hat nan"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_rule_tells_right_from_wrong(spoil, fault):
    x = np.random.default_rng(0).normal(size=(4, 1000, 2))
    expected = {"x[1]": Moments(0, 1), "x[2]": Moments(0, 1)}
    assert faults({"x": x}, expected) == []
    x[..., 1] = spoil(x[..., 1])
    assert faults({"x": x}, expected)[0].startswith(fault)


def test_the_report_compares_right_runs_with_the_best_peer_on_each_measure():
    text = report(
        [
            fake_run("a", "probgraph", 1, 900, warm_time=0.5),
            fake_run("a", "numpyro-diagonal", 2, 10, warm_time=2),
            fake_run("a", "numpyro-dense", 5, 100, warm_time=0.25),
            fake_run("b", "probgraph", 1, 100),
            fake_run("b", "numpyro-diagonal", 8, 100),
            fake_run("b", "numpyro-dense", 0.1, 1e6, ["x has R-hat 1.5"]),
            fake_run("c", "probgraph", 1, 1, ["x has mean 3"]),
            fake_run("c", "numpyro-dense", 1, 1),
        ]
    )
    assert "| a | 2.00 (numpyro-diagonal) | 0.50 (numpyro-dense) | 9.00 (numpyro-dense) |" in text
    assert "| b | 8.00 (numpyro-diagonal) | - | 1.00 (numpyro-diagonal) |" in text
    assert "| Geometric mean | 4.00 (2 of 3) | 0.50 (1 of 3) | 3.00 (2 of 3) |" in text
    assert "Left out: probgraph on c, seed 1: x has mean 3" in text


def test_the_contenders_are_the_peers_near_the_best_on_any_measure():
    runs = [
        fake_run("a", "numpyro-diagonal", 2, 10),
        fake_run("a", "numpyro-dense", 2.1, 10),
        fake_run("a", "nutpie-diagonal", 3, 50),
        fake_run("a", "nutpie-low-rank", 9, 100),
    ]
    assert contenders(runs, "a") == {
        "probgraph",
        "numpyro-diagonal",
        "numpyro-dense",
        "nutpie-low-rank",
    }
    assert contenders(runs, "b") == {"probgraph", *PEERS}


def test_a_recorded_run_resumes_and_an_absent_peer_is_named(tmp_path, monkeypatch, capsys):
    measured = []

    def pretend(key, time_limit, warm, **options):
        measured.append(key[0])
        seconds = 1 if key[0] == "probgraph" else 7
        return fake_run("sir", key[0], seconds, 1, **({"warm_time": 1} if warm else {}))

    monkeypatch.setattr(command, "measure", pretend)
    monkeypatch.setattr(command, "compile_bytecode", lambda: None)
    for sampler, packages in ("numpyro-dense", ()), ("nutpie-diagonal", ("no_such_package",)):
        monkeypatch.setitem(SAMPLERS, sampler, SAMPLERS[sampler]._replace(packages=packages))
    record, chart = tmp_path / "runs.jsonl", tmp_path / "lead.svg"
    common = ["--posteriors", "sir", "--seeds", "1", "--record", str(record), "--samplers"]
    every = [*common, "probgraph", "numpyro-dense", "nutpie-diagonal"]

    assert command.main([*common, "probgraph", "--cold-only"]) == 0
    assert command.main([*every, "--cold-only"]) == 0
    assert measured == ["probgraph", "numpyro-dense"]
    assert "Not installed: nutpie-diagonal, which needs no_such_package." in capsys.readouterr().out
    command.main(every)
    command.main([*every, "--chart", str(chart)])
    assert measured == ["probgraph", "numpyro-dense"] * 2
    assert json.loads(record.read_text().splitlines()[-1])["warm_time"] == 1
    assert "7.0\N{MULTIPLICATION SIGN}" in chart.read_text(encoding="utf-8")


def test_a_long_run_with_a_stray_chain_is_no_reference():
    x = np.random.default_rng(0).normal(size=(4, 1000))
    long_runs.check_converged({"x": x})
    with pytest.raises(RuntimeError, match="x has R-hat"):
        long_runs.check_converged({"x": x + np.array([[0], [0], [5], [0]])})
