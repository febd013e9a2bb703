import json

import numpy as np
import pytest
import xarray as xr

from probgraph.experiments.report.verdict import MIN_BFMI, bfmi


@pytest.mark.quick_for("hosts")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hosts=manual", "'hosts.index': give each process its own"),
        ("hosts=manual hosts.index=2", "'hosts.index': must be a whole number from 0 to 1"),
        ("hosts=manual hosts.index=0 hosts.timeout=0", "'hosts.timeout': must be from 1"),
        ("hosts=manual hosts.index=0 hosts.coordinator=:x", "'hosts.coordinator': must be"),
        ("hosts=slurm", "SLURM_NTASKS is not set"),
        ("hosts.index=0", "no key 'hosts.index'"),
        ("hosts=manual hosts.processes=1 hosts.index=0 task=simulate", "runs in one process"),
        ("task=calibrate inference.dtype=float32", "'inference.dtype': task=calibrate runs"),
        ("task=calibrate inference=chees", "'inference.sampler': task=calibrate runs"),
        ("inference.devices=99", "'inference.devices': must be from 1 to"),
        ("inference.devices=some", "'inference.devices': must be a count"),
        ("inference.split=rows", "'inference.split': must be one of"),
        ("task=train task.devices=99", "'task.devices': must be from 1 to"),
    ],
)
def test_a_bad_key_is_named(refusal, monkeypatch, words, message):
    monkeypatch.delenv("SLURM_NTASKS", raising=False)
    assert message in refusal(*words.split())


def test_many_short_chains_raise_no_false_alarm_about_the_energy():
    noise = np.random.default_rng(0).normal(size=(1024, 220))
    for kept, is_low in (0.7, False), (0.95, True):  # the BFMI of an AR(1) is 2 (1 - kept)
        energy = noise.copy()
        for draw in range(1, 220):
            energy[:, draw] += kept * energy[:, draw - 1]
        found = bfmi(energy[:, -20:])
        assert found.mean() == pytest.approx(2 * (1 - kept), rel=4 * (2 / 1024) ** 0.5)
        assert (found.min() < MIN_BFMI) == is_low


def test_one_slow_chain_among_many_long_ones_is_not_pooled_away():
    energy = np.random.default_rng(0).normal(size=(32, 1000))
    energy[5] = np.sin(np.arange(1000) / 20)
    assert np.flatnonzero(bfmi(energy) < MIN_BFMI).tolist() == [5]


@pytest.mark.slow(optimised=False)
def test_chees_in_float32_is_reported_and_resumes_on_other_devices(succeeds, tiny, tmp_path):
    keys = "inference=chees", "inference.chains=64", "inference.dtype=float32"
    succeeds(*tiny, *keys, "inference.draws=20", "inference.devices=2", "hydra.run.dir=run")
    output = succeeds("resume=run", "inference.draws=50", "inference.devices=null", "report=true")
    assert "The sampler converged" in output
    with xr.open_dataset(tmp_path / "run/posterior.nc", group="posterior") as found:
        assert found["mu"].shape == (64, 50)
    record = json.loads((tmp_path / "run/run.json").read_text())["results"]
    precision = 8 + 1 / 4
    error = (precision * record["ess_bulk"]) ** -0.5
    assert record["mean mu"] == pytest.approx((5.8 + 0.25 / 4) / precision, abs=4 * error)
    page = (tmp_path / "run/report.html").read_text()
    assert all(text in page for text in ("ChEES-HMC", "float32", "R-hat is nested"))
